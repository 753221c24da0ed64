"""One table of distributions, through the same checks in NumPyro and in Pyro.

The references are SciPy's densities times the NumPy prior, summed on a fine grid.
"""

from dataclasses import dataclass
from functools import cache, cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions
import pyro.distributions
import pytest
import torch
from scipy import stats

import bpd_prob as bp
from bpd_inference.jax_runtime import _xla_knows
from bpd_models.backend import NUMPY, numpyro_backend, pyro_backend, torch_device
from bpd_models.likelihoods.families import StudentFamily
from bpd_prob.priors import Binned, Categorical, Empirical, GaussianMixture, Independent, Uniform

QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
QUICK = {name: value for name, value in QUICK.items() if _xla_knows(name, value)}


class NumPyro:
    dist, ours = numpyro.distributions, bp.numpyro

    @staticmethod
    def call(function, *arrays, dtype="float64"):
        with jax.enable_x64(dtype == "float64"):
            arrays = [jnp.asarray(np.array(a, dtype)) for a in arrays]
            compiled = jax.jit(function).lower(*arrays).compile(QUICK)
            return jax.tree.map(np.asarray, compiled(*arrays))

    @staticmethod
    def sample(distribution, *shape):
        return distribution.sample(jax.random.key(0), shape)

    grad = staticmethod(jax.grad)


class Pyro:
    dist, ours = pyro.distributions, bp.pyro

    @staticmethod
    def call(function, *arrays, dtype="float64"):
        results = function(*(torch.tensor(np.array(a, dtype)) for a in arrays))
        return jax.tree.map(lambda tensor: tensor.detach().numpy(), results)

    @staticmethod
    def sample(distribution, *shape):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return distribution.sample(shape)

    grad = staticmethod(torch.func.grad)


LIBRARIES = NumPyro, Pyro
each_library = pytest.mark.parametrize("library", LIBRARIES, ids=lambda each: each.__name__)


@cache
def prior_named(name):
    rng = np.random.default_rng(0)
    skewed = rng.exponential(size=500)
    return {
        "binned": lambda: Binned.fit(skewed),
        "zeros": lambda: Binned.fit(skewed * (rng.random(500) < 0.4)),
        "counts": lambda: Binned.fit(rng.binomial(6, 0.3, 500)),
        "lattice": lambda: Binned.fit(np.round(60 * skewed) / 10),
        "mixture": lambda: GaussianMixture([0.7, 0.3], [0.0, 3.0], [1.0, 0.25]),
        "cut mixture": lambda: GaussianMixture([0.7, 0.3], [0.0, 3.0], [1.0, 0.25], (0, None)),
        "rounded mixture": lambda: GaussianMixture.fit(np.round(30 * skewed), n_components=2),
        "uniform": lambda: Uniform(-1, 4),
        "empirical": lambda: Empirical.fit(skewed),
    }[name]()


def gaussians(dist, p):
    weights = dist.Categorical(logits=0 * p)
    return dist.MixtureSameFamily(weights, dist.Normal(p, 0.05 + 0 * p))


EVIDENCE = {
    "normal": (lambda d, p: d.Normal(*p), lambda p: stats.norm(*p)),
    "laplace": (lambda d, p: d.Laplace(*p), lambda p: stats.laplace(*p)),
    "student": (lambda d, p: d.StudentT(*p), lambda p: stats.t(*p)),
    "cauchy": (lambda d, p: d.Cauchy(*p), lambda p: stats.cauchy(*p)),
    "gumbel": (lambda d, p: d.Gumbel(*p), lambda p: stats.gumbel_r(*p)),
    "gamma": (lambda d, p: d.Gamma(*p), lambda p: stats.gamma(p[0], scale=1 / p[1])),
    "beta": (lambda d, p: d.Beta(*p), lambda p: stats.beta(*p)),
    "lognormal": (lambda d, p: d.LogNormal(*p), lambda p: stats.lognorm(p[1], scale=np.exp(p[0]))),
    "two modes": (gaussians, lambda p: stats.Mixture([stats.Normal(mu=m, sigma=0.05) for m in p])),
}


@dataclass(frozen=True)
class Case:
    prior_name: str
    evidence: str | None = None
    parameters: tuple = (0.0,)

    def __str__(self):
        return f"{self.prior_name}-{self.evidence}"

    @property
    def prior(self):
        return prior_named(self.prior_name).with_density()

    def build(self, library, p):
        if self.evidence is None:
            placed = {"dtype": p.dtype} if library is Pyro else {}
            return library.ours.LabelPrior(prior_named(self.prior_name), **placed)
        evidence = EVIDENCE[self.evidence][0](library.dist, p)
        return library.ours.Shifted(evidence, prior_named(self.prior_name))

    @cached_property
    def reference(self):
        return self.on_grid(100_000)

    def on_grid(self, count):
        """Labels, their probabilities, and the stretch of the line that each stands for."""
        prior = self.prior
        cells = prior if isinstance(prior, GaussianMixture) else prior.to_binned()
        near, even = np.geomspace(1e-12, 0.5, count // 10), 4 * np.sinh(np.linspace(-5, 5, count))
        grid = np.unique(np.r_[even, near, 1 - near, prior.cumulative.edges])
        if prior.atoms is not None and prior.atoms.spacing:
            grid = np.union1d(grid, prior.atoms.edge_above(grid[np.abs(grid) < 2000]))
        y, widths = (grid[1:] + grid[:-1]) / 2, np.diff(grid)
        mass = widths * np.exp(cells.log_unrounded(y, NUMPY))
        labels = y
        if (atoms := prior.atoms) is not None:
            labels = np.r_[atoms.rounded(y), atoms.points]
            y, mass = np.r_[y, atoms.points], np.r_[atoms.rest * mass, atoms.masses]
            widths = np.r_[widths * (not atoms.is_discrete), 0 * atoms.points]
        if self.evidence is not None:
            with np.errstate(over="ignore"):
                mass = mass * EVIDENCE[self.evidence][1](self.parameters).pdf(y)
        return labels, mass / mass.sum(), widths

    @cached_property
    def moments(self):
        labels, mass, _ = self.reference
        return mass @ labels, mass @ (labels - mass @ labels) ** 2

    @cached_property
    def probes(self):
        """Labels throughout the distribution, and the cdf there."""
        labels, mass, widths = self.reference
        levels = [0.001, 0.1, 0.35, 0.6, 0.9, 0.999]
        y = np.quantile(labels, levels, weights=mass, method="inverted_cdf")
        own = (labels == y[:, None]) * (widths > 0)
        return y, (labels <= y[:, None] + 1e-13) @ mass - own @ mass / 2


CASES = [
    *map(Case, ["binned", "zeros", "counts", "lattice", "mixture", "uniform", "empirical"]),
    Case("binned", "normal", (0.7, 0.5)),
    Case("binned", "normal", (-6.0, 0.4)),
    Case("binned", "student", (3.0, 2.0, 0.02)),
    Case("binned", "gumbel", (-3.0, 0.3)),
    Case("binned", "gamma", (0.6, 1.0)),
    Case("binned", "two modes", (0.5, 3.0)),
    Case("zeros", "laplace", (0.5, 0.8)),
    Case("zeros", "student", (4.0, 1.0, 0.7)),
    Case("counts", "normal", (2.2, 0.6)),
    Case("counts", "cauchy", (4.0, 1.0)),
    Case("lattice", "normal", (3.03, 0.08)),
    Case("lattice", "student", (5.0, 3.03, 0.5)),
    Case("mixture", "normal", (14.0, 1.0)),
    Case("mixture", "student", (3.0, 2.0, 0.5)),
    Case("lattice", "gumbel", (3.03, 0.2)),
    Case("mixture", "laplace", (2.0, 1.0)),
    Case("cut mixture", "lognormal", (0.0, 1.5)),
    Case("rounded mixture", "normal", (20.0, 2.0)),
    Case("uniform", "beta", (0.8, 3.0)),
    Case("uniform", "cauchy", (6.0, 0.5)),
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


def summing_rule(case):
    """Labels and weights that sum a density or a mass function, from the reference's grid."""
    labels, mass, widths = case.on_grid(10_000)
    continuous = (widths > 0) & (mass > 1e-10)
    atoms = np.unique(labels[(widths == 0) & (mass > 1e-10)])
    return np.r_[labels[continuous], atoms], np.r_[widths[continuous], np.ones(len(atoms))]


@cache
def results(library, case, dtype="float64"):
    def compute(p, y, grid):
        distribution = case.build(library, p)
        drawn = library.sample(distribution, 2000)
        return {
            "log_prob": distribution.log_prob(y),
            "on_grid": distribution.log_prob(grid),
            "cdf": distribution.cdf(y),
            "moments": (distribution.mean, distribution.variance),
            "drawn": drawn,
            "supported": distribution.support.check(drawn),
            "gradient": library.grad(lambda p: case.build(library, p).log_prob(y).sum() + 0 * p[0])(
                p
            ),
        }

    grid = summing_rule(case)[0] if dtype == "float64" else case.probes[0]
    return library.call(compute, case.parameters, case.probes[0], grid, dtype=dtype)


@each_case
@each_library
def test_it_is_the_normalised_product(library, case):
    found, (mean, variance) = results(library, case), case.moments
    assert summing_rule(case)[1] @ np.exp(found["on_grid"]) == pytest.approx(1, abs=2e-4)
    np.testing.assert_allclose(found["cdf"], case.probes[1], atol=2e-4)
    assert found["moments"][0] == pytest.approx(mean, abs=1e-3 * variance**0.5)
    assert found["moments"][1] == pytest.approx(variance, rel=5e-3)


@each_case
@each_library
def test_samples_fit_the_cdf(library, case):
    found, (y, cdf) = results(library, case), case.probes
    below = np.mean(found["drawn"][:, None] <= y + 1e-9, axis=0)
    assert np.all(np.abs(below - cdf) <= 4 * np.sqrt(cdf * (1 - cdf) / 2000) + 1 / 2000)
    assert found["supported"].all()


@pytest.mark.parametrize("case", [case for case in CASES if case.evidence], ids=str)
def test_gradients_match_finite_differences(case):
    def total(p):
        return Pyro.call(lambda p, y: case.build(Pyro, p).log_prob(y).sum(), p, case.probes[0])

    steps = 1e-6 * np.eye(len(case.parameters))
    slopes = [(total(case.parameters + h) - total(case.parameters - h)) / 2e-6 for h in steps]
    for library in LIBRARIES:
        np.testing.assert_allclose(results(library, case)["gradient"], slopes, 2e-3, 2e-3)


@each_case
def test_the_libraries_agree(case):
    one, other = (results(library, case) for library in LIBRARIES)
    for name in ("log_prob", "cdf", "moments"):
        np.testing.assert_allclose(one[name], other[name], 1e-6, 1e-6)


@each_case
def test_single_precision_is_close(case):
    # Each case would compile again in JAX, so it takes every tenth.
    for library in LIBRARIES[CASES.index(case) % 10 > 0 :]:
        single, double = results(library, case, "float32"), results(library, case)
        assert single["log_prob"].dtype == single["drawn"].dtype == np.float32
        assert single["supported"].all()
        for name in ("log_prob", "cdf", "moments"):
            np.testing.assert_allclose(single[name], double[name], 2e-3, 2e-3)
        np.testing.assert_allclose(single["gradient"], double["gradient"], 0.02, 0.05)


@pytest.mark.parametrize(
    ("library", "evidence", "prior", "scale"),
    [
        (NumPyro, "Normal", "binned", 0.9),
        (NumPyro, "Normal", "counts", 0.05),
        (Pyro, "Normal", "zeros", 1e-3),
        (Pyro, "StudentT", "binned", 0.9),
        (Pyro, "StudentT", "counts", 0.3),
    ],
)
def test_many_rows_with_one_scale_get_what_each_gets_alone(library, evidence, prior, scale):
    """A spline serves where the evidence is wide, and must not where it is narrow."""
    rng, prior = np.random.default_rng(0), prior_named(prior)
    y = prior.sample(600, rng)
    loc = y + scale * rng.normal(size=600)

    def total(p, y, spread):
        extra = (4.0,) * (evidence == "StudentT")
        shifted = library.ours.Shifted(
            getattr(library.dist, evidence)(*extra, p[1:], p[0] * spread), prior
        )
        return shifted.log_prob(y).sum()

    def compute(p, y):
        return [(total(p, y, s), library.grad(total)(p, y, s)) for s in (1.0, 1 + 0 * y)]

    (shared, gradient), (own, expected) = library.call(compute, np.r_[scale, loc], y)
    assert shared == pytest.approx(own, abs=600 * 1e-4)
    np.testing.assert_allclose(gradient, expected, 1e-3, 1e-3)


@pytest.mark.parametrize("freedom", [0.5, 1.0, 4.0, 30.0, 1000.0])
def test_students_tail_is_scipys(freedom):
    z = np.r_[0.0, np.geomspace(1e-3, 30 if freedom > 30 else 1e7, 200)]
    found = StudentFamily(np.array(freedom)).log_tail(NUMPY, z)
    np.testing.assert_allclose(found, stats.t.logsf(z, freedom), 1e-5, 1e-5)


@each_library
def test_shapes_follow_the_batch_and_expand(library):
    def compute(loc, y):
        shifted = library.ours.Shifted(library.dist.Normal(loc, 1.0), prior_named("zeros"))
        wide = shifted.expand((2, 3, 4))
        assert (shifted.batch_shape, wide.batch_shape, wide.event_shape) == ((3, 1), (2, 3, 4), ())
        assert shifted.to_event(1).log_prob(loc).shape == (3,)
        return library.sample(wide, 5), wide.log_prob(y), wide.cdf(y), wide.mean, shifted.mean

    drawn, log_prob, cdf, mean, narrow = library.call(
        compute, [[1.0], [2], [3]], np.ones((7, 1, 1, 1))
    )
    assert drawn.shape == (5, 2, 3, 4)
    assert log_prob.shape == cdf.shape == (7, 2, 3, 4)
    assert len(np.unique(drawn[drawn > 0])) == np.sum(drawn > 0)
    np.testing.assert_array_equal(mean, np.broadcast_to(narrow, (2, 3, 4)))


COVARIANCE = np.array([[1.0, -0.5], [-0.5, 0.8]])
VECTOR_MIXTURE = GaussianMixture(
    [0.6, 0.4], [[0, 0], [2, 1]], [[[1, 0.7], [0.7, 1]], np.eye(2) / 3]
)
VECTORS = {
    "mixture alone": (VECTOR_MIXTURE, None, lambda y: 1.0),
    "normals": (
        VECTOR_MIXTURE,
        lambda dist, loc, covariance: dist.Normal(loc, 0.7).to_event(1),
        stats.multivariate_normal([1, 0.5], 0.49).pdf,
    ),
    "correlated": (
        VECTOR_MIXTURE,
        lambda dist, loc, covariance: dist.MultivariateNormal(loc, covariance),
        stats.multivariate_normal([1, 0.5], COVARIANCE).pdf,
    ),
    "box alone": (Uniform([-1, 0], [2, 3]), None, lambda y: 1.0),
    "columns": (
        Independent((Uniform(-1, 2), GaussianMixture([1.0], [1.0], [2.0]))),
        lambda dist, loc, covariance: dist.Laplace(loc, 0.7).to_event(1),
        lambda y: stats.laplace([1, 0.5], 0.7).pdf(y).prod(axis=-1),
    ),
}


@each_library
@pytest.mark.parametrize("name", VECTORS)
def test_vectors_against_a_grid(library, name):
    prior, evidence, density = VECTORS[name]
    axis = np.arange(-6, 8, 0.05) + 0.025
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    mass = np.exp(prior.log_prob(grid)) * density(grid)
    mass /= mass.sum()
    mean, covariance = mass @ grid, np.cov(grid.T, aweights=mass, ddof=0)

    def compute(loc, covariance, y):
        ours = library.ours
        given = evidence and evidence(library.dist, loc, covariance)
        each = ours.Shifted(given, prior) if evidence else ours.LabelPrior(prior)
        assert (each.batch_shape, each.event_shape) == ((), (2,))
        with pytest.raises(NotImplementedError, match="scalar labels"):
            each.cdf(y)
        drawn = library.sample(each, 4000)
        return each.log_prob(y), each.mean, each.variance, drawn, each.support.check(drawn)

    log_prob, *moments, drawn, supported = library.call(compute, [1, 0.5], COVARIANCE, grid)
    np.testing.assert_allclose(np.exp(log_prob) * 0.05**2, mass, 2e-3, 1e-9)
    np.testing.assert_allclose(moments, [mean, covariance.diagonal()], 3e-3, 1e-3)
    error = 4 * covariance.diagonal().max() * np.sqrt(3 / 4000)
    np.testing.assert_allclose(drawn.mean(axis=0), mean, atol=error)
    np.testing.assert_allclose(np.cov(drawn.T), covariance, atol=error)
    assert supported.shape == (4000,)
    assert supported.all()


@each_library
def test_classes_are_atoms_at_their_indices(library):
    def compute(y):
        return library.ours.Shifted(
            library.dist.Normal(y[1], 1.0), Categorical([5, 3, 2])
        ).log_prob(y)

    expected = np.array([5, 3, 2]) * stats.norm.pdf([-1, 0, 1])
    np.testing.assert_allclose(np.exp(library.call(compute, [0, 1, 2])), expected / expected.sum())


@each_library
@pytest.mark.parametrize("vector", [False, True])
def test_a_latent_binned_label_is_standard_normal_where_engines_move_it(library, vector):
    prior = Independent((prior_named("binned"),) * 2) if vector else prior_named("binned")
    backend = numpyro_backend() if library is NumPyro else pyro_backend()
    u = np.linspace(-4, 4, 18).reshape((9, 2) if vector else -1)

    def compute(u):
        label = library.ours.LabelPrior(prior)
        transform = backend.biject_to(label.support)

        def log_density(u):
            y = transform(u)
            return (label.log_prob(y) + transform.log_abs_det_jacobian(u, y)).sum()

        slopes = library.grad(lambda u: transform(u).sum())(u)
        found = transform(u), transform.inv(transform(u) + 0), slopes
        return *found, log_density(u), library.grad(log_density)(u)

    y, back, slopes, log_density, gradient = library.call(compute, u)
    scalar = prior.marginals[0]
    np.testing.assert_allclose(y, scalar.quantile(stats.norm.cdf(u)), 1e-6)
    np.testing.assert_allclose(slopes, stats.norm.pdf(u) / np.exp(scalar.log_prob(y)), 1e-6)
    np.testing.assert_allclose([back, -gradient], [u, u], atol=1e-6)
    assert log_density == pytest.approx(stats.norm.logpdf(u).sum())


@each_library
def test_what_cannot_work_says_what_can(library):
    dist, ours, prior = library.dist, library.ours, prior_named("binned")
    other = LIBRARIES[library is NumPyro]
    two = np.ones(2) if library is NumPyro else torch.ones(2)
    with pytest.raises(ValueError, match=r"must be continuous.*use Normal evidence"):
        ours.Shifted(dist.Poisson(2.0), prior)
    with pytest.raises(TypeError, match="must be a distribution of"):
        ours.Shifted(other.dist.Normal(0.0, 1.0), prior)
    with pytest.raises(TypeError, match=r"one of bp\.priors"):
        ours.Shifted(dist.Normal(0.0, 1.0), dist.Normal(0.0, 1.0))
    with pytest.raises(ValueError, match=r"call \.to_event\(1\)"):
        ours.Shifted(dist.Normal(two, 1.0), VECTOR_MIXTURE)
    with pytest.raises(ValueError, match="GaussianMixture takes Normal"):
        ours.Shifted(dist.Laplace(two, 1.0).to_event(1), VECTOR_MIXTURE)
    backend = numpyro_backend() if library is NumPyro else pyro_backend()
    with pytest.raises(ValueError, match="a prior without atoms"):
        backend.biject_to(ours.LabelPrior(prior_named("zeros")).support)(two)


@pytest.mark.parametrize("name", ["zeros", "lattice", "cut mixture", "uniform", "empirical"])
def test_a_priors_own_log_prob_follows_its_argument(name):
    prior = prior_named(name)
    y = prior.sample(5, 0)
    for library in LIBRARIES:
        np.testing.assert_allclose(library.call(prior.log_prob, y), prior.log_prob(y))


def test_vmap_maps_over_the_evidence():
    def log_prob(library, loc):
        return library.ours.Shifted(library.dist.Normal(loc, 1.0), prior_named("zeros")).log_prob(
            1.0
        )

    loc = [0.0, 1.0, 2.0]
    expected = Pyro.call(partial(log_prob, Pyro), loc)
    for library, vmap in zip(LIBRARIES, (jax.vmap, torch.vmap), strict=True):
        np.testing.assert_allclose(library.call(vmap(partial(log_prob, library)), loc), expected)


@pytest.mark.parametrize("name", ["zeros", "lattice", "cut mixture"])
def test_everything_stays_on_the_evidences_device(cuda, name):
    device = torch_device(cuda, work=0)
    loc = torch.tensor([1.0, 2.0], device=device)
    for distribution in (
        bp.pyro.Shifted(Pyro.dist.Normal(loc, loc), prior_named(name)),
        bp.pyro.Shifted(Pyro.dist.Gamma(loc, loc), prior_named(name)),
        bp.pyro.LabelPrior(prior_named(name), device=device),
    ):
        drawn = distribution.sample()
        found = drawn, distribution.log_prob(drawn), distribution.cdf(drawn), distribution.variance
        assert all(each.device == loc.device and each.isfinite().all().cpu() for each in found)
