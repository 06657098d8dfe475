"""Scores of the unedited model."""

import pandas as pd

from interact.engine import Intervention
from interact.runtime.spec import Spec
from interact.runtime.sweep import collect_rows
from interact.storage.store import Columns
from interact.study.core.context import Context
from interact.study.core.frame_builder import FrameBuilder
from interact.study.core.scorer import BaselineScorer, TargetTable
from interact.study.core.targets import Targets


def measure_accuracy(context: Context, coincident: bool | None, frame_builder: FrameBuilder) -> pd.DataFrame:
    """Return the baseline scores of the prompts that `coincident` selects, in a frame from `frame_builder`."""
    kept_cells = Targets.from_design(context, coincident).cells
    parts = []
    for replicate, rows in compute_baseline_scores(context).items():
        parts += frame_builder.build_parts(
            {"replicate": replicate}, {column: values[kept_cells] for column, values in rows.items()}
        )
    return frame_builder.build_frame(parts)


def compute_baseline_scores(context: Context) -> dict[int, Columns]:
    """Return the unedited model's scores for each replicate.

    Every prompt is scored and cached, including those that the caller excludes.
    """
    targets = Targets.for_all_cells(context)
    table = TargetTable({targets: [targets]})
    specs = [
        Spec(
            _build_unedited_run,
            {"targets": targets},
            scorer=BaselineScorer(context, replicate, table),
            group=replicate,
            labels={"replicate": replicate},
        )
        for replicate in context.replicates
    ]
    return dict(zip(context.replicates, collect_rows(context.call, "accuracy", specs, context), strict=True))


def _build_unedited_run(context: Context, targets: Targets) -> Intervention:
    return Intervention(targets.cells, targets=targets.sets)
