"""Serialisation of a vector to safetensors, with the metadata that another program needs to steer with it."""

import datetime
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from interact.engine import Engine
from interact.fv.extraction.methods import create_method
from interact.fv.extraction.vectors import Layers, validate_steering_vectors, validate_vector_model
from interact.fv.provenance import ModelIdentity
from interact.fv.tasks.prompts import PromptBuilder
from interact.fv.tasks.task import validate_template
from interact.models.adapters.base import Model
from interact.models.adapters.registry import get_adapter
from interact.validation import validate_arguments, validate_path

GENERATE_ARGUMENTS = ("template", "layer", "alpha", "method", "chat", "prepend_bos")


@validate_arguments
def save_vector(
    file: str | os.PathLike[str],
    model: Model,
    template: str,
    *,
    vector: Tensor | ArrayLike,
    layer: Layers,
    alpha: float = 1.0,
    method: str = "mean",
    chat: bool = False,
    chat_date: datetime.date | str | None = None,
    prepend_bos: bool | None = None,
    vector_model: ModelIdentity | None = None,
    allow_other_model: bool = False,
) -> None:
    """Write a vector and its steering settings to a safetensors file.

    The tensor "vector" has one row per layer, and the metadata values are JSON.

    Args:
        file: The output path. It may replace only a saved vector.
        model, template, vector, layer, alpha, method: As for `generate`.
        chat, chat_date, prepend_bos, vector_model, allow_other_model: As for `generate`.
    """
    output_path = validate_output_path(file)
    validate_template(template)
    create_method(get_adapter(model), method, alpha=alpha)
    engine = Engine(model)
    with engine.open_session():
        adapter = get_adapter(model)
        identity = ModelIdentity.from_model(adapter, engine.fingerprint)
    validate_vector_model(vector_model, identity, allow_other_model)
    layers, vectors = validate_steering_vectors(adapter, vector, layer)
    tokenizer = PromptBuilder(model, chat, prepend_bos, chat_date).tokenizer
    has_bos = tokenizer.prepend_bos
    settings = {
        "model": identity.name,
        "processed": identity.is_processed,
        "dtype": identity.dtype,
        "probe": identity.probe,
        "template": template,
        "layer": layers,
        "alpha": alpha,
        "method": method,
        "chat": chat,
        "chat_date": tokenizer.chat_date.isoformat() if chat else None,
        "prepend_bos": has_bos,
        "bos_token_id": model.to_tokens("a", prepend_bos=True)[0, 0].item() if has_bos else None,
    }
    metadata = {name: json.dumps(value) for name, value in settings.items()}
    output_path.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted write must not destroy the earlier vector.
    with tempfile.TemporaryDirectory(dir=output_path.parent, prefix=".") as directory:
        temporary_path = Path(directory, "vector")
        temporary_path.write_bytes(save({"vector": vectors.cpu().contiguous()}, metadata))
        temporary_path.replace(output_path)


def validate_output_path(file: Any) -> Path:
    """Return `file` as a path. Raise `FileExistsError` if it contains anything but a saved vector."""
    output_path = validate_path("file", file)
    if output_path.is_dir() or (
        output_path.exists() and output_path.stat().st_size and not _is_vector_file(output_path)
    ):
        raise FileExistsError(f"{file} exists, and save_vector did not write it. Move it, or choose another file.")
    return output_path


@validate_arguments
def load_vector(file: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a saved vector and its steering settings.

    Args:
        file: A file that `save_vector` or `Study.save` wrote.

    Returns:
        Keyword arguments for `generate`, as in `generate(model, inputs=["hot"], **load_vector(file))`.
    """
    try:
        with safe_open(validate_path("file", file), "pt") as reader:
            metadata = reader.metadata() or {}
            required = {name: json.loads(metadata[name]) for name in (*GENERATE_ARGUMENTS, "model", "processed")}
            chat_date, dtype, probe = (json.loads(metadata.get(key, "null")) for key in ("chat_date", "dtype", "probe"))
            vector = reader.get_tensor("vector")
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{file} is not a vector that save_vector wrote ({type(error).__name__}: {error}).") from None
    identity = ModelIdentity(required.pop("model"), required.pop("processed"), dtype, probe and tuple(probe))
    return required | {"chat_date": chat_date, "vector": vector, "vector_model": identity}


def _is_vector_file(file: Path) -> bool:
    try:
        with safe_open(file, "pt") as reader:
            return reader.keys() == ["vector"] and set(GENERATE_ARGUMENTS) <= set(reader.metadata() or {})
    except SafetensorError:
        return False
