"""Tokenization of answers: the scored token is the one that the model would generate."""

import copy
import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers

import interact
from interact import Design, fv

NAMES = {"A": ["Mary", "Alice"], "B": ["John", "Paul"]}


@pytest.fixture(scope="module")
def gpt2():
    return interact.load_model("openai-community/gpt2", device="cpu")


def compute_log_probs(model, texts, answers):
    """Compute the log-probability of each single-token answer after its text, with a plain forward pass."""
    log_probs = []
    for text, answer in zip(texts, answers, strict=True):
        (token,) = model.tokenizer.encode(answer, add_special_tokens=False)
        with torch.no_grad():
            log_probs.append(model(text)[0, -1].log_softmax(0)[token].item())
    return log_probs


@pytest.mark.parametrize("space", [None, True, False])
def test_answer_with_leading_space_gets_no_second_space(gpt2, space):
    template = "When {A} and {B} went to the store, {B} gave a drink to"
    design = Design(template, NAMES, answer=lambda A: f" {A}", space=space)
    frame = interact.Study(gpt2, design, progress=False).accuracy(per_prompt=True)
    np.testing.assert_allclose(frame.log_prob, compute_log_probs(gpt2, design.prompts(), frame.answer), atol=1e-3)


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("The {thing} costs ${x}. Yes, the {thing} costs $", [5, 8]),
        ('{{"{thing}": "{x}"}}\n{{"{thing}": "', ["Paris", "London"]),
        ("The {thing} began in the year 17{x}, that is, in the year 17", [32, 56]),
    ],
)
def test_space_is_omitted_where_model_predicts_none(gpt2, capsys, template, values):
    design = Design(template, {"thing": ["book", "game"], "x": values}, answer=lambda x: x)
    frame = interact.Study(gpt2, design, progress=False).accuracy(per_prompt=True)
    assert "space=False" in capsys.readouterr().err
    np.testing.assert_allclose(
        frame.log_prob, compute_log_probs(gpt2, design.prompts(), frame.answer.astype(str)), atol=1e-3
    )
    spaced_design = Design(template, design.factors, answer=lambda x: x, space=True)
    assert interact.Study(gpt2, spaced_design).prompts().answer_token[0] == f" {values[0]}"


def test_leading_space_is_detected_per_replicate(gpt2):
    endings = [{"end": "costs $"}, {"end": "has the number"}]
    factors = {"thing": ["book", "game"], "x": [5, 8]}
    design = Design("Number {x}, for ${x}. The {thing} {end}", factors, answer=lambda x: x, replicates=endings)
    study = interact.Study(gpt2, design, progress=False)
    assert [study.prompts(replicate).answer_token[0] for replicate in (0, 1)] == ["5", " 5"]


def test_leading_space_differs_between_templates_with_same_suffix(gpt2):
    templates = ["Pairs: 12 {y}, 15 {y}, 16 {y}, 17", "The war lasted from the year 17{y} to the year 17"]
    design = Design(templates[0], {"y": [22, 34]}, answer=lambda y: y + 1, replicates=templates)
    study = interact.Study(gpt2, design, progress=False)
    assert [study.prompts(replicate).answer_token[0] for replicate in (0, 1)] == [" 23", "23"]


def test_text_with_bos_gets_no_second_bos(model):
    with_bos, without_bos = (
        interact.Study(model, tiny.make_design(start + "{name}, {A} {B} {C} to")) for start in ("<s>", "")
    )
    assert with_bos.prompts().token_ids.tolist() == without_bos.prompts().token_ids.tolist()
    assert fv.generate(model, "<s>{x} to", "May") == fv.generate(model, "{x} to", "May")


def test_demonstration_with_leading_space_gets_no_second_space(any_model):
    spaced_vector, unspaced_vector = (
        fv.extract(any_model, "{x} to", [("May", answer)], "July") for answer in (" June", "June")
    )
    assert torch.equal(spaced_vector, unspaced_vector)


def test_generate_stops_at_eos_token_from_generation_config(get_checkpoint, backend, tmp_path):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    (text,) = fv.generate(model, "{x} to", "May", max_new_tokens=2)
    token_ids = model.to_tokens("May to")
    first_token = model(token_ids)[0, -1].argmax()
    second_token = model(torch.cat([token_ids, first_token[None, None]], 1))[0, -1].argmax().item()
    path = tiny.save_checkpoint(tmp_path, tiny.make_config("llama"))
    transformers.GenerationConfig(eos_token_id=[0, second_token]).save_pretrained(path)
    (stopped_text,) = fv.generate(interact.load_model(path, backend=backend, device="cpu"), "{x} to", "May")
    assert stopped_text == model.tokenizer.decode([first_token]) != text


@pytest.mark.parametrize(
    "invalid_value", [None, float("nan"), pd.NA, pd.NaT, {"a": 1}, object(), b"x", np.zeros((2, 2))]
)
def test_design_rejects_invalid_value_answer_and_label_by_name(invalid_value):
    with pytest.raises(ValueError, match="A value of B is"):
        Design("{A} {B}", {"A": [1, 2], "B": [1, invalid_value]})
    with pytest.raises(ValueError, match=r"The answer for .*'A': 'Alice'"):
        Design("{A} {B}", NAMES, answer=lambda A: "x" if A == "Mary" else invalid_value)
    with pytest.raises(ValueError, match="The label for"):
        Design("{A} {B}", NAMES).compute_labels(lambda A: invalid_value)
    with pytest.raises(ValueError, match="c in replicate 0"):
        Design("{A} {B} {c}", NAMES, replicates=[{"c": invalid_value}])


def test_values_render_with_python_formatting():
    factors = {"a": torch.arange(2), "b": np.array([0.1, 0.25], dtype=np.float32), "c": [datetime.date(2020, 1, 2), 7]}
    assert Design("{a} {a:03d} {b} {b:.0%} {c} {x: 1}", factors).prompts()[0] == "0 000 0.1 10% 2020-01-02 {x: 1}"
    tenths = np.array([0.1, 0.2], dtype=np.float32)
    for values in (list(tenths), pd.Series(tenths), torch.from_numpy(tenths)):
        assert Design("{a}", {"a": values}).prompts() == ["0.1", "0.2"]
    with pytest.raises(ValueError, match=r"\{A:03d\} cannot take 'Mary'"):
        Design("{A:03d} {B}", NAMES).prompts()


def test_study_rejects_values_with_identical_tokens(any_model):
    with pytest.raises(ValueError, match=r"0\.11 and 0\.12 of b give the same tokens"):
        interact.Study(any_model, Design("{a} {b:.1f}", {"a": [1, 2], "b": [0.11, 0.12, 0.3]}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"answer": lambda B, A: A, "factors": {"a": [1, 2], "b": [3, 4]}, "template": "{a} {b}"}, "B would get a's"),
        ({"cyclic": True, "factors": {"A": ["x", "y", "z"], "B": ["x", "z", "y"]}}, "different orders"),
        ({"cyclic": "no"}, "cyclic must be True or False"),
        ({"factors": [["a", "b"], ["c", "d"]]}, "must map each name"),
    ],
)
def test_design_rejects_ambiguous_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        Design(**{"template": "{A} {B}", "factors": NAMES} | options)


def test_design_is_immutable_copyable_and_picklable():
    factors = copy.deepcopy(NAMES)
    design = Design("{A} {B} {c}", factors, answer="A", replicates=[{"c": "x"}])
    factors["A"].append("Tom")
    mutations = [
        lambda: setattr(design, "answer", "B"),
        lambda: design.factors["A"].append("Tom"),
        lambda: design.answers.classes.reverse(),
    ]
    for mutate in mutations:
        with pytest.raises(TypeError, match="cannot be changed"):
            mutate()
    for mapping, key in [(design.factors, "A"), (design.replicates[0], "c")]:
        with pytest.raises(TypeError, match="does not support item assignment"):
            mapping[key] = "y"
        with pytest.raises(AttributeError, match="update"):
            mapping.update({key: "y"})
    assert pickle.loads(pickle.dumps(design)).prompts() == copy.deepcopy(design).prompts() == design.prompts()
    assert len(design.prompts()) == 4


def test_tokenizer_call_count_is_linear_in_prompt_count(gpt2, monkeypatch):
    words = [
        word[1:] for word in gpt2.tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()
    ]
    design = Design("On {B} the word was {A}. It was", {"A": sorted(words)[:400], "B": tiny.DAYS[:2]}, answer="A")
    texts = []
    encode_raw = interact.tokenization.tokenizer.Tokenizer._encode_raw
    monkeypatch.setattr(
        "interact.tokenization.tokenizer.Tokenizer._encode_raw",
        lambda self, batch: texts.extend(batch) or encode_raw(self, batch),
    )
    interact.Study(gpt2, design)
    assert len(texts) < 4 * design.size
