import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from interact.storage import workers
from interact.storage.workers import WorkerInfo, get_worker_info

RANK_VARIABLES = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none"}


@pytest.fixture
def set_variables(monkeypatch):
    """Return a function that sets environment variables for this test."""

    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.mark.parametrize(
    "variables", [{"RANK": "1"}, {"WORLD_SIZE": "8"}, RANK_VARIABLES, {"RANK": "first", "WORLD_SIZE": ""}]
)
def test_rank_variables_are_ignored_without_launcher(set_variables, variables):
    set_variables(variables)
    assert get_worker_info() == WorkerInfo(0, 1, 0, 1) and get_worker_info().is_first


@pytest.mark.parametrize("launcher_variables", [TORCHRUN, {"ACCELERATE_USE_DEEPSPEED": "true"}])
def test_rank_variables_are_read_under_launcher(set_variables, launcher_variables):
    set_variables(RANK_VARIABLES | launcher_variables)
    assert get_worker_info() == WorkerInfo(5, 8, 1, 4) and not get_worker_info().is_first


@pytest.mark.parametrize("invalid_variables", [{"RANK": "8"}, {"LOCAL_RANK": "one"}])
def test_invalid_rank_variable_is_named_in_error(set_variables, invalid_variables):
    set_variables(RANK_VARIABLES | TORCHRUN | invalid_variables)
    with pytest.raises(ValueError, match=next(iter(invalid_variables))):
        get_worker_info()


def test_process_group_is_used_without_launcher(set_variables, monkeypatch):
    set_variables({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"})
    return_values = {"is_available": True, "is_initialized": True, "get_rank": 3, "get_world_size": 4}
    group = SimpleNamespace(**{name: lambda value=value: value for name, value in return_values.items()})
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    assert get_worker_info() == WorkerInfo(3, 4, 1, 2)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, WorkerInfo(5, 7, 1, 4)),
        ({"SLURM_PTY_PORT": "40000"}, workers.SINGLE_WORKER),
        ({"SLURM_TASK_PID": "0"}, workers.SINGLE_WORKER),  # inherited, through sbatch
        ({"SLURM_STEP_NUM_TASKS": "1"}, workers.SINGLE_WORKER),
    ],
)
def test_srun_task_is_a_worker(set_variables, change, expected):
    task = {
        "PROCID": "5",
        "STEP_NUM_TASKS": "7",
        "LOCALID": "1",
        "STEP_TASKS_PER_NODE": "4,3",
        "TASK_PID": str(os.getpid()),
    }
    set_variables({f"SLURM_{name}": value for name, value in task.items()} | change)
    assert get_worker_info() == expected


def test_ranks_under_real_torchrun(tmp_path):
    script = tmp_path / "run.py"
    script.write_text(
        "import os, sys\n"
        "from interact.storage.workers import get_worker_info\n"
        "os.write(1, f\"{get_worker_info()} {'torch' in sys.modules}\\n\".encode())\n"
    )
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "torch.distributed.run", *options, script]
    output = subprocess.check_output(command, env=environment, text=True)
    assert sorted(output.splitlines()) == [f"{WorkerInfo(rank, 2, rank, 2)} False" for rank in (0, 1)]
