"""The inputs through which components read the residual stream: queries, keys, values, MLPs and the logits."""

from dataclasses import dataclass

from interact.models.adapters.base import Adapter, Hook
from interact.models.components import Component

INPUT_NAME_BY_HOOK = {
    Hook.QUERIES: "query",
    Hook.KEYS: "key",
    Hook.VALUES: "value",
    Hook.MLP_IN: "mlp",
    Hook.RESID_POST: "logits",
}


@dataclass(frozen=True)
class Reader:
    """The end of an edge. `hook` is a key of `INPUT_NAME_BY_HOOK`."""

    layer: int
    hook: Hook
    heads: range = range(0)
    """The head of a query, or all heads that share a key or a value."""

    @property
    def name(self) -> str:
        """Return the name of the reading component, such as "L8.H6", "L8.H6-8", "L8.MLP" or "logits"."""
        if not self.heads:
            return f"L{self.layer}.MLP" if self.hook is Hook.MLP_IN else "logits"
        return f"L{self.layer}.H{self.heads[0]}" + (f"-{self.heads[-1]}" if len(self.heads) > 1 else "")

    @property
    def input_name(self) -> str:
        return INPUT_NAME_BY_HOOK[self.hook]

    def is_downstream_of(self, writer: Component, adapter: Adapter) -> bool:
        """Return whether this input includes the output of `writer`: the embedding, a head or an MLP."""
        if self.layer != writer.layer:
            return self.layer > writer.layer
        if self.hook is Hook.MLP_IN and writer.hook is Hook.HEADS:
            return not adapter.blocks[self.layer].is_parallel
        return writer.is_embedding or self.hook is Hook.RESID_POST


def list_readers(adapter: Adapter, layer: int) -> list[Reader]:
    """List the readers of `layer` in execution order. The last layer's end with the logits."""
    heads_per_key = adapter.n_heads * adapter.d_head // adapter.d_kv
    readers = [
        Reader(layer, hook, range(first_head, first_head + head_count))
        for hook, head_count in [(Hook.QUERIES, 1), (Hook.KEYS, heads_per_key), (Hook.VALUES, heads_per_key)]
        for first_head in range(0, adapter.n_heads, head_count)
    ]
    readers.append(Reader(layer, Hook.MLP_IN))
    return [*readers, Reader(layer, Hook.RESID_POST)] if layer == adapter.n_layers - 1 else readers
