"""Fused kernels for common norms and MLPs, which use a model's weights in fewer memory passes than its modules.

An adapter substitutes them only for classes that are known to be equivalent. Any other module runs unchanged.
"""

from typing import Any

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interact.kernels import get_kernels
from interact.kernels.base import Kernels, LinearFunction, TensorFunction, gelu_tanh, silu_

WeightAndBias = tuple[Float[Tensor, "_d_out _d_in"], Float[Tensor, " _d_out"] | None]

ACTIVATION_NAMES: dict[TensorFunction, tuple[str, ...]] = {
    silu_: ("silu", "SiLU", "SiLUActivation"),
    functional.gelu: ("gelu", "GELUActivation"),
    gelu_tanh: ("gelu_new", "gelu_pytorch_tanh", "NewGELUActivation", "GELUTanh"),
}
"""Maps each activation to the names of its equivalent functions and classes in TransformerLens and transformers."""


def make_rms_norm(weight: Float[Tensor, " d_model"] | None, eps: float) -> TensorFunction:
    return lambda x: get_kernels(x.device).apply_rms_norm(x, weight, eps)


def make_layer_norm(
    weight: Float[Tensor, " d_model"] | None, bias: Float[Tensor, " d_model"] | None, eps: float
) -> TensorFunction:
    return lambda x: functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


class FusedMLP:
    """An MLP that computes out_proj(activation(in_proj(x)) × gated_proj(x)), where `gated_proj` is optional."""

    def __init__(
        self,
        in_proj: WeightAndBias,
        activation: TensorFunction,
        gated_proj: WeightAndBias | None,
        out_proj: WeightAndBias,
    ) -> None:
        name = getattr(activation, "__name__", type(activation).__name__)
        self._activation = next((kernel for kernel, names in ACTIVATION_NAMES.items() if name in names), activation)
        self._in_proj = in_proj
        self._gated_proj = gated_proj
        self._out_proj = out_proj

    def __call__(self, x: Tensor, neuron_hook: TensorFunction) -> Tensor:
        kernels = get_kernels(x.device)
        return kernels.linear(neuron_hook(self._compute_neurons(kernels, x)), *self._out_proj)

    def forward_gradient_only(self, x: Tensor, neuron_hook: TensorFunction) -> Tensor:
        """Return zeros that backpropagate like the MLP's output, which skips the forward matmul of `out_proj`."""
        kernels = get_kernels(x.device)
        weight, _ = self._out_proj
        return _GradientOnlyLinear.apply(kernels, neuron_hook(self._compute_neurons(kernels, x)), weight.detach(), None)

    def _compute_neurons(self, kernels: Kernels, x: Tensor) -> Tensor:
        neurons = kernels.linear(x, *self._in_proj, self._activation)
        if self._gated_proj is None:
            return neurons
        gated = kernels.linear(x, *self._gated_proj)
        return neurons * gated if neurons.requires_grad else neurons.mul_(gated)


class _GradientOnlyLinear(LinearFunction):
    """A `LinearFunction` whose output is never read: it returns zeros, and only its backward pass multiplies."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.kernels, ctx.weight = kernels, weight
        return input.new_zeros(()).expand(*input.shape[:-1], len(weight))
