"""Scatter plots of the ensembles' principal components, and the layer slider."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interact.frames import (
    CASE_COLUMNS,
    get_present_columns,
    iter_groups,
    reject_conflicting_rows,
    require_columns,
    validate_frame_arguments,
)
from interact.plot.grid import Grid
from interact.plot.rows import get_slider_layers, resolve_initial_layer
from interact.plot.scales import ColourScale
from interact.plot.style import GREY, escape_text

MARKER_SYMBOLS = ["circle", "diamond", "square", "cross"]
"""Each relation gets its own marker symbol and its own colour scale."""
MARKER_OUTLINE = {"color": GREY, "width": 0.5}


@validate_frame_arguments
def projection(frame: pd.DataFrame, layer: int | None = None) -> go.Figure:
    """Plot each ensemble on its first two principal components, coloured by its relation (figure 1).

    Args:
        frame: The result of `Study.projection`.
        layer: The slider's initial layer. By default, the second to last.

    Returns:
        A figure with a panel per term and a layer slider.
    """
    require_columns(frame, "layer", "term", "relation", "label", "code", "cyclic", "prompt", numeric=["pc1", "pc2"])
    reject_conflicting_rows(frame, ["layer", "term", "code", "prompt"], ["pc1", "pc2"])
    if "design_id" in frame:  # each design has its own principal axes
        reject_conflicting_rows(frame.assign(design_code=frame.design_id.factorize()[0]), [], ["design_code"])
    layers, initial_candidates = get_slider_layers(frame)
    default_layer = initial_candidates[max(len(initial_candidates) - 2, 0)]
    initial_layer = resolve_initial_layer(layers, layer, default_layer)
    frame = _align_signs(frame)
    panels = {_format_title(term, rows): rows for term, rows in frame.groupby("term", sort=False)}
    grid = Grid(frame, list(panels), "PC 1", "PC 2", share_y=False, row_height=340)
    if frame.pc1.isna().any():
        grid.explain_empty_values(["A term has no points at the layers where it does not exceed its rounding noise."])
    scales = {
        name: _make_scale(name, rows, index) for index, (name, rows) in enumerate(frame.groupby("relation", sort=False))
    }
    grid.scales += scales.values()
    steps: dict[int, dict[str, list[Any]]] = {step_layer: {"x": [], "y": []} for step_layer in layers}
    for subplot, rows in grid.iter_nonempty(panels):
        relation = rows.relation.iloc[0]
        symbol = MARKER_SYMBOLS[list(scales).index(relation) % len(MARKER_SYMBOLS)]
        is_crowded = len(rows) > 200 * rows.layer.nunique()
        marker_style = {"symbol": symbol, "size": 6 if is_crowded else 9, "opacity": 0.85, "line": MARKER_OUTLINE}
        for legend_entry, colour, trace_rows in _group_by_colour(rows, scales[relation]):
            initial_rows = trace_rows[trace_rows.layer == initial_layer]
            # Every layer has the same prompts, and a smaller model may lack the initial layer.
            hover_rows = trace_rows[trace_rows.layer == trace_rows.layer.min()] if initial_rows.empty else initial_rows
            hover_texts = [
                f"{_wrap_prompt(row.prompt)}<br>{escape_text(relation)}: {escape_text(row.label)}"
                for row in hover_rows.itertuples()
            ]
            points = go.Scatter(
                x=initial_rows.pc1, y=initial_rows.pc2, mode="markers", marker=marker_style | {"color": colour}
            )
            subplot.add_trace(points.update(hovertext=hover_texts, hoverinfo="text"), legend_entry)
            for step_layer, step in steps.items():
                is_at_layer = trace_rows.layer == step_layer
                step["x"].append(trace_rows.pc1[is_at_layer].round(4).tolist())
                step["y"].append(trace_rows.pc2[is_at_layer].round(4).tolist())
        subplot.set_equal_aspect()
    figure = add_layer_slider(grid.build_figure(), layers, list(steps.values()), initial_layer, reset_zoom=True)
    return figure.update_xaxes(zeroline=False).update_yaxes(zeroline=False)


def add_layer_slider(
    figure: go.Figure,
    layers: Sequence[Any],
    updates: Sequence[dict[str, Any]],
    initial_layer: int,
    reset_zoom: bool = False,
) -> go.Figure:
    """Add a slider over `layers` to `figure`.

    Each step applies its entry of `updates`, which maps attribute names to one value for each of the first traces.
    """
    # A layout iterates over a set, whose order depends on the hash seed.
    axes = sorted(name for name in figure.layout if name.startswith(("xaxis", "yaxis"))) if reset_zoom else []
    layout_update = {f"{axis}.autorange": True for axis in axes}
    trace_indices = list(range(len(next(iter(updates[0].values())))))
    steps = [
        {"label": str(layer), "method": "update", "args": [update, layout_update, trace_indices]}
        for layer, update in zip(layers, updates, strict=True)
    ]
    slider = {
        "steps": steps,
        "active": list(layers).index(initial_layer),
        "currentvalue": {"prefix": "layer "},
        "pad": {"t": 65},
    }
    return figure.update_layout(sliders=[slider], height=figure.layout.height + 90)


def _align_signs(frame: pd.DataFrame) -> pd.DataFrame:
    """Flip each principal component, whose sign is arbitrary, to agree with that of the previous layer."""
    frame = frame.sort_values("layer", kind="stable", ignore_index=True)
    coordinates = frame[["pc1", "pc2"]].to_numpy(float, copy=True)
    for _, ensemble in iter_groups(frame, [*get_present_columns(frame, [*CASE_COLUMNS, "replicate"]), "term"]):
        indices_by_layer = [rows.index for _, rows in ensemble.groupby("layer")]
        for previous, current in itertools.pairwise(indices_by_layer):
            if len(previous) == len(current):
                coordinates[current] *= np.where((coordinates[previous] * coordinates[current]).sum(0) < 0, -1, 1)
    return frame.assign(pc1=coordinates[:, 0], pc2=coordinates[:, 1])


def _make_scale(relation: str, rows: pd.DataFrame, palette_index: int) -> ColourScale:
    labels = {float(code): str(label) for code, label in rows.groupby("code").label.first().items()}
    if rows.cyclic.all():
        return ColourScale.from_cycle(escape_text(relation), labels, int(rows.code.max()) + 1, palette_index)
    numbers = pd.to_numeric(rows.label, errors="coerce")
    # Labels such as "3.1" and "3.10" are one number, and must keep their own colours.
    if np.isfinite(numbers.astype(float)).all() and numbers.astype(float).nunique() == rows.label.nunique():
        return ColourScale.from_numbers(escape_text(relation), rows.label, palette_index)
    return ColourScale.from_names(escape_text(relation), labels, palette_index)


def _group_by_colour(rows: pd.DataFrame, scale: ColourScale) -> Iterator[tuple[str | None, str, pd.DataFrame]]:
    """Yield the legend entry, the colour and the rows of each trace."""
    is_numeric = scale.limits is not None and not rows.cyclic.all()
    coordinates = (pd.to_numeric(rows.label) if is_numeric else rows.code).astype(float)
    if scale.fits_legend:
        for coordinate, trace_rows in rows.groupby(coordinates):
            yield f"{scale.title}: {escape_text(trace_rows.label.iloc[0])}", scale.get_colour(coordinate), trace_rows
        return
    colours = coordinates.map({coordinate: scale.get_colour(coordinate) for coordinate in coordinates.unique()})
    for colour, trace_rows in rows.groupby(colours):
        yield None, colour, trace_rows


def _format_title(term: str, rows: pd.DataFrame) -> str:
    return f"{'activations' if term == 'whole' else term}, by {rows.relation.iloc[0]}"


def _wrap_prompt(prompt: str) -> str:
    return "<br>".join(map(escape_text, textwrap.wrap(prompt, 60, replace_whitespace=False)))
