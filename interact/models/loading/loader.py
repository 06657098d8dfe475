"""`load_model`: conversion of a checkpoint or a transformers model to an equivalent TransformerLens model."""

import copy
import importlib.util
import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformer_lens.model_bridge import TransformerBridge
from transformers import PreTrainedTokenizerBase

from interact.errors import UnsupportedError
from interact.models import devices
from interact.models.adapters.base import Model, has_quantised_weights
from interact.models.adapters.bridge import is_standard_linear
from interact.models.fingerprint import ROTARY_BUFFER_SUFFIXES
from interact.models.hooks import has_user_hooks
from interact.models.loading import checkpoints
from interact.models.loading.checkpoints import Checkpoint
from interact.models.loading.conversion import convert_to_hooked
from interact.models.loading.equivalence import ModelConversionError, ReferenceLogits
from interact.models.loading.fused_adapters import merge_fused_adapters
from interact.models.loading.source import track_source
from interact.models.precision import use_standard_numerics
from interact.validation import validate_arguments, validate_choice


@validate_arguments
def load_model(
    name: str | os.PathLike[str] | nn.Module,
    *,
    revision: str | None = None,
    backend: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Model:
    """Load a language model, without folding or centring its weights.

    Args:
        name: The hub name or directory of a model or of a PEFT adapter, or a transformers or PEFT model in memory.
            Such a model is not modified, and shares its weights with the result where possible. If you then train or
            change it, a study either uses the change or raises an error that says to load it again.
        revision: A branch, tag or commit of the hub repository, such as "step1000". Results then name the model
            "name@revision". An adapter's base is loaded at the revision that the adapter's config names.
        backend: "hooked" or "bridge". By default, a HookedTransformer if the installed TransformerLens has one that
            gives the same logits as transformers, and otherwise a TransformerBridge, which must give them too.
        device: By default this process's GPU, or else the CPU.
        dtype: By default bfloat16 on a GPU that supports it. Otherwise float32, or float16 if only that fits the GPU.
        device_map: Shards the model across several GPUs, as in transformers. It implies the bridge.
        tokenizer: By default the checkpoint's.

    Returns:
        A HookedTransformer or a TransformerBridge in evaluation mode.
    """
    if backend is not None:
        validate_choice("backend", backend, ["hooked", "bridge"])
    if backend == "hooked" and not _has_hooked_transformer():
        raise UnsupportedError(
            'TransformerLens 4 has no HookedTransformer. Install the "hooked" extra, or use the bridge.'
        )
    if not isinstance(device_map, str | dict | None):
        raise ValueError(f'device_map must be a string such as "auto", or a dict, not {device_map!r}.')
    if device_map and backend == "hooked":
        raise ValueError('device_map requires the bridge. Omit backend="hooked".')
    if device_map and device is not None:
        raise ValueError("Pass device or device_map, not both.")
    with use_standard_numerics():
        if isinstance(name, nn.Module):
            if (device, dtype, device_map) != (None, None, None):
                raise ValueError(
                    "device, dtype and device_map do not apply to a loaded model. Omit them, or move it first."
                )
            if revision is not None:
                raise ValueError("revision applies to a hub name, not to a loaded model. Pass it to from_pretrained.")
            return _convert_loaded_model(name, backend, tokenizer)
        checkpoint = checkpoints.resolve_checkpoint(name, revision)
        tokenizer = tokenizer or checkpoints.load_tokenizer(*checkpoint)
        hf_model = _load_checkpoint(checkpoint, device, dtype, device_map)
        model = _convert_model(checkpoint.name, hf_model, "bridge" if device_map else backend, tokenizer)
    if revision is not None:
        model.cfg.model_name = str(checkpoint)
    model.revision = checkpoints.get_commit_hash(checkpoint)
    return model


def _has_hooked_transformer() -> bool:
    return importlib.util.find_spec("transformer_lens.HookedTransformer") is not None


def _load_checkpoint(checkpoint: Checkpoint, device: Any, dtype: Any, device_map: Any) -> Any:
    """Load the transformers model of `checkpoint`. Raise `MemoryError` before loading if it would not fit."""
    checkpoints.free_unreferenced_models()
    if device_map:
        target_devices = devices.resolve_device_map(device_map)
    else:
        target_devices = [devices.validate_device(device or devices.get_default_device())]
    parameter_count = checkpoints.count_parameters(checkpoint)
    torch_dtype = devices.select_dtype(dtype, target_devices, parameter_count)
    devices.validate_model_size(str(checkpoint), parameter_count, torch_dtype, target_devices)
    return checkpoints.load_hf_model(checkpoint, torch_dtype, device_map or target_devices[0])


def _convert_loaded_model(hf_model: Any, backend: str | None, tokenizer: Any) -> Model:
    if not hasattr(hf_model, "get_output_embeddings") or hf_model.get_output_embeddings() is None:
        raise ValueError(
            "name must be a hub name, a directory or a causal language model of transformers, "
            f"not a {type(hf_model).__name__}."
        )
    name = hf_model.name_or_path
    if not name and tokenizer is None:
        raise ValueError("This model came from no checkpoint, so its tokenizer is unknown. Pass tokenizer=.")
    tokenizer = tokenizer or checkpoints.load_tokenizer(name)

    def convert_copy() -> Model:
        return _convert_model(name or type(hf_model).__name__, _copy_modules(hf_model), backend, tokenizer)

    model = convert_copy()
    track_source(model, hf_model, convert_copy)
    return model


def _copy_modules(hf_model: Any) -> Any:
    """Copy `hf_model` without copying its weights. A bridge rewires its modules, after which they cannot be saved."""
    # LongRoPE overwrites its frequency buffer in each forward pass.
    buffers = [buffer for name, buffer in hf_model.named_buffers() if not name.endswith(ROTARY_BUFFER_SUFFIXES)]
    copied = copy.deepcopy(hf_model, {id(tensor): tensor for tensor in (*hf_model.parameters(), *buffers)})
    copied.set_attn_implementation("eager")  # the only one that exposes the attention pattern
    return copied


def _convert_model(name: str, full_model: Any, backend: str | None, tokenizer: Any) -> Model:
    """Convert `full_model` to the class of `backend` and verify its logits. None tries HookedTransformer first."""
    device_map = getattr(full_model, "hf_device_map", None) or {"": full_model.device}
    is_sharded = len(devices.resolve_device_map(device_map)) > 1
    hf_model = checkpoints.extract_language_model(full_model).eval()
    hf_model.config.architectures = hf_model.config.architectures or [type(hf_model).__name__]
    hf_model.config.dtype = hf_model.config.dtype or hf_model.dtype
    reference = ReferenceLogits(hf_model)
    if _has_hooked_transformer() and backend != "bridge":
        try:
            if is_sharded or hasattr(hf_model, "peft_config") or getattr(hf_model, "is_quantized", False):
                raise ModelConversionError("it does not support adapters, quantised weights or several GPUs")
            if not is_standard_linear(hf_model.get_output_embeddings()) or has_user_hooks(list(hf_model.modules())):
                raise ModelConversionError("its conversion would drop a custom output layer or a forward hook")
            return reference.verify_model(convert_to_hooked(name, hf_model, _copy_tokenizer_with_bos(tokenizer)))
        except ModelConversionError as reason:
            if backend == "hooked":
                message = f'HookedTransformer cannot run {name}: {reason}. Use backend="bridge".'
                raise UnsupportedError(message) from None
    try:
        device = None if is_sharded else hf_model.device
        return reference.verify_model(_convert_to_bridge(name, hf_model, _copy_tokenizer_with_bos(tokenizer), device))
    except ModelConversionError as reason:
        raise UnsupportedError(
            f"TransformerLens {version('transformer-lens')} cannot run {name}: {reason}. "
            "A later release may: pip install --upgrade transformer-lens."
        ) from None


def _convert_to_bridge(name: str, hf_model: Any, tokenizer: Any, device: torch.device | None) -> Model:
    # TransformerLens would resolve a directory called "mixtral" as its alias of a model on the hub.
    location = str(Path(name).absolute()) if Path(name).is_dir() else name
    _prepare_output_layer(hf_model)
    merge_fused_adapters(hf_model)
    options = {"hf_model": hf_model, "tokenizer": tokenizer, "dtype": hf_model.dtype, "device": device}
    try:
        bridge = TransformerBridge.boot_transformers(location, **options)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ModelConversionError(f"it cannot wrap its modules ({error})") from error
    bridge.cfg.model_name = name
    return bridge.eval()


def _prepare_output_layer(hf_model: Any) -> None:
    """Add the attributes that the bridge expects of an output layer, without changing what the layer computes."""
    lm_head = hf_model.get_output_embeddings()
    if isinstance(lm_head, nn.Linear) and lm_head.bias is None and has_quantised_weights(lm_head):
        # The bridge would add a zero bias with the shape and dtype of the packed weight.
        zeros = torch.zeros(lm_head.out_features, dtype=hf_model.dtype, device=lm_head.weight.device)
        lm_head.bias = nn.Parameter(zeros, requires_grad=False)
    if not hasattr(lm_head, "weight"):  # such as an nn.Sequential, whose last matrix then serves as the bridge's W_U
        matrices = [parameter for parameter in lm_head.parameters() if parameter.ndim == 2]
        if not matrices:
            raise ModelConversionError("its output layer has no weight matrix")
        vars(lm_head)["weight"] = matrices[-1]


def _copy_tokenizer_with_bos(tokenizer: Any) -> Any:
    """Return a copy of `tokenizer` that adds a BOS, or TransformerLens would reload it and lose added tokens."""
    tokenizer = copy.deepcopy(tokenizer)
    if tokenizer.bos_token is not None:
        with suppress(ValueError):  # some BOS tokens cannot be written into the tokenizer's template
            tokenizer.add_bos_token = True
        tokenizer.init_kwargs |= {"add_bos_token": True, "name_or_path": tokenizer.name_or_path}
    return tokenizer
