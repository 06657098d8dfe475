"""The loop that every experiment runs."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from interact.engine import Engine, Intervention, Shard, merge_shard_results
from interact.runtime.cache import WorkQueue
from interact.runtime.calls import Call
from interact.runtime.spec import Scorer, Spec
from interact.storage.store import Columns


def run_specs(call: Call, name: str, specs: Sequence[Spec], context: Any = None) -> Iterator[tuple[Spec, Columns]]:
    """Yield each of `specs` with its rows, in order of completion. `name` identifies the sweep in the store.

    The functions of `specs` receive `context`, by default `call`. They run between engine calls and never inside one.
    """
    context = context or call
    queue = WorkQueue(call.cache, call.progress, name, specs)
    while queue:  # It repeats only to wait for other processes.
        # Look up what is stored.
        yield from queue.load_finished()
        with call.show_sweep_progress(name, queue.claim_specs()) as (bar, groups):
            # Read activations, and build a chunk of interventions from them.
            for chunk in _build_chunks(call.engine, context, groups):
                if scorer := chunk.specs[0].scorer:
                    # Run it, and score it.
                    interventions: list[Intervention | None] = [shard.intervention for shard in chunk.shards]
                    outputs = call.engine.run_interventions(scorer.prompts, interventions, scorer.readout)
                    finished = _score_chunk(scorer, chunk, outputs)
                else:
                    finished = _measure_chunk(context, chunk)
                # Store it.
                for spec, rows in finished:
                    queue.save_rows(spec, rows)
                    bar.advance(spec.cost)
                    yield spec, rows


def collect_rows(call: Call, name: str, specs: Sequence[Spec], context: Any = None) -> list[Columns]:
    """Return the rows of all `specs` from `run_specs`, in the order of `specs`."""
    rows_by_spec = dict(run_specs(call, name, specs, context))
    return [rows_by_spec[spec] for spec in specs]


@dataclass(frozen=True)
class _Chunk:
    """Consecutive specs: measurements with the same `batch_id`, or the interventions of one engine call."""

    specs: list[Spec]
    shards: list[Shard] = field(default_factory=list)
    """The intervention of each spec, restricted to the prompts of one partition."""
    shard_results: dict[Spec, list[Any]] = field(default_factory=dict)
    """The outputs that wait for the last partition. The chunks of all partitions share this mapping."""
    is_last_partition: bool = True


def _build_chunks(engine: Engine, context: Any, groups: Iterable[list[Spec]]) -> Iterator[_Chunk]:
    for specs in groups:
        for (scorer, _), consecutive in itertools.groupby(specs, lambda spec: (spec.scorer, spec.batch_id)):
            if scorer:
                yield from _build_intervention_chunks(engine, context, scorer, list(consecutive))
            else:
                yield _Chunk(list(consecutive))


def _build_intervention_chunks(engine: Engine, context: Any, scorer: Scorer, specs: list[Spec]) -> Iterator[_Chunk]:
    """Build the interventions of `specs`, and yield them in chunks that are as large as the engine can stack.

    All of them together would not fit in memory. So if the prompts have several partitions, which must be the outer
    loop, each intervention is built once for each partition.
    """
    while specs:
        # Building may capture other prompts, such as a donor's. That must precede the KV cache that it could evict.
        prebuilt = [specs[0].call_function(context)]
        schedule = engine.plan_schedule(scorer.prompts, scorer.readout)
        window = specs[: schedule.window_size]
        specs = specs[len(window) :]
        shard_results: dict[Spec, list[Any]] = defaultdict(list)
        for partition in range(schedule.partition_count):
            chunk = _Chunk([], [], shard_results, partition == schedule.partition_count - 1)
            for spec in window:
                shard = schedule.select_shard(prebuilt.pop() if prebuilt else spec.call_function(context), partition)
                if not schedule.can_stack(chunk.shards, shard):
                    yield chunk
                    chunk = _Chunk([], [], shard_results, chunk.is_last_partition)
                chunk.specs.append(spec)
                chunk.shards.append(shard)
            yield chunk


def _score_chunk(scorer: Scorer, chunk: _Chunk, outputs: list[Any]) -> Iterator[tuple[Spec, Columns]]:
    """Record the engine's `outputs` for `chunk`. After the last partition, yield each spec with its rows."""
    for spec, shard, output in zip(chunk.specs, chunk.shards, outputs, strict=True):
        chunk.shard_results[spec].append((shard.rows, output))
        if chunk.is_last_partition:
            yield spec, scorer.compute_rows(spec, merge_shard_results(chunk.shard_results.pop(spec)))


def _measure_chunk(context: Any, chunk: _Chunk) -> Iterator[tuple[Spec, Columns]]:
    """Yield each of the measurements in `chunk` with its rows."""
    first = chunk.specs[0]
    if first.batch_id is None:
        return ((spec, spec.call_function(context)) for spec in chunk.specs)
    arguments = ([spec.arguments[name] for spec in chunk.specs] for name in first.arguments)
    return zip(chunk.specs, first.function(context, *arguments), strict=True)
