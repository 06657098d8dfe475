"""Edit kinds, the inputs of single readers, and gradients with respect to edits."""

import numpy as np
import pandas as pd
import peft
import pytest
import tiny
import torch
from edit_checks import (
    BACKEND_CLASSES,
    PROMPTS,
    ROWS,
    SECOND_TOKEN,
    compute_reference_log_probs,
    make_basis,
    make_values,
)
from engine_checks import VOCABULARY_SCORING, create_execution_backend, make_vocabulary_intervention
from family_table import make_small_study
from transformer_lens.model_bridge import TransformerBridge

import interact
from interact.engine import (
    LAST_TOKEN,
    AnswerTrie,
    Edit,
    EditKind,
    Engine,
    GreedyDecoding,
    Intervention,
    Prompts,
    Scoring,
    Site,
)
from interact.engine.batch import Batch
from interact.engine.eager.backend import EagerBackend
from interact.engine.edit_gradients import compute_edit_gradients
from interact.engine.tree.backend import TreeBackend
from interact.errors import UnsupportedError
from interact.models.adapters.base import PROJECTION_BY_INPUT_HOOK, Hook
from interact.models.adapters.registry import get_adapter

TARGET_TOKENS = np.array([11, 12, 13, 14])


@torch.no_grad()
def compute_log_probs(model, backend_class, edit_lists):
    """Run all `edit_lists` in one batch, and return the [list, prompt, vocab] log-probabilities."""
    batch = Batch.from_interventions([make_vocabulary_intervention(len(PROMPTS), *edits) for edits in edit_lists])
    batch = batch.reorder_rows(np.arange(len(batch)))
    scores = VOCABULARY_SCORING.read_batch(create_execution_backend(model, backend_class, PROMPTS), batch)
    return torch.from_numpy(scores.log_prob).unflatten(0, (len(edit_lists), -1))


def assert_edits_match_hooks(model, reference_model, edit_lists):
    with torch.no_grad():
        baseline, *expected = (compute_reference_log_probs(reference_model, edits) for edits in [[], *edit_lists])
    assert min((log_probs - baseline).abs().max() for log_probs in expected) > 0.01
    for backend_class in BACKEND_CLASSES:
        actual = compute_log_probs(model, backend_class, edit_lists)
        torch.testing.assert_close(actual, torch.stack(expected), atol=2e-4, rtol=0)


def load_with_reader_hooks(checkpoint, backend):
    model = interact.load_model(checkpoint, backend=backend, device="cpu")
    model.set_use_split_qkv_input(True)
    model.set_use_hook_mlp_in(True)
    return model


def list_reader_sites(model, layer, position):
    adapter = get_adapter(model)
    head_sites = [
        Site(layer, hook, position, head)
        for hook, projection in PROJECTION_BY_INPUT_HOOK.items()
        for head in range(adapter.get_width(layer, projection) // adapter.d_head)
    ]
    return [*head_sites, Site(layer, Hook.MLP_IN, position)]


def assert_readers_and_skip_path_equal_stream(model, backend_classes):
    delta = make_values(len(PROMPTS), 32) / 2
    positions = [SECOND_TOKEN, LAST_TOKEN]
    stream_edits = [Edit(Site(1, Hook.RESID_PRE, position), delta) for position in positions]
    reader_edits = [Edit(site, delta) for position in positions for site in list_reader_sites(model, 1, position)]
    skip_edits = [Edit(Site(1, position=position), delta) for position in positions]
    for backend_class in backend_classes:
        edit_lists = [stream_edits, reader_edits + skip_edits, skip_edits]
        expected, actual, skip_only = compute_log_probs(model, backend_class, edit_lists)
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
        assert (skip_only - expected).abs().max() > 0.01


@pytest.mark.parametrize("position", [LAST_TOKEN, SECOND_TOKEN], ids=["last", "second"])
def test_batch_with_mixed_kinds_matches_hooks(model, position):
    site = Site(1, position=position)
    values = make_values(1, 32).expand(len(PROMPTS), -1)  # equal values must not merge edits of different kinds
    edits = [
        Edit(site, values),
        Edit(site, values, kind=EditKind.OVERWRITE),
        Edit(site, values, kind=EditKind.OVERWRITE, overwrite_mask=torch.arange(32) < 9),
        Edit(site, values, kind=EditKind.OVERWRITE, overwrite_mask=torch.arange(32) > 9),
        Edit(site, values[:1, :3], kind=EditKind.PROJECT, basis=make_basis(3, 32)),
        Edit(site, values[:, :3], kind=EditKind.PROJECT, basis=make_basis(3, 32, seed=1)),
        Edit(site, make_values(len(PROMPTS), 1), kind=EditKind.PROJECT, basis=make_basis(1, 32)),
    ]
    head_edit = Edit(Site(0, Hook.HEADS), make_values(1, 2), kind=EditKind.PROJECT, basis=make_basis(2, 64))
    assert_edits_match_hooks(model, model, [*([edit] for edit in edits), [head_edit, edits[0]]])


@pytest.mark.parametrize("backend_class", BACKEND_CLASSES)
@torch.no_grad()
def test_generation_repeats_only_additive_edits_in_mixed_batch(any_model, backend_class):
    values = 3 * make_values(1, 32)
    edits = [
        Edit(Site(0), values),
        Edit(Site(0), values, kind=EditKind.OVERWRITE),
        Edit(Site(0), values, kind=EditKind.PROJECT, basis=torch.eye(32)),
    ]
    execution_backend = create_execution_backend(any_model, backend_class, PROMPTS, 3)

    def generate_tokens(edits):
        batch = Batch.from_interventions([Intervention(ROWS, (edit,)) for edit in edits])
        return GreedyDecoding(3, lambda *_: False).read_batch(execution_backend, batch).tokens.tolist()

    added, overwritten, projected = (generate_tokens([edit]) for edit in edits)
    assert generate_tokens(edits) == added + overwritten + projected
    assert added != overwritten == projected
    with pytest.raises(ValueError, match="Generation supports"):
        generate_tokens([Edit(Site(0, Hook.KEY_IN), values)])


@pytest.mark.parametrize(
    "options", [{"kind": EditKind.PROJECT}, {"basis": torch.eye(2)}, {"overwrite_mask": torch.ones(2, dtype=bool)}]
)
def test_edit_rejects_fields_of_another_kind(options):
    with pytest.raises(ValueError, match="kind="):
        Edit(Site(0), torch.ones(1, 2), **options)


@pytest.mark.parametrize("name", ["llama", "gpt2", "pythia"])
def test_reader_edits_match_split_input_hooks(get_checkpoint, backend, name):
    values = 3 * make_values(len(PROMPTS), 32)
    edit_lists = [
        [Edit(Site(0, Hook.QUERY_IN, head=3), values)],
        [Edit(Site(1, Hook.QUERY_IN, SECOND_TOKEN, 2), values, kind=EditKind.OVERWRITE)],
        [Edit(Site(1, Hook.MLP_IN, SECOND_TOKEN), values)],
        [Edit(Site(2, Hook.KEY_IN, SECOND_TOKEN, 1), values[:1])],
        [Edit(Site(2, Hook.VALUE_IN, SECOND_TOKEN, 1), values[:, :4], kind=EditKind.PROJECT, basis=make_basis(4, 32))],
        [Edit(Site(2, Hook.RESID_PRE), values), Edit(Site(2, Hook.VALUE_IN), -values)],
    ]
    model = interact.load_model(get_checkpoint(name), backend=backend, device="cpu")
    assert_edits_match_hooks(model, load_with_reader_hooks(get_checkpoint(name), backend), edit_lists)


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "olmo2", "phi", "bloom"])
def test_editing_all_readers_and_skip_path_equals_editing_stream(get_checkpoint, name):
    model = interact.load_model(get_checkpoint(name), device="cpu")
    assert_readers_and_skip_path_equal_stream(model, [EagerBackend] if name == "bloom" else BACKEND_CLASSES)


def test_reader_edits_apply_lora_projection(get_checkpoint):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft_model = peft.get_peft_model(tiny.make_hf_model(tiny.make_config("llama")), config).eval()
    model = TransformerBridge.boot_transformers(get_checkpoint("llama"), hf_model=peft_model.base_model.model)
    assert_readers_and_skip_path_equal_stream(model, BACKEND_CLASSES)


@pytest.mark.parametrize("backend_class", BACKEND_CLASSES)
@torch.no_grad()
def test_only_edited_reader_records_changed_input(model, backend_class):
    delta = make_values(len(PROMPTS), 32)
    sites = [Site(2, Hook.RESID_PRE, SECOND_TOKEN), *list_reader_sites(model, 2, SECOND_TOKEN)[:-1]]
    edited_site = Site(2, Hook.KEY_IN, SECOND_TOKEN, 1)
    execution_backend = create_execution_backend(model, backend_class, PROMPTS)
    recordings = execution_backend.record_sites(sites, [Edit(edited_site, delta)])
    for site, recording in recordings.items():
        expected = recordings[sites[0]].vectors + delta * (site == edited_site)
        torch.testing.assert_close(recording.vectors, expected)


def test_can_reach_logits_predicts_effect_of_last_layer_edit_at_earlier_token(any_model):
    hooks = [Hook.RESID_PRE, *PROJECTION_BY_INPUT_HOOK, Hook.MLP_IN, Hook.MLP_OUT, Hook.RESID_POST]
    sites = [Site(2, hook, SECOND_TOKEN) for hook in hooks]
    (baseline,) = compute_log_probs(any_model, TreeBackend, [[]])
    changes = [
        compute_log_probs(any_model, TreeBackend, [[Edit(site, make_values(1, 32))]]) - baseline for site in sites
    ]
    assert [site.can_reach_logits(3) for site in sites] == [change.abs().max() > 1e-3 for change in changes]


def test_reader_edit_rejects_unknown_head_and_hooked_projection(model):
    with pytest.raises(ValueError, match="heads 0 to 1, not head=2"):
        compute_log_probs(model, TreeBackend, [[Edit(Site(1, Hook.KEY_IN, head=2), make_values(1, 32))]])
    user_hooks = [("blocks.1.attn.hook_k", lambda keys, hook: 2 * keys)]
    with model.hooks(fwd_hooks=user_hooks), pytest.raises(UnsupportedError, match="A user hook"):
        compute_log_probs(model, EagerBackend, [[Edit(Site(1, Hook.KEY_IN), make_values(1, 32))]])


def make_objective(answers, scored_prompt_indices=ROWS):
    """Return the mean log-probability of each prompt's element of `answers`."""
    scoring = Scoring(AnswerTrie(answers, ROWS[:, None].tolist(), scores_all_tokens=True), ROWS[:, None])
    return scoring.build_objective(ROWS[:, None], scored_prompt_indices, lambda scores: scores.log_prob[:, 0], {})


def make_differentiable_edits():
    """Return edits of every kind, and their parameters. Equal rows of a parameter have different gradients."""
    parameters = [torch.zeros(len(PROMPTS), 32), make_values(1, 32), make_values(32, 2), make_values(1, 32, seed=1)]
    deltas, state, matrix, key_delta = (parameter.requires_grad_() for parameter in parameters)
    basis = torch.linalg.qr(matrix).Q.T
    projection = Edit(Site(1), make_values(len(PROMPTS), 32) @ basis.T, kind=EditKind.PROJECT, basis=basis)
    edit_lists = [
        [Edit(Site(0, position=SECOND_TOKEN), deltas), projection],
        [Edit(Site(0, Hook.MLP_OUT), state, kind=EditKind.OVERWRITE, overwrite_mask=torch.arange(32) < 20)],
        [projection],
        [Edit(Site(2, Hook.KEY_IN, SECOND_TOKEN, 1), key_delta)],
        [],
    ]
    return edit_lists, parameters


def test_edit_gradients_match_autograd_through_hooks(get_checkpoint, backend, model):
    edit_lists, parameters = make_differentiable_edits()
    reference_model = load_with_reader_hooks(get_checkpoint("llama"), backend)
    log_probs = torch.stack([compute_reference_log_probs(reference_model, edits) for edits in edit_lists])
    expected_scores = log_probs[:, ROWS, TARGET_TOKENS]
    expected = torch.autograd.grad(expected_scores[:, 1:].mean(), parameters, retain_graph=True)
    expected_scores = expected_scores.detach().index_fill(1, torch.tensor(0), torch.nan).flatten()
    objective = make_objective([(token,) for token in TARGET_TOKENS.tolist()], ROWS[1:])
    interventions = [Intervention(ROWS, tuple(edits)) for edits in edit_lists]
    for backend_class, limits in [(EagerBackend, {}), (TreeBackend, {}), (TreeBackend, {"memory_gb": 4e-5})]:
        with torch.no_grad():
            execution_backend = create_execution_backend(model, backend_class, PROMPTS, **limits)
            assert (len(execution_backend.get_partitions()) > 1) == bool(limits)
            scores, gradients = compute_edit_gradients(execution_backend, interventions, objective, parameters)
        torch.testing.assert_close(scores, expected_scores, atol=1e-4, rtol=0, equal_nan=True)
        torch.testing.assert_close(gradients, list(expected), atol=1e-5, rtol=1e-3)


def test_engine_edit_gradient_matches_central_difference(any_model):
    engine = Engine(any_model)
    objective = make_objective([(1, 2, 3), (1, 4), (5,), (6, 2)])

    def differentiate(scale_value):
        scale = torch.tensor(scale_value, requires_grad=True)
        edit = Edit(Site(1, Hook.VALUE_IN, SECOND_TOKEN), scale * make_values(1, 32))
        with engine.open_session():
            return engine.compute_edit_gradients(Prompts(PROMPTS), [Intervention(ROWS, (edit,))], objective, [scale])

    (lower, _), (_, [gradient]), (upper, _) = map(differentiate, [0.99, 1.0, 1.01])
    assert gradient.item() == pytest.approx((upper - lower).mean().item() / 0.02, rel=0.01)


def test_tree_edit_gradients_of_multi_token_answers_match_eager_and_keep_cache(get_checkpoint, backend):
    model = interact.load_model(get_checkpoint("gemma2"), backend=backend, device="cpu").requires_grad_(True)
    edit_lists, parameters = make_differentiable_edits()
    objective = make_objective([(1, 2, 3), (1, 4), (5,), (6, 2)])
    tree_backend, eager_backend = (create_execution_backend(model, cls, PROMPTS) for cls in BACKEND_CLASSES)
    for selected, selected_parameters in [(edit_lists, parameters), (edit_lists[1:3], parameters[1:3])]:
        interventions = [Intervention(ROWS, tuple(edits)) for edits in selected]
        actual, expected = (
            compute_edit_gradients(execution_backend, interventions, objective, selected_parameters)
            for execution_backend in (tree_backend, eager_backend)
        )
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
    kv_cache = tree_backend._load_kv_cache(tree_backend.trees[0])
    assert not any(tensor.requires_grad for tensor in [*kv_cache.layers, tree_backend.get_residuals()])
    assert all(weight.grad is None for weight in model.parameters())
    with pytest.raises(UnsupportedError, match=r"indices \[0, 3\]"):
        compute_edit_gradients(tree_backend, interventions, objective, parameters)


def test_trace_rejects_module_that_detaches_its_output(get_checkpoint):
    model = interact.load_model(get_checkpoint("llama"), backend="bridge", device="cpu")
    mlp = model.blocks[1].mlp.out.original_component
    mlp.__class__ = type("Detached", (torch.nn.Linear,), {"forward": lambda self, x: (x @ self.weight.T).detach()})
    with pytest.raises(UnsupportedError, match="module that detaches"):
        make_small_study(model).trace(verify=0)


@pytest.mark.filterwarnings("ignore::interact.errors.PlainPathWarning")
def test_eager_edges_into_mlp_with_shared_norm_match_tree(get_checkpoint):
    model = interact.load_model(get_checkpoint("phi"), backend="bridge", device="cpu")

    def trace_edges():
        frame = make_small_study(model).trace("A", edges=True, verify=0)
        return frame.set_index(["component", "at", "reader", "reads"]).sort_index()

    expected = trace_edges()
    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", lambda resid, hook: resid)]):
        pd.testing.assert_frame_equal(trace_edges(), expected, atol=1e-4, rtol=1e-2)


def test_intervention_rejects_two_edits_of_one_site():
    edit = Edit(Site(0), torch.ones(1, 4))
    with pytest.raises(ValueError, match="two edits of one site"):
        Intervention(np.arange(2), (edit, edit))
