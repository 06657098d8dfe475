"""The linear map from a component's activations to its contribution to the residual stream."""

import torch
from jaxtyping import Float
from torch import Tensor

from interact.kernels.matmul import linear
from interact.models.adapters.base import Adapter, Hook, identity

GAIN_PROBE_VALUE = 4096.0
"""A constant vector of this value makes an RMS norm's epsilon negligible, so the norm returns its gain."""


def compute_output_projection(
    adapter: Adapter, layer: int, hook: Hook, activations: Float[Tensor, "prompt width"]
) -> tuple[Float[Tensor, "prompt width"], Float[Tensor, "width d_model"] | None]:
    """Return rescaled `activations` and a matrix, whose product is what they add to the residual stream.

    The matrix is None if `hook` is already in the residual stream's basis.
    """
    if hook is Hook.RESID_PRE:
        return activations, None
    if adapter.residual_scale != 1:
        activations = activations * adapter.residual_scale
    if hook is Hook.MLP_OUT:
        return activations, None
    norm = adapter.get_post_norm(layer, hook)
    with adapter.upcast_to_float32():
        matrix = adapter.get_output_matrix(layer, hook).float()
        if norm is identity:
            return activations, matrix.to(adapter.device)
        # An RMS norm is a scale for each prompt, and then a gain for each coordinate.
        output = linear(activations.to(matrix.device), matrix.T)[None]
        gain = norm(torch.full_like(output[:, :1], GAIN_PROBE_VALUE))
        scale = norm(output).norm(dim=-1) / (output * gain).norm(dim=-1)
    return activations * scale.T.to(adapter.device), (matrix * gain[0]).to(adapter.device, torch.float32)
