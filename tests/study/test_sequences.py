"""Random designs, changes to the model and sequences of calls, all on one store. Each result must equal `naive`."""

import random

import naive
import numpy as np
import pytest
import tiny
import torch

import interact

MONTHS = ["May", "June", "July"]
TEMPLATES = ["from {0} to {1} to", "from {0} to {1} is from {0} to", "Hi {0}, the {1} is"]


def sample_design(rng):
    """Sample a design. Many have the same prompts under other factor names, or the same names for other prompts."""
    names = rng.sample(["A", "B", "day"], 2)
    values = rng.choice([tiny.DAYS[:3], MONTHS])
    template = rng.choice(TEMPLATES).format(*(f"{{{name}}}" for name in names))
    factor_order = names if rng.random() < 0.7 else names[::-1]
    return interact.Design(template, dict.fromkeys(factor_order, values), answer=rng.choice(names), space=True)


def unwrap_module(module):
    return getattr(module, "original_component", module)


def mutate_model(model, rng):
    """Apply a random mutation. Each is its own inverse, so earlier model states recur."""
    block = model.blocks[rng.randrange(2)]
    mutation = rng.choice(["sign", "scale", "activation"])
    if mutation == "sign":
        next(weight for weight in block.mlp.parameters() if weight.ndim == 2).data[:, 3].neg_()
    elif mutation == "scale":
        attn = unwrap_module(block.attn)
        name = "attn_scale" if hasattr(attn, "attn_scale") else "scaling"
        default_scale = 4.0 if name == "attn_scale" else 0.25
        setattr(attn, name, 1.25 * default_scale if getattr(attn, name) == default_scale else default_scale)
    else:
        mlp = unwrap_module(block.mlp)
        mlp.act_fn = torch.nn.SiLU() if isinstance(mlp.act_fn, torch.nn.Tanh) else torch.nn.Tanh()


def check_random_call(study, rng):
    model = study.model
    design = study.design
    layer = rng.randrange(2)
    axes = rng.choice([(0,), (1,), (0, 1)])
    name = ":".join(design.names[axis] for axis in axes)
    phi = naive.read_activations(model, design, layer)
    term = naive.compute_term(phi, axes, 2)
    mean = naive.compute_term(phi, (), 2)
    answers = [cell[design.answer] for cell in design.cells]
    call = rng.choice(["accuracy", "ablate", "replace", "geometry", "attribute"])
    if call == "accuracy":
        naive.assert_scores(study.accuracy(per_prompt=True), model, design, [], answers)
    elif call == "geometry":
        expected = (np.broadcast_to(term, phi.shape) ** 2).sum() / ((phi - mean) ** 2).sum()
        assert study.geometry(name, layer).energy_fraction.item() == pytest.approx(expected, abs=1e-4)
    elif call == "attribute":
        mlp_term = naive.compute_term(naive.read_activations(model, design, layer, name="hook_mlp_out"), axes, 2)
        actual = study.attribute(name, layer).set_index("component").share[f"L{layer}.MLP"]
        assert actual == pytest.approx((mlp_term * term).sum() / (term**2).sum(), abs=1e-3)
    else:
        hooks = [naive.make_overwrite_hook(layer, phi - term if call == "ablate" else mean + term, design.shape)]
        naive.assert_scores(getattr(study, call)(name, layer, per_prompt=True), model, design, hooks, answers)


@pytest.mark.parametrize("seed", range(2))
def test_results_match_current_model_and_design_in_random_call_sequences(get_checkpoint, backend, tmp_path, seed):
    rng = random.Random(seed)
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    studies = []
    for _ in range(60):
        if not studies or rng.random() < 0.4:
            memory_gb = rng.choice([None, 1e-4])
            studies.append(
                interact.Study(model, sample_design(rng), store=tmp_path, memory_gb=memory_gb, progress=False)
            )
        if rng.random() < 0.1:
            mutate_model(model, rng)
        if rng.random() < 0.1 and (files := sorted(tmp_path.glob("units/*"))):
            corrupted = bytearray((path := rng.choice(files)).read_bytes())
            corrupted[rng.randrange(len(corrupted))] ^= 1
            path.write_bytes(corrupted)
        check_random_call(rng.choice(studies[-3:]), rng)
