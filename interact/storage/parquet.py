"""Plain Parquet files that hold JSON metadata and a checksum of all their bytes."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from interact.validation import unwrap_scalar

Metadata = dict[str, Any]

METADATA_KEY = b"interact"
CHECKSUM_KEY = b"interact-checksum"
JSON_COLUMNS_KEY = b"interact-json-columns"
CHECKSUM_PREFIX = b"SHA-256 of this file with zeros here: "
CHECKSUM_PLACEHOLDER = b"0" * 64


class UnreadableError(ValueError):
    """The file is missing, is corrupt, or was not written by this module."""


def encode_table(table: pa.Table, json_metadata: Mapping[str, Any]) -> bytes:
    metadata = dict(table.schema.metadata or {})
    metadata[METADATA_KEY] = json.dumps(json_metadata, default=str)
    metadata[CHECKSUM_KEY] = CHECKSUM_PREFIX + CHECKSUM_PLACEHOLDER  # last, so that no user text follows it
    buffer = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(metadata), buffer, write_page_checksum=True)
    data = buffer.getvalue().to_pybytes()
    before, _, after = data.rpartition(CHECKSUM_PREFIX + CHECKSUM_PLACEHOLDER)
    return b"".join([before, CHECKSUM_PREFIX, hashlib.sha256(data).hexdigest().encode(), after])


def read_table(path: Path) -> tuple[pa.Table, Metadata]:
    with _open_verified(path) as file:
        return _read_table(file), _parse_metadata(file)


def read_frame(path: Path) -> pd.DataFrame:
    """Read the frame that was passed to `frame_to_table`."""
    with _open_verified(path) as file:
        frame = _read_table(file).to_pandas()
        for name in json.loads(file.metadata.metadata.get(JSON_COLUMNS_KEY, "[]")):
            frame[name] = pd.Series(map(json.loads, frame[name]), dtype=object)
        return frame


def read_metadata(path: Path) -> Metadata:
    """Verify the file at `path`, and return its JSON metadata."""
    with _open_verified(path) as file:
        if CHECKSUM_KEY not in file.metadata.metadata:
            _read_table(
                file
            ).to_pandas()  # release 0.1.0 checksummed only the pages, which are verified as they are read
        return _parse_metadata(file)


def frame_to_table(frame: pd.DataFrame) -> pa.Table:
    """Convert `frame` to Arrow. Columns of mixed types are stored as JSON, since a Parquet column has one type."""
    mixed = [name for name in frame if pd.api.types.infer_dtype(frame[name]) in ("mixed", "mixed-integer")]
    uniform = frame.copy(deep=False)
    for name in mixed:
        uniform[name] = [json.dumps(unwrap_scalar(value), ensure_ascii=False, default=str) for value in frame[name]]
    table = pa.Table.from_pandas(uniform, preserve_index=False)
    return table.replace_schema_metadata(table.schema.metadata | {JSON_COLUMNS_KEY: json.dumps(mixed)})


def _verify_checksum(data: bytes) -> bool:
    """Return whether `data` has a checksum. Raise `ValueError` if it does not match."""
    prefix_index = data.rfind(CHECKSUM_PREFIX)
    if prefix_index < 0:
        return False
    start = prefix_index + len(CHECKSUM_PREFIX)
    stop = start + len(CHECKSUM_PLACEHOLDER)
    checksum = hashlib.sha256(memoryview(data)[:start])
    checksum.update(CHECKSUM_PLACEHOLDER + data[stop:])
    if checksum.hexdigest().encode() != data[start:stop]:
        raise ValueError("its checksum does not match")
    return True


@contextmanager
def _open_verified(path: Path) -> Iterator[pq.ParquetFile]:
    """Open and verify a file. Both a prefix and a key mark the checksum, so corrupting one does not hide it."""
    try:
        data = path.read_bytes()
        has_checksum = _verify_checksum(data)
        with pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=not has_checksum) as file:
            metadata = file.metadata.metadata or {}
            if METADATA_KEY not in metadata:
                raise ValueError("it has no interact metadata")
            if CHECKSUM_KEY in metadata and not has_checksum:
                raise ValueError("its checksum is missing")
            yield file
    # Without a checksum, damage surfaces as whatever error Arrow, JSON or pandas meets first.
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise UnreadableError(f"{path} is damaged ({error})") from error


def _read_table(file: pq.ParquetFile) -> pa.Table:
    table = file.read(use_threads=False)
    if CHECKSUM_KEY not in file.metadata.metadata:
        _compare_with_footer(table, file.metadata)
    return table


def _compare_with_footer(table: pa.Table, footer: pq.FileMetaData) -> None:
    """Compare `table` with the footer, which page checksums do not cover but which stores the schema twice."""
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(footer.metadata[b"ARROW:schema"])))
    type_ids = [arrow_type.id for arrow_type in schema.types]  # Parquet itself changes details, such as a time's unit
    has_same_columns = (
        table.schema.names == schema.names and [arrow_type.id for arrow_type in table.schema.types] == type_ids
    )
    if table.num_rows != footer.num_rows or not has_same_columns:
        raise ValueError("its columns do not match its footer")
    if not (schema.metadata or {}).items() <= footer.metadata.items():
        raise ValueError("its two copies of the metadata differ")


def _parse_metadata(file: pq.ParquetFile) -> Metadata:
    return json.loads(file.metadata.metadata[METADATA_KEY])
