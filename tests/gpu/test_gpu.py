"""Results on a real GPU match those on the CPU."""

import warnings

import experiments
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from engine_checks import ALL_TOKEN_IDS, create_execution_backend, make_vocabulary_intervention
from family_table import FAMILY_ROWS, make_quantisation_studies, make_small_study

import interact
from interact.cli import main
from interact.engine import AnswerTrie, Edit, Scoring, Site
from interact.engine.batch import Batch
from interact.engine.eager.backend import EagerBackend
from interact.engine.readout.continuations import ContinuationBatch
from interact.engine.readout.logits import reduce_logit_chunks
from interact.engine.scheduler import schedule_interventions
from interact.engine.tree.backend import TreeBackend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def assert_experiments_agree(on_gpu, on_cpu, names=experiments.EXPERIMENTS, tolerance=2e-3):
    for name in names:
        print(name)  # shown if it fails
        experiments.assert_close(experiments.run(name, on_gpu), experiments.run(name, on_cpu), tolerance)


def load_on_gpu_and_cpu(checkpoint, **options):
    return [interact.load_model(checkpoint, device=device, **options) for device in ("cuda", "cpu")]


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_results_match_cpu(get_checkpoint, backend, name):
    gpu, cpu = load_on_gpu_and_cpu(get_checkpoint(name), backend=backend, dtype="float32")
    assert interact.Study(gpu, tiny.make_design(), progress=False).terms(0)["AB"].is_cuda
    assert_experiments_agree(gpu, cpu)


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")
@pytest.mark.parametrize("name", FAMILY_ROWS)
def test_each_family_matches_cpu_terms_in_bfloat16(get_checkpoint, name):
    model_classes, path, heads, _ = FAMILY_ROWS[name]
    if model_classes == "bridge of 4 only" and tiny.HAS_HOOKED:
        pytest.skip("needs TransformerLens 4")
    gpu, cpu = load_on_gpu_and_cpu(get_checkpoint(name), dtype="bfloat16")
    with warnings.catch_warnings(record=True, action="always") as caught:
        experiments.run("Study.patch", gpu)
    assert any(warning.category is interact.PlainPathWarning for warning in caught) == (path == "plain")
    assert_experiments_agree(gpu, cpu, ["Study.terms", *["Study.trace"] * (heads == "yes")])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_check_passes(get_checkpoint, dtype, capsys):
    main(["--check", "--model", get_checkpoint("llama"), "--dtype", dtype])
    output = capsys.readouterr().out
    assert "on cuda:0" in output and "The faster matrix kernel works: True" in output


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_take_the_fast_path_and_have_a_trace(tmp_path, bits):
    studies = make_quantisation_studies(tmp_path, bits, device_map="cuda")
    actual, expected = (study.trace("C", at=-1).set_index("component").estimate for study in studies)
    assert actual.corr(expected) > 0.99


def test_a_store_goes_from_the_cpu_to_the_gpu(get_checkpoint, tmp_path, forbid_forward):
    gpu, cpu = load_on_gpu_and_cpu(get_checkpoint("llama"), dtype="bfloat16")
    expected = make_small_study(cpu, store=tmp_path).ablate("AB")
    forbid_forward()
    pd.testing.assert_frame_equal(make_small_study(gpu, store=tmp_path).ablate("AB"), expected)


def test_a_report_is_written(get_checkpoint, tmp_path):
    make_small_study(interact.load_model(get_checkpoint("llama"))).report(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "L1.H0" in page and "bfloat16" in page


@torch.no_grad()
def test_bfloat16_is_as_close_to_float32_as_on_the_plain_path(get_checkpoint, backend):
    prompts = np.random.default_rng(0).integers(1, 4, (200, 12)).tolist()

    def compute_logits(dtype, backend_type):
        path = create_execution_backend(
            interact.load_model(get_checkpoint("llama"), backend=backend, dtype=dtype), backend_type, prompts
        )
        (scores,) = schedule_interventions(
            path, [make_vocabulary_intervention(len(prompts))], Scoring.from_tokens(ALL_TOKEN_IDS)
        )
        return scores.log_prob - scores.log_prob.mean(1, keepdims=True)

    exact = compute_logits("float32", EagerBackend)
    fast, plain = (
        np.linalg.norm(compute_logits("bfloat16", backend_type) - exact) for backend_type in (TreeBackend, EagerBackend)
    )
    assert fast < 1.25 * plain


@torch.no_grad()
def test_resumed_forward_has_no_host_sync(get_checkpoint, backend):
    path = create_execution_backend(
        interact.load_model(get_checkpoint("llama"), backend=backend), TreeBackend, [[1, 2, 3], [1, 2, 4]]
    )
    batch = Batch.from_interventions([make_vocabulary_intervention(2, Edit(Site(0), path.get_residuals()[0]))])
    answers = AnswerTrie([(1,), (2,)], [[0], [1]])
    torch.cuda.set_sync_debug_mode("error")
    try:
        reduced = reduce_logit_chunks(
            path.compute_logits(batch, ContinuationBatch(answers, answers.get_required_nodes(np.zeros((2, 1), int)))),
            np.arange(5),
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert reduced.logsumexp.is_cuda


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_spread_over_two_gpus(get_checkpoint):
    spread = interact.load_model(get_checkpoint("llama"), device_map=experiments.TWO_GPUS, dtype="float32")
    assert_experiments_agree(spread, interact.load_model(get_checkpoint("llama"), backend="bridge", device="cpu"))
