"""Text, order and limits of the values that a design reads from tables and design files."""

import copy
import csv
import io
import itertools
import json
import random

import numpy as np
import pandas as pd
import pytest
import torch

from interact import Design, fv
from interact.design.readers.design_file import KEYS
from interact.storage.spreadsheet import to_csv

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write_text


@pytest.mark.parametrize("separator", ",\t;|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_csv_reader_round_trips_pandas_output(tmp_path, separator, quoting):
    rng = random.Random(0)
    texts = ["".join(rng.choices('aé{ ,;|\t"\n', k=rng.randint(1, 8))) for _ in range(300)]
    texts = [
        "Dear Ann,\nThanks for the",
        '"Stop," said Mary to',
        *(text.strip(" \t") for text in texts if text.strip()),
    ]
    frame = pd.DataFrame({"input": texts, "output": [f"n{index}" for index in range(len(texts))]})
    frame.to_csv(tmp_path / "t.csv", sep=separator, quoting=quoting, index=False)
    assert Design.from_table("{input}", tmp_path / "t.csv", "output").prompts() == texts
    assert [x for x, _ in fv.load_task(tmp_path / "t.csv").pairs] == [text.strip() for text in texts]


def test_csv_reader_strips_padding_but_keeps_quoted_leading_space(write_file):
    file = write_file("t.csv", 'x , y\n "a, b" , " c"  \n d ,e "f" \n')
    assert Design.from_table("{x}|{y}", file, "x").prompts() == ["a, b| c", 'd|e "f"']


def test_csv_reader_skips_title_equal_to_factor_name(write_file):
    design = Design.from_table("{x}", write_file("t.csv", "X,\nx,answer\na,p\nb,q\n"), "x")
    assert design.collect_values(0) == {"x": ["a", "b"], "answer": ["p", "q"]}


def test_json_reader_accepts_default_pandas_layout(tmp_path):
    pd.DataFrame({"x": ["a", "b", "c"], "answer": ["007", None, "q"]}).to_json(tmp_path / "t.json")
    assert Design.from_table("{x}", tmp_path / "t.json", "x").collect_values(0) == {
        "x": ["a", "c"],
        "answer": ["007", "q"],
    }


@pytest.mark.parametrize("name", ["np.subj", "first name", "a-b", "2020", "price ($)", "a:b", "नाम"])
def test_slot_accepts_non_identifier_column_name(write_file, name):
    table = write_file("t.csv", f"np,{name.upper()}\n1,a\n2,b\n")
    slot = f"{{{name}}}"
    template = f"{slot} {{{name}:>2}} {{other name}} {{derived}}"
    from_python = Design.from_table(template, table, "np", slots={"derived": f"{slot}!"}, chat=slot)
    keys = f'template = "{template}"\ntable = "t.csv"\nfactors = "np"\nanswer = "{slot}?"\nslots.derived = "{slot}!"'
    from_file = Design.from_file(write_file("d.toml", keys))
    for design in (from_python, from_file):
        assert design.prompts() == ["a  a {other name} a!", "b  b {other name} b!"]
    assert from_file.collect_values(0)["answer"] == ["a?", "b?"]
    assert copy.deepcopy(Design(slot, {name: ["x", "y"]})).prompts() == ["x", "y"]


def test_from_table_preserves_number_literals(write_file, capsys):
    csv_file = write_file("t.csv", "x,version,flag,answer\na,3.0,true,1.0\nb,2.0,false,5.0\nc,,,\n")
    rows = [("a", 3.0, True, 1.0), ("b", 2.0, False, 5.0), ("c", None, None, None)]
    objects = [dict(zip(["x", "version", "flag", "answer"], row, strict=True)) for row in rows]
    for file in (csv_file, write_file("t.json", json.dumps(objects))):
        design = Design.from_table("{version} {derived}", file, "x", slots={"derived": "{flag}"})
        assert design.prompts() == ["3.0 true", "2.0 false"]
        assert list(map(str, design.collect_values(0)["answer"])) == ["1.0", "5.0"]
        assert "astype('Int64')" in capsys.readouterr().err


def test_from_table_restores_integers_upcast_by_missing_value():
    frame = pd.DataFrame({"x": ["a", "b", "c"], "answer": [3, 2, None]})
    for dtype, expected in [("float64", ["3", "2"]), ("Float64", ["3.0", "2.0"])]:
        design = Design.from_table("{x}", frame.astype({"answer": dtype}), "x")
        assert list(map(str, design.collect_values(0)["answer"])) == expected


@pytest.mark.parametrize(
    "literals",
    [["3.10", "3.11"], ["3.1", "3.10"], ["+1", "-1"], ["1_000", "0x10", "1e3"], ["true", "false"], ["07:30", "08:00"]],
)
def test_from_file_preserves_toml_literals(write_file, literals):
    first = literals[0]
    text = f"""template = "{{x}} {{y}} = [1.50, true]" # it's "3.10"
cyclic = false
seed = 1_0
answer = "x"
foil = ['''it's''', 2.50]
replicates = [{{ y = {first} }}]
[factors]
x = [{", ".join(literals)}]"""
    design = Design.from_file(write_file("d.toml", text))
    assert design.prompts() == [f"{literal} {first} = [1.50, true]" for literal in literals]
    assert (design.collect_values(0)["foil"][0], design.cyclic, design.seed) == (("it's", "2.50"), False, 10)


def test_numeric_format_applies_to_number_stored_as_text(write_file):
    design = Design.from_file(
        write_file("d.toml", 'template = "{x:.1f} {y}"\nfactors = { x = [0.50, 2], y = [1, 2.5] }')
    )
    assert design.prompts() == ["0.5 1", "0.5 2.5", "2.0 1", "2.0 2.5"]
    assert design.factors["y"] == [1, 2.5]


def test_from_table_accepts_empty_string_as_factor_value(tmp_path):
    frame = pd.DataFrame({"prefix": ["", "un"], "count": ["", 2]})
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    for table, factor in itertools.product([frame, tmp_path / "t.jsonl"], frame.columns):
        assert Design.from_table("{prefix}do{count}", table, factor).prompts() == ["do", "undo2"]


@pytest.mark.parametrize("entry", ['foil = "{A}"', 'chat = "It is"', "cyclic = true", 'foil = ["x", "y"]'])
@pytest.mark.parametrize("heading", ["[slots]", "[factors]", "[factors.B]", "[factors.C.second]", "[[replicates]]"])
def test_from_file_rejects_top_level_key_below_heading(write_file, heading, entry):
    sections = {
        "[slots]": 'name = "{A}"',
        "[factors]": 'A = ["a", "b"]',
        "[factors.B]": 'first = { T = "c" }\nsecond = { T = "d" }',
        "[factors.C.first]": 'order = "e"',
        "[factors.C.second]": 'order = "f"',
        "[[replicates]]": 'V = "g"',
    }

    def write_design():
        body = "\n".join(itertools.chain(*sections.items()))
        return write_file("d.toml", f'template = "{{name}}{{T}}{{order}}{{V}}"\nanswer = "A"\n{body}')

    assert Design.from_file(write_design()).prompts()[0] == "aceg"
    sections[heading] += f"\n{entry}"
    with pytest.raises(ValueError, match=rf"{entry.split()[0]}.* above the first \[heading\]"):
        Design.from_file(write_design())


@pytest.mark.parametrize(
    "base",
    [
        {"template": '"{x}"', "factors": "{ x = [1, 2] }"},
        {"template": '"{x}"', "factors": '"x"', "table": '"t.csv"'},
        {"pairs": '"t.csv"'},
    ],
)
def test_from_file_raises_value_error_for_wrong_value_type(write_file, base):
    write_file("t.csv", "x,clean,corrupted\n1,a,b\n2,c,d\n")
    for key, value in itertools.product(KEYS, ["1.5", "07:30:00", "[[1], { a = 2 }]", "{ a = { b = 3 } }"]):
        file = write_file("d.toml", "\n".join(f"{name} = {text}" for name, text in (base | {key: value}).items()))
        with pytest.raises(ValueError, match=r"d\.toml: "):
            Design.from_file(file)


@pytest.mark.parametrize(
    "arguments",
    [
        {"factors": {"x": range(10**30)}},
        {"factors": {"x": itertools.count()}},
        {"factors": {"x": torch.zeros(1).expand(10**8)}},
        {"factors": dict.fromkeys("xyz", range(400_000)), "sample": 100, "order": 1},
        {"replicates": itertools.repeat("{x}")},
        {"template": "{x:999999999}"},
    ],
)
def test_design_rejects_oversized_input_before_expansion(arguments):
    with pytest.raises(ValueError, match=r"limit|maximum"):
        Design(**{"template": "{x}", "factors": {"x": [1, 2]}} | arguments)


def test_truncated_messages_keep_cause_and_remedy(write_file):
    cities = [f"New City {index}" for index in range(3000)]
    file = write_file("t.json", json.dumps(dict.fromkeys(cities, "Peru")))
    for create_design, pattern in [
        (lambda: Design.from_table("{city}", file, "city"), "there is no 'city', only .*Name the columns"),
        (lambda: Design("{x}", {"x": cities * 2}), "The factor x repeats .*List each value once"),
        (lambda: Design("{{ {x} }" + "word " * 3000, {"x": [1, 2]}), "both single and doubled .*Double every"),
        (lambda: Design.from_file(write_file("d.toml", "k" * 3000 + " = 1")), "Unknown key .*The keys are template"),
        (lambda: Design("{x}", {"x": [1, 2]}).compute_labels("y" * 3000), "is not among x, .*cyclic=True"),
        (lambda: Design.from_table("{x}", "x,y\n" * 3000, "x"), "too long"),
        (lambda: fv.Task("t", [cities]), r"expected \(input, output\)"),
    ]:
        with pytest.raises((ValueError, OSError), match=pattern) as error:
            create_design()
        assert len(str(error.value)) <= 500


def test_cyclic_text_factor_requires_explicit_order(tmp_path):
    expected = Design("{A} {B}", {"A": DAYS, "B": DAYS}, cyclic=True, answer="2B - A").collect_values(0)
    frame = pd.DataFrame(expected)[["A", "B"]].sort_values(["A", "B"])
    ordered = frame.astype(pd.CategoricalDtype(DAYS, ordered=True))
    ordered.to_parquet(tmp_path / "t.parquet")
    for table, factors in [
        (frame, {"A": DAYS, "B": DAYS}),
        (ordered, ["A", "B"]),
        (ordered.set_index(["A", "B"]), ["A", "B"]),
        (tmp_path / "t.parquet", ["A", "B"]),
    ]:
        assert Design.from_table("{A} {B}", table, factors, cyclic=True, answer="2B - A").collect_values(0) == expected
    for table in (frame, frame.astype("category")):
        with pytest.raises(ValueError, match=r"mapping.*ordered pandas Categorical"):
            Design.from_table("{A} {B}", table, ["A", "B"], cyclic=True)


@pytest.mark.parametrize(
    "values", [["-1", "2", "10"], ["09", "10", "011"], ["0.50", "2.0", "10.25"], ["1", "1.0", "2"]]
)
def test_from_table_sorts_numbers_for_any_row_order(write_file, values):
    for rows in itertools.permutations(values):
        assert Design.from_table("{x}", write_file("t.csv", "\n".join(["x", *rows])), "x").prompts() == values


def test_cyclic_table_keeps_level_without_answers():
    rows = [(a, b, None if 2 in (a, b) else (a + b) % 4) for a, b in itertools.product(range(4), repeat=2)]
    design = Design.from_table("{a} {b}", pd.DataFrame(rows, columns=["a", "b", "answer"]), ["a", "b"], cyclic=True)
    assert design.factors == {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3]}


def test_equal_values_with_different_text_stay_distinct():
    frame = pd.DataFrame({"x": [True, 1.0, 1, None], "answer": ["a", "b", "c", None]}, dtype=object)
    for design in (Design.from_table("{x}", frame, "x"), Design("{x}", {"x": [1, 1.0, True]})):
        assert design.prompts() == design.cells.build_columns(np.arange(3))["x"].tolist() == ["1", "1.0", "True"]


def test_to_csv_preserves_value_precision():
    values = [1234567.25, 1234567.75, 1 / 3, 1e-20]
    design = Design("{x} {y}", {"x": values, "y": [2**53 + 1, 0.5]})
    frame = pd.DataFrame(design.cells.build_columns(np.arange(design.size))).assign(score=np.float32(0.1))
    rows = list(csv.reader(io.StringIO(to_csv(frame))))[1:]
    assert [" ".join(row) for row in rows] == [f"{prompt} 0.1" for prompt in design.prompts()]
