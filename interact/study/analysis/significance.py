"""Significance of a term's geometry: null values, a permutation test, and repeatability across replicates."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.anova import Clusters, Fractions, Terms
from interact.anova.energy import compute_energies
from interact.design.design import Design
from interact.design.grid.cells import Cells
from interact.design.labels.relations import Labels
from interact.errors import UnsupportedError
from interact.runtime.results import stack_results
from interact.runtime.spec import Spec, derive_key
from interact.runtime.sweep import collect_rows
from interact.storage.store import Columns
from interact.study.core.context import Context
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.noise import REASON_COLUMN, format_noise_reasons
from interact.validation import validate_minimum

LevelPermutation = list[np.ndarray]
"""For each factor, an array that maps each level to the level that replaces it."""


def sample_permutations(design: Design, count: int, seed: int) -> list[LevelPermutation]:
    """Return the identity permutation of the factors' levels, followed by `count` random permutations.

    Factors with the same values get the same permutation. So each term keeps its zero means and each coincident cell
    stays coincident, and only the match between the activations and the relation is broken.
    """
    rng = np.random.default_rng(validate_minimum("seed", seed, 0))
    texts = [list(map(str, values)) for values in design.factors.values()]
    alphabets = [tuple(sorted(values)) for values in texts]
    permutations = [[np.arange(len(values)) for values in texts]]
    for _ in range(validate_minimum("permutations", count, 0)):
        orders = {alphabet: rng.permutation(len(alphabet)) for alphabet in alphabets}
        permutation = []
        for values, alphabet in zip(texts, alphabets, strict=True):
            substitutes = dict(zip(alphabet, (alphabet[index] for index in orders[alphabet]), strict=True))
            index_by_value = {value: index for index, value in enumerate(values)}
            permutation.append(np.array([index_by_value[substitutes[value]] for value in values]))
        permutations.append(permutation)
    return permutations


def permute_labels(
    labels: Labels, cells: Cells, permutations: list[LevelPermutation]
) -> Int[Tensor, "labelling *cells"]:
    """Return label codes for each of `permutations`: each cell gets the label of the cell with its permuted levels."""

    def permute_codes(permutation: LevelPermutation) -> np.ndarray:
        if cells.is_grid:
            return labels.codes[np.ix_(*permutation)]
        levels = np.stack(
            [order[factor_levels] for order, factor_levels in zip(permutation, cells.get_levels(), strict=True)]
        )
        if np.array_equal(levels, cells.get_levels()):
            return labels.codes
        if labels.coefficients is not None:
            return np.array(labels.coefficients) @ levels % len(labels.classes)
        if ((cell_indices := cells.find_cells(levels)) < 0).any():
            raise UnsupportedError(
                f"Permuting the values leads to cells that this design lacks, for which {labels.name} is unknown. "
                "Omit permutations=, and compare with the null value."
            )
        return labels.codes[cell_indices]

    return torch.from_numpy(np.stack(list(map(permute_codes, permutations))))


class NullValues:
    """The fractions of a term of white noise: exact for a term of factors on a full grid, and otherwise measured."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def __call__(self, term: str, clusters: Clusters) -> Fractions:
        if self._context.design.cells.is_grid and self._context.terms.is_factor_term(term):
            return clusters.chance()
        return clusters.fractions(self._context.noise.decompose_white_noise(self._context.design.cells.axes)[term])


def run_permutation_test(statistic: str, fractions: Float[Tensor, "labelling address"]) -> Columns:
    """Return the columns of `statistic` ("mode" or "cluster") from `fractions`, whose first row has the true labels.

    If permuted rows follow, the columns include their central 95% interval and a one-sided p-value.
    """
    observed, null = fractions[0].numpy(), fractions[1:].numpy()
    if not len(null):
        return {f"{statistic}_fraction": observed}
    low, high = np.quantile(null, [0.025, 0.975], axis=0)
    # A permutation that only renames the classes gives the same fraction up to rounding, and raises the p-value.
    p_value = (1 + np.sum(null >= observed - 1e-7, axis=0)) / (1 + len(null))
    return {
        f"{statistic}_fraction": observed,
        f"{statistic}_low": low,
        f"{statistic}_high": high,
        f"{statistic}_p": p_value,
    }


def measure_repeatability(
    context: Context, terms: list[str], locations: list[Location], keep: Bool[Tensor, "*cells"]
) -> pd.DataFrame:
    """Return each term's mean inner product between different replicates, divided by its mean energy."""
    replicate_count = len(context.replicates)
    if replicate_count < 2:
        raise UnsupportedError("Repeatability compares replicates, and the design has one. Add replicates.")
    groups = defaultdict(list)
    for location in locations:
        groups[location.address.component, location.address.token.name].append(location)
    function = partial(_compare_replicates, terms=terms, keep=keep)
    context_digest = derive_key(list(map(context.tokens.get_digest, context.replicates)))
    specs = []
    # Skip positions that are missing in some replicates.
    for group in (group for group in groups.values() if len(group) == replicate_count):
        labels = {name: label for name, label in group[0].labels.items() if name != "replicate"}
        addresses = [location.address for location in group]
        specs.append(Spec(function, {"addresses": addresses}, context_digest, labels=labels, batch_id=0))
    context.register_reads(locations)
    results = collect_rows(context.call, "repeatability", specs, context)
    return stack_results(zip((spec.labels for spec in specs), results, strict=True), term=terms)


def _compare_replicates(
    context: Context, address_lists: list[list[ActivationAddress]], terms: list[str], keep: Bool[Tensor, "*cells"]
) -> Iterator[Columns]:
    """Yield the rows of each of `address_lists`, which have one address for each replicate.

    Since ‖Σh‖² = Σ‖h‖² + the products of all pairs, one running sum serves any number of replicates.
    """
    replicate_count = len(address_lists[0])

    def decompose_values(values: Tensor, addresses: list[ActivationAddress]) -> Terms:
        return context.activations.decompose(
            values, tuple(sorted(set().union(*(address.token.seen_axes for address in addresses))))
        )

    adapter = context.call.adapter
    widths = [addresses[0].component.get_width(adapter) for addresses in address_lists]
    buffer = context.call.engine.allocate_buffer((*context.design.shape, sum(widths)), torch.float32)
    sums = buffer.zero_().split(widths, -1)
    replicate_energies = np.zeros((len(address_lists), len(terms)))
    is_noise = np.zeros(replicate_energies.shape, dtype=bool)
    for replicate in range(replicate_count):
        for index, (total, addresses) in enumerate(zip(sums, address_lists, strict=True)):
            values = context.activations.read_values(addresses[replicate])
            total += values.to(total)
            energies = context.noise.measure_addresses(
                [addresses[replicate]], decompose_values(values, addresses), terms, keep
            )
            replicate_energies[index] += energies.values[:, 0]
            is_noise[index] |= energies.is_noise[:, 0]
    for total, addresses, summed_energies, reasons in zip(
        sums, address_lists, replicate_energies, format_noise_reasons(is_noise), strict=True
    ):
        sum_energies = (
            compute_energies(decompose_values(total.to(adapter.device), addresses), terms, keep).cpu().numpy()
        )
        cross_energies = (sum_energies - summed_energies) / (replicate_count - 1)
        reasons[summed_energies == 0] = "The term is zero."
        yield {
            "repeatable_fraction": cross_energies / np.where(reasons == "", summed_energies, np.nan),
            REASON_COLUMN: reasons,
        }
