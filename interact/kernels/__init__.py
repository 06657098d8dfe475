"""Numerical kernels, behind one interface that is chosen once for each device.

Code outside this package and `models.devices` never tests a device's type: it calls `get_kernels(tensor.device)`.

    base.py          `Kernels`: the interface, with implementations that run on any accelerator
    cpu.py, cuda.py  the subclasses that override it for one device type
    attention.py, split_matmul.py   building blocks of those classes
    matmul.py, fused.py             entry points that route a model's matmuls, norms and MLPs to `get_kernels`
"""

from functools import cache

import torch

from interact.kernels.base import Kernels
from interact.kernels.cpu import CpuKernels
from interact.kernels.cuda import CudaKernels


@cache
def get_kernels(device: torch.device) -> Kernels:
    """Return the kernels for tensors on `device`. A sharded model, or one with buffers on the host, uses several."""
    return {"cpu": CpuKernels, "cuda": CudaKernels}.get(device.type, Kernels)(device)
