"""Readers of CSV, TSV, JSON, JSON Lines and Parquet tables. A frame's index locates each row for error messages."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from interact.validation import MAX_LIST_LENGTH, ensure_list, validate_path

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
MAX_TITLE_LINES = 1000


class UntypedText(str):
    """A CSV cell or a JSON number or boolean as it was written. Its type is inferred from its whole column."""


def read_frame(source: Any, required: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
    """Read a file or a frame. Columns in `required` and `optional` are matched in any case, and renamed to those."""
    name = "the frame"
    if not isinstance(source, pd.DataFrame):
        name = str(file := validate_path("A table that is not a pandas frame", source))
        if file.suffix.lower() in JSON_SUFFIXES:
            return convert_json(file, read_json(file), required, optional)
        if file.suffix.lower() not in (".parquet", ".pq"):
            return _read_csv(file, required, optional)
        source = pd.read_parquet(file)
    frame = source.reset_index([level for level in source.index.names if level is not None and level not in source])
    frame = frame.set_axis([f"{name}, row {label}" for label in ensure_list(source.index, name)]).dropna(how="all")
    return frame.set_axis(match_columns(name, list(map(str, frame.columns)), required, optional), axis="columns")


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error.reason}). Save it as text in UTF-8.") from None


def match_columns(location: str, header: Sequence[str], required: Sequence[str], optional: Sequence[str]) -> list[str]:
    """Return `header` in the requested spelling. Refuse a missing required name, and a duplicate requested one."""
    names = normalize_header(header, [*required, *optional])
    for name in (*required, *optional):
        if names.count(name) > 1:
            raise ValueError(f"{location}: two columns have the same name, {name!r}. Rename or remove one.")
        if name in required and name not in names:
            raise ValueError(f"{location}: there is no {name!r}, only {names}. Name the columns {list(required)}.")
    return names


def normalize_header(header: Sequence[str], requested: Sequence[str]) -> list[str]:
    spellings = {name.casefold(): name for name in reversed(requested)}
    return [name if name in requested else spellings.get(name.casefold(), name) for name in map(str.strip, header)]


def read_json(file: Path) -> Any:
    """Return the file's value, or a list if it has several. An object that holds a list of objects gives that list."""
    text = read_text(file)
    if text.count('{"') + text.count("{\n") > MAX_LIST_LENGTH:
        raise ValueError(f"{file} has more than {MAX_LIST_LENGTH:,} objects, which is the limit. Pass fewer.")
    decoder = json.JSONDecoder(
        parse_int=UntypedText, parse_float=UntypedText, parse_constant=lambda _: None, object_pairs_hook=_build_object
    )
    values, end = [], 0
    while start := re.compile(r"[^\s\ufeff]").search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{file} is not valid JSON. {error}.") from None
        values.append(value)
    document = values[0] if len(values) == 1 else values
    entries = document.items() if isinstance(document, dict) else ()
    if len(keys := [key for key, value in entries if isinstance(value, list) and dict in map(type, value)]) > 1:
        raise ValueError(f"{file} holds several lists of records: {' and '.join(keys)}. Keep one.")
    return document[keys[0]] if keys else document


def convert_json(file: Path, document: Any, required: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
    if isinstance(document, dict) and all(isinstance(column, dict) for column in document.values()):
        document = pd.DataFrame(document, dtype=object).to_dict("records")  # the default layout of DataFrame.to_json
    rows = {}
    for number, item in enumerate(document if isinstance(document, list) else [document], 1):
        location = f"{file}, item {number}"
        if not isinstance(item, dict):
            raise ValueError(f'{location}: expected an object such as {{"column": "value"}}.')
        rows[location] = dict(zip(match_columns(location, list(item), required, optional), item.values(), strict=True))
    return pd.DataFrame(list(rows.values()), list(rows), None if rows else required, dtype=object)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keep booleans as text, and collect the values of a repeated key in a list, so that none is lost."""
    fields: dict[str, Any] = {}
    for key, parsed in pairs:
        items = parsed if isinstance(parsed, list) else [parsed]
        items = [UntypedText(json.dumps(item)) if isinstance(item, bool) else item for item in items]
        value = items if isinstance(parsed, list) else items[0]
        fields[key] = value if fields.get(key, value) == value else [*ensure_list(fields[key]), *items]
    return fields


def _read_csv(file: Path, required: Sequence[str], optional: Sequence[str]) -> pd.DataFrame:
    lines = [line.removeprefix("\ufeff") + "\n" for line in ensure_list(read_text(file).split("\n"), str(file))]
    parsed_rows = _parse_rows(file, lines, *_find_header(file, lines, required))
    names = match_columns(*next(parsed_rows), required, optional)
    header_texts = [name.casefold() for name in names if name]
    rows = {}
    for location, cells in parsed_rows:
        cell_texts = [cell.strip().casefold() for cell in cells if cell]
        # Many TSV writers quote nothing, so two literal quotes can enclose the rows between them.
        if file.suffix.lower() == ".tsv" and any("\t" in cell and "\n" in cell for cell in cells):
            raise ValueError(
                f"{location}: a quoted value holds a tab and a line break, so it may enclose later rows. "
                'Write a value with a literal quote as in """Stop", or use a .csv or .json file.'
            )
        if any(cells[len(names) :]):
            raise ValueError(f"{location}: the cells do not fit the header. Quote any value that holds the separator.")
        if any(cell_texts) and cell_texts != header_texts:
            # Two names in the other order are a row, such as the antonyms output and input.
            if len(cell_texts) > 2 and sorted(cell_texts) == sorted(header_texts):
                raise ValueError(f"{location}: the header is repeated in another order. Use one order of columns.")
            rows[location] = list(map(UntypedText, (cells + [""] * len(names))[: len(names)]))
    return pd.DataFrame(list(rows.values()), list(rows), names, dtype=object)


def _find_header(file: Path, lines: Sequence[str], required: Sequence[str]) -> tuple[int, str]:
    """Return the index and separator of the first line that names `required`, preferring one with several columns."""
    matches = []
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        for separator in "\t,;|" if file.suffix.lower() == ".tsv" else ",\t;|":
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            if set(required) <= set(normalize_header(cells, required)):
                if sum(map(bool, cells)) > 1:
                    return index, separator
                matches.append((index, separator))
    if not matches:
        cause = f"{file} has no row that names the columns {' and '.join(required)}."
        raise ValueError(f"{cause} It begins {lines[0].strip()!r}. Add that header, or pass the names that it has.")
    return matches[0]


def _parse_rows(file: Path, lines: Sequence[str], start: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    # The strict parser rejects spaces after a closing quote, so it validates a copy of the lines without them.
    unpadded_lines = (re.sub(rf'"[ \t]+(?=[{separator}\n])', '"', line) for line in lines[start:])
    validator = csv.reader(unpadded_lines, delimiter=separator, skipinitialspace=True, strict=True)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    while (line_index := start + reader.line_num) < len(lines):
        try:
            next(validator)
            yield f"{file}, line {line_index + 1}", [cell.rstrip(" \t") for cell in next(reader)]
        except csv.Error as error:
            raise ValueError(
                f"{file}, line {line_index + 1}: a quote is not closed, or text follows the closing quote ({error}). "
                'Enclose the whole value in quotes and double those in it, as in """Stop,"" said Mary".'
            ) from None
