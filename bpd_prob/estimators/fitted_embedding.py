"""A fitted `RBFNetwork`, `BLR`, `Shrinkage` or `BDR`: its posterior, predictions and summary."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from bpd_inference import Diagnostics, Posterior, summarise
from bpd_models.backend import NUMPY, Array, Data, Parameters, Program
from bpd_models.features.landmarks import DoubleSum
from bpd_models.initial_fit import InitialFit
from bpd_models.labels import show
from bpd_models.likelihoods.normal import Normal
from bpd_models.likelihoods.reweighted import Reweighted, condensed
from bpd_models.priors import Binned, Independent
from bpd_models.programs.closed_form import estimation_errors, exact_draws, scale_errors
from bpd_models.programs.linear import LINEAR, each_row, linear_mean, normal_labels
from bpd_models.programs.shrinkage import SHRINKAGE
from bpd_prob.data import Bags
from bpd_prob.embedding.design import Design
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.estimators.linear_priors import describe_priors
from bpd_prob.summary import Section

CLOSED_FORM = "closed_form"

_BLOCK_ROWS = 1024
# The parameters' share of a predictive variance falls with the number of bags, and so does the
# number of independent draws that measure it well enough.
_MOST_DRAWS, _FEWEST_DRAWS, _DRAWS_BY_BAGS = 200, 16, 20_000
# Independent draws, arranged as chains because ArviZ expects several.
_CHAINS, _DRAWS = 4, 250


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedEmbeddingModel(FittedModel):
    """A `design` that turns bags into features, and the closed-form fit that chose it.

    `sizes` are the least, median and greatest effective size of the training bags. `facts` are the
    estimator's own lines in the summary. Where the posterior is one point, `point_errors` holds
    draws of that point's error (see `estimation_errors`), which predictions average over.
    """

    design: Design
    initial: InitialFit
    sizes: np.ndarray
    facts: dict[str, str]
    point_errors: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def independent_draws(self) -> int:
        """How many antithetic draws a prediction needs."""
        return int(np.clip(_DRAWS_BY_BAGS // self.labels.count, _FEWEST_DRAWS, _MOST_DRAWS)) & ~1

    def infer(self, inference: Any, device: str) -> Self:
        model = replace(self._with_posterior(inference, device), point_errors={})
        return replace(model, point_errors=model._point_errors()) if model.n_draws == 1 else model

    def _with_posterior(self, inference: Any, device: str) -> Self:
        return super().infer(inference, device)

    def _point_errors(self) -> dict[str, np.ndarray]:
        point, data = self.posterior.thinned(1), self.problem().data
        variance = self.normal(point, data).moments()[1][0]
        rng = np.random.default_rng(self.seed)
        return estimation_errors(data, variance, point["weight_scale"][0], _MOST_DRAWS, rng)

    def rows(self, X: Bags, device: str) -> Rows:
        features = self.design.features(X, device)
        return {"features": features - self.initial.basis.centre, "size": X.effective_sizes}

    def normal(self, parameters: Parameters, data: Data) -> Normal:
        """The predictive under the training prior for each draw, or each error of the one point."""
        if not self.point_errors:
            return cast(Normal, self.program.likelihood(NUMPY, parameters, data))
        exact = {name: values for name, values in data.items() if name != "label_std"}
        point = cast(Normal, self.program.likelihood(NUMPY, parameters, exact))
        errors = {
            name: drawn[: self.independent_draws] for name, drawn in self.point_errors.items()
        }
        scale = point.scale * each_row(errors["scale"], data)
        loc = np.broadcast_to(point.loc + linear_mean(errors, data), scale.shape)
        return normal_labels(NUMPY, loc, scale, data)

    def normal_mean(self, X: Bags, device: str) -> np.ndarray:
        """The mean of `normal` over the draws, in the label's units.

        It is linear in the features, so its values at zero and at each unit vector give it all.
        """
        centre, draws = self.initial.basis.centre, self.posterior.thinned(self.predictive_draws)
        units = np.eye(len(centre) + 1, len(centre), -1)
        data = self.data({"features": units - centre, "size": np.ones(len(units))})
        at_zero, at_units = np.split(self.normal(draws, data).loc.mean(axis=0), [1])
        slopes = (at_units - at_zero).reshape(len(centre), -1)
        change = self.design.features_times(X, slopes, device).reshape(len(X), *at_zero.shape[1:])
        return self.labels.shift + self.labels.scale * (at_zero + change)

    def has_normal_mean(self, target: Any) -> bool:
        """Whether `normal_mean` is the mean under a target, which it is unless that reweights."""
        return self.target.ratio(target, self.initial.ridge.noise) is None

    def predictor(self, target: Any) -> Predictor:
        ratio = self.target.ratio(target, self.initial.ridge.noise)
        return self.normal if ratio is None else partial(self._reweighted, ratio)

    def _reweighted(
        self, ratio: Binned | Independent, parameters: Parameters, data: Data
    ) -> Reweighted:
        normal = self.normal(parameters, data)
        return Reweighted(NUMPY, *condensed(normal.loc, normal.scale), ratio)

    def variance_parts(self, X: Bags, index: pd.Index, target: Any, device: str) -> pd.DataFrame:
        """The variance under the training prior, whatever the target, in the normal's shares."""
        rows, draws = self.rows(X, device), self.posterior.thinned(self.predictive_draws)
        errors = self.point_errors.get("scale", np.ones(1))[: self.independent_draws]
        blocks = []
        for start in range(0, len(X), _BLOCK_ROWS):
            block = {name: values[start : start + _BLOCK_ROWS] for name, values in rows.items()}
            loc, variance = self.normal(draws, self.data(block)).moments()
            noise = np.mean((draws["noise"] * errors) ** 2, axis=0) * np.ones(loc.shape[1:])
            weights, rest = loc.var(axis=0), np.maximum(variance.mean(axis=0) - noise, 0.0)
            sampling = rest * self.models_bag_sampling
            blocks.append([noise, weights + rest - sampling, sampling])
        parts = np.concatenate(blocks, axis=1)
        parts *= self.predictive(rows, index, "train").std() ** 2 / parts.sum(axis=0)
        names = "label_noise", "weights", "bag_sampling"
        return self.parts_table(dict(zip(names, parts, strict=True)), index)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        """Draws of f, whose mean over an endless bag is that bag's expected label.

        Covariates are held at their training means.
        """
        embedded = self.design.sample_features(frame, device)
        centred = embedded - self.initial.basis.centre[: embedded.shape[1]]
        features = np.pad(centred, ((0, 0), (0, len(self.design.covariates.names))))
        data = self.constants | {"features": features}
        values = linear_mean(self.posterior.thinned(_MOST_DRAWS), data)
        if self.point_errors:
            values = values + linear_mean(self.point_errors, data)
        return self.labels.shift + self.labels.scale * values

    def describe(self, target: Any) -> dict[str, Section]:
        design, posterior = self.design, self.reported_posterior()
        least, median, greatest = self.sizes
        model = _describe_kernel(design) | {
            **self.target.describe(target),
            "effective bag sizes": f"{least:.4g} to {greatest:.4g}, median {median:.4g}",
            "bag size": _size_contribution(design, posterior, self.labels.scale),
        }
        encoders = filter(None, (design.encoder, design.covariates.encoder))
        return {
            "Columns": design.encoder.schema.describe(),
            "Cells": [line for each in encoders for line in each.schema.findings],
            "Model": model | self.facts,
            "Covariates": _covariate_effects(design, posterior),
            "Priors": describe_priors(self.constants["priors"], self.labels),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedRBFNetwork(FittedEmbeddingModel):
    """The linear program, whose closed form is ridge regression's one point."""

    @property
    def program(self) -> Program:
        return LINEAR

    def _with_posterior(self, inference: Any, device: str) -> Self:
        if inference != CLOSED_FORM:
            return super()._with_posterior(inference, device)
        names = "intercept", "noise", "weight_scale", "weights"
        ridge = self.initial.ridge
        point = {name: getattr(ridge, name) for name in names}
        point |= self.constants["basis"].initial("weights", ridge.weights, ridge.weight_scale)
        draws = {name: np.asarray(value)[None, None] for name, value in point.items()}
        return replace(self, posterior=Posterior(draws, Diagnostics("closed form")))

    def _point_errors(self) -> dict[str, np.ndarray]:
        # The noise is the held-out error, which has the weights' error in it, and is an estimate.
        ridge, rows = self.initial.ridge, self.problem().data
        count = np.sum(rows.get("weight", np.ones(len(rows["y"]))))
        factor = scale_errors(count - 1, self.independent_draws)
        return {
            "intercept": np.zeros((1, *ridge.intercept.shape)),
            "weights": np.zeros((1, *ridge.weights.shape)),
            "scale": np.multiply.outer(factor, np.ones_like(ridge.noise)),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedBLR(FittedEmbeddingModel):
    """The linear program, whose closed form gives independent draws from its exact posterior."""

    @property
    def program(self) -> Program:
        return LINEAR

    @property
    def predictive_draws(self) -> int:
        exact = self.posterior.diagnostics.engine == "closed form"
        return self.independent_draws if exact else super().predictive_draws

    def _with_posterior(self, inference: Any, device: str) -> Self:
        data = self.problem("refit").data
        # Known errors give the rows unequal variances, which no one basis makes diagonal.
        if inference != CLOSED_FORM or "label_std" in data:
            engine = "laplace" if inference == CLOSED_FORM else inference
            return super()._with_posterior(engine, device)
        drawn = exact_draws(data, _CHAINS * _DRAWS, np.random.default_rng(self.seed))
        draws = {name: v.reshape(_CHAINS, _DRAWS, *v.shape[1:]) for name, v in drawn.items()}
        return replace(self, posterior=Posterior(draws, Diagnostics("closed form")))


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedShrinkage(FittedEmbeddingModel):
    """The shrinkage program, on embeddings that have been shrunk by their bags' sizes."""

    models_bag_sampling = True

    @property
    def program(self) -> Program:
        return SHRINKAGE

    def data(self, rows: Rows) -> Data:
        distinct, index = np.unique(rows["size"], return_inverse=True)
        return self.constants | {"distinct_sizes": distinct} | rows | {"size_index": index}


def _describe_kernel(design: Design) -> dict[str, str]:
    """The kernel and its points."""
    features = design.landmarks
    exact = isinstance(features, DoubleSum)
    landmarks = features.samples if isinstance(features, DoubleSum) else features
    kernel, lengths = landmarks.kernel, landmarks.length_scale
    lines = {
        "kernel": kernel if isinstance(kernel, str) else f"GPyTorch {type(kernel).__name__}",
        "length scale": f"{show(lengths if np.ptp(lengths) else lengths[0])} sd of each feature",
        "landmarks": f"none: the double sum over {len(landmarks):,} samples"
        if exact
        else str(len(landmarks)),
    }
    if design.representers is not design.landmarks:
        lines["representer points"] = str(len(design.representers))
    return lines


def _covariate_effects(design: Design, posterior: Posterior) -> pd.DataFrame:
    """The change in the label for one standard deviation of each covariate, or for a category."""
    names = design.covariates.names
    if not names:
        return pd.DataFrame()
    effects = design.covariate_scale * posterior.draws["weights"][:, :, -len(names) :]
    draws = {name: effects[:, :, i] for i, name in enumerate(names)}
    return summarise(Posterior(draws, posterior.diagnostics, posterior.sample_stats))


def _size_contribution(design: Design, posterior: Posterior, label_std: np.ndarray) -> str:
    """What `use_bag_size=True` contributes, from a posterior in the label's units."""
    if design.covariates.log_size is None:
        return "not a covariate (use_bag_size=False)"
    _, spread = design.covariates.log_size
    if np.isinf(spread):
        return "contributes nothing: all training bags have one size"
    effect = design.covariate_scale * posterior.draws["weights"][:, :, -1].mean(axis=(0, 1))
    return (
        f"doubling it adds {show(np.log(2) * effect / spread)} to the prediction; its term varies "
        f"by {show(np.round(np.abs(effect) / label_std, 2))} sd of the labels"
    )
