"""Interventions that move a term along its relation, or to another label (section 5 and appendix I)."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor

from interact.anova import Terms
from interact.design.grid.columns import select_replicate
from interact.design.labels import relations
from interact.design.labels.answers import convert_answer_set, get_answer_texts, is_on_cycle
from interact.design.labels.arithmetic import Coefficients
from interact.design.labels.relations import Labels
from interact.design.values import build_column, convert_label
from interact.errors import UnsupportedError
from interact.runtime.spec import Spec
from interact.study.core.context import Context
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.targets import Targets
from interact.study.interventions import equations
from interact.study.interventions.changes import Changes, compute_changes
from interact.study.interventions.edit_specs import build_edit_spec
from interact.study.interventions.transplant import Donor, DonorSource
from interact.validation import ensure_list, validate_choice, validate_each, validate_float, validate_int

EQUATION_BY_METHOD = {"centroid": equations.steer_by_centroid, "pointwise": equations.steer_pointwise}
BYTES_PER_TARGET = 96
"""Memory for each prompt and target label: its targets and its baseline scores."""


def get_steering_relation(context: Context, term: str, method: str) -> Labels:
    """Return the relation along which `term` is steered, or raise `UnsupportedError` if `method` cannot steer it.

    This is the answer's arithmetic restricted to the term's factors, so that adding δ to it adds δ to the answer. If
    the answer does not depend on all those factors, it is the term's default relation.
    """
    design = context.design
    axes = context.terms.get_axes(term)
    if not design.cyclic or not is_on_cycle(context.answers, design.cells):
        raise UnsupportedError(
            "Steering by δ needs a cyclic design whose answers lie on the cycle. Use steer_to for other labels."
        )
    relation = context.terms.get_default_relation(term)
    answer_coefficients = context.answers.coefficients
    if relation and answer_coefficients and len(axes) > 1 and all(answer_coefficients[axis] for axis in axes):
        term_coefficients = tuple(
            coefficient if axis in axes else 0 for axis, coefficient in enumerate(answer_coefficients)
        )
        relation = relations.label_by_arithmetic(term_coefficients, design.cells)
    if relation is None or relation.coefficients is None:
        raise UnsupportedError(
            f"The term {term} has no relation to steer along. Steer an interaction, or use steer_to."
        )
    if (
        validate_choice("method", method, list(EQUATION_BY_METHOD)) == "pointwise"
        and max(map(abs, relation.coefficients)) > 1
    ):
        raise UnsupportedError(f'No single step of a factor adds 1 to {relation.name}. Use method="centroid".')
    if method == "pointwise" and not design.cells.is_grid:
        raise UnsupportedError(
            'Pointwise steering moves to neighbouring cells, and some are missing. Use method="centroid".'
        )
    return relation


def build_delta_specs(
    context: Context,
    relation_by_term: dict[str, Labels],
    deltas: Any,
    alphas: Any,
    method: str,
    donor: Donor | None,
    locations: list[Location],
    coincident: bool | None,
) -> list[Spec]:
    """Return a spec for each location, term, delta and alpha that has a prompt to score."""
    cycle_size = relations.get_cycle_length(context.design.cells)
    if deltas is None:
        deltas = range(0 if donor else 1, cycle_size)
    targets_by_delta = {
        delta: Targets.from_answers(context, coincident, (context.answers.codes + delta) % cycle_size)
        for delta in validate_each("deltas", deltas, validate_int)
    }

    @cache
    def get_targets(term: str, delta: int) -> Targets:
        """Return the shifted targets of the prompts whose shifted class occurs in the design."""
        codes = relation_by_term[term].codes
        is_reachable = np.isin((codes + delta) % cycle_size, codes)
        return targets_by_delta[delta] if is_reachable.all() else targets_by_delta[delta].select_cells(is_reachable)

    def build_spec(location: Location, term: str, delta: int, alpha: float) -> Spec:
        settings = {"term": term, "method": method, "delta": delta, "alpha": alpha}
        return build_edit_spec(
            context,
            _compute_delta_changes,
            donor.add_replicate_label(location) if donor else location,
            settings,
            get_targets(term, delta),
            coefficients=relation_by_term[term].coefficients,
            source=donor.get_source(location) if donor else None,
            **settings,
        )

    if donor:
        locations = donor.select_locations(locations, relation_by_term)
    settings = itertools.product(
        locations, relation_by_term, targets_by_delta, validate_each("alphas", alphas, validate_float)
    )
    return [spec for spec in itertools.starmap(build_spec, settings) if len(spec.arguments["targets"].cells)]


def _compute_delta_changes(
    context: Context,
    location: Location,
    term: str,
    coefficients: Coefficients,
    method: str,
    delta: int,
    alpha: float,
    source: DonorSource | None,
) -> Changes:
    """Shift `term` by `delta` along the relation `coefficients`, with the vectors of `source` or else its own."""
    relation = context.call.reuse_latest(relations.label_by_arithmetic, coefficients, context.design.cells)

    def apply_steering(address: ActivationAddress, terms: Terms) -> Tensor:
        source_terms = source.donor.get_terms(address) if source else terms
        return EQUATION_BY_METHOD[method](terms, source_terms, term, relation, delta, alpha)

    return compute_changes(context, location, apply_steering)


def get_direction_ids(context: Context, term: str, relation: Labels, method: str) -> np.ndarray:
    """Return an ID for each cell, which is equal for the cells that steering moves by the same vector."""
    return relation.codes if method == "centroid" else context.terms.get_cell_classes(term)


def build_label_specs(
    context: Context,
    relation: Labels,
    labels: Any,
    alphas: Any,
    answer: Callable[..., Any] | None,
    locations: list[Location],
    coincident: bool | None,
) -> list[Spec]:
    """Return a spec for each location, target label and alpha. `labels=None` selects all labels of `relation`."""
    present_codes = np.unique(relation.codes).tolist()
    codes = present_codes if labels is None else _find_label_codes(relation, labels)
    if absent_codes := set(codes) - set(present_codes):
        raise ValueError(f"No prompt has the label {relation.classes[absent_codes.pop()]!r}.")
    max_label_count = int(context.call.engine.scratch_bytes / (BYTES_PER_TARGET * context.design.size))
    if len(codes) > max(1, max_label_count):
        raise MemoryError(
            f"Steering {context.design.size:,} prompts to {len(codes):,} labels does not fit the memory budget. "
            f"Raise memory_gb, or give {max(1, max_label_count):,} labels at a time."
        )
    targets_by_code = {}
    for code in codes:
        targets = _build_label_targets(context, relation, code, answer, coincident).select_cells(relation.codes != code)
        if len(targets.cells):
            targets_by_code[code] = targets
    display_labels = build_column(relation.classes).tolist()

    def build_spec(location: Location, code: int, alpha: float) -> Spec:
        arguments = {"codes": relation.codes, "code": code, "alpha": alpha}
        result_labels = {"label": display_labels[code], "alpha": alpha}
        return build_edit_spec(
            context, _compute_label_changes, location, result_labels, targets_by_code[code], **arguments
        )

    settings = itertools.product(locations, targets_by_code, validate_each("alphas", alphas, validate_float))
    return list(itertools.starmap(build_spec, settings))


def _compute_label_changes(
    context: Context, location: Location, codes: Int[np.ndarray, "*cells"], code: int, alpha: float
) -> Changes:
    return compute_changes(context, location, lambda _, terms: equations.steer_to_label(terms, codes, code, alpha))


def _find_label_codes(relation: Labels, labels: Any) -> list[int]:
    """Return the class index of each of `labels` in `relation`.

    Text is matched before value, so that 1 and True stay distinct where both are labels.
    """
    texts = list(map(str, relation.classes))

    def find_code(_: str, label: Any) -> int:
        label = convert_label(label, "A label")
        if str(label) in texts:
            return texts.index(str(label))
        if label not in relation.classes:
            raise ValueError(f"No prompt has the label {label!r:.80}. The labels are {relation.classes!s:.300}.")
        return relation.classes.index(label)

    return validate_each("labels", ensure_list(labels), find_code)


def _build_label_targets(
    context: Context, relation: Labels, code: int, answer: Callable[..., Any] | None, coincident: bool | None
) -> Targets:
    """Return, as targets, the answer that each prompt would have if its label were class `code` of `relation`."""
    design = context.design
    label = relation.classes[code]
    if answer is not None:
        return Targets.from_answers(context, coincident, _evaluate_answer_codes(context, answer, label))
    if relation.name in design.factors and np.array_equal(relation.codes, design.compute_labels(relation.name).codes):
        return Targets.from_partners(
            context, coincident, design.cells.find_partners(design.names.index(relation.name), code)
        )
    if len(implied_codes := np.unique(context.answers.codes[relation.codes == code])) > 1:
        raise ValueError(
            f"Prompts labelled {label!r} have different answers, so it is unclear what steering should give. "
            f"Pass answer=lambda label, {', '.join(design.names)}: ..."
        )
    return Targets.from_answers(context, coincident, implied_codes)


def _evaluate_answer_codes(context: Context, answer: Any, label: Any) -> np.ndarray:
    """Evaluate `answer` for `label` in every cell, and return each result's index among the design's answers."""
    design = context.design
    answers = context.answers
    if not callable(answer):
        raise ValueError(f"answer must be a function of the label and the values, not {answer!r}.")
    formula = design.columns.build_formula(partial(answer, label))
    by_replicate = design.columns.evaluate_formula(formula, convert_answer_set, "The answer")
    replicates = range(max(len(by_replicate), len(answers.sets)))
    possible_answers = zip(*map(answers.get_sets, replicates), strict=True)
    code_by_texts = {tuple(map(get_answer_texts, sets)): code for code, sets in enumerate(possible_answers)}
    codes = []
    for sets in zip(*(select_replicate(by_replicate, replicate) for replicate in replicates), strict=True):
        if (key := tuple(map(get_answer_texts, sets))) not in code_by_texts:
            answer_text = " | ".join(map(str, sets[0]))
            raise ValueError(f"{answer_text!r:.80} is not an answer of the design. Those are {answers.classes!s:.300}.")
        codes.append(code_by_texts[key])
    return np.reshape(codes, design.shape)
