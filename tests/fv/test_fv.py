import itertools

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from naive_fv import DEMOS, TEMPLATES, generate_reference_text, read_reference_residuals

import interact
from interact import fv
from interact.engine import GreedyDecoding
from interact.engine.tree.backend import TreeBackend
from interact.fv.evaluation import tables
from interact.fv.evaluation.scoring import match_answer
from interact.fv.tasks.splits import split_task


def test_extract_returns_difference_of_means(model):
    queries = ["July", "a much longer query than that"]
    demo_prefix = "from May to June\nfrom Monday to Tuesday\n"
    differences = [
        read_reference_residuals(model, f"{demo_prefix}from {x} to") - read_reference_residuals(model, f"from {x} to")
        for x in queries
    ]
    torch.testing.assert_close(
        fv.extract(model, "from {x} to", DEMOS, queries), sum(differences) / 2, atol=1e-3, rtol=1e-4
    )
    torch.testing.assert_close(
        fv.extract(model, "from {x} to", dict(DEMOS), queries[0]), differences[0], atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("layer", [0, 2])
def test_steered_generation_matches_reference_in_any_batch(model, layer):
    inputs = ["July", "a much longer input than that", "C"]
    vector = 5 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    steering = {"vector": vector, "layer": layer, "alpha": 1.5}
    expected = [generate_reference_text(model, f"{x} to", layer, lambda resid: resid + 1.5 * vector) for x in inputs]
    assert fv.generate(model, "{x} to", inputs, **steering) == expected != fv.generate(model, "{x} to", inputs)
    assert fv.generate(model, "{x} to", inputs[:1], **steering) == expected[:1]


def test_chat_template_wraps_each_prompt(get_checkpoint):
    model = interact.load_model(get_checkpoint("llama"), device="cpu")
    with pytest.raises(ValueError, match="no chat template"):
        fv.generate(model, "{x} to", ["May"], chat=True)
    model.tokenizer.chat_template = "<s>Hi {{ messages[0].content }} and"
    assert fv.generate(model, "{x} to", ["May"], chat=True) == fv.generate(model, "Hi {x} to and", ["May"])


@pytest.mark.parametrize(
    ("text", "answers", "expected_word_match", "expected_substring_match"),
    [
        (" BOOKS", ["BOOK"], False, True),
        (" unhappy", ["happy"], False, True),
        (" New York", ["New Delhi"], False, False),
        (" New Delhi, India", ["New Delhi"], True, True),
        ("\n little\n", ["small", "little"], True, True),
        (" smaller one", ["small", "smaller"], True, True),
        (" café", ["cafe"], False, False),
        (" cafe\u0301.", ["café"], True, True),
        (" cold", ["cold"], True, True),
        (" can't", ["can"], False, True),
        (" e-mail", ["e"], False, True),
        (" 3.5", ["3"], False, True),
        (" 3. Next", ["3"], True, True),
        (" cold- or", ["cold"], True, True),
        (" Cold", ["cold"], False, False),
        ("", ["cold"], False, False),
    ],
)
def test_match_answer_early_result_equals_final_result(text, answers, expected_word_match, expected_substring_match):
    for is_substring_match, expected in [(False, expected_word_match), (True, expected_substring_match)]:
        assert match_answer(text, answers, True, is_substring_match, is_finished=True) is expected
        if "\u0301" not in text:
            prefixes = [text[:length] for length in range(len(text))]
            results = {
                match_answer(prefix, answers, True, is_substring_match, is_finished=False) for prefix in prefixes
            }
            assert results <= {None, expected}
    assert match_answer(" Cold.", ["cold"], False, False, is_finished=False)


@pytest.mark.parametrize("is_distinct", [False, True])
def test_splits_are_disjoint_including_reversed_pairs(is_distinct):
    pairs = [(f"{a}{i}", f"{b}{i}") for i in range(60) for a, b in (("hot", "Cold"), ("cold", "hot"))]
    split = split_task(fv.Task("both ways", pairs, TEMPLATES), 10, 5, is_distinct, seed=0)
    names = TEMPLATES if is_distinct else ["to"]
    inputs = [
        *split.test,
        *split.validation,
        *(x for name in names for x in [*dict(split.demos[name]), *split.queries[name]]),
    ]
    assert len({x.removeprefix("hot").removeprefix("cold") for x in inputs}) == len(inputs) == 15 + 20 * len(names)
    assert (split.queries["to"] != split.queries["is"]) == is_distinct


@pytest.fixture(scope="module")
def task(model):
    """A task whose answers are the tiny model's steered outputs, so that accuracies are neither 0 nor 1."""
    inputs = [" ".join(words) for words in itertools.product(tiny.DAYS[:5], tiny.DAYS[:6])]
    split = split_task(fv.Task("t", [(x, "May") for x in inputs], TEMPLATES), 6, 4, False, seed=0)
    vectors = fv.extract(model, TEMPLATES["to"], split.demos["to"], split.queries["to"])
    pairs = [(x, "May") for x in inputs]
    scored_inputs = split.test + split.validation
    for start, (template, alpha) in enumerate(itertools.product(TEMPLATES.values(), (0.5, 2.0))):
        steered_inputs = scored_inputs[start % 3 :: 2]
        texts = fv.generate(model, template, steered_inputs, vector=vectors[1], layer=1, alpha=alpha)
        pairs += [(x, text.split()[0]) for x, text in zip(steered_inputs, texts, strict=True) if len(text.split()) > 1]
    return fv.Task("t", pairs, TEMPLATES)


@pytest.mark.parametrize("protocol", ["default", "post"])
def test_transfer_matches_reference_decoding(model, task, protocol):
    study = fv.Study(model, [task], protocol=protocol, n_test=6, n_validation=4, alphas=[0.5, 2.0], progress=False)
    split = study.splits["t"]
    vectors = study.vectors()["t"]
    steps = study._encoded_tasks[0].matcher.max_new_tokens
    torch.testing.assert_close(vectors[1], fv.extract(model, TEMPLATES["is"], split.demos["is"], split.queries["is"]))

    def compute_accuracy(inputs, alpha, source=0, prefix=""):
        texts = [
            generate_reference_text(
                model, f"{prefix}the note {x} is", 1, lambda resid: resid + alpha * vectors[source, 1], steps
            )
            for x in inputs
        ]
        return np.mean(
            [
                match_answer(text, task.answers[x], False, protocol == "post", True)
                for x, text in zip(inputs, texts, strict=True)
            ]
        )

    frame = study.transfer(layers=[1])
    assert list(zip(frame.source, frame.target, strict=True)) == [("to", "is"), ("is", "to")]
    row = frame.iloc[0]
    alpha = max((0.5, 2.0), key=lambda alpha: compute_accuracy(split.validation or split.test, alpha))
    demo_prefix = "".join(f"the note {x} is {y}\n" for x, y in split.demos["is"])
    expected = [
        alpha,
        compute_accuracy(split.test, alpha),
        compute_accuracy(split.test, 0),
        compute_accuracy(split.test, 0, prefix=demo_prefix),
    ]
    assert row[["alpha", "accuracy", "unsteered", "few_shot"]].tolist() == pytest.approx(expected)
    assert row.cosine == pytest.approx(torch.cosine_similarity(vectors[0, 1], vectors[1, 1], dim=0).item(), abs=1e-5)
    assert 0 < row.accuracy < 1


def test_patching_overwrites_only_last_prompt_token(model):
    inputs = [" ".join(words) for words in itertools.product(tiny.DAYS[:5], tiny.DAYS[:6])]
    split = split_task(fv.Task("t", [(x, "May") for x in inputs], TEMPLATES), 4, 1, False, seed=0)
    demo_prefix = "".join(f"from {x} to May\n" for x, _ in split.demos["to"])
    pairs = [(x, "May") for x in inputs]
    for x in split.test:
        patch = read_reference_residuals(model, f"{demo_prefix}from {x} to")[1][None, None]
        text = generate_reference_text(
            model, f"the note {x} is", 1, lambda resid, patch=patch: torch.cat([patch, resid[:, 1:]], 1), 3
        )
        pairs.append((x, text))
    study = fv.Study(model, [fv.Task("t", pairs, TEMPLATES)], n_test=4, n_validation=1, progress=False)
    study._encoded_tasks[0].matcher._is_substring_match = True  # a random model's text may lack a word boundary
    frame = study.patching([1]).set_index(["source", "target"])
    assert frame.accuracy["to", "is"] == 1 > frame.unsteered["to", "is"]


def test_each_target_is_captured_once_and_rows_stop_early(any_model, monkeypatch):
    study = fv.Study(any_model, [fv.load_task("plural", TEMPLATES)], n_test=4, n_validation=2, progress=False)
    study.transfer([1])  # verifies the backend for these prompt lengths
    study = fv.Study(any_model, [fv.load_task("plural", TEMPLATES)], n_test=4, n_validation=2, progress=False)
    study.vectors()
    captures = []
    continuations = []
    run_tree = TreeBackend._run_tree
    read = GreedyDecoding.read_batch

    def evict_and_run_tree(backend, *args):
        """Keep only one KV cache resident, so that returning to an earlier target would repeat its prefill."""
        backend.budget.cache.evict_kv_caches()
        captures.append(backend.prompts.digest)
        return run_tree(backend, *args)

    monkeypatch.setattr(TreeBackend, "_run_tree", evict_and_run_tree)
    monkeypatch.setattr(
        GreedyDecoding,
        "read_batch",
        lambda *args: continuations.extend((result := read(*args)).to_sequences()) or result,
    )
    study.transfer([0, 1, 2])
    assert len(captures) == 4  # zero-shot and few-shot, for two templates
    assert np.mean(list(map(len, continuations))) < 1.5
    continuations.clear()
    assert study.iid([0, 1, 2]).template.tolist() == ["to", "is"] and not continuations


def test_gate_requires_lift_and_layer_is_selected_on_validation_inputs():
    def make_outcomes(task, layer, selection_accuracy, correct_count, unsteered_count, majority_count=1):
        scores = {
            "accuracy": 1.0 * (np.arange(50) < correct_count),
            "unsteered": 1.0 * (np.arange(50) < unsteered_count),
            "majority": 1.0 * (np.arange(50)[::-1] < majority_count),
        }
        labels = {"task": task, "source": "a", "target": "a", "layer": layer}
        return pd.DataFrame(labels | {"input": range(50), "chosen_on": selection_accuracy} | scores)

    outcomes = [
        make_outcomes("works", 1, 0.6, 25, 5),
        make_outcomes("works", 3, 0.5, 45, 5),
        make_outcomes("known", 1, 0.9, 45, 45),
        make_outcomes("rare", 1, 0.1, 4, 0),
        make_outcomes("guesses", 1, 0.5, 27, 0, majority_count=25),
        make_outcomes("constant", 1, 0.9, 45, 0, majority_count=50),
    ]
    table = tables.build_iid_frame(pd.concat(outcomes, ignore_index=True)).set_index("task")
    assert set(table.index[table.passes_gate]) == {"works", "constant"}
    assert table.loc["works", ["layer", "lift", "lift_low"]].tolist() == pytest.approx(
        [1, 0.4, 0.4 - 2.0096 * (0.24 / 49) ** 0.5], abs=1e-4
    )


def test_majority_baseline_scores_the_most_frequent_answer_of_the_other_inputs(any_model):
    task = fv.Task("t", [(str(index), "Yes" if index % 4 else "no") for index in range(40)], ["{x} is"])
    study = fv.Study(any_model, task, alphas=1, n_test=10, n_validation=3, progress=False)
    expected = np.mean([int(x) % 4 > 0 for x in study.splits["t"].test])
    assert 0 < study.iid(1).majority.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: fv.Study(model, [fv.Task("few", DEMOS)]), "has 2 distinct inputs.*needs 20"),
        (lambda model: fv.Study(model, ["plural"], extraction="distinct"), "shared inputs"),
        (lambda model: fv.Study(model, ["plural"], protocol="other"), "Unknown protocol"),
        (lambda model: fv.extract(model, "no slot", DEMOS, ["a"]), r"needs \{x\}"),
        (lambda model: fv.generate(model, "{x}", ["a"], vector=torch.zeros(3, 32), layer=1), r"vectors\[9\]"),
        (lambda model: fv.generate(model, "{x}", ["a"], layer=1), "Steering requires"),
        (lambda model: fv.generate(model, "{x}", ["a"], vector=torch.zeros(32), layer=[1, 1]), "a layer twice"),
        (lambda model: fv.Study(model, "plural", method="state", alphas=2), "alphas=2 is not supported"),
        (lambda model: fv.load_vector(__file__), "not a vector"),
        (lambda model: fv.generate(model, "{x}", ["a"], vector=torch.zeros(32), layer=7), "Unknown layer"),
    ],
)
def test_invalid_input_error_names_cause(any_model, call, message):
    with pytest.raises(ValueError, match=message):
        call(any_model)


@pytest.mark.parametrize("experiment", ["transfer", "patching"])
def test_batched_layers_match_per_layer_results(model, task, experiment, monkeypatch):
    def run_experiment(layers):
        study = fv.Study(model, [task], n_test=6, n_validation=4, alphas=[0.5, 2.0], progress=False)
        return getattr(study, experiment)(layers).set_index(["layer", "source", "target"])[["accuracy", "random"]]

    per_layer = pd.concat(run_experiment([layer]) for layer in range(3)).sort_index()
    assert per_layer.accuracy.nunique() > 1
    monkeypatch.setattr("interact.engine.scheduler.MAX_STACK_SIZE", 5)
    pd.testing.assert_frame_equal(run_experiment(range(3)).sort_index(), per_layer)
