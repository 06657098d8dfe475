"""Per-prompt comparisons of every experiment with the reference implementation in `naive`."""

import naive
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import tiny
import torch

import interact
from interact.engine import Engine
from interact.errors import PlainPathWarning
from interact.models.adapters.base import Hook
from interact.models.adapters.registry import get_adapter
from interact.study.core.activations import ActivationReader

SCORES = ["top1", "top3", "log_prob", "logit_diff", "choice"]
AXES = {"mean": (), "A": (0,), "B": (1,), "AB": (0, 1), "CA": (0, 2), "ABC": (0, 1, 2)}
PER_PROMPT_OPTIONS = {"layers": [1], "coincident": True, "per_prompt": True}


def assert_edit_scores(frame, study, edited, replicate=0, answers=None):
    hooks = [naive.make_overwrite_hook(1, edited, study.design.shape)]
    replicate = int(replicate)
    naive.assert_scores(frame[frame.replicate == replicate], study.model, study.design, hooks, answers, replicate)


def read_phi(study, replicate=0, layer=1):
    return naive.read_activations(study.model, study.design, layer, int(replicate))


def compute_class_means(values, labels):
    full = np.broadcast_to(values, (*labels.shape, values.shape[-1]))
    return np.stack([full[labels == label].mean(0) for label in range(labels.max() + 1)])


@pytest.fixture
def donor(model):
    return interact.Study(model, tiny.make_donor_design(), progress=False)


def test_accuracy_matches_naive_and_groups_by_gamma(study):
    prompts = study.accuracy(coincident=True, per_prompt=True)
    naive.assert_scores(prompts[prompts.replicate == 1], study.model, study.design, [], replicate=1)
    predicted = naive.compute_logits(study.model, study.design).argmax(1)
    assert prompts.predicted[:125].tolist() == [study.model.tokenizer.decode([token]) for token in predicted]
    gamma = (prompts.B.map(tiny.DAYS.index) - prompts.A.map(tiny.DAYS.index)) % 5
    np.testing.assert_allclose(
        study.accuracy("gamma", coincident=True)[SCORES],
        prompts.groupby(["replicate", gamma])[SCORES].mean(),
        atol=1e-5,
    )
    assert study.accuracy().n.tolist() == [60, 60]


def test_prompts_lists_model_input_tokens(study):
    assert study.prompts().token_ids.tolist() == naive.tokenize_prompts(study.model, study.design).tolist()
    prompts_without_bos = interact.Study(study.model, study.design, prepend_bos=False).prompts()
    assert prompts_without_bos.tokens.map("".join).tolist() == study.design.prompts()


@pytest.mark.parametrize("term", ["AB", "CA", "ABC", "A+B"])
def test_ablate_and_replace_match_naive(study, term):
    phi = read_phi(study, replicate=1)
    h = sum(naive.compute_term(phi, AXES[name]) for name in term.split("+"))
    assert_edit_scores(study.ablate([term], **PER_PROMPT_OPTIONS), study, phi - h, replicate=1)
    assert_edit_scores(study.replace([term], **PER_PROMPT_OPTIONS), study, naive.compute_term(phi, ()) + h, replicate=1)


def test_summary_averages_non_coincident_prompts(study):
    summary = study.replace(layers=[0, 2])
    prompts = study.replace(layers=[0, 2], coincident=True, per_prompt=True)
    distinct = prompts[prompts[["A", "B", "C"]].nunique(axis=1) == 3].groupby(
        ["replicate", "layer", "term"], sort=False
    )
    np.testing.assert_allclose(summary[SCORES], distinct[SCORES].mean(), atol=1e-5)
    np.testing.assert_allclose(summary.baseline_log_prob.unique(), study.accuracy().log_prob, atol=1e-5)
    assert summary.term.unique().tolist() == ["mean", "AB", "BC", "CA", "ABC"]


def test_tied_logits_count_as_incorrect(any_model, monkeypatch):
    design = interact.Design("from {A} to", {"A": tiny.DAYS[:2]}, answer="A", space=True)
    study = interact.Study(any_model, design, progress=False)
    study.accuracy()
    logits = torch.zeros(2, tiny.VOCAB_SIZE)
    monday, tuesday = (any_model.to_single_token(f" {day}") for day in tiny.DAYS[:2])
    logits[:, [1, monday, 2, tuesday]] = torch.tensor([2.0, 2, 1, 1])
    monkeypatch.setattr("interact.engine.tree.backend.compute_logit_chunks", lambda *_: [logits])
    scores = study.accuracy(per_prompt=True)
    assert (scores.top1.tolist(), scores.top3.tolist()) == ([0, 0], [1, 0])


@pytest.mark.parametrize("limits", [{"batch_size": 13}, {"memory_gb": 6e-4}])
def test_results_do_not_depend_on_batch_size_or_memory(study, limits):
    limited = interact.Study(study.model, study.design, progress=False, **limits)
    pd.testing.assert_frame_equal(limited.ablate(layers=[0, 2]), study.ablate(layers=[0, 2]), atol=1e-4)
    pd.testing.assert_frame_equal(limited.handoff("AB", 0), study.handoff("AB", 0), atol=1e-4)


@pytest.mark.parametrize("term", ["AB", "ABC"])
@pytest.mark.parametrize("from_donor", [False, True])
def test_steer_matches_naive(study, donor, term, from_donor):
    a, b, c = np.indices(study.design.shape)
    labels = (b - a + c * (term == "ABC")) % 5
    options = {"donor": donor} if from_donor else {}
    frame = study.steer([term], deltas=[2], alphas=[1.5], **options, **PER_PROMPT_OPTIONS)
    phi = read_phi(study)
    answers = naive.compute_cyclic_answers(study.design, 2)
    host_term = naive.compute_term(phi, AXES[term])
    source = naive.compute_term(read_phi(donor, frame.donor_replicate[0]), AXES[term]) if from_donor else host_term
    shift = compute_class_means(source, labels)[(labels + 2) % 5] - compute_class_means(host_term, labels)[labels]
    assert_edit_scores(frame, study, phi + 1.5 * shift, answers=answers)
    unedited = naive.compute_scores(
        study.model, naive.compute_logits(study.model, study.design), answers, tiny.DAYS[:5]
    )
    np.testing.assert_allclose((frame.m3 - frame.delta_m3)[:125], unedited["m3"], atol=2e-4)
    np.testing.assert_allclose(frame.baseline_log_prob[:125], unedited["log_prob"], atol=2e-4)

    full = np.broadcast_to(source, phi.shape)
    shifted_terms = [full[(a - 2) % 5, b, c], full[a, (b + 2) % 5, c], full[a, b, (c + 2) % 5]][: len(term)]
    frame = study.steer([term], deltas=[2], alphas=[0.5], method="pointwise", **options, **PER_PROMPT_OPTIONS)
    assert_edit_scores(frame, study, phi + 0.5 * (np.mean(shifted_terms, 0) - host_term), answers=answers)


def test_noop_edits_preserve_scores(study, donor):
    noop_frames = [
        study.steer(deltas=[2], alphas=[0]),
        study.steer(deltas=[0]),
        study.steer(deltas=[0], method="pointwise"),
    ]
    for frame in [*noop_frames, study.transplant(donor=study)]:
        np.testing.assert_allclose(frame.log_prob, frame.baseline_log_prob, atol=1e-5)
    assert (study.steer(deltas=[0], donor=donor).median_delta_m3.abs() > 1e-4).any()


def test_steer_normalizes_by_largest_shift_at_same_alpha(study):
    frame = study.steer(alphas=[0, 0.25, 2])
    for alpha in (0.25, 2):
        alpha_rows = frame[frame.alpha == alpha]
        np.testing.assert_allclose(
            alpha_rows.normalized_delta_m3, alpha_rows.median_delta_m3 / alpha_rows.median_delta_m3.abs().max()
        )
    largest = frame.median_delta_m3.abs().groupby(frame.alpha).max()
    assert largest[2] > 2 * largest[0.25]
    assert frame.normalized_delta_m3.notna().all()
    assert frame.delta.unique().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("mode", ["ablate", "replace"])
def test_transplant_matches_naive(study, donor, mode):
    frame = study.transplant(["ABC"], donor=donor, mode=mode, seed=3, **PER_PROMPT_OPTIONS)
    pairs = dict(zip(frame.replicate, frame.donor_replicate, strict=True))
    assert (
        pairs
        == {0: 1, 1: 0}
        == dict(study.steer("AB", 0, donor=donor, seed=3)[["replicate", "donor_replicate"]].values)
    )
    phi = read_phi(study)
    rest = phi - naive.compute_term(phi, AXES["ABC"]) if mode == "ablate" else naive.compute_term(phi, ())
    assert_edit_scores(frame, study, rest + naive.compute_term(read_phi(donor, 1), AXES["ABC"]))


def test_alignment_fit_excludes_held_out_replicate(model):
    study, donor = (
        interact.Study(model, design(replicates=4), progress=False)
        for design in (tiny.make_design, tiny.make_donor_design)
    )
    pairs = dict(study.transplant("AB", 2, donor=donor)[["replicate", "donor_replicate"]].values)
    frame = study.transplant(["ABC"], donor=donor, align=True, **PER_PROMPT_OPTIONS)
    (held_out,) = frame.replicate.unique()

    def compute_expected(training):
        sides = [(donor, [pairs[r] for r in training]), (study, training)]
        w2, w1 = (
            np.concatenate([naive.compute_term(read_phi(s, r), AXES["ABC"]).reshape(-1, 32) for r in replicates])
            for s, replicates in sides
        )
        v2, v1 = (scipy.linalg.svd(w)[2][:4].T for w in (w2, w1))
        q = v2 @ scipy.linalg.orthogonal_procrustes(w2 @ v2, w1 @ v1)[0] @ v1.T
        phi = read_phi(study, held_out)
        return (
            phi
            - naive.compute_term(phi, AXES["ABC"])
            + naive.compute_term(read_phi(donor, pairs[held_out]), AXES["ABC"]) @ q
        )

    assert_edit_scores(frame, study, compute_expected([r for r in range(4) if r != held_out]), held_out)
    with pytest.raises(AssertionError):
        assert_edit_scores(frame, study, compute_expected(range(4)), held_out)


def test_handoff_matches_naive(study):
    frame = study.handoff("AB", 0, coincident=True).query("replicate == 0 and term == 'ABC'").set_index("layer")
    phi = read_phi(study, layer=0)
    after = naive.read_activations(
        study.model,
        study.design,
        2,
        hooks=[naive.make_overwrite_hook(0, phi - naive.compute_term(phi, (0, 1)), (5, 5, 5))],
    )
    for column, values in [("energy_fraction", after), ("baseline_energy_fraction", read_phi(study, layer=2))]:
        expected = (naive.compute_term(values, (0, 1, 2)) ** 2).sum() / (
            (values - naive.compute_term(values, ())) ** 2
        ).sum()
        assert frame.loc[2, column] == pytest.approx(expected, rel=1e-3)
    assert study.handoff("AB", 0).query("layer == 0 and term == 'AB'").energy_fraction.max() < 1e-8


def test_norms_and_projection_match_naive(study):
    a, b, _ = np.indices(study.design.shape)
    term = naive.compute_term(read_phi(study), (0, 1))
    expected = compute_class_means(np.linalg.norm(term, axis=-1, keepdims=True), (b - a) % 5)[:, 0]
    np.testing.assert_allclose(study.norms("AB", 1).norm[:5], expected, rtol=1e-4)
    points = study.projection(layers=1).query("term == 'AB'")
    vectors = term[~np.eye(5, dtype=bool)][:, 0]
    left, values, _ = np.linalg.svd(vectors - vectors.mean(0))
    np.testing.assert_allclose(points[["pc1", "pc2"]].abs(), np.abs(left[:, :2] * values[:2]), atol=1e-3)
    assert (points.label.iloc[0], points.prompt.iloc[0]) == (
        "1",
        "Hi John, from Monday to Tuesday is the same as from [any C] to",
    )


def test_edit_function_may_modify_activations_in_place(study):
    def subtract_half_term(activations, terms):
        activations -= terms["AB"] / 2
        return activations

    frame = study.edit({"first": subtract_half_term, "second": subtract_half_term}, **PER_PROMPT_OPTIONS)
    phi = read_phi(study)
    assert_edit_scores(frame[frame["edit"] == "second"], study, phi - naive.compute_term(phi, (0, 1)) / 2)
    np.testing.assert_allclose(study.activations(1), phi, atol=1e-4)
    np.testing.assert_allclose(study.terms(1)["CA"], naive.compute_term(phi, (0, 2)), atol=1e-4)


def test_random_control_preserves_shift_norms(study, monkeypatch):
    shifts = []
    run = Engine.run_interventions

    def record_shifts(engine, prompts, interventions, readout):
        shifts.extend(edit.values for intervention in interventions for edit in intervention.edits)
        return run(engine, prompts, interventions, readout)

    monkeypatch.setattr(Engine, "run_interventions", record_shifts)
    for frame in (study.ablate("AB", 1, control=True), study.steer("ABC", 1, deltas=[1], control=True)):
        assert frame.control.tolist() == [False, True] * 2
    assert len(shifts) == 8
    for shift, control_shift in zip(shifts[::2], shifts[1::2], strict=True):
        torch.testing.assert_close(control_shift.norm(dim=1), shift.norm(dim=1))
        assert torch.cosine_similarity(shift, control_shift).mean().abs() < 0.3


def make_comparison_study(model, **options):
    values = {"first": tiny.DAYS[:4], "second": tiny.DAYS[:3]}
    answer = options.pop("answer", lambda first, second: "May" if is_later(first, second) else "June")
    return interact.Study(model, interact.Design("from {first} to {second} to", values, answer=answer), progress=False)


def is_later(first, second):
    return tiny.DAYS.index(first) > tiny.DAYS.index(second)


def test_geometry_assigns_synthetic_comparison_mostly_to_main_effects(any_model, monkeypatch):
    study = make_comparison_study(any_model)
    labels = np.greater(*np.indices((4, 3)))
    synthetic_activations = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))[labels.astype(int)]
    monkeypatch.setattr(ActivationReader, "read_values", lambda *_: synthetic_activations)
    frame = study.geometry(layers=0, relation=is_later).set_index("term")
    assert frame.cluster_fraction["whole"] == pytest.approx(1)
    assert frame.energy_fraction[["first", "second"]].sum() > 0.5
    # A term of a perfect two-class code is a projection of it, so the label's share of the term is the term's energy.
    np.testing.assert_allclose(frame.cluster_fraction, frame.energy_fraction, atol=1e-5)
    assert frame.mode_fraction.isna().all()


def test_steer_to_uses_conditional_means(model):
    study = make_comparison_study(model)
    phi = read_phi(study)
    labels = np.greater(*np.indices((4, 3))).astype(int)
    means = compute_class_means(phi, labels)
    hooks = [naive.make_overwrite_hook(1, phi + 2 * (means[1] - means[labels]), (4, 3))]
    expected = naive.compute_scores(
        model, naive.compute_logits(model, study.design, hooks), ["May"] * 12, ["May", "June"]
    )
    frame = study.steer_to(is_later, [True], alphas=[2], **PER_PROMPT_OPTIONS)
    np.testing.assert_allclose(frame.log_prob, expected["log_prob"][labels.ravel() == 0], atol=2e-4)
    by_factor = study.steer_to("second", ["Monday"], **PER_PROMPT_OPTIONS)
    assert by_factor.answer.tolist() == ["June"] * 2 + ["May"] * 6
    with_answer = study.steer_to(
        lambda first: first == "Monday", [True], answer=lambda label, **_: "June", **PER_PROMPT_OPTIONS
    )
    assert set(with_answer.answer) == {"June"}


def test_geometry_supports_five_factors_without_answers(any_model):
    design = interact.Design("{a} {b} {c} {d} {e} to", {name: ["May", "June"] for name in "abcde"}, replicates=None)
    study = interact.Study(any_model, design, mixed_widths=True, progress=False)
    frame = study.geometry(layers=2)
    assert len(frame) == 31 and frame.energy_fraction.sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="Pass answer="):
        study.ablate()


def test_repeatability_equals_mean_inner_product_between_replicates(any_model):
    study = interact.Study(any_model, tiny.make_design(replicates=3), progress=False)
    terms = np.stack(
        [naive.compute_term(read_phi(study, r), (0, 1, 2))[study.design.get_keep_mask()].ravel() for r in range(3)]
    )
    products = terms @ terms.T
    expected = products[~np.eye(3, dtype=bool)].mean() / products.diagonal().mean()
    assert study.repeatability("ABC", 1).repeatable_fraction.item() == pytest.approx(expected, abs=1e-4)


def test_relations_and_permutations_agree_with_geometry(study):
    ranked = study.relations("ABC", 2)
    geometry = study.geometry("ABC", 2, permutations=30)
    assert ranked.cluster_fraction.is_monotonic_decreasing and len(ranked) == 16
    assert ranked.set_index("relation").cluster_fraction["C + B - A"] == pytest.approx(geometry.cluster_fraction.mean())
    assert (geometry.cluster_low < geometry.cluster_high).all() and geometry.cluster_p.between(1 / 31, 1).all()


def test_user_hooks_apply_and_bypass_result_cache(get_checkpoint, backend, tmp_path):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    study = interact.Study(model, tiny.make_design(days=3, replicates=1), store=tmp_path, progress=False)
    before = study.ablate("AB", **PER_PROMPT_OPTIONS)
    strength = [2.0]
    model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: resid.roll(1, -1) * strength[0], is_permanent=True)
    with pytest.warns(PlainPathWarning, match="hooks of yours"):
        study.accuracy()
    for strength[0] in (3.0, 0.5):
        frame = study.ablate("AB", **PER_PROMPT_OPTIONS)
        phi = read_phi(study)
        assert_edit_scores(frame, study, phi - naive.compute_term(phi, (0, 1)))
    model.blocks[0].hook_resid_post.remove_hooks(including_permanent=True)
    pd.testing.assert_frame_equal(study.ablate("AB", **PER_PROMPT_OPTIONS), before)
    assert not np.allclose(frame.log_prob, before.log_prob)


@pytest.mark.parametrize("change", [lambda w: w.neg_(), lambda w: w.copy_(w.flip(0)), lambda w: w.copy_(w.flip(-1))])
def test_changed_weights_invalidate_cache(get_checkpoint, backend, tmp_path, change):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    study = interact.Study(model, tiny.make_design(days=3, replicates=1), store=tmp_path, progress=False)
    study.accuracy()
    change(get_adapter(model).get_output_matrix(1, Hook.NEURONS).data)
    naive.assert_scores(study.accuracy(coincident=True, per_prompt=True), model, study.design, [])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.ablate(["AD"]), "Unknown term 'AD'. The terms are mean, A"),
        (lambda s: s.ablate(layers=[3]), "Unknown layer 3"),
        (lambda s: s.geometry(layers=[-1]), "0 to 2"),
        (lambda s: s.ablate(layers=[]), "empty"),
        (lambda s: s.terms(0, replicate=2), "no replicate 2"),
        (lambda s: s.steer("A"), "no relation"),
        (lambda s: s.steer(method="other"), "Unknown method"),
        (lambda s: s.transplant(donor=s, mode="other"), "Unknown mode"),
        (lambda s: s.transplant(donor=interact.Study(s.model, tiny.make_design(days=4))), "same cycle length"),
        (lambda s: s.transplant(donor=interact.Study(s.model, tiny.make_design(answer=None))), "no answer"),
        (
            lambda s: s.transplant(donor=interact.Study(s.model, tiny.make_donor_design(replicates=1)), align=True),
            "at least 2",
        ),
        (lambda s: s.geometry(relation=lambda A, B, C: A + B + C), "class of its own"),
        (lambda s: s.steer_to(lambda A: A == "Monday"), "Pass answer="),
        (lambda s: s.attribute("AB", 1, by="token"), "Unknown by"),
        (lambda s: s.knockout("AB", 1, k=11), "from 1 to 10"),
        (lambda s: make_comparison_study(s.model).steer(), "steer_to"),
        (lambda s: make_comparison_study(s.model).relations("first:second", 1), "cyclic=True"),
    ],
)
def test_invalid_input_is_rejected_before_forward_pass(any_model, forbid_forward, call, message):
    forbid_forward()
    with pytest.raises(ValueError, match=message):
        call(interact.Study(any_model, tiny.make_design()))


def test_changed_buffer_invalidates_cache_and_replaced_forward_counts_as_hook(get_checkpoint, backend, tmp_path):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    study = interact.Study(model, tiny.make_design(days=3, replicates=1), store=tmp_path, progress=False)
    study.accuracy()
    for name, buffer in getattr(model, "original_model", model).named_buffers():
        if name.endswith(("inv_freq", "rotary_sin")):
            buffer.mul_(0.5)
    naive.assert_scores(study.accuracy(coincident=True, per_prompt=True), model, study.design, [])
    model.blocks[1].mlp.forward = lambda x: 0 * x
    with pytest.warns(PlainPathWarning):
        naive.assert_scores(study.accuracy(coincident=True, per_prompt=True), model, study.design, [])


@pytest.mark.parametrize(
    ("answer", "relations"),
    [
        ("C + B - A", ["B - A", "C - A", "C + B - A"]),
        ("A + B - C", ["A + B", "A - C", "B + A - C"]),
        (
            lambda A, B, C: tiny.DAYS[
                sum(s * tiny.DAYS.index(d) for s, d in zip((1, -1, 1), (A, B, C), strict=True)) % 5
            ],
            ["A - B", "A + C", "C + A - B"],
        ),
    ],
)
def test_steer_derives_relations_from_answer_formula(any_model, answer, relations):
    study = interact.Study(any_model, tiny.make_design(answer=answer, replicates=1), progress=False)
    assert study.steer(["AB", "CA", "ABC"], 2, deltas=1, alphas=2).relation.tolist() == relations


def test_steer_rejects_donor_from_another_model(study, tmp_path):
    other = interact.load_model(tiny.save_checkpoint(tmp_path, tiny.CONFIGS["llama"](), seed=1), device="cpu")
    with pytest.raises(ValueError, match="another model"):
        study.steer(donor=interact.Study(other, tiny.make_donor_design()))


def test_oversized_design_error_gives_max_prompt_count(any_model):
    with pytest.raises(MemoryError, match=r"125 prompts.*at most 7 prompts"):
        interact.Study(any_model, tiny.make_design(), memory_gb=2e-5)


def test_run_logs_prompt_count_and_memory(any_model, capsys):
    interact.Study(any_model, tiny.make_design()).accuracy()
    stderr = capsys.readouterr().err
    assert "250 prompts" in stderr and "GB" in stderr and "left" in stderr
