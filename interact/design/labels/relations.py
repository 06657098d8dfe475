"""Labellings of the cells: by a factor, by arithmetic on a cycle, or by a function of the values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from interact.design.grid.cells import Cells
from interact.design.labels import arithmetic
from interact.design.labels.arithmetic import Coefficients
from interact.design.values import FrozenList, Value


@dataclass(frozen=True)
class Labels:
    """The class of every cell under one relation."""

    name: str
    codes: Int[np.ndarray, "*cells"]
    classes: Sequence[Value]
    """The label that each code stands for."""
    coefficients: Coefficients | None = None

    def __post_init__(self) -> None:
        self.codes.flags.writeable = False
        object.__setattr__(self, "classes", FrozenList(self.classes))


def label_by_values(name: str, labels: Iterable[Value], cells: Cells) -> Labels:
    """Make a class of each distinct text, so that True, 1 and 1.0 stay apart, and sort the classes by value.

    Where text and numbers are mixed, all are ordered as text.
    """
    labels = list(labels)
    texts = list(map(str, labels))
    is_mixed = len({isinstance(label, str) for label in labels}) > 1
    label_by_text = dict(zip(texts, texts if is_mixed else labels, strict=True))
    sorted_texts = sorted(label_by_text, key=lambda text: (label_by_text[text], text))
    code_by_text = {text: code for code, text in enumerate(sorted_texts)}
    codes = np.reshape([code_by_text[text] for text in texts], cells.shape)
    return Labels(name, codes, [label_by_text[text] for text in sorted_texts])


def label_by_factor(factor: str, cells: Cells) -> Labels:
    return Labels(factor, cells.get_levels()[cells.names.index(factor)], cells.factors[factor])


def label_by_arithmetic(coefficients: Coefficients, cells: Cells, constant: int = 0) -> Labels:
    """Label each cell by `coefficients` · level indices + `constant`, modulo the cycle's length."""
    length = get_cycle_length(cells)
    codes = (np.tensordot(coefficients, cells.get_levels(), 1) + constant) % length
    return Labels(arithmetic.format_expression(coefficients, cells.names), codes, range(length), coefficients)


def get_cycle_length(cells: Cells) -> int:
    return len(cells.factors[cells.names[0]])


def validate_cycle(cells: Cells) -> None:
    """Require equal level counts in all factors, and the same order in factors that have the same values."""
    if len({len(values) for values in cells.factors.values()}) > 1:
        raise ValueError(
            f"The factors of a cyclic design need equally many values, but they have {cells}. "
            "Even them out, or leave out cyclic=True."
        )
    first_by_values: dict[frozenset[str], tuple[str, list[str]]] = {}
    for factor, values in cells.factors.items():
        order = [str(value).strip().casefold() for value in values]
        other_factor, other_order = first_by_values.setdefault(frozenset(order), (factor, order))
        if order != other_order:
            raise ValueError(
                f"The factors {other_factor} and {factor} have the same values in different orders, so they lie on "
                "different cycles. List both in the order of the cycle."
            )
