"""Exhaustive search for the arithmetic relation that a term encodes."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interact.anova import Clusters, Fractions
from interact.anova.names import Axes
from interact.design.grid.cells import Cells
from interact.design.labels import arithmetic
from interact.design.labels.arithmetic import Coefficients
from interact.design.labels.relations import get_cycle_length, label_by_arithmetic
from interact.errors import UnsupportedError
from interact.frames import TOKEN_COLUMNS, get_present_columns
from interact.runtime.results import stack_results
from interact.storage.store import Columns
from interact.study.analysis.geometry import CLUSTERS_PEAK_BYTES
from interact.study.analysis.significance import NullValues
from interact.study.core.context import Context, run_measurements
from interact.study.core.locations import Location
from interact.study.core.noise import REASON_COLUMN, format_noise_reasons, get_noise_hint

MAX_RELATION_COUNT = 20_000
"""The maximum number of coefficient tuples in a search."""


def search_relations(
    context: Context, term: str, locations: list[Location], keep: Bool[Tensor, "*cells"]
) -> pd.DataFrame:
    """Score every distinct relation of the factors of `term`, averaged over replicates, best first."""
    design = context.design
    axes = context.terms.get_axes(term)
    if not design.cyclic or len(axes) < 2 or term in context.terms.labels:
        raise UnsupportedError(
            "Relations are searched among the factors of an interaction in a design with cyclic=True."
        )
    cycle_size = get_cycle_length(design.cells)
    if (relation_count := (cycle_size - 1) ** len(axes)) > MAX_RELATION_COUNT:
        raise UnsupportedError(
            f"This term has {relation_count:,} relations, and the limit is {MAX_RELATION_COUNT:,}. "
            "Search a term of fewer factors."
        )
    candidates = context.call.reuse_latest(enumerate_relations, design.cells, axes)
    specs = [
        context.build_spec(_score_location, location, {"term": term}, term=term, keep=keep)
        for location in context.filter_nonzero_locations(locations, term)
    ]
    results = run_measurements(context, "relations", specs)
    frame = stack_results(
        results, relation=[arithmetic.format_expression(coefficients, design.names) for coefficients in candidates]
    )
    keys = get_present_columns(frame, ["layer", "component", "at", "term", "relation"])
    means = (
        frame.drop(columns=get_present_columns(frame, ["replicate", *TOKEN_COLUMNS]))
        .groupby(keys, as_index=False)
        .mean()
    )
    is_noise = means.cluster_fraction.isna()
    if is_noise.all():
        raise UnsupportedError(
            f"The term {term} is under the rounding noise at layer {means.layer.max()}, so it has no relation. "
            f"{get_noise_hint(context.call.adapter)}"
        )
    main_frequency = pd.Series(means.filter(like="frequency_").to_numpy().argmax(1) + 1).mask(is_noise)
    means.insert(means.columns.get_loc("frequency_1"), "frequency", main_frequency)
    means[REASON_COLUMN] = format_noise_reasons(is_noise.to_numpy())
    return means.sort_values("cluster_fraction", ascending=False, kind="stable")


def _score_location(context: Context, location: Location, term: str, keep: Bool[Tensor, "*cells"]) -> Columns:
    """Return a row for each relation of the factors of `term`."""
    design = context.design
    cycle_size = get_cycle_length(design.cells)
    candidates = context.call.reuse_latest(enumerate_relations, design.cells, context.terms.get_axes(term))
    bytes_per_relation = CLUSTERS_PEAK_BYTES * design.size + 32 * cycle_size * context.call.adapter.d_model
    batch_size = max(1, int(context.call.engine.scratch_bytes / bytes_per_relation))
    columns = ["cluster_fraction", "cluster_null", *(f"frequency_{k}" for k in range(1, cycle_size // 2 + 1))]
    compute_null = partial(NullValues(context), term)
    terms = context.activations.read_terms(location.address)
    term_energy, is_noise = context.noise.measure_address(location.address, [term], keep)
    if is_noise.item():
        return dict.fromkeys(columns, np.full(len(candidates), np.nan))
    vectors = terms[term] * (term_energy.item() > 0)
    batches = (candidates[start : start + batch_size] for start in range(0, len(candidates), batch_size))
    scores = torch.cat([score_relations(design.cells, vectors, batch, keep, compute_null) for batch in batches])
    return dict(zip(columns, scores.numpy().T, strict=True))


def enumerate_relations(cells: Cells, axes: Axes) -> list[Coefficients]:
    """Return each distinct relation of the factors in `axes`, with a coefficient of 0 for the other factors."""
    term_coefficients = arithmetic.list_distinct_relations(len(axes), get_cycle_length(cells))
    coefficients = np.zeros((len(term_coefficients), len(cells.names)), dtype=int)
    coefficients[:, axes] = term_coefficients
    return list(map(tuple, coefficients.tolist()))


def score_relations(
    cells: Cells,
    term: Float[Tensor, "... d_model"],
    candidates: list[Coefficients],
    keep: Bool[Tensor, "*cells"],
    compute_null: Callable[[Clusters], Fractions],
) -> Float[Tensor, "relation score"]:
    """Return each candidate's cluster fraction, null value and between-class spectrum, on the vectors of `term`."""
    cycle_size = get_cycle_length(cells)
    codes = np.stack([label_by_arithmetic(coefficients, cells).codes for coefficients in candidates])
    clusters = Clusters(torch.from_numpy(codes), keep, term.shape, cycle_size)
    spectra = [_merge_aliases(*pair, cycle_size) for pair in zip(clusters.spectrum(term), candidates, strict=True)]
    return torch.column_stack([clusters.fractions(term).cluster, compute_null(clusters).cluster, torch.stack(spectra)])


def _merge_aliases(
    fractions: Float[Tensor, " frequency"], coefficients: Coefficients, cycle_size: int
) -> Float[Tensor, " frequency"]:
    """Add each aliased frequency of `fractions` to its lowest alias.

    If `coefficients` and the cycle length N have a common divisor g, the relation fills every g-th class, so
    frequencies above N / 2g repeat those below.
    """
    class_count = cycle_size // int(np.gcd.reduce([cycle_size, *coefficients]))
    frequency = torch.arange(1, len(fractions) + 1) % class_count
    lowest_alias = torch.minimum(frequency, class_count - frequency)
    return fractions.new_zeros(len(fractions) + 1).index_add_(0, lowest_alias, fractions)[1:]
