"""Extraction of one function vector, and steered generation with it."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from interact.design.values import convert_value
from interact.engine import Edit, Engine, GreedyDecoding, Intervention
from interact.fv.extraction.heads import HeadPrompts
from interact.fv.extraction.methods import ExtractionPrompts, create_method
from interact.fv.provenance import ModelIdentity
from interact.fv.tasks.prompts import PromptBuilder
from interact.fv.tasks.task import TaskValue
from interact.models.adapters.base import Adapter, Model
from interact.models.adapters.registry import get_adapter
from interact.models.precision import require_finite
from interact.runtime.calls import Runner
from interact.validation import ensure_list, resolve_layers, validate_arguments, validate_minimum

type Layers = int | Iterable[int]


@validate_arguments
def extract(
    model: Model,
    template: str,
    demos: Iterable[Sequence[TaskValue]] | Mapping[Any, TaskValue],
    queries: TaskValue | Iterable[TaskValue],
    *,
    method: str = "mean",
    top_heads: int | None = None,
    seed: int = 0,
    chat: bool = False,
    chat_date: datetime.date | str | None = None,
    prepend_bos: bool | None = None,
) -> Float[Tensor, "layer d_model"]:
    """Extract a task's function vector at each layer.

    Args:
        model: A HookedTransformer or a TransformerBridge.
        template: A prompt whose only slot is `{x}`.
        demos: (input, output) pairs, or a mapping. Each is formatted as the filled template, a space and the output.
        queries: The inputs that follow the demonstrations.
        method: "mean" is the mean last-token residual of the few-shot queries, minus that of the zero-shot queries.
            "state" is the few-shot mean alone, and one dummy query suffices. "heads" is the sum of the mean outputs of
            the heads with the largest effect, in ten-shot prompts.
        top_heads: The number of heads that "heads" sums. By default one in 45.
        seed: The seed with which "heads" samples its demonstrations.
        chat: Wrap each prompt in the tokenizer's chat template, as one user turn.
        chat_date: The date that the chat template prints, if it prints one. By default "2024-07-26".
        prepend_bos: As for `interact.Study`.

    Returns:
        The vector at each layer, on the model's device.
    """
    extraction_method = create_method(get_adapter(model), method, top_heads)
    builder = PromptBuilder(model, chat, prepend_bos, chat_date)
    query_texts = _validate_texts("queries", queries)
    pairs = _validate_demos(demos)
    pool = {x: [y for demo_input, y in pairs if demo_input == x] for x, _ in pairs}
    prompts = ExtractionPrompts(
        HeadPrompts("this task", builder, {"": template}, {"": pool}, seed, query_texts),
        {"": builder.build_prompts(template, query_texts, pairs)},
        {"": builder.build_prompts(template, query_texts)},
    )
    with Runner(model, None, None, None, progress=False).open_call({}, {}, [[prompts.few_shot[""]]]) as call:
        (vectors,) = extraction_method.extract_vectors(call, [prompts])
        return vectors[""].values.to(call.adapter.device)


@validate_arguments
def generate(
    model: Model,
    template: str,
    inputs: TaskValue | Iterable[TaskValue],
    *,
    vector: Tensor | ArrayLike | None = None,
    layer: Layers | None = None,
    alpha: float = 1.0,
    method: str = "mean",
    max_new_tokens: int = 5,
    chat: bool = False,
    chat_date: datetime.date | str | None = None,
    prepend_bos: bool | None = None,
    vector_model: ModelIdentity | None = None,
    allow_other_model: bool = False,
) -> list[str]:
    """Decode greedily, with `alpha` × `vector` added after `layer` at the last prompt token and every new token.

    Args:
        model: A HookedTransformer or a TransformerBridge.
        template: A prompt whose only slot is `{x}`.
        inputs: The values of `{x}`.
        vector: One vector for all layers, or one row for each. Omit it and `layer` to generate without steering.
        layer: The layer or layers to steer.
        alpha: The steering coefficient.
        method: The method that extracted `vector`. With "state", it overwrites the last prompt token's residual
            instead, and `alpha` is not supported.
        max_new_tokens: The maximum length of a continuation.
        chat, chat_date, prepend_bos: As for `extract`.
        vector_model: The model that the vector was saved for, which `load_vector` supplies.
        allow_other_model: Do not raise `ValueError` if `model` differs from `vector_model`.

    Returns:
        The continuation of each input, without its stop token.
    """
    engine = Engine(model)
    extraction_method = create_method(get_adapter(model), method, alpha=alpha)
    builder = PromptBuilder(model, chat, prepend_bos, chat_date)
    prompts = builder.build_prompts(template, _validate_texts("inputs", inputs))
    stop_tokens = builder.tokenizer.stop_tokens
    readout = GreedyDecoding(
        validate_minimum("max_new_tokens", max_new_tokens, 1), lambda _, tokens: tokens[-1] in stop_tokens
    )
    with engine.open_session():
        edits: tuple[Edit, ...] = ()
        if vector is not None or layer is not None:
            adapter = get_adapter(model)
            validate_vector_model(
                vector_model, ModelIdentity.from_model(adapter, engine.fingerprint), allow_other_model
            )
            layers, vectors = validate_steering_vectors(adapter, vector, layer)
            edits = tuple(map(extraction_method.build_edit, layers, alpha * vectors[:, None], strict=True))
        (generated,) = engine.run_interventions(prompts, [Intervention(np.arange(len(prompts)), edits)], readout)
    return list(map(builder.tokenizer.decode_continuation, generated.to_sequences()))


def validate_vector_model(vector_model: Any, current: ModelIdentity, allow_other_model: bool) -> None:
    """Raise `ValueError` if `vector_model` differs from the `current` model, unless `allow_other_model` is set."""
    if vector_model is None or allow_other_model:
        return
    if not isinstance(vector_model, ModelIdentity):
        raise ValueError(f"vector_model must come from load_vector, and is a {type(vector_model).__name__}.")
    if mismatch := vector_model.find_mismatch(current):
        raise ValueError(
            f"The vector was saved for {vector_model.name}, and this model {mismatch}. Load that model, extract "
            "the vector again, or pass allow_other_model=True."
        )


def validate_steering_vectors(
    adapter: Adapter, vector: Any, layer: Any
) -> tuple[list[int], Float[Tensor, "layer d_model"]]:
    """Return `layer` as a list in the caller's order, and `vector` as one float32 row for each layer."""
    layers = [] if layer is None else ensure_list(layer)
    shape = tuple(np.shape(vector))
    if not layers or shape not in [(adapter.d_model,), (len(layers), adapter.d_model)]:
        raise ValueError(
            f"Steering requires layer, and a vector of shape [{adapter.d_model}] or [layers, {adapter.d_model}], as in "
            f"vector=vectors[9], layer=9 or vector=vectors[[8, 9]], layer=[8, 9]. Got shape {shape} and layer={layer}."
        )
    if len(resolve_layers(layers, adapter.n_layers)) < len(layers):
        raise ValueError(f"layer={layer} lists a layer twice. Sum its vectors, and list it once.")
    values = vector if isinstance(vector, Tensor) else torch.tensor(np.array(vector, dtype=np.float32))
    values = values.detach().to(adapter.device, torch.float32)
    require_finite(values, "The vector's values")
    return layers, values.expand(len(layers), -1)


def _validate_texts(name: str, values: Any) -> list[str]:
    if isinstance(values, set | frozenset):
        raise ValueError(f"The {name} are a set, whose order changes from run to run. Pass a list.")
    texts = [str(convert_value(value, f"One of the {name}")) for value in ensure_list(values)]
    if not texts:
        raise ValueError(f"The list of {name} is empty. Give at least one.")
    return texts


def _validate_demos(demos: Any) -> list[list[str]]:
    pairs = list(demos.items()) if isinstance(demos, Mapping) else ensure_list(demos)
    if not pairs:
        raise ValueError("demos is empty, so the vector would be zero. Give (input, output) pairs.")
    for pair in pairs:
        if len(ensure_list(pair)) != 2:
            raise ValueError(f"Each of demos must be a pair of an input and an output, not {pair!r}.")
    return [_validate_texts("demonstrations", pair) for pair in pairs]
