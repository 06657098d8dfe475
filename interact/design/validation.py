"""Validation that a design's factors, order and slots are consistent."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from interact.design.grid.cells import MAX_PROMPTS
from interact.design.templates.slots import ComputedSlots
from interact.design.templates.template import split_template
from interact.design.values import Value, validate_factor_values
from interact.validation import MAX_LIST_LENGTH, ensure_list, validate_minimum, validate_str

RESERVED_NAMES = {
    *("mean", "whole", "model", "domain", "replicate", "layer", "term", "prompt", "tokens", "answer", "predicted"),
    *("label", "choice", "n", "chance", "alpha", "delta", "control", "method", "mode", "target", "edit", "k"),
}
"""Results have terms or columns of these names, so factors cannot."""
MAX_FACTOR_COUNT = 12
MAX_ORDER = 5


def validate_factors(factors: Any, is_full_grid: bool) -> dict[str, list[Value]]:
    if not isinstance(factors, Mapping):
        raise ValueError(f'The factors must map each name to its values, as in {{"a": [1, 2]}}, not be {factors!r}.')
    values_by_factor = {}
    value_count = 0
    for factor, values in factors.items():
        name = validate_str("A factor's name", factor)
        max_length = MAX_PROMPTS if is_full_grid else MAX_LIST_LENGTH
        values_by_factor[name] = (
            values if isinstance(values, set | frozenset) else ensure_list(values, f"The factor {name}", max_length)
        )
        value_count += len(values_by_factor[name])
        if value_count > MAX_LIST_LENGTH:
            raise ValueError(f"The factors have more than {MAX_LIST_LENGTH:,} values in all, which is the limit.")
    return {factor: validate_factor_values(factor, values) for factor, values in values_by_factor.items()}


def validate_order(order: int | None, factors: Sequence[str], is_sampled: bool) -> int | None:
    """Validate the factors' count and names, and return `order`, or None if it excludes no term."""
    if not 1 <= len(factors) <= MAX_FACTOR_COUNT:
        raise ValueError(
            f"A design takes 1 to {MAX_FACTOR_COUNT} factors, not {len(factors)}. Other slots are replicates."
        )
    if reserved_names := RESERVED_NAMES.intersection(factors):
        raise ValueError(f"Results have a column called {reserved_names.pop()!r}. Give that factor another name.")
    if order is None and is_sampled:
        raise ValueError("A sample cannot show every term. Pass order=, the most factors in a term, such as order=2.")
    effective_order = len(factors) if order is None else min(validate_minimum("order", order, 1), len(factors))
    if effective_order > MAX_ORDER:
        raise ValueError(
            f"A term has at most {MAX_ORDER} factors, and the design has {len(factors)}. Pass order=, such as "
            "order=2, and for a large grid also sample=."
        )
    if effective_order < len(factors) and "rest" in factors:
        raise ValueError('With order=, the higher terms together are called "rest". Give that factor another name.')
    return effective_order if effective_order < len(factors) else None


def validate_replicate(
    replicate: int,
    slot_names: Sequence[str],
    replicate_names: Collection[str],
    factors: Sequence[str],
    columns: Collection[str],
    computed_slots: ComputedSlots,
    answer_inputs: Collection[str],
) -> None:
    """Require a value for each of `slot_names` in `replicate`, and a use of each factor and of `replicate_names`.

    `answer_inputs` are the names that the answer and the foil are computed from.
    """
    input_names = computed_slots.collect_inputs(slot_names)
    for slot in sorted(input_names - {*factors, *columns, *replicate_names, *computed_slots.formulas}):
        raise ValueError(
            f"The slot {{{slot}}} has no value in replicate {replicate}. Make it a factor, compute it with slots=, "
            f"give it a value in every replicate, or write {{{{{slot}}}}} if it is text."
        )
    for factor in factors:
        if factor not in input_names and input_names.isdisjoint(columns):
            raise ValueError(
                f"The factor {factor} is not in the template, and no slot there is computed from it. Add {{{factor}}}, "
                "or drop the factor."
            )
    used_names = computed_slots.collect_inputs([*slot_names, *answer_inputs, *computed_slots.formulas])
    for name in replicate_names:
        if name not in used_names:
            raise ValueError(f"Replicate {replicate} sets {name}, which is not in the template. Remove it there.")


def validate_braces(template: str, names: Collection[str]) -> None:
    """Reject fields such as {day:%A} or {pair[0]}, which `str.format` would fill but a template leaves as text."""
    literal_text = "\0".join(piece if isinstance(piece, str) else "" for piece in split_template(template))
    for match in re.finditer(r"\{(\w+)(?:[.[]\w|:%\w)[^{}\0]*\}", literal_text):
        if match[1] in names:
            raise ValueError(
                f"The template has {match[0]}, but a slot takes only a name and a number's or text's format. "
                "Compute it with slots=, or double the braces if it is text."
            )
