"""Designs with computed slots, template variants and chat templates, and from tables and design files."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import interact
from interact import Design

TEMPLATE = "{A} and {B} left, {S} gave it to"
FACTORS = {"A": ["Mary", "John"], "B": ["Paul", "Anna"], "repeated": ["first", "second"]}
DESIGN_TOML = """
template = "{A} and {B} left, {S} gave it to"
[factors]
A = ["Mary", "John"]
B = ["Paul", "Anna"]
[factors.repeated]
first = { S = "{A}", answer = "{B}", foil = "{A}" }
second = { S = "{B}", answer = "{A}", foil = "{B}" }
"""
FACTS = pd.DataFrame(
    [("x", 7, "007", 12), ("x", 10, "a, b", 5), ("y", 7, "é", None), ("y", 10, "NA", 1), ("z", 7, "c", 3)],
    columns=["kind", "size", "word", "answer"],
)


def create_indirect_object_design():
    return Design(
        TEMPLATE,
        FACTORS,
        slots={"S": lambda A, B, repeated: A if repeated == "first" else B},
        answer=lambda A, B, S: B if S == A else A,
        foil="S",
    )


def get_contents(design):
    values = design.collect_values(0)
    return design.prompts(), dict(design.factors), values.get("answer"), values.get("foil")


def test_design_matches_across_functions_tables_and_toml(tmp_path):
    design = create_indirect_object_design()
    assert design.prompts()[:2] == ["Mary and Paul left, Mary gave it to", "Mary and Paul left, Paul gave it to"]
    assert design.collect_values(0)["answer"][:2] == ["Paul", "Mary"]
    table = pd.DataFrame(design.collect_values(0))
    table.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "grid.toml").write_text(DESIGN_TOML)
    (tmp_path / "table.toml").write_text(
        f'template = "{TEMPLATE}"\ntable = "rows.csv"\nfactors = ["A", "B", "repeated"]'
    )
    other_designs = [Design.from_file(tmp_path / name) for name in ("grid.toml", "table.toml")]
    other_designs.append(Design.from_table(TEMPLATE, table.sample(frac=1, random_state=0), FACTORS))
    for other_design in other_designs:
        assert get_contents(other_design) == get_contents(design)
        assert other_design.shape == (2, 2, 2)


def test_computed_slots_use_other_slots_and_replicate_values():
    design = Design(
        "{phrase}",
        {"count": [1, 2]},
        slots={"phrase": "{count} {word}", "word": lambda noun, count: noun + "s" * (count > 1)},
        where=lambda count: count > 0,
        replicates=[{"noun": "dog"}, {"template": "See {phrase}", "noun": "cat"}],
    )
    assert [design.prompts(0), design.prompts(1)] == [["1 dog", "2 dogs"], ["See 1 cat", "See 2 cats"]]


def test_template_replicates_match_separate_designs(any_model):
    templates = ["from {A} to", "the interval from {A} is the same as"]
    designs = [Design(template, {"A": tiny.DAYS}, answer="A", space=True) for template in templates]
    combined_design = Design(templates[0], {"A": tiny.DAYS}, answer="A", space=True, replicates=templates)
    separate_results, combined_results = (
        [interact.Study(any_model, design).ablate(layers=1) for design in group]
        for group in (designs, [combined_design])
    )
    np.testing.assert_allclose(combined_results[0].log_prob, pd.concat(separate_results).log_prob, atol=1e-5)


@pytest.mark.parametrize("chat", [True, "The capital of {country} is"])
@pytest.mark.pretrained
def test_chat_tokens_match_apply_chat_template(chat):
    model = interact.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    capitals = {"France": "Paris", "Italy": "Rome"}
    design = Design("Name the capital of {country}.", {"country": list(capitals)}, answer=capitals.get, chat=chat)
    study = interact.Study(model, design, progress=False)
    turns = [{"role": "user", "content": "Name the capital of France."}]
    if chat is not True:
        turns.append({"role": "assistant", "content": "The capital of France is"})
    chat_options = {"add_generation_prompt": chat is True, "continue_final_message": chat is not True}
    token_ids = model.tokenizer.apply_chat_template(turns, **chat_options)["input_ids"]
    assert study.prompts().token_ids[0] == token_ids
    answer = model.tokenizer.encode("Paris" if chat is True else " Paris", add_special_tokens=False)[0]
    with torch.no_grad():
        expected = model(torch.tensor([token_ids]), attention_mask=torch.ones(1, len(token_ids), dtype=int))[
            0, -1
        ].log_softmax(0)[answer]
    assert study.accuracy(per_prompt=True).log_prob[0] == pytest.approx(expected.item(), abs=1e-3)


def write_irregular_csv(frame, path):
    rows = frame.rename(columns=str.upper).to_csv(sep=";", index=False).splitlines()
    path.write_text("\r\n".join(["My facts", "", rows[0], rows[1], ";;;", *rows[2:]]), encoding="utf-8-sig")


@pytest.mark.parametrize(
    ("name", "write_table"),
    [
        ("t.csv", lambda frame, path: frame.to_csv(path)),
        ("t.csv", write_irregular_csv),
        ("t.tsv", lambda frame, path: frame.to_csv(path, sep="\t", index=False)),
        ("t.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        ("t.parquet", lambda frame, path: frame.set_index("kind").to_parquet(path)),
    ],
)
def test_from_table_matches_between_file_and_frame(tmp_path, capsys, name, write_table):
    write_table(FACTS.astype({"answer": "Int64"}), tmp_path / name)
    for table in (FACTS, tmp_path / name):
        design = Design.from_table("{size:03d} {word}", table, ["kind", "size"], foil=lambda size: size + 100)
        prompts, factors, answers, foils = get_contents(design)
        assert prompts == ["007 007", "010 a, b", "010 NA", "007 c"]
        assert factors == {"kind": ["x", "y", "z"], "size": [7, 10]}
        assert list(map(str, answers + foils)) == ["12", "5", "1", "3", "107", "110", "110", "107"]
        assert "4 of its grid's 6 cells. Rows without an answer: 1." in capsys.readouterr().err


def test_from_table_preserves_column_types_in_every_format(tmp_path):
    frame = pd.DataFrame({"x": [1, 2.5], "flag": [True, False], "word": ["true", "false"], "digits": ["1", "5"]})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    (tmp_path / "t.csv").write_text("x,flag,word,digits\n1,TRUE,true,01\n2.5,FALSE,false,05\n")
    slots = {"s": lambda x, flag, digits: f"{2 * x:g} {'Y' if flag else 'N'} {(digits + '!')[-2:]}"}
    for table in (frame, *tmp_path.iterdir()):
        assert Design.from_table("{s} {word}", table, "x", slots=slots).prompts() == ["2 Y 1! true", "5 N 5! false"]


def test_from_table_preserves_text_rendered_by_variant_or_reply(tmp_path):
    (tmp_path / "t.csv").write_text("x,Word\np,true\nq,false\n")
    variant_design = Design.from_table("{x}", tmp_path / "t.csv", "x", replicates=iter(["{x}", "{x} {word}"]))
    assert variant_design.prompts(1) == ["p true", "q false"]
    chat_design = Design.from_table("{x}", tmp_path / "t.csv", "x", chat="It is {word}")
    assert chat_design.collect_values(0)["word"] == ["true", "false"]


def test_foil_and_label_functions_receive_answer():
    design = Design("{a} + 5 =", {"a": [1, 2, 7]}, answer=lambda a: a + 5, foil=lambda answer: answer + 1)
    assert design.collect_values(0)["foil"] == [7, 8, 13]
    assert design.compute_labels(lambda answer: answer > 9).codes.tolist() == [0, 0, 1]


def test_from_table_reads_answer_sets_in_every_format(tmp_path):
    frame = pd.DataFrame({"x": ["p", "q"], "answer": [["01", "02"], ["02"]]})
    frame.to_csv(tmp_path / "t.csv")
    frame.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.json").write_text(json.dumps(frame.to_dict("records")))
    for table in (frame, *tmp_path.iterdir()):
        assert Design.from_table("{x}", table, "x").answers.get_sets(0) == (("01", "02"), ("02",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,answer\np,1\nq,2\np,3\n", r"cell \{'x': 'p'\}: .*line 2 and .*line 4"),
        ("x,answer\np,1\n,2\n", "line 3: the factor x has no value"),
        ("x,answer\n1,a\n#DIV/0!,b\n", "line 3: the factor x has no value"),
        ("x,answer\np,a\nq,NA\n", "line 3: 'NA' may be an answer or a missing value"),
        ("x,answer\np,['a' 'b']\nq,c\n", "line 2: .* may be one answer or several"),
        ("x,answer\np,[1 2]\nq,c\n", "line 2: .* may be one answer or several"),
        ('x,answer\np,"(1, 2)"\nq,c\n', "line 2: .* may be one answer or several"),
        ('x,answer,foil\np," a",a\nq,b,a\n', "both an answer and a foil"),
        ("x,answer\np,\nq,\n", "no rows with an answer"),
        ("x,answer,foil\np,1,2\nq,2,\n", "The foil for {'x': 'q'} is None"),
        ("x,answer,Answer\np,1,2\nq,2,1\n", "two columns have the same name"),
        ("y,answer\np,1\n", "no row that names the columns x"),
    ],
)
def test_from_table_rejects_ambiguous_table_with_location(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        Design.from_table("{x}", tmp_path / "t.csv", ["x"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[factors]", 'where = "A != B"\n[factors]', "Unknown key 'where'"),
        ("[factors]", "[factors]\ncyclic = true", "Move it above"),
        ('S = "{B}", ', "", "'second' of repeated has no S"),
        ('S = "{B}"', 'S = "{S}"', "computed from itself"),
        ('S = "{B}"', 'S = "{C}"', "{C} has no value"),
        ("[factors]", 'answer = "A"\n[factors]', "elsewhere too"),
        ('foil = "{A}"', 'foil = "{B}"', "both an answer and a foil"),
        ('"Paul", ', '"Paul" ', "line 5"),
    ],
)
def test_from_file_rejects_invalid_toml_with_file_name(tmp_path, old, new, message):
    (tmp_path / "d.toml").write_text(DESIGN_TOML.replace(old, new))
    with pytest.raises(ValueError, match=f"d.toml: .*{re.escape(message)}"):
        Design.from_file(tmp_path / "d.toml")


def test_from_file_does_not_evaluate_attribute_access(tmp_path):
    (tmp_path / "d.toml").write_text(DESIGN_TOML.replace('S = "{A}"', 'S = "{A.__class__}"'))
    assert "{A.__class__} gave" in Design.from_file(tmp_path / "d.toml").prompts()[0]


def test_study_rejects_factor_that_changes_no_prompt(any_model):
    def create_design(inflect_word):
        return Design("from {word}", {"day": tiny.DAYS[:2], "number": [1, 2]}, slots={"word": inflect_word})

    partially_varying_design = create_design(lambda day, number: "Friday" if (day, number) == ("Monday", 2) else day)
    assert interact.Study(any_model, partially_varying_design).prompts()["word"].tolist() == [
        "Monday",
        "Friday",
        "Tuesday",
        "Tuesday",
    ]
    with pytest.raises(ValueError, match="1 and 2 of number give the same tokens"):
        interact.Study(any_model, create_design(lambda day, number: day))
