"""The engine's entry point, which reads activations, runs interventions and computes gradients."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interact.engine.backend import ExecutionBackend, Precision
from interact.engine.edit_gradients import compute_edit_gradients
from interact.engine.interventions import LAST_TOKEN, Edit, Intervention, Recording, Site
from interact.engine.memory.budget import ACTIVATION_FRACTION, BATCH_FRACTION, CACHE_FRACTION, MemoryBudget
from interact.engine.model_state import get_model_state
from interact.engine.objective import Gradient, Objective
from interact.engine.prompts import Prompts
from interact.engine.scheduler import Readout, Schedule, schedule_interventions
from interact.engine.tree.partition import partition_tree
from interact.models.adapters.base import Adapter, Model
from interact.models.adapters.registry import get_adapter
from interact.models.fingerprint import Fingerprint


class _BackendKey(NamedTuple):
    prompts_digest: str
    precision: Precision
    step_count: int
    """The number of decoding steps, which decides the layout of the KV cache."""


class Engine:
    """Runs prompts on a HookedTransformer or a TransformerBridge, inside `with engine.open_session()`.

    Each study has an engine, with its own limits and backends. The engines of one model share a `ModelState`.
    """

    def __init__(
        self,
        model: Model,
        memory_gb: float | None = None,
        batch_size: int | None = None,
        on_capture: Callable[[float], object] = lambda _: None,
    ) -> None:
        """Create an engine for `model`. `on_capture` receives each newly completed fraction of a capture."""
        self._on_capture = on_capture
        self.adapter = get_adapter(model)
        self._state = get_model_state(model)
        self._create_budget = partial(MemoryBudget, memory_gb=memory_gb, batch_size=batch_size, cache=self._state.cache)
        self._budget = self._create_budget(self.adapter)
        self._backends: dict[_BackendKey, ExecutionBackend] = {}
        self._earlier_token_digests: set[str] = set()
        """The digests of the prompt sets whose captures must include the tokens before the last."""
        self.fingerprint = Fingerprint("", None)
        """The model's fingerprint in the latest session. It stays the same object while cached results are valid."""

    @contextmanager
    def open_session(self) -> Iterator[Adapter]:
        """Scope one public API call, and yield the model's adapter. Drop the backends if it has changed or moved."""
        with self._state.open_session(self.adapter.model) as (adapter, current):
            has_moved = (adapter.device, adapter.dtype) != (self.adapter.device, self.adapter.dtype)
            previous = self.fingerprint
            is_unchanged = current is previous or current.matches(previous.digest, previous.probe)
            if has_moved or not is_unchanged:
                self.adapter = adapter
                self.fingerprint = current
                self._backends = {}
            if has_moved:
                reserved_bytes = self._budget.reserved_bytes
                self._budget = self._create_budget(adapter)
                self._budget.reserved_bytes = reserved_bytes
            yield adapter

    def declare_sites(self, prompts: Prompts, sites: Iterable[Site]) -> None:
        """Declare that `sites` will be read or edited, so that the next capture of `prompts` caches what they need."""
        if any(site.position != LAST_TOKEN for site in sites):
            self._earlier_token_digests.add(prompts.digest)

    def read_activations(
        self,
        prompts: Prompts,
        sites: Iterable[Site],
        edits: Sequence[Edit] = (),
        precision: Precision = Precision.FLOAT32,
    ) -> dict[Site, Recording]:
        """Return the activations of all `prompts` at `sites`, under `edits`."""
        sites = list(dict.fromkeys(sites))
        self.declare_sites(prompts, sites)
        layer_count = None
        if precision is Precision.DECORRELATED:  # rounded up to a power of two, so that most reads share a capture
            layer_count = 2 ** max(site.layer for site in sites).bit_length()
        backend = self._get_backend(prompts, precision, layer_count=layer_count)
        recordings = {} if edits else backend.get_captured_sites(sites)
        if missing_sites := [site for site in sites if site not in recordings]:
            recordings |= backend.record_sites(missing_sites, edits)
        return {site: recordings[site] for site in sites}

    def run_interventions(
        self, prompts: Prompts, interventions: list[Intervention | None], readout: Readout, should_warn: bool = True
    ) -> list[Any]:
        """Return each intervention's result in native precision: `Scores` or `GeneratedTokens`, depending on `readout`.

        Interventions at the same layer should be adjacent. None needs no forward pass, and has the result None.
        Without `should_warn`, a `PlainPathWarning` is deferred to a later call.
        """
        backend = self._get_backend(
            prompts, Precision.NATIVE, readout.step_count, readout.extra_token_count, should_warn=should_warn
        )
        return schedule_interventions(backend, interventions, readout)

    def plan_schedule(self, prompts: Prompts, readout: Readout) -> Schedule:
        """Return the schedule of `run_interventions`, so that a caller can build and pass one stack at a time."""
        backend = self._get_backend(prompts, Precision.NATIVE, readout.step_count, readout.extra_token_count)
        return Schedule(backend, readout)

    def compute_gradients(self, prompts: Prompts, objective: Objective) -> Iterator[dict[Site, Gradient]]:
        """Yield the unedited run's gradients at the positions of `objective`, one layer at a time from the last."""
        self._earlier_token_digests.add(prompts.digest)
        backend = self._get_backend(prompts, Precision.FLOAT32, extra_token_count=objective.extra_token_count)
        return backend.compute_gradients(objective)

    def compute_edit_gradients(
        self, prompts: Prompts, interventions: Sequence[Intervention], objective: Objective, parameters: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the score of each row of `interventions`, and the gradient of their mean for each of `parameters`."""
        self.declare_sites(prompts, (edit.site for intervention in interventions for edit in intervention.edits))
        backend = self._get_backend(prompts, Precision.FLOAT32, extra_token_count=objective.extra_token_count)
        return compute_edit_gradients(backend, interventions, objective, parameters)

    def check_length(self, length: int) -> None:
        """Raise `ValueError` if a sequence of `length` tokens exceeds the model's context."""
        if length > self.adapter.n_ctx:
            raise ValueError(
                f"A prompt takes {length} tokens, and the model's context is {self.adapter.n_ctx}. Shorten it."
            )

    def get_cache_status(self, prompts: Prompts) -> tuple[bool, bool]:
        """Return whether the residual streams of `prompts` are cached, and whether their KV cache is allocated."""
        backends = [
            backend
            for key, backend in self._backends.items()
            if key.prompts_digest == prompts.digest and key.precision is not Precision.DECORRELATED
        ]
        return any(backend.has_residuals for backend in backends), any(backend.has_kv_cache for backend in backends)

    @property
    def budget_bytes(self) -> float:
        return self._budget.total_bytes

    @property
    def scratch_bytes(self) -> float:
        """The memory that the caller may use temporarily while no batch is running."""
        return self._budget.get_share_bytes(BATCH_FRACTION)

    def reserve_memory(self, size_bytes: float) -> None:
        """Set aside `size_bytes` of the budget for the caller."""
        self._budget.reserved_bytes = size_bytes

    def allocate_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate an activation buffer for the caller: on the device if it fits the budget, else file-backed."""
        return self._budget.allocate_buffer(shape, dtype)

    def estimate_memory(self, prompt_sets: Iterable[Prompts], step_count: int = 1) -> tuple[float, bool]:
        """Return the approximate bytes needed to run `prompt_sets`, and whether all their KV caches fit at once."""
        adapter = self.adapter
        budget = self._budget
        dtypes = {adapter.dtype, torch.float32} if adapter.can_upcast else {adapter.dtype}
        cache_bytes = 0.0
        batch_bytes = 0.0
        is_unpartitioned = True
        for prompts in prompt_sets:
            layout = partition_tree(budget, prompts, adapter.dtype, step_count)
            residual_bytes = len(prompts) * adapter.n_layers * adapter.d_model * sum(dtype.itemsize for dtype in dtypes)
            cache_bytes += layout.kv_cache_bytes + min(residual_bytes, budget.get_share_bytes(ACTIVATION_FRACTION))
            batch_bytes = max(batch_bytes, layout.batch_bytes)
            is_unpartitioned &= len(layout.partitions) == 1
        capacity_bytes = budget.get_share_bytes(CACHE_FRACTION)
        total_bytes = budget.reserved_bytes + batch_bytes + min(cache_bytes, capacity_bytes)
        return total_bytes, is_unpartitioned and cache_bytes <= capacity_bytes

    def _get_backend(
        self,
        prompts: Prompts,
        precision: Precision,
        step_count: int = 1,
        extra_token_count: int = 0,
        layer_count: int | None = None,
        should_warn: bool = True,
    ) -> ExecutionBackend:
        """Return the cached backend for `prompts`, or create one. With `layer_count`, it may omit the later layers."""
        adapter = self.adapter
        if precision is Precision.FLOAT32 and not adapter.can_upcast:
            precision = Precision.NATIVE
        length = prompts.max_length + extra_token_count
        self.check_length(length)
        selection = self._state.get_backend_selection(self.fingerprint)
        backend_class, fallback_reason = selection.select_backend(adapter, self._budget, prompts, length)
        if fallback_reason and should_warn:
            selection.warn_once(fallback_reason)
        layer_count = min(layer_count or adapter.n_layers, adapter.n_layers)
        key = _BackendKey(prompts.digest, precision, step_count)
        backend = self._backends.get(key)
        if backend is None or type(backend) is not backend_class or backend.adapter.n_layers < layer_count:
            backend = backend_class(adapter.truncate_layers(layer_count), self._budget, prompts, precision, step_count)
            if precision is not Precision.DECORRELATED:  # a few sampled prompts, which the progress bar does not count
                backend.on_capture = self._on_capture
            self._backends[key] = backend
        backend.needs_earlier_tokens |= prompts.digest in self._earlier_token_digests
        return backend
