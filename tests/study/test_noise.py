"""Terms, shifts and gradients that are only rounding noise give no ratio and no ranking."""

from functools import partial

import naive
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers

import interact
from interact import Design, Study
from interact.engine import Engine, Precision
from interact.errors import UnsupportedError
from interact.study.core.noise import normalize_shifts

FRACTIONS = ["mode_fraction", "cluster_fraction", "energy_fraction"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A GPT-2 whose first layer is almost linear in the tokens, so that its ABC is under float32 rounding."""
    source = tiny.make_hf_model(tiny.make_config("gpt2"))
    source.transformer.wte.weight.mul_(1e-3)
    source.transformer.h[1].attn.c_attn.weight.mul_(3)
    directory = tmp_path_factory.mktemp("almost_linear")
    source.save_pretrained(directory)
    tiny.make_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def noisy_study(checkpoint):
    return Study(interact.load_model(checkpoint, device="cpu"), tiny.make_design(days=4, space=True), progress=False)


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")
@pytest.mark.parametrize(("dtype", "has_hook"), [("float32", False), ("float32", True), ("bfloat16", False)])
def test_geometry_is_empty_where_float64_shows_a_term_to_be_noise(checkpoint, dtype, has_hook):
    model = interact.load_model(checkpoint, device="cpu", dtype=dtype)
    if has_hook:
        model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: resid)
    design = tiny.make_design(days=4, replicates=1, space=True)
    study = Study(model, design, progress=False)
    reference = transformers.AutoModel.from_pretrained(checkpoint, dtype=getattr(torch, dtype)).double()
    with torch.no_grad():
        streams = reference(naive.tokenize_prompts(model, design), output_hidden_states=True).hidden_states[1:]
    frame = study.geometry(layers=[0, 1], coincident=True)
    errors = []
    for row in frame.itertuples():
        term = study.terms(row.layer)[row.term]
        expected = interact.decompose(streams[row.layer][:, -1].view(4, 4, 4, -1), "ABC")[row.term]
        errors.append(((term - expected).norm() / term.norm()).item())
    noise, signal = frame[np.array(errors) > 0.4], frame[np.array(errors) < 0.05]
    assert min(len(noise), len(signal)) > 0
    assert noise[FRACTIONS].isna().all(axis=None)
    assert noise.empty_reason.str.contains("rounding noise").all()
    assert (signal.energy_fraction > 0).all()
    assert (signal.empty_reason == "").all()


def test_ratios_of_noise_terms_are_empty(noisy_study):
    study = noisy_study
    for frame, column in [
        (study.norms(["AB", "ABC"], 0), "norm"),
        (study.repeatability(["A", "ABC"], 0), "repeatable_fraction"),
        (study.attention("L0.H0", ["A", "ABC"]), "energy_fraction"),
        (study.handoff("B", 0, 0).query("term in ['A', 'ABC']"), "energy_fraction"),
        (study.geometry(["A", "ABC"], components="L0.H1"), "energy_fraction"),
    ]:
        is_noise = frame.term == "ABC"
        assert frame[column][is_noise].isna().all(), column
        assert frame.empty_reason[is_noise].str.contains("rounding noise").all()
        assert frame[column][frame.term == "A"].notna().all()
    assert set(study.lens("ABC", 0).tokens) == {"[]"}
    assert "[]" not in set(study.lens("A", 0).tokens)
    assert study.projection("ABC", 0).query("term == 'ABC'").pc1.isna().all()
    for method in (study.relations, study.attribute, partial(study.knockout, k=1)):
        with pytest.raises(UnsupportedError, match="under the rounding noise at layer 0"):
            method("ABC", 0)


def test_relations_and_neurons_are_empty_only_where_the_term_is_noise(tmp_path):
    source = tiny.make_hf_model(tiny.make_config("gpt2"))
    block = source.transformer.h[0]
    block.attn.c_attn.weight[:, :8] = 0  # the query of head 0 is constant
    block.attn.c_attn.bias[:8] = 0  # and zero, so the head is a mean over the tokens and has no interaction
    block.mlp.c_fc.weight[:, 0] *= 1e-6  # neuron 0 varies by a few rounding steps around its bias
    block.mlp.c_fc.bias[0] = 1
    source.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    study = Study(interact.load_model(tmp_path, device="cpu"), tiny.make_design(days=4, replicates=1), progress=False)
    for frame, noise_component in [
        (study.relations("AB", components=["L0.H0", "L0.H1"]), "L0.H0"),
        (study.attribute("AB", 0, by="neuron").query("kind == 'neuron'"), "L0.N0"),
    ]:
        is_noise = frame.component == noise_component
        assert frame[is_noise][["cluster_fraction", "frequency"]].isna().all(axis=None)
        assert frame.cluster_fraction.notna().tolist() == (~is_noise).tolist()
        assert (frame.empty_reason != "").tolist() == is_noise.tolist()


def test_terms_above_float32_rounding_skip_perturbed_run(any_model, monkeypatch):
    read = Engine.read_activations
    precisions = set()

    def record_precision(engine, prompts, sites, edits=(), precision=Precision.FLOAT32):
        precisions.add(precision)
        return read(engine, prompts, sites, edits, precision)

    monkeypatch.setattr(Engine, "read_activations", record_precision)
    frame = Study(any_model, tiny.make_design(days=4), progress=False).geometry(at=["A", -1])
    assert precisions == {Precision.FLOAT32}
    assert frame.query("at == 'A' and term == 'AB'").energy_fraction.eq(0).all()


def test_shifts_within_rounding_are_not_normalized():
    frame = pd.DataFrame({"alpha": [0, 0, 1e-6, 1e-6, 1, 1], "median_delta_m3": [0, 0, 1e-6, -2e-6, 1, -2]})
    columns = normalize_shifts(frame, tolerance=1e-4)
    np.testing.assert_allclose(columns["normalized_delta_m3"], [0, 0, np.nan, np.nan, 0.5, -1])
    assert columns["empty_reason"].astype(bool).tolist() == [False, False, True, True, False, False]


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")
@pytest.mark.parametrize(("dtype", "has_hook"), [("float32", False), ("float32", True), ("bfloat16", False)])
def test_trace_rejects_metric_at_its_minimum(get_checkpoint, dtype, has_hook):
    model = interact.load_model(get_checkpoint("llama"), device="cpu", dtype=dtype)
    if has_hook:
        model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: resid)
    design = Design(" from {A} to", {"A": tiny.DAYS}, answer="A", space=True)
    reference = naive.compute_logits(model, design).float().log_softmax(-1)

    def make_divergence(compute_divergence, offset):
        def compute_metric(logits, A):
            indices = [(tiny.DAYS.index(day) + offset) % len(tiny.DAYS) for day in A]
            return compute_divergence(reference[indices], logits.log_softmax(-1)).sum(-1)

        return compute_metric

    def compute_kl(expected, actual):
        return expected.exp() * (expected - actual)

    metrics = {
        "kl": make_divergence(compute_kl, 0),
        "variation": make_divergence(lambda expected, actual: (expected.exp() - actual.exp()).abs(), 0),
        "constant": lambda logits: 0 * logits[:, 0],
        "small_kl_to_next": make_divergence(lambda *arguments: 1e-6 * compute_kl(*arguments), 1),
    }
    study = Study(model, design, metrics=metrics, progress=False)
    for score in ("kl", "variation", "constant"):
        with pytest.raises(UnsupportedError, match=f"'{score}' has no gradient at the unedited run"):
            study.circuit(2, score=score)
    assert study.trace(score="small_kl_to_next", verify=0).estimate.abs().max() > 1e-8


def test_trace_rejects_saturated_log_prob(get_checkpoint):
    source = transformers.AutoModelForCausalLM.from_pretrained(get_checkpoint("gptj"))
    source.lm_head.bias.data[tiny.make_tokenizer().encode(" May", add_special_tokens=False)] += 30
    directory = f"{get_checkpoint('gptj')}_saturated"
    source.save_pretrained(directory)
    tiny.make_tokenizer().save_pretrained(directory)
    design = Design(" from {A} to", {"A": tiny.DAYS}, answer=["May"], foil=["June"], space=True)
    study = Study(interact.load_model(directory, device="cpu"), design, progress=False)
    with pytest.raises(UnsupportedError, match="saturated"):
        study.trace(score="log_prob")
    assert study.trace(verify=0).estimate.abs().max() > 1e-3
