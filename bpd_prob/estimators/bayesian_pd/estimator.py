"""`BayesianPD`: fit with the training prior, predict with the one that you care about."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bpd_models.basis import Basis
from bpd_models.initial_fit import InitialFit, WeightedLabels
from bpd_models.labels import LabelSummary
from bpd_models.priors import Independent, is_tensor, to_numpy
from bpd_models.priors.checks import positive
from bpd_models.programs.linear import LinearPriors
from bpd_models.ridge import Ridge
from bpd_models.targets import Target, label_noise
from bpd_prob.embedding.design import outputs_of
from bpd_prob.estimators.base import Examples, TableModel, fitted
from bpd_prob.estimators.bayesian_pd.fitted import FeatureMap, FittedBayesianPD
from bpd_prob.estimators.bayesian_pd.methods import n_listed, normaliser_data, training_prior
from bpd_prob.estimators.linear_priors import (
    describe_groups,
    linear_priors,
    prior_labels,
    weighted_labels,
)
from bpd_prob.estimators.training_range import TableRange

if TYPE_CHECKING:
    import torch

# Pure noise gains this much log marginal likelihood over a constant in about one fit in a hundred.
_SIGNAL_NATS = 2.0
_MOST_UNEXPLAINED = 0.9


@dataclass(frozen=True, eq=False)
class RidgeStart:
    """Ridge regression of standardised labels, un-shrunk as if they were normal.

    Normal labels with unit variance and residual variance s² have evidence with σ² = s²/(1 − s²).
    `has_signal` says, for each label dimension, whether the features beat a constant.
    """

    ridge: Ridge
    noise: np.ndarray
    has_signal: np.ndarray

    @classmethod
    def fit(
        cls, features: np.ndarray, labels: WeightedLabels, fixed_noise: np.ndarray | None
    ) -> Self:
        initial = InitialFit.linear(features, labels)
        precision = labels.precision(initial.noise**2)
        ridge = initial.ridge if labels.errors is None else labels.ridge(features, precision)
        constant = labels.ridge(np.zeros((len(features), 1)), precision)
        total = labels.mean((labels.y - labels.mean(labels.y)) ** 2 - labels.error_variance)
        variance = initial.noise**2
        if labels.errors is None:
            # Wide features can fit every label. The posterior of σ then still lies well above 0.
            variance = np.maximum(variance, ridge.noise_variance_error(labels.weights.sum()))
        unexplained = np.minimum(variance / np.maximum(total, 1e-2), _MOST_UNEXPLAINED)
        noise = np.sqrt(unexplained / (1 - unexplained)) if fixed_noise is None else fixed_noise
        gain = ridge.log_marginal_likelihood - constant.log_marginal_likelihood
        return cls(ridge, np.asarray(noise), np.asarray(gain > _SIGNAL_NATS))

    @property
    def basis(self) -> Basis:
        """The ridge's basis, with rows weighted by the inverse of the residual variance."""
        precision = np.exp(np.mean(np.log1p(self.noise**-2.0)))
        return replace(self.ridge.basis, values=precision * self.ridge.basis.values)

    def init(self, priors: LinearPriors, noise_units: np.ndarray | None) -> dict[str, np.ndarray]:
        """Starting values of the sites that the program samples."""
        sites = {"train_intercept": self.ridge.intercept}
        scale = priors.weight_scale
        if scale is None:
            median = priors.weight_scale_median
            scale = sites["weight_scale"] = np.maximum(self.ridge.weight_scale, median / 100)
        if priors.noise is None and noise_units is None:
            sites["noise"] = self.noise
        elif priors.noise is None:
            sites["shared_noise"] = np.asarray(np.median(self.noise / noise_units))
        return sites | self.basis.initial(
            "train_weights", self.ridge.weights, priors.weights_std(scale)
        )


class BayesianPD(TableModel):
    """Linear or kernel regression under the shifted likelihood (Bayesian posterior debiasing).

        p(y | x, prior)  ∝  Normal(y; b + w·φ(x), σ²) · prior(y)

    The fit uses the training labels' prior, and predictions use `target`.

    Parameters
    ----------
    method : how the training prior is integrated: "gai" (a Gaussian mixture of `n_components`,
        by default chosen from the data), "bmc" (the labels themselves) or "bni" (bins).
        Censored labels always take bins.
    target : "balanced", "train" or a label prior. "balanced" is flat between the `bounds`. Without
        them it ends only where the labels pile up, and `bounds=(-inf, inf)` is the paper's flat
        prior. With `label_scale="log"` it is flat in log y.
    noise : σ in the label's units, one number or one for each dimension. None learns it: for
        each dimension, or one for all with `shared_noise=True`.
    kernel : None for φ(x) = x. "rbf", "matern" or a GPyTorch kernel adds its values at
        `n_landmarks` k-means centres; the marginal likelihood chooses a `length_scale` of None.
    intercept_prior, noise_prior, weight_scale_prior, weight_scale : the priors, as in `BLR`. The
        intercept and weights that they describe are those of the plain regression of y on φ(x).
    inference : "laplace", "map", "svi", "nuts" or a configured engine.
    point : what `predict` returns, "mean" or "median".

    Attributes
    ----------
    train_prior_ : the fitted label prior.
    has_signal_ : whether the features predict each label dimension better than a constant does.
        Where they do not, predictions are the target prior.

    >>> rng = np.random.default_rng(0)
    >>> y = rng.normal(5, 1, 2000)
    >>> model = BayesianPD().fit((y + rng.normal(size=2000))[:, None], y)
    >>> model.predict([[1.0], [9.0]]).round()  # Least squares says 3 and 7.
    array([1., 9.])
    """

    fitted_: FittedBayesianPD
    takes_censored = True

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
    def has_signal_(self) -> np.ndarray:
        return self.fitted_.has_signal

    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedBayesianPD:
        table, given = examples.X, weighted_labels(examples, labels)
        feature_map = FeatureMap.linear(table, examples.owners)
        if self.kernel is not None:
            kernel = self.kernel, self.n_landmarks, self.length_scale, seed
            feature_map = feature_map.with_kernel(table, examples.owners, given, *kernel)
        feature_map, features = feature_map.reduced(feature_map.transform(table))
        discounted, schema = given.discounted(features), feature_map.encoder.schema
        # Taken as independent, each group's labels could pass for a mode of the prior.
        apart = replace(examples, weights=discounted.weights)
        y, options = prior_labels(apart, self.bounds)
        method, train_prior = (
            self.method,
            training_prior(self.method, y, self.n_components, **options),
        )
        if examples.censored is not None:
            method, train_prior = "bni", apart.label_prior(options["bounds"])
        priors, noise_units = self._parameter_priors(labels, features, discounted.weights.sum())
        start = RidgeStart.fit(features, discounted, priors.noise)
        if n_listed(train_prior) == 2:
            # The odds of two labels depend on w / σ² alone, so the data cannot tell σ as well.
            priors = replace(priors, noise=start.noise)

        is_joint = y.ndim == 2 and examples.censored is None
        target = Target.of(
            train_prior.with_density(),
            labels,
            bounds=self.bounds,
            label_scale=self.label_scale,
            extrapolates=start.has_signal,
            marginals=Independent.fit(y, **options) if is_joint else None,
        )
        # As a target, a mixture ends where the labels do. The fit has to assume the same.
        prior = train_prior if method == "bmc" else target.resolve("train") or train_prior
        prior = prior.standardised(labels.shift, labels.scale)
        constants = {"basis": start.basis, "priors": priors, "outputs": outputs_of(y)}
        constants |= {"noise_units": noise_units}
        constants |= normaliser_data(method, prior, discounted, start.noise)
        smoothed = method == "bmc" and constants["label_prior"] is not prior
        rows = {"features": features - start.basis.centre, **discounted.rows()}
        return FittedBayesianPD(
            labels=labels,
            target=target,
            training_range=TableRange.fit(schema, table),
            seed=seed,
            constants=constants,
            init=start.init(priors, noise_units),
            coords={"feature": feature_map.names}
            | ({"output": list(labels.names)} if y.ndim == 2 and labels.names else {}),
            training=examples.training_data(rows, schema),
            features=feature_map,
            method="smoothed bmc" if smoothed else method,
            has_signal=start.has_signal,
            facts=describe_groups(given, discounted),
            draws_needed=_draws_needed(discounted.weights.sum(), features.shape[1]),
        )

    def _parameter_priors(
        self, labels: LabelSummary, features: np.ndarray, count: float
    ) -> tuple[LinearPriors, np.ndarray | None]:
        """The priors for standardised labels, and the program's "noise_units"."""
        noise = None if self.noise is None else label_noise(self.noise, np.size(labels.scale))
        given = {"noise": noise, "weight_scale": positive("weight_scale", self.weight_scale)}
        # Constant labels would drive both scales to zero. Their unit is then itself minute.
        unset = 1.0 if np.all(labels.low == labels.high) else None
        fixed = {name: unset if v is None else v / labels.scale for name, v in given.items()}
        priors = linear_priors(self, labels, features, count, fixed)
        shared = self.shared_noise and np.ndim(labels.scale)
        return priors, np.mean(labels.scale) / labels.scale if shared else None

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
        return self.fitted_.linear_layer()

    def to_module(self, *, target: Any = None, level: float = 0.9) -> "torch.nn.Module":
        """A plain module from raw features [B, p] to "mean", "median", "lower" and "upper".

        It equals `predict_dist` after a calibration, and otherwise takes one normal evidence in
        place of the posterior's draws. `target` is by default the model's own.
        """
        from bpd_prob.estimators.networks import head_module

        model = cast(FittedBayesianPD, fitted(self))
        return head_module(model, self.target if target is None else target, level)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _draws_needed(count: float, n_weights: int) -> int:
    """Antithetic draws for a prediction: few, if the weights are a small part of its variance."""
    return 2 * int(np.clip(2500 * max(n_weights, 40) / count, 8, 50))


def refit_head(features: Any, y: Any, *, calibration: Any = None, **options: Any) -> BayesianPD:
    """The paper's recipe for deep models: refit the last layer on a frozen backbone's features.

    `features` [n, p] and `y` [n] or [n, D] are arrays, DataFrames or tensors on any device, and
    `options` go to `BayesianPD`. If the backbone was trained on these rows, intervals are too
    narrow without a `calibration`, which is (features, y) of held-out rows. The result's
    `to_torch()` gives the new layer, and `to_module()` its predictions and intervals.
    """
    features, y = (to_numpy(part) if is_tensor(part) else part for part in (features, y))
    if calibration is not None and not (
        isinstance(calibration, tuple | list) and len(calibration) == 2
    ):
        raise ValueError("calibration must be a pair (features, y) of held-out rows")
    model = BayesianPD(**options).fit(features, y)
    if calibration is not None:
        from bpd_prob.estimators.networks import head_calibration

        X, labels = calibration
        table = model.inputs(to_numpy(X) if is_tensor(X) else X)[0]
        line = head_calibration(model.fitted_, table, labels)
        facts = model.fitted_.facts | {"calibration": f"on {len(table):,} held-out rows"}
        model.fitted_ = replace(model.fitted_, calibration=line, facts=facts)
    return model
