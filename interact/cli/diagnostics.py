"""`interact --check`: compares the backends on this machine and model, times them, and prints versions."""

import platform
import time
import warnings
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from interact import fv
from interact.design.design import Design
from interact.errors import PlainPathWarning, UnsupportedError
from interact.kernels import get_kernels
from interact.models.adapters.base import Model
from interact.models.adapters.registry import get_adapter
from interact.models.devices import BYTES_PER_GB, get_free_bytes
from interact.models.hooks import attach_output_hooks
from interact.study import Study

LIBRARIES = ["interact-lens", "torch", "transformer-lens", "transformers", "numpy"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
TEMPLATE = "The conference is scheduled from {A} to {B}. This is the same time as from {C} to"
FLOAT32_RTOL = 1e-3
"""The largest accepted relative error between the two backends."""
HALF_RTOL = 0.05


def describe_machine() -> None:
    print(f"Python {platform.python_version()} on {platform.platform()}, {torch.get_num_threads()} threads")
    print(", ".join(f"{library} {version(library)}" for library in LIBRARIES))
    for index in range(torch.cuda.device_count()):
        print(f"cuda:{index}: {torch.cuda.get_device_name(index)}, CUDA {torch.version.cuda}")


def run_diagnostics(model: Model, memory_gb: float | None) -> bool:
    """Print the comparisons and timings, and return whether all comparisons pass."""
    adapter = get_adapter(model)
    print(f"{adapter.name}: a {type(model).__name__} in {adapter.dtype} on {adapter.device}")
    has_kernel = get_kernels(adapter.device).has_fast_matmul(adapter.dtype)
    free_gb = get_free_bytes(adapter.device) / BYTES_PER_GB
    print(f"Free memory: {free_gb:.1f} GB. The faster matrix kernel works: {has_kernel}")

    def build_study(day_count: int) -> Study:
        factors = dict.fromkeys("ABC", DAYS[:day_count])
        design = Design(TEMPLATE, factors, cyclic=True, answer="C + B - A", space=True)
        return Study(model, design, mixed_widths=True, memory_gb=memory_gb, progress=False)

    with warnings.catch_warnings(record=True, action="always", category=PlainPathWarning) as caught:
        build_study(3).accuracy()
    print(
        next(
            (warning.message for warning in caught if warning.category is PlainPathWarning),
            "The fast path runs this model.",
        )
    )
    results = [
        _compare_backends(model, name, experiment, tolerance)
        for name, (experiment, tolerance) in _list_comparisons(model, build_study).items()
    ]
    _print_timings(model, build_study)
    return all(results)


def _list_comparisons(model: Model, build_study: Callable[[int], Study]) -> dict[str, tuple[Callable[[], Any], float]]:
    """Return each experiment with its tolerance. Edits run in the model's dtype, and the others in float32."""
    adapter = get_adapter(model)
    layer = adapter.n_layers // 2
    native_tolerance = HALF_RTOL if adapter.dtype.itemsize < 4 or adapter.is_quantised else FLOAT32_RTOL
    float32_tolerance = HALF_RTOL if adapter.is_quantised else FLOAT32_RTOL

    def run_ablation(**site_options: Any) -> Any:
        return build_study(3).ablate("A", coincident=True, per_prompt=True, **site_options).log_prob

    def run_trace() -> Any:
        return build_study(3).trace("A", at=["A", -1], verify=0).sort_values(["component", "at"]).estimate

    def run_generation() -> Any:
        return fv.generate(model, "The day after {x} is", DAYS, max_new_tokens=3)

    comparisons = {
        "activations": (lambda: build_study(3).activations(layer, at="B").cpu(), float32_tolerance),
        "ablation at two tokens": (lambda: run_ablation(layers=layer, at=["B", -1]), native_tolerance),
        "ablation in a head": (lambda: run_ablation(components=f"L{layer}.H0"), native_tolerance),
        "trace": (run_trace, 10 * float32_tolerance),
    }
    # In half precision, rounding decides between tokens that are about as likely.
    return comparisons | ({"generation": (run_generation, 0.0)} if native_tolerance == FLOAT32_RTOL else {})


def _compare_backends(model: Model, name: str, experiment: Callable[[], Any], tolerance: float) -> bool:
    try:
        actual = np.asarray(experiment())
    except UnsupportedError as reason:
        print(f"{name}: not offered. {reason}")
        return True
    expected = np.asarray(_run_on_eager_backend(model, experiment))
    is_text = actual.dtype.kind == "U"
    error = (actual != expected).mean() if is_text else np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(f"{name}: {'agrees with' if error <= tolerance else 'DIFFERS from'} the plain path ({error:.1e})")
    return bool(error <= tolerance)


def _print_timings(model: Model, build_study: Callable[[int], Study]) -> None:
    layers = [get_adapter(model).n_layers * quarters // 4 for quarters in (2, 3)]

    def measure_ms_per_row(study: Study) -> float:
        study.ablate("BC", layers[-1], coincident=True)
        start = time.perf_counter()
        row_count = study.ablate("AB", layers, coincident=True).n.sum()
        return 1e3 * (time.perf_counter() - start) / row_count

    fast = measure_ms_per_row(build_study(len(DAYS)))
    plain = _run_on_eager_backend(model, lambda: measure_ms_per_row(build_study(3)))
    print(f"An ablation takes {fast:.2g} ms for each prompt and layer, and {plain:.2g} ms on the plain path.")


def _run_on_eager_backend(model: Model, experiment: Callable[[], Any]) -> Any:
    """Call `experiment` with a no-op hook attached, which forces the eager backend."""
    with (
        attach_output_hooks({model.blocks[0]: lambda _: None}),
        warnings.catch_warnings(action="ignore", category=PlainPathWarning),
    ):
        return experiment()
