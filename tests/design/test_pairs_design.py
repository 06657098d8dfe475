"""Construction of a design from pairs of prompts."""

import pandas as pd
import pytest

from interact import Design

PAIRS = pd.DataFrame(
    [
        ("Ann and Bob: {Bob} to", "Ann and Bob: {Ann} to", "Ann", "Bob", "ABB"),
        ("Ann and Bob: {Bob} to", "Ann and Bob: {Max} to", "Ann", "Bob", "ABC"),
        ('"Stop," said Sue,\nand {{Tom}} to', '"Stop," said Tom,\nand {{Tom}} to', "Sue", "Tom", "ABB"),
    ],
    columns=["clean", "corrupted", "answer", "foil", "pattern"],
)


def test_from_pairs_matches_across_frames_files_and_toml(tmp_path):
    names = {"clean": "text", "corrupted": "counterfactual prompt", "answer": "io", "foil": "subject"}
    PAIRS.rename(columns=str.upper).rename(columns={"PATTERN": "pattern"}).to_csv(tmp_path / "p.csv")
    PAIRS.rename(columns=names).to_json(tmp_path / "p.jsonl", orient="records", lines=True)
    keys = "".join(f'{key} = "{name}"\n' for key, name in names.items())
    (tmp_path / "p.toml").write_text(f'pairs = "p.jsonl"\n{keys}')
    for design in [
        Design.from_pairs(PAIRS),
        Design.from_pairs(tmp_path / "p.csv"),
        Design.from_pairs(tmp_path / "p.jsonl", **names),
        Design.from_file(tmp_path / "p.toml"),
    ]:
        assert design.is_paired and design.build_metadata()["paired"]
        assert design.factors == {"pair": [0, 1, 2], "version": ["clean", "corrupted"]}
        assert design.prompts() == PAIRS[["clean", "corrupted"]].to_numpy().ravel().tolist()
        assert design.collect_values(0)["answer"] == PAIRS.answer.repeat(2).tolist()
        assert design.collect_values(0)["foil"] == PAIRS.foil.repeat(2).tolist()
        assert design.compute_labels("pattern").codes.tolist() == [[0, 0], [1, 1], [0, 0]]
    assert not Design("{a}", {"a": [1, 2]}).is_paired


def test_from_pairs_preserves_pair_ids_when_rows_are_dropped():
    assert Design.from_pairs(PAIRS.assign(answer=["Ann", None, "Sue"])).factors["pair"] == [0, 2]
    named_design = Design.from_pairs(PAIRS.assign(pair=["x", "y", "z"]), where=lambda pattern: pattern == "ABB")
    assert named_design.factors["pair"] == ["x", "z"]


def test_from_pairs_accepts_answer_column_as_foil():
    design = Design.from_pairs(PAIRS, clean="corrupted", corrupted="clean", answer="foil", foil="answer")
    assert design.collect_values(0)["answer"] == PAIRS.foil.repeat(2).tolist()
    assert design.collect_values(0)["foil"] == PAIRS.answer.repeat(2).tolist()


def test_from_pairs_accepts_single_pair():
    assert Design.from_pairs(PAIRS[:1]).prompts() == [PAIRS.clean[0], PAIRS.corrupted[0]]


def test_from_pairs_accepts_answer_and_foil_functions():
    years = pd.DataFrame({"clean": ["1797 to 17", "1698 to 16"], "corrupted": ["1701 to 17", "1601 to 16"]})
    design = Design.from_pairs(
        years.assign(label=[97, 98]), answer=lambda label: range(label + 1, 100), foil=lambda clean: clean[2:4]
    )
    assert design.collect_values(0)["answer"] == [(98, 99), (98, 99), 99, 99]
    assert design.collect_values(0)["foil"] == ["97", "97", "98", "98"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"clean": "prompt"}, "there is no 'prompt'"),
        ({}, {"corrupted": "clean"}, "two different columns"),
        ({}, {"cyclic": True}, "cyclic does not apply"),
        ({}, {"answer": lambda text: text}, "answer differs between the prompts"),
        ({}, {"where": lambda pair, version: pair > 0 or version == "clean"}, "only one prompt of a pair"),
        ({"corrupted": ["a", "", "c"]}, {}, "row 1: the column 'corrupted' is empty"),
        ({"version": 1}, {}, "Rename it"),
        ({"pair": ["x", "y", "x"]}, {}, "row 0 and the frame, row 2"),
    ],
)
def test_from_pairs_rejects_invalid_input(columns, options, message):
    with pytest.raises(ValueError, match=message):
        Design.from_pairs(PAIRS.assign(**columns), **options)
