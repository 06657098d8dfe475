"""Evaluation of the `relation`, `answer` and `foil` arguments for each cell."""

from collections.abc import Sequence
from typing import Any

from interact.design.grid.columns import Columns
from interact.design.labels import answers, arithmetic, relations
from interact.design.labels.answers import Answers, convert_answer_set
from interact.design.labels.functions import Formula, build_formula, build_lookup_formula
from interact.design.labels.relations import Labels
from interact.design.values import convert_label


def resolve_formula(argument: Any, columns: Columns, extra_names: Sequence[str] = ()) -> Formula | None:
    """Return the formula for a function or for the name of a non-factor column, and otherwise None.

    A function may take `extra_names` in addition to the names of the factors and of `columns`.
    """
    if callable(argument) or isinstance(argument, Formula):
        return build_formula(argument, columns.cells.names, [*columns.names, *extra_names])
    return build_lookup_formula(argument) if isinstance(argument, str) and argument in columns.names else None


def build_labels(relation: Any, columns: Columns, cyclic: bool) -> list[Labels]:
    """Label the cells by `relation`. Return a single `Labels` for all replicates, or one for each."""
    cells = columns.cells
    if cell_formula := resolve_formula(relation, columns):
        name = relation if isinstance(relation, str) else getattr(relation, "__name__", "label")
        label_columns = columns.evaluate_formula(cell_formula, convert_label, "The label")
        return [relations.label_by_values(name.replace("<lambda>", "label"), column, cells) for column in label_columns]
    if not isinstance(relation, str):
        raise ValueError(
            f"Cannot label cells by {relation!r}. Give a factor, a slot, arithmetic or a function of the values."
        )
    if relation in cells.factors:
        return [relations.label_by_factor(relation, cells)]
    if not cyclic:
        raise ValueError(
            f"{relation!r} is not among {', '.join([*cells.names, *columns.names])}, and arithmetic needs "
            "cyclic=True. Set that if the values lie on a cycle, or pass a function of the values."
        )
    coefficients, constant = arithmetic.parse_expression(relation, cells.names)
    return [relations.label_by_arithmetic(coefficients, cells, constant)]


def build_answers(argument: Any, description: str, columns: Columns, cyclic: bool) -> Answers | None:
    """Evaluate the `answer` or `foil` argument. A collection gives every cell the same answer set."""
    if argument is None:
        return None
    cell_formula = resolve_formula(argument, columns)
    if isinstance(argument, list | tuple | set | frozenset | range):
        cell_formula = Formula([], lambda: argument)
    if cell_formula:
        return answers.build_answers_from_sets(
            columns.evaluate_formula(cell_formula, convert_answer_set, description), columns.cells, cyclic
        )
    if isinstance(argument, str) and argument not in columns.cells.names and not cyclic:
        raise ValueError(
            f"{description} {argument!r} is no factor, slot or column, and arithmetic needs cyclic=True. "
            f'For the same text in every cell, write ["{argument}"].'
        )
    (labels,) = build_labels(argument, columns, cyclic)
    return answers.build_answers_from_labels(labels, columns.cells, cyclic)
