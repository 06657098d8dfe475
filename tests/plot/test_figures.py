"""Tests of the figures and of `interact.windows`."""

import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny

import interact
from interact import plot
from interact.report import findings


def make_ablations(baseline=0.7, **curves):
    rows = [(term, layer, top1) for term, curve in curves.items() for layer, top1 in enumerate(curve)]
    return pd.DataFrame(rows, columns=["term", "layer", "top1"]).assign(replicate=0, baseline_top1=baseline, chance=0.1)


def test_windows_apply_documented_thresholds():
    strong = make_ablations(AB=[0.4, 0.7, 0.4, 0.2, 0.5, 0.7], ABC=[0.7, 0.7, 0.7, 0.6, 0.3, 0.1])
    weak = make_ablations(AB=[0.7, 0.6, 0.7], ABC=[0.7, 0.7, 0.1])
    near_chance = make_ablations(0.15, AB=[0.15, 0.0, 0.15], ABC=[0.15, 0.15, 0.0])
    windows = interact.windows(
        pd.concat([strong.assign(model="a"), weak.assign(model="b"), near_chance.assign(model="c")])
    )
    assert windows.summary.tolist() == [
        "AB window: layers 2 to 3. Hand-off to ABC: layer 4.",
        "AB window: none. Hand-off to ABC: layer 2.",
        "AB window: none. Hand-off to ABC: none.",
    ]


def test_sweep_draws_mean_and_central_80_percent_band():
    frame = pd.concat([make_ablations(AB=[r / 10, 0.5]).assign(replicate=r) for r in range(11)])
    band, line, unedited, chance = plot.sweep(frame, "top1").data
    np.testing.assert_allclose([*band.y, *line.y, unedited.y[0], chance.y[0]], [0.1, 0.5, 0.5, 0.9, 0.5, 0.5, 0.7, 0.1])


def test_sweep_separates_conditions_and_keeps_term_colour(any_model):
    study = interact.Study(any_model, tiny.make_design(replicates=1), progress=False)
    steering_traces = [
        trace
        for trace in plot.sweep(study.steer("AB", deltas=[1, 2], control=True)).data
        if trace.name.startswith("AB")
    ]
    assert [trace.name for trace in steering_traces] == [
        "AB, δ = 1",
        "AB, δ = 1, random",
        "AB, δ = 2",
        "AB, δ = 2, random",
    ]
    geometry_traces = [trace for trace in plot.geometry(study.geometry()).data if trace.name == "AB"]
    assert len({trace.line.color for trace in steering_traces + geometry_traces}) == 1
    prompts = study.steer("AB", 1, deltas=[1], per_prompt=True)
    assert plot.steering(prompts).data[0].y[0] == pytest.approx(prompts.delta_m3.median())


def test_attribution_joins_models_with_different_key_layers(any_model):
    study = interact.Study(any_model, tiny.make_design(replicates=1), progress=False)
    frames = [study.attribute("AB", layer).assign(model=name) for name, layer in [("small", 1), ("large", 2)]]
    assert [sum(bars.x) for bars in plot.attribution(pd.concat(frames)).data] == pytest.approx([1, 1], abs=1e-4)


def test_find_key_layer_minimises_log_prob():
    ablations = make_ablations(AB=[0.1, 0.7, 0.7], ABC=[0.7] * 3).assign(log_prob=[-1, -3, -2, -1, -2, -9])
    controls = ablations.assign(log_prob=[-20, 0, 0, 0, 0, 0], control=True)
    assert findings.find_key_layer(pd.concat([ablations, controls]), "AB") == 1
    with pytest.raises(ValueError, match="no ablation of BC"):
        findings.find_key_layer(ablations, "BC")
    with pytest.raises(ValueError, match="several values of 'model'"):
        findings.find_key_layer(pd.concat([ablations.assign(model="a"), ablations.assign(model="b")]), "AB")


CSV_FILES = {
    "accuracy": "paper/accuracy_gamma",
    "alignment": "function-vectors/alignment",
    "attention": "positions/attention",
    "attribution": "components/components",
    "circuit": "circuits/ioi_trace",
    "geometry": "components/null",
    "handoff": "paper/handoff",
    "head_map": "positions/patch_heads",
    "iid": "function-vectors/iid",
    "knockout": "components/knockout",
    "lens": "task-vectors/lens",
    "neurons": "components/neurons",
    "norms": "paper/table_5",
    "patching": "function-vectors/patching",
    "projection": "paper/projection_main",
    "relations": "components/relations",
    "repeatability": "components/repeatability",
    "steering": "paper/steer_by_4",
    "steering_map": "paper/steer_all",
    "sweep": "paper/ablate_main",
    "token_map": "positions/patch_tokens",
    "transfer": "function-vectors/transfer",
    "transfer_map": "function-vectors/transfer",
}
FIGURE_NAMES = sorted(set(plot.__all__) - {"page"})


def load_frame(name):
    """Load a published single-model frame that the figure `name` accepts."""
    return pd.read_csv(Path(__file__).parents[2] / "figures" / f"{CSV_FILES[name]}.csv")


def halve_scores(frame):
    scores = frame.select_dtypes(float).columns.difference(["alpha", "chance", "frequency"])
    return frame.assign(**{column: frame[column] / 2 for column in scores})


def get_trace_data(figure):
    """Return the x, y and z values of each trace, independently of subplot and order."""
    traces = [trace.to_plotly_json() for trace in figure.data]
    return sorted(str([np.asarray(trace.get(axis)).tolist() for axis in "xyz"]) for trace in traces)


@pytest.mark.parametrize("name", FIGURE_NAMES)
def test_joined_models_match_separate_figures(name):
    draw = getattr(plot, name)
    first_frame = load_frame(name).assign(model="lab/gpt2")
    second_frame = halve_scores(first_frame).assign(model="runs/mine/gpt2")
    joined_figure = draw(pd.concat([first_frame, second_frame]))
    assert [title.text for title in joined_figure.layout.annotations[:2]] == ["lab/gpt2", "mine/gpt2"]
    assert get_trace_data(joined_figure) == sorted(
        get_trace_data(draw(first_frame)) + get_trace_data(draw(second_frame))
    )
    named_figure, unnamed_figure = draw(first_frame), draw(first_frame.drop(columns="model"))
    assert get_trace_data(named_figure) == get_trace_data(unnamed_figure)
    assert ("gpt2" in (named_figure.layout.title.text or "")) == CSV_FILES[name].startswith(
        ("function-vectors", "task-vectors")
    )


@pytest.mark.parametrize("name", FIGURE_NAMES)
def test_figure_rejects_conflicting_rows_and_missing_model(name):
    frame = load_frame(name)
    with pytest.raises(ValueError, match="`model` or `domain` column"):
        getattr(plot, name)(pd.concat([frame, halve_scores(frame)]))
    with pytest.raises(ValueError, match="'model' has no value"):
        getattr(plot, name)(pd.concat([frame, halve_scores(frame).drop(columns="model")]))


def test_windows_reject_conflicting_rows_and_missing_model():
    frame = load_frame("sweep")
    with pytest.raises(ValueError, match="`model` or `domain` column"):
        interact.windows(pd.concat([frame, halve_scores(frame)]))
    with pytest.raises(ValueError, match="'model' has no value"):
        interact.windows(pd.concat([frame, frame.drop(columns="model")]))
    pd.testing.assert_frame_equal(interact.windows(pd.concat([frame, frame[frame.layer < 3]])), interact.windows(frame))


@pytest.mark.parametrize("name", ["projection", "transfer_map"])
def test_slider_starts_at_layer_common_to_all_models(name):
    frame = load_frame(name)
    last_common_layer = sorted(frame.layer.unique())[1]
    slider = getattr(plot, name)(
        pd.concat([frame, frame[frame.layer <= last_common_layer].assign(model="small")])
    ).layout.sliders[0]
    assert len(slider.steps) == frame.layer.nunique() and int(slider.steps[slider.active].label) <= last_common_layer


def test_sweep_matches_beside_and_windows_by_model():
    early = make_ablations(AB=[0.1, 0.7, 0.7], ABC=[0.7] * 3).assign(model="a")
    late = make_ablations(AB=[0.7, 0.7, 0.1], ABC=[0.7] * 3).assign(model="b")
    joined = pd.concat([early, late])
    figure = plot.sweep(late, "top1", beside=joined, windows=interact.windows(joined))
    assert [list(trace.y) for trace in figure.data if trace.name == "AB, no donor"] == [[0.7, 0.7, 0.1]]
    assert [shape.x0 for shape in figure.layout.shapes] == [1.5]
    shapes = plot.sweep(joined, "top1", windows=interact.windows(joined)).layout.shapes
    assert [(shape.xref, shape.x0) for shape in shapes] == [("x", -0.5), ("x2", 1.5)]
    with pytest.raises(ValueError, match="beside is of the model 'a'"):
        plot.sweep(late, "top1", beside=early)
    with pytest.raises(ValueError, match="windows cannot be matched"):
        plot.sweep(joined, "top1", windows=interact.windows(early.drop(columns="model")))


def test_joined_experiments_get_separate_lines_or_panels():
    def get_legend_names(figure):
        return [trace.name for trace in figure.data if trace.showlegend]

    base_frame = make_ablations(AB=[0.1, 0.7])
    joined = [
        base_frame,
        base_frame.assign(control=True),
        base_frame.assign(k=2),
        base_frame.drop(columns="term").assign(edit="mine"),
    ]
    assert set(get_legend_names(plot.sweep(pd.concat(joined), "top1"))) > {"AB", "AB, random", "AB, k = 2.0", "mine"}

    handoff_frame = load_frame("handoff").assign(ablated_layer=1)
    handoff_names = get_legend_names(
        plot.handoff(pd.concat([handoff_frame, halve_scores(handoff_frame).assign(ablated_layer=2)]))
    )
    assert {"ABC, ablated layer = 1", "ABC, ablated layer = 2"} < set(handoff_names)

    for name in ("norms", "attribution", "relations"):
        frame = load_frame(name).assign(layer=1)
        two_layer_frame = pd.concat([frame, halve_scores(frame).assign(layer=2)])
        figure = getattr(plot, name)(pd.concat([two_layer_frame, two_layer_frame.assign(model="other")]))
        assert len(figure.data) == 4 * len(getattr(plot, name)(frame).data)

    with pytest.raises(ValueError, match="differ in 'term'"):
        plot.accuracy(load_frame("sweep"), by="layer")
    with pytest.raises(ValueError, match="differ in 'term'"):
        plot.accuracy(load_frame("sweep").assign(predicted="May"), by="layer")


def test_missing_values_are_drawn_as_gaps():
    frame = load_frame("geometry").query("term == 'AB'")
    frame = frame.assign(layer=pd.factorize(frame.layer)[0]).query("layer < 5").copy()
    fractions = [column for column in frame if column.startswith(("cluster_", "mode_"))]
    frame.loc[frame.layer == 2, fractions] = np.nan
    traces = plot.geometry(frame, "cluster_fraction").data
    curve = next(trace for trace in traces if trace.name == "AB")
    assert np.isnan(curve.y).tolist() == [False, False, True, False, False]
    assert {frozenset(trace.x) for trace in traces if trace.fill} == {frozenset([0, 1]), frozenset([3, 4])}
    empty_figure = plot.geometry(frame[frame.layer == 2], "cluster_fraction")
    assert [len(trace.y) for trace in empty_figure.data] == [0]

    points = load_frame("projection")
    points.loc[points.term == "AB", ["pc1", "pc2"]] = np.nan
    point_count = sum(np.isfinite(trace.x).sum() for trace in plot.projection(points, layer=points.layer.min()).data)
    assert point_count == points[points.layer == points.layer.min()].pc1.count()


@pytest.mark.parametrize("name", FIGURE_NAMES)
def test_figure_rejects_wrong_argument_type_by_name(name):
    draw = getattr(plot, name)
    frame_parameter, *other_parameters = inspect.signature(draw).parameters
    frame = load_frame(name)
    for parameter in [frame_parameter, *other_parameters]:
        # Unwrapped, since beartype would reject these values first.
        call = inspect.unwrap(draw) if parameter in ("frames", "beside", "fractions") else draw
        for value in ([1, 2], np.array([1, 2]), Path("table.csv"), True):
            with pytest.raises(ValueError, match=f"{parameter} must be one"):
                call(**{frame_parameter: frame} | {parameter: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.transfer(load_frame("transfer"), fits="per task"), "Unknown fits"),
        (lambda: plot.attribution(load_frame("attribution"), top=0), "top must be at least 1"),
        (lambda: plot.handoff(load_frame("handoff"), term="D"), "no term 'D'"),
        (lambda: plot.geometry(load_frame("geometry"), "relation"), "'relation' must hold numbers"),
        (lambda: plot.sweep({"a": load_frame("sweep")}, beside={"b": load_frame("sweep")}), "beside has the title 'b'"),
        (lambda: plot.sweep(load_frame("sweep"), windows=load_frame("sweep")), "windows must be a frame from"),
        (lambda: interact.windows(load_frame("sweep"), early=["AB", "BC"]), "early must be one"),
        (lambda: plot.page(["a", "b"], {}), "title must be one"),
        (lambda: plot.page("a", {"b": [Path("c.png")]}), r"sections\['b'\] must be one string"),
        (lambda: plot.page("a", {"b": [{"c": "d"}]}), r"sections\['b'\] must hold text"),
    ],
)
def test_invalid_argument_value_is_named_in_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_list_argument_accepts_scalar_or_array():
    frame = load_frame("geometry")
    assert plot.geometry(frame, np.array(["mode_fraction"])) == plot.geometry(frame, "mode_fraction")
    figure = plot.sweep(make_ablations(AB=[0.5]), "top1")
    page_from_scalars = plot.page("t", {"a": "Words", "b": frame, "c": figure}, "Take care")
    assert page_from_scalars == plot.page("t", {"a": ["Words"], "b": [frame], "c": [figure]}, np.array(["Take care"]))


def test_sweep_by_column_draws_panel_per_group(any_model):
    design = interact.Design("{A} {B} to", {"A": ["to", "from"], "B": ["May", "June"]}, answer="B", foil=["July"])
    frame = interact.Study(any_model, design, mixed_widths=True, progress=False).ablate("B", by="A")
    figure = interact.plot.sweep(frame, "prob_diff", by="A")
    lines = [trace for trace in figure.data if trace.name == "B"]
    for line, (_, rows) in zip(lines, frame.groupby("A", sort=False), strict=True):
        assert list(line.y) == pytest.approx(rows.prob_diff.tolist())
    chance = [trace for trace in interact.plot.sweep(frame, "choice", by="A").data if trace.name == "chance"]
    assert {trace.y[0] for trace in chance} == {0.5}


def test_heatmaps_index_values_by_layer_and_token_or_head(any_model):
    templates = [" from {A} to {B} is", " from {A} is from to {B} to is"]
    design = interact.Design(templates[0], dict.fromkeys("AB", tiny.DAYS[:3]), answer="A", replicates=templates)
    study = interact.Study(any_model, design, progress=False)
    frame = study.ablate("A", [0, 2], at="all")
    figure = plot.token_map(frame)
    slots = ["Monday <b>A</b>", "Monday <b>B</b>"]
    assert figure.layout.xaxis.ticktext == (slots[0], "to", "from", "to", slots[1], "to", "is")
    slot_b_rows = frame.query("layer == 0 and at == 'B'")
    assert figure.data[0].z[0, 4] == pytest.approx((slot_b_rows.log_prob - slot_b_rows.baseline_log_prob).mean())

    shares = study.attribute("A", 1, at=["B", -1])
    expected = shares.query("at == 'B'").groupby("component").share.mean()
    _, slot_b_heatmap = plot.head_map(shares).data
    assert [slot_b_heatmap.z[1, 2], slot_b_heatmap.z[0, 4]] == pytest.approx([expected["L1.H2"], expected["L0.MLP"]])
    assert len(plot.attribution(shares).data) == 2
    grouped_frame = study.ablate("A", components=["L1.H0", "embedding"], at=["A", "B"], by="B")
    assert [trace.y.tolist() for trace in plot.token_map(grouped_frame, by="B").data] == [["embedding", "L1.H0"]] * 3


def test_many_ordered_values_use_colourbar_instead_of_legend(any_model):
    design = interact.Design("{A} {B} to", {"A": range(10, 40), "B": ["May", "June"]}, answer="A", space=True)
    study = interact.Study(any_model, design, mixed_widths=True, progress=False)
    for figure in (plot.projection(study.projection(layers=1)), plot.sweep(study.steer_to("A", layers=[0, 1]))):
        (bar,) = (trace.marker for trace in figure.data if trace.marker.colorbar.title.text)
        assert (bar.cmin, bar.cmax) == (10, 39) and sum(bool(trace.showlegend) for trace in figure.data) <= 3
        assert len({trace.line.color or str(trace.marker.color) for trace in figure.data}) > 30


def test_projection_aligns_signs_fixes_aspect_and_separates_palettes():
    frame = load_frame("projection").query("layer == 22")
    figure = plot.projection(pd.concat([frame, frame.assign(layer=23, pc1=-frame.pc1)]))
    first_step, second_step = (step.args[0] for step in figure.layout.sliders[0].steps)
    assert first_step == second_step and figure.layout.yaxis2.scaleanchor == "x2"
    answers, offsets = (
        {trace.marker.color for trace in figure.data if trace.name.startswith(name)} for name in ("answer", "B - A")
    )
    assert (len(answers), len(offsets)) == (7, 6) and not answers & offsets


def test_bar_charts_show_totals_and_outline_zero_bars():
    frame = load_frame("relations").query("term == 'AB'")
    (totals,) = (trace for trace in plot.relations(frame).data if trace.text is not None)
    assert float(totals.text[-1]) == round(frame.cluster_fraction.max(), 2)
    assert all(bars.marker.line.width for bars in plot.iid(load_frame("iid")).data)
    assert plot.sweep(make_ablations(AB=[0.1, 0.7]), "top1").layout.xaxis.dtick == 1


def test_shares_pivot_to_layers_and_heads(any_model):
    shares = interact.Study(any_model, tiny.make_design(days=3, replicates=1), progress=False).attribute("AB", 2)
    share_by_component = shares.set_index("component").share
    heads = shares.pivot_table("share", "component_layer", "index")
    assert heads.shape == (3, 4) and heads.loc[0, 0] == share_by_component["L0.H0"]
    assert shares.pivot(index="component_layer", columns="index", values="share").count().sum() == len(shares)


PER_PROMPT_FIGURES = {
    "sweep": (lambda study: study.ablate("AB", [0, 1], per_prompt=True), lambda frame: plot.sweep(frame, "log_prob")),
    "token_map": (lambda study: study.ablate("A", 1, at=["B", -1], per_prompt=True), plot.token_map),
    "head_map": (lambda study: study.ablate("A", components=["L1.H0", "L1.MLP"], per_prompt=True), plot.head_map),
    "steering": (lambda study: study.steer("AB", 1, deltas=[1], per_prompt=True), plot.steering),
}


@pytest.mark.parametrize("name", PER_PROMPT_FIGURES)
def test_joined_per_prompt_runs_are_compared_prompt_by_prompt(any_model, name):
    measure, draw = PER_PROMPT_FIGURES[name]
    first, second = (
        measure(interact.Study(any_model, make_design(days=3, replicates=1), progress=False))
        for make_design in (tiny.make_design, tiny.make_donor_design)
    )
    renamed = second.rename(columns={"A": "start", "B": "end", "C": "query"})
    other_weights = first.assign(log_prob=second.log_prob, delta_m3=second.delta_m3)
    other_prompts = second.replace(dict(zip(tiny.DAYS[:3], tiny.DAYS[3:], strict=False)))
    annotated = [first.assign(run=1), other_weights.assign(run=2)]
    for runs in ([first, other_weights], annotated, [first, other_prompts], [first, renamed]):
        with pytest.raises(ValueError, match="different numbers for the same condition"):
            draw(pd.concat(runs))
    assert len(draw(pd.concat([first, first])).data) == len(draw(first).data)
    separate_traces = sorted(get_trace_data(draw(first)) + get_trace_data(draw(second)))
    assert get_trace_data(draw(pd.concat([first, renamed.assign(model="other")]))) == separate_traces


def test_windows_compare_per_prompt_runs():
    prompts = [make_ablations(AB=[top1, 1], ABC=[1, top1]).assign(day=day) for day, top1 in [("May", 0), ("June", 1)]]
    frame = pd.concat(prompts).assign(answer="July", predicted="July")
    frame = frame[["layer", "term", "day", "answer", "predicted", "top1", "baseline_top1", "chance"]]
    assert interact.windows(frame).summary.item() == "AB window: layers 0 to 0. Hand-off to ABC: layer 1."
    with pytest.raises(ValueError, match=r"same condition \(layer = 0, term = AB, day = May\)"):
        interact.windows(pd.concat([frame, frame.assign(top1=1)]))


def test_revisions_are_drawn_in_frame_order():
    revisions = ["step512", "step1000", "refs/pr/1"]
    frames = [make_ablations(AB=[index / 4]).assign(model=f"lab/pythia@{name}") for index, name in enumerate(revisions)]
    figure = plot.sweep(pd.concat(frames), "top1")
    assert [title.text for title in figure.layout.annotations[:3]] == [f"pythia@{name}" for name in revisions]
    curves = [(trace.xaxis, trace.y[0]) for trace in figure.data if trace.name == "AB"]
    assert curves == [("x", 0), ("x2", 0.25), ("x3", 0.5)]


@pytest.mark.parametrize("values", [[1234567.25, 1234567.75], [0.0001, 0.0002], ["3.1", "3.10"]])
def test_factor_values_are_not_rounded(values):
    expected = list(map(str, values))
    points = pd.DataFrame({"label": expected, "code": [0, 1], "prompt": ["a", "b"], "pc1": [0, 1], "pc2": 0})
    scatter = plot.projection(points.assign(layer=0, term="x", relation="x", cyclic=False))
    assert [trace.name for trace in scatter.data] == [f"x: {value}" for value in expected]
    scores = pd.DataFrame({"x": values, "top1": 0.5, "top3": 1.0, "chance": 0.1})
    accuracy = plot.accuracy(scores, by="x")
    assert list(accuracy.layout.xaxis.ticktext or accuracy.data[0].x) == expected
    assert all(f"<td>{value}</td>" in plot.page("title", {"heading": scores}) for value in expected)


def test_colourbar_shows_unrounded_factor_values():
    labels = [str(1234567 + index / 4) for index in range(15)]
    points = pd.DataFrame({"label": labels, "code": range(15), "prompt": labels, "pc1": range(15), "pc2": 0})
    scatter = plot.projection(points.assign(layer=0, term="x", relation="x", cyclic=False))
    assert list(scatter.data[-1].marker.colorbar.ticktext) == labels[::2]
