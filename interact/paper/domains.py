"""The paper's designs: the templates of its table 1, and three controls written from appendix E's description."""

import itertools
import math
import os
import random
import re
import tomllib
from collections import defaultdict
from importlib.resources import files
from typing import Any

from interact import notation
from interact.design.design import Design
from interact.design.templates.template import list_slot_names, render_template
from interact.models.adapters.base import Model
from interact.models.adapters.registry import get_adapter
from interact.models.loading.checkpoints import load_tokenizer, resolve_model_name
from interact.tokenization.encoding import encode_replicate
from interact.tokenization.tokenizer import Tokenizer
from interact.validation import validate_arguments, validate_choice

DOMAIN_CONFIG = tomllib.loads(files("interact.paper").joinpath("domains.toml").read_text(encoding="utf-8"))


@validate_arguments
def domain(
    name: str,
    model: Model | str | os.PathLike[str],
    replicates: int = 10,
    seed: int = 0,
    control: str | None = None,
    *,
    revision: str | None = None,
) -> Design:
    """Create one of the paper's designs, with the template and the words that suit `model`.

    Args:
        name: "months", "hours", "weekdays" or "music".
        model: A loaded model, or its hub name or directory, in which case only the tokenizer is loaded.
        replicates: The number of template variants to draw. All have the same token count, and a larger number with
            the same seed begins with the same variants.
        seed: The random seed for that draw.
        control: "non-cyclic", "off-by-1" or "list", for that control of appendix E instead of the task.
        revision: The revision of a hub name whose tokenizer is loaded, as in `load_model`.

    Returns:
        A cyclic design with the factors A, B and C.
    """
    validate_choice("domain", name, list(DOMAIN_CONFIG["domain"]))
    control_overrides = (
        {}
        if control is None
        else DOMAIN_CONFIG["control"][validate_choice("control", control, list(DOMAIN_CONFIG["control"]))]
    )
    if isinstance(model, str | os.PathLike):
        checkpoint_name = resolve_model_name(model)
        tokenizer = Tokenizer(load_tokenizer(checkpoint_name, revision))
    elif revision is not None:
        raise ValueError("revision applies to a hub name, not to a loaded model. Pass it to load_model.")
    else:
        checkpoint_name = get_adapter(model).name
        tokenizer = Tokenizer(model.tokenizer)

    task = {"answer": "C + B - A"} | DOMAIN_CONFIG["domain"][name] | _get_model_overrides(checkpoint_name, name)
    values = task["values"]
    if "values" in control_overrides:
        words = control_overrides["values"]
        values = _select_equal_width_words(words, [f"a {word}" for word in words], tokenizer)[: len(values)]
    if name == "hours" and len({len(tokens) for tokens in tokenizer.encode(f"at {hour}" for hour in values)}) > 1:
        raise ValueError(
            f"{checkpoint_name} writes 10, 11 and 12 digit by digit, so the hours differ in width. "
            "Choose another domain, or a model with one token for each hour, such as Llama 3."
        )
    task |= control_overrides
    first_cell = dict.fromkeys(notation.FACTORS, values[0])
    design = Design(
        task["template"],
        dict.fromkeys(notation.FACTORS, values),
        cyclic=True,
        answer=task["answer"],
        replicates=_sample_replicates(task["template"], first_cell, tokenizer, replicates, seed),
        space=True,
        seed=seed,
        name=control or name,
    )
    encode_replicate(design, 0, tokenizer)  # Rejects a design that cannot run before any weights load.
    return design


def _get_model_overrides(checkpoint_name: str, domain_name: str) -> dict[str, str]:
    for pattern, templates in DOMAIN_CONFIG["model"].items():
        if domain_name in templates and re.search(pattern, checkpoint_name, re.IGNORECASE):
            return {"template": templates[domain_name]}
    return {}


def _sample_replicates(
    template: str, cell: dict[str, Any], tokenizer: Tokenizer, replicate_count: int, seed: int
) -> list[dict[str, Any]]:
    """Draw the slot values of `replicate_count` replicates, from each slot's largest group of words of equal width."""
    words_by_slot = {slot: DOMAIN_CONFIG["words"][slot] for slot in list_slot_names(template) if slot not in cell}
    base_values = cell | {slot: candidates[0] for slot, candidates in words_by_slot.items()}
    for slot, candidates in words_by_slot.items():
        words_by_slot[slot] = _select_equal_width_words(
            candidates, [render_template(template, base_values | {slot: word}) for word in candidates], tokenizer
        )
    max_count = math.prod(map(len, words_by_slot.values()))
    if not 1 <= replicate_count <= max_count:
        raise ValueError(
            f"Asked for {replicate_count} replicates, but this domain has 1 to {max_count} of one length on this model."
        )
    replicates = [
        dict(zip(words_by_slot, choice, strict=True)) for choice in itertools.product(*words_by_slot.values())
    ]
    random.Random(seed).shuffle(replicates)
    return replicates[:replicate_count]


def _select_equal_width_words(words: list[Any], texts: list[str], tokenizer: Tokenizer) -> list[Any]:
    """Return the largest group of `words` whose `texts` have the same token count."""
    words_by_length = defaultdict(list)
    for word, tokens in zip(words, tokenizer.encode(texts), strict=True):
        words_by_length[len(tokens)].append(word)
    return max(words_by_length.values(), key=len)
