"""The result cache, which skips work that this process, or another with the same store, has already finished."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interact.models.fingerprint import Fingerprint
from interact.progress import Progress
from interact.runtime.spec import Spec
from interact.storage.digests import compute_digest
from interact.storage.store import Columns, Store
from interact.storage.workers import SINGLE_WORKER, get_worker_info

CACHE_VERSION = 3
"""Part of every key. Increment it when the meaning of a unit's rows changes, so that older rows are recomputed."""
WORKER_TIMEOUT_SECONDS = 600
"""After this many seconds without a new result from the other processes, this one computes their units too."""
POLL_INTERVAL_SECONDS = 0.5

MemoryCache = dict[str, tuple[Columns, dict[str, Any]]]


@dataclass(frozen=True)
class ResultCache:
    """The cached results that are available to one public call."""

    fingerprint: Fingerprint
    metadata: dict[str, Any]
    """The provenance of the call's results, which is saved with each of them."""
    store: Store | None
    memory: MemoryCache | None = None
    """An in-memory cache of finished units, which also works without a store."""
    is_full_study: bool = True
    """False for a call on one replicate ahead of the others. It is not distributed, and stores no table."""

    def is_assigned(self, group: int) -> bool:
        """Return whether this process computes `group`. With a store, launched processes split the groups."""
        is_distributed = self.store and self.is_full_study and self.fingerprint.probe is not None
        worker = get_worker_info() if is_distributed else SINGLE_WORKER
        return group % worker.count == worker.rank

    def publish_table(self, name: str, frame: pd.DataFrame) -> None:
        """Store `frame` as the table `name`, so that it can be read without the model."""
        if self.store and self.is_full_study and self.fingerprint.probe is not None:
            frame.attrs["id"] = self.store.add_table(name, frame, self.metadata)

    def load_rows(self, key: str) -> Columns | None:
        """Return the rows that this model gave for `key`, from memory or else from the store, or None on a miss."""
        entry = None if self.memory is None else self.memory.get(key)
        if entry is None and self.store:
            entry = self.store.load_unit(key)
        if entry is None or not self.fingerprint.matches(entry[1]["weights"], entry[1]["probe"]):
            return None
        if self.memory is not None:
            self.memory[key] = entry
        return entry[0]

    def save_rows(self, key: str, rows: Columns, description: dict[str, Any]) -> None:
        """Cache `rows` under `key`. `description` is added to their metadata."""
        metadata = description | self.metadata | {"probe": self.fingerprint.probe}
        if self.memory is not None:
            self.memory[key] = rows, metadata
        if self.store:
            self.store.save_unit(key, rows, metadata)


class WorkQueue:
    """The specs of one sweep that have no rows yet. It is truthy until all of them are loaded or saved."""

    def __init__(self, cache: ResultCache, progress: Progress, name: str, specs: Sequence[Spec]) -> None:
        self._cache = cache
        self._progress = progress
        self._name = name
        spec_keys = [spec.compute_key() for spec in specs]
        self._is_cacheable = cache.fingerprint.probe is not None and None not in spec_keys
        self._pending_keys = {
            spec: compute_digest(CACHE_VERSION, name, cache.fingerprint.digest, key)
            for spec, key in zip(specs, spec_keys, strict=True)
        }
        groups = {spec.group for spec in specs}
        self._assigned_groups = set(filter(cache.is_assigned, groups)) if self._is_cacheable else groups
        self._last_result_time = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._pending_keys)

    def load_finished(self) -> Iterator[tuple[Spec, Columns]]:
        """Remove and yield each spec whose rows are in memory or in the store."""
        for spec, key in list(self._pending_keys.items()) if self._is_cacheable else ():
            if (rows := self._cache.load_rows(key)) is not None:
                del self._pending_keys[spec]
                self._last_result_time = time.monotonic()
                yield spec, rows

    def claim_specs(self) -> list[Spec]:
        """Return the specs that this process should compute. If only other processes' remain, wait and return none."""
        claimed = [spec for spec in self._pending_keys if spec.group in self._assigned_groups]
        if claimed or not self:
            return claimed
        self._progress.log_once("Waiting for the other processes.")
        if time.monotonic() - self._last_result_time > WORKER_TIMEOUT_SECONDS:
            return list(self._pending_keys)
        time.sleep(POLL_INTERVAL_SECONDS)
        return []

    def save_rows(self, spec: Spec, rows: Columns) -> None:
        """Remove `spec`, and cache its `rows` if possible."""
        key = self._pending_keys.pop(spec)
        if self._is_cacheable:
            self._cache.save_rows(key, rows, {"name": self._name, "labels": spec.labels})
        self._last_result_time = time.monotonic()
