"""The teacher-forced answer tokens that continue the prompts of a batch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Int
from scipy.sparse import csr_array

from interact.engine.prompts import PADDING
from interact.engine.readout.answer_trie import AnswerTrie
from interact.engine.tree.prefix_tree import NodePaths
from interact.storage.digests import compute_digest


@dataclass(frozen=True, eq=False)
class ContinuationBatch:
    """The tokens whose next-token logits are scored, flattened row by row onto the axis "token".

    Each row contributes its last prompt token (the root of the trie), followed by its answer tokens.
    """

    answers: AnswerTrie
    node_mask: csr_array
    """[row, trie node]: the nodes that each row needs."""
    planned: "ContinuationBatch | None" = None
    """The continuations of the whole sweep, with one row per prompt. This batch is a subset of them."""

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: slice | np.ndarray) -> "ContinuationBatch":
        return ContinuationBatch(self.answers, self.node_mask[rows], self.planned)

    @property
    def token_counts(self) -> Int[np.ndarray, " row"]:
        return np.diff(self.node_mask.indptr)

    @cached_property
    def rows(self) -> Int[np.ndarray, " token"]:
        """The row of each token."""
        return np.repeat(np.arange(len(self.token_counts)), self.token_counts)

    @property
    def nodes(self) -> Int[np.ndarray, " token"]:
        """The trie node of each token."""
        return self.node_mask.indices

    @property
    def depths(self) -> Int[np.ndarray, " token"]:
        """The trie depth of each token, which is 0 for a last prompt token."""
        return self.answers.depths[self.nodes]

    @property
    def answer_token_indices(self) -> Int[np.ndarray, " _answer_token"]:
        """The indices of the tokens that are not a last prompt token."""
        return np.flatnonzero(self.nodes)

    @property
    def tokens(self) -> Int[np.ndarray, " token"]:
        """The token IDs, with `PADDING` for each last prompt token."""
        return self.answers.prefixes[self.nodes, np.maximum(self.depths - 1, 0)]

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.answers.digest, self._sort_keys)

    def find_token_indices(self, rows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Return the token index of each pair of an element of `rows` and a trie node of `nodes`."""
        return np.searchsorted(self._sort_keys, rows * self.answers.node_count + nodes)

    def find_answer_token_indices(self, rows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Return the index of each pair from `rows` and `nodes` among the answer tokens, which exclude the roots."""
        return self.find_token_indices(rows, nodes) - (rows + 1)

    def build_paths(
        self, prompt_paths: NodePaths, last_positions: Int[np.ndarray, " row"], tree_nodes: Int[np.ndarray, " token"]
    ) -> NodePaths:
        """Return each token's path in the prefix tree, by extending `prompt_paths` from `last_positions` on.

        `tree_nodes` has the prefix-tree node that is assigned to each token.
        """
        ancestors = self.answers.ancestors[self.nodes]
        token_indices, depths = np.nonzero(ancestors != PADDING)
        rows = self.rows[token_indices]
        paths = np.pad(prompt_paths[self.rows], ((0, 0), (0, depths.max())), constant_values=PADDING)
        ancestor_indices = self.find_token_indices(rows, ancestors[token_indices, depths])
        paths[token_indices, last_positions[rows] + depths] = tree_nodes[ancestor_indices]
        return paths

    @cached_property
    def _sort_keys(self) -> Int[np.ndarray, " token"]:
        return self.rows * self.answers.node_count + self.nodes
