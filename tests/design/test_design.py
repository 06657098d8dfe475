"""Validation of a design's arguments, its encoding, and the paper's domains."""

import re

import numpy as np
import pytest
import tiny
import transformers

import interact
from interact import Design
from interact.paper.domains import DOMAIN_CONFIG
from interact.tokenization.encoding import encode_replicate
from interact.tokenization.tokenizer import Tokenizer

TWO_FACTORS = {"A": ["x", "y", "z"], "B": ["x", "y", "z"]}


@pytest.mark.parametrize(
    ("template", "factors", "options", "message"),
    [
        ("{A} {B} {name}", TWO_FACTORS, {}, "slot {name} has no value"),
        ("{A} {B} {name}", TWO_FACTORS, {"replicates": [{"name": "a"}, {}]}, "no value in replicate 1"),
        ("{A} {B}", TWO_FACTORS, {"replicates": [{"nmae": "a"}]}, "nmae, which is not in the template"),
        ("{A} {B} {B:%A}", TWO_FACTORS, {}, "has {B:%A}"),
        ("{A} {B} {B[0]}", TWO_FACTORS, {}, "Compute it with slots="),
        ("{A} alone", TWO_FACTORS, {}, "factor B is not in the template"),
        ("{A} {B}", {"A": [1, "1"], "B": [1, 2]}, {}, "repeats '1'"),
        ("{A} {B}", {"A": "xyz", "B": [1, 2]}, {}, "at least two values"),
        ("{A} {B}", {"A": {1, 2}, "B": [1, 2]}, {}, "Pass a list"),
        ("", {}, {}, "1 to 12 factors"),
        ("{A} {layer}", {"A": [1, 2], "layer": [1, 2]}, {}, "another name"),
        ("{A} {B}", {"A": [1, 2], "B": [1, 2, 3]}, {"cyclic": True}, "equally many"),
        ("{A} {B}", TWO_FACTORS, {"answer": "2B - A"}, "needs cyclic=True"),
        ("{A} {B}", TWO_FACTORS, {"cyclic": True, "answer": "A + B"}, "where the cycle starts"),
        ("{A} {B}", TWO_FACTORS, {"cyclic": True, "answer": "A * B"}, "Cannot read"),
        ("{A} {B}", TWO_FACTORS, {"cyclic": True, "answer": "__import__('os').getcwd()"}, "Cannot read"),
        ("{A} {B}", TWO_FACTORS, {"answer": lambda A, B: "same"}, "for every prompt"),
        ("{A} {B}", TWO_FACTORS, {"answer": lambda values: values}, "lambda A, B"),
        ('{"a": {"b": {A} }} {B}', TWO_FACTORS, {}, "Double every literal brace"),
        ("", dict.fromkeys("ABCDEFG", range(12)), {"order": 2}, "35,831,808 prompts"),
        ("", dict.fromkeys("ABCDEF", range(2)), {}, "Pass order="),
    ],
)
def test_design_rejects_invalid_arguments_with_cause(template, factors, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Design(template, factors, **options)


def test_template_accepts_repeated_slots_braces_and_unicode():
    design = Design('例: {"国": {国}} {B}\n{国} →', {"国": ["日本", "{B}"], "B": [1.5, "two words"]})
    assert design.prompts()[-1] == '例: {"国": {B}} two words\n{B} →'


@pytest.mark.parametrize(
    "answer", ["2B - A", "B + (B - A)", "-A + 2*B", lambda B, A: "xyz"[(2 * ord(B) - ord(A) - ord("x")) % 3]]
)
def test_answer_expression_matches_answer_function(answer):
    answers = Design("{A} {B}", TWO_FACTORS, cyclic=True, answer=answer).answers
    assert np.array(answers.classes)[answers.codes].tolist() == [list("xzy"), list("zyx"), list("yxz")]


def test_keep_mask_excludes_coincident_cells_only_if_cyclic():
    assert [Design("{A} {B}", TWO_FACTORS, cyclic=cyclic).get_keep_mask().sum() for cyclic in (True, False)] == [6, 9]


def create_tokenizers(single_digits):
    tokenizer = tiny.make_tokenizer(single_digits)
    return tokenizer, Tokenizer(tokenizer)


@pytest.mark.parametrize("ending", ["", " "])
def test_encode_replicate_appends_common_answer_prefix_to_prompt(ending):
    hf_tokenizer, tokenizer = create_tokenizers(single_digits=True)
    design = Design("{a} + {b} =" + ending, {"a": [1, 2], "b": [3, 4]}, answer=lambda a, b: a + b)
    encoded = encode_replicate(design, 0, tokenizer)
    assert hf_tokenizer.decode(encoded.prompts.get_token_ids(1)) == "1 + 4 = "
    assert list(map(hf_tokenizer.decode, encoded.answers.scored_tokens)) == ["4", "5", "6"]


def test_encode_replicate_merges_trailing_space_into_answer_token():
    hf_tokenizer, tokenizer = create_tokenizers(single_digits=False)
    encoded = encode_replicate(tiny.make_design("{name} from {A} to {B}, from {C} to ", days=3), 0, tokenizer)
    assert hf_tokenizer.decode(encoded.prompts.get_token_ids(0)).endswith("Monday to")
    assert hf_tokenizer.decode(np.ravel(encoded.answers.scored_tokens)) == " Monday Tuesday Wednesday"


def test_study_rejects_unequal_widths_unless_mixed_widths(any_model):
    design = Design("from {A} to {B} to", {"A": ["Monday", "Monday May", "Friday"], "B": ["May", "June"]})
    with pytest.raises(ValueError, match=r"A, 1 token: Monday, Friday\n  A, 2 tokens: Monday May\n.*mixed_widths=True"):
        interact.Study(any_model, design)
    assert interact.Study(any_model, design, mixed_widths=True).prompts().tokens.map(len).nunique() == 2


def test_study_rejects_prompt_longer_than_context(any_model):
    with pytest.raises(ValueError, match="context is 1024"):
        interact.Study(any_model, tiny.make_design("{name}" + " to" * 1024 + " {A} {B} {C} to", days=3))


@pytest.mark.parametrize("name", DOMAIN_CONFIG["domain"])
def test_domain_samples_seeded_replicates_of_equal_length(name):
    model = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    design = interact.domain(name, model)
    assert len({str(replicate) for replicate in design.replicates}) == 10
    assert (
        len({len(tokenizer.encode(prompt)) for replicate in range(10) for prompt in design.prompts(replicate)[::29]})
        == 1
    )
    assert interact.domain(name, model, replicates=3).replicates == design.replicates[:3]
    assert interact.domain(name, model, seed=1).replicates != design.replicates


def test_non_cyclic_control_replaces_words_of_unequal_width():
    fruits = interact.domain("months", "openai-community/gpt2", 1, control="non-cyclic").factors["A"]
    assert len(fruits) == 12 and "berry" not in fruits


def test_hours_domain_rejects_single_digit_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="digit by digit"):
        interact.domain("hours", tiny.save_checkpoint(tmp_path, tiny.CONFIGS["llama"](), single_digits=True))


@pytest.mark.parametrize(
    ("model", "expected_text"),
    [
        ("Llama-3.2-3B", "as time from"),
        ("Meta-Llama-3.1-8B", "time as between"),
        ("Qwen2.5-7B", "duration from {C} {datesDouble}"),
        ("gemma-3-12b-pt", "time as from {C} to"),
    ],
)
def test_domain_selects_template_by_model_name(tmp_path, model, expected_text):
    assert (
        expected_text
        in interact.domain("months", tiny.save_checkpoint(tmp_path / model, tiny.CONFIGS["llama"]()), 1).template
    )


def test_domain_controls_override_answers_and_values(any_model):
    answers = {name: interact.domain("months", any_model, 1, control=name).answers for name in ("off-by-1", "list")}
    assert [labels.classes[labels.codes[0, 4, 11]] for labels in answers.values()] == ["January", "May"]
    assert interact.domain("weekdays", any_model, 1, control="non-cyclic").factors["A"][::6] == ["berry", "fig"]
