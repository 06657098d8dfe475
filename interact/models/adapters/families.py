"""Each model family's differences from Llama. The keys of `FAMILIES` are transformers' `model_type`.

The adapter detects these from the modules instead: norm classes, grouped-query attention, soft caps, sinks and experts.
An unlisted family is treated as Llama, and falls back to the eager backend if verification fails.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Config = Any
"""A transformers config."""


class RotaryLayout(Enum):
    """Which coordinates of a head RoPE rotates as a pair, and how the model's cos and sin tables list the angles."""

    ROTATE_HALF = auto()
    """Coordinate i pairs with i + rotary_dim / 2. The table is two copies of the angles, concatenated."""
    ROTATE_HALF_COMPACT = auto()
    """The pairs are those of `ROTATE_HALF`. The table has each angle once."""
    INTERLEAVED = auto()
    """Coordinate 2i pairs with 2i + 1. The table repeats each angle twice consecutively."""

    def deduplicate_angles(self, table: Float[Tensor, "row _column"]) -> Float[Tensor, "row _pair"]:
        """Return the cos or sin `table` with one column for each pair."""
        if self is RotaryLayout.ROTATE_HALF:
            return table[:, : table.shape[1] // 2]
        return table[:, ::2] if self is RotaryLayout.INTERLEAVED else table

    def permute_to_halves(
        self, heads: Float[Tensor, "*heads d_head"], rotary_dim: int
    ) -> Float[Tensor, "*heads d_head"]:
        """Permute `heads` into rotate-half layout. Permuting both queries and keys preserves their dot products."""
        if self is not RotaryLayout.INTERLEAVED:
            return heads
        return torch.cat([heads[..., 0:rotary_dim:2], heads[..., 1:rotary_dim:2], heads[..., rotary_dim:]], -1)


def _get_sliding_window(config: Config, layer: int) -> int | None:
    layer_types = getattr(config, "layer_types", None)
    is_global = layer_types and layer_types[layer] == "full_attention"
    return None if is_global else getattr(config, "sliding_window", None)


@dataclass(frozen=True)
class Family:
    """The architectural settings that cannot be read from a model's modules. The defaults are Llama's."""

    is_post_norm: bool = False
    """Whether the norms follow attention and the MLP instead of preceding them."""
    has_full_width_qk_norm: bool = False
    """Whether the query and key norms treat all heads as one vector."""
    rotary_layout: RotaryLayout = RotaryLayout.ROTATE_HALF
    has_rope: Callable[[Config, int], bool] = lambda config, layer: True
    get_sliding_window: Callable[[Config, int], int | None] = _get_sliding_window
    attention_scale: float | None = None
    """The factor of the attention scores, if it is not 1 / √d_head and the module has no `scaling`."""
    position_offset: int = 0
    """The row of the position embedding matrix for position 0."""
    get_embedding_scale: Callable[[Config], float] = lambda config: 1.0
    get_residual_scale: Callable[[Config], float] = lambda config: 1.0
    """Returns the factor of the attention and MLP outputs, before they are added to the residual stream."""
    get_logit_scale: Callable[[Config], float] = lambda config: 1.0
    get_unsupported_reason: Callable[[Config], str | None] = lambda config: None
    """Returns why the tree backend cannot run the model, or None."""


OLMO = Family(is_post_norm=True, has_full_width_qk_norm=True)
GRANITE = Family(
    get_embedding_scale=lambda config: config.embedding_multiplier,
    get_residual_scale=lambda config: config.residual_multiplier,
    get_logit_scale=lambda config: 1 / config.logits_scaling,
)
FAMILIES = {
    "olmo2": OLMO,
    "olmo3": OLMO,
    "olmoe": Family(has_full_width_qk_norm=True),
    "smollm3": Family(has_rope=lambda config, layer: bool(config.no_rope_layers[layer])),
    "granite": GRANITE,
    "granitemoe": GRANITE,
    "granitemoehybrid": GRANITE,
    "gptj": Family(rotary_layout=RotaryLayout.INTERLEAVED),
    "cohere": Family(rotary_layout=RotaryLayout.INTERLEAVED, get_logit_scale=lambda config: config.logit_scale),
    "gpt_oss": Family(rotary_layout=RotaryLayout.ROTATE_HALF_COMPACT),
    "gpt_neo": Family(
        attention_scale=1.0,
        get_sliding_window=lambda config, layer: (
            config.window_size if config.attention_layers[layer] == "local" else None
        ),
    ),
    "opt": Family(
        position_offset=2,
        get_unsupported_reason=lambda config: (
            None if config.do_layer_norm_before else "it normalises the residual stream itself"
        ),
    ),
}
