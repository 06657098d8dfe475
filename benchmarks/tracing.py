"""Benchmark of the trace against attribution patching. Each timing is a new study's, so it includes a capture."""

import numpy as np
import patching
import patching_peers
import torch
from measure import PeakMemory, measure_seconds
from sweeps import HAS_HOOKED, measure_capture

import interact

DESIGNS = patching.DESIGNS | {"months": lambda model: interact.domain("months", model, replicates=1)}
PEER_PROMPT_COUNT = 128
"""How many prompts the peer runs. Its time is scaled."""


@torch.no_grad()
def benchmark_trace(name, backend, design, memory_gb=None, include_peer=False):
    model = interact.load_model(name, backend=backend)
    design = DESIGNS[design](model)
    capture = measure_capture(model, design)[1]

    def measure_trace(**options):
        study = interact.Study(model, design, memory_gb=memory_gb, progress=False)
        return measure_seconds(lambda: study.trace(verify=0, **options))[0]

    with PeakMemory() as peak:
        seconds = measure_trace()
        with_edges = measure_trace(edges=True)
    row = {
        "s": seconds,
        "captures": seconds / capture,
        "captures, with edges": with_edges / capture,
        "peak, GB": peak.gigabytes,
    }
    if include_peer and HAS_HOOKED:
        hooked = model if backend == "hooked" else interact.load_model(name)
        study = interact.Study(model, design, progress=False)
        tokens = torch.tensor(study.prompts().token_ids.tolist(), device=hooked.cfg.device)
        answers = torch.tensor(np.ravel(study._tokens.get_answer_trie(0).scored_tokens)[design.answers.codes.ravel()])
        peer_inputs = (
            tokens[:PEER_PROMPT_COUNT],
            tokens.roll(1, 0)[:PEER_PROMPT_COUNT],
            answers[:PEER_PROMPT_COUNT].to(tokens.device),
        )
        peer_seconds, _ = measure_seconds(
            lambda: patching_peers.run_attribution_patching(hooked, *peer_inputs, batch_size=32)
        )
        row["× attribution patching"] = peer_seconds / len(peer_inputs[0]) * design.get_keep_mask().sum() / seconds
    return row
