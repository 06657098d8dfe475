"""A token trie of the possible answers, and the steps at which each answer is scored."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array

from interact.engine.prompts import PADDING
from interact.storage.digests import compute_digest

Tokens = tuple[int, ...]
END = -2
"""The pseudo-token that ends an answer which is a prefix of another. It matches any token that continues no answer."""
UNSCORED = -1
"""The sentinel target that refers to no answer set."""


class AnswerTrie:
    """Trie whose nodes are the answer prefixes after which the next token is scored. The root is the prompt itself.

    A step is the choice of one option at a node: a token, or END. A target is a set of equally correct answers.

    >>> trie = AnswerTrie([(1,), (1, 2), (3, 4, 5)], sets=[[0], [1], [2]])
    >>> trie.prefixes.tolist(), trie.tokens.tolist()
    ([[-1], [1]], [1, 2, 3])
    """

    def __init__(
        self, answers: Sequence[Tokens], sets: Sequence[Sequence[int]], scores_all_tokens: bool = False
    ) -> None:
        """Build the trie of the distinct `answers`. Each of `sets` lists indices into `answers`.

        An answer is scored up to the token that makes it unique, or to its end with `scores_all_tokens`.
        """
        prefix_counts = Counter(answer[:length] for answer in answers for length in range(len(answer) + 1))
        answer_steps = [_list_steps(answer, prefix_counts, scores_all_tokens) for answer in answers]
        self.scored_tokens = [tuple(token for _, token in steps if token != END) for steps in answer_steps]
        self.answer_count = len(answers)
        self.digest = compute_digest(answer_steps, sets)

        # In lexicographic order, a node comes after its ancestors.
        prefixes = sorted({prefix for steps in answer_steps for prefix, _ in steps})
        node_by_prefix = {prefix: node for node, prefix in enumerate(prefixes)}
        self.node_count = len(prefixes)
        self.depths = np.array(list(map(len, prefixes)))
        self.prefixes, _ = _pad_rows(prefixes, PADDING)
        """[node, depth]: the tokens that lead to each node."""
        ancestors = [[node_by_prefix[prefix[:end]] for end in range(len(prefix) + 1)] for prefix in prefixes]
        self.ancestors, _ = _pad_rows(ancestors, PADDING)
        """[node, depth]: the nodes from the root to each node, inclusive."""

        self.tokens = np.unique([token for tokens in self.scored_tokens for token in tokens])
        """The sorted candidate token IDs. The options are these tokens followed by END."""
        option_by_token = {token: option for option, token in enumerate([*self.tokens.tolist(), END])}
        step_nodes = [[node_by_prefix[prefix] for prefix, _ in steps] for steps in answer_steps]
        self.step_nodes, self.is_step = _pad_rows(step_nodes)
        self.step_options, _ = _pad_rows([[option_by_token[token] for _, token in steps] for steps in answer_steps])
        """[answer, step], padded by repeating each answer's last step."""
        self.set_members, self.is_member = _pad_rows(sets)
        """[set, member]: answer indices, padded by repeating each set's last answer."""
        self.set_sizes = self.is_member.sum(1)

        self._option_mask = _make_sparse_mask(
            self.step_nodes, self.step_options, (self.node_count, len(option_by_token))
        )
        set_indices = np.arange(len(sets))[:, None, None]
        self._set_node_mask = _make_sparse_mask(
            set_indices, self.step_nodes[self.set_members], (len(sets), self.node_count)
        )

    def get_option_mask(self, nodes: Int[np.ndarray, " row"]) -> Bool[np.ndarray, "row option"]:
        """Return which options some answer takes at each of `nodes`."""
        return self._option_mask[nodes].toarray()

    def get_required_nodes(self, targets: Int[np.ndarray, "row target"]) -> csr_array:
        """Return a [row, node] mask of the root and of the nodes needed to score each row against its `targets`."""
        root_mask = _make_sparse_mask(np.arange(len(targets)), np.zeros(1, dtype=int), (len(targets), self.node_count))
        if self.node_count == 1:
            return root_mask
        rows, columns = np.nonzero(targets != UNSCORED)
        set_mask = _make_sparse_mask(rows, targets[rows, columns], (len(targets), len(self.set_members)))
        return (root_mask + set_mask @ self._set_node_mask).sorted_indices()

    @cached_property
    def is_exclusive_to_set(self) -> Bool[np.ndarray, "set member step"]:
        """Whether a step leads only to answers of the same set."""
        step_keys = self.step_nodes * (len(self.tokens) + 1) + self.step_options
        unique_keys, total_answer_counts = np.unique(step_keys[self.is_step], return_counts=True)
        step_ids = np.searchsorted(unique_keys, step_keys)[self.set_members]
        set_step_keys = np.arange(len(self.set_members))[:, None, None] * len(unique_keys) + step_ids
        is_valid = self.is_member[..., None] & self.is_step[self.set_members]
        unique_set_keys, set_answer_counts = np.unique(set_step_keys[is_valid], return_counts=True)
        return set_answer_counts[np.searchsorted(unique_set_keys, set_step_keys)] == total_answer_counts[step_ids]


def _list_steps(answer: Tokens, prefix_counts: Counter[Tokens], scores_all_tokens: bool) -> list[tuple[Tokens, int]]:
    """Return the scored (prefix, next token) pairs of `answer`: by default, until no other answer has the prefix."""
    steps = []
    for length, token in enumerate([*answer, END]):
        is_unique = length > 0 and prefix_counts[answer[:length]] == 1
        if is_unique and (token == END or not scores_all_tokens):
            break
        steps.append((answer[:length], token))
    return steps


def _pad_rows(rows: Sequence[Sequence[int]], pad_value: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Pad ragged `rows` with `pad_value` (default: each row's last element). Return the array and a validity mask."""
    lengths = np.array(list(map(len, rows)))
    width = max(1, int(lengths.max()))
    padded_rows = [[*row, *[row[-1] if pad_value is None else pad_value] * (width - len(row))] for row in rows]
    return np.array(padded_rows), np.arange(width) < lengths[:, None]


def _make_sparse_mask(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """Return a sparse boolean matrix that is true at the broadcast coordinates `rows` and `columns`."""
    rows, columns = np.broadcast_arrays(rows, columns)
    return csr_array((np.ones(rows.size, dtype=bool), (rows.ravel(), columns.ravel())), shape=shape)
