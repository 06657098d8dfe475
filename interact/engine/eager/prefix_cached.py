"""An eager backend that runs the common prefix of all prompts only once."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from interact.engine.backend import Precision
from interact.engine.batch import Batch
from interact.engine.eager.backend import EagerBackend
from interact.engine.hook_dispatcher import SiteBuffers
from interact.engine.memory.budget import MemoryBudget
from interact.engine.prompts import Prompts
from interact.models.adapters.base import Adapter


class PrefixCachedBackend(EagerBackend):
    """Stores the prefix in the model's own KV cache or recurrent state, so hooks do not see the prefix tokens."""

    def __init__(
        self, adapter: Adapter, budget: MemoryBudget, prompts: Prompts, precision: Precision, step_count: int
    ) -> None:
        super().__init__(adapter, budget, prompts, precision, step_count)
        self._common_prefix_length = int(min([*prompts.varying_positions[:1], prompts.lengths.min() - 1]))
        self._cache_by_length: dict[int, Any] = {}
        """The model's cache for the most recent prefix only, keyed by the prefix length."""

    def _get_cached_prefix_length(self, batch: Batch, buffers: SiteBuffers, length: int) -> int:
        """End the prefix before the first recorded or edited token. Return 0 under autograd, which a cache blocks."""
        if torch.is_grad_enabled():
            return 0
        sites = (*batch.sites, *buffers)
        first_token_indices = (length + int(site.position.get_offsets(batch.prompt_indices).min()) for site in sites)
        return min([self._common_prefix_length, *first_token_indices])

    def _prepare_forward(self, tokens: Int[Tensor, "row position"], prefix_length: int) -> Callable[[], Tensor]:
        adapter = self.adapter
        if not prefix_length:
            return super()._prepare_forward(tokens, prefix_length)
        if prefix_length not in self._cache_by_length:
            with self.use_precision(), adapter.restrict_logits_to_last_token():
                self._cache_by_length = {
                    prefix_length: adapter.run_with_kv_cache(tokens[:1, :prefix_length], 0, None)[1]
                }
        cache = copy.deepcopy(self._cache_by_length[prefix_length])
        cache.reorder_cache(torch.zeros(len(tokens), dtype=torch.int64))  # replicates the cached row for each row
        return lambda: adapter.run_with_kv_cache(tokens[:, prefix_length:], prefix_length, cache)[0]
