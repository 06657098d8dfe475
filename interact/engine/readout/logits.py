"""Chunked unembedding and streaming logit reductions, which avoid materialising a [row, vocab] tensor."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.indexing import copy_to_device
from interact.kernels import get_kernels
from interact.models.adapters.base import Adapter
from interact.models.precision import require_finite

LogitChunks = Iterable[Float[Tensor, "_row _chunk"]]
"""Logits, split into consecutive chunks along the vocabulary axis."""
TOP_LOGIT_COUNT = 4
"""The third-largest logit other than the answer's is among the largest four."""
TOP_K_BLOCK_SIZE = 64
"""The number of adjacent logits that `_compute_top_k` represents by their maximum."""
LOG2_E = math.log2(math.e)
MASKED_LOGIT = -(2.0**20)
"""A logit with zero probability. It is finite, so that a fully masked chunk still has a finite logsumexp."""


def compute_logit_chunks(
    adapter: Adapter, normed: Float[Tensor, "row d_model"], width: int | None = None
) -> Iterator[Float[Tensor, "row chunk"]]:
    """Yield the logits for the final norm's output, at most `width` columns at a time if the output layer allows."""
    for logits in _project_to_vocabulary(adapter, normed, width or get_kernels(adapter.device).logit_chunk_width):
        if adapter.logit_scale != 1:
            logits = logits * adapter.logit_scale
        yield logits.div_(adapter.logit_soft_cap).tanh_() * adapter.logit_soft_cap if adapter.logit_soft_cap else logits


def _project_to_vocabulary(adapter: Adapter, normed: Float[Tensor, "row d_model"], width: int) -> Iterator[Tensor]:
    if adapter.unembedding is None:
        yield adapter.apply_output_layer(normed)
        return
    weight, bias = adapter.unembedding
    kernels = get_kernels(adapter.device)
    normed = normed.to(adapter.device)
    for start in range(0, len(weight), width):
        tokens = slice(start, start + width)
        yield kernels.compute_logits(normed, weight[tokens], None if bias is None else bias[tokens])


class LogitStats(NamedTuple):
    """The statistics of each row's logits that scoring needs. The candidates are the tokens that occur in answers."""

    token: Int[Tensor, " row"]
    """The argmax token."""
    top_logits: Float[Tensor, "row _rank"]
    logsumexp: Float[Tensor, " row"]
    """The logarithm of the softmax's denominator."""
    candidate_logits: Float[Tensor, "row _candidate"]
    non_candidate_max: Float[Tensor, " row"]
    non_candidate_logsumexp: Float[Tensor, " row"]
    """Stored separately, because 1 − P(candidates) can be too small to compute by subtraction."""


def reduce_logit_chunks(chunks: LogitChunks, candidate_token_ids: Int[np.ndarray, " candidate"]) -> LogitStats:
    """Reduce `chunks` in one pass, overwriting them. `candidate_token_ids` must be sorted in ascending order."""
    top_k = RunningTopK(TOP_LOGIT_COUNT)
    log2_sums = []
    candidate_chunks = []
    for chunk in chunks:
        offset = top_k.column_count
        start, end = np.searchsorted(candidate_token_ids, [offset, offset + chunk.shape[1]])
        if end > start:
            columns = copy_to_device(candidate_token_ids[start:end] - offset, chunk.device)
            candidate_chunks.append(chunk.index_select(1, columns))
            chunk.index_fill_(1, columns, MASKED_LOGIT)
        # Use base 2, because on CPU exp2 is several times as fast as exp.
        shift = top_k.add_chunk(chunk) * -LOG2_E
        shifted = torch.add(shift[:, None], chunk, alpha=LOG2_E, out=chunk)
        log2_sums.append(shifted.exp2_().sum(1).log2_().sub_(shift))
    non_candidate_logsumexp = (torch.stack(log2_sums) / LOG2_E).logsumexp(0)
    candidate_logits = torch.cat(candidate_chunks, 1)
    top_candidate_logits, columns = candidate_logits.topk(min(TOP_LOGIT_COUNT, len(candidate_token_ids)))
    top_candidate_token = copy_to_device(candidate_token_ids, columns.device)[columns[:, 0]]
    return LogitStats(
        token=torch.where(top_candidate_logits[:, 0] > top_k.values[:, 0], top_candidate_token, top_k.tokens[:, 0]),
        top_logits=torch.cat([top_k.values, top_candidate_logits], 1).topk(TOP_LOGIT_COUNT).values,
        logsumexp=torch.logaddexp(non_candidate_logsumexp, candidate_logits.logsumexp(1)),
        candidate_logits=candidate_logits,
        non_candidate_max=top_k.values[:, 0],
        non_candidate_logsumexp=non_candidate_logsumexp,
    )


def reduce_logits_with_grad(
    logits: Float[Tensor, "row vocab"], candidate_token_ids: Int[np.ndarray, " candidate"]
) -> LogitStats:
    """Compute the statistics of `reduce_logit_chunks` differentiably, from full-vocabulary `logits`."""
    candidate_logits, non_candidate_logsumexp, non_candidate_max = _SplitCandidates.apply(
        logits, copy_to_device(candidate_token_ids, logits.device)
    )
    top_logits, top_token_ids = _compute_top_k(logits.detach(), TOP_LOGIT_COUNT)
    return LogitStats(
        token=top_token_ids[:, 0],
        top_logits=top_logits,
        logsumexp=torch.logaddexp(non_candidate_logsumexp, candidate_logits.logsumexp(1)),
        candidate_logits=candidate_logits,
        non_candidate_max=non_candidate_max,
        non_candidate_logsumexp=non_candidate_logsumexp,
    )


class _SplitCandidates(torch.autograd.Function):
    """Fused op for the candidate logits and the others' logsumexp and maximum. Autograd would make eight copies."""

    @staticmethod
    def forward(context: Any, logits: Tensor, candidate_token_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        masked_logits = logits.index_fill(1, candidate_token_ids, MASKED_LOGIT)
        maximum = masked_logits.amax(1, keepdim=True)
        weights = masked_logits.sub_(maximum).mul_(LOG2_E).exp2_()
        weight_sum = weights.sum(1, keepdim=True)
        context.saved = candidate_token_ids, weights, weight_sum
        logsumexp, maximum = (maximum + weight_sum.log())[:, 0], maximum[:, 0]
        context.mark_non_differentiable(maximum)
        return logits.index_select(1, candidate_token_ids), logsumexp, maximum

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        candidate_gradient, logsumexp_gradient, _ = gradients
        candidate_token_ids, weights, weight_sum = context.saved
        logit_gradient = weights.mul_(logsumexp_gradient[:, None] / weight_sum)
        return logit_gradient.index_copy_(1, candidate_token_ids, candidate_gradient), None


def select_greedy_tokens(chunks: LogitChunks) -> Int[np.ndarray, " _row"]:
    """Return each row's argmax token over all `chunks`."""
    top_k = RunningTopK(1)
    for chunk in chunks:
        top_k.add_chunk(chunk)
    require_finite(top_k.values, "The logits")
    return top_k.tokens[:, 0].cpu().numpy()


class RunningTopK:
    """Each row's k largest logits and their token IDs, over the chunks added so far. NaN ranks highest."""

    def __init__(self, k: int) -> None:
        self._k = k
        self.column_count = 0

    def add_chunk(self, chunk: Float[Tensor, "row chunk"]) -> Float[Tensor, " row"]:
        """Merge the next `chunk` of the vocabulary into the top k, and return the chunk's row maxima."""
        chunk_max = chunk.amax(1)
        if self.column_count == 0:
            self.values, self.tokens = _compute_top_k(chunk, self._k)
        else:
            rows = get_kernels(chunk.device).select_rows_to_rank(chunk_max, self.values)
            values, columns = _compute_top_k(chunk[rows], self._k)
            self.values[rows], order = torch.cat([self.values[rows], values], 1).topk(self._k)
            self.tokens[rows] = torch.cat([self.tokens[rows], columns + self.column_count], 1).gather(1, order)
        self.column_count += chunk.shape[1]
        return chunk_max


def _compute_top_k(
    chunk: Float[Tensor, "row chunk"], k: int
) -> tuple[Float[Tensor, "row rank"], Int[Tensor, "row rank"]]:
    """Return `chunk.topk(k)`, faster: in a wide chunk, search only the `k` blocks with the largest maxima."""
    if chunk.shape[1] < 32 * TOP_K_BLOCK_SIZE or chunk.shape[1] % TOP_K_BLOCK_SIZE:
        return chunk.topk(min(k, chunk.shape[1]))
    blocks = chunk.unflatten(1, (-1, TOP_K_BLOCK_SIZE))
    top_blocks = blocks.amax(2).topk(k).indices
    top_block_logits = blocks.gather(1, top_blocks[..., None].expand(-1, -1, TOP_K_BLOCK_SIZE)).flatten(1)
    values, indices = top_block_logits.topk(k)
    return values, top_blocks.gather(1, indices // TOP_K_BLOCK_SIZE) * TOP_K_BLOCK_SIZE + indices % TOP_K_BLOCK_SIZE
