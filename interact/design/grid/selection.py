"""Selection of the cells that a design runs, and validation that their terms can be fitted."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from interact.design.grid.cells import MAX_PROMPTS, CellLevels, Cells, Factors
from interact.design.grid.sampling import MAX_ENUMERATED_CELLS, CellPredicate, sample_rows
from interact.design.readers.table import Table
from interact.design.templates.slots import ComputedSlots
from interact.validation import validate_bool

MAX_COEFFICIENTS = 10_000


def select_cells(
    table: Table,
    computed_slots: ComputedSlots,
    where: Any,
    sample: int | None,
    order: int | None,
    seed: int,
    cyclic: bool,
) -> tuple[Cells, dict[str, list[Any]]]:
    """Return the cells that pass `where` or are sampled, and the values of the table's other columns in those cells."""
    sizes = list(map(len, table.factors.values()))
    is_allowed = _build_predicate(where, table, computed_slots)
    if table.rows is not None:
        if sample is not None:
            raise ValueError("A table lists its own cells. For fewer, pass a sample of its rows.")
        rows = list(filter(is_allowed, table.rows))
        columns = {name: [table.rows[row][name] for row in rows] for name in table.columns}
        return _build_cells(table.factors, rows, cyclic, table.is_paired), columns
    if sample is not None:
        _validate_sample_size(sizes, sample, order, is_restricted=where is not None)
        return _build_cells(table.factors, sample_rows(sizes, sample, is_allowed, seed), cyclic), {}
    if where is not None:
        return _build_cells(table.factors, _enumerate_allowed_rows(sizes, is_allowed), cyclic), {}
    return Cells(table.factors), {}


def _build_predicate(where: Any, table: Table, computed_slots: ComputedSlots) -> CellPredicate:
    if where is None:
        return lambda _: True
    if not callable(where):
        raise ValueError(f"where must be a function of the values, not {where!r}.")
    formula = computed_slots.build_formula(where)
    if replicate_inputs := computed_slots.collect_inputs(formula.names).intersection(computed_slots.replicate_names):
        raise ValueError(
            f"where takes {replicate_inputs.pop()}, which is a replicate's, but all replicates have the same cells."
        )

    def is_allowed(row: CellLevels) -> bool:
        cell = {factor: values[level] for (factor, values), level in zip(table.factors.items(), row, strict=True)}
        result = computed_slots.evaluate_formula(formula, cell | table.rows[row] if table.rows else cell)
        return validate_bool("What where returns", result)

    return is_allowed


def _build_cells(factors: Factors, rows: Sequence[CellLevels], cyclic: bool, is_paired: bool = False) -> Cells:
    """Create cells from the sorted `rows`. Drop the levels that no row has, unless they are positions on a cycle."""
    if not rows:
        raise ValueError("The design has no cells left. Check `where`, and the table's answers.")
    levels = np.array(rows).T
    kept_factors = {}
    for axis, (factor, values) in enumerate(factors.items()):
        present_levels, renumbered_levels = np.unique(levels[axis], return_inverse=True)
        if len(present_levels) < 2 and not (is_paired and axis == 0):  # a single pair is a valid study
            raise ValueError(
                f"The factor {factor} needs at least two values, but all cells have {values[present_levels[0]]!r}."
            )
        kept_factors[factor] = values if cyclic else [values[level] for level in present_levels]
        if not cyclic:
            levels[axis] = renumbered_levels
    cells = Cells(kept_factors, levels)
    if len(factors) == 1 and not cells.is_grid:
        raise ValueError("A cycle of one factor needs all its values. Leave out cyclic=True, or keep them all.")
    return cells


def _enumerate_allowed_rows(sizes: Sequence[int], is_allowed: CellPredicate) -> list[CellLevels]:
    if (size := math.prod(sizes)) > MAX_ENUMERATED_CELLS:
        raise ValueError(
            f"`where` would have to be evaluated on {size:,} cells, and the limit is {MAX_ENUMERATED_CELLS:,}. "
            "Add sample= and order=, or list the cells in a table."
        )
    rows = list(itertools.islice(filter(is_allowed, itertools.product(*map(range, sizes))), MAX_PROMPTS + 1))
    if len(rows) > MAX_PROMPTS:
        raise ValueError(
            f"`where` allows more than {MAX_PROMPTS:,} prompts, which is the limit. Add sample= and order=."
        )
    return rows


def count_coefficients(cells: Cells, order: int | None) -> int:
    """Count the coefficients of an incomplete design: one per level combination of each term except the last."""
    if cells.is_grid:
        return 0
    return _sum_coefficient_counts(
        int(cells.compute_group_indices(axes).max()) + 1 for axes in _list_fitted_terms(len(cells.names), order)
    )


def _validate_sample_size(sizes: Sequence[int], sample_size: int, order: int | None, is_restricted: bool) -> None:
    """Check, before sampling, that the terms are identifiable. A sample needs each combination of a term's levels."""
    if sample_size >= math.prod(sizes):
        return
    terms = [[sizes[axis] for axis in axes] for axes in _list_fitted_terms(len(sizes), order)]
    _sum_coefficient_counts(map(math.prod, terms))
    degrees_of_freedom = 1 + sum(math.prod(size - 1 for size in term) for term in terms)
    if sample_size <= degrees_of_freedom and not is_restricted:
        raise ValueError(
            f"The terms have {degrees_of_freedom:,} degrees of freedom, so a sample of {sample_size:,} cells cannot "
            "tell them apart. Draw about twice as many cells as that, or lower the order."
        )


def _list_fitted_terms(factor_count: int, order: int | None) -> list[tuple[int, ...]]:
    orders = range(1, (order or factor_count - 1) + 1)
    return [axes for term_order in orders for axes in itertools.combinations(range(factor_count), term_order)]


def _sum_coefficient_counts(counts: Iterable[int]) -> int:
    total = 0
    for count in counts:
        total += count
        if total > MAX_COEFFICIENTS:
            raise ValueError(
                f"The terms take more than {MAX_COEFFICIENTS:,} coefficients, which is the limit for an incomplete "
                "design. Lower the order, or use fewer factors or values."
            )
    return total
