"""Designs that are large in one way each, under a small `memory_gb`. The peak counts from `Study()` on.

The model is tiny and random, with a real tokenizer, so that what is measured is the package's own memory and set-up.
"""

import tempfile

import transformers
from measure import PeakMemory, measure_seconds

import interact


def build_tiny_model(name):
    """Build a tiny model and warm it up, so that the first allocations of the libraries are not counted."""
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, n_positions=2048)
    with tempfile.TemporaryDirectory() as directory:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(directory)
        model = interact.load_model(directory)
    design = interact.Design("Say {A} or {B}:", {"A": list_words(model, 3), "B": list_words(model, 2)}, answer="A")
    interact.Study(model, design, progress=False).ablate()
    return model


def list_words(model, count):
    """Return `count` words that are one token after a space."""
    vocabulary = sorted(model.tokenizer.get_vocab())
    return [word[1:] for word in vocabulary if word[0] == "Ġ" and word[1:].isascii() and word[1:].islower()][:count]


def measure_under_budget(model, design, memory_gb, experiment):
    with PeakMemory() as peak:
        setup_seconds, study = measure_seconds(
            lambda: interact.Study(model, design, memory_gb=memory_gb, progress=False)
        )
        seconds, _ = measure_seconds(lambda: experiment(study))
    return {
        "prompts": design.size,
        "Study(), s": setup_seconds,
        "s": seconds,
        "memory_gb": memory_gb,
        "peak, GB": peak.gigabytes,
    }


def build_recall_design(model, answer_count):
    factors = {"A": list_words(model, answer_count), "B": ["Monday", "Friday", "Sunday"]}
    return interact.Design("On {B} the word was {A}. It was", factors, answer="A")


def benchmark_many_answers(name):
    model = build_tiny_model(name)
    return measure_under_budget(model, build_recall_design(model, 4000), 0.25, lambda study: study.ablate("A"))


def benchmark_long_prompts(name):
    model = build_tiny_model(name)
    template = 263 * "A long story. " + "{A} or {B} or {C} gives"
    design = interact.Design(template, dict.fromkeys("ABC", list_words(model, 19)), answer="A")
    return measure_under_budget(model, design, 0.1, lambda study: study.ablate("A"))


def benchmark_permutations(name):
    model = build_tiny_model(name)
    design = interact.Design(
        "Take {A} {B} {C} {D} to", dict.fromkeys("ABCD", list_words(model, 15)), cyclic=True, answer="C + B - A"
    )
    return measure_under_budget(model, design, 0.25, lambda study: study.geometry(permutations=200))


def benchmark_setup(name):
    model = build_tiny_model(name)
    designs = {count: build_recall_design(model, count) for count in (400, 1600, 6400)}
    return {
        f"Study() with {count:,} answers, s": measure_seconds(lambda design=design: interact.Study(model, design))[0]
        for count, design in designs.items()
    }
