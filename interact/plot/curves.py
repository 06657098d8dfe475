"""Curves over layers, with bands for the central 80% of the replicates."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interact import notation, validation
from interact.frames import (
    TOP_K_BY_SCORE,
    compute_chance,
    get_empty_reasons,
    get_varying_columns,
    iter_groups,
    reject_conflicting_rows,
    require_columns,
    validate_frame,
    validate_frame_arguments,
)
from interact.plot.grid import Grid, Subplot
from interact.plot.rows import (
    LINE_COLUMNS,
    Line,
    find_colourbar_column,
    format_conditions,
    has_one_layer_per_case,
    split_lines,
    split_lines_by_scale,
    validate_matching_cases,
)
from interact.plot.scales import MAX_LEGEND_ENTRIES, ColourScale
from interact.plot.style import CATEGORICAL_COLOURS, GREY, escape_text, get_label

DEFAULT_FRACTIONS = ("cluster_fraction", "mode_fraction", "energy_fraction")

type Frames = pd.DataFrame | Mapping[Any, pd.DataFrame]


def validate_scores(frame: pd.DataFrame, x: str, score: str) -> None:
    """Raise `ValueError` unless `frame` has one value of `score` and its baseline per line, layer and `x`."""
    scores = [score, f"baseline_{score}"]
    require_columns(frame, "layer", x, numeric=scores)
    reject_conflicting_rows(frame, ["layer", x, *LINE_COLUMNS], scores)


def draw_scores(subplot: Subplot, frame: pd.DataFrame, x: str, score: str) -> None:
    """Draw the lines of a sweep's `score` against `x`, with reference lines for the unedited model and chance."""
    if subplot.grid.scales and (column := find_colourbar_column(frame)):
        score_lines = split_lines_by_scale(frame, column, subplot.grid.scales[0], ignored_columns=[x])
        baselines = {"unedited, on average": frame}
    else:
        score_lines = split_lines(frame, ignored_columns=[x])
        targets = iter_groups(frame, get_varying_columns(frame, ["delta", "label"]), sort=True)
        baselines = {", ".join(["unedited", *format_conditions(target)]): rows for target, rows in targets}
    for line in score_lines:
        subplot.draw_curve(
            line.rows, x, score, line.name, line.colour, line.dash, not subplot.grid.scales, line.legend_entry
        )
    for name, rows in baselines.items():
        subplot.draw_reference_line(frame, x, rows[f"baseline_{score}"].mean(), name, "dash")
    _draw_chance(subplot, frame, x, score)


def set_score_range(figure: go.Figure, score: str) -> go.Figure:
    """Fix the y range of `figure` to [0, 1] with a margin if `score` is an accuracy."""
    return figure.update_yaxes(range=[-0.02, 1.02]) if score in TOP_K_BY_SCORE else figure


@validate_frame_arguments
def sweep(
    frames: Frames,
    score: str = "top3",
    *,
    by: str | None = None,
    beside: Frames | None = None,
    windows: pd.DataFrame | None = None,
) -> go.Figure:
    """Plot a score by layer after any edit (figures 3, 4c, 5ab, 12 to 15, 18 to 21 and 23 to 28).

    Args:
        frames: The result of an edit such as `Study.ablate`, or a mapping from panel title to such a frame.
        score: The column to plot.
        by: A column that the sweep was split by. Each of its values gets a panel.
        beside: A study's own ablation or replacement, drawn as dashed lines. A single frame is drawn in every panel.
        windows: A frame from `interact.windows`, drawn as grey bands.

    Returns:
        A figure with a line per term and condition, and reference lines for the unedited model and chance.
    """
    if by is not None:
        frames = _split_by_column("frames", frames, by)
        beside = None if beside is None else _split_by_column("beside", beside, by)
    panels = _get_frames_by_title("frames", frames, [""])
    for frame in panels.values():
        validate_scores(frame, "layer", score)
    joined = pd.concat(frame.assign(panel=title) if len(panels) > 1 else frame for title, frame in panels.items())
    require_columns(joined)
    beside_frames = {} if beside is None else _get_frames_by_title("beside", beside, panels)
    for title, frame in beside_frames.items():
        if title not in panels:
            raise ValueError(f"beside has the title {title!r}, and the panels are {list(panels)}.")
        require_columns(frame, "layer", numeric=[score])
        validate_matching_cases("beside", frame, panels[title])
        reject_conflicting_rows(frame, ["layer", *LINE_COLUMNS], [score])
    grid = Grid(joined, list(panels), "layer", get_label(score))
    grid.explain_empty_values(get_empty_reasons(joined, [score]))
    if column := find_colourbar_column(joined):
        grid.scales.append(ColourScale.from_numbers(get_label(column), joined[column]))
    for subplot, rows in grid.iter_nonempty(panels):
        draw_scores(subplot, rows, "layer", score)
        if subplot.panel in beside_frames:
            for line in split_lines(subplot.select_rows(beside_frames[subplot.panel])):
                subplot.draw_curve(
                    line.rows, "layer", score, f"{line.name}, no donor", line.colour, "dash", show_band=False
                )
    grid.shade_windows(windows)
    return set_score_range(grid.build_figure(), score)


@validate_frame_arguments
def geometry(
    frame: pd.DataFrame, fractions: Iterable[str] = DEFAULT_FRACTIONS, *, windows: pd.DataFrame | None = None
) -> go.Figure:
    """Plot the terms' fractions by layer (figures 2 and 7 to 9).

    Args:
        frame: The result of `Study.geometry`.
        fractions: The column or columns to plot.
        windows: A frame from `interact.windows`, drawn as grey bands.

    Returns:
        A figure with a panel per fraction. A dotted line shows the 97.5th percentile of the permutations, or else the
        null value. A curve has a gap at the layers where its term is below the noise.
    """
    fractions = validation.validate_each("fractions", fractions, validation.validate_str)
    require_columns(frame, "layer", "term", numeric=fractions)
    reject_conflicting_rows(frame, ["layer", *LINE_COLUMNS], fractions)
    nonempty_fractions = [name for name in fractions if frame[name].notna().any()]
    panels = {get_label(name): name for name in nonempty_fractions or fractions}
    grid = Grid(frame, list(panels), "layer", "fraction")
    grid.explain_empty_values(get_empty_reasons(frame, fractions))
    for subplot in grid:
        for line in split_lines(subplot.select_rows(frame)):
            _draw_fraction(subplot, line, panels[subplot.panel])
    grid.shade_windows(windows)
    return grid.build_figure().update_yaxes(rangemode="tozero")


@validate_frame_arguments
def handoff(frame: pd.DataFrame, term: str = notation.LATE_TERM, *, windows: pd.DataFrame | None = None) -> go.Figure:
    """Plot a term's fractions after another term was ablated upstream (figure 10).

    Args:
        frame: The result of `Study.handoff`.
        term: The measured term to plot.
        windows: A frame from `interact.windows`, drawn as grey bands.

    Returns:
        A figure with a panel per fraction, and dashed lines for the unedited model.
    """
    require_columns(frame, "term", "ablated", "ablated_layer")
    if term not in set(frame.term):
        raise ValueError(f"The frame has no term {term!r}. It has {frame.term.unique().tolist()}.")
    return geometry(frame[frame.term == term], windows=windows)


@validate_frame_arguments
def repeatability(frame: pd.DataFrame) -> go.Figure:
    """Plot by layer the fraction of each term that is the same in different replicates.

    Args:
        frame: The result of `Study.repeatability`.

    Returns:
        A figure with a line per term.
    """
    return geometry(frame, ["repeatable_fraction"])


@validate_frame_arguments
def accuracy(frame: pd.DataFrame, by: str = notation.OFFSET) -> go.Figure:
    """Plot top-1 and top-3 accuracy by γ (figure 6) or by another column.

    Args:
        frame: The result of `Study.accuracy` with `by`.
        by: The column for the x axis.

    Returns:
        A figure with a line per score, and one for chance if `by` is numeric.
    """
    if by in notation.OFFSET_NAMES and by not in frame:
        by = notation.OFFSET
    scores = ["top1", "top3"]
    require_columns(frame, by, numeric=scores)
    reject_conflicting_rows(frame, [by], scores)
    is_numeric = pd.api.types.is_numeric_dtype(frame[by]) and not pd.api.types.is_bool_dtype(frame[by])
    grid = Grid(frame, [""], get_label(by), "accuracy")
    if pd.api.types.is_integer_dtype(frame[by]):
        grid.set_integer_ticks(frame[by])
    elif is_numeric and frame[by].nunique() <= MAX_LEGEND_ENTRIES:
        values = sorted(frame[by].unique())
        grid.figure.update_xaxes(tickvals=values, ticktext=list(map(escape_text, values)))
    if is_numeric:
        # By default, plotly abbreviates 1234567.25 to 1.234567M.
        grid.figure.update_xaxes(hoverformat=".16~g", exponentformat="none")
    for subplot in grid:
        rows = subplot.select_rows(frame)
        if not is_numeric:
            rows = rows.assign(**{by: rows[by].map(escape_text)})
        for score, colour in zip(scores, CATEGORICAL_COLOURS, strict=False):
            subplot.draw_curve(rows, by, score, get_label(score), colour)
        if is_numeric:
            _draw_chance(subplot, rows, by, "top1")
    return set_score_range(grid.build_figure(), "top1")


@validate_frame_arguments
def norms(frame: pd.DataFrame) -> go.Figure:
    """Plot the mean norm of each term's vectors by class of its relation (table 5).

    Args:
        frame: The result of `Study.norms`.

    Returns:
        A figure with a panel per layer and a line per term.
    """
    require_columns(frame, "layer", "term", "relation", "label", numeric=["norm"])
    reject_conflicting_rows(frame, ["layer", *LINE_COLUMNS], ["norm"])
    if has_one_layer_per_case(frame):
        panels = {"": frame}
    else:
        panels = {f"layer {layer}": rows for layer, rows in frame.groupby("layer")}
    grid = Grid(frame, list(panels), "value of the term's relation", "mean norm", share_y=False)
    grid.explain_empty_values(get_empty_reasons(frame, ["norm"]))
    if pd.api.types.is_integer_dtype(frame.label):
        grid.set_integer_ticks(frame.label)
    for subplot, subplot_rows in grid.iter_nonempty(panels):
        for line in split_lines(subplot_rows):
            rows = line.rows
            if not pd.api.types.is_numeric_dtype(rows.label):
                rows = rows.assign(label=rows.label.map(escape_text))
            subplot.draw_curve(
                rows, "label", "norm", f"{line.name} by {escape_text(rows.relation.iloc[0])}", line.colour
            )
    return grid.build_figure().update_yaxes(rangemode="tozero")


def _get_frames_by_title(name: str, argument: Any, titles: Iterable[Any]) -> dict[Any, pd.DataFrame]:
    """Validate the argument `name` and return its frames by title. A single frame is used for all `titles`."""
    if not isinstance(argument, Mapping):
        return dict.fromkeys(titles, validate_frame(name, argument))
    if not argument:
        raise ValueError(f"{name} is empty. Give at least one frame.")
    return {title: validate_frame(f"{name}[{title!r}]", frame) for title, frame in argument.items()}


def _split_by_column(name: str, argument: Any, column: str) -> dict[str, pd.DataFrame]:
    require_columns(validate_frame(name, argument), column)
    return {f"{column} = {values[column]}": rows for values, rows in iter_groups(argument, [column])}


def _draw_fraction(subplot: Subplot, line: Line, fraction: str) -> None:
    """Draw `fraction` for `line`, with its null value and its unedited baseline.

    The null value is a line in the term's colour, since bands would overlap. It is toggled with the term.
    """
    rows = line.rows
    prefix = fraction.removesuffix("_fraction")
    # "dash" is reserved for the unedited model, and "dot" for the null value.
    dash = {"dash": "longdashdot", "dot": "longdash"}.get(line.dash, line.dash)
    subplot.draw_curve(rows, "layer", fraction, line.name, line.colour, dash)
    null_labels = {f"{prefix}_high": "97.5% of shuffles lie below", f"{prefix}_null": "what noise scores"}
    for column in [column for column in null_labels if column in rows and rows[fraction].notna().any()][:1]:
        name = null_labels[column]
        subplot.draw_curve(
            rows, "layer", column, f"{line.name}, {name}", line.colour, "dot", show_band=False, legend_entry=line.name
        )
        subplot.add_legend_entry(name, mode="lines", line={"color": GREY, "dash": "dot", "width": 1.5})
    if f"baseline_{fraction}" in rows:
        subplot.draw_curve(
            rows, "layer", f"baseline_{fraction}", f"{escape_text(rows.term.iloc[0])}, unedited", line.colour, "dash"
        )


def _draw_chance(subplot: Subplot, frame: pd.DataFrame, x: str, score: str) -> None:
    if score in TOP_K_BY_SCORE:
        subplot.draw_reference_line(frame, x, compute_chance(frame, score), "chance", "dot")
