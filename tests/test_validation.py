"""Every argument is used in full, or rejected with a message that names it."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import interact
from interact import fv
from interact.cli import main

DEMOS = [("May", "June")]
INVALID_VALUES = {
    bool: ["drop", [True], Path("x")],
    int: [[0, 1], "1", 1.5, True],
    float: [[1.0], "1", np.inf],
    str: [["AB"], 1],
}


def iter_public_calls(model):
    """Yield each public function with valid arguments."""
    study = interact.Study(model, tiny.make_design(days=4), progress=False)
    fv_study = fv.Study(model, fv.load_task("plural", "{x} to"), n_test=2, n_validation=1, progress=False)
    required_arguments = {"term": "AB", "layer": 1, "donor": study, "relation": "C", "function": lambda phi, terms: phi}
    required_arguments |= {"factor": "C", "components": "L0.H0"}
    for owner in (study, fv_study):
        for name in vars(type(owner)):
            if name[0] != "_" and name not in ("report", "save") and inspect.ismethod(method := getattr(owner, name)):
                parameters = inspect.signature(method).parameters.values()
                names = [
                    parameter.name
                    for parameter in parameters
                    if parameter.default is parameter.empty or parameter.name == "layer"
                ]
                yield method, {name: required_arguments[name] for name in names}
    yield interact.Design, {"template": "{a} {b}", "factors": {"a": [1, 2], "b": [1, 2]}}
    yield interact.Study, {"model": model, "design": study.design}
    yield interact.domain, {"name": "months", "model": model}
    yield fv.Study, {"model": model, "tasks": "plural"}
    yield fv.extract, {"model": model, "template": "{x}", "demos": DEMOS, "queries": "May"}
    yield fv.generate, {"model": model, "template": "{x}", "inputs": "May", "vector": torch.ones(32), "layer": 0}


def test_scalar_parameters_reject_invalid_types(any_model):
    case_count = 0
    for function, valid_arguments in iter_public_calls(any_model):
        for name, parameter in inspect.signature(function).parameters.items():
            for scalar_type, invalid_values in INVALID_VALUES.items():
                is_scalar = parameter.annotation in (scalar_type, scalar_type | None)
                for invalid_value in invalid_values if is_scalar else ():
                    with pytest.raises(ValueError, match=f"{name} must be"):
                        function(**valid_arguments | {name: invalid_value})
                    case_count += 1
    assert case_count > 250


def test_arrays_and_tensors_are_accepted_as_lists_and_scalars(study):
    expected = study.steer(["AB", "ABC"], [0, 2], deltas=[1, 2], alphas=[0.5, 2], control=True, seed=3)
    actual = study.steer(
        np.array(["AB", "ABC"]),
        torch.tensor([0, 2]),
        deltas=np.array([1, 2]),
        alphas=pd.Series([0.5, 2]),
        control=np.True_,
        seed=np.int64(3),
    )
    pd.testing.assert_frame_equal(actual, expected)
    vector = 5 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    texts = [fv.generate(study.model, "{x} to", np.array(["May"]), vector=v, layer=1) for v in (vector, vector.numpy())]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.steer([]), "list of terms is empty"),
        (lambda s: s.steer(deltas=[1.5]), "deltas must be one whole number"),
        (lambda s: s.steer(alphas="12"), "alphas must be one finite number"),
        (lambda s: s.ablate(layers=np.array([True, False, True])), "Unknown layer True"),
        (lambda s: s.ablate("AB", pd.DataFrame([1, 2])), "not a frame"),
        (lambda s: fv.generate(s.model, "{x}", pd.DataFrame({"word": ["May"]})), "not a frame"),
        (lambda s: s.geometry(permutations=5, seed=-1), "seed must be at least 0"),
        (lambda s: s.ablate({"AB": 1}), "not the mapping"),
        (lambda s: s.geometry(relation=["A", "B"]), "Cannot label"),
        (lambda s: s.norms(["A", "AB"]), "A has no relation"),
        (lambda s: s.edit([abs, abs]), "must be a function"),
        (lambda s: s.geometry(permutations=-1), "at least 0"),
        (lambda s: fv.extract(s.model, "{x}", ["ab", "cd"], "May"), "pair of an input and an output"),
        (lambda s: fv.extract(s.model, "{x}", DEMOS, [None]), "queries is None"),
        (lambda s: interact.load_model("a", device="cpu", device_map="auto"), "not both"),
    ],
)
def test_partly_usable_arguments_are_rejected(any_model, call, message):
    with pytest.raises(ValueError, match=message):
        call(interact.Study(any_model, tiny.make_design(days=3), progress=False))


def test_frames_have_model_column_and_plots_separate_models(get_checkpoint):
    studies = [
        interact.Study(interact.load_model(get_checkpoint(name)), tiny.make_design(days=3))
        for name in ("llama", "gpt2")
    ]
    frames = [study.ablate("AB") for study in studies]
    lines = [trace for trace in interact.plot.sweep(pd.concat(frames), "log_prob").data if trace.name == "AB"]
    for line, frame in zip(lines, frames, strict=True):
        np.testing.assert_allclose(line.y, frame.groupby("layer").log_prob.mean())
    for function, valid_arguments in iter_public_calls(studies[0].model):
        if inspect.ismethod(function) and function.__name__ not in ("prompts", "transfer", "alignment"):
            result = function(**valid_arguments)
            assert not isinstance(result, pd.DataFrame) or set(result.model) == {get_checkpoint("llama")}


def test_paths_expand_home_directory(get_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(get_checkpoint("llama"), tmp_path / "model")
    interact.Study(interact.load_model("~/model"), interact.domain("music", "~/model", 1), store="~/runs").accuracy()
    assert len(interact.Store(tmp_path / "runs").tables()) == 1


def test_local_directory_takes_precedence_over_hub_name(get_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(get_checkpoint("llama"), "mixtral")
    model = interact.load_model("mixtral", backend="bridge")
    assert set(interact.Study(model, tiny.make_design(days=3)).accuracy().model) == {"mixtral"}


def test_cli_reports_truncated_weights_and_infinite_memory_budget(get_checkpoint, tmp_path):
    shutil.copytree(get_checkpoint("llama"), tmp_path / "model")
    weights = tmp_path / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SystemExit, match="damaged or incomplete"):
        main(["--model", str(tmp_path / "model"), "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit, match="--memory-gb must be one finite number"):
        main(["--model", "not needed", "--memory-gb", "inf", "--out", str(tmp_path / "out")])


def test_user_functions_may_have_undefined_annotations(any_model):
    def get_answer(A: OnlyForTypeCheckers):  # noqa: F821
        return A

    def compute_max_logit(logits: OnlyForTypeCheckers):  # noqa: F821
        return logits.amax(1)

    design = tiny.make_design(days=3, answer=get_answer)
    frame = interact.Study(any_model, design, metrics={"largest": compute_max_logit}, progress=False).accuracy()
    assert frame.largest.notna().all()
