"""Validation of result frames, so that no summary or figure mixes rows of different experiments."""

import functools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import pandas as pd

from interact.validation import get_signature, validate_arguments

CASE_COLUMNS = ("model", "domain")
"""The columns that distinguish concatenated frames. A case is one combination of their values."""
SAMPLE_COLUMNS = ("replicate", "donor_replicate")
"""The columns that a result is averaged over."""
CONDITION_COLUMNS = (
    "component",
    "layers",
    "at",
    "ablated_at",
    "delta",
    "alpha",
    "method",
    "mode",
    "aligned",
    "k",
    "ablated",
    "ablated_layer",
    "control",
)
"""Columns whose values are different experiments on one term and layer."""
PAIR_COLUMNS = ("task", "source", "target", "layer")
"""The columns that identify a row of results on a pair of templates."""
TOKEN_COLUMNS = ("token_index", "token_text")
"""The columns that describe the position `at` in the first prompt."""
TOP_K_BY_SCORE = {"top1": 1, "choice": 1, "top3": 3}
"""The scores that are accuracies, each with the k of its top-k."""
RESULT_ATOL = 1e-4
"""The maximum absolute difference between two computations of one result in different batches."""


def validate_frame_arguments[Function: Callable[..., Any]](function: Function) -> Function:
    """Apply `validate_arguments`, and also reject a non-DataFrame for a parameter that is annotated as a DataFrame."""
    signature = get_signature(function)
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            is_optional = annotations[name] == pd.DataFrame | None
            if annotations[name] is pd.DataFrame or (is_optional and value is not None):
                validate_frame(name, value)
        return function(*args, **kwargs)

    return validate_arguments(cast(Function, wrapper))


def validate_frame(name: str, value: Any) -> pd.DataFrame:
    if not isinstance(value, pd.DataFrame):
        hint = "Join several with pd.concat, and read a file with pandas."
        raise ValueError(f"{name} must be one pandas DataFrame, not {type(value).__name__}. {hint}")
    return value


def require_columns(frame: pd.DataFrame, *columns: str, numeric: Sequence[str] = ()) -> None:
    """Raise `ValueError` unless `frame` has rows, and has all of `columns` and `numeric`.

    `columns` must have no missing values, nor may `model` and `domain` if present. The columns in `numeric` must have a
    numeric dtype, and may have missing values.
    """
    if frame.empty:
        raise ValueError("The frame is empty.")
    for column in [*columns, *numeric]:
        if column not in frame:
            raise ValueError(f"This needs a column {column!r}, and the frame has {list(frame.columns)}.")
    for column in get_present_columns(frame, [*CASE_COLUMNS, *columns]):
        if missing_count := frame[column].isna().sum():
            hint = "Fill it in for each frame before joining them, or drop those rows."
            raise ValueError(f"The column {column!r} has no value in {missing_count} of {len(frame)} rows. {hint}")
    for column in numeric:
        if not pd.api.types.is_numeric_dtype(frame[column].infer_objects()):
            raise ValueError(f"The column {column!r} must hold numbers, and holds {frame[column].dtype}.")


def get_present_columns(frame: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Return the distinct names in `columns` that `frame` has."""
    return [column for column in dict.fromkeys(columns) if column in frame]


def get_varying_columns(frame: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Return the `columns` that have several values in `frame`. A missing value counts as a value."""
    return [column for column in get_present_columns(frame, columns) if frame[column].nunique(dropna=False) > 1]


def iter_groups(frame: pd.DataFrame, columns: Sequence[str], sort: bool = False) -> Iterator[tuple[dict, pd.DataFrame]]:
    """Yield the key, by column name, and the rows of each group of `frame` by `columns`.

    Rows with missing keys are kept. If `columns` is empty, the whole frame is one group.
    """
    if not columns:
        yield {}, frame
        return
    for values, rows in frame.groupby(list(columns), sort=sort, dropna=False, observed=True):
        yield dict(zip(columns, values, strict=True)), rows


def is_control(frame: pd.DataFrame) -> pd.Series:
    """Return a mask of the control rows. A missing `control`, as after concatenation, counts as False."""
    if "control" not in frame:
        return pd.Series(False, index=frame.index)
    return frame.control.isin([True])


def compute_chance(frame: pd.DataFrame, score: str) -> float:
    """Return the expected value of the accuracy `score` for a uniform random guess."""
    require_columns(frame, numeric=["chance"])
    if score == "choice" and "prob_diff" in frame:
        return 0.5
    return float(min(1.0, TOP_K_BY_SCORE[score] * frame.chance.mean()))


def get_empty_reasons(frame: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Return the distinct `empty_reason`s of the rows that lack a value in any of `columns`."""
    if "empty_reason" not in frame:
        return []
    reasons = frame.empty_reason[frame[get_present_columns(frame, columns)].isna().any(axis=1)].dropna()
    return reasons[reasons != ""].unique().tolist()


def reject_conflicting_rows(frame: pd.DataFrame, keys: Sequence[str], value_columns: Sequence[str]) -> None:
    """Raise `ValueError` if rows that agree in model, domain, replicate and `keys` differ in `value_columns`.

    Such rows come from different runs, and would be averaged or pooled. In a per-prompt frame, the rows of one key
    must be of one experiment, and are compared prompt by prompt.
    """
    frame = frame.reset_index(drop=True)
    keys = get_present_columns(frame, [*CASE_COLUMNS, *SAMPLE_COLUMNS, *keys])
    if "predicted" in frame:
        label_columns = get_present_columns(frame, ["layer", "term", "design_id", *CONDITION_COLUMNS])
        prompt_columns = [column for column in _get_prompt_columns(frame) if column not in (*keys, *label_columns)]
        label_codes = frame[label_columns].apply(lambda column: column.factorize()[0])
        _require_constant(frame, keys, pd.concat([label_codes, frame[prompt_columns].isna()], axis=1))
        keys += prompt_columns
    _require_constant(
        frame, keys, frame[get_present_columns(frame, value_columns)].apply(pd.to_numeric, errors="coerce")
    )


def drop_repeated_cells(frame: pd.DataFrame, values: Sequence[str], extra_keys: Sequence[str] = ()) -> pd.DataFrame:
    """Return a function-vector frame with one row for each cell, if its duplicates agree in the columns `values`.

    `method` and `extra_keys` also distinguish rows. A frame without the columns of a cell is returned unchanged.
    """
    # A frame of `iid` has one row for each template, at whichever layer was the best in that run.
    cell_columns = ("task", "template") if "task_lift" in frame and "template" in frame else PAIR_COLUMNS
    if not set(cell_columns) <= set(frame):
        return frame
    keys = [*cell_columns, "method", *extra_keys]
    reject_conflicting_rows(frame, keys, values)
    return frame.drop_duplicates(get_present_columns(frame, [*CASE_COLUMNS, *SAMPLE_COLUMNS, *keys]))


def _get_prompt_columns(frame: pd.DataFrame) -> list[str]:
    """Return the columns that identify a prompt in a per-prompt frame: the factors and the labels of `by`.

    They precede `answer`. `pd.concat` appends those that only a later frame has, with missing values for the others.
    A complete column after `answer` is a score or the user's annotation.
    """
    columns = list(frame.columns)
    answer_index = columns.index("answer" if "answer" in frame else "predicted")
    appended_columns = [column for column in columns[answer_index:] if frame[column].hasnans]
    result_columns = {"answer", "foil", "predicted", "recovered", "empty_reason", *TOKEN_COLUMNS}
    result_columns |= {
        column
        for column in columns
        if str(column).startswith(("baseline_", "partner_")) or f"baseline_{column}" in frame
    }
    return [column for column in [*columns[:answer_index], *appended_columns] if column not in result_columns]


def _require_constant(frame: pd.DataFrame, keys: Sequence[str], numbers: pd.DataFrame) -> None:
    """Raise `ValueError` if a column of `numbers` varies among rows of `frame` that agree in `keys`."""
    groupers = [frame[key] for key in keys] or [pd.Series(0, index=frame.index)]
    grouped = numbers.astype(float).groupby(groupers, sort=False, dropna=False, observed=True)
    has_conflict = (grouped.max() - grouped.min() > RESULT_ATOL).to_numpy().any(axis=1)
    if has_conflict.any():
        raise ValueError(_format_conflict_message(frame[grouped.ngroup() == has_conflict.argmax()], keys))


def _format_conflict_message(rows: pd.DataFrame, keys: Sequence[str]) -> str:
    condition = ", ".join(f"{key} = {rows[key].iloc[0]}" for key in keys)
    short_condition = textwrap.shorten(condition, 200, placeholder=" …")
    cause = f"The frame has different numbers for the same condition ({short_condition}), which must not be averaged."
    string_columns = [column for column in rows if pd.api.types.is_string_dtype(rows[column]) and column != "predicted"]
    hint = "Give each of the joined frames its own value in a `model` or `domain` column"
    if differing_columns := get_varying_columns(rows, ["layer", "term", *CONDITION_COLUMNS, *string_columns]):
        return f"{cause} The rows differ in {differing_columns[0]!r}. {hint}, or keep one {differing_columns[0]!r}."
    return f"{cause} {hint}."
