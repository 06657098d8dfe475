"""The interface shared by the tree backend (the "fast path") and the eager backends (the "plain path")."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.engine.batch import Batch
from interact.engine.hook_dispatcher import SiteBuffers
from interact.engine.interventions import Edit, Intervention, Recording, Site
from interact.engine.memory.budget import CACHE_FRACTION, DISK_CACHE_FACTOR, MemoryBudget
from interact.engine.memory.cache_manager import CacheEntry, CacheTier
from interact.engine.objective import Gradient, Objective
from interact.engine.prompts import Prompts
from interact.engine.readout.continuations import ContinuationBatch
from interact.engine.readout.logits import LogitChunks
from interact.models.adapters.base import Adapter, Hook
from interact.models.hooks import attach_output_hooks
from interact.models.precision import perturb_by_ulp, require_finite

Decoder = Callable[[Int[np.ndarray, " active"], Int[np.ndarray, "active step"]], Int[np.ndarray, " active"]]
"""Maps the indices of the active rows, and the tokens generated for them so far, to their next tokens."""
DECORRELATION_ULPS = 32
"""With one ULP, most partial sums of the first layer round as before, which hides 70% of the float32 error."""


class Precision(Enum):
    """The arithmetic in which a backend runs the model."""

    NATIVE = auto()
    """The model's dtype."""
    FLOAT32 = auto()
    """At least float32, unless the weights are quantised."""
    PERTURBED = auto()
    """FLOAT32 with the embeddings perturbed by one ULP. The difference from FLOAT32 measures the rounding noise."""
    DECORRELATED = auto()
    """PERTURBED by `DECORRELATION_ULPS` (one if the weights are quantised), so that it rounds independently."""


class ExecutionBackend(ABC):
    """Runs one set of prompts in one precision, and caches the residual streams of the unedited run."""

    batch_size: int
    row_bytes: float
    """The estimated working memory for each unit of `batch_size`, without autograd."""

    def __init__(self, adapter: Adapter, budget: MemoryBudget, prompts: Prompts, precision: Precision) -> None:
        self.adapter = adapter.pin_rotary_length(prompts.max_length)
        self.budget = budget
        self.prompts = prompts
        self.on_capture: Callable[[float], object] = lambda _: None
        """Progress callback, which receives each newly completed fraction of a capture."""
        self.needs_earlier_tokens = False
        """Whether a capture must also cache the residual streams of the tokens before the last."""
        self._eviction_group = object()
        self._precision = precision
        self._is_upcast = precision is not Precision.NATIVE and adapter.can_upcast
        self.dtype = torch.float32 if self._is_upcast else adapter.dtype
        self._residuals: CacheEntry[Tensor] = self._create_residuals_entry(len(prompts))

    @property
    def has_residuals(self) -> bool:
        return bool(self._residuals)

    @property
    def has_kv_cache(self) -> bool:
        return False

    @torch.no_grad()
    def get_residuals(self) -> Float[Tensor, "layer prompt d_model"]:
        """Return the last token's residual stream after each layer, running a capture on a cache miss."""
        if (residuals := self._residuals.get_value()) is not None:
            return residuals
        self._residuals.evict_to_fit()
        residuals = self._allocate_residuals(len(self.prompts))
        self.budget.raise_trim_threshold()
        self._capture_residuals(self._split_by_layer(residuals))
        require_finite(residuals, "The activations", self.adapter.dtype)
        return self._residuals.set_value(residuals)

    @contextmanager
    def use_precision(self) -> Iterator[None]:
        """Make the model compute in this backend's precision for the duration of the context."""
        hooks = {}
        if self._precision in (Precision.PERTURBED, Precision.DECORRELATED):
            dtype = torch.bfloat16 if self.adapter.is_quantised else self.dtype
            is_single_ulp = self._precision is Precision.PERTURBED or self.adapter.is_quantised
            ulp_count = 1 if is_single_ulp else DECORRELATION_ULPS
            hooks[self.adapter.model.embed] = lambda embeddings: perturb_by_ulp(embeddings, dtype, ulp_count)
        with self.adapter.upcast_to_float32() if self._is_upcast else nullcontext(), attach_output_hooks(hooks):
            yield

    def find_node_sharing_rows(self, batch: Batch) -> Bool[np.ndarray, " row"]:
        """Return a mask of the rows of `batch` that share recomputed tokens with the preceding row."""
        return np.zeros(len(batch), dtype=bool)

    def count_tokens(self, batch: Batch, continuations: ContinuationBatch) -> Int[np.ndarray, " row"]:
        """Return how many units of `batch_size` each row of `batch` takes in `compute_logits`."""
        return continuations.token_counts

    def get_captured_sites(self, sites: Sequence[Site]) -> dict[Site, Recording]:
        """Return the unedited activations at those of `sites` that a capture caches."""
        return {site: Recording(self.get_residuals()[site.layer]) for site in sites if site == Site(site.layer)}

    def record_sites(self, sites: Sequence[Site], edits: Sequence[Edit]) -> dict[Site, Recording]:
        """Run every prompt under `edits` as far as the last of `sites`, and return the activations at `sites`."""
        storage, buffers = self.allocate_site_buffers(sites)
        full_batch = Batch.from_interventions([Intervention(np.arange(len(self.prompts)), tuple(edits))])
        for partition in self.get_partitions():
            self._record_in_batches(full_batch.reorder_rows(partition), buffers)
        require_finite(storage, "The activations", self.adapter.dtype)
        return {site: Recording(buffer) for site, buffer in buffers.items()}

    def allocate_site_buffers(self, sites: Sequence[Site]) -> tuple[Float[Tensor, " element"], SiteBuffers]:
        """Allocate a zeroed [prompt, width] buffer for each of `sites`. Return the flat storage and its views."""
        prompt_count = len(self.prompts)
        sizes = [prompt_count * self._get_site_width(site) for site in sites]
        storage = self.budget.allocate_buffer((sum(sizes),), self.dtype).zero_()
        buffers = [segment.view(prompt_count, -1) for segment in storage.split(sizes)]
        return storage, dict(zip(sites, buffers, strict=True))

    def _record_in_batches(self, batch: Batch, buffers: SiteBuffers) -> None:
        self.budget.run_in_batches(len(batch), self.batch_size, lambda rows: self._record_batch(batch[rows], buffers))

    def _get_site_width(self, site: Site) -> int:
        """Return the activation width at `site`. An attention pattern is flattened in [key position, head] order."""
        width = self.adapter.get_width(site.layer, site.hook)
        return width * self.prompts.max_length if site.hook is Hook.PATTERN else width

    def _allocate_residuals(self, token_count: int, extra_bytes: float = 0) -> Float[Tensor, "layer token d_model"]:
        shape = (self.adapter.n_layers, token_count, self.adapter.d_model)
        return self.budget.allocate_buffer(shape, self.dtype, extra_bytes)

    @staticmethod
    def _split_by_layer(residuals: Float[Tensor, "layer token d_model"]) -> SiteBuffers:
        return {Site(layer): buffer for layer, buffer in enumerate(residuals)}

    def _create_residuals_entry(self, token_count: int, extra_bytes: float = 0) -> CacheEntry[Any]:
        """Create an empty cache entry for the residual streams of `token_count` tokens.

        It is file-backed if they exceed the budget for one activation buffer by more than `extra_bytes`.
        """
        size_bytes = self.adapter.n_layers * token_count * self.adapter.d_model * self.dtype.itemsize
        if self.budget.fits_in_memory(size_bytes, extra_bytes):
            return CacheEntry(
                self.budget.cache, CacheTier.RESIDUALS, size_bytes, self.budget.get_share_bytes(CACHE_FRACTION)
            )
        return CacheEntry(
            self.budget.cache,
            CacheTier.DISK,
            size_bytes,
            self.budget.get_share_bytes(DISK_CACHE_FACTOR),
            self._eviction_group,
        )

    @abstractmethod
    def get_partitions(self) -> list[Int[np.ndarray, " _prompt"]]:
        """Return the partitions of the prompt indices. A batch never spans two partitions.

        Each partition is in its fastest execution order, and the one that is cheapest to start comes first.
        """

    @abstractmethod
    def _record_batch(self, batch: Batch, buffers: SiteBuffers) -> None:
        """Run `batch` and write its activations to `buffers`."""

    @abstractmethod
    def compute_logits(self, batch: Batch, continuations: ContinuationBatch) -> LogitChunks:
        """Run `batch` through the last layer, and return one row of logits per token of `continuations`.

        The chunks may be lazy, so the caller must consume them inside `use_precision()`.
        """

    @abstractmethod
    def create_decoder(self, batch: Batch) -> Decoder:
        """Return the function that runs one greedy decoding step for `batch`."""

    @abstractmethod
    def compute_gradients(self, objective: Objective) -> Iterator[dict[Site, Gradient]]:
        """Yield the gradients of `objective` on the unedited run, one layer at a time from the last to the first."""

    @abstractmethod
    def _capture_residuals(self, buffers: SiteBuffers) -> None:
        """Run every prompt without edits, and write the residual streams to `buffers`."""
