"""The distributions and the built-in programs under Pyro's and NumPyro's own tools."""

import arviz_base
import jax
import numpy as np
import numpyro
import pyro
import pytest
import torch
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide, log_likelihood
from numpyro.infer.inspect import get_model_relations
from numpyro.infer.util import log_density
from scipy import stats

import bpd_prob as bp
from bpd_models.backend import NUMPY, numpyro_backend, pyro_backend

RNG = np.random.default_rng(0)
Y = RNG.exponential(size=600)
X = Y + RNG.normal(size=600)
PRIOR = bp.priors.Binned.fit(Y)


def line(library, ours):
    """Labels first, then x = y + noise: the evidence has slope 1, and least squares ½."""
    dist, mask = library.distributions, getattr(library, "poutine", numpyro.handlers).mask

    def model(x, y=None, seen=True):
        slope = library.sample("slope", dist.Normal(0.0, 3.0))
        noise = library.sample("noise", dist.HalfNormal(2.0))
        with library.plate("row", len(x)), mask(mask=seen):
            library.sample("y", ours.Shifted(dist.Normal(slope * x, noise), PRIOR), obs=y)

    return model


def test_numpyros_nuts_recovers_the_evidence_and_simulates_the_labels():
    model, seen = line(numpyro, bp.numpyro), np.arange(600) >= 20
    mcmc = MCMC(NUTS(model), num_warmup=150, num_samples=200, progress_bar=False)
    mcmc.run(jax.random.key(0), X, np.where(seen, Y, np.nan), seen)
    draws = mcmc.get_samples()
    assert draws["slope"].dtype == np.float32
    assert abs(draws["slope"].mean() - 1) < 4 * draws["slope"].std() < 0.3
    drawn = Predictive(model, draws)(jax.random.key(1), X)["y"]
    assert drawn.min() >= 0
    assert drawn.mean() == pytest.approx(Y.mean(), abs=4 / np.sqrt(600))
    logs = log_likelihood(model, draws, X, Y)["y"]
    tree = arviz_base.from_numpyro(mcmc, log_likelihood=True, posterior_predictive={"y": drawn})
    np.testing.assert_allclose(tree["log_likelihood"]["y"][0, :, 20:], logs[:, 20:], atol=1e-3)


def test_pyros_svi_and_nuts_recover_the_evidence():
    model, seen = line(pyro, bp.pyro), torch.arange(600) >= 20
    x, y = torch.tensor(X).float(), torch.tensor(np.where(seen, Y, -5.0)).float()
    with pyro.get_param_store().scope(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        guide = pyro.infer.autoguide.AutoNormal(model)
        elbo = pyro.infer.Trace_ELBO(num_particles=2, vectorize_particles=True)
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), elbo)
        for _ in range(150):
            svi.step(x, y, seen)
        drawn = pyro.infer.Predictive(model, guide=guide, num_samples=5, parallel=True)(x)["y"]
        start = pyro.infer.autoguide.init_to_value(values=guide.median())
        kernel = pyro.infer.NUTS(model, max_tree_depth=3, init_strategy=start)
        mcmc = pyro.infer.MCMC(kernel, 20, 20, disable_progbar=True)
        mcmc.run(x, y, seen)
        assert guide.median()["slope"].item() == pytest.approx(1, abs=0.25)
    assert mcmc.get_samples()["slope"].mean() == pytest.approx(1, abs=0.25)
    assert drawn.shape == (5, 600)
    assert drawn.mean() == pytest.approx(Y.mean(), abs=4 / np.sqrt(600))


def test_a_latent_label_feels_its_binned_prior_under_nuts_and_svi():
    def model():
        label = numpyro.sample("label", bp.numpyro.LabelPrior(PRIOR))
        numpyro.sample("x", numpyro.distributions.Normal(label, 1.0), obs=3.0)

    grid = np.linspace(0, 12, 12_001)
    mass = np.exp(PRIOR.log_prob(grid)) * stats.norm.pdf(3 - grid)
    mean = np.average(grid, weights=mass)
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    # Without the prior the mean would be 3.
    assert mcmc.get_samples()["label"].mean() == pytest.approx(mean, abs=4 / np.sqrt(500))
    guide = autoguide.AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO(16))
    fitted = svi.run(jax.random.key(0), 500, progress_bar=False).params
    drawn = guide.sample_posterior(jax.random.key(1), fitted, sample_shape=(2000,))["label"]
    assert drawn.mean() == pytest.approx(mean, abs=0.2)


def fitted_models():
    bags, y = bp.datasets.make_gamma_bags(40, sizes=10, random_state=0)
    x, pairs = X[:60, None], np.c_[Y[:60], X[:60] + Y[60:120]]
    shares = np.random.default_rng(0).dirichlet([2, 3, 4], 40)
    areas, votes = bp.datasets.make_vote_shares(30, random_state=0)[:2]
    return {
        "BLR": lambda: bp.BLR(n_landmarks=4).fit(bags, np.c_[y, y**2]),
        "Shrinkage": lambda: bp.Shrinkage(n_landmarks=4).fit(bags, y, sample_weight=np.arange(40)),
        "shares": lambda: bp.BagRegressor().fit(bags, shares),
        "DebiasedRegressor": lambda: bp.DebiasedRegressor().fit(x, np.round(Y[:60])),
        "BayesianPD": lambda: bp.BayesianPD("bni").fit(x, Y[:60]),
        "boxes": lambda: bp.BayesianPD("bni").fit(x, pairs),
        "AggregateRegressor": lambda: bp.AggregateRegressor().fit(areas, votes),
    }


@pytest.fixture(scope="module", params=list(fitted_models()))
def model(request):
    return fitted_models()[request.param]()


def test_a_built_in_program_simulates_its_labels_in_both_libraries(model):
    data = {name: value for name, value in model.problem_.data.items() if name != "y"}
    one = model.posterior_.thinned(1)
    likelihood = model.program.likelihood(NUMPY, one, data)
    (mean,), (variance,) = likelihood.moments()
    sites = {name: np.repeat(value, 20, axis=0) for name, value in one.items()}
    with jax.enable_x64():
        simulate = Predictive(model.program, sites)
        drawn = [simulate(jax.random.key(0), numpyro_backend(), data)["y"]]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        fixed = pyro.poutine.condition(
            model.program, {k: torch.tensor(v[0]) for k, v in one.items() if k in latent(model)}
        )
        drawn.append(pyro.infer.Predictive(fixed, num_samples=20)(pyro_backend(), data)["y"])
    for each in map(np.asarray, drawn):
        assert each.shape == (20, *model.problem_.data["y"].shape)
        scores = (each - mean) / np.sqrt(variance)
        assert abs(scores.mean()) < 4 / np.sqrt(20 * len(mean))
        assert scores.var() == pytest.approx(1, abs=0.4)


def latent(model):
    with torch.random.fork_rng([]):
        trace = pyro.poutine.trace(model.program).get_trace(pyro_backend(), model.problem_.data)
    return [name for name in trace.stochastic_nodes if name != "row"]


def test_a_built_in_program_observes_its_labels_and_can_be_drawn(model):
    data, names = model.problem_.data, latent(model)
    point = {
        name: values[0] for name, values in model.posterior_.thinned(1).items() if name in names
    }
    tensors = {name: torch.tensor(value) for name, value in point.items()}
    fixed = pyro.poutine.condition(model.program, tensors)
    trace = pyro.poutine.trace(fixed).get_trace(pyro_backend(), data)
    np.testing.assert_array_equal(trace.nodes["y"]["value"][1:], data["y"][1:])
    with jax.enable_x64():
        total = jax.jit(lambda at: log_density(model.program, (numpyro_backend(), data), {}, at)[0])
        assert total(point) == pytest.approx(trace.log_prob_sum().item())
        relations = get_model_relations(model.program, (numpyro_backend(), data))
    assert relations["observed"] == relations["plate_sample"]["row"] == ["y"]
    assert relations["sample_sample"]["y"]
    with torch.random.fork_rng([]):
        assert "-> y" in pyro.render_model(model.program, (pyro_backend(), data)).source


def test_numpyro_draws_a_program_without_labels():
    model = fitted_models()["BayesianPD"]()
    data = model.problem_.data | {"y": None}
    assert "-> y" in numpyro.render_model(model.program, (numpyro_backend(), data)).source
    with torch.random.fork_rng([]):
        assert "-> y" in pyro.render_model(model.program, (pyro_backend(), data)).source
