"""Studies at any token and of any component, compared with TransformerLens hooks."""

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

import interact
from interact import Design, Study

AXES = {"A": (0,), "B": (1,), "C": (2,), "AB": (0, 1), "BC": (1, 2), "CA": (0, 2), "ABC": (0, 1, 2)}
CHAT_TEMPLATE = "{% for turn in messages %}<s>from Monday: {{ turn.content | trim }}\n{% endfor %}is:"


@pytest.fixture(scope="module")
def cyclic_study(model):
    return Study(model, create_cyclic_design(), progress=False)


def make_ablation_hook(model, design, name, index, term):
    """Return a hook that ablates `term` at `index` of the activations at the hook `name`."""
    phi = read_all_positions(model, design, name)[:, :, :, *index]
    return make_overwrite_hook(name, index, phi - naive.compute_term(phi, AXES[term]))


# Position names


def get_token_texts(study, at, replicate=0):
    prompts = study.prompts(replicate)
    indices = study._tokens._get_positions(replicate).get_token_indices(at)
    return [tokens[index] for tokens, index in zip(prompts.tokens, indices, strict=True)]


def test_positions_resolve_for_any_value_width_and_each_slot_occurrence(any_model):
    factors = {"A": ["Monday", "Friday to Sunday", "é"], "B": ["May", "June"]}
    replicates = [{"shots": "May to June"}, {"shots": "June"}]
    design = Design("{shots}: from {A} to {B} is {A} to", factors, answer="B", replicates=replicates, space=True)
    study = Study(any_model, design, mixed_widths=True, progress=False)
    for replicate in (0, 1):
        assert get_token_texts(study, "A", replicate) == get_token_texts(study, "A#2", replicate)
        assert get_token_texts(study, "A", replicate)[:4] == [" Monday", " Monday", " Sunday", " Sunday"]
        assert set(get_token_texts(study, "A+1", replicate)) == set(get_token_texts(study, "B-1", replicate)) == {" to"}
        assert get_token_texts(study, "B", replicate) == [" May", " June"] * 3
    names = ["shots", "shots+1", "shots+2", "A", "A+1", "B", "B+1", "A#2", "-1"]
    assert study.geometry("A", 0, at="all")["at"].tolist() == 2 * names
    row = study.prompts(1).iloc[2]
    named = [(token, name) for token, name in zip(row.tokens, row.position_names, strict=True) if name]
    assert named[3:] == [
        (" Sunday", "A"),
        (" to", "A+1"),
        (" May", "B"),
        (" is", "B+1"),
        (" Sunday", "A#2"),
        (" to", "-1"),
    ]


def test_at_all_includes_every_token_of_fixed_width_slot(any_model):
    design = Design("from {A}", {"A": ["May to June", "June to May"]})
    frame = Study(any_model, design, progress=False).geometry(layers=0, at="all")
    assert frame[["at", "token_text"]].to_numpy().tolist() == [["A-2", " May"], ["A-1", " to"], ["A", " June"]]


def test_positions_resolve_in_chat_message_and_reply(any_model, monkeypatch):
    monkeypatch.setattr(any_model.tokenizer, "chat_template", CHAT_TEMPLATE)
    design = Design("  from {A} to {B} ", dict.fromkeys("AB", DAYS), answer="A", chat=" {B} to", space=True)
    study = Study(any_model, design, progress=False)
    assert get_token_texts(study, "A") == [f" {day}" for day in np.repeat(DAYS, 3)]
    assert get_token_texts(study, "B") == get_token_texts(study, "B#2") == [f" {day}" for day in DAYS] * 3
    assert set(get_token_texts(study, "B+1")) == {"\n"}


def test_resolve_positions_warns_on_fused_slot(any_model, capsys):
    design = Design("from {A}{B} to", {"A": ["Mon", "Sun"], "B": ["day", "day to"]}, answer=lambda A: f"{A}day")
    study = Study(any_model, design, mixed_widths=True, progress=False)
    study.geometry(layers=0)
    assert "fuses" not in capsys.readouterr().err
    study.geometry(layers=0, at="A")
    assert "The slot A fuses with its neighbour into one token, as in ' Monday'" in capsys.readouterr().err
    with pytest.raises(ValueError, match="one token in some prompts"):
        study.ablate("A", 0, at=["A", "B"], together=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"at": "D"}, "no slot D. Its slots are A, B, C"),
        ({"at": "A#2"}, "no slot A#2"),
        ({"at": "C+2"}, "outside the prompt"),
        ({"at": -10}, "outside the prompt"),
        ({"at": 1.5}, "must be a position"),
        ({"at": True}, "must be a position"),
        ({"at": []}, "empty"),
        ({"components": "L3.H0"}, "layers are 0 to 2"),
        ({"components": "L1.H4"}, "L1.H0 to L1.H3"),
        ({"components": "9.9"}, "Name a head as"),
        ({"components": "heads", "layers": 1}, "not both"),
    ],
)
def test_invalid_position_or_component_is_rejected(cyclic_study, arguments, message):
    with pytest.raises(ValueError, match=message):
        cyclic_study.ablate("AB", **arguments)


# Reading


def test_terms_match_hooks_at_every_position_and_are_zero_before_last_factor(cyclic_study):
    stream = read_all_positions(cyclic_study.model, cyclic_study.design, "1.hook_resid_post")
    geometry = cyclic_study.geometry(layers=1, at="all", coincident=True).set_index(["at", "term"])
    for at, index in TOKEN_INDEX.items():
        phi = stream[:, :, :, index]
        terms = cyclic_study.terms(1, at=at)
        np.testing.assert_allclose(terms.activations, phi, atol=1e-4)
        for term, axes in AXES.items():
            expected = naive.compute_term(phi, axes)
            np.testing.assert_allclose(terms[term], expected, atol=1e-4)
            fraction = (expected**2).sum(-1).mean() / phi.var((0, 1, 2)).sum()
            assert geometry.energy_fraction[at, term] == pytest.approx(fraction, abs=1e-5)
            assert (
                terms[term].any()
                == (TOKEN_INDEX["ABC"[max(axes)]] <= index)
                == (geometry.energy_fraction[at, term] > 0)
            )


@pytest.mark.parametrize("order", [None, 1])
def test_incomplete_design_has_only_terms_of_preceding_factors(any_model, order):
    design = create_cyclic_design(
        where=lambda A, B, C: (DAYS[0], DAYS[1]) != (A, B) and (DAYS[2], DAYS[0]) != (B, C), order=order
    )
    study = Study(any_model, design, progress=False)
    stream = read_all_positions(any_model, design, "1.hook_resid_post")
    for at, factor_count in [("A+1", 1), ("B+1", 2), ("C", 3)]:
        phi = stream[:, TOKEN_INDEX[at]]
        expected = naive.compute_hooker_terms(design.cells.get_levels()[:factor_count], phi, order)
        for name, term in study.terms(1, at=at).items():
            expected_term = expected.get(AXES.get(name, () if name == "mean" else name), np.zeros_like(phi))
            np.testing.assert_allclose(term.expand(phi.shape), expected_term, atol=2e-4)
            assert term.any() == (np.abs(expected_term).max() > 1e-3)


def test_position_shifted_by_later_slot_has_terms_of_that_factor(any_model):
    design = Design("from {A} to is {B}", {"A": DAYS, "B": ["May", "May June"]})
    assert Study(any_model, design, mixed_widths=True, progress=False).terms(0, at=-3)["B"].norm() > 1


def test_constant_activation_has_no_terms(any_model):
    study = Study(any_model, tiny.make_design(days=7), progress=False)
    assert (study.geometry(components="embedding").energy_fraction == 0).all()
    assert study.repeatability(components="embedding").repeatable_fraction.isna().all()
    assert (study.relations("AB", components="embedding").cluster_fraction == 0).all()


def test_component_outputs_and_attention_patterns_match_hooks(cyclic_study):
    model, design = cyclic_study.model, cyclic_study.design
    heads = read_all_positions(model, design, "1.attn.hook_z")
    np.testing.assert_allclose(cyclic_study.activations(components="L1.H2", at="B"), heads[:, :, :, 4, 2], atol=1e-4)
    mlp = read_all_positions(model, design, "0.hook_mlp_out")
    np.testing.assert_allclose(cyclic_study.activations(components="L0.MLP"), mlp[:, :, :, -1], atol=1e-4)

    pattern = read_all_positions(model, design, "2.attn.hook_pattern")[:, :, :, 3, TOKEN_INDEX["C"], 2:8]
    np.testing.assert_allclose(cyclic_study.activations(components="L2.H3", at="C", to="all"), pattern, atol=1e-5)
    frame = cyclic_study.attention(["L1.H0", "L2.H3"], at=["B", "C"], coincident=True)
    assert frame.groupby(["component", "at"]).energy_fraction.sum().tolist() == pytest.approx([1] * 4, abs=1e-4)
    rows = frame[(frame.component == "L2.H3") & (frame["at"] == "C") & (frame.term == "BC")]
    assert rows.to.tolist() == list(TOKEN_INDEX)[:-1]
    np.testing.assert_allclose(rows.attention, pattern.mean((0, 1, 2)), atol=1e-5)
    np.testing.assert_allclose(
        rows["size"], np.sqrt((naive.compute_term(pattern, (1, 2)) ** 2).mean((0, 1, 2))), atol=1e-5
    )


def test_analyses_at_slot_match_truncated_design(any_model):
    """Compare every analysis at B with that of the design truncated after B, which other tests check."""
    replicates = [{"name": "John"}, {"name": "Mary"}]
    factors = dict.fromkeys("AB", tiny.DAYS[:5])
    full_study, truncated_study = (
        Study(any_model, Design(template, factors, cyclic=True, replicates=replicates), progress=False)
        for template in ("{name} from {A} to {B} is from", "{name} from {A} to {B}")
    )
    calls = [
        lambda study, **at: study.geometry(permutations=3, **at),
        lambda study, **at: study.projection("AB", 1, **at).drop(columns="prompt"),
        lambda study, **at: study.norms(**at),
        lambda study, **at: study.relations("AB", 1, **at),
        lambda study, **at: study.repeatability(components="mlps", **at),
        lambda study, **at: study.attribute("AB", 2, **at),
        lambda study, **at: study.handoff("AB", 0, **at),
    ]
    for call in calls:
        expected = call(truncated_study).drop(columns="design_id", errors="ignore")
        pd.testing.assert_frame_equal(call(full_study, at="B")[expected.columns], expected, atol=2e-4)


def test_aligned_transplant_at_slot_matches_truncated_design(any_model, monkeypatch):
    recorded_edits = []
    build_edits = interact.study.interventions.edit_specs.build_edits
    monkeypatch.setattr(
        "interact.study.interventions.edit_specs.build_edits",
        lambda *arguments: recorded_edits.extend(build_edits(*arguments)) or recorded_edits[-1:],
    )
    options = {"answer": "A", "space": True, "replicates": [{"name": name} for name in ("John", "Mary", "Paul")]}
    edit_values = []
    for ending, at in [(" is to", "B"), ("", -1)]:
        host, donor = (
            Study(any_model, Design(start + ending, dict.fromkeys("AB", tiny.DAYS[:4]), **options), progress=False)
            for start in ("{name} from {A} to {B}", "{name} is {A} is from {B}")
        )
        host.transplant("AB", components="L1.H2", at=at, donor=donor, align=True)
        edit_values.append(recorded_edits[-1].values)
    torch.testing.assert_close(*edit_values, atol=1e-3, rtol=0)


def test_handoff_across_positions_matches_hooks(cyclic_study):
    hooks = [make_ablation_hook(cyclic_study.model, cyclic_study.design, "0.hook_resid_post", [4], "AB")]
    phi = read_all_positions(cyclic_study.model, cyclic_study.design, "2.hook_resid_post", hooks)[:, :, :, -1]
    frame = cyclic_study.handoff("AB", 0, 2, ablated_at="B", coincident=True).set_index("term")
    expected = (naive.compute_term(phi, (0, 1)) ** 2).sum(-1).mean() / phi.var((0, 1, 2)).sum()
    assert frame.energy_fraction["AB"] == pytest.approx(expected, abs=1e-5)


# Editing


def test_residual_edits_at_slot_match_hooks(cyclic_study):
    name = "0.hook_resid_post"
    phi = read_all_positions(cyclic_study.model, cyclic_study.design, name)[:, :, :, 4]
    mean, ab = naive.compute_term(phi, ()), naive.compute_term(phi, (0, 1))

    def make_hooks_at_b(values):
        return [make_overwrite_hook(name, [4], values)]

    def subtract_half_ab(activations, terms):
        return activations.sub_(terms["AB"] / 2)

    assert_scores_match_hooks(
        cyclic_study.ablate("AB", 0, at="B", **ALL_PROMPTS), cyclic_study, make_hooks_at_b(phi - ab)
    )
    assert_scores_match_hooks(
        cyclic_study.replace("AB", 0, at="B", **ALL_PROMPTS), cyclic_study, make_hooks_at_b(mean + ab)
    )
    assert_scores_match_hooks(
        cyclic_study.edit(subtract_half_ab, 0, at="B", **ALL_PROMPTS), cyclic_study, make_hooks_at_b(phi - ab / 2)
    )
    offset = (np.arange(3) - np.arange(3)[:, None]) % 3
    centroids = np.array([ab[offset == value].mean(0) for value in range(3)])
    steered = phi + centroids[(offset + 1) % 3] - centroids[offset]
    frame = cyclic_study.steer("AB", 0, at="B", deltas=1, **ALL_PROMPTS)
    assert_scores_match_hooks(
        frame, cyclic_study, make_hooks_at_b(steered), naive.compute_cyclic_answers(cyclic_study.design, 1)
    )


def test_donor_positions_are_matched_by_slot(cyclic_study):
    donor_design = create_cyclic_design("is from is {X} to to {Y} from {Z} is", "XYZ")
    name = "0.hook_resid_post"
    phi = read_all_positions(cyclic_study.model, cyclic_study.design, name)[:, :, :, TOKEN_INDEX["B+1"]]
    donor_phi = read_all_positions(cyclic_study.model, donor_design, name)[:, :, :, -3]
    edited = phi - naive.compute_term(phi, (0, 1)) + naive.compute_term(donor_phi, (0, 1))
    donor = Study(cyclic_study.model, donor_design, progress=False)
    assert_scores_match_hooks(
        cyclic_study.transplant("AB", 0, at="B+1", donor=donor, **ALL_PROMPTS),
        cyclic_study,
        [make_overwrite_hook(name, [TOKEN_INDEX["B+1"]], edited)],
    )
    longer_study = Study(cyclic_study.model, create_cyclic_design(TEMPLATE + " is"), progress=False)
    with pytest.raises(ValueError, match="The donor has no position Y\\+4"):
        longer_study.transplant("AB", 0, at="B+4", donor=donor)
    reversed_donor = Study(cyclic_study.model, create_cyclic_design(" from {B} to {A} is from {C} to"), progress=False)
    with pytest.raises(ValueError, match="The donor's AB is still zero at B"):
        cyclic_study.transplant("AB", 0, at="B", donor=reversed_donor)
    assert cyclic_study.steer("AB", 0, at="all", deltas=1, donor=reversed_donor)["at"].tolist() == [
        "A",
        "A+1",
        "B+2",
        "C",
        "-1",
    ]


def test_ablate_components_separately_and_together_matches_hooks(cyclic_study):
    sites = {"L0.H1": ("0.attn.hook_z", [1]), "L0.H3": ("0.attn.hook_z", [3]), "L1.MLP": ("1.hook_mlp_out", [])}

    def make_hooks(components, positions):
        hook_targets = [
            (sites[component][0], [TOKEN_INDEX[at], *sites[component][1]])
            for component in components
            for at in positions
        ]
        return [make_ablation_hook(cyclic_study.model, cyclic_study.design, *target, "AB") for target in hook_targets]

    frame = cyclic_study.ablate("AB", components=list(sites), at=["B", -1], **ALL_PROMPTS)
    assert frame.groupby(["component", "at"]).ngroups == 6
    for (component, at), rows in frame.groupby(["component", "at"]):
        assert_scores_match_hooks(rows, cyclic_study, make_hooks([component], [at]))
    for components in (list(sites), list(sites)[:2]):
        frame = cyclic_study.ablate("AB", components=components, at=["A", "B", -1, "C+1"], together=True, **ALL_PROMPTS)
        assert_scores_match_hooks(frame, cyclic_study, make_hooks(components, ["A", "B", "-1"]))
    assert cyclic_study.ablate("AB", components=["heads", "mlps"]).component.nunique() == 15


@pytest.mark.parametrize("positions", [["-1"], ["B"], ["B", "B+1"]])
def test_together_makes_one_edit_of_all_layers(cyclic_study, positions):
    sites = [(f"{layer}.hook_resid_post", [TOKEN_INDEX[at]]) for layer in (0, 1) for at in positions]
    frame = cyclic_study.ablate("AB", [0, 1], at=positions, together=True, **ALL_PROMPTS)
    assert set(zip(frame.layer, frame.layers, strict=True)) == {(0, "0, 1")}
    assert_scores_match_hooks(
        frame,
        cyclic_study,
        [make_ablation_hook(cyclic_study.model, cyclic_study.design, *site, "AB") for site in sites],
    )


def test_every_sweep_supports_together_across_layers(any_model):
    study, donor = (
        Study(any_model, create_design(days=4), progress=False)
        for create_design in (tiny.make_design, tiny.make_donor_design)
    )
    for method, options in [
        (study.ablate, {"terms": "AB", "control": True}),
        (study.replace, {"terms": "AB"}),
        (study.edit, {"function": lambda activations, terms: activations / 2}),
        (study.steer, {"terms": "AB", "deltas": 1, "donor": donor}),
        (study.steer_to, {"relation": "C", "labels": DAYS[0]}),
        (study.transplant, {"terms": "AB", "donor": donor, "align": True}),
        (study.patch, {"factor": "B"}),
    ]:
        # At the last token, setting a later layer's stream overwrites all earlier edits.
        together, last = method(layers=[0, 1], together=True, **options), method(layers=1, **options)
        assert set(together.layers) == {"0, 1"}
        assert len(together) == len(last)
        assert together.log_prob[0] == pytest.approx(last.log_prob[0], abs=1e-4)


def test_knockout_of_all_components_equals_joint_ablation(cyclic_study):
    knocked_out = cyclic_study.knockout("AB", 1, k=10, at="B", **ALL_PROMPTS).query("not control")
    names = [f"L{layer}.{part}" for layer in (0, 1) for part in ("H0", "H1", "H2", "H3", "MLP")]
    together = cyclic_study.ablate("AB", components=names, at="B", together=True, **ALL_PROMPTS)
    np.testing.assert_allclose(knocked_out.log_prob, together.log_prob, atol=1e-4)


def test_control_is_confined_to_head_and_invariant_to_explicit_last_position(cyclic_study, monkeypatch):
    default = cyclic_study.ablate("AB", 0, control=True)
    pd.testing.assert_frame_equal(cyclic_study.ablate("AB", 0, at=-1, control=True)[default.columns], default)
    recorded_edits = []
    build_edits = interact.study.interventions.edit_specs.build_edits
    monkeypatch.setattr(
        "interact.study.interventions.edit_specs.build_edits",
        lambda *arguments: recorded_edits.extend(build_edits(*arguments)) or recorded_edits[-1:],
    )
    cyclic_study.ablate("AB", components="L0.H1", at="B", control=True)
    real, control = (edit.values.unflatten(1, (4, -1)).norm(dim=2) for edit in recorded_edits[-2:])
    torch.testing.assert_close(control, real)


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")
def test_backends_and_memory_budgets_agree_on_incomplete_mixed_width_design(model):
    factors = {"A": ["Monday", "Friday to Sunday", "May"], "B": ["May", "June is", "Sunday"], "C": DAYS}
    options = {"answer": lambda A: f"{A} is", "where": lambda A, B: A != B, "space": True}
    design = Design("from {A} to {B} is from {C} to", factors, **options)

    def run_experiments(**limits):
        study = Study(model, design, mixed_widths=True, whole_answers=True, progress=False, **limits)
        edit_frames = [study.ablate("AB", 0, at="all"), study.patch("A", components="L1.H1", at=["B", -3])]
        return [
            frame.filter(regex="at$|log_prob|fraction") for frame in (*edit_frames, study.geometry(layers=2, at="all"))
        ]

    with model.blocks[1].register_forward_hook(lambda *_: None):
        expected = run_experiments()
    for limits in ({}, {"memory_gb": 4e-4}):
        for actual_frame, expected_frame in zip(run_experiments(**limits), expected, strict=True):
            pd.testing.assert_frame_equal(actual_frame, expected_frame, atol=2e-4)


def test_cache_keys_distinguish_positions_and_components(any_model, tmp_path, forbid_forward):
    def run_ablations():
        study = Study(any_model, create_cyclic_design(), store=tmp_path, progress=False)
        locations = [{"layers": 0}, {"layers": 0, "at": "B"}, {"components": "L0.H0"}, {"components": "L0.H1"}]
        return [study.ablate("AB", **location).log_prob.item() for location in locations]

    first_results = run_ablations()
    assert len(set(first_results)) == 4
    forbid_forward()
    assert run_ablations() == first_results
    assert interact.Store(tmp_path).table("ablate").log_prob.item() == first_results[0]


# Patching


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="TransformerLens 3 has both classes and the patching functions")
@torch.no_grad()
def test_patch_equals_transformer_lens(model, get_checkpoint):
    from transformer_lens import patching

    hooked = interact.load_model(get_checkpoint("llama"), backend="hooked", device="cpu")
    factors = {"A": DAYS, "B": ["May", "June"]}
    design = Design(" from {A} to {B} is", factors, answer="A", foil="B", space=True)
    tokens = naive.tokenize_prompts(hooked, design)
    clean = tokens.view(3, 2, -1).roll(-1, 0).flatten(0, 1)
    clean_logits, cache = hooked.run_with_cache(clean)

    def compute_logit_diff(logits):
        return (logits[:, -1].gather(1, clean[:, [2]]) - logits[:, -1].gather(1, clean[:, [4]])).mean()

    arguments = (hooked, tokens, cache, compute_logit_diff)
    study = Study(model, design, progress=False)
    for actual, expected in [
        (study.patch("A", [0, 1], at="all"), patching.get_act_patch_resid_pre(*arguments)[1:, 2:]),
        (study.patch("A", components="mlps", at="all"), patching.get_act_patch_mlp_out(*arguments)[:, 2:]),
        (
            study.patch("A", components="heads", at="all").query("at == '-1'"),
            patching.get_act_patch_attn_head_out_by_pos(*arguments)[:, -1],
        ),
    ]:
        np.testing.assert_allclose(actual.logit_diff, expected.flatten(), atol=2e-4)
        np.testing.assert_allclose(actual.baseline_logit_diff, compute_logit_diff(hooked(tokens)), atol=2e-4)
        np.testing.assert_allclose(actual.partner_logit_diff, compute_logit_diff(clean_logits), atol=2e-4)


def test_patch_of_differing_token_recovers_full_effect_and_skips_missing_partners(any_model):
    design = create_cyclic_design(where=lambda A, B: (DAYS[0], DAYS[1]) != (A, B), order=2)
    unedited = dict(
        zip((tuple(cell.values()) for cell in design.cells), naive.compute_logits(any_model, design), strict=True)
    )

    def compute_similarity(logits, A, B, C):
        return -(logits - torch.stack([unedited[cell] for cell in zip(A, B, C, strict=True)])).norm(dim=1)

    study = Study(any_model, design, metrics={"similarity": compute_similarity}, progress=False)
    frame = study.patch("B", components="embedding", at=["A", "B"], score="similarity", coincident=True)
    assert frame.recovered.tolist() == pytest.approx([0, 1], abs=1e-3)
    assert frame.n.tolist() == [21, 21]


def test_patch_passes_partner_values_to_user_metric(any_model):
    def compute_answer_log_prob(logits, answer):
        tokens = [any_model.tokenizer.encode(f" {text}", add_special_tokens=False)[0] for text in answer]
        return logits.log_softmax(-1)[range(len(tokens)), tokens]

    study = Study(any_model, create_cyclic_design(), metrics={"custom": compute_answer_log_prob}, progress=False)
    by_metric, by_log_prob = (
        study.patch("A", 0, at="B", score=score, **ALL_PROMPTS) for score in ("custom", "log_prob")
    )
    for prefix in ("", "baseline_", "partner_"):
        np.testing.assert_allclose(by_metric[f"{prefix}custom"], by_log_prob[f"{prefix}log_prob"], atol=1e-4)
