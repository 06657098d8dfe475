"""Check that the heads' projected outputs are what the model adds to its residual stream."""

import torch
from jaxtyping import Float
from torch import Tensor

from interact.engine import Prompts, Site
from interact.errors import UnsupportedError
from interact.models.adapters.base import Hook
from interact.models.output_projection import compute_output_projection
from interact.runtime.calls import Call
from interact.runtime.spec import Spec
from interact.runtime.sweep import collect_rows
from interact.storage.store import Columns

MAX_RELATIVE_ERROR = 1e-3
MAX_QUANTISED_RELATIVE_ERROR = 0.1
ROUNDING_ERROR_ULPS = 4
"""The rounding error of a layer's additions to the stream, in units of its dtype's epsilon."""


def validate_head_decomposition(call: Call, prompts: Prompts) -> None:
    """Raise `UnsupportedError` unless each layer's heads and MLP sum to its change of the stream on `prompts`."""
    (rows,) = collect_rows(call, "head decomposition", [Spec(_measure_relative_errors, {"prompts": prompts})])
    errors = rows["relative_error"]
    is_mismatch = errors > (MAX_QUANTISED_RELATIVE_ERROR if call.adapter.is_quantised else MAX_RELATIVE_ERROR)
    if is_mismatch.any():
        layer = int(is_mismatch.argmax())
        cause = "This architecture's blocks are not purely additive in the residual stream."
        if call.engine.fingerprint.has_user_hooks:
            cause = "A hook or a sparse autoencoder that you attached modifies the residual stream."
        raise UnsupportedError(
            f"The heads and the MLP of layer {layer} do not add up to its change of the residual stream: the error is "
            f'{errors[layer]:.2g} times the heads\' output. {cause} Use method="mean" or "state".'
        )


def _measure_relative_errors(call: Call, prompts: Prompts) -> Columns:
    """Compute each layer's error beyond rounding, relative to its heads' output. Centring removes the biases."""
    adapter = call.adapter
    layers = range(adapter.n_layers)
    mlp_sites = [Site(layer, Hook.MLP_OUT) for layer in layers if not adapter.model.cfg.attn_only]
    sites = [Site(layer, hook) for layer in layers for hook in (Hook.RESID_PRE, Hook.HEADS, Hook.RESID_POST)]
    recordings = call.engine.read_activations(prompts, [*sites, *mlp_sites])
    epsilon = torch.finfo(recordings[Site(0)].vectors.dtype).eps

    def get_activations(layer: int, hook: Hook) -> Float[Tensor, "prompt _width"]:
        return recordings[Site(layer, hook)].select_all_rows().to(adapter.device, torch.float32)

    errors = []
    for layer in layers:
        scaled, matrix = compute_output_projection(adapter, layer, Hook.HEADS, get_activations(layer, Hook.HEADS))
        assert matrix is not None
        attention_output = scaled @ matrix
        resid_post = get_activations(layer, Hook.RESID_POST)
        error = resid_post - get_activations(layer, Hook.RESID_PRE) - attention_output
        if mlp_sites:
            error -= compute_output_projection(adapter, layer, Hook.MLP_OUT, get_activations(layer, Hook.MLP_OUT))[0]
        excess = (error - error.mean(0)).norm() - ROUNDING_ERROR_ULPS * epsilon * resid_post.norm()
        errors.append(excess.clamp(min=0) / (attention_output - attention_output.mean(0)).norm().clamp(min=1e-30))
    return {"relative_error": torch.stack(errors).cpu().numpy()}
