"""The specs of edits on a design, their random controls, and the frame of their scores."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from interact.engine import LAST_TOKEN, Edit, Intervention
from interact.errors import UnsupportedError
from interact.frames import TOKEN_COLUMNS
from interact.runtime.controls import sample_control_vectors
from interact.runtime.spec import Spec
from interact.runtime.sweep import run_specs
from interact.storage.digests import derive_seed
from interact.storage.store import Columns
from interact.study.core.context import Context
from interact.study.core.frame_builder import FrameBuilder
from interact.study.core.locations import Location
from interact.study.core.scorer import ReplicateScorer, TargetTable
from interact.study.core.targets import Targets, get_unscored_hint
from interact.study.interventions.changes import Changes, build_edits, drop_unread_changes

ChangeFunction = Callable[..., Changes | list[Edit]]
"""Maps a context and a location to changes, or to engine edits that each have a vector for every prompt or for all."""


def build_edit_spec(
    context: Context,
    function: ChangeFunction,
    location: Location,
    labels: Mapping[str, Any],
    targets: Targets,
    **arguments: Any,
) -> Spec:
    """Return the spec that applies `function(context, location, **arguments)`, and is scored against `targets`.

    It has no scorer yet, so only `run_edit_specs` can run it.
    """
    change_function = partial(function, **arguments)
    return context.build_spec(_build_intervention, location, labels, change_function=change_function, targets=targets)


def _build_intervention(
    context: Context, location: Location, change_function: ChangeFunction, targets: Targets
) -> Intervention | None:
    changes = change_function(context, location)
    edits = changes if isinstance(changes, list) else build_edits(context, drop_unread_changes(context, changes))
    cells = targets.cells
    return Intervention(cells, tuple(edit.select_rows(cells) for edit in edits), targets.sets[cells]) if edits else None


def add_controls(specs: list[Spec], get_direction_ids: Callable[[Spec], np.ndarray], seed: int) -> list[Spec]:
    """Return each of `specs` followed by a control, which moves every prompt equally far in a random direction.

    `get_direction_ids(spec)` returns an ID for each cell. Cells that `spec` moves by the same vector have the same ID,
    and share a random direction.
    """
    all_specs = []
    for spec in specs:
        # The labels seed the directions. At the last token, the seed must not depend on whether `at` was passed.
        is_last = all(address.token.position == LAST_TOKEN for address in spec.arguments["location"].addresses)
        excluded_columns = ("at", *TOKEN_COLUMNS) if is_last else ()
        seed_labels = {name: label for name, label in spec.labels.items() if name not in excluded_columns}
        random_function = partial(
            _compute_random_changes,
            change_function=spec.arguments["change_function"],
            direction_ids=get_direction_ids(spec),
            seed=derive_seed(seed_labels, seed),
        )
        control_arguments = {**spec.arguments, "change_function": random_function}
        all_specs.append(replace(spec, labels=spec.labels | {"control": False}))
        all_specs.append(replace(spec, labels=spec.labels | {"control": True}, arguments=control_arguments))
    return all_specs


def _compute_random_changes(
    context: Context,
    location: Location,
    change_function: Callable[..., Changes],
    direction_ids: Int[np.ndarray, "*cells"],
    seed: int,
) -> Changes:
    random_changes = {}
    for index, (address, change) in enumerate(change_function(context, location).items()):
        by_prompt = change.expand(*direction_ids.shape, -1).flatten(0, -2)
        random_vectors = sample_control_vectors(by_prompt, seed + index, direction_ids.ravel())
        random_changes[address] = random_vectors.unflatten(0, direction_ids.shape)
    return random_changes


def run_edit_specs(context: Context, name: str, specs: Sequence[Spec], frame_builder: FrameBuilder) -> pd.DataFrame:
    """Score `specs`, which are from `build_edit_spec`, as the sweep `name`, and return their frame."""
    if not specs:
        hint = get_unscored_hint(context.design, context.arguments.get("coincident"))
        raise UnsupportedError(f"There is nothing to {name}: no prompt would be scored.{hint}")
    context.register_reads(spec.arguments["location"] for spec in specs)
    parent_by_subset = dict(_build_subset_specs(context, specs))
    subset_counts = Counter(parent_by_subset.values())
    received_rows = defaultdict(list)
    frame_parts = {}
    for subset_spec, rows in run_specs(context.call, name, list(parent_by_subset), context):
        spec = parent_by_subset[subset_spec]
        received_rows[spec].append(rows)
        if len(received_rows[spec]) == subset_counts[spec]:
            frame_parts[spec] = frame_builder.build_parts(spec.labels, _merge_in_cell_order(received_rows.pop(spec)))
    return frame_builder.build_frame([part for spec in specs for part in frame_parts[spec]])


def _build_subset_specs(context: Context, specs: Sequence[Spec]) -> Iterator[tuple[Spec, Spec]]:
    """Split each of `specs` into its non-coincident and its coincident prompts, and yield (subset spec, spec) pairs.

    A subset spec has a scorer and a cost. Because of the split, sweeps with and without the coincident prompts share
    the cached results of all other prompts.
    """
    design = context.design
    adapter = context.call.adapter
    is_coincident = design.cells.find_coincident() & design.cyclic
    subsets = {
        targets: [subset for subset in map(targets.select_cells, (~is_coincident, is_coincident)) if len(subset.cells)]
        for targets in dict.fromkeys(spec.arguments["targets"] for spec in specs)
    }
    table = TargetTable(subsets)
    scorers = {group: ReplicateScorer(context, group, table) for group in {spec.group for spec in specs}}
    readout_cost_in_layers = adapter.d_vocab / (3 * adapter.d_mlp)
    for spec in specs:
        first_layer = min(address.component.layer for address in spec.arguments["location"].addresses)
        prompt_cost = (adapter.n_layers - 1 - first_layer + readout_cost_in_layers) / design.size
        for subset in subsets[spec.arguments["targets"]]:
            arguments = {**spec.arguments, "targets": subset}
            cost = prompt_cost * len(subset.cells)
            yield replace(spec, arguments=arguments, scorer=scorers[spec.group], cost=cost), spec


def _merge_in_cell_order(subset_rows: list[Columns]) -> Columns:
    """Concatenate the columns of `subset_rows`, with the rows sorted by cell."""
    order = np.concatenate([rows["cell"] for rows in subset_rows]).argsort()
    return {column: np.concatenate([rows[column] for rows in subset_rows])[order] for column in subset_rows[0]}
