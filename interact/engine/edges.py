"""Edge attribution: the first-order effect of a change in a writer's output, through each later reader.

A component acts only through the residual stream at its own token, where later queries, keys, values and MLPs read it,
and at the last token the logits. So its first-order effect splits exactly over those readers.

The gradients are those at the outputs of the query, key and value projections, which are `n_heads` times smaller than
those at each head's input. So a change is pushed forward through the norm and the projections to meet them.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.engine import Engine
from interact.engine.interventions import Position, Recording, Site
from interact.engine.objective import OUTPUT_HOOKS, Gradient
from interact.errors import UnsupportedError
from interact.kernels.matmul import FastMatmulMode
from interact.models.adapters.base import QKV_HOOKS, Adapter, Hook, TensorFunction, identity
from interact.models.components import EMBEDDING, Component
from interact.models.hooks import attach_output_hooks
from interact.models.readers import list_readers

RELATIVE_STEP_SIZE = 3e-3
"""The central difference step for a norm's derivative, relative to its input. The error is about 1e-4."""
MAX_BATCH_VECTORS = 2048
"""The approximate number of vectors that pass through a layer's projections in one batch."""
VECTOR_COPY_COUNT = 16
"""The number of temporary vectors of the same size that each vector of a batch needs."""


class EdgeEstimator:
    """Stores the readers' gradients during a backward pass, for writers that are chosen only after it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._adapter = adapter = engine.adapter
        self.readers = [reader for layer in range(adapter.n_layers) for reader in list_readers(adapter, layer)]
        self.layer_inputs = [EMBEDDING, *map(Component, range(adapter.n_layers - 1))]
        """The residual stream before each layer."""
        self._gradients: dict[Site, Gradient] = {}
        self._buffer: Tensor | None = None

    def store_gradients(self, layer_gradients: Mapping[Site, Gradient]) -> None:
        """Copy the readers' gradients of one layer. The first call, for the last layer, has the most sites."""
        gradients = {site: gradient for site, gradient in layer_gradients.items() if site.hook not in OUTPUT_HOOKS}
        sizes = [len(gradient.prompt_indices) * gradient.sums.vectors.shape[1] for gradient in gradients.values()]
        if self._buffer is None:
            self._buffer = self._engine.allocate_buffer((self._adapter.n_layers, sum(sizes)), torch.float32)
        buffers = self._buffer[next(iter(gradients)).layer, : sum(sizes)].split(sizes)
        for (site, gradient), buffer in zip(gradients.items(), buffers, strict=True):
            stored = buffer.view(len(gradient.prompt_indices), -1).copy_(gradient.sums.select_all_rows())
            self._gradients[site] = gradient._replace(sums=Recording(stored))

    def get_prompt_indices(self, position: Position) -> Int[np.ndarray, " group"]:
        """Return one prompt of each group whose gradients at `position` are summed."""
        return self._gradients[Site(0, Hook.MLP_IN, position)].prompt_indices

    def estimate_edges(
        self,
        position: Position,
        writers: Sequence[Component],
        read_change: Callable[[int], Float[Tensor, "group _width"]],
        read_activations: Callable[[Component], Float[Tensor, "group _width"]],
    ) -> Float[np.ndarray, "writer reader"]:
        """Return the first-order change in the objective for each edge from `writers` to `readers`, or 0 for no edge.

        Args:
            position: The token at which the writers' outputs change.
            writers: Heads, MLPs or the embedding, sorted by layer. One may occur several times.
            read_change: Maps an index into `writers` to the change in its output, for `get_prompt_indices(position)`.
            read_activations: Returns the unedited activations for the same prompts. It is asked for `layer_inputs`
                from the first writer's layer on, and for all heads of a writer's layer.
        """
        adapter = self._adapter
        max_width = max(adapter.d_model, adapter.n_heads * adapter.d_head)
        vector_capacity = min(MAX_BATCH_VECTORS, self._engine.scratch_bytes / (VECTOR_COPY_COUNT * 4 * max_width))
        batch_size = max(1, int(vector_capacity // len(self.get_prompt_indices(position))))
        estimates = np.zeros((len(writers), len(self.readers)))
        for indices in itertools.batched(range(len(writers)), batch_size, strict=False):
            changes = torch.stack(
                [
                    project_to_residual(adapter, writers[index], read_change(index), read_activations)
                    for index in indices
                ]
            )
            by_layer = []
            for layer in range(writers[indices[0]].layer, adapter.n_layers):
                gradients = {
                    site.hook: gradient.sums.vectors
                    for site, gradient in self._gradients.items()
                    if (site.layer, site.position) == (layer, position)
                }
                residual = read_activations(self.layer_inputs[layer])
                by_layer.append(estimate_layer_edges(adapter, layer, gradients, residual, changes))
            batch_estimates = torch.cat(by_layer, 1).cpu().numpy()
            estimates[list(indices), -batch_estimates.shape[1] :] = batch_estimates
        is_edge = [[reader.is_downstream_of(writer, adapter) for reader in self.readers] for writer in writers]
        return np.where(is_edge, estimates, 0)


def project_to_residual(
    adapter: Adapter,
    writer: Component,
    change: Float[Tensor, "group width"],
    read_activations: Callable[[Component], Float[Tensor, "group _width"]],
) -> Float[Tensor, "group d_model"]:
    """Return the first-order change in the residual stream when `change` is added to the output of `writer`.

    For a head, `read_activations` is asked for all heads of its layer, since a post-norm depends on their sum.
    """
    if writer.is_embedding:
        return change
    if writer.hook is Hook.HEADS:
        block = adapter.blocks[writer.layer]
        heads = read_activations(replace(writer, indices=()))
        change = torch.zeros_like(heads).index_copy_(1, writer.get_coordinates(adapter).to(heads.device), change)
        inputs = torch.cat([heads, change, torch.zeros_like(heads[:1])])[None].to(block.device)
        with adapter.upcast_to_float32(), FastMatmulMode():
            output, with_bias, bias = block.attn_out(inputs)[0].split([len(heads), len(heads), 1])
            change = _compute_directional_derivative(block.attn_post_norm, output, (with_bias - bias)[None])[0]
    return adapter.residual_scale * change.to(adapter.device)


def estimate_layer_edges(
    adapter: Adapter,
    layer: int,
    gradients: Mapping[Hook, Float[Tensor, "group _width"]],
    residual: Float[Tensor, "group d_model"],
    changes: Float[Tensor, "writer group d_model"],
) -> Float[Tensor, "writer reader"]:
    """Return the first-order effect of adding each of `changes` to the input of each of `list_readers(adapter, layer)`.

    `residual` is the unedited input of `layer`, and `gradients` has the gradient at each reader's hook.
    """
    input_changes = _compute_qkv_changes(adapter, layer, residual, changes)
    estimates = []
    for hook, reader_count in Counter(reader.hook for reader in list_readers(adapter, layer)).items():
        change = input_changes.get(hook, changes)
        by_coordinate = (change * gradients[hook].to(change)).sum(1)
        estimates.append(by_coordinate.unflatten(1, (reader_count, -1)).sum(2).to(adapter.device))
    return torch.cat(estimates, 1)


def _compute_qkv_changes(
    adapter: Adapter,
    layer: int,
    residual: Float[Tensor, "group d_model"],
    changes: Float[Tensor, "writer group d_model"],
) -> dict[Hook, Float[Tensor, "writer group _width"]]:
    """Return the first-order change in each projection of `layer` when each of `changes` is added to `residual`."""
    block = adapter.blocks[layer]
    outputs: dict[Hook, Tensor] = {}
    recording_hooks = {
        adapter.get_hook_point(layer, hook): lambda output, hook=hook: outputs.setdefault(hook, output)
        for hook in QKV_HOOKS
    }
    with adapter.upcast_to_float32(), FastMatmulMode(), attach_output_hooks(recording_hooks):
        normed = _compute_directional_derivative(block.attn_norm, residual.to(block.device), changes.to(block.device))
        normed = normed.flatten(0, 1)
        try:
            block.project_qkv(torch.cat([normed, torch.zeros_like(normed[:1])])[None])
        except RuntimeError as error:
            raise UnsupportedError(
                f"This model's queries and keys cannot be traced ({error}). Trace without edges."
            ) from error
    qkv_changes = {}
    for hook in QKV_HOOKS:
        with_bias, bias = outputs.pop(hook).reshape(len(normed) + 1, -1).split([len(normed), 1])
        qkv_changes[hook] = (with_bias - bias).unflatten(0, changes.shape[:2])
    return qkv_changes


def _compute_directional_derivative(
    norm: TensorFunction, point: Float[Tensor, "group d_model"], directions: Float[Tensor, "row group d_model"]
) -> Float[Tensor, "row group d_model"]:
    """Return the derivative of `norm` at `point` along each of `directions`, by central differences."""
    if norm is identity:
        return directions
    step = (
        RELATIVE_STEP_SIZE * point.norm(dim=-1, keepdim=True) / directions.norm(dim=-1, keepdim=True).clamp(min=1e-20)
    )
    offset = directions * step
    return (norm(point + offset) - norm(point - offset)).div_(2 * step)
