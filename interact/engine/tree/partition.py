"""Splits the prefix tree into partitions, each of whose KV cache fits the memory budget."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from interact.engine.memory.budget import KV_CACHE_FRACTION, MemoryBudget
from interact.engine.prompts import Prompts
from interact.engine.tree.prefix_tree import argsort_prompts, compute_shared_lengths
from interact.models.devices import BYTES_PER_GB

MAX_ROWS_PER_PROMPT = 64
"""A batch rarely has more rows per prompt, so a small prompt set does not reserve scratch slots for a full batch."""


@dataclass(frozen=True)
class PartitionLayout:
    """The partitions of a prompt set, with the KV cache size and the batch size that suit them."""

    partitions: list[np.ndarray]
    """The prompt indices of each partition, in lexicographic order."""
    slot_count: int
    """KV cache slots for the largest partition, plus the scratch slots of one batch."""
    kv_cache_bytes: int
    batch_size: int
    batch_bytes: float
    """The estimated working memory of a full batch."""


def partition_tree(budget: MemoryBudget, prompts: Prompts, dtype: torch.dtype, step_count: int) -> PartitionLayout:
    """Cut the sorted `prompts` into the fewest equal-sized partitions that fit in `KV_CACHE_FRACTION` of `budget`.

    Each row of a batch gets `step_count` scratch slots, one per decoding step. Raise `MemoryError` if no prompt fits.
    """
    order = argsort_prompts(prompts)
    new_node_counts = prompts.lengths[order] - compute_shared_lengths(prompts, order)
    node_count = new_node_counts.sum()
    max_length = prompts.max_length
    gathered_key_count = 2 * new_node_counts.mean() + math.sqrt(max_length)
    row_bytes = budget.estimate_row_bytes(dtype, max_length, gathered_key_count)
    slot_bytes = budget.compute_kv_slot_bytes(dtype)
    max_slot_count = int(budget.get_share_bytes(KV_CACHE_FRACTION) / slot_bytes)
    max_row_count = max(node_count, MAX_ROWS_PER_PROMPT * len(prompts))
    # Scratch slots may take a quarter of the KV cache.
    batch_size = int(
        min(budget.compute_batch_size(row_bytes), max_row_count, max(1, max_slot_count // 4 // step_count))
    )
    # Three more prompt lengths of slots: a partition repeats the path to its first prompt, it may exceed its node
    # quota by a whole prompt, and a batch's first row shares no recomputed token with the previous batch.
    overhead_slot_count = batch_size * step_count + 3 * max_length
    if max_slot_count <= overhead_slot_count:
        required_bytes = budget.reserved_bytes + 2 * (4 * max_length + step_count) * slot_bytes / KV_CACHE_FRACTION
        raise MemoryError(
            f"A prompt of {max_length} tokens needs a budget of at least memory_gb={required_bytes / BYTES_PER_GB:.2g}."
        )
    partition_count = math.ceil(node_count / (max_slot_count - overhead_slot_count))
    nodes_per_partition = math.ceil(node_count / partition_count)
    partition_indices = (new_node_counts.cumsum() - 1) // nodes_per_partition
    partitions = np.split(order, np.flatnonzero(np.diff(partition_indices)) + 1)
    slot_count = nodes_per_partition + overhead_slot_count
    return PartitionLayout(partitions, slot_count, slot_count * slot_bytes, batch_size, batch_size * row_bytes)
