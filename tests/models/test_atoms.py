"""Labels that have a probability of their own: finding them, and predicting them exactly."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bpd_models.backend import NUMPY, map_arrays, torch_ops
from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.cells import CellEvidence, Cells
from bpd_models.likelihoods.families import LAPLACE
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.predictive import Predictive
from bpd_models.priors import Binned, Empirical, GaussianMixture, Independent

RNG = np.random.default_rng(0)
N = 600
LABELS = {
    "yes/no": 1.0 * (RNG.random(N) < 0.1),
    "tenths": RNG.binomial(7, 0.6, N) / 10,
    "counts": 1.0 * RNG.poisson(2, N),
    "wide counts": 1.0 * RNG.negative_binomial(1, 0.02, N),
    "prices or zero": RNG.lognormal(7, 0.6, N).round() * (RNG.random(N) < 0.7),
    "zero and a cap": np.clip(RNG.normal(1.5, 1.5, N), 0, np.pi),
}
PRIORS = {
    f"{kind.__name__} of {name}": (kind.fit(y), y)
    for name, y in LABELS.items()
    for kind in (Binned, GaussianMixture)
}
fitted = pytest.mark.parametrize(("prior", "y"), PRIORS.values(), ids=PRIORS)
learned = pytest.mark.parametrize("kind", [Binned, GaussianMixture, Empirical])


def enumerated(prior):
    """Every atom and a fine grid between them, with the probabilities that `log_prob` gives."""
    low, high = prior.quantile([1e-12, 1 - 1e-12])
    if prior.atoms.is_discrete:
        values = np.arange(low, high + 1) if prior.atoms.rest else prior.atoms.points
        return values, np.exp(prior.log_prob(values))
    cuts = np.union1d(np.linspace(low, high, 20_001), prior.to_binned().edges.clip(low, high))
    values = np.r_[prior.atoms.points, (cuts[1:] + cuts[:-1]) / 2]
    mass = np.exp(prior.log_prob(values)) * np.r_[prior.atoms.masses > 0, np.diff(cuts)]
    return np.sort(values), mass[np.argsort(values)]


def predictive(prior, y, loc, scale, **options):
    """Two posterior draws of normal evidence times the prior, in standardised units."""
    units = LabelSummary.fit(y)
    moved = prior.standardised(units.shift, units.scale)
    z, sd = (
        units.standardise(loc + np.array([[-0.5], [0.5]]) * scale),
        np.array(scale / units.scale),
    )

    def block(rows):
        return Shifted(NUMPY, z[:, rows], sd, moved, **options)

    return Predictive(block, pd.RangeIndex(len(loc)), units.shift, units.scale)


@fitted
def test_masses_cdf_quantiles_and_moments_agree(prior, y):
    values, mass = enumerated(prior)
    assert mass.sum() == pytest.approx(1, abs=1e-5)
    assert prior.mean == pytest.approx(mass @ values, rel=1e-3)
    assert prior.std == pytest.approx(np.sqrt(mass @ (values - prior.mean) ** 2), rel=2e-3)
    atom = prior.is_atom(values)
    np.testing.assert_allclose(prior.cdf(values[atom]), np.cumsum(mass)[atom], atol=1e-5)
    levels = RNG.random(200)
    found = prior.quantile(levels)
    assert np.all(prior.cdf(found) >= levels - 1e-9)
    assert np.all(prior.cdf(found - 1e-4) < levels)


@fitted
def test_the_commonest_label_has_its_share(prior, y):
    value, count = stats.mode(y)
    share = count / N
    assert prior.is_atom(value)
    assert np.exp(prior.log_prob(value)) == pytest.approx(share, abs=3 * np.sqrt(share / N))


@pytest.mark.parametrize("y", LABELS.values(), ids=LABELS)
def test_the_moments_of_cells_are_sums(y):
    prior, cuts = Binned.fit(y), np.quantile(y, [0.2, 0.7])
    (values, mass), cells = enumerated(prior), Cells(prior, cuts)
    inside = np.searchsorted(cuts, values) == np.arange(3)[:, None]
    means, variances = cells.moments
    found = cells.mass * np.array([np.ones(3), means, variances + means**2])
    expected = [inside @ (mass * values**power) for power in range(3)]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)


@fitted
@pytest.mark.parametrize("width", [0.02, 0.7])
def test_a_predictive_is_normalised_and_consistent_in_the_labels_units(prior, y, width):
    values, measure = enumerated(prior)
    measure = measure / np.exp(prior.log_prob(values))
    loc, scale = np.quantile(y, 0.4) + 0.01, width * y.std()
    near = np.abs(values - loc) < 9 * scale + prior.atoms.spacing
    values, measure = values[near], measure[near]
    one, every = (predictive(prior, y, np.full(n, loc), scale) for n in (1, len(values)))
    mass = np.exp(every.log_prob(values)) * measure
    mean = mass @ values
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert one.mean()[0] == pytest.approx(mean, abs=0.01 * scale)
    assert one.std()[0] == pytest.approx(np.sqrt(mass @ (values - mean) ** 2), abs=0.01 * scale)
    levels = np.array([0.03, 0.5, 0.9])
    expected = values[np.searchsorted(np.cumsum(mass), levels)]
    found = one.quantile(levels)[:, 0]
    # A level within the quadrature's error of a step's edge may land on either side of it.
    is_close = np.abs(np.cumsum(mass) - levels[:, None]).min(axis=1) < 1e-3
    allowed = 2e-3 * scale + prior.atoms.spacing * is_close
    assert np.all(np.abs(found - expected) <= allowed + 1e-3)
    atom = prior.is_atom(expected)
    assert set(found[atom]) <= set(values[prior.is_atom(values)])
    np.testing.assert_allclose(every.mass(values), mass * prior.is_atom(values), atol=2e-3)


@fitted
def test_samples_are_exact_atoms_and_their_pits_are_uniform(prior, y):
    dist = predictive(prior, y, y, 0.5 * y.std())
    drawn = dist.sample(1, random_state=0)[0]
    if prior.atoms.is_discrete:
        assert np.array_equal(drawn, drawn.round(1))
    else:
        assert {0.0, np.pi} <= set(drawn)
    # The rows of one sample share a draw, so each half of the rows takes another one.
    drawn = dist.sample(2, random_state=0)[np.arange(N) % 2, np.arange(N)]
    assert stats.kstest(dist.pit(drawn, random_state=1), "uniform").pvalue > 1e-3


@pytest.mark.parametrize(("family", "density"), [(None, stats.norm), (LAPLACE, stats.laplace)])
def test_listed_atoms_are_weighed_by_the_evidence_at_them(family, density):
    prior, _ = PRIORS["Binned of counts"]
    points, options = prior.atoms.points, {} if family is None else {"family": family}
    expected = prior.atoms.masses * density.pdf(points, 2.3, 0.4)
    found = Shifted(NUMPY, np.full(len(points), 2.3), np.array(0.4), prior, **options)
    np.testing.assert_allclose(np.exp(found.log_prob(points)), expected / expected.sum())


@fitted
def test_torch_gives_the_same_likelihood_with_exact_gradients(prior, y):
    import torch

    prior, z = prior.standardised(y.mean(), y.std()), (np.unique(y)[:4] - y.mean()) / y.std()
    moved, ops = map_arrays(torch.as_tensor, prior), torch_ops()
    inputs = [torch.tensor(v, requires_grad=True) for v in (z + 0.2, np.array([0.6]))]

    def log_prob(loc, scale):
        return Shifted(ops, loc, scale, moved).log_prob(torch.tensor(z))

    expected = Shifted(NUMPY, z + 0.2, np.array([0.6]), prior).log_prob(z)
    np.testing.assert_allclose(log_prob(*inputs).detach(), expected)
    assert torch.autograd.gradcheck(log_prob, inputs)
    assert torch.autograd.gradgradcheck(log_prob, inputs)


@pytest.mark.parametrize("name", ["counts", "prices or zero", "zero and a cap"])
def test_step_evidence_with_each_rows_own_cuts_is_the_sum_over_labels(name):
    y, rng = LABELS[name], np.random.default_rng(1)
    prior = Binned.fit(y)
    values, mass = enumerated(prior)
    cuts = np.sort([[*np.quantile(y, [0.1, 0.5, 0.5]), 1.9, 1e9], [-5, -4, 0, 0.3, y.max()]])
    log_evidence = rng.normal(0, 2, (3, 2, 6))
    moved = prior.standardised(0.7, 3.0)
    dist = Predictive(
        lambda rows: CellEvidence.of(Cells(moved, (cuts[rows] - 0.7) / 3.0), log_evidence[:, rows]),
        pd.RangeIndex(2),
        0.7,
        3.0,
    )
    cell = np.sum(cuts[:, None] < values[:, None], axis=-1)
    joint = np.exp(log_evidence[:, [[0], [1]], cell]) * mass
    joint = np.mean(joint / joint.sum(axis=-1, keepdims=True), axis=0)
    np.testing.assert_allclose(dist.mean(), joint @ values, rtol=2e-3)
    np.testing.assert_allclose(dist.std() ** 2 + dist.mean() ** 2, joint @ values**2, rtol=2e-3)
    np.testing.assert_allclose(dist.cdf(2.0), joint @ (values <= 2), atol=1e-3)
    np.testing.assert_allclose(np.exp(dist.log_prob(0.0)), joint[:, 0], rtol=2e-3)
    for q in (0.05, 0.6, 0.95):
        expected = values[np.argmax(np.cumsum(joint, axis=1) >= q, axis=1)]
        np.testing.assert_allclose(dist.quantile(q), expected, atol=2e-3)


def test_evidence_on_shared_cells_pickles_and_gives_a_probability():
    prior = Binned.fit(LABELS["yes/no"])
    dist = pickle.loads(pickle.dumps(Predictive.from_cells(prior, [0.5], np.log([[1.0, 9.0]]))))
    assert dist.mean()[0] == pytest.approx(9 * prior.mean / (1 + 8 * prior.mean))


def test_each_coordinate_of_a_vector_has_its_own_atoms():
    y = np.column_stack([LABELS["counts"], RNG.normal(size=N), LABELS["zero and a cap"]])
    prior, units = Independent.fit(y), LabelSummary.fit(y)
    moved, z = prior.standardised(units.shift, units.scale), units.standardise(y[None, :40])
    joint = Predictive(
        lambda rows: Shifted(NUMPY, z[:, rows] + [[[-0.25]], [[0.25]]], np.array(0.5), moved),
        pd.RangeIndex(40),
        units.shift,
        units.scale,
    )
    for d, part in enumerate(prior.marginals):
        alone = predictive(part, y[:, d], y[:40, d], 0.5 * units.scale[d])
        np.testing.assert_allclose(joint.median()[:, d], alone.median(), atol=1e-6)
        np.testing.assert_allclose(joint.mass(y[:40])[:, d], alone.mass(y[:40, d]), atol=1e-9)


@fitted
@pytest.mark.parametrize("n_cells", [3, 40])
def test_cells_have_mass_and_an_atom_among_amounts_is_alone(prior, y, n_cells):
    prior = prior.to_binned()
    edges = prior.cell_edges(n_cells)
    mass = np.diff(prior.cdf(edges[1:-1]), prepend=0, append=1)
    assert np.all(np.diff(edges) > 0)
    assert mass.min() > 0
    assert 2 <= len(mass) <= n_cells + 2 * len(prior.atoms.values) * bool(prior.atoms.rest)
    if np.mean(y == 0) > 0.15 and prior.atoms.rest:
        assert mass[0] == pytest.approx(np.exp(prior.log_prob(0.0)), rel=1e-3)


@learned
def test_eight_whole_numbers_are_whole_and_other_labels_are_merely_very_unlikely(kind):
    prior = kind.fit([3, 17, 4, 250_000, 9, 81, 12, 40]).to_binned()
    drawn = prior.sample(500, 0)
    assert np.array_equal(drawn, drawn.round())
    assert drawn.min() >= 0
    assert len(prior.edges) < 200
    assert -40 < prior.log_prob(3.5) < prior.log_prob(3.0) - 10


@pytest.mark.parametrize("n", [8, 30, 500])
def test_copies_and_resamples_of_continuous_labels_make_no_atoms(n):
    rng = np.random.default_rng(n)
    for _ in range(10):
        y = rng.normal(size=n)
        for labels in (y, rng.choice(y, n), np.repeat(y, 10), y.round(2)):
            assert Binned.fit(labels).atoms is None
    np.testing.assert_allclose(Binned.fit(np.r_[y, y]).cdf(y), Binned.fit(y).cdf(y))


@learned
@pytest.mark.parametrize("name", ["counts", "zero and a cap"])
def test_whole_weights_are_repeats_and_zero_drops_a_label(kind, name):
    y, weights = np.r_[LABELS[name], 900.5], np.r_[RNG.integers(0, 4, N), 0]
    weighted, repeated = kind.fit(y, weights=weights), kind.fit(np.repeat(y, weights))
    np.testing.assert_array_equal(weighted.log_prob(y), repeated.log_prob(y))


def test_a_heavy_weight_makes_no_atom_and_a_slight_one_no_tail():
    y = np.r_[RNG.normal(size=200), 900.0]
    prior = Binned.fit(y, weights=np.r_[30.5, np.full(199, 0.8), 1e-3])
    assert prior.atoms is None
    assert prior.edges[-1] < 100


@fitted
def test_priors_pickle_without_numpy(prior, y):
    stored = pickle.dumps(prior)
    assert b"numpy" not in stored
    np.testing.assert_array_equal(pickle.loads(stored).log_prob(y), prior.log_prob(y))
