"""Benchmarks of layer × token maps and head scans, against peers and the matmul floor."""

import importlib.util
from contextlib import nullcontext
from functools import partial

import numpy as np
import patching_peers
import torch
from measure import MatmulFloor, PeakMemory, measure_seconds
from sweeps import HAS_HOOKED, measure_capture

import interact
from interact.kernels.matmul import FastMatmulMode

IOI = "When {A} and {B} went to the store, {S} gave a drink to"
SENTENCE = " It was a warm day, and the street was full."
LONG_IOI = 14 * SENTENCE + " When {A} and {B} went to the store," + 3 * SENTENCE.lower() + " Then {S} gave a drink to"


def build_ioi_design(template=IOI):
    return interact.Design(
        template,
        factors={
            "A": ["Mary", "John", "Alice", "Tom"],
            "B": ["James", "Sarah", "Paul", "Emma"],
            "repeated": ["first", "second"],
        },
        slots={"S": lambda A, B, repeated: A if repeated == "first" else B},
        answer=lambda A, B, repeated: B if repeated == "first" else A,
        foil=lambda S: S,
    )


DESIGNS = {
    "ioi": lambda _: build_ioi_design(),
    "long": lambda _: build_ioi_design(LONG_IOI),
    "weekdays": lambda model: interact.domain("weekdays", model, replicates=1),
}


@torch.no_grad()
def benchmark_maps(name, backend, design, layer_stride=1, include_peers=False):
    """Time maps along the last and the first factor, and a head scan, at every `layer_stride`-th layer."""
    model = interact.load_model(name, backend=backend)
    design = DESIGNS[design](model)
    layers = list(range(model.cfg.n_layers))[::layer_stride]
    heads = [f"L{layer}.H{head}" for layer in layers for head in range(model.cfg.n_heads)]
    first, *_, last = design.names
    sweeps = {
        "last factor": (last, {"layers": layers, "at": "all"}),
        "first factor": (first, {"layers": layers, "at": "all"}),
        "heads": (last, {"components": heads}),
    }
    capture = np.median([measure_capture(model, design)[1] for _ in range(3)])
    studies = [interact.Study(model, design, progress=False) for _ in range(3)]
    geometry = np.median([measure_seconds(partial(studies.pop().geometry, at="all"))[0] for _ in range(3)])
    with PeakMemory() as peak:
        study = interact.Study(model, design, progress=False)
        study.patch(last, layers[-1], at="all")
        results = {
            title: measure_seconds(partial(study.patch, factor, **site_options))
            for title, (factor, site_options) in sweeps.items()
        }
    tokens = np.array(study.prompts().token_ids.tolist())
    row = {"tokens": tokens.shape[1]}
    for title, (factor, site_options) in sweeps.items():
        first_call, frame = results[title]
        repeat_seconds = [
            measure_seconds(partial(study.patch, factor, **site_options))[0] for _ in range(2 if include_peers else 0)
        ]
        seconds = np.median([first_call, *repeat_seconds])
        floor = MatmulFloor.from_model(model)
        axis = design.names.index(factor)
        is_scored = design.get_keep_mask() & np.roll(design.get_keep_mask(), -1, axis)
        partners = np.roll(np.arange(design.size).reshape(design.shape), -1, axis)[is_scored]
        pairs = tokens[is_scored.ravel()], tokens[partners]
        floor_seconds = (
            floor.estimate_head_scan(tokens.shape[1], len(partners), layers)
            if title == "heads"
            else floor.estimate_position_map(*pairs, layers)
        )
        row |= {f"{title}, s": seconds, f"{title}, first call": first_call, f"{title} / floor": seconds / floor_seconds}
        row[f"{title} / sustained floor"] = seconds / floor_seconds * floor.sustained_rate / floor.rate
        if include_peers:
            answers = np.ravel(study._tokens.get_answer_trie(0).scored_tokens)[design.answers.codes.ravel()[partners]]
            peer_seconds = _measure_peers(name, model, *pairs, answers, frame)
            row |= {f"{title} × {peer}": time / seconds for peer, time in peer_seconds.items()}
    return row | {
        "geometry at all tokens / capture": geometry / capture,
        "peak, GB": peak.gigabytes,
        "GFLOP/s": floor.rate / 1e9,
    }


def _measure_peers(name, model, token_ids, partners, answers, frame):
    """Return each peer's seconds for the whole sweep, extrapolated from two symmetric layers.

    The expert runs all sites of those layers. The other peers take equally long for every site, so they run four.
    """
    token_ids, partners, answers = (
        torch.from_numpy(array).to(model.cfg.device) for array in (token_ids, partners, answers)
    )
    layer_count = model.cfg.n_layers
    is_scan = "component" in frame
    if is_scan:
        frame = frame.assign(index=frame.component.str.partition("H")[2].astype(int))
        site_count = len(frame)
        sampled_rows = frame[frame.layer.isin([2, layer_count - 3])]
    else:
        frame = frame.assign(index=frame.token_index)
        site_count = layer_count * token_ids.shape[1]
        sampled_rows = frame[frame.layer.isin([2, layer_count - 4])]

    def measure_patch(patch, rows):
        sites = list(zip(rows.layer, rows["index"], strict=True))
        patch(sites[-1:])
        time, logits = measure_seconds(lambda: patch(sites))
        log_probs = [site_logits.log_softmax(-1).gather(1, answers[:, None]).mean().item() for site_logits in logits]
        np.testing.assert_allclose(log_probs, rows.log_prob, atol=1e-3)
        return time

    subsampled_rows = sampled_rows.iloc[-1 :: -len(sampled_rows) // 4]
    factories = {"TransformerLens": partial(patching_peers.make_transformer_lens_patcher, model)}
    if importlib.util.find_spec("nnsight"):
        factories["nnsight"] = partial(patching_peers.make_nnsight_patcher, name)
    times = {
        peer: measure_patch(make(token_ids, partners, is_scan), subsampled_rows) / len(subsampled_rows) * site_count
        for peer, make in factories.items()
    }
    if HAS_HOOKED:
        hooked = model if type(model).__name__ == "HookedTransformer" else interact.load_model(name)
        expert = patching_peers.make_expert_patcher(hooked, token_ids, partners, is_scan)
        for peer, kernel in {"expert": nullcontext, "expert with oneDNN": FastMatmulMode}.items():
            with kernel():
                times[peer] = measure_patch(expert, sampled_rows) / 2 * (layer_count if is_scan else layer_count - 1)
    return times
