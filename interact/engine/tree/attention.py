"""Tree attention for all model families: a query at any node attends to the KV cache slots on its path.

This module turns a batch's tiles into gather indices and a mask. `Kernels.attend` does the arithmetic.
"""

import math

import einops
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import embedding, pad

from interact.engine.indexing import copy_to_device
from interact.engine.tree.prefix_tree import NodePaths
from interact.engine.tree.tiles import TileLayout
from interact.kernels import get_kernels
from interact.kernels.attention import AttentionMetadata, RotaryFunction, ScoreOptions, compute_attention_weights
from interact.models.adapters.base import Block, RotaryEmbedding


class TreeAttention:
    """Attention for one batch of rows. The tiles, indices and rotary angles are computed once for all layers."""

    def __init__(self, paths: NodePaths) -> None:
        self._tiles = TileLayout(paths)
        self._metadata_cache: dict[tuple[int | None, torch.device], AttentionMetadata] = {}
        self._cos_sin_cache: dict[tuple[RotaryEmbedding, torch.device], tuple[Tensor, Tensor]] = {}

    def apply_rotary(self, heads: Float[Tensor, "row head d_head"], block: Block) -> Float[Tensor, "row head d_head"]:
        """Apply the rotary embedding of `block`, if any, to the queries or keys in `heads` at each row's position."""
        if block.rotary_embedding is None:
            return heads
        if (cache_key := (block.rotary_embedding, block.device)) not in self._cos_sin_cache:
            cos, sin = block.rotary_embedding(copy_to_device(self._tiles.positions, block.device))
            unrotated_width = heads.shape[-1] - 2 * cos.shape[-1]
            padded_cos = pad(cos.repeat(1, 2), (0, unrotated_width), value=1)
            self._cos_sin_cache[cache_key] = padded_cos[:, None], sin[:, None]
        rotated = RotaryFunction.apply(heads, *self._cos_sin_cache[cache_key])
        return rotated.to(heads.dtype)  # OLMo's angles are always float32

    def compute_head_outputs(
        self, queries: Float[Tensor, "row head d_head"], layer_cache: Float[Tensor, "2 node kv d_head"], block: Block
    ) -> Float[Tensor, "row head d_head"]:
        """Return each head's output (`hook_z`). `layer_cache` must already contain the rows' keys and values."""
        metadata = self._get_metadata(block, queries, layer_cache.shape[2])
        options = ScoreOptions(block.scale, block.soft_cap, block.sinks)
        return get_kernels(block.device).attend(queries, layer_cache, metadata, options)

    def compute_pattern(
        self, queries: Float[Tensor, "row head d_head"], layer_cache: Float[Tensor, "2 node kv d_head"], block: Block
    ) -> Float[Tensor, "row position head"]:
        """Return each head's attention weights by key position. Positions after the row's token have weight 0."""
        kv_head_count, d_head = layer_cache.shape[2:]
        metadata = self._get_metadata(block, queries, kv_head_count)
        flat_queries = queries.reshape(len(queries) * kv_head_count, -1)
        k = embedding(metadata.key_indices, layer_cache[0].flatten(0, 1))
        q = embedding(metadata.query_indices, flat_queries).view(len(k), kv_head_count, -1, d_head)
        options = ScoreOptions(block.scale, block.soft_cap, block.sinks)
        weights = compute_attention_weights(q, k, metadata.mask, options).reshape(metadata.query_indices.numel(), -1)
        weights_by_column = embedding(metadata.output_indices, weights).view(*queries.shape[:2], -1)
        columns = copy_to_device(self._tiles.map_positions_to_columns(), block.device)
        # Positions after the row's token select the appended column of zeros.
        return pad(weights_by_column, (0, 1)).take_along_dim(columns[:, None], 2).mT

    def _get_metadata(
        self, block: Block, queries: Float[Tensor, "row head d_head"], kv_head_count: int
    ) -> AttentionMetadata:
        if (cache_key := (block.sliding_window, block.device)) not in self._metadata_cache:
            group_size = queries.shape[1] // kv_head_count
            self._metadata_cache[cache_key] = self._build_metadata(block, kv_head_count, group_size, queries.dtype)
        return self._metadata_cache[cache_key]

    def _build_metadata(
        self, block: Block, kv_head_count: int, group_size: int, dtype: torch.dtype
    ) -> AttentionMetadata:
        """Expand the tiles' rows and nodes to indices per KV head. `group_size` query heads share each KV head."""
        tiles = self._tiles
        device = block.device
        mask = torch.where(copy_to_device(tiles.build_mask(block.sliding_window), device), -math.inf, 0).to(dtype)
        mask = einops.repeat(mask, "tile height key -> tile 1 (height group) key", group=group_size)
        kv_heads = np.arange(kv_head_count)
        query_indices = tiles.rows[:, None] * kv_head_count + kv_heads[:, None]
        key_indices = tiles.nodes[:, None] * kv_head_count + kv_heads[:, None]
        tile_indices, offsets = tiles.locate_rows()
        output_shape = (len(tiles.rows), kv_head_count, tiles.rows.shape[1])
        output_indices = np.ravel_multi_index((tile_indices[:, None], kv_heads, offsets[:, None]), output_shape)
        return AttentionMetadata(
            copy_to_device(query_indices, device),
            copy_to_device(key_indices, device),
            mask,
            copy_to_device(output_indices, device),
        )
