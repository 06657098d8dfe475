"""Applies a batch's edits and records its activations at the hooks of one forward pass."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.batch import Batch
from interact.engine.indexing import gather_rows, scatter_rows
from interact.engine.interventions import Position, Site
from interact.errors import UnsupportedError
from interact.models.adapters.base import Hook

SiteBuffers = Mapping[Site, Float[Tensor, "_prompt _width"]]
"""The output buffer of each recorded site, indexed by prompt."""
TokenLocator = Callable[[Position], Int[np.ndarray, " _row"]]
"""Maps a position to each row's token index on the flattened token axis of the forward pass."""


class HookDispatcher:
    """Edits and records each site when the forward pass reaches it, and tracks the hooks that have not fired."""

    def __init__(self, batch: Batch, buffers: SiteBuffers, locate_tokens: TokenLocator | None = None) -> None:
        """Omit `locate_tokens` if the forward pass runs exactly one token per row of `batch`."""
        self._batch = batch
        self._buffers = buffers
        self._locate_tokens = locate_tokens
        self.sites_by_hook: dict[tuple[int, Hook], list[Site]] = defaultdict(list)
        """The edited or recorded sites, keyed by layer and hook."""
        for site in dict.fromkeys([*batch.sites, *buffers]):
            self.sites_by_hook[site.layer, site.hook].append(site)
        self._pending_sites = {site for sites in self.sites_by_hook.values() for site in sites}

    def dispatch_hook(
        self, layer: int, hook: Hook, activation: Float[Tensor, "token width"], head: int = 0
    ) -> Float[Tensor, "token width"]:
        """Apply the edits at `layer` and `hook` to a copy of `activation`, then record the result and return it."""
        sites = [site for site in self.sites_by_hook.get((layer, hook), []) if site.head == head]
        self._pending_sites.difference_update(sites)
        locate_tokens = self._locate_tokens
        if hook_edits := [edits for edits in self._batch.edits if edits.site in sites]:
            activation = activation.clone()
            for edits in hook_edits:
                edits.apply_in_place(activation, self._get_token_indices(edits.site))
        for site in filter(self._buffers.__contains__, sites):
            row_activations = gather_rows(activation, locate_tokens(site.position)) if locate_tokens else activation
            # The attention pattern of a short prompt is narrower than its buffer.
            scatter_rows(self._buffers[site][:, : activation.shape[1]], self._batch.prompt_indices, row_activations)
        return activation

    def find_edited_tokens(self, layer: int, hook: Hook, head: int) -> Int[np.ndarray, " _edited"]:
        """Return the sorted indices of the tokens that `dispatch_hook` edits for these arguments."""
        token_indices = [
            self._get_token_indices(edits.site)[edits.is_edited]
            for edits in self._batch.edits
            if (edits.site.layer, edits.site.hook, edits.site.head) == (layer, hook, head)
        ]
        return np.unique(np.concatenate([np.empty(0, dtype=int), *token_indices]))

    def _get_token_indices(self, site: Site) -> Int[np.ndarray, " row"]:
        return self._locate_tokens(site.position) if self._locate_tokens else np.arange(len(self._batch))

    def restrict_to_tokens(self, token_indices: Int[np.ndarray, " kept"]) -> None:
        """Remap the positions after the forward pass has dropped all tokens but the sorted `token_indices`."""
        locate_tokens = self._locate_tokens
        assert locate_tokens is not None
        self._locate_tokens = lambda position: np.searchsorted(token_indices, locate_tokens(position))

    def check_all_fired(self) -> None:
        """Raise `UnsupportedError` if the forward pass skipped the hook of an edited or recorded site."""
        if self._pending_sites:
            layer, hook = min((site.layer, site.hook) for site in self._pending_sites)
            raise UnsupportedError(
                f"The model's forward pass never reached blocks.{layer}.{hook.value}, so it cannot be read "
                "or edited. A custom module may bypass this hook, or the architecture may not have it."
            )
