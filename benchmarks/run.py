"""Time every feature beside its peers and its floor. Each case runs alone, in a new process."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import designs
import gpu_cases
import head_scan
import memory_limits
import others
import pandas as pd
import patching
import sweeps
import torch
import tracing

SMALL = "HuggingFaceTB/SmolLM2-135M"
LARGE = "HuggingFaceTB/SmolLM2-1.7B"
GPT2 = "openai-community/gpt2"
BACKENDS = ["hooked", "bridge"] if sweeps.HAS_HOOKED else ["bridge"]


def expand_backends(title, case, name, **options):
    return {f"{title}, {backend}": partial(case, name, backend, **options) for backend in BACKENDS}


def build_groups(checkpoint_directory):
    llama, gpt2, gptj = (f"{checkpoint_directory}/{name}" for name in ("llama", "gpt2", "gptj"))
    save_llama = {"8B weights": partial(gpu_cases.save_checkpoint, "llama", llama)}
    return {
        "headline": expand_backends("135M, months", sweeps.benchmark_against_peers, SMALL, domain="months"),
        "sizes": expand_backends(
            "135M, few-shot weekdays",
            sweeps.benchmark_against_peers,
            SMALL,
            domain="weekdays",
            few_shot=True,
            layer_stride=2,
            sample_size=16,
        )
        | expand_backends("GPT-2, hours", sweeps.benchmark_against_peers, GPT2, domain="hours", layer_stride=2)
        | expand_backends(
            "1.7B, weekdays", sweeps.benchmark_against_peers, LARGE, domain="weekdays", layer_stride=4, sample_size=16
        ),
        "patching": expand_backends(
            "GPT-2, indirect objects", patching.benchmark_maps, GPT2, design="ioi", include_peers=True
        ),
        "patching-sizes": expand_backends(
            "135M, weekdays", patching.benchmark_maps, SMALL, design="weekdays", layer_stride=8
        )
        | expand_backends("GPT-2, 200 tokens", patching.benchmark_maps, GPT2, design="long", layer_stride=4),
        "trace": expand_backends("135M, months", tracing.benchmark_trace, SMALL, design="months", include_peer=True)
        | {"GPT-2, indirect objects": partial(tracing.benchmark_trace, GPT2, None, "ioi", include_peer=True)},
        "trace-large": {
            "1.7B, weekdays, memory_gb=2": partial(tracing.benchmark_trace, LARGE, None, "weekdays", memory_gb=2)
        },
        "experiments": expand_backends("135M", sweeps.benchmark_other_experiments, SMALL),
        "tensors": {"32 × 12³ × 4096": others.benchmark_anova},
        "fv": expand_backends(
            "135M", others.benchmark_function_vectors, SMALL, templates=8, layers=(7, 22), n_test=50, source_stride=3
        ),
        "fv-small": expand_backends("135M, whole words", others.benchmark_function_vectors, SMALL)
        | expand_backends("135M, substrings", others.benchmark_function_vectors, SMALL, protocol="post"),
        "fv-heads": expand_backends("135M, antonyms", head_scan.benchmark_against_hooks, SMALL)
        | {"135M, capitals": partial(head_scan.benchmark_against_hooks, SMALL, None, "capitalize", "question")},
        "scaling": {
            "N = 12": partial(sweeps.benchmark_scaling, SMALL, 12),
            "N = 12, 4 replicates, 4 layers": partial(
                sweeps.benchmark_scaling, SMALL, 12, replicates=4, layers=(20, 23, 26, 29)
            ),
            "N = 26": partial(sweeps.benchmark_scaling, SMALL, 26),
            "N = 26, memory_gb=1": partial(sweeps.benchmark_scaling, SMALL, 26, memory_gb=1),
            "1.7B, N = 12, memory_gb=2": partial(sweeps.benchmark_scaling, LARGE, 12, memory_gb=2),
        },
        "designs": {
            "100 × 100 sums": partial(designs.benchmark_sums, SMALL),
            "sums, memory_gb=2": partial(designs.benchmark_sums, SMALL, memory_gb=2),
            "5,000 of 10⁸": partial(designs.benchmark_sample, SMALL),
            "sample, memory_gb=2": partial(designs.benchmark_sample, SMALL, memory_gb=2),
        },
        "bounds": {
            "4,000 answers": partial(memory_limits.benchmark_many_answers, GPT2),
            "1,060 tokens": partial(memory_limits.benchmark_long_prompts, GPT2),
            "200 permutations": partial(memory_limits.benchmark_permutations, GPT2),
            "set-up": partial(memory_limits.benchmark_setup, GPT2),
        },
        "command": {"1.7B": partial(others.benchmark_command, LARGE)},
        "gpu-sweep": save_llama
        | expand_backends("8B, months", sweeps.benchmark_against_peers, llama, domain="months", sample_size=512),
        "gpu-main-text": save_llama | expand_backends("8B, main text", gpu_cases.benchmark_main_text, llama),
        "gpu-trace": save_llama
        | expand_backends("8B, tokens and trace", gpu_cases.benchmark_positions_and_trace, llama),
        "gpu-rounding": save_llama | expand_backends("8B, bfloat16", gpu_cases.measure_rounding_error, llama),
        "gpu-scans": {"GPT-2 weights": partial(gpu_cases.save_checkpoint, "gpt2", gpt2)}
        | expand_backends("GPT-2, head scan", gpu_cases.benchmark_head_scan, gpt2)
        | {"GPT-J weights": partial(gpu_cases.save_checkpoint, "gptj", gptj)}
        | expand_backends("GPT-J, 18 tasks", gpu_cases.benchmark_task_heads, gptj),
    }


def run_group(name, cases):
    """Run each case in a new process, and print its measurements as soon as it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for title, case in cases.items():
            if measurements := pool.submit(case).result():
                print(f"\n{name}: {title}\n{pd.Series(measurements).to_string(float_format='%.3g')}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        cases = build_groups(checkpoint_directory)
        gpu_groups = [name for name in cases if name.startswith("gpu-")]
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument(
            "--only",
            nargs="+",
            choices=[*cases, "gpu"],
            default=[name for name in cases if name not in gpu_groups or torch.cuda.is_available()],
            help="gpu selects every gpu- group (default: all groups, and those only if there is a GPU)",
        )
        for selection in parser.parse_args().only:
            for name in gpu_groups if selection == "gpu" else [selection]:
                run_group(name, cases[name])
