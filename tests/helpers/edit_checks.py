"""A reference for the engine's edits, which runs one prompt at a time under TransformerLens's hooks."""

import numpy as np
import torch

from interact.engine import EditKind, Position, Prompts
from interact.engine.eager.backend import EagerBackend
from interact.engine.tree.backend import TreeBackend
from interact.models.adapters.base import PROJECTION_BY_INPUT_HOOK, Hook

BACKEND_CLASSES = [TreeBackend, EagerBackend]
PROMPTS = [[7, 8, 9, 3], [7, 8, 9, 4], [7, 8, 5, 4], [7, 8, 9, 3, 2, 6, 1]]
ROWS = np.arange(len(PROMPTS))
SECOND_TOKEN = Position(1 - Prompts(PROMPTS).lengths)


def make_values(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_basis(rank, width, seed=0):
    return torch.linalg.qr(make_values(width, rank, seed=seed)).Q.T


def make_reference_hook(edit, row):
    """Return the named hook that applies `edit` to the prompt `row`."""
    site = edit.site
    index = (0, int(site.position.get_offsets(np.array([row]))[0]))
    if site.hook in PROJECTION_BY_INPUT_HOOK:
        index += (site.head,)
    values = edit.values[row % len(edit.values)]

    def apply_edit(activation, hook):
        original = activation[index].flatten()
        if edit.kind is EditKind.ADD:
            edited = original + values
        elif edit.kind is EditKind.PROJECT:
            edited = (torch.eye(len(original)) - edit.basis.T @ edit.basis) @ original + edit.basis.T @ values
        else:
            edited = values if edit.overwrite_mask is None else torch.where(edit.overwrite_mask, values, original)
        activation = activation.clone()
        activation[index] = edited.view_as(activation[index])
        return activation

    return f"blocks.{site.layer}.{'hook_mlp_in' if site.hook is Hook.MLP_IN else site.hook.value}", apply_edit


def compute_reference_log_probs(model, edits):
    """Return the [prompt, vocab] log-probabilities after each of `PROMPTS` under `edits`."""
    logits = [
        model.run_with_hooks(torch.tensor([prompt]), fwd_hooks=[make_reference_hook(edit, row) for edit in edits])
        for row, prompt in enumerate(PROMPTS)
    ]
    return torch.stack([prompt_logits[0, -1] for prompt_logits in logits]).log_softmax(-1)
