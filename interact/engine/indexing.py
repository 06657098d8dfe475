"""Row indexing by NumPy arrays without a device synchronisation."""

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interact.kernels import get_kernels


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. The copy is non-blocking where that is safe, or is avoided."""
    non_blocking = get_kernels(device).supports_non_blocking_copy
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=non_blocking)


def gather_rows(tensor: Tensor, rows: Int[np.ndarray, " row"]) -> Tensor:
    """Return `tensor[rows]`."""
    return tensor.index_select(0, copy_to_device(rows, tensor.device))


def scatter_rows(tensor: Tensor, rows: Int[np.ndarray, " row"], values: Tensor) -> None:
    """Assign `tensor[rows] = values`, converting `values` to the dtype and device of `tensor`."""
    tensor.index_copy_(0, copy_to_device(rows, tensor.device), values.to(tensor))
