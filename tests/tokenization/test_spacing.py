"""Detection of the leading space of each answer and foil, and scoring of multi-token answers."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import decoders, models, pre_tokenizers, trainers

import interact
from interact import Design
from interact.tokenization.encoding import encode_replicate
from interact.tokenization.tokenizer import Tokenizer

SENTENCE = "The {who} knew the {what}"
SENTENCE_FACTORS = {"who": ["man", "girl", "judge"], "what": ["answer", "story"]}


@pytest.fixture(scope="module")
def gpt2(load_pretrained):
    return load_pretrained("openai-community/gpt2")


@torch.no_grad()
def compute_log_prob(model, prompt, answer):
    """Sum the log-probabilities of the tokens of `answer`, in the model's own forward pass."""
    answer_tokens = model.tokenizer.encode(answer, add_special_tokens=False)
    tokens = torch.cat([model.to_tokens(prompt)[0], torch.tensor(answer_tokens)])
    log_probs = model(tokens[None])[0, -len(answer_tokens) - 1 : -1].log_softmax(1)
    return log_probs[range(len(answer_tokens)), answer_tokens].sum().item()


def test_logit_diff_of_word_and_period_is_antisymmetric(gpt2):
    for answer, foil, expected in [(" was", ".", -1.0), (".", " was", 1.0)]:
        design = Design(SENTENCE, SENTENCE_FACTORS, answer=[answer.strip()], foil=[foil.strip()])
        study = interact.Study(gpt2, design, progress=False)
        assert set(zip(study.prompts().answer_token, study.prompts().foil_token, strict=True)) == {(answer, foil)}
        scores = study.accuracy(per_prompt=True)
        assert scores.logit_diff.mean() == pytest.approx(expected, abs=0.005)
        assert scores.log_prob[0] == pytest.approx(compute_log_prob(gpt2, design.prompts()[0], answer), abs=1e-3)


@pytest.mark.parametrize(
    ("template", "values", "answers", "foils"),
    [
        ("The man knew the {x}", ["story", "time"], ["'s", ",", " and"], ["\n", " line", " book", " zebra", " ("]),
        ("The past tense of {x} is {x}", ["kick", "talk"], ["ed"], ["ing", " was"]),
        ("The opposite of {x} is un", ["happy", "kind"], ["happy", "kind"], ["fair"]),
        ("The cat {x}", ["costs", "needs"], [" $5", " -3"], [" nothing", "!"]),
        ("The war lasted from 17{x} to 17", [22, 34], ["45", "99"], ["01", " years"]),
        ("The letter after {x} is", ["r", "q"], [" s"], [" r"]),
        ("The cat {x} ", ["is", "was"], [" big"], [" ."]),
        ("Hi , Tom . Yes , Ann . No , Sue . Oh , {x}", ["Bob", "Joe"], [" ."], [" ,"]),
    ],
)
def test_leading_space_is_detected_per_answer(gpt2, template, values, answers, foils):
    answer, foil = ([text.removeprefix(" ") for text in texts] for texts in (answers, foils))
    prompts = interact.Study(gpt2, Design(template, {"x": values}, answer=answer, foil=foil), progress=False).prompts()
    assert (prompts.answer_token[0], prompts.foil_token[0]) == (" | ".join(answers), " | ".join(foils))


def test_unlikely_words_keep_leading_space_on_random_model(any_model):
    words = [any_model.tokenizer.decode([token]) for token in range(tiny.VOCAB_SIZE)]
    words = [word[1:] for word in words if word[:1] == " " and word[1:].isalpha() and len(word) > 5]
    assert len(words) > 50
    design = Design("from {A} to", {"A": tiny.DAYS}, answer=words, foil=["."])
    prompts = interact.Study(any_model, design, progress=False).prompts()
    assert prompts.answer_token[0].split(" | ") == [f" {word}" for word in words]


def test_default_spacing_applies_on_untrained_model_with_large_logits(tmp_path):
    hf_model = tiny.make_hf_model(tiny.make_config("llama"))
    hf_model.lm_head.weight *= 5
    hf_model.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    model = interact.load_model(tmp_path, device="cpu")
    for word in ("is", "to", "as", "from", "the", "in"):
        design = Design("from {A} to", {"A": tiny.DAYS[:2]}, answer=[word], foil=["."])
        prompts = interact.Study(model, design, progress=False).prompts()
        assert (prompts.answer_token[0], prompts.foil_token[0]) == (f" {word}", ".")


def test_explicit_space_applies_to_every_answer(any_model):
    for space, expected in [(True, " Monday |  . | \n"), (False, "Monday | . | \n")]:
        design = Design("from {A} to", {"A": tiny.DAYS}, answer=["Monday", ".", "\n"], foil=[" May"], space=space)
        prompts = interact.Study(any_model, design, progress=False).prompts()
        assert (prompts.answer_token[0], prompts.foil_token[0]) == (expected, " May")


def test_encode_replicate_supports_mixed_spacing_with_sentencepiece():
    backend = BackendTokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(["a cat was . a dog was", "x\ny."], trainers.BpeTrainer(show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert tokenizer.tokenize(".") == ["▁."]
    design = Design("a {x}", {"x": ["cat", "dog"]}, answer=["was"], foil=["."])
    encoded = encode_replicate(design, 0, Tokenizer(tokenizer), unspaced={"."})
    assert [tokenizer.convert_ids_to_tokens(tokens) for tokens in encoded.answers.scored_tokens] == [["▁was"], ["."]]
    assert tokenizer.convert_ids_to_tokens(encoded.prompts.get_token_ids(1)) == ["▁a", "▁dog"]


def test_wrong_sums_score_zero_by_default(smollm2):
    design = Design("120 + 310 = 430\n{a} + {b} =", {"a": [137, 458], "b": [126, 249, 385]}, answer=lambda a, b: a + b)
    assert interact.Study(smollm2, design, progress=False).accuracy().top1.item() == 0
    partial_answer_study = interact.Study(smollm2, design, whole_answers=False, progress=False)
    assert partial_answer_study.accuracy().top1.item() == pytest.approx(1 / 3)


def test_whole_answers_scores_common_answer_prefix(model):
    design = Design("from {A} to", {"A": tiny.DAYS[:3]}, answer=lambda A: f"May {A} is", space=True)
    study = interact.Study(model, design, progress=False)
    scores = study.accuracy(per_prompt=True)
    expected = [compute_log_prob(model, f"from {day} to", f" May {day} is") for day in tiny.DAYS[:3]]
    np.testing.assert_allclose(scores.log_prob, expected, atol=2e-4)
    assert np.isfinite(scores.logit_diff).all()
    assert np.isfinite(study.trace(score="logit_diff", verify=0).estimate).all()
    assert study.lens("A", 1)["rank"].isna().all()
    prompts = interact.Study(model, design, whole_answers=False, progress=False).prompts()
    assert (prompts.tokens[0][-1], prompts.answer_token[0]) == (" May", " Monday")


@pytest.mark.parametrize("values", [[True, 1, False, 0], [2, 2.0, 3, 3.5]])
def test_answers_and_labels_are_distinguished_by_text(any_model, values):
    texts = list(map(str, values))
    design = Design("from {A} to", {"A": tiny.DAYS[:4]}, answer=lambda A: values[tiny.DAYS.index(A)], space=True)
    study = interact.Study(any_model, design, progress=False)
    assert [text.strip() for text in study.prompts().answer_token] == texts
    assert sorted(study.accuracy(by="answer").answer) == sorted(texts)


def test_equal_answer_values_keep_their_text_per_replicate():
    replicates = [{"kind": "bool"}, {"kind": "int"}]
    design = Design(
        "{kind} {x}", {"x": [0, 1]}, replicates=replicates, answer=lambda kind, x: x if kind == "int" else x > 0
    )
    assert [list(map(str, design.answers.format_classes(index))) for index in (0, 1)] == [["False", "True"], ["0", "1"]]
