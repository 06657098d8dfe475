"""A token-level prefix tree, built without pointers from sorted prompts and their common prefix lengths."""

import numpy as np
from jaxtyping import Int

from interact.engine.prompts import PADDING, Prompts

NodePaths = Int[np.ndarray, "_row _position"]
"""For each row, the node (KV cache slot) at each position from the root to the row's token, right-padded with −1."""


def compute_path_lengths(paths: NodePaths) -> Int[np.ndarray, " _row"]:
    return (paths != PADDING).sum(1)


def argsort_prompts(prompts: Prompts) -> Int[np.ndarray, " prompt"]:
    """Return the prompt indices in lexicographic order, in which prompts with a common prefix are adjacent."""
    return np.lexsort((prompts.lengths, *prompts.varying_tokens.T[::-1]))


def compute_shared_lengths(prompts: Prompts, order: Int[np.ndarray, " prompt"]) -> Int[np.ndarray, " prompt"]:
    """Return how many nodes each prompt in `order` shares with its predecessor: the LCP array.

    The last token of either prompt is excluded, because leaves are never shared.
    """
    tokens = prompts.varying_tokens[order]
    # The sentinel column gives identical prompts a mismatch, at the end of the longest prompt.
    is_mismatch = np.column_stack([tokens[1:] != tokens[:-1], np.ones(len(order) - 1, dtype=bool)])
    first_mismatches = np.append(prompts.varying_positions, prompts.max_length)[is_mismatch.argmax(1)]
    last_positions = prompts.lengths[order] - 1
    return np.append(0, np.minimum.reduce([first_mismatches, last_positions[1:], last_positions[:-1]]))


class PrefixTree:
    """The prefix tree of one partition.

    There is an inner node for each distinct proper prefix. Inner nodes are numbered in depth-first order, so every
    node follows its ancestors. The leaves come after them. Every prompt has a separate leaf, even a duplicate, because
    each is scored separately.

    >>> PrefixTree(Prompts([[1, 2, 3], [1, 2, 4], [1, 5]]), np.arange(3)).build_leaf_paths(np.arange(3)).tolist()
    [[0, 1, 2], [0, 1, 3], [0, 4, -1]]
    """

    def __init__(self, prompts: Prompts, prompt_indices: Int[np.ndarray, " prompt"]) -> None:
        """Build the tree of `prompt_indices`, which must be in the order of `argsort_prompts`."""
        self._prompts = prompts
        self.prompt_indices = prompt_indices
        """Maps a tree index to a prompt index."""
        self.leaf_positions = prompts.lengths[prompt_indices] - 1
        shared_lengths = compute_shared_lengths(prompts, prompt_indices)
        self._shared_lengths = np.append(shared_lengths, 0)  # the sentinel keeps reduceat's indices in range
        new_node_counts = self.leaf_positions - shared_lengths
        self.inner_node_count = int(new_node_counts.sum())
        self.node_count = self.inner_node_count + len(prompt_indices)

        # Each prompt inserts the inner nodes that it does not share with its predecessor, and is their "owner".
        # They are numbered consecutively, so among them node = offset + position.
        self._owner_stops = new_node_counts.cumsum()
        self._owner_offsets = self._owner_stops - new_node_counts - shared_lengths

        # The positions at which any prompt branches off cut all paths into segments. Within a segment, a path's nodes
        # have a single owner: the latest prompt so far that branched off at or before the segment's start. One offset
        # per prompt and segment therefore encodes all paths, however long the shared prefixes are.
        segment_starts = np.unique(shared_lengths)
        is_owner = shared_lengths[:, None] <= segment_starts
        owners = np.maximum.accumulate(np.where(is_owner, np.arange(len(prompt_indices))[:, None], 0))
        self._segment_offsets = self._owner_offsets[owners].astype(np.int32)
        self._segment_by_position = (
            np.searchsorted(segment_starts, np.arange(self.leaf_positions.max() + 1), "right") - 1
        )

    def get_leaf_nodes(self, tree_indices: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        return self.inner_node_count + tree_indices

    def count_shared_nodes(self, tree_indices: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        """Return how many nodes each of `tree_indices` shares with the previous one, or 0 where they do not ascend."""
        # The common prefix of two sorted prompts is the minimum of the LCP array between them.
        range_minima = np.minimum.reduceat(self._shared_lengths, tree_indices + 1)[:-1]
        return np.append(0, np.where(np.diff(tree_indices) > 0, range_minima, 0))

    def get_inner_nodes(self, positions: Int[np.ndarray, " prompt"]) -> Int[np.ndarray, " prompt"]:
        """Return, for each tree index i, the inner node at `positions[i]` of that prompt."""
        return self._segment_offsets[np.arange(len(positions)), self._segment_by_position[positions]] + positions

    def build_leaf_paths(self, tree_indices: Int[np.ndarray, " row"]) -> NodePaths:
        """Return the path from the root to the leaf of each of `tree_indices`."""
        paths = self._build_paths(tree_indices, self.leaf_positions[tree_indices])
        paths[np.arange(len(tree_indices)), self.leaf_positions[tree_indices]] = self.get_leaf_nodes(tree_indices)
        return paths

    def get_leaf_tokens(self, tree_indices: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        """Return the last token id of each of `tree_indices`."""
        return self._prompts.get_tokens_at(self.prompt_indices[tree_indices], self.leaf_positions[tree_indices])

    def get_inner_tokens_and_paths(self, nodes: Int[np.ndarray, " row"]) -> tuple[Int[np.ndarray, " row"], NodePaths]:
        """Return the token id of each inner node in `nodes`, and the path from the root to it."""
        owners = np.searchsorted(self._owner_stops, nodes, "right")
        positions = nodes - self._owner_offsets[owners]
        return self._prompts.get_tokens_at(self.prompt_indices[owners], positions), self._build_paths(owners, positions)

    def _build_paths(self, tree_indices: np.ndarray, last_positions: np.ndarray) -> NodePaths:
        """Return each prompt's inner nodes up to and including `last_positions`. The caller must fill in any leaf."""
        positions = np.arange(last_positions.max() + 1)
        nodes = self._segment_offsets[tree_indices][:, self._segment_by_position[positions]] + positions
        return np.where(positions <= last_positions[:, None], nodes, PADDING)
