"""Comparisons with values from an independent implementation in transformers and NumPy.

The 1.7B case takes minutes and 10 GB, so it runs only with INTERACT_LARGE=1.
"""

import functools
import json
import os
from pathlib import Path

import pandas as pd
import pytest

import interact

TOLERANCES = {"mode_fraction": 1e-3, "cluster_fraction": 1e-3, "energy_fraction": 1e-3, "median_delta_m3": 0.002}
LARGE = pytest.mark.skipif(not os.environ.get("INTERACT_LARGE"), reason="set INTERACT_LARGE=1")


def load_reference(name):
    return json.loads((Path(__file__).parents[1] / "reference" / f"{name}.json").read_text()).values()


@pytest.mark.parametrize("name", ["weekdays-135m", pytest.param("weekdays-1.7b", marks=LARGE)])
def test_weekdays_match_reference(smollm2, backend, name):
    case, expected = load_reference(name)
    model = smollm2 if "135m" in name else interact.load_model(case["model"], backend=backend, device="cpu")
    study, donor = (
        interact.Study(
            model,
            interact.Design(spec["template"], dict.fromkeys("ABC", spec["values"]), cyclic=True, answer="C + B - A"),
        )
        for spec in (case, case["donor"])
    )
    layers = case["layers"]
    steer_options = {"layers": case["layers"], "deltas": [case["delta"]]}
    calls = {
        "accuracy": lambda coincident: study.accuracy(coincident=coincident),
        "geometry": lambda coincident: study.geometry(layers=layers, coincident=coincident),
        "ablate": lambda _: study.ablate(["BC", "AB", "ABC"], layers=layers),
        "replace": lambda _: study.replace(["mean", "AB", "ABC"], layers=layers),
        "steer": lambda _: study.steer(["AB", "ABC"], **steer_options),
        "steer_pointwise": lambda _: study.steer(["AB", "ABC"], method="pointwise", **steer_options),
        "transplant": lambda _: study.transplant(["AB", "ABC"], donor=donor, layers=layers),
        "transplant_replace": lambda _: study.transplant(["AB"], donor=donor, mode="replace", layers=layers),
        "steer_from_donor": lambda _: study.steer(["AB"], donor=donor, **steer_options),
    }
    assert set(calls) == set(expected)
    for experiment, call in calls.items():
        frames = {
            coincident: call(coincident) for coincident in {row.get("coincident") for row in expected[experiment]}
        }
        for row in expected[experiment]:
            frame = frames[row.pop("coincident", None)]
            if "layer" in row:
                frame = frame[(frame.layer == row.pop("layer")) & (frame.term == row.pop("term"))]
            for column, value in row.items():
                # The default allows for one prompt, in values that are rounded to five decimals.
                tolerance = TOLERANCES.get(column) or 1 / frame.n.item() + 5e-6
                assert frame[column].item() == pytest.approx(value, abs=tolerance), (experiment, column, frame)


def test_function_vector_matches_reference(smollm2):
    case, expected = load_reference("uppercase-135m")
    vectors = interact.fv.extract(smollm2, case["template"], case["demos"], case["queries"])
    assert vectors.norm(dim=1).tolist() == pytest.approx(expected["norms"], rel=1e-3)
    arguments = (smollm2, case["template"], case["inputs"])
    assert interact.fv.generate(*arguments, max_new_tokens=case["max_new_tokens"]) == expected["unsteered"]
    steering = {"vector": vectors[case["layer"]], "layer": case["layer"], "alpha": case["alpha"]}
    assert interact.fv.generate(*arguments, **steering, max_new_tokens=case["max_new_tokens"]) == expected["steered"]


def assert_matches_reference(model, case, requests):
    table = pd.DataFrame(case["rows"], columns=case["columns"])
    options = {name: case[name] for name in ("order", "space") if name in case}
    design = interact.Design.from_table(case["template"], table, case["factors"], **options)
    study = interact.Study(model, design, mixed_widths=True, whole_answers=False, progress=False)

    @functools.cache
    def compute_trace(score):
        return study.trace(score=score, verify=0).set_index(["component", "at", "term"]).estimate

    for request in requests:
        location_arguments = {name: request[name] for name in ("at", "components") if name in request}
        if request["do"] == "trace":
            actual = compute_trace(request["score"])[request["component"], str(request["at"]), request["term"]]
            assert actual == pytest.approx(request["expected"]["estimate"], abs=0.002), request
            continue
        if request["do"] == "geometry":
            actual = study.geometry(layers=request["layer"], **location_arguments).set_index("term").energy_fraction
            for term, value in request["expected"]["energy_fraction"].items():
                assert actual.get(term, actual.get(term.replace(":", ""))) == pytest.approx(value, abs=1e-3), term
            continue
        arguments = [request[name] for name in ("term", "factor", "layer") if name in request]
        frame = getattr(study, request["do"])(
            *arguments, **location_arguments, **({"together": True} if location_arguments else {})
        )
        for column, value in request["expected"].items():
            tolerance = 1 / design.size + 5e-6 if column == "top1" else 0.002
            assert frame[column].item() == pytest.approx(value, abs=tolerance), (request, column)


@pytest.mark.parametrize("name", ["ioi-gpt2", "greater-than-gpt2", "sums-135m"])
def test_table_designs_match_reference(load_pretrained, name):
    case, requests = load_reference(name)
    assert_matches_reference(load_pretrained(case["model"]), case, requests)
