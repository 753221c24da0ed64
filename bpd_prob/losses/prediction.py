"""From a trained loss's evidence to a `Predictive` under any label prior (Eq. 2.5)."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.cells import Cells
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.predictive import Distribution, Predictive
from bpd_models.priors import LabelPrior, Uniform
from bpd_prob.labels import LabelSummary
from bpd_prob.targets import label_bounds, resolve_target

# Evidence has no mass this many scales from its centre, so a flat prior can end there.
_FAR = 100.0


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
    prior = _target_prior(target, bounds, loc, scale).standardised(shift, unit)
    loc, scale = (loc - shift) / unit, scale / unit
    cells = None if family == GAUSSIAN else prior.to_binned()

    def likelihood(rows: slice) -> Distribution:
        evidence = loc[None, rows], scale[None, rows] if per_row else scale
        if cells is None:
            return Shifted(NUMPY, *evidence, prior)
        return Cells(NUMPY, *evidence, cells.edges, cells.log_density, family)

    return Predictive(likelihood, pd.RangeIndex(len(loc)), shift, unit)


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


def _target_prior(target: Any, bounds: Any, loc: np.ndarray, scale: np.ndarray) -> LabelPrior:
    reach = _FAR * scale.max()
    ends = np.array([loc.min(axis=0) - reach, loc.max(axis=0) + reach])
    stated = label_bounds(bounds, loc[0].size)
    if stated is not None:
        ends = np.array([np.fmin(ends[0], stated[1] - reach), np.fmax(ends[1], stated[0] + reach)])
        ends = np.where(np.isfinite(stated), stated, ends)
    flat = Uniform(*ends)
    if isinstance(target, str) and target == "balanced":
        return flat
    return resolve_target(target, flat, LabelSummary.fit(loc), bounds)
