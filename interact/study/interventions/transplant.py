"""Transplants of terms from a donor study (section 6 and appendix J)."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interact.anova import Alignment, Terms, align
from interact.anova.names import Axes, Term, format_term_name, list_terms_for_axes
from interact.errors import UnsupportedError
from interact.models.components import Component
from interact.runtime.spec import Spec
from interact.storage.digests import compute_digest
from interact.study.core.context import Context
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.targets import Targets
from interact.study.interventions import equations
from interact.study.interventions.cell_matching import match_cells
from interact.study.interventions.changes import Changes, compute_changes
from interact.study.interventions.edit_specs import build_edit_spec
from interact.tokenization.positions import ALL_POSITIONS, rename_slot
from interact.validation import validate_choice, validate_minimum

TRAINING_FRACTION = 0.7


@dataclass(frozen=True)
class DonorSource:
    """A donor as the argument of a spec, with a key for all that it supplies at the spec's location."""

    donor: "Donor"
    cache_key: Any


class Donor:
    """A source study for terms, whose replicates are paired with those of the host study."""

    def __init__(self, host: Context, source: Context, seed: int) -> None:
        self._matching = match_cells(host.design, source.design)
        _validate_donor(host, source)
        if factors := ", ".join(self._matching.partly_named_factors):
            message = f"The donor has only some values of {factors}. They are matched by name, and the others by order."
            host.call.progress.log_once(message, always=True)
        self._matching_digest = compute_digest(self._matching.axes, self._matching.cells)
        self._host = host
        self._source = source
        self._seed = validate_minimum("seed", seed, 0)
        self._donor_cells = torch.from_numpy(self._matching.cells).to(source.call.adapter.device)
        self._training_pairs: list[tuple[int, int]] = []
        self._aligned_scope: tuple[list[str], list[Location]] | None = None
        """The terms and locations that get an alignment."""
        self._reordered_terms: dict[ActivationAddress, Terms] = {}
        self.pairs = {replicate: replicate for replicate in _get_all_replicates(host)}
        if not self._has_same_prompts():
            # Pairs depend only on the seed and the counts, so every sweep, layer and term has the same ones.
            order = np.random.default_rng(seed).permutation(len(source.design.replicates)).tolist()
            self.pairs = dict(zip(self.pairs, itertools.cycle(order)))

    def add_replicate_label(self, location: Location) -> Location:
        """Return `location` with a `donor_replicate` column."""
        pair = {"replicate": location.replicate, "donor_replicate": self.pairs[location.replicate]}
        return replace(location, labels=pair | location.labels)

    def select_locations(self, locations: list[Location], terms: Iterable[str]) -> list[Location]:
        """Return the `locations` at which the donor has all `terms`, and register the donor's activations for capture.

        With at="all", positions that the donor lacks are skipped. For a named position they raise `UnsupportedError`.
        """
        at = self._host.arguments["at"]
        paired_locations = [location for location in locations if location.replicate in self.pairs]
        summands = [summand for term in terms for summand in self._host.terms.parse_summands(term) if summand]
        selected = []
        for location in paired_locations:
            try:
                for address in location.addresses:
                    self._validate_terms(address, summands)
                selected.append(location)
            except UnsupportedError:
                if not (isinstance(at, str) and at == ALL_POSITIONS and len(location.addresses) == 1):
                    raise
        addresses = (address for location in selected for address in location.addresses)
        self._source.activations.register_reads(
            self._match_address(address, self.pairs[address.replicate]) for address in addresses
        )
        return selected

    def get_source(self, location: Location) -> DonorSource:
        """Return the donor for the host's `location`. It disables caching if the donor's model has user hooks."""
        if self._source.call.engine.fingerprint.has_user_hooks:
            return DonorSource(self, None)
        donor_replicate = self.pairs[location.replicate]
        training_digests = [
            (self._host.tokens.get_digest(host_replicate), self._source.tokens.get_digest(paired_replicate))
            for host_replicate, paired_replicate in self._training_pairs
        ]
        read_addresses = [
            read_address
            for address in location.addresses
            for read_address in (self._match_address(address, donor_replicate), *self._get_training_addresses(address))
        ]
        donor_digest = self._source.tokens.get_digest(donor_replicate)
        return DonorSource(self, (donor_digest, self._matching_digest, training_digests, read_addresses))

    def get_terms(self, address: ActivationAddress) -> Terms:
        """Return the donor's terms for the host's `address`, in the host's factor names and cell order."""
        donor_address = self._match_address(address, self.pairs[address.replicate])
        device = self._host.call.adapter.device
        if self._matching.is_identity:
            return self._source.activations.read_terms(donor_address).rename_factors(self._host.design.names).to(device)
        if donor_address not in self._reordered_terms:
            values = self._read_values(donor_address).to(device)
            self._reordered_terms = {
                donor_address: self._host.activations.decompose(values, self._get_seen_axes(donor_address))
            }
        return self._reordered_terms[donor_address]

    def get_aligned_term(self, address: ActivationAddress, term: str) -> Tensor:
        """Return the donor's `term` for the host's `address`, rotated into the host's subspace."""
        assert self._aligned_scope is not None
        alignments = self._host.call.reuse_latest(self._fit_alignments, *self._aligned_scope)
        return alignments[term, address.component, address.token.name](self.get_terms(address)[term])

    def select_aligned_locations(self, locations: list[Location], terms: list[str]) -> list[Location]:
        """Prepare `get_aligned_term`, and return the result of `select_locations` without the training replicates."""
        self._split_replicates()
        self._aligned_scope = terms, self.select_locations(locations, terms)
        return self._aligned_scope[1]

    def _split_replicates(self) -> None:
        """Reserve `TRAINING_FRACTION` of the replicate pairs for fitting alignments, and keep the others for scoring.

        No replicate of either study is in both splits.
        """
        replicate_counts = [len(context.design.replicates) for context in (self._host, self._source)]
        if min(replicate_counts) < 2:
            raise UnsupportedError(
                "Alignment is fitted on some replicates and scored on others, so both studies need at least 2, "
                f"but they have {replicate_counts[0]} and {replicate_counts[1]}. Add replicates."
            )
        pairs = list(self.pairs.items())[: min(replicate_counts)]
        pairs = [pairs[index] for index in np.random.default_rng([self._seed, 1]).permutation(len(pairs))]
        training_count = min(round(TRAINING_FRACTION * len(pairs)), len(pairs) - 1)
        self._training_pairs = sorted(pairs[:training_count])
        self.pairs = dict(sorted(pairs[training_count:]))

    def _fit_alignments(
        self, terms: list[str], locations: list[Location]
    ) -> dict[tuple[str, Component, str], Alignment]:
        """Fit an alignment for each term, component and position name (equations 46 to 51, with q = N − 1)."""
        host = self._host
        study_activations = (host.activations, self._source.activations)
        addresses = {
            (address.component, address.token.name): address for location in locations for address in location.addresses
        }
        training_addresses = [self._get_training_addresses(address) for address in addresses.values()]
        for offset, activations in enumerate(study_activations):
            activations.register_reads(
                address for pair_addresses in training_addresses for address in pair_addresses[offset::2]
            )
        adapter = host.call.adapter
        widths = [component.get_width(adapter) for component, _ in addresses]
        shape = (2 * len(self._training_pairs), *host.design.shape, sum(widths))
        buffers = host.call.engine.allocate_buffer(shape, torch.float32).split(widths, -1)
        # Replicates are the outer loop, since each needs a capture.
        for index in range(2 * len(self._training_pairs)):
            for buffer, pair_addresses in zip(buffers, training_addresses, strict=True):
                address = pair_addresses[index]
                buffer[index] = self._read_values(address) if index % 2 else host.activations.read_values(address)

        def compute_rows(buffer: Tensor, addresses: list[ActivationAddress], term: str, is_donor: bool) -> Tensor:
            study_slice = slice(is_donor, None, 2)
            seen_axes = [
                self._get_seen_axes(address) if is_donor else address.token.seen_axes
                for address in addresses[study_slice]
            ]
            pairs = zip(buffer[study_slice].to(adapter.device), seen_axes, strict=True)
            return torch.cat([host.activations.decompose(values, seen)[term].flatten(0, -2) for values, seen in pairs])

        rank = max(host.design.cells.sizes) - 1
        return {
            (term, *key): align(
                compute_rows(buffer, pair_addresses, term, True),
                compute_rows(buffer, pair_addresses, term, False),
                rank,
            )
            for (key, buffer, pair_addresses), term in itertools.product(
                zip(addresses, buffers, training_addresses, strict=True), terms
            )
        }

    def _has_same_prompts(self) -> bool:
        """Return whether matched cells have the same tokens in every replicate."""
        if len(self._host.design.replicates) != len(self._source.design.replicates):
            return False
        cells = self._matching.cells
        for replicate in _get_all_replicates(self._host):
            prompts, donor_prompts = (context.tokens.get_prompts(replicate) for context in (self._host, self._source))
            if not (
                prompts.get_token_ids(0) == donor_prompts.get_token_ids(int(cells[0]))
                and np.array_equal(prompts.varying_positions, donor_prompts.varying_positions)
                and np.array_equal(prompts.varying_tokens, donor_prompts.varying_tokens[cells])
            ):
                return False
        return True

    def _read_values(self, donor_address: ActivationAddress) -> Float[Tensor, "*cells width"]:
        """Return the donor's activations in the order of the host's cells."""
        values = self._source.activations.read_values(donor_address)
        if self._matching.is_identity:
            return values
        return values.flatten(0, -2)[self._donor_cells].unflatten(0, self._host.design.shape)

    def _get_seen_axes(self, donor_address: ActivationAddress) -> Axes:
        """Return the host's axes of the factors that the donor's token has seen."""
        return tuple(
            axis for axis, donor_axis in enumerate(self._matching.axes) if donor_axis in donor_address.token.seen_axes
        )

    def _validate_terms(self, address: ActivationAddress, terms: list[Term]) -> None:
        """Raise `UnsupportedError` if one of `terms` exists at the host's `address` but is zero at the donor's."""
        design = self._host.design
        host_terms = list_terms_for_axes(design.names, design.order, address.token.seen_axes)
        for donor_address in (
            self._match_address(address, self.pairs[address.replicate]),
            *self._get_training_addresses(address)[1::2],
        ):
            donor_terms = list_terms_for_axes(design.names, design.order, self._get_seen_axes(donor_address))
            for term in (term for term in terms if term in host_terms and term not in donor_terms):
                raise UnsupportedError(
                    f"The donor's {format_term_name(term, design.names)} is still zero at {donor_address.token.name}, "
                    "since its slots come in another order. Choose a later position."
                )

    def _get_training_addresses(self, address: ActivationAddress) -> list[ActivationAddress]:
        """Return the addresses that correspond to `address` in each training pair, alternating host and donor."""
        pairs = (
            (self._host.map_to_replicate(address, host_replicate), self._match_address(address, donor_replicate))
            for host_replicate, donor_replicate in self._training_pairs
        )
        return list(itertools.chain(*pairs))

    def _match_address(self, address: ActivationAddress, replicate: int) -> ActivationAddress:
        """Return the donor's address in `replicate` that corresponds to the host's `address`.

        A factor's slot maps to the slot of the matched donor factor, and any other slot to that of the same name.
        """
        donor_names = [self._source.design.names[axis] for axis in self._matching.axes]
        name = rename_slot(address.token.name, dict(zip(self._host.design.names, donor_names, strict=True)))
        try:
            return self._source.map_to_replicate(address, replicate, name)
        except UnsupportedError as error:
            raise UnsupportedError(f"The donor has no position {name}. {error}") from None


def build_transplant_specs(
    context: Context,
    donor: Donor,
    terms: list[str],
    locations: list[Location],
    mode: str,
    should_align: bool,
    targets: Targets,
) -> list[Spec]:
    """Return a spec for each of `terms` at each of the `locations` that `donor` also has."""
    validate_choice("mode", mode, ["ablate", "replace"])
    if context.terms.labels:
        raise ValueError("A label belongs to one design, so the donor has no such term. Transplant terms of factors.")
    if any(() in context.terms.parse_summands(term) for term in terms) and (mode == "replace" or should_align):
        raise ValueError('The mean can be transplanted only with mode="ablate" and without alignment.')
    select_locations = donor.select_aligned_locations if should_align else donor.select_locations
    specs = []
    for location, term in itertools.product(select_locations(locations, terms), terms):
        settings = {"term": term, "mode": mode, "aligned": should_align}
        labelled = donor.add_replicate_label(location)
        source = donor.get_source(location)
        specs.append(
            build_edit_spec(context, _compute_transplant, labelled, settings, targets, source=source, **settings)
        )
    return specs


def _compute_transplant(
    context: Context, location: Location, source: DonorSource, term: str, mode: str, aligned: bool
) -> Changes:
    def apply_transplant(address: ActivationAddress, host_terms: Terms) -> Tensor:
        donor_term = source.donor.get_aligned_term(address, term) if aligned else source.donor.get_terms(address)[term]
        return equations.transplant_term(host_terms, term, donor_term, mode)

    return compute_changes(context, location, apply_transplant)


def _get_all_replicates(context: Context) -> range:
    return range(len(context.design.replicates))


def _validate_donor(host: Context, source: Context) -> None:
    """Raise unless the donor `source` has answers and was built on the same model weights as `host`."""
    if source.design.answers is None:
        raise UnsupportedError("The donor's design has no answer, which decides the token that is last. Give it one.")
    host_state = host.call.engine.fingerprint
    donor_state = source.call.engine.fingerprint
    is_comparable = not host_state.has_user_hooks and not donor_state.has_user_hooks
    if host_state.digest != donor_state.digest or (
        is_comparable and not host_state.matches(donor_state.digest, donor_state.probe)
    ):
        raise ValueError(
            "The donor was built on another model, or on differently processed weights, so its vectors mean nothing "
            "here. Build both studies on the same model."
        )
