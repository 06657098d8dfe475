"""Scores, gradients and the lens use the model's own output layer, whatever its class."""

import copy

import naive
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from trace_checks import assert_trace_is_correct

import interact
from interact import fv
from interact.engine import compute_lens_top_tokens
from interact.models.adapters.registry import get_adapter
from interact.models.hooks import attach_output_hooks

DESIGN = tiny.make_design(days=3, replicates=1, space=True)
ALL_PROMPTS = {"coincident": True, "per_prompt": True}


def add_lora(hf_model):
    config = peft.LoraConfig(r=4, target_modules=["lm_head"], init_lora_weights=False)
    return peft.get_peft_model(hf_model, config)


def add_trainable_tokens(hf_model):
    hf_model.config.tie_word_embeddings = True
    hf_model.tie_weights()
    indices = tiny.make_tokenizer().encode(" Monday Tuesday")
    peft_model = peft.get_peft_model(
        hf_model, peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=indices)
    )
    return perturb_trainable_weights(peft_model)


def add_saved_module(hf_model):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    return perturb_trainable_weights(peft.get_peft_model(hf_model, config))


def replace_with_mlp(hf_model):
    hf_model.lm_head = torch.nn.Sequential(
        torch.nn.Linear(32, 32, dtype=hf_model.dtype), torch.nn.Tanh(), hf_model.lm_head
    )
    return hf_model


def perturb_trainable_weights(peft_model):
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return peft_model


def compute_log_probs(hf_model, model):
    with torch.no_grad():
        logits = hf_model(naive.tokenize_prompts(model, DESIGN)).logits[:, -1].float()
    return naive.compute_scores(model, logits, naive.compute_cyclic_answers(DESIGN), tiny.DAYS[:3])["log_prob"]


def assert_tree_and_eager_match(model, expected, atol):
    study = interact.Study(model, DESIGN, progress=False)
    np.testing.assert_allclose(study.accuracy(**ALL_PROMPTS).log_prob, expected, atol=atol)
    with attach_output_hooks({model.blocks[0]: lambda _: None}), pytest.warns(interact.PlainPathWarning):
        np.testing.assert_allclose(study.accuracy(**ALL_PROMPTS).log_prob, expected, atol=atol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("modify", [add_lora, add_trainable_tokens, add_saved_module, replace_with_mlp])
def test_scores_and_lens_use_modified_output_layer(modify, dtype):
    hf_model = modify(tiny.make_hf_model(tiny.make_config("llama")).to(dtype)).eval()
    model = interact.load_model(hf_model, tokenizer=tiny.make_tokenizer())
    unmodified = compute_log_probs(tiny.make_hf_model(tiny.make_config("llama")), model)
    expected = compute_log_probs(hf_model, model)
    assert np.abs(expected - unmodified).max() > 1
    assert_tree_and_eager_match(model, expected, atol=1e-3 if dtype == torch.float32 else 0.25)

    float32_model = copy.deepcopy(hf_model).float()
    vectors = torch.randn(6, 32)
    with torch.no_grad():
        logits = float32_model.get_output_embeddings()(float32_model.get_decoder().norm(vectors))
        assert compute_lens_top_tokens(get_adapter(model), vectors).tolist() == logits.topk(5).indices.tolist()


def test_trace_and_generation_use_lora_output_layer():
    hf_model = add_lora(tiny.make_hf_model(tiny.make_config("llama"))).eval()
    model = interact.load_model(hf_model, tokenizer=tiny.make_tokenizer())
    assert_trace_is_correct(interact.Study(model, DESIGN, progress=False), "log_prob", edges=4, checked_row_count=1)
    token_ids = model.to_tokens("Monday to")
    expected = hf_model.generate(
        token_ids, attention_mask=torch.ones_like(token_ids), max_new_tokens=3, do_sample=False
    )
    assert fv.generate(model, "{x} to", "Monday", max_new_tokens=3) == [model.tokenizer.decode(expected[0, -3:])]


def test_half_precision_trace_uses_lora_output_layer():
    half_model = add_lora(tiny.make_hf_model(tiny.make_config("llama")).bfloat16()).eval()
    estimates = []
    for hf_model in (half_model, copy.deepcopy(half_model).float()):
        study = interact.Study(interact.load_model(hf_model, tokenizer=tiny.make_tokenizer()), DESIGN, progress=False)
        estimates.append(study.trace("AB", at=-1, verify=0).sort_values("component").estimate)
    np.testing.assert_allclose(*estimates, atol=1e-4)


def test_output_layer_replaced_after_loading_is_used(get_checkpoint, backend):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    hf_model = replace_with_mlp(tiny.make_hf_model(tiny.make_config("llama")))
    if backend == "hooked":
        model.unembed = hf_model.lm_head
    else:
        model.original_model.lm_head = hf_model.lm_head
    assert_tree_and_eager_match(model, compute_log_probs(hf_model, model), atol=1e-3)


def test_quantised_output_layer_is_used(tmp_path):
    pytest.importorskip("bitsandbytes")
    overrides = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
    checkpoint = tiny.save_checkpoint(tmp_path, transformers.LlamaConfig(**tiny.GQA_OPTIONS | overrides))
    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=[])
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, quantization_config=quantisation, device_map="cpu"
    )
    assert hf_model.lm_head.weight.dtype == torch.uint8
    model = interact.load_model(hf_model)
    assert_tree_and_eager_match(model, compute_log_probs(hf_model, model), atol=0.05)
