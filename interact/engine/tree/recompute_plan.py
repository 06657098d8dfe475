"""Plans which tokens of a batch are recomputed, and which KV cache slots each of them attends to.

Attention is causal, so an edit changes no earlier token. A row therefore reuses the tree's nodes up to its first edited
or recorded position, and writes the later tokens to scratch slots, as in copy-on-write. Adjacent rows also share those
slots for as long as their tokens and their edits are equal.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from interact.engine.batch import UNEDITED, SharingKeys
from interact.engine.interventions import Position
from interact.engine.prompts import PADDING
from interact.engine.readout.continuations import ContinuationBatch
from interact.engine.tree.prefix_tree import PrefixTree

NO_POSITION = np.iinfo(np.int32).max
"""Sentinel above every position, which `np.minimum` ignores."""


class TokenRanges(NamedTuple):
    """For each row, the positions `[start, stop)` that use scratch slots instead of the tree's nodes."""

    start: Int[np.ndarray, " row"]
    unshared_start: Int[np.ndarray, " row"]
    """The row computes `[unshared_start, stop)`, and reuses the previous row's scratch slots before that."""
    stop: Int[np.ndarray, " row"]

    @classmethod
    def from_rows(
        cls,
        tree: PrefixTree,
        tree_indices: Int[np.ndarray, " row"],
        sharing_keys: SharingKeys,
        read_positions: Collection[Position],
        is_from_root: bool = False,
    ) -> "TokenRanges":
        """Return the smallest ranges that cover each row's edited positions and `read_positions`.

        Args:
            tree: The partition that contains all rows.
            tree_indices: Each row's prompt in `tree`.
            sharing_keys: Pairs of a position and each row's edit id there, or `UNEDITED`. Rows with
                different ids cannot share that token or any later one.
            read_positions: The positions whose activations or logits are needed.
            is_from_root: Whether every range starts at position 0, as the backward pass requires.
        """
        prompt_indices = tree.prompt_indices[tree_indices]
        lengths = tree.leaf_positions[tree_indices] + 1
        read_indices = np.stack([lengths + position.get_offsets(prompt_indices) for position in read_positions])
        start = np.zeros_like(lengths) if is_from_root else read_indices.min(0)
        stop = read_indices.max(0) + 1
        # A row diverges from the previous row at the first token or the first edit that differs.
        divergence = tree.count_shared_nodes(tree_indices)
        for position, edit_ids in sharing_keys:
            is_edited = edit_ids != UNEDITED
            edit_positions = np.where(is_edited, lengths + position.get_offsets(prompt_indices), NO_POSITION)
            start = np.minimum(start, edit_positions)
            stop = np.where(is_edited, np.maximum(stop, edit_positions + 1), stop)
            previous_positions = _shift_rows(edit_positions)
            is_different = (edit_ids != _shift_rows(edit_ids)) | (edit_positions != previous_positions)
            edit_divergence = np.where(is_different, np.minimum(edit_positions, previous_positions), NO_POSITION)
            divergence = np.minimum(divergence, edit_divergence)
        # Scratch slots can be reused only at positions that the previous row's range covers.
        shared_stop = np.where(_shift_rows(start) <= start, np.minimum(divergence, _shift_rows(stop)), 0)
        return cls(start, shared_stop.clip(start, stop), stop)

    def count_tokens(self, continuations: ContinuationBatch | None) -> Int[np.ndarray, " row"]:
        """Return how many tokens each row computes: its unshared range, plus its answer tokens in `continuations`."""
        return self.stop - self.unshared_start + (continuations.token_counts - 1 if continuations else 0)


class RecomputePlan:
    """The packed tokens of one batch, with the row, position and path of each.

    A row's tokens are contiguous: its unshared prompt tokens, then its answer tokens. The token with index i writes
    to the scratch slot `tree.node_count + i`.
    """

    def __init__(
        self,
        tree: PrefixTree,
        tree_indices: Int[np.ndarray, " row"],
        ranges: TokenRanges,
        continuations: ContinuationBatch | None,
    ) -> None:
        """Pack the tokens of `ranges`. With `continuations`, every range must include its prompt's last token."""
        self._tree = tree
        self.prompt_indices: Int[np.ndarray, " row"] = tree.prompt_indices[tree_indices]
        self._lengths = tree.leaf_positions[tree_indices] + 1
        token_counts = ranges.count_tokens(continuations)
        self.token_rows: Int[np.ndarray, " token"] = np.repeat(np.arange(len(tree_indices)), token_counts)
        first_token_indices = token_counts.cumsum() - token_counts
        # Within a row, position = token index + offset. The positions of answer tokens are corrected below.
        offsets = ranges.unshared_start - first_token_indices
        self.positions: Int[np.ndarray, " token"] = np.arange(len(self.token_rows)) + offsets[self.token_rows]
        is_scored = self.positions >= self._lengths[self.token_rows] - 1
        self.inner_indices = np.flatnonzero(~is_scored)
        """The indices of the tokens that precede their prompt's last token."""
        self.scored_indices = np.flatnonzero(is_scored)
        """The indices of the last prompt tokens and the answer tokens, in the order of `continuations`."""

        # Redirect each row's path to scratch slots within its range. Slots increase with the row, so a running maximum
        # over rows finds the latest row that computed each position, which is the one whose slot is shared.
        tree_paths = tree.build_leaf_paths(tree_indices)
        path_positions = np.arange(tree_paths.shape[1])
        is_unshared = (path_positions >= ranges.unshared_start[:, None]) & (path_positions < ranges.stop[:, None])
        unshared_slots = np.where(is_unshared, tree.node_count + path_positions - offsets[:, None], 0)
        is_in_range = (path_positions >= ranges.start[:, None]) & (path_positions < ranges.stop[:, None])
        self._row_paths = np.where(is_in_range, np.maximum.accumulate(unshared_slots), tree_paths)
        self.replaced_nodes = tree_paths[self.token_rows[self.inner_indices], self.positions[self.inner_indices]]
        """For each of `inner_indices`, the tree's node that it recomputes."""

        self.paths = np.where(path_positions <= self.positions[:, None], self._row_paths[self.token_rows], PADDING)
        if continuations:
            # A row's answer tokens form a trie, so their positions and paths come from `continuations`.
            self.positions[self.scored_indices] = self._lengths[continuations.rows] - 1 + continuations.depths
            scored_slots = tree.node_count + self.scored_indices
            scored_paths = continuations.build_paths(self._row_paths, self._lengths - 1, scored_slots)
            extra_width = scored_paths.shape[1] - len(path_positions)
            self.paths = np.pad(self.paths, ((0, 0), (0, extra_width)), constant_values=PADDING)
            self.paths[self.scored_indices] = scored_paths

    def get_token_indices(self, position: Position) -> Int[np.ndarray, " row"]:
        """Return each row's token index at `position`. It is valid only for rows that are read or edited there."""
        positions = self._lengths + position.get_offsets(self.prompt_indices)
        return self._row_paths[np.arange(len(positions)), positions] - self._tree.node_count


def _shift_rows(values: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    """Return the previous row's value for each row. The wrap-around is harmless, since row 0 shares no node."""
    return np.roll(values, 1)
