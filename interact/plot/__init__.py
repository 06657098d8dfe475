"""Plotly figures of result frames.

A frame with `model` or `domain` columns becomes a grid, with a column for each model and a row for each domain.
Only replicates, prompts and pairs of templates are averaged. Rows that differ otherwise are drawn separately, or
rejected with a `ValueError`.
"""

from interact.plot.circuits import circuit
from interact.plot.components import attribution, knockout, neurons, relations
from interact.plot.curves import accuracy, geometry, handoff, norms, repeatability, sweep
from interact.plot.function_vectors import alignment, iid, lens, patching, transfer, transfer_map
from interact.plot.html import page
from interact.plot.maps import attention, head_map, token_map
from interact.plot.scatter import projection
from interact.plot.shifts import steering, steering_map

__all__ = [
    "accuracy",
    "alignment",
    "attention",
    "attribution",
    "circuit",
    "geometry",
    "handoff",
    "head_map",
    "iid",
    "knockout",
    "lens",
    "neurons",
    "norms",
    "page",
    "patching",
    "projection",
    "relations",
    "repeatability",
    "steering",
    "steering_map",
    "sweep",
    "token_map",
    "transfer",
    "transfer_map",
]
