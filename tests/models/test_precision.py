"""Rounding noise and overflow are never reported as results."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import interact
from interact import fv


def test_bfloat16_terms_are_within_2_percent_of_float32(smollm2, backend):
    half_model = interact.load_model("HuggingFaceTB/SmolLM2-135M", backend=backend, device="cpu", dtype="bfloat16")
    template = "Hi John, the conference is scheduled from {A} to {B}. This is the same time as from {C} to"
    design = interact.Design(template, dict.fromkeys("ABC", tiny.DAYS[:3]), cyclic=True)
    float32_study, low_precision_study = (
        interact.Study(model, design, progress=False) for model in (smollm2, half_model)
    )
    # An enclosing session fingerprints each model only once.
    with (
        float32_study._runner.engine.open_session(),
        low_precision_study._runner.engine.open_session(),
    ):
        for layer in range(30):
            expected = float32_study.terms(layer)
            for name, term in low_precision_study.terms(layer).items():
                assert (term - expected[name]).norm() < 0.02 * expected[name].norm(), (layer, name)


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")
@pytest.mark.parametrize("has_user_hook", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
def test_half_precision_terms_match_float32_with_rounded_weights(get_checkpoint, name, has_user_hook):
    half_model = interact.load_model(get_checkpoint(name), backend="bridge", device="cpu", dtype="bfloat16")
    float32_model = interact.load_model(get_checkpoint(name), backend="bridge", device="cpu")
    for weight in (
        *float32_model.parameters(),
        *(buffer for key, buffer in float32_model.named_buffers() if "embed_scale" in key),
    ):
        weight.data.copy_(weight.bfloat16())
    if has_user_hook:
        half_model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: resid)
    actual, expected = (
        interact.Study(model, tiny.make_design(days=3), progress=False).terms(2)["ABC"]
        for model in (half_model, float32_model)
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_half_precision_zero_edit_equals_baseline(get_checkpoint, backend):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu", dtype="bfloat16")
    study = interact.Study(model, tiny.make_design(days=3, replicates=1), progress=False)
    frame = study.steer("AB", deltas=1, alphas=0, coincident=True, per_prompt=True)
    np.testing.assert_allclose(frame.log_prob, frame.baseline_log_prob, atol=1e-5)


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")
@pytest.mark.parametrize("has_user_hook", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda model: interact.Study(model, tiny.make_design(answer=None)).geometry(permutations=20),
        lambda model: interact.Study(model, tiny.make_design(space=True)).accuracy(),
        lambda model: fv.Study(model, fv.load_task("plural", "{x} to"), n_test=2).iid(),
        lambda model: fv.generate(model, "{x} to", "May"),
    ],
)
def test_float16_overflow_raises(get_checkpoint, backend, call, has_user_hook):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu", dtype="float16")
    for weight in model.blocks[1].mlp.parameters():
        weight.data *= 200
    if has_user_hook:
        model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: resid)
    with pytest.raises(FloatingPointError, match="not finite"):
        call(model)


def test_non_finite_inputs_raise(study):
    with pytest.raises(FloatingPointError, match="the edit <lambda> returned"):
        study.edit(lambda activations, terms: activations / 0, 1)
    with pytest.raises(FloatingPointError):
        study.steer("AB", 0, deltas=1, alphas=1e39)
    with pytest.raises(FloatingPointError):
        interact.decompose(torch.tensor([[1.0, torch.nan], [3.0, 4.0]]), "AB")
    with pytest.raises(FloatingPointError):
        fv.generate(study.model, "{x} to", "May", vector=torch.full((32,), torch.inf), layer=0)


@pytest.fixture(scope="module")
def int8_checkpoint_and_model(tmp_path_factory):
    """Return a checkpoint and its 8-bit bridge. Small weights put ABC below the rounding error of int8 matmuls."""
    pytest.importorskip("bitsandbytes")
    config = transformers.LlamaConfig(**tiny.GQA_OPTIONS | {"initializer_range": 0.02})
    checkpoint = tiny.save_checkpoint(tmp_path_factory.mktemp("quantised"), config)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True), attn_implementation="eager"
    )
    return checkpoint, TransformerBridge.boot_transformers(checkpoint, hf_model=hf_model)


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning", "ignore:MatMul8bitLt")
def test_quantised_term_below_noise_floor_has_nan_fractions(int8_checkpoint_and_model):
    checkpoint, quantised_model = int8_checkpoint_and_model
    design = tiny.make_design(days=4, replicates=1, answer=None)
    low_precision_study, float32_study = (
        interact.Study(model, design, progress=False)
        for model in (quantised_model, interact.load_model(checkpoint, device="cpu"))
    )
    frame = low_precision_study.geometry(layers=[0, 2], permutations=5).set_index(["layer", "term"])
    for (layer, term), row in frame.iterrows():
        expected = float32_study.terms(layer)[term]
        error = (low_precision_study.terms(layer)[term] - expected).norm() / expected.norm()
        if error > 1:
            assert row[["cluster_fraction", "mode_fraction", "energy_fraction", "cluster_p"]].isna().all()
        elif error < 0.2:
            assert row.energy_fraction > 0
    assert 0 < frame.energy_fraction.isna().sum() < len(frame)
    with pytest.raises(ValueError, match="rounding noise"):
        low_precision_study.relations("ABC", 0)
    with pytest.raises(ValueError, match="quantised weights"):
        low_precision_study.attribute("ABC", 0)
