"""Reads and edits the input of a reader that shares attention's norm with others, such as one head's query.

The model normalises the residual stream once for all these readers, so no tensor is the input of only one. The model
therefore runs unchanged, and the reader's part of the result is recomputed at the edited tokens.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from interact.engine.hook_dispatcher import HookDispatcher
from interact.engine.indexing import gather_rows, scatter_rows
from interact.errors import UnsupportedError
from interact.models.adapters.base import PROJECTION_BY_INPUT_HOOK, Adapter, Hook
from interact.models.precision import compute_relative_error


def dispatch_reader_inputs(
    adapter: Adapter,
    dispatcher: HookDispatcher,
    layer: int,
    hook: Hook,
    resid_pre: Float[Tensor, "token d_model"],
    output: Tensor,
    should_verify: bool = False,
) -> Tensor:
    """Edit and record the inputs at `hook` in `layer`, and return `output` as the edited inputs produce it.

    Args:
        adapter: The model, for which `shares_attention_norm(layer, hook)` is true.
        dispatcher: Has the edits and the buffers.
        layer: The running layer.
        hook: A head's input, or `MLP_IN`.
        resid_pre: The layer's input.
        output: The output of `adapter.get_hook_point(layer, hook)`, in any shape with the tokens first.
        should_verify: Whether to check that recomputing an unedited input reproduces `output`. It costs a sync.
    """
    width = adapter.d_head if hook in PROJECTION_BY_INPUT_HOOK else adapter.d_model
    output_by_head = output.reshape(len(resid_pre), -1, width).clone()
    head_count = adapter.get_width(layer, PROJECTION_BY_INPUT_HOOK.get(hook, hook)) // width
    if output_by_head.shape[1] != head_count:
        raise UnsupportedError(
            f"blocks.{layer}.{hook.value} cannot be read or edited: its projection has {output_by_head.shape[1]} "
            f"outputs of width {width} for {head_count} heads, as with a fused gate or ungrouped keys."
        )
    for head in sorted({site.head for site in dispatcher.sites_by_hook[layer, hook]}):
        if not 0 <= head < head_count:
            raise ValueError(f"blocks.{layer}.{hook.value} has the heads 0 to {head_count - 1}, not head={head}.")
        inputs = dispatcher.dispatch_hook(layer, hook, resid_pre, head)
        if not len(token_indices := dispatcher.find_edited_tokens(layer, hook, head)):
            continue
        if should_verify:
            unedited = adapter.recompute_reader(layer, hook, head, gather_rows(resid_pre, token_indices)[None])[0]
            expected = gather_rows(output_by_head[:, head], token_indices)
            error = compute_relative_error(unedited.detach(), expected.detach())
            epsilon = torch.finfo(torch.bfloat16 if adapter.is_quantised else output.dtype).eps
            if error > epsilon**0.5:  # fewer than half of the digits agree
                raise UnsupportedError(
                    f"blocks.{layer}.{hook.value} cannot be edited: applying the norm and the projection to the "
                    f"layer's input differs from the model's own result by {error:.1e}. A user hook on those modules "
                    "changes it, or the architecture does not apply them in that order."
                )
        edited = adapter.recompute_reader(layer, hook, head, gather_rows(inputs, token_indices)[None])[0]
        scatter_rows(output_by_head[:, head], token_indices, edited)
    return output_by_head.view(output.shape)
