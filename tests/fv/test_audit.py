import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from interact import fv


def make_synthetic_frame(within, between, seed=0):
    rng = np.random.default_rng(seed)
    pairs = list(itertools.permutations("abcdefgh", 2)) * 3
    groups = []
    for task, centre in zip("xyz", (-1, 0, 1), strict=True):
        x = 0.3 * rng.normal(size=len(pairs))
        scores = {"cosine": centre + x, "accuracy": between * centre + within * x + 0.2 * rng.normal(size=len(pairs))}
        groups.append(pd.DataFrame(pairs, columns=["source", "target"]).assign(task=task, **scores))
    return pd.concat(groups, ignore_index=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("within", "between", "is_confounded"),
    [(0.8, -1, True), (0, -1, True), (1, 1, False), (0.5, 2, False), (-1, 0, False), (0, 0, False)],
)
def test_audit_flags_reversed_and_spurious_trends_only(within, between, is_confounded, seed):
    result = fv.audit(make_synthetic_frame(within, between, seed))
    assert result.confounded is is_confounded
    assert (" is an artefact" in str(result)) is is_confounded


def test_audit_accepts_trend_with_restricted_range():
    frame = make_synthetic_frame(0, 0)
    rng = np.random.default_rng(0)
    x = frame.task.map({"x": 0.25, "y": 0.5, "z": 0.75}) + 0.02 * rng.normal(size=len(frame))
    result = fv.audit(frame.assign(cosine=x, accuracy=x + 0.07 * rng.normal(size=len(frame))))
    assert result.pooled_within_r < result.pooled_r / 2.5 and not result.confounded


def test_audit_resamples_rows_if_templates_are_few():
    result = fv.audit(make_synthetic_frame(0, 0).query("source in ['a', 'b'] and target in ['a', 'b']"))
    assert result.resampled == "rows" and np.ptp(result.pooled_interval) > 0.3


def test_audit_statistics_match_their_definitions():
    frame = make_synthetic_frame(0.5, -1).iloc[40:]
    result = fv.audit(frame)
    means = frame.groupby("task")[["cosine", "accuracy"]].transform("mean")
    centred = frame[["cosine", "accuracy"]] - means
    assert result.pooled_r == pytest.approx(frame.cosine.corr(frame.accuracy))
    assert result.within_r.to_dict() == pytest.approx(
        {t: rows.cosine.corr(rows.accuracy) for t, rows in frame.groupby("task")}
    )
    assert result.pooled_within_r == pytest.approx(centred.cosine.corr(centred.accuracy))
    assert result.between_r == pytest.approx(means.cosine.corr(means.accuracy))
    assert result.between_part == pytest.approx(
        means.cosine.cov(means.accuracy) / frame.cosine.std() / frame.accuracy.std()
    )
    dummies = pd.get_dummies(frame.task).astype(float)
    ssr_without_x, ssr_with_x = (
        np.linalg.lstsq(x, frame.accuracy)[1].item() for x in (dummies, dummies.assign(cosine=frame.cosine))
    )
    assert result.added_r2 == pytest.approx((ssr_without_x - ssr_with_x) / frame.accuracy.var() / (len(frame) - 1))


def test_intervals_widen_when_rows_share_templates():
    frame = make_synthetic_frame(0, 0).query("task == 'x'")
    rng = np.random.default_rng(0)
    for column in ("cosine", "accuracy"):
        frame = frame.assign(
            **{column: frame[column] + frame.target.map(dict(zip("abcdefgh", rng.normal(size=8), strict=True)))}
        )
    templates = fv.audit(frame)
    rows = fv.audit(frame.drop(columns=["source", "target"]))
    assert (templates.resampled, rows.resampled) == ("templates", "rows")
    assert np.ptp(templates.pooled_interval) > 3 * np.ptp(rows.pooled_interval)


def test_constant_group_has_nan_r_and_gate_affects_only_headline():
    frame = make_synthetic_frame(1, 1).assign(in_headline=lambda rows: rows.task != "z")
    frame.loc[frame.task == "z", "accuracy"] = 0.1
    result = fv.audit(frame)
    passed = frame[frame.in_headline]
    assert result.within_r.isna().tolist() == [False, False, True] and "no r: constant" in str(result)
    assert result.pooled_r == pytest.approx(frame.cosine.corr(frame.accuracy))
    assert result.headline_r == pytest.approx(passed.cosine.corr(passed.accuracy))
    assert result.excluded == ("z",) and "(z)" in result.verdict
    assert "no correlation to audit" in fv.audit(frame.assign(accuracy=0.0)).verdict


def test_dissociations_reports_rate_and_share_separately():
    frame = pd.DataFrame(
        {"task": list("aaaabb"), "cosine": [0.9, 0.9, 0.9, 0.1, 0.9, 0.8], "accuracy": [0, 0, 0.4, 0, 0.1, 0]}
    )
    table = fv.dissociations(frame).set_index("task")
    assert table.rate_given_high_cosine.tolist() == pytest.approx([2 / 3, 1, 3 / 4])
    assert table.share_of_dissociations.tolist() == pytest.approx([2 / 3, 1 / 3, 1])


def test_audit_error_names_missing_column():
    with pytest.raises(ValueError, match="no column 'similarity'"):
        fv.audit(make_synthetic_frame(0, 0), x="similarity")


def make_symmetric_frame(templates, layer_count, task_count):
    """Give both directions of a pair the same cosine, as `transfer` does. Only the task means are correlated."""
    rng = np.random.default_rng(0)
    rows = []
    for task, layer, pair in itertools.product(
        range(task_count), range(layer_count), itertools.combinations(templates, 2)
    ):
        cosine = task + 0.2 * rng.normal()
        for source, target in (pair, pair[::-1]):
            rows.append((f"task {task}", source, target, layer, cosine, task + 0.2 * rng.normal()))
    return pd.DataFrame(rows, columns=["task", "source", "target", "layer", "cosine", "accuracy"])


@pytest.mark.parametrize(
    ("templates", "layer_count", "task_count"),
    [("ab", 1, 1), ("ab", 1, 2), ("ab", 1, 12), ("ab", 2, 12), ("abc", 1, 3)],
)
def test_audit_verdict_is_too_few_below_min_point_count(templates, layer_count, task_count):
    result = fv.audit(make_symmetric_frame(templates, layer_count, task_count))
    assert "too few to tell" in result.verdict and "artefact" not in str(result) and result.confounded is False
    assert result.table()[["low", "high"]].isna().all(axis=None)


def test_small_group_has_no_interval_but_audit_has_verdict():
    frame = make_symmetric_frame("ab", 30, 3)
    result = fv.audit(frame[(frame.task != "task 0") | (frame.layer < 4)])
    assert result.confounded and result.within_intervals.low.isna().tolist() == [True, False, False]
    assert "no interval: too few points" in str(result)


def test_audit_verdict_is_too_few_if_interval_contains_zero_and_pooled_r():
    task = np.repeat([0, 1], 6)
    cosine = 3 * task + np.tile([-1, -1, 0, 0, 1, 1], 2)
    accuracy = 2 * task + np.tile([-1.5, 0.5, -1, 1, -0.5, 1.5], 2)
    frame = pd.DataFrame({"task": task, "cosine": cosine, "accuracy": accuracy})
    result = fv.audit(frame)
    low, high = result.pooled_within_interval
    assert low < 0 < result.pooled_interval[0] < result.pooled_r < high
    assert "too few to tell" in result.verdict and not result.confounded


@pytest.mark.parametrize("function", [fv.audit, fv.dissociations])
@pytest.mark.parametrize("column", ["cosine", "accuracy", "task", "model"])
def test_missing_values_are_rejected(function, column):
    frame = make_synthetic_frame(0, 0).assign(model="a")
    frame.loc[3, column] = None
    with pytest.raises(ValueError, match=f"'{column}' has no value in 1 of 504 rows"):
        function(frame)


def test_models_are_never_pooled():
    first_model = make_synthetic_frame(1, -1).assign(model="a")
    second_model = make_synthetic_frame(0, 0, seed=1).assign(model="b")
    with pytest.raises(ValueError, match="several models"):
        fv.audit(pd.concat([first_model, second_model]))
    assert fv.audit(pd.concat([first_model, second_model]), group="model").within_r.index.tolist() == ["a", "b"]
    table = fv.dissociations(pd.concat([first_model, second_model]))
    pd.testing.assert_frame_equal(table[table.model == "a"].drop(columns="model"), fv.dissociations(first_model))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (fv.audit, {"frame": "transfer.csv"}),
        (fv.audit, {"x": ["cosine", "layer"]}),
        (fv.audit, {"group": np.array(["task", "source"])}),
        (fv.audit, {"seed": [0, 1]}),
        (fv.dissociations, {"frame": [make_synthetic_frame(0, 0)]}),
        (fv.dissociations, {"cosine": np.array([0.5, 0.8])}),
        (fv.dissociations, {"accuracy": "0.4"}),
    ],
)
def test_invalid_argument_error_names_parameter(function, arguments):
    (name,) = arguments
    with pytest.raises(ValueError, match=f"^{name} must be one"):
        function(**{"frame": make_synthetic_frame(0, 0)} | arguments)


def read_published_frame(name):
    frame = pd.read_csv(Path(__file__).parents[2] / "figures" / "function-vectors" / f"{name}.csv")
    return frame[frame.model == frame.model.iloc[0]]


@pytest.mark.parametrize("summarise", [fv.audit, fv.dissociations])
def test_conflicting_runs_are_rejected_and_duplicate_rows_count_once(summarise):
    frame = read_published_frame("transfer")
    with pytest.raises(ValueError, match="different numbers for the same condition"):
        summarise(pd.concat([frame, frame.assign(accuracy=frame.accuracy / 2)]))
    assert str(summarise(pd.concat([frame, frame.head(100)]))) == str(summarise(frame))


def test_audit_pools_runs_only_if_they_are_its_groups():
    frame = read_published_frame("transfer")
    runs = pd.concat([frame.assign(domain="a"), frame.assign(domain="b", accuracy=frame.accuracy / 2)])
    with pytest.raises(ValueError, match="several domains"):
        fv.audit(runs)
    assert fv.audit(runs, group="domain").pooled_r == pytest.approx(runs.cosine.corr(runs.accuracy))
    assert fv.audit(frame.assign(domain=frame.task)).pooled_r == fv.audit(frame).pooled_r

    iid = read_published_frame("iid")
    with pytest.raises(ValueError, match="different numbers for the same condition"):
        fv.audit(pd.concat([iid, iid.assign(layer=iid.layer + 1, accuracy=iid.accuracy / 2)]), x="few_shot")
