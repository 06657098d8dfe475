"""Type inference for the cells of a table: missing values, numbers, booleans and sets of answers."""

import ast
import re
from contextlib import suppress
from typing import Any

from interact.design.readers.table_files import UntypedText

MISSING_MARKER = re.compile(r"NA|N/A|n/a|NaN|nan|NULL|<NA>|#N/A|#[A-Z/0]+[!?]")
"""What programs and spreadsheets write for a missing value."""
BOOLEANS = {"true": True, "false": False}
LIST_PATTERN = re.compile(r"""\[.*[\s,'"(].*\]|\[[-\d.]+\]|\(.*,.*\)|\{['"\d][^:]*\}""", re.DOTALL)
ADJACENT_STRINGS = re.compile(r"""['"]\s+['"](?![,\]}])""")
"""As NumPy prints an array of strings, which `literal_eval` would concatenate."""


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip(" \t"))


def infer_types(column: list[Any], is_rendered: bool) -> list[Any]:
    """Convert a column to numbers or booleans if every cell allows it. "NA" and its like then become None."""
    if all(isinstance(value, UntypedText) or is_missing(value) for value in column):
        texts = (text for text in set(column) if not is_missing(text) and not MISSING_MARKER.fullmatch(text))
        parsed = {text: _parse_scalar(text, is_rendered) for text in texts}
        if parsed and not any(isinstance(value, str) for value in parsed.values()):
            return [parsed.get(value) if isinstance(value, UntypedText) else value for value in column]
    return [str(value) if isinstance(value, UntypedText) else value for value in column]


def _parse_scalar(text: str, is_rendered: bool) -> Any:
    """Return the number that prints as `text`, or a boolean unless that would change a prompt, or else `text`."""
    boolean = BOOLEANS.get(text.casefold())
    if boolean is not None and (str(boolean) == text or not is_rendered):
        return boolean
    for number_type in (int, float):
        with suppress(ValueError):
            if str(number_type(text)) == text:
                return number_type(text)
    return text


def parse_answers(value: Any, location: str) -> Any:
    """Parse text such as ["a", "b"], which is how pandas writes a list to a CSV file, as a set of answers."""
    if isinstance(value, str) and MISSING_MARKER.fullmatch(value):
        raise ValueError(f'{location}: {value!r} may be an answer or a missing value. Empty it, or write ["{value}"].')
    if not isinstance(value, str) or not LIST_PATTERN.fullmatch(value):
        return value
    with suppress(ValueError, SyntaxError, TypeError):
        answers = ast.literal_eval(value)
        if isinstance(answers, list | set) and not ADJACENT_STRINGS.search(value):
            return answers
    raise ValueError(
        f'{location}: {value} may be one answer or several. Write several as ["a", "b"], and one as a list of its text.'
    )
