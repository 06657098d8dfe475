"""Differentiates a score under edits, with respect to the tensors from which the edits were computed."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.backend import ExecutionBackend
from interact.engine.batch import Batch
from interact.engine.indexing import scatter_rows
from interact.engine.interventions import Intervention
from interact.engine.objective import AUTOGRAD_MEMORY_FACTOR, BYTES_PER_LOGIT, Objective, sum_finite_scores
from interact.errors import UnsupportedError


def compute_batch_scores(backend: ExecutionBackend, batch: Batch, objective: Objective) -> Float[Tensor, " row"]:
    """Run `batch` and return each row's score, which under autograd is differentiable with respect to the edits."""
    continuations = objective.continuations[batch.prompt_indices]
    chunks = backend.compute_logits(batch, continuations)
    with backend.use_precision():
        logits, *other_chunks = chunks
    logits = torch.cat([logits, *other_chunks], 1) if other_chunks else logits
    return objective.compute_scores(logits, batch.prompt_indices, continuations)


@torch.enable_grad()
def compute_edit_gradients(
    backend: ExecutionBackend, interventions: Sequence[Intervention], objective: Objective, parameters: Sequence[Tensor]
) -> tuple[Float[Tensor, " row"], list[Tensor]]:
    """Run `interventions`, and differentiate the mean of their rows' finite scores.

    Args:
        backend: Runs the rows, in batches whose saved activations fit its budget.
        interventions: The `values` and `basis` of their edits may be any differentiable functions of `parameters`.
        objective: Scores each row as it scores the row's prompt. Its `group_ids` are not used.
        parameters: The tensors to differentiate with respect to. Each must affect at least one edit.

    Returns:
        The score of each row of the concatenated `interventions`, and the gradient for each of `parameters`.
    """
    adapter = backend.adapter
    batch = Batch.from_interventions(interventions)
    scores = torch.empty(len(batch), device=adapter.device)
    sums: dict[int, Tensor] = {}

    def run_batch(partition_rows: Int[np.ndarray, " row"], rows: slice) -> None:
        batch_scores = compute_batch_scores(backend, batch[partition_rows[rows]], objective)
        scatter_rows(scores, partition_rows[rows], batch_scores.detach())
        if batch_scores.requires_grad:
            score_sum, _ = sum_finite_scores(batch_scores)
            with backend.use_precision():  # the graph from `parameters` to the edits is retained for the next batch
                gradients = torch.autograd.grad(score_sum, parameters, retain_graph=True, allow_unused=True)
            sums.update({index: sums.get(index, 0) + grad for index, grad in enumerate(gradients) if grad is not None})

    row_bytes = AUTOGRAD_MEMORY_FACTOR * adapter.n_layers * backend.row_bytes + BYTES_PER_LOGIT * adapter.d_vocab
    for partition in backend.get_partitions():
        # Unlike `Batch.reorder_rows`, this does not merge equal edits, whose gradients differ.
        prompt_ranks = np.full(len(backend.prompts), -1)
        prompt_ranks[partition] = np.arange(len(partition))
        row_ranks = prompt_ranks[batch.prompt_indices]
        if len(rows := np.argsort(row_ranks, kind="stable")[(row_ranks < 0).sum() :]):
            token_counts = backend.count_tokens(batch[rows], objective.continuations[batch.prompt_indices[rows]])
            batch_size = backend.budget.compute_batch_size(row_bytes)
            backend.budget.run_in_ragged_batches(token_counts, batch_size, partial(run_batch, rows))
    if missing_indices := [index for index in range(len(parameters)) if index not in sums]:
        raise UnsupportedError(
            f"The score has no gradient for the parameters at indices {missing_indices}. No edit depends on them, or "
            "a module after their edits has no gradient, such as a 4-bit matmul or a hook that detaches its output."
        )
    score_count = scores.isfinite().sum()
    return scores, [sums[index] / score_count.to(sums[index].device) for index in range(len(parameters))]
