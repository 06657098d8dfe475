"""Backend selection, which verifies that a faster backend reproduces the model's own forward pass."""

import warnings

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interact.engine.backend import ExecutionBackend, Precision
from interact.engine.eager.backend import EagerBackend
from interact.engine.eager.prefix_cached import PrefixCachedBackend
from interact.engine.interventions import LAST_TOKEN, Edit, Intervention, Position, Site
from interact.engine.memory.budget import MemoryBudget, is_out_of_memory_error
from interact.engine.prompts import Prompts
from interact.engine.readout.scoring import Scoring
from interact.engine.scheduler import schedule_interventions
from interact.engine.tree.backend import TreeBackend
from interact.errors import PlainPathWarning, UnsupportedError
from interact.models.adapters.base import Adapter, Hook
from interact.models.fingerprint import Fingerprint
from interact.models.precision import FLOAT32_RTOL, compute_relative_error, compute_tolerance

BackendClass = type[TreeBackend | EagerBackend]
COMPARED_LOGIT_COUNT = 64


class BackendSelection:
    """The cached verification results for a model with one fingerprint."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        self.fingerprint = fingerprint
        self._verified_length = 0
        self._fallback_reason = "the model has hooks of yours on it" if fingerprint.has_user_hooks else None
        """Why the tree backend cannot be used for this model, whatever the prompts."""
        self._supports_prefix_cache = False
        """Whether `PrefixCachedBackend` matches `EagerBackend`. It is checked only if there is a fallback reason."""
        self._has_warned = False

    def select_backend(
        self, adapter: Adapter, budget: MemoryBudget, prompts: Prompts, length: int
    ) -> tuple[BackendClass, str | None]:
        """Return the fastest backend that is correct for `prompts` in sequences of up to `length` tokens.

        Unless it is `TreeBackend`, also return the reason for the fallback.
        """
        scaling = adapter.length_scaling
        if scaling and not scaling.is_constant(int(prompts.lengths.min()), length):
            return EagerBackend, self._fallback_reason or (
                f"the model's RoPE frequencies change with the sequence length above {scaling.switch_length} tokens, "
                f"and these sequences have {prompts.lengths.min()} to {length}"
            )
        # A sliding window or a change of RoPE scaling affects only long prompts, so a new maximum is verified again.
        if length > self._verified_length and not self.fingerprint.has_user_hooks:
            sample = _sample_prompts(prompts, length)
            self._fallback_reason = (
                self._fallback_reason
                or adapter.unsupported_reason
                or _find_mismatch(TreeBackend, adapter, budget, sample)
            )
            self._supports_prefix_cache = bool(self._fallback_reason) and not _find_mismatch(
                PrefixCachedBackend, adapter, budget, _make_shared_prefix_pair(sample)
            )
            self._verified_length = length
        if self._fallback_reason is None:
            return TreeBackend, None
        # A prefix that runs separately would get the RoPE frequencies for its shorter length.
        is_scaled = scaling is not None and length > scaling.switch_length
        can_cache_prefix = self._supports_prefix_cache and not is_scaled
        return PrefixCachedBackend if can_cache_prefix else EagerBackend, self._fallback_reason

    def warn_once(self, fallback_reason: str) -> None:
        """Emit a `PlainPathWarning` with `fallback_reason`, unless this model has already had one."""
        if not self._has_warned:
            self._has_warned = True
            message = f"Running whole prompts, which is slower, because {fallback_reason}."
            warnings.warn(message, PlainPathWarning, stacklevel=2)


def _sample_prompts(prompts: Prompts, length: int) -> Prompts:
    """Select the first two prompts, the shortest, and the longest, whose tokens are repeated up to `length`."""
    indices = [0, min(1, len(prompts) - 1)]
    if prompts.lengths.min() < prompts.lengths[indices].min():
        indices.append(int(prompts.lengths.argmin()))
    longest_index = len(prompts) - 1 - int(prompts.lengths[::-1].argmax())
    extended_prompt = np.resize(prompts.get_token_ids(longest_index), length).tolist()
    return Prompts([*map(prompts.get_token_ids, indices), extended_prompt])


def _make_shared_prefix_pair(prompts: Prompts) -> Prompts:
    """Return the last of `prompts` and a copy that differs only in its last token, so that the two share a prefix."""
    tokens = prompts.get_token_ids(len(prompts) - 1)
    return Prompts([tokens, [*tokens[:-1], tokens[0]]])


def _find_mismatch(
    candidate_class: BackendClass, adapter: Adapter, budget: MemoryBudget, prompts: Prompts
) -> str | None:
    """Compare `candidate_class` with `EagerBackend` on `prompts`. Return the fallback reason, or None if they agree.

    Half precision would hide all but gross errors, so a half-precision model is compared in float32 and then in its
    native dtype.
    """
    step_count = 1
    reference = EagerBackend(adapter, budget, prompts, Precision.FLOAT32, step_count)
    edits = _make_probe_edits(reference)
    try:
        expected = _compute_probe_outputs(reference, edits)
    except UnsupportedError as error:
        return f"the fast path does not support this architecture ({error})"

    def measure_error(backend_class: BackendClass, precision: Precision) -> float:
        actual = _compute_probe_outputs(backend_class(adapter, budget, prompts, precision, step_count), edits)
        return max(map(compute_relative_error, actual, expected, strict=True))

    native_rounding_error = measure_error(EagerBackend, Precision.NATIVE) if adapter.can_upcast else None
    try:
        float32_error = measure_error(candidate_class, Precision.FLOAT32)
        native_error = measure_error(candidate_class, Precision.NATIVE) if adapter.can_upcast else 0.0
    except Exception as error:  # an unknown architecture can raise any exception
        if is_out_of_memory_error(error):
            raise
        return f"the fast path does not support this architecture ({type(error).__name__}: {error})"

    format_reason = "the fast path differs from the model's own forward pass by {:.1e}".format
    if native_rounding_error is not None:
        if float32_error > FLOAT32_RTOL:
            return format_reason(float32_error)
        return (
            format_reason(native_error)
            if native_error > compute_tolerance(native_rounding_error, adapter.dtype)
            else None
        )
    coarsest_dtype = torch.bfloat16 if adapter.is_quantised else adapter.dtype
    if float32_error > FLOAT32_RTOL and float32_error > compute_tolerance(
        measure_error(EagerBackend, Precision.PERTURBED), coarsest_dtype
    ):
        return format_reason(float32_error)
    return None


def _make_probe_edits(backend: ExecutionBackend) -> tuple[Edit, ...]:
    """Return middle-layer edits of the first head, and of the residual stream at the last and the middle token."""
    adapter = backend.adapter
    layer = (adapter.n_layers - 1) // 2
    residual_delta = backend.get_residuals()[layer].roll(1, -1) / 8
    head_delta = residual_delta.new_zeros(1, adapter.n_heads * adapter.d_head)
    head_delta[:, : adapter.d_head] = 1 / 4
    middle_token = Position(-1 - backend.prompts.lengths // 2)
    positions = dict.fromkeys([LAST_TOKEN, middle_token])
    residual_edits = [Edit(Site(layer, position=position), residual_delta) for position in positions]
    has_heads = hasattr(adapter.model.blocks[layer], "attn")
    return *[Edit(Site(layer, Hook.HEADS), head_delta)] * has_heads, *residual_edits


def _compute_probe_outputs(backend: ExecutionBackend, edits: tuple[Edit, ...]) -> list[Float[Tensor, "... _width"]]:
    """Return the unedited residual streams, and `COMPARED_LOGIT_COUNT` evenly spaced logits under `edits`.

    The logits are centred. No score depends on their mean, and in GPT-2 its rounding error would dominate.
    """
    backend.needs_earlier_tokens = True
    token_ids = np.unique(np.linspace(0, backend.adapter.d_vocab - 1, COMPARED_LOGIT_COUNT).astype(np.int64))
    prompt_indices = np.arange(len(backend.prompts))
    intervention = Intervention(prompt_indices, edits, np.tile(np.arange(len(token_ids)), (len(prompt_indices), 1)))
    (scores,) = schedule_interventions(backend, [intervention], Scoring.from_tokens(token_ids))
    logits = torch.from_numpy(scores.log_prob)
    return [backend.get_residuals(), logits - logits.mean(1, keepdim=True)]
