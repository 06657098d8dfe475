"""Large designs that are not the paper's: answers of several tokens, and a sample of a grid that cannot be listed."""

import numpy as np
from measure import MatmulFloor, PeakMemory, measure_seconds

import interact

NAMES = ["Mary", "John", "Alice", "Tom", "James", "Sarah", "Paul", "Emma", "David", "Anna"]
LAYERS = [4, 14, 24]


def benchmark_sums(name, memory_gb=None):
    def build_design():
        factors = {"a": range(100), "b": range(100)}
        return interact.Design("12 + 31 = 43\n{a} + {b} =", factors, answer=lambda a, b: a + b)

    return _benchmark_design(name, build_design, ["a", "ab"], memory_gb)


def benchmark_sample(name, memory_gb=None):
    def build_design():
        template = "The queue: {A}, {B}, {C}, {D}, {E}, {F}, {G}, {H}. The first is"
        return interact.Design(template, dict.fromkeys("ABCDEFGH", NAMES), answer="A", sample=5000, order=2)

    return _benchmark_design(name, build_design, ["A", "AB", "rest"], memory_gb)


def _benchmark_design(name, build_design, terms, memory_gb):
    """Time setup (design, study and fit), the capture and a sweep. Accuracy runs first, to capture answer tokens."""
    model = interact.load_model(name)
    interact.Study(model, interact.domain("weekdays", model, 1), progress=False).accuracy()

    def build_study():
        options = {"mixed_widths": True, "whole_answers": False, "memory_gb": memory_gb, "progress": False}
        study = interact.Study(model, build_design(), **options)
        return study, study._context_factory.decomposition.fit

    with PeakMemory() as peak:
        setup_seconds, (study, _) = measure_seconds(build_study)
        capture, _ = measure_seconds(lambda: study.terms(0))
        accuracy, _ = measure_seconds(study.accuracy)
        geometry, _ = measure_seconds(study.geometry)
        sweep, _ = measure_seconds(lambda: study.ablate(terms, LAYERS))
    floor = MatmulFloor.from_model(model)
    scored_token_count = np.sum(study._tokens.get_answer_trie(0).is_step[study.design.answers.codes])
    return {
        "prompts": study.design.size,
        "scored tokens": scored_token_count,
        "capture, s": capture,
        "capture / floor": capture / floor.estimate_capture(study.prompts().token_ids),
        "set-up and fit / capture": setup_seconds / capture,
        "geometry at all layers / capture": geometry / capture,
        "accuracy, s": accuracy,
        "sweep, s": sweep,
        "sweep / floor": sweep / floor.estimate_sweep(len(terms) * scored_token_count, LAYERS),
        "peak, GB": peak.gigabytes,
    }
