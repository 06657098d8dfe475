"""Compact storage for many tokenised prompts."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Int

from interact.storage.digests import compute_digest

PADDING = -1
CHUNK_TOKEN_COUNT = 2**16
"""The approximate number of tokens that the constructor materialises at a time."""


class Prompts:
    """Prompts of any lengths. Tokens common to all prompts, such as in-context examples, are stored once.

    >>> prompts = Prompts([[7, 7, 1, 2], [7, 7, 3]])
    >>> prompts.varying_positions.tolist(), prompts.get_padded_tokens(np.array([1, 0])).tolist()
    ([2, 3], [[7, 7, 3, -1], [7, 7, 1, 2]])
    """

    def __init__(self, prompts: Iterable[Sequence[int]]) -> None:
        chunks = _split_into_chunks(prompts)
        first_chunk = next(chunks)
        reference = np.array(first_chunk[0], dtype=np.int32)
        differences = [_find_differences(chunk, reference) for chunk in itertools.chain([first_chunk], chunks)]
        self.lengths: Int[np.ndarray, " prompt"] = np.concatenate([lengths for lengths, _, _ in differences])
        if self.lengths.min() == 0:
            raise ValueError("A prompt has no tokens. Add text to it, or add a BOS token with prepend_bos=True.")
        self.max_length = int(self.lengths.max())
        self._reference_tokens = _pad_prompts([reference], self.max_length)[0]
        self.varying_positions = np.unique(np.concatenate([positions for _, positions, _ in differences]))
        self.varying_tokens = np.tile(self._reference_tokens[self.varying_positions], (len(self), 1))
        """[prompt, varying position]"""
        start = 0
        for _, positions, tokens in differences:
            columns = np.searchsorted(self.varying_positions, positions)
            self.varying_tokens[start : start + len(tokens), columns] = tokens
            start += len(tokens)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def digest(self) -> str:
        """A digest of the tokens of all prompts."""
        return compute_digest(self._reference_tokens, self.varying_positions, self.varying_tokens)

    def get_padded_tokens(self, prompt_indices: Int[np.ndarray, " row"]) -> Int[np.ndarray, "row position"]:
        """Return the token IDs of the prompts at `prompt_indices`, right-padded with `PADDING` to `max_length`."""
        tokens = np.tile(self._reference_tokens, (len(prompt_indices), 1))
        tokens[:, self.varying_positions] = self.varying_tokens[prompt_indices]
        return tokens

    def get_tokens_at(
        self, prompt_indices: Int[np.ndarray, " row"], positions: Int[np.ndarray, " row"]
    ) -> Int[np.ndarray, " row"]:
        """Return the token ID for each pair of an element of `prompt_indices` and of `positions`."""
        tokens = self._reference_tokens[positions]
        is_varying = np.isin(positions, self.varying_positions)
        columns = np.searchsorted(self.varying_positions, positions[is_varying])
        tokens[is_varying] = self.varying_tokens[prompt_indices[is_varying], columns]
        return tokens

    def get_token_ids(self, prompt_index: int) -> list[int]:
        """Return the unpadded token IDs of the prompt at `prompt_index`."""
        return self.get_padded_tokens(np.array([prompt_index]))[0, : self.lengths[prompt_index]].tolist()


def _split_into_chunks(prompts: Iterable[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    remaining = iter(prompts)
    for first_prompt in remaining:
        yield [first_prompt, *itertools.islice(remaining, CHUNK_TOKEN_COUNT // max(1, len(first_prompt)))]


def _find_differences(chunk: list[Sequence[int]], reference: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the prompt lengths, the positions where a prompt of `chunk` differs from `reference`, and their tokens."""
    lengths = np.array([len(prompt) for prompt in chunk])
    width = max(len(reference), int(lengths.max()))
    tokens = _pad_prompts(chunk, width)
    positions = np.flatnonzero((tokens != _pad_prompts([reference], width)).any(0))
    return lengths, positions, tokens[:, positions]


def _pad_prompts(prompts: Sequence[Sequence[int] | np.ndarray], width: int) -> np.ndarray:
    tokens = np.full((len(prompts), width), PADDING, dtype=np.int32)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = prompt
    return tokens
