"""Decomposition of a design's activations: by marginal means on a full grid, and otherwise by least squares."""

from functools import cache, cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interact.anova import Terms
from interact.anova.fit import Fit
from interact.anova.names import Axes, Term, format_term_name, list_all_terms, list_terms_for_axes
from interact.anova.terms import IndexedVectors, compute_marginal_terms, promote_to_float32
from interact.design.design import Design
from interact.engine import Recording
from interact.progress import Progress


class Decomposition:
    """Splits activations into terms. A fit is computed lazily, once for each set of factors that a token has seen."""

    def __init__(self, design: Design, device: torch.device, progress: Progress) -> None:
        self._design = design
        self.device = device
        self._progress = progress
        self._fits: dict[Axes, Fit] = {}
        self._get_representatives = cache(design.cells.find_representatives)

    @cached_property
    def fit(self) -> Fit | None:
        """The least-squares fit over all factors, or None on a full grid."""
        design = self._design
        if design.cells.is_grid:
            return None
        fit = self._get_fit(self._design.cells.axes)
        if empty_terms := [term for term in list_all_terms(design.names, design.order) if term not in fit.terms]:
            names = ", ".join(format_term_name(term, design.names) for term in empty_terms)
            message = f"The cells leave no degrees of freedom for {names} beside the lower terms."
            self._progress.log_once(message, always=True)
        return fit

    @cached_property
    def terms(self) -> list[Term]:
        """All terms except the mean."""
        return self.fit.terms if self.fit else list_all_terms(self._design.names, self._design.order)

    def reshape_to_grid(self, recording: Recording, seen_axes: Axes) -> Float[Tensor, "... width"]:
        """Index `recording` by cell, in at least float32. Cells that agree on `seen_axes` share one vector."""
        shape = self._design.shape
        if seen_axes == self._design.cells.axes:
            return promote_to_float32(recording.select_all_rows().to(self.device)).unflatten(0, shape)
        cells = self._get_representatives(seen_axes)
        return (
            promote_to_float32(recording.select_rows(cells.ravel()).to(self.device))
            .unflatten(0, cells.shape)
            .expand(*shape, -1)
        )

    def decompose(self, values: Float[Tensor, "... width"], seen_axes: Axes) -> Terms:
        """Decompose `values`. Terms that involve a factor outside `seen_axes` are exactly zero."""
        design = self._design
        if seen_axes == self._design.cells.axes:
            return self.fit(values) if self.fit else compute_marginal_terms(values, design.names, design.order)
        zero = values.new_zeros(*(1 for _ in design.shape), *values.shape[len(design.shape) :])
        parts: dict[Term, Tensor | IndexedVectors] = {term: self._expand_term(term, zero) for term in [(), *self.terms]}
        return Terms(values, design.names, parts | self._decompose_seen(values, seen_axes))

    def _decompose_seen(
        self, values: Float[Tensor, "... width"], seen_axes: Axes
    ) -> dict[Term, Tensor | IndexedVectors]:
        design = self._design
        if design.cells.is_grid:
            seen_slices = tuple(slice(None) if axis in seen_axes else slice(1) for axis in self._design.cells.axes)
            marginals = compute_marginal_terms(values[seen_slices], design.names, design.order)
            terms: list[Term] = [(), *list_terms_for_axes(design.names, design.order, seen_axes)]
            return {term: self._expand_term(term, marginals[format_term_name(term, design.names)]) for term in terms}
        if len(seen_axes) > 1:
            return dict(self._get_fit(seen_axes)(values).term_values)
        mean = values.mean(0, keepdim=True) if seen_axes else values[:1]
        return {(): mean, seen_axes: values - mean} if seen_axes else {(): mean}

    def _get_fit(self, seen_axes: Axes) -> Fit:
        design = self._design
        if seen_axes not in self._fits:
            self._fits[seen_axes] = Fit(
                design.cells.compute_group_indices, design.names, design.order, self.device, seen_axes
            )
        return self._fits[seen_axes]

    def _expand_term(self, term: Term, vectors: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        """Expand `vectors` to the shape that `term` has at the last token."""
        cell_shape = self._design.cells.get_term_shape(self._design.cells.axes if isinstance(term, str) else term)
        return vectors.expand(*cell_shape, *vectors.shape[len(cell_shape) :])
