import numpy as np
import pytest
import torch
from scipy import integrate, stats

from bpd_models.backend import NUMPY, map_arrays, torch_ops
from bpd_models.likelihoods.families import GAUSSIAN, LAPLACE
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.priors import Binned

FAMILIES = [(GAUSSIAN, stats.norm), (LAPLACE, stats.laplace)]
EDGES = np.array([-3.0, -1.0, -0.2, 0.0, 0.5, 4.0])
LOG_DENSITY = np.log([0.05, 0.3, 2.0, 0.1, 0.06])
PRIOR = Binned(EDGES, LOG_DENSITY)


def quad(function, high=EDGES[-1]):
    return integrate.quad(function, EDGES[0], high, points=EDGES[high > EDGES], limit=200)[0]


@pytest.mark.parametrize(("family", "reference"), FAMILIES)
@pytest.mark.parametrize(("low", "high"), [(-1, 2), (3, 3.5), (-31, -30), (0.2, 0.2001), (0, 25)])
def test_a_family_matches_quadrature(family, reference, low, high):
    z = np.linspace(low, high, 200_001)
    density = np.exp(reference.logpdf(z))
    mass = np.trapezoid(density, z)
    low, high = np.float64(low), np.float64(high)
    assert family.log_mass(NUMPY, low, high) == pytest.approx(np.log(mass), abs=1e-6)
    fall = reference.logpdf(0) - reference.logpdf(high)
    assert family.distance(fall) == pytest.approx(abs(high))


@pytest.mark.parametrize(("family", "reference"), FAMILIES)
@pytest.mark.parametrize(("loc", "scale"), [(0.1, 0.7), (2.0, 0.05), (6.0, 0.5), (0.0, 50.0)])
def test_cells_match_quadrature(family, reference, loc, scale):
    def joint(y):
        return reference.pdf(y, loc, scale) * np.exp(LOG_DENSITY[np.digitize(y, EDGES[1:-1])])

    total = quad(joint)
    mean = quad(lambda y: y * joint(y)) / total
    variance = quad(lambda y: (y - mean) ** 2 * joint(y)) / total
    cells = Shifted(NUMPY, np.array([loc]), np.array([scale]), PRIOR, family=family)
    at = np.array([mean])
    assert cells.log_prob(at) == pytest.approx(np.log(joint(at) / total), abs=1e-4)
    assert cells.marginals[0].cdf(at) == pytest.approx(quad(joint, mean) / total, abs=2e-3)
    assert cells.moments()[0] == pytest.approx(mean, abs=2e-3 * variance**0.5)
    assert cells.moments()[1] == pytest.approx(variance, rel=0.01)
    assert cells.log_prob(np.array([4.1])) == -np.inf


def test_samples_follow_the_cdf():
    cells = Shifted(NUMPY, np.full(4000, 0.3), np.ones(1), PRIOR).on_cells
    assert stats.kstest(cells.cdf(cells.sample(np.random.default_rng(0))), "uniform").pvalue > 0.01


@pytest.mark.parametrize("family", [GAUSSIAN, LAPLACE])
def test_gradient_is_right_on_an_edge_and_with_huge_cells(family):
    prior = Binned([-1e12, *EDGES, 1e6, 1e12], [-60, *LOG_DENSITY, -50, -1e6])
    moved = map_arrays(torch.as_tensor, prior)
    loc = torch.tensor([0.0, 0.3, 20.0], dtype=torch.float64, requires_grad=True)
    scale = torch.tensor([0.4], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda m, s: moved.log_normaliser(torch_ops(), m, s, family), (loc, scale)
    )
