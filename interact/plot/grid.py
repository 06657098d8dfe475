"""A grid of subplots by model, domain and panel, with methods that draw curves and shading."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from interact import frames, notation
from interact.plot.rows import validate_matching_cases
from interact.plot.scales import ColourScale
from interact.plot.style import FOREGROUND_COLOUR, apply_opacity, escape_text, shorten_model_names

SECONDARY_LEGEND = "legend2"
"""The legend of baselines and bands. Its traces stay visible when a term is isolated in the primary legend."""
LEGEND_ENTRY_PIXELS = 19
COLOURBAR_PIXELS = 85
SUBTITLE_LINE_PIXELS = 18
SUBTITLE_CHARACTERS = 80
MARGIN_PIXELS = {"l": 70, "r": 40, "t": 50, "b": 60}


@dataclass(frozen=True)
class Subplot:
    """One subplot of a `Grid`. `facets` holds the column values, such as model and domain, that select its rows."""

    grid: "Grid"
    panel: Any
    facets: dict[str, Any]
    row: int
    col: int

    def select_rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `frame` that match this subplot's `facets`."""
        for column in frames.get_present_columns(frame, list(self.facets)):
            frame = frame[frame[column] == self.facets[column]]
        return frame

    def add_trace(self, trace: Any, legend_entry: str | None = None) -> None:
        """Add `trace` to this subplot. Traces with the same `legend_entry` are shown and hidden together."""
        trace.update(showlegend=False)
        if legend_entry:
            trace.update(
                name=legend_entry, legendgroup=legend_entry, showlegend=legend_entry not in self.grid.legend_entries
            )
            self.grid.legend_entries.setdefault(legend_entry, bool(trace.legend))
        self.grid.traces.append((trace, self.row, self.col))

    def add_legend_entry(self, name: str, **style: Any) -> None:
        """Add the entry `name` to the secondary legend, to explain a `style` that other traces use."""
        self.add_trace(go.Scatter(x=[None], y=[None], legend=SECONDARY_LEGEND, hoverinfo="skip", **style), name)

    def draw_curve(
        self,
        frame: pd.DataFrame,
        x: str,
        y: str,
        name: str,
        colour: str,
        dash: str = "solid",
        show_band: bool = True,
        legend_entry: str | None = None,
    ) -> None:
        """Draw the mean of the column `y` at each value of the column `x`.

        The band covers the central 80% of the replicates, or else of the rows. The curve has a gap where all
        values are missing. It is toggled with `legend_entry`, which defaults to `name`.
        """
        if frame[y].isna().all():
            return
        samples = frame
        if "replicate" in frame and x != "replicate":
            samples = frame.groupby([x, "replicate"], as_index=False, dropna=False)[y].mean()
        values = samples.groupby(x)[y]
        means = values.mean()
        if show_band and values.count().max() > 1:
            self._draw_band(
                values.quantile(0.1), values.quantile(0.9), legend_entry or name, apply_opacity(colour, 0.2)
            )
        has_neighbours = means.notna() & means.shift().notna()
        mode = "lines" if dash != "solid" and has_neighbours.any() else "lines+markers"
        line_style = {"color": colour, "dash": dash, "width": 2 if dash == "solid" else 1.5}
        template = self.grid.make_hover_template(name)
        trace = go.Scatter(x=means.index, y=means, mode=mode, line=line_style, marker_size=4, hovertemplate=template)
        self.add_trace(trace, legend_entry or name)

    def draw_reference_line(self, frame: pd.DataFrame, x: str, value: float, name: str, dash: str) -> None:
        """Draw a horizontal line at `value` across the range of `frame[x]`."""
        x_values = sorted(frame[x].unique())
        if len(x_values) == 1:
            x_values = [x_values[0] - 0.3, x_values[0], x_values[0] + 0.3]
        line_style = {"color": FOREGROUND_COLOUR, "dash": dash, "width": 1.2}
        style = {"mode": "lines", "line": line_style, "legend": SECONDARY_LEGEND}
        template = self.grid.make_hover_template(name)
        self.add_trace(go.Scatter(x=x_values, y=[value] * len(x_values), hovertemplate=template, **style), name)

    def set_equal_aspect(self) -> None:
        """Give both axes the same scale, so that circles are not distorted."""
        axes = self.grid.figure.get_subplot(self.row, self.col)
        axes.xaxis.matches = None
        axes.yaxis.update(matches=None, scaleanchor=axes.yaxis.anchor, showticklabels=True)

    def shade_windows(self, windows: pd.DataFrame) -> None:
        """Draw the bands of `interact.windows`: light grey for the window, and dark grey for the hand-off."""
        for _, row in self.select_rows(windows).iterrows():
            window = ("first", "last", 0.07, f"{row.get('early', notation.EARLY_TERM)} window")
            handoff = ("handoff", "handoff", 0.16, f"hand-off to {row.get('late', notation.LATE_TERM)}")
            for first_column, last_column, opacity, name in (window, handoff):
                if not pd.isna(row[first_column]):
                    self.draw_rectangle(row[first_column] - 0.5, row[last_column] + 0.5, opacity, escape_text(name))

    def draw_rectangle(self, left: float, right: float, opacity: float, name: str | None = None) -> None:
        """Draw a grey rectangle of the subplot's full height. List it in the secondary legend if it has a `name`."""
        axes = self.grid.figure.get_subplot(self.row, self.col)
        coordinates = {"xref": axes.yaxis.anchor, "yref": f"{axes.xaxis.anchor} domain", "y0": 0, "y1": 1}
        style = {"fillcolor": apply_opacity(FOREGROUND_COLOUR, opacity), "line_width": 0, "layer": "below"}
        shape = go.layout.Shape(type="rect", x0=left, x1=right, **coordinates, **style)
        if name:
            shape.update(
                name=name, legend=SECONDARY_LEGEND, legendgroup=name, showlegend=name not in self.grid.legend_entries
            )
            self.grid.legend_entries[name] = True
        self.grid.shapes.append(shape)

    def _draw_band(self, low: pd.Series, high: pd.Series, legend_group: str, fill_colour: str) -> None:
        """Fill the area between `low` and `high`, with one polygon per contiguous run of non-missing values."""
        is_valid = (low.notna() & high.notna()).to_numpy()
        segment_ids = np.cumsum(~is_valid)
        style = {"mode": "none", "fill": "toself", "fillcolor": fill_colour, "hoverinfo": "skip"}
        for segment_id in np.unique(segment_ids[is_valid]):
            is_in_segment = is_valid & (segment_ids == segment_id)
            outline = pd.concat([low[is_in_segment], high[is_in_segment].iloc[::-1]])
            self.add_trace(go.Scatter(x=outline.index, y=outline, legendgroup=legend_group, **style))


@dataclass(frozen=True)
class _Facet:
    """A row or a column of subplots."""

    title: str
    facets: dict[str, Any]
    panel: Any = None


@dataclass(frozen=True)
class WrappedLayout:
    """The layout of panels that have independent x axes, and can therefore wrap to further rows."""

    panel_width_pixels: int
    row_gap_pixels: int
    column_gap_pixels: int = 45
    """The space for the y tick labels."""
    max_columns: int = 3


class Grid:
    """A figure with a column per panel. With several models, it has a column per model, and stacks the panels."""

    def __init__(
        self,
        frame: pd.DataFrame,
        panels: Sequence[Any],
        x_title: str,
        y_title: str,
        share_y: bool = True,
        row_height: int = 290,
        row_facet_columns: Sequence[str] = ("domain",),
        wrapping: WrappedLayout | None = None,
    ) -> None:
        """Create the subplots for `frame`.

        `panels` are unescaped titles. Each combination of values in `row_facet_columns` gets its own row of
        `row_height` pixels. Without `wrapping`, the subplots of a column share their x axis.
        """
        self._frame = frame
        self._x_title = x_title
        has_several_models = bool(frames.get_varying_columns(frame, ["model"]))
        rows = _make_row_facets(frame, row_facet_columns, panels if has_several_models else [None])
        columns = _make_model_facets(frame) if has_several_models else _make_panel_facets(frame, panels)
        subplot_rows = [[(row, column) for column in columns] for row in rows]
        if wrapping and not has_several_models:
            wrap_width = math.ceil(len(columns) / math.ceil(len(columns) / wrapping.max_columns))
            subplot_rows = [
                subplot_row[start : start + wrap_width]
                for subplot_row in subplot_rows
                for start in range(0, len(subplot_row), wrap_width)
            ]
        column_count = len(subplot_rows[0])
        column_width = wrapping.panel_width_pixels if wrapping else {1: 400, 2: 400, 3: 320}.get(column_count, 250)
        column_gap = 25 if share_y or has_several_models else 85
        self._width = max(640, 130 + column_count * column_width)
        self._height = 130 + len(subplot_rows) * row_height
        titles = [
            subplot_row[column_index][1].title if column_index < len(subplot_row) else ""
            for subplot_row in subplot_rows
            for column_index in range(column_count)
        ]
        self.figure = make_subplots(
            len(subplot_rows),
            column_count,
            shared_xaxes=not wrapping,
            shared_yaxes="all" if share_y else has_several_models and not wrapping,
            subplot_titles=titles if wrapping else titles[:column_count],
            row_titles=[subplot_row[0][0].title for subplot_row in subplot_rows],
            horizontal_spacing=(wrapping.column_gap_pixels if wrapping else column_gap) / self._width,
            vertical_spacing=(wrapping.row_gap_pixels if wrapping else 35) / self._height,
        )
        self.figure.update_xaxes(title_text=x_title, row=None if wrapping else len(subplot_rows))
        self.figure.update_yaxes(title_text=y_title, col=1)
        if x_title == "layer":
            self.set_integer_ticks(frame.layer)
        self.legend_entries: dict[str, bool] = {}
        """Maps each legend entry to whether it is in the secondary legend."""
        self.scales: list[ColourScale] = []
        self._has_curves = False
        self.traces: list[tuple[Any, int, int]] = []
        self.shapes: list[go.layout.Shape] = []
        self._note_lines: list[str] = []
        self._subplots = []
        for row_index, subplot_row in enumerate(subplot_rows, 1):
            for column_index, (row, column) in enumerate(subplot_row, 1):
                panel = row.panel if has_several_models else column.panel
                subplot = Subplot(self, panel, row.facets | column.facets, row_index, column_index)
                if not subplot.select_rows(frame).empty:
                    self._subplots.append(subplot)

    def __iter__(self) -> Iterator[Subplot]:
        return iter(self._subplots)

    def iter_nonempty(self, panels: dict[Any, pd.DataFrame]) -> Iterator[tuple[Subplot, pd.DataFrame]]:
        """Yield each subplot with its rows of the frame `panels[subplot.panel]`. Skip those without rows."""
        for subplot in self:
            rows = subplot.select_rows(panels[subplot.panel])
            if not rows.empty:
                yield subplot, rows

    def set_integer_ticks(self, values: pd.Series) -> None:
        """Put about eight x ticks at integers within the range of `values`."""
        span = max(1, int(values.max() - values.min()))
        steps = (factor * 10**power for power in itertools.count() for factor in (1, 2, 5))
        self.figure.update_xaxes(tick0=0, dtick=next(step for step in steps if span <= 8 * step), tickangle=0)

    def make_hover_template(self, name: str) -> str:
        """Return the hover template of the curve `name`. Without a colour bar, all curves share one tooltip."""
        self._has_curves = True
        return f"{self._x_title} %{{x}}<br>" * bool(self._colourbar_scales) + f"{name}: %{{y:.3f}}<extra></extra>"

    def shade_windows(self, windows: pd.DataFrame | None) -> None:
        """Shade each subplot with the rows of `windows` for its model and domain."""
        if windows is None:
            return
        if not {"first", "last", "handoff"} <= set(windows) or windows.empty:
            raise ValueError(f"windows must be a frame from interact.windows, and has {list(windows.columns)}.")
        validate_matching_cases("windows", windows, self._frame)
        frames.reject_conflicting_rows(windows, [], ["first", "last", "handoff"])
        for subplot in self:
            subplot.shade_windows(windows)

    def explain_empty_values(self, reasons: Sequence[str]) -> None:
        """State under the subtitle why values are missing. Of several `reasons`, only the first is written out."""
        if reasons:
            suffix = " Other reasons are in the column empty_reason." * (len(reasons) > 1)
            note = f"Some values are empty. {reasons[0]}{suffix}"
            self._note_lines = list(map(escape_text, textwrap.wrap(note, SUBTITLE_CHARACTERS)))

    def build_figure(self, subtitle: str = "", **layout: Any) -> go.Figure:
        """Add the traces, apply `layout` and return the figure, with the frame attached for the page's CSV download."""
        if not self.traces:
            for subplot in self:
                subplot.add_trace(go.Scatter(x=[], y=[]))  # plotly shows no axes without a trace
        for index, scale in enumerate(self._colourbar_scales):
            colourbar_trace = go.Scatter(
                x=[None], y=[None], mode="markers", marker=scale.make_marker(), hoverinfo="skip"
            )
            self._subplots[0].add_trace(
                colourbar_trace.update(marker_colorbar={"x": 1, "xpad": 20 + COLOURBAR_PIXELS * index})
            )
        traces, rows, columns = map(list, zip(*self.traces, strict=True))
        self.figure.add_traces(traces, rows, columns)
        self.figure.update_annotations(font_size=14)
        self.figure.update_layout(
            template="plotly_white",
            font={"family": "Helvetica, Arial, sans-serif", "size": 13, "color": FOREGROUND_COLOUR},
            width=self._width + 130 + COLOURBAR_PIXELS * len(self._colourbar_scales),
            margin=MARGIN_PIXELS,
            shapes=self.shapes,
            modebar_remove=["sendChartToCloud", "lasso2d", "select2d"],  # the first uploads the figure
            hovermode="x unified" if self._has_curves and not self._colourbar_scales else "closest",
            **self._make_legend_layout(),
        )
        if title_lines := [subtitle] * bool(subtitle) + self._note_lines:
            title = {"font_size": 14, "x": 0, "xref": "paper", "y": 1, "yanchor": "top", "pad_t": 10}
            note_pixels = SUBTITLE_LINE_PIXELS * len(self._note_lines)
            self.figure.update_layout(
                title=title | {"text": "<br>".join(title_lines)},
                margin_t=MARGIN_PIXELS["t"] + 15 + note_pixels,
                height=self.figure.layout.height + note_pixels,
            )
        self.figure._source_frame = self._frame
        return self.figure.update_layout(**layout)

    @property
    def _colourbar_scales(self) -> list[ColourScale]:
        """The scales that get a colour bar."""
        return [scale for scale in self.scales if scale.limits and not scale.fits_legend]

    def _make_legend_layout(self) -> dict[str, Any]:
        """Return a layout with the secondary legend under the primary one, and enough height for both."""
        primary_entry_count = sum(not is_secondary for is_secondary in self.legend_entries.values())
        margins = MARGIN_PIXELS["t"] + MARGIN_PIXELS["b"]
        height = max(self._height, MARGIN_PIXELS["t"] + LEGEND_ENTRY_PIXELS * (len(self.legend_entries) + 2))
        style = {
            "x": 1 + (35 + 1.3 * COLOURBAR_PIXELS * len(self._colourbar_scales)) / self._width,
            "yanchor": "top",
            "tracegroupgap": 0,
        }
        secondary_y = (
            1 - (LEGEND_ENTRY_PIXELS * primary_entry_count + 12) / (height - margins) if primary_entry_count else 1
        )
        return {"height": height, "legend": style | {"y": 1}, SECONDARY_LEGEND: style | {"y": secondary_y}}


def _make_row_facets(frame: pd.DataFrame, row_facet_columns: Sequence[str], panels: Sequence[Any]) -> list[_Facet]:
    title_columns = frames.get_varying_columns(frame, row_facet_columns)
    rows = []
    for (facets, _), panel in itertools.product(
        frames.iter_groups(frame, frames.get_present_columns(frame, row_facet_columns)), panels
    ):
        title_lines = [facets[column] for column in title_columns]
        if panel not in (None, ""):
            title_lines.append(panel)
        rows.append(_Facet("<br>".join(map(escape_text, title_lines)) or " ", facets, panel))
    return rows


def _make_model_facets(frame: pd.DataFrame) -> list[_Facet]:
    models = list(frame.model.unique())
    return [
        _Facet(escape_text(name), {"model": model})
        for model, name in zip(models, shorten_model_names(models), strict=True)
    ]


def _make_panel_facets(frame: pd.DataFrame, panels: Sequence[Any]) -> list[_Facet]:
    facets = {"model": frame.model.iloc[0]} if "model" in frame else {}
    return [_Facet(escape_text(panel), facets, panel) for panel in panels]
