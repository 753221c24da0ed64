"""Bayesian linear regression on mean embeddings."""

from typing import Any

import numpy as np

from bpd_models.backend import NUMPY, Data, Parameters
from bpd_models.likelihoods.normal import Normal
from bpd_models.programs.linear import normal_labels
from bpd_prob.data import Bags
from bpd_prob.embedding.covariates import Covariates
from bpd_prob.embedding.sample import Sample
from bpd_prob.embedding.search import Choice, Search
from bpd_prob.estimators.closed_form import CLOSED_FORM, LinearModel

# Independent draws, arranged as chains because ArviZ expects several.
_CHAINS, _DRAWS = 4, 250


class BLR(LinearModel):
    """y ~ Normal(b + β·μ̂(u), σ²) with β ~ Normal(0, ρ²): uncertain weights, exact embeddings.

    A bag of five samples is trusted as much as one of five thousand. Where sizes differ, prefer
    `BDR`, which documents the arguments that the two share.

    `inference="closed_form"` gives the exact posterior under a flat prior on b, with σ and ρ chosen
    by the evidence unless `noise` and `weight_scale` fix them. The engines put priors on all three.

    >>> from bpd_prob.datasets import make_gamma_bags
    >>> X, y = make_gamma_bags(100, sizes=200, random_state=0)
    >>> BLR(n_landmarks=20, random_state=0).fit(X[:80], y[:80]).score(X[80:], y[80:]) > 0.8
    True
    """

    def __init__(
        self,
        *,
        n_landmarks: int = 100,
        kernel: Any = "rbf",
        length_scale: Any = None,
        use_bag_size: bool = False,
        noise: float | None = None,
        weight_scale: float | None = None,
        intercept_prior: tuple[float, float] | None = None,
        noise_prior: float | None = None,
        weight_scale_prior: float | None = None,
        target: Any = "train",
        bounds: Any = None,
        label_scale: str = "linear",
        point: str = "mean",
        inference: Any = CLOSED_FORM,
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.n_landmarks = n_landmarks
        self.kernel = kernel
        self.length_scale = length_scale
        self.use_bag_size = use_bag_size
        self.noise = noise
        self.weight_scale = weight_scale
        self.intercept_prior = intercept_prior
        self.noise_prior = noise_prior
        self.weight_scale_prior = weight_scale_prior
        self.target = target
        self.bounds = bounds
        self.label_scale = label_scale
        self.point = point
        self.inference = inference
        self.random_state = random_state
        self.device = device

    def _choose(self, bags: Bags, sample: Sample, covariates: Covariates, search: Search) -> Choice:
        return self._choose_landmarks(bags, sample, covariates, search, self.n_landmarks)

    def _closed_form_draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        for name in ("intercept_prior", "noise_prior", "weight_scale_prior"):
            if getattr(self, name) is not None:
                raise ValueError(
                    f"{name} has no effect in the closed form, which uses the evidence: pass "
                    "inference='laplace' or 'nuts', or fix noise= and weight_scale="
                )
        ridge = self.pilot_.ridge
        draws = ridge.sample(_CHAINS * _DRAWS, np.random.default_rng(self.seed_))
        intercept, weights = (each.reshape(_CHAINS, _DRAWS, *each.shape[1:]) for each in draws)
        return intercept, weights, ridge.noise

    def _normal(self, parameters: Parameters, data: Data) -> Normal:
        if self.posterior_.diagnostics.engine != "closed form":
            return super()._normal(parameters, data)
        # The weights integrate out, so predictions carry no Monte Carlo error.
        ridge = self.pilot_.ridge
        features = data["features"] + ridge.basis.centre
        scale = np.sqrt(ridge.noise**2 + ridge.variance(features))
        return normal_labels(NUMPY, ridge.predict(features)[None], scale, data)
