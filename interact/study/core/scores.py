"""The scores of each prompt, and their averages."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from interact.engine import Scores
from interact.storage.store import Columns

INDEX_COLUMNS = ("cell", "target", "foil_set", "token")
"""The stored columns that identify the prompt, its targets and the predicted token."""
MARGIN_COLUMNS = ("m3", "delta_m3")
BUILT_IN_COLUMNS = (
    *INDEX_COLUMNS,
    *MARGIN_COLUMNS,
    "top1",
    "top3",
    "log_prob",
    "logit_diff",
    "prob_diff",
    "choice",
    "foil",
)


def compute_differentiable_scores(scores: Scores, columns: Sequence[int], metrics: Sequence[str]) -> dict[str, Any]:
    """Return the differentiable scores by name. `scores` may hold arrays or tensors.

    `columns` has the answer's index on the target axis, and then the foil's if there is one.
    """
    answer, *foil = columns
    log_prob = scores.log_prob[:, answer]
    columns_by_name = {"log_prob": log_prob, "logit_diff": scores.margin[:, answer]}
    if foil:
        foil_log_prob = scores.log_prob[:, foil[0]]
        columns_by_name |= {
            "logit_diff": log_prob - foil_log_prob,
            "prob_diff": math.e**log_prob - math.e**foil_log_prob,
        }
    return columns_by_name | dict(zip(metrics, scores.metrics.T, strict=True))


def compute_scores(scores: Scores, columns: Sequence[int], metrics: Sequence[str]) -> Columns:
    """Return all scores by name. A tie counts as incorrect."""
    answer = columns[0]
    differentiable = compute_differentiable_scores(scores, columns, metrics)
    user_scores = {name: differentiable.pop(name) for name in metrics}
    logit_diff = differentiable["logit_diff"]
    return {
        "top1": (scores.m1[:, answer] > 0).astype(float),
        "top3": (scores.m3[:, answer] > 0).astype(float),
        **differentiable,
        # A set of all possible answers has no competitor.
        "logit_diff": np.where(np.isfinite(logit_diff), logit_diff, np.nan),
        "choice": (logit_diff > 0).astype(float),
        **user_scores,
        "m3": scores.m3[:, answer],
    }


def add_baseline_scores(edited: Columns, unedited: Columns) -> Columns:
    """Extend `edited` by the `unedited` scores against the same targets, and by equation 13's Δm₃."""
    baseline = {
        f"baseline_{name}": values for name, values in unedited.items() if name not in (*INDEX_COLUMNS, *MARGIN_COLUMNS)
    }
    return edited | baseline | {"delta_m3": edited["m3"] - unedited["m3"]}


def summarize_scores(rows: Columns) -> dict[str, Any]:
    """Return the mean of each score over the prompts in `rows`, and the median of each margin."""
    means = {
        name: _compute_mean(values) for name, values in rows.items() if name not in (*INDEX_COLUMNS, *MARGIN_COLUMNS)
    }
    edited_means = {name: mean for name, mean in means.items() if not name.startswith("baseline_")}
    medians = {f"median_{name}": float(np.median(rows[name])) for name in MARGIN_COLUMNS if name in rows}
    return edited_means | {"n": len(rows["cell"])} | medians | means


def _compute_mean(values: np.ndarray) -> float:
    """Return the mean of the `values` that are not NaN, or NaN if there are none."""
    present = values[~np.isnan(values)]
    return float(present.mean(dtype=float)) if len(present) else np.nan
