"""`recovered`, and experiments on pairs of prompts, compared with TransformerLens hooks."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import interact
from interact import Design, Study
from interact.study.interventions.recovery import Recovery

CLEAN = [" from Monday to Friday is", " from May to June is the", " from Sunday is", " from Friday to May to June"]
CORRUPTED = [" from Tuesday to Friday is", " from July to June is the", " from March is", " from April to May to June"]
CANDIDATES = [*tiny.DAYS, "January", "March", "April", "May", "June", "July"]
HEAD_HOOK = "blocks.1.attn.hook_z"


def encode_words(model, words):
    return [model.to_single_token(f" {word}") for word in words]


@torch.no_grad()
def compute_logits(model, prompt, hooks=()):
    return model.run_with_hooks(model.to_tokens(prompt), fwd_hooks=list(hooks))[0, -1]


def read_activation(model, prompt, hook_name):
    recorded = []
    compute_logits(model, prompt, [(hook_name, lambda value, hook: recorded.append(value[0].clone()))])
    return recorded[0]


def make_overwrite_hook(hook_name, index, vector):
    def set_vector(value, hook):
        value = value.clone()
        value[0, *index] = vector
        return value

    return hook_name, set_vector


def compute_logit_diff(model, pair, prompt, hooks=()):
    answer, foil = compute_logits(model, prompt, hooks)[encode_words(model, [pair.answer, pair.foil])]
    return (answer - foil).item()


@pytest.fixture(scope="module")
def pairs(any_model):
    """Pairs of different lengths, whose answer and foil are the words that the corruption lowers and raises most."""
    rows = []
    for clean, corrupted in zip(CLEAN, CORRUPTED, strict=True):
        shifts = compute_logits(any_model, clean) - compute_logits(any_model, corrupted)
        shifts = shifts[encode_words(any_model, CANDIDATES)]
        rows.append((clean, corrupted, CANDIDATES[shifts.argmax()], CANDIDATES[shifts.argmin()]))
    return pd.DataFrame(rows, columns=["clean", "corrupted", "answer", "foil"])


@pytest.fixture(scope="module")
def paired_study(any_model, pairs):
    return Study(any_model, Design.from_pairs(pairs, space=True), progress=False)


def test_patch_version_gives_corrupted_prompts_the_clean_activation(any_model, pairs, paired_study):
    scores = []
    for pair in pairs.itertuples():
        hook = make_overwrite_hook(HEAD_HOOK, (-1, 2), read_activation(any_model, pair.clean, HEAD_HOOK)[-1, 2])
        runs = [(pair.corrupted, [hook]), (pair.corrupted, []), (pair.clean, [])]
        scores.append([compute_logit_diff(any_model, pair, *run) for run in runs])
    patched, corrupted, clean = np.array(scores).T

    by_prompt = paired_study.patch("version", components="L1.H2", per_prompt=True)
    assert by_prompt.version.tolist() == ["corrupted"] * len(pairs)
    np.testing.assert_allclose(by_prompt.recovered, (patched - corrupted) / (clean - corrupted), atol=1e-4)
    (row,) = paired_study.patch("version", components="L1.H2").itertuples()
    assert (row.n, row.empty_reason) == (len(pairs), "")
    assert row.recovered == pytest.approx((patched - corrupted).mean() / (clean - corrupted).mean(), abs=1e-4)
    by_pair = paired_study.patch("version", components="L1.H2", by="pair")
    np.testing.assert_allclose(by_pair.recovered, by_prompt.recovered, atol=1e-5)


def test_other_experiments_score_only_clean_prompts(any_model, pairs, paired_study):
    expected = [compute_logit_diff(any_model, pair, pair.clean) for pair in pairs.itertuples()]
    np.testing.assert_allclose(paired_study.accuracy(per_prompt=True).logit_diff, expected, atol=1e-4)
    for frame in (
        paired_study.ablate("version", 1),
        paired_study.replace("version", 1, coincident=True),
        paired_study.edit(lambda activations, terms: activations / 2, 1),
        paired_study.steer_to("version", layers=1),
        paired_study.knockout("version", 1, k=2),
        paired_study.circuit(2),
    ):
        assert set(frame.n) == {len(pairs)}
        np.testing.assert_allclose(frame.baseline_logit_diff, np.mean(expected), atol=1e-4)


def test_trace_on_pairs_moves_clean_prompts_halfway_to_their_partners(any_model, pairs, paired_study):
    def compute_mean_score(fraction):
        scores = []
        for pair in pairs.itertuples():
            clean, corrupted = (read_activation(any_model, text, HEAD_HOOK)[-1, 2] for text in pair[1:3])
            hook = make_overwrite_hook(HEAD_HOOK, (-1, 2), clean.lerp(corrupted, fraction))
            scores.append(compute_logit_diff(any_model, pair, pair.clean, [hook]))
        return np.mean(scores)

    trace = paired_study.trace("version+pair:version", at=-1, verify=20).set_index("component")
    slope = (compute_mean_score(0.01) - compute_mean_score(-0.01)) / 0.02
    assert trace.estimate["L1.H2"] == pytest.approx(slope / 2, abs=1e-3)
    assert trace.effect["L1.H2"] == pytest.approx(compute_mean_score(0.5) - compute_mean_score(0), abs=1e-4)


def test_recovered_is_empty_with_its_cause_for_a_negative_effect(any_model, pairs, tmp_path, capsys, forbid_forward):
    design = Design.from_pairs(pairs, clean="corrupted", corrupted="clean", space=True)
    for _ in ("computed", "served from the store"):
        study = Study(any_model, design, store=tmp_path, progress=False)
        for options in ({}, {"per_prompt": True}, {"by": "pair"}):
            frame = study.patch("version", 2, **options)
            assert frame.recovered.isna().all()
            assert frame.empty_reason.str.contains("not clearly positive").all()
        assert "recovered is empty" in capsys.readouterr().err
        forbid_forward()


@pytest.mark.parametrize(
    ("effects", "score", "expected_reason"),
    [
        ([1.0, 2.0, 3.0], "log_prob", ""),
        ([1.0, np.nan, 2.0], "logit_diff", ""),
        ([2.0], "log_prob", ""),
        ([1e-6, 2e-6, 3e-6], "probability", ""),
        ([1e-6, 2e-6, 3e-6], "log_prob", "within the rounding error"),
        ([-1.0, 2.0, 3.0], "log_prob", "not clearly positive"),
        ([-1.0, -1.1, -0.9], "probability", "not clearly positive"),
        ([np.nan, np.nan], "logit_diff", "No prompt has"),
    ],
)
def test_recovered_needs_an_effect_above_two_standard_errors(effects, score, expected_reason):
    effects = np.array(effects)
    rows = {"cell": np.arange(len(effects)), score: effects / 4, f"baseline_{score}": 0 * effects}
    rows[f"partner_{score}"] = effects
    recovery = Recovery(score, tolerance=1e-4, hint="")
    mean, by_prompt = (recovery.compute_columns(rows, rows, per_prompt) for per_prompt in (False, True))
    assert expected_reason in mean["empty_reason"]
    np.testing.assert_allclose(mean["recovered"], np.nan if expected_reason else 0.25)
    np.testing.assert_allclose(by_prompt["recovered"], np.nan if expected_reason else 0.25 + 0 * effects)


def test_recovered_is_validated_per_group_under_any_column_name(any_model, pairs):
    table = pairs.reset_index(names="item").melt(["item", "answer", "foil"], var_name="side", value_name="text")
    design = Design.from_table("{text}", table, ["item", "side"], space=True)
    study = Study(any_model, design, mixed_widths=True, progress=False)
    (row,) = study.patch("side", 2).itertuples()
    assert np.isnan(row.recovered)
    assert 'pass by="side"' in row.empty_reason
    for by in ("side", {"direction": "side"}, lambda side: side):
        np.testing.assert_allclose(study.patch("side", 2, by=by).recovered, [np.nan, 1], atol=1e-4)
    interact.plot.token_map(study.patch("side", [0, 2], at=-1, by="side"), by="side")


def test_prompt_with_coincident_partner_is_not_scored(any_model):
    design = Design(" from {A} to {B} is", dict.fromkeys("AB", tiny.DAYS[:4]), cyclic=True, answer="A", foil="B")
    study = Study(any_model, design, progress=False)
    for frame, row_count in [
        (study.patch("A", 0, per_prompt=True), 8),
        (study.steer_to("A", tiny.DAYS[0], 0, per_prompt=True), 6),
    ]:
        assert len(frame) == row_count
        assert (frame.answer != frame.foil).all()
    assert study.patch("A", 0, coincident=True).n.item() == 16
