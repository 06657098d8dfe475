"""The logit lens, which applies the final norm and the unembedding directly to residual stream vectors."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.indexing import copy_to_device
from interact.engine.readout.logits import RunningTopK, compute_logit_chunks
from interact.models.adapters.base import Adapter
from interact.models.precision import require_finite

LENS_MAX_RANK = 10
"""An answer counts as decoded by the lens if its rank is at most this."""
TOP_TOKEN_COUNT = 5
"""The number of top tokens that are reported for a vector."""
BATCH_SIZE = 256
"""The number of vectors that are unembedded at a time."""


def compute_lens_ranks(
    adapter: Adapter, vectors: Float[Tensor, "row d_model"], token_ids: Int[np.ndarray, "row set answer"]
) -> Int[np.ndarray, "row set"]:
    """Return the 1-based vocabulary rank of the best token in each set of `token_ids`. Ties get the worst rank."""
    batch_ranks = []
    id_batches = copy_to_device(token_ids, adapter.device).split(BATCH_SIZE)
    for vector_batch, id_batch in zip(vectors.split(BATCH_SIZE), id_batches, strict=True):
        logits = torch.cat(_compute_lens_logits(adapter, vector_batch), 1)
        set_maxima = logits.gather(1, id_batch.flatten(1)).view(id_batch.shape).amax(2)
        batch_ranks.append(torch.stack([(logits >= set_max[:, None]).sum(1) for set_max in set_maxima.T], 1))
    return torch.cat(batch_ranks).cpu().numpy()


def compute_lens_top_tokens(adapter: Adapter, vectors: Float[Tensor, "row d_model"]) -> Int[np.ndarray, "row rank"]:
    """Return the IDs of the `TOP_TOKEN_COUNT` tokens with the largest lens logits for each of `vectors`."""
    batch_tokens = []
    for vector_batch in vectors.split(BATCH_SIZE):
        top_k = RunningTopK(TOP_TOKEN_COUNT)
        for chunk in _compute_lens_logits(adapter, vector_batch):
            top_k.add_chunk(chunk)
        batch_tokens.append(top_k.tokens)
    return torch.cat(batch_tokens).cpu().numpy()


def _compute_lens_logits(adapter: Adapter, vectors: Float[Tensor, "row d_model"]) -> list[Float[Tensor, "row _chunk"]]:
    require_finite(vectors, "The vectors")
    dtype = torch.float32 if adapter.can_upcast else adapter.dtype
    with adapter.upcast_to_float32():
        normed = adapter.model.ln_final(vectors[None].to(adapter.device, dtype))[0]
        return list(compute_logit_chunks(adapter, normed))
