"""Activation patching along a factor."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from interact.design.readers.pairs import VERSION
from interact.engine import copy_to_device
from interact.errors import UnsupportedError
from interact.storage.store import Columns
from interact.study.analysis.accuracy import compute_baseline_scores
from interact.study.core.context import Context
from interact.study.core.frame_builder import FrameBuilder, FramePart
from interact.study.core.locations import Location
from interact.study.core.noise import REASON_COLUMN, get_score_tolerance
from interact.study.core.targets import CLEAN, CORRUPTED, Targets, get_unscored_hint
from interact.study.interventions.changes import Changes
from interact.study.interventions.edit_specs import build_edit_spec, run_edit_specs
from interact.study.interventions.recovery import Recovery
from interact.validation import validate_choice


def run_patching(
    context: Context,
    factor: str,
    locations: list[Location],
    score: str | None,
    by: Any,
    coincident: bool | None,
    per_prompt: bool,
) -> pd.DataFrame:
    """Patch each prompt at `locations` with the activations of its partner, which has the next level of `factor`.

    Store and return the scores, with the fraction of the effect on `score` that is `recovered`.
    """
    design = context.design
    axis = design.names.index(validate_choice("factor", factor, design.names))
    score = context.resolve_score(score, extra_choices=["top1", "top3", "choice"])
    next_level = (design.cells.get_levels()[axis] + 1) % design.cells.sizes[axis]
    partners = design.cells.find_partners(axis, next_level)
    version = CORRUPTED if factor == VERSION else CLEAN
    targets = Targets.from_partners(context, coincident, partners, version)
    if not len(targets.cells):
        raise UnsupportedError(
            f"No prompt has a partner with the next value of {factor} that is otherwise the same."
            + get_unscored_hint(design, coincident)
        )
    source_cells = np.where(partners.ravel() < 0, np.arange(design.size), partners.ravel())
    # Like the answer, the values that a metric receives are the partner's.
    patched_context = replace(context, metrics=context.metrics.remap_values(source_cells))
    specs = [
        build_edit_spec(context, _compute_patch, location, {"factor": factor}, targets, source_cells=source_cells)
        for location in locations
    ]
    context.register_reads(locations)  # before the baseline, so that one capture serves both
    recovery = Recovery(
        score, get_score_tolerance(context.call.adapter), _get_recovery_hint(context, factor, score, targets)
    )
    frame_builder = _PatchFrameBuilder(context, by, per_prompt, source_cells, recovery)
    frame = run_edit_specs(patched_context, "patch", specs, frame_builder)
    frame.insert(frame.columns.get_loc("top1"), "recovered", frame.pop("recovered"))
    reasons = frame[REASON_COLUMN][frame[REASON_COLUMN] != ""]
    if len(reasons):
        message = f"recovered is empty in {len(reasons):,} of {len(frame):,} rows. {reasons.iloc[0]}"
        context.call.progress.log_once(message, always=True)
    return frame_builder.finalize_table("patch", frame)


def _compute_patch(context: Context, location: Location, source_cells: Int[np.ndarray, " cell"]) -> Changes:
    """Return the changes that give each cell the activations of its element of `source_cells`."""
    source_indices = copy_to_device(source_cells, context.call.adapter.device)
    activations = {address: context.activations.read_values(address) for address in location.addresses}
    return {
        address: values.flatten(0, -2)[source_indices].view(values.shape) - values
        for address, values in activations.items()
    }


class _PatchFrameBuilder(FrameBuilder):
    """Adds the partner's unedited score and `recovered` to the frame. The constructor scores the unedited model."""

    def __init__(
        self, context: Context, by: Any, per_prompt: bool, source_cells: Int[np.ndarray, " cell"], recovery: Recovery
    ) -> None:
        super().__init__(context, by, per_prompt)
        self._recovery = recovery
        baselines = compute_baseline_scores(context)
        self._partner_scores = {replicate: rows[recovery.score][source_cells] for replicate, rows in baselines.items()}

    def build_parts(self, labels: dict[str, Any], rows: Columns) -> list[FramePart]:
        partner_scores = self._partner_scores[labels["replicate"]][rows["cell"]]
        return super().build_parts(labels, rows | {f"partner_{self._recovery.score}": partner_scores})

    def _compute_ratios(self, group_rows: Columns, all_rows: Columns) -> dict[str, Any]:
        return self._recovery.compute_columns(group_rows, all_rows, self._is_per_prompt)


def _get_recovery_hint(context: Context, factor: str, score: str, targets: Targets) -> str:
    """Return the likely cause of an effect that is not clearly positive."""
    if context.design.is_paired and factor == VERSION:
        hint = "The clean prompts must score higher than the corrupted ones."
    elif np.array_equal(targets.sets[targets.cells], Targets.for_all_cells(context).sets[targets.cells]):
        hint = (
            f'{factor} changes no answer, so its directions have opposite signs. To separate them, pass by="{factor}".'
        )
    else:
        hint = "The model may be at chance on these prompts."
    return hint + " Negate a metric for which lower is better." * (score in context.metrics.names)
