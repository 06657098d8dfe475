"""Conversion of user input to values, labels and answers, and of those to the column of a frame."""

import enum
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from interact.validation import ensure_list, unwrap_scalar

Value = int | float | str
MISSING_VALUE_TEXTS = ("NaT", "<NA>", "NaN", "--")
"""How pandas, `decimal` and NumPy's masked arrays write a missing value."""
DECIMAL_NUMBER = re.compile(r" *[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def convert_value(value: Any, description: str) -> Value:
    """Return a number, boolean or string unchanged, and the `str` of an object that defines one, such as a date.

    Raise `ValueError` for anything else and for a missing value, with a message that starts with `description`.
    """
    if type(value) in (int, str):
        return value
    value = unwrap_scalar(value)
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"{description} is {value}. Every cell needs text or a finite number.")
    if isinstance(value, int | float | str):
        return value
    has_no_text = type(value).__str__ is object.__str__ or isinstance(value, Iterable | enum.Enum)
    if has_no_text or str(value) in MISSING_VALUE_TEXTS:
        raise ValueError(f"{description} is {value!r}, a {type(value).__name__}. Pass a string, number or boolean.")
    return str(value)


def parse_number(value: Any) -> int | float | None:
    """Return the finite number that `value` is or spells, or else None.

    >>> [parse_number(value) for value in (2.5, "007", "3.10", "May")]
    [2.5, 7, 3.1, None]
    """
    if isinstance(value, str) and DECIMAL_NUMBER.fullmatch(value):
        number = float(value)
        value = int(value) if math.isfinite(number) and value.lstrip(" +-").isdigit() else number
    return value if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)) else None


def convert_label(label: Any, description: str) -> Value:
    """Convert `label` to a value. A label never enters a prompt, so it may also be a tuple of values."""
    if isinstance(label, tuple):
        return str(tuple(convert_value(part, description) for part in label))
    return convert_value(label, description)


def convert_answer(answer: Any, description: str) -> Value:
    answer = convert_value(answer, description)
    if answer == "":
        raise ValueError(f"{description} is empty. Every cell needs one.")
    return answer


def validate_factor_values(factor: str, values: Any) -> list[Value]:
    if isinstance(values, set | frozenset):
        raise ValueError(f"The values of {factor} are a set, whose order changes from run to run. Pass a list.")
    description = f"A value of {factor}"
    converted_values = [convert_value(value, description) for value in ensure_list(values, f"The factor {factor}")]
    if len(converted_values) < 2:
        raise ValueError(f"The factor {factor} needs a list of at least two values, but has {converted_values}.")
    if duplicates := [value for value, count in Counter(map(str, converted_values)).items() if count > 1]:
        raise ValueError(f"The factor {factor} repeats {', '.join(map(repr, duplicates))}. List each value once.")
    return converted_values


def build_column(values: Sequence[Value]) -> np.ndarray:
    """Convert `values` to an array of one dtype, or to their prompt texts if no dtype keeps them exact and distinct.

    >>> build_column([1, 2.5]).tolist(), build_column([1, "a"]).tolist(), build_column([1, True]).tolist()
    ([1.0, 2.5], ['1', 'a'], ['1', 'True'])
    """
    column = np.array(values)
    bool_flags = {isinstance(value, bool) for value in values}
    is_exact = column.dtype.kind in "biuf" and len(bool_flags) == 1 and column.tolist() == list(values)
    if is_exact and len(np.unique(column)) == len(set(map(str, values))):
        return column
    return np.array([str(value) for value in values], dtype=object)


def raise_immutable_error(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("A design cannot be changed once it is made. Make a new Design.")


class FrozenList(list[Any]):
    """An immutable list. Unlike a tuple, it compares equal to the list that the user passed."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = raise_immutable_error
    append = clear = extend = insert = pop = remove = reverse = sort = raise_immutable_error

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)
