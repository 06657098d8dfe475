"""Validation of public arguments. Each is converted in full, or rejected with a message that names it."""

import functools
import inspect
import itertools
import math
import numbers
import os
import re
import struct
import types
import typing
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

MAX_LIST_LENGTH = 1_000_000
MAX_MESSAGE_LENGTH = 500
MAX_VALUE_LENGTH = 80
LONG_MESSAGE_PARTS = re.compile(
    r"""(?<!\w)'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|\[[^][]*+\]|(?:[^\s,]++, ){12,}+|\S{200,}+"""
)
"""Where users' input appears in a message: quoted strings, lists, enumerations and very long words."""


def unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy or torch scalar to a Python scalar. Return any other `value` unchanged."""
    if getattr(value, "ndim", None) != 0 or not hasattr(value, "item"):
        return value
    item = value.item()
    is_float32 = isinstance(item, float) and str(value.dtype).endswith("float32")
    return _find_shortest_decimal(item) if is_float32 else item


def _find_shortest_decimal(value: float) -> float:
    """Return the shortest decimal that equals `value` in float32, so that a float32 0.1 becomes 0.1."""
    roundings = (float(f"{value:.{digit_count}g}") for digit_count in range(1, 10))
    return next((rounded for rounded in roundings if struct.pack("f", rounded) == struct.pack("f", value)), value)


def ensure_list(values: Any, name: str = "A list", max_length: int = MAX_LIST_LENGTH) -> list[Any]:
    """Return a single value, an array or an iterable as a list. Reject more than `max_length` values.

    >>> ensure_list("hot"), ensure_list(2), ensure_list(range(2))
    (['hot'], [2], [0, 1])
    """
    values = unwrap_scalar(values)
    if isinstance(values, Mapping):
        raise ValueError(f"Expected a value or a list of values, not the mapping {_format_value(values)}.")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        return [values]
    if hasattr(values, "columns"):
        raise ValueError("Expected a value or a list of values, not a frame. Give one of its columns.")
    if hasattr(values, "to_numpy") and str(getattr(values, "dtype", None)) == "float32":
        values = values.to_numpy()  # a pandas series would upcast them to float64 first
    # Iterating over a tensor creates all its items at once, so an array's length is checked first.
    is_long_array = hasattr(values, "shape") and len(values) > max_length
    items = [] if is_long_array else list(itertools.islice(values, max_length + 1))
    if is_long_array or len(items) > max_length:
        raise ValueError(f"{name} has more than {max_length:,} entries, which is the limit. Pass fewer.")
    return [item if type(item) in SCALAR_VALIDATORS else unwrap_scalar(item) for item in items]


def validate_bool(name: str, value: Any) -> bool:
    value = unwrap_scalar(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {_format_value(value)}.")
    return bool(value)


def validate_int(name: str, value: Any) -> int:
    value = unwrap_scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be one whole number, not {_format_value(value)}.")
    return int(value)


def validate_float(name: str, value: Any) -> float:
    value = unwrap_scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be one finite number, not {_format_value(value)}.")
    return float(value)


def validate_str(name: str, value: Any) -> str:
    value = unwrap_scalar(value)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be one string, not {_format_value(value)}.")
    return value


def validate_path(name: str, value: Any) -> Path:
    """Return `value` as a path, with `~` expanded."""
    value = unwrap_scalar(value)
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError(f"{name} must be one path, not {_format_value(value)}.")
    return Path(value).expanduser()


def validate_each(name: str, values: Any, convert: Callable[[str, Any], Any]) -> list[Any]:
    """Apply `convert` to each of `values`, and drop duplicates. Reject an empty list.

    >>> validate_each("alphas", [1, 2.5, 1], validate_float)
    [1.0, 2.5]
    """
    converted = [convert(f"Each of {name}", value) for value in ensure_list(values, name)]
    if not converted:
        raise ValueError(f"The list of {name} is empty. Give at least one.")
    return list(dict.fromkeys(converted))


def validate_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {_format_value(value)}. Choose from {', '.join(map(repr, choices))}.")
    return value


def validate_minimum(name: str, value: int, minimum: int) -> int:
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return value


def resolve_layers(layers: Any, layer_count: int) -> list[int]:
    """Return the distinct indices in `layers` in ascending order, or all layers if it is None."""
    indices = range(layer_count) if layers is None else ensure_list(layers)
    if not indices:
        raise ValueError("The list of layers is empty. Name at least one, or leave it out for all.")
    for layer in indices:
        if isinstance(layer, bool) or not isinstance(layer, int) or not 0 <= layer < layer_count:
            raise ValueError(
                f"Unknown layer {_format_value(layer)}. This model's layers are the numbers 0 to {layer_count - 1}."
            )
    return sorted(set(indices))


SCALAR_VALIDATORS: dict[Any, Callable[[str, Any], Any]] = {
    bool: validate_bool,
    int: validate_int,
    float: validate_float,
    str: validate_str,
}


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, with forward references for annotations that name undefined objects."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def validate_arguments[Function: Callable[..., Any]](function: Function) -> Function:
    """Convert or reject each argument that is annotated as bool, int, float or str, with or without `| None`.

    The message of any ValueError or OSError that leaves the function is truncated to `MAX_MESSAGE_LENGTH`.

    >>> @validate_arguments
    ... def count_cells(coincident: bool | None = None): ...
    >>> count_cells("drop")
    Traceback (most recent call last):
    ValueError: coincident must be True or False, not 'drop'.
    """
    signature = get_signature(function)

    @functools.wraps(function)
    def validate_and_call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            bound.arguments[name] = _convert_argument(name, value, signature.parameters[name].annotation)
        try:
            return function(*bound.args, **bound.kwargs)
        except ValueError as error:
            if len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (shorten_message(error.args[0]),)
            raise
        except OSError as error:
            if isinstance(error.filename, str) and len(str(error)) > MAX_MESSAGE_LENGTH:
                error.filename = _elide_middle(error.filename, MAX_VALUE_LENGTH)
            raise

    return cast(Function, validate_and_call)


def shorten_message(message: str) -> str:
    """Truncate `message` to `MAX_MESSAGE_LENGTH`: first the long values in it, so that cause and remedy remain.

    >>> shorten_message(f"Unknown columns {list(range(999))}. Remove them.")
    'Unknown columns [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, ...91, 992, 993, 994, 995, 996, 997, 998]. Remove them.'
    """
    if len(message) > MAX_MESSAGE_LENGTH:
        message = LONG_MESSAGE_PARTS.sub(lambda match: _elide_middle(match[0], MAX_VALUE_LENGTH), message)
    return _elide_middle(message, MAX_MESSAGE_LENGTH)


def _elide_middle(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length // 2 - 1]}...{text[2 - max_length // 2 :]}"


def _convert_argument(name: str, value: Any, annotation: Any) -> Any:
    allowed_types = set(typing.get_args(annotation)) if isinstance(annotation, types.UnionType) else {annotation}
    if value is None and types.NoneType in allowed_types:
        return None
    value_type, *other_types = allowed_types - {types.NoneType}
    return value if other_types or value_type not in SCALAR_VALIDATORS else SCALAR_VALIDATORS[value_type](name, value)


def _format_value(value: Any) -> str:
    formatted = repr(value)
    return formatted if len(formatted) <= MAX_VALUE_LENGTH else f"{formatted[: MAX_VALUE_LENGTH - 3]}..."
