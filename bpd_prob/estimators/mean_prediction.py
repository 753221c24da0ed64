"""A model's mean prediction for its training inputs, against which a label shift is judged."""

from dataclasses import replace

import numpy as np

from bpd_models.predictive import Predictive
from bpd_prob.data.repeats import effective_count
from bpd_prob.estimators.fitted import FittedModel

_CELLS = 24
# More rows than this would add little: the model's own calibration limits an estimate of a shift.
_MOST_ROWS = 4000


def mean_prediction(fit: FittedModel) -> tuple[np.ndarray, np.ndarray]:
    """The edges [G + 1] of cells of a scalar label, and the number of labels expected in each."""
    if fit.target.predicted is not None:
        return fit.target.predicted
    assert fit.target.train is not None
    training = fit.training_data("estimate_shift")
    edges, at = fit.target.train.to_binned().cell_edges(_CELLS), some_rows(len(training.index))
    weights = training.rows.get("weight", np.ones(len(training.index)))[at]
    seen = cell_probabilities(fit.training_predictive("train", "estimate_shift", at), edges)
    effective = effective_count(weights)
    return edges, effective * np.average(seen, axis=0, weights=weights)


def with_mean_prediction(fit: FittedModel) -> FittedModel:
    """The model, able to estimate a shift after its training data have been dropped."""
    train = fit.target.train
    if fit.training is None or train is None or train.dim > 1:
        return fit
    return replace(fit, target=replace(fit.target, predicted=mean_prediction(fit)))


def some_rows(n: int) -> np.ndarray:
    """The positions of all of n rows, or of as many as are worth predicting, always the same.

    They are drawn at random, since evenly spaced ones could fall in step with a cycle in the rows.
    """
    return np.sort(np.random.default_rng(0).choice(n, min(n, _MOST_ROWS), replace=False))


def cell_probabilities(dist: Predictive, edges: np.ndarray) -> np.ndarray:
    """[rows, G], for cells whose outer two have open ends."""
    below = dist.cdf_table(edges[1:-1]).T if len(edges) > 2 else np.empty((len(dist), 0))
    # The floor keeps an input that the model finds impossible from deciding an estimate.
    return np.maximum(np.diff(below, prepend=0.0, append=1.0), 1e-9)
