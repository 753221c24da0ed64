"""The linear program on embeddings that are taken as exact: `RBFNetwork` and `BLR`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np

from bpd_inference import Diagnostics, Posterior
from bpd_models.backend import NUMPY, Data, Parameters, Program
from bpd_models.features.landmarks import Landmarks
from bpd_models.labels import LabelSummary, show
from bpd_models.likelihoods.normal import Normal
from bpd_models.programs.linear import LINEAR, normal_labels
from bpd_models.ridge import InitialFit, Ridge
from bpd_prob.data import Bags
from bpd_prob.embedding.design import (
    Candidate,
    Choice,
    Design,
    Search,
    check_exact_size,
    exact_candidate,
)
from bpd_prob.embedding.pipeline import EncodedSample, embed
from bpd_prob.estimators.base import Examples
from bpd_prob.estimators.embedding_model import CLOSED_FORM, EmbeddingModel, FittedEmbeddingModel
from bpd_prob.estimators.fitted import FittedModel
from bpd_prob.estimators.linear_priors import positive

_DEFAULT_LANDMARKS = 100


# Independent draws, arranged as chains because ArviZ expects several.
_CHAINS, _DRAWS = 4, 250


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedRBFNetwork(FittedEmbeddingModel):
    """The linear program, whose closed form is ridge regression's one point."""

    @property
    def program(self) -> Program:
        return LINEAR

    def infer(self, inference: Any, device: str) -> Self:
        if inference != CLOSED_FORM:
            return super().infer(inference, device)
        ridge, (intercept, weights) = self.initial.ridge, self._closed_form_draws()
        draws = {
            "intercept": intercept,
            "noise": np.full(intercept.shape, ridge.noise),
            "weight_scale": np.full(intercept.shape, ridge.weight_scale),
            "weights": weights,
        }
        return replace(self, posterior=Posterior(draws, Diagnostics("closed form")))

    def _closed_form_draws(self) -> tuple[np.ndarray, np.ndarray]:
        """The intercept and the weights [chain, draw, ...]."""
        ridge = self.initial.ridge
        return ridge.intercept[None, None], ridge.weights[None, None]


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedBLR(FittedRBFNetwork):
    """The linear program, whose closed form is the weights' exact posterior."""

    def _closed_form_draws(self) -> tuple[np.ndarray, np.ndarray]:
        draws = self.initial.ridge.sample(_CHAINS * _DRAWS, np.random.default_rng(self.seed))
        intercept, weights = (each.reshape(_CHAINS, _DRAWS, *each.shape[1:]) for each in draws)
        return intercept, weights

    def normal(self, parameters: Parameters, data: Data) -> Normal:
        if self.posterior.diagnostics.engine != "closed form":
            return super().normal(parameters, data)
        # The weights integrate out, so predictions carry no Monte Carlo error.
        ridge = self.initial.ridge
        features = data["features"] + ridge.basis.centre
        scale = np.sqrt(ridge.noise**2 + ridge.variance(features))
        return normal_labels(NUMPY, ridge.predict(features)[None], scale, data)


class LinearModel(EmbeddingModel):
    """The base of `RBFNetwork` and `BLR`."""

    def _check_inference(self, inference: Any) -> None:
        if inference != CLOSED_FORM:
            return super()._check_inference(inference)
        for name in ("intercept_prior", "noise_prior", "weight_scale_prior"):
            if self.get_params(deep=False).get(name) is not None:
                raise ValueError(
                    f"{name} has no effect in the closed form, which uses the marginal likelihood: "
                    "pass inference='laplace' or 'nuts', or fix noise= and weight_scale="
                )

    def _choose_landmarks(
        self, bags: Bags, sample: EncodedSample, search: Search, seed: int, count: Any
    ) -> Choice:
        widths = sample.landmarks(count, self.kernel, self.length_scale, seed)
        embeddings = embed(bags, sample.encoder, widths, self.device)
        designs = [Design(sample.encoder, search.covariates, points, points) for points in widths]
        return search.best(
            [partial(Candidate, *pair) for pair in zip(designs, embeddings, strict=True)]
        )


class RBFNetwork(LinearModel):
    """The standard approach: minimise Σ_i (y_i − b − β·μ̂_i(u))² + `penalty` · |β|².

    `n_landmarks=None` is kernel ridge regression on the exact double sum ⟨μ̂_i, μ̂_j⟩, whose cost is
    quadratic in the samples; it is refused beyond 100,000 samples or 3,000 bags. The evidence
    chooses a `penalty` left as None. The predictive is normal, with the leave-one-out error as its
    standard deviation. `BDR` documents the other arguments.

    >>> from bpd_prob.datasets import make_gamma_bags
    >>> X, y = make_gamma_bags(100, sizes=50, random_state=0)
    >>> RBFNetwork(n_landmarks=None, random_state=0).fit(X[:80], y[:80]).predict(X[80:]).shape
    (20,)
    """

    _fitted_class = FittedRBFNetwork

    def __init__(
        self,
        *,
        n_landmarks: int | None = _DEFAULT_LANDMARKS,
        kernel: Any = "rbf",
        length_scale: Any = None,
        penalty: float | None = None,
        use_bag_size: bool = False,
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
        self.penalty = penalty
        self.use_bag_size = use_bag_size
        self.target = target
        self.bounds = bounds
        self.label_scale = label_scale
        self.point = point
        self.inference = inference
        self.random_state = random_state
        self.device = device

    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedModel:
        if self.n_landmarks is None:
            check_exact_size(examples.X)
        return super()._prepare(examples, labels, seed)

    def _choose(self, bags: Bags, sample: EncodedSample, search: Search, seed: int) -> Choice:
        penalty, exact = positive("penalty", self.penalty), self.n_landmarks is None
        count = _DEFAULT_LANDMARKS if exact else self.n_landmarks
        choice = self._choose_landmarks(bags, sample, search, seed, count)
        if exact:
            # The landmark model has chosen the width, at a small fraction of the cost.
            landmarks = cast(Landmarks, choice.design.landmarks)
            choice = search.best(
                [lambda: exact_candidate(bags, choice.design, landmarks, self.device)]
            )

        ridge, features = choice.initial.ridge, choice.features
        if penalty is not None:
            ridge = Ridge.fit(features, search.y, noise=1.0, weight_scale=penalty**-0.5)
        residuals, _ = ridge.held_out_residuals(features, search.y)
        noise = np.maximum(np.sqrt(np.mean(residuals**2, axis=0)), search.scales["noise"] or 1e-6)
        # Scaling σ and ρ together leaves the penalty σ²/ρ², and so the weights, as they are.
        ridge = replace(ridge, noise=noise, weight_scale=ridge.weight_scale * noise / ridge.noise)
        return choice._replace(initial=replace(choice.initial, ridge=ridge, noise=noise))

    def _fixed_scales(self, given: dict[str, Any], initial: InitialFit) -> dict[str, Any]:
        return {"noise": initial.ridge.noise, "weight_scale": initial.ridge.weight_scale}

    def _facts(self, design: Design, initial: InitialFit) -> dict[str, str]:
        return {"penalty": show((initial.ridge.noise / initial.ridge.weight_scale) ** 2)}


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

    _fitted_class = FittedBLR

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

    def _choose(self, bags: Bags, sample: EncodedSample, search: Search, seed: int) -> Choice:
        return self._choose_landmarks(bags, sample, search, seed, self.n_landmarks)
