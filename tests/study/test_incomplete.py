"""Incomplete and sampled designs, the "rest" term, and labels as terms."""

import itertools

import naive
import numpy as np
import pytest
import tiny
import torch

import interact
from interact import Design
from interact.anova.energy import compute_energy, compute_total_energy
from interact.anova.fit import Fit
from interact.anova.names import format_term_name

CPU = torch.device("cpu")


def create_integer_design(sizes, **options):
    names = "abcdefghijlm"[: len(sizes)]
    return Design(
        " ".join(f"{{{name}}}" for name in names), dict(zip(names, map(range, sizes), strict=True)), **options
    )


def create_fit(design):
    return Fit(design.cells.compute_group_indices, design.names, design.order, CPU)


def create_incomplete_design(seed, order=None):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(4, 6, 2 + seed % 3).tolist()
    is_present = rng.random(sizes) < 0.85
    is_present.flat[1] = False
    return create_integer_design(sizes, where=lambda *cell: is_present[cell], order=order)


@pytest.mark.parametrize("order", [None, 1])
@pytest.mark.parametrize("seed", range(5))
def test_fit_recovers_synthetic_terms_that_satisfy_hooker_conditions(seed, order):
    design = create_incomplete_design(seed, order)
    levels = design.cells.get_levels()
    true_terms = naive.compute_hooker_terms(levels, np.random.default_rng(seed).normal(size=(design.size, 3)), order)
    true_terms = {axes: term * 3.0 ** (index % 3) for index, (axes, term) in enumerate(true_terms.items())}
    terms = create_fit(design)(torch.from_numpy(sum(true_terms.values())))
    torch.testing.assert_close(sum(terms.values()), terms.activations, atol=1e-12, rtol=0)
    for axes, term in true_terms.items():
        actual = terms[format_term_name(axes, design.names)].expand(design.size, -1).numpy()
        np.testing.assert_allclose(actual, term, atol=1e-5)
        for sub_axes in itertools.combinations(axes, len(axes) - 1) if axes and axes != "rest" else ():
            assert np.abs(np.bincount(design.cells.compute_group_indices(sub_axes), actual[:, 0])).max() < 1e-4


@pytest.mark.parametrize("order", [None, 1, 2])
def test_fit_on_full_grid_equals_marginal_means(order):
    design = create_integer_design([3, 4, 2], order=order)
    phi = torch.randn(*design.shape, 5, generator=torch.Generator().manual_seed(0))
    by_means = interact.decompose(phi, design.names, order)
    fitted = Fit(lambda axes: design.cells.compute_group_indices(axes).ravel(), design.names, order, CPU)(
        phi.flatten(0, 2)
    )
    assert list(fitted) == list(by_means)
    for name, term in by_means.items():
        torch.testing.assert_close(fitted[name].expand(24, 5), term.expand_as(phi).flatten(0, 2), atol=1e-5, rtol=0)
    assert create_integer_design([3, 4, 2], where=lambda a: a > 0).shape == (2, 4, 2)


def test_unidentifiable_terms_are_rejected_by_name(any_model):
    with pytest.raises(ValueError, match="cannot tell the terms a and c apart"):
        create_fit(create_integer_design([4, 3, 2], where=lambda a, c: c == a // 2, order=1))
    study = interact.Study(any_model, create_integer_design([2, 2], where=lambda a, b: a <= b), mixed_widths=True)
    assert study.geometry(layers=0).term.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="cannot tell ab from the terms of fewer"):
        study.geometry("ab")
    with pytest.raises(ValueError, match='ab is part of "rest"'):
        interact.Study(any_model, create_integer_design([2, 2], order=1), mixed_widths=True).geometry("ab")


@pytest.mark.parametrize(
    ("sizes", "count", "where"),
    [([10] * 12, 1000, None), ([3, 4, 5], 57, None), ([6, 6, 7], 126, lambda a, b: a != b), ([2] * 8, 200, None)],
)
def test_sample_is_seeded_balanced_and_without_duplicates(sizes, count, where):
    design = create_integer_design(sizes, sample=count, order=1, where=where)
    levels = design.cells.get_levels()
    assert len(set(design.prompts())) == count
    assert all(np.ptp(np.bincount(factor_levels)) <= 1 for factor_levels in levels)
    assert where is None or where(*levels[:2]).all()
    assert create_integer_design(sizes, sample=count, order=1, where=where).prompts() == design.prompts()
    assert create_integer_design(sizes, sample=count, order=1, where=where, seed=1).prompts() != design.prompts()


def test_sample_has_requested_size_if_balance_is_impossible():
    assert create_integer_design([9, 9], sample=35, order=1, where=lambda a, b: a < b).size == 35
    design = create_integer_design([10] * 4, sample=500, order=1, where=lambda a, b: a < b)
    assert all(np.ptp(np.bincount(factor_levels)) <= 2 for factor_levels in design.cells.get_levels()[2:])


def test_random_label_has_no_held_out_energy(any_model):
    design = tiny.make_design(days=7, replicates=1, sample=200, order=1, space=True)
    random_labels = np.random.default_rng(0).integers(50, size=(7, 7, 7))
    study = interact.Study(any_model, design, progress=False)
    (row,) = study.geometry(
        lambda *days: random_labels[tuple(map(tiny.DAYS.index, days))], 1, coincident=True
    ).itertuples()
    assert row.energy_fraction > 0.2
    assert row.held_out_energy_fraction == pytest.approx(0, abs=0.04)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([10] * 8, {"sample": 20_000, "order": 3}, "more than 10,000 coefficients"),
        ([10] * 8, {"sample": 100}, "Pass order="),
        ([10] * 8, {"sample": 100, "order": 2}, "2,341 degrees of freedom"),
        ([101, 101, 2], {"where": lambda a, b: a != b}, "more than 10,000 coefficients"),
        ([10] * 8, {"order": 2, "where": lambda a: a > 0}, "Add sample="),
        ([3, 3], {"sample": 10, "order": 1}, "from 2 to 9"),
        ([3, 3], {"sample": 5, "order": 1, "where": lambda a, b: a < b}, "Only 3 cells"),
        ([3, 3], {"where": lambda a: a > 9}, "no cells left"),
        ([3, 3], {"where": lambda a: "no"}, "must be True or False"),
    ],
)
def test_design_rejects_invalid_sample_order_and_where(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        create_integer_design(sizes, **options)


def test_held_out_energy_of_absent_term_is_near_zero():
    design = create_integer_design([5] * 5, sample=330, order=2)
    rng = np.random.default_rng(0)
    a, b, c, *_ = design.cells.get_levels()
    signal = rng.normal(size=(5, 400))[a] + rng.normal(size=(5, 5, 400))[b, c]
    noise = rng.normal(size=signal.shape) * (1 + a[:, None] / 2)
    fit = create_fit(design)
    keep = torch.from_numpy(c > 0)
    terms, true_terms = (fit(torch.from_numpy(phi).float()) for phi in (signal + noise, signal))
    total = compute_total_energy(terms, keep).item()
    held_out = fit.compute_held_out_energies(terms, keep)
    assert compute_energy(terms["de"], keep) / total > 0.04
    for name in list(terms)[1:-1]:
        assert held_out[name] / total == pytest.approx(
            compute_energy(true_terms[name], keep).item() / total, abs=0.012
        ), name
    assert held_out["rest"] == pytest.approx(compute_energy(torch.from_numpy(noise), keep).item(), rel=0.03)


@pytest.fixture(scope="module", params=[None, 2])
def incomplete_study(model, request):
    def where(A, B, C):
        return (tiny.DAYS.index(A) + 2 * tiny.DAYS.index(B) + 3 * tiny.DAYS.index(C)) % 7 > 0

    return interact.Study(model, tiny.make_design(where=where, order=request.param), progress=False)


def test_sweeps_and_attribution_on_incomplete_design_match_hooks(incomplete_study):
    model = incomplete_study.model
    design = incomplete_study.design
    phi = naive.read_activations(model, design, 1)
    terms = naive.compute_hooker_terms(design.cells.get_levels(), phi, design.order)
    a, b, c = design.cells.get_levels()
    answers = np.array(tiny.DAYS)[(c + b - a) % 5]
    highest_term = "rest" if design.order else (0, 1, 2)
    options = {"layers": 1, "coincident": True, "per_prompt": True}
    gamma = (b - a) % 5
    centroids = np.stack([terms[0, 1][gamma == code].mean(0) for code in range(5)])
    for frame, edited, expected in [
        (incomplete_study.ablate("AB", **options), phi - terms[0, 1], answers),
        (
            incomplete_study.replace(format_term_name(highest_term, "ABC"), **options),
            terms[()] + terms[highest_term],
            answers,
        ),
        (
            incomplete_study.transplant("AB", donor=incomplete_study, mode="replace", **options),
            terms[()] + terms[0, 1],
            answers,
        ),
        (incomplete_study.edit(lambda phi, terms: phi + terms["A"], **options), phi + terms[0,], answers),
        (
            incomplete_study.steer("AB", deltas=2, **options),
            phi + centroids[(gamma + 2) % 5] - centroids[gamma],
            np.array(tiny.DAYS)[(c + b - a + 2) % 5],
        ),
    ]:
        naive.assert_scores(
            frame[frame.replicate == 0], model, design, [naive.make_overwrite_hook(1, edited, design.shape)], expected
        )

    mlp = naive.read_activations(model, design, 1, name="hook_mlp_out")
    mlp_term = naive.compute_hooker_terms(design.cells.get_levels(), mlp, design.order)[0, 1]
    shares = incomplete_study.attribute("AB", 1).query("replicate == 0").set_index("component").share
    assert shares["L1.MLP"] == pytest.approx((mlp_term * terms[0, 1]).sum() / (terms[0, 1] ** 2).sum(), abs=1e-4)

    geometry_row = incomplete_study.geometry("AB", 1, coincident=True, permutations=5).iloc[0]
    assert geometry_row.energy_fraction == pytest.approx(
        (terms[0, 1] ** 2).sum() / phi.var(0).sum() / len(phi), abs=1e-4
    )
    assert geometry_row.cluster_fraction == pytest.approx(
        centroids[gamma].var(0).sum() / terms[0, 1].var(0).sum(), abs=1e-4
    )
    assert geometry_row.cluster_null == pytest.approx(1 / 4, abs=0.02)
    assert np.isnan(geometry_row.mode_fraction)
    assert geometry_row.held_out_energy_fraction < geometry_row.energy_fraction


def test_other_experiments_on_incomplete_design_run_or_raise_with_cause(incomplete_study):
    frames = [
        incomplete_study.projection(layers=1),
        incomplete_study.norms(layers=1),
        incomplete_study.handoff("AB", 1),
        incomplete_study.relations("AB", 1),
    ]
    frames += [
        incomplete_study.repeatability(layers=1),
        incomplete_study.knockout("AB", 1, 2),
        incomplete_study.ablate(layers=1, control=True),
    ]
    frames += [
        incomplete_study.attribute("AB", 1, by="neuron"),
        incomplete_study.transplant(layers=1, donor=incomplete_study, align=True),
    ]
    assert all(len(frame) for frame in frames)
    with pytest.raises(ValueError, match="some are missing"):
        incomplete_study.steer("AB", 1, method="pointwise")
    with pytest.raises(ValueError, match="other cells of the grid"):
        incomplete_study.transplant("AB", 1, donor=interact.Study(incomplete_study.model, tiny.make_design()))
    with pytest.raises(ValueError, match="cells that this design lacks"):
        incomplete_study.geometry("AB", 1, relation=lambda A, B: A < B, permutations=5)


def test_steer_skips_prompts_whose_target_class_is_empty(any_model):
    study = interact.Study(any_model, tiny.make_design(where=lambda A, B: A != B, replicates=1), progress=False)
    frame = study.steer("AB", 1, deltas=1, by="gamma")
    assert frame.gamma.tolist() == [1, 2, 3]


def test_label_term_is_centred_class_mean(model, tmp_path):
    def weekend(day):
        return day.startswith("S")

    design = Design("from {day} to", {"day": tiny.DAYS}, slots={"long": lambda day: len(day) > 6}, answer="day")
    study = interact.Study(model, design, store=tmp_path, progress=False)
    phi = naive.read_activations(model, design, 1)
    mlp = naive.read_activations(model, design, 1, name="hook_mlp_out")

    def compute_label_term(values, labels):
        return np.stack([values[labels == label].mean(0) for label in labels]) - values.mean(0)

    # The last two functions have the same name, and must get different cache keys.
    for term_argument, name, function in [
        ("long", "long", lambda day: len(day) > 6),
        (weekend, "weekend", weekend),
        (lambda day: day[0], "label", lambda day: day[0]),
        (lambda day: day[1], "label", lambda day: day[1]),
    ]:
        labels = np.array(list(map(function, tiny.DAYS)))
        label_term = compute_label_term(phi, labels)
        frame = study.ablate(term_argument, 1, per_prompt=True)
        assert set(frame.term) == {name}
        naive.assert_scores(
            frame, model, design, [naive.make_overwrite_hook(1, phi - label_term, design.shape)], tiny.DAYS
        )
        shares = study.attribute(term_argument, 1).set_index("component").share
        assert shares["L1.MLP"] == pytest.approx(
            (compute_label_term(mlp, labels) * label_term).sum() / (label_term**2).sum(), abs=1e-4
        )
        assert study.geometry(term_argument, 1).energy_fraction.item() == pytest.approx(
            label_term.var(0).sum() / phi.var(0).sum()
        )
    with pytest.raises(ValueError, match="overlaps with other terms"):
        study.ablate("long+day")


def test_default_terms_support_single_factor_design(any_model):
    design = Design("from {day} to", {"day": tiny.DAYS}, answer="day")
    study = interact.Study(any_model, design, progress=False)
    assert study.ablate(layers=1).term.tolist() == study.geometry(layers=1).term.tolist() == ["day"]
    assert study.replace(layers=1).term.tolist() == ["mean", "day"]
    assert set(study.projection(layers=1).term) == {"whole", "day"}
