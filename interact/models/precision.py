"""Upcasting of half-precision models to float32, and tolerances for rounding error."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from interact.kernels import get_kernels

aten = torch.ops.aten
HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT32_RTOL = 1e-4
"""The relative tolerance between two float32 implementations of the same computation."""


def upcast_to_float32(is_enabled: bool = True) -> AbstractContextManager[Any]:
    """Return a context in which half-precision operations run in float32, on a temporary copy of each weight."""
    return _Float32UpcastMode() if is_enabled else nullcontext()


class _Float32UpcastMode(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is aten.clone.default:  # weights are cast only when they are used
            return func(*args, **kwargs)
        if func in (aten.embedding.default, aten.index.Tensor, aten.index_select.default):  # cast only the result
            return _upcast_value(func(*args, **kwargs))
        if func in (aten.mm.default, aten.addmm.default) and args[-1].dtype in HALF_DTYPES and not kwargs:
            *bias, inputs, matrix = args
            return get_kernels(matrix.device).multiply_in_float32(inputs, matrix.T, *bias)
        mutated_count = 1 if func._schema.is_mutable else 0  # an in-place operand must not be copied
        upcast_args = tree_map(_upcast_value, args[mutated_count:])
        return func(*args[:mutated_count], *upcast_args, **tree_map(_upcast_value, kwargs))


def _upcast_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value


@contextmanager
def use_standard_numerics() -> Iterator[None]:
    """Disable autograd, inference mode, autocast, reduced-precision matmuls and cuDNN attention until exit.

    The caller's settings would otherwise change the results, or the tensors that outlive the call.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        backends: Any = torch.backends
        for backend in (backends.cuda.matmul, backends.mkldnn.matmul):
            if backend.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        # cuDNN builds a plan for each new shape of attention, and a study has hundreds.
        stack.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
        backends.cuda.enable_cudnn_sdp(False)
        yield


def compute_relative_error(
    values: Float[Tensor, "*vectors width"], reference: Float[Tensor, "*vectors width"]
) -> float:
    """Return the largest relative L2 error of a vector of `values`, or infinity if any value is not finite."""
    values = values.cpu().double()
    reference = reference.cpu().double()
    errors = (values - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-30)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def compute_tolerance(rounding_error: float, dtype: torch.dtype) -> float:
    """Return the relative tolerance for a result that `perturb_by_ulp` changed by `rounding_error`.

    If `rounding_error` is implausibly large for `dtype`, the measurement failed, and the result is `FLOAT32_RTOL`.
    """
    max_plausible_error = 0.2 if dtype in HALF_DTYPES else 1e-3
    return max(FLOAT32_RTOL, 3 * rounding_error) if rounding_error <= max_plausible_error else FLOAT32_RTOL


def perturb_by_ulp(values: Float[Tensor, "*shape"], dtype: torch.dtype, step_count: int = 1) -> Float[Tensor, "*shape"]:
    """Move each of `values` up or down by about `step_count` units in the last place (ULP) of `dtype`."""
    direction = (values.roll(1, -1) - values).sign()
    return values * (1 + step_count * torch.finfo(dtype).eps * direction)


def require_finite(values: Tensor, description: str, dtype: torch.dtype = torch.float32) -> None:
    """Raise `FloatingPointError`, naming `description`, if `values` has NaN or infinity or would overflow `dtype`."""
    low, high = torch.stack(values.aminmax()).tolist()
    max_value = torch.finfo(dtype).max
    if not -max_value <= low <= high <= max_value:
        raise FloatingPointError(
            f"{description} are not finite. If the model is in float16, it overflows: use bfloat16 or float32. "
            "Otherwise check its weights, and your edits and hooks."
        )
