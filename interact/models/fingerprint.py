"""The model fingerprint, which decides whether cached and stored results are still valid for a model."""

import hashlib
import inspect
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from interact.models.adapters.base import Adapter
from interact.models.hooks import has_user_hooks, list_modules
from interact.models.precision import FLOAT32_RTOL, compute_relative_error, require_finite

IGNORED_ATTRIBUTES = {
    *vars(nn.Module()),
    *("device", "n_devices", "hf_device_map", "use_cache", "is_caching", "context_level"),
    *("model_name", "tokenizer_name", "name_or_path", "_name_or_path", "revision", "transformers_version"),
}
"""Config keys and attributes that describe a model's device or origin, and do not affect its output."""
ROTARY_BUFFER_SUFFIXES = ("rotary_sin", "rotary_cos", "inv_freq")
"""Buffers with these suffixes cannot be hashed exactly: their low bits differ between machines, and they can grow."""
CHECKSUM_COLUMN_COUNT = 509
"""A prime, so that no row or column of a weight matrix aligns with those of the checksum's matrix."""
PROBE_TOKEN_COUNT = 8
USER_CODE_PROBE_TOKEN_COUNT = 512
"""The probe's length for a model that contains user code, which may affect only late positions."""
LIBRARY_PACKAGES = ("torch", "transformers", "transformer_lens", "peft", "bitsandbytes", "accelerate")


@dataclass(frozen=True)
class Fingerprint:
    """Two complementary summaries of a model's state.

    `digest` is exact, but cannot cover all state. `probe` detects any change of the output, but only above rounding
    error.
    """

    digest: str
    """A device-independent hash of the config, the weights, and each module's class and primitive attributes."""
    probe: tuple[float, ...] | None
    """A sample of the logits for a fixed prompt. None if the model has user hooks, whose behaviour is arbitrary."""

    @property
    def has_user_hooks(self) -> bool:
        return self.probe is None

    def matches(self, digest: str, probe: Sequence[float] | None) -> bool:
        """Return whether results from a model with `digest` and `probe` are valid for this model."""
        if self.probe is None or probe is None or digest != self.digest:
            return False
        return compute_relative_error(torch.tensor(probe), torch.tensor(self.probe)) <= FLOAT32_RTOL


def compute_fingerprint(adapter: Adapter) -> Fingerprint:
    modules = list_modules(adapter.model)
    # The probe runs first, because some modules set attributes in their first forward pass.
    probe = None if has_user_hooks(modules) else _run_probe(adapter, any(map(_has_user_code, modules)))
    labels = [adapter.FINGERPRINT_LABEL, adapter.dtype]
    return Fingerprint(compute_module_digest(modules, adapter.get_config(), adapter.device, labels), probe)


def compute_module_digest(
    modules: list[nn.Module], config: dict[str, Any], device: torch.device, labels: Sequence[Any] = ()
) -> str:
    """Hash `labels`, `config`, and each module's class, primitive attributes and tensors, gathering on `device`."""
    settings = {name: value for name, value in config.items() if name not in IGNORED_ATTRIBUTES}
    description = [*labels, settings, list(map(_describe_module, modules))]
    digest = hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode())
    checksums = [_compute_checksum(tensor).to(device) for tensor in _iterate_tensors(modules)]
    digest.update(torch.cat(checksums).cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def make_probe_tokens(length: int, d_vocab: int) -> Int[Tensor, "1 position"]:
    """Return a fixed prompt of `length` token ids below `d_vocab`."""
    return torch.arange(1, length + 1)[None] * 37 % d_vocab


def _run_probe(adapter: Adapter, has_user_code: bool) -> tuple[float, ...] | None:
    """Return a sample of the probe prompt's centred logits, in float32 if possible to be machine-independent."""
    length = min(USER_CODE_PROBE_TOKEN_COUNT if has_user_code else PROBE_TOKEN_COUNT, adapter.n_ctx)
    tokens = make_probe_tokens(length, adapter.d_vocab)
    try:
        with adapter.upcast_to_float32(), adapter.restrict_logits_to_last_token():
            logits = adapter.run_forward(tokens)[0, -1, :: max(1, adapter.d_vocab // 32)].float()
    except RuntimeError, IndexError:
        if has_user_code:  # It may accept only the shape of the user's prompts, and then counts as a user hook.
            return None
        raise
    require_finite(logits, "The model's logits")
    return tuple((logits - logits.mean()).tolist())


def _has_user_code(module: nn.Module) -> bool:
    functions = [value for value in vars(module).values() if inspect.isfunction(value)]
    return any(str(code.__module__).partition(".")[0] not in LIBRARY_PACKAGES for code in (type(module), *functions))


def _describe_module(module: nn.Module) -> list[Any]:
    """Return the class name of `module` and its numbers, strings and functions, such as LoRA's scaling or `act_fn`."""
    class_name = type(module).__qualname__
    if class_name == "HookPoint":
        return []
    names = [name for name in vars(module) if name not in IGNORED_ATTRIBUTES]
    if type(module).__module__.startswith(("transformer_lens.", "transformers.")):
        names = [name for name in names if not name.startswith("_")]  # internal state, which changes with use
    attributes = {name: _serialize_attribute(vars(module)[name]) for name in names}
    for name, buffer in module._buffers.items():
        if name.endswith(ROTARY_BUFFER_SUFFIXES) and buffer is not None:
            attributes[name] = _summarize_rotary_buffer(buffer[:2048].float())
    return [class_name, {name: value for name, value in attributes.items() if value is not None}]


def _summarize_rotary_buffer(buffer: Tensor) -> str:
    """Format two rounded sums of `buffer`: one absolute, and one signed that weights each position by 1 / (index + 1).

    Early positions get the most weight because every prompt has them.
    """
    position_sums = buffer.reshape(len(buffer), -1).sum(1)
    weighted_sums = position_sums / torch.arange(1, len(buffer) + 1, device=buffer.device)
    return "{:.3e} {:.3e}".format(*torch.stack([buffer.abs().sum(), weighted_sums.sum()]).tolist())


def _serialize_attribute(value: Any) -> Any:
    """Return `value` as JSON data, or None if it is neither primitive data nor a named function."""
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items() if isinstance(item, int | float)} or None
    if isinstance(value, list | tuple):
        return [item for item in value if isinstance(item, int | float | str)] or None
    return getattr(value, "__qualname__", None) if callable(value) and not isinstance(value, nn.Module) else None


def _iterate_tensors(modules: list[nn.Module]) -> Iterator[Tensor]:
    """Yield each parameter, buffer and user-defined tensor attribute of `modules`. Shared tensors are yielded once."""
    seen_keys = set()
    for module in modules:
        buffers = [buffer for name, buffer in module._buffers.items() if not name.endswith(ROTARY_BUFFER_SUFFIXES)]
        # In library modules, tensor attributes are caches.
        attributes = vars(module).values() if _has_user_code(module) else ()
        user_tensors = [value for value in attributes if isinstance(value, Tensor)]
        for tensor in (*module._parameters.values(), *buffers, *user_tensors):
            if tensor is not None and (storage_key := (tensor.data_ptr(), tensor.numel())) not in seen_keys:
                seen_keys.add(storage_key)
                yield tensor.detach()


def _compute_checksum(tensor: Tensor) -> Int[Tensor, " sum"]:
    """View the bytes of `tensor` as an int64 matrix, and return its column sums, row sums and remaining words.

    The result is exact, is computed on the device at memory bandwidth, and detects changed and permuted values.
    """
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    data = in_memory_order.reshape(-1).view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words = data.view(torch.int64)
    row_count = len(words) // CHECKSUM_COLUMN_COUNT
    matrix = words[: row_count * CHECKSUM_COLUMN_COUNT].reshape(row_count, CHECKSUM_COLUMN_COUNT)
    return torch.cat([matrix.sum(0), matrix.sum(1), words[matrix.numel() :]])
