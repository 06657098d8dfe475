"""Attribution patching: one backward pass estimates the effect of ablating each term, component and position."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interact.anova.names import Axes
from interact.anova.terms import collapse_broadcast_axes
from interact.engine import EdgeEstimator, Gradient, Scoring, Site, copy_to_device
from interact.models.components import EMBEDDING, Component, parse_components
from interact.models.precision import require_finite
from interact.runtime.spec import Spec
from interact.runtime.sweep import collect_rows
from interact.storage.store import Columns
from interact.study.circuits.edges import TraceRow, compute_edges
from interact.study.circuits.gradient_noise import compute_checked_gradients
from interact.study.core.context import Context
from interact.study.core.frame_builder import FrameBuilder
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.scores import compute_differentiable_scores
from interact.study.core.targets import Targets
from interact.study.core.tokens import merge_columns
from interact.study.interventions import equations
from interact.study.interventions.ablation import build_term_specs
from interact.study.interventions.edit_specs import run_edit_specs
from interact.tokenization.positions import NamedPosition

DEFAULT_EDGE_ROW_COUNT = 40
"""The number of largest rows whose edges are computed for edges=True."""


@dataclass(frozen=True)
class TraceJob:
    """The trace of one replicate and group of prompts. It has a row for every component × position × term."""

    replicate: int = field(compare=False)
    components: list[Component] = field(compare=False)
    """The embedding and all heads and MLPs, in execution order. They depend only on the model."""
    positions: list[NamedPosition]
    terms: list[str]
    score: str
    targets: Targets
    group_labels: dict[str, Any] = field(compare=False)
    """The labels that `by` gives to the prompts of `targets`."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.components), len(self.positions), len(self.terms)

    def get_row(self, index: int) -> TraceRow:
        component_index, position_index, term_index = np.unravel_index(index, self.shape)
        return TraceRow(
            ActivationAddress(self.replicate, self.components[component_index], self.positions[position_index]),
            self.terms[term_index],
        )


class _MetricName(str):
    """The name of a user's metric. It disables caching, since a change in the function cannot be detected."""

    cache_key = None


def run_trace(
    context: Context,
    terms: list[str],
    at: Any,
    score: str,
    verify_count: int,
    edge_row_count: int,
    targets: Targets,
    frame_builder: FrameBuilder,
) -> pd.DataFrame:
    """Trace the mean `score` of each replicate and each group of `frame_builder`, with one backward pass each.

    After all of those passes, each group's `verify_count` largest estimates are ablated in a further sweep.
    """
    components = [EMBEDDING, *parse_components(context.call.adapter, ["heads", "mlps"])]
    keyed_score = _MetricName(score) if score in context.metrics.names else score
    jobs = []
    for replicate in context.replicates:
        positions = context.tokens.resolve_positions(replicate, at)
        for labels, indices in frame_builder.split_cells(replicate, targets.cells):
            group_targets = targets.select_cells(np.isin(np.arange(context.design.size), targets.cells[indices]))
            jobs.append(TraceJob(replicate, components, positions, terms, keyed_score, group_targets, labels))
    specs = [
        Spec(
            _compute_estimates,
            {"job": job, "edge_row_count": edge_row_count},
            context.tokens.get_digest(job.replicate),
            group=job.replicate,
            labels={"replicate": job.replicate},
            cost=2 * context.call.capture_cost,
        )
        for job in jobs
    ]
    results = collect_rows(context.call, "trace", specs, context)
    frames = [_build_frame(context, job, rows, verify_count) for job, rows in zip(jobs, results, strict=True)]
    frame = pd.concat(frames, ignore_index=True)
    return frame if edge_row_count else frame.drop(columns=["reader", "reads", "edge_estimate"])


def _compute_estimates(context: Context, job: TraceJob, edge_row_count: int) -> Columns:
    """Return the estimates of all rows of `job`, followed by the edges of the `edge_row_count` largest.

    `row` is the flat index into `job.shape`. An edge has that of the row that it splits, and a non-empty `reader`.
    """
    edge_estimator = EdgeEstimator(context.call.engine) if edge_row_count else None
    indices_by_hook = defaultdict(list)
    for index, component in enumerate(job.components):
        indices_by_hook[component.layer, component.hook].append(index)
    estimates = torch.zeros(job.shape, device=context.call.adapter.device)
    for gradients in _iterate_gradients(context, job, has_input_sites=edge_row_count > 0):
        for (layer, hook), indices in indices_by_hook.items():
            for position_index, position in enumerate(job.positions):
                if gradient := gradients.get(Site(layer, hook, position.position)):
                    by_coordinate = _compute_coordinate_estimates(context, job.terms, position, gradient)
                    by_component = by_coordinate.unflatten(1, (len(indices), -1)).sum(2).T
                    estimates[indices[0] : indices[-1] + 1, position_index] = by_component
        if edge_estimator:
            edge_estimator.store_gradients(gradients)
    require_finite(estimates, "The gradients")
    values = estimates.flatten().cpu().double().numpy()
    chunks = [{"row": np.arange(len(values)), "reader": "", "reads": "", "value": values}]
    largest_indices = np.argsort(-np.abs(values), kind="stable")[:edge_row_count].tolist()
    largest_rows = {index: job.get_row(index) for index in largest_indices if values[index]}
    if edge_estimator and largest_rows:
        edges = compute_edges(context, edge_estimator, {row: values[index] for index, row in largest_rows.items()})
        chunks += [{"row": index, **edges[row]} for index, row in largest_rows.items()]
    frame = pd.concat(map(pd.DataFrame, chunks))
    return {name: frame[name].to_numpy() for name in frame}


def _iterate_gradients(context: Context, job: TraceJob, has_input_sites: bool) -> Iterator[dict[Site, Gradient]]:
    """Yield the gradients of the mean score for each layer, last layer first."""
    answer_sets = Targets.for_all_cells(context).sets
    metrics = context.metrics.select_metrics([job.score])
    scoring = Scoring(context.tokens.get_answer_trie(job.replicate), answer_sets, metrics.bind_replicate(job.replicate))
    group_ids = {
        position.position: context.design.cells.compute_group_indices(_get_grouping_axes(context, position)).ravel()
        for position in job.positions
    }
    compute_scores = partial(compute_differentiable_scores, columns=range(answer_sets.shape[1]), metrics=metrics.names)
    objective = scoring.build_objective(
        answer_sets, job.targets.cells, lambda scores: compute_scores(scores)[job.score], group_ids
    )
    prompts = context.tokens.get_prompts(job.replicate)
    return compute_checked_gradients(context, prompts, replace(objective, has_input_sites=has_input_sites), job.score)


def _get_grouping_axes(context: Context, position: NamedPosition) -> Axes:
    """Return the factors in which prompts must agree to have the same terms at `position`.

    A label's term may depend on any factor.
    """
    return context.design.cells.axes if context.terms.labels and position.seen_axes else position.seen_axes


def _compute_coordinate_estimates(
    context: Context, term_names: list[str], position: NamedPosition, gradient: Gradient
) -> Float[Tensor, "term width"]:
    """Return −Σ term × gradient over the prompts, for each of `term_names` and each coordinate."""
    activations = context.activations
    cells = context.design.cells
    device = context.call.adapter.device
    width = gradient.sums.vectors.shape[1]
    estimates = torch.zeros(len(term_names), width, device=device)
    nonzero_names = {
        index: name for index, name in enumerate(term_names) if not context.terms.is_zero_at(name, position.seen_axes)
    }
    if not nonzero_names:
        return estimates
    assert gradient.activations is not None
    values = activations.decomposition.reshape_to_grid(gradient.activations, position.seen_axes)
    terms = activations.decompose(values, position.seen_axes)
    axes = _get_grouping_axes(context, position)
    shape = cells.get_term_shape(axes)
    cell_indices = gradient.prompt_indices
    if cells.is_grid:
        cell_indices = cells.compute_group_indices(axes).ravel()[cell_indices]
    sums = gradient.sums.select_all_rows().to(estimates)
    by_cell = estimates.new_zeros(*shape, width)
    by_cell.view(-1, width).index_add_(0, copy_to_device(cell_indices, device), sums)
    for index, name in nonzero_names.items():
        # A sum of terms may be broadcast over later factors, which the slices remove.
        term = collapse_broadcast_axes(terms[name])[tuple(map(slice, shape))]
        estimates[index] = -(term * by_cell.sum_to_size(term.shape)).flatten(0, -2).sum(0)
    return estimates


def _build_frame(context: Context, job: TraceJob, stored_columns: Columns, verify_count: int) -> pd.DataFrame:
    """Return the frame of `stored_columns`: the estimates and then the edges, each largest first.

    The `verify_count` largest estimates also get their exact `effect`, which runs the model.
    """
    is_edge = stored_columns["reader"] != ""
    order = np.lexsort((-np.abs(stored_columns["value"]), is_edge))
    row_indices, reader, reads, value = (stored_columns[name][order] for name in ("row", "reader", "reads", "value"))
    is_edge = is_edge[order]
    component_indices, position_indices, term_indices = np.unravel_index(row_indices, job.shape)
    components = pd.DataFrame({"layer": component.layer, "component": component.name} for component in job.components)
    positions = pd.DataFrame(
        context.tokens.get_position_columns(job.replicate, [position]) for position in job.positions
    )
    frame = pd.concat(
        [
            components.iloc[component_indices].reset_index(drop=True),
            positions.iloc[position_indices].reset_index(drop=True),
        ],
        axis=1,
    )
    frame.insert(0, "replicate", job.replicate)
    effect = np.full(len(row_indices), np.nan)
    verified_indices = np.flatnonzero(~is_edge & (value != 0))[:verify_count]
    if len(verified_indices):
        effect[verified_indices] = _measure_exact_effects(
            context, job, list(map(job.get_row, row_indices[verified_indices].tolist()))
        )
    frame = frame.assign(
        term=np.array(list(map(str, job.terms)), dtype=object)[term_indices],
        score=str(job.score),
        estimate=np.where(is_edge, np.nan, value),
        effect=effect,
        reader=pd.Series(reader).where(is_edge),
        reads=pd.Series(reads).where(is_edge),
        edge_estimate=np.where(is_edge, value, np.nan),
    )
    scores_start = frame.columns.get_loc("score")
    columns = merge_columns(dict(frame.iloc[:, :scores_start]), job.group_labels, dict(frame.iloc[:, scores_start:]))
    return pd.DataFrame(columns)


def _measure_exact_effects(context: Context, job: TraceJob, rows: list[TraceRow]) -> Float[np.ndarray, " row"]:
    """Ablate each of `rows`, and return the changes in the score.

    The ablations are sorted by layer, so that they share batches.
    """
    order = np.argsort([row.address.component.layer for row in rows], kind="stable")
    specs = []
    for address, term in (rows[index] for index in order):
        location = Location((address,), {"replicate": address.replicate})
        specs += build_term_specs(context, equations.ablate_term, [term], [location], job.targets)
    frame = run_edit_specs(context, "ablate", specs, FrameBuilder(context, by=None, per_prompt=False))
    return (frame[job.score] - frame[f"baseline_{job.score}"]).to_numpy()[np.argsort(order)]
