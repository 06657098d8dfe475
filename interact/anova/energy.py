"""Equation 6: the energy, or mean squared norm, of each term."""

from collections.abc import Iterable

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interact.anova.terms import Terms, collapse_broadcast_axes, compute_squared_norms

ROUNDING_ERROR_ULPS = 16


def compute_energy(vectors: Float[Tensor, "... d_model"], keep: Bool[Tensor, "*grid"]) -> Float[Tensor, "..."]:
    """Return E‖v‖² over the cells in `keep`. Axes between the grid and d_model, such as layers, are preserved."""
    return _compute_masked_mean(compute_squared_norms(vectors), keep)


def compute_energies(terms: Terms, names: Iterable[str], keep: Bool[Tensor, "*grid"]) -> Float[Tensor, "term ..."]:
    """Return the energy over the kept cells of each term, sum or label in `names`."""
    return torch.stack([_compute_masked_mean(terms.compute_squared_norms(name), keep) for name in names])


@torch.no_grad()
def energy_fractions(terms: Terms, keep: Bool[Tensor, "*grid"]) -> dict[str, Tensor]:
    """Divide each term's energy by that of φ − μ (equation 6).

    Args:
        terms: The result of `decompose`.
        keep: The mask of the cells to average over.

    Returns:
        The fraction of each term but the mean, by name. They sum to 1 on a full grid of which every cell is kept, and
        are NaN if the activations are constant up to rounding.
    """
    total = compute_total_energy(terms, keep)
    names = [name for name in (*terms, *terms.labels) if name != "mean"]
    total = total.where(total > 0, torch.nan)
    return dict(zip(names, compute_energies(terms, names, keep) / total, strict=True))


def compute_total_energy(terms: Terms, keep: Bool[Tensor, "*grid"]) -> Float[Tensor, "..."]:
    """Return the energy of φ − μ over the cells in `keep`, or 0 if the activations differ only by rounding."""
    mean = terms["mean"][(0,) * keep.ndim]
    activations = collapse_broadcast_axes(terms.activations)
    grid_shape = activations.shape[: keep.ndim]
    # Subtracting chunk by chunk keeps the difference in the CPU cache, and avoids a second copy of the activations.
    chunks = activations.reshape(-1, grid_shape[-1], *mean.shape)
    buffer = torch.empty_like(chunks[0])
    squared_distances = torch.cat([compute_squared_norms(torch.sub(chunk, mean, out=buffer)) for chunk in chunks])
    total = _compute_masked_mean(squared_distances.unflatten(0, grid_shape), keep)
    return total.where(total > compute_rounding_energy(terms, keep), 0)


def compute_rounding_energy(terms: Terms, keep: Bool[Tensor, "*grid"]) -> Float[Tensor, "..."]:
    """Return an upper bound on the energy that rounding of the activations and their mean adds to a term."""
    mean = terms["mean"][(0,) * keep.ndim]
    return (ROUNDING_ERROR_ULPS * torch.finfo(mean.dtype).eps) ** 2 * compute_squared_norms(mean)


def _compute_masked_mean(values: Float[Tensor, "..."], keep: Bool[Tensor, "*grid"]) -> Float[Tensor, "..."]:
    return values.expand(*keep.shape, *values.shape[keep.ndim :])[keep.to(values.device)].mean(0)
