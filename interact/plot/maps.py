"""Heatmaps of layers × tokens, of layers × heads, and of attention by token."""

import html
from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interact.frames import (
    get_empty_reasons,
    get_present_columns,
    iter_groups,
    reject_conflicting_rows,
    require_columns,
    validate_frame_arguments,
)
from interact.plot.grid import Grid, Subplot, WrappedLayout
from interact.plot.rows import LINE_COLUMNS, format_conditions, split_lines
from interact.plot.scales import make_colourbar
from interact.plot.style import escape_text, get_label
from interact.plot.tokens import make_token_ticks

DEFAULT_VALUES = ("recovered", "effect", "share", "repeatable_fraction", "cluster_fraction", "energy_fraction")
"""By default, a heatmap shows the first of these columns that its frame has, or else the change in a score."""
MAX_PANELS = 36
MLP = "MLP"


@dataclass(frozen=True)
class _ColourQuantity:
    """The quantity that a heatmap's colour encodes."""

    values: pd.Series
    title: str
    is_signed: bool
    empty_reasons: list[str]

    def get_layout(self, max_magnitude: float) -> dict[str, Any]:
        """Return the colour axis up to `max_magnitude`, and a background that distinguishes missing values from 0."""
        colourbar = make_colourbar(self.title) | {"len": 260, "lenmode": "pixels"}
        limit = max_magnitude or 1.0
        colours = {"colorscale": "RdBu", "cmin": -limit} if self.is_signed else {"colorscale": "Blues", "cmin": 0}
        background = {"plot_bgcolor": "#CCCCCC"} if self.values.hasnans else {}
        return {"coloraxis": colours | {"cmax": limit, "colorbar": colourbar}} | background


@validate_frame_arguments
def token_map(frame: pd.DataFrame, value: str | None = None, *, by: str | None = None) -> go.Figure:
    """Plot a heatmap of layers × tokens.

    Args:
        frame: The result of `Study.geometry`, `Study.repeatability` or any edit, called with `at`. With `components`,
            those replace the layers on the y axis.
        value: The column to show. A score is shown as its change from the unedited model's. By default, the first of
            `DEFAULT_VALUES` that the frame has, or else the change in `log_prob`, or with a foil in `logit_diff`.
        by: A column that the sweep was split by. Each of its values gets its own panels.

    Returns:
        A figure with a panel per term and condition, labelled with the tokens of the first prompt.
    """
    if "token_index" not in frame:
        raise ValueError('The frame has no single positions. Compute it with at="all" or a list, and without together.')
    require_columns(frame, "layer", "at", "token_index", "token_text")
    frame = frame.reset_index(drop=True)
    quantity = _select_quantity(frame, value)
    frame = frame.assign(shown=quantity.values)  # the column is part of the CSV download
    y_column = "component" if "component" in frame else "layer"
    require_columns(frame, y_column)
    panels = _split_panels(frame, by, keys=["layer"], ignored_columns=["at", "component"])
    column_gap = 45 if y_column == "layer" else 85
    width = column_gap + max(215, 22 * frame["at"].nunique())
    grid = Grid(
        frame,
        list(panels),
        "",
        y_column,
        share_y=False,
        row_height=_compute_height(frame[y_column]) + 100,
        wrapping=WrappedLayout(width, 125, column_gap),
    )
    grid.explain_empty_values(quantity.empty_reasons)
    max_magnitude = 0.0
    for subplot, rows in grid.iter_nonempty(panels):
        tick_labels = make_token_ticks(rows["at"], rows.token_index, rows.token_text, rows.get("replicate"))
        table = _pivot_means(rows, y_column, "at").loc[rows.sort_values("layer", kind="stable")[y_column].unique()]
        max_magnitude = max(max_magnitude, _draw_heatmap(subplot, table, tick_labels, quantity.title))
    figure = grid.build_figure(**quantity.get_layout(max_magnitude))
    return figure.update_xaxes(tickangle=-60).update_yaxes(automargin=True)


@validate_frame_arguments
def head_map(frame: pd.DataFrame, value: str | None = None, *, by: str | None = None) -> go.Figure:
    """Plot a heatmap of layers × heads, with a last column for the MLPs.

    Args:
        frame: The result of a method called with `components`, of `Study.attribute` or of `fv.Study.heads`.
        value: The column to show. A score is shown as its change from the unedited model's. By default, the first of
            `DEFAULT_VALUES` that the frame has, or else the change in `log_prob`, or with a foil in `logit_diff`.
        by: A column that the sweep was split by. Each of its values gets its own panels.

    Returns:
        A figure with a panel per term and condition.
    """
    require_columns(frame, "component")
    frame = frame[frame.component != "embedding"].reset_index(drop=True)
    indices = frame.component.str.extract(rf"^L(\d+)\.(?:H(\d+)|{MLP})$")
    if (invalid_components := frame.component[indices[0].isna()]).size:
        raise ValueError(
            f"A map of heads shows single heads and MLPs, and the frame has {invalid_components.iloc[0]!r}."
        )
    quantity = _select_quantity(frame, value)
    frame = frame.assign(shown=quantity.values)
    frame = frame.assign(depth=indices[0].astype(int), head=indices[1].fillna(MLP))
    panels = _split_panels(frame, by, keys=[], ignored_columns=["component"])
    heads = [*sorted(indices[1].dropna().unique(), key=int), *[MLP] * bool(indices[1].isna().any())]
    width = max(260, 28 * len(heads))
    grid = Grid(
        frame,
        list(panels),
        "head",
        "layer",
        share_y=False,
        row_height=_compute_height(frame.depth) + 60,
        wrapping=WrappedLayout(width, 90),
    )
    grid.explain_empty_values(quantity.empty_reasons)
    max_magnitude = 0.0
    for subplot, rows in grid.iter_nonempty(panels):
        table = _pivot_means(rows, "depth", "head").rename_axis("layer")
        max_magnitude = max(
            max_magnitude, _draw_heatmap(subplot, table, {head: head for head in heads}, quantity.title)
        )
    return grid.build_figure(**quantity.get_layout(max_magnitude)).update_xaxes(tickangle=0)


@validate_frame_arguments
def attention(frame: pd.DataFrame) -> go.Figure:
    """Plot each head's mean attention to each token, and how much each term changes it.

    Args:
        frame: The result of `Study.attention`.

    Returns:
        A figure with a heatmap per head and query position.
    """
    require_columns(frame, "component", "at", "term", "to", "to_index", "to_text", numeric=["attention", "size"])
    reject_conflicting_rows(frame, ["component", "at", "term", "to"], ["attention", "size"])
    heads = iter_groups(frame.reset_index(drop=True), ["component", "at"])
    panels = _validate_panel_count({f"{names['component']}, from {names['at']}": rows for names, rows in heads})
    terms = frame.term.unique().tolist()
    width = max(260, 24 * frame.to.nunique())
    grid = Grid(
        frame,
        list(panels),
        "",
        "",
        share_y=False,
        row_height=24 * len(terms) + 130,
        wrapping=WrappedLayout(width + 130, 125, 130, 2),
    )
    quantity = _ColourQuantity(frame["size"], "attention", is_signed=False, empty_reasons=[])
    max_magnitude = 0.0
    for subplot, rows in grid.iter_nonempty(panels):
        tick_labels = make_token_ticks(rows.to, rows.to_index, rows.to_text, rows.get("replicate"))
        sizes = _pivot_means(rows.assign(shown=rows["size"]), "term", "to").reindex(terms[::-1])
        mean_attention = _pivot_means(rows.assign(shown=rows.attention, term="mean"), "term", "to")
        table = pd.concat([sizes.rename(index=lambda term: f"± {term}"), mean_attention])
        max_magnitude = max(max_magnitude, _draw_heatmap(subplot, table, tick_labels, quantity.title))
    figure = grid.build_figure(**quantity.get_layout(max_magnitude))
    return figure.update_xaxes(tickangle=-60).update_yaxes(automargin=True)


def _select_quantity(frame: pd.DataFrame, value: str | None) -> _ColourQuantity:
    """Select the quantity for the column `value`, or for the default column if `value` is None."""
    # By default, a `recovered` that has no values falls back to the change in the score, and the figure states why.
    skipped_columns = ["recovered"] * (value is None)
    if value is None:
        usable_columns = (name for name in DEFAULT_VALUES if name in frame and _is_usable_default(frame, name))
        score = "logit_diff" if "prob_diff" in frame else "log_prob"
        value = next(usable_columns, next(iter(get_present_columns(frame, [score, *DEFAULT_VALUES])), score))
    require_columns(frame, numeric=[value])
    if value == "recovered" and "predicted" in frame:
        raise ValueError("value='recovered' cannot be averaged over prompts. Call patch without per_prompt.")
    reasons = get_empty_reasons(frame, [value, *skipped_columns])
    if f"baseline_{value}" in frame:
        change = frame[value] - frame[f"baseline_{value}"]
        return _ColourQuantity(change, f"change in {get_label(value)}", is_signed=True, empty_reasons=reasons)
    is_signed = not value.endswith(("_fraction", "_p", "_null"))
    return _ColourQuantity(frame[value], get_label(value), is_signed, reasons)


def _is_usable_default(frame: pd.DataFrame, column: str) -> bool:
    """Return whether `column` has enough values to be the default.

    Only terms with a relation have a `cluster_fraction`, and only a patch with an effect has a `recovered`.
    """
    if column == "cluster_fraction":
        return bool(frame.groupby("term")[column].count().all())
    return bool(frame[column].notna().any())


def _split_panels(
    frame: pd.DataFrame, by: str | None, keys: list[str], ignored_columns: list[str]
) -> dict[str, pd.DataFrame]:
    """Split `frame` by term, condition and `by`. The columns in `keys` and `ignored_columns` vary within a panel."""
    group_columns = [] if by is None else [by]
    require_columns(frame, *group_columns)
    reject_conflicting_rows(frame, [*keys, *group_columns, *LINE_COLUMNS], ["shown"])
    panels = {}
    for line in split_lines(frame, ignored_columns=ignored_columns):
        for group, rows in iter_groups(line.rows, group_columns):
            panels[html.unescape(", ".join([line.name, *format_conditions(group)]))] = rows
    return _validate_panel_count(panels)


def _validate_panel_count(panels: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    if len(panels) > MAX_PANELS:
        raise ValueError(
            f"The frame needs {len(panels)} panels, and the limit is {MAX_PANELS}. Plot a subset of its rows."
        )
    return panels


def _compute_height(layers: pd.Series) -> int:
    return min(360, max(130, 18 * layers.nunique()))


def _pivot_means(rows: pd.DataFrame, y_column: str, x_column: str) -> pd.DataFrame:
    """Pivot the column `shown` to `y_column` × `x_column`, averaging over the replicates.

    `x_column` is cast to strings, since position names may be parsed as numbers when a CSV file is read.
    """
    return rows.groupby([rows[y_column], rows[x_column].astype(str)]).shown.mean().unstack()


def _draw_heatmap(subplot: Subplot, table: pd.DataFrame, tick_labels: dict[str, str], title: str) -> float:
    """Draw the columns of `table` that are in `tick_labels`, and return the largest absolute value."""
    table = table.reindex(columns=list(tick_labels))
    y_prefix = "layer " if table.index.name == "layer" else ""
    x_values = list(range(len(tick_labels)))
    names = [[f"{table.columns.name} {escape_text(name)}" for name in tick_labels]] * len(table)
    hover_template = f"{y_prefix}%{{y}}<br>%{{text}}<br>{title} %{{z:.3f}}<extra>{escape_text(subplot.panel)}</extra>"
    style = {"coloraxis": "coloraxis", "hovertemplate": hover_template, "hoverongaps": False}
    # The y axis is categorical, so that omitted layers take no space and get no colour.
    subplot.add_trace(go.Heatmap(x=x_values, y=table.index.map(escape_text), z=table.to_numpy(), text=names, **style))
    axes = {"row": subplot.row, "col": subplot.col}
    border = {"showgrid": False, "zeroline": False, "showline": True, "mirror": True, "linecolor": "#BBBBBB"}
    subplot.grid.figure.update_xaxes(tickvals=x_values, ticktext=list(tick_labels.values()), **border, **axes)
    subplot.grid.figure.update_yaxes(type="category", dtick=1 + len(table) // 21, **border, **axes)
    return float(table.abs().max().fillna(0).max())
