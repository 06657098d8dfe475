"""Each replicate is captured only once, unless the memory budget forces an eviction."""

import pandas as pd
import pytest
import tiny

import interact
from interact.engine.tree.backend import TreeBackend


@pytest.fixture
def prefill_digests(monkeypatch):
    """Record the prompt set's digest at each partition prefill, except for the verification's small sample."""
    digests = []
    run_tree = TreeBackend._run_tree

    def record_prefill(tree_backend, tree, *buffers):
        if len(tree_backend.prompts) > 3:
            digests.append(tree_backend.prompts.digest)
        return run_tree(tree_backend, tree, *buffers)

    monkeypatch.setattr(TreeBackend, "_run_tree", record_prefill)
    return digests


def test_replicates_and_donors_stay_cached_across_calls(model, prefill_digests):
    study, donor = (
        interact.Study(model, build_design(replicates=3, space=True), progress=False)
        for build_design in (tiny.make_design, tiny.make_donor_design)
    )
    study.geometry()
    study.ablate("AB")
    study.transplant("AB", donor=donor, align=True)
    study.steer("AB", deltas=1, donor=donor)
    study.knockout("AB", 2)
    donor.replace("AB")
    assert len(prefill_digests) == len(set(prefill_digests)) == 6


@pytest.mark.parametrize(("dtype", "precision_count"), [("float32", 1), ("bfloat16", 2)])
def test_single_capture_per_precision_serves_all_positions(get_checkpoint, prefill_digests, dtype, precision_count):
    model = interact.load_model(get_checkpoint("llama"), device="cpu", dtype=dtype)
    study = interact.Study(model, tiny.make_design(days=3, replicates=1, space=True), progress=False)
    study.patch("A", 0, at="B", coincident=True)
    study.geometry(at="all")
    study.ablate("AB", components="L0.H0", at=["B", -1])
    assert len(prefill_digests) == precision_count


def test_kv_caches_are_evicted_before_residuals(model, prefill_digests):
    study = interact.Study(model, tiny.make_design(replicates=4, space=True), memory_gb=2e-3, progress=False)
    study.ablate("AB", 0)
    study.geometry()
    study.accuracy()
    study.repeatability()
    assert len(prefill_digests) == 4
    study.ablate("ABC", 0)
    assert 4 < len(prefill_digests) < 8  # the replicates whose KV cache is resident run first


def test_report_finishes_each_replicate_before_the_next(any_model, tmp_path, prefill_digests):
    design = tiny.make_design(days=4, replicates=3, space=True)
    memory_gb_by_directory = {tmp_path / "limited": 1e-3, tmp_path / "unlimited": None}
    prefill_counts = []
    for directory, memory_gb in memory_gb_by_directory.items():
        interact.Study(any_model, design, memory_gb=memory_gb, progress=False).report(directory, 1, deep=True)
        prefill_counts.append(len(prefill_digests) - sum(prefill_counts))
    assert 3 < prefill_counts[0] <= 6 and prefill_counts[1] == 3
    for filename in ("ablate.csv", "knockout.csv"):
        limited, unlimited = (pd.read_csv(directory / filename) for directory in memory_gb_by_directory)
        pd.testing.assert_frame_equal(limited, unlimited, atol=1e-4)
