"""The tree backend (the "fast path"): a batch resumes the capture at the layer and the token of its first site."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.engine.backend import Decoder
from interact.engine.batch import Batch
from interact.engine.hook_dispatcher import HookDispatcher, SiteBuffers
from interact.engine.indexing import gather_rows, scatter_rows
from interact.engine.interventions import KV_SOURCE_HOOKS, LAST_TOKEN, Position, Recording, Site
from interact.engine.objective import Gradient, Objective
from interact.engine.readout.continuations import ContinuationBatch
from interact.engine.readout.logits import LogitChunks, compute_logit_chunks
from interact.engine.tree.backward import TreeBackwardPass
from interact.engine.tree.capture import TreeCapture
from interact.engine.tree.decoding import TreeDecoder
from interact.engine.tree.forward import apply_final_norm, forward_layers
from interact.engine.tree.recompute_plan import RecomputePlan, TokenRanges
from interact.models.adapters.base import Hook


class TreeBackend(TreeCapture):
    """Backend that recomputes only what an edit can change.

    Earlier layers come from the captured residual streams, and earlier tokens from the KV cache.
    """

    def get_captured_sites(self, sites: Sequence[Site]) -> dict[Site, Recording]:
        """Return those of `sites` that the capture contains: `resid_post` at the leaves or at inner nodes."""
        inner_sites = [site for site in sites if site.hook is Hook.RESID_POST and not site.position.has_last_token]
        if not inner_sites:
            return super().get_captured_sites(sites)
        residuals = self._get_inner_residuals()
        positions = {site.position for site in inner_sites}
        buffer_indices = {position: self._locate_inner_residuals(position) for position in positions}
        recordings = {site: Recording(residuals[site.layer], buffer_indices[site.position]) for site in inner_sites}
        return recordings | super().get_captured_sites(sites)

    def find_node_sharing_rows(self, batch: Batch) -> Bool[np.ndarray, " row"]:
        """Return whether each row of `batch` reuses recomputed tokens of the previous row."""
        ranges = TokenRanges.from_rows(*self._locate_batch(batch), batch.sharing_keys, [LAST_TOKEN])
        return ranges.unshared_start > ranges.start

    def count_tokens(self, batch: Batch, continuations: ContinuationBatch) -> Int[np.ndarray, " row"]:
        ranges = TokenRanges.from_rows(*self._locate_batch(batch), batch.sharing_keys, [LAST_TOKEN])
        return ranges.count_tokens(continuations)

    def compute_logits(self, batch: Batch, continuations: ContinuationBatch) -> LogitChunks:
        resid = torch.cat(self._resume_batch(batch, {}, continuations))
        with self.use_precision():
            return compute_logit_chunks(self.adapter, apply_final_norm(self.adapter, resid))

    def create_decoder(self, batch: Batch) -> Decoder:
        tree, tree_indices = self._locate_batch(batch)
        residuals = self.get_residuals()  # before _load_kv_cache, since a capture overwrites the KV cache
        return TreeDecoder(self.adapter, tree, self._load_kv_cache(tree), residuals, tree_indices, batch).decode_step

    def compute_gradients(self, objective: Objective) -> Iterator[dict[Site, Gradient]]:
        self._get_inner_residuals()  # before the micro-batches are planned, since a capture may repartition
        return TreeBackwardPass(self, objective).compute_gradients()

    def _record_batch(self, batch: Batch, buffers: SiteBuffers) -> None:
        self._resume_batch(batch, buffers, None)

    def _resume_batch(
        self, batch: Batch, buffers: SiteBuffers, continuations: ContinuationBatch | None
    ) -> list[Float[Tensor, "_scored d_model"]]:
        """Run `batch` in chunks of about `batch_size` tokens, and return each chunk's result of `_recompute_tokens`.

        With `continuations`, all remaining layers run. Otherwise the pass stops once it has filled `buffers`.
        """
        tree, tree_indices = self._locate_batch(batch)
        read_positions = {site.position for site in buffers} or {LAST_TOKEN}
        ranges = TokenRanges.from_rows(tree, tree_indices, batch.sharing_keys, read_positions)
        token_counts = ranges.count_tokens(continuations)
        sites = [*batch.sites, *buffers]
        last_layer = self.adapter.n_layers - 1 if continuations else max(site.layer for site in sites)
        run_chunk = partial(self._recompute_tokens, batch, buffers, read_positions, continuations, last_layer)
        return self.budget.run_in_ragged_batches(token_counts.clip(min=1), self.batch_size, run_chunk)

    def _recompute_tokens(
        self,
        batch: Batch,
        buffers: SiteBuffers,
        read_positions: Collection[Position],
        continuations: ContinuationBatch | None,
        last_layer: int,
        rows: slice | np.ndarray,
    ) -> Float[Tensor, "scored d_model"]:
        """Run `rows` of `batch`, fill `buffers`, and return the scored tokens' residuals after `last_layer`.

        If no inner token is recomputed, rows share no scratch slots, so each can join the batch at its first edited
        layer: a recursive call first advances the rows with earlier edits to the latest resume layer. Otherwise all
        rows resume at the earliest one.
        """
        batch, continuations = batch[rows], continuations[rows] if continuations else None
        tree, tree_indices = self._locate_batch(batch)
        ranges = TokenRanges.from_rows(tree, tree_indices, batch.sharing_keys, read_positions)
        plan = RecomputePlan(tree, tree_indices, ranges, continuations)
        has_inner_tokens = len(plan.inner_indices) > 0
        max_resume_layer = min((site.last_unchanged_layer for site in buffers), default=last_layer)
        resume_layers = batch.get_resume_layers(max_resume_layer)
        resume_layer = int(resume_layers.min() if has_inner_tokens else resume_layers.max())
        early_batch, batch = batch.split_edits_after(resume_layer)
        if len(early_rows := np.flatnonzero(resume_layers < resume_layer)):
            early_resid = self._recompute_tokens(
                early_batch, {}, read_positions, continuations, resume_layer, early_rows
            )
        resid = self.gather_residuals(resume_layer, tree, plan, continuations)
        if len(early_rows):
            scatter_rows(resid, np.flatnonzero(resume_layers[plan.token_rows] < resume_layer), early_resid)
        dispatcher = HookDispatcher(batch, buffers, plan.get_token_indices)
        sites = [*batch.sites, *buffers]
        resid = dispatcher.dispatch_hook(resume_layer, Hook.RESID_POST, resid)
        # In the last layer, inner tokens contribute only keys and values, unless a site there comes after those.
        needs_inner_outputs = any(
            site.layer == last_layer and site.position != LAST_TOKEN and site.hook not in KV_SOURCE_HOOKS
            for site in sites
        )
        should_drop_inner = last_layer > resume_layer and has_inner_tokens and not needs_inner_outputs
        if last_layer > resume_layer:
            kv_cache = self._load_kv_cache(tree)
            layers = range(resume_layer + 1, last_layer + 1)
            output_rows = plan.scored_indices if should_drop_inner else None
            with self.use_precision():
                resid = forward_layers(
                    self.adapter, kv_cache, resid, plan.paths, tree.node_count, layers, dispatcher, output_rows
                )
        dispatcher.check_all_fired()
        return resid if should_drop_inner or not has_inner_tokens else gather_rows(resid, plan.scored_indices)
