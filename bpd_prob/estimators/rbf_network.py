"""Ridge regression on mean embeddings."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from bpd_models.embedding.landmarks import Landmarks
from bpd_models.ridge import Ridge
from bpd_prob.data import Bags
from bpd_prob.embedding.covariates import Covariates
from bpd_prob.embedding.exact import check_exact_size, exact_candidate
from bpd_prob.embedding.sample import Sample
from bpd_prob.embedding.search import Choice, Search
from bpd_prob.estimators.closed_form import CLOSED_FORM, LinearModel
from bpd_prob.estimators.linear_priors import positive
from bpd_prob.labels import show

_DEFAULT_LANDMARKS = 100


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

    def _accept_labels(self, y: Any, X: Bags) -> np.ndarray:
        if self.n_landmarks is None:
            check_exact_size(X)
        return super()._accept_labels(y, X)

    def _choose(self, bags: Bags, sample: Sample, covariates: Covariates, search: Search) -> Choice:
        penalty, exact = positive("penalty", self.penalty), self.n_landmarks is None
        count = _DEFAULT_LANDMARKS if exact else self.n_landmarks
        choice = self._choose_landmarks(bags, sample, covariates, search, count)
        if exact:
            # The landmark model has chosen the width, at a small fraction of the cost.
            landmarks = cast(Landmarks, choice.design.landmarks)
            choice = search.best(
                [lambda: exact_candidate(bags, choice.design, landmarks, self.device)]
            )

        ridge, features = choice.pilot.ridge, choice.features
        if penalty is not None:
            ridge = Ridge.fit(features, search.y, noise=1.0, weight_scale=penalty**-0.5)
        residuals, _ = ridge.held_out_residuals(features, search.y)
        noise = np.maximum(np.sqrt(np.mean(residuals**2, axis=0)), search.scales["noise"] or 1e-6)
        # Scaling σ and ρ together leaves the penalty σ²/ρ², and so the weights, as they are.
        ridge = replace(ridge, noise=noise, weight_scale=ridge.weight_scale * noise / ridge.noise)
        return choice._replace(pilot=replace(choice.pilot, ridge=ridge, noise=noise))

    def _fixed_scales(self, given: dict[str, Any]) -> dict[str, Any]:
        return {"noise": self.pilot_.ridge.noise, "weight_scale": self.pilot_.ridge.weight_scale}

    def _closed_form_draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ridge = self.pilot_.ridge
        return ridge.intercept[None, None], ridge.weights[None, None], ridge.noise

    def _model_facts(self) -> dict[str, str]:
        return {"penalty": show((self.pilot_.ridge.noise / self.pilot_.ridge.weight_scale) ** 2)}
