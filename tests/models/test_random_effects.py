import numpy as np
import pytest
from scipy import sparse

from bpd_models.random_effects import RandomEffects


@pytest.fixture(scope="module")
def problem():
    """A category that matters, in which rows mix levels, and one that is noise."""
    rng = np.random.default_rng(0)
    mixed = np.eye(80)[rng.integers(80, size=(600, 3))].mean(axis=1)
    idle = np.eye(200)[rng.integers(200, size=600)]
    x, precision = rng.normal(2.0, 1.0, (600, 4)), rng.uniform(0.5, 2.0, 600)
    y = x[:, 0] + mixed @ rng.normal(size=80) + 0.2 * rng.normal(size=600) / np.sqrt(precision)
    return x, (sparse.csr_array(mixed), sparse.csr_array(idle)), y, precision, np.arange(600) % 5


def test_every_fold_is_the_dense_posterior_mean_without_it(problem):
    x, shares, y, precision, fold = problem
    fit, held_out = RandomEffects.fit(*problem)
    assert fit.noise == pytest.approx(0.2, rel=0.15)
    assert np.abs(fit.effects[80:]).max() < 0.05 * fit.effects[:80].std()

    # The chosen penalties follow from the conditional variances.
    used, levels = fit.variances > 0, sparse.hstack(shares).toarray()
    centred = x - np.average(x, axis=0, weights=precision)
    of_weights = fit.noise**2 * np.linalg.inv(fit.root @ fit.root.T)
    of_weights -= centred.T * precision @ centred
    of_effects = 1 / fit.variances[used] - precision @ levels[:, used] ** 2
    penalty = np.diag(np.r_[0.0, of_weights.diagonal(), of_effects])
    design = np.column_stack([np.ones(600), x, levels[:, used]])

    def dense(seen):
        weighted = design.T * precision * seen
        return design @ np.linalg.solve(weighted @ design + penalty, weighted @ y)

    fitted = fit.intercept + x @ fit.weights + levels @ fit.effects
    assert fitted == pytest.approx(dense(1.0), abs=5e-3)
    for k in range(5):
        assert held_out.estimates[fold == k] == pytest.approx(dense(fold != k)[fold == k], abs=5e-3)


def test_levels_that_no_other_fold_has_are_of_no_use(problem):
    x, _, y, precision, fold = problem
    level = np.arange(600) % 100
    y = y + np.random.default_rng(1).normal(0, 3, 100)[level]
    shares = (sparse.csr_array(np.eye(100)[level]),)
    _, across = RandomEffects.fit(x, shares, y, precision, np.arange(600) // 100)
    assert np.std(y - across.estimates) < 0.4 * y.std()
    apart = RandomEffects.fit(x, shares, y, precision, fold)
    assert apart is None or np.std(y - apart[1].estimates) > 0.9 * y.std()
