"""The figures of `interact.fv`. Frames of several models, joined with `pd.concat`, are drawn side by side."""

import itertools

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interact.frames import (
    PAIR_COLUMNS,
    drop_repeated_cells,
    get_present_columns,
    get_varying_columns,
    iter_groups,
    reject_conflicting_rows,
    require_columns,
    validate_frame_arguments,
)
from interact.plot.grid import Grid, Subplot, WrappedLayout
from interact.plot.rows import LINE_COLUMNS, get_slider_layers, resolve_initial_layer, split_lines
from interact.plot.scales import make_colourbar
from interact.plot.scatter import add_layer_slider
from interact.plot.style import (
    DASH_PATTERNS,
    FOREGROUND_COLOUR,
    GREY,
    escape_text,
    get_colour,
    get_label,
    make_bar_marker,
    shorten_model_names,
)
from interact.validation import validate_choice

ACCURACY_STYLES = {
    "accuracy": ("steered", "#0072B2"),
    "unsteered": ("unsteered", "#999999"),
    "random": ("random vector", "#E69F00"),
    "few_shot": ("few-shot", "#009E73"),
}
FIT_TYPES = ("pooled", "per-task")
MAX_TASKS_PER_ROW = 4
MAX_SUBTITLE_LAYERS = 6


@validate_frame_arguments
def transfer(frame: pd.DataFrame, fits: str = "pooled") -> go.Figure:
    """Plot cosine against accuracy for all pairs of templates, whether or not their task passes the gate.

    Args:
        frame: The result of `fv.Study.transfer`.
        fits: The regression lines that are visible at first: "pooled" or "per-task".

    Returns:
        A scatter plot with buttons that switch between the two types of fit.
    """
    validate_choice("fits", fits, FIT_TYPES)
    frame = _merge_method_into_domain(frame)
    require_columns(
        frame,
        *PAIR_COLUMNS,
        "cosine",
        "accuracy",
        *get_present_columns(frame, ["in_headline"]),
        numeric=["cosine", "accuracy"],
    )
    frame = drop_repeated_cells(frame, ["cosine", "accuracy"])
    grid = Grid(frame, [""], "cosine between the source's and the target's vector", "accuracy", row_height=420)
    for subplot in grid:
        rows = subplot.select_rows(frame)
        for task, task_rows in rows.groupby("task", sort=False):
            _draw_pairs(subplot, task_rows, task)
            _draw_fit(subplot, task_rows, escape_text(task), get_colour(task), "per-task")
        _draw_fit(subplot, rows, "pooled", FOREGROUND_COLOUR, "pooled")
        if "in_headline" in rows and rows.in_headline.nunique() > 1:
            _draw_fit(subplot, rows[rows.in_headline.astype(bool)], "past the gate", GREY, "pooled")
    figure = grid.build_figure(_format_subtitle(frame, _format_layers(frame)), margin_t=100)
    figure.update_yaxes(range=[-0.04, 1.04])
    buttons = []
    for fit_type in FIT_TYPES:
        visible = [trace.meta in (None, fit_type) for trace in figure.data]
        buttons.append({"label": f"{fit_type} fit", "method": "restyle", "args": [{"visible": visible}]})
    for trace in figure.data:
        trace.visible = trace.meta in (None, fits)
    menu = {
        "type": "buttons",
        "direction": "right",
        "x": 0,
        "xanchor": "left",
        "y": 1,
        "yanchor": "bottom",
        "pad": {"b": 25},
    }
    return figure.update_layout(updatemenus=[menu | {"buttons": buttons, "active": FIT_TYPES.index(fits)}])


@validate_frame_arguments
def iid(frame: pd.DataFrame) -> go.Figure:
    """Plot each vector's accuracy in the template that it was extracted from.

    Args:
        frame: The result of `fv.Study.iid`.

    Returns:
        A bar chart for each task, with bars for the unsteered model, a random vector and few-shot prompts.
    """
    frame = _merge_method_into_domain(frame)
    require_columns(frame, "task", "template", "layer", numeric=list(ACCURACY_STYLES))
    reject_conflicting_rows(frame, ["task", "template"], list(ACCURACY_STYLES))
    grid = Grid(
        frame,
        [""],
        "",
        "accuracy",
        row_height=200,
        row_facet_columns=["domain", "task"],
        wrapping=WrappedLayout(700, 65),
    )
    for subplot in grid:
        rows = subplot.select_rows(frame).drop_duplicates("template")
        tick_labels = [f"{escape_text(row.template)}<br>layer {row.layer}" for row in rows.itertuples()]
        for column, (name, bar_colour) in ACCURACY_STYLES.items():
            hover_template = f"%{{x}}: %{{y:.2f}}<extra>{name}</extra>"
            subplot.add_trace(
                go.Bar(x=tick_labels, y=rows[column], marker=make_bar_marker(bar_colour), hovertemplate=hover_template),
                name,
            )
    figure = grid.build_figure(_format_subtitle(frame, "each vector at its own layer"), bargroupgap=0.15)
    return figure.update_yaxes(range=[-0.04, 1.04], zeroline=False)


@validate_frame_arguments
def transfer_map(frame: pd.DataFrame, value: str = "accuracy", layer: int | None = None) -> go.Figure:
    """Plot a heatmap of source × target templates.

    Args:
        frame: The result of `fv.Study.transfer`.
        value: The column to show.
        layer: The slider's initial layer. By default, the one with the largest mean of `value`.

    Returns:
        A figure with a panel per task and a layer slider.
    """
    frame = _merge_method_into_domain(frame)
    require_columns(frame, *PAIR_COLUMNS, numeric=[value])
    reject_conflicting_rows(frame, PAIR_COLUMNS, [value])
    layers, initial_candidates = get_slider_layers(frame)
    best_layer = frame.groupby("layer")[value].mean().loc[initial_candidates].idxmax()
    initial_layer = resolve_initial_layer(layers, layer, int(best_layer))
    if frame.task.nunique() > MAX_TASKS_PER_ROW:
        panels = {"": frame}
        row_facet_columns = ["domain", "task"]
    else:
        panels = _split_by_task(frame)
        row_facet_columns = ["domain"]
    grid = Grid(frame, list(panels), "target", "source", row_height=340, row_facet_columns=row_facet_columns)
    hover_template = f"%{{y}} → %{{x}}<br>{escape_text(value)} %{{z:.2f}}<extra></extra>"
    subplot_matrices = []
    for subplot, rows in grid.iter_nonempty(panels):
        templates = list(dict.fromkeys([*rows.source, *rows.target]))
        matrices = {
            step_layer: _pivot_transfer_matrix(rows[rows.layer == step_layer], value, templates)
            for step_layer in layers
        }
        names = list(map(escape_text, templates))
        heatmap = go.Heatmap(x=names, y=names, z=matrices[initial_layer], coloraxis="coloraxis", hoverongaps=False)
        subplot.add_trace(heatmap.update(hovertemplate=hover_template))
        subplot_matrices.append(matrices)
    colour_axis = {
        "colorscale": "Viridis",
        "cmin": min(0, frame[value].min()),
        "cmax": 1,
        "colorbar": make_colourbar(escape_text(value)),
    }
    figure = grid.build_figure(_format_subtitle(frame), coloraxis=colour_axis)
    figure.update_xaxes(showgrid=False, tickangle=-35)
    figure.update_yaxes(showgrid=False, autorange="reversed")
    steps = [{"z": [matrices[step_layer] for matrices in subplot_matrices]} for step_layer in layers]
    return add_layer_slider(figure, layers, steps, initial_layer).update_layout(sliders=[{"pad": {"t": 85}}])


@validate_frame_arguments
def alignment(frame: pd.DataFrame) -> go.Figure:
    """Plot the cosine between the templates' vectors by layer.

    Args:
        frame: The result of `fv.Study.alignment`. Each value of an `extraction` column, as in concatenated frames of
            shared and distinct inputs, gets its own line.

    Returns:
        A figure with a line per task, in a band for the central 80% of the pairs.
    """
    extraction_columns = get_present_columns(frame, ["extraction"])
    frame = _merge_method_into_domain(frame)
    require_columns(frame, "task", "layer", *extraction_columns, numeric=["cosine"])
    reject_conflicting_rows(frame, [*PAIR_COLUMNS, *extraction_columns], ["cosine"])
    grid = Grid(frame, [""], "layer", "cosine between templates")
    for subplot in grid:
        for task, task_rows in subplot.select_rows(frame).groupby("task", sort=False):
            for (key, rows), dash in zip(iter_groups(task_rows, extraction_columns), itertools.cycle(DASH_PATTERNS)):
                name = ", ".join(map(escape_text, [task, *key.values()]))
                subplot.draw_curve(rows, "layer", "cosine", name, get_colour(task), dash, show_band=dash == "solid")
    return grid.build_figure(_format_subtitle(frame))


@validate_frame_arguments
def patching(frame: pd.DataFrame) -> go.Figure:
    """Plot the accuracy after patching by layer.

    Args:
        frame: The result of `fv.Study.patching`.

    Returns:
        A figure with a panel per task, a band for the central 80% of the pairs, and the baselines.
    """
    require_columns(frame, "task", "layer", numeric=list(ACCURACY_STYLES))
    reject_conflicting_rows(frame, PAIR_COLUMNS, list(ACCURACY_STYLES))
    panels = _split_by_task(frame)
    grid = Grid(frame, list(panels), "layer", "accuracy")
    for subplot, rows in grid.iter_nonempty(panels):
        subplot.draw_curve(rows, "layer", "accuracy", escape_text(subplot.panel), get_colour(subplot.panel))
        subplot.draw_curve(rows, "layer", "random", "random vector", "#999999", show_band=False)
        subplot.draw_reference_line(rows, "layer", rows.few_shot.mean(), "few-shot", "dash")
        subplot.draw_reference_line(rows, "layer", rows.unsteered.mean(), "unpatched", "dot")
    return grid.build_figure(_format_subtitle(frame)).update_yaxes(range=[-0.02, 1.02])


@validate_frame_arguments
def lens(frame: pd.DataFrame, value: str = "top10") -> go.Figure:
    """Plot the logit lens by layer.

    Args:
        frame: The result of `Study.lens` or `fv.Study.lens`.
        value: "top10" for the top-10 accuracy, or "rank" for the answer's rank.

    Returns:
        A figure with a line per term for `Study.lens`, or with a panel per task for `fv.Study.lens`.
    """
    validate_choice("value", value, ["top10", "rank"])
    if "task" in frame:
        figure = _plot_task_lens(frame, value)
    else:
        require_columns(frame, "layer", "term", "label", numeric=[value])
        reject_conflicting_rows(frame, ["layer", *LINE_COLUMNS], [value])
        if frame[value].isna().all():
            raise ValueError("No class of these terms has one answer, so there is no rank. Read the column `tokens`.")
        grid = Grid(frame, [""], "layer", get_label(value))
        for subplot in grid:
            for line in split_lines(subplot.select_rows(frame)):
                subplot.draw_curve(line.rows, "layer", value, line.name, line.colour, line.dash)
        figure = grid.build_figure()
    return (
        figure.update_yaxes(type="log", autorange="reversed")
        if value == "rank"
        else figure.update_yaxes(range=[-0.02, 1.02])
    )


def _plot_task_lens(frame: pd.DataFrame, value: str) -> go.Figure:
    """Plot the column `value` of a frame from `fv.Study.lens`, averaged over the templates."""
    require_columns(frame, "task", "template", "layer", "method", numeric=[value, f"steered_{value}"])
    reject_conflicting_rows(frame, ["task", "template", "layer", "method"], [value, f"steered_{value}"])
    panels = _split_by_task(frame)
    grid = Grid(
        frame, list(panels), "layer", get_label(value), row_height=240, wrapping=WrappedLayout(260, 95, max_columns=4)
    )
    for subplot, rows in grid.iter_nonempty(panels):
        subplot.draw_curve(rows, "layer", value, "unsteered", GREY, show_band=False)
        if value == "top10":
            subplot.draw_curve(rows, "layer", "chance_top10", "another input's answer", GREY, "dot", show_band=False)
        for method, method_rows in rows.groupby("method", sort=False):
            name = f"steered, {escape_text(method)}"
            subplot.draw_curve(method_rows, "layer", f"steered_{value}", name, get_colour(name), show_band=False)
    return grid.build_figure(_format_subtitle(frame))


def _merge_method_into_domain(frame: pd.DataFrame) -> pd.DataFrame:
    """Append `method` to `domain` if `frame` has several methods, so that each gets a row of subplots."""
    if not get_varying_columns(frame, ["method"]):
        return frame
    return frame.assign(domain=frame.domain.astype(str) + ", " + frame.method if "domain" in frame else frame.method)


def _format_subtitle(frame: pd.DataFrame, *details: str) -> str:
    """Join the model's name and `details`. Omit the name if there are several models, which have column titles."""
    models = shorten_model_names(list(frame.model.unique())) if "model" in frame else []
    return ", ".join([*map(escape_text, models if len(models) == 1 else []), *details])


def _format_layers(frame: pd.DataFrame) -> str:
    layers = sorted(frame.layer.unique())
    if len(layers) > MAX_SUBTITLE_LAYERS:
        return f"{len(layers)} layers from {layers[0]} to {layers[-1]}"
    return ("layer " if len(layers) == 1 else "layers ") + ", ".join(map(str, layers))


def _split_by_task(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return dict(list(frame.groupby("task", sort=False)))


def _pivot_transfer_matrix(rows: pd.DataFrame, value: str, templates: list[str]) -> list[list[float]]:
    table = rows.groupby(["source", "target"])[value].mean().unstack()
    return table.reindex(index=templates, columns=templates).round(3).to_numpy(float).tolist()


def _draw_pairs(subplot: Subplot, rows: pd.DataFrame, task: str) -> None:
    fails_gate = "passes_gate" in rows and not rows.passes_gate.all()
    pair_labels = [
        f"{escape_text(pair.source)} → {escape_text(pair.target)}, layer {pair.layer}" for pair in rows.itertuples()
    ]
    marker = {"color": get_colour(task), "size": 6, "opacity": 0.55, "symbol": "x" if fails_gate else "circle"}
    hover_template = "%{text}<br>cosine %{x:.2f}, accuracy %{y:.2f}"
    points = go.Scatter(
        x=rows.cosine, y=rows.accuracy, text=pair_labels, mode="markers", marker=marker, hovertemplate=hover_template
    )
    subplot.add_trace(points, f"{escape_text(task)} (fails the gate)" if fails_gate else escape_text(task))


def _draw_fit(subplot: Subplot, rows: pd.DataFrame, name: str, line_colour: str, fit_type: str) -> None:
    if rows.cosine.nunique() < 2:
        return
    x_range = np.array([rows.cosine.min(), rows.cosine.max()])
    fitted_y = np.polyval(np.polyfit(rows.cosine, rows.accuracy, 1), x_range)
    is_constant = rows.accuracy.nunique() < 2
    correlation_label = "no r, constant" if is_constant else f"r = {rows.cosine.corr(rows.accuracy):.2f}"
    line = go.Scatter(
        x=x_range, y=fitted_y, mode="lines", line={"color": line_colour, "width": 3}, meta=fit_type, hoverinfo="name"
    )
    domain_prefix = f"{escape_text(subplot.facets['domain'])}, " if "domain" in subplot.facets else ""
    subplot.add_trace(line, f"{domain_prefix}{name}: {correlation_label}")
