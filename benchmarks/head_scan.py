"""Benchmark of the function-vector head scan against batched `run_with_hooks` and the matmul floor."""

from functools import partial

import numpy as np
import torch
from measure import MatmulFloor, measure_seconds

import interact
from interact import fv
from interact.engine.readout.continuations import ContinuationBatch
from interact.fv.extraction import heads
from interact.models.adapters.registry import get_adapter

REPEATS = 5


def measure_scan(model, tasks):
    """Return the seconds of the scan and of its capture, followed by the inputs and the result of the scan."""
    study = fv.Study(model, tasks, method="heads", progress=False)
    prompts = [task_inputs.extraction_prompts.head_prompts for task_inputs in study._encoded_tasks]
    with study._open_call({}) as call:
        means = heads.compute_head_means(call, prompts)
        capture, _ = measure_seconds(
            lambda: [heads._read_head_outputs(call, task_inputs.shuffled.prompts) for task_inputs in prompts]
        )
        seconds, effects = measure_seconds(partial(heads.scan_heads, call, prompts, means))
    return seconds, capture, prompts, means, effects


@torch.no_grad()
def benchmark_against_hooks(name, backend, task="antonym", template="natural"):
    """Compare with a peer that patches two heads on one batch of 25 prompts. It scores first tokens only."""
    model = interact.load_model(name, backend=backend)
    adapter = get_adapter(model)
    tasks = [fv.load_task(task, fv.load_task(task).templates[template])]
    measure_scan(model, tasks)  # triggers the first-use verification
    # A shared machine's speed drifts, so each scan has a floor of its own.
    runs, floors = zip(
        *((measure_scan(model, tasks), MatmulFloor.from_model(model)) for _ in range(REPEATS)), strict=True
    )
    seconds, capture = np.median([run[:2] for run in runs], axis=0)
    *_, (prompts,), (means,), gains = runs[0]
    (effects,) = gains.mean(3)
    shuffled = prompts.shuffled
    prompt_indices = np.arange(heads.SHUFFLED_PROMPT_COUNT)
    tokens = torch.from_numpy(shuffled.prompts.get_padded_tokens(prompt_indices)).clamp(min=0).long()
    last = (torch.arange(len(tokens)), torch.from_numpy(shuffled.prompts.lengths - 1))
    answers = [shuffled.answers.scored_tokens[members[0]] for members in shuffled.answers.set_members]

    def compute_probability(layer=None, head=None):
        def set_head(z, hook):
            z[(*last, head)] = means.outputs[0, layer].view(adapter.n_heads, -1)[head]
            return z

        hooks = [] if layer is None else [(f"blocks.{layer}.attn.hook_z", set_head)]
        logits = model.run_with_hooks(tokens, attention_mask=torch.ones_like(tokens), fwd_hooks=hooks)
        return logits[last].softmax(1)[last[0], [answer[0] for answer in answers]].mean().item()

    unedited = compute_probability()
    sampled_heads = [(head.layer, *head.indices) for head in heads.select_top_heads(gains, 2, is_shared=False)[0]]
    peer_seconds, peer_effects = measure_seconds(
        lambda: [compute_probability(*head) - unedited for head in sampled_heads]
    )
    if all(len(answer) == 1 for answer in answers) and shuffled.answers.set_members.shape[1] == 1:
        np.testing.assert_allclose(peer_effects, [effects[head] for head in sampled_heads], atol=1e-3)
    scored = ContinuationBatch(
        shuffled.answers, shuffled.answers.get_required_nodes(np.arange(heads.SHUFFLED_PROMPT_COUNT)[:, None])
    ).token_counts.mean()
    scan_size = shuffled.prompts.lengths.mean(), heads.SHUFFLED_PROMPT_COUNT * scored, range(adapter.n_layers)
    ratios = [run[0] / floor.estimate_head_scan(*scan_size) for run, floor in zip(runs, floors, strict=True)]
    return {
        "tokens": shuffled.prompts.max_length,
        "scan, s": seconds,
        "its capture, s": capture,
        "× hooks, with the capture": peer_seconds / len(sampled_heads) * effects.size / (seconds + capture),
        "scan / floor": np.median(ratios),
        "scan / floor, minimum": min(ratios),
        "scan / floor, maximum": max(ratios),
    }
