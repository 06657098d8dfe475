"""Two-dimensional PCA projections of the activations and their terms (figure 1)."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interact.anova.alignment import compute_principal_axes
from interact.anova.names import Axes
from interact.design.design import Design
from interact.design.labels.answers import Answers
from interact.design.labels.relations import Labels
from interact.design.templates.template import render_preview
from interact.engine import copy_to_device
from interact.plot.scales import MAX_LEGEND_ENTRIES
from interact.runtime.results import stack_results
from interact.storage.store import Columns
from interact.study.analysis.geometry import WHOLE
from interact.study.core.context import Context, run_measurements
from interact.study.core.locations import Location


def compute_projection(
    context: Context, terms: list[str], locations: list[Location], keep: Bool[Tensor, "*cells"]
) -> pd.DataFrame:
    """Project the activations and each of `terms` onto their first two principal components.

    The components are fitted on the cells in `keep`.
    """
    terms = list(map(context.terms.resolve_single, terms))
    replicate = locations[0].replicate
    cells_by_term = _select_point_cells(context, terms, keep)
    metadata = pd.concat([_describe_points(context, term, cells, replicate) for term, cells in cells_by_term.items()])
    specs = [context.build_spec(_project_location, location, terms=terms, keep=keep) for location in locations]
    results = run_measurements(context, "projection", specs)
    metadata_columns = {column: metadata[column].to_numpy() for column in metadata.columns.drop("term")}
    results = [(labels, rows | metadata_columns) for labels, rows in results]
    return stack_results(results, term=metadata.term.to_numpy()).assign(design_id=context.design_id)


def _project_location(context: Context, location: Location, terms: list[str], keep: Bool[Tensor, "*cells"]) -> Columns:
    decomposed = context.activations.read_terms(location.address)
    is_noise = dict(
        zip(terms, context.noise.measure_address(location.address, terms, keep).is_noise[:, 0], strict=True)
    )
    projections = []
    for term, cells in _select_point_cells(context, terms, keep).items():
        vectors = decomposed.activations if term == WHOLE else decomposed[term].expand_as(decomposed.activations)
        coordinates = _project_to_2d(vectors.flatten(0, -2)[copy_to_device(cells, vectors.device)]).cpu().numpy()
        projections.append(np.full_like(coordinates, np.nan) if is_noise.get(term) else coordinates)
    pc1, pc2 = np.concatenate(projections).T
    return {"pc1": pc1, "pc2": pc2}


def _select_point_cells(context: Context, terms: list[str], keep: Bool[Tensor, "*cells"]) -> dict[str, np.ndarray]:
    """Return the cells that are plotted: all of `keep` for the activations, and one for each vector of a term."""
    kept_cells = np.flatnonzero(keep.numpy())
    cells_by_term = {WHOLE: kept_cells}
    for term in terms:
        _, first_indices = np.unique(context.terms.get_cell_classes(term).ravel()[kept_cells], return_index=True)
        cells_by_term[term] = kept_cells[first_indices]
    return cells_by_term


def _project_to_2d(vectors: Float[Tensor, "point d_model"]) -> Float[Tensor, "point 2"]:
    centred = vectors - vectors.mean(0)
    coordinates = centred @ compute_principal_axes(centred, 2)
    coordinates = torch.nn.functional.pad(coordinates, (0, 2 - coordinates.shape[1]))
    # The sign of a principal axis is arbitrary. Make the coordinate with the largest magnitude positive.
    extremes = coordinates.gather(0, coordinates.abs().argmax(0, keepdim=True))
    return coordinates * extremes.sign()


def _select_colour_labels(design: Design, axes: Axes) -> Labels:
    """Return the labels that colour the points of the term of `axes`.

    These are the answer or the term's relation if its classes are ordered or few enough for a legend, and otherwise the
    factor with the fewest values.
    """
    labels = design.answers if axes == design.cells.axes and design.answers else design.get_default_relation(axes)
    if labels and len(labels.classes) > 1:
        is_ordered = design.cyclic or all(str(label).strip().lstrip("-").isdecimal() for label in labels.classes)
        if is_ordered or len(labels.classes) <= MAX_LEGEND_ENTRIES:
            return labels
    return design.compute_labels(design.names[min(axes, key=design.cells.sizes.__getitem__)])


def _describe_points(context: Context, term: str, cells: np.ndarray, replicate: int) -> pd.DataFrame:
    """Return the label and the prompt of each point of `term`."""
    design = context.design
    axes = design.cells.axes if term == WHOLE else context.terms.get_axes(term)
    labels = context.terms.labels.get(term) or _select_colour_labels(design, axes)
    classes = labels.format_classes(replicate) if isinstance(labels, Answers) else labels.classes
    codes = labels.codes.ravel()[cells].tolist()
    return pd.DataFrame(
        {
            "term": term,
            "relation": labels.name,
            "label": [str(classes[code]) for code in codes],
            "code": codes,
            "cyclic": design.cyclic,
            "prompt": _format_prompts(design, axes, cells.tolist(), replicate),
        }
    )


def _format_prompts(design: Design, axes: Axes, cells: list[int], replicate: int) -> list[str]:
    """Return a distinct text for each point of the term of `axes`.

    A point stands for all cells that agree in these factors, so its prompt shows only the slots that they determine.
    If two prompts are then equal, the factors' values are appended to all.
    """
    representatives = design.cells.find_representatives(axes)
    cell_to_representative = np.broadcast_to(representatives, design.shape).ravel()
    columns = {
        slot: np.array(design.columns.get_column(slot, replicate), object) for slot in design.list_slots(replicate)
    }
    determined = {slot: column for slot, column in columns.items() if (column == column[cell_to_representative]).all()}
    template = design.templates[replicate]
    prompts = [render_preview(template, {slot: column[cell] for slot, column in determined.items()}) for cell in cells]
    if len(set(prompts)) == len(prompts):
        return prompts
    factors = [design.names[axis] for axis in axes]
    suffixes = (", ".join(f"{factor} = {design.cells[cell][factor]}" for factor in factors) for cell in cells)
    return [f"{prompt} ({suffix})" for prompt, suffix in zip(prompts, suffixes, strict=True)]
