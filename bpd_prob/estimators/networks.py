"""What the estimators do for a network: calibrate a refitted head, and export what they learned.

Importing this loads torch.
"""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.predictive import Predictive
from bpd_models.priors import to_numpy
from bpd_models.programs.shifted import evidence
from bpd_prob.estimators.score.table_scorer import PLAIN, WrappingScorer
from bpd_prob.export import EachDimension, SummaryTable, evidence_module
from bpd_prob.losses.calibration import FEWEST_LABELS, fit_line_and_scale

if TYPE_CHECKING:
    from bpd_prob.estimators.bayesian_pd.fitted import FittedBayesianPD
    from bpd_prob.estimators.score.fitted_table import FittedDebiasedRegressor


def head_calibration(fit: "FittedBayesianPD", X: pd.DataFrame, y: Any) -> np.ndarray:
    """The offset, slope and factor [3] or [3, D] that fit a head's evidence to held-out labels."""
    y, shape = to_numpy(y), np.shape(fit.labels.scale)
    if y.size != len(X) * np.size(fit.labels.scale) or not np.isfinite(y).all():
        raise ValueError(
            f"calibration needs one finite label for each of its {len(X)} rows, not shape {y.shape}"
        )
    if len(X) < FEWEST_LABELS:
        raise ValueError(f"calibration needs at least {FEWEST_LABELS} rows, and got {len(X)}")
    draws = fit.posterior.thinned(fit.predictive_draws)
    loc, scale = fit.pooled_evidence(*evidence(draws, fit.data(fit.rows(X, "cpu"))))
    z = fit.labels.standardise(y.reshape(len(X), *shape))
    columns = zip(*(values.reshape(len(X), -1).T for values in (loc, z, scale)), strict=True)
    return np.transpose([fit_line_and_scale(a, b, c, GAUSSIAN) for a, b, c in columns]).reshape(
        3, *shape
    )


def head_module(fit: "FittedBayesianPD", target: Any, level: float) -> nn.Module:
    """From raw features to the summary of one normal evidence that pools the posterior's draws."""
    if not fit.has_signal.all():
        raise ValueError(
            "the features predict the label no better than a constant does, so there is no head "
            "to export: see summary()"
        )
    draws, labels = fit.posterior.thinned(fit.predictive_draws), fit.labels
    unit = np.atleast_1d(labels.scale)
    weights = draws["weights"].reshape(len(draws["weights"]), -1, len(unit)) * unit
    intercepts = draws["intercept"].reshape(len(weights), -1) * unit + labels.shift
    intercepts = intercepts - fit.constants["basis"].centre @ weights
    layer = fit.features.linear_layer(np.concatenate(weights, axis=1), intercepts.ravel())
    noise = unit * np.sqrt(np.mean(draws["noise"].reshape(len(weights), -1) ** 2, axis=0))
    offset, slope, factor = np.array([0.0, 1, 1]) if fit.calibration is None else fit.calibration
    line = np.array(np.broadcast_arrays(unit * offset + (1 - slope) * labels.shift, slope, factor))
    prior = fit.target.proper(target)
    return LastLayer(layer, noise, evidence_module(prior, None, GAUSSIAN, line, level, True))


class LastLayer(nn.Module):
    """A `layer` with an output for each posterior draw and label, and the `summary` of those."""

    noise: Tensor

    def __init__(self, layer: nn.Linear, noise: np.ndarray, summary: nn.Module) -> None:
        super().__init__()
        self.layer, self.summary = layer.requires_grad_(False), summary
        self.register_buffer("noise", torch.from_numpy(noise.astype(np.float32)))
        self.eval()

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        draws = self.layer(features.to(self.noise.dtype)).unflatten(1, (-1, len(self.noise)))
        loc = draws.mean(dim=1)
        variance = (draws - loc.unsqueeze(1)).square().mean(dim=1)
        return self.summary(loc, (self.noise**2 + variance).sqrt())


def correction_module(fit: "FittedDebiasedRegressor", target: Any, level: float) -> nn.Module:
    """From a frozen model's predictions to their summary, after the model if it is a module."""
    model, labels = fit.heads[0].scorer.learner, fit.labels
    scorers = (
        replace(cast(WrappingScorer, head.scorer), learners={PLAIN: (None,)}) for head in fit.heads
    )
    heads = tuple(replace(h, scorer=s) for h, s in zip(fit.heads, scorers, strict=True))
    bare = replace(fit, heads=heads, training_range=None)

    def table(d: int) -> nn.Module:
        def predict(pred: np.ndarray) -> Predictive:
            # A label's own distribution depends on its own prediction alone.
            X = np.repeat(pred[:, None], len(heads), axis=1)
            return bare.predict(X, pd.RangeIndex(len(X)), target, "cpu")

        own = labels.column(d)
        return SummaryTable(predict, np.array([own.low, own.high]), own.scale, level, column=d)

    summary = EachDimension([table(d) for d in range(len(heads))])
    return (
        nn.Sequential(copy.deepcopy(model), summary).eval()
        if hasattr(model, "forward")
        else summary
    )
