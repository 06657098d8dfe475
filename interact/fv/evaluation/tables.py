"""Aggregation of per-input outcomes into result frames, and the gate."""

import itertools
from collections.abc import Sequence

import einops
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interact.frames import PAIR_COLUMNS
from interact.fv.evaluation.intervals import compute_interval
from interact.fv.tasks.task import Task

GATE_MIN_LIFT = 0.05
"""A task passes the gate if the 95% interval of its vectors' lift over the unsteered model is above this, and that of
their lead over the majority answer is above 0."""
CELL_COLUMNS = list(PAIR_COLUMNS)


def average_by_cell(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Average `outcomes` over the test inputs, and add their count as `n`."""
    cells = outcomes.drop(columns="input").groupby(CELL_COLUMNS, sort=False, as_index=False).mean()
    input_counts = cells.task.map(outcomes.groupby("task").input.nunique())
    return cells.rename(columns={"chosen_on": "selection_accuracy"}).round(10).assign(n=input_counts)


def build_iid_frame(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return each template's cell with source = target at its best layer, with its lift and the task's gate."""
    iid_outcomes = outcomes[outcomes.source == outcomes.target]
    cells = average_by_cell(iid_outcomes)
    best_cells = cells.loc[cells.groupby(["task", "target"], sort=False).selection_accuracy.idxmax()]
    lifts = iid_outcomes.merge(best_cells[CELL_COLUMNS])
    lifts = lifts.assign(lift=lifts.accuracy - lifts.unsteered, lead=lifts.accuracy - lifts.majority)
    # Templates share their test inputs, so the task's interval is over inputs, each averaged over the templates.
    by_input = lifts.groupby(["task", "input"], as_index=False)[["lift", "lead"]].mean()
    task_lifts = compute_interval(by_input, ["task"], "lift", "task_lift")
    frame = best_cells.merge(compute_interval(lifts, ["task", "target"], "lift", "lift")).merge(task_lifts)
    # A vector that only makes the model guess among the answers lifts the accuracy too, even with random labels.
    lead_low = compute_interval(by_input, ["task"], "lead", "lead").set_index("task").lead_low
    frame["majority_lead_low"] = frame.task.map(lead_low)
    is_above_majority = (frame.majority_lead_low > 0) | (frame.majority == 1)
    frame["passes_gate"] = (frame.task_lift_low > GATE_MIN_LIFT) & is_above_majority
    return frame.drop(columns="source").rename(columns={"target": "template"})


def build_transfer_frame(outcomes: pd.DataFrame, cosines: pd.DataFrame) -> pd.DataFrame:
    """Return the cells with source ≠ target, joined with `cosines` and the task's gate."""
    gates = build_iid_frame(outcomes)[["task", "passes_gate"]].drop_duplicates()
    return cosines.merge(average_by_cell(outcomes[outcomes.source != outcomes.target]), on=CELL_COLUMNS).merge(gates)


def build_cosine_frame(
    tasks: Sequence[Task], vectors: Sequence[Float[Tensor, "_template layer d_model"]]
) -> pd.DataFrame:
    """Return the cosine similarity of each cell's source and target vectors."""
    task_frames = []
    for task, task_vectors in zip(tasks, vectors, strict=True):
        normalised = torch.nn.functional.normalize(task_vectors.double(), dim=-1)
        cells = itertools.product([task.name], task.templates, task.templates, range(normalised.shape[1]))
        cosines = einops.einsum(
            normalised, normalised, "source layer d_model, target layer d_model -> source target layer"
        )
        task_frames.append(pd.DataFrame(cells, columns=CELL_COLUMNS).assign(cosine=cosines.flatten().numpy()))
    return pd.concat(task_frames, ignore_index=True)
