"""Equations 2 and 3: a grid of vectors as an exact sum of terms."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import einops
import numpy as np
import torch
from jaxtyping import Float, Int, Real
from torch import Tensor

from interact.anova.names import REST, Axes, Term, TermNameError, format_term_name, list_all_terms, parse_sum
from interact.validation import validate_arguments, validate_minimum, validate_str


@dataclass(frozen=True)
class IndexedVectors:
    """A term in compressed form: its unique vectors, and each cell's index into them."""

    vectors: Float[Tensor, "vector *features"]
    index: Int[Tensor, "*cells"]

    def to(self, device: torch.device) -> "IndexedVectors":
        return IndexedVectors(self.vectors.to(device), self.index.to(device))


class Terms(Mapping[str, Tensor]):
    """A mapping from term names to tensors, which sum to `activations` and broadcast against it.

    On a full grid, a term keeps every factor's axis, with size 1 for the factors that it does not depend on.

    Args:
        activations: The tensor that was decomposed.
        factors: The factor names.
        term_values: The value of each term.
        labels: The effect of each label. They are indexed by name like terms, but overlap with the terms.
    """

    def __init__(
        self,
        activations: Float[Tensor, "..."],
        factors: Sequence[str],
        term_values: Mapping[Term, Tensor | IndexedVectors],
        labels: Mapping[str, IndexedVectors] | None = None,
    ) -> None:
        self.activations = activations
        self.factors = tuple(factors)
        self.term_values = term_values
        self.labels = labels or {}
        self._entries: dict[Term, Tensor | IndexedVectors] = dict(term_values)
        self._entries.update(self.labels.items())

    def __getitem__(self, name: str) -> Float[Tensor, "..."]:
        values = map(self._entries.__getitem__, self._parse_name(name))
        return reduce(
            torch.add, (value.vectors[value.index] if isinstance(value, IndexedVectors) else value for value in values)
        )

    def __iter__(self) -> Iterator[str]:
        return (format_term_name(term, self.factors) for term in self.term_values)

    def __len__(self) -> int:
        return len(self.term_values)

    def __repr__(self) -> str:
        return f"Terms({', '.join(self)}; of a tensor of shape {tuple(self.activations.shape)})"

    def compute_squared_norms(self, name: str) -> Float[Tensor, "..."]:
        """Return the squared norms of `self[name]`, computed once for each unique vector."""
        first_term, *other_terms = self._parse_name(name)
        value = self._entries[first_term]
        if isinstance(value, IndexedVectors) and not other_terms:
            return compute_squared_norms(value.vectors)[value.index]
        return compute_squared_norms(self[name])

    def to(self, device: torch.device) -> "Terms":
        """Return the terms on `device`, without labels."""
        term_values = {term: value.to(device) for term, value in self.term_values.items()}
        return Terms(self.activations.to(device), self.factors, term_values)

    def clone(self) -> "Terms":
        """Return a copy, without labels, whose tensors may be modified in place."""
        term_values = {
            term: value if isinstance(value, IndexedVectors) else value.clone()
            for term, value in self.term_values.items()
        }
        return Terms(self.activations.clone(), self.factors, term_values)

    def rename_factors(self, factors: Sequence[str]) -> "Terms":
        """Return the same tensors with `factors` as the factor names."""
        return Terms(self.activations, factors, self.term_values)

    def with_labels(self, labels: Mapping[str, Int[Tensor, "*cells"]]) -> "Terms":
        """Return the same terms plus the effect E[φ | label] − μ of each labelling of the cells in `labels`."""
        effects = {name: self._compute_label_effect(codes) for name, codes in labels.items()}
        return Terms(self.activations, self.factors, self.term_values, effects)

    def _compute_label_effect(self, codes: Int[Tensor, "*cells"]) -> IndexedVectors:
        class_sizes = codes.flatten().bincount().clamp(min=1)
        index = codes.to(self.activations.device)
        centred = (self.activations - self["mean"]).flatten(0, codes.ndim - 1)
        sums = centred.new_zeros(len(class_sizes), *centred.shape[1:]).index_add_(0, index.flatten(), centred)
        return IndexedVectors(torch.einsum("c...,c->c...", sums, 1 / class_sizes.to(sums)), index)

    def _parse_name(self, name: str) -> list[Term]:
        try:
            return parse_sum(name, self.factors, self._entries)
        except TermNameError as error:
            raise KeyError(str(error)) from None


def compute_squared_norms(vectors: Float[Tensor, "*cells d_model"]) -> Float[Tensor, "*cells"]:
    """Return ‖v‖² along the last axis, without allocating a squared copy of `vectors`."""
    return torch.linalg.vector_norm(collapse_broadcast_axes(vectors), dim=-1).square().expand(vectors.shape[:-1])


def collapse_broadcast_axes(vectors: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    """Undo `expand`: return a view of `vectors` with size 1 along each leading axis of stride 0."""
    if all(vectors.stride()):
        return vectors
    return vectors[tuple(slice(None) if stride else slice(1) for stride in vectors.stride()[:-1])]


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Cast `tensor` to float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@validate_arguments
def decompose(
    tensor: Real[Tensor, "..."] | Real[np.ndarray, "..."], factors: Iterable[str], order: int | None = None
) -> Terms:
    """Decompose a tensor into ANOVA terms (equations 2 and 3), in at least float32.

    >>> terms = decompose(torch.tensor([[1.0, 2.0], [3.0, 8.0]]), "AB")
    >>> terms["mean"].item(), terms["A"].tolist(), terms["AB"].tolist()
    (3.5, [[-2.0], [2.0]], [[1.0, -1.0], [-1.0, 1.0]])

    Args:
        tensor: The values, with one leading axis for each factor. Later axes, such as layer and d_model, are preserved.
        factors: The names of the leading axes.
        order: The maximum number of factors in a term. All higher terms are summed into "rest".

    Returns:
        A mapping from term names to tensors, which sum to `tensor`.
    """
    tensor = torch.as_tensor(tensor)
    factors = [validate_str("A factor's name", factor) for factor in factors]
    if len(set(factors)) < len(factors) or not 0 < len(factors) <= tensor.ndim:
        raise ValueError(
            f"Cannot decompose a tensor of shape {tuple(tensor.shape)} with factors={list(factors)}. "
            "Give each leading axis a unique name."
        )
    terms = compute_marginal_terms(
        promote_to_float32(tensor), factors, None if order is None else validate_minimum("order", order, 1)
    )
    if not terms["mean"].isfinite().all():  # any NaN or infinity propagates to the mean
        raise FloatingPointError("Cannot decompose: tensor has values that are not finite.")
    return terms


def compute_marginal_terms(activations: Float[Tensor, "..."], factors: Sequence[str], order: int | None) -> Terms:
    """Decompose `activations` on a full grid without validation, which would force a host sync.

    Along each factor in turn, every partial term is split into its mean and its deviation from that mean. This yields
    equation 3's terms in two passes over the tensor for each factor.
    """
    max_order = order or len(factors)
    partial_terms: dict[Axes, Tensor] = {(): activations}
    for axis in range(len(factors)):
        leading_axes = " ".join(f"factor{index}" for index in range(axis))
        for axes, value in list(partial_terms.items()):
            mean = einops.reduce(value, f"{leading_axes} reduced ... -> {leading_axes} 1 ...", "mean")
            partial_terms[axes] = mean
            if len(axes) < max_order:
                is_read_only = value is activations or value.requires_grad
                partial_terms[(*axes, axis)] = value - mean if is_read_only else value.sub_(mean)
    terms = [(), *list_all_terms(factors, max_order)]
    term_values: dict[Term, Tensor] = {term: partial_terms[term] for term in terms if not isinstance(term, str)}
    if REST in terms:
        term_values[REST] = reduce(torch.sub, partial_terms.values(), activations)
    return Terms(activations, factors, term_values)
