"""Benchmarks of the ablation sweep and the capture against peers, and of other experiments against the ablation."""

import gc
import importlib.util
import string

import numpy as np
import peers
import torch
from measure import MatmulFloor, PeakMemory, measure_seconds

import interact
from interact.models.adapters.registry import get_adapter

HAS_HOOKED = importlib.util.find_spec("transformer_lens.HookedTransformer") is not None
TERMS = ["AB", "ABC"]
SHOTS = (
    "From Monday to Wednesday is the same as from Friday to Sunday.\n"
    "From Tuesday to Friday is the same as from Sunday to Wednesday.\n"
)


def measure_capture(model, design):
    """Return a captured study and the seconds of its capture, excluding the first-use verification."""
    interact.Study(model, design, progress=False).terms(0)
    gc.collect()
    study = interact.Study(model, design, progress=False)
    return study, measure_seconds(lambda: study.terms(0))[0]


@torch.no_grad()
def benchmark_against_peers(name, backend, domain, few_shot=False, layer_stride=1, sample_size=64):
    """Time a sweep of AB and ABC over every `layer_stride`-th layer.

    Peers run `sample_size` prompts (the expert four times as many) at two symmetric layers of the sweep. Their times
    are extrapolated, since they are linear in both.
    """
    model = interact.load_model(name, backend=backend)
    adapter = get_adapter(model)
    is_half_precision = adapter.dtype.itemsize < 4
    design = interact.domain(domain, model, replicates=1)
    if few_shot:
        design = interact.Design(
            3 * SHOTS + design.template, design.factors, cyclic=True, answer=design.answer, replicates=design.replicates
        )
    layers = list(range(adapter.n_layers))[::layer_stride]
    with PeakMemory() as peak:
        study, capture = measure_capture(model, design)
        study.ablate("AB", layers[-1])
        sweep, _ = measure_seconds(lambda: study.ablate(TERMS, layers))

    prompts = study.prompts()
    tokens = torch.tensor(prompts.token_ids.tolist(), device=adapter.device)
    scored = np.flatnonzero(design.get_keep_mask())
    answers = np.ravel(study._tokens.get_answer_trie(0).scored_tokens)[design.answers.codes.ravel()[scored]]
    sampled_layers = [layers[len(layers) // 6], layers[-1 - len(layers) // 6]]
    engine_log_probs = study.ablate("AB", sampled_layers, per_prompt=True).log_prob.to_numpy().reshape(2, -1)
    vectors = [study.terms(layer)["AB"].expand(*design.shape, -1).flatten(0, 2)[scored] for layer in sampled_layers]

    def measure_speedup(make_ablator, count):
        count = min(count, len(scored))
        ablate = make_ablator(tokens[scored[:count]])
        ablate(sampled_layers[1], vectors[1][:count])
        total = 0
        for layer, vector, expected in zip(sampled_layers, vectors, engine_log_probs, strict=True):
            seconds, logits = measure_seconds(lambda layer=layer, vector=vector: ablate(layer, vector[:count]))
            actual = logits.float().log_softmax(-1).cpu().numpy()[np.arange(count), answers[:count]]
            np.testing.assert_allclose(actual, expected[:count], atol=0.5 if is_half_precision else 1e-3)
            total += seconds
        return total / len(sampled_layers) * len(layers) * len(TERMS) * len(scored) / count / sweep

    floor = MatmulFloor.from_model(model)
    batch_size = min(sample_size, 256 if tokens.is_cuda else 64)
    row = {
        "sweep, s": sweep,
        "× hooks": measure_speedup(lambda ids: peers.make_hook_ablator(model, ids, batch_size), sample_size),
    }
    if importlib.util.find_spec("nnsight"):
        row["× nnsight"] = measure_speedup(
            lambda ids: peers.make_nnsight_ablator(name, ids, batch_size, adapter.dtype), sample_size
        )
    if HAS_HOOKED:
        hooked = model if backend == "hooked" else interact.load_model(name)
        row["× expert"] = measure_speedup(lambda ids: peers.make_expert_ablator(hooked, ids), 4 * sample_size)
    seconds, peer_residuals = measure_seconds(lambda: peers.capture_residuals(model, tokens[:sample_size], batch_size))
    last = study.activations(adapter.n_layers - 1).flatten(0, 2)[:sample_size]
    assert (peer_residuals[-1] - last).norm() < (0.1 if is_half_precision else 1e-4) * last.norm()
    return row | {
        "sweep / floor": sweep / floor.estimate_sweep(len(TERMS) * len(scored), layers),
        "capture, s": capture,
        "capture × hooks": seconds * len(tokens) / sample_size / capture,
        "capture / floor": capture / floor.estimate_capture(prompts.token_ids),
        "peak, GB": peak.gigabytes,
        "GFLOP/s": floor.rate / 1e9,
        "default GFLOP/s": floor.default_rate / 1e9,
    }


def benchmark_other_experiments(name, backend):
    """Time experiments on weekdays. Sweeps run at three layers, and are reported relative to an ablation per row."""
    model = interact.load_model(name, backend=backend)
    study, capture = measure_capture(model, interact.domain("weekdays", model, 1))
    donor, _ = measure_capture(model, interact.domain("music", model, 1))
    last = model.cfg.n_layers - 1
    layers = [last // 4, last // 2, 3 * last // 4]
    steer = {"deltas": [1]}
    sweeps = {
        "ablate": lambda: study.ablate(TERMS, layers),
        "replace": lambda: study.replace(TERMS, layers),
        "steer": lambda: study.steer(TERMS, layers, **steer),
        "pointwise": lambda: study.steer(TERMS, layers, method="pointwise", **steer),
        "to a label": lambda: study.steer_to("C", layers=layers),
        "from a donor": lambda: study.steer(TERMS, layers, donor=donor, **steer),
        "transplant": lambda: study.transplant(TERMS, layers, donor=donor),
        "own edit": lambda: study.edit(
            {term: lambda phi, terms, term=term: phi - terms[term] for term in TERMS}, layers
        ),
        "random control": lambda: study.ablate("AB", layers, control=True),
    }
    costs = {
        title: min(
            seconds / frame.n.sum() for seconds, frame in [measure_seconds(experiment), measure_seconds(experiment)]
        )
        for title, experiment in sweeps.items()
    }
    host, source = (interact.Study(model, interact.domain(d, model, 4), progress=False) for d in ("weekdays", "music"))
    analyses = {
        "aligned transplant": lambda: host.transplant(TERMS, layers, donor=source, align=True),
        "heads": lambda: study.attribute("ABC", last),
        "neurons": lambda: study.attribute("ABC", last, by="neuron"),
        "knockout": lambda: study.knockout("ABC", last, k=4),
        "hand-off": lambda: study.handoff("AB", last // 2),
        "geometry": study.geometry,
        "200 permutations": lambda: study.geometry(permutations=200),
        "relations": lambda: study.relations("ABC", last),
    }
    return {f"{title} / ablate": cost / costs["ablate"] for title, cost in costs.items() if title != "ablate"} | {
        f"{title} / capture": measure_seconds(experiment)[0] / capture for title, experiment in analyses.items()
    }


def benchmark_scaling(name, letter_count, replicates=1, layers=(20,), memory_gb=None):
    """Time the capture and an ablation of AB on a cycle of `letter_count` letters."""
    model = interact.load_model(name)
    factors = dict.fromkeys("ABC", tuple(string.ascii_uppercase[:letter_count]))
    names = ["John", "Mary", "Paul", "Anna"][:replicates]
    template = "Hi {name}, the step from {A} to {B} is the same as the step from {C} to"
    design = interact.Design(
        template, factors, cyclic=True, answer="C + B - A", replicates=[{"name": n} for n in names]
    )
    with PeakMemory() as peak:
        seconds, _ = measure_seconds(
            lambda: interact.Study(model, design, progress=False, memory_gb=memory_gb).ablate(
                "AB", layers, coincident=True
            )
        )
    return {
        "prompts": (prompts := design.size * replicates),
        "s": seconds,
        "ms a prompt": 1e3 * seconds / prompts,
        "peak, GB": peak.gigabytes,
    }
