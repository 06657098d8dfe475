"""The tree backend's prefill, and what it caches: one partition's KV cache, and the residual streams of all nodes."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.backend import ExecutionBackend, Precision
from interact.engine.batch import Batch
from interact.engine.hook_dispatcher import HookDispatcher, SiteBuffers
from interact.engine.indexing import gather_rows, scatter_rows
from interact.engine.interventions import Position
from interact.engine.memory.budget import (
    ACTIVATION_FRACTION,
    CACHE_FRACTION,
    KV_CACHE_FRACTION,
    MemoryBudget,
    is_out_of_memory_error,
)
from interact.engine.memory.cache_manager import CacheEntry, CacheTier
from interact.engine.prompts import Prompts
from interact.engine.readout.continuations import ContinuationBatch
from interact.engine.tree.forward import KVCache, embed_tokens, forward_layers
from interact.engine.tree.partition import partition_tree
from interact.engine.tree.prefix_tree import PrefixTree, compute_path_lengths
from interact.engine.tree.recompute_plan import RecomputePlan
from interact.models.adapters.base import Adapter
from interact.models.precision import require_finite

EMPTY_INDICES = np.empty(0, dtype=int)


class TreeCapture(ExecutionBackend):
    """The half of `TreeBackend` that runs each distinct prefix once, without edits, and caches the results.

    It has four types of cache entry. Each can be evicted, and is recomputed on the next miss:

    - The KV cache, which contains one partition at a time. Switching to another partition repeats its prefill.
    - The leaves' residual streams at every layer, which the base class owns.
    - The inner nodes' residual streams, captured only once a token before the last is read or edited.
    - The residual streams of each sweep's answer tokens.

    With the residual streams, an edited row resumes at the layer of its edit instead of at the embedding.
    """

    def __init__(
        self, adapter: Adapter, budget: MemoryBudget, prompts: Prompts, precision: Precision, step_count: int
    ) -> None:
        super().__init__(adapter, budget, prompts, precision)
        self._step_count = step_count
        self._answer_entries: dict[str, CacheEntry[tuple[Tensor, set[PrefixTree]]]] = {}
        """By digest of a sweep's continuations: its answer tokens' residuals, and the partitions computed so far."""
        self._build_partitions()

    @property
    def has_kv_cache(self) -> bool:
        return bool(self._kv_cache_entry)

    def get_partitions(self) -> list[Int[np.ndarray, " _prompt"]]:
        """Return each partition's prompt indices. The resident partition is first, since it needs no prefill."""
        self.get_residuals()
        kv_cache = self._kv_cache_entry.get_value()
        resident_first = sorted(self.trees, key=lambda tree: kv_cache is None or tree is not kv_cache.tree)
        return [tree.prompt_indices for tree in resident_first]

    def gather_residuals(
        self, layer: int, tree: PrefixTree, plan: RecomputePlan, continuations: ContinuationBatch | None
    ) -> Float[Tensor, "token d_model"]:
        """Return the unedited residual stream after `layer` for the tokens of `plan`. Layer −1 is the embedding."""
        prompt_indices = plan.prompt_indices[plan.token_rows]
        answer_indices = plan.scored_indices[continuations.answer_token_indices] if continuations else EMPTY_INDICES
        if layer < 0:
            prompt_positions = np.minimum(plan.positions, self.prompts.lengths[prompt_indices] - 1)
            token_ids = self.prompts.get_tokens_at(prompt_indices, prompt_positions)
            if continuations:
                token_ids[answer_indices] = continuations.tokens[continuations.answer_token_indices]
            with self.use_precision():
                return embed_tokens(self.adapter, token_ids, plan.positions)
        # Start every token from its prompt's leaf, then overwrite the inner tokens and the answer tokens.
        resid = gather_rows(self.get_residuals()[layer], prompt_indices).to(self.adapter.blocks[layer].device)
        if len(plan.inner_indices):
            inner_residuals = self._get_inner_residuals()[layer]
            scatter_rows(
                resid, plan.inner_indices, gather_rows(inner_residuals, self._inner_offsets[tree] + plan.replaced_nodes)
            )
        if continuations and len(answer_indices):
            sweep_continuations = continuations.planned
            assert sweep_continuations is not None
            trie_nodes = continuations.nodes[continuations.answer_token_indices]
            buffer_indices = sweep_continuations.find_answer_token_indices(prompt_indices[answer_indices], trie_nodes)
            answer_residuals = self._get_answer_residuals(sweep_continuations, tree)[layer]
            scatter_rows(resid, answer_indices, gather_rows(answer_residuals, buffer_indices))
        return resid

    def _locate_batch(self, batch: Batch) -> tuple[PrefixTree, Int[np.ndarray, " row"]]:
        """Return the partition that contains all rows of `batch`, and each row's tree index."""
        return self.trees[self._partition_by_prompt[batch.prompt_indices[0]]], self._tree_index_by_prompt[
            batch.prompt_indices
        ]

    def _load_kv_cache(self, tree: PrefixTree) -> KVCache:
        """Return the KV cache with `tree` resident, repeating the prefill on a miss."""
        kv_cache = self._kv_cache_entry.get_value()
        return kv_cache if kv_cache is not None and kv_cache.tree is tree else self._run_tree(tree, {}, {})

    def _get_inner_residuals(self) -> Float[Tensor, "layer node d_model"]:
        """Return the inner nodes' residual streams, concatenated over partitions. Capture them on a miss."""
        self.needs_earlier_tokens = True
        if not self._inner_entry:
            self.get_residuals()  # if the leaves are missing too, one capture fills both
        if not self._inner_entry:
            self._capture_residuals({})
        residuals = self._inner_entry.get_value()
        assert residuals is not None
        return residuals

    def _locate_inner_residuals(self, position: Position) -> Int[np.ndarray, " prompt"]:
        """Return the index of each prompt's token at `position` on the node axis of `_get_inner_residuals`."""
        buffer_indices = np.empty(len(self.prompts), dtype=int)
        for tree in self.trees:
            positions = tree.leaf_positions + 1 + position.get_offsets(tree.prompt_indices)
            buffer_indices[tree.prompt_indices] = self._inner_offsets[tree] + tree.get_inner_nodes(positions)
        return buffer_indices

    def _get_answer_residuals(
        self, sweep_continuations: ContinuationBatch, tree: PrefixTree
    ) -> Float[Tensor, "layer answer_token d_model"]:
        """Return the residual streams of the answer tokens in `sweep_continuations`, valid at least for `tree`.

        Their keys and values are not cached, because every edit changes them.
        """
        token_count = len(sweep_continuations.answer_token_indices)
        if sweep_continuations.digest not in self._answer_entries:
            self._answer_entries[sweep_continuations.digest] = self._create_residuals_entry(token_count)
        entry = self._answer_entries[sweep_continuations.digest]
        if (value := entry.get_value()) is None:
            entry.evict_to_fit()
            value = entry.set_value((self._allocate_residuals(token_count), set()))
        residuals, captured_trees = value
        if tree not in captured_trees:
            self._run_answer_tokens(sweep_continuations, tree, self._split_by_layer(residuals))
            captured_trees.add(tree)
        return residuals

    def _capture_residuals(self, buffers: SiteBuffers) -> None:
        """Prefill every partition, recording the leaves in `buffers`, and the inner nodes if they are needed."""
        self._fit_kv_cache_to_device()
        inner_residuals = None
        if self.needs_earlier_tokens and not self._inner_entry:
            self._inner_entry.evict_to_fit()
            inner_node_count = sum(tree.inner_node_count for tree in self.trees)
            inner_residuals = self._allocate_residuals(inner_node_count, self._unused_kv_bytes)
        for tree in self.trees:
            offset = self._inner_offsets[tree]
            inner_buffers = {} if inner_residuals is None else self._split_by_layer(inner_residuals[:, offset:])
            self._run_tree(tree, buffers, inner_buffers)
        if inner_residuals is not None:
            if inner_residuals.numel():
                require_finite(inner_residuals, "The activations", self.adapter.dtype)
            self._inner_entry.set_value(inner_residuals)

    @torch.no_grad()
    def _run_tree(self, tree: PrefixTree, leaf_buffers: SiteBuffers, inner_buffers: SiteBuffers) -> KVCache:
        """Prefill the KV cache with `tree`, and return the cache.

        This is a chunked prefill in node order, so a node's ancestors are in its batch or in an earlier one.
        Activations are recorded in `leaf_buffers` by prompt index, and in `inner_buffers` by node.
        """
        adapter = self.adapter
        layers = range(adapter.n_layers)
        kv_cache = self._allocate_kv_cache()

        def run_inner_nodes(rows: slice) -> None:
            nodes = np.arange(rows.start, rows.stop)
            token_ids, paths = tree.get_inner_tokens_and_paths(nodes)
            dispatcher = HookDispatcher(Batch(nodes), inner_buffers)
            resid = embed_tokens(adapter, token_ids, compute_path_lengths(paths) - 1)
            output_rows = None if inner_buffers else EMPTY_INDICES
            forward_layers(adapter, kv_cache, resid, paths, rows.start, layers, dispatcher, output_rows)
            self.on_capture(len(nodes) / self._total_node_count)

        def run_leaves(rows: slice) -> None:
            tree_indices = np.arange(rows.start, rows.stop)
            dispatcher = HookDispatcher(Batch(tree.prompt_indices[rows]), leaf_buffers)
            resid = embed_tokens(adapter, tree.get_leaf_tokens(tree_indices), tree.leaf_positions[rows])
            forward_layers(
                adapter,
                kv_cache,
                resid,
                tree.build_leaf_paths(tree_indices),
                tree.inner_node_count + rows.start,
                layers,
                dispatcher,
            )
            self.on_capture(len(tree_indices) / self._total_node_count)

        should_run_leaves = leaf_buffers or kv_cache.tree is not tree
        kv_cache.tree = None  # an interrupted prefill must not leave the cache marked as valid
        with self.use_precision():
            self.budget.run_in_batches(tree.inner_node_count, self.batch_size, run_inner_nodes)
            if should_run_leaves:
                self.budget.run_in_batches(len(tree.prompt_indices), self.batch_size, run_leaves)
        kv_cache.tree = tree
        return kv_cache

    @torch.no_grad()
    def _run_answer_tokens(
        self, sweep_continuations: ContinuationBatch, tree: PrefixTree, buffers: SiteBuffers
    ) -> None:
        """Run the answer tokens of the prompts in `tree` without edits, in scratch slots, and fill `buffers`."""
        adapter = self.adapter
        multi_token_indices = np.flatnonzero(sweep_continuations.token_counts[tree.prompt_indices] > 1)
        kv_cache = self._load_kv_cache(tree)

        def run_batch(rows: slice) -> None:
            tree_indices = multi_token_indices[rows]
            prompt_indices = tree.prompt_indices[tree_indices]
            continuations = sweep_continuations[prompt_indices]
            answer_indices = continuations.answer_token_indices
            # The root of each row's answer trie is its leaf, which is already in the KV cache.
            slots = tree.get_leaf_nodes(tree_indices[continuations.rows])
            slots[answer_indices] = tree.node_count + np.arange(len(answer_indices))
            leaf_paths = tree.build_leaf_paths(tree_indices)
            paths = continuations.build_paths(leaf_paths, tree.leaf_positions[tree_indices], slots)[answer_indices]
            buffer_indices = sweep_continuations.find_answer_token_indices(
                prompt_indices[continuations.rows[answer_indices]], continuations.nodes[answer_indices]
            )
            dispatcher = HookDispatcher(Batch(buffer_indices), buffers)
            with self.use_precision():
                resid = embed_tokens(adapter, continuations.tokens[answer_indices], compute_path_lengths(paths) - 1)
                forward_layers(adapter, kv_cache, resid, paths, tree.node_count, range(adapter.n_layers), dispatcher)
            self.on_capture(len(answer_indices) / self._total_node_count)

        token_counts = sweep_continuations.token_counts[tree.prompt_indices[multi_token_indices]] - 1
        self.budget.run_in_ragged_batches(token_counts, self.batch_size, run_batch)

    def _fit_kv_cache_to_device(self) -> None:
        """Allocate the KV cache, even if the device has less free memory than the budget assumes.

        After an out-of-memory error, evict all other KV caches. If there are none, halve the unreserved budget and
        repartition.
        """
        while True:
            try:
                self._allocate_kv_cache()
                return
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory_error(error):
                    raise
                if not self.budget.cache.evict_kv_caches():
                    self.budget.total_bytes = (self.budget.total_bytes + self.budget.reserved_bytes) / 2
                    self._build_partitions()

    def _allocate_kv_cache(self) -> KVCache:
        """Return the existing KV cache, whichever partition is resident, or allocate an empty one."""
        if (kv_cache := self._kv_cache_entry.get_value()) is not None:
            return kv_cache
        self._kv_cache_entry.evict_to_fit()
        return self._kv_cache_entry.set_value(KVCache(self.adapter, self._slot_count, self.dtype))

    def _build_partitions(self) -> None:
        """Partition the prompts for the current budget, and reset the cache entries that depend on node indices."""
        layout = partition_tree(self.budget, self.prompts, self.dtype, self._step_count)
        self.batch_size = layout.batch_size
        self.row_bytes = layout.batch_bytes / layout.batch_size
        self._slot_count = layout.slot_count
        self._kv_cache_entry: CacheEntry[KVCache] = CacheEntry(
            self.budget.cache, CacheTier.KV_CACHE, layout.kv_cache_bytes, self.budget.get_share_bytes(CACHE_FRACTION)
        )
        self.trees = [PrefixTree(self.prompts, prompt_indices) for prompt_indices in layout.partitions]
        self._total_node_count = sum(tree.node_count for tree in self.trees)
        inner_offsets = np.cumsum([0, *(tree.inner_node_count for tree in self.trees)]).tolist()
        self._inner_offsets = dict(zip(self.trees, inner_offsets, strict=False))
        """The index of each partition's first node in the inner residuals."""
        self._unused_kv_bytes = max(
            0, self.budget.get_share_bytes(KV_CACHE_FRACTION / 2 - ACTIVATION_FRACTION) - layout.kv_cache_bytes
        )
        """What the inner residuals may borrow from half of `KV_CACHE_FRACTION`. A donor study needs the other half."""
        self._inner_entry: CacheEntry[Tensor] = self._create_residuals_entry(inner_offsets[-1], self._unused_kv_bytes)
        self._partition_by_prompt = np.empty(len(self.prompts), dtype=int)
        self._tree_index_by_prompt = np.empty(len(self.prompts), dtype=int)
        for partition_index, prompt_indices in enumerate(layout.partitions):
            self._partition_by_prompt[prompt_indices] = partition_index
            self._tree_index_by_prompt[prompt_indices] = np.arange(len(prompt_indices))
