"""The tree backend's forward pass: packed tokens run through the blocks and attend to their ancestors' KV cache."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad

from interact.engine.hook_dispatcher import HookDispatcher
from interact.engine.indexing import copy_to_device, gather_rows
from interact.engine.prompts import PADDING
from interact.engine.reader_inputs import dispatch_reader_inputs
from interact.engine.tree.attention import TreeAttention
from interact.engine.tree.prefix_tree import NodePaths, PrefixTree
from interact.kernels import get_kernels
from interact.kernels.matmul import FastMatmulMode
from interact.models.adapters.base import PROJECTION_BY_INPUT_HOOK, Adapter, Block, Hook, TensorFunction, identity
from interact.models.hooks import attach_output_hooks

HookLookup = Callable[[Hook], TensorFunction]
"""Returns the function to apply to the activation at a hook of the current layer."""


class KVCache:
    """Keys and values at every layer: one partition's nodes, followed by scratch slots for the running batch."""

    def __init__(self, adapter: Adapter, slot_count: int, dtype: torch.dtype) -> None:
        shape = (2, slot_count, adapter.d_kv // adapter.d_head, adapter.d_head)
        self.layers = [get_kernels(block.device).allocate_uninitialized(shape, dtype) for block in adapter.blocks]
        self.tree: PrefixTree | None = None
        """The resident partition, or None until its prefill has finished."""

    def ensure_capacity(self, slot_count: int) -> None:
        """Grow to at least `slot_count` slots. This is needed when one row has more tokens than the batch size."""
        for layer, layer_cache in enumerate(self.layers):
            if slot_count > layer_cache.shape[1]:
                self.layers[layer] = pad(layer_cache, (0, 0, 0, 0, 0, slot_count - layer_cache.shape[1]))


def embed_tokens(
    adapter: Adapter, token_ids: Int[np.ndarray, " row"], positions: Int[np.ndarray, " row"]
) -> Float[Tensor, "row d_model"]:
    device = adapter.blocks[0].device
    return adapter.embed_tokens(copy_to_device(token_ids.astype(np.int64), device), copy_to_device(positions, device))


def apply_final_norm(adapter: Adapter, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
    return adapter.model.ln_final(resid[None].to(adapter.blocks[-1].device))[0]


def forward_layers(
    adapter: Adapter,
    kv_cache: KVCache,
    resid: Float[Tensor, "row d_model"],
    paths: NodePaths,
    first_slot: int,
    layers: range,
    dispatcher: HookDispatcher | None = None,
    output_rows: Int[np.ndarray, " _output_row"] | None = None,
) -> Float[Tensor, "_output d_model"]:
    """Run packed tokens through `layers`, and return their residual stream after the last of them.

    The model's modules see the rows as one sequence. Only attention uses the tree structure. Each layer writes the
    keys and values of all rows before it attends, so a row may be an ancestor of another row.

    Under autograd, `kv_cache` is not modified. Each layer concatenates the cached slots on `paths` with the rows' keys
    and values instead, so that the gradient flows through the latter.

    Args:
        adapter: The model.
        kv_cache: Contains the keys and values of every ancestor that is not itself a row.
        resid: The residual stream before `layers[0]`, with one row per token.
        paths: The slots that each row attends to, ending with the slot of the row itself.
        first_slot: Row i writes its keys and values to slot `first_slot + i`.
        layers: The consecutive layers to run.
        dispatcher: Applies the edits and records activations at each hook.
        output_rows: The rows to return, by default all. In the last layer, the others compute only keys and values.
    """
    slots = slice(first_slot, first_slot + len(paths))
    cached_slots = None
    if torch.is_grad_enabled():
        used_slots = np.unique(paths[paths != PADDING])
        cached_slots = used_slots[used_slots < first_slot]
        paths = np.where(paths == PADDING, PADDING, np.searchsorted(used_slots, paths))
    else:
        kv_cache.ensure_capacity(slots.stop)
    attention = TreeAttention(paths)
    stream = resid[None]
    for layer in layers:
        block = adapter.blocks[layer]
        layer_cache = kv_cache.layers[layer]
        get_hook = partial(_get_hook_function, dispatcher, layer)
        stream = get_hook(Hook.RESID_PRE)(stream.to(block.device))
        with attach_output_hooks(_build_head_input_hooks(adapter, dispatcher, layer, stream[0])):
            q, k, v = project_qkv(block, stream)
        if cached_slots is None:
            layer_cache[0, slots] = attention.apply_rotary(k[0], block)
            layer_cache[1, slots] = v[0]
        else:
            cached = layer_cache.index_select(1, copy_to_device(cached_slots, block.device))
            layer_cache = torch.cat([cached, torch.stack([attention.apply_rotary(k[0], block), v[0]])], 1)
        if output_rows is not None and layer == layers[-1]:
            stream = gather_rows(stream[0], output_rows)[None]
            if not len(output_rows):
                break
            q = gather_rows(q[0], output_rows)[None]
            attention = TreeAttention(paths[output_rows])
            if dispatcher:
                dispatcher.restrict_to_tokens(output_rows)
        queries = attention.apply_rotary(q[0], block)
        if (record_pattern := get_hook(Hook.PATTERN)) is not identity:
            record_pattern(attention.compute_pattern(queries, layer_cache, block).flatten(1))
        resid_mid = add_attention(block, stream, attention.compute_head_outputs(queries, layer_cache, block), get_hook)
        stream = add_mlp(block, stream, resid_mid, get_hook)
    return stream[0]


def project_qkv(block: Block, resid_pre: Float[Tensor, "1 row d_model"]) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise `resid_pre`, and return its queries, keys and values before the rotary embedding."""
    with FastMatmulMode():
        return block.project_qkv(block.attn_norm(resid_pre))


def add_attention(
    block: Block,
    resid_pre: Float[Tensor, "1 row d_model"],
    head_outputs: Float[Tensor, "row head d_head"],
    get_hook: HookLookup,
) -> Float[Tensor, "1 row d_model"]:
    """Return `resid_mid`: `resid_pre` plus the output projection of `head_outputs`."""
    concatenated_heads = get_hook(Hook.HEADS)(head_outputs.flatten(1)[None])
    with FastMatmulMode():
        return resid_pre.add(block.attn_post_norm(block.attn_out(concatenated_heads)), alpha=block.residual_scale)


def add_mlp(
    block: Block,
    resid_pre: Float[Tensor, "1 row d_model"],
    resid_mid: Float[Tensor, "1 row d_model"],
    get_hook: HookLookup,
) -> Float[Tensor, "1 row d_model"]:
    """Return `resid_post`: `resid_mid` plus the MLP's output. The MLP of a parallel block reads `resid_pre`."""
    with FastMatmulMode():
        normed = block.mlp_norm(get_hook(Hook.MLP_IN)(resid_pre if block.is_parallel else resid_mid))
        mlp_out = block.mlp_post_norm(block.mlp(normed, get_hook(Hook.NEURONS)))
    return get_hook(Hook.RESID_POST)(resid_mid.add(get_hook(Hook.MLP_OUT)(mlp_out), alpha=block.residual_scale))


def _build_head_input_hooks(
    adapter: Adapter, dispatcher: HookDispatcher | None, layer: int, resid: Float[Tensor, "row d_model"]
) -> dict[nn.Module, TensorFunction]:
    """Return a hook for each projection of `layer` at whose input `dispatcher` has sites. `resid` is that input."""
    return {
        adapter.get_hook_point(layer, hook): partial(dispatch_reader_inputs, adapter, dispatcher, layer, hook, resid)
        for hook in PROJECTION_BY_INPUT_HOOK
        if dispatcher and (layer, hook) in dispatcher.sites_by_hook
    }


def _get_hook_function(dispatcher: HookDispatcher | None, layer: int, hook: Hook) -> TensorFunction:
    """Return a function that passes an activation to `dispatcher`, or the identity if it has no site at `hook`."""
    if dispatcher is None or (layer, hook) not in dispatcher.sites_by_hook:
        return identity
    return lambda activation: dispatcher.dispatch_hook(layer, hook, activation.flatten(0, -2)).reshape(activation.shape)
