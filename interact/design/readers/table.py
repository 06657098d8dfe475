"""Conversion of a table's rows to a design's cells."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from interact.design.grid.cells import MAX_PROMPTS, CellLevels
from interact.design.readers.table_files import UntypedText, read_frame
from interact.design.readers.table_values import infer_types, is_missing, parse_answers
from interact.design.values import Value, convert_value, parse_number, validate_factor_values
from interact.progress import Progress
from interact.validation import ensure_list, validate_each, validate_str


@dataclass(frozen=True)
class Table:
    """The factors of a design, and its cells if they come from a table."""

    factors: dict[str, list[Value]]
    rows: dict[CellLevels, dict[str, Any]] | None = None
    """For each cell, the values of the non-factor columns. None means the full grid."""
    columns: list[str] = field(default_factory=list)
    dropped_row_count: int = 0
    """The number of rows that were dropped because they have no answer."""
    is_paired: bool = False


@dataclass(frozen=True)
class ColumnTable:
    columns: dict[str, list[Any]]
    locations: list[str]
    """The file and line of each row, for error messages."""
    categories: dict[str, list[Any]] = field(default_factory=dict)
    """The order of the values of each column that is an ordered Categorical."""


@dataclass(frozen=True)
class TableRequest:
    """How the design uses a table's columns."""

    answer: Any
    foil: Any
    """The user's arguments. A string may name a column, and None means the column "answer" or "foil"."""
    rendered_names: Sequence[str]
    """The names that any template may render."""
    is_filtered: bool
    """Whether `where` selects among the rows."""
    cyclic: bool = False

    @property
    def score_columns(self) -> dict[str, str]:
        roles = {"answer": self.answer, "foil": self.foil}
        return {role: value or role for role, value in roles.items() if isinstance(value, str | None)}

    def resolve_scores(self, table: Table) -> dict[str, Any]:
        """Return the `answer` and `foil` arguments of `Design`."""
        roles = {"answer": self.answer, "foil": self.foil}
        return {role: role if value is None and role in table.columns else value for role, value in roles.items()}


def read_table(source: Any, factors: Any, request: TableRequest) -> Table:
    names = validate_each("factors", list(factors) if isinstance(factors, Mapping) else factors, validate_str)
    orders = (
        {name: validate_factor_values(name, factors[name]) for name in names} if isinstance(factors, Mapping) else {}
    )
    return build_table(read_columns(source, names, request), names, orders, request)


def read_columns(source: Any, required: Sequence[str], request: TableRequest) -> ColumnTable:
    """Read and type all columns of `source`. An empty CSV cell in one of `required` becomes None."""
    score_columns = request.score_columns.values()
    rendered_names = [*score_columns, *request.rendered_names]
    frame = read_frame(source, required, rendered_names)
    if frame.empty:
        raise ValueError("The table has no rows.")
    table = ColumnTable({}, list(frame.index))
    for name, series in frame.loc[:, (frame.columns != "") & ~frame.columns.duplicated(keep=False)].items():
        cells = _convert_series(series)
        if name in required:
            cells = [None if isinstance(cell, UntypedText) and not cell else cell for cell in cells]
        column = infer_types(cells, is_rendered=name in rendered_names)
        if name in score_columns and name not in required:
            column = list(map(parse_answers, column, table.locations, strict=True))
            if any(isinstance(cell, UntypedText) for cell in cells):
                _report_possible_upcast(name, column)
        table.columns[name] = column
        if getattr(series.dtype, "ordered", False):
            table.categories[name] = ensure_list(series.cat.categories)
    return table


def _convert_series(series: pd.Series) -> list[Any]:
    """Return Python values, with None if missing. Undo pandas' conversion of integers with NaNs to float64."""
    was_integer = series.dtype == "float64" and series.hasnans and (series.dropna() % 1 == 0).all()
    values = zip(ensure_list(series), series.isna().tolist(), strict=True)
    return [None if is_null else int(value) if was_integer else value for value, is_null in values]


def build_table(
    table: ColumnTable, names: Sequence[str], orders: Mapping[str, list[Value]], request: TableRequest
) -> Table:
    """Map each row that has an answer to a cell of the factors `names`, with their values in `orders` if given."""
    columns, locations = table.columns, table.locations
    answers = columns.get(request.score_columns.get("answer", ""))
    row_indices = [index for index in range(len(locations)) if answers is None or not is_missing(answers[index])]
    if not row_indices:
        raise ValueError("The table has no rows with an answer.")
    if len(row_indices) > MAX_PROMPTS and not request.is_filtered:
        raise ValueError(f"The table gives {len(row_indices):,} prompts, and the limit is {MAX_PROMPTS:,}. Sample it.")
    factors = {}
    levels = []
    for name in names:
        values = [_validate_factor_value(name, columns[name][index], locations[index]) for index in row_indices]
        if name in orders or name in table.categories:
            factors[name] = orders.get(name) or validate_factor_values(name, table.categories[name])
        else:
            factors[name] = _order_values(name, values, columns[name], request.cyclic)
        level_by_text = {str(value): level for level, value in enumerate(factors[name])}
        if unlisted_texts := set(map(str, values)) - level_by_text.keys():
            raise ValueError(f"The table has {min(unlisted_texts)!r} for {name}, which is not among its values.")
        levels.append([level_by_text[str(value)] for value in values])
    row_by_cell: dict[CellLevels, int] = {}
    for index, cell in zip(row_indices, zip(*levels, strict=True), strict=True):
        if row_by_cell.setdefault(cell, index) != index:
            raise ValueError(
                f"Two rows have the cell { ({name: columns[name][index] for name in names}) }: "
                f"{locations[row_by_cell[cell]]} and {locations[index]}. "
                "Keep one, give it a list of answers, or add a factor that tells them apart."
            )
    other_names = [name for name in columns if name not in names]
    rows = {cell: {name: columns[name][row_by_cell[cell]] for name in other_names} for cell in sorted(row_by_cell)}
    return Table(factors, rows, other_names, len(locations) - len(row_indices))


def _validate_factor_value(factor: str, value: Any, location: str) -> Value:
    if value is None:
        raise ValueError(
            f"{location}: the factor {factor} has no value. Fill it in, or remove the row. For empty text, "
            'use "" in a frame or a JSON file.'
        )
    return convert_value(value, f"{location}: {factor}")


def _order_values(factor: str, values: Sequence[Value], whole_column: Collection[Any], cyclic: bool) -> list[Value]:
    """Sort numbers, also if they are text such as "007". Other text keeps the order of `values`."""
    distinct = {str(value): value for value in values}
    if all(parse_number(value) is not None for value in distinct.values()):
        if cyclic:  # a value keeps its position on the cycle even if none of its rows has an answer
            distinct |= {str(value): value for value in whole_column if parse_number(value) is not None}
        return sorted(distinct.values(), key=lambda value: (parse_number(value), str(value)))
    if cyclic:
        raise ValueError(
            f"cyclic=True needs the order of the factor {factor}, whose values are text. Pass factors as a mapping, "
            f"as in {{{factor!r}: [first, second, ...]}}, or make the column an ordered pandas Categorical."
        )
    return list(distinct.values())


def _report_possible_upcast(name: str, column: Sequence[Any]) -> None:
    values = [value for value in column if value is not None]
    if 0 < len(values) < len(column) and all(isinstance(value, float) and value.is_integer() for value in values):
        Progress(is_enabled=True).log_once(
            f"The column {name} is scored as written, as in {values[0]}. pandas writes integers so if a value is "
            f"missing: for {int(values[0])}, save the column with astype('Int64')."
        )
