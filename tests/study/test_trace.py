"""The trace, its edges, circuits and dictionaries, compared with finite differences and TransformerLens hooks."""

import naive
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from position_checks import (
    ALL_PROMPTS,
    DAYS,
    TEMPLATE,
    TOKEN_INDEX,
    assert_scores_match_hooks,
    create_cyclic_design,
    make_overwrite_hook,
    read_all_positions,
)
from trace_checks import ROW_COLUMNS, STEP_SIZE, assert_trace_is_correct

import interact
from interact import Design, Study

pytestmark = pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")


def create_irregular_design(**options):
    """Return a design with mixed widths, a factor that leaves some prompts unchanged, and multi-token answers."""
    factors = {"A": ["May", "May to June", "Sunday"], "B": DAYS[:2], "long": [False, True]}
    slots = {"S": lambda A, long: "June" if long and A != "May" else "July"}
    answer_options = {"answer": lambda A, B: [f"{B} is", f"{A} from"], "foil": "S", "space": True}
    return Design(" from {A} is {S} to {B} to", factors, slots=slots, **answer_options, **options)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_trace_estimates_match_very_small_edits_and_edge_sums(get_checkpoint, backend, name):
    model = interact.load_model(get_checkpoint(name), backend=backend, device="cpu").requires_grad_(True)
    study = Study(model, create_cyclic_design(), progress=False)
    assert_trace_is_correct(study, "log_prob", checked_row_count=1)


@pytest.mark.parametrize(
    ("options", "score"),
    [({}, "prob_diff"), ({"where": lambda A, B: A != "May" or DAYS[0] != B, "order": 1}, "custom")],
)
def test_trace_on_irregular_design_agrees_across_backends_and_batch_sizes(model, options, score):
    def create_study(**limits):
        metrics = {"custom": lambda logits: logits[:, :5].softmax(1)[:, 0]}
        design = create_irregular_design(**options)
        return Study(model, design, mixed_widths=True, whole_answers=True, metrics=metrics, progress=False, **limits)

    def get_estimates(frame):
        return (
            frame.fillna({"reader": "", "reads": ""})
            .set_index([*ROW_COLUMNS, "reader", "reads"])
            .filter(like="estimate")
        )

    expected = get_estimates(assert_trace_is_correct(create_study(), score, checked_row_count=1))
    with model.blocks[1].register_forward_hook(lambda *_: None):
        eager_frame = create_study().trace(score=score, verify=0, edges=12)
    for actual in (eager_frame, create_study(memory_gb=3e-4).trace(score=score, verify=0, edges=12)):
        difference = get_estimates(actual).sub(expected, fill_value=0).abs()
        assert difference.max().max() < 1e-3 * expected.abs().max().max()


def test_edge_estimate_matches_finite_difference_at_reader_input(model):
    design = create_cyclic_design()
    study = Study(model, design, progress=False)
    frame = study.trace("AB", at="B", score="logit_diff", verify=0, edges=50, coincident=True)
    edges = frame[frame.component == "L0.MLP"].set_index(["reader", "reads"]).edge_estimate
    term = naive.compute_term(read_all_positions(model, design, "0.hook_mlp_out")[:, :, :, TOKEN_INDEX["B"]], (0, 1))

    def compute_score(step, hook, head):
        residual = read_all_positions(model, design, "1.hook_resid_pre")[:, :, :, TOKEN_INDEX["B"]]
        residual_hooks = [make_overwrite_hook("1.hook_resid_pre", [TOKEN_INDEX["B"]], residual - step * term)]
        reader_input = read_all_positions(model, design, f"1.attn.{hook}", residual_hooks)[
            :, :, :, TOKEN_INDEX["B"], head
        ]
        logits = naive.compute_logits(
            model, design, [make_overwrite_hook(f"1.attn.{hook}", [TOKEN_INDEX["B"], head], reader_input)]
        )
        return naive.compute_scores(model, logits, naive.compute_cyclic_answers(design), DAYS)["logit_diff"].mean()

    for reader, hook, head in [(("L1.H2", "query"), "hook_q", 2), (("L1.H2-3", "value"), "hook_v", 1)]:
        expected = (compute_score(STEP_SIZE, hook, head) - compute_score(-STEP_SIZE, hook, head)) / (2 * STEP_SIZE)
        assert edges[reader] == pytest.approx(expected, rel=0.03, abs=2e-4)


def test_trace_verifies_largest_rows_and_supports_label_terms(study):
    frame = study.trace(["AB", lambda A, C: A < C], verify=3)
    assert frame.groupby("replicate").effect.count().tolist() == [3, 3]
    assert (frame.groupby("replicate").estimate.apply(lambda estimates: estimates.abs().is_monotonic_decreasing)).all()
    row = frame.query("replicate == 1").iloc[2]
    term = "AB" if row.term == "AB" else lambda A, C: A < C
    exact = study.ablate(term, components=row.component, at=row["at"]).iloc[1]
    assert row.effect == pytest.approx(exact.log_prob - exact.baseline_log_prob, abs=1e-4)

    label = frame.query("replicate == 0 and term != 'AB' and at == 'A+1'").iloc[0]
    a, _, c = np.array(tiny.DAYS)[np.indices(study.design.shape)]
    is_less = torch.from_numpy(a < c)[..., None]

    def compute_label_term(phi):
        less_mean, other_mean = ((phi * mask).sum((0, 1, 2)) / mask.sum() for mask in (is_less, ~is_less))
        return torch.where(is_less, less_mean, other_mean) - phi.mean((0, 1, 2))

    edits = {str(step): lambda phi, _, step=step: phi - step * compute_label_term(phi) for step in (0.1, -0.1)}
    forward_score, backward_score, *_ = study.edit(edits, components=label.component, at="A+1").log_prob
    assert label.estimate == pytest.approx((forward_score - backward_score) / 0.2, rel=0.03)


def test_half_precision_is_traced_in_float32(get_checkpoint, backend):
    bfloat16_model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu", dtype="bfloat16")
    frames = [Study(bfloat16_model, create_cyclic_design(), progress=False).trace(verify=0, edges=3)]
    float32_model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    for weight in float32_model.parameters():
        weight.data = weight.data.bfloat16().float()
    frames.append(Study(float32_model, create_cyclic_design(), progress=False).trace(verify=0, edges=3))
    actual, expected = (frame.groupby(ROW_COLUMNS).estimate.sum() for frame in frames)
    assert (actual - expected).abs().max() < 0.01 * expected.abs().max()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"score": "top1"}, "Unknown score"), ({"score": "hard"}, "no gradient"), ({"edges": "yes"}, "whole number")],
)
def test_trace_rejects_non_differentiable_score_and_invalid_edges(any_model, arguments, message):
    study = Study(
        any_model, create_cyclic_design(), metrics={"hard": lambda logits: logits.argmax(1) == 0}, progress=False
    )
    with pytest.raises(ValueError, match=message):
        study.trace(**arguments)


def test_trace_estimate_is_additive_over_terms(any_model):
    frame = Study(any_model, create_cyclic_design(), progress=False).trace(["A", "BC", "A+BC"], verify=0)
    table = frame.pivot_table("estimate", ["component", "at"], "term")
    np.testing.assert_allclose(table["A+BC"], table.A + table.BC, atol=1e-5)


def test_trace_rejects_hook_that_detaches_gradient(any_model):
    hook = any_model.blocks[1].register_forward_hook(lambda _, __, out: 2 * out - out.detach())
    with hook, pytest.raises(ValueError, match="may detach"):
        Study(any_model, create_cyclic_design(), progress=False).trace()


def test_empty_circuit_mean_ablates_heads_at_every_slot_token(any_model):
    texts = [" May to", " is June to", " from Monday to Friday to"]
    design = Design("{text} is", {"text": texts}, answer=lambda text: DAYS[texts.index(text)], space=True)
    study = Study(any_model, design, mixed_widths=True, progress=False)
    frame = study.circuit(0, per_prompt=True).query("not control")
    hooks = []
    for layer in range(3):
        slot_means, last_token_means = (
            torch.stack([study.activations(components=f"L{layer}.H{head}", at=at).mean(0) for head in range(4)])
            for at in ("text", -1)
        )

        def set_to_means(z, hook, slot_means=slot_means, last_token_means=last_token_means):
            return torch.cat([z[:, :1], slot_means.expand_as(z[:, 1:-1]), last_token_means[None, None]], 1)

        hooks.append((f"blocks.{layer}.attn.hook_z", set_to_means))
    logits = [any_model.run_with_hooks(prompt, fwd_hooks=hooks)[0, -1] for prompt in design.prompts()]
    np.testing.assert_allclose(
        frame.log_prob, naive.compute_scores(any_model, logits, DAYS, DAYS)["log_prob"], atol=2e-4
    )


def test_cached_trace_is_served_without_running_model(any_model, tmp_path, forbid_forward):
    def run_stored_trace():
        return Study(any_model, create_cyclic_design(), store=tmp_path, progress=False).trace(verify=2, edges=2)

    expected = run_stored_trace()
    forbid_forward()
    pd.testing.assert_frame_equal(run_stored_trace(), expected)


def test_circuit_mean_ablates_all_other_heads(model):
    study = Study(model, create_cyclic_design(), progress=False)
    frame = study.circuit(3, **ALL_PROMPTS)
    trace_frame = study.trace(verify=0, coincident=True).query("component.str.contains('H')")
    magnitudes = (
        trace_frame.estimate.abs()
        .groupby([trace_frame.component, trace_frame["at"]])
        .sum()
        .sort_values(ascending=False)
    )
    for control, rows in frame.groupby("control"):
        circuit = dict(entry.split(" at ") for entry in rows.heads.iloc[0].split(", "))
        assert control != (list(circuit) == magnitudes.index.get_level_values(0).unique()[:3].tolist())
        hooks = []
        for layer in range(3):
            means = read_all_positions(model, study.design, f"{layer}.attn.hook_z").mean((0, 1, 2))
            for at, index in TOKEN_INDEX.items():
                ablated_heads = [
                    head for head in range(4) if at not in circuit.get(f"L{layer}.H{head}", "").split(" and ")
                ]
                hooks += [
                    make_overwrite_hook(f"{layer}.attn.hook_z", [index, head], means[index, head])
                    for head in ablated_heads
                ]
        assert_scores_match_hooks(rows, study, hooks)


class ToyAutoencoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = torch.nn.Sequential(torch.nn.Linear(32, 50), torch.nn.ReLU())
        self.decoder = torch.nn.Linear(50, 32)
        self.encoder[0].bias.data[7] = -1e6


@pytest.mark.parametrize("options", [{}, {"where": lambda A, B: (DAYS[0], DAYS[1]) != (A, B)}])
def test_attribute_splits_term_over_dictionary_features_and_error(any_model, options):
    design = Design(TEMPLATE, dict.fromkeys("ABC", DAYS), **options)
    dictionary = ToyAutoencoder()
    frame = Study(any_model, design, progress=False).attribute("BC", 1, at="C", by=dictionary)
    residual = read_all_positions(any_model, design, "1.hook_resid_post").reshape(design.size, -1, 32)[
        :, TOKEN_INDEX["C"]
    ]

    def extract_term(values):
        return naive.compute_hooker_terms(design.cells.get_levels().reshape(3, -1), np.asarray(values, dtype=float))[
            1, 2
        ]

    with torch.no_grad():
        features = dictionary.encoder(torch.tensor(residual).float())
        outputs = {f"F{index}": features[:, [index]] * dictionary.decoder.weight[:, index] for index in (0, 1, 2)}
        outputs["error"] = residual - dictionary.decoder(features).numpy()
    shares = frame.set_index("component").share
    for name, output in outputs.items():
        expected = (extract_term(output) * extract_term(residual)).sum() / (extract_term(residual) ** 2).sum()
        assert shares.get(name, 0) == pytest.approx(expected, abs=1e-4)
    assert "F7" not in shares
    assert all(weight.grad is None for weight in dictionary.parameters())


def test_attribute_accepts_saelens_autoencoder_and_rejects_nonlinear_decoder(any_model):
    sae_lens = pytest.importorskip("sae_lens")
    study = Study(any_model, create_cyclic_design(), progress=False)
    torch.manual_seed(0)
    sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=32, d_sae=64))
    sae.cfg.metadata.hook_name = "blocks.2.hook_resid_pre"
    assert study.attribute("AB", 1, by=sae).kind.value_counts()["feature"] > 10
    with pytest.raises(ValueError, match="was trained on"):
        study.attribute("AB", 2, by=sae)
    nonlinear_autoencoder = ToyAutoencoder()
    nonlinear_autoencoder.decoder = torch.nn.Sequential(nonlinear_autoencoder.decoder, torch.nn.Tanh())
    with pytest.raises(ValueError, match="must be linear"):
        study.attribute("AB", 1, by=nonlinear_autoencoder)
    with pytest.raises(ValueError, match="encode and decode"):
        study.attribute("AB", 1, by=3)


def test_trace_by_group_matches_grouped_ablations_and_averages_to_ungrouped(any_model):
    study = interact.Study(any_model, tiny.make_design(days=4, replicates=1), progress=False)
    keys = ["component", "at"]
    grouped = study.trace("AB", at=["B", -1], verify=1, by={"side": "C"})
    ungrouped = study.trace("AB", at=["B", -1], verify=0).set_index(keys).estimate.sort_index()
    np.testing.assert_allclose(grouped.groupby(keys).estimate.mean(), ungrouped, atol=1e-5)
    assert grouped.groupby(keys).estimate.std().max() > 0.01
    verified = grouped.dropna(subset="effect")
    assert verified.side.tolist() == tiny.DAYS[:4]
    for row in verified.itertuples():
        ablated = study.ablate("AB", components=row.component, at=row.at, by="C").set_index("C").loc[row.side]
        assert row.effect == pytest.approx(ablated.log_prob - ablated.baseline_log_prob, abs=1e-4)
