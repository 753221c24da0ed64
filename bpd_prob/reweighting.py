"""Inverse and square-root reweighting: the usual remedy for imbalanced labels, and our baseline."""

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.priors import Binned, LabelPrior, to_numpy
from bpd_models.priors.checks import require_scalar

MAX_RATIO = 200.0
"""The greatest weight over a typical label's, so that a few rare labels cannot be the whole fit."""


def label_weights(
    y: ArrayLike,
    prior: LabelPrior | None = None,
    *,
    power: float = 1.0,
    max_ratio: float = MAX_RATIO,
) -> np.ndarray:
    """Weights [n] ∝ prior(y)^−power with mean one, for a `sample_weight=`.

    `power=1` is inverse and `power=0.5` square-root reweighting. The default prior is the labels'
    smoothed histogram (label distribution smoothing);
    `Binned.fit(y, smoothing="histogram")` gives no smoothing. No weight exceeds `max_ratio` times
    that of the label with the median density.

    >>> label_weights([0.5, 0.5, 0.5, 1.5], Binned([0, 1, 2], np.log([3, 1]))).round(2)
    array([0.67, 0.67, 0.67, 2.  ])
    """
    labels = to_numpy(y)
    if labels.shape[1:] not in ((), (1,)) or not labels.size or not np.isfinite(labels).all():
        raise ValueError(
            f"y must be finite scalar labels [n], and has shape {labels.shape}: drop missing "
            "labels, and weigh vectors by one number, such as their distance from the mean"
        )
    labels = labels.ravel()
    if prior is None:
        prior = Binned.fit(labels, smoothing="lds")
    cuts, weights = cell_weights(prior, power, max_ratio)
    weights = weights[np.searchsorted(cuts, labels, side="right")]
    return weights / weights.mean()


def cell_weights(
    prior: LabelPrior, power: float, max_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """The cuts [G − 1] between a prior's cells, and weights [G] that average one under it."""
    if not isinstance(prior, LabelPrior):
        raise TypeError(
            f"prior must be a label prior, not a {type(prior).__name__}: "
            "pass bp.priors.Binned.fit(y, smoothing='lds')"
        )
    if not (power >= 0 and 1 <= max_ratio < np.inf):
        raise ValueError(
            f"need power >= 0 and a finite max_ratio >= 1, not {power} and {max_ratio}"
        )
    require_scalar(prior.dim, "reweighting")
    cells = prior.to_binned().spread()
    typical = np.quantile(cells.log_density, 0.5, weights=cells.mass, method="inverted_cdf")
    weights = np.exp(np.minimum(power * (typical - cells.log_density), np.log(max_ratio)))
    cuts = cells.edges[1:-1]
    if cells.extent is not None:
        # The greatest label belongs to the last bin, and not to the tail that starts there.
        cuts = np.where(cuts == cells.extent[1], np.nextafter(cuts, np.inf), cuts)
    return cuts, weights / (cells.mass @ weights)
