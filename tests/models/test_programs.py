"""Generic checks of every program. To add one, add a line to CASES."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import numpyro
import pyro
import pytest
import torch
from scipy import stats
from sklearn.linear_model import Ridge

import bpd_prob as bp
from bpd_models.backend import NUMPY, map_arrays, numpyro_backend, pyro_backend
from bpd_models.basis import Basis
from bpd_models.likelihoods.shifted import knots_for
from bpd_models.priors import Empirical, GaussianMixture
from bpd_models.programs.linear import LINEAR, LinearPriors
from bpd_models.programs.score import SCORE
from bpd_models.programs.shifted import SHIFTED
from bpd_models.programs.shrinkage import SHRINKAGE

ROWS, FEATURES = 12, 4


def linear_data(rng, outputs=None, **fixed):
    features, shape = rng.normal(size=(ROWS, FEATURES)), () if outputs is None else (outputs,)
    basis = Basis.fit(features, rng.uniform(0.5, 2.0, ROWS))
    priors = LinearPriors(*(np.full(shape, value) for value in (0.1, 2.0, 1.5, 0.7)))
    return {
        "features": features - basis.centre,
        "basis": basis,
        "priors": replace(priors, **{name: np.full(shape, v) for name, v in fixed.items()}),
        "outputs": outputs,
        "y": rng.normal(size=(ROWS, *shape)),
    }


def shrinkage_data(rng, outputs=None):
    sizes, index = np.array([1.0, 7.5, 300.0]), np.arange(ROWS) % 3
    return linear_data(rng, outputs) | {
        "loadings": rng.normal(size=(FEATURES, 5)),
        "spectrum": np.array([3.0, 0.5, 0.01, 0.0, 0.0]),
        "size": sizes[index],
        "distinct_sizes": sizes,
        "size_index": index,
    }


def shifted_data(rng, outputs=None, noise_units=None, **prior_options):
    data = linear_data(rng, outputs)
    prior = GaussianMixture.fit(data["y"], n_components=2, **prior_options)
    shortcuts = {"own_share": None, "knots": None}
    return data | shortcuts | {"label_prior": prior, "noise_units": noise_units}


def score_data(rng, outputs=(), **known):
    x = rng.normal(size=(ROWS, 1))
    y = (x + 0.2 * rng.normal(size=(ROWS, *(outputs or [1])))).reshape(ROWS, *outputs)
    data = bp.DebiasedRegressor(Ridge(), inference="map").fit(x, y, **known).problem_.data
    return data | {"correlation": None}


# Each case is a program, and a function from a random generator to its NumPy data.
CASES = {
    "linear": (LINEAR, linear_data),
    "linear, fixed scales": (LINEAR, partial(linear_data, noise=0.5, weight_scale=2.0)),
    "shifted, bounded": (SHIFTED, partial(shifted_data, bounds=(-4, None))),
    "shifted, shared noise": (SHIFTED, partial(shifted_data, outputs=2, noise_units=np.r_[1, 0.5])),
    "score": (SCORE, score_data),
    "score, two labels": (SCORE, partial(score_data, outputs=(2,))),
    "score, label errors": (SCORE, partial(score_data, label_std=np.arange(ROWS) % 2 / 10)),
    "shrinkage": (SHRINKAGE, shrinkage_data),
    "shrinkage, vector labels": (SHRINKAGE, partial(shrinkage_data, outputs=2)),
}


def pyro_trace(program, data, point):
    model = pyro.condition(program, point)
    return pyro.poutine.trace(model).get_trace(pyro_backend(), map_arrays(torch.tensor, data))


def point_in_support(program, data, rng):
    """A value for each sampled site, near zero in unconstrained space."""
    with torch.random.fork_rng():
        trace = pyro_trace(program, data, {})
    return {
        name: torch.distributions.biject_to(site["fn"].support)(
            torch.tensor(rng.normal(0.0, 0.3, site["value"].shape))
        )
        for name, site in trace.iter_stochastic_nodes()
        if not pyro.poutine.util.site_is_subsample(site)
    }


@pytest.fixture(params=CASES)
def case(request):
    program, make_data = CASES[request.param]
    rng = np.random.default_rng(0)
    data = make_data(rng)
    return program, data, [point_in_support(program, data, rng) for _ in range(3)]


def test_pyro_and_numpyro_give_the_same_log_density_and_gradient(case):
    program, data, (point, *_) = case
    on_torch = {name: value.clone().requires_grad_() for name, value in point.items()}
    expected = pyro_trace(program, data, on_torch).log_prob_sum()
    expected.backward()

    def log_density(point, arrays):
        return numpyro.infer.util.log_density(program, (numpyro_backend(), arrays), {}, point)[0]

    with jax.enable_x64():
        arrays = map_arrays(jax.numpy.asarray, data)
        differentiate = jax.jit(jax.value_and_grad(partial(log_density, arrays=arrays)))
        value, gradient = jax.device_get(differentiate(map_arrays(np.asarray, point)))
    assert value == pytest.approx(expected.item(), rel=1e-10)
    for name, leaf in on_torch.items():
        np.testing.assert_allclose(gradient[name], leaf.grad, rtol=1e-8, atol=1e-10)


def test_the_shifted_programs_shortcuts_agree_on_both_stacks():
    rng = np.random.default_rng(0)
    data = shifted_data(rng) | {"own_share": np.array(0.1), "knots": knots_for(1.0)}
    data["label_prior"] = Empirical(rng.normal(size=9))
    points = [point_in_support(SHIFTED, data, rng)]
    test_pyro_and_numpyro_give_the_same_log_density_and_gradient((SHIFTED, data, points))


def test_numpy_gives_the_same_likelihood_for_a_batch_of_draws(case):
    program, data, points = case
    on_torch, backend = map_arrays(torch.tensor, data), pyro_backend()
    draws = [pyro.condition(program.prior, point)(backend, on_torch) for point in points]
    expected = [program.likelihood(backend.ops, d, on_torch).log_prob(on_torch["y"]) for d in draws]
    stacked = {name: np.stack([draw[name].numpy() for draw in draws]) for name in draws[0]}
    inputs = {name: value for name, value in data.items() if name != "y"}
    found = program.likelihood(NUMPY, stacked, inputs).log_prob(data["y"])
    np.testing.assert_allclose(found, np.stack(expected), rtol=1e-9)


def test_the_basis_leaves_the_prior_on_the_weights_as_it_is():
    rng, scale = np.random.default_rng(0), 2.0
    data, weights = linear_data(rng, weight_scale=scale), rng.normal(size=FEATURES)
    point = map_arrays(torch.tensor, data["basis"].initial("weights", weights, scale))
    with torch.random.fork_rng():
        sites = pyro_trace(LINEAR, data, point).nodes
    np.testing.assert_allclose(sites["weights"]["value"], weights)
    log_jacobian = 0.5 * np.sum(np.log(data["basis"].values + scale**-2))
    log_density = sites["weights_raw"]["fn"].log_prob(point["weights_raw"]).item() + log_jacobian
    assert log_density == pytest.approx(stats.norm(0, scale).logpdf(weights).sum())


@pytest.mark.parametrize("known", [{}, {"label_std": 0.1}, {"outputs": (2,)}], ids=str)
def test_newtons_mode_and_precision_are_those_of_automatic_differentiation(known):
    data = score_data(np.random.default_rng(0), **known)
    found = SCORE.quadratic(data)

    def log_joint(theta):
        return pyro_trace(SCORE, data, {"coefficients": theta}).log_prob_sum()

    mode = torch.tensor(found.mode["coefficients"])
    assert log_joint(mode).item() == pytest.approx(found.log_joint, abs=1e-2)
    assert torch.autograd.functional.jacobian(log_joint, mode).abs().max() < 1e-2
    hessian = torch.autograd.functional.hessian(log_joint, mode).numpy()
    assert np.abs(found.precision + hessian).max() < 0.05 * np.abs(hessian).max()
