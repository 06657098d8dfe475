"""The geometry of terms: the fractions of section 3 and appendix F, and the norms of table 5."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.anova import Clusters, Terms
from interact.anova.energy import compute_energy, compute_total_energy
from interact.design.labels.relations import Labels
from interact.errors import UnsupportedError
from interact.runtime.results import stack_results
from interact.runtime.spec import derive_key
from interact.storage.store import Columns
from interact.study.analysis.significance import NullValues, permute_labels, run_permutation_test, sample_permutations
from interact.study.core.context import Context, run_measurements
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.noise import REASON_COLUMN, format_noise_reasons
from interact.study.interventions import equations
from interact.tokenization.positions import NamedPosition

WHOLE = "whole"
"""The name of φ − μ, all terms together."""
FRACTION_COLUMNS = ["mode_fraction", "cluster_fraction", "energy_fraction"]
HELD_OUT_COLUMN = "held_out_energy_fraction"
CLUSTERS_PEAK_BYTES = 120
"""Peak memory of `Clusters` for each labelling and cell during construction."""
CLUSTERS_RETAINED_BYTES = 24
"""Memory that `Clusters` retains for each labelling and cell."""
MAX_BATCH_BYTES = 4 * 2**20
"""Small activations are measured in batches of up to this size, to amortise Python's overhead."""
MAX_BATCH_ADDRESSES = 32
BATCH_COPY_COUNT = 16
"""The free memory must hold this many copies of a batch of activations at its full size."""


def resolve_relation(context: Context, relation: Any, keep: Bool[Tensor, "*cells"]) -> Labels:
    """Return the labels of `relation`. Raise `ValueError` if the cells in `keep` form one class, or one class each."""
    labels = context.design.compute_labels(relation)
    class_count = len(np.unique(labels.codes[keep.numpy()]))
    if class_count in (1, keep.sum()):
        partition = "all cells in one class" if class_count == 1 else "each cell in a class of its own"
        raise ValueError(
            f"The relation puts {partition}, so it would score the same on any activations. "
            "Use labels that several cells share and others do not."
        )
    return labels


class TermFractions:
    """Measures the mode, cluster and energy fractions of terms. Values that depend only on the design are cached."""

    def __init__(
        self,
        context: Context,
        terms: list[str],
        relation: Any,
        keep: Bool[Tensor, "*cells"],
        permutations: int = 0,
        seed: int = 0,
    ) -> None:
        design = context.design
        self._context = context
        self._keep = keep
        self._permutations = sample_permutations(design, permutations, seed)
        self._axes = {term: context.terms.get_axes(term) for term in terms}
        user_labels = None if relation is None else resolve_relation(context, relation, keep)
        self._relations = {term: user_labels or context.terms.get_default_relation(term) for term in terms}
        if user_labels:
            self._axes[WHOLE] = design.cells.axes
            self._relations[WHOLE] = user_labels
        address_capacity = context.call.engine.scratch_bytes / (
            BATCH_COPY_COUNT * 4 * design.size * context.call.adapter.d_model
        )
        self._max_batch_size = int(np.clip(address_capacity, 1, MAX_BATCH_ADDRESSES))
        self._compute_null = NullValues(context)
        self._null_cache: dict[str, dict[str, float]] = {}
        self._clusters_cache: dict[str, list[Clusters]] = {}
        classes = [labels and (labels.codes, labels.coefficients) for labels in self._relations.values()]
        self.cache_key = derive_key(list(self._relations), classes, keep, self._permutations)

    def __call__(
        self,
        addresses: Sequence[ActivationAddress],
        values: Float[Tensor, "... address width"],
        removed_terms: Collection[str] = (),
    ) -> list[Columns]:
        """Return a row for each term at each of `addresses`, from their `values` with or without an edit.

        `removed_terms` were ablated at these addresses, so they count as exactly zero.
        """
        named_position = addresses[0].token
        terms = self._context.activations.decompose(values, named_position.seen_axes)
        energy_fractions, is_noise = self._measure_energy_fractions(addresses, terms, removed_terms)
        held_out = self._compute_held_out_fractions(named_position, terms)
        column_names = [*FRACTION_COLUMNS, *([HELD_OUT_COLUMN] if held_out else []), "mode_null", "cluster_null"]
        if len(self._permutations) > 1:
            column_names += [
                f"{statistic}_{suffix}" for statistic in ("mode", "cluster") for suffix in ("low", "high", "p")
            ]
        columns = {name: np.full((len(addresses), len(self._relations)), np.nan) for name in column_names}
        for row, (term, labels) in enumerate(self._relations.items()):
            energy_fraction = energy_fractions[term]
            measured = {"energy_fraction": energy_fraction} | (
                {HELD_OUT_COLUMN: held_out[term]} if term in held_out else {}
            )
            if labels:
                measured |= self._compute_fractions(
                    term, labels, self._get_vectors(terms, term, (energy_fraction > 0) & ~is_noise[term])
                )
            for name, column in measured.items():
                columns[name][:, row] = np.where(is_noise[term], np.nan, column)
            for name, null in self._get_null_values(term, labels).items() if labels else ():
                columns[name][:, row] = null
        columns[REASON_COLUMN] = np.column_stack([format_noise_reasons(is_noise[term]) for term in self._relations])
        return [
            {name: column[address_index] for name, column in columns.items()} for address_index in range(len(addresses))
        ]

    def batch_locations(self, locations: list[Location]) -> Iterator[tuple[Location, ...]]:
        """Yield batches of `locations` to measure together, which share a replicate, a position and a width."""
        context = self._context
        groups = defaultdict(list)
        for location in locations:
            width = location.address.component.get_width(context.call.adapter)
            groups[location.replicate, location.address.token, width].append(location)
        for (_, named_position, width), group in groups.items():
            distinct_cell_count = math.prod(context.design.cells.get_term_shape(named_position.seen_axes))
            batch_size = int(np.clip(MAX_BATCH_BYTES // (4 * distinct_cell_count * width), 1, self._max_batch_size))
            yield from (tuple(group[start : start + batch_size]) for start in range(0, len(group), batch_size))

    def build_frame(self, results: list[tuple[dict[str, Any], Columns]]) -> pd.DataFrame:
        frame = stack_results(results, term=list(self._relations))
        names = {term: labels.name if labels else "" for term, labels in self._relations.items()}
        frame.insert(frame.columns.get_loc("mode_null"), "relation", frame.term.map(names))
        return frame

    def _measure_energy_fractions(
        self, addresses: Sequence[ActivationAddress], terms: Terms, removed_terms: Collection[str]
    ) -> tuple[dict[str, Float[np.ndarray, " address"]], dict[str, Bool[np.ndarray, " address"]]]:
        """Return each term's energy fraction (equation 6), and whether the term is under the noise."""
        names = list(self._relations)
        if WHOLE in names:
            names = [name for name in (*terms, *terms.labels) if name != "mean"]
        energies, is_noise = self._context.noise.measure_addresses(addresses, terms, names, self._keep)
        is_removed = np.array([name in removed_terms for name in names])
        energies[is_removed] = 0
        is_noise[is_removed] = False
        total = compute_total_energy(terms, self._keep).cpu().numpy()
        # If all activations are the same, the total energy is 0, and every fraction is defined as 0.
        fractions = energies / np.where(total > 0, total, np.inf)
        has_signal = ((fractions > 0) & ~is_noise).any(0)
        return (
            dict(zip(names, fractions, strict=True)) | {WHOLE: has_signal.astype(float)},
            dict(zip(names, is_noise, strict=True)) | {WHOLE: is_noise.any(0) & ~has_signal},
        )

    def _get_vectors(self, terms: Terms, term: str, is_present: Bool[np.ndarray, " address"]) -> Tensor:
        """Return the vectors of `term`, zeroed at the addresses where `is_present` is False."""
        if not is_present.any():
            return terms.activations.new_zeros(*self._get_shape(term), len(is_present), 1)
        vectors = terms.activations - terms["mean"] if term == WHOLE else terms[term]
        return vectors if is_present.all() else vectors * torch.from_numpy(is_present).to(vectors)[:, None]

    def _compute_held_out_fractions(self, named_position: NamedPosition, terms: Terms) -> dict[str, Any]:
        """Return each term's held-out energy fraction, or an empty dict for a full grid.

        For a label, the fraction is corrected by the variance within its classes.
        """
        context = self._context
        if (fit := context.activations.decomposition.fit) is None:
            return {}
        if named_position.seen_axes != context.design.cells.axes:
            return {WHOLE: np.nan}  # a held-out cell has the same activation as some training cells
        total = compute_total_energy(terms, self._keep)
        total = torch.where(total > 0, total, 1)
        fractions = {
            term: term_energy / total for term, term_energy in fit.compute_held_out_energies(terms, self._keep).items()
        }
        for name, labels in context.terms.labels.items():
            explained = compute_energy(terms[name], self._keep) / total
            residual_degrees_of_freedom = context.design.size - len(labels.classes)
            if residual_degrees_of_freedom:
                fractions[name] = explained - (1 - explained) * (len(labels.classes) - 1) / residual_degrees_of_freedom
        return {term: fraction.cpu().numpy() for term, fraction in fractions.items()} | {WHOLE: 1.0}

    def _get_null_values(self, term: str, labels: Labels) -> dict[str, float]:
        """Return the fractions that white noise would have as `term`, by column name."""
        if term not in self._null_cache and term != WHOLE:
            chance = self._compute_null(
                term, Clusters(torch.tensor(labels.codes)[None], self._keep, self._get_shape(term))
            )
            self._null_cache[term] = {"cluster_null": chance.cluster.item()}
            if self._has_modes(term, labels):
                self._null_cache[term]["mode_null"] = chance.mode.item()
        return self._null_cache.get(term, {})

    def _compute_fractions(self, term: str, labels: Labels, vectors: Tensor) -> Columns:
        """Return the cluster and mode fractions of `vectors`, with a permutation test if there are permutations."""
        batch_fractions = [clusters.fractions(vectors) for clusters in self._iterate_clusters(term, labels)]
        row = run_permutation_test("cluster", torch.cat([fractions.cluster for fractions in batch_fractions]))
        if self._has_modes(term, labels):
            row |= run_permutation_test("mode", torch.cat([fractions.mode for fractions in batch_fractions]))
        return row

    def _iterate_clusters(self, term: str, labels: Labels) -> Iterator[Clusters]:
        """Yield `Clusters` for the permutations of `labels`, in batches that fit the free memory.

        They are cached for the next layer if those of all terms fit.
        """
        if term in self._clusters_cache:
            yield from self._clusters_cache[term]
            return
        budget_bytes = self._context.call.engine.scratch_bytes / 2
        cell_count = self._context.design.size
        sums_bytes = 4 * len(labels.classes) * self._max_batch_size * self._context.call.adapter.d_model
        batch_size = max(1, int(budget_bytes / (CLUSTERS_PEAK_BYTES * cell_count + sums_bytes)))
        should_cache = (
            CLUSTERS_RETAINED_BYTES * cell_count * len(self._permutations) * len(self._relations) <= budget_bytes
        )
        for start in range(0, len(self._permutations), batch_size):
            codes = permute_labels(labels, self._context.design.cells, self._permutations[start : start + batch_size])
            clusters = Clusters(codes, self._keep, self._get_shape(term))
            if should_cache:
                self._clusters_cache.setdefault(term, []).append(clusters)
            yield clusters

    def _has_modes(self, term: str, labels: Labels) -> bool:
        """Return whether the mode fraction is defined: on a full grid, for arithmetic on exactly the term's factors."""
        if term == WHOLE or not self._context.design.cells.is_grid or not self._context.terms.is_factor_term(term):
            return False
        return tuple(np.flatnonzero(labels.coefficients or ())) == self._axes[term]

    def _get_shape(self, term: str) -> tuple[int, ...]:
        return self._context.design.cells.get_term_shape(self._axes[term])


def measure_geometry(context: Context, fractions: TermFractions, locations: list[Location]) -> pd.DataFrame:
    """Return the `fractions` at each of `locations`, measured in batches and cached for each location."""
    measure_batch = partial(_measure_fractions, fractions=fractions)
    specs = {
        location: context.build_spec(measure_batch, location, batch_id=index)
        for index, batch in enumerate(fractions.batch_locations(locations))
        for location in batch
    }
    results = dict(zip(specs, run_measurements(context, "geometry", list(specs.values())), strict=True))
    return fractions.build_frame([results[location] for location in locations])


def _measure_fractions(context: Context, locations: list[Location], fractions: TermFractions) -> list[Columns]:
    addresses = [location.address for location in locations]
    return fractions(addresses, context.activations.read_stacked(addresses))


def measure_norms(context: Context, terms: Any, locations: list[Location]) -> pd.DataFrame:
    """Return the mean norm of each term's vectors in each class of its relation, over all cells (table 5)."""
    default_relations = {
        term: context.terms.get_default_relation(term) for term in context.terms.resolve_or_interactions(terms)
    }
    relations = {term: labels for term, labels in default_relations.items() if labels}
    terms_without_relation = [term for term in default_relations if term not in relations]
    if not relations or (terms_without_relation and terms is not None):
        raise UnsupportedError(
            f"{terms_without_relation[0]} has no relation to group its vectors by. Name an interaction of a cycle."
        )
    rows = [
        (term, labels.name, code if labels.coefficients else str(labels.classes[code]))
        for term, labels in relations.items()
        for code in np.unique(labels.codes).tolist()
    ]
    label_columns = dict(zip(["term", "relation", "label"], map(list, zip(*rows, strict=True)), strict=True))
    classes = [(term, labels.codes) for term, labels in relations.items()]
    specs = [context.build_spec(_measure_class_norms, location, classes=classes) for location in locations]
    return stack_results(run_measurements(context, "norms", specs), **label_columns)


def _measure_class_norms(
    context: Context, location: Location, classes: list[tuple[str, Int[np.ndarray, "*cells"]]]
) -> Columns:
    decomposed = context.activations.read_terms(location.address)
    means = []
    for term, codes in classes:
        by_class = equations.compute_centroids(decomposed[term].norm(dim=-1, keepdim=True), codes)[:, 0]
        means.append(by_class.cpu().double().numpy()[np.unique(codes)])
    energies = context.noise.measure_address(
        location.address, [term for term, _ in classes], context.get_cell_mask(coincident=True)
    )
    is_noise = energies.is_noise.repeat(list(map(len, means)))
    return {
        "norm": np.where(is_noise, np.nan, np.concatenate(means)),
        REASON_COLUMN: format_noise_reasons(is_noise),
    }
