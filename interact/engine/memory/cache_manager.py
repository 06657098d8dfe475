"""Eviction of the KV caches and residual streams that persist between calls."""

import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum


class CacheTier(IntEnum):
    """Eviction priority: lower values are evicted first.

    Residual streams outlive KV caches because they are small and most experiments need nothing else.
    Entries on disk have a separate capacity, so they evict only each other.
    """

    KV_CACHE = 0
    RESIDUALS = 1
    DISK = 2


class CacheManager:
    """The cache entries of all studies of one model. It holds them weakly, so each is freed with its backend.

    Models compete for the same memory, so eviction also covers the managers that `list_peers` returns. Otherwise a
    loop that keeps a study for each of several checkpoints would use one budget per checkpoint.
    """

    def __init__(self, list_peers: Callable[[], Iterable["CacheManager"]] = list) -> None:
        self.entries: weakref.WeakSet[CacheEntry] = weakref.WeakSet()
        self._list_peers = list_peers

    def list_resident_entries(self, *tiers: CacheTier) -> list["CacheEntry"]:
        """Return the entries of `tiers` that have a value, here and in the peers, by tier and then in LRU order."""
        entries = (entry for manager in {self, *self._list_peers()} for entry in manager.entries)
        resident_entries = (entry for entry in entries if entry and entry.tier in tiers)
        return sorted(resident_entries, key=lambda entry: (entry.tier, entry.last_access_time))

    def evict_kv_caches(self) -> bool:
        """Evict every KV cache, to recover from an out-of-memory error. Return whether any was resident."""
        entries = self.list_resident_entries(CacheTier.KV_CACHE)
        for entry in entries:
            entry.evict()
        return bool(entries)


@dataclass(eq=False)
class CacheEntry[Value]:
    """Cache entry that is evicted when another entry needs the capacity. It is truthy while it has a value.

    On a miss, its owner calls `evict_to_fit`, allocates the value and passes it to `set_value`.
    """

    manager: CacheManager
    tier: CacheTier
    size_bytes: float
    """The size that the value will have."""
    capacity_bytes: float
    """The limit on the total size of all entries on the disk if `tier` is `DISK`, and otherwise of all in memory."""
    eviction_group: object = field(default_factory=object)
    """Entries with the same group are needed together, so they never evict each other."""
    last_access_time: int = field(default=0, init=False)
    _value: Value | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.manager.entries.add(self)

    def __bool__(self) -> bool:
        return self._value is not None

    def get_value(self) -> Value | None:
        """Return the value, or None on a miss, and mark the entry as most recently used."""
        self.last_access_time = time.perf_counter_ns()
        return self._value

    def set_value(self, value: Value) -> Value:
        """Store and return `value`, and mark the entry as most recently used."""
        self._value = value
        self.last_access_time = time.perf_counter_ns()
        return value

    def evict(self) -> None:
        self._value = None

    def evict_to_fit(self) -> None:
        """Evict other entries until `size_bytes` more fit in `capacity_bytes`. Call it before allocating the value."""
        tiers = [CacheTier.DISK] if self.tier is CacheTier.DISK else [CacheTier.KV_CACHE, CacheTier.RESIDUALS]
        entries = self.manager.list_resident_entries(*tiers)
        excess_bytes = self.size_bytes + sum(entry.size_bytes for entry in entries) - self.capacity_bytes
        for entry in entries:
            if excess_bytes > 0 and entry.eviction_group is not self.eviction_group:
                entry.evict()
                excess_bytes -= entry.size_bytes
