import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from bpd_models.backend import NUMPY, torch_ops
from bpd_models.likelihoods.cells import Cells, NearCells, log_cell_integral
from bpd_models.likelihoods.families import GAUSSIAN, LAPLACE, Huber


class HuberReference(stats.rv_continuous):
    total = integrate.quad(lambda z: np.exp(-special.huber(1.2, z)), -40, 40, points=[0])[0]

    def _pdf(self, z):
        return np.exp(-special.huber(1.2, z)) / self.total


FAMILIES = [(GAUSSIAN, stats.norm), (LAPLACE, stats.laplace), (Huber(1.2), HuberReference())]
EDGES = np.array([-3.0, -1.0, -0.2, 0.0, 0.5, 4.0])
LOG_DENSITY = np.log([0.05, 0.3, 2.0, 0.1, 0.06])
WARPED = np.array([-2.0, -1.5, -0.1, 0.3, 0.4, 5.0])


def quad(function, high=EDGES[-1]):
    return integrate.quad(function, EDGES[0], high, points=EDGES[high > EDGES], limit=200)[0]


@pytest.mark.parametrize(("family", "reference"), FAMILIES)
@pytest.mark.parametrize(("low", "high"), [(-1, 2), (3, 3.5), (-31, -30), (0.2, 0.2001), (0, 25)])
def test_truncated_family_matches_quadrature(family, reference, low, high):
    z = np.linspace(low, high, 200_001)
    density = np.exp(reference.logpdf(z))
    mass = np.trapezoid(density, z)
    mean = np.trapezoid(z * density, z) / mass
    variance = np.trapezoid((z - mean) ** 2 * density, z) / mass
    low, high = np.float64(low), np.float64(high)
    assert family.log_mass(NUMPY, low, high) == pytest.approx(np.log(mass), abs=1e-6)
    assert family.truncated_moments(low, high) == pytest.approx((mean, variance), rel=1e-5)
    below = z <= family.truncated_quantile(low, high, 0.3)
    assert np.trapezoid(density[below], z[below]) / mass == pytest.approx(0.3, abs=1e-3)


@pytest.mark.parametrize(("family", "reference"), FAMILIES)
@pytest.mark.parametrize("warped", [None, WARPED])
@pytest.mark.parametrize(("loc", "scale"), [(0.1, 0.7), (2.0, 0.05), (6.0, 0.5), (0.0, 50.0)])
def test_cells_match_quadrature(family, reference, warped, loc, scale):
    def joint(y):
        t = y if warped is None else np.interp(y, EDGES, warped)
        return reference.pdf(t, loc, scale) * np.exp(LOG_DENSITY[np.digitize(y, EDGES[1:-1])])

    total = quad(joint)
    mean = quad(lambda y: y * joint(y)) / total
    variance = quad(lambda y: (y - mean) ** 2 * joint(y)) / total
    cells = Cells(NUMPY, np.array([loc]), np.array([scale]), EDGES, LOG_DENSITY, family, warped)
    at = np.array([mean])
    assert cells.log_prob(at) == pytest.approx(np.log(joint(at) / total), abs=1e-4)
    assert cells.cdf(at) == pytest.approx(quad(joint, mean) / total, abs=1e-4)
    assert np.ravel(cells.moments()) == pytest.approx([mean, variance], rel=1e-3)
    assert cells.log_prob(np.array([4.1])) == -np.inf


@pytest.mark.parametrize("family", [GAUSSIAN, Huber(0.3), Huber(2.5)])
@pytest.mark.parametrize("reach", [3.0, 1e4])
def test_cells_without_logarithms_are_the_same(family, reach):
    rng = np.random.default_rng(0)
    edges, log_density = (
        np.r_[-1e12, -9, EDGES, 4 + 1e-7, 50],
        np.r_[-1e9, -9, LOG_DENSITY, 14, -20],
    )
    loc, scale = rng.uniform(-reach, reach, 200), 10 ** rng.uniform(-3, 1.5, 200)
    near = NearCells(NUMPY, loc, scale, edges, log_density, family).exact()
    cells = Cells(NUMPY, loc, scale, edges, log_density, family)
    assert isinstance(near, NearCells) == (reach < 10)
    y = cells.sample(rng)
    assert near.log_prob(y) == pytest.approx(cells.log_prob(y), abs=1e-5)
    assert near.cdf(y) == pytest.approx(cells.cdf(y), abs=1e-5)
    assert np.array(near.moments()) == pytest.approx(np.array(cells.moments()), 1e-3, 1e-6)


def test_samples_follow_the_cdf():
    cells = Cells(NUMPY, np.full(4000, 0.3), np.ones(1), EDGES, LOG_DENSITY, GAUSSIAN, WARPED)
    assert stats.kstest(cells.cdf(cells.sample(np.random.default_rng(0))), "uniform").pvalue > 0.01


@pytest.mark.parametrize("family", [GAUSSIAN, LAPLACE, Huber(1.2)])
def test_gradient_is_right_on_an_edge_and_with_huge_cells(family):
    edges = torch.tensor([-1e12, *EDGES, 1e6, 1e12], dtype=torch.float64)
    log_density = torch.tensor([-60, *LOG_DENSITY, -50, -1e6], dtype=torch.float64)
    loc = torch.tensor([0.0, 0.3, 20.0], dtype=torch.float64, requires_grad=True)
    scale = torch.tensor([0.4], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda m, s: log_cell_integral(torch_ops(), family, m, s, edges, log_density), (loc, scale)
    )
