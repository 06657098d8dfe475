"""Merging of PEFT adapters on fused projections, which the bridge would drop when it splits the base weights."""

from typing import Any

import torch
from torch import nn

from interact.errors import UnsupportedError
from interact.models.adapters.base import has_quantised_weights

FUSED_PROJECTIONS = frozenset(["c_attn", "query_key_value", "qkv_proj", "gate_up_proj", "Wqkv"])


def merge_fused_adapters(hf_model: Any) -> None:
    """Replace each adapted fused projection of `hf_model` by its base layer, with a merged copy of the weights."""
    for name, module in list(hf_model.named_modules()):
        if name.rpartition(".")[2] not in FUSED_PROJECTIONS or not hasattr(module, "get_base_layer"):
            continue
        base_layer = module.get_base_layer()
        is_active = not module.disable_adapters and not module.merged
        if is_active and (has_quantised_weights(base_layer) or base_layer.weight.dtype.itemsize < 4):
            raise UnsupportedError(
                f"TransformerLens splits the fused projection {name}, so its adapter must be merged, which would round "
                f"it in {base_layer.weight.dtype}. Load the model in float32, or pass model.merge_and_unload()."
            )
        # The original parameters may belong to the user's model.
        for key, parameter in list(base_layer.named_parameters(recurse=False)):
            setattr(base_layer, key, nn.Parameter(parameter.detach().clone(), requires_grad=False))
        if is_active:
            with torch.no_grad():
                module.merge()
        hf_model.set_submodule(name, base_layer)
