"""Parsing of task files into (input, output) pairs. Every value is kept verbatim as text."""

from pathlib import Path
from typing import Any

import pandas as pd

from interact.design.readers import table_files as reader

PAIR_FIELDS = ("input", "output")
RELATION_FIELDS = ("subject", "object")
MAX_RECORD_FIELDS = 10
"""A JSON object with more keys maps inputs to outputs, even if "input" is one of them."""


def read_pairs(file: Path) -> list[tuple[str, str]]:
    is_json = file.suffix.lower() in reader.JSON_SUFFIXES
    frame = _read_json_task(file) if is_json else reader.read_frame(file, PAIR_FIELDS)[list(PAIR_FIELDS)]
    pairs = []
    for location, x, output in frame.itertuples():
        answers = output if isinstance(output, list) else [output]
        if not answers or not all(isinstance(value, str) and value.strip() for value in [x, *answers]):
            raise ValueError(f"{location}: the input or the output is empty, or is not text. Fill it in or remove it.")
        pairs += [(str(x), str(y)) for y in answers]
    return pairs


def _read_json_task(file: Path) -> pd.DataFrame:
    document = reader.read_json(file)
    if isinstance(document, dict) and (len(document) > MAX_RECORD_FIELDS or not _has_any_field(document, PAIR_FIELDS)):
        return pd.DataFrame(list(document.items()), [f"{file}, key {x!r}" for x in document], PAIR_FIELDS, dtype=object)
    first_record = document[0] if document and isinstance(document, list) else None
    names = (
        RELATION_FIELDS
        if _has_any_field(first_record, RELATION_FIELDS) and not _has_any_field(first_record, PAIR_FIELDS)
        else PAIR_FIELDS
    )
    return reader.convert_json(file, document, names)[list(names)]


def _has_any_field(item: Any, names: tuple[str, str]) -> bool:
    return isinstance(item, dict) and not set(names).isdisjoint(reader.normalize_header(list(item), names))
