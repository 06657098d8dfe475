"""Appendix B's propositions on seeded random grids, and recovery of synthetic signals."""

import itertools

import naive
import numpy as np
import pytest
import scipy.linalg
import tiny
import torch

import interact
from interact.anova import Clusters, align, energy_fractions
from interact.anova.alignment import compute_principal_axes
from interact.design.labels.arithmetic import format_expression, list_distinct_relations
from interact.design.labels.relations import label_by_arithmetic
from interact.study.analysis.relations import enumerate_relations, score_relations
from interact.study.analysis.significance import permute_labels, run_permutation_test, sample_permutations

SEEDS = range(8)
RELATIONS = {"AB": (-1, 1, 0), "BC": (0, -1, 1), "CA": (1, 0, -1), "ABC": (-1, 1, 1)}


def sample_noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def make_random_grid(seed):
    rng = np.random.default_rng(seed)
    factors = "ABCDE"[: 2 + seed % 4]
    return sample_noise(*rng.integers(2, 5, len(factors)), 2, 6, seed=seed) + 50, factors


def make_cyclic_design(n):
    return interact.Design("{A} {B} {C}", dict.fromkeys("ABC", range(n)), cyclic=True)


def build_clusters(design, relation, term, coincident=True):
    codes = design.compute_labels(relation).codes if isinstance(relation, str) else relation
    keep = design.get_keep_mask(coincident)
    return Clusters(torch.tensor(codes)[None], torch.from_numpy(keep), term.shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_terms_sum_exactly_have_zero_means_and_are_orthogonal(seed):
    phi, factors = make_random_grid(seed)
    original = phi.clone()
    terms = interact.decompose(phi, factors)
    axes = range(len(factors))
    assert torch.equal(phi, original)
    assert len(terms) == 2 ** len(factors)
    torch.testing.assert_close(sum(terms.values()), phi)
    for name, term in terms.items():
        term_axes = [axis for axis in axes if factors[axis] in name]
        np.testing.assert_allclose(term, naive.compute_term(phi.numpy(), term_axes, len(factors)), atol=1e-10)
        assert all(term.mean(axis).abs().max() < 1e-10 for axis in term_axes)
    for first, second in itertools.combinations(terms.values(), 2):
        assert (first * second).expand_as(phi).mean(tuple(axes)).abs().max() < 1e-9


@pytest.mark.parametrize("seed", SEEDS)
def test_energies_sum_to_one_at_every_layer(seed):
    phi, factors = make_random_grid(seed)
    fractions = energy_fractions(interact.decompose(phi, factors), torch.ones(phi.shape[:-2], dtype=torch.bool))
    torch.testing.assert_close(sum(fractions.values()), torch.ones(2, dtype=torch.float64))


def compute_fourier_fraction(term, coefficients, n):
    power = np.abs(np.fft.fftn(term, axes=(0, 1, 2))) ** 2
    return sum(power[tuple(k * c % n for c in coefficients)].sum() for k in range(n)) / power.sum()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", RELATIONS)
def test_fractions_and_centroids_match_their_definitions(seed, name):
    n = 4 + seed
    design = make_cyclic_design(n)
    phi = sample_noise(n, n, n, 5, seed=seed)
    term = interact.decompose(phi, "ABC")[name]
    codes = label_by_arithmetic(RELATIONS[name], design.cells).codes
    full = build_clusters(design, codes, term).fractions(term)
    assert full.mode.item() == pytest.approx(full.cluster.item())
    assert full.mode.item() == pytest.approx(compute_fourier_fraction(term.numpy(), RELATIONS[name], n))
    conditional = torch.stack([phi[codes == code].mean(0) for code in range(n)]) - phi.mean((0, 1, 2))
    torch.testing.assert_close(build_clusters(design, codes, term).centroids(term)[0], conditional)

    keep = design.get_keep_mask(False)
    masked = build_clusters(design, codes, term, coincident=False).fractions(term)
    term_mask = keep.any(tuple(axis for axis in range(3) if term.shape[axis] == 1), keepdims=True)
    assert masked.mode.item() == pytest.approx(
        compute_fourier_fraction(term.numpy() * term_mask[..., None], RELATIONS[name], n)
    )
    kept_vectors = term.expand_as(phi)[keep].numpy()
    labels = codes[keep]
    fitted = np.stack([kept_vectors[labels == label].mean(0) for label in labels])
    assert masked.cluster.item() == pytest.approx(fitted.var(0).sum() / kept_vectors.var(0).sum())


@pytest.mark.parametrize("coincident", [True, False])
@pytest.mark.parametrize("name", ["AB", "ABC"])
def test_chance_matches_fractions_of_white_noise(name, coincident):
    design = make_cyclic_design(7)
    term = interact.decompose(sample_noise(7, 7, 7, 4000), "ABC")[name]
    clusters = build_clusters(design, label_by_arithmetic(RELATIONS[name], design.cells).codes, term, coincident)
    assert clusters.chance().mode.item() == pytest.approx(clusters.fractions(term).mode.item(), rel=0.03)
    assert clusters.chance().cluster.item() == pytest.approx(clusters.fractions(term).cluster.item(), rel=0.03)
    if coincident:
        assert clusters.chance().mode.item() == pytest.approx(1 / 6 ** (len(name) - 1), rel=1e-5)


def make_coincidence_signal(design, scale):
    is_coincident = torch.from_numpy(design.cells.find_coincident())
    return sample_noise(*design.shape, 200) * scale + is_coincident[..., None] * sample_noise(200, seed=1)


def test_repeated_tokens_inflate_mode_fraction_but_not_cluster_fraction():
    design = make_cyclic_design(7)
    pure, noisy = (interact.decompose(make_coincidence_signal(design, scale), "ABC")["ABC"] for scale in (0, 0.1))
    clusters = build_clusters(design, "C + B - A", pure, coincident=False)
    assert clusters.fractions(pure).mode.item() == pytest.approx(0.61, abs=0.005)
    assert clusters.fractions(pure).cluster.item() == 0
    assert clusters.fractions(noisy).cluster.item() == pytest.approx(clusters.chance().cluster.item(), abs=0.01)


def test_terms_accepts_any_factor_order_and_sums():
    terms = interact.decompose(sample_noise(2, 3, 4, 5).bfloat16(), "ABC")
    assert terms["CA"] is terms["AC"] and terms["CA"].shape == (2, 1, 4, 5) and terms["CA"].dtype == torch.float32
    assert torch.equal(terms["A + B"], terms["A"] + terms["B"])
    assert interact.decompose(sample_noise(2, 3, 4), ["subject", "verb"])["verb:subject"].shape == (2, 3, 4)
    with pytest.raises(KeyError, match="Unknown term 'AD'"):
        terms["AD"]


def score_candidates(design, phi, axes, keep):
    candidates = enumerate_relations(design.cells, axes)
    term = interact.decompose(phi, design.names)["".join(design.names[axis] for axis in axes)]
    columns = score_relations(design.cells, term, candidates, keep, Clusters.chance).numpy().T
    names = ["cluster_fraction", "cluster_null", *(f"frequency_{k}" for k in range(1, len(columns) - 1))]
    relation_names = np.array([format_expression(candidate, design.names) for candidate in candidates])
    return dict(zip(names, columns, strict=True)) | {"relation": relation_names}


def search_relations(design, phi, axes):
    scores = score_candidates(design, phi, axes, torch.from_numpy(design.get_keep_mask()))
    return {name: values[np.argsort(-scores["cluster_fraction"], kind="stable")] for name, values in scores.items()}


@pytest.mark.parametrize(
    ("n", "relation", "axes"),
    [
        (7, "A + 2B", (0, 1)),
        (7, "C + B - A", (0, 1, 2)),
        (12, "B - A", (0, 1)),
        (12, "A + 2B", (0, 1)),
        (7, "A + B + 2C", (0, 1, 2)),
    ],
)
def test_relation_search_recovers_synthetic_relation_and_frequency(n, relation, axes):
    design = make_cyclic_design(n)
    code = sample_noise(n, 64, seed=2)[torch.tensor(design.compute_labels(relation).codes)]
    angle = torch.tensor(design.compute_labels(relation).codes)[..., None] * 2 * 2 * np.pi / n + sample_noise(
        64, seed=3
    )
    scores = search_relations(design, 0.3 * code + angle.cos() + 0.1 * sample_noise(n, n, n, 64), axes)
    assert scores["relation"][0] == relation
    assert scores["cluster_fraction"][0] > 0.9
    assert scores["frequency_2"][0] > 0.7


def test_relation_search_includes_coefficients_with_common_divisor():
    design = interact.Design("{A} {B} {C} {D} {E}", dict.fromkeys("ABCDE", range(12)), cyclic=True)
    phi = sample_noise(12, 2)[torch.tensor(design.compute_labels("3B - 3A").codes[:, :, :1, :1, :1])].expand(
        *design.shape, 2
    )
    scores = score_candidates(design, phi, (0, 1), torch.ones(design.shape, dtype=torch.bool))
    index = scores["relation"].tolist().index("3B - 3A")
    assert scores["cluster_fraction"][index] == pytest.approx(1)
    assert scores["frequency_1"][index] + scores["frequency_2"][index] == pytest.approx(1)


def test_relation_search_scores_repeated_tokens_at_chance():
    scores = search_relations(make_cyclic_design(7), make_coincidence_signal(make_cyclic_design(7), 0.1), (0, 1, 2))
    np.testing.assert_allclose(scores["cluster_fraction"], scores["cluster_null"], atol=0.01)


@pytest.mark.parametrize("n", [6, 7, 12])
def test_each_partition_is_listed_once(n):
    def compute_partition(a, b):
        codes = (np.arange(n)[:, None] * a + np.arange(n) * b).ravel() % n
        return (codes[:, None] == codes).tobytes()

    partitions = [compute_partition(*relation) for relation in list_distinct_relations(2, n)]
    assert len(partitions) == len(set(partitions))
    assert set(partitions) == set(itertools.starmap(compute_partition, itertools.product(range(1, n), repeat=2)))


@pytest.mark.parametrize("name", ["AB", "ABC"])
def test_permutation_test_has_nominal_false_positive_rate(name):
    design = tiny.make_design(days=7)
    p_values = []
    labels = label_by_arithmetic(RELATIONS[name], design.cells)
    keep = torch.from_numpy(design.get_keep_mask())
    for seed in range(20):
        term = interact.decompose(sample_noise(7, 7, 7, 50, 4, seed=seed), "ABC")[name]
        permuted_labels = permute_labels(labels, design.cells, sample_permutations(design, 99, seed))
        fractions = Clusters(permuted_labels, keep, term.shape).fractions(term)
        results = [run_permutation_test("x", values) for values in (fractions.mode, fractions.cluster)]
        p_values += zip(*(result["x_p"] for result in results), strict=True)
    for level in (0.05, 0.2):
        np.testing.assert_allclose(
            (np.array(p_values) <= level).mean(0), level, atol=3 * (level * (1 - level) / 1000) ** 0.5
        )


def test_permutations_preserve_coincident_cells():
    design = interact.Design("{a} {b}", {"a": ["x", "y", "z"], "b": ["z", "x", "y"]})
    equality_labels = design.compute_labels(lambda a, b: a == b)
    assert (
        permute_labels(equality_labels, design.cells, sample_permutations(design, 20, 0)).numpy()
        == equality_labels.codes
    ).all()


def test_align_recovers_synthetic_rotation():
    rotation = torch.linalg.qr(sample_noise(96, 96, seed=1)).Q.float()
    host = (sample_noise(300, 6, seed=2) @ sample_noise(6, 96, seed=3)).float()
    alignment = align(host[:200] @ rotation, host[:200], rank=6)
    torch.testing.assert_close(alignment(host[200:] @ rotation), host[200:], atol=1e-3, rtol=0)
    assert alignment.down_projection.shape == (96, 6) and alignment.up_projection.shape == (6, 96)


@pytest.mark.parametrize("size", [20, 120])
def test_align_matches_scipy_procrustes(size):
    donor, host = (sample_noise(150, size, seed=seed).float() * torch.linspace(1, 0, size) ** 4 for seed in (0, 1))
    source, target = (scipy.linalg.svd(rows.double().numpy())[2][:4].T for rows in (donor, host))
    rotation, _ = scipy.linalg.orthogonal_procrustes(donor.numpy() @ source, host.numpy() @ target)
    np.testing.assert_allclose(align(donor, host, 4)(donor), donor.numpy() @ source @ rotation @ target.T, atol=2e-3)
    np.testing.assert_allclose(np.abs(compute_principal_axes(donor, 4).numpy().T @ source), np.eye(4), atol=1e-3)
