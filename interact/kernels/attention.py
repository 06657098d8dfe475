"""The inputs of tiled attention, its explicit softmax, and the rotary embedding."""

from typing import Any, NamedTuple

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor

TileQueries = Float[Tensor, "tile kv query d_head"]
"""The "query" axis is a tile's height times the number of query heads per KV head."""
TileKeys = Float[Tensor, "tile kv key d_head"]
TileMask = Float[Tensor, "tile 1 query key"]


class AttentionMetadata(NamedTuple):
    """Gather indices and the additive mask, shared by all layers with the same sliding window and device.

    The indices address matrices with one row per (token, KV head), so a gather yields attention's layout without a
    transpose.
    """

    query_indices: Int[Tensor, "tile kv height"]
    key_indices: Int[Tensor, "tile kv key"]
    mask: TileMask
    output_indices: Int[Tensor, "row kv"]


class ScoreOptions(NamedTuple):
    """The settings of one layer's attention scores."""

    scale: float
    soft_cap: float | None
    sinks: Float[Tensor, " head"] | None
    """Each head's attention sink: an extra score in the softmax, without a token or a value."""


def compute_attention_weights(
    q: TileQueries, k: TileKeys, mask: TileMask, options: ScoreOptions
) -> Float[Tensor, "tile kv query key"]:
    """Return the masked softmax of the attention scores, with the scale, soft cap and attention sinks of `options`."""
    scale, soft_cap, sinks = options
    scores = q @ k.mT
    if soft_cap:
        scores = scores.mul_(scale / soft_cap).tanh_()
    output_buffer = None if scores.requires_grad else scores  # autograd does not support out=
    scores = torch.add(mask, scores, alpha=soft_cap or scale, out=output_buffer)
    if sinks is None:
        return scores.softmax(-1)
    # A sink is an extra column that takes probability mass in the softmax and has no value vector.
    tile_count, kv_head_count, query_count, _ = q.shape
    sizes = {"tile": tile_count, "kv": kv_head_count, "height": query_count * kv_head_count // len(sinks)}
    sink_scores = einops.repeat(sinks, "(kv group) -> tile kv (height group) 1", **sizes)
    return torch.cat([scores, sink_scores.to(scores)], -1).softmax(-1)[..., :-1]


class RotaryFunction(torch.autograd.Function):
    """NeoX-style rotary embedding, which pairs coordinate i with i + `pair_count`. Its backward is its inverse."""

    @staticmethod
    def forward(context: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.cos_sin = cos, sin
        pair_count = sin.shape[-1]
        rotated = heads * cos
        rotated[..., :pair_count].addcmul_(heads[..., pair_count : 2 * pair_count], sin, value=-1)
        rotated[..., pair_count : 2 * pair_count].addcmul_(heads[..., :pair_count], sin)
        return rotated

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.cos_sin
        return RotaryFunction.apply(gradients[0], cos, -sin), None, None
