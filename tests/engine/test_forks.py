"""The tree backend's recomputation after edits and reads at tokens before the last."""

import numpy as np
import pytest
import tiny
import torch
from engine_checks import (
    EDITABLE_HOOKS,
    VOCABULARY_SCORING,
    assert_falls_back_to_eager,
    create_execution_backend,
    make_mixed_prompts,
    make_vocabulary_intervention,
)

import interact
from interact.engine import LAST_TOKEN, AnswerTrie, Edit, EditKind, Intervention, Position, Prompts, Scoring, Site
from interact.engine.eager.backend import EagerBackend
from interact.engine.scheduler import schedule_interventions
from interact.engine.tree import backend as tree_backend_module
from interact.engine.tree import forward as forward_module
from interact.engine.tree.backend import TreeBackend
from interact.engine.tree.forward import forward_layers
from interact.models.adapters.base import Hook
from interact.models.adapters.registry import get_adapter

PROMPTS = [prompt for prompt in make_mixed_prompts(6, count=14) if len(prompt) > 1]
PROMPT_LENGTHS = Prompts(PROMPTS).lengths


def make_position(token_index):
    """Return the position of `token_index`, clamped to the last token of shorter prompts."""
    return Position(np.minimum(token_index - PROMPT_LENGTHS, -1))


def make_random_edit(model, layer, hook, position, seed, is_overwrite=False):
    """Assign each prompt one of two vectors, so that some adjacent rows share recomputed tokens and others diverge."""
    width = get_adapter(model).get_width(layer, hook)
    vectors = torch.randn(2, width, generator=torch.Generator().manual_seed(seed))
    values = vectors[np.random.default_rng(seed).integers(2, size=len(PROMPTS))]
    options = {"kind": EditKind.OVERWRITE, "overwrite_mask": torch.arange(width) % 3 > 0} if is_overwrite else {}
    return Edit(Site(layer, hook, position), values, **options)


def assert_backends_agree(model, interventions, readout=VOCABULARY_SCORING, **limits):
    """Assert that both backends return the same scores, and that consecutive interventions' scores differ."""
    actual, expected = (
        np.array([scores.log_prob for scores in schedule_interventions(execution_backend, interventions, readout)])
        for execution_backend in (
            create_execution_backend(model, TreeBackend, PROMPTS, **limits),
            create_execution_backend(model, EagerBackend, PROMPTS),
        )
    )
    np.testing.assert_allclose(actual, expected, atol=2e-4)
    assert np.abs(np.diff(actual, axis=0)).max(axis=(1, 2)).min() > 0.01


def record_forward_calls(monkeypatch):
    """Return a list that receives the arguments of each `forward_layers` call that recomputes tokens."""
    calls = []
    monkeypatch.setattr(
        tree_backend_module, "forward_layers", lambda *args: calls.append(args) or forward_layers(*args)
    )
    return calls


@pytest.mark.parametrize("name", tiny.CONFIGS)
@torch.no_grad()
def test_tree_backend_matches_eager_at_every_position(get_checkpoint, backend, name):
    model = interact.load_model(get_checkpoint(name), backend=backend, device="cpu")
    positions = list(dict.fromkeys(map(make_position, range(PROMPT_LENGTHS.max()))))
    hooks = np.resize(np.array(EDITABLE_HOOKS, dtype=object), len(positions))
    edits = [
        make_random_edit(model, seed % 2, hook, position, seed)
        for seed, (hook, position) in enumerate(zip(hooks, positions, strict=True))
    ]
    edits.sort(key=lambda edit: edit.site[:2])
    assert_backends_agree(model, [make_vocabulary_intervention(len(PROMPTS), edit) for edit in edits])

    sites = [
        Site(layer, hook, position)
        for layer in (0, 2)
        for hook in (*EDITABLE_HOOKS, Hook.PATTERN)
        for position in [*positions, Position(-2)]
    ]
    tree_backend, eager_backend = (
        create_execution_backend(model, backend_type, PROMPTS) for backend_type in (TreeBackend, EagerBackend)
    )
    recordings = tree_backend.record_sites(sites, []) | tree_backend.get_captured_sites(sites)
    for site, expected in eager_backend.record_sites(sites, []).items():
        torch.testing.assert_close(recordings[site].select_all_rows(), expected.select_all_rows(), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("limits", [{}, {"batch_size": 6}, {"memory_gb": 1.3e-4}], ids=str)
@torch.no_grad()
def test_multiple_edits_with_continuations_match_eager_across_batches_and_partitions(model, limits):
    partitions = create_execution_backend(model, TreeBackend, PROMPTS, **limits).get_partitions()
    assert ("memory_gb" in limits) == (len(partitions) > 2)
    answers = AnswerTrie([(1, 2, 3), (1, 2, 4), (5,), (5, 6)], [[0], [1, 2], [3]])
    targets = np.arange(len(PROMPTS))[:, None] % 3
    site_lists = [
        [(0, Hook.RESID_POST, make_position(0))],
        [(0, Hook.RESID_POST, LAST_TOKEN)],
        [(0, Hook.RESID_POST, Position(-2)), (2, Hook.HEADS, LAST_TOKEN)],
        [(0, Hook.HEADS, make_position(3)), (1, Hook.MLP_OUT, make_position(1)), (2, Hook.NEURONS, make_position(5))],
    ]
    edit_lists = [
        [make_random_edit(model, *site, seed, is_overwrite=True) for site in site_list]
        for seed, site_list in enumerate(site_lists)
    ]
    interventions = [Intervention(np.arange(len(PROMPTS)), tuple(edits), targets) for edits in edit_lists]
    assert_backends_agree(model, interventions, Scoring(answers, targets), **limits)

    sites = [Site(2, position=make_position(index)) for index in (0, 4)] + [Site(1, position=Position(-2))]
    tree_backend = create_execution_backend(model, TreeBackend, PROMPTS, **limits)
    eager_backend = create_execution_backend(model, EagerBackend, PROMPTS)
    cases = [
        (tree_backend.record_sites(sites, edit_lists[3]), edit_lists[3]),
        (tree_backend.get_captured_sites(sites), []),
    ]
    for recordings, edits in cases:
        for site, recording in recordings.items():
            expected = eager_backend.record_sites([site], edits)[site]
            torch.testing.assert_close(recording.select_all_rows(), expected.select_all_rows(), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("is_overwrite", [False, True])
@torch.no_grad()
def test_rows_share_a_batch_and_each_joins_at_its_resume_layer(model, monkeypatch, is_overwrite):
    answers = AnswerTrie([(1, 2, 3), (5,)], [[0], [1]], scores_all_tokens=True)
    targets = np.arange(len(PROMPTS))[:, None] % 2
    site_lists = [
        [(1, Hook.RESID_POST)],
        [(0, Hook.HEADS), (1, Hook.RESID_POST), (2, Hook.NEURONS)],
        [(0, Hook.RESID_POST), (1, Hook.HEADS)],
        [(2, Hook.RESID_POST)],
    ]
    edit_lists = [
        [make_random_edit(model, layer, hook, LAST_TOKEN, seed, is_overwrite) for layer, hook in site_list]
        for seed, site_list in enumerate(site_lists)
    ]
    interventions = [Intervention(np.arange(len(PROMPTS)), tuple(edits), targets) for edits in edit_lists]
    calls = record_forward_calls(monkeypatch)
    assert_backends_agree(model, interventions, Scoring(answers, targets))
    token_count = len(PROMPTS) + 2 * (targets == 0).sum()
    expected = [((layer + 1) * token_count, range(layer, layer + 1)) for layer in range(3)]
    assert [(len(resid), layers) for _, _, resid, _, _, layers, _, _ in calls] == expected


def test_prompts_share_recomputed_tokens_and_zero_terms_are_skipped(any_model, monkeypatch):
    design = interact.Design("from {A} to {B} is from {C} to", dict.fromkeys("ABC", tiny.DAYS[:3]), answer="A")
    study = interact.Study(any_model, design, progress=False)
    study.ablate("A", 0, at="A")
    calls = record_forward_calls(monkeypatch)
    frame = study.ablate(["AB", "ABC"], [0, 2], at=["A", "B"])
    ((_, _, resid, _, _, layers, _, output_rows),) = calls
    assert (len(resid), layers, len(output_rows)) == (9 * 3 + 27 * 2, range(1, 3), 27)
    assert (frame.log_prob != frame.baseline_log_prob).tolist() == [False, False, True] + [False] * 5


@pytest.mark.parametrize("fault", ["an early token", "a head"])
def test_verification_detects_injected_fault(get_checkpoint, backend, monkeypatch, fault):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    if fault == "a head":
        get_hook_function = forward_module._get_hook_function

        def get_flipped_hook_function(dispatcher, layer, hook):
            apply_hook = get_hook_function(dispatcher, layer, hook)
            return (lambda heads: apply_hook(heads.flip(-1)).flip(-1)) if hook is Hook.HEADS else apply_hook

        monkeypatch.setattr(forward_module, "_get_hook_function", get_flipped_hook_function)
    else:
        get_inner_residuals = TreeBackend._get_inner_residuals
        monkeypatch.setattr(TreeBackend, "_get_inner_residuals", lambda self: 1.05 * get_inner_residuals(self))
    assert_falls_back_to_eager(model)
