import naive
import numpy as np
import tiny
import torch

from interact import Design

DAYS = tiny.DAYS[:3]
TEMPLATE = " from {A} to {B} is from {C} to"
TOKEN_INDEX = {"A": 2, "A+1": 3, "B": 4, "B+1": 5, "B+2": 6, "C": 7, "-1": 8}


def create_cyclic_design(template=TEMPLATE, names="ABC", **options):
    answer = "{2} + {1} - {0}".format(*names)
    return Design(template, dict.fromkeys(names, DAYS), cyclic=True, answer=answer, space=True, **options)


@torch.no_grad()
def read_all_positions(model, design, name, hooks=()):
    """Return the activations at the hook `name` for all tokens, with shape [A, B, C, position, ...]."""
    recorded = []
    recording_hook = (f"blocks.{name}", lambda value, hook: recorded.append(value.clone()))
    model.run_with_hooks(naive.tokenize_prompts(model, design), fwd_hooks=[*hooks, recording_hook])
    return recorded[0].double().numpy().reshape(*design.shape, *recorded[0].shape[1:])


def make_overwrite_hook(name, index, values):
    """Return a hook that overwrites `[:, *index]` of the activations at the hook `name` with `values`."""

    def overwrite_values(value, hook):
        value = value.clone()
        value[:, *index] = torch.tensor(np.broadcast_to(values, (3, 3, 3, values.shape[-1]))).flatten(0, 2).float()
        return value

    return f"blocks.{name}", overwrite_values


def assert_scores_match_hooks(frame, study, hooks, answers=None):
    naive.assert_scores(frame, study.model, study.design, hooks, answers)


ALL_PROMPTS = {"coincident": True, "per_prompt": True}
