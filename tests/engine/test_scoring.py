"""Scoring of multi-token answers, answer sets, foils and user metrics, and grouping of scores."""

import naive
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from engine_checks import create_execution_backend, make_mixed_prompts

import interact
from interact import Design
from interact.engine import AnswerTrie, Edit, Intervention, Scoring, Site
from interact.engine.eager.backend import EagerBackend
from interact.engine.scheduler import schedule_interventions
from interact.engine.tree import backend as tree_backend_module
from interact.engine.tree.backend import TreeBackend
from interact.models.adapters.base import Hook

OPERANDS = {"a": [0, 1, 5, 9], "b": [0, 1, 6]}


@pytest.fixture(scope="module")
def digit_model(tmp_path_factory, backend):
    """A tiny model with one token per digit, and digit logits scaled up so that it predicts some answers."""
    directory = tmp_path_factory.mktemp("digits")
    source = tiny.make_hf_model(tiny.make_config("llama"))
    tokenizer = tiny.make_tokenizer(single_digits=True)
    source.lm_head.weight[tokenizer.convert_tokens_to_ids(list("0123456789"))] *= 4
    source.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return interact.load_model(directory, backend=backend, device="cpu")


def make_subtraction_hooks(layer, position, vector):
    def subtract_vector(resid, hook):
        resid = resid.clone()
        resid[:, position] -= vector
        return resid

    return [(f"blocks.{layer}.hook_resid_post", subtract_vector)]


def compute_ablated_scores(study, get_answers, possible_answers, whole_answers=False):
    """Compute reference scores for each prompt, with the term "a" ablated at layer 0."""
    model = study.model
    vectors = study.terms(0)["a"].expand(*study.design.shape, -1).flatten(0, -2)
    rows = []
    for prompt, vector in zip(study.prompts().itertuples(), vectors, strict=True):
        correct_ids, possible_ids = (
            [model.tokenizer.encode(str(answer), add_special_tokens=False) for answer in answers]
            for answers in (get_answers(prompt), possible_answers)
        )
        hooks = make_subtraction_hooks(0, len(prompt.token_ids) - 1, vector)
        rows.append(
            naive.compute_answer_scores(model, prompt.token_ids, correct_ids, possible_ids, hooks, whole_answers)
        )
    return pd.DataFrame(rows).astype(float)


@pytest.mark.parametrize("whole_answers", [False, True])
@pytest.mark.parametrize(
    "answer",
    [lambda a, b: a + b, lambda a, b: 111 * a + b, lambda a, b: [a + b, a + 10 * b + 1, 150 + a]],
    ids=["prefixes of others", "three digits", "sets"],
)
def test_multi_token_answers_are_teacher_forced_after_edit(digit_model, answer, whole_answers):
    design = Design("{a} + {b} =", OPERANDS, answer=answer, space=True)
    study = interact.Study(digit_model, design, whole_answers=whole_answers, progress=False)
    answer_sets = {(cell["a"], cell["b"]): set(np.ravel(answer(**cell))) for cell in design.cells}
    expected = compute_ablated_scores(
        study, lambda prompt: answer_sets[prompt.a, prompt.b], set().union(*answer_sets.values()), whole_answers
    )
    actual = study.ablate("a", 0, per_prompt=True)
    pd.testing.assert_frame_equal(actual[expected.columns].astype(float), expected, atol=2e-4)
    np.testing.assert_allclose(actual.baseline_log_prob, study.accuracy(per_prompt=True).log_prob, atol=1e-4)


def test_foil_is_compared_by_log_probability(digit_model):
    design = Design("{a} + {b} =", OPERANDS, answer=lambda a, b: a + b, foil=lambda a: {100 + a, 20}, space=True)
    study = interact.Study(digit_model, design, progress=False)
    possible_answers = {a + b for a in OPERANDS["a"] for b in OPERANDS["b"]} | {20, *(100 + a for a in OPERANDS["a"])}
    answer_log_prob = compute_ablated_scores(study, lambda prompt: [prompt.a + prompt.b], possible_answers).log_prob
    foil_log_prob = compute_ablated_scores(study, lambda prompt: [100 + prompt.a, 20], possible_answers).log_prob
    actual = study.ablate("a", 0, per_prompt=True)
    np.testing.assert_allclose(actual.logit_diff, answer_log_prob - foil_log_prob, atol=2e-4)
    np.testing.assert_allclose(actual.prob_diff, np.exp(answer_log_prob) - np.exp(foil_log_prob), atol=1e-4)
    assert actual.choice.tolist() == (answer_log_prob > foil_log_prob).tolist()
    assert actual.foil[0] == "100 | 20"
    assert set(actual.chance) == {1 / len(possible_answers)}


def test_unlikely_answer_end_keeps_its_log_probability(any_model, monkeypatch):
    logits = torch.zeros(2, tiny.VOCAB_SIZE)
    logits[:, 7] = 40
    monkeypatch.setattr(tree_backend_module, "compute_logit_chunks", lambda *_: [logits.clone()])
    targets = np.zeros((1, 1), dtype=int)
    readout = Scoring(AnswerTrie([(7,), (7, 7)], [[0], [1]]), targets)
    with torch.no_grad():
        (scores,) = schedule_interventions(
            create_execution_backend(any_model, TreeBackend, [[1, 2]]),
            [Intervention(np.arange(1), (), targets)],
            readout,
        )
    assert scores.log_prob.item() == pytest.approx(np.log(tiny.VOCAB_SIZE - 1) - 40, abs=1e-3)


@pytest.mark.parametrize("limits", [{}, {"batch_size": 2}, {"memory_gb": 1.1e-4}], ids=str)
@pytest.mark.parametrize("name", ["mistral", "gpt2"])
@torch.no_grad()
def test_continuation_scores_match_on_both_backends(get_checkpoint, backend, name, limits):
    model = interact.load_model(get_checkpoint(name), backend=backend, device="cpu")
    rng = np.random.default_rng(0)
    prompts = make_mixed_prompts(count=8)
    answers = list({tuple(rng.integers(1, 4, rng.integers(1, 6)).tolist()) for _ in range(30)})
    trie = AnswerTrie(answers, [rng.permutation(len(answers))[: 1 + size % 5].tolist() for size in range(9)], True)
    targets = rng.integers(9, size=(len(prompts), 2))
    rows = np.arange(len(prompts))
    width = model.cfg.n_heads * model.cfg.d_head
    edit_lists = [(), (Edit(Site(1), torch.ones(1, 32)),), (Edit(Site(0, Hook.HEADS), torch.ones(1, width)),)]
    interventions = [Intervention(rows, edits, targets) for edits in edit_lists]
    backends = [
        create_execution_backend(model, TreeBackend, prompts, **limits),
        create_execution_backend(model, EagerBackend, prompts),
    ]
    assert (len(backends[0].get_partitions()) > 1) == ("memory_gb" in limits)
    results = [
        schedule_interventions(execution_backend, interventions, Scoring(trie, targets))
        for execution_backend in backends
    ]
    for tree_scores, eager_scores in zip(*results, strict=True):
        for actual, expected in zip(tree_scores, eager_scores, strict=True):
            np.testing.assert_allclose(actual, expected, atol=5e-4)


def test_each_answer_token_runs_once_per_layer_after_edit(digit_model, monkeypatch):
    design = Design("{a} + {b} =", OPERANDS, answer=lambda a, b: 110 * (a + 1) + b + 1, space=True)
    study = interact.Study(digit_model, design, whole_answers=True, progress=False)
    study.accuracy()
    token_layer_counts = []
    original_forward = tree_backend_module.forward_layers

    def count_and_forward(adapter, cache, resid, paths, first_node, layers, *args):
        token_layer_counts.append(len(resid) * len(layers))
        return original_forward(adapter, cache, resid, paths, first_node, layers, *args)

    monkeypatch.setattr(tree_backend_module, "forward_layers", count_and_forward)
    study.ablate("a", [0, 1, 2])
    assert sum(token_layer_counts) == study.prompts().answer_token.str.len().sum() * (2 + 1 + 0)


def test_steer_to_scores_against_partner_answer_and_foil(digit_model):
    options = {"answer": lambda a, b: a + b, "foil": lambda a, b: 20 + a, "where": lambda a, b: (a, b) != (9, 6)}
    design = Design("{a} + {b} =", OPERANDS, space=True, **options)
    frame = interact.Study(digit_model, design, progress=False).steer_to("a", 9, 1, per_prompt=True)
    assert frame[["b", "answer", "foil"]].to_numpy().tolist() == [[0, 9, 29], [1, 10, 29]] * 3
    by_label = interact.Study(digit_model, design, progress=False).steer_to("answer", 10, 1, per_prompt=True)
    assert by_label.foil.tolist() == (by_label.a + by_label.b).tolist()


def test_logit_diff_is_nan_for_set_of_all_answers(any_model):
    design = Design("from {A} to", {"A": tiny.DAYS[:3]}, answer=lambda A: tiny.DAYS[tiny.DAYS.index(A) : 3], space=True)
    study = interact.Study(any_model, design, progress=False)
    per_prompt = study.accuracy(per_prompt=True)
    assert per_prompt.logit_diff.isna().tolist() == [True, False, False]
    assert per_prompt.chance.tolist() == [1, 2 / 3, 1 / 3]
    assert study.accuracy().logit_diff.item() == pytest.approx(per_prompt.logit_diff.mean())


def test_answers_may_differ_between_replicates(any_model):
    factors = {"A": tiny.DAYS[:2], "B": tiny.DAYS[2:4]}
    replicates = [{"name": "John"}, {"name": "Mary"}]
    design = Design("{name}: {A} {B} to", factors, answer="name", foil="A", replicates=replicates, space=True)
    frame = interact.Study(any_model, design, progress=False).accuracy(per_prompt=True)
    by_answer = interact.Study(any_model, design, progress=False).accuracy(by=["answer", "foil"])
    assert by_answer[["answer", "n"]].to_numpy().tolist() == [["John", 2]] * 2 + [["Mary", 2]] * 2
    for replicate, rows in frame.groupby("replicate"):
        name = replicates[replicate]["name"]
        log_probs = naive.compute_logits(any_model, design, replicate=replicate).log_softmax(1)
        assert set(rows.answer) == {name}
        np.testing.assert_allclose(rows.log_prob, log_probs[:, any_model.to_single_token(f" {name}")], atol=1e-4)


def test_metrics_receive_edited_logits_and_prompt_values(model, tmp_path):
    design = tiny.make_design(days=3, space=True)
    sign = [1]

    def select_c_logit(logits, C):
        return sign[0] * logits[range(len(C)), [model.to_single_token(f" {day}") for day in C]]

    metrics = {
        "mutates_logits": lambda logits: logits.zero_()[:, 0],
        "c_logit": select_c_logit,
        "john": lambda _, values: values.name == "John",
    }
    study = interact.Study(model, design, metrics=metrics, store=tmp_path, batch_size=7, progress=False)
    phi = naive.read_activations(model, design, 1)
    hooks = [naive.make_overwrite_hook(1, phi - naive.compute_term(phi, (0, 1)), design.shape)]
    for sign[0] in (1, -1):
        frame = study.ablate("AB", 1, coincident=True, per_prompt=True)
        first_replicate = frame[frame.replicate == 0]
        np.testing.assert_allclose(
            first_replicate.c_logit,
            select_c_logit(naive.compute_logits(model, design, hooks), first_replicate.C),
            atol=2e-4,
        )
        np.testing.assert_allclose(
            first_replicate.baseline_c_logit,
            select_c_logit(naive.compute_logits(model, design), first_replicate.C),
            atol=2e-4,
        )
        naive.assert_scores(first_replicate, model, design, hooks)
        assert study.accuracy(coincident=True).c_logit[0] == pytest.approx(
            first_replicate.baseline_c_logit.mean(), abs=1e-4
        )
    assert study.ablate("AB", 1).john.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"top1": lambda logits: logits[:, 0]}, "another name"),
        ({"x": lambda logits: logits.mean()}, "one number for each"),
        ({"x": lambda logits: ["a"] * len(logits)}, "one number for each"),
        ({"x": lambda logits, p, q: p}, "lambda logits, values"),
        ({"x": lambda logits: logits[:, 0] / 0}, "metric x are not finite"),
        (abs, "must map each name"),
    ],
)
def test_invalid_metric_is_rejected(any_model, metrics, message):
    with pytest.raises((ValueError, FloatingPointError), match=message):
        interact.Study(any_model, tiny.make_design(days=3), metrics=metrics, progress=False).accuracy()


@pytest.mark.parametrize(
    "sweep",
    [
        lambda study, **options: study.accuracy(**options),
        lambda study, **options: study.ablate("AB", 1, **options),
        lambda study, **options: study.replace("AB", 1, **options),
        lambda study, **options: study.edit(lambda phi, terms: 2 * phi, 1, **options),
        lambda study, **options: study.steer("AB", 1, deltas=1, **options),
        lambda study, **options: study.steer_to("C", "Monday", 1, **options),
        lambda study, **options: study.transplant("AB", 1, donor=study, **options),
        lambda study, **options: study.knockout("AB", 1, 2, **options),
    ],
)
def test_every_sweep_groups_scores_by_factors_and_labels(any_model, sweep):
    study = interact.Study(any_model, tiny.make_design(days=4, space=True), progress=False)
    per_prompt = sweep(study, per_prompt=True)
    per_prompt["early"] = (per_prompt.B == "Monday") & (per_prompt.replicate == 0)
    grouped = sweep(study, by={"A": "A", "early": lambda B, name: (B, name) == ("Monday", "John")})
    keys = [key for key in ("replicate", "control", "A", "early") if key in per_prompt]
    expected = per_prompt.groupby(keys).agg(log_prob=("log_prob", "mean"), n=("n", "sum"))
    pd.testing.assert_frame_equal(grouped.set_index(keys).sort_index()[["log_prob", "n"]], expected, check_dtype=False)


def test_knockout_accepts_component_type_together_with_groups(any_model):
    study = interact.Study(any_model, tiny.make_design(days=3, replicates=1), progress=False)
    grouped = study.knockout("AB", 1, 2, by=["neuron", "A"]).groupby("control").log_prob.mean()
    np.testing.assert_allclose(grouped, study.knockout("AB", 1, 2, by="neuron").log_prob, atol=1e-5)


def test_progress_bar_advances_during_capture(any_model, monkeypatch):
    increments = []
    monkeypatch.setattr("tqdm.std.tqdm.display", lambda *_, **__: None)
    monkeypatch.setattr("tqdm.std.tqdm.update", lambda bar, step: increments.append(step / bar.total))
    for call in (lambda study: study.accuracy(), lambda study: study.terms(0)):
        call(interact.Study(any_model, tiny.make_design(replicates=1, space=True), batch_size=50))
        assert max(increments) < 0.15
        assert sum(increments) == pytest.approx(1)
        increments.clear()
