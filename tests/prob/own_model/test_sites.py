"""Kinds of site and of input, against SciPy, and the functions that are refused.

Most are in Pyro, which compiles nothing.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import bpd_prob as bp
from bpd_models.backend import Program
from bpd_models.likelihoods.normal import Normal

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (150, 1))
NEW = np.array([[-0.9], [0.1], [0.8]])
SKEWED = RNG.exponential(size=150)


def with_labels(labels, library=pyro):
    """A model whose labels have the distribution `labels(score)`."""

    def model(X, y=None):
        slope = library.sample("slope", library.distributions.Normal(0.0, 3.0))
        library.sample("y", labels(slope * X[:, 0]), obs=y)

    return model


def fitted(model, y, x=X, **options):
    return bp.ModelRegressor(model, **{"inference": bp.Laplace(20)} | options).fit(x, y)


def scores(model):
    return model.posterior_.thinned(200)["slope"][:, None] * NEW[:, 0]


KINDS = {
    "normal": (lambda s: dist.Normal(s, 0.5), lambda s: stats.norm(s, 0.5)),
    "far from zero": (lambda s: dist.Gumbel(1e8 + s, 0.5), lambda s: stats.gumbel_r(1e8 + s, 0.5)),
    "gamma": (lambda s: dist.Gamma(0.7, (-s).exp()), lambda s: stats.gamma(0.7, 0, np.exp(s))),
    "lognormal": (lambda s: dist.LogNormal(s, 1.0), lambda s: stats.lognorm(1.0, 0, np.exp(s))),
    "beta": (lambda s: dist.Beta(s.exp(), 2.0), lambda s: stats.beta(np.exp(s), 2.0)),
    "poisson": (
        lambda s: dist.Poisson((4 * s + 2).exp()),
        lambda s: stats.poisson(np.exp(4 * s + 2)),
    ),
    "yes or no": (lambda s: dist.Bernoulli(logits=s), lambda s: stats.bernoulli(special.expit(s))),
    "binomial": (lambda s: dist.Binomial(9, logits=s), lambda s: stats.binom(9, special.expit(s))),
}


def assert_predicts(model, each):
    found, y = model.predict_dist(NEW), each.ppf(0.7)[0]
    density = each.logpmf if hasattr(each.dist, "pmf") else each.logpdf
    expected = special.logsumexp(density(y), 0) - np.log(20)
    np.testing.assert_allclose(found.log_prob(y), expected, atol=1e-5)
    np.testing.assert_allclose(found.cdf(y), each.cdf(y).mean(axis=0), atol=2e-3)
    sd = np.sqrt(each.var().mean(axis=0) + each.mean().var(axis=0))
    np.testing.assert_allclose((found.mean() - each.mean().mean(axis=0)) / sd, 0, atol=5e-3)
    np.testing.assert_allclose(found.std(), sd, 0.015)


@pytest.mark.parametrize("kind", KINDS)
def test_any_scalar_site_predicts_as_scipy_does(kind):
    labels, reference = KINDS[kind]
    model = fitted(with_labels(labels), reference(X[:, 0]).rvs(random_state=0))
    assert_predicts(model, reference(scores(model)))


def test_numpyro_counts_and_classes():
    counts = with_labels(lambda s: numpyro.distributions.Poisson(jnp.exp(s)), numpyro)
    model = fitted(counts, stats.poisson(np.exp(X[:, 0])).rvs(random_state=0))
    assert_predicts(model, stats.poisson(np.exp(scores(model))))
    cuts = np.array([-1.0, 1.0])
    ordered = with_labels(lambda s: numpyro.distributions.OrderedLogistic(s, cuts), numpyro)
    model = fitted(ordered, np.digitize(X[:, 0] + RNG.logistic(size=150), cuts))
    below = special.expit(cuts[:, None, None] - scores(model)).mean(axis=1)
    np.testing.assert_allclose(model.predict_dist(NEW).cdf_table([0, 1]), below, atol=1e-6)


def test_zeros_beyond_a_poissons_keep_their_probability():
    gate = torch.tensor(0.3)
    y = RNG.poisson(np.exp(X[:, 0] + 6)) * (RNG.random(150) > 0.3)
    model = fitted(with_labels(lambda s: dist.ZeroInflatedPoisson((s + 6).exp(), gate=gate)), y)
    np.testing.assert_allclose(model.predict_dist(NEW).mass(0), 0.3, atol=3e-3)


def test_a_target_changes_the_odds_of_a_yes_or_no_label():
    y = RNG.random(150) < special.expit(X[:, 0] - 2)
    model = fitted(with_labels(lambda s: dist.Bernoulli(logits=s - 2)), y, inference="map")
    shift = special.logit(model.predict_dist(NEW, "balanced").mean()) - (scores(model)[0] - 2)
    odds = special.logit([model.fitted_.target.balanced.mean, model.train_prior_.mean])
    np.testing.assert_allclose(shift, odds[0] - odds[1], 1e-6)
    assert odds[0] > odds[1] + 0.5


def test_laplaces_method_says_that_a_kink_has_no_curvature():
    with pytest.warns(bp.ConvergenceWarning, match="draws are too wide"):
        fitted(with_labels(lambda s: dist.Laplace(s, 1.0)), SKEWED)


@pytest.mark.parametrize("kind", ["Normal", "Logistic"])
def test_a_row_that_the_model_cannot_compute_is_an_error(kind):
    labels = getattr(numpyro.distributions, kind)
    function = with_labels(lambda s: labels(s, 1.0), numpyro)
    model = fitted(lambda X, y=None: function(jnp.log(X), y), SKEWED, X + 2, inference="map")
    with pytest.raises(ValueError, match=r"gives row 1 .* no possible label"):
        model.predict([[1.0], [-1.0], [2.0], [2.0]])


@pytest.mark.parametrize("evidence", ["Normal", "StudentT"])
@pytest.mark.parametrize("target", ["train", bp.priors.Uniform(1, 6)], ids=["train", "uniform"])
def test_a_shifted_site_takes_a_target_exactly(evidence, target):
    prior, shape = bp.priors.Binned.fit(SKEWED), [4.0] * (evidence == "StudentT")
    function = with_labels(
        lambda s: bp.pyro.Shifted(getattr(dist, evidence)(*shape, s, 0.6), prior)
    )
    model = fitted(function, SKEWED, SKEWED[:, None] + X, inference="map")
    assert model.train_prior_ is prior
    scores = model.posterior_.draws["slope"].item() * torch.tensor([-1.0, 1.0, 5.0]).double()
    exact = bp.pyro.Shifted(
        getattr(dist, evidence)(*shape, scores, 0.6), prior if target == "train" else target
    )
    found = model.predict_dist([[-1.0], [1.0], [5.0]], target)
    np.testing.assert_allclose(found.log_prob(1.5), exact.log_prob(1.5), atol=2e-3)
    np.testing.assert_allclose(found.cdf(1.5), exact.cdf(1.5), atol=2e-3)
    np.testing.assert_allclose([found.mean(), found.std()], [exact.mean, exact.stddev], 0.01)


def test_bounds_truncate_the_site():
    model = fitted(with_labels(KINDS["normal"][0]), SKEWED, bounds=(0, None), inference="map")
    loc = scores(model)[0]
    np.testing.assert_allclose(
        model.predict(NEW), stats.truncnorm.mean(-loc / 0.5, np.inf, loc, 0.5), 2e-3
    )


COVARIANCE = torch.tensor([[1.0, 0.8], [0.8, 1.0]]).double()
PAIRS = X + RNG.multivariate_normal([0, 0], COVARIANCE.numpy(), 150)
MIXTURE = bp.priors.GaussianMixture.fit(PAIRS, n_components=2)
VECTORS = {
    "normals": lambda loc: dist.Normal(loc, 1.0).to_event(1),
    "no event": lambda loc: dist.StudentT(9.0, loc, 1.0),
    "correlated": lambda loc: dist.MultivariateNormal(loc, COVARIANCE),
    "shifted": lambda loc: bp.pyro.Shifted(dist.MultivariateNormal(loc, COVARIANCE), MIXTURE),
}


@pytest.mark.parametrize("kind", VECTORS)
def test_vector_labels(kind):
    function = with_labels(lambda s: VECTORS[kind](torch.stack([s, s], -1)))
    model = bp.ModelRegressor(function, inference="map").fit(
        X, PAIRS, sample_weight=1 + X[:, 0] ** 2
    )
    found, site = model.predict_dist(NEW), VECTORS[kind](torch.tensor(scores(model).T).expand(3, 2))
    expected = site.log_prob(torch.tensor(PAIRS[:3])).reshape(3, -1).sum(1)
    np.testing.assert_allclose(found.log_prob(PAIRS[:3]), expected)
    np.testing.assert_allclose([found.mean(), found.std()], [site.mean, site.stddev], 5e-3, 1e-3)
    drawn = found.sample(2000, 0)[:, 0]
    assert (np.corrcoef(drawn.T)[0, 1] > 0.3) == (kind in ("correlated", "shifted"))
    assert bp.analysis.posterior_predictive(model, 3).replicated.shape == (3, 150, 2)


@pytest.mark.parametrize("library", [numpyro, pyro], ids=["numpyro", "pyro"])
def test_a_latent_site_by_row_is_drawn_anew_for_new_rows(library, tmp_path):
    def model(X, y=None):
        normal = library.distributions.Normal
        slope = library.sample("slope", normal(0.0, 3.0))
        with library.plate("case", len(X)):
            library.sample(
                "y", normal(library.sample("own", normal(slope * X[:, 0], 1.0)), 0.3), obs=y
            )

    y = X[:40, 0] + RNG.normal(0, 1.04, 40)
    fit = fitted(model, y, X[:40], inference="laplace")
    np.testing.assert_allclose(fit.predict_dist(NEW).std(), 1.06, 4 / 400**0.5)
    np.testing.assert_allclose(fit.refit("map").predict_dist(NEW).std(), 1.04, 4 / 400**0.5)
    tree = fit.to_arviz(draws=50)
    assert tree["posterior"]["own"].dims == ("chain", "draw", "row")
    expected = stats.norm.logpdf(y, tree["posterior"]["own"], 0.3)
    np.testing.assert_allclose(tree["log_likelihood"]["y"], expected, atol=1e-6)
    fit.save(tmp_path / "own.bpd")
    again = bp.load(tmp_path / "own.bpd", model=model)
    assert list(again.posterior_.draws) == ["slope"]
    np.testing.assert_array_equal(again.predict(NEW), fit.predict(NEW))


@pytest.mark.parametrize("summed", [False, True])
def test_a_whole_weight_is_that_many_copies(summed):
    model = with_labels(lambda s: dist.Normal(s, 0.5).to_event(int(summed)))
    weights = np.arange(150) % 3
    weighted = bp.ModelRegressor(model, inference="laplace").fit(X, SKEWED, sample_weight=weights)
    precision = weights @ X[:, 0] ** 2 / 0.25 + 1 / 9
    slopes = weighted.posterior_.draws["slope"]
    assert slopes.mean() == pytest.approx(weights @ (X[:, 0] * SKEWED) / 0.25 / precision, 1e-3)
    assert slopes.std() == pytest.approx(precision**-0.5, 4 / 1000**0.5)


@pytest.mark.parametrize("library", [numpyro, pyro], ids=["numpyro", "pyro"])
def test_a_centred_hierarchy_does_not_collapse_under_map(library):
    def model(group, y=None):
        dist = library.distributions
        spread = library.sample("spread", dist.HalfNormal(2.0))
        with library.plate("group", 15):
            effect = library.sample("effect", dist.Normal(0.0, spread))
        library.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    group = np.arange(45) % 15
    y = RNG.normal(0, 0.8, 15)[group] + RNG.normal(size=45)
    fit, grid = fitted(model, y, group, inference="map"), np.linspace(0.01, 3, 3000)
    logs = stats.norm.logpdf(np.bincount(group, y) / 3, 0, np.sqrt(grid[:, None] ** 2 + 1 / 3)).sum(
        1
    )
    best = grid[np.argmax(logs + stats.halfnorm.logpdf(grid, 0, 2) + np.log(grid))]
    assert fit.posterior_.draws["spread"].item() == pytest.approx(best, 0.05)
    with pytest.raises(ValueError, match="array of integers"):
        fit.predict([0.5])


def test_a_transformer_is_fitted_with_the_model_and_saved(tmp_path):
    def model(X, y=None):
        weights = pyro.sample("weights", dist.Normal(0.0, 5.0).expand([X.shape[1]]).to_event(1))
        pyro.sample("y", dist.Normal(X @ weights, 0.1), obs=y)

    table = pd.DataFrame({"x": 100 + X[:, 0], "town": RNG.choice(["Ely", "Rye"], 150)})
    y = X[:, 0] + 2 * (table["town"] == "Rye")
    with pytest.raises(ValueError, match=r"others in 'town'.*features="):
        fitted(model, y, table)
    features = make_column_transformer((StandardScaler(), ["x"]), (OneHotEncoder(), ["town"]))
    fitted(model, y, table, features=features).save(tmp_path / "towns.bpd")
    np.testing.assert_allclose(
        bp.load(tmp_path / "towns.bpd", model=model).predict(table), y, atol=0.01
    )


def test_a_function_is_run_afresh_for_each_fit_and_in_double_precision():
    offset = np.ones(1)
    assert jax.jit(lambda: offset + jnp.zeros(1))().dtype == np.float32
    model = with_labels(lambda s: numpyro.distributions.Normal(s + offset, 0.1), numpyro)
    first = fitted(model, X[:, 0] + 1, inference="map").predict(NEW)
    offset = 5 * offset
    np.testing.assert_allclose(fitted(model, X[:, 0] + 5, inference="map").predict(NEW), first + 4)


@pytest.mark.parametrize("library", [numpyro, pyro], ids=["numpyro", "pyro"])
def test_it_is_fitted_on_a_gpu(cuda, library):
    model = with_labels(lambda s: library.distributions.Normal(s, 0.5), library)
    found = [fitted(model, SKEWED, device=device).predict(NEW) for device in (cuda, "cpu")]
    np.testing.assert_allclose(*found, 1e-6)


def test_no_global_state_changes():
    before = torch.get_rng_state(), set(pyro.get_param_store())
    model = fitted(with_labels(KINDS["gamma"][0]), SKEWED)
    assert bp.analysis.prior_predictive(model, 3).replicated.shape == (3, 150)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == set(pyro.get_param_store())


def unusual(X, y=None, *, fault):
    slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
    loc = {
        "column": lambda: slope * X,
        "centred": lambda: slope * (X[:, 0] - X.mean()),
        "outside": lambda: slope * X[:, 0] + torch.tensor(SKEWED),
        "param": lambda: slope + pyro.param("level", torch.zeros(())),
        "discrete": lambda: slope + pyro.sample("kind", dist.Bernoulli(0.5)),
    }.get(fault, lambda: slope * X[:, 0])()
    if fault == "subsample":
        pyro.plate("row", len(X), subsample_size=10)
    labels = {
        "joint": lambda: dist.MultivariateNormal(loc, torch.eye(len(X)).double()),
        "hurdle": lambda: dist.ZeroInflatedDistribution(
            dist.Normal(loc, 1.0), gate=torch.tensor(0.2)
        ),
        "counts": lambda: dist.Poisson(loc.exp()),
    }.get(fault, lambda: dist.Normal(loc, 1.0))()
    observed = {"unobserved": None, "log": None if y is None else y.log()}.get(fault, y)
    pyro.sample("obs" if fault == "name" else "y", labels, obs=observed)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("column", r"shape \(150, 1\), but the labels have \(150,\)"),
        ("centred", "depends on the other rows"),
        ("outside", "as a column of X"),
        ("param", "give it a prior"),
        ("discrete", "sum it out"),
        ("subsample", "drop subsample_size"),
        ("joint", "rows that are independent"),
        ("hurdle", "sums to 0.8 and not 1"),
        ("counts", "not a whole number"),
        ("unobserved", "with obs=y"),
        ("log", "observe a LogNormal"),
        ("name", "no sample site named 'y'"),
    ],
)
def test_what_is_no_regression_model_is_refused_with_a_remedy(fault, message):
    with pytest.raises(ValueError, match=message):
        fitted(lambda X, y=None: unusual(X, y, fault=fault), SKEWED)


def test_what_is_no_model_or_no_input_for_one_is_refused():
    model = with_labels(KINDS["normal"][0])
    with pytest.raises(ValueError, match="samples nothing"):
        fitted(lambda X, y=None: X, SKEWED)
    with pytest.raises(TypeError, match="BagEmbedding"):
        fitted(model, SKEWED, bp.Bags(list(X[:, None])))
    with pytest.raises(ValueError, match="no label_std"):
        bp.ModelRegressor(model).fit(X, SKEWED, label_std=np.ones(150))
    for call in (bp.NUTS().fit, bp.MAP().fit):
        with pytest.raises(TypeError, match="ModelRegressor"):
            call(model, {"y": SKEWED}, seed=0)
    with pytest.raises(TypeError, match="ModelRegressor"):
        bp.compare([model], X, SKEWED)
    with pytest.raises(ValueError, match="row 1"):
        fitted(model, SKEWED).predict([[0.0], [np.nan]])


def test_a_program_serves_as_a_function():
    def prior(backend, data):
        return {"slope": backend.sample("slope", backend.dist.Normal(0.0, 3.0))}

    def likelihood(ops, parameters, data):
        return Normal(ops, parameters["slope"][..., None] * data["x"][:, 0], 0.5)

    models = Program(prior, likelihood), with_labels(KINDS["normal"][0])
    np.testing.assert_allclose(
        *(fitted(model, SKEWED).predict(NEW, True) for model in models), 1e-6
    )
