"""The terms of an incomplete design: Hooker's generalised functional ANOVA (2007), by least squares.

A term has a coefficient for each combination of its factors' levels that occurs in a cell. The design matrix Z selects
the coefficients that each cell sums. The constraints Cβ = 0 make each term orthogonal, over the cells, to every
function of a proper subset of its factors. They only select among solutions with the same residual, so the fit solves
(ZᵀZ + CᵀC) β = Zᵀφ. That matrix depends only on the cells, and is singular if and only if terms are confounded.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.sparse import block_diag, csr_array, diags_array
from torch import Tensor
from torch.nn.functional import embedding_bag

from interact.anova.names import REST, Axes, Term, format_term_name, list_terms_for_axes
from interact.anova.terms import IndexedVectors, Terms, compute_squared_norms, promote_to_float32
from interact.errors import UnsupportedError

CellGrouper = Callable[[Axes], Int[np.ndarray, " cell"]]
"""Returns a group index from 0 for each cell. Cells with the same levels of the factors in `Axes` share a group."""
ZERO_TOLERANCE = 1e-9
"""A pivot or an energy below this, on a scale of 1, is zero up to rounding."""
MAX_CHUNK_ELEMENTS = 2**21
"""The maximum number of (cell, coefficient) pairs that are materialised at a time."""


class Fit:
    """Least-squares decomposition of any activations on one set of cells.

    The last term, which is the highest interaction or "rest", is the residual of the others.
    """

    def __init__(
        self,
        group_cells: CellGrouper,
        factors: Sequence[str],
        order: int | None,
        device: torch.device,
        seen_axes: Axes | None = None,
    ) -> None:
        """Invert the normal equations for activations that depend only on `seen_axes`: two or more, by default all."""
        *fitted_terms, self._residual_term = list_terms_for_axes(
            factors, order, seen_axes or tuple(range(len(factors)))
        )
        self._factors = factors
        self._fitted_terms = [axes for axes in fitted_terms if not isinstance(axes, str)]
        group_indices = [group_cells(axes) for axes in self._fitted_terms]
        self._coefficient_counts = [int(indices.max()) + 1 for indices in group_indices]
        self._group_indices = torch.from_numpy(np.stack(group_indices))
        """[term, cell]: the index of each cell's coefficient within the term."""
        columns = np.column_stack(group_indices) + np.cumsum([0, *self._coefficient_counts[:-1]])
        self._columns = torch.from_numpy(columns)
        """[cell, term]: the index of the same coefficient among the columns of Z."""
        design_matrix = _build_indicator_matrix(columns)
        transposed = design_matrix.T.tocsr()
        self._cell_indices = torch.from_numpy(transposed.indices).long()
        self._offsets = torch.from_numpy(transposed.indptr[:-1]).long()

        constraints = [
            _build_constraint_block(group_cells, axes, indices)
            for axes, indices in zip(self._fitted_terms, group_indices, strict=True)
        ]
        inverse = self._invert_normal_matrix(
            torch.from_numpy((design_matrix.T @ design_matrix + block_diag(constraints)).toarray())
        )
        self.terms = self._find_nonzero_terms(inverse)
        """The terms with at least one degree of freedom. The others are zero for all activations."""
        # The setup above runs on the CPU, because it needs float64, which some devices lack.
        tensors = (inverse.float(), self._group_indices, self._columns, self._cell_indices, self._offsets)
        self._inverse, self._group_indices, self._columns, self._cell_indices, self._offsets = (
            tensor.to(device) for tensor in tensors
        )
        self._noise_bias_cache: tuple[Tensor, Tensor] | None = None

    def __call__(self, activations: Float[Tensor, "cell *features"]) -> Terms:
        activations = promote_to_float32(activations)
        term_values = self._solve_terms(activations, self._inverse.to(activations.dtype))
        return Terms(activations, self._factors, {term: term_values[term] for term in [(), *self.terms]})

    def compute_held_out_energies(self, terms: Terms, keep: Bool[Tensor, " cell"]) -> dict[str, Tensor]:
        """Return each term's energy over the cells in `keep`, minus the bias from overfitting the residual.

        A cell's noise variance is estimated as its residual times its leave-one-out residual. A term's energy contains
        a known fraction of each cell's noise, which is subtracted (after Kline, Saggio and Sølvsten, 2020).
        """
        names = {term: format_term_name(term, self._factors) for term in self.terms}
        if self._residual_term not in names:
            return {}
        mask = keep.to(self._group_indices.device)
        squared_residuals = terms.compute_squared_norms(names[self._residual_term])
        residual_dof = 1 - self._leverages.view(-1, *(1 for _ in squared_residuals.shape[1:]))
        # A cell that alone determines a coefficient has leverage 1 and no residual, so it gets the mean noise.
        noise = torch.where(
            residual_dof > 1e-3, squared_residuals / residual_dof, squared_residuals.sum(0) / residual_dof.sum()
        )
        biases = dict(zip(self._fitted_terms, self._compute_noise_bias(keep).T @ noise.float(), strict=True))
        # The highest interaction has a coefficient for every cell, so it has no leave-one-out estimate.
        energies = {REST: noise[mask].mean(0)} if self._residual_term == REST else {}
        for axes in set(biases) & set(names):
            energies[names[axes]] = terms.compute_squared_norms(names[axes])[mask].mean(0) - biases[axes]
        return energies

    def _solve_terms(
        self, activations: Float[Tensor, "cell *features"], inverse: Tensor
    ) -> dict[Term, Tensor | IndexedVectors]:
        mean = activations.mean(0, keepdim=True)
        centred = (activations - mean).flatten(1)
        coefficients = inverse @ embedding_bag(self._cell_indices, centred, self._offsets, mode="sum")
        residual = centred.sub_(embedding_bag(self._columns, coefficients, mode="sum")).view(activations.shape)
        term_coefficients = coefficients.unflatten(1, activations.shape[1:]).split(self._coefficient_counts)
        fitted_values = map(IndexedVectors, term_coefficients, self._group_indices, strict=True)
        return {(): mean, **dict(zip(self._fitted_terms, fitted_values, strict=True)), self._residual_term: residual}

    def _invert_normal_matrix(
        self, matrix: Float[Tensor, "coefficient coefficient"]
    ) -> Float[Tensor, "coefficient coefficient"]:
        scale = matrix.diagonal().rsqrt()
        matrix.mul_(scale).mul_(scale[:, None])
        cholesky, error_code = torch.linalg.cholesky_ex(matrix)
        if error_code or cholesky.diagonal().square().min() < ZERO_TOLERANCE:
            raise UnsupportedError(
                f"The cells cannot tell the terms {self._format_confounded_terms(matrix)} apart. Add cells, lower the "
                "order, or drop a factor. A factor that is a function of another can be a label instead."
            )
        del matrix
        return torch.cholesky_inverse(cholesky).mul_(scale).mul_(scale[:, None])

    def _format_confounded_terms(self, matrix: Float[Tensor, "coefficient coefficient"]) -> str:
        """List the terms in the null space of `matrix`, which dominates inverse iteration with a tiny ridge."""
        matrix.diagonal().add_(ZERO_TOLERANCE)
        cholesky = torch.linalg.cholesky(matrix)
        solution = torch.cholesky_solve(torch.cholesky_solve(_sample_noise(len(matrix)).to(matrix), cholesky), cholesky)
        norms = torch.stack([block.norm() for block in solution.split(self._coefficient_counts)])
        is_confounded = (norms > 1e-4 * norms.max()).tolist()
        confounded_terms = itertools.compress(self._fitted_terms, is_confounded)
        *names, last_name = (format_term_name(axes, self._factors) for axes in confounded_terms)
        return f"{', '.join(names)} and {last_name}"

    def _find_nonzero_terms(self, inverse: Float[Tensor, "coefficient coefficient"]) -> list[Term]:
        """Return the terms that are nonzero when random noise is decomposed."""
        noise = _sample_noise(len(self._columns)).to(inverse)
        term_values = self._solve_terms(noise, inverse)
        terms = Terms(noise, self._factors, term_values)
        return [
            term
            for term in term_values
            if term and terms.compute_squared_norms(format_term_name(term, self._factors)).sum() > ZERO_TOLERANCE
        ]

    @cached_property
    def _leverages(self) -> Float[Tensor, " cell"]:
        """The diagonal of the hat matrix: the weight of each cell's activation in its fitted value."""
        chunks = self._columns.split(max(1, MAX_CHUNK_ELEMENTS // len(self._fitted_terms) ** 2))
        uncentred = torch.cat([self._inverse[chunk[:, :, None], chunk[:, None]].sum((1, 2)) for chunk in chunks])
        return uncentred - self._compute_mean_response()[self._columns].sum(1) + 1 / len(self._columns)

    def _compute_noise_bias(self, keep: Bool[Tensor, " cell"]) -> Float[Tensor, "cell term"]:
        """Return the energy that a unit-norm activation at each cell adds to each term. Cache the last `keep`."""
        if self._noise_bias_cache is None or not torch.equal(self._noise_bias_cache[0], keep):
            cell_weights = (keep.to(self._inverse) / keep.sum().item())[:, None]
            weights = embedding_bag(self._cell_indices, cell_weights, self._offsets, mode="sum")[:, 0]
            mean_response = self._compute_mean_response()
            energies = []
            for columns in self._columns.split(max(1, MAX_CHUNK_ELEMENTS // len(weights))):
                responses = embedding_bag(columns, self._inverse, mode="sum").sub_(mean_response).mul_(weights.sqrt())
                term_responses = responses.split(self._coefficient_counts, 1)
                energies.append(torch.column_stack(list(map(compute_squared_norms, term_responses))))
            self._noise_bias_cache = keep, torch.cat(energies)
        return self._noise_bias_cache[1]

    def _compute_mean_response(self) -> Float[Tensor, " coefficient"]:
        """Return what centring subtracts from the coefficients of a unit activation at any one cell."""
        cell_counts = self._offsets.diff(append=self._offsets.new_full((1,), len(self._cell_indices)))
        return self._inverse @ cell_counts.to(self._inverse) / len(self._columns)


def _build_indicator_matrix(columns: Int[np.ndarray, "cell term"]) -> csr_array:
    """Return a sparse [cell, coefficient] matrix with a 1 in each of a cell's `columns`."""
    offsets = np.arange(0, columns.size + 1, columns.shape[1])
    return csr_array((np.ones(columns.size), columns.ravel(), offsets))


def _build_constraint_block(group_cells: CellGrouper, axes: Axes, group_indices: Int[np.ndarray, " cell"]) -> csr_array:
    """Return a term's block of CᵀC. The term must sum to 0 over the cells that agree on all but one of its `axes`."""
    blocks = []
    for margin_axes in itertools.combinations(axes, len(axes) - 1):
        margin_indices = group_cells(margin_axes)
        counts = _build_indicator_matrix(margin_indices[:, None]).T @ _build_indicator_matrix(group_indices[:, None])
        blocks.append(counts.T @ diags_array(1 / np.bincount(margin_indices)) @ counts)
    return csr_array(sum(blocks))


def _sample_noise(row_count: int) -> Float[Tensor, "row 4"]:
    return torch.randn(row_count, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
