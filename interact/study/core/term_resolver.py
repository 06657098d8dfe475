"""Resolution of term names: terms of factors, the rest, and the part of the activations that a label explains."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from jaxtyping import Int

from interact import notation
from interact.anova.names import REST, Axes, Term, TermNameError, format_term_name, list_terms_for_axes, parse_sum
from interact.design.design import Design
from interact.design.labels.relations import Labels
from interact.storage.digests import compute_digest
from interact.study.core.decomposition import Decomposition
from interact.validation import validate_each, validate_str


class _CanonicalName(str):
    """The canonical name of a term or a sum, with a key that does not depend on the names of factors and labels."""

    cache_key: str


class TermResolver:
    """Resolves the `term` and `terms` arguments of one call to the canonical names that results use.

    A term is given as its name, as a sum of names, or as a function that labels the cells.
    """

    def __init__(self, design: Design, decomposition: Decomposition) -> None:
        self._design = design
        self._decomposition = decomposition
        self.labels: dict[str, Labels] = {}
        """The labels that are used as terms, by name."""

    def resolve_or_all(self, terms: Any) -> list[str]:
        """Return the canonical names of `terms`, or of all terms if it is None."""
        if terms is None:
            return self._format_names(self._decomposition.terms)
        return validate_each("terms", terms, self._resolve_name)

    def resolve_or_interactions(self, terms: Any) -> list[str]:
        """Resolve `terms`. None selects the interactions, or all terms if the design has no interaction."""
        all_terms = self._decomposition.terms
        higher_order = [term for term in all_terms if term == REST or len(term) > 1]
        return (
            self._format_names(higher_order if set(higher_order) - {REST} else all_terms)
            if terms is None
            else self.resolve_or_all(terms)
        )

    def resolve_or_main(self, terms: Any) -> list[str]:
        """Resolve `terms`. None selects the paper's main terms that the design has, or else the interactions."""
        paper_terms = [
            term for term in notation.list_main_terms(len(self._design.names)) if term in self._decomposition.terms
        ]
        return self._format_names(paper_terms) if terms is None and paper_terms else self.resolve_or_interactions(terms)

    def resolve_sum(self, term: Any) -> str:
        """Return the canonical name of a term or a sum of terms."""
        return self._resolve_name("term", term)

    def resolve_single(self, term: Any) -> str:
        """Return the canonical name of `term`. Reject a sum, and the mean."""
        name = self.resolve_sum(term)
        self._parse_single(name)
        return name

    def get_axes(self, name: str) -> Axes:
        """Return the factor axes of the single term `name`. The rest and labels may depend on all factors."""
        term = self._parse_single(name)
        return self._design.cells.axes if isinstance(term, str) else term

    def is_factor_term(self, name: str) -> bool:
        return not isinstance(self._parse_single(name), str)

    def parse_summands(self, name: str) -> list[Term]:
        return parse_sum(name, self._design.names, [*self._decomposition.terms, *self.labels])

    def is_zero_at(self, name: str, seen_axes: Axes) -> bool:
        """Return whether the term or sum `name` is zero at a token that has seen only the factors `seen_axes`."""
        present = [
            (),
            *list_terms_for_axes(self._design.names, self._design.order, seen_axes),
            *(self.labels if seen_axes else ()),
        ]
        return not any(part in present for part in self.parse_summands(name))

    def get_default_relation(self, name: str) -> Labels | None:
        """Return the default relation of the single term `name`. The rest uses that of the highest-order term."""
        return None if name in self.labels else self._design.get_default_relation(self.get_axes(name))

    def get_cell_classes(self, name: str) -> Int[np.ndarray, "*cells"]:
        """Return a class index for each cell. The term or sum `name` is constant within a class."""
        names = self._format_names(part for part in self.parse_summands(name) if part)
        if names and names[0] in self.labels:
            return self.labels[names[0]].codes
        return self._design.cells.compute_group_indices(set().union(*map(self.get_axes, names)))

    def _resolve_name(self, argument_name: str, term: Any) -> str:
        if callable(term):
            return self._register_label(term)
        expression = validate_str(argument_name, term)
        for part in map(str.strip, expression.split("+")):
            if part in self._design.columns.names and not self._is_taken(part):
                self._register_label(part)
        parts = self.parse_summands(expression)
        if any(part in self.labels for part in parts) and sum(map(bool, parts)) > 1:
            raise ValueError(
                f"The sum {expression!r} includes a label, whose effect overlaps with other terms. Name one."
            )
        return self._format_sum(parts)

    def _register_label(self, relation: Any) -> str:
        labels = self._design.compute_labels(relation)
        if len(labels.classes) < 2:
            raise ValueError(f"{labels.name} is {labels.classes[0]!r} in every cell, so it explains nothing.")
        name = labels.name
        suffix = 1
        while self._is_taken(name):
            suffix += 1
            name = f"{labels.name}_{suffix}"
        self.labels[name] = labels
        return self._format_sum([name])

    def _is_taken(self, name: str) -> bool:
        with suppress(TermNameError):
            return bool(self.parse_summands(name))
        return name == "whole"

    def _parse_single(self, name: str) -> Term:
        first, *others = self.parse_summands(name)
        if others or not first:
            raise ValueError(f"This takes a single term other than the mean, not {name!r}.")
        return first

    def _format_names(self, terms: Iterable[Term]) -> list[str]:
        return [self._format_sum([term]) for term in terms]

    def _format_sum(self, terms: list[Term]) -> _CanonicalName:
        name = _CanonicalName("+".join(format_term_name(term, self._design.names) for term in terms))
        name.cache_key = compute_digest([self.labels[term].codes if term in self.labels else term for term in terms])
        return name
