"""The linear program on embeddings that are taken as exact: `RBFNetwork` and `BLR`."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from bpd_models.backend import torch_device
from bpd_models.features.landmarks import Landmarks
from bpd_models.initial_fit import InitialFit
from bpd_models.labels import LabelSummary, show
from bpd_models.priors.checks import positive
from bpd_models.ridge import LEAST_NOISE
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
from bpd_prob.estimators.embedding_model import EmbeddingModel
from bpd_prob.estimators.fitted import FittedModel
from bpd_prob.estimators.fitted_embedding import CLOSED_FORM, FittedBLR, FittedRBFNetwork

_DEFAULT_LANDMARKS = 100


class LinearModel(EmbeddingModel):
    """The base of `RBFNetwork` and `BLR`."""

    def _check_inference(self, inference: Any) -> None:
        if inference != CLOSED_FORM:
            return super()._check_inference(inference)
        torch_device(self.device, work=0)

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
    """The standard approach: minimise Σ_i (y_i − b − β·μ̂_i(u))² + `penalty` · ‖β‖².

    `n_landmarks=None` is kernel ridge regression on the exact double sum ⟨μ̂_i, μ̂_j⟩, whose cost is
    quadratic in the samples; it is refused beyond 100,000 samples or 3,000 bags. The marginal
    likelihood chooses a `penalty` left as None. The predictive is Student's t, with the
    leave-one-out error as its scale. `BDR` documents the other arguments.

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

        _, features, labels, initial = choice
        ridge, precision = initial.ridge, labels.precision(initial.noise**2)
        if penalty is not None:
            ridge = labels.ridge(features, precision, noise=1.0, weight_scale=penalty**-0.5)
        residuals, _ = labels.held_out_residuals(ridge, features, precision)
        # Less the labels' known errors, what is left is still no smaller than the fit's own.
        error = labels.mean(residuals**2 - labels.error_variance)
        error = (
            error
            if labels.errors is None
            else np.maximum(error, labels.mean(ridge.variance(features)))
        )
        noise = np.maximum(np.sqrt(error), search.scales["noise"] or LEAST_NOISE)
        # Scaling σ and ρ together leaves the penalty σ²/ρ², and so the weights, as they are.
        ridge = replace(ridge, noise=noise, weight_scale=ridge.weight_scale * noise / ridge.noise)
        return choice._replace(initial=replace(initial, ridge=ridge, noise=noise))

    def _fixed_scales(self, given: dict[str, Any], initial: InitialFit) -> dict[str, Any]:
        return {"noise": initial.ridge.noise, "weight_scale": initial.ridge.weight_scale}

    def _facts(self, design: Design, initial: InitialFit) -> dict[str, str]:
        return {"penalty": show((initial.ridge.noise / initial.ridge.weight_scale) ** 2)}


class BLR(LinearModel):
    """y ~ Normal(b + β·μ̂(u), σ²) with β ~ Normal(0, ρ²): uncertain weights, exact embeddings.

    A bag of five samples is trusted as much as one of five thousand. Where sizes differ, prefer
    `BDR`, which documents the arguments that the two share.

    `inference="closed_form"` draws from the exact posterior of b, β, σ and ρ, which is the one that
    the engines approximate. With `label_std` there is no closed form, and it runs "laplace".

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
