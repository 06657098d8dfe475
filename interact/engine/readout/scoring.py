"""The readout that scores rows against sets of teacher-forced answers."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.engine.backend import ExecutionBackend
from interact.engine.batch import Batch
from interact.engine.indexing import copy_to_device, gather_rows
from interact.engine.interventions import Position
from interact.engine.objective import Objective
from interact.engine.readout.answer_trie import AnswerTrie
from interact.engine.readout.continuations import ContinuationBatch
from interact.engine.readout.logits import LogitChunks, LogitStats, reduce_logit_chunks, reduce_logits_with_grad
from interact.models.precision import require_finite

Metrics = Callable[[Float[Tensor, "row vocab"], Int[np.ndarray, " row"]], Float[Tensor, "row metric"]]
"""Maps last-token logits and their prompt indices to user-defined scores."""
BYTES_PER_OPTION = 24
"""The working memory for each trie option at a scored token."""
BYTES_PER_STEP = 100
"""The working memory for each step of each answer that a row is scored against."""


class Scores(NamedTuple):
    """Per-row scores. A target's margin is the maximum over its answers of the minimum over steps. A tie gives 0."""

    token: Int[np.ndarray, " row"]
    """The argmax token after the prompt."""
    log_prob: Float[np.ndarray, "row target"]
    m1: Float[np.ndarray, "row target"]
    m3: Float[np.ndarray, "row target"]
    """Equation 12: the margins over the largest (`m1`) and the third-largest (`m3`) other logit."""
    margin: Float[np.ndarray, "row target"]
    """The margin over the best step that leads to an answer outside the set. It is infinite if there is none."""
    metrics: Float[np.ndarray, "row metric"]


class Scoring:
    """The readout that produces `Scores`. An intervention's `targets` are indices of the trie's answer sets."""

    step_count = 1

    def __init__(
        self,
        answers: AnswerTrie,
        planned_targets: Int[np.ndarray, "prompt target"] | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        """Score against `answers`. Multi-step answers need `planned_targets`: all sets that each prompt will target."""
        self._answers = answers
        self._planned_continuations = None
        if planned_targets is not None and answers.node_count > 1:
            self._planned_continuations = ContinuationBatch(answers, answers.get_required_nodes(planned_targets))
        self._metrics = metrics
        self.extra_token_count = int(answers.depths.max())

    @classmethod
    def from_tokens(cls, token_ids: Int[np.ndarray, " token"]) -> "Scoring":
        """Create a readout in which each of the distinct `token_ids` is an answer and a singleton set."""
        return cls(AnswerTrie([(token,) for token in token_ids.tolist()], [[index] for index in range(len(token_ids))]))

    def read_batch(self, backend: ExecutionBackend, batch: Batch) -> Scores:
        """Run `batch` on `backend`, and score each row against its targets."""
        assert batch.targets is not None
        answers = self._answers
        continuations = ContinuationBatch(
            answers, answers.get_required_nodes(batch.targets), self._planned_continuations
        )
        steps_per_row = batch.targets.shape[1] * answers.set_members.shape[1] * answers.step_nodes.shape[1]
        bytes_per_token = BYTES_PER_OPTION * len(answers.tokens) + BYTES_PER_STEP * steps_per_row
        if self._metrics:
            bytes_per_token += 16 * backend.adapter.d_vocab
        batch_size = min(backend.batch_size, backend.budget.compute_batch_size(bytes_per_token))
        outputs = backend.budget.run_in_ragged_batches(
            continuations.token_counts, batch_size, partial(self._score_batch, backend, batch, continuations)
        )
        token, log_prob, m1, m3, margin, metrics = (torch.cat(column).cpu() for column in zip(*outputs, strict=True))
        require_finite(torch.column_stack([log_prob, m1, m3]), "The logits")
        return Scores(*(column.numpy() for column in (token, log_prob, m1, m3, margin, metrics)))

    def build_objective(
        self,
        targets: Int[np.ndarray, "prompt target"],
        scored_prompt_indices: Int[np.ndarray, " scored"],
        select_score: Callable[[Scores], Tensor],
        group_ids: Mapping[Position, Int[np.ndarray, " prompt"]],
    ) -> Objective:
        """Return the mean of `select_score` over `scored_prompt_indices` as an objective.

        `select_score` receives `Scores` whose fields are tensors. For `group_ids`, see `Objective`.
        """
        is_scored = np.isin(np.arange(len(targets)), scored_prompt_indices)

        def compute_scores(logits: Tensor, prompt_indices: np.ndarray, continuations: ContinuationBatch) -> Tensor:
            last_token_indices = np.flatnonzero(continuations.nodes == 0)
            stats = reduce_logits_with_grad(logits, self._answers.tokens)
            metrics = (
                self._metrics(gather_rows(logits, last_token_indices), prompt_indices)
                if self._metrics
                else logits.new_empty(len(prompt_indices), 0)
            )
            columns: list[Any] = [stats.token, *_score_targets(stats, continuations, targets[prompt_indices]), metrics]
            scores = select_score(Scores(*columns))
            if logits.requires_grad and not scores.requires_grad:
                raise ValueError("This score has no gradient. Write it in torch, without argmax or a comparison.")
            return scores.where(copy_to_device(is_scored[prompt_indices], scores.device), torch.nan)

        continuations = ContinuationBatch(
            self._answers, self._answers.get_required_nodes(targets), self._planned_continuations
        )
        return Objective(continuations, compute_scores, is_scored, group_ids)

    def _score_batch(
        self, backend: ExecutionBackend, batch: Batch, continuations: ContinuationBatch, rows: slice
    ) -> list[Tensor]:
        """Return the fields of `Scores` for `rows` of `batch`, as tensors on the device."""
        batch, continuations = batch[rows], continuations[rows]
        last_token_indices = np.flatnonzero(continuations.nodes == 0)
        chunks = backend.compute_logits(batch, continuations)
        last_token_chunks: list[Tensor] = []
        if self._metrics:
            chunks = _tee_rows(chunks, last_token_indices, last_token_chunks)
        with backend.use_precision():
            stats = reduce_logit_chunks(chunks, self._answers.tokens)
        if self._metrics:
            metrics = self._metrics(torch.cat(last_token_chunks, 1), batch.prompt_indices)
        else:
            metrics = stats.logsumexp.new_empty(len(batch), 0)
        return [
            gather_rows(stats.token, last_token_indices),
            *_score_targets(stats, continuations, batch.targets),
            metrics,
        ]


def _tee_rows(chunks: LogitChunks, rows: np.ndarray, copies: list[Tensor]) -> Iterator[Tensor]:
    """Yield each of `chunks`, after appending a copy of its `rows` to `copies`."""
    for chunk in chunks:
        copies.append(gather_rows(chunk, rows))
        yield chunk


def _score_targets(
    stats: LogitStats, continuations: ContinuationBatch, targets: Int[np.ndarray, "row target"] | None
) -> list[Tensor]:
    """Return `log_prob`, `m1`, `m3` and `margin`. Per-step intermediates have the axes [row, target, member, step]."""
    answers = continuations.answers
    to_device = partial(copy_to_device, device=stats.logsumexp.device)
    answer_indices = answers.set_members[targets]
    rows = np.arange(len(answer_indices))[:, None, None, None]
    token_indices = to_device(continuations.find_token_indices(rows, answers.step_nodes[answer_indices]))
    option_indices = to_device(answers.step_options[answer_indices])

    # END represents all tokens that are not options at a node. Its logit is their logsumexp, but it ranks by their max.
    is_option = to_device(answers.get_option_mask(continuations.nodes))
    non_option_logits = torch.where(is_option[:, :-1], -math.inf, stats.candidate_logits)
    end_logsumexp = torch.logaddexp(non_option_logits.logsumexp(1), stats.non_candidate_logsumexp)
    end_max = torch.maximum(non_option_logits.amax(1), stats.non_candidate_max)
    option_logits = torch.column_stack([stats.candidate_logits, end_logsumexp])
    step_logits = option_logits[token_indices, option_indices]
    ranking_logits = torch.where(option_indices == len(answers.tokens), end_max[token_indices], step_logits)

    is_step = to_device(answers.is_step[answer_indices])
    step_log_probs = torch.where(is_step, step_logits - stats.logsumexp[token_indices], 0)
    answer_log_probs = torch.where(to_device(answers.is_member[targets]), step_log_probs.sum(3), -math.inf)

    competitor_logits = torch.where(is_option, option_logits, -math.inf)
    if answers.set_members.shape[1] == 1:
        margin = _compute_margin(step_logits, competitor_logits.topk(2).values[token_indices], 1)
    else:
        is_exclusive = to_device(answers.is_exclusive_to_set[targets])
        tensors = (step_logits, token_indices, option_indices, is_exclusive)
        per_target = zip(*(tensor.unbind(1) for tensor in tensors), strict=True)
        margin = torch.stack([_compute_set_margin(competitor_logits, *arguments) for arguments in per_target], 1)
    top_logits = stats.top_logits[token_indices]
    margins = [_compute_margin(ranking_logits, top_logits, 1), _compute_margin(ranking_logits, top_logits, 3), margin]
    return [answer_log_probs.logsumexp(2), *(step_margins.amin(3).amax(2) for step_margins in margins)]


def _compute_margin(
    step_logits: Float[Tensor, "*steps"], top_logits: Float[Tensor, "*steps rank"], k: int
) -> Float[Tensor, "*steps"]:
    """Subtract from each of `step_logits` the `k`-th largest other logit. `top_logits` may include the step's logit."""
    is_in_top_k = step_logits >= top_logits[..., k - 1]
    return step_logits - torch.where(is_in_top_k, top_logits[..., k], top_logits[..., k - 1])


def _compute_set_margin(
    competitor_logits: Float[Tensor, "token option"],
    step_logits: Float[Tensor, "*steps"],
    token_indices: Int[Tensor, "*steps"],
    option_indices: Int[Tensor, "*steps"],
    is_exclusive: Bool[Tensor, "*steps"],
) -> Float[Tensor, "*steps"]:
    """Return each step's margin over the best competitor, excluding steps that lead only to answers of the same set."""
    outside_logits = competitor_logits.index_put(
        (token_indices, option_indices), torch.where(is_exclusive, -math.inf, step_logits)
    )
    top_two = outside_logits.topk(2).values[token_indices]
    return torch.where(is_exclusive, step_logits - top_two[..., 0], _compute_margin(step_logits, top_two, 1))
