"""The hand-off (appendix F): ablate a term in all cells, resume the forward pass, and decompose the later layers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool
from torch import Tensor

from interact.models.components import Component
from interact.storage.store import Columns
from interact.study.analysis.geometry import FRACTION_COLUMNS, TermFractions
from interact.study.core.context import Context, run_measurements
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.noise import REASON_COLUMN
from interact.study.interventions import equations
from interact.study.interventions.ablation import compute_term_changes
from interact.study.interventions.changes import build_edits
from interact.tokenization.positions import ALL_POSITIONS, normalize_position_name
from interact.validation import unwrap_scalar


def measure_handoff(
    context: Context, term: str, layer: int, ablated_at: Any, locations: list[Location], keep: Bool[Tensor, "*cells"]
) -> pd.DataFrame:
    """Return the fractions of all terms at `locations`, with and without an ablation of `term` at `layer`.

    If `ablated_at` is None, each location is measured after an ablation at its own position.
    """
    if not (later_locations := [location for location in locations if location.address.component.layer >= layer]):
        layers = sorted({location.address.component.layer for location in locations})
        raise ValueError(f"None of the layers {layers} comes after the ablation at layer {layer}. Pass later layers.")
    if not isinstance(unwrap_scalar(ablated_at), str | int | None) or ablated_at == ALL_POSITIONS:
        raise ValueError(f'ablated_at must be one position, such as "B" or -1, not {ablated_at!r}.')
    ablated_position = None if ablated_at is None else normalize_position_name("ablated_at", ablated_at)
    fractions = TermFractions(context, context.terms.resolve_or_all(None), None, keep)
    locations_by_ablation: dict[ActivationAddress, list[Location]] = defaultdict(list)
    for location in later_locations:
        address = replace(location.address, component=Component(layer))
        locations_by_ablation[context.map_to_replicate(address, location.replicate, ablated_position)].append(location)
    context.activations.register_reads(locations_by_ablation)
    labels = {"ablated": term, "ablated_layer": layer} | ({"ablated_at": ablated_position} if ablated_position else {})
    specs = []
    for ablated, group in locations_by_ablation.items():
        function = partial(_measure_after_ablation, ablated=ablated, term=term, fractions=fractions)
        specs += [context.build_spec(function, location, labels, batch_id=ablated) for location in group]
    return fractions.build_frame(run_measurements(context, "handoff", specs))


def _measure_after_ablation(
    context: Context, locations: list[Location], ablated: ActivationAddress, term: str, fractions: TermFractions
) -> Iterator[Columns]:
    """Yield the `fractions` at each of `locations`, with and without an ablation of `term` at `ablated`."""
    activations = context.activations
    edits = build_edits(context, compute_term_changes(context, Location((ablated,), {}), equations.ablate_term, term))
    addresses = [location.address for location in locations]
    prompts = context.tokens.get_prompts(ablated.replicate)
    recordings = context.call.engine.read_activations(prompts, [address.site for address in addresses], edits)
    del edits
    for address in addresses:
        # A label's term can depend on any factor, and so can the activations after its ablation.
        token = replace(address.token, seen_axes=context.design.cells.axes) if context.terms.labels else address.token
        values = activations.decomposition.reshape_to_grid(recordings[address.site], token.seen_axes)
        removed_terms = term.split("+") if address == ablated else []
        (after,) = fractions([replace(address, token=token)], values[..., None, :], removed_terms)
        (before,) = fractions([address], activations.read_stacked([address]))
        reasons = np.where(after[REASON_COLUMN] != "", after[REASON_COLUMN], before[REASON_COLUMN])
        yield after | {f"baseline_{name}": before[name] for name in FRACTION_COLUMNS} | {REASON_COLUMN: reasons}
