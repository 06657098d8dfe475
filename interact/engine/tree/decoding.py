"""Greedy decoding on the tree backend, for a batch whose rows are edited at different layers."""

import itertools

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.batch import Batch
from interact.engine.indexing import gather_rows, scatter_rows
from interact.engine.interventions import Site
from interact.engine.prompts import PADDING
from interact.engine.readout.logits import compute_logit_chunks, select_greedy_tokens
from interact.engine.tree.forward import KVCache, apply_final_norm, embed_tokens, forward_layers
from interact.engine.tree.prefix_tree import NodePaths, PrefixTree
from interact.models.adapters.base import Adapter


class TreeDecoder:
    """Decoding state of one batch.

    The layers are split into stages, each of which ends at a layer whose output some row edits. Below their first
    edits, rows with the same prompt and the same generated tokens have equal activations. Each stage therefore runs
    one representative of such rows, and the others share its output and its KV cache slot. Which rows are equal
    depends on the stage, so every stage has a separate slot mapping.
    """

    def __init__(
        self,
        adapter: Adapter,
        tree: PrefixTree,
        kv_cache: KVCache,
        residuals: Float[Tensor, "layer prompt d_model"],
        tree_indices: Int[np.ndarray, " row"],
        batch: Batch,
    ) -> None:
        self._adapter = adapter
        self._tree = tree
        self._kv_cache = kv_cache
        self._residuals = residuals
        self._tree_indices = tree_indices
        self._batch = batch
        self._first_edit_layers = batch.get_resume_layers(adapter.n_layers - 1)
        """The first layer whose output each row edits, or the last layer for a row without edits."""
        last_layers = sorted({adapter.n_layers - 1, *(site.layer for site in batch.sites)})
        self._stages = [range(previous + 1, last + 1) for previous, last in itertools.pairwise([-1, *last_layers])]
        self._slot_mapping = np.empty((len(self._stages), len(batch), 0), dtype=int)
        """[stage, row, step]: the slot of the last prompt token (step 0) and of each generated token."""

    def decode_step(
        self, active_rows: Int[np.ndarray, " active"], generated_ids: Int[np.ndarray, "active step"]
    ) -> Int[np.ndarray, " active"]:
        """Return the next token id for each of `active_rows`, which have generated `generated_ids` so far."""
        tree = self._tree
        step = generated_ids.shape[1]
        tree_indices = self._tree_indices[active_rows]
        batch = self._batch[active_rows].select_additive_edits() if step else self._batch[active_rows]
        # A step's slots default to the captured leaves, which remain only for the stages that a row skips at step 0.
        leaf_nodes = np.tile(tree.get_leaf_nodes(self._tree_indices), (len(self._stages), 1))
        self._slot_mapping = np.dstack([self._slot_mapping, leaf_nodes])
        _, sequence_ids = np.unique(np.column_stack([tree_indices, generated_ids]), axis=0, return_inverse=True)
        input_ids = generated_ids[:, -1] if step else tree.get_leaf_tokens(tree_indices)
        resid = embed_tokens(self._adapter, input_ids, tree.leaf_positions[tree_indices] + step)
        for stage_index, layers in enumerate(self._stages):
            is_edited = self._first_edit_layers[active_rows] < layers.start
            # At step 0, a row equals the capture up to its first edit, so it skips the stages before that.
            running_rows = np.flatnonzero(is_edited | (step > 0))
            if len(running_rows):
                unique_ids = len(active_rows) + np.arange(len(active_rows))  # disjoint from sequence_ids
                state_ids = np.where(is_edited, unique_ids, sequence_ids)[running_rows]
                output = self._run_stage(
                    stage_index, gather_rows(resid, running_rows), active_rows[running_rows], state_ids
                )
                scatter_rows(resid, running_rows, output)
            layer = layers[-1]
            if step == 0:
                joining_rows = np.flatnonzero(self._first_edit_layers[active_rows] == layer)
                scatter_rows(
                    resid, joining_rows, gather_rows(self._residuals[layer], batch.prompt_indices[joining_rows])
                )
            for edits in batch.edits:
                if edits.site == Site(layer):
                    edits.apply_in_place(resid, np.arange(len(resid)))
        return select_greedy_tokens(compute_logit_chunks(self._adapter, apply_final_norm(self._adapter, resid)))

    def _run_stage(
        self, stage_index: int, resid: Float[Tensor, "row d_model"], rows: np.ndarray, state_ids: np.ndarray
    ) -> Float[Tensor, "row d_model"]:
        """Run one of `rows` for each distinct value of `state_ids`. Rows with that value share its slot and output."""
        step = self._slot_mapping.shape[2] - 1
        first_slot = self._tree.node_count + step * len(self._batch)
        _, representatives, inverse_indices = np.unique(state_ids, return_index=True, return_inverse=True)
        self._slot_mapping[stage_index, rows, step] = first_slot + inverse_indices
        paths = self._build_paths(rows[representatives], self._slot_mapping[stage_index])
        layers = self._stages[stage_index]
        output = forward_layers(
            self._adapter, self._kv_cache, gather_rows(resid, representatives), paths, first_slot, layers
        )
        return gather_rows(output, inverse_indices)

    def _build_paths(self, rows: np.ndarray, slot_mapping: Int[np.ndarray, "row step"]) -> NodePaths:
        """Return the paths of `rows`: the prompt's inner nodes, followed by the row's slots in `slot_mapping`."""
        tree_indices = self._tree_indices[rows]
        step_count = slot_mapping.shape[1]
        paths = np.pad(
            self._tree.build_leaf_paths(tree_indices), ((0, 0), (0, step_count - 1)), constant_values=PADDING
        )
        positions = self._tree.leaf_positions[tree_indices, None] + np.arange(step_count)
        np.put_along_axis(paths, positions, slot_mapping[rows], axis=1)
        return paths
