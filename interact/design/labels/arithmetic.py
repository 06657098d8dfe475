"""Parsing (without `eval`), formatting and enumeration of arithmetic on a cycle, such as "C + B - A"."""

import ast
import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

Coefficients = tuple[int, ...]
"""One integer for each factor."""


def parse_expression(text: str, factors: Sequence[str]) -> tuple[Coefficients, int]:
    """Parse `text` as a linear expression in `factors`, and return its coefficients and its constant.

    >>> parse_expression("C + (B - A)", "ABC"), parse_expression("2A - 3*B + 1", "AB")
    (((-1, 1, 1), 0), ((2, -3), 1))
    """

    def evaluate_node(node: ast.expr) -> np.ndarray:
        match node:
            case ast.Name(id=name) if name in factors:
                return np.array([*(int(factor == name) for factor in factors), 0])
            case ast.Constant(value=int(number)):
                return np.array([0] * len(factors) + [number])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -evaluate_node(operand)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return evaluate_node(left) + evaluate_node(right)
            case ast.BinOp(left=left, op=ast.Sub(), right=right):
                return evaluate_node(left) - evaluate_node(right)
            case ast.BinOp(left=ast.Constant(value=int(number)), op=ast.Mult(), right=other):
                return number * evaluate_node(other)
            case ast.BinOp(left=other, op=ast.Mult(), right=ast.Constant(value=int(number))):
                return number * evaluate_node(other)
        raise SyntaxError

    expression = re.sub(r"\b(\d+)\s*(?=[^\W\d]|\()", r"\1*", text.strip().replace("−", "-"))
    try:
        *coefficients, constant = evaluate_node(ast.parse(expression, mode="eval").body).tolist()
    except SyntaxError:
        raise ValueError(
            f"Cannot read {text!r} as arithmetic on the cycle. Add and subtract whole multiples of the factors "
            f"({', '.join(factors)}). For anything else, pass a function of the values."
        ) from None
    return tuple(coefficients), constant


def format_expression(coefficients: Coefficients, factors: Sequence[str]) -> str:
    """Format `coefficients` as an expression in `factors`, as a user would write it.

    >>> format_expression((-1, 1, 1), "ABC"), format_expression((1, 2, 0), "ABC")
    ('C + B - A', 'A + 2B')
    """
    parts = [(number, name) for number, name in zip(coefficients, factors, strict=True) if number]
    if min(coefficients) < 0:
        parts.reverse()
        parts.sort(key=lambda part: part[0] < 0)
    summands = []
    for number, name in parts:
        sign = "-" if number < 0 else "+"
        multiple = abs(number) if abs(number) > 1 else ""
        summands.append(f"{sign} {multiple}{name}")
    return " ".join(summands).removeprefix("+ ")


def center_residue(number: int, cycle_length: int) -> int:
    """Return the residue of `number` modulo `cycle_length` that is nearest to zero."""
    return cycle_length // 2 - (cycle_length // 2 - number) % cycle_length


def list_distinct_relations(order: int, cycle_length: int) -> list[Coefficients]:
    """List each relation of `order` factors once. Of multiples that give the same clusters, keep the simplest.

    >>> list_distinct_relations(2, 5)
    [(1, 1), (1, 2), (2, 1), (-1, 1)]
    """
    units = [unit for unit in range(1, cycle_length) if math.gcd(unit, cycle_length) == 1]

    def get_complexity_key(relation: Coefficients) -> tuple[object, ...]:
        return sum(map(abs, relation)), sum(number < 0 for number in relation), relation

    def simplify_relation(relation: Coefficients) -> Coefficients:
        multiples = (tuple(center_residue(unit * number, cycle_length) for number in relation) for unit in units)
        return min(multiples, key=get_complexity_key)

    return list(dict.fromkeys(map(simplify_relation, itertools.product(range(1, cycle_length), repeat=order))))
