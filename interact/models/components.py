"""The model components that can be read and edited, and their names: "L8.H6", "L0.MLP", "L3.N17", "embedding"."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.models.adapters.base import Adapter, Hook
from interact.validation import validate_each, validate_str

GROUP_HOOKS = {"heads": Hook.HEADS, "mlps": Hook.MLP_OUT}
INDEX_PREFIXES = {Hook.HEADS: "H", Hook.NEURONS: "N"}
"""The letter that precedes the index in a component's name, for the hooks whose components have an index."""
_NAME_PATTERN = re.compile(r"L(?P<layer>\d+)\.(?:MLP|(?P<prefix>[HN])(?P<index>\d+))")


@dataclass(frozen=True)
class Component:
    """The activation at `hook` in `layer`, or a slice of it. The default is the residual stream after `layer`."""

    layer: int
    hook: Hook = Hook.RESID_POST
    indices: tuple[int, ...] = ()
    """The selected heads or neurons. If it is empty, the component is the whole activation."""

    @property
    def is_embedding(self) -> bool:
        return self.hook is Hook.RESID_PRE

    @property
    def name(self) -> str:
        """Return the name of a single head, neuron or MLP, or of the embedding."""
        if self.indices:
            return f"L{self.layer}.{INDEX_PREFIXES[self.hook]}{self.indices[0]}"
        return "embedding" if self.is_embedding else f"L{self.layer}.MLP"

    def list_components(self, adapter: Adapter) -> list["Component"]:
        """List every head or neuron at this hook, or this component alone if the hook has neither."""
        hook_width = adapter.get_width(self.layer, self.hook)  # raises if the model lacks the hook
        if self.hook not in INDEX_PREFIXES:
            return [self]
        return [replace(self, indices=(index,)) for index in range(hook_width // self._get_width_per_index(adapter))]

    def get_width(self, adapter: Adapter) -> int:
        """Return the number of coordinates per token in this component's activation."""
        return len(self.indices) * self._get_width_per_index(adapter) or adapter.get_width(self.layer, self.hook)

    def get_coordinates(self, adapter: Adapter) -> Int[Tensor, " coordinate"]:
        """Return the columns of the hook's flattened activation that belong to `indices`."""
        width = self._get_width_per_index(adapter)
        return (torch.tensor(self.indices)[:, None] * width + torch.arange(width)).flatten()

    def select_activations(
        self, adapter: Adapter, activations: Float[Tensor, "token hook_width"]
    ) -> Float[Tensor, "token width"]:
        """Return this component's columns of the hook's `activations`."""
        if not self.indices:
            return activations
        if self.hook is Hook.PATTERN:
            return activations[:, self.indices[0] :: adapter.n_heads]
        return activations.index_select(1, self.get_coordinates(adapter).to(activations.device))

    def _get_width_per_index(self, adapter: Adapter) -> int:
        return adapter.d_head if self.hook is Hook.HEADS else 1


EMBEDDING = Component(0, Hook.RESID_PRE)


def parse_components(adapter: Adapter, components: Any) -> list[Component]:
    """Parse the names in `components`. The result is in execution order, so that each layer's can share a batch."""
    names = validate_each("components", components, validate_str)
    return sorted(
        dict.fromkeys(component for name in names for component in _parse_name(adapter, name)),
        key=lambda component: (component.layer, list(Hook).index(component.hook), component.indices),
    )


def _parse_name(adapter: Adapter, name: str) -> list[Component]:
    """Return the component called `name`, or all components of the group "heads" or "mlps"."""
    if name.lower() in GROUP_HOOKS:
        hook = GROUP_HOOKS[name.lower()]
        return [
            component
            for layer in range(adapter.n_layers)
            for component in Component(layer, hook).list_components(adapter)
        ]
    if name.lower() == "embedding":
        return [EMBEDDING]
    if not (match := _NAME_PATTERN.fullmatch(name.upper())):
        raise ValueError(
            f'Unknown component {name!r}. Name a head as "L8.H6", an MLP as "L8.MLP" and a neuron as "L8.N17", '
            'or pass "heads", "mlps" or "embedding".'
        )
    layer = int(match["layer"])
    if layer >= adapter.n_layers:
        raise ValueError(f"Unknown component {name!r}. This model's layers are 0 to {adapter.n_layers - 1}.")
    hook = {prefix: hook for hook, prefix in INDEX_PREFIXES.items()}.get(match["prefix"], Hook.MLP_OUT)
    components = Component(layer, hook).list_components(adapter)
    if (index := int(match["index"] or 0)) >= len(components):
        raise ValueError(f"Unknown component {name!r}. That layer has {components[0].name} to {components[-1].name}.")
    return [components[index]]
