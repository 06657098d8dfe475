"""The on-disk result store. Reading it needs neither a model nor torch."""

import errno
import hashlib
import json
import os
import re
import uuid
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from interact import validation
from interact.storage import parquet, spreadsheet
from interact.storage.digests import compute_digest
from interact.storage.parquet import Metadata, UnreadableError

FORMAT = 1
MARKER = json.dumps({"format": FORMAT}).encode()
READ_ONLY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
REWRITE_HINT = "Repeat the call that produced it, which rewrites the file."

Columns = dict[str, np.ndarray]
"""The rows of one unit of work."""
PathLike = str | os.PathLike[str]


class NoTableError(ValueError):
    """The store has no table of that name or id."""


@dataclass(frozen=True)
class _TableEntry:
    """One file of `tables/`."""

    key: str
    metadata: Metadata
    """For a corrupt table this has only the name and time, and is empty if its label file is missing too."""
    corruption: str | None = None


class Store:
    """A directory of results. Every file is written under a temporary name and renamed, so writes are atomic.

    Args:
        folder: The directory. It is created on the first write.
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = validation.validate_path("folder", folder)
        if self.folder.is_file():
            raise ValueError(f"{self.folder} is a file. A store needs a folder.")
        self._marker = self.folder / "interact-store.json"
        self._is_marker_corrupt = self._marker.exists() and self._check_marker()
        self._unsaved_times: dict[str, str] = {}
        """By table id, the timestamps that could not be written because the directory is read-only."""

    def tables(self) -> pd.DataFrame:
        """List the finished tables. A corrupt table is omitted, with a warning that names its file.

        Returns:
            One row for each table, oldest first: `id`, `name`, `study`, `time`, and the settings of its call.
        """
        records = []
        for entry in self._list_entries():
            if entry.corruption:
                warnings.warn(f"{entry.corruption}, and is left out. {REWRITE_HINT}", stacklevel=2)
            else:
                records.append(entry.metadata | {"id": entry.key})
        settings = [key for metadata in records for key in metadata]
        columns = list(dict.fromkeys(["id", "name", "study", "time", *settings]))
        return pd.DataFrame(records, columns=columns).sort_values("time", ignore_index=True)

    @validation.validate_arguments
    def table(self, name: str) -> pd.DataFrame:
        """Read one table.

        Args:
            name: A table's id, or a name, which selects the latest table with that name.

        Returns:
            The frame that the original call returned, with its id in `attrs["id"]`.
        """
        is_id = name in self._list_table_keys() and self._is_store_table(name)
        key = name if is_id else self._find_latest_key(name)
        try:
            frame = parquet.read_frame(self._get_path("tables", key))
        except UnreadableError as corruption:
            raise ValueError(f"{corruption}. {REWRITE_HINT}") from None
        frame.attrs["id"] = key
        return frame

    def add_table(self, name: str, frame: pd.DataFrame, metadata: Mapping[str, Any]) -> str:
        """Save `frame` under an id that is derived from its content and its study, and return the id."""
        content = pd.util.hash_pandas_object(frame).to_numpy()
        key = compute_digest(name, list(frame.columns), content, metadata["study"])
        self.save_table(name, frame, key, metadata)
        return key

    def save_table(self, name: str, frame: pd.DataFrame, key: str, metadata: Mapping[str, Any]) -> None:
        """Save `frame` as `key`. A separate label file repeats its name and time, to identify it if corrupted."""
        time = datetime.now(UTC).isoformat(timespec="microseconds")
        label = {"name": name, "time": time}
        try:
            self._write_store_file(
                self._get_path("tables", key),
                parquet.encode_table(parquet.frame_to_table(frame), {**label, **metadata}),
            )
            self._write_store_file(self._get_path("labels", key), parquet.encode_table(pa.table({}), label))
        except PermissionError:
            if self._read_entry(key).corruption:
                raise
            self._unsaved_times[key] = time

    def load_unit(self, key: str) -> tuple[Columns, Metadata] | None:
        """Return the rows and metadata of the unit `key`, or None if it is missing or corrupt."""
        try:
            table, metadata = parquet.read_table(self._get_path("units", key))
        except UnreadableError:
            return None
        return {name: table[name].to_numpy() for name in table.column_names}, metadata

    def save_unit(self, key: str, rows: Columns, metadata: Mapping[str, Any]) -> None:
        self._write_store_file(self._get_path("units", key), parquet.encode_table(pa.table(rows), metadata))

    def check_writable(self, paths: PathLike | Iterable[PathLike]) -> None:
        """Raise `FileExistsError` if one of `paths` exists with content that `publish` did not write."""
        for argument in validation.ensure_list(paths):
            path = validation.validate_path("Each of paths", argument)
            if path.exists() and (path.is_dir() or not self._get_receipt_path(path.read_bytes()).exists()):
                reason = "interact did not write it as it is now"
                raise FileExistsError(f"{path} is in the way, and {reason}. Move it, or choose another folder.")

    def publish(self, path: PathLike, content: str | bytes | pd.DataFrame) -> None:
        """Write an output file. An existing file is replaced only if this store published its content.

        Args:
            path: The file to write.
            content: Text, bytes, or a frame, which is written as CSV.
        """
        target = validation.validate_path("path", path)
        data = _encode_content(content)
        self.check_writable(target)
        receipt = self._get_receipt_path(data)
        if not receipt.exists():
            self._write_store_file(receipt, b"")
        if not (target.exists() and target.read_bytes() == data):
            self._write_atomically(target, data)

    def _check_marker(self) -> bool:
        """Raise if the directory is not a store of this format. Return whether its marker file is corrupt."""
        content = self._marker.read_bytes()
        try:
            version = json.loads(content)["format"]
        except ValueError, KeyError, TypeError:
            version = None
        if version == FORMAT:
            return False
        has_results = any((self.folder / part).is_dir() for part in ("units", "tables", "receipts"))
        if version is not None:
            raise ValueError(f"{self.folder} has format {version}, and this release reads {FORMAT}. Upgrade interact.")
        if any(content) and not has_results:
            raise ValueError(f"{self._marker} was not written by interact. Choose another folder.")
        return True

    def _find_latest_key(self, name: str) -> str:
        """Return the id of the latest table called `name`, even if it is corrupt."""
        entries = self._list_entries()
        named = [entry for entry in entries if entry.metadata.get("name") == name]
        ambiguities = [
            f"{entry.corruption}, and may be the latest {name!r}." for entry in entries if not entry.metadata
        ]
        if not named:
            names = sorted({entry.metadata["name"] for entry in entries if entry.metadata})
            message = f"{self.folder} has no table {name!r}. It has: {', '.join(names) or 'none'}."
            raise NoTableError(" ".join([message, *ambiguities]))
        for ambiguity in ambiguities:
            warnings.warn(f"{ambiguity} {REWRITE_HINT}", stacklevel=4)
        return max(named, key=lambda entry: entry.metadata["time"]).key

    def _list_entries(self) -> list[_TableEntry]:
        return [self._read_entry(key) for key in self._list_table_keys() if self._is_store_table(key)]

    def _read_entry(self, key: str) -> _TableEntry:
        path = self._get_path("tables", key)
        try:
            metadata = parquet.read_metadata(path)
            if not {"name", "time"} <= set(metadata):
                raise UnreadableError(f"{path} is damaged (its metadata has no name or time)")
        except UnreadableError as corruption:
            return _TableEntry(key, self._read_label(key), str(corruption))
        return _TableEntry(key, metadata | {"time": self._unsaved_times.get(key, metadata["time"])})

    def _read_label(self, key: str) -> Metadata:
        try:
            return parquet.read_metadata(self._get_path("labels", key))
        except UnreadableError:
            return {}

    def _list_table_keys(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("tables/[!.]*.parquet"))

    def _is_store_table(self, key: str) -> bool:
        """Return whether `key` names a table of the store. Release 0.1.0 wrote no labels, and used digests as keys."""
        return bool(re.fullmatch("[0-9a-f]{32}", key)) or self._get_path("labels", key).exists()

    def _get_path(self, part: str, key: str) -> Path:
        return self.folder / part / f"{key}.parquet"

    def _get_receipt_path(self, data: bytes) -> Path:
        return self.folder / "receipts" / hashlib.sha256(data).hexdigest()[:32]

    def _write_store_file(self, path: Path, data: bytes) -> None:
        """Write a file inside the store, creating or repairing the marker first."""
        try:
            if self._is_marker_corrupt or not self._marker.exists():
                self._write_atomically(self._marker, MARKER)
                self._is_marker_corrupt = False
            self._write_atomically(path, data)
        except OSError as error:
            if error.errno not in READ_ONLY_ERRNOS:
                raise
            hint = "Make it writable, or work on a copy."
            raise PermissionError(f"The store {self.folder} is read-only, and lacks this result. {hint}") from error

    def _write_atomically(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
        file = temporary_path.open("xb")
        try:
            with file:
                file.write(data)
                if path.parent.name not in ("units", "labels", "receipts"):  # those can be recomputed
                    file.flush()
                    os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _encode_content(content: Any) -> bytes:
    if isinstance(content, pd.DataFrame):
        return spreadsheet.to_csv(content).encode()
    if isinstance(content, str):
        return content.encode()
    if isinstance(content, bytes):
        return content
    raise ValueError(f"content must be text, bytes or a frame, not {type(content).__name__}.")
