"""A change to the model invalidates all cached and stored results."""

import contextlib
import types

import naive
import numpy as np
import pandas as pd
import peft
import pytest
import tiny
import torch
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
from transformer_lens.model_bridge import TransformerBridge

import interact
from interact.errors import PlainPathWarning
from interact.models.adapters.registry import get_adapter
from interact.models.fingerprint import compute_fingerprint

ALL_PROMPTS = {"coincident": True, "per_prompt": True}


def make_study(model, store=None):
    return interact.Study(model, tiny.make_design(days=3, replicates=1), store=store, progress=False)


def assert_ablation_matches_naive(study):
    activations = naive.read_activations(study.model, study.design, 1)
    hooks = [naive.make_overwrite_hook(1, activations - naive.compute_term(activations, (0, 1)), study.design.shape)]
    frame = study.ablate("AB", 1, **ALL_PROMPTS)
    naive.assert_scores(frame, study.model, study.design, hooks)
    return frame.log_prob


def assert_change_detected(model, store, change):
    """Assert that both a study with cached results and a new study on the same `store` see the effect of `change`."""
    study = make_study(model, store)
    before = assert_ablation_matches_naive(study)
    with change() or contextlib.nullcontext():
        assert not np.allclose(assert_ablation_matches_naive(study), before, atol=1e-3)
        assert_ablation_matches_naive(make_study(model, store))


def unwrap_module(module):
    return getattr(module, "original_component", module)


def set_activation(model):
    mlp = unwrap_module(model.blocks[0].mlp)
    mlp.act_fn = torch.nn.ReLU() if isinstance(mlp.act_fn, torch.nn.Module) else torch.relu


def set_scale(model):
    attn = unwrap_module(model.blocks[1].attn)
    setattr(attn, "attn_scale" if hasattr(attn, "attn_scale") else "scaling", 1.0)


def negate_embedding_column(model):
    embedding = unwrap_module(model.embed)
    next(embedding.parameters())[:, 5].neg_()


@pytest.mark.parametrize("change", [set_activation, set_scale, negate_embedding_column])
def test_changed_attribute_or_weight_sign_invalidates_results(get_checkpoint, backend, tmp_path, change):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    assert_change_detected(model, tmp_path, lambda: change(model))


class ScaledModule(torch.nn.Module):
    """Scales a module's output by a factor in a closure, which the fingerprint's digest cannot see."""

    def __init__(self, module, factor):
        super().__init__()
        self.module = module
        self.factor = lambda: factor[0]

    def forward(self, x):
        return self.factor() * self.module(x)


def test_change_visible_only_to_probe_invalidates_results(get_checkpoint, backend, tmp_path):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    factor = [1.0]
    mlp = unwrap_module(model.blocks[0].mlp)
    mlp.act_fn = ScaledModule(torch.nn.SiLU(), factor)
    assert_change_detected(model, tmp_path, lambda: factor.__setitem__(0, 1.5))


@torch.no_grad()
def test_negating_any_row_or_column_changes_digest(model):
    weight = next(unwrap_module(model.embed).parameters())
    digests = {compute_fingerprint(get_adapter(model)).digest}
    for vector in [*weight.T, *weight[100:110]]:
        vector.neg_()
        digests.add(compute_fingerprint(get_adapter(model)).digest)
        vector.neg_()
    assert len(digests) == 1 + 32 + 10


@torch.no_grad()
def test_fingerprint_is_stable_across_use_and_reload(get_checkpoint, backend, tmp_path):
    model = interact.load_model(get_checkpoint("gemma2"), backend=backend, device="cpu")
    before = compute_fingerprint(get_adapter(model))
    model.run_with_cache("from Monday to Tuesday")
    model.generate("from Monday to", max_new_tokens=3, verbose=False)
    make_study(model).attribute("AB", 2)
    reloaded = interact.load_model(
        tiny.save_checkpoint(tmp_path, tiny.make_config("gemma2")), backend=backend, device="cpu"
    )
    for equal_model in (model, reloaded):
        after = compute_fingerprint(get_adapter(equal_model))
        assert before.matches(after.digest, after.probe)


def make_lora_bridge(get_checkpoint):
    """Return a PEFT model, and a bridge around its base model."""
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj", "down_proj"], init_lora_weights=False)
    peft_model = peft.get_peft_model(tiny.make_hf_model(tiny.make_config("llama")), config).eval().requires_grad_(False)
    return peft_model, TransformerBridge.boot_transformers(
        get_checkpoint("llama"), hf_model=peft_model.base_model.model
    )


def test_disabling_lora_adapter_invalidates_results(get_checkpoint, tmp_path):
    peft_model, model = make_lora_bridge(get_checkpoint)
    assert_change_detected(model, tmp_path, peft_model.disable_adapter)


def test_scaling_lora_adapter_invalidates_results(get_checkpoint, tmp_path):
    peft_model, model = make_lora_bridge(get_checkpoint)
    layers = [module for module in peft_model.modules() if type(module) is peft.tuners.lora.Linear]

    def zero_lora_scaling():
        for layer in layers:
            layer.scaling["default"] = 0

    assert_change_detected(model, tmp_path, zero_lora_scaling)


def test_lora_shares_match_merged_model(get_checkpoint):
    _, model = make_lora_bridge(get_checkpoint)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj", "down_proj"], init_lora_weights=False)
    merged = peft.get_peft_model(tiny.make_hf_model(tiny.make_config("llama")), config).merge_and_unload()
    study = make_study(model)
    for by in ("head", "neuron"):
        expected = naive.compute_shares(
            merged, naive.tokenize_prompts(model, study.design), (3, 3, 3), 2, (0, 1), by == "neuron"
        )
        actual = study.attribute("AB", 2, by=by).set_index("component").share.to_dict()
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("hook_name", ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post", "blocks.2.hook_mlp_out"])
def test_ablation_runs_attached_sparse_autoencoder(get_checkpoint, backend, tmp_path, hook_name):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    if backend == "hooked":
        from sae_lens import HookedSAETransformer

        base_model = model
        model = HookedSAETransformer(base_model.cfg, base_model.tokenizer)
        model.load_state_dict(base_model.state_dict())
    else:
        model = SAETransformerBridge._from_bridge(model)
    torch.manual_seed(0)
    autoencoder = StandardSAE(StandardSAEConfig(d_in=32, d_sae=64))
    autoencoder.cfg.metadata.hook_name = hook_name
    hf_model = tiny.make_hf_model(tiny.make_config("llama"))
    layer = hf_model.model.layers[int(hook_name.split(".")[1])]
    (layer.mlp if "mlp" in hook_name else layer).register_forward_hook(lambda _, inputs, output: autoencoder(output))

    with pytest.warns(PlainPathWarning, match="hooks of yours"):
        study = make_study(model, tmp_path)
        study.ablate("AB", 1)
        model.add_sae(autoencoder)
        frame = study.ablate("AB", 1, **ALL_PROMPTS)
    token_ids = naive.tokenize_prompts(model, study.design)
    with torch.no_grad():
        with naive.record_modules([hf_model.model.layers[1]], token_ids.shape) as recorded:
            hf_model(token_ids)
        activations = recorded[hf_model.model.layers[1]][1].reshape(3, 3, 3, 32).numpy()
        ablated_term = torch.tensor(
            np.broadcast_to(naive.compute_term(activations, (0, 1)), activations.shape)
        ).flatten(0, 2)
        ablated_term = torch.nn.functional.pad(ablated_term[:, None], (0, 0, token_ids.shape[1] - 1, 0))
        hf_model.model.layers[1].register_forward_hook(lambda _, inputs, output: output - ablated_term)
        expected = naive.compute_scores(
            model, hf_model(token_ids).logits[:, -1], naive.compute_cyclic_answers(study.design), tiny.DAYS[:3]
        )
    np.testing.assert_allclose(frame.log_prob, expected["log_prob"], atol=2e-4)


@contextlib.contextmanager
def use_medium_matmul_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        assert torch.get_float32_matmul_precision() == "medium"
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("setting", [lambda: torch.autocast("cpu"), torch.inference_mode, use_medium_matmul_precision])
def test_results_ignore_caller_torch_settings(get_checkpoint, backend, tmp_path, setting):
    with setting():
        model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
        study = make_study(model, tmp_path)
        frame = study.ablate("AB", 1)
    pd.testing.assert_frame_equal(frame, make_study(model).ablate("AB", 1), atol=1e-6)
    assert_ablation_matches_naive(study)
    study.knockout("AB", 1)


class LateShift(torch.nn.Module):
    """A user-defined activation function that shifts only the late positions of a prompt."""

    def __init__(self, settings):
        super().__init__()
        self.vector = torch.zeros(48)
        self.settings = settings

    def forward(self, neurons):
        neurons = torch.nn.functional.silu(neurons)
        neurons[:, self.settings.positions] += self.vector + self.settings.shift
        return neurons


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")
@pytest.mark.parametrize("positions", [slice(9, None), [10], torch.arange(14) > 9], ids=["from", "at", "mask"])
def test_change_at_late_positions_invalidates_results(get_checkpoint, backend, tmp_path, positions):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    design = tiny.make_design(days=3, replicates=1, space=True)
    if isinstance(positions, torch.Tensor):
        positions = torch.arange(naive.tokenize_prompts(model, design).shape[1]) > 9
    activation = LateShift(types.SimpleNamespace(positions=positions, shift=0))
    mlp = model.blocks[0].mlp
    unwrap_module(mlp).act_fn = activation
    study = interact.Study(model, design, store=tmp_path, progress=False)
    for change in (lambda: None, lambda: activation.vector.add_(1), lambda: setattr(activation.settings, "shift", 1)):
        change()
        naive.assert_scores(study.accuracy(coincident=True, per_prompt=True), model, design, [])


def test_changed_bos_default_or_rotary_table_invalidates_results(get_checkpoint, backend, tmp_path):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    design = tiny.make_design(days=3, replicates=1, space=True)
    study = interact.Study(model, design, store=tmp_path, progress=False)
    fv_study = interact.fv.Study(model, interact.fv.load_task("plural", "{x} to"), progress=False)
    before = fv_study.vectors()["plural"]
    changes = [lambda: None, lambda: setattr(model.cfg, "default_prepend_bos", False)]
    if backend == "hooked":
        changes.append(lambda: [block.attn.rotary_sin[9:].neg_() for block in model.blocks])
    for change in changes:
        change()
        frame = study.ablate("AB", 0, coincident=True, per_prompt=True)
        naive.assert_scores(study.accuracy(coincident=True, per_prompt=True), model, design, [])
        np.testing.assert_allclose(
            frame.baseline_log_prob, study.accuracy(None, coincident=True, per_prompt=True).log_prob, atol=1e-4
        )
    assert not torch.allclose(fv_study.vectors()["plural"], before)


def check_scores_are_current(study, hf_model):
    """Return whether the study scores `hf_model` as it is now. Otherwise assert that it asks for a reload."""
    try:
        frame = study.accuracy(**ALL_PROMPTS)
    except ValueError as error:
        assert "Load it again" in str(error) and not isinstance(error, interact.UnsupportedError)
        return False
    with torch.no_grad():
        logits = hf_model(naive.tokenize_prompts(study.model, study.design)).logits[:, -1]
    expected = naive.compute_scores(study.model, logits, naive.compute_cyclic_answers(study.design), tiny.DAYS[:3])
    np.testing.assert_allclose(frame.log_prob, expected["log_prob"], atol=2e-4)
    return True


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_source_trained_in_place_is_current_or_refused(backend, name, tmp_path):
    hf_model = tiny.make_hf_model(tiny.make_config(name)).requires_grad_(True)
    study = make_study(interact.load_model(hf_model, backend=backend, tokenizer=tiny.make_tokenizer()))
    token_ids = naive.tokenize_prompts(study.model, study.design)
    hf_model.generate(token_ids[:1], max_new_tokens=1)
    hf_model.save_pretrained(tmp_path)
    assert check_scores_are_current(study, hf_model)
    hf_model(token_ids, labels=token_ids).loss.backward()
    torch.optim.SGD(hf_model.parameters(), lr=0.05).step()
    assert check_scores_are_current(study, hf_model) or name == "gpt2"  # an untied Llama shares all its weights


def test_source_with_merged_or_disabled_adapter_is_refused():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft_model = peft.get_peft_model(tiny.make_hf_model(tiny.make_config("llama")), config).eval()
    study = make_study(interact.load_model(peft_model, tokenizer=tiny.make_tokenizer()))
    with peft_model.disable_adapter():
        assert not check_scores_are_current(study, peft_model)
    assert check_scores_are_current(study, peft_model)
    peft_model.merge_adapter()
    assert not check_scores_are_current(study, peft_model)
    assert check_scores_are_current(
        make_study(interact.load_model(peft_model, tokenizer=tiny.make_tokenizer())), peft_model
    )


def make_fused_lora_model(name, dtype=torch.float32):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=name == "gpt2")
    return peft.get_peft_model(tiny.make_hf_model(tiny.make_config(name)).to(dtype), config).eval()


@pytest.mark.parametrize("name", ["gpt2", "pythia", "phi3", "falcon"])
def test_adapter_on_fused_projection_is_applied(name):
    peft_model = make_fused_lora_model(name)
    expected_state = {key: tensor.clone() for key, tensor in peft_model.state_dict().items()}
    study = make_study(interact.load_model(peft_model, tokenizer=tiny.make_tokenizer()))
    assert check_scores_are_current(study, peft_model)
    torch.testing.assert_close(dict(peft_model.state_dict()), expected_state, rtol=0, atol=0)
    with peft_model.disable_adapter():
        assert not check_scores_are_current(study, peft_model)


def test_adapter_on_fused_projection_is_refused_in_half_precision():
    with pytest.raises(interact.UnsupportedError, match=r"c_attn.*float32"):
        interact.load_model(make_fused_lora_model("gpt2", torch.bfloat16), tokenizer=tiny.make_tokenizer())
