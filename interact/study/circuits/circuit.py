"""Circuit evaluation: the scores when only the top heads of a trace are kept."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
import torch

from interact.engine import Edit, EditKind, Position
from interact.models.adapters.base import Hook
from interact.models.components import Component, parse_components
from interact.runtime.spec import Spec
from interact.storage.digests import derive_seed
from interact.study.core.context import Context
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.targets import Targets
from interact.study.interventions.edit_specs import build_edit_spec
from interact.tokenization.positions import ALL_POSITIONS
from interact.validation import validate_each, validate_int

Circuit = dict[Component, list[str]]
"""Maps each kept head to the names of its positions."""


def resolve_circuit_sizes(context: Context, counts: Any) -> list[int]:
    """Validate `counts`, the argument `k` of `Study.circuit`, and return it as a list. None gives the defaults."""
    head_count = context.call.adapter.n_layers * context.call.adapter.n_heads
    if counts is None:
        return [k for k in (5, 10, 20, 40) if k < head_count] or [head_count]
    counts = validate_each("k", counts, validate_int)
    if not all(0 <= k <= head_count for k in counts):
        raise ValueError(f"Each k must be from 0 to {head_count}, the number of heads, but k is {counts}.")
    return counts


def build_circuit_specs(
    context: Context, trace_frame: pd.DataFrame, counts: list[int], seed: int, targets: Targets
) -> list[Spec]:
    """Return specs that keep the top k heads of `trace_frame`, and k random heads at the same positions.

    All other heads are set to their mean over the prompts.
    """
    adapter = context.call.adapter
    heads = parse_components(adapter, "heads")

    def build_spec(location: Location, k: int, is_control: bool) -> Spec:
        circuit = _select_top_heads(trace_frame[trace_frame.replicate == location.replicate], heads, k)
        if is_control:
            order = np.random.default_rng(derive_seed(seed, location.replicate)).permutation(len(heads))
            others_first = sorted((heads[index] for index in order), key=circuit.__contains__)
            circuit = dict(zip(others_first, circuit.values(), strict=False))
        description = ", ".join(f"{head.name} at {' and '.join(names)}" for head, names in circuit.items())
        positions = {address.token.name: address.token.position for address in location.addresses}
        kept = [(head, positions[name]) for head, names in circuit.items() for name in names]
        labels = {"k": k, "control": is_control, "heads": description}
        return build_edit_spec(context, _build_mean_edits, location, labels, targets, kept=kept)

    locations = []
    for replicate in context.replicates:
        outputs = (Component(layer, Hook.HEADS) for layer in range(adapter.n_layers))
        addresses = itertools.starmap(
            ActivationAddress,
            itertools.product([replicate], outputs, context.tokens.resolve_positions(replicate, ALL_POSITIONS)),
        )
        locations.append(Location(tuple(addresses), {"replicate": replicate}))
    return list(itertools.starmap(build_spec, itertools.product(locations, counts, [False, True])))


def _build_mean_edits(context: Context, location: Location, kept: list[tuple[Component, Position]]) -> list[Edit]:
    """Return edits that set the heads at `location` to their means, except for the (head, position) pairs `kept`."""
    unnamed_positions = context.tokens.get_unnamed_positions(location.replicate)
    edit_by_site = {}
    for address, mean in context.call.reuse_latest(_compute_means, context, location).items():
        is_overwritten = torch.ones(mean.shape[1], dtype=torch.bool)
        for head, position in kept:
            if (head.layer, position) == (address.component.layer, address.token.position):
                is_overwritten[head.get_coordinates(context.call.adapter)] = False
        for position in (address.token.position, *unnamed_positions[address.token.name]):
            site = address.site._replace(position=position)
            edit_by_site[site] = Edit(
                site, mean, kind=EditKind.OVERWRITE, overwrite_mask=is_overwritten.to(mean.device)
            )
    return list(edit_by_site.values())


def _compute_means(context: Context, location: Location) -> dict[ActivationAddress, torch.Tensor]:
    return {
        address: context.activations.read_values(address).flatten(0, -2).mean(0, keepdim=True)
        for address in location.addresses
    }


def _select_top_heads(trace_frame: pd.DataFrame, heads: list[Component], k: int) -> Circuit:
    """Return the top `k` heads of `trace_frame` with their positions.

    (head, position) pairs are ranked by the sum of their terms' absolute estimates, and taken until head k + 1 appears.
    """
    head_by_name = {head.name: head for head in heads}
    head_rows = trace_frame[trace_frame.component.isin(head_by_name)]
    magnitudes = head_rows.estimate.abs().groupby([head_rows.component, head_rows["at"]]).sum()
    circuit: Circuit = defaultdict(list)
    for name, at in magnitudes.sort_values(ascending=False, kind="stable").index:
        if head_by_name[name] not in circuit and len(circuit) == k:
            break
        circuit[head_by_name[name]].append(at)
    return dict(circuit)
