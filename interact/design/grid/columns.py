"""The named values of each cell: factors, other table columns, replicate values and computed slots."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from interact.design.grid.cells import Cells
from interact.design.labels.functions import Formula, build_formula
from interact.design.values import Value

Converter = Callable[[Any, str], Any]
"""Converts a value, or raises a `ValueError` whose message contains the second argument, a description."""


class Columns:
    """A mapping from name and replicate to a column with one value for each cell."""

    def __init__(self, cells: Cells, replicates: Sequence[Mapping[str, Value]], table: Mapping[str, list[Any]]) -> None:
        self.cells = cells
        self._replicates = replicates
        self._stored_columns = {name: [tuple(column)] for name, column in table.items()}
        """For each name, a single column that all replicates share, or one for each."""
        self._replicate_names = list(dict.fromkeys(name for replicate in replicates for name in replicate))

    @property
    def names(self) -> list[str]:
        """The names of all columns except the factors."""
        return list(dict.fromkeys([*self._replicate_names, *self._stored_columns]))

    def build_formula(self, function: Any) -> Formula:
        return build_formula(function, self.cells.names, self.names)

    def compute_slot(self, slot: str, formula: Formula, convert: Converter) -> None:
        self.store_column(slot, self.evaluate_formula(formula, convert, f"The slot {slot}"))

    def store_column(self, name: str, columns: list[list[Any]]) -> None:
        """Store `columns` under `name`: a single column that all replicates share, or one for each."""
        self._stored_columns[name] = list(map(tuple, columns))

    def has_column(self, name: str, replicate: int) -> bool:
        return name not in self._replicate_names or name in self._replicates[replicate]

    def get_column(self, name: str, replicate: int) -> Sequence[Any]:
        if name in self.cells.factors:
            return self.cells.get_values(name)
        if name in self._stored_columns:
            return select_replicate(self._stored_columns[name], replicate)
        if not self.has_column(name, replicate):
            raise ValueError(f"{name} has no value in replicate {replicate}. Give it one in every replicate.")
        return [self._replicates[replicate][name]] * self.cells.size

    def get_row(self, cell: int, replicate: int) -> dict[str, Any]:
        stored = {name: select_replicate(columns, replicate)[cell] for name, columns in self._stored_columns.items()}
        return {**self.cells[cell], **stored, **self._replicates[replicate]}

    def evaluate_formula(self, formula: Formula, convert: Converter, description: str) -> list[list[Any]]:
        """Return a column of converted results for each replicate, or a single one if no input depends on it."""
        is_per_replicate = any(
            name in self._replicate_names or len(self._stored_columns.get(name, ())) > 1 for name in formula.names
        )
        replicates = range(len(self._replicates) if is_per_replicate else 1)
        return [
            self._convert_values(self._apply_formula(formula, replicate), convert, description)
            for replicate in replicates
        ]

    def _apply_formula(self, formula: Formula, replicate: int) -> Iterable[Any]:
        if not formula.names:
            return [formula.compute()] * self.cells.size
        return map(formula.compute, *(self.get_column(name, replicate) for name in formula.names), strict=True)

    def _convert_values(self, values: Iterable[Any], convert: Converter, description: str) -> list[Any]:
        """Apply `convert` to each cell's value. Format a cell for the message only if its value is invalid."""
        converted_values: list[Any] = []
        for value in values:
            try:
                converted_values.append(convert(value, description))
            except ValueError as error:
                cell = self.cells[len(converted_values)]
                raise ValueError(str(error).replace(description, f"{description} for {cell}", 1)) from None
        return converted_values


def select_replicate(entries: Sequence[Any], replicate: int) -> Any:
    """Return the entry of `replicate` from `entries`, which has one for each replicate or a single shared one."""
    return entries[replicate if len(entries) > 1 else 0]
