"""The objective of a backward pass, and the gradients that the pass returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.engine.interventions import Position, Recording
from interact.engine.readout.continuations import ContinuationBatch
from interact.errors import UnsupportedError
from interact.models.adapters.base import Hook

OUTPUT_HOOKS = (Hook.RESID_PRE, Hook.HEADS, Hook.MLP_OUT)
"""The outputs of components. `RESID_PRE` is one only in the first layer, where it is the embedding."""
INPUT_HOOKS = (Hook.QUERIES, Hook.KEYS, Hook.VALUES, Hook.MLP_IN, Hook.RESID_POST)
"""The inputs of components. `RESID_POST` is one only in the last layer, where the unembedding reads it."""
AUTOGRAD_MEMORY_FACTOR = 2
"""Approximate factor by which autograd's saved activations increase a token's working memory."""
BYTES_PER_LOGIT = 24
"""Working memory per logit while the score is computed and differentiated."""


@dataclass(frozen=True)
class Objective:
    """The mean of a score over the prompts for which it is finite."""

    continuations: ContinuationBatch
    """The tokens at which logits are computed, with one row per prompt."""
    compute_scores: Callable[
        [Float[Tensor, "token vocab"], Int[np.ndarray, " row"], ContinuationBatch], Float[Tensor, " row"]
    ]
    """Maps logits, prompt indices and their continuations to scores. An excluded prompt gets NaN."""
    is_scored: Bool[np.ndarray, " prompt"]
    """Whether each prompt may contribute to the mean. The others have no gradient."""
    group_ids: Mapping[Position, Int[np.ndarray, " prompt"]]
    """The positions to differentiate at, each with an ID per prompt. Gradients with equal IDs may be summed."""
    has_input_sites: bool = False
    """Whether to return gradients at `INPUT_HOOKS` as well as at `OUTPUT_HOOKS`."""

    @property
    def extra_token_count(self) -> int:
        """The maximum number of tokens that run through the model after a prompt."""
        return int(self.continuations.answers.depths.max())

    def get_layer_hooks(self, layer: int, n_layers: int) -> list[Hook]:
        """Return the hooks of `layer` at which gradients are computed."""
        excluded_hooks = [Hook.RESID_PRE] * (layer > 0) + [Hook.RESID_POST] * (layer < n_layers - 1)
        return [hook for hook in OUTPUT_HOOKS + INPUT_HOOKS * self.has_input_sites if hook not in excluded_hooks]


class Gradient(NamedTuple):
    """The objective's gradient at one site. The tensors may be overwritten when the next layer is requested."""

    sums: Recording
    """One summed gradient per group of prompts. The prompts of a group have equal `Objective.group_ids`."""
    prompt_indices: Int[np.ndarray, " group"]
    """A representative prompt of each group."""
    activations: Recording | None
    """The unedited activations, if the site is a component's output."""


def compute_input_gradients(
    output: Tensor, inputs: list[Tensor], output_gradient: Tensor | None = None
) -> list[Tensor]:
    """Differentiate `output` with respect to `inputs`. Raise `UnsupportedError` if autograd cannot reach them all."""
    gradients = []
    if all(tensor.requires_grad for tensor in (output, *inputs)):
        results = torch.autograd.grad(output, inputs, output_gradient, allow_unused=True)
        gradients = [gradient for gradient in results if gradient is not None]
    if len(gradients) < len(inputs):
        raise UnsupportedError(
            "A module of this model has no gradient, as is the case for 4-bit matmuls on some CPUs. Load the model "
            "without quantisation, or remove any hook or module that detaches its output."
        )
    return gradients


def sum_finite_scores(scores: Float[Tensor, " row"]) -> tuple[Float[Tensor, ""], Int[Tensor, ""]]:
    """Return the sum and the number of the finite `scores`."""
    is_finite = scores.isfinite()
    return scores.where(is_finite, 0).sum(), is_finite.sum()
