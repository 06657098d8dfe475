"""The "heads" and "state" methods, the logit lens and saved vectors, each compared with plain hooks."""

import itertools
import json
from dataclasses import replace

import naive
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from naive_fv import DEMOS, TEMPLATES, generate_reference_text, read_reference_residuals
from safetensors import safe_open
from safetensors.torch import save_file

import interact
from interact import fv, plot
from interact.engine import Prompts
from interact.fv.evaluation.intervals import find_significant
from interact.fv.evaluation.lens import summarise_ranks
from interact.models.adapters.families import FAMILIES
from interact.models.adapters.registry import get_adapter

INPUTS = [" ".join(words) for words in itertools.product(tiny.DAYS[:5], tiny.DAYS[:6])]
STUDY_OPTIONS = {"n_test": 4, "n_validation": 3, "progress": False}


def make_second_word_task():
    """Return a task in which some answers have two tokens, and some inputs have two answers."""
    pairs = [(x, x.split()[1] + " is" * x.startswith("T")) for x in INPUTS]
    return fv.Task("t", [*pairs, *((x, "May") for x in INPUTS[::4])], TEMPLATES)


@torch.no_grad()
def read_last_token_heads(model, tokens):
    """Return hook_z at the last token, with shape [layer, head, d_head]."""
    cache = model.run_with_cache(torch.tensor([tokens]))[1]
    return torch.stack([cache[f"blocks.{layer}.attn.hook_z"][0, -1] for layer in range(3)])


def compute_mean_heads(model, prompts):
    return torch.stack(
        [read_last_token_heads(model, prompts.get_token_ids(index)) for index in range(len(prompts))]
    ).mean(0)


@torch.no_grad()
def test_head_scan_matches_per_head_hooks(model):
    task = make_second_word_task()
    study = fv.Study(model, task, method="heads", top_heads=2, **STUDY_OPTIONS)
    effects = study.heads().set_index("component").effect
    head_prompts = study._encoded_tasks[0].extraction_prompts.head_prompts
    means = [compute_mean_heads(model, prompts) for prompts in head_prompts.clean.values()]
    gains = []
    for index, template in enumerate(head_prompts.shuffled.template_indices):
        prompt = head_prompts.shuffled.prompts.get_token_ids(index)
        *demo_lines, query_line = model.tokenizer.decode(prompt[1:]).split("\n")
        query = next(x for x in INPUTS if x in query_line)
        assert len(demo_lines) == 10

        def patch_head(z, hook, prompt=prompt, mean=means[template][1, 2]):
            z[:, len(prompt) - 1, 2] = mean
            return z

        def compute_probability(hooks, prompt=prompt, query=query):
            total = 0
            for answer in task.answers[query]:
                tokens = model.tokenizer.encode(f" {answer}", add_special_tokens=False)
                log_probs = model.run_with_hooks(torch.tensor([prompt + tokens]), fwd_hooks=hooks)[0].log_softmax(1)
                total += log_probs[range(len(prompt) - 1, len(log_probs) - 1), tokens].sum().exp().item()
            return total

        gains.append(compute_probability([("blocks.1.attn.hook_z", patch_head)]) - compute_probability([]))
    assert effects["L1.H2"] == pytest.approx(np.mean(gains), rel=1e-2)


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite-moe"])
@torch.no_grad()
def test_heads_vector_is_sum_of_mean_head_outputs(get_checkpoint, name):
    model = interact.load_model(get_checkpoint(name), device="cpu")
    study = fv.Study(model, make_second_word_task(), method="heads", top_heads=3, **STUDY_OPTIONS)
    selected = study.heads().query("chosen")
    assert selected.effect.tolist() == sorted(study.heads().effect)[:-4:-1]
    source = tiny.make_hf_model(tiny.make_config(name))
    blocks = list(naive.iter_blocks(source))
    prompts = study._encoded_tasks[0].extraction_prompts.head_prompts.clean["is"]
    contributions = []
    for ids in (torch.tensor([prompts.get_token_ids(index)]) for index in range(len(prompts))):
        with naive.record_modules([output for _, output, _ in blocks], ids.shape) as recorded:
            source(ids)
        for layer, head in zip(selected.layer, selected["index"], strict=True):
            block, output, _ = blocks[layer]
            heads, total = recorded[output]
            contribution = output(heads * (torch.arange(heads.shape[1]) * 4 // heads.shape[1] == head))
            contribution *= getattr(source.config, "residual_multiplier", 1)
            if name == "gemma2":
                contribution = contribution * (1 + block.post_attention_layernorm.weight) / total.square().mean().sqrt()
            contributions.append(contribution[0])
    torch.testing.assert_close(study.vectors()["t"][1, 2], sum(contributions) / len(prompts), atol=2e-3, rtol=1e-3)


@torch.no_grad()
def test_head_scan_ranks_synthetic_head_first(tmp_path):
    """Construct L1.H3 to attend uniformly, and to raise the logit of "May" with the fraction of "May" tokens."""
    source = tiny.make_hf_model(transformers.LlamaConfig(**tiny.BASE_OPTIONS | {"initializer_range": 0.02}))
    tokenizer = tiny.make_tokenizer()
    may = tokenizer.encode(" May")[0]
    source.model.embed_tokens.weight[:, 0] = 0
    source.model.embed_tokens.weight[may, 0] = 1
    attention = source.model.layers[1].self_attn
    attention.q_proj.weight[24:] = 0
    attention.v_proj.weight[24, 0] = 1
    attention.o_proj.weight[1, 24] = 1
    source.lm_head.weight[may, 1] = 1
    model = interact.load_model(source, tokenizer=tokenizer)
    study = fv.Study(model, fv.Task("t", dict.fromkeys(INPUTS, "May"), "{x} to"), **STUDY_OPTIONS)
    prompts = study._encoded_tasks[0].extraction_prompts.head_prompts
    # Shuffling has no effect if all inputs have the same label, so replace that label in the shuffled prompts.
    tokens = [
        [may + 1 if token == may else token for token in prompts.shuffled.prompts.get_token_ids(row)]
        for row in range(25)
    ]
    vars(prompts)["shuffled"] = replace(prompts.shuffled, prompts=Prompts(tokens))
    first, second = study.heads().head(2).itertuples()
    assert first.component == "L1.H3" and first.effect > 20 * abs(second.effect)


def test_held_out_inputs_do_not_leak_into_head_layer_or_alpha_selection(any_model):
    task = make_second_word_task()
    test_inputs = fv.Study(any_model, task, **STUDY_OPTIONS).splits["t"].test
    changed = fv.Task("t", [(x, "July" if x in test_inputs else y) for x, y in task.pairs], TEMPLATES)
    first, second = (fv.Study(any_model, variant, method="heads", **STUDY_OPTIONS) for variant in (task, changed))
    pd.testing.assert_frame_equal(first.heads(), second.heads())
    pd.testing.assert_frame_equal(*(study.iid([0, 2])[["layer", "alpha"]] for study in (first, second)))
    head_prompts = first._encoded_tasks[0].extraction_prompts.head_prompts
    for prompts in (head_prompts.shuffled.prompts, *head_prompts.clean.values()):
        texts = " ".join(any_model.tokenizer.decode(prompts.get_token_ids(index)) for index in range(len(prompts)))
        assert not any(template.format(x=x) in texts for x in test_inputs for template in TEMPLATES.values())


def test_shuffled_prompts_permute_labels_without_fixed_points(any_model):
    study = fv.Study(any_model, fv.Task("same", {x: x for x in INPUTS}, "{x}:"), **STUDY_OPTIONS)
    head_prompts = study._encoded_tasks[0].extraction_prompts.head_prompts
    for prompts, is_correct in [(head_prompts.shuffled.prompts, False), (*head_prompts.clean.values(), True)]:
        lines = any_model.tokenizer.decode(prompts.get_token_ids(3)[1:]).split("\n")[:-1]
        inputs, labels = zip(*(line.split(": ") for line in lines), strict=True)
        assert sorted(inputs) == sorted(labels)
        assert {x == y for x, y in zip(inputs, labels, strict=True)} == {is_correct}


def test_shared_heads_selects_same_heads_for_all_tasks(any_model):
    tasks = [make_second_word_task(), fv.Task("u", [(x, x.split()[0]) for x in INPUTS[::-1]], TEMPLATES)]
    study = fv.Study(any_model, tasks, top_heads=2, shared_heads=True, **STUDY_OPTIONS)
    assert set(study.splits["t"].test) & set(study.splits["u"].queries["to"])
    assert not set(study.splits["t"].test) & set(study._encoded_tasks[1].extraction_prompts.head_prompts.pools["to"])
    frame = study.heads()
    top_components = set(frame.groupby("component").effect.mean().nlargest(2).index)
    assert frame[frame.chosen].groupby("task").component.agg(set).tolist() == [top_components, top_components]
    assert [trace.z.shape for trace in plot.head_map(frame).data] == [(3, 4), (3, 4)]


@pytest.mark.parametrize("method", ["heads", "state"])
def test_steering_matches_reference_hook(model, method, tmp_path):
    def generate_expected(vector, x):
        def edit(resid):
            return torch.cat([vector[None, None], resid[:, 1:]], 1) if method == "state" else resid + 2 * vector

        return generate_reference_text(model, f"the note {x} is", 1, edit, 3)

    options = STUDY_OPTIONS | {"method": method, "alphas": None if method == "state" else 2, "store": tmp_path}
    first = fv.Study(model, make_second_word_task(), **options)
    split = first.splits["t"]
    vector = first.vectors()["t"][0, 1]
    if method == "state":
        demo_prefix = "".join(f"from {x} to {y}\n" for x, y in split.demos["to"])
        expected = read_reference_residuals(model, f"{demo_prefix}from {split.queries['to'][0]} to")[1]
        torch.testing.assert_close(vector, expected, atol=1e-3, rtol=1e-4)
    texts = [generate_expected(vector, x) for x in split.test]
    steering = {"vector": vector, "layer": 1, "method": method, "alpha": 1 if method == "state" else 2}
    assert fv.generate(model, TEMPLATES["is"], split.test, max_new_tokens=3, **steering) == texts

    task = fv.Task("t", [*make_second_word_task().pairs, *zip(split.test, texts, strict=True)], TEMPLATES)
    for overrides, accuracy in [({"method": "mean", "alphas": 2}, 0), ({}, 1)]:  # both use the same store
        study = fv.Study(model, task, **options | overrides)
        study._encoded_tasks[0].matcher._is_substring_match = True  # a random model's text may lack a word boundary
        assert round(study.transfer(1).set_index("source").accuracy["to"]) == accuracy


@torch.no_grad()
def compute_lens_logits(source, vectors):
    return source.lm_head(source.model.norm(torch.as_tensor(vectors).float()))


def test_task_lens_matches_reference_hooks(tmp_path):
    """The space before a digit is a separate token here, so the lens reads one token later."""
    model = interact.load_model(
        tiny.save_checkpoint(tmp_path, tiny.make_config("llama"), single_digits=True), device="cpu"
    )
    source = tiny.make_hf_model(tiny.make_config("llama"))
    task = fv.Task("t", [(x, "7" if index % 2 else "May") for index, x in enumerate(INPUTS)], TEMPLATES)
    study = fv.Study(model, task, alphas=2, **STUDY_OPTIONS)
    frame = study.lens(1).query("template == 'is'")
    vectors = study.vectors()["t"][1]

    def compute_rank(x, alpha):
        (answer,) = task.answers[x]
        *prompt, token = model.to_tokens(f"the note {x} is {answer}")[0].tolist()
        first_steered = len(model.to_tokens(f"the note {x} is")[0]) - 1

        def add_vector(resid, hook):
            resid[:, first_steered:] += alpha * vectors[1]
            return resid

        with model.hooks([("blocks.1.hook_resid_post", add_vector)]):
            cache = model.run_with_cache(torch.tensor([prompt]))[1]
        logits = compute_lens_logits(source, cache["blocks.2.hook_resid_post"][0, -1].detach())
        return (logits >= logits[token]).sum().item()

    assert {task.answers[x][0] for x in study.splits["t"].test} == {"7", "May"}
    expected = [np.median([compute_rank(x, alpha) for x in study.splits["t"].test]) for alpha in (0, 2)]
    assert frame[["rank", "steered_rank"]].iloc[2].tolist() == expected
    words = [model.tokenizer.decode(token) for token in compute_lens_logits(source, vectors[0]).topk(5).indices]
    assert frame.tokens.iloc[0] == repr(words) and set(frame.verdict) == {"neither"}


def test_term_lens_decodes_centroids(study):
    frame = study.lens(["AB", "ABC"], 2, coincident=True).query("replicate == 0").set_index(["term", "label"])
    term = naive.compute_term(naive.read_activations(study.model, study.design, 2), (0, 1, 2))
    logits = compute_lens_logits(
        tiny.make_hf_model(tiny.make_config("llama")),
        term[naive.compute_cyclic_answers(study.design).reshape(5, 5, 5) == "Thursday"].mean(0),
    )
    token = study.model.to_single_token(" Thursday")
    assert frame.loc["ABC", "3"][["answer", "rank"]].tolist() == ["Thursday", (logits >= logits[token]).sum()]
    assert frame.loc["AB"]["rank"].isna().all() and frame.tokens.notna().all()
    assert [trace.name for trace in plot.lens(study.lens(), "rank").data if trace.name] == ["ABC"]


@torch.no_grad()
def test_saved_vector_reproduces_steering_in_transformers(any_model, tmp_path):
    vectors = fv.extract(any_model, "{x} to", DEMOS, "July")
    fv.save_vector(tmp_path / "v.safetensors", any_model, "{x} to", vector=vectors[[2, 0]], layer=[2, 0], alpha=3)
    texts = fv.generate(any_model, inputs=INPUTS[:3], max_new_tokens=3, **fv.load_vector(tmp_path / "v.safetensors"))

    with safe_open(tmp_path / "v.safetensors", "pt") as file:
        saved = {name: json.loads(value) for name, value in file.metadata().items()}
        rows = file.get_tensor("vector")
    source = tiny.make_hf_model(tiny.make_config("llama"))
    for layer, row in zip(saved["layer"], rows, strict=True):
        add_row = lambda _, __, out, row=row: torch.cat([out[:, :-1], out[:, -1:] + saved["alpha"] * row], 1)  # noqa: E731
        source.model.layers[layer].register_forward_hook(add_row)
    tokenizer = tiny.make_tokenizer()
    for x, text in zip(INPUTS, texts, strict=False):
        ids = torch.tensor([[saved["bos_token_id"], *tokenizer.encode(saved["template"].format(x=x))]])
        generated = source.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, do_sample=False)
        assert tokenizer.decode(generated[0, ids.shape[1] :]) == text


def test_lens_skips_rounding_noise_centroids_and_space_tokens(tmp_path):
    model = interact.load_model(
        tiny.save_checkpoint(tmp_path, tiny.make_config("llama"), single_digits=True), device="cpu"
    )
    factors = dict.fromkeys("AB", tiny.DAYS[:3])
    design = interact.Design("from {A} to {B}", factors, answer=lambda A: "7" if A == "Monday" else A, space=True)
    study = interact.Study(model, design, progress=False)
    assert set(study.lens("AB", 2, relation="A").tokens) == {"[]"}
    assert study.lens("A", 2)["rank"].isna().tolist() == [True, False, False]


def test_study_save_writes_selected_layer_and_alpha(any_model, tmp_path):
    study = fv.Study(any_model, make_second_word_task(), method="state", **STUDY_OPTIONS)
    study.save(tmp_path / "v", "t", "is", layers=2)
    saved = fv.load_vector(tmp_path / "v")
    assert torch.equal(saved.pop("vector")[0], study.vectors()["t"][1, 2])
    assert saved.pop("vector_model").name == get_adapter(any_model).name
    assert list(saved.values()) == [TEMPLATES["is"], [2], 1, "state", False, True, None]


def test_vector_from_other_model_is_rejected_unless_allowed(get_checkpoint, any_model, tmp_path):
    file = tmp_path / "v"
    fv.save_vector(file, any_model, "{x} to", vector=torch.ones(32), layer=1)
    expected = fv.generate(any_model, inputs="May", **fv.load_vector(file))
    renamed = interact.load_model(
        tiny.make_hf_model(tiny.make_config("llama")), backend="bridge", tokenizer=tiny.make_tokenizer()
    )
    assert fv.generate(renamed, inputs="May", **fv.load_vector(file)) == expected

    retrained = tiny.make_hf_model(tiny.make_config("llama"), seed=1)
    retrained.name_or_path = get_checkpoint("llama")
    other = interact.load_model(retrained)
    with pytest.raises(ValueError, match=r"has other weights.*allow_other_model=True"):
        fv.generate(other, inputs="May", **fv.load_vector(file))
    with pytest.raises(ValueError, match="allow_other_model=True"):
        fv.save_vector(tmp_path / "relabelled", other, **fv.load_vector(file))
    steered = fv.generate(other, "{x} to", "May", vector=torch.ones(32), layer=1)
    assert fv.generate(other, inputs="May", allow_other_model=True, **fv.load_vector(file)) == steered

    # Earlier releases saved only the model's name.
    with safe_open(file, "pt") as reader:
        metadata = {
            key: value for key, value in reader.metadata().items() if key not in ("dtype", "probe", "chat_date")
        }
    save_file({"vector": torch.ones(1, 32)}, tmp_path / "old", metadata)
    assert fv.generate(any_model, inputs="May", **fv.load_vector(tmp_path / "old")) == expected
    with pytest.raises(ValueError, match="this model is LlamaForCausalLM"):
        fv.generate(renamed, inputs="May", **fv.load_vector(tmp_path / "old"))


def test_save_vector_replaces_only_a_saved_vector(any_model, tmp_path):
    (tmp_path / "notes").write_text("my notes")
    save_file({"vector": torch.ones(3)}, tmp_path / "weights")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for file in [*before, tmp_path]:
        with pytest.raises(FileExistsError, match="did not write it"):
            fv.save_vector(file, any_model, "{x} to", vector=torch.ones(32), layer=1)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    for layer in (1, 2):
        fv.save_vector(tmp_path / "new" / "v", any_model, "{x} to", vector=torch.ones(32), layer=layer)
        assert fv.load_vector(tmp_path / "new" / "v")["layer"] == [layer]


def test_heads_method_is_rejected_if_outputs_do_not_sum_to_residual(get_checkpoint, monkeypatch):
    monkeypatch.delitem(FAMILIES, "granitemoe")
    model = interact.load_model(get_checkpoint("granite-moe"), device="cpu")
    with pytest.warns(interact.PlainPathWarning), pytest.raises(interact.UnsupportedError, match="do not add up"):
        fv.extract(model, "{x} to", list(itertools.pairwise(tiny.DAYS)), "July", method="heads")


def make_ranks(answer_hits, chance_hits):
    """Return one template's lens ranks from two boolean arrays of shape [layer, input]."""
    layer, index = np.indices(answer_hits.shape).reshape(2, -1)
    ranks = {"rank": np.where(answer_hits, 1, 99).ravel(), "chance_rank": np.where(chance_hits, 1, 99).ravel()}
    labels = {"task": "t", "template": "is", "steered_layer": 0, "alpha": 1.0, "steered_rank": 1, "tokens": ""}
    return pd.DataFrame({"layer": layer, "input": index} | ranks | labels)


def test_readable_requires_a_significant_lead_over_chance():
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(20):
        answer_hits, chance_hits = rng.random((2, 30, 50)) < 0.2
        false_positive_count += summarise_ranks(make_ranks(answer_hits, chance_hits), 30).readable.any()
    assert false_positive_count <= 1
    answer_hits[25] = rng.random(50) < 0.8
    frame = summarise_ranks(make_ranks(answer_hits, chance_hits), 30)
    assert frame.readable.all() and frame.layer[frame.task_lead_low > 0].tolist() == [25]
    assert not summarise_ranks(make_ranks(np.ones((3, 2), bool), np.zeros((3, 2), bool)), 3).readable.any()


def test_find_significant_detects_only_synthetic_effect():
    gains = np.random.default_rng(0).normal(size=(20, 144, 25))
    assert sum(find_significant(task).any() for task in gains) <= 3
    gains[0, 7] += 2
    gains[0, 8] *= 100
    assert np.flatnonzero(find_significant(gains[0])).tolist() == [7]


def test_small_task_shrinks_splits_and_logs_sizes(any_model, capsys):
    study = fv.Study(any_model, [make_second_word_task(), fv.load_task("plural", TEMPLATES)], alphas=1, progress=False)
    assert "t has only 30 inputs, so it takes 13 to test, 6 to validate and 11 to extract" in capsys.readouterr().err
    assert study.iid(2).n.tolist() == [13, 13, 50, 50]


def test_methods_are_never_pooled(any_model):
    joined = pd.concat(
        fv.Study(any_model, make_second_word_task(), method=method, **STUDY_OPTIONS).transfer(2)
        for method in ("mean", "state")
    )
    with pytest.raises(ValueError, match="several methods"):
        fv.audit(joined)
    assert [title.text for title in plot.transfer(joined).layout.annotations] == ["mean", "state"]
