"""Design arguments from a TOML file. Nothing in it is run as code."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from interact.design.labels.functions import TemplateFormula
from interact.design.readers.table_files import read_text
from interact.design.templates.template import find_candidate_names
from interact.validation import validate_path

ANSWER_KEYS = ("answer", "foil")
VALUE_KEYS = ("factors", "slots", "replicates", *ANSWER_KEYS)
"""The keys whose numbers, booleans and dates can reach a prompt or an answer."""
PAIR_KEYS = ("clean", "corrupted")
OPTION_KEYS = ("cyclic", "sample", "seed", "order", "space", "chat", "chat_date", "name")
KEYS = ("template", "table", "pairs", *PAIR_KEYS, *VALUE_KEYS, *OPTION_KEYS)
TOP_LEVEL_HINT = "Keys of the whole design go above the first [heading]."
STRING_OR_LITERAL = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"|'
    r"'''.*?'{3,5}|'[^']*'|#[^\n]*|"
    r"(?<=[\s=\[,])(?P<literal>true|false|[+-]?\d[\w.:+-]*(?: \d[\w.:+-]*)?)(?=[ \t]*(?:[,\]}\n#]|\Z))",
    re.DOTALL,
)


def read_arguments(file: Path) -> dict[str, Any]:
    """Return the arguments of `Design`, or those of `from_table` or `from_pairs` if "table" or "pairs" is a key."""
    arguments = _parse_toml(read_text(file))
    if unknown_keys := [key for key in arguments if key not in KEYS]:
        raise ValueError(f"Unknown key {unknown_keys[0]!r}. The keys are {', '.join(KEYS)}.")
    _validate_types(arguments)
    _validate_placement(arguments)
    _validate_source(arguments)
    for key in {"table", "pairs"}.intersection(arguments):
        arguments[key] = file.parent / validate_path(key, arguments[key])
    for key in ANSWER_KEYS:
        if any(map(find_candidate_names, _iterate_strings(arguments.get(key)))):
            arguments[key] = TemplateFormula(arguments[key])
    if isinstance(factors := arguments.get("factors"), dict):
        for factor, values in factors.items():
            if isinstance(values, dict):
                _add_records(factor, values, arguments)
                factors[factor] = list(values)
    return {"name": file.stem} | arguments


def _parse_toml(text: str) -> dict[str, Any]:
    """Keep values such as 3.10, +1 and true as written, by parsing a second time with those literals quoted."""
    arguments = tomllib.loads(text)
    quoted_text = STRING_OR_LITERAL.sub(lambda match: json.dumps(match[0]) if match["literal"] else match[0], text)
    literal_arguments = tomllib.loads(quoted_text)
    return arguments | {
        key: _restore_text(arguments[key], literal_arguments[key]) for key in VALUE_KEYS if key in arguments
    }


def _restore_text(value: Any, literal: Any) -> Any:
    """Return `value` if it prints as it was written, and otherwise the text. A flat list is converted as a whole."""
    if isinstance(value, dict):
        return dict(zip(value, map(_restore_text, value.values(), literal.values(), strict=True), strict=True))
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return list(map(_restore_text, value, literal, strict=True))
    if isinstance(value, list):
        return value if list(map(str, value)) == list(map(str, literal)) else literal
    return value if str(value) == str(literal) else literal


def _validate_types(arguments: Mapping[str, Any]) -> None:
    """Check the keys that are read here. `Design` checks the others."""
    if not isinstance(slots := arguments.get("slots", {}), dict):
        raise ValueError(f'slots must be a table of templates, as in slots = {{ S = "{{A}}" }}, not {slots!r}.')
    for key in ANSWER_KEYS:
        if not isinstance(value := arguments.get(key, ""), str | list):
            raise ValueError(f'{key} must be a name, a template or a list such as ["3"], not {value!r}.')


def _validate_source(arguments: Mapping[str, Any]) -> None:
    if "pairs" in arguments:
        if "table" in arguments:
            raise ValueError("The file has both table and pairs. Keep one.")
    elif pair_keys := [key for key in PAIR_KEYS if key in arguments]:
        raise ValueError(f'{pair_keys[0]} names a column of pairs. Give their file as pairs = "file.csv".')
    elif missing_keys := [key for key in ("template", "factors") if key not in arguments]:
        raise ValueError(f"There is no {missing_keys[0]}. {TOP_LEVEL_HINT}")


def _validate_placement(arguments: Mapping[str, Any]) -> None:
    """Refuse a top-level key that was written below a heading, where TOML makes it an entry of that table.

    An entry may have such a name if something uses it, as the template "{name} said" does.
    """
    used_names = {name for text in _iterate_strings(dict(arguments)) for name in find_candidate_names(text)}
    used_names.update(arguments[key] for key in ANSWER_KEYS if isinstance(arguments.get(key), str))
    for heading, key in _find_misplacement_candidates(arguments):
        if key.casefold() in (*KEYS, "where") and key not in used_names:
            raise ValueError(
                f"{key} is under [{heading}], where nothing uses it. Move it above the first [heading], with the "
                "other keys of the whole design, or rename it if it is a label."
            )


def _find_misplacement_candidates(arguments: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the heading and key of each entry that is valid, or fails with another cause, without being used."""
    yield from (("slots", key) for key in arguments.get("slots", {}))
    replicates = arguments.get("replicates")
    for replicate in replicates if isinstance(replicates, list) else [replicates]:
        if isinstance(replicate, dict):
            yield from (("replicates", key) for key in replicate if key != "template")
    factors = arguments.get("factors")
    for factor, values in factors.items() if isinstance(factors, dict) else ():
        if not isinstance(values, dict):
            may_be_column = "table" in arguments and isinstance(values, list) and factor not in VALUE_KEYS
            yield from [] if may_be_column else [("factors", factor)]
            continue
        records = {name: record for name, record in values.items() if isinstance(record, dict)}
        yield from ((f"factors.{factor}", name) for name in values if name not in records)
        for name, record in list(records.items())[1:]:
            extra_keys = [key for key in record if key not in next(iter(records.values())) and key not in ANSWER_KEYS]
            yield from ((f"factors.{factor}.{name}", key) for key in extra_keys)


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _add_records(factor: str, records: Mapping[str, Any], arguments: dict[str, Any]) -> None:
    """Add the slots, answer and foil that each value of `factor` sets in its record."""
    if not all(isinstance(record, dict) for record in records.values()):
        raise ValueError(f'The values of {factor} must be a list, or each a record such as first = {{ S = "{{A}}" }}.')
    for key in dict.fromkeys(key for record in records.values() for key in record):
        if incomplete_values := [value for value, record in records.items() if key not in record]:
            hint = f" {TOP_LEVEL_HINT}" if key in KEYS else ""
            raise ValueError(f"The value {incomplete_values[0]!r} of {factor} has no {key}, as the others have.{hint}")
        owner = arguments if key in ANSWER_KEYS else arguments.setdefault("slots", {})
        if key in owner:
            raise ValueError(f"{key} is set by the values of {factor}, and elsewhere too. Keep one.")
        owner[key] = TemplateFormula({value: record[key] for value, record in records.items()}, selector=factor)
