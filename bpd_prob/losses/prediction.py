"""From a trained loss's evidence to a `Predictive` under any label prior (Eq. 2.5)."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY
from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.cells import Cells
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.predictive import Distribution, Predictive
from bpd_models.priors import LabelPrior
from bpd_models.targets import Target


def predictive(
    loc: np.ndarray,
    scale: np.ndarray,
    per_row: bool,
    dim: int | None,
    family: Family,
    target: Any,
    bounds: Any,
) -> Predictive:
    """Evidence at `loc` [n] or [n, D] times the `target`. `scale` is shared, or `per_row`."""
    loc, scale = _as_rows(loc, scale, per_row, dim)
    if family != GAUSSIAN and loc.ndim > 1:
        raise ValueError(
            "predict_dist with family='laplace' needs scalar labels: for vectors, the network's "
            "output is the balanced prediction and loss.noise its standard deviation"
        )
    # One unit for all dimensions keeps isotropic noise isotropic.
    shift, unit = np.median(loc, axis=0), float(np.median(scale))
    labels = LabelSummary.fit(np.concatenate([loc - unit, loc + unit]))
    targets = Target.of(None, labels, bounds=bounds, extrapolates=True)
    prior = (targets.resolve(target) or targets.flat).standardised(shift, unit)
    evidence = (loc - shift) / unit, scale / unit
    likelihood = partial(_likelihood, *evidence, per_row, family, prior)
    return Predictive(likelihood, pd.RangeIndex(len(loc)), shift, unit)


def _likelihood(
    loc: np.ndarray,
    scale: np.ndarray,
    per_row: bool,
    family: Family,
    prior: LabelPrior,
    rows: slice,
) -> Distribution:
    evidence = loc[None, rows], scale[None, rows] if per_row else scale
    if family == GAUSSIAN:
        return Shifted(NUMPY, *evidence, prior)
    cells = prior.to_binned()
    return Cells(NUMPY, *evidence, cells.edges, cells.log_density, family)


def _as_rows(
    loc: np.ndarray, scale: np.ndarray, per_row: bool, dim: int | None
) -> tuple[np.ndarray, np.ndarray]:
    size = loc.shape[1] if loc.ndim == 2 else 1
    if loc.ndim not in (1, 2) or not len(loc) or dim not in (None, size):
        raise ValueError(
            f"pred has shape {loc.shape}, but predict_dist needs [n] or [n, {dim or 'D'}]: "
            "flatten per-pixel predictions, as in pred[mask]"
        )
    if per_row and scale.shape not in (loc.shape, (len(loc),), (len(loc), 1)):
        raise ValueError(f"noise has shape {scale.shape} but pred has shape {loc.shape}")
    if not (np.isfinite(loc).all() and np.all((scale > 0) & (scale < np.inf))):
        raise ValueError("pred must be finite and noise positive: check that training converged")
    scale = scale.reshape(len(loc), -1) if per_row else scale.reshape(-1)
    return (loc.ravel(), scale.ravel()) if size == 1 else (loc, scale)
