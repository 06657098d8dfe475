"""Conversion of a table of clean and corrupted prompts to a design with the factors `pair` and `version`."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from interact.design.grid.cells import Cells
from interact.design.labels.answers import Answers
from interact.design.readers.table import ColumnTable, Table, TableRequest, build_table, read_columns
from interact.design.readers.table_values import is_missing

PAIR = "pair"
VERSION = "version"
VERSIONS = ("clean", "corrupted")
PROMPT_SLOT = "text"
UNSUPPORTED_OPTIONS = ("template", "factors", "cyclic", "sample", "order")


def read_pairs(source: Any, clean: str, corrupted: str, request: TableRequest) -> tuple[str, Table]:
    """Return the template, whose only slot holds the prompt, and a table with two cells for each row of `source`."""
    if clean == corrupted:
        raise ValueError(f"clean and corrupted both name the column {clean!r}. Name two different columns.")
    request = dataclasses.replace(request, rendered_names=[clean, corrupted, PAIR, *request.rendered_names])
    pair_table = read_columns(source, [clean, corrupted], request)
    columns, locations = pair_table.columns, pair_table.locations
    if VERSION in columns:
        raise ValueError(f"The table has a column {VERSION!r}, which is the name of a factor of pairs. Rename it.")
    prompts = []
    for row_index, location in enumerate(locations):
        for name in (clean, corrupted):
            if is_missing(columns[name][row_index]):
                raise ValueError(f"{location}: the column {name!r} is empty. Fill it in, or remove the row.")
            prompts.append(columns[name][row_index])
    columns.setdefault(PAIR, list(range(len(locations))))
    slot = PROMPT_SLOT
    while slot in columns:
        slot += "_"
    cell_columns = {name: _repeat_for_versions(column) for name, column in columns.items()}
    cell_columns |= {VERSION: list(VERSIONS) * len(locations), slot: prompts}
    table = build_table(ColumnTable(cell_columns, _repeat_for_versions(locations)), [PAIR, VERSION], {}, request)
    return f"{{{slot}}}", dataclasses.replace(table, dropped_row_count=table.dropped_row_count // 2, is_paired=True)


def get_default_name(source: Any) -> str:
    return Path(source).stem if isinstance(source, str | os.PathLike) else "pairs"


def validate_options(options: Mapping[str, Any]) -> None:
    for name in UNSUPPORTED_OPTIONS:
        if name in options:
            raise ValueError(f"{name} does not apply to pairs, whose prompts and factors come from the table. Omit it.")


def validate_pairs(cells: Cells, answers: Answers | None, foils: Answers | None) -> None:
    """Require both prompts of each pair, with the same answer and the same foil."""
    if not cells.is_grid:
        raise ValueError("where keeps only one prompt of a pair. Let it depend on the table's columns, not on version.")
    for role, labels in (("answer", answers), ("foil", foils)):
        if labels is not None and (labels.codes[:, 0] != labels.codes[:, 1]).any():
            raise ValueError(
                f"{role} differs between the prompts of a pair, but a pair has only the clean prompt's. "
                "Compute it from the table's columns, not from version or the prompt's slot."
            )


def _repeat_for_versions(column: list[Any]) -> list[Any]:
    return [value for value in column for _ in VERSIONS]
