"""Tasks: pairs of inputs and correct answers, with their prompt templates."""

import csv
import math
import numbers
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import pandas as pd

from interact.design.readers.table_files import match_columns
from interact.design.templates.template import list_slot_names
from interact.fv.tasks.files import PAIR_FIELDS, read_pairs
from interact.validation import (
    ensure_list,
    unwrap_scalar,
    validate_arguments,
    validate_each,
    validate_path,
    validate_str,
)

DATA_DIRECTORY = Path(__file__).parent.parent / "data"
TEMPLATES = tomllib.loads((DATA_DIRECTORY / "templates.toml").read_text(encoding="utf-8"))
TASKS = [name for name in TEMPLATES if name != "any"]
"""The names of the built-in tasks. The first three are the post's."""

type TaskValue = str | float
"""An input or an output. Numbers are converted to text."""
type Output = TaskValue | Iterable[TaskValue]
type Pairs = Iterable[Sequence[Output] | Mapping[str, Output]] | Mapping[Any, Output] | pd.DataFrame
type Templates = str | Iterable[str] | Mapping[str, str]


class Task:
    """A mapping that a model can learn in context.

    Args:
        name: The value of the `task` column in results.
        pairs: (input, output) pairs, a mapping from inputs to outputs, or a frame with columns `input` and `output`.
            An input has several correct answers if it appears more than once, or if its output is a list.
        templates: Prompts with an `{x}`: one, a list, or a mapping by name. By default, eight task-agnostic ones.
        case_sensitive: By default only if case is part of the task: if most outputs are a substring of their input in
            another case, or are upper case where it is lower case, or the reverse.
    """

    @validate_arguments
    def __init__(
        self, name: str, pairs: Pairs, templates: Templates | None = None, case_sensitive: bool | None = None
    ) -> None:
        self.name = name
        self.pairs = _parse_pairs(name, pairs)
        self.answers: dict[str, list[str]] = {}
        """The correct answers for each input. Demonstrations use the first."""
        for x, y in self.pairs:
            self.answers.setdefault(x, []).append(y)
        self.templates = _parse_templates(TEMPLATES["any"] if templates is None else templates)
        if case_sensitive is None:
            case_sensitive = sum(_is_case_change(x, y) for x, y in self.pairs) > len(self.pairs) / 2
        self.case_sensitive = case_sensitive

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self.answers)} inputs, {len(self.templates)} templates)"


@validate_arguments
def load_task(
    source: str | os.PathLike[str], templates: Templates | None = None, case_sensitive: bool | None = None
) -> Task:
    """Load a built-in task or a task file.

    Args:
        source: A name in `TASKS`, or a JSON, JSON Lines, CSV or TSV file with "input" and "output" fields.
        templates: As for `Task`. A built-in task has its own default templates.
        case_sensitive: As for `Task`.

    Returns:
        The task. If it comes from a file, its name is the file's stem.
    """
    file = validate_path("source", source)
    name = str(source).lower().replace("_", "-")
    if name in TASKS:
        return Task(
            name, _read_built_in_pairs(name), TEMPLATES[name] if templates is None else templates, case_sensitive
        )
    if not file.is_file():
        raise ValueError(f"source={str(source)!r} is neither a file nor a built-in task: {', '.join(TASKS)}.")
    return Task(file.stem, read_pairs(file), templates, case_sensitive)


def validate_template(template: str) -> None:
    if list_slot_names(template) != ["x"]:
        raise ValueError(f"The template {template!r} needs {{x}}, the input's placeholder, as its only slot.")


def _read_built_in_pairs(name: str) -> list[list[str]]:
    """Read a built-in CSV file. `read_pairs` would drop the antonym pair "input,output" as a repeated header."""
    _header, *pairs = csv.reader((DATA_DIRECTORY / f"{name}.csv").read_text(encoding="utf-8").splitlines())
    return pairs


def _is_case_change(x: str, y: str) -> bool:
    """Return whether the case of the output `y` is part of the task, and not just the word's usual spelling.

    >>> [_is_case_change(*pair) for pair in [("word", "W"), ("word", "X"), ("WORD", "d"), ("word", "w")]]
    [True, True, True, False]
    >>> [_is_case_change(*pair) for pair in [("France", "Paris"), ("house", "Haus"), ("Japan", "JPY")]]
    [False, False, False]
    """
    is_recased_substring = y.casefold() in x.casefold() and y not in x
    return is_recased_substring or (x.islower() and y.isupper()) or (x.isupper() and y.islower())


def _parse_templates(templates: Any) -> dict[str, str]:
    """Return `templates` as a mapping by name. An unnamed template is its own name."""
    texts = validate_each("templates", _list_values(templates), validate_str)
    for template in texts:
        validate_template(template)
    if isinstance(templates, Mapping):
        return {validate_str("Each name in templates", name): str(template) for name, template in templates.items()}
    return {template: template for template in texts}


def _list_values(values: Any) -> list[Any]:
    """Convert `values` to a list. Sort a set, whose iteration order differs between processes."""
    if isinstance(values, pd.DataFrame):
        raise ValueError("Expected a list of templates or outputs, not a frame. Give one of its columns.")
    if isinstance(values, Mapping):
        return list(values.values())
    return sorted(values, key=repr) if isinstance(values, Set) else ensure_list(values)


def _parse_pairs(task_name: str, pairs: Any) -> list[tuple[str, str]]:
    """Return the unique (input, answer) strings in `pairs`, with one pair for each answer of a list."""
    text_pairs = []
    for item_number, pair in enumerate(_list_rows(pairs), 1):
        location = f"The task {task_name}, item {item_number} of pairs"
        x, output = _unpack_pair(location, pair)
        answers = [] if isinstance(output, Mapping) else _list_values(output)
        if not answers:
            raise ValueError(f"{location}: the output must be an answer or a list of answers, not {output!r}.")
        text_pairs += [(_convert_to_text(location, x), _convert_to_text(location, y)) for y in answers]
    if not text_pairs:
        raise ValueError(f"The task {task_name} has no pairs.")
    return list(dict.fromkeys(text_pairs))


def _list_rows(pairs: Any) -> Sequence[Any]:
    if isinstance(pairs, str | bytes | os.PathLike):
        raise ValueError(f"pairs must be (input, output) pairs, not {pairs!r}. To read a file, use load_task.")
    if isinstance(pairs, pd.DataFrame):
        if pairs.columns.has_duplicates:
            raise ValueError(f"pairs has two columns of the same name: {list(pairs.columns)}.")
        is_unnamed = list(pairs.columns) == [0, 1]
        return list(pairs.itertuples(index=False)) if is_unnamed else pairs.to_dict("records")
    return list(pairs.items()) if isinstance(pairs, Mapping) else _list_values(pairs)


def _unpack_pair(location: str, pair: Any) -> list[Any]:
    if isinstance(pair, Mapping):
        record = dict(zip(match_columns(location, list(map(str, pair)), PAIR_FIELDS, ()), pair.values(), strict=True))
        return [record[field] for field in PAIR_FIELDS]
    items = ensure_list(pair)
    if len(items) != 2 or isinstance(pair, Set):
        raise ValueError(f"{location}: expected (input, output), not {pair!r}.")
    return items


def _convert_to_text(location: str, value: Any) -> str:
    value = unwrap_scalar(value)
    is_number = isinstance(value, numbers.Integral) or (isinstance(value, numbers.Real) and math.isfinite(value))
    if not is_number and not isinstance(value, str):
        raise ValueError(f"{location}: an input or output must be text or a finite number, not {value!r}.")
    if not str(value).strip():
        raise ValueError(f"{location}: there is an empty input or output.")
    return str(value).strip()
