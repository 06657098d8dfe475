"""Every valid design file gets a page with every section. INTERACT_REPORT_SEEDS=500 samples more of them."""

import itertools
import json
import os
import random

import pandas as pd
import pytest
import tiny
from report_pages import read_sections

import interact

WORDS = [*tiny.DAYS, "January", "March", "April", "May", "June", "July", "August", "October", "John", "Mary", "Paul"]
"""Each is one token of the tiny tokenizer after a space."""
SECTIONS_WITH_FIGURES = [
    "Where each term is made",
    "How large and how organised the terms are",
    "The prompts in the plane",
]
SECTIONS_THAT_NEED_ANSWERS = ["The circuit", "Which terms the model uses", "Which components write each term"]
AGREEMENT = """
template = "to {subject} from the {attractor}"
[factors.noun]
first = { singular = "Monday", plural = "May" }
second = { singular = "Friday", plural = "June" }
third = { singular = "Sunday", plural = "July" }
[factors.number]
one = { subject = "{singular}", answer = "is", foil = "to" }
many = { subject = "{plural}", answer = "to", foil = "is" }
[factors.other]
near = { attractor = "John" }
far = { attractor = "Mary" }
"""


def format_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {format_toml(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(format_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def sample_factors(rng, count):
    names = rng.choice([["A", "B", "C"], ["who", "day", "month"]])[:count]
    return {name: rng.sample(WORDS, rng.randint(2, 4)) for name in names}


def sample_template(rng, slots):
    words = [f"{{{slot}}}" for slot in slots] + rng.choices(["to", "from", "is"], k=rng.randint(0, 3))
    return " ".join(["to", *rng.sample(words, len(words))])


def sample_scoring(rng, factors):
    """Return the answer and the foil: a factor's value, a constant or a set."""
    answer = rng.choice([f"{{{rng.choice(list(factors))}}}", ["to"], ["to", "is"]])
    has_foil = isinstance(answer, list) or rng.random() < 0.5
    return {"answer": answer} | ({"foil": ["from"]} if has_foil else {})


def sample_grid(rng, directory):
    factors = sample_factors(rng, rng.randint(2, 3))
    design = {"template": sample_template(rng, factors), "factors": factors, **sample_scoring(rng, factors)}
    if rng.random() < 0.5:
        design["replicates"] = [design["template"], f"from {design['template']} is"]
    return design | rng.choice([{}, {"order": 1}])


def sample_one_factor(rng, directory):
    factors = sample_factors(rng, 1)
    return {"template": sample_template(rng, factors), "factors": factors, **sample_scoring(rng, factors)}


def sample_cycle(rng, directory):
    answer = rng.choice(["A", "2*B - A", "C + B - A"])
    factors = dict.fromkeys("ABC"[: max(answer.count(" ") // 2 + 1, rng.randint(1, 2))], tiny.DAYS[: rng.randint(3, 4)])
    return {"template": sample_template(rng, factors), "factors": factors, "cyclic": True, "answer": answer}


def sample_records(rng, directory):
    """Return a design in which one factor's records select a field of another's, so that neither is a slot."""
    words = iter(rng.sample(WORDS, len(WORDS)))
    items = {f"item{index}": {"left": next(words), "right": next(words)} for index in range(rng.randint(2, 4))}
    sides = {
        "first": {"shown": "{left}", "answer": "{right}", "foil": "{left}"},
        "second": {"shown": "{right}", "answer": "{left}", "foil": "{right}"},
    }
    extra_factors = sample_factors(rng, rng.randint(0, 1))
    factors = [("item", items), ("side", sides), *extra_factors.items()]
    return {
        "template": sample_template(rng, ["shown", *extra_factors]),
        "factors": dict(rng.sample(factors, len(factors))),
    }


def sample_computed_slots(rng, directory):
    factors = sample_factors(rng, rng.randint(2, 3))
    first, second, *others = rng.sample(list(factors), len(factors))
    slots = {"phrase": f"{{{first}}} to {{{second}}}", "echo": f"{{{first}}}"}
    template = sample_template(rng, ["phrase", *others, *["echo"] * rng.randint(0, 1)])
    return {"template": template, "factors": factors, "slots": slots, "answer": "echo"}


def sample_table(rng, directory):
    """Return a design whose table lacks some rows and some answers. The first row and column are complete."""
    factors = sample_factors(rng, 2)
    table = pd.DataFrame(itertools.product(*factors.values()), columns=list(factors))
    table["answer"] = ["to", "from", *rng.choices(["to", "from", "is"], k=len(table) - 2)]
    optional_rows = list(table.index[(table[list(factors)] != table.loc[0, list(factors)]).all(axis=1)])
    dropped_row, *rows_without_answer = rng.sample(optional_rows, rng.randint(1, len(optional_rows)))
    table.loc[rows_without_answer, "answer"] = None
    table.drop(index=dropped_row).to_csv(directory / "cells.csv", index=False)
    return {"template": sample_template(rng, factors), "table": "cells.csv", "factors": list(factors)}


def sample_pairs(rng, directory):
    rows = []
    for _ in range(rng.randint(2, 6)):
        answer, foil, other = rng.sample(WORDS, 3)
        template = sample_template(rng, ["name", "other"])
        prompts = {
            "clean": template.format(name=answer, other=other),
            "corrupted": template.format(name=foil, other=other),
        }
        rows.append(prompts | {"answer": answer, "foil": foil})
    pd.DataFrame(rows).drop(columns=["foil"] * rng.randint(0, 1)).to_csv(directory / "pairs.csv", index=False)
    return {"pairs": "pairs.csv"}


def sample_without_answers(rng, directory):
    design = rng.choice([sample_grid, sample_one_factor, sample_cycle, sample_computed_slots])(rng, directory)
    return {key: value for key, value in design.items() if key not in ("answer", "foil")}


GENERATORS = [
    sample_grid,
    sample_one_factor,
    sample_cycle,
    sample_records,
    sample_computed_slots,
    sample_table,
    sample_pairs,
    sample_without_answers,
]


def assert_complete_report(model, directory, **options):
    design = interact.Design.from_file(directory / "design.toml")
    interact.Study(model, design, progress=False).report(directory, **options)
    sections = read_sections(directory)
    assert {"What was run", "What was found", "Settings"} < set(sections)
    headings = [*SECTIONS_WITH_FIGURES, *["Where a patch restores the answer"] * design.is_paired]
    for heading in headings + SECTIONS_THAT_NEED_ANSWERS * bool(design.answers):
        assert "<figure " in sections[heading], sections[heading]
    for heading in SECTIONS_THAT_NEED_ANSWERS * (not design.answers):
        assert "need right answers" in sections[heading]
    assert "nan" not in sections["What was found"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("INTERACT_REPORT_SEEDS", len(GENERATORS)))))
def test_random_design_file_gets_every_section(any_model, tmp_path, seed):
    rng = random.Random(seed)
    design = GENERATORS[seed % len(GENERATORS)](rng, tmp_path)
    text = "\n".join(f"{key} = {format_toml(value)}" for key, value in design.items())
    print(text)
    (tmp_path / "design.toml").write_text(text)
    assert_complete_report(
        any_model, tmp_path, layers=rng.sample(range(3), rng.randint(1, 2)), deep=rng.random() < 0.25
    )


def test_projection_prompts_show_slots_determined_by_term(any_model, tmp_path):
    (tmp_path / "design.toml").write_text(AGREEMENT)
    study = interact.Study(any_model, interact.Design.from_file(tmp_path / "design.toml"), progress=False)
    prompts = study.projection(["noun:number", "number:other"], 1).groupby("term").prompt.agg(list)
    assert prompts["whole"] == study.design.prompts()
    assert prompts["noun:number"][:2] == ["to Monday from the [any attractor]", "to May from the [any attractor]"]
    assert prompts["number:other"][1:3] == [
        "to [any subject] from the Mary (number = one, other = far)",
        "to [any subject] from the John (number = many, other = near)",
    ]
    assert_complete_report(any_model, tmp_path, layers=1)


def test_page_explains_values_below_noise(tmp_path):
    hf_model = tiny.make_hf_model(tiny.make_config("llama"))
    for layer in hf_model.model.layers:
        layer.self_attn.o_proj.weight *= 1e-7  # the slots then meet only at the size of rounding errors
    hf_model.save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    model = interact.load_model(str(tmp_path / "model"), device="cpu")
    interact.Study(model, tiny.make_design(days=4, replicates=1), progress=False).report(tmp_path, layers=1)
    sections = read_sections(tmp_path)
    assert "ABC does not exceed the model's rounding noise at any token" in sections["What was found"]
    assert all("Some values are empty" in sections[heading] for heading in SECTIONS_WITH_FIGURES)
    assert "under the rounding noise" in sections["Which components write each term"]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_paired_design_is_scored_on_clean_prompts(any_model, tmp_path, is_reversed):
    """The last token differs, so patching it after the last layer recovers the whole effect, if that is positive."""
    prompts = [f"{name} to {{}}" for name in ("to John", "to Mary", "to Paul")]
    clean, corrupted = ([prompt.format(day) for prompt in prompts] for day in ("Monday", "Friday"))
    differences = (any_model(clean)[:, -1] - any_model(corrupted)[:, -1]).mean(0)
    word_ids = [any_model.tokenizer.encode(f" {word}", add_special_tokens=False)[0] for word in WORDS]
    ranking = differences[word_ids].argsort(descending=not is_reversed).tolist()
    table = pd.DataFrame({"clean": clean, "corrupted": corrupted})
    design = interact.Design.from_pairs(table.assign(answer=WORDS[ranking[0]], foil=WORDS[ranking[-1]]), space=True)
    interact.Study(any_model, design, progress=False).report(tmp_path, layers=2)

    clean_logits = any_model(clean)[:, -1]
    logit_diff = (clean_logits[:, word_ids[ranking[0]]] - clean_logits[:, word_ids[ranking[-1]]]).mean()
    sections = read_sections(tmp_path)
    assert clean[0] in sections["What was run"] and corrupted[0] in sections["What was run"]
    assert f"Its logit difference is {logit_diff:.2f}." in sections["What was found"]
    expected = "recovers is undefined" if is_reversed else "of the effect at the last token in layer 2."
    assert expected in sections["What was found"] and " is made " not in sections["What was found"]
    assert ("Some values are empty" in sections["Where a patch restores the answer"]) == is_reversed
