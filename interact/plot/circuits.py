"""The graph of a trace: which component writes which term at which token, and which component reads it."""

import re
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interact.frames import get_varying_columns, reject_conflicting_rows, require_columns, validate_frame_arguments
from interact.plot.grid import Grid, Subplot, WrappedLayout
from interact.plot.style import FOREGROUND_COLOUR, GREY, apply_opacity, escape_text, get_colour, get_label
from interact.plot.tokens import make_token_ticks
from interact.validation import validate_minimum

NODE_COLUMNS = ["component", "at"]
LOGITS = "logits"
EDGE_DASHES = {"value": "solid", "query": "dash", "key": "dot"}
"""Edges into an MLP or the logits are solid too."""
EMPTY_COLUMN_WIDTH = 0.4
"""The width of a token's column without nodes, in units of one node."""
EMPTY_ROW_HEIGHT = 0.3
COLUMN_PIXELS = 84
ROW_PIXELS = 60
MAX_HEIGHT_PIXELS = 850
MAX_MARKER_PIXELS = 34
NODE_LABEL_FONT = {"size": 13, "shadow": ", ".join(3 * ["0 0 3px white"])}


@validate_frame_arguments
def circuit(frame: pd.DataFrame, top: int = 20, edges: int = 24) -> go.Figure:
    """Plot the largest components of a trace at their tokens, and the largest edges between them.

    Args:
        frame: The result of `Study.trace`. Replicates are averaged, and the tokens are those of the first prompt.
        top: The number of components to draw.
        edges: The maximum number of edges to draw, if the frame has edges.

    Returns:
        A figure in which a node's area is the sum of its terms' absolute effects, exact where those were verified. Its
        colour is that of its largest term. A hollow node works against the answer.
    """
    validate_minimum("top", top, 1)
    validate_minimum("edges", edges, 0)
    columns = ["replicate", "layer", *NODE_COLUMNS, "term", "score", "token_index", "token_text"]
    require_columns(frame, *columns, numeric=["estimate", "effect"])
    frame = frame.assign(at=frame["at"].astype(str)).reset_index(drop=True)
    reject_conflicting_rows(frame[frame.estimate.notna()], [*NODE_COLUMNS, "term"], ["estimate"])
    if get_varying_columns(frame, ["score"]):
        raise ValueError(f"The frame has the scores {frame.score.unique().tolist()}. Draw one at a time.")
    grid = Grid(frame, [""], "", "layer", share_y=False, row_height=700, wrapping=WrappedLayout(900, 110))
    width, height = np.max([_draw_circuit(subplot, subplot.select_rows(frame), top, edges) for subplot in grid], axis=0)
    row_count, column_count = np.max([(subplot.row, subplot.col) for subplot in grid], axis=0)
    figure = grid.build_figure(legend_itemsizing="constant", legend_tracegroupgap=0)
    return figure.update_layout(
        width=300 + column_count * max(420, COLUMN_PIXELS * width),
        height=row_count * (150 + min(MAX_HEIGHT_PIXELS, ROW_PIXELS * height)),
    )


def _draw_circuit(subplot: Subplot, frame: pd.DataFrame, top: int, edge_count: int) -> tuple[float, float]:
    """Draw the `top` nodes and up to `edge_count` edges. Return the width and the height, in units of one node."""
    tick_labels = make_token_ticks(frame["at"], frame.token_index, frame.token_text, frame.replicate)
    frame = frame[frame.component != "embedding"]  # the tick labels represent the embedding
    estimates = _average_replicates(
        frame.assign(best_estimate=frame.effect.fillna(frame.estimate)), [*NODE_COLUMNS, "term"], "best_estimate"
    )
    nodes = _aggregate_terms(estimates, NODE_COLUMNS).nlargest(top, "size")
    if nodes.empty:
        raise ValueError("The frame has no head or MLP with an estimate other than zero.")
    nodes["layer"] = nodes.component.map(frame.groupby("component").layer.first())
    heights = pd.Series(np.where(np.isin(range(frame.layer.max() + 1), nodes.layer), 1, EMPTY_ROW_HEIGHT))
    layer_y = heights.cumsum() - heights / 2
    height = heights.sum() + 1.1
    # A layer's MLP runs after its heads, so it is drawn above them.
    nodes["y"] = nodes.layer.map(layer_y) + 0.25 * nodes.component.str.endswith("MLP")
    widths = _assign_x_coordinates(nodes, list(tick_labels))
    centres = (widths.cumsum() - widths / 2).tolist()
    width = widths.sum()
    for centre, column_width in zip(centres, widths, strict=True):
        if column_width > EMPTY_COLUMN_WIDTH:
            subplot.draw_rectangle(centre - column_width / 2 + 0.06, centre + column_width / 2 - 0.06, opacity=0.04)
    logits_node = {"component": LOGITS, "at": list(tick_labels)[-1], "x": centres[-1], "y": height - 0.45}
    if "edge_estimate" in frame and frame.edge_estimate.notna().any():
        _draw_edges(subplot, frame, pd.concat([nodes, pd.DataFrame([logits_node])]), list(tick_labels), edge_count)
        marker_style = {"symbol": "square", "size": 12, "color": FOREGROUND_COLOUR}
        point = {"x": [logits_node["x"]], "y": [logits_node["y"]], "text": [LOGITS], "textposition": "top center"}
        subplot.add_trace(
            go.Scatter(mode="markers+text", marker=marker_style, hoverinfo="skip", cliponaxis=False, **point)
        )
    _draw_nodes(subplot, frame, nodes, estimates)

    axes = {"row": subplot.row, "col": subplot.col}
    used_layer_y = layer_y[heights == 1]
    figure = subplot.grid.figure
    figure.update_xaxes(tickvals=centres, ticktext=list(tick_labels.values()), tickangle=-45, range=[0, width], **axes)
    figure.update_xaxes(zeroline=False, showgrid=False, **axes)
    figure.update_yaxes(
        tickvals=used_layer_y, ticktext=used_layer_y.index, range=[0, height], zeroline=False, showgrid=False, **axes
    )
    return width, height


def _average_replicates(frame: pd.DataFrame, keys: list[str], column: str) -> pd.DataFrame:
    """Average `column` over the replicates for each value of `keys`. A replicate without a row counts as zero."""
    sums = frame.dropna(subset=column).groupby(keys)[column].sum()
    return (sums / frame.replicate.nunique()).rename("value").reset_index()


def _aggregate_terms(term_values: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Aggregate `term_values` by `keys` into the sum, the sum of absolute values and the name of the largest term."""
    sorted_values = (
        term_values.assign(size=term_values.value.abs()).query("size > 0").sort_values("size", ascending=False)
    )
    return sorted_values.groupby(keys, as_index=False).agg(
        total=("value", "sum"), size=("size", "sum"), term=("term", "first")
    )


def _assign_x_coordinates(nodes: pd.DataFrame, positions: list[str]) -> pd.Series:
    """Set `nodes["x"]`, in ascending order of `total` within each token and layer. Return each token's column width."""
    node_groups = nodes.sort_values("total").groupby(["at", "layer"])
    group_sizes = node_groups.component.transform("size")
    widths = group_sizes.groupby(nodes["at"]).max().reindex(positions).add(0.5).fillna(EMPTY_COLUMN_WIDTH)
    centres = widths.cumsum() - widths / 2
    nodes["x"] = nodes["at"].map(centres) + node_groups.cumcount() - (group_sizes - 1) / 2 - 0.15
    return widths


def _draw_nodes(subplot: Subplot, frame: pd.DataFrame, nodes: pd.DataFrame, estimates: pd.DataFrame) -> None:
    means = frame.groupby([*NODE_COLUMNS, "term"])[["estimate", "effect"]].mean()
    estimates_by_node = estimates.sort_values("value", key=abs, ascending=False).groupby(NODE_COLUMNS)

    def format_hover_text(node: Any) -> str:
        lines = [
            f"<b>{escape_text(node.component)} at {escape_text(node.at)}</b>",
            f"{get_label(frame.score.iloc[0])} without",
        ]
        for row in estimates_by_node.get_group((node.component, node.at)).head(4).itertuples():
            estimate, effect = means.loc[node.component, node.at, row.term]
            lines.append(
                f"{escape_text(row.term)}: {estimate:+.3f}" + ("" if np.isnan(effect) else f" (exact {effect:+.3f})")
            )
        return "<br>".join(lines)

    nodes = nodes.assign(diameter=np.maximum(8, MAX_MARKER_PIXELS * np.sqrt(nodes["size"] / nodes["size"].max())))
    for term, term_nodes in nodes.groupby("term", sort=False):
        term_colour = get_colour(term)
        subplot.add_trace(go.Scatter(x=[None], y=[None], mode="markers", marker_color=term_colour), escape_text(term))
        fill_colours = ["white" if total > 0 else term_colour for total in term_nodes.total]
        marker = {
            "size": term_nodes.diameter,
            "color": fill_colours,
            "opacity": 1,
            "line": {"color": term_colour, "width": 3},
        }
        names = [re.sub(r"L(\d+)\.MLP", r"MLP \1", re.sub(r"L(\d+)\.H", r"\1.", name)) for name in term_nodes.component]
        label_options = {
            "text": list(map(escape_text, names)),
            "textposition": "middle right",
            "textfont": NODE_LABEL_FONT,
        }
        hover_options = {"hovertext": list(map(format_hover_text, term_nodes.itertuples())), "hoverinfo": "text"}
        subplot.add_trace(
            go.Scatter(
                x=term_nodes.x,
                y=term_nodes.y,
                mode="markers+text",
                marker=marker,
                legendgroup=escape_text(term),
                **label_options,
                **hover_options,
            )
        )
    if (nodes.total > 0).any():
        hollow_marker = {"color": "white", "size": 10, "line": {"color": GREY, "width": 2}}
        subplot.add_trace(
            go.Scatter(x=[None], y=[None], mode="markers", marker=hollow_marker, legendrank=1500),
            "works against the answer",
        )


def _draw_edges(
    subplot: Subplot, frame: pd.DataFrame, nodes: pd.DataFrame, positions: list[str], edge_count: int
) -> None:
    keys = [*NODE_COLUMNS, "reader", "reads"]
    estimates = _average_replicates(frame, [*keys, "term"], "edge_estimate")
    edges = _aggregate_terms(estimates, keys).merge(nodes[[*NODE_COLUMNS, "x", "y"]])
    edges = edges.sort_values("total", key=abs, ascending=False)
    edges_with_targets = ((edge, _find_target_node(edge, nodes, positions)) for edge in edges.itertuples())
    visible_edges = [(edge, target) for edge, target in edges_with_targets if target is not None][:edge_count]
    for edge, target in reversed(visible_edges):
        strength = abs(edge.total / visible_edges[0][0].total) ** 0.7
        x, y = _compute_edge_path(edge.x, edge.y, target.x, target.y)
        line = {"color": apply_opacity(get_colour(edge.term), 0.35 + 0.4 * strength), "width": 1 + 6 * strength}
        reader = escape_text(edge.reader) + (f"'s {edge.reads}" if edge.reads in EDGE_DASHES else "")
        hover_text = f"{escape_text(edge.component)} → {reader}<br>mostly {escape_text(edge.term)}: {edge.total:+.3f}"
        style = {
            "line": line | {"dash": EDGE_DASHES.get(edge.reads, "solid")},
            "hovertext": hover_text,
            "hoverinfo": "text",
        }
        subplot.add_trace(go.Scatter(x=x, y=y, mode="lines", legendgroup=escape_text(edge.term), **style))
    for reads in (reads for reads in EDGE_DASHES if any(edge.reads == reads for edge, _ in visible_edges)):
        line = {"color": GREY, "dash": EDGE_DASHES[reads], "width": 2}
        subplot.add_trace(
            go.Scatter(x=[None], y=[None], mode="lines", line=line, legendrank=2000), f"read as a {reads}"
        )


def _find_target_node(edge: Any, nodes: pd.DataFrame, positions: list[str]) -> pd.Series | None:
    """Return the node at which `edge` ends, or None if it is not drawn. Any later token may read a key or a value."""
    names = [edge.reader]
    if head_range := re.fullmatch(r"(L\d+\.H)(\d+)-(\d+)", edge.reader):
        names = [f"{head_range[1]}{head}" for head in range(int(head_range[2]), int(head_range[3]) + 1)]
    reachable_positions = positions[positions.index(edge.at) :] if edge.reads in ("key", "value", LOGITS) else [edge.at]
    candidates = nodes[nodes.component.isin(names) & nodes["at"].isin(reachable_positions)]
    return candidates.iloc[0] if len(candidates) else None


def _compute_edge_path(x0: float, y0: float, x1: float, y1: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of a curve from (`x0`, `y0`) to (`x1`, `y1`) that is vertical at both ends.

    Within one column it bends to the left, to avoid the nodes and labels in between.
    """
    progress = np.linspace(0, 1, 25)
    deflection = 0.13 * (y1 - y0 - 1) ** 0.8 if abs(x1 - x0) < 0.3 and y1 - y0 > 1 else 0
    x = x0 + (x1 - x0) * progress**2 * (3 - 2 * progress) - deflection * np.sin(np.pi * progress)
    return x.round(3), (y0 + (y1 - y0) * progress).round(3)
