"""Selection of a model's device and dtype, and queries of the memory that is free on it."""

from typing import Any

import psutil
import torch

from interact.errors import UnsupportedError
from interact.models.precision import HALF_DTYPES
from interact.storage.workers import get_worker_info

BYTES_PER_GB = 1e9
MAX_FLOAT32_MEMORY_FRACTION = 0.8
"""On a GPU, float32 is the default only if the weights take at most this fraction of the free memory."""
MAX_DEFAULT_CPU_BUDGET_BYTES = 8 * BYTES_PER_GB
"""More gains little, and other processes may need the machine's free memory."""


def get_default_device() -> str:
    """Return the CUDA device of this process's local rank, or else MPS, or else the CPU."""
    if torch.cuda.is_available():
        return f"cuda:{get_worker_info().local_rank % torch.cuda.device_count()}"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def is_accelerator(device: str | None) -> bool:
    """Return whether `device`, or the default device if it is None, is not a CPU."""
    return not (device or get_default_device()).startswith("cpu")


def validate_device(device: str | torch.device) -> torch.device:
    """Return `device` as a `torch.device`. Raise `ValueError` if no tensor can be allocated on it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(
            f"Cannot use the device {device!r} ({error}). Choose cpu, or cuda or mps where there is a GPU."
        ) from None


def get_free_bytes(device: torch.device) -> float:
    """Return the free memory of `device` in bytes, including unused blocks of torch's caching allocator."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available


def compute_default_budget_bytes(device: torch.device) -> float:
    """Return the default of `memory_gb` on `device`, in bytes. The workers of one machine share its host memory."""
    if device.type == "cpu":
        return min(MAX_DEFAULT_CPU_BUDGET_BYTES, 0.6 * get_free_bytes(device) / get_worker_info().local_count)
    return 0.8 * get_free_bytes(device)


def resolve_device_map(device_map: str | dict[str, Any]) -> list[torch.device]:
    """Return the devices that `device_map` may shard a model across. Raise `UnsupportedError` if it offloads."""
    if isinstance(device_map, str):
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        is_strategy = device_map in ("auto", "balanced", "balanced_low_0", "sequential")
        return gpus if is_strategy and gpus else [validate_device(get_default_device() if is_strategy else device_map)]
    device_names = {f"cuda:{device}" if isinstance(device, int) else str(device) for device in device_map.values()}
    if "disk" in device_names or ("cpu" in device_names and len(device_names) > 1):
        raise UnsupportedError(
            "device_map offloads weights to CPU or disk, which TransformerLens does not support. "
            'Use more GPUs, a quantised checkpoint, or device="cpu".'
        )
    return list(map(validate_device, device_names))


def select_dtype(dtype: str | torch.dtype | None, devices: list[torch.device], parameter_count: int) -> torch.dtype:
    """Validate `dtype`, or if it is None, return the default for `parameter_count` parameters on `devices`.

    Float16 is a safe fallback: an overflow raises an error, and the terms are still computed in float32.
    """
    if dtype is not None:
        torch_dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        if not isinstance(torch_dtype, torch.dtype) or torch_dtype not in (torch.float64, torch.float32, *HALF_DTYPES):
            raise ValueError(f"Unknown dtype {dtype!r}. Choose float32, bfloat16 or float16.")
        return torch_dtype
    if devices[0].type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    can_fit_float32 = 4 * parameter_count <= MAX_FLOAT32_MEMORY_FRACTION * sum(map(get_free_bytes, devices))
    return torch.float32 if can_fit_float32 or devices[0].type == "cpu" else torch.float16


def validate_model_size(name: str, parameter_count: int, dtype: torch.dtype, devices: list[torch.device]) -> None:
    """Raise `MemoryError` if `parameter_count` parameters of `dtype` do not fit on `devices`.

    Host memory can be swapped, so on a CPU the limit is the total memory instead of the free memory.
    """
    is_cpu = devices[0].type == "cpu"
    capacity_bytes = psutil.virtual_memory().total if is_cpu else sum(map(get_free_bytes, devices))
    if (required_bytes := parameter_count * dtype.itemsize) <= capacity_bytes:
        return
    hints = []
    if dtype.itemsize > 2 and 2 * parameter_count <= capacity_bytes:
        hints.append('dtype="bfloat16"' if is_cpu else 'dtype="float16"')
    if len(devices) < torch.cuda.device_count():
        hints.append('device_map="auto"')
    hints += ["a quantised checkpoint", "a smaller model" if is_cpu else 'device="cpu"']
    device_names = " and ".join(map(str, devices))
    dtype_name = str(dtype).removeprefix("torch.")
    raise MemoryError(
        f"{name} takes {required_bytes / BYTES_PER_GB:.3g} GB in {dtype_name}, and there are "
        f"{capacity_bytes / BYTES_PER_GB:.3g} GB on {device_names}. Use {', or '.join(hints)}."
    )
