"""Data types that specify what to read, edit and score in a forward pass."""

from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.engine.indexing import gather_rows
from interact.models.adapters.base import Hook
from interact.storage.digests import compute_digest


class Position:
    """One token of each prompt, as a negative offset from the prompt's end: a scalar, or one offset per prompt.

    >>> Position(np.array([-1, -1])) == Position(-1)
    True
    >>> Position(np.array([-1, -3])).get_offsets(np.array([1, 1, 0])).tolist()
    [-3, -3, -1]
    """

    def __init__(self, offsets: int | Int[np.ndarray, " prompt"]) -> None:
        offset_array = np.atleast_1d(offsets).astype(np.int32)
        self._offsets = offset_array if np.ptp(offset_array) else offset_array[:1]
        self.digest = compute_digest(self._offsets)
        self.has_last_token = bool(offset_array.max() == -1)
        """Whether this is the last token of at least one prompt."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Position) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def get_offsets(self, prompt_indices: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        """Return the negative offset of the token in each prompt of `prompt_indices`."""
        return self._offsets[prompt_indices] if len(self._offsets) > 1 else self._offsets.repeat(len(prompt_indices))


LAST_TOKEN = Position(-1)
KV_SOURCE_HOOKS = (Hook.RESID_PRE, Hook.KEY_IN, Hook.VALUE_IN, Hook.KEYS, Hook.VALUES)
"""The hooks that affect their layer's keys or values, and through them later tokens in the same layer."""


class Site(NamedTuple):
    """The address of one activation per prompt. The default is the last token's residual stream after `layer`."""

    layer: int
    hook: Hook = Hook.RESID_POST
    position: Position = LAST_TOKEN
    head: int = 0
    """The query head for `QUERY_IN`, or the KV head for `KEY_IN` and `VALUE_IN`. It is 0 for all other hooks."""

    @property
    def last_unchanged_layer(self) -> int:
        """The last layer whose output precedes this site or is this site. Layer −1 is the embedding."""
        return self.layer if self.hook is Hook.RESID_POST else self.layer - 1

    def can_reach_logits(self, n_layers: int) -> bool:
        """Return whether an edit here can change the logits at the last token of a model with `n_layers` layers."""
        return self.layer < n_layers - 1 or self.position.has_last_token or self.hook in KV_SOURCE_HOOKS


@dataclass(frozen=True)
class Recording:
    """The activations of all prompts at one site. `vectors` may alias the engine's cache and must not be mutated."""

    vectors: Float[Tensor, "vector width"]
    vector_indices: Int[np.ndarray, " prompt"] | None = None
    """Each prompt's index into `vectors`, or None if no prompts share a vector."""

    def select_rows(self, prompt_indices: Int[np.ndarray, " row"]) -> Float[Tensor, "row width"]:
        """Return the activation of each prompt of `prompt_indices`."""
        return gather_rows(
            self.vectors, prompt_indices if self.vector_indices is None else self.vector_indices[prompt_indices]
        )

    def select_all_rows(self) -> Float[Tensor, "prompt width"]:
        """Return one activation per prompt, in prompt order."""
        return self.vectors if self.vector_indices is None else gather_rows(self.vectors, self.vector_indices)


class EditKind(Enum):
    """How an edit combines its `values` with the activation."""

    ADD = auto()
    """Add `values`. In generation, only this kind also applies to every new token."""
    OVERWRITE = auto()
    """Set the coordinates in `overwrite_mask` to `values`."""
    PROJECT = auto()
    """Set the coordinates in `basis` to `values`, and keep the orthogonal complement."""


@dataclass(frozen=True)
class Edit:
    """A change to one site. `values` has one vector per row of the intervention, or a single one for all rows."""

    site: Site
    values: Float[Tensor, "#row _value_width"]
    """The last axis is the site's width, or the rank of `basis`."""
    _: KW_ONLY
    kind: EditKind = EditKind.ADD
    overwrite_mask: Bool[Tensor, " width"] | None = None
    """For `OVERWRITE`, the coordinates to set, such as those of one head. None selects all."""
    basis: Float[Tensor, "rank width"] | None = None
    """For `PROJECT`, the orthonormal rows that span the subspace."""
    has_effect: Bool[Tensor, ""] | None = None
    """False if the edit is a no-op on the unedited run. It stays on the device, so computing it needs no sync.

    An intervention does not run, and has the result None, if this is false for all its edits.
    """

    def __post_init__(self) -> None:
        if self.overwrite_mask is not None and self.kind is not EditKind.OVERWRITE:
            raise ValueError(f"overwrite_mask is valid only for EditKind.OVERWRITE. Got kind={self.kind}.")
        if (self.basis is not None) != (self.kind is EditKind.PROJECT):
            raise ValueError(f"basis is required for EditKind.PROJECT and invalid otherwise. Got kind={self.kind}.")

    def select_rows(self, rows: Int[np.ndarray, " selected"]) -> "Edit":
        """Return this edit restricted to `rows` of its intervention."""
        return self if len(self.values) == 1 else replace(self, values=gather_rows(self.values, rows))


@dataclass(frozen=True)
class Intervention:
    """Prompts to run under `edits`. Each element of `prompt_indices` is a row, and a prompt may occur in several."""

    prompt_indices: Int[np.ndarray, " row"]
    edits: tuple[Edit, ...] = ()
    """At most one for each site."""
    targets: Int[np.ndarray, "row target"] | None = None
    """The indices of the answer sets that each row is scored against: see `Scoring`."""

    def __post_init__(self) -> None:
        if len({edit.site for edit in self.edits}) < len(self.edits):
            raise ValueError("edits has two edits of one site. Combine them into one.")
