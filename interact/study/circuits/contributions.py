"""Groups of components that write to the residual stream.

The stream is the sum of its components, and the decomposition is linear, so a term is the sum of the same term of each
component. A head writes z W, so its share is ⟨z's term, (the stream's term) Wᵀ⟩. That takes one matmul for all heads of
a layer, and no d_model vector for each head.
"""

from dataclasses import dataclass

from interact.models.adapters.base import Adapter, Hook
from interact.models.components import Component

KIND_BY_HOOK = {Hook.RESID_PRE: "embedding", Hook.HEADS: "head", Hook.MLP_OUT: "mlp", Hook.NEURONS: "neuron"}


@dataclass(frozen=True)
class ComponentGroup:
    """The components whose outputs are concatenated at one hook: heads, neurons, an MLP or the embedding."""

    adapter: Adapter
    component: Component

    @property
    def kind(self) -> str:
        return KIND_BY_HOOK[self.component.hook]

    def get_names(self) -> list[str]:
        return [component.name for component in self.component.list_components(self.adapter)]
