"""Detection of a score whose gradient at the unedited run is only rounding noise."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interact.engine import Gradient, Objective, Prompts, Site
from interact.errors import UnsupportedError
from interact.study.core.context import Context
from interact.study.core.noise import get_score_tolerance

MIN_LOGIT_PERTURBATION = 1e-3
"""A reference that a metric holds differs from the logits by up to this much, in float32."""
HALF_LOGIT_PERTURBATION = 0.125
"""The corresponding bound in half precision, or with quantised weights."""
MAX_NOISE_ENERGY = 0.25
"""A prompt's gradient is noise if its error has more than this fraction of its energy."""


def compute_checked_gradients(
    context: Context, prompts: Prompts, objective: Objective, score: str
) -> Iterator[dict[Site, Gradient]]:
    """Yield the gradients of `objective`, or raise `UnsupportedError` if those at the logits are mostly noise."""
    check = _LogitGradientCheck(context, objective, score)
    try:
        gradients = context.call.engine.compute_gradients(
            prompts, replace(objective, compute_scores=check.compute_scores)
        )
        last_layer_gradients = next(gradients)
    except UnsupportedError:
        check.validate()  # noise also fails the engine's finite-difference check, which would blame a hook
        raise
    check.validate()
    yield last_layer_gradients
    yield from gradients


class _LogitGradientCheck:
    """Measures the error of a score's gradient with respect to the logits, while the backward pass computes it.

    A built-in score does not change if a constant is added to the logits, so the sum of its gradient is an error.
    For a user's metric, the error is how far the gradient moves when the logits move by their rounding error.
    """

    def __init__(self, context: Context, objective: Objective, score: str) -> None:
        self._compute_scores = objective.compute_scores
        self._score = score
        self._is_metric = score in context.metrics.names
        is_coarse = get_score_tolerance(context.call.adapter) > MIN_LOGIT_PERTURBATION
        self._perturbation = HALF_LOGIT_PERTURBATION if is_coarse else MIN_LOGIT_PERTURBATION
        self._energies: list[Float[Tensor, " 2"]] = []
        """For each batch, the gradient's energy in all rows and in the rows that are noise."""

    def compute_scores(self, logits: Float[Tensor, "row vocab"], *arguments: Any) -> Float[Tensor, " prompt"]:
        """Return the objective's scores, and register a hook that records the error of the gradient at `logits`."""
        scores = self._compute_scores(logits, *arguments)
        if logits.requires_grad:
            perturbed = self._compute_perturbed_gradient(logits, *arguments) if self._is_metric else None
            logits.register_hook(lambda gradient: self._record_error(gradient, perturbed))
        return scores

    def validate(self) -> None:
        if not self._energies:
            return
        total_energy, noise_energy = torch.stack(self._energies).sum(0).tolist()
        if not 2 * noise_energy >= total_energy:  # the caller reports gradients that are not finite
            return
        if self._is_metric:
            cause = "The metric is at a minimum, a maximum or a plateau there, as a KL divergence from that run is."
        else:
            cause = "The score is saturated there."
        raise UnsupportedError(
            f"The score {self._score!r} has no gradient at the unedited run beyond rounding noise, so it cannot "
            f'rank components. {cause} Use score="logit_diff", or measure exact effects with ablate or patch.'
        )

    def _compute_perturbed_gradient(
        self, logits: Float[Tensor, "row vocab"], *arguments: Any
    ) -> Float[Tensor, "row vocab"]:
        direction = torch.randn(logits.shape[1], generator=torch.Generator().manual_seed(0))
        perturbed = (logits.detach() + self._perturbation * direction.to(logits)).requires_grad_()
        (gradient,) = torch.autograd.grad(self._compute_scores(perturbed, *arguments).nansum(), perturbed)
        return gradient

    def _record_error(
        self, gradient: Float[Tensor, "row vocab"], perturbed_gradient: Float[Tensor, "row vocab"] | None
    ) -> None:
        energies = torch.linalg.vector_norm(gradient, dim=1).square()
        errors = gradient.sum(1) if perturbed_gradient is None else (perturbed_gradient - gradient).norm(dim=1)
        is_noise = errors.square() > MAX_NOISE_ENERGY * energies
        self._energies.append(torch.stack([energies.sum(), (energies * is_noise).sum()]))
