"""The benchmark's GPU case runs, at a tiny size, and its peers agree with the engine. Nothing is timed."""

from pathlib import Path

import pytest

import interact
from interact import domain


def test_the_gpu_case_is_ready_to_run(backend, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    import gpu_cases
    import sweeps

    shape = {"vocab_size": 1024, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    extras = {"llama": {"intermediate_size": 64, "num_key_value_heads": 1}, "gpt2": {}, "gptj": {"rotary_dim": 4}}
    monkeypatch.setattr(sweeps.MatmulFloor, "from_model", lambda _: sweeps.MatmulFloor(2, 1, 1, 1, 1, 1, 1.0, 1.0))
    monkeypatch.setattr(gpu_cases, "NAME_COUNT", 5)
    monkeypatch.setattr(gpu_cases, "TASK_COUNT", 2)
    for architecture, extra in extras.items():
        monkeypatch.setitem(gpu_cases.SHAPES, architecture, shape | extra)
        gpu_cases.save_checkpoint(architecture, tmp_path / architecture)
    llama, gpt2, gptj = (str(tmp_path / architecture) for architecture in extras)
    assert (
        "× expert" in sweeps.benchmark_against_peers(llama, backend, "weekdays", sample_size=4)
    ) == sweeps.HAS_HOOKED
    assert gpu_cases.benchmark_head_scan(gpt2, backend)["pairs"] == 50
    assert gpu_cases.benchmark_task_heads(gptj, backend)["heads"] == 4
    monkeypatch.setattr(interact, "domain", lambda _, *given, **options: domain("weekdays", *given, **options))
    assert "trace with edges, s" in gpu_cases.benchmark_positions_and_trace(llama, backend)
    assert gpu_cases.measure_rounding_error(llama, backend)["fast / plain"] == pytest.approx(1, abs=0.25)
