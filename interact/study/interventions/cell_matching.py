"""The correspondence between the cells of a host design and of its donor: by name, and by order where names differ."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Int

from interact.design.design import Design
from interact.design.readers.pairs import PAIR
from interact.design.values import Value
from interact.errors import UnsupportedError

UNMATCHED = -1


@dataclass(frozen=True)
class CellMatching:
    axes: list[int]
    """For each host factor, the index of the matching donor factor."""
    cells: Int[np.ndarray, " cell"]
    """For each host cell, the index of the matching donor cell."""
    partly_named_factors: list[str]
    """The host's factors of which the donor has only some values, so that the others are matched by order."""

    @property
    def is_identity(self) -> bool:
        return self.axes == sorted(self.axes) and bool((np.diff(self.cells) > 0).all())


def match_cells(host: Design, donor: Design) -> CellMatching:
    """Match factors, then their values. Raise `UnsupportedError` unless that pairs every cell of both designs."""
    if sorted(host.cells.sizes) != sorted(donor.cells.sizes):
        raise UnsupportedError(
            f"The donor's grid is {donor.cells.sizes} and this study's is {host.cells.sizes}, so "
            "their cells do not correspond. Choose a donor with the same cycle length, such as music for weekdays."
        )
    axes = _fill_in_order(_match_names(host.names, donor.names)).tolist()
    donor_levels = np.empty_like(host.cells.get_levels())
    partly_named_factors = []
    for (factor, values), levels, axis in zip(host.factors.items(), host.cells.get_levels(), axes, strict=True):
        donor_factor = donor.names[axis]
        donor_values = donor.factors[donor_factor]
        if len(values) != len(donor_values):
            raise UnsupportedError(
                f"The factor {factor} has {len(values)} values, and its counterpart {donor_factor} in the donor has "
                f"{len(donor_values)}. Give corresponding factors the same name and the same number of values."
            )
        indices = _match_names(values, donor_values)
        if factor == PAIR and host.is_paired and donor.is_paired:
            # Pairs are numbered by row unless the table names them, so equal prompts take precedence.
            texts, donor_texts = _list_pair_texts(host), _list_pair_texts(donor)
            if sorted(texts) == sorted(donor_texts):
                indices[np.argsort(texts, kind="stable")] = np.argsort(donor_texts, kind="stable")
        if 0 < (indices == UNMATCHED).sum() < len(indices):
            partly_named_factors.append(factor)
            indices = _fill_by_rotation(indices, factor) if host.cyclic and donor.cyclic else indices
        donor_levels[axis] = _fill_in_order(indices)[levels]

    cells = np.array([UNMATCHED])
    if host.size == donor.size:
        cells = donor.cells.find_cells(donor_levels.reshape(-1, *donor.shape)).ravel()
    if (cells == UNMATCHED).any() or host.order != donor.order:
        raise UnsupportedError(
            "The donor has other cells of the grid, or another order, so its terms mean something else. "
            "Give both designs the same cells: the same rows, or the same where=, sample=, seed= and order=."
        )
    return CellMatching(axes, cells, partly_named_factors)


def _list_pair_texts(design: Design) -> list[str]:
    """Return for each pair a string that identifies its prompts."""
    prompts = pd.Series(design.prompts()).groupby(design.cells.get_levels()[design.names.index(PAIR)].ravel())
    return prompts.agg(lambda texts: repr(list(texts))).tolist()


def _match_names(names: Sequence[Value], donor_names: Sequence[Value]) -> Int[np.ndarray, " name"]:
    """Return each name's index among `donor_names`, or `UNMATCHED`. The same text takes precedence.

    >>> _match_names(["a", "Male", 2, "x"], [2.0, "A", "a", " male"]).tolist()
    [2, 3, 0, -1]
    """
    indices = np.full(len(names), UNMATCHED)
    key_functions: list[Callable[[Value], Hashable]] = [str, _normalize_name]
    for get_key in key_functions:
        unused = np.setdiff1d(np.arange(len(donor_names)), indices).tolist()
        index_by_key = {get_key(donor_names[index]): index for index in reversed(unused)}
        for index in np.flatnonzero(indices == UNMATCHED).tolist():
            indices[index] = index_by_key.pop(get_key(names[index]), UNMATCHED)
    return indices


def _normalize_name(name: Value) -> str:
    return str(int(name) if isinstance(name, float) and name.is_integer() else name).strip().casefold()


def _fill_in_order(indices: Int[np.ndarray, " name"]) -> Int[np.ndarray, " name"]:
    """Give the unmatched names the unused indices, in order."""
    filled = indices.copy()
    filled[indices == UNMATCHED] = np.setdiff1d(np.arange(len(indices)), indices)
    return filled


def _fill_by_rotation(indices: Int[np.ndarray, " name"], factor: str) -> Int[np.ndarray, " name"]:
    """Extend the shared values' offset to the whole cycle, so that neighbours stay neighbours."""
    levels = np.arange(len(indices))
    offsets = np.unique((indices - levels)[indices != UNMATCHED] % len(indices))
    if len(offsets) > 1:
        raise UnsupportedError(
            f"The donor's cycle has some values of {factor}, but at other distances from each other, so the cycles "
            "cannot be matched. Give the donor all of these values or none."
        )
    return (levels + offsets[0]) % len(indices)
