"""The BOS rule, chat dates, slot widths, slot names, and the positions of pairs."""

import datetime

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import interact
from interact import Design, fv

DATED_TEMPLATE = "<s>{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}\n\n"  # Jinja drops the last newline.
PAIRS = pd.DataFrame(
    [
        ("Hi John, from Monday to", "Hi John, from Friday to", "Monday", "Friday"),
        ("Hi Mary, it is the same from Sunday to", "Hi Mary, it is the same from Tuesday to", "Sunday", "Tuesday"),
    ],
    columns=["clean", "corrupted", "answer", "foil"],
)


@pytest.fixture
def chat_model(any_model, monkeypatch):
    monkeypatch.setattr(any_model.tokenizer, "chat_template", DATED_TEMPLATE)
    return any_model


@pytest.mark.parametrize(
    ("model_default", "prepend_bos", "start", "expected"),
    [
        (True, None, "", "with the BOS token '<s>' (prepend_bos=True, this model's default)"),
        (False, None, "", "without a BOS token (prepend_bos=False, this model's default)"),
        (True, False, "", "without a BOS token (prepend_bos=False, as requested)"),
        (False, None, "<s>", "with the BOS token '<s>', which is part of their text"),
    ],
)
def test_first_message_states_bos_rule(any_model, monkeypatch, capsys, model_default, prepend_bos, start, expected):
    monkeypatch.setattr(any_model.cfg, "default_prepend_bos", model_default)
    design = Design(start + "from {A} to", {"A": tiny.DAYS}, answer="A", foil=["."])
    prompts = interact.Study(any_model, design, prepend_bos=prepend_bos).prompts()
    assert expected in capsys.readouterr().err.splitlines()[0]
    assert (prompts.tokens[0][0] == "<s>") == expected.startswith("with ")
    assert set(prompts.prepend_bos) == {model_default and prepend_bos is None}


def test_function_vector_study_states_bos_rule(any_model, capsys):
    fv.Study(any_model, ["plural"], prepend_bos=False)
    assert capsys.readouterr().err.startswith("Prompts start without a BOS token")


def test_chat_template_prints_a_fixed_date(chat_model, tmp_path):
    file = tmp_path / "design.toml"
    file.write_text(
        'template = "{A} to"\nchat = true\nchat_date = 2031-01-02\nanswer = "A"\n[factors]\nA = ["May", "June"]'
    )
    designs = {
        "2024-07-26": Design("{A} to", {"A": ["May", "June"]}, answer="A", chat=True),
        "2030-05-06": Design("{A} to", {"A": ["May", "June"]}, answer="A", chat=True, chat_date="2030-05-06"),
        "2031-01-02": Design.from_file(file),
    }
    log_probs = set()
    for date, design in designs.items():
        study = interact.Study(chat_model, design, mixed_widths=True, store=tmp_path / "store", progress=False)
        prompts = study.prompts()
        assert prompts.prompt[0] == "".join(prompts.tokens[0]) == f"<s>{date} May to\n"
        log_probs.add(study.accuracy().log_prob.item())
    assert len(log_probs) == len(designs)


def test_function_vector_prompts_use_chat_date(chat_model, tmp_path):
    options = {"chat": True, "chat_date": datetime.date(2030, 5, 6)}
    vector = fv.extract(chat_model, "{x} to", [("May", "June")], "July", method="state", **options)
    _, cache = chat_model.run_with_cache("<s>2030-05-06 May to June\nJuly to\n", prepend_bos=False)
    torch.testing.assert_close(vector[1], cache["blocks.1.hook_resid_post"][0, -1], atol=1e-4, rtol=1e-4)
    fv.save_vector(tmp_path / "vector", chat_model, "{x} to", vector=vector[1], layer=1, **options)
    assert fv.load_vector(tmp_path / "vector")["chat_date"] == "2030-05-06"


@pytest.mark.parametrize("options", [{"chat": True, "chat_date": "6 May"}, {"chat_date": "2030-05-06"}])
def test_design_rejects_invalid_chat_date(options):
    with pytest.raises(ValueError, match="chat_date"):
        Design("{A}", {"A": [1, 2]}, **options)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("replicates", [None, ["Hi {order}", "Hi {first} and {second} {order}"]])
def test_study_rejects_unequal_widths_with_equal_total(chat_model, chat, replicates):
    names = {"Monday": ("Mary", "John Paul"), "Friday": ("John Paul", "Mary")}
    slots = {"first": lambda order: names[order][0], "second": lambda order: names[order][1]}
    design = Design("Hi {first} and {second} to", {"order": list(names)}, slots=slots, replicates=replicates, chat=chat)
    with pytest.raises(ValueError, match="first, 1 token: Mary\n  first, 2 tokens: John Paul"):
        interact.Study(chat_model, design, progress=False)
    study = interact.Study(chat_model, design, mixed_widths=True, progress=False)
    assert study.prompts(len(design.replicates) - 1).tokens.map(len).nunique() == 1


def test_slots_that_share_a_token_are_aligned(any_model):
    endings = {"Mon": "day", "Wed": "nesday"}
    design = Design("from {stem}{ending} to", {"stem": list(endings)}, slots={"ending": lambda stem: endings[stem]})
    assert interact.Study(any_model, design, progress=False).prompts().tokens.map(len).nunique() == 1


def test_width_message_respects_length_limit(any_model):
    with pytest.raises(ValueError, match="mixed_widths=True") as error:
        interact.Study(any_model, Design("{A}", {"A": ["May " * count for count in range(1, 200)]}), progress=False)
    assert len(str(error.value)) <= 500


@pytest.mark.parametrize("long_column", ["clean", "answer"])
def test_study_rejects_overlong_text_before_full_tokenization(any_model, monkeypatch, long_column):
    table = PAIRS.copy()
    table.loc[1, long_column] = "from Monday " * 200_000
    design = Design.from_pairs(table)
    lengths = []
    encode_raw = interact.tokenization.tokenizer.Tokenizer._encode_raw
    monkeypatch.setattr(
        "interact.tokenization.tokenizer.Tokenizer._encode_raw",
        lambda self, texts: lengths.extend(map(len, texts)) or encode_raw(self, texts),
    )
    with pytest.raises(ValueError, match="context is 1024"):
        interact.Study(any_model, design, progress=False)
    assert sum(lengths) < 200_000


@pytest.mark.parametrize(
    ("slot", "name"), [("first name", "first name"), ("np.subj", "np.subj"), ("t-1", "t-1#1"), ("2020", "2020#1")]
)
def test_positions_accept_non_identifier_slot_names(any_model, slot, name):
    table = pd.DataFrame({"A": ["x", "y"], slot: ["Mary", "John"]})
    study = interact.Study(any_model, Design.from_table(f"Hi {{{slot}}} from to", table, "A"), progress=False)
    assert study.prompts().position_names[0][-3:] == [name, f"{name}+1", "-1"]
    assert torch.equal(study.activations(0, at=f"{name} + 1"), study.activations(0, at=-2))


def test_pairs_of_different_lengths_are_counted_from_the_end(model):
    study = interact.Study(model, Design.from_pairs(PAIRS, space=True), progress=False)
    token_count = model.to_tokens(PAIRS.clean[0]).shape[1] - 1
    assert study.prompts().position_names[0] == ["", *map(str, range(-token_count, 0))]

    expected = []
    for pair in PAIRS.itertuples():
        _, cache = model.run_with_cache(pair.clean)

        def patch_residual(residual, hook, cache=cache):
            residual[:, -2] = cache[hook.name][:, -2]

        logits = model.run_with_hooks(pair.corrupted, fwd_hooks=[("blocks.0.hook_resid_post", patch_residual)])[0, -1]
        answer, foil = (logits[model.to_single_token(f" {text}")].item() for text in (pair.answer, pair.foil))
        expected.append(answer - foil)
    patched = study.patch("version", 0, at="all", per_prompt=True).query("at == '-2' and version == 'corrupted'")
    np.testing.assert_allclose(patched.logit_diff, expected, atol=2e-4)


def test_pair_of_unequal_lengths_is_reported_and_never_misaligned(any_model, capsys):
    table = PAIRS.assign(corrupted=[PAIRS.corrupted[0], "Hi John Paul, it is the same from Tuesday to"])
    study = interact.Study(any_model, Design.from_pairs(table, space=True), progress=False)
    assert "In 1 of the 2 pairs, the clean and the corrupted prompt differ in token count" in capsys.readouterr().err
    assert set(study.geometry("version", 0, at=-2).token_text) == {" Monday"}
    study.geometry("pair", 0, at=1)
    with pytest.raises(interact.UnsupportedError, match="would misalign"):
        study.patch("version", 0, at=5)
    study.geometry("version", 0, at="all")
    assert "In 1 of the 2 pairs, the clean and the corrupted prompt differ before those" in capsys.readouterr().err
