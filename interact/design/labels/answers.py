"""The correct answers, or the foils, of each cell."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from interact.design.grid.cells import Cells
from interact.design.grid.columns import select_replicate
from interact.design.labels import arithmetic, relations
from interact.design.labels.arithmetic import Coefficients
from interact.design.labels.relations import Labels, get_cycle_length, label_by_arithmetic
from interact.design.values import Value, convert_answer
from interact.validation import ensure_list, unwrap_scalar

AnswerSet = tuple[Value, ...]
"""Answers of which any is correct."""


@dataclass(frozen=True)
class Answers(Labels):
    """Labels whose classes are answer sets. The cells of a class have the same answers in every replicate."""

    sets: Sequence[Sequence[AnswerSet]] = field(kw_only=True)
    """The answer set of each class, in a single sequence for all replicates or in one for each."""

    def get_sets(self, replicate: int) -> Sequence[AnswerSet]:
        """Return the answer set of each class in `replicate`."""
        return select_replicate(self.sets, replicate)

    def expand_to_cells(self) -> list[list[Value | AnswerSet]]:
        """Return each cell's answer, or its tuple of several, in one column for all replicates or one for each."""
        codes = self.codes.ravel().tolist()
        return [[sets[code] if len(sets[code]) > 1 else sets[code][0] for code in codes] for sets in self.sets]

    def format_classes(self, replicate: int) -> list[Value]:
        """Return the display value of each class in `replicate`. Several answers are joined with "|"."""
        return list(map(_format_answer_set, self.get_sets(replicate)))


def convert_answer_set(answers: Any, description: str) -> AnswerSet:
    answers = unwrap_scalar(answers)
    if isinstance(answers, str | bytes | Mapping) or not isinstance(answers, Iterable):
        return (convert_answer(answers, description),)
    answer_by_text = {
        str(answer): answer for answer in (convert_answer(item, description) for item in ensure_list(answers))
    }
    if not answer_by_text:
        raise ValueError(f"{description} is an empty set. Every cell needs one, so leave such cells out with where=.")
    ordered_texts = sorted(answer_by_text) if isinstance(answers, set | frozenset) else answer_by_text
    return tuple(answer_by_text[text] for text in ordered_texts)


def get_answer_texts(answers: AnswerSet) -> frozenset[str]:
    return frozenset(map(str, answers))


def build_answers_from_sets(sets_by_replicate: list[list[AnswerSet]], cells: Cells, cyclic: bool) -> Answers:
    """Create `Answers` from each cell's answer set, in a single list for all replicates or in one for each."""
    first_sets, *other_replicates = sets_by_replicate
    is_same_in_replicates = all(
        list(map(get_answer_texts, other_sets)) == list(map(get_answer_texts, first_sets))
        for other_sets in other_replicates
    )
    if is_same_in_replicates and all(len(answers) == 1 for answers in first_sets):
        return build_answers_from_labels(
            relations.label_by_values("answer", (answer for (answer,) in first_sets), cells), cells, cyclic
        )
    classes: dict[tuple[frozenset[str], ...], int] = {}
    codes = [
        classes.setdefault(tuple(map(get_answer_texts, cell_sets)), len(classes))
        for cell_sets in zip(*sets_by_replicate, strict=True)
    ]
    _, first_cells = np.unique(codes, return_index=True)
    sets = tuple(tuple(replicate_sets[cell] for cell in first_cells) for replicate_sets in sets_by_replicate)
    return Answers("answer", np.reshape(codes, cells.shape), list(map(_format_answer_set, sets[0])), sets=sets)


def build_answers_from_labels(labels: Labels, cells: Cells, cyclic: bool) -> Answers:
    """Create `Answers` in which the label of each class is its only answer."""
    if labels.coefficients is not None:
        labels = _map_to_cycle_values(labels, cells)
    elif cyclic:
        labels = _order_by_cycle(labels, cells)
    sets = (tuple((answer,) for answer in labels.classes),)
    return Answers("answer", labels.codes, labels.classes, labels.coefficients, sets=sets)


def validate_alternatives(
    answers: Answers | None, foils: Answers | None, cells: Cells, cyclic: bool, space: bool | None
) -> None:
    """Require an alternative to the answer, a foil or another cell's answer, in each cell that is scored by default."""
    if answers is None:
        if foils:
            raise ValueError("A foil is compared with the answer, and the design has none. Pass answer= too.")
        return
    if foils is None:
        if len(answers.classes) < 2:
            raise ValueError(
                f"The answer is {answers.classes[0]!r} for every prompt. Let it depend on the values, or give a foil."
            )
        return
    is_scored = ~(cells.find_coincident() & cyclic)
    scored_cells = np.flatnonzero(is_scored)
    _, first_cells = np.unique((answers.codes * len(foils.classes) + foils.codes)[is_scored], return_index=True)
    for replicate in range(max(len(answers.sets), len(foils.sets))):
        for cell in np.sort(scored_cells[first_cells]).tolist():
            sets = [labels.get_sets(replicate)[labels.codes.flat[cell]] for labels in (answers, foils)]
            answer_texts, foil_texts = (
                get_answer_texts(answer_set) if space is False else set(_strip_leading_spaces(answer_set))
                for answer_set in sets
            )
            if shared_texts := answer_texts & foil_texts:
                raise ValueError(
                    f"For {cells[cell]}, {min(shared_texts)!r} is both an answer and a foil. "
                    "Leave such cells out with where=."
                )


def is_on_cycle(answers: Labels, cells: Cells) -> bool:
    """Return whether the classes of `answers` are the values of a factor, in that factor's order."""
    return any(
        _strip_leading_spaces(answers.classes) == _strip_leading_spaces(values) for values in cells.factors.values()
    )


def _format_answer_set(answers: AnswerSet) -> Value:
    return answers[0] if len(answers) == 1 else " | ".join(map(str, answers))


def _strip_leading_spaces(values: Sequence[Value]) -> list[str]:
    return [str(value).removeprefix(" ") for value in values]


def _order_by_cycle(labels: Labels, cells: Cells) -> Labels:
    """Reorder classes that are the values of a cycle into its order, so that answers can be shifted along it."""
    texts = _strip_leading_spaces(labels.classes)
    for cycle in cells.factors.values():
        order = _strip_leading_spaces(cycle)
        if sorted(texts) == sorted(order):
            codes = np.array([order.index(text) for text in texts])[labels.codes]
            classes = [labels.classes[texts.index(text)] for text in order]
            has_same_spelling = list(map(str, classes)) == list(map(str, cycle))
            return Labels("answer", codes, cycle if has_same_spelling else classes, _infer_coefficients(codes, cells))
    return labels


def _map_to_cycle_values(labels: Labels, cells: Cells) -> Labels:
    total = sum(labels.coefficients or ())
    if total != 1:
        raise ValueError(
            f"The answer {labels.name!r} depends on where the cycle starts, because its coefficients sum to {total} "
            "and not to 1. Pass a function of the values instead."
        )
    if len(cycles := {tuple(map(str, values)) for values in cells.factors.values()}) > 1:
        raise ValueError(
            f"The factors have {len(cycles)} different cycles, so it is unclear on which the answer lies. "
            "Give them the same values in the same order, or pass a function of the values."
        )
    return Labels("answer", labels.codes, cells.factors[cells.names[0]], labels.coefficients)


def _infer_coefficients(codes: np.ndarray, cells: Cells) -> Coefficients | None:
    """Return the coefficients if `codes` are an affine function of the levels modulo the cycle, and otherwise None."""
    period = get_cycle_length(cells)
    steps = []
    for axis, levels in enumerate(cells.get_levels()):
        next_cells = cells.find_partners(axis, (levels + 1) % period).ravel()
        if (next_cells < 0).all():
            return None
        cell = (next_cells >= 0).argmax()
        steps.append(int(codes.flat[next_cells[cell]] - codes.flat[cell]))
    coefficients = tuple(arithmetic.center_residue(step, period) for step in steps)
    constants = (codes - label_by_arithmetic(coefficients, cells).codes) % period
    return coefficients if len(np.unique(constants)) == 1 else None
