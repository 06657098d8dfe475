"""Reading and decomposition of a design's activations."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interact.anova import Terms
from interact.anova.names import Axes
from interact.anova.terms import collapse_broadcast_axes
from interact.design.labels.relations import Labels
from interact.engine import Recording, Site
from interact.runtime.calls import Call
from interact.study.core.decomposition import Decomposition
from interact.study.core.locations import ActivationAddress
from interact.study.core.tokens import DesignTokens


class ActivationReader:
    """Reads activations during one call.

    It caches the recordings of the latest replicate and the terms of the latest address, since consecutive edits and
    measurements read the same ones.
    """

    def __init__(
        self, call: Call, tokens: DesignTokens, decomposition: Decomposition, labels: Mapping[str, Labels]
    ) -> None:
        """Create a reader. `labels` maps the name of each label that is used as a term to its classes."""
        self._call = call
        self.decomposition = decomposition
        self._labels = labels
        self._tokens = tokens
        self._registered_sites: dict[int, dict[Site, None]] = defaultdict(dict)
        self._recordings: dict[int, dict[Site, Recording]] = {}
        self._terms: dict[ActivationAddress, Terms] = {}

    def register_reads(self, addresses: Iterable[ActivationAddress]) -> None:
        """Register `addresses` that will be read, so that those of one replicate are read in one forward pass."""
        for address in addresses:
            self._registered_sites[address.replicate][address.site] = None
        for replicate, sites in self._registered_sites.items():
            self._call.engine.declare_sites(self._tokens.get_prompts(replicate), sites)

    def get_registered_sites(self, replicate: int) -> list[Site]:
        return list(self._registered_sites[replicate])

    def read_values(self, address: ActivationAddress) -> Float[Tensor, "... width"]:
        """Return the activations at `address` by cell. They may alias the engine's cache, and must not be modified."""
        if address.replicate not in self._recordings:
            self._recordings = {address.replicate: {}}
        recordings = self._recordings[address.replicate]
        if address.site not in recordings:
            unread_sites = [
                site for site in (*self._registered_sites[address.replicate], address.site) if site not in recordings
            ]
            recordings |= self._call.engine.read_activations(self._tokens.get_prompts(address.replicate), unread_sites)
        recording = recordings[address.site]
        component_recording = Recording(
            address.component.select_activations(self._call.adapter, recording.vectors), recording.vector_indices
        )
        return self.decomposition.reshape_to_grid(component_recording, address.token.seen_axes)

    def read_stacked(self, addresses: Sequence[ActivationAddress]) -> Float[Tensor, "... address width"]:
        """Stack the activations at `addresses`, which are all at one token, along a new axis before the last."""
        values = [self.read_values(address) for address in addresses]
        return torch.stack(list(map(collapse_broadcast_axes, values)), -2).expand(*values[0].shape[:-1], -1, -1)

    def read_terms(self, address: ActivationAddress) -> Terms:
        if address not in self._terms:
            self._terms.clear()
            self._terms[address] = self.decompose(self.read_values(address), address.token.seen_axes)
        return self._terms[address]

    def decompose(self, values: Float[Tensor, "... width"], seen_axes: Axes) -> Terms:
        """Decompose `values`, which are indexed by cell and depend only on the factors `seen_axes`."""
        codes = {name: torch.tensor(labels.codes) for name, labels in self._labels.items()}
        return self.decomposition.decompose(values, seen_axes).with_labels(codes)
