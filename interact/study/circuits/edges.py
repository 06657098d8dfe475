"""The edges of a trace: the split of a row's estimate over the components that read its output."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from interact.engine import EdgeEstimator, copy_to_device
from interact.errors import UnsupportedError
from interact.storage.store import Columns
from interact.study.core.context import Context
from interact.study.core.locations import ActivationAddress

EDGE_SUM_RTOL = 2e-3
"""The tolerance between a row's estimate and the sum of its edges, relative to the sum of their magnitudes."""


class TraceRow(NamedTuple):
    """One row of a trace: one term of one component's output at one position."""

    address: ActivationAddress
    term: str


def compute_edges(
    context: Context, estimator: EdgeEstimator, estimates: Mapping[TraceRow, float]
) -> dict[TraceRow, Columns]:
    """Return the edges of each row of `estimates`, as the columns `reader`, `reads` and `value`."""
    rows = sorted(estimates, key=lambda row: row.address.component.layer)
    _register_reads(context, estimator, [row.address for row in rows])
    rows_by_position = defaultdict(list)
    for row in rows:
        rows_by_position[row.address.token].append(row)
    names, input_names = np.array([(reader.name, reader.input_name) for reader in estimator.readers], dtype=object).T
    edges_by_row = {}
    for rows in rows_by_position.values():
        for row, values in zip(rows, _estimate_ablations(context, estimator, rows), strict=True):
            _validate_edge_sum(context, row, values, estimates[row])
            is_edge = values != 0
            edges_by_row[row] = {"reader": names[is_edge], "reads": input_names[is_edge], "value": values[is_edge]}
    return edges_by_row


def _register_reads(context: Context, estimator: EdgeEstimator, addresses: list[ActivationAddress]) -> None:
    """Register the inputs of the layers that read `addresses`, and `addresses` too unless the KV cache is complete.

    With a complete KV cache, an output is read fastest on demand, which runs one token through one layer.
    """
    context.activations.register_reads(
        replace(address, component=component)
        for address in addresses
        for component in estimator.layer_inputs[address.component.layer :]
    )
    engine = context.call.engine
    prompts = context.tokens.get_prompts(addresses[0].replicate)
    _, has_kv_cache = engine.get_cache_status(prompts)
    _, fits_in_memory = engine.estimate_memory([prompts])
    if not (has_kv_cache and fits_in_memory):
        context.activations.register_reads(addresses)


def _estimate_ablations(
    context: Context, estimator: EdgeEstimator, rows: list[TraceRow]
) -> Float[np.ndarray, "row reader"]:
    """Estimate the effect of removing each of `rows`, which are at one position, from each reader's input."""
    activations = context.activations
    address = rows[0].address
    position = address.token.position
    shape = context.design.shape
    cell_indices = np.unravel_index(estimator.get_prompt_indices(position), shape)

    def select_prompts(by_cell: Float[Tensor, "... width"]) -> Float[Tensor, "group width"]:
        return by_cell.expand(*shape, -1)[tuple(copy_to_device(index, by_cell.device) for index in cell_indices)]

    return -estimator.estimate_edges(
        position,
        [row.address.component for row in rows],
        lambda index: select_prompts(activations.read_terms(rows[index].address)[rows[index].term]),
        lambda component: select_prompts(activations.read_values(replace(address, component=component))),
    )


def _validate_edge_sum(context: Context, row: TraceRow, edges: Float[np.ndarray, " edge"], estimate: float) -> None:
    """Raise `UnsupportedError` unless `edges` sum to `estimate` within `EDGE_SUM_RTOL`."""
    if abs(edges.sum() - estimate) <= EDGE_SUM_RTOL * np.abs(edges).sum() + 1e-6:
        return
    cause = "This architecture's blocks may do more than add to the stream."
    if context.call.adapter.is_quantised:
        cause = "Quantised weights round too coarsely for that."
    if context.call.engine.fingerprint.has_user_hooks:
        cause = "A hook or a sparse autoencoder of yours changes the stream."
    raise UnsupportedError(
        f"The edges of {row.term} from {row.address.component.name} at {row.address.token.name} sum to "
        f"{edges.sum():.3g}, and its estimate is {estimate:.3g}. {cause} Trace without edges."
    )
