"""Loading of the config, tokenizer and transformers model of a hub repository or a local directory."""

import gc
import importlib.util
import json
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.utils import cached_file, find_adapter_config_file

from interact.errors import UnsupportedError
from interact.validation import validate_path

MULTIMODAL_MODEL_TYPES = ("gemma3", "mistral3")
"""Their vision tower is dropped: it is unused, and the bridge would pip-install torchvision to wrap it."""


class Checkpoint(NamedTuple):
    """A hub repository at a branch, tag or commit, or a local directory."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        """Return the value of the `model` column in results."""
        return self.name if self.revision is None else f"{self.name}@{self.revision}"


def resolve_model_name(name: str | os.PathLike[str]) -> str:
    """Return `name` as a string: a hub name unchanged, or a directory with `~` expanded."""
    directory = validate_path("The model's name", name)
    return name if isinstance(name, str) and not name.startswith("~") else str(directory)


def resolve_checkpoint(name: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Validate a user's `name` and `revision`."""
    checkpoint = Checkpoint(resolve_model_name(name), revision)
    if revision == "":
        raise ValueError("revision is empty. Pass a branch, a tag or a commit hash, or omit it.")
    if revision is not None and Path(checkpoint.name).is_dir():
        raise ValueError(f"{checkpoint.name} is a local directory, which has no revisions. Omit revision.")
    return checkpoint


def load_config(name: str, revision: str | None = None) -> Any:
    """Load the text config of `name`. It is a small download, so an invalid name fails before any weights load."""
    return _load_full_config(get_base_checkpoint(resolve_checkpoint(name, revision))).get_text_config()


def get_base_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return the model and revision that an adapter's config names. Any other checkpoint is its own base."""
    try:
        file = find_adapter_config_file(checkpoint.name, revision=checkpoint.revision)
    except OSError:  # the model does not exist, which loading its config will report
        return checkpoint
    if file is None:
        return checkpoint
    config = json.loads(Path(file).read_text(encoding="utf-8"))
    return Checkpoint(config["base_model_name_or_path"], config.get("revision"))


def get_commit_hash(checkpoint: Checkpoint) -> str | None:
    """Return the name of the checkpoint's snapshot in the hub cache, or None for a local directory."""
    if Path(checkpoint.name).is_dir():
        return None
    file = "config.json" if get_base_checkpoint(checkpoint) == checkpoint else "adapter_config.json"
    return Path(cached_file(checkpoint.name, file, revision=checkpoint.revision)).parent.name


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """Load the tokenizer of `name`. For an adapter without a tokenizer, load that of its base model."""
    load_config(name, revision)
    if not cached_file(name, "tokenizer_config.json", revision=revision, _raise_exceptions_for_missing_entries=False):
        name, revision = get_base_checkpoint(Checkpoint(name, revision))
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    # With mistral-common installed, transformers prefers a class that TransformerLens cannot use.
    if type(tokenizer).__name__ == "MistralCommonBackend":
        return PreTrainedTokenizerFast.from_pretrained(
            name, revision=revision, bos_token=tokenizer.bos_token, eos_token=tokenizer.eos_token
        )
    return tokenizer


def count_parameters(checkpoint: Checkpoint) -> int:
    """Count parameters without loading them. A quantised checkpoint counts a quarter, for 4 bits instead of 16."""
    config = _load_full_config(get_base_checkpoint(checkpoint))
    with torch.device("meta"):
        count = _get_auto_model_class(config).from_config(config).num_parameters()
    return count // 4 if hasattr(config, "quantization_config") else count


def load_hf_model(checkpoint: Checkpoint, dtype: torch.dtype, device_map: Any) -> Any:
    """Load the transformers model of `checkpoint`. A PEFT adapter stays unmerged, since merging would round it."""
    base = get_base_checkpoint(checkpoint)
    if base != checkpoint and importlib.util.find_spec("peft") is None:
        raise ValueError(f"{checkpoint} is an adapter, which needs PEFT: pip install peft.")
    options = {"dtype": dtype, "device_map": device_map, "attn_implementation": "eager"}
    options |= {"revision": base.revision, "output_loading_info": True}
    try:
        hf_model, loading_info = _get_auto_model_class(_load_full_config(base)).from_pretrained(base.name, **options)
    except SafetensorError as error:
        raise ValueError(
            f"The weights of {base} are damaged or incomplete ({error}). Download or save them again."
        ) from None
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ValueError(
            f"The checkpoint {base} lacks {missing_keys[0]}, which would be randomly initialised. "
            "Pass a complete causal language model."
        )
    _transpose_conv1d_storage(hf_model)
    return (hf_model if base == checkpoint else _load_peft_adapter(hf_model, checkpoint)).requires_grad_(False)


def _load_peft_adapter(hf_model: Any, adapter: Checkpoint) -> Any:
    from peft import PeftModel

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return PeftModel.from_pretrained(hf_model, adapter.name, revision=adapter.revision)
    except (RuntimeError, UserWarning) as error:
        raise ValueError(
            f"The adapter {adapter} does not match its base model: {str(error)[:300]}. If it adds tokens, resize the "
            "embeddings, load it with PEFT, and pass that model to load_model."
        ) from None


def extract_language_model(hf_model: Any) -> Any:
    """Return `hf_model` without its vision tower and PEFT's wrapper. The adapters remain in its layers."""
    if hasattr(hf_model, "get_base_model"):
        peft_config = hf_model.active_peft_config
        if peft_config.is_prompt_learning or getattr(peft_config, "alora_invocation_tokens", None):
            raise UnsupportedError(
                "This adapter adds virtual tokens or needs invocation tokens, which is not supported. "
                "Use one that applies to every token, such as LoRA."
            )
        hf_model = hf_model.get_base_model()
    if hf_model.config.model_type not in MULTIMODAL_MODEL_TYPES:
        return hf_model
    with torch.device("meta"):
        text_model = AutoModelForCausalLM.from_config(hf_model.config.text_config)
    text_model.model = hf_model.model.language_model
    text_model.lm_head = hf_model.lm_head
    for name in filter(partial(hasattr, hf_model), ("generation_config", "peft_config", "is_quantized")):
        setattr(text_model, name, getattr(hf_model, name))
    return text_model


def free_unreferenced_models() -> None:
    """Free the memory of unreferenced models, which stays allocated until garbage collection."""
    gc.collect()
    torch.cuda.empty_cache()


def _load_full_config(checkpoint: Checkpoint) -> Any:
    name, revision = checkpoint
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        raise ValueError(f"The directory {name} has no config.json. Pass the directory that save_pretrained wrote.")
    try:
        return AutoConfig.from_pretrained(name, revision=revision)
    except OSError as error:
        if isinstance(error.__cause__, GatedRepoError):
            hint = f"It is gated: accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        else:
            name_format = "owner/model" if revision is None else "owner/model, and the revision"
            hint = (
                "It is not a local directory, and the download from the hub failed. Check the spelling "
                f"({name_format}) and the connection. For a private or gated model, run `hf auth login`."
            )
        raise ValueError(f"Cannot load the model {str(checkpoint)!r}. {hint}") from error


def _get_auto_model_class(config: Any) -> Any:
    return AutoModelForImageTextToText if config.model_type in MULTIMODAL_MODEL_TYPES else AutoModelForCausalLM


def _transpose_conv1d_storage(hf_model: Any) -> None:
    """Give GPT-2's Conv1D weights column-major strides, in which wide matrices multiply about 12% faster.

    Their shapes do not change.
    """
    for module in hf_model.modules():
        if type(module).__name__ == "Conv1D":
            module.weight.data = module.weight.T.contiguous().T
