"""CSV export that keeps spreadsheets from evaluating text as formulas."""

import io
from typing import Any

import pandas as pd

POSITION_COLUMNS = {"at", "to", "ablated_at"}
"""In these columns "-1" is not escaped, so that it reads back as the same position name. It is not a formula."""


class _LineFeedBuffer(io.StringIO):
    """Buffer that ends rows with LF. The writer uses CRLF, since it quotes only its terminator's characters."""

    def write(self, row: str) -> int:
        return super().write(row.removesuffix("\r\n") + "\n")


def to_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV. No number is rounded, since any column may hold a factor's or a label's values."""
    buffer = _LineFeedBuffer()
    escaped = frame.apply(
        lambda column: column if pd.api.types.is_numeric_dtype(column) else column.map(_escape_formula)
    )
    for column in POSITION_COLUMNS.intersection(frame.columns):
        escaped[column] = escaped[column].mask(frame[column].astype(str).str.fullmatch(r"-\d+"), frame[column])
    escaped.rename(columns=_escape_formula).to_csv(
        buffer, index=False, float_format=_format_float, lineterminator="\r\n"
    )
    return buffer.getvalue()


def _format_float(number: Any) -> str:
    """Return the shortest text that reads back as `number` in its own precision."""
    return str(number).removesuffix(".0")


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
