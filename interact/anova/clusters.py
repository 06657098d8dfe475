"""Mode and cluster fractions of a term under a labelling of the cells: equations 5, 9, 11, 25 and 26."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

from interact.anova.terms import compute_squared_norms

MIN_RELATIVE_VARIANCE = 1e-5
"""A term whose variance is below this fraction of its energy is constant up to rounding, and has no clusters."""
MAX_CHUNK_ELEMENTS = 2**19
"""The maximum number of (class, cell) pairs that are materialised at a time."""


@dataclass(frozen=True)
class Fractions:
    """Mode and cluster fractions for each labelling, and for each index of the axes between the grid and d_model."""

    mode: Float[Tensor, "labelling *batch"]
    """The paper's metric, in which masked cells count as zeros. It is meaningful only for arithmetic on a cycle."""
    cluster: Float[Tensor, "labelling *batch"]
    """The between-class fraction of the variance over the kept cells, with classes weighted by size."""


class Clusters:
    """One or more labellings of a grid, indexed for terms of one shape.

    Both fractions are computed from the class sums. For the mode fraction that is Proposition 3: the Fourier modes
    along a relation contain exactly the energy of its class means, so no FFT is needed.

    Args:
        labels: The class index of each cell, for each labelling.
        keep: The mask of the cells to include.
        shape: The shape of the terms that the methods will receive.
        class_count: The length of the cycle, if `labels` may not contain its last class.
    """

    def __init__(
        self,
        labels: Int[Tensor, "labelling *grid"],
        keep: Bool[Tensor, "*grid"],
        shape: tuple[int, ...],
        class_count: int = 0,
    ) -> None:
        self._shape = shape[: keep.ndim]
        self._labelling_count = len(labels)
        self._class_count = max(class_count, int(labels.max()) + 1)
        # Cells are indexed in the term's shape. A bag, as in `embedding_bag`, is one class of one labelling.
        cell_count = math.prod(self._shape)
        cell_indices = torch.arange(cell_count).reshape(self._shape).expand(keep.shape)[keep]
        bag_indices = labels[:, keep] + self._class_count * torch.arange(len(labels))[:, None]
        # The unique (bag, cell) pairs, sorted by bag, and the number of kept prompts in each.
        pairs, self._prompt_counts = (bag_indices * cell_count + cell_indices).unique(return_counts=True)
        self._bag_indices = pairs // cell_count
        self._cell_indices = pairs % cell_count
        self._cell_weights = cell_indices.bincount(minlength=cell_count).double()
        self._class_sizes = self._count_per_class(bag_indices.flatten())
        is_present = torch.stack([codes.flatten().bincount(minlength=self._class_count) > 0 for codes in labels])
        self._unmasked_class_size = self._cell_weights.max() * cell_count / is_present.sum(1)

    def centroids(self, term: Float[Tensor, "... d_model"]) -> Float[Tensor, "labelling label ... d_model"]:
        """Average a term over the kept cells of each class (equations 9 and 11).

        Args:
            term: A tensor whose leading axes match `shape`.

        Returns:
            The mean of each class of each labelling, or zeros for an empty class.
        """
        inverse_sizes = self._class_sizes.clamp(min=1).reciprocal()
        return torch.einsum("lc...,lc->lc...", self._sum_per_class(term), inverse_sizes.to(term))

    def fractions(self, term: Float[Tensor, "... d_model"]) -> Fractions:
        """Compute the mode fraction (equation 5) and the cluster fraction (equations 25 and 26).

        Args:
            term: A tensor whose leading axes match `shape`.

        Returns:
            Both fractions for each labelling, on the CPU.
        """
        class_sums = self._sum_per_class(term)
        cell_energies = compute_squared_norms(term).flatten(0, len(self._shape) - 1)
        if not cell_energies.isfinite().all():
            raise FloatingPointError("Cannot compute fractions: term has values that are not finite.")
        energies = (compute_squared_norms(class_sums), compute_squared_norms(class_sums.sum(1)), cell_energies)
        return self._compute_fractions(*(values.cpu().double() for values in energies))

    def chance(self) -> Fractions:
        """Compute the null values: the exact limit of `fractions` for this term of white noise, as d_model grows.

        Returns:
            Both fractions for each labelling. On the full grid of a cycle of N both are 1 / (N − 1)^(order − 1), as
            in the paper's figure 2.
        """
        bag_count = self._labelling_count * self._class_count
        cell_count = len(self._cell_weights)
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // cell_count)
        bag_variances = []
        for start in range(0, bag_count, chunk_size):
            is_in_chunk = (self._bag_indices >= start) & (self._bag_indices < start + chunk_size)
            weights = torch.zeros(min(chunk_size, bag_count - start), cell_count, dtype=torch.float32)
            indices = self._bag_indices[is_in_chunk] - start, self._cell_indices[is_in_chunk]
            weights[indices] = self._prompt_counts[is_in_chunk].float()
            bag_variances.append(self._compute_noise_variance(weights))
        class_variances = torch.cat(bag_variances).reshape(self._labelling_count, self._class_count)
        total_variance = self._compute_noise_variance(self._cell_weights[None]).expand(self._labelling_count)
        cell_variances = torch.full_like(
            self._cell_weights, math.prod(1 - 1 / size for size in self._shape if size > 1)
        )
        return self._compute_fractions(class_variances, total_variance, cell_variances)

    def spectrum(self, term: Float[Tensor, "... d_model"]) -> Float[Tensor, "labelling frequency ..."]:
        """Compute the power spectrum of a term's centroids around the cycle of N labels.

        Args:
            term: A tensor whose leading axes match `shape`.

        Returns:
            The fraction of the centroids' variance at each frequency 1 … N // 2, on the CPU.
        """
        centroids = self.centroids(term)
        nonempty_mask = (self._class_sizes > 0).to(centroids)
        mean = torch.einsum("lc...,lc->l...", centroids, nonempty_mask / nonempty_mask.sum(1, keepdim=True))
        centred = torch.einsum("lc...,lc->lc...", centroids - mean[:, None], nonempty_mask)
        power = torch.fft.rfft(centred, dim=1)[:, 1:].abs().square().sum(-1)
        power[:, : (self._class_count - 1) // 2] *= 2  # rfft omits the conjugate frequency N − k
        return (power / power.sum(1, keepdim=True)).nan_to_num().cpu()

    def _compute_noise_variance(self, weights: Float[Tensor, "sum cell"]) -> Float[Tensor, " sum"]:
        """Compute the variance of weighted sums of this term of white noise, which is centred along each factor."""
        weights = weights.unflatten(1, self._shape)
        for axis, size in enumerate(self._shape, start=1):
            if size > 1:
                weights = weights - weights.mean(axis, keepdim=True)
        return compute_squared_norms(weights.flatten(1)).double()

    def _count_per_class(self, bag_indices: Int[Tensor, " prompt"]) -> Float[Tensor, "labelling label"]:
        counts = bag_indices.bincount(minlength=self._labelling_count * self._class_count)
        return counts.reshape(self._labelling_count, -1).double()

    def _sum_per_class(self, term: Float[Tensor, "... d_model"]) -> Float[Tensor, "labelling label ... d_model"]:
        offsets = torch.searchsorted(self._bag_indices, torch.arange(self._labelling_count * self._class_count))
        sums = embedding_bag(
            self._cell_indices.to(term.device),
            term.reshape(len(self._cell_weights), -1),
            offsets.to(term.device),
            mode="sum",
            per_sample_weights=self._prompt_counts.to(term),
        )
        return sums.reshape(self._labelling_count, self._class_count, *term.shape[len(self._shape) :])

    def _compute_fractions(
        self,
        class_sum_energies: Float[Tensor, "labelling label *batch"],
        total_sum_energy: Float[Tensor, "labelling *batch"],
        cell_energies: Float[Tensor, "cell *batch"],
    ) -> Fractions:
        """Compute both fractions from the squared norms of each class's sum, of the total sum, and of each cell."""
        energy = torch.einsum("c...,c->...", cell_energies, self._cell_weights)
        mean_energy = total_sum_energy / self._cell_weights.sum()
        centroid_energy = torch.einsum("lc...,lc->l...", class_sum_energies, 1 / self._class_sizes.clamp(min=1))
        between_variance = centroid_energy - mean_energy
        mode_energy = torch.einsum("lc...,l->l...", class_sum_energies, 1 / self._unmasked_class_size)
        variance = energy - mean_energy
        return Fractions(
            mode=torch.where(energy == 0, 0, mode_energy / energy).clamp(0, 1),
            cluster=torch.where(variance <= MIN_RELATIVE_VARIANCE * energy, 0, between_variance / variance).clamp(0, 1),
        )
