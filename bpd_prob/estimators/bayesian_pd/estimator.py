"""`BayesianPD`: fit with the training prior, predict with the one that you care about."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bpd_inference import Posterior
from bpd_models.backend import NUMPY, Array, Data, Parameters, Program
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.likelihoods.shifted_shortcuts import knots_suffice
from bpd_models.priors import Empirical, LabelPrior, to_numpy
from bpd_models.programs.shifted import SHIFTED, evidence
from bpd_prob.estimators.base import Predictor, Problem
from bpd_prob.estimators.bayesian_pd.features import FeatureMap
from bpd_prob.estimators.bayesian_pd.methods import METHODS, normaliser_data, training_prior
from bpd_prob.estimators.bayesian_pd.parameters import describe_parameters, parameter_priors
from bpd_prob.estimators.bayesian_pd.start import Start
from bpd_prob.estimators.inputs import TableModel
from bpd_prob.summary import Section
from bpd_prob.targets import describe_target, label_bounds, resolve_target

if TYPE_CHECKING:
    import torch

# In standard deviations of the labels: as good as infinite, while cells keep their precision.
_ENDLESS, _FLAT_EVIDENCE = 1e6, 1e3


class BayesianPD(TableModel):
    """Linear or kernel regression under the shifted likelihood (Bayesian posterior debiasing).

        p(y | x, prior)  ∝  Normal(y; b + w·φ(x), σ²) · prior(y)

    The fit uses the training labels' prior, and predictions use `target`.

    Parameters
    ----------
    method : how the training prior is integrated: "gai" (a Gaussian mixture of `n_components`,
        by default chosen from the data), "bmc" (the labels themselves) or "bni" (bins).
    target : "balanced", "train" or a label prior. "balanced" is flat between the `bounds`, and
        everywhere without them; with `label_scale="log"` it is flat in log y over their range.
    noise : σ in the label's units, one number or one for each dimension. None learns it: for
        each dimension, or one for all with `shared_noise=True`.
    kernel : None for φ(x) = x. "rbf", "matern" or a GPyTorch kernel adds its values at
        `n_landmarks` k-means centres; the evidence chooses a `length_scale` that is None.
    intercept_prior, noise_prior, weight_scale_prior, weight_scale : the priors, as in `BLR`. The
        intercept and weights that they describe are those of the plain regression of y on φ(x).
    inference : "laplace", "map", "svi", "nuts" or a configured engine.
    point : what `predict` returns, "mean" or "median".

    Attributes
    ----------
    train_prior_ : the fitted label prior.
    has_signal_ : whether the features predict each label dimension better than a constant does.
        Where they do not, predictions are the target prior, over the training range if it is open.

    >>> rng = np.random.default_rng(0)
    >>> y = rng.normal(5, 1, 2000)
    >>> model = BayesianPD().fit((y + rng.normal(size=2000))[:, None], y)
    >>> model.predict([[1.0], [9.0]]).round()  # Least squares says 3 and 7.
    array([1., 9.])
    """

    problem_: Problem

    _n_draws: ClassVar[int] = 100
    _locations = (*TableModel._locations, "train_intercept")
    _spreads = (*TableModel._spreads, "train_weights")

    def __init__(
        self,
        method: str = "gai",
        *,
        target: Any = "balanced",
        bounds: Any = None,
        label_scale: str = "linear",
        noise: Any = None,
        shared_noise: bool = False,
        n_components: int | None = None,
        kernel: Any = None,
        n_landmarks: int = 100,
        length_scale: Any = None,
        weight_scale: float | None = None,
        intercept_prior: tuple[float, float] | None = None,
        noise_prior: float | None = None,
        weight_scale_prior: float | None = None,
        inference: Any = "laplace",
        point: str = "mean",
        random_state: Any = 0,
        device: str = "auto",
    ) -> None:
        self.method = method
        self.target = target
        self.bounds = bounds
        self.label_scale = label_scale
        self.noise = noise
        self.shared_noise = shared_noise
        self.n_components = n_components
        self.kernel = kernel
        self.n_landmarks = n_landmarks
        self.length_scale = length_scale
        self.weight_scale = weight_scale
        self.intercept_prior = intercept_prior
        self.noise_prior = noise_prior
        self.weight_scale_prior = weight_scale_prior
        self.inference = inference
        self.point = point
        self.random_state = random_state
        self.device = device

    @property
    def program(self) -> Program:
        return SHIFTED

    def _prepare(self, X: pd.DataFrame, y: Array) -> Problem:
        labels, outputs = self.labels_, y.shape[1] if y.ndim == 2 else None
        y, bounds = labels.clip(y), label_bounds(self.bounds, outputs or 1, y)
        self.train_prior_ = training_prior(self.method, y, bounds, self.n_components)
        y = labels.standardise(y)
        self.features_ = FeatureMap.linear(X)
        if self.kernel is not None:
            options = self.kernel, self.n_landmarks, self.length_scale, self.seed_
            self.features_ = self.features_.with_kernel(X, y, *options)
        features = self.features_.transform(X)
        priors, noise_units = parameter_priors(self, labels, features)
        start = Start.fit(features, y, priors.noise)
        self.has_signal_ = start.has_signal
        self._target_prior(self.target)  # A bad target should not cost the user a fit.
        prior = self.train_prior_.standardised(labels.shift, labels.scale)
        constants = {"basis": start.basis, "priors": priors, "outputs": outputs}
        constants |= {"noise_units": noise_units}
        return Problem(
            rows={"features": features - start.basis.centre, "y": y},
            constants=constants | normaliser_data(self.method, prior, y, start.noise),
            init=start.init(priors, noise_units),
            coords={"feature": self.features_.names}
            | ({"output": list(labels.names)} if outputs and labels.names else {}),
        )

    def _infer(self) -> Posterior:
        posterior, constants = super()._infer(), self.problem_.constants
        noise = float(np.median(posterior.draws["noise"]))
        if constants["knots"] is None or knots_suffice(constants["knots"], noise):
            return posterior
        self.problem_ = replace(self.problem_, constants=constants | {"knots": None})
        return super()._infer()

    def _rows(self, X: pd.DataFrame) -> dict[str, Array]:
        return {"features": self.features_.transform(X) - self.problem_.constants["basis"].centre}

    def _is_endless(self, target: Any) -> Array:
        """For each label dimension, whether `target` is flat wherever no bound is stated."""
        balanced = isinstance(target, str) and target == "balanced"
        return self.has_signal_ & (balanced and self.label_scale == "linear")

    def _target_prior(self, target: Any) -> LabelPrior | None:
        """The prior of standardised labels, or None if it is flat everywhere."""
        labels, endless = self.labels_, self._is_endless(target)
        bounds = label_bounds(self.bounds, self.train_prior_.dim)
        if bounds is None and endless.all():
            return None
        if endless.any():
            far = labels.shift + np.multiply.outer([-_ENDLESS, _ENDLESS], labels.scale)
            stated = np.inf * np.sign(far - labels.shift) if bounds is None else bounds
            bounds = np.where(np.isinf(stated) & endless, far, stated)
        prior = resolve_target(target, self.train_prior_, labels, bounds, self.label_scale)
        return prior.standardised(labels.shift, labels.scale)

    def _predictor(self, target: Any) -> Predictor:
        prior, has_signal = self._target_prior(target), self.has_signal_

        def predictor(parameters: Parameters, data: Data) -> Shifted:
            loc, scale = evidence(parameters, data)
            return Shifted(
                NUMPY, loc * has_signal, np.where(has_signal, scale, _FLAT_EVIDENCE), prior
            )

        return predictor

    def _default_bounds(self, target: Any) -> tuple[Array, Array] | None:
        return None if self._is_endless(target).all() else super()._default_bounds(target)

    def _describe(self) -> dict[str, Section]:
        model = {"evidence": self.features_.describe(), "method": METHODS[self.method]}
        if self.method == "bmc" and not isinstance(self.problem_.data["label_prior"], Empirical):
            model["method"] += ", smoothed because they lie far apart for so little noise"
        model["training prior"] = repr(self.train_prior_)
        model |= describe_target(self.target, self.labels_, self.bounds, self.label_scale)
        if self.bounds is None and self._is_endless(self.target).all():
            model["target"] = "balanced: flat everywhere"
        if not self.has_signal_.all():
            silent = np.flatnonzero(~self.has_signal_).tolist()
            model["no signal"] = (
                "the features predict the label no better than a constant does"
                + (f" in dimensions {silent}" if self.has_signal_.ndim else "")
                + ", so predictions are the target prior, over the training range if it is open"
            )
        return {
            "Model": model,
            "Columns": self.features_.encoder.schema.describe(),
            "Priors": describe_parameters(self.problem_.constants["priors"], self.labels_),
        }

    def to_torch(self) -> "torch.nn.Linear":
        """The posterior mean as a layer from raw features [B, p] to labels [B, D] in their units.

        Its output is the balanced prediction without bounds: clamp it if the labels have some.
        """
        check_is_fitted(self)
        if self.target != "balanced" or self.label_scale != "linear":
            raise ValueError(
                "only the flat target gives predictions that are linear in the features: fit with "
                "target='balanced' and label_scale='linear', or call predict"
            )
        draws, centre = (
            self.posterior_.thinned(self._n_draws),
            self.problem_.constants["basis"].centre,
        )
        labels, weights = self.labels_, draws["weights"].mean(axis=0) * self.has_signal_
        at_zero = labels.shift + labels.scale * (draws["intercept"].mean(axis=0) - centre @ weights)
        at_zero = np.where(self.has_signal_, at_zero, (labels.low + labels.high) / 2)
        return self.features_.linear_layer(labels.scale * weights, at_zero)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def refit_head(features: Any, y: Any, **options: Any) -> BayesianPD:
    """The paper's recipe for deep models: refit the last layer on a frozen backbone's features.

    `features` [n, p] and `y` [n] or [n, D] are arrays, DataFrames or tensors on any device, and
    `options` go to `BayesianPD`. The result's `to_torch()` gives the new layer.
    """
    features, y = (to_numpy(part) if hasattr(part, "detach") else part for part in (features, y))
    return BayesianPD(**options).fit(features, y)
