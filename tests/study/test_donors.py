"""A donor's factors and values are matched by name, and by order only where the names differ."""

import pandas as pd
import pytest
import tiny

import interact
from interact import Design
from interact.study.interventions.cell_matching import match_cells

HOST_TEMPLATE = "Hi {name}, from {A} to {B} is the same as from {C} to"
DONOR_TEMPLATE = "{name}: the interval from {A} to {B} is the interval from {C} to"
DAYS = tiny.DAYS[:4]
REPLICATES = [{"name": name} for name in ("John", "Mary")]


def create_study(model, template, names="ABC", days=DAYS, store=None, **options):
    options = {"cyclic": True, "answer": "C + B - A", "replicates": REPLICATES, "space": True} | options
    return interact.Study(model, Design(template, dict.fromkeys(names, days), **options), store=store, progress=False)


def run_transfers(host, donor):
    frames = [
        host.transplant(["A", "AB"], 1, donor=donor, at=["B", -1]),
        host.transplant("AB", 1, donor=donor, at=["B", -1], align=True),
        host.steer("AB", 1, donor=donor, deltas=1),
    ]
    return pd.concat(frames)[["replicate", "donor_replicate", "log_prob", "logit_diff"]]


@pytest.mark.parametrize(
    ("donor_template", "names", "days", "options"),
    [
        (DONOR_TEMPLATE, "CAB", DAYS[1:] + DAYS[:1], {}),
        (HOST_TEMPLATE, "BAC", DAYS[::-1], {"where": lambda A, C: (A, C) != ("Monday", "Tuesday")}),
    ],
    ids=["rotated grid", "reversed incomplete design"],
)
def test_transfer_is_invariant_to_order_of_donor_factors_and_values(any_model, donor_template, names, days, options):
    host = create_study(any_model, HOST_TEMPLATE, **options)
    expected = run_transfers(host, create_study(any_model, donor_template, **options))
    reordered = create_study(any_model, donor_template, names, days, **options)
    pd.testing.assert_frame_equal(run_transfers(host, reordered), expected, atol=2e-3)


def test_reversed_table_as_donor_leaves_the_scores_unedited(model):
    table = pd.DataFrame({"group": [*"aaabbb"], "i": [0, 1, 2] * 2, "day": tiny.DAYS[:6], "answer": tiny.DAYS[1:]})
    host, donor = (
        interact.Study(model, Design.from_table("from {day} to", rows, factors, space=True), progress=False)
        for rows, factors in [(table, ["group", "i"]), (table[::-1], ["i", "group"])]
    )
    scores = host.transplant(["group", "i", "group:i"], 1, donor=donor)
    assert scores.log_prob.tolist() == pytest.approx(scores.baseline_log_prob.tolist(), abs=1e-4)


def test_store_distinguishes_donors_with_the_same_tokens_and_other_names(any_model, tmp_path):
    host = create_study(any_model, HOST_TEMPLATE, store=tmp_path)
    swapped = create_study(any_model, HOST_TEMPLATE.format(name="{name}", A="{B}", B="{A}", C="{C}"), "BAC")
    host_log_prob, swapped_log_prob = (
        host.transplant("A", 1, donor=donor, seed=1).log_prob[0] for donor in (host, swapped)
    )
    assert swapped_log_prob == pytest.approx(
        create_study(any_model, HOST_TEMPLATE).transplant("A", 1, donor=swapped, seed=1).log_prob[0]
    )
    assert abs(host_log_prob - swapped_log_prob) > 0.01


@pytest.mark.parametrize(
    ("donor_values", "cyclic", "expected"),
    [
        ("wxyz", False, "wxyz"),
        ("DCBA", False, "ABCD"),
        ("dxay", False, "axyd"),
        ("xbcy", True, "xbcy"),
        ("xyzb", True, "zbxy"),
    ],
)
def test_match_cells_pairs_values_by_order_if_names_differ(donor_values, cyclic, expected):
    host, donor = (Design("{v}", {"v": list(values)}, cyclic=cyclic) for values in ("abcd", donor_values))
    assert "".join(donor_values[cell] for cell in match_cells(host, donor).cells) == expected


def test_match_cells_pairs_factors_by_order_if_names_differ():
    host = Design("{a} {b} {c}", dict.fromkeys("abc", (1, 2)))
    donor = Design("{x} {y} {a}", dict.fromkeys("xya", (1, 2)))
    assert match_cells(host, donor).axes == [2, 0, 1]


def test_match_cells_rejects_incompatible_donor():
    cycles = (Design("{v}", {"v": list(values)}, cyclic=True) for values in ("abcd", "axby"))
    sizes = (Design("{a} {b}", {"a": range(first), "b": range(5 - first)}) for first in (2, 3))
    cells = (
        Design(
            "{a} {b}", {"a": values, "b": values}, where=lambda a, b, values=values: (a, b) != (values[0], values[1])
        )
        for values in ([1, 2, 3], [3, 2, 1])
    )
    for designs, message in [(cycles, "other distances"), (sizes, "a has 2 values"), (cells, "other cells")]:
        with pytest.raises(interact.UnsupportedError, match=message):
            match_cells(*designs)


def test_donor_with_reordered_pairs_restores_baseline(any_model):
    table = pd.DataFrame({"clean": [f"from {day} to" for day in DAYS], "corrupted": "from May to", "answer": DAYS})
    host, donor = (
        interact.Study(any_model, Design.from_pairs(rows), progress=False) for rows in (table, table.iloc[[2, 0, 3, 1]])
    )
    frame = host.transplant("pair:version", 1, donor=donor, per_prompt=True)
    assert frame.log_prob.tolist() == pytest.approx(frame.baseline_log_prob.tolist(), abs=1e-4)


def test_projection_figure_rejects_two_designs(any_model):
    frames = [create_study(any_model, text).projection("AB", 1) for text in (HOST_TEMPLATE, DONOR_TEMPLATE)]
    with pytest.raises(ValueError, match="domain"):
        interact.plot.projection(pd.concat(frames))
    interact.plot.projection(pd.concat([frame.assign(domain=str(index)) for index, frame in enumerate(frames)]))
