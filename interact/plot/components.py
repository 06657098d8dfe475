"""Figures of the components that write a term, and of its relations, with a panel per term, layer and position."""

import html

import pandas as pd
import plotly.graph_objects as go

from interact.frames import (
    get_empty_reasons,
    get_varying_columns,
    iter_groups,
    reject_conflicting_rows,
    require_columns,
    validate_frame_arguments,
)
from interact.plot.curves import draw_scores, set_score_range, validate_scores
from interact.plot.grid import SECONDARY_LEGEND, Grid, WrappedLayout
from interact.plot.rows import format_conditions, has_one_layer_per_case
from interact.plot.style import FOREGROUND_COLOUR, escape_text, get_colour, get_label, make_bar_marker
from interact.validation import validate_minimum

BAR_LAYOUT = WrappedLayout(panel_width_pixels=400, row_gap_pixels=90, column_gap_pixels=150)
"""The column gap holds the bars' labels."""


@validate_frame_arguments
def attribution(frame: pd.DataFrame, top: int = 12) -> go.Figure:
    """Plot the components with the largest shares of a term.

    Args:
        frame: The result of `Study.attribute`.
        top: The number of components in each panel.

    Returns:
        A bar chart for each term, layer and position, with a last bar for the sum of all other components.
    """
    validate_minimum("top", top, 1)
    _validate_shares(frame)
    panels = _split_panels(frame)
    grid = Grid(
        frame, list(panels), "share of the term", "", share_y=False, row_height=26 * top + 40, wrapping=BAR_LAYOUT
    )
    for subplot, rows in grid.iter_nonempty(panels):
        if "kind" in rows and {"mlp", "neuron"} <= set(rows.kind):
            raise ValueError(
                "The frame has both MLPs and their neurons, which would count twice. Plot them separately."
            )
        shares = rows.groupby("component").share.mean()
        top_shares = shares[shares.abs().nlargest(top).index].sort_values(ascending=False)
        remainder = pd.Series({"all others": shares.sum() - top_shares.sum()})
        bar_lengths = pd.concat([top_shares, remainder]).iloc[::-1]
        colours = ["#BBBBBB"] + [get_colour(rows.term.iloc[0])] * len(top_shares)
        hover_template = "%{y}: %{x:.3f}<extra></extra>"
        subplot.add_trace(
            go.Bar(
                x=bar_lengths,
                y=bar_lengths.index.map(escape_text),
                orientation="h",
                marker=make_bar_marker(colours),
                hovertemplate=hover_template,
            )
        )
    return grid.build_figure().update_yaxes(automargin=True, ticklabelstandoff=5)


@validate_frame_arguments
def neurons(frame: pd.DataFrame, top: int = 200) -> go.Figure:
    """Plot share against cluster fraction for the neurons with the largest shares.

    Args:
        frame: The result of `Study.attribute` with `by="neuron"`.
        top: The number of neurons in each panel.

    Returns:
        A scatter plot for each term, layer and position, coloured by each neuron's main frequency.
    """
    validate_minimum("top", top, 1)
    require_columns(frame, "kind", numeric=["cluster_fraction"])
    frame = frame[frame.kind == "neuron"]
    _validate_shares(frame)
    panels = _split_panels(frame)
    grid = Grid(frame, list(panels), "share of the term", "the neuron's cluster fraction", share_y=False)
    hover_template = "%{text}<br>share %{x:.4f}<br>cluster fraction %{y:.2f}<extra></extra>"
    for subplot, rows in grid.iter_nonempty(panels):
        means = rows.groupby("component")[["share", "cluster_fraction"]].mean().nlargest(top, "share")
        for frequency, frequency_rows in means.groupby(_find_main_frequencies(rows, means.index), dropna=False):
            name = "neuron" if pd.isna(frequency) else f"frequency {frequency:.0f}"
            points = go.Scatter(
                x=frequency_rows.share,
                y=frequency_rows.cluster_fraction,
                text=frequency_rows.index.map(escape_text),
                mode="markers",
                marker_color=get_colour(name),
                hovertemplate=hover_template,
            )
            subplot.add_trace(points, name)
    return grid.build_figure().update_yaxes(range=[-0.02, 1.02])


@validate_frame_arguments
def knockout(frame: pd.DataFrame, score: str = "top1") -> go.Figure:
    """Plot a score after removing a term from the top k components, and from k random ones.

    Args:
        frame: The result of `Study.knockout`.
        score: The column to plot against k.

    Returns:
        A figure with a panel per term, layer and position.
    """
    require_columns(frame, "term", "k", "control")
    validate_scores(frame, "k", score)
    panels = _split_panels(frame)
    grid = Grid(frame, list(panels), get_label("k"), get_label(score))
    for subplot, rows in grid.iter_nonempty(panels):
        draw_scores(subplot, rows, "k", score)
    return set_score_range(grid.build_figure(), score).update_xaxes(tickvals=sorted(frame.k.unique()))


@validate_frame_arguments
def relations(frame: pd.DataFrame, top: int = 8) -> go.Figure:
    """Plot the cluster fractions of the best relations.

    Args:
        frame: The result of `Study.relations`.
        top: The number of relations in each panel.

    Returns:
        A bar chart for each term, layer and position. Each bar is split by frequency, and has a mark at its null value.
    """
    validate_minimum("top", top, 1)
    require_columns(frame, "layer", "term", "relation", numeric=["cluster_fraction", "cluster_null", "frequency_1"])
    reject_conflicting_rows(frame, ["layer", "component", "at", "term", "relation"], ["cluster_fraction"])
    panels = _split_panels(frame, split_columns=("component", "at"))
    grid = Grid(
        frame, list(panels), "cluster fraction", "", share_y=False, row_height=30 * top + 40, wrapping=BAR_LAYOUT
    )
    grid.explain_empty_values(get_empty_reasons(frame, ["cluster_fraction"]))
    null_marker = {
        "symbol": "line-ns",
        "size": 16,
        "line": {"width": 2, "color": "#999999"},
        "color": FOREGROUND_COLOUR,
    }
    for subplot, subplot_rows in grid.iter_nonempty(panels):
        rows = (
            subplot_rows.dropna(subset="cluster_fraction")
            .drop_duplicates("relation")
            .nlargest(top, "cluster_fraction")
            .iloc[::-1]
        )
        names = rows.relation.map(escape_text)
        for column in rows.filter(like="frequency_").dropna(axis=1, how="all"):
            name = get_label(column)
            hover_template = f"%{{y}}: %{{customdata:.3f}} in all<br>{name}: %{{x:.3f}}<extra></extra>"
            lengths = rows[column] * rows.cluster_fraction
            bars = go.Bar(
                x=lengths, y=names, orientation="h", marker_color=get_colour(name), hovertemplate=hover_template
            )
            subplot.add_trace(bars.update(customdata=rows.cluster_fraction), name)
        hover_template = "%{x:.3f}<extra>what noise scores</extra>"
        nulls = go.Scatter(
            x=rows.cluster_null,
            y=names,
            mode="markers",
            marker=null_marker,
            hovertemplate=hover_template,
            legend=SECONDARY_LEGEND,
        )
        subplot.add_trace(nulls, "what noise scores")
        totals = rows.cluster_fraction.map(" {:.2f}".format)
        label_x = rows[["cluster_fraction", "cluster_null"]].max(axis=1)
        style = {"mode": "text", "textposition": "middle right", "hoverinfo": "skip", "cliponaxis": False}
        subplot.add_trace(go.Scatter(x=label_x, y=names, text=totals, **style))
    figure = grid.build_figure(barmode="stack", legend_traceorder="normal")
    return figure.update_xaxes(range=[0, 1.12]).update_yaxes(automargin=True, ticklabelstandoff=5)


def _validate_shares(frame: pd.DataFrame) -> None:
    require_columns(frame, "layer", "term", "component", numeric=["share"])
    reject_conflicting_rows(frame, ["layer", "at", "term", "component"], ["share"])


def _split_panels(frame: pd.DataFrame, split_columns: tuple[str, ...] = ("at",)) -> dict[str, pd.DataFrame]:
    panels = {}
    layer_columns = [] if has_one_layer_per_case(frame, "term") else ["layer"]
    for key, rows in iter_groups(
        frame, ["term", *layer_columns, *get_varying_columns(frame, split_columns)], sort=True
    ):
        term = key.pop("term")
        title = f"{term} at layer {key.pop('layer')}" if layer_columns else term
        panels[", ".join([title, *map(html.unescape, format_conditions(key))])] = rows
    return panels


def _find_main_frequencies(rows: pd.DataFrame, components: pd.Index) -> pd.Series:
    """Return the most common frequency over the replicates for each of `components`, or NaN if there is no cycle."""
    if "frequency" not in rows:
        return pd.Series(float("nan"), index=components)
    selected_rows = rows[rows.component.isin(components)]
    return selected_rows.groupby("component").frequency.agg(lambda frequencies: frequencies.mode().min())
