"""The table of model families in docs/models.md, and studies for testing its rows."""

import re
from functools import partial
from pathlib import Path

import pytest
import tiny
import transformers

import interact

MODELS_PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
FAMILY_ROWS = {name: columns.split(" | ") for name, columns in re.findall(r"\| `([\w.-]+)` \| (.*) \|", MODELS_PAGE)}


def make_small_study(model, **options):
    return interact.Study(model, tiny.make_design(days=3, replicates=1, space=True), progress=False, **options)


def make_quantisation_studies(directory, bits, **options):
    """Return a study of a model that is quantised to `bits` bits, and a study of its dequantised copy."""
    pytest.importorskip("bitsandbytes")
    overrides = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
    checkpoint = tiny.save_checkpoint(directory, transformers.LlamaConfig(**tiny.GQA_OPTIONS | overrides))
    options["quantization_config"] = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    load_hf_model = partial(transformers.AutoModelForCausalLM.from_pretrained, checkpoint, **options)
    return [
        make_small_study(interact.load_model(hf_model)) for hf_model in (load_hf_model(), load_hf_model().dequantize())
    ]
