"""Entry points that route matmuls to the kernels of their input's device."""

from collections.abc import Callable
from typing import Any, no_type_check

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from interact.kernels import get_kernels


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear` with the fastest kernel for `input`. Only `input` gets a gradient."""
    return get_kernels(input.device).linear(input, weight, bias)


class FastMatmulMode(TorchFunctionMode):
    """A mode that routes the matmuls of a model's modules through `linear`, and skips copies of their weights."""

    @no_type_check  # it intercepts every operation, so runtime type checks would slow the tests
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            return func(*args, **kwargs)
        if func is functional.linear:
            return linear(*args)
        if func is torch.addmm and args[0].ndim == 1:
            return linear(args[1], args[2].T, args[0])
        if func is Tensor.contiguous and isinstance(args[0]._base, nn.Parameter):
            return args[0]  # HookedTransformer transposes each matrix into a copy, but every kernel reads strides
        return func(*args)
