"""The combinations of factor levels that a design runs: the full grid, or a subset of it."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from interact.design.values import FrozenList, Value, build_column

MAX_PROMPTS = 250_000
"""The limit for each replicate. Five factors of twelve values just fit."""
Factors = Mapping[str, Sequence[Value]]
CellLevels = tuple[int, ...]
"""A cell, as the level index of each factor."""


class Cells:
    """The cells of a design in row-major order: the last factor changes fastest."""

    def __init__(self, factors: Factors, levels: Int[np.ndarray, "factor cell"] | None = None) -> None:
        """Create the cells whose level indices are the sorted columns of `levels`, or the full grid if it is None."""
        self.factors = frozendict({factor: FrozenList(values) for factor, values in factors.items()})
        self.names = FrozenList(factors)
        self.axes = tuple(range(len(factors)))
        """The axes of all factors."""
        self.sizes = tuple(map(len, factors.values()))
        """The level count of each factor."""
        self.size = math.prod(self.sizes) if levels is None else levels.shape[1]
        self.is_grid = self.size == math.prod(self.sizes)
        self.shape = self.sizes if self.is_grid else (self.size,)
        """The shape of an array with one entry for each cell."""
        if self.size > MAX_PROMPTS:
            raise ValueError(
                f"The design has {self} = {self.size:,} prompts, and the limit is {MAX_PROMPTS:,}. "
                "Use fewer factors or values, or run a part of the grid with sample= and order=."
            )
        self._levels = np.indices(self.sizes).reshape(len(factors), -1) if levels is None else levels
        self._levels.flags.writeable = False

    def __str__(self) -> str:
        grid = " × ".join(map(str, self.sizes))
        return grid if self.is_grid else f"{self.size:,} cells of {grid}"

    def __iter__(self) -> Iterator[dict[str, Value]]:
        return (
            dict(zip(self.names, cell, strict=True)) for cell in zip(*map(self.get_values, self.names), strict=True)
        )

    def __getitem__(self, cell: int) -> dict[str, Value]:
        levels = self._levels[:, cell].tolist()
        return {name: self.factors[name][level] for name, level in zip(self.names, levels, strict=True)}

    def get_values(self, factor: str) -> list[Value]:
        """Return the value of `factor` in each cell."""
        return list(map(self.factors[factor].__getitem__, self._levels[self.names.index(factor)].tolist()))

    def build_columns(self, cells: Int[np.ndarray, " row"]) -> dict[str, Any]:
        """Return a frame column for each factor, with its values in `cells`."""
        levels = self._levels[:, cells]
        return {name: build_column(self.factors[name])[level] for name, level in zip(self.names, levels, strict=True)}

    def get_levels(self) -> Int[np.ndarray, "factor *cells"]:
        """Return the level index of each factor in each cell."""
        return self._levels.reshape(-1, *self.shape)

    def find_partners(self, axis: int, level: int | np.ndarray) -> Int[np.ndarray, "*cells"]:
        """Return for each cell the index of the cell that differs only in having `level` on `axis`, or else −1."""
        partner_levels = self.get_levels().copy()
        partner_levels[axis] = level
        return self.find_cells(partner_levels)

    def find_cells(self, levels: Int[np.ndarray, "factor *cells"]) -> Int[np.ndarray, "*cells"]:
        """Return the indices of the cells that have `levels`, with −1 for a missing cell."""
        flat_levels = levels.reshape(len(levels), -1)
        if self.is_grid:
            return np.ravel_multi_index(tuple(flat_levels), self.sizes).reshape(self.shape)
        return pd.MultiIndex.from_arrays(self._levels).get_indexer(pd.MultiIndex.from_arrays(flat_levels))

    def compute_group_indices(self, axes: Collection[int]) -> Int[np.ndarray, "*cells"]:
        """Return a group index from 0 for each cell. A group's cells have the same levels on `axes`."""
        group_indices = np.zeros(self.size, dtype=int)
        for axis in sorted(axes):
            group_indices = group_indices * self.sizes[axis] + self._levels[axis]
            if not self.is_grid:
                group_indices, _ = pd.factorize(group_indices, sort=True)
        return group_indices.reshape(self.shape)

    def find_representatives(self, axes: Collection[int]) -> Int[np.ndarray, "..."]:
        """Return the index of the first cell of each group with the same levels on `axes`, shaped as their term."""
        group_indices = self.compute_group_indices(axes).ravel()
        _, first_cells, inverse = np.unique(group_indices, return_index=True, return_inverse=True)
        return first_cells.reshape(self.get_term_shape(axes)) if self.is_grid else first_cells[inverse]

    def get_term_shape(self, axes: Collection[int]) -> tuple[int, ...]:
        """Return the shape of the term of the factors on `axes`."""
        if not self.is_grid:
            return self.shape
        return tuple(size if axis in axes else 1 for axis, size in enumerate(self.shape))

    def find_coincident(self) -> Bool[np.ndarray, "*cells"]:
        """Return a mask of the cells in which two factors have the same value."""
        texts = [list(map(str, values)) for values in self.factors.values()]
        code_by_text = {text: code for code, text in enumerate(itertools.chain(*texts))}
        codes_by_factor = [
            np.array([code_by_text[text] for text in factor_texts])[levels]
            for factor_texts, levels in zip(texts, self.get_levels(), strict=True)
        ]
        is_coincident = np.zeros(self.shape, dtype=bool)
        for codes, other_codes in itertools.combinations(codes_by_factor, 2):
            is_coincident |= codes == other_codes
        return is_coincident
