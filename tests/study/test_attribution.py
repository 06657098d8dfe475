import naive
import numpy as np
import pytest
import tiny
import torch
from family_table import FAMILY_ROWS

import interact

ALL_PROMPTS = {"coincident": True, "per_prompt": True}
ALLOW_EAGER_BACKEND = pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")


def create_study(get_checkpoint, backend, name, **options):
    """Return a study of the architecture `name`. Skip only if docs/models.md lists it as needing the bridge."""
    if backend == "hooked" and name in tiny.EXTRA_CONFIGS and FAMILY_ROWS[name][0] != "hooked":
        pytest.skip("HookedTransformer lacks this architecture")
    model = interact.load_model(get_checkpoint(name), backend=backend, device="cpu", **options)
    return interact.Study(model, tiny.make_design(days=4, replicates=1), progress=False)


def compute_expected_shares(source, study, by="head"):
    return naive.compute_shares(
        source, naive.tokenize_prompts(study.model, study.design), study.design.shape, 2, (0, 1), by == "neuron"
    )


def get_actual_shares(study, by="head"):
    return study.attribute("AB", 2, by=by).set_index("component").share.to_dict()


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_attribute_shares_match_transformers(get_checkpoint, backend, name):
    study = create_study(get_checkpoint, backend, name)
    for by in ("head", "neuron"):
        expected = compute_expected_shares(tiny.make_hf_model(tiny.make_config(name)), study, by)
        assert get_actual_shares(study, by) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_attribute_shares_in_bfloat16_match_same_weights_in_float32(get_checkpoint, name):
    study = create_study(get_checkpoint, "bridge", name, dtype="bfloat16")
    source = tiny.make_hf_model(tiny.make_config(name))
    for weight in source.parameters():
        weight.copy_(weight.bfloat16())
    assert get_actual_shares(study) == pytest.approx(compute_expected_shares(source, study), abs=2e-3)


@ALLOW_EAGER_BACKEND
def test_attribute_reports_layer_of_hook_that_changes_residual_stream(get_checkpoint, backend):
    study = create_study(get_checkpoint, backend, "llama")
    study.model.add_hook("blocks.1.hook_resid_post", lambda resid, hook: 1.1 * resid)
    with pytest.raises(ValueError, match=r"by layer 1, .* hook"):
        study.attribute("AB", 2)


def test_attribute_neuron_cluster_fraction_and_frequency_match_fft(study):
    frame = study.attribute("AB", 2, by="neuron").query("replicate == 0").set_index("component")
    neuron = naive.compute_term(naive.read_activations(study.model, study.design, 1, name="mlp.hook_post"), (0, 1))[
        :, :, 0, 7
    ]
    power = np.abs(np.fft.fft2(neuron)) ** 2
    assert frame.cluster_fraction["L1.N7"] == pytest.approx(sum(power[-k, k] for k in range(5)) / power.sum(), abs=1e-3)
    assert frame.frequency["L1.N7"] == 1 + (power[-2, 2] > power[-1, 1])


@torch.no_grad()
def compute_knockout_logits(source, token_ids, shape, components):
    """Return the logits with each of `components` set to its unedited output minus its AB term."""
    layers = list(naive.iter_blocks(source))
    has_post_norm = source.config.model_type.startswith(("gemma", "olmo2"))
    hook_targets = []
    for row in components.itertuples():
        block, heads, mlp = layers[row.component_layer]
        if row.kind == "mlp":
            hook_targets.append((block.post_feedforward_layernorm if has_post_norm else mlp, 1, slice(None)))
        elif row.kind == "neuron":
            hook_targets.append((mlp, 0, [row[5]]))
        else:
            width = source.config.get_text_config().hidden_size // 4
            width = getattr(source.config.get_text_config(), "head_dim", None) or width
            hook_targets.append((heads, 0, slice(width * row[5], width * (row[5] + 1))))
    with naive.record_modules([module for module, _, _ in hook_targets], token_ids.shape) as recorded:
        source(token_ids, attention_mask=torch.ones_like(token_ids))
    for module, io_index, columns in hook_targets:
        unedited = recorded[module][io_index].double().numpy().reshape(*shape, -1)
        values = torch.tensor(unedited - naive.compute_term(unedited, (0, 1))).float().flatten(0, 2)

        def set_values(tensor, values=values, columns=columns):
            tensor.view(*token_ids.shape, -1)[:, -1, columns] = values[:, columns]

        if io_index == 0:
            module.register_forward_pre_hook(lambda _, inputs, set_values=set_values: set_values(inputs[0]))
        else:
            module.register_forward_hook(lambda _, inputs, output, set_values=set_values: set_values(output))
    return source(token_ids, attention_mask=torch.ones_like(token_ids)).logits[:, -1]


@pytest.mark.parametrize("by", ["head", "neuron"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "pythia", "granite", "olmo2", "opt"])
def test_knockout_matches_forward_hooks_on_transformers(get_checkpoint, backend, name, by):
    study = create_study(get_checkpoint, backend, name)
    shares = study.attribute("AB", 2, by=by)[["component", "share", "kind", "component_layer", "index"]]
    top_components = shares[shares.kind.isin(["neuron"] if by == "neuron" else ["head", "mlp"])].head(
        10 if by == "head" else 40
    )
    assert top_components.component_layer.nunique() > 1  # so that upstream components affect downstream ones
    logits = compute_knockout_logits(
        tiny.make_hf_model(tiny.make_config(name)),
        naive.tokenize_prompts(study.model, study.design),
        (4, 4, 4),
        top_components,
    )
    expected = naive.compute_scores(study.model, logits, naive.compute_cyclic_answers(study.design), tiny.DAYS[:4])
    frame = study.knockout("AB", 2, k=len(top_components), by=by, **ALL_PROMPTS).query("not control")
    np.testing.assert_allclose(frame.log_prob, expected["log_prob"], atol=2e-4)
    assert (frame.log_prob - frame.baseline_log_prob).abs().max() > 2e-3


def test_knockout_control_ablates_k_random_components(study):
    frame = study.knockout("AB", 1, k=[3, 10], **ALL_PROMPTS).query("replicate == 0")
    top_three, random_three, top_all, random_all = frame.log_prob.to_numpy().reshape(4, -1)
    assert not np.allclose(top_three, random_three)
    np.testing.assert_allclose(top_all, random_all, atol=1e-4)
