"""The rank of this process under torchrun, accelerate or srun."""

import os
import re
import sys
from dataclasses import dataclass

import psutil

LAUNCHER_VARIABLES = ("TORCHELASTIC_RUN_ID", "ACCELERATE_USE_DEEPSPEED")
"""torchrun sets the first. `accelerate launch` starts several processes through torchrun or through DeepSpeed."""


@dataclass(frozen=True)
class WorkerInfo:
    """The rank of a process among all workers, and among the workers on its machine."""

    rank: int
    count: int
    local_rank: int
    local_count: int

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, the only worker that prints messages and writes reports."""
        return self.rank == 0


SINGLE_WORKER = WorkerInfo(0, 1, 0, 1)


def get_worker_info() -> WorkerInfo:
    """Return this process's ranks. RANK counts only under a launcher, since shells and containers may inherit it."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return _build_worker(distributed.get_rank(), distributed.get_world_size())
    if "RANK" in os.environ and any(variable in os.environ for variable in LAUNCHER_VARIABLES):
        return _build_worker(_read_int_variable("RANK", 0), _read_int_variable("WORLD_SIZE", 1))
    if _is_slurm_task():
        tasks_per_node = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))  # as in 4(x2),3
        rank, count, local_rank = (
            _read_int_variable(f"SLURM_{name}", 0) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID")
        )
        return WorkerInfo(rank, count, local_rank, max(map(int, tasks_per_node)))
    return SINGLE_WORKER


def _is_slurm_task() -> bool:
    """Return whether `srun` started this as one of several tasks. A batch script or a `--pty` shell is not one."""
    if _read_int_variable("SLURM_STEP_NUM_TASKS", 1) == 1 or "SLURM_PTY_PORT" in os.environ:
        return False
    return _read_int_variable("SLURM_TASK_PID", 0) in (
        os.getpid(),
        *(parent.pid for parent in psutil.Process().parents()),
    )


def _build_worker(rank: int, count: int) -> WorkerInfo:
    if count == 1 and rank == 0:
        return SINGLE_WORKER
    if rank >= count:
        raise ValueError(f"The launcher set RANK={rank} and WORLD_SIZE={count}, but a rank must be below the size.")
    local_rank = _read_int_variable("LOCAL_RANK", _read_int_variable("SLURM_LOCALID", 0))
    return WorkerInfo(rank, count, local_rank, _read_int_variable("LOCAL_WORLD_SIZE", local_rank + 1))


def _read_int_variable(variable: str, default: int) -> int:
    value = os.environ.get(variable, str(default))
    if not value.isdecimal():
        raise ValueError(f"The environment variable {variable} must be a non-negative integer, not {value!r}.")
    return int(value)
