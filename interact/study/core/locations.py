"""Resolution of `layers`, `at`, `components` and `together` to the activations that a call reads or edits."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from interact.engine import Site
from interact.models.adapters.base import Adapter
from interact.models.components import Component, parse_components
from interact.study.core.tokens import DesignTokens
from interact.tokenization.positions import NamedPosition
from interact.validation import resolve_layers


@dataclass(frozen=True)
class ActivationAddress:
    """The address of one activation in every prompt of a replicate."""

    replicate: int
    component: Component
    token: NamedPosition

    @property
    def site(self) -> Site:
        return Site(self.component.layer, self.component.hook, self.token.position)

    @property
    def cache_key(self) -> Any:
        """A key without the names of factors or positions, or the replicate, which `Spec.context_digest` covers."""
        return self.component, self.token.position, self.token.seen_axes


@dataclass(frozen=True)
class Location:
    """The subject of one result row: one address, or several that are edited together."""

    addresses: tuple[ActivationAddress, ...]
    labels: dict[str, Any] = field(compare=False)
    """The columns that identify the location in results."""

    @property
    def address(self) -> ActivationAddress:
        (address,) = self.addresses
        return address

    @property
    def replicate(self) -> int:
        return self.addresses[0].replicate


def list_locations(
    adapter: Adapter,
    tokens: DesignTokens,
    replicates: Sequence[int],
    layers: Any,
    at: Any,
    components: Any,
    together: bool,
) -> list[Location]:
    """List locations by replicate, then layer or component, then position.

    `at` and `components` get result columns only if they are not None.
    """
    if components is None:
        component_groups = _group_items(list(map(Component, resolve_layers(layers, adapter.n_layers))), together)
    elif layers is None:
        component_groups = _group_items(parse_components(adapter, components), together)
    else:
        raise ValueError('Give layers or components, not both. A name such as "L8.H6" includes the layer.')
    results = []
    for replicate in replicates:
        positions = tokens.resolve_positions(replicate, at)
        if together:
            positions = list(_deduplicate_positions(positions, len(tokens.get_prompts(replicate))))
        position_groups = _group_items(positions, together)
        columns = [{} if at is None else tokens.get_position_columns(replicate, group) for group in position_groups]
        for component_group, (position_group, position_columns) in itertools.product(
            component_groups, zip(position_groups, columns, strict=True)
        ):
            group_layers = [component.layer for component in component_group]
            labels: dict[str, Any] = {"replicate": replicate, "layer": min(group_layers)}
            if components is not None:
                labels["component"] = ", ".join(component.name for component in component_group)
            elif len(component_group) > 1:
                labels["layers"] = ", ".join(map(str, group_layers))
            addresses = tuple(
                ActivationAddress(replicate, component, position)
                for component in component_group
                for position in position_group
            )
            results.append(Location(addresses, labels | position_columns))
    return results


def _group_items[Item](items: list[Item], together: bool) -> list[list[Item]]:
    return [items] if together else [[item] for item in items]


def _deduplicate_positions(positions: list[NamedPosition], prompt_count: int) -> Iterator[NamedPosition]:
    """Yield a position that has two names only once. Reject two that coincide in only some prompts."""
    prompt_indices = np.arange(prompt_count)
    distinct = list({token.position: token for token in positions}.values())
    offsets = np.stack([token.position.get_offsets(prompt_indices) for token in distinct])
    for index, token in enumerate(distinct):
        if (is_overlapping := (offsets[:index] == offsets[index]).any(1)).any():
            raise ValueError(
                f"The positions {distinct[is_overlapping.argmax()].name} and {token.name} are one token in some "
                "prompts but not in all, so they cannot be edited together. List the positions without one of them."
            )
        yield token
