"""Conversion of an intervention's activation changes to engine edits."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import reduce

import torch
from jaxtyping import Float
from torch import Tensor

from interact.anova import Terms
from interact.engine import Edit, EditKind, Site
from interact.study.core.context import Context
from interact.study.core.locations import ActivationAddress, Location

Changes = Mapping[ActivationAddress, Float[Tensor, "... _width"]]
"""The tensor added to the baseline activations at each address, by cell. Axes of size 1 are broadcast."""


def compute_changes(
    context: Context, location: Location, apply_edit: Callable[[ActivationAddress, Terms], Tensor]
) -> Changes:
    """Return `apply_edit(address, terms)` minus the baseline activations, for each address of `location`."""

    def compute_change(address: ActivationAddress) -> Tensor:
        terms = context.activations.read_terms(address)
        return apply_edit(address, terms) - terms.activations

    return {address: compute_change(address) for address in location.addresses}


def drop_unread_changes(context: Context, changes: Changes) -> Changes:
    """Drop the changes to the last layer's output at earlier tokens, which cannot affect the logits."""
    n_layers = context.call.adapter.n_layers
    return {address: change for address, change in changes.items() if address.site.can_reach_logits(n_layers)}


def build_edits(context: Context, changes: Changes) -> list[Edit]:
    """Convert `changes` to one `Edit` for each site, with a vector for every prompt.

    If one site can affect another, each is overwritten with its edited value, so that a term that an upstream edit has
    removed is not subtracted again. Otherwise the changes are added, so that a small change introduces no new rounding
    error in half precision.
    """
    adapter = context.call.adapter
    should_overwrite = len({(address.component.layer, address.component.hook) for address in changes}) > 1
    kind = EditKind.OVERWRITE if should_overwrite else EditKind.ADD
    addresses_by_site: dict[Site, list[ActivationAddress]] = defaultdict(list)
    for address in changes:
        addresses_by_site[address.site].append(address)

    def get_edit_values(address: ActivationAddress) -> Float[Tensor, "prompt width"]:
        values = context.activations.read_values(address) + changes[address] if should_overwrite else changes[address]
        return values.expand(*context.design.shape, -1).flatten(0, -2)

    edits = []
    for site, addresses in addresses_by_site.items():
        width = adapter.get_width(site.layer, site.hook)
        values = get_edit_values(addresses[0])
        is_edited = None
        if addresses[0].component.indices:
            coordinates = torch.cat([address.component.get_coordinates(adapter) for address in addresses]).to(
                values.device
            )
            concatenated = torch.cat([values, *map(get_edit_values, addresses[1:])], 1)
            values = values.new_zeros(len(values), width).index_copy_(1, coordinates, concatenated)
            is_edited = values.new_zeros(width, dtype=torch.bool).index_fill_(0, coordinates, True)
        has_effect = reduce(torch.logical_or, (changes[address].any() for address in addresses))
        mask = is_edited if should_overwrite else None
        edits.append(Edit(site, values, kind=kind, overwrite_mask=mask, has_effect=has_effect))
    return edits
