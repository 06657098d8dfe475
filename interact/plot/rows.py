"""Grouping of a frame's rows into lines, panels and slider steps."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interact import frames
from interact.plot.scales import MAX_LEGEND_ENTRIES, ColourScale
from interact.plot.style import DASH_PATTERNS, escape_text, get_colour, get_label

SUBJECT_COLUMNS = ("term", "edit", "label", "factor", "task")
"""A row's subject, which is what was measured or edited, is its first non-missing value in these columns."""
LINE_COLUMNS = (*SUBJECT_COLUMNS, *frames.CONDITION_COLUMNS)
"""The columns that distinguish lines."""


@dataclass(frozen=True)
class Line:
    """The rows and the style of one curve."""

    rows: pd.DataFrame
    name: str
    colour: str
    dash: str
    legend_entry: str
    """The name in the legend. Lines that differ only in their position on a colour bar share it."""


def split_lines(frame: pd.DataFrame, ignored_columns: Sequence[str] = ()) -> Iterator[Line]:
    """Split `frame` into lines, with a colour per subject and a dash pattern per condition not in `ignored_columns`."""
    if "control" in frame:
        frame = frame.assign(control=frames.is_control(frame))
    if "component" in frame and frame.component.astype(str).str.fullmatch(r"L\d+\.MLP").all():
        ignored_columns = [*ignored_columns, "component"]  # the layer determines the component
    condition_columns = [
        column
        for column in frames.get_varying_columns(frame, frames.CONDITION_COLUMNS)
        if column not in ignored_columns
    ]
    for subject, subject_rows in frame.groupby(_get_subjects(frame), sort=False):
        variants = frames.iter_groups(subject_rows, condition_columns, sort=True)
        for (values, rows), dash in zip(variants, itertools.cycle(DASH_PATTERNS)):
            name = ", ".join([escape_text(subject), *format_conditions(values)])
            yield Line(rows, name, get_colour(str(subject)), dash, name)


def find_colourbar_column(frame: pd.DataFrame) -> str | None:
    """Return the numeric column of a sweep that has too many values for a legend, if there is one."""
    for column in frames.get_present_columns(frame, ["label", "delta"]):
        if (
            pd.api.types.is_numeric_dtype(frame[column].infer_objects())
            and frame[column].nunique() > MAX_LEGEND_ENTRIES
        ):
            return column if frame[column].notna().all() else None
    return None


def split_lines_by_scale(
    frame: pd.DataFrame, column: str, scale: ColourScale, ignored_columns: Sequence[str]
) -> Iterator[Line]:
    """Split `frame` into lines, coloured by `column` on `scale`, with a dash pattern per term and other condition."""
    unlabelled_frame = frame.assign(edit="steered") if column == "label" else frame
    for line, dash in zip(split_lines(unlabelled_frame, [*ignored_columns, column]), itertools.cycle(DASH_PATTERNS)):
        for value, rows in line.rows.groupby(column):
            name = ", ".join([line.name, *format_conditions({column: value})])
            yield Line(rows, name, scale.get_colour(value), dash, line.name)


def format_conditions(conditions: dict[str, Any]) -> list[str]:
    """Format each column and value of `conditions` for a legend or a title. Skip missing values.

    >>> format_conditions({"delta": 2, "mode": None, "control": True})
    ['δ = 2', 'random']
    """
    descriptions = []
    for column, value in conditions.items():
        if column == "control":
            if value:
                descriptions.append("random")
        elif not pd.isna(value):
            name = column if column == "k" else get_label(column)  # the label of k is an axis title
            descriptions.append(f"{name} = {escape_text(value)}")
    return descriptions


def has_one_layer_per_case(frame: pd.DataFrame, *group_columns: str) -> bool:
    """Return whether `frame` has several models or domains, each with one layer per value of `group_columns`.

    These are their key layers, which differ but belong in one panel.
    """
    case_columns = frames.get_varying_columns(frame, frames.CASE_COLUMNS)
    if not case_columns:
        return False
    return all(rows.layer.nunique() == 1 for _, rows in frames.iter_groups(frame, [*case_columns, *group_columns]))


def get_slider_layers(frame: pd.DataFrame) -> tuple[list[int], list[int]]:
    """Return all layers, and the candidates for the initial one: those common to all cases, or else all."""
    layers = sorted(frame.layer.unique().tolist())
    layers_by_case = [
        set(rows.layer) for _, rows in frames.iter_groups(frame, frames.get_present_columns(frame, frames.CASE_COLUMNS))
    ]
    common_layers = [layer for layer in layers if all(layer in case_layers for case_layers in layers_by_case)]
    return layers, common_layers or layers


def resolve_initial_layer(layers: Sequence[int], requested_layer: int | None, default_layer: int) -> int:
    if requested_layer is None:
        return default_layer
    if requested_layer not in layers:
        raise ValueError(f"The frame has no layer {requested_layer}. It has {list(layers)}.")
    return requested_layer


def validate_matching_cases(name: str, overlay: pd.DataFrame, frame: pd.DataFrame) -> None:
    """Raise `ValueError` if `overlay`, the argument `name`, cannot be matched with `frame` by model and domain."""
    for column in frames.CASE_COLUMNS:
        if column in frame and column in overlay:
            if not overlay[column].isin(frame[column]).any():
                cause = f"{name} is of the {column} {overlay[column].iloc[0]!r}"
                raise ValueError(f"{cause}, and the frame is of {frame[column].unique().tolist()}.")
        elif frames.get_varying_columns(frame, [column]) or frames.get_varying_columns(overlay, [column]):
            hint = f"Give both a {column!r} column."
            raise ValueError(f"{name} cannot be matched with the frame, since only one specifies its {column}. {hint}")


def _get_subjects(frame: pd.DataFrame) -> Any:
    subjects = pd.Series(None, index=frame.index, dtype=object).to_numpy(copy=True)
    for column in frames.get_present_columns(frame, SUBJECT_COLUMNS):
        is_missing = pd.isna(subjects)
        subjects[is_missing] = frame[column].to_numpy(object)[is_missing]
    if pd.isna(subjects).any():
        raise ValueError(f"Every row needs a value in one of the columns {', '.join(SUBJECT_COLUMNS)}.")
    return subjects
