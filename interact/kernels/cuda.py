"""Overrides for CUDA and ROCm GPUs."""

from interact.kernels.base import Kernels


class CudaKernels(Kernels):
    """Kernels for a GPU of `torch.cuda`."""

    supports_non_blocking_copy = True
