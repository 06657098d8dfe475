"""The tree backend's backward pass: gradient checkpointing on the prefix tree, with a checkpoint at every layer.

Each layer is recomputed under autograd from its captured input, so only one layer's activations exist at a time.
Prompts that share a node share its gradient, which is the sum of theirs. No weight gradients are computed.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.indexing import gather_rows, scatter_rows
from interact.engine.interventions import LAST_TOKEN, Recording, Site
from interact.engine.memory.budget import BATCH_FRACTION, INDEX_BYTES_PER_POSITION
from interact.engine.objective import (
    AUTOGRAD_MEMORY_FACTOR,
    BYTES_PER_LOGIT,
    OUTPUT_HOOKS,
    Gradient,
    Objective,
    compute_input_gradients,
    sum_finite_scores,
)
from interact.engine.prompts import PADDING
from interact.engine.readout.logits import compute_logit_chunks
from interact.engine.tree.attention import TreeAttention
from interact.engine.tree.capture import TreeCapture
from interact.engine.tree.forward import add_attention, add_mlp, apply_final_norm, project_qkv
from interact.engine.tree.prefix_tree import PrefixTree
from interact.engine.tree.recompute_plan import RecomputePlan, TokenRanges
from interact.kernels.fused import FusedMLP
from interact.models.adapters.base import QKV_HOOKS, Block, Hook, TensorFunction, identity
from interact.models.hooks import attach_output_hooks

HEAD_TENSOR_COUNT = 16
"""Tensors of all heads per token: queries, keys, values and outputs, before and after rotation, with gradients."""


class _MicroBatch:
    """Prompts of one partition that are differentiated together.

    All their tokens are recomputed from the root. The gradient must flow through the keys and values of earlier
    tokens, so the KV cache is not used.
    """

    def __init__(
        self, tree: PrefixTree, tree_indices: Int[np.ndarray, " row"], objective: Objective, token_offset: int
    ) -> None:
        self.tree = tree
        self.prompt_indices = tree.prompt_indices[tree_indices]
        self.is_scored = bool(objective.is_scored[self.prompt_indices[0]])
        """Whether the prompts contribute to the objective: all or none do. If none, only activations are needed."""
        self.continuations = objective.continuations[self.prompt_indices]
        ranges = _compute_token_ranges(tree, tree_indices, objective)
        self.plan = RecomputePlan(tree, tree_indices, ranges, self.continuations)
        self.token_slice = slice(token_offset, token_offset + len(self.plan.token_rows))
        """The rows of this micro-batch in the buffers, which concatenate the tokens of all micro-batches."""

    @cached_property
    def attention(self) -> TreeAttention:
        """Attention over the micro-batch's tokens alone, with scratch slots converted to token indices."""
        paths = self.plan.paths
        return TreeAttention(np.where(paths == PADDING, PADDING, paths - self.tree.node_count))

    def write_to_buffer(self, values: Float[Tensor, "..."], buffer: Float[Tensor, "token width"]) -> None:
        buffer[self.token_slice] = values.detach().reshape(-1, buffer.shape[1]).to(buffer.device)


def _compute_token_ranges(tree: PrefixTree, tree_indices: Int[np.ndarray, " row"], objective: Objective) -> TokenRanges:
    """Return ranges over whole prompts, in which prompts share a token only if `objective` may sum its gradients."""
    prompt_indices = tree.prompt_indices[tree_indices]
    sharing_keys = [(position, group_ids[prompt_indices]) for position, group_ids in objective.group_ids.items()]
    return TokenRanges.from_rows(tree, tree_indices, sharing_keys, [LAST_TOKEN], is_from_root=True)


class TreeBackwardPass:
    """One backward pass of `objective` over all prompts of `backend`.

    Layers are the outer loop and micro-batches the inner loop. One buffer carries the residual stream's gradient for
    all tokens from layer to layer.
    """

    def __init__(self, backend: TreeCapture, objective: Objective) -> None:
        self._backend = backend
        self._adapter = backend.adapter
        self._objective = objective
        self._micro_batch_specs: list[tuple[PrefixTree, np.ndarray, int]] = []
        """The partition, tree indices and token offset from which each micro-batch can be rebuilt."""
        self._token_indices = {position: np.empty(len(backend.prompts), dtype=int) for position in objective.group_ids}
        """For each position, each prompt's row in the buffers."""
        self._cached_micro_batches: list[_MicroBatch] = []
        self._token_count = 0
        self._plan_micro_batches()

    def compute_gradients(self) -> Iterator[dict[Site, Gradient]]:
        """Yield the gradients at each layer's sites, from the last layer to the first. All layers reuse the buffers."""
        adapter = self._adapter
        n_layers = adapter.n_layers
        # Prompts that share a token form a group, which the first of them represents.
        groups = {position: np.unique(indices, return_index=True) for position, indices in self._token_indices.items()}
        hooks = dict.fromkeys(
            hook for layer in (0, n_layers - 1) for hook in self._objective.get_layer_hooks(layer, n_layers)
        )
        output_hooks = [hook for hook in hooks if hook in OUTPUT_HOOKS]
        widths = [adapter.d_model, *(adapter.get_width(0, hook) for hook in (*hooks, *output_hooks))]
        sizes = [self._token_count * width for width in widths]
        storage = self._backend.budget.allocate_buffer((sum(sizes),), self._backend.dtype)
        resid_gradient, *buffers = (buffer.view(self._token_count, -1) for buffer in storage.split(sizes))
        gradients = dict(zip(hooks, buffers, strict=False))
        activations = dict(zip(output_hooks, buffers[len(hooks) :], strict=True))

        for buffer in (resid_gradient, *gradients.values()):
            buffer.zero_()
        self._backpropagate_logits(resid_gradient)
        for layer in reversed(range(n_layers)):
            layer_hooks = self._objective.get_layer_hooks(layer, n_layers)
            for micro_batch in self._iterate_micro_batches():
                self._backpropagate_layer(micro_batch, layer, layer_hooks, resid_gradient, gradients, activations)
            yield {
                Site(layer, hook, position): Gradient(
                    Recording(gradients[hook], token_indices),
                    prompt_indices,
                    Recording(activations[hook], self._token_indices[position]) if hook in activations else None,
                )
                for hook in layer_hooks
                for position, (token_indices, prompt_indices) in groups.items()
            }

    def _plan_micro_batches(self) -> None:
        """Split each partition's scored and unscored prompts into micro-batches, and assign their buffer rows."""
        backend = self._backend
        head_bytes = HEAD_TENSOR_COUNT * backend.adapter.n_heads * backend.adapter.d_head * backend.dtype.itemsize
        row_bytes = AUTOGRAD_MEMORY_FACTOR * backend.row_bytes + head_bytes
        batch_size = min(backend.batch_size, backend.budget.compute_batch_size(row_bytes))
        index_bytes = 0

        def add_micro_batch(tree: PrefixTree, tree_indices: np.ndarray, rows: slice) -> None:
            nonlocal index_bytes
            self._micro_batch_specs.append((tree, tree_indices[rows], self._token_count))
            micro_batch = _MicroBatch(tree, tree_indices[rows], self._objective, self._token_count)
            for position, token_indices in self._token_indices.items():
                local_indices = micro_batch.plan.get_token_indices(position)
                token_indices[micro_batch.prompt_indices] = self._token_count + local_indices
            self._token_count = micro_batch.token_slice.stop
            index_bytes += INDEX_BYTES_PER_POSITION * micro_batch.plan.paths.size
            if index_bytes <= backend.budget.get_share_bytes(BATCH_FRACTION):
                self._cached_micro_batches.append(micro_batch)

        for tree in backend.trees:
            is_scored = self._objective.is_scored[tree.prompt_indices]
            for tree_indices in filter(len, (np.flatnonzero(is_scored), np.flatnonzero(~is_scored))):
                continuations = self._objective.continuations[tree.prompt_indices[tree_indices]]
                token_counts = _compute_token_ranges(tree, tree_indices, self._objective).count_tokens(continuations)
                backend.budget.run_in_ragged_batches(
                    token_counts, batch_size, partial(add_micro_batch, tree, tree_indices)
                )

    def _iterate_micro_batches(self) -> Iterator[_MicroBatch]:
        """Yield the cached micro-batches, then rebuild those whose index arrays did not fit in `BATCH_FRACTION`."""
        yield from self._cached_micro_batches
        for tree, tree_indices, token_offset in self._micro_batch_specs[len(self._cached_micro_batches) :]:
            yield _MicroBatch(tree, tree_indices, self._objective, token_offset)

    def _backpropagate_logits(self, resid_gradient: Float[Tensor, "token d_model"]) -> None:
        """Fill `resid_gradient` with the gradient of the mean score with respect to the final residual stream."""
        backend = self._backend
        adapter = self._adapter
        score_counts = []

        def run_chunk(micro_batch: _MicroBatch, resid: Tensor, rows: slice) -> None:
            continuations = micro_batch.continuations
            is_in_chunk = (continuations.rows >= rows.start) & (continuations.rows < rows.stop)
            token_indices = micro_batch.plan.scored_indices[is_in_chunk]
            with torch.enable_grad(), backend.use_precision():
                final_resid = gather_rows(resid, token_indices).requires_grad_()
                (logits,) = compute_logit_chunks(adapter, apply_final_norm(adapter, final_resid), adapter.d_vocab)
                score_sum, score_count = sum_finite_scores(
                    self._objective.compute_scores(logits, micro_batch.prompt_indices[rows], continuations[rows])
                )
                (gradient,) = torch.autograd.grad(score_sum, final_resid)
            scatter_rows(resid_gradient[micro_batch.token_slice], token_indices, gradient)
            score_counts.append(score_count)

        # A chunk's logits have no more elements than the MLP activations of a full batch.
        max_chunk_size = max(1, backend.budget.max_batch_size * adapter.d_mlp // adapter.d_vocab)
        chunk_size = min(max_chunk_size, backend.budget.compute_batch_size(BYTES_PER_LOGIT * adapter.d_vocab))
        for micro_batch in self._iterate_micro_batches():
            if micro_batch.is_scored:
                continuations = micro_batch.continuations
                resid = backend.gather_residuals(
                    adapter.n_layers - 1, micro_batch.tree, micro_batch.plan, continuations
                )
                backend.budget.run_in_ragged_batches(
                    continuations.token_counts, chunk_size, partial(run_chunk, micro_batch, resid)
                )
        resid_gradient.div_(torch.stack(score_counts).sum().to(resid_gradient.device))

    def _backpropagate_layer(
        self,
        micro_batch: _MicroBatch,
        layer: int,
        hooks: list[Hook],
        resid_gradient: Float[Tensor, "token d_model"],
        gradients: dict[Hook, Tensor],
        activations: dict[Hook, Tensor],
    ) -> None:
        """Propagate `resid_gradient` in place from the output of `layer` to its input, for one micro-batch.

        Also fill the micro-batch's rows of `gradients` and `activations` at `hooks`. An unscored micro-batch has no
        gradient, so it runs only through attention.
        """
        block = self._adapter.blocks[layer]
        attention = micro_batch.attention
        gather_residuals = self._backend.gather_residuals
        captured_input, captured_output = (
            gather_residuals(index, micro_batch.tree, micro_batch.plan, micro_batch.continuations).to(block.device)
            for index in (layer - 1, layer)
        )
        saved_activations: dict[Hook, Tensor] = {}
        get_hook = partial(_make_saving_hook, saved_activations, hooks)
        qkv_hooks = {self._adapter.get_hook_point(layer, hook): get_hook(hook) for hook in QKV_HOOKS if hook in hooks}
        with torch.set_grad_enabled(micro_batch.is_scored), self._backend.use_precision():
            layer_input = captured_input[None].requires_grad_(micro_batch.is_scored)
            resid_pre = get_hook(Hook.RESID_PRE)(layer_input)
            with attach_output_hooks(qkv_hooks):
                q, k, v = project_qkv(block, resid_pre)
            keys_and_values = torch.stack([attention.apply_rotary(k[0], block), v[0]])
            head_outputs = attention.compute_head_outputs(attention.apply_rotary(q[0], block), keys_and_values, block)
            resid_mid = add_attention(block, resid_pre, head_outputs, get_hook)
            if micro_batch.is_scored:
                resid_post = add_mlp(_skip_down_projection(block), resid_pre, resid_mid, get_hook)
                output_gradient = resid_gradient[None, micro_batch.token_slice].to(resid_post.device)
                inputs = [layer_input, *(saved_activations[hook] for hook in hooks)]
                input_gradient, *hook_gradients = compute_input_gradients(resid_post, inputs, output_gradient)
                for hook, gradient in zip(hooks, hook_gradients, strict=True):
                    micro_batch.write_to_buffer(gradient, gradients[hook])
                micro_batch.write_to_buffer(input_gradient, resid_gradient)
        # The MLP may not have computed its output, so recover it from the captured output of the layer.
        mlp_out = captured_output.sub_(resid_mid[0].detach()).div_(block.residual_scale)
        outputs = saved_activations | {Hook.MLP_OUT: mlp_out}
        for hook in activations.keys() & hooks:
            micro_batch.write_to_buffer(outputs[hook], activations[hook])


def _skip_down_projection(block: Block) -> Block:
    """Return `block` with an MLP that has the same gradient but outputs zeros, which saves its last matmul.

    An MLP that is not fused stays as it is, and so does one before a post-norm, whose gradient depends on the output.
    """
    if isinstance(block.mlp, FusedMLP) and block.mlp_post_norm is identity:
        return replace(block, mlp=block.mlp.forward_gradient_only)
    return block


def _make_saving_hook(saved_activations: dict[Hook, Tensor], hooks: list[Hook], hook: Hook) -> TensorFunction:
    """Return a function that saves the activation at `hook`, or the identity if `hook` is not in `hooks`.

    It saves and returns a view: a separate autograd node, whose gradient comes only from consumers after the hook.
    """
    if hook not in hooks:
        return identity
    return lambda activation: saved_activations.setdefault(hook, activation.view_as(activation))
