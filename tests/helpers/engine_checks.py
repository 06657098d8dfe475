import numpy as np
import pytest
import tiny
import torch

from interact.engine import Edit, Engine, Intervention, Precision, Prompts, Scoring, Site
from interact.engine.memory.budget import MemoryBudget
from interact.errors import PlainPathWarning
from interact.models.adapters.base import Hook
from interact.models.adapters.registry import get_adapter

ALL_TOKEN_IDS = np.arange(tiny.VOCAB_SIZE)
EDITABLE_HOOKS = [Hook.RESID_PRE, Hook.HEADS, Hook.NEURONS, Hook.MLP_OUT, Hook.RESID_POST]
VOCABULARY_SCORING = Scoring.from_tokens(ALL_TOKEN_IDS)


def make_mixed_prompts(seed=0, count=24):
    """Return prompts of 1 to 19 tokens, with shared prefixes, a duplicate, and prompts that are prefixes of others."""
    rng = np.random.default_rng(seed)
    prefixes = [rng.integers(1, tiny.VOCAB_SIZE, 12).tolist() for _ in range(3)]
    prompts = [
        prefixes[rng.integers(3)][: rng.integers(1, 13)] + rng.integers(1, 9, rng.integers(8)).tolist()
        for _ in range(count)
    ]
    return [*prompts, prompts[0], [5], prefixes[0], prefixes[0][:7]]


def _edit_residual(resid):
    return resid * 0.5 + resid.flip(-1)


def make_vocabulary_intervention(prompt_count, *edits):
    """Return an intervention that applies `edits` to every prompt and targets the whole vocabulary."""
    return Intervention(np.arange(prompt_count), edits, np.tile(ALL_TOKEN_IDS, (prompt_count, 1)))


def create_execution_backend(model, backend_class, prompts, step_count=1, precision=Precision.NATIVE, **limits):
    adapter = get_adapter(model)
    return backend_class(adapter, MemoryBudget(adapter, **limits), Prompts(prompts), precision, step_count)


def assert_tree_backend_matches_hooks(model, prompts, **limits):
    """Compare the engine with `run_with_hooks`. A fallback emits `PlainPathWarning`, which pytest makes an error."""
    engine = Engine(model, **limits)
    with engine.open_session():
        recordings = engine.read_activations(Prompts(prompts), map(Site, range(3)))
        residuals = torch.stack([recording.select_all_rows() for recording in recordings.values()])
        intervention = make_vocabulary_intervention(
            len(prompts), Edit(Site(0), _edit_residual(residuals[0]) - residuals[0])
        )
        (scores,) = engine.run_interventions(Prompts(prompts), [intervention], VOCABULARY_SCORING)
        logits = torch.from_numpy(scores.log_prob)

        def edit_last_token(resid, hook):
            return torch.cat([resid[:, :-1], _edit_residual(resid[:, -1:])], 1)

        for index, prompt in enumerate(prompts):
            ids = torch.tensor([prompt])
            expected_residuals = []

            def record_last_token(resid, hook, output=expected_residuals):
                output.append(resid[0, -1])

            read_hooks = [(f"blocks.{layer}.hook_resid_post", record_last_token) for layer in range(3)]
            model.run_with_hooks(ids, fwd_hooks=read_hooks)
            edit_hooks = [("blocks.0.hook_resid_post", edit_last_token)]
            expected_logits = model.run_with_hooks(ids, fwd_hooks=edit_hooks)[0, -1]
            centred_logits = (logits[index] - logits[index].mean(), expected_logits - expected_logits.mean())
            for actual, expected in [*zip(residuals[:, index], expected_residuals, strict=True), centred_logits]:
                assert (actual - expected).norm() < 1e-4 * expected.norm()


def assert_falls_back_to_eager(model):
    engine = Engine(model)
    with pytest.warns(PlainPathWarning, match="differs"), engine.open_session():
        engine.read_activations(Prompts(make_mixed_prompts()), [Site(0)])
