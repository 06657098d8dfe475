"""Conversion of per-prompt scores to a result frame: per prompt or averaged, and optionally grouped."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from interact import notation
from interact.design.grid.columns import select_replicate
from interact.design.labels.relations import Labels
from interact.design.validation import RESERVED_NAMES
from interact.design.values import build_column
from interact.storage.store import Columns
from interact.study.core.context import Context
from interact.study.core.scores import BUILT_IN_COLUMNS, summarize_scores
from interact.study.core.tokens import merge_columns
from interact.validation import ensure_list, validate_str

type FramePart = pd.DataFrame | dict[str, Any]
"""The per-prompt rows of one group, or their average."""


class FrameBuilder:
    """Builds the result frame that the arguments `by` and `per_prompt` specify."""

    def __init__(self, context: Context, by: Any, per_prompt: bool, has_label_column: bool = False) -> None:
        """Validate `by`. Set `has_label_column` if the experiment's results already have a column `label`."""
        self._context = context
        self._is_per_prompt = per_prompt
        self._reserved_columns = (
            {*RESERVED_NAMES, *BUILT_IN_COLUMNS, *context.metrics.names}
            - {"answer", "foil"}
            - (set() if has_label_column else {"label"})
        )
        self._groupings: dict[str, list[Labels]] = {}
        """For each grouping column, one `Labels` for all replicates, or one per replicate."""
        if by is not None:
            for name, relation in by.items() if isinstance(by, Mapping) else [(None, item) for item in ensure_list(by)]:
                self._add_grouping(name, relation)
            if not self._groupings:
                raise ValueError("by is empty. Name a factor or a label, or leave it out.")

    def get_table_name(self, experiment: str) -> str:
        """Return the name of the stored table: `experiment`, with suffixes for `by` and `per_prompt`."""
        grouped = f"_by_{'_'.join(self._groupings)}" if self._groupings else ""
        return experiment + grouped + ("_per_prompt" if self._is_per_prompt else "")

    def finalize_table(self, experiment: str, frame: pd.DataFrame) -> pd.DataFrame:
        """Store and return `frame`. `Context.finalize_table` adds the suffixes for the locations to its name."""
        return self._context.finalize_table(self.get_table_name(experiment), frame)

    def build_parts(self, labels: dict[str, Any], rows: Columns) -> list[FramePart]:
        """Return one part for each group of `rows`. `labels` must contain "replicate"."""
        replicate = labels["replicate"]
        answers = self._context.tokens.get_answer_trie(replicate)
        parts: list[FramePart] = []
        for group, indices in self.split_cells(replicate, rows["cell"]):
            group_rows = {column: values[indices] for column, values in rows.items()}
            sizes = answers.set_sizes[group_rows["target"]]
            ratios = self._compute_ratios(group_rows, rows)
            if self._is_per_prompt:
                columns = merge_columns(
                    self._build_prompt_columns(labels, group, group_rows),
                    {"chance": sizes / answers.answer_count},
                    ratios,
                )
                parts.append(pd.DataFrame(columns))
            else:
                chance = {"chance": sizes.mean() / answers.answer_count}
                parts.append(merge_columns(labels, group, summarize_scores(group_rows), chance, ratios))
        return parts

    def build_frame(self, parts: Sequence[FramePart]) -> pd.DataFrame:
        """Join `parts`. A per-prompt frame gets `design_id`, so that a figure never pools two designs' prompts."""
        if not self._is_per_prompt:
            return pd.DataFrame(parts)
        return pd.concat(parts, ignore_index=True).assign(design_id=self._context.design_id)

    def _compute_ratios(self, group_rows: Columns, all_rows: Columns) -> dict[str, Any]:
        """Return the columns of a group that are not averages of its rows. A subclass may define some."""
        return {}

    def _add_grouping(self, name: str | None, relation: Any) -> None:
        design = self._context.design
        is_named = isinstance(relation, str) and relation in (*design.names, *design.columns.names)
        is_offset = isinstance(relation, str) and relation in notation.OFFSET_NAMES and design.cyclic and not is_named
        used_columns = {*self._reserved_columns, *self._groupings}
        if name is not None:
            column = validate_str("A name in by", name)
        elif is_named or is_offset:
            column = notation.OFFSET if is_offset else relation
        else:
            column = next(label for label in _iter_numbered_names("label") if label not in used_columns)
        is_shadowing_factor = column in design.names and column != relation
        if column in used_columns or is_shadowing_factor:
            raise ValueError(f'Results already have a column {column!r}. Name it otherwise, as in by={{"name": ...}}.')
        self._groupings[column] = (
            [design.compute_offset_labels()] if is_offset else design.compute_replicate_labels(relation)
        )

    def split_cells(self, replicate: int, cells: np.ndarray) -> Iterator[tuple[dict[str, Any], np.ndarray | slice]]:
        """Yield the labels of each group, and its indices among `cells`."""
        if not self._groupings:
            yield {}, slice(None)
            return
        labellings = {column: select_replicate(labels, replicate) for column, labels in self._groupings.items()}
        class_values = {column: build_column(labels.classes) for column, labels in labellings.items()}
        codes = pd.DataFrame({column: labels.codes.ravel()[cells] for column, labels in labellings.items()})
        groups = codes.groupby(list(codes)).indices
        for _, indices in sorted(groups.items()):
            yield {column: values[codes[column].iloc[indices[0]]] for column, values in class_values.items()}, indices

    def _build_prompt_columns(self, labels: dict[str, Any], group: dict[str, Any], rows: Columns) -> dict[str, Any]:
        """Return per-prompt columns, with the values, answer and predicted token instead of their indices."""
        design = self._context.design
        answers = self._context.answers
        replicate = labels["replicate"]
        scores = dict(rows)
        values = design.cells.build_columns(scores.pop("cell"))
        texts = {"answer": build_column(answers.format_classes(replicate))[scores.pop("target")]}
        if design.foils:
            all_sets = [*answers.format_classes(replicate), *design.foils.format_classes(replicate)]
            texts["foil"] = build_column(all_sets)[scores.pop("foil_set")]
        texts["predicted"] = self._context.tokens.decode_tokens(scores.pop("token"))
        group_columns = {column: label for column, label in group.items() if column not in (*values, *texts)}
        return merge_columns(labels, group_columns, values, {**texts, **scores, "n": 1})


def _iter_numbered_names(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}_{number}" for number in itertools.count(2))
