"""Figures of how far steering shifts the answer."""

import html

import pandas as pd
import plotly.graph_objects as go

from interact.frames import get_empty_reasons, reject_conflicting_rows, require_columns, validate_frame_arguments
from interact.plot.grid import Grid
from interact.plot.rows import LINE_COLUMNS, has_one_layer_per_case, split_lines
from interact.plot.scales import MAX_LEGEND_ENTRIES, ColourScale, make_colourbar
from interact.plot.style import escape_text, get_label


@validate_frame_arguments
def steering(frame: pd.DataFrame, x: str = "layer", *, windows: pd.DataFrame | None = None) -> go.Figure:
    """Plot the median Δm₃ by layer (figures 4ab and 5c) or by steering strength (figure 11).

    Args:
        frame: The result of `Study.steer`. For a per-prompt frame, the median is over the prompts of all replicates,
            as in the paper.
        x: The column for the x axis: "layer" or "alpha".
        windows: A frame from `interact.windows`, drawn as grey bands. It requires `x="layer"`.

    Returns:
        A figure with a panel per term and condition, and a line per δ.
    """
    if windows is not None and x != "layer":
        raise ValueError(f"windows are ranges of layers, so they cannot be drawn with x={x!r}.")
    is_per_prompt = "delta_m3" in frame
    shift_column = "delta_m3" if is_per_prompt else "median_delta_m3"
    require_columns(frame, x, "layer", "term", "delta", "chance", shift_column, numeric=[shift_column])
    reject_conflicting_rows(frame, [x, "layer", *LINE_COLUMNS], [shift_column])
    panels = _split_panels(frame, x)
    grid = Grid(frame, list(panels), get_label(x), get_label("median_delta_m3"))
    delta_labels = {float(delta): str(delta) for delta in sorted(frame.delta.unique())}
    if len(delta_labels) > MAX_LEGEND_ENTRIES:
        grid.scales.append(ColourScale.from_numbers("δ", frame.delta))
    for subplot, subplot_rows in grid.iter_nonempty(panels):
        for delta, rows in subplot_rows.groupby("delta"):
            period = round(1 / rows.chance.iloc[0])
            if is_per_prompt:
                rows = rows.groupby(x, as_index=False).agg(median_delta_m3=("delta_m3", "median"))
            name = f"δ = {delta}"
            if grid.scales:
                colour = grid.scales[0].get_colour(delta)
                subplot.draw_curve(rows, x, "median_delta_m3", name, colour, show_band=False, legend_entry="steered")
            else:
                colour = ColourScale.from_cycle("δ", delta_labels, period).get_colour(delta % period)
                subplot.draw_curve(rows, x, "median_delta_m3", name, colour)
    grid.shade_windows(windows)
    return grid.build_figure()


@validate_frame_arguments
def steering_map(frame: pd.DataFrame) -> go.Figure:
    """Plot a heatmap of the normalised median Δm₃ (equation 42) by layer and δ (figures 16, 17 and 22).

    Args:
        frame: The result of `Study.steer`. Replicates are averaged.

    Returns:
        A figure with a panel per term and condition.
    """
    shift_column = "normalized_delta_m3"
    require_columns(frame, "layer", "delta", numeric=[shift_column])
    reject_conflicting_rows(frame, ["layer", *LINE_COLUMNS], [shift_column])
    panels = _split_panels(frame, "layer")
    grid = Grid(frame, list(panels), "layer", "δ", row_height=230)
    grid.explain_empty_values(get_empty_reasons(frame, [shift_column]))
    for subplot, rows in grid.iter_nonempty(panels):
        table = rows.pivot_table(shift_column, "delta", "layer", dropna=False)
        hover_template = f"layer %{{x}}<br>δ = %{{y}}<br>%{{z:.3f}}<extra>{escape_text(subplot.panel)}</extra>"
        subplot.add_trace(
            go.Heatmap(x=table.columns, y=table.index, z=table, coloraxis="coloraxis", hovertemplate=hover_template)
        )
    colour_axis = {
        "colorscale": "RdBu_r",
        "cmin": -1,
        "cmax": 1,
        "colorbar": make_colourbar(get_label(shift_column)) | {"x": 1.03},
    }
    return grid.build_figure(coloraxis=colour_axis).update_yaxes(dtick=1, showgrid=False, zeroline=False)


def _split_panels(frame: pd.DataFrame, x: str) -> dict[str, pd.DataFrame]:
    """Split `frame` by term and condition, and also by layer unless `x` is the layer."""
    panels = {html.unescape(line.name): line.rows for line in split_lines(frame, ignored_columns=["delta", x])}
    if x == "layer" or has_one_layer_per_case(frame, "term"):
        return panels
    return {
        f"{name}, layer {layer}": layer_rows
        for name, rows in panels.items()
        for layer, layer_rows in rows.groupby("layer")
    }
