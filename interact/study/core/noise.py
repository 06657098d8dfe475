"""Detection of terms and score differences that are mostly rounding noise, whose ratios mean nothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.anova import Terms
from interact.anova.energy import compute_energies, compute_energy, compute_total_energy
from interact.anova.names import Axes
from interact.anova.terms import collapse_broadcast_axes
from interact.design.design import Design
from interact.engine import Position, Precision, Prompts, Recording, Site, copy_to_device
from interact.models.adapters.base import Adapter
from interact.models.precision import FLOAT32_RTOL
from interact.runtime.calls import Call
from interact.study.core.activations import ActivationReader
from interact.study.core.locations import ActivationAddress
from interact.study.core.tokens import DesignTokens

REASON_COLUMN = "empty_reason"
"""The column that says why a row's ratio is missing. It holds "" in all other rows."""
NOISE_REASON = "The term is under the measured rounding noise."
MIN_ENERGY_RATIO = 16
"""A term needs this many times the energy of its noise, so that the noise is under 25% of its norm."""
LEAST_SQUARES_ERROR = 1e-10
"""The fraction of the total energy that a float32 least-squares fit can assign to a term that is zero."""
MIN_SCREENING_SHARE = 0.01
"""The decomposition's rounding is not spread over the terms, so screening assumes at least this noise share."""
WIDE_SAMPLE_SIZE = 4
NARROW_SAMPLE_SIZE = 16
MIN_WIDE_WIDTH = 32
"""A variance that is summed over at least this many coordinates is precise with `WIDE_SAMPLE_SIZE` prompts."""
WHITE_NOISE_SIZE = 2**20
SCORE_ROUNDING_STEPS = 16

VarianceEstimator = Callable[[Bool[np.ndarray, " batch"]], Float[Tensor, " selected"]]
"""Returns the noise energy of one prompt's activation, for each selected index of the batch axis."""


class TermEnergies(NamedTuple):
    """The energies of several terms, for each index of a batch axis such as the layers."""

    values: Float[np.ndarray, "term batch"]
    """They are exactly zero where the activations are equal in all cells."""
    is_noise: Bool[np.ndarray, "term batch"]
    """Whether the term is under its noise. A term that is exactly zero is not."""


def get_score_tolerance(adapter: Adapter) -> float:
    """Return the largest difference between two logits or log-probabilities that counts as rounding."""
    dtype = torch.bfloat16 if adapter.is_quantised else adapter.dtype
    return max(FLOAT32_RTOL, SCORE_ROUNDING_STEPS * torch.finfo(dtype).eps)


def normalize_shifts(frame: pd.DataFrame, tolerance: float) -> dict[str, pd.Series]:
    """Return equation 42's column for a frame of `steer`, and its `REASON_COLUMN`.

    It is the median Δm₃ over its largest size among all terms, δ, replicates and layers at the same α. If that size is
    exactly 0, as at α = 0, so is the result.
    """
    largest = frame.median_delta_m3.abs().groupby(frame.alpha).transform("max")
    is_noise = (largest > 0) & (largest <= tolerance)
    return {
        "normalized_delta_m3": (frame.median_delta_m3 / largest.where(largest > 0, 1.0)).mask(is_noise),
        REASON_COLUMN: is_noise.map({True: "Every shift at this alpha is within the rounding error.", False: ""}),
    }


def get_noise_hint(adapter: Adapter) -> str:
    """Return the remedy for a term that is under the noise."""
    return "Choose a later layer or token" + (", or do not use quantised weights." if adapter.is_quantised else ".")


def format_noise_reasons(is_noise: Bool[np.ndarray, "..."]) -> np.ndarray:
    """Return the values of `REASON_COLUMN`."""
    return np.where(is_noise, NOISE_REASON, "").astype(object)


class NoiseEstimator:
    """Compares terms with their rounding noise, during one call.

    A few prompts run again with perturbed embeddings, and so round differently. The variance of the difference over
    those prompts is twice the noise energy of an activation, of which each term gets the same share as of white noise.
    Unless the weights are quantised, terms that exceed the float32 tolerance `FLOAT32_RTOL` skip this measurement.
    """

    def __init__(self, call: Call, design: Design, tokens: DesignTokens, activations: ActivationReader) -> None:
        self._call = call
        self._design = design
        self._tokens = tokens
        self._activations = activations
        self._white_noise: dict[Axes, Terms] = {}
        self._recordings: dict[tuple[int, int], dict[Site, Recording]] = {}
        """The perturbed activations, by replicate and sample size."""

    def measure_address(
        self, address: ActivationAddress, names: Sequence[str], keep: Bool[Tensor, "*cells"]
    ) -> TermEnergies:
        """Measure the terms `names` of the unedited run at `address`, as a batch of one."""
        return self.measure_addresses([address], self._activations.read_terms(address), names, keep)

    def measure_addresses(
        self, addresses: Sequence[ActivationAddress], terms: Terms, names: Sequence[str], keep: Bool[Tensor, "*cells"]
    ) -> TermEnergies:
        """Measure the terms `names` of `terms`, whose batch axis runs over `addresses`. These are at one token."""

        def estimate_variances(is_selected: np.ndarray) -> Tensor:
            # The deepest address is read first, since its run also serves the others.
            selected = [addresses[index] for index in np.flatnonzero(is_selected)[::-1].tolist()]
            variances = [self.read_noise(address, terms.activations.shape[-1])[1].var(0).sum() for address in selected]
            return torch.stack(variances[::-1])

        return self.measure_terms(terms, names, keep, addresses[0].token.seen_axes, estimate_variances)

    def measure_terms(
        self,
        terms: Terms,
        names: Sequence[str],
        keep: Bool[Tensor, "*cells"],
        seen_axes: Axes,
        estimate_variances: VarianceEstimator,
    ) -> TermEnergies:
        """Measure the terms `names` of `terms`, which depend on the factors `seen_axes` and may have one batch axis."""
        stacked_energies = torch.cat(
            [compute_energy(terms.activations, keep)[None], compute_energies(terms, names, keep)]
        )
        activation_energy, energies = np.split(
            stacked_energies.reshape(len(stacked_energies), -1).cpu().double().numpy(), [1]
        )
        limit = np.inf if self._call.adapter.is_quantised else FLOAT32_RTOL**2 * activation_energy
        is_suspect = (energies > 0) & (energies <= limit)
        if not is_suspect.any():
            return TermEnergies(energies, is_suspect)

        white_noise = self.decompose_white_noise(seen_axes)
        shares = compute_energies(white_noise, names, keep).cpu().numpy()[:, None] / white_noise.activations.shape[-1]
        is_suspect &= energies <= limit * shares.clip(min=MIN_SCREENING_SHARE)
        is_residue = is_suspect & _flag_constant(terms.activations, keep.ndim)
        energies[is_residue] = 0
        is_suspect &= ~is_residue
        if (is_selected := is_suspect.any(0)).any():
            variances = np.zeros(len(is_selected))
            variances[is_selected] = estimate_variances(is_selected).cpu().numpy()
            decomposition_noise = torch.finfo(terms.activations.dtype).eps ** 2 * activation_energy
            threshold = MIN_ENERGY_RATIO * (shares * variances + decomposition_noise)
            total = compute_total_energy(terms, keep).flatten().cpu().numpy()
            if not self._design.cells.is_grid:
                threshold += LEAST_SQUARES_ERROR * total
            is_suspect &= (energies <= threshold) | (total == 0)
        return TermEnergies(energies, is_suspect)

    def read_noise(
        self, address: ActivationAddress, summed_width: int
    ) -> tuple[Int[np.ndarray, " sample"], Float[Tensor, "sample width"]]:
        """Return the sampled cells, and for each a vector with the distribution of the rounding error at `address`.

        `summed_width` is the number of coordinates over which the caller sums the variance.
        """
        cells = self._sample_cells(WIDE_SAMPLE_SIZE if summed_width >= MIN_WIDE_WIDTH else NARROW_SAMPLE_SIZE)
        recordings = self._recordings.setdefault((address.replicate, len(cells)), {})
        if address.site not in recordings:
            registered_sites = self._activations.get_registered_sites(address.replicate)
            sites = [
                site for site in registered_sites if site.layer <= address.component.layer and site not in recordings
            ]
            recordings |= self._read_perturbed(address.replicate, cells, [address.site, *sites])
        values = self._activations.read_values(address)
        unperturbed = values[
            tuple(copy_to_device(index, values.device) for index in np.unravel_index(cells, self._design.shape))
        ]
        perturbed = address.component.select_activations(
            self._call.adapter, recordings[address.site].select_all_rows()
        ).to(values)
        # An attention pattern is as wide as the longest prompt, which the sample may lack.
        return cells, (perturbed - unperturbed[:, : perturbed.shape[1]]) / 2**0.5

    def decompose_white_noise(self, seen_axes: Axes) -> Terms:
        """Return the terms of seeded white noise of unit variance that depends only on the factors `seen_axes`."""
        if seen_axes not in self._white_noise:
            cell_count = self._design.size
            width = np.clip(WHITE_NOISE_SIZE // cell_count, 16, 4096)
            recording = Recording(torch.randn(cell_count, width, generator=torch.Generator().manual_seed(0)))
            values = self._activations.decomposition.reshape_to_grid(recording, seen_axes)
            self._white_noise[seen_axes] = self._activations.decompose(values, seen_axes)
        return self._white_noise[seen_axes]

    def _sample_cells(self, sample_size: int) -> Int[np.ndarray, " sample"]:
        """Draw cells with a fixed seed. The first and the last are included, since on a grid they share no level."""
        last_cell = self._design.size - 1
        inner_cells = 1 + np.random.default_rng(0).permutation(last_cell - 1)[: sample_size - 2]
        return np.array([0, *inner_cells, last_cell])

    def _read_perturbed(
        self, replicate: int, cells: Int[np.ndarray, " sample"], sites: Sequence[Site]
    ) -> dict[Site, Recording]:
        prompts = Prompts(map(self._tokens.get_prompts(replicate).get_token_ids, cells.tolist()))
        sample_sites = {site: site._replace(position=Position(site.position.get_offsets(cells))) for site in sites}
        recordings = self._call.engine.read_activations(
            prompts, sample_sites.values(), precision=Precision.DECORRELATED
        )
        return {site: recordings[sample_site] for site, sample_site in sample_sites.items()}


def _flag_constant(values: Float[Tensor, "... width"], cell_axis_count: int) -> Bool[np.ndarray, " batch"]:
    """Flag each index of the batch axis at which the activations are equal in all cells."""
    by_cell = collapse_broadcast_axes(values).flatten(0, cell_axis_count - 1)
    return (by_cell.amax(0) == by_cell.amin(0)).all(-1).flatten().cpu().numpy()
