"""Benchmarks of the ANOVA, of function-vector transfer and of the command."""

import subprocess
import sys
import tempfile
from unittest import mock

import numpy as np
import peers
import torch
from measure import PeakMemory, measure_seconds

import interact
from interact import fv
from interact.anova import Clusters, align
from interact.fv.evaluation.scoring import match_answer
from interact.models.adapters.registry import get_adapter
from interact.models.devices import get_default_device
from interact.runtime.sweep import run_specs


def benchmark_anova():
    """Time the decomposition and fractions of a 32 × 12³ × 4096 tensor, and the alignment of one layer."""
    design = interact.Design("{A} {B} {C}", dict.fromkeys("ABC", range(12)), cyclic=True)
    phi = torch.randn(12, 12, 12, 32, 4096, device=get_default_device())
    keep = torch.from_numpy(design.get_keep_mask())
    relations = {"AB": "B - A", "BC": "C - B", "CA": "A - C", "ABC": "C + B - A"}

    def compute_fractions():
        terms = interact.decompose(phi, "ABC")
        labels = {
            name: torch.tensor(design.compute_labels(relation).codes)[None] for name, relation in relations.items()
        }
        fractions = [Clusters(labels[name], keep, terms[name].shape).fractions(terms[name]) for name in relations]
        return terms, fractions  # like the copy, the terms are freed after the clock has stopped

    copy_seconds, anova_seconds = (
        min(measure_seconds(function)[0] for _ in range(3)) for function in (phi.clone, compute_fractions)
    )
    # Seven replicates of ABC: eleven strong directions, and noise.
    donor, host = (phi[..., at : at + 7, :].reshape(-1, 4096) for at in (0, 7))
    donor, host = (rows + rows[:, :11] @ rows[:11] for rows in (donor, host))
    return {
        "copy, s": copy_seconds,
        "decomposition and fractions, s": anova_seconds,
        "× one copy": anova_seconds / copy_seconds,
        "alignment, s": measure_seconds(lambda: align(donor, host, 11))[0],
    }


@torch.no_grad()
def benchmark_function_vectors(
    name, backend, protocol="default", templates=3, layers=(3, 11, 18, 26), n_test=20, source_stride=1
):
    """Time an antonym transfer sweep, baselines included.

    The peer repeats the first target's rows for every `source_stride`-th source, and is extrapolated to all rows.
    """
    model = interact.load_model(name, backend=backend)
    task = fv.load_task("antonym", dict(list(fv.load_task("antonym").templates.items())[:templates]))
    study = fv.Study(model, [task], protocol=protocol, n_test=n_test, n_validation=n_test // 2, progress=False)
    inputs = study.splits["antonym"].test + study.splits["antonym"].validation
    study.vectors()
    steered = {}

    def record_sweep(*arguments):
        for spec, rows in run_specs(*arguments):
            if "source" in spec.labels:
                steered[spec] = rows["right"]
            yield spec, rows

    with PeakMemory() as peak, mock.patch("interact.fv.evaluation.experiments.run_specs", record_sweep):
        seconds, _ = measure_seconds(lambda: study.transfer(layers))

    def run_peer(layer, interventions):
        rows = [inputs[prompt] for item in interventions for prompt in item.prompt_indices]
        vectors = torch.cat([item.edits[0].values for item in interventions])
        texts = [task.templates["natural"].format(x=x) for x in rows]
        max_new_tokens = study._encoded_tasks[0].matcher.max_new_tokens
        continuations = peers.generate_with_hook(model, texts, layer, vectors, max_new_tokens, 300)
        substring = protocol == "post"
        return [
            match_answer(text, task.answers[x], False, substring, True)
            for x, text in zip(rows, continuations, strict=True)
        ]

    sources = list(task.templates)[::source_stride]
    sample = [item for item in steered if item.labels["target"] == "natural" and item.labels["source"] in sources]
    by_layer = {layer: [item for item in sample if item.labels["layer"] == layer] for layer in layers}
    with study._open_call({}) as call:
        plans = {layer: [spec.function(call, **spec.arguments) for spec in specs] for layer, specs in by_layer.items()}
    peer_seconds, expected = measure_seconds(
        lambda: np.concatenate([run_peer(layer, plans[layer]) for layer in layers])
    )
    is_correct = np.concatenate([steered[item] for layer in layers for item in by_layer[layer]])
    assert np.mean(is_correct != expected) <= (0 if get_adapter(model).dtype == torch.float32 else 0.05)
    rows = sum(map(len, steered.values()))
    return {
        "rows": rows,
        "s": seconds,
        "× generate": peer_seconds * rows / len(is_correct) / seconds,
        "peak, GB": peak.gigabytes,
    }


def benchmark_command(name):
    """Time the `interact` command with its defaults, in a new process."""
    command = [sys.executable, "-c", "from interact.cli.command import main; main()"]
    with tempfile.TemporaryDirectory() as output_directory:
        calls = {"--help, s": ["--help"], "first run, s": [], "second run, s": [], "report alone, s": ["--rebuild"]}
        return {
            title: measure_seconds(
                lambda extra=extra: subprocess.run(
                    [*command, "--model", name, "--out", output_directory, *extra], check=True, capture_output=True
                )
            )[0]
            for title, extra in calls.items()
        }
