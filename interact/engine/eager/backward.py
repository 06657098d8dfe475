"""The eager backend's backward pass. Each site gets an additive edit of zeros, whose gradient equals the site's."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.backend import ExecutionBackend
from interact.engine.batch import Batch
from interact.engine.edit_gradients import compute_batch_scores
from interact.engine.indexing import scatter_rows
from interact.engine.interventions import Edit, Intervention, Recording, Site
from interact.engine.objective import OUTPUT_HOOKS, Gradient, Objective, compute_input_gradients, sum_finite_scores
from interact.errors import UnsupportedError
from interact.models.adapters.base import Hook

FINITE_DIFFERENCE_STEPS = (1e-3, 1e-4)
"""The step sizes of the gradient check, relative to the embedding's norm. A highly curved model needs the second."""
GRADIENT_CHECK_RTOL = 0.1
GRADIENT_CHECK_ATOL_PER_PROMPT = 1e-5
"""The rounding error of one prompt's score."""


def compute_eager_gradients(backend: ExecutionBackend, objective: Objective) -> Iterator[dict[Site, Gradient]]:
    """Differentiate `objective` at all sites, then yield the gradients one layer at a time from the last."""
    adapter = backend.adapter
    layers = range(adapter.n_layers)
    hook_keys = [(layer, hook) for layer in layers for hook in objective.get_layer_hooks(layer, adapter.n_layers)]
    sites = [Site(layer, hook, position) for layer, hook in hook_keys for position in objective.group_ids]
    outputs = backend.record_sites([site for site in sites if site.hook in OUTPUT_HOOKS], [])
    _, buffers = backend.allocate_site_buffers(sites)
    score_counts: list[int] = []

    def run_batch(rows: slice) -> None:
        prompt_indices = np.arange(rows.start, rows.stop)
        zeros = [buffers[site][rows].to(adapter.device, copy=True).zero_().requires_grad_() for site in sites]
        with torch.enable_grad():
            deltas = dict(zip(sites, zeros, strict=True))
            score_sum, score_count = _compute_score_sum(backend, objective, prompt_indices, deltas)
            with backend.use_precision():
                gradients = dict(zip(sites, compute_input_gradients(score_sum, zeros), strict=True))
        if score_count and not any(score_counts) and not adapter.is_quantised:
            _check_gradients(backend, objective, prompt_indices, gradients, outputs)
        for site, gradient in gradients.items():
            scatter_rows(buffers[site], prompt_indices, gradient)
        score_counts.append(int(score_count))

    # Autograd saves the activations of all layers, so the batch size is divided by the layer count.
    backend.budget.run_in_ragged_batches(
        objective.continuations.token_counts, max(1, backend.batch_size // adapter.n_layers), run_batch
    )
    all_prompt_indices = np.arange(len(backend.prompts))
    for layer in reversed(layers):
        layer_sites = (site for site in sites if site.layer == layer)
        means = {site: Recording(buffers[site].div_(sum(score_counts))) for site in layer_sites}
        yield {site: Gradient(mean, all_prompt_indices, outputs.get(site)) for site, mean in means.items()}


def _compute_score_sum(
    backend: ExecutionBackend, objective: Objective, prompt_indices: Int[np.ndarray, " row"], deltas: dict[Site, Tensor]
) -> tuple[Float[Tensor, ""], Int[Tensor, ""]]:
    """Run `prompt_indices` with `deltas` added at their sites. Return the sum and the number of the finite scores."""
    intervention = Intervention(prompt_indices, tuple(map(Edit, deltas, deltas.values(), strict=True)))
    return sum_finite_scores(compute_batch_scores(backend, Batch.from_interventions([intervention]), objective))


def _check_gradients(
    backend: ExecutionBackend,
    objective: Objective,
    prompt_indices: Int[np.ndarray, " row"],
    gradients: dict[Site, Tensor],
    outputs: dict[Site, Recording],
) -> None:
    """Compare the embedding gradients with a central difference, to detect a hook that detaches part of its output."""
    embedding_gradients = {site: gradient for site, gradient in gradients.items() if site.hook is Hook.RESID_PRE}
    gradient_norm = torch.stack(list(embedding_gradients.values())).norm().item()
    if not gradient_norm:
        return

    def score_along_gradient(scale: float) -> float:
        deltas = {site: scale * gradient for site, gradient in embedding_gradients.items()}
        score_sum, _ = _compute_score_sum(backend, objective, prompt_indices, deltas)
        return score_sum.item()

    embeddings = torch.stack([outputs[site].select_rows(prompt_indices) for site in embedding_gradients])
    embedding_norm = embeddings.float().norm().item()
    absolute_tolerance = GRADIENT_CHECK_ATOL_PER_PROMPT * len(prompt_indices)
    for step in FINITE_DIFFERENCE_STEPS:
        scale = step * embedding_norm / gradient_norm
        actual = score_along_gradient(scale) - score_along_gradient(-scale)
        expected = 2 * scale * gradient_norm**2
        if abs(actual - expected) <= GRADIENT_CHECK_RTOL * expected + absolute_tolerance:
            return
    raise UnsupportedError(
        f"A small edit changes the score by {actual:.2g}, but the gradient predicts {expected:.2g}. A user hook "
        "may detach its output, as a sparse autoencoder with use_error_term does. Remove the hook to trace."
    )
