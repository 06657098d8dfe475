"""The engine's memory budget, its division into shares, and the batch sizes that follow from it."""

import math
import shutil
import tempfile
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interact.engine.memory.cache_manager import CacheManager
from interact.kernels import get_kernels
from interact.models.adapters.base import Adapter
from interact.models.devices import BYTES_PER_GB, compute_default_budget_bytes

CACHE_FRACTION = 0.66
"""Share of the budget for all cache entries in memory: KV caches and residual streams."""
KV_CACHE_FRACTION = 0.52
"""Share for one partition's KV cache. The rest of `CACHE_FRACTION` fits the residuals of a study and of its donor."""
ACTIVATION_FRACTION = 0.07
"""Share for one activation buffer. A larger buffer is memory-mapped from a temporary file."""
BATCH_FRACTION = 0.12
"""Share for the working memory of the running batch."""
EDIT_FRACTION = 0.04
"""Share for the interventions that the scheduler has built and not yet finished."""
DISK_CACHE_FACTOR = 4
"""Capacity for residual streams that are cached in temporary files, as a multiple of the budget."""

BATCH_SIZE_ALIGNMENT = 64
"""Matmuls are a few percent faster when the row count is a multiple of this value."""
INDEX_BYTES_PER_POSITION = 100
"""Size of the attention index arrays, per row and per position that the row attends to."""


class MemoryBudget:
    """The memory that the engine may use in addition to the weights, and the batch size limit."""

    def __init__(
        self,
        adapter: Adapter,
        memory_gb: float | None = None,
        batch_size: int | None = None,
        cache: CacheManager | None = None,
    ) -> None:
        if memory_gb is not None and memory_gb <= 0:
            raise ValueError(f"memory_gb must be a positive number of gigabytes, not {memory_gb!r}.")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size!r}.")
        self._adapter = adapter
        self.cache = cache or CacheManager()
        """The manager of the entries that count against `CACHE_FRACTION`, which other budgets may share."""
        self._kernels = get_kernels(adapter.device)
        devices = {weight.device for weight in adapter.model.parameters()}
        self.total_bytes = memory_gb * BYTES_PER_GB if memory_gb else min(map(compute_default_budget_bytes, devices))
        self.reserved_bytes = 0.0
        """Bytes of the total that are set aside for the engine's caller."""
        self.max_batch_size = batch_size or self._kernels.choose_batch_size(adapter.d_mlp)
        """Upper limit on the rows of any batch. An out-of-memory error lowers it permanently."""

    def get_share_bytes(self, fraction: float) -> float:
        """Return `fraction` of the unreserved budget, in bytes."""
        return fraction * (self.total_bytes - self.reserved_bytes)

    def compute_kv_slot_bytes(self, dtype: torch.dtype) -> int:
        """Return the size of one KV cache slot: one token's keys and values at all layers."""
        return 2 * self._adapter.n_layers * self._adapter.d_kv * dtype.itemsize

    def estimate_token_bytes(self, dtype: torch.dtype) -> int:
        """Estimate the working memory of one token in one block, excluding attention."""
        return (4 * self._adapter.d_mlp + 12 * self._adapter.d_model) * dtype.itemsize

    def estimate_row_bytes(self, dtype: torch.dtype, prompt_length: int, gathered_key_count: float) -> float:
        """Estimate the working memory of one row of the tree backend: block, attention and logits.

        `gathered_key_count` is the number of KV cache slots that attention gathers per row, amortised over a tile.
        """
        adapter = self._adapter
        gathered_bytes = 2 * gathered_key_count * adapter.d_kv * dtype.itemsize
        attention_bytes = gathered_bytes + INDEX_BYTES_PER_POSITION * prompt_length
        # An adapted or quantised output layer computes the whole vocabulary at once, with intermediate copies.
        logit_count = self._kernels.logit_chunk_width if adapter.unembedding else 2 * adapter.d_vocab
        return self.estimate_token_bytes(dtype) + attention_bytes + 8 * logit_count

    def compute_batch_size(self, row_bytes: float) -> int:
        """Return how many rows of `row_bytes` each fit in `BATCH_FRACTION`, from 1 to `max_batch_size`."""
        return max(1, min(self.max_batch_size, int(self.get_share_bytes(BATCH_FRACTION) / row_bytes)))

    def run_in_batches[Result](
        self, row_count: int, batch_size: int, run_batch: Callable[[slice], Result]
    ) -> list[Result]:
        """Call `run_in_ragged_batches` for `row_count` rows of one token each."""
        return self.run_in_ragged_batches(np.ones(row_count, dtype=int), batch_size, run_batch)

    def run_in_ragged_batches[Result](
        self, token_counts: Int[np.ndarray, " row"], batch_size: int, run_batch: Callable[[slice], Result]
    ) -> list[Result]:
        """Call `run_batch` on slices of rows that have about `batch_size` tokens in total, and return the results.

        Row i has `token_counts[i]` tokens and is never split. The concatenated tokens are cut into windows of about
        equal size, and each row runs with the window that contains its first token. After an out-of-memory error,
        `max_batch_size` becomes half the failed window and its rows are retried, so `run_batch` must be safe to repeat.
        """
        token_count = int(token_counts.sum())
        longest_count = int(token_counts.max(initial=1))
        if token_count <= min(batch_size, self.max_batch_size):
            batch_size = token_count + longest_count  # one window then covers all rows
        # A window's last row can extend past its end, so leave a margin for the longest row, up to half the batch.
        window_size = max(1, batch_size // 2, batch_size - longest_count + 1)
        row_offsets = token_counts.cumsum() - token_counts
        results = []
        start = 0
        while start < token_count:
            remaining_count = token_count - start
            max_size = min(window_size, self.max_batch_size)
            even_size = remaining_count / math.ceil(remaining_count / max_size)
            size = min(remaining_count, max_size, BATCH_SIZE_ALIGNMENT * math.ceil(even_size / BATCH_SIZE_ALIGNMENT))
            first_row, end_row = np.searchsorted(row_offsets, [start, start + size]).tolist()
            try:
                if end_row > first_row:
                    results.append(run_batch(slice(first_row, end_row)))
                start += size
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory_error(error):
                    raise
                self.max_batch_size = size // 2
        return results

    def fits_in_memory(self, size_bytes: float, extra_bytes: float = 0) -> bool:
        """Return whether `size_bytes` fits in `ACTIVATION_FRACTION` plus `extra_bytes` unused by another share."""
        return size_bytes <= self.get_share_bytes(ACTIVATION_FRACTION) + extra_bytes

    def allocate_buffer(self, shape: tuple[int, ...], dtype: torch.dtype, extra_bytes: float = 0) -> Tensor:
        """Allocate an uninitialised activation buffer.

        It is on the model's device if `fits_in_memory` allows, and otherwise memory-mapped from a temporary file.
        """
        size_bytes = math.prod(shape) * dtype.itemsize
        if self.fits_in_memory(size_bytes, extra_bytes):
            return self._kernels.allocate_uninitialized(shape, dtype)
        if size_bytes > (free_bytes := shutil.disk_usage(tempfile.gettempdir()).free):
            raise MemoryError(
                f"The activations take {size_bytes / BYTES_PER_GB:.1f} GB, and {tempfile.gettempdir()} has "
                f"{free_bytes / BYTES_PER_GB:.1f} GB free. Point TMPDIR at a larger disk, or use fewer values."
            )
        with tempfile.TemporaryFile() as file:
            return torch.from_numpy(np.memmap(file, np.uint8, shape=size_bytes)).view(dtype).reshape(shape)

    def raise_trim_threshold(self) -> None:
        """Allocate and free one large block, so that malloc reuses each batch's memory without new page faults.

        glibc retains free heap up to twice the largest freed block below 32 MiB (see `M_MMAP_THRESHOLD` in
        `man mallopt`).
        """
        torch.empty(int(min(31 * 2**20, self.get_share_bytes(BATCH_FRACTION) / 2)), dtype=torch.uint8)


def is_out_of_memory_error(error: BaseException) -> bool:
    """Detect a failed allocation, by message if necessary: only CUDA's allocator has a dedicated exception type."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)
