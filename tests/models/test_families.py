"""Each row of the table of families in docs/models.md, and the other inputs that `load_model` accepts."""

import warnings

import naive
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from engine_checks import assert_tree_backend_matches_hooks, make_mixed_prompts
from family_table import FAMILY_ROWS, make_quantisation_studies, make_small_study
from trace_checks import assert_trace_is_correct

import interact
from interact.cli import main
from interact.engine.eager.prefix_cached import PrefixCachedBackend
from interact.engine.tree import backend as tree_backend
from interact.kernels import cpu
from interact.models.adapters.registry import get_adapter

TOKEN_IDS = torch.randint(1, tiny.VOCAB_SIZE, (2, 20), generator=torch.Generator().manual_seed(0))


def assert_shares_match_naive(study, hf_model, by):
    expected = naive.compute_shares(
        hf_model, naive.tokenize_prompts(study.model, study.design), (3, 3, 3), 2, (0, 1), by == "neuron"
    )
    actual = study.attribute("AB", 2, by=by).set_index("component").share.to_dict()
    assert actual == pytest.approx(expected, abs=2e-4)


def assert_same_logits(model, hf_model):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKEN_IDS), hf_model(TOKEN_IDS).logits, atol=1e-3, rtol=0)


def test_family_table_lists_every_test_config():
    assert set(FAMILY_ROWS) == {*tiny.CONFIGS, *tiny.EXTRA_CONFIGS} - {"gemma3-multimodal"}


@pytest.mark.parametrize("name", FAMILY_ROWS)
def test_load_model_returns_documented_class(get_checkpoint, name):
    model_class = FAMILY_ROWS[name][0]
    if model_class == "bridge of 4 only" and tiny.HAS_HOOKED:
        with pytest.raises(ValueError, match=r"differ from those of transformers.*upgrade transformer-lens"):
            interact.load_model(get_checkpoint(name), device="cpu")
        return
    model = interact.load_model(get_checkpoint(name), device="cpu")
    assert (type(model).__name__ == "HookedTransformer") == (model_class == "hooked" and tiny.HAS_HOOKED)
    if name in tiny.CONFIGS:  # the tests of the engine, the trace and attribution cover these
        assert FAMILY_ROWS[name][1:] == ["fast", "yes", "yes"]


@pytest.mark.parametrize("name", tiny.EXTRA_CONFIGS)
def test_family_supports_documented_features(get_checkpoint, name):
    model_class, execution_path, head_support, neuron_support = FAMILY_ROWS[name]
    if model_class == "bridge of 4 only" and tiny.HAS_HOOKED:
        pytest.skip("needs TransformerLens 4")
    model = interact.load_model(get_checkpoint(name), device="cpu")
    hf_model = tiny.make_hf_model(tiny.make_config(name))
    assert_same_logits(model, hf_model)
    study = make_small_study(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_tree_backend_matches_hooks(model, make_mixed_prompts(count=3))
    assert any(warning.category is interact.PlainPathWarning for warning in caught) == (execution_path == "plain")
    for by, support in [("head", head_support), ("neuron", neuron_support)]:
        if support == "yes":
            assert_shares_match_naive(study, hf_model, by)
        else:
            with pytest.raises(ValueError, match=r"Mixtures of experts|no heads"):
                study.attribute("AB", 2, by=by)
    if head_support == "yes":
        assert_trace_is_correct(study, "log_prob", edges=4, checked_row_count=1)
        pattern = study.activations(components="L1.H1", at=-1, to=-1)
        token_ids = naive.tokenize_prompts(model, study.design)
        expected = hf_model(token_ids, output_attentions=True).attentions[1][:, 1, -1, -1]
        torch.testing.assert_close(pattern.flatten(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "reason"), [("qwen3.5", "recurrent state"), ("bloom", "alibi")])
def test_eager_fallback_warns_with_reason_and_caches_prefix(get_checkpoint, name, reason, monkeypatch):
    model = interact.load_model(get_checkpoint(name), device="cpu")
    study = make_small_study(model)
    with pytest.warns(interact.PlainPathWarning, match=reason):
        study.accuracy()
    input_shapes = []
    original_run = type(get_adapter(model)).run_with_kv_cache
    monkeypatch.setattr(
        type(get_adapter(model)),
        "run_with_kv_cache",
        lambda *args: input_shapes.append(args[1].shape) or original_run(*args),
    )
    actual = study.ablate("AB", 0, at=["B", -1], per_prompt=True)
    prompt = study.prompts().iloc[0]
    suffix_lengths = {length for row_count, length in input_shapes if row_count > 1}
    assert suffix_lengths == {len(prompt.tokens) - prompt.position_names.index("A")}
    monkeypatch.setattr(PrefixCachedBackend, "_get_cached_prefix_length", lambda *_: 0)
    uncached = make_small_study(model).ablate("AB", 0, at=["B", -1], per_prompt=True)
    np.testing.assert_allclose(actual.log_prob, uncached.log_prob, atol=1e-4)


@pytest.mark.parametrize("name", ["mixtral", "gptj", "granite", "olmo2"])
def test_half_precision_uses_tree_backend(get_checkpoint, name):
    study = make_small_study(interact.load_model(get_checkpoint(name), device="cpu", dtype="bfloat16"))
    assert study.attribute("AB", 2).share.sum() == pytest.approx(1, abs=1e-3)


def test_split_qkv_input_uses_tree_backend(get_checkpoint, backend):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    model.set_use_split_qkv_input(True)
    assert_tree_backend_matches_hooks(model, make_mixed_prompts(count=3))


def make_lora_model():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(tiny.make_hf_model(tiny.make_config("llama")), config)


def test_load_model_accepts_peft_adapter_directory(get_checkpoint, tmp_path):
    peft_model = make_lora_model()
    peft_model.peft_config["default"].base_model_name_or_path = get_checkpoint("llama")
    peft_model.save_pretrained(tmp_path, save_embedding_layers=False)
    model = interact.load_model(tmp_path, device="cpu")
    merged = peft_model.merge_and_unload()
    assert_same_logits(model, merged)
    assert_shares_match_naive(make_small_study(model), merged, "head")
    assert_trace_is_correct(make_small_study(model), "log_prob", edges=4, checked_row_count=1)


@pytest.mark.parametrize("make_model", [make_lora_model, lambda: tiny.make_hf_model(tiny.make_config("gpt2")).train()])
def test_load_model_does_not_mutate_model_and_keeps_added_tokens(make_model):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["my own word"])
    user_model = make_model().requires_grad_(True)
    initial_state = list(user_model.state_dict()), user_model.training
    model = interact.load_model(user_model, tokenizer=tokenizer)
    assert (list(user_model.state_dict()), user_model.training) == initial_state
    assert all(parameter.requires_grad for parameter in user_model.parameters())
    assert_same_logits(model, make_model().eval())
    assert model.to_tokens("my own word").tolist() == [[0, len(tokenizer) - 1]]
    with pytest.raises(ValueError, match="Pass tokenizer="):
        interact.load_model(make_model())


def test_load_model_keeps_or_rejects_peft_adapter():
    def make_peft_model(name, **options):
        config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", **options)
        return peft.get_peft_model(tiny.make_hf_model(tiny.make_config(name)), config)

    model = interact.load_model(make_peft_model("gemma3-multimodal"), tokenizer=tiny.make_tokenizer())
    assert any("lora" in name for name, _ in model.original_model.named_parameters())
    with pytest.raises(ValueError, match="needs invocation tokens"):
        interact.load_model(make_peft_model("llama", alora_invocation_tokens=[5]), tokenizer=tiny.make_tokenizer())


@pytest.fixture
def linear_4bit_class(monkeypatch):
    """Return bitsandbytes' Linear4bit without its AVX-512 BF16 kernel, which makes the results depend on the CPU."""
    modules = pytest.importorskip("bitsandbytes.nn.modules")
    monkeypatch.setattr(modules, "has_avx512bf16", lambda: False)
    return modules.Linear4bit


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.usefixtures("linear_4bit_class")
@pytest.mark.parametrize(("bits", "rtol"), [(4, 1e-3), (8, 0.25)])
def test_quantised_ablation_trace_and_attribution_match_dequantised_model(tmp_path, monkeypatch, bits, rtol):
    if bits == 8:
        # This kernel also rounds its inputs, which puts the unexplained share close to the limit of `attribute`.
        # test_precision.py tests that limit on a term that is far beyond it.
        monkeypatch.setattr("interact.study.circuits.attribution.MAX_UNEXPLAINED_SHARE", 0.01)
    results = []
    for study in make_quantisation_studies(tmp_path, bits, device_map="cpu"):
        ablation = study.ablate("C", 1, per_prompt=True)
        estimates = study.trace("C", at=-1, verify=0).sort_values("component").estimate
        shares = study.attribute("C", 2).sort_values("component").share
        results.append((ablation.log_prob, ablation.log_prob - ablation.baseline_log_prob, estimates, shares))
    (log_probs, *actual_effects), (expected_log_probs, *expected_effects) = results
    assert log_probs.mean() == pytest.approx(expected_log_probs.mean(), abs=0.05)
    for actual, expected in zip(actual_effects, expected_effects, strict=True):
        assert np.linalg.norm(actual.to_numpy() - expected.to_numpy()) < rtol * np.linalg.norm(expected)
        assert np.corrcoef(actual, expected)[0, 1] > 0.99


class DropGradient(torch.autograd.Function):
    """Returns `output` with no gradient for `inputs`, like a custom operator that has no autograd kernel."""

    @staticmethod
    def forward(ctx, inputs, output):
        return output.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None, None


def test_trace_rejects_quantised_kernel_without_gradient(tmp_path, monkeypatch, linear_4bit_class):
    original_forward = linear_4bit_class.forward
    monkeypatch.setattr(
        linear_4bit_class, "forward", lambda module, x: DropGradient.apply(x, original_forward(module, x.detach()))
    )
    study, _ = make_quantisation_studies(tmp_path, 4, device_map="cpu")
    with pytest.raises(interact.UnsupportedError, match=r"has no gradient.*without quantisation"):
        study.trace("C", at=-1, verify=0)


def test_load_model_drops_mistral_3_vision_tower(tmp_path):
    text_config = tiny.make_config("mistral")
    config = transformers.Mistral3Config(
        text_config=text_config, vision_config=tiny.VISION_OPTIONS | {"model_type": "pixtral"}
    )
    hf_model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    hf_model.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    model = interact.load_model(tmp_path, device="cpu")
    assert_same_logits(model, hf_model)
    assert_tree_backend_matches_hooks(model, make_mixed_prompts(count=3))


def test_load_model_avoids_mistral_common_tokenizer(get_checkpoint, monkeypatch):
    checkpoint = get_checkpoint("mistral")
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda *_, **__: type("MistralCommonBackend", (), dict.fromkeys(["bos_token", "eos_token"], "<s>"))(),
    )
    assert interact.load_model(checkpoint, device="cpu").to_tokens(" Monday").shape == (1, 2)


def test_results_match_without_onednn_and_cudnn(any_model, monkeypatch):
    def raise_kernel_error(*_):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        raise RuntimeError("could not create a primitive")

    expected = make_small_study(any_model).ablate("AB").log_prob
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", raise_kernel_error)
    monkeypatch.setattr(cpu, "has_onednn", cpu.has_onednn.__wrapped__)
    np.testing.assert_allclose(make_small_study(any_model).ablate("AB").log_prob, expected, atol=1e-4)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_onednn_and_blas_give_same_trace(get_checkpoint, monkeypatch, dtype):
    model = interact.load_model(get_checkpoint("llama"), device="cpu", dtype=dtype)
    monkeypatch.setattr(cpu, "MIN_BLAS_ROW_COUNT", 1)
    estimates = []
    for capability in ("AVX512", "AVX2"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda capability=capability: capability)
        estimates.append(make_small_study(model).trace("AB", at=-1, verify=0).sort_values("component").estimate)
    np.testing.assert_allclose(*estimates, atol=1e-4)


def test_cli_check_fails_if_backends_differ(get_checkpoint, monkeypatch, capsys):
    original_gradients = tree_backend.TreeBackwardPass.compute_gradients

    def double_gradients(self):
        for gradients_by_site in original_gradients(self):
            yield {
                site: gradient._replace(sums=type(gradient.sums)(2 * gradient.sums.select_all_rows()))
                for site, gradient in gradients_by_site.items()
            }

    monkeypatch.setattr(tree_backend.TreeBackwardPass, "compute_gradients", double_gradients)
    with pytest.raises(SystemExit, match="The two paths differ"):
        main(["--check", "--model", get_checkpoint("llama"), "--device", "cpu"])
    output = capsys.readouterr().out
    assert "trace: DIFFERS" in output and output.count("agrees") == 4
