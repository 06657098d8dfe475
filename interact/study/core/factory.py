"""The state of a study that outlives a call, from which each call's context is made."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from interact.design.design import Design
from interact.models.adapters.registry import get_adapter
from interact.runtime.calls import Runner
from interact.study.core.activations import ActivationReader
from interact.study.core.context import Context
from interact.study.core.decomposition import Decomposition
from interact.study.core.metrics import UserMetrics
from interact.study.core.noise import NoiseEstimator
from interact.study.core.term_resolver import TermResolver
from interact.study.core.tokens import DesignTokens

ACTIVATION_COPY_COUNT = 5
"""The number of copies of one layer's activations that exist at once, as its terms and an edit."""
FIT_BYTES_PER_PAIR = 18
"""The bytes reserved for each pair of an incomplete design's coefficients. Fitting briefly takes 24."""


class ContextFactory:
    """Keeps the least-squares fits and the baseline scores between calls, while they are valid for the model."""

    def __init__(self, runner: Runner, design: Design, tokens: DesignTokens, metrics: UserMetrics) -> None:
        self._design = design
        self._tokens = tokens
        self._metrics = metrics
        self.decomposition = Decomposition(design, get_adapter(runner.model).device, runner.progress)
        self._fingerprint: object = None
        self._baseline_cache: dict[int, Any] = {}

    @contextmanager
    def open_context(
        self, runner: Runner, replicates: Sequence[int], arguments: Mapping[str, Any]
    ) -> Iterator[Context]:
        """Open a call with the public `arguments` on `replicates`, and yield its context."""
        design = self._design
        tokens = self._tokens
        with runner.engine.open_session() as adapter:
            tokens.refresh()
            if runner.engine.fingerprint is not self._fingerprint:
                self._fingerprint = runner.engine.fingerprint
                self._baseline_cache = {}
            if self.decomposition.device != adapter.device:
                self.decomposition = Decomposition(design, adapter.device, runner.progress)
            prompts = [[tokens.get_prompts(replicate)] for replicate in range(len(design.replicates))]
            is_full_study = len(replicates) == len(design.replicates)
            with runner.open_call(tokens.get_settings(), arguments, prompts, is_full_study=is_full_study) as call:
                terms = TermResolver(design, self.decomposition)
                activations = ActivationReader(call, tokens, self.decomposition, terms.labels)
                noise = NoiseEstimator(call, design, tokens, activations)
                yield Context(
                    call,
                    arguments,
                    design,
                    tokens,
                    terms,
                    activations,
                    noise,
                    self._metrics,
                    replicates,
                    self._baseline_cache,
                )


def reserve_term_memory(runner: Runner, design: Design) -> None:
    """Reserve memory for the ANOVA terms. Raise `MemoryError` if they need more than 25% of `memory_gb`."""
    engine = runner.engine
    activation_bytes = ACTIVATION_COPY_COUNT * 4 * design.size * get_adapter(runner.model).d_model
    reserved_bytes = activation_bytes + FIT_BYTES_PER_PAIR * design.coefficient_count**2
    if 4 * reserved_bytes > engine.budget_bytes:
        max_prompt_count = math.floor(design.size * engine.budget_bytes / (4 * reserved_bytes))
        raise MemoryError(
            f"The design has {design.size:,} prompts, which on this model need a budget of "
            f"{4 * reserved_bytes / 1e9:.2g} GB, and it is {engine.budget_bytes / 1e9:.2g} GB. "
            f"Raise memory_gb, or use fewer factors or values, for at most {max_prompt_count:,} prompts."
        )
    engine.reserve_memory(reserved_bytes)
