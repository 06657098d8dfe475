"""Batches, which concatenate the rows of several interventions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.engine.indexing import gather_rows, scatter_rows
from interact.engine.interventions import LAST_TOKEN, Edit, EditKind, Intervention, Position, Site

UNEDITED = -1
SharingKeys = Sequence[tuple[Position, Int[np.ndarray, " _row"]]]
"""Positions, each with one key per row (−1 for none). Rows with different keys cannot share the token there."""


@dataclass(frozen=True)
class BatchedEdits:
    """The edits of a batch that have the same site, kind and basis. See `Edit` for the fields."""

    site: Site
    kind: EditKind
    value_indices: Int[np.ndarray, " row"]
    """Each row's index into `values`, or `UNEDITED` if the row has none of these edits."""
    values: Float[Tensor, "value _value_width"]
    overwrite_mask: Bool[Tensor, "value width"] | None
    basis: Float[Tensor, "rank width"] | None

    @property
    def is_edited(self) -> Bool[np.ndarray, " row"]:
        return self.value_indices != UNEDITED

    def apply_in_place(self, activation: Float[Tensor, "token width"], token_indices: Int[np.ndarray, " row"]) -> None:
        """Edit `activation` at each row's token index. Rows that share a token share an edit, which is applied once.

        The arithmetic runs in the precision of `values`.
        """
        rows = np.flatnonzero(self.is_edited)
        token_indices, first_rows = np.unique(token_indices[rows], return_index=True)
        value_indices = self.value_indices[rows[first_rows]]
        original = gather_rows(activation, token_indices)
        values = gather_rows(self.values, value_indices).to(activation.device)
        if self.kind is EditKind.ADD:
            values = original + values
        elif self.basis is not None:
            basis = self.basis.to(values)
            values = original + (values - original.to(values.dtype) @ basis.T) @ basis
        elif self.overwrite_mask is not None:
            values = values.where(gather_rows(self.overwrite_mask, value_indices).to(activation.device), original)
        scatter_rows(activation, token_indices, values)

    def compare_neighbours(self) -> Bool[Tensor, " pair"]:
        """Return whether each edited row's edit differs from that of the next edited row."""
        value_indices = self.value_indices[self.is_edited]
        tensors = [
            gather_rows(tensor, value_indices) for tensor in (self.values, self.overwrite_mask) if tensor is not None
        ]
        return reduce(torch.logical_or, ((tensor[1:] != tensor[:-1]).any(1) for tensor in tensors))

    def merge_neighbours(self, is_different: Bool[np.ndarray, " pair"]) -> "BatchedEdits":
        """Give adjacent rows with equal edits the same value index. `is_different` is from `compare_neighbours`."""
        rows = np.flatnonzero(self.is_edited)
        is_new = np.append(True, is_different)
        merged_indices = self.value_indices.copy()
        merged_indices[rows] = self.value_indices[rows][is_new][is_new.cumsum() - 1]
        return replace(self, value_indices=merged_indices)


@dataclass(frozen=True)
class Batch:
    """Rows that run together. A row is one prompt with its edits."""

    prompt_indices: Int[np.ndarray, " row"]
    edits: Sequence[BatchedEdits] = ()
    targets: Int[np.ndarray, "row target"] | None = None

    @classmethod
    def from_interventions(cls, interventions: Sequence[Intervention]) -> "Batch":
        """Concatenate the rows of `interventions`, in order."""
        offsets = np.cumsum([0, *(len(intervention.prompt_indices) for intervention in interventions)])
        groups = defaultdict(list)
        for offset, intervention in zip(offsets, interventions, strict=False):
            rows = offset + np.arange(len(intervention.prompt_indices))
            for edit in intervention.edits:
                groups[edit.site, edit.kind, edit.overwrite_mask is None, id(edit.basis)].append((rows, edit))
        edits = [_concatenate_edits(group, int(offsets[-1])) for group in groups.values()]
        targets = [intervention.targets for intervention in interventions if intervention.targets is not None]
        prompt_indices = np.concatenate([intervention.prompt_indices for intervention in interventions])
        return cls(prompt_indices, edits, np.concatenate(targets) if targets else None)

    def __len__(self) -> int:
        return len(self.prompt_indices)

    def __getitem__(self, rows: slice | np.ndarray) -> "Batch":
        selected = (replace(edits, value_indices=edits.value_indices[rows]) for edits in self.edits)
        nonempty = [edits for edits in selected if edits.is_edited.any()]
        return Batch(self.prompt_indices[rows], nonempty, None if self.targets is None else self.targets[rows])

    @property
    def sites(self) -> list[Site]:
        return [edits.site for edits in self.edits]

    @property
    def sharing_keys(self) -> SharingKeys:
        return [(edits.site.position, edits.value_indices) for edits in self.edits]

    def get_resume_layers(self, max_layer: int) -> Int[np.ndarray, " row"]:
        """Return for each row the last layer, up to `max_layer`, after which it can resume the unedited run."""
        layers = np.full(len(self), max_layer)
        for edits in self.edits:
            np.minimum(layers, edits.site.last_unchanged_layer, out=layers, where=edits.is_edited)
        return layers

    def split_edits_after(self, layer: int) -> tuple["Batch", "Batch"]:
        """Return two batches of all rows: with the edits that resuming after `layer` would skip, and with the rest."""
        earlier_edits = [edits for edits in self.edits if edits.site.last_unchanged_layer < layer]
        later_edits = [edits for edits in self.edits if edits.site.last_unchanged_layer >= layer]
        return replace(self, edits=earlier_edits), replace(self, edits=later_edits)

    def reorder_rows(self, rows: Int[np.ndarray, " row"]) -> "Batch":
        """Select `rows`, and merge equal edits of adjacent rows before the last token, so that they can share nodes."""
        batch = self[rows]
        device_masks = [edits.compare_neighbours() for edits in batch.edits if edits.site.position != LAST_TOKEN]
        if not device_masks:
            return batch
        # One device-to-host copy serves all sites.
        host_masks = iter(torch.cat(device_masks).cpu().split(list(map(len, device_masks))))
        merged_edits = [
            edits if edits.site.position == LAST_TOKEN else edits.merge_neighbours(next(host_masks).numpy())
            for edits in batch.edits
        ]
        return replace(batch, edits=merged_edits)

    def select_additive_edits(self) -> "Batch":
        """Return all rows with only their `ADD` edits, which in generation apply to new tokens too."""
        return replace(self, edits=[edits for edits in self.edits if edits.kind is EditKind.ADD])


def _concatenate_edits(group: list[tuple[np.ndarray, Edit]], row_count: int) -> BatchedEdits:
    """Combine the (batch rows, edit) pairs of `group`, whose edits differ only in `values` and `overwrite_mask`."""
    value_indices = np.full(row_count, UNEDITED)
    value_count = 0
    for rows, edit in group:
        value_indices[rows] = value_count + np.arange(len(edit.values))
        value_count += len(edit.values)
    values = torch.cat([edit.values for _, edit in group])
    masks = [edit.overwrite_mask.expand(edit.values.shape) for _, edit in group if edit.overwrite_mask is not None]
    _, first = group[0]
    return BatchedEdits(first.site, first.kind, value_indices, values, torch.cat(masks) if masks else None, first.basis)
