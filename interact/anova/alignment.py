"""Appendix J.1: map a term from one domain's subspace into another's."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from scipy.sparse.linalg import LinearOperator, svds
from torch import Tensor

from interact.validation import validate_arguments, validate_minimum


@dataclass(frozen=True)
class Alignment:
    """Equation 51's Q, stored as two low-rank factors so that no d_model × d_model matrix is materialised."""

    down_projection: Float[Tensor, "d_model rank"]
    up_projection: Float[Tensor, "rank d_model"]

    def __call__(self, term: Float[Tensor, "*cells d_model"]) -> Float[Tensor, "*cells d_model"]:
        """Map donor vectors into the host's subspace.

        Args:
            term: Donor vectors along the last axis.

        Returns:
            The aligned vectors, with the shape, dtype and device of `term`.
        """
        return term @ self.down_projection.to(term) @ self.up_projection.to(term)


@validate_arguments
def align(donor: Float[Tensor, "row d_model"], host: Float[Tensor, "row d_model"], rank: int) -> Alignment:
    """Fit the rotation between the principal subspaces of two sets of vectors (equations 48 to 51).

    Args:
        donor: The vectors to map from.
        host: The vectors to map to. Each row corresponds to the same row of `donor`.
        rank: The dimension of the two subspaces.

    Returns:
        A callable that maps donor vectors into the host's subspace.
    """
    donor_axes = compute_principal_axes(donor, validate_minimum("rank", rank, 1))
    host_axes = compute_principal_axes(host, rank)
    left, _, right = torch.linalg.svd((donor @ donor_axes).T @ (host @ host_axes))
    return Alignment(donor_axes @ left @ right, host_axes.T)


def compute_principal_axes(rows: Float[Tensor, "row d_model"], rank: int) -> Float[Tensor, "d_model rank"]:
    """Return the top `rank` right singular vectors of `rows`, by descending singular value.

    Lanczos iteration reaches float32 precision in a few dozen matrix-vector products, which run on `rows.device`.
    """
    if min(rows.shape) <= 8 * rank or not rows.any():
        return torch.linalg.svd(rows, full_matrices=False).Vh[:rank].T
    scaled = rows / rows.abs().max()
    operator = LinearOperator(
        rows.shape,
        matvec=lambda vector: (scaled @ torch.from_numpy(vector).to(scaled)).cpu().numpy(),
        rmatvec=lambda vector: (scaled.T @ torch.from_numpy(vector).to(scaled)).cpu().numpy(),
        dtype="float32",
    )
    _, singular_values, axes = svds(operator, k=rank, random_state=0)
    return torch.from_numpy(axes[(-singular_values).argsort()].T).to(rows)
