import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from interact import fv
from interact.design.readers.table_files import read_frame

PAIRS = [("007", "null"), ("NA", "New Delhi"), ("NA", "1.50"), ("é", "é")]
CSV_LINES = ["input,output", *(",".join(pair) for pair in PAIRS)]
JSON_RECORDS = [
    '{"input": "007", "output": "null"}',
    '{"Output": ["New Delhi", 1.50], "Input": "NA"}',
    '{"input": "é", "output": "\\u00e9"}',
]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "\n".join(CSV_LINES)),
        ("t.CSV", "\ufeff" + "\r\n".join(CSV_LINES).replace(",", ";") + "\r\n;\r\n"),
        ("t.tsv", "My pairs, version 2\n\n" + "\n\n".join(CSV_LINES).replace(",", "\t").replace("input", " Input ")),
        ("t.csv", "\n".join(f'note,"{y}", "{x}"' for x, y in [("input", "output"), *PAIRS])),
        ("t.json", f"[{', '.join(JSON_RECORDS)}]"),
        ("t.jsonl", "\n\n".join(JSON_RECORDS) + "\n"),
        ("t.csv", "\n".join([*CSV_LINES[:3], "\ufeffInput, Output", *CSV_LINES[3:]])),
        ("t.csv", "\n".join(["input,output,note", f'{CSV_LINES[1]},"two\nlines, of 5"""', *CSV_LINES[2:]])),
        ("t.csv", "\n".join(["input,output,note", f'{CSV_LINES[1]},5" wide', *CSV_LINES[2:]])),
        ("t.json", '{\n  "007": "null",\n  "NA": ["New Delhi", 1.50],\n  "é": "é"\n}'),
        ("t.json", '{"007": "null", "NA": "New Delhi", "NA": 1.50, "é": "é"}'),
        ("t.json", f'{{"name": "mine", "data": [{", ".join(JSON_RECORDS)}]}}'),
        ("t.json", json.dumps({"names": ["a"], "samples": [{"subject": x, "object": y} for x, y in PAIRS]}, indent=2)),
        ("t.jsonl", "\n".join(json.dumps({"input": x, "output": y}, indent=2) for x, y in PAIRS)),
    ],
)
def test_load_task_parses_all_file_formats(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    task = fv.load_task(tmp_path / name)
    assert task.pairs == PAIRS and task.answers["NA"] == ["New Delhi", "1.50"] and not task.case_sensitive


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"word,output\na,b", "no row that names the columns input and output"),
        ("t.csv", b"input,output\na,b\nc,", "line 3: the input or the output is empty"),
        ("t.csv", b"input,output\nWashington, D.C.,USA", "line 2: the cells do not fit"),
        ("t.csv", b'input,output\na,"b\nc,d\ne,f', "line 2: a quote is not closed"),
        ("t.csv", b'input,output,note\nhot,cold,"5 inch\nwet,dry,\n', "line 2: a quote is not closed"),
        ("t.csv", b'input,output,note\na,b,\nhot,cold,"5 inch', "line 3: a quote is not closed"),
        ("t.csv", b'input,output,note\nhot,cold,"5 inch\nwet,dry,"6 inch\nup,down,', "line 2: a quote is not closed"),
        ("t.csv", b'input,output\na,b\n"Stop," said Mary to,John', "line 3: .* text follows the closing quote"),
        ("t.tsv", b'input\toutput\n"Stop," said Mary to\tJohn', "line 2: .* text follows the closing quote"),
        ("t.tsv", b'input\toutput\n"Stop\ta\nwet\tdry\n5"\tinch', "line 2: .* may enclose later rows"),
        pytest.param("t.csv", b'input,output,note\na,b,"5\n' + b"c,d,\n" * 50_000, "line 2: a quote", id="long"),
        ("t.csv", b"input,output,note\na,b,\noutput,input,note\n", "line 3: the header is repeated in another"),
        ("t.csv", b"input,output,Output\na,b,c", "line 1: two columns have the same name"),
        ("t.json", b'[{"input": "a", "output": NaN}]', "empty, or is not text"),
        ("t.json", b'{"wet": {"is": "dry"}}', "key 'wet': the input or the output"),
        ("t.json", b'{"input": ["a", "b"], "output": ["c", "d"]}', "is not text"),
        ("t.json", b'{"train": [{"input": "a"}], "test": [{"input": "b"}]}', "several lists of records: train and"),
        ("t.json", b'{\n"wet": "dry",\n"hot" "cold"\n}', "line 3"),
        ("t.csv", b"input,output\n", "no pairs"),
        ("t.csv", "input,output\né,e".encode("cp1252"), "not UTF-8"),
        ("t.json", b'[{"input": "a"}]', "item 1: there is no 'output'"),
        ("t.json", b'[{"input": "a", "output": null}]', "empty, or is not text"),
        ("t.json", b'[["a", "b"]]', "expected an object"),
        ("t.jsonl", b'{"input": "a", "output": "b"}\n{"input"', "line 2"),
    ],
)
def test_malformed_file_error_names_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        fv.load_task(tmp_path / name)


def test_load_task_rejects_unknown_name_and_template_without_slot():
    with pytest.raises(ValueError, match="neither a file nor a built-in task"):
        fv.load_task("antonyms")
    with pytest.raises(ValueError, match=r"needs \{x\}"):
        fv.load_task("antonym", ["{input} ->"])


def test_built_in_tasks_have_expected_pairs_and_templates():
    tasks = list(map(fv.load_task, fv.TASKS))
    assert [len(task.answers) for task in tasks] == [240] * 3 + [100] * 9
    assert {len(task.templates) for task in tasks} == {8}
    assert [task.name for task in tasks if task.case_sensitive] == ["capitalize"]
    assert all(y == x[::-1] for x, y in fv.load_task("reversed-word").pairs)
    assert ("input", "output") in tasks[0].pairs


def test_field_names_are_valid_task_values(tmp_path):
    antonyms = {"input": "output", "output": "input"} | {f"a{n}": f"b{n}" for n in range(20)}
    (tmp_path / "t.json").write_text(json.dumps(antonyms))
    (tmp_path / "t.csv").write_text("input,output\noutput,input\nwet,dry")
    assert fv.load_task(tmp_path / "t.json").pairs == list(antonyms.items())
    assert fv.load_task(tmp_path / "t.csv").pairs == [("output", "input"), ("wet", "dry")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.tsv", "Facts\nCOUNTRY\tA\ta\t Note\nPeru\t007\t\tlong"),
        ("t.json", '[{"Country": "Peru", "A": "007", "a": "", "Note": "long"}]'),
    ],
)
def test_read_frame_normalises_only_requested_column_names(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (record,) = read_frame(tmp_path / name, ["country", "A", "a"]).to_dict("records")
    assert record == {"country": "Peru", "A": "007", "a": "", "Note": "long"}


WORDS = ["word", "apple", "seventy", "quiet", "fishing pole"]


@pytest.mark.parametrize(
    ("make_pair", "is_case_sensitive"),
    [
        (lambda word: (word, word[0].upper()), True),
        (lambda word: (word, word[1].upper()), True),
        (lambda word: (word, word[-1].upper()), True),
        (lambda word: (word.upper(), word[0]), True),
        (lambda word: (word.upper(), word[-1]), True),
        (lambda word: (word, chr(ord(word[0]) + 1).upper()), True),
        (lambda word: (word, word.title()), True),
        (lambda word: (word.title(), word[-1].upper()), True),
        (lambda word: (word, word[0]), False),
        (lambda word: (word.title(), "Paris"), False),
        (lambda word: (word, "Haus"), False),
        (lambda word: (word, len(word)), False),
    ],
)
def test_case_sensitivity_is_inferred_from_pairs(make_pair, is_case_sensitive):
    assert fv.Task("t", map(make_pair, WORDS)).case_sensitive is is_case_sensitive
    overridden = fv.Task("t", map(make_pair, WORDS), case_sensitive=np.bool_(not is_case_sensitive))
    assert overridden.case_sensitive is not is_case_sensitive


@pytest.mark.parametrize(
    "pairs",
    [
        [("a", ["b", "c"]), (1, 2.5)],
        {"a": {"c", "b"}, np.int64(1): np.array([2.5])},
        np.array([["a", "b"], ["a", "c"], ["1", "2.5"]]),
        [{"output": ("b", "c"), "input": "a"}, {"input": 1, "output": 2.5}],
        pd.DataFrame({"note": None, "Output": ["b", "c", 2.5], "Input": ["a", "a", 1]}),
        pd.DataFrame([("a", "b"), ("a", "c"), (1, 2.5)]),
    ],
)
def test_task_accepts_pairs_in_any_container(pairs):
    task = fv.Task("t", pairs, np.array(["{x} is", "{x} to"]))
    assert task.answers == {"a": ["b", "c"], "1": ["2.5"]}
    assert task.templates == {"{x} is": "{x} is", "{x} to": "{x} to"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pairs": [("a", "b"), ("c", None)]}, "item 2 of pairs.*not None"),
        ({"pairs": pd.DataFrame({"input": [np.nan], "output": ["b"]})}, "not nan"),
        ({"pairs": [("a", pd.NA)]}, "not <NA>"),
        ({"pairs": [("a", [])]}, "list of answers"),
        ({"pairs": [(["a", "b"], "c")]}, "must be text"),
        ({"pairs": ["up", "on"]}, r"expected \(input, output\), not 'up'"),
        ({"pairs": [("a", "b", "c")]}, "expected"),
        ({"pairs": "pairs.csv"}, "use load_task"),
        ({"pairs": pd.DataFrame({"word": ["a"], "opposite": ["b"]})}, "no 'input'"),
        ({"name": ["a", "b"]}, "name must be"),
        ({"case_sensitive": "no"}, "case_sensitive must be"),
        ({"templates": []}, "templates is empty"),
        ({"templates": [Path("templates.txt")]}, "Each of templates"),
    ],
)
def test_task_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fv.Task(**{"name": "t", "pairs": PAIRS} | arguments)


def test_load_task_expands_home_and_rejects_path_list(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "t.csv").write_text("\n".join(CSV_LINES), encoding="utf-8")
    assert fv.load_task("~/t.csv").pairs == PAIRS
    with pytest.raises(ValueError, match="source must be one path"):
        fv.load_task(["antonym", "plural"])
