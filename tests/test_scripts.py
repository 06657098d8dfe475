import runpy
import sys
from pathlib import Path

import naive
import pandas as pd
import pytest
import tiny

import interact

SCRIPTS = Path(__file__).parent.parent / "scripts"
SECTIONS = sorted(path.stem for kind in ("section", "appendix") for path in SCRIPTS.glob(f"{kind}_*.py"))


def run_script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPTS)
        patch.setattr(sys, "argv", [name, "--device", "cpu", *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / f"{name}.py"), run_name="__main__")


@pytest.fixture(scope="module")
def whole_paper(get_checkpoint, tmp_path_factory):
    arguments = [
        "--model",
        get_checkpoint("llama"),
        "--layers",
        "1-2",
        "--out",
        output_directory := tmp_path_factory.mktemp("paper"),
    ]
    run_script("whole_paper", *arguments)
    return output_directory, arguments


@pytest.mark.parametrize("name", SECTIONS)
def test_each_script_reuses_stored_results(whole_paper, name, forbid_forward):
    output_directory, arguments = whole_paper
    (output_directory / f"{name}.html").unlink()
    forbid_forward()
    run_script(name, *arguments)
    assert "plotly-graph-div" in (output_directory / f"{name}.html").read_text(encoding="utf-8")


def test_coincident_option_overrides_paper_default(whole_paper, tmp_path):
    output_directory, arguments = whole_paper
    assert [set(pd.read_csv(output_directory / f"ablate_{part}.csv").n) for part in ("main", "all")] == [{210}, {343}]
    run_script("appendix_g_ablation", *arguments, "--coincident", "drop", "--out", tmp_path)
    assert set(pd.read_csv(tmp_path / "ablate_all.csv").n) == {210}


def test_beyond_the_paper(whole_paper, any_model):
    output_directory, arguments = whole_paper
    run_script("beyond_the_paper", *arguments)
    design = interact.domain("weekdays", any_model, 2)
    for (term, layer), rows in (
        pd.read_csv(output_directory / "components.csv").query("replicate == 1").groupby(["term", "layer"])
    ):
        tokens = naive.tokenize_prompts(any_model, design, 1)
        expected = naive.compute_shares(
            tiny.make_hf_model(tiny.CONFIGS["llama"]()), tokens, design.shape, layer, range(len(term))
        )
        assert rows.set_index("component").share.to_dict() == pytest.approx(expected, abs=1e-4)


def test_where_terms_are_made(whole_paper):
    output_directory, arguments = whole_paper
    run_script("where_terms_are_made", *arguments, "--replicates", 1)
    last_token = pd.read_csv(output_directory / "used.csv").query("at == '-1'")
    expected = pd.read_csv(output_directory / "ablate_main.csv").query("replicate == 0 and term in ['AB', 'ABC']")
    assert last_token.log_prob.tolist() == pytest.approx(expected.log_prob.tolist(), abs=1e-4)


def test_ioi_circuit_matches_published_heads(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    import circuit_indirect_objects as script

    study = interact.Study(interact.load_model("openai-community/gpt2", device="cpu"), script.design, progress=False)
    trace = study.trace(verify=0, edges=20)
    heads = script.select_heads(script.rank_components(trace, "estimate", script.COMPONENT_ROLES))
    assert heads.head(15).component.isin(script.COMPONENT_ROLES).sum() >= 14
    helping = script.sum_edges_by_role(trace).nsmallest(4, "edge_estimate")
    routes = set(zip(helping.writers, helping.readers, helping.reads, strict=True))
    assert {("induction", "S-inhibition", "value"), ("S-inhibition", "name mover", "query")} <= routes


def test_paper_option_runs_all_models_and_domains(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPTS)
    import common

    names = {"Llama-3.1-8B": False, "Qwen2.5-7B": True}
    models = [
        tiny.save_checkpoint(tmp_path / name, tiny.CONFIGS["llama"](), single_digits=digits)
        for name, digits in names.items()
    ]
    monkeypatch.setattr(common, "PAPER_MODELS", models)
    for name in ("section_2_setup", "section_4_causality", "appendix_g_ablation", "section_6_transfer"):
        run_script(name, "--paper", "--replicates", 2, "--layers", 2, "--out", tmp_path / "out")
    output = capsys.readouterr().out
    assert output.count("62.2 ± 5.1") == output.count("AB at layers 15 to 17") == 1
    assert output.count("Leaving out hours") == 4
    assert pd.read_csv(tmp_path / "out" / "ablate_all.csv").groupby("model").domain.nunique().tolist() == [4, 3]


def test_function_vectors_on_two_models(get_checkpoint, tmp_path, capsys):
    models = ["--model", get_checkpoint("llama"), "--compare", get_checkpoint("gpt2")]
    run_script("function_vectors", *models, "--tasks", "plural", "--n-test", 3, "--protocol", "post", "--out", tmp_path)
    assert pd.read_csv(tmp_path / "transfer.csv").groupby("model").size().tolist() == [56, 56]
    assert "Leaving out distinct" in capsys.readouterr().out
    assert (tmp_path / "function_vectors.html").read_text(encoding="utf-8").count('class="plotly-graph-div"') == 7


def test_task_vectors_script_compares_three_methods(get_checkpoint, tmp_path):
    sizes = ["--n-test", 3, "--n-validation", 2, "--layers", 1, "--templates", "natural", "symbolic"]
    run_script("task_vectors", "--model", get_checkpoint("llama"), "--tasks", "plural", *sizes, "--out", tmp_path)
    assert pd.read_csv(tmp_path / "lens.csv").groupby("method").size().to_dict() == {"heads": 6, "mean": 6, "state": 6}
