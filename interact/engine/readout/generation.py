"""The readout for greedy generation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from interact.engine.backend import ExecutionBackend
from interact.engine.batch import Batch
from interact.engine.interventions import Site
from interact.engine.prompts import PADDING


class GeneratedTokens(NamedTuple):
    tokens: Int[np.ndarray, "row step"]
    """The token IDs, with `PADDING` after a row has stopped."""

    def to_sequences(self) -> list[tuple[int, ...]]:
        """Return the unpadded token IDs of each row."""
        return [tuple(token for token in row if token != PADDING) for row in self.tokens.tolist()]


@dataclass(frozen=True, eq=False)
class GreedyDecoding:
    """The readout that produces `GeneratedTokens`."""

    step_count: int
    """The maximum number of new tokens."""
    should_stop: Callable[[int, tuple[int, ...]], bool]
    """The stopping criterion, which receives a prompt index and the tokens generated for it so far."""

    @property
    def extra_token_count(self) -> int:
        """The maximum number of tokens that run through the model after a prompt."""
        return self.step_count - 1

    def read_batch(self, backend: ExecutionBackend, batch: Batch) -> GeneratedTokens:
        """Generate tokens for every row of `batch` on `backend`."""
        if any(site != Site(site.layer) for site in batch.sites):
            raise ValueError("Generation supports edits only at the last token's residual stream after a layer.")
        outputs = backend.budget.run_in_batches(
            len(batch), backend.batch_size, lambda rows: self._decode_batch(backend, batch[rows])
        )
        return GeneratedTokens(np.concatenate(outputs))

    def _decode_batch(self, backend: ExecutionBackend, batch: Batch) -> Int[np.ndarray, "row step"]:
        decode_step = backend.create_decoder(batch)
        tokens = np.full((len(batch), self.step_count), PADDING)
        active_rows = np.arange(len(batch))
        for step in range(self.step_count):
            tokens[active_rows, step] = decode_step(active_rows, tokens[active_rows, :step])
            sequences = map(tuple, tokens[active_rows, : step + 1].tolist())
            is_finished = list(
                map(self.should_stop, batch.prompt_indices[active_rows].tolist(), sequences, strict=True)
            )
            active_rows = active_rows[np.logical_not(is_finished)]
            if not len(active_rows):
                break
        return tokens
