"""Groups interventions into batches, and splits the batch outputs back into one result per intervention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int

from interact.engine.backend import ExecutionBackend
from interact.engine.batch import Batch
from interact.engine.interventions import LAST_TOKEN, Intervention
from interact.engine.memory.budget import EDIT_FRACTION
from interact.engine.readout.generation import GreedyDecoding
from interact.engine.readout.scoring import Scoring

Readout = Scoring | GreedyDecoding
"""Runs a batch on a backend and reduces it to a named tuple of per-row arrays."""
MAX_STACK_SIZE = 32
"""The maximum number of interventions that run together. More fill batches better, but an interruption loses more."""
MAX_MIXED_LAYER_ROWS = 2048
"""The row limit for stacking interventions that resume at different layers, which fills a small design's batches."""
RESULT_BYTES_PER_ROW = 64
"""An estimate of the size of one row's result."""


class Shard(NamedTuple):
    """The rows of one intervention whose prompts are in one partition. It may be empty."""

    rows: Int[np.ndarray, " row"]
    """Indices into the rows of the full intervention."""
    intervention: Intervention
    """The intervention restricted to `rows`."""


EMPTY_SHARD = Shard(np.empty(0, dtype=int), Intervention(np.empty(0, dtype=int)))


class Schedule:
    """The order of a backend's partitions, and the limits on a stack, which is a list of shards that run together.

    The KV cache holds one partition at a time. So partitions are the outer loop, and each fills the cache once for a
    window of many interventions. Partition 0 is the one that is resident now.
    """

    def __init__(self, backend: ExecutionBackend, readout: Readout) -> None:
        partitions = backend.get_partitions()
        ordered_prompts = np.concatenate(partitions)
        self.partition_count = len(partitions)
        self.prompt_ranks = np.empty_like(ordered_prompts)
        """Each prompt's index in the fastest execution order."""
        self.prompt_ranks[ordered_prompts] = np.arange(len(ordered_prompts))
        self._partition_by_prompt = np.repeat(range(len(partitions)), list(map(len, partitions)))[self.prompt_ranks]
        self._is_scoring = isinstance(readout, Scoring)
        self._max_mixed_rows = min(MAX_MIXED_LAYER_ROWS, backend.batch_size)
        self._max_bytes = backend.budget.get_share_bytes(EDIT_FRACTION)
        max_pending_count = max(MAX_STACK_SIZE, int(self._max_bytes / (RESULT_BYTES_PER_ROW * len(ordered_prompts))))
        self.window_size = max_pending_count if len(partitions) > 1 else None
        """The number of interventions whose results may wait for the last partition. None means no limit."""

    def select_shard(self, intervention: Intervention | None, partition: int) -> Shard:
        """Restrict `intervention` to the prompts of the partition with the index `partition`."""
        if intervention is None:
            return EMPTY_SHARD
        rows = np.flatnonzero(self._partition_by_prompt[intervention.prompt_indices] == partition)
        if not len(rows):
            return EMPTY_SHARD
        if len(rows) == len(intervention.prompt_indices):
            return Shard(rows, intervention)
        edits = tuple(edit.select_rows(rows) for edit in intervention.edits)
        targets = None if intervention.targets is None else intervention.targets[rows]
        return Shard(rows, Intervention(intervention.prompt_indices[rows], edits, targets))

    def can_stack(self, stack: Sequence[Shard], shard: Shard) -> bool:
        """Return whether `shard` can join `stack`, which fills batches and shares KV cache reads.

        A scored stack resumes at a single layer, unless it edits only last tokens and has at most
        `MAX_MIXED_LAYER_ROWS` rows.
        """
        interventions = [member.intervention for member in (*stack, shard) if len(member.rows)]
        if not len(shard.rows) or len(interventions) == 1:
            return True
        edits = [edit for intervention in interventions for edit in intervention.edits]
        size_bytes = 2 * sum(edit.values.nbytes for edit in edits)  # batching copies them
        if len(interventions) > MAX_STACK_SIZE or size_bytes > self._max_bytes:
            return False
        previous, candidate = interventions[-2:]
        if not self._is_scoring:
            return True
        if np.asarray(candidate.targets).shape[1:] != np.asarray(previous.targets).shape[1:]:
            return False
        return _get_resume_layer(candidate) == _get_resume_layer(previous) or (
            all(edit.site.position == LAST_TOKEN for edit in edits)
            and sum(len(intervention.prompt_indices) for intervention in interventions) <= self._max_mixed_rows
        )


def schedule_interventions(
    backend: ExecutionBackend, interventions: list[Intervention | None], readout: Readout
) -> list[Any]:
    """Run `interventions`, and return their results. That of one with no rows or no effect is None."""
    schedule = Schedule(backend, readout)
    shard_results = []
    for partition in range(schedule.partition_count):
        stacks: list[list[Shard]] = [[]]
        for intervention in interventions:
            shard = schedule.select_shard(intervention, partition)
            if not schedule.can_stack(stacks[-1], shard):
                stacks.append([])
            stacks[-1].append(shard)
        shard_results.append([pair for stack in stacks for pair in _run_stack(backend, schedule, stack, readout)])
    return list(map(merge_shard_results, zip(*shard_results, strict=True)))


def merge_shard_results(shard_results: Sequence[tuple[np.ndarray, Any]]) -> Any:
    """Concatenate the (rows, result) pairs of one intervention's shards in row order. Return None if none ran."""
    finished = [(rows, result) for rows, result in shard_results if result is not None]
    if len(finished) <= 1:
        return finished[0][1] if finished else None
    rows, results = zip(*finished, strict=True)
    merged = type(results[0])(*map(np.concatenate, zip(*results, strict=True)))
    return _select_result_rows(merged, np.argsort(np.concatenate(rows)))


def _get_resume_layer(intervention: Intervention) -> int | None:
    return min((edit.site.last_unchanged_layer for edit in intervention.edits), default=None)


def _run_stack(
    backend: ExecutionBackend, schedule: Schedule, stack: list[Shard], readout: Readout
) -> list[tuple[np.ndarray, Any]]:
    """Run `stack` as one batch. Return each shard's rows and its result, which is None if it did not run."""
    stack = _clear_noop_shards(stack)
    interventions = [shard.intervention for shard in stack if len(shard.rows)]
    if not interventions:
        return [(shard.rows, None) for shard in stack]
    batch = Batch.from_interventions(interventions)
    row_counts = [len(shard.rows) for shard in stack]
    order = np.lexsort((schedule.prompt_ranks[batch.prompt_indices], np.repeat(np.arange(len(stack)), row_counts)))
    batch = batch.reorder_rows(order)
    # Keep each run of rows that share recomputed nodes contiguous. Sort runs by first prompt, to share KV cache reads.
    is_run_start = ~backend.find_node_sharing_rows(batch)
    run_start_rows = np.flatnonzero(is_run_start)[is_run_start.cumsum() - 1]
    prompt_order = np.argsort(schedule.prompt_ranks[batch.prompt_indices[run_start_rows]], kind="stable")
    result = readout.read_batch(backend, batch[prompt_order])
    result_rows = np.split(np.argsort(order[prompt_order]), np.cumsum(row_counts)[:-1])
    return [
        (shard.rows, _select_result_rows(result, rows) if len(rows) else None)
        for shard, rows in zip(stack, result_rows, strict=True)
    ]


def _clear_noop_shards(stack: list[Shard]) -> list[Shard]:
    """Replace the shards whose edits have no effect by empty ones. One device-to-host copy serves the whole stack."""
    flags = [edit.has_effect for shard in stack for edit in shard.intervention.edits if edit.has_effect is not None]
    host_flags = iter(torch.stack(flags).tolist() if flags else ())
    shards = []
    for shard in stack:
        effects = [edit.has_effect is None or next(host_flags) for edit in shard.intervention.edits]
        shards.append(shard if any(effects) or not effects else EMPTY_SHARD)
    return shards


def _select_result_rows(result: Any, rows: np.ndarray) -> Any:
    return type(result)(*(column[rows] for column in result))
