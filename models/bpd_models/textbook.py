"""The papers' three models as plain NumPyro functions, to read, to copy and to change.

Each has the log density of its estimator's fast program, and runs under `ModelRegressor` or any of
NumPyro's own tools. The default priors suit labels and features of unit scale.
"""

import jax.numpy as jnp
import numpyro
from numpyro.distributions import HalfNormal, LogNormal, Normal

from bpd_models.backend import Array
from bpd_models.distributions.numpyro import Shifted
from bpd_models.priors import LabelPrior
from bpd_models.programs.linear import WEIGHT_SCALE_SPREAD, LinearPriors
from bpd_models.shrinkage.embeddings import ShrunkEmbeddings

UNIT_PRIORS = LinearPriors(
    intercept_mean=0.0, intercept_std=5.0, noise_scale=1.0, weight_scale_median=1.0
)


def blr(embeddings: Array, y: Array = None, priors: LinearPriors = UNIT_PRIORS) -> None:
    """Bayesian linear regression on bags' embeddings μ̂ [n, d], which are taken as exact.

    β ~ Normal(0, ρ²),    y_i ~ Normal(b + β·μ̂_i, σ²)
    """
    n, d = embeddings.shape
    b = numpyro.sample("intercept", Normal(priors.intercept_mean, priors.intercept_std))
    sigma = numpyro.sample("noise", HalfNormal(priors.noise_scale))
    rho = numpyro.sample(
        "weight_scale", LogNormal(jnp.log(priors.weight_scale_median), WEIGHT_SCALE_SPREAD)
    )
    with numpyro.plate("feature", d):
        beta = numpyro.sample("weights", Normal(0.0, priors.weights_std(rho)))
    with numpyro.plate("bag", n):
        numpyro.sample("y", Normal(b + embeddings @ beta, sigma), obs=y)


def bdr(bags: ShrunkEmbeddings, y: Array = None, priors: LinearPriors = UNIT_PRIORS) -> None:
    """Bayesian distribution regression, with each bag's true embedding μ_i integrated out.

    α ~ Normal(0, ρ²),    y_i ~ Normal(ξ_i, ν_i),    ξ_i = b + α·E[μ_i],    ν_i = σ² + Var(α·μ_i)
    """
    n, d = bags.mean.shape
    b = numpyro.sample("intercept", Normal(priors.intercept_mean, priors.intercept_std))
    sigma = numpyro.sample("noise", HalfNormal(priors.noise_scale))
    rho = numpyro.sample(
        "weight_scale", LogNormal(jnp.log(priors.weight_scale_median), WEIGHT_SCALE_SPREAD)
    )
    with numpyro.plate("feature", d):
        alpha = numpyro.sample("weights", Normal(0.0, priors.weights_std(rho)))
    xi, nu = b + bags.mean @ alpha, sigma**2 + bags.variance(alpha)
    with numpyro.plate("bag", n):
        numpyro.sample("y", Normal(xi, jnp.sqrt(nu)), obs=y)


def bayesian_pd(
    X: Array, y: Array = None, *, label_prior: LabelPrior, priors: LinearPriors = UNIT_PRIORS
) -> None:
    """Bayesian posterior debiasing of a line, with the training labels' prior.

        p(y_i | x_i)  ∝  Normal(y_i; (1 + σ²) (b + w·x_i), σ²) · label_prior(y_i)

    For standard normal labels, b + w·x is the ordinary regression.
    """
    n, d = X.shape
    b = numpyro.sample("intercept", Normal(priors.intercept_mean, priors.intercept_std))
    sigma = numpyro.sample("noise", HalfNormal(priors.noise_scale))
    rho = numpyro.sample(
        "weight_scale", LogNormal(jnp.log(priors.weight_scale_median), WEIGHT_SCALE_SPREAD)
    )
    with numpyro.plate("feature", d):
        w = numpyro.sample("weights", Normal(0.0, priors.weights_std(rho)))
    evidence = Normal((1 + sigma**2) * (b + X @ w), sigma)
    with numpyro.plate("row", n):
        numpyro.sample("y", Shifted(evidence, label_prior), obs=y)
