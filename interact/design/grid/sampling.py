"""Balanced sampling from a grid that may be too large to enumerate."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from interact.design.grid.cells import MAX_PROMPTS, CellLevels
from interact.validation import validate_minimum

CellPredicate = Callable[[CellLevels], bool]
MAX_ENUMERATED_CELLS = 1_000_000
"""The maximum number of cells on which `where` is evaluated."""
MAX_SWAP_ATTEMPTS = 1000
"""The maximum number of level swaps that are tried for a sampled cell that is a duplicate or is excluded."""
MAX_REPAIR_FAILURES = 50
"""After this many cells that no swap repairs, no swaps are tried for the others."""
REPLACEMENT_CANDIDATE_COUNT = 4
"""The number of free cells that are tried as the replacement of a cell that no swap repairs."""


def sample_rows(sizes: Sequence[int], sample_size: int, is_allowed: CellPredicate, seed: int) -> list[CellLevels]:
    """Draw `sample_size` distinct cells with equally frequent levels of each factor, as far as `is_allowed` permits.

    Each factor's column is a permutation of its levels in equal counts. Swapping a level between two rows preserves the
    counts.
    """
    if not 2 <= sample_size <= (max_count := min(MAX_PROMPTS, math.prod(sizes))):
        raise ValueError(f"sample must be from 2 to {max_count:,}, not {sample_size:,}.")
    rng = np.random.default_rng(validate_minimum("seed", seed, 0))
    columns = [rng.permutation(np.resize(rng.permutation(size), sample_size)).tolist() for size in sizes]
    selected_rows: dict[CellLevels, None] = {}
    rejected_rows = []
    for row in zip(*columns, strict=True):
        if row not in selected_rows and is_allowed(row):
            selected_rows[row] = None
        else:
            rejected_rows.append(row)
    _replace_rows(selected_rows, _swap_levels(selected_rows, rejected_rows, is_allowed, rng), sizes, is_allowed, rng)
    if len(selected_rows) < sample_size:
        raise ValueError(
            f"Only {len(selected_rows):,} cells were found that `where` allows. Lower sample from {sample_size:,}."
        )
    return sorted(selected_rows)


def _swap_levels(
    selected_rows: dict[CellLevels, None],
    rejected_rows: list[CellLevels],
    is_allowed: CellPredicate,
    rng: np.random.Generator,
) -> list[CellLevels]:
    """Repair `rejected_rows` by swapping levels with `selected_rows`, add them to those, and return the unrepaired."""
    rows = list(selected_rows)
    unrepaired_rows: list[CellLevels] = []
    for row in rejected_rows:
        for _ in range(MAX_SWAP_ATTEMPTS if rows and len(unrepaired_rows) < MAX_REPAIR_FAILURES else 0):
            row_index, axis = divmod(int(rng.integers(len(rows) * len(row))), len(row))
            other_row = rows[row_index]
            swapped_row = _replace_level(other_row, axis, row[axis])
            if swapped_row in selected_rows or not is_allowed(swapped_row):
                continue
            del selected_rows[other_row]
            selected_rows[swapped_row] = None
            rows[row_index] = swapped_row
            row = _replace_level(row, axis, other_row[axis])
            if row not in selected_rows and is_allowed(row):
                selected_rows[row] = None
                rows.append(row)
                break
        else:
            unrepaired_rows.append(row)
    return unrepaired_rows


def _replace_rows(
    selected_rows: dict[CellLevels, None],
    rejected_rows: list[CellLevels],
    sizes: Sequence[int],
    is_allowed: CellPredicate,
    rng: np.random.Generator,
) -> None:
    """Select for each of `rejected_rows` a free cell with as many of its levels as possible, to limit the imbalance."""

    def is_free(row: CellLevels) -> bool:
        return row not in selected_rows and is_allowed(row)

    def copy_levels(row: CellLevels, candidate: CellLevels) -> CellLevels:
        # Two passes, since changing a later level may make the change of an earlier one valid.
        for axis, level in [*enumerate(row)] * 2:
            if is_free(closer_row := _replace_level(candidate, axis, level)):
                candidate = closer_row
        return candidate

    sample_size = len(selected_rows) + len(rejected_rows)
    free_rows = filter(is_free, _iterate_random_rows(sizes, rng))
    for row in rejected_rows:
        drawn_rows = itertools.islice(free_rows, REPLACEMENT_CANDIDATE_COUNT)
        if candidates := [copy_levels(row, candidate) for candidate in drawn_rows]:
            closest_row = max(candidates, key=lambda candidate: sum(map(operator.eq, candidate, row, strict=True)))
            selected_rows[closest_row] = None
    # If the candidates ran out, some of those that were not chosen are still free.
    free_rows = filter(is_free, _iterate_random_rows(sizes, rng))
    for candidate in itertools.islice(free_rows, sample_size - len(selected_rows)):
        selected_rows[candidate] = None


def _replace_level(row: CellLevels, axis: int, level: int) -> CellLevels:
    return (*row[:axis], level, *row[axis + 1 :])


def _iterate_random_rows(sizes: Sequence[int], rng: np.random.Generator) -> Iterator[CellLevels]:
    """Yield all cells in random order, or `MAX_ENUMERATED_CELLS` random draws if the grid is larger than that."""
    if math.prod(sizes) <= MAX_ENUMERATED_CELLS:
        levels = np.column_stack(np.unravel_index(rng.permutation(math.prod(sizes)), sizes))
    else:
        levels = rng.integers(sizes, size=(MAX_ENUMERATED_CELLS, len(sizes)), dtype=np.int32)
    for row in levels:
        yield tuple(row.tolist())
