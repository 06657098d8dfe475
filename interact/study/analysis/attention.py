"""Attention patterns of heads, decomposed into the factors' terms."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.anova import Terms
from interact.anova.energy import compute_energy, compute_total_energy
from interact.anova.names import Axes
from interact.errors import UnsupportedError
from interact.models.adapters.base import Hook
from interact.runtime.results import stack_results
from interact.storage.store import Columns
from interact.study.core.context import Context, run_measurements
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.noise import REASON_COLUMN, format_noise_reasons
from interact.tokenization.positions import ALL_POSITIONS, NamedPosition


def get_pattern_locations(locations: list[Location]) -> list[Location]:
    """Return `locations` with each head's attention pattern as the hook, instead of its output."""
    if any(location.address.component.hook is not Hook.HEADS for location in locations):
        raise ValueError('Only heads have an attention pattern. Name some, as in components="L9.H9" or "heads".')
    addresses = [
        replace(location.address, component=replace(location.address.component, hook=Hook.PATTERN))
        for location in locations
    ]
    return [Location((address,), location.labels) for address, location in zip(addresses, locations, strict=True)]


def resolve_key_positions(context: Context, address: ActivationAddress, to: Any) -> list[NamedPosition]:
    """Resolve `to` to key positions for the query at `address`.

    For "all", positions that follow the query in every prompt are dropped.
    """
    keys = context.tokens.resolve_positions(address.replicate, to, "to")
    if not (isinstance(to, str) and to == ALL_POSITIONS):
        return keys
    if visible_keys := _select_visible_keys(context, address, keys):
        return visible_keys
    raise UnsupportedError(
        f"The position {address.token.name} comes before the first slot. Name what it attends to with to=."
    )


def _select_visible_keys(
    context: Context, address: ActivationAddress, keys: list[NamedPosition]
) -> list[NamedPosition]:
    """Return the `keys` that the query at `address` can attend to in at least one prompt."""
    prompt_indices = np.arange(context.design.size)
    query_offsets = address.token.position.get_offsets(prompt_indices)
    return [key for key in keys if (key.position.get_offsets(prompt_indices) <= query_offsets).any()]


def decompose_pattern(context: Context, address: ActivationAddress, keys: list[NamedPosition]) -> Terms:
    """Decompose the attention from the query at `address` to each of `keys`."""
    design = context.design
    pattern = context.activations.read_values(address).flatten(0, -2)
    key_attention = _gather_keys(context, address, keys, np.arange(design.size), pattern).unflatten(0, design.shape)
    return context.activations.decompose(key_attention, _get_seen_factors(context, address, keys))


def _get_seen_factors(context: Context, address: ActivationAddress, keys: list[NamedPosition]) -> Axes:
    return tuple(
        sorted(
            set(address.token.seen_axes).union(*(key.seen_axes for key in _select_visible_keys(context, address, keys)))
        )
    )


def _gather_keys(
    context: Context,
    address: ActivationAddress,
    keys: list[NamedPosition],
    cells: Int[np.ndarray, " row"],
    pattern: Float[Tensor, "row position"],
) -> Float[Tensor, "row key"]:
    key_offsets = np.column_stack([key.position.get_offsets(cells) for key in keys])
    indices = context.tokens.get_prompts(address.replicate).lengths[cells, None] + key_offsets
    return pattern.gather(-1, torch.from_numpy(indices).long().to(pattern.device))


def _flag_noise_terms(
    context: Context,
    address: ActivationAddress,
    keys: list[NamedPosition],
    decomposed: Terms,
    terms: list[str],
    keep: Bool[Tensor, "*cells"],
) -> Bool[np.ndarray, " term"]:
    """Flag the `terms` that are under the noise in the attention to all `keys` together."""

    def estimate_variances(_: np.ndarray) -> Tensor:
        cells, noise = context.noise.read_noise(address, summed_width=1)
        return _gather_keys(context, address, keys, cells, noise).var(0).sum(0, keepdim=True)

    seen = _get_seen_factors(context, address, keys)
    return context.noise.measure_terms(decomposed, terms, keep, seen, estimate_variances).is_noise[:, 0]


def measure_attention(
    context: Context, terms: list[str], locations: list[Location], to: Any, keep: Bool[Tensor, "*cells"]
) -> pd.DataFrame:
    """Return the mean attention to each key position in `to`, and each term's size and energy fraction in it."""
    keys = {location: resolve_key_positions(context, location.address, to) for location in locations}

    def build_label_columns(location: Location) -> dict[str, Any]:
        key_labels = [context.tokens.get_position_columns(location.replicate, [key]) for key in keys[location]] * len(
            terms
        )
        label_by_column = {"to": "at", "to_index": "token_index", "to_text": "token_text"}
        key_columns = {column: [labels[name] for labels in key_labels] for column, name in label_by_column.items()}
        return {"term": [term for term in terms for _ in keys[location]]} | key_columns

    specs = [
        context.build_spec(_measure_pattern, location, keys=keys[location], terms=terms, keep=keep)
        for location in locations
    ]
    results = run_measurements(context, "attention", specs)
    return stack_results(
        (labels, build_label_columns(location) | rows)
        for location, (labels, rows) in zip(locations, results, strict=True)
    )


def _measure_pattern(
    context: Context, location: Location, keys: list[NamedPosition], terms: list[str], keep: Bool[Tensor, "*cells"]
) -> Columns:
    decomposed = decompose_pattern(context, location.address, keys)
    mean = decomposed.activations[keep.to(decomposed.activations.device)].mean(0)
    energies = torch.cat([compute_energy(decomposed[term][..., None], keep) for term in terms])
    fractions = energies / (compute_total_energy(decomposed, keep).item() or 1.0)
    columns = {"attention": mean.repeat(len(terms)), "size": energies.sqrt(), "energy_fraction": fractions}
    rows = {name: values.cpu().double().numpy() for name, values in columns.items()}
    is_noise = _flag_noise_terms(context, location.address, keys, decomposed, terms, keep).repeat(len(mean))
    rows["energy_fraction"][is_noise] = np.nan
    return rows | {REASON_COLUMN: format_noise_reasons(is_noise)}
