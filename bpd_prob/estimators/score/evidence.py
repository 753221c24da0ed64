"""Setting up the score model, and swapping its label prior. Both recommended estimators use it."""

from dataclasses import replace
from typing import Any

import numpy as np

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.families import Huber
from bpd_models.likelihoods.score import Evidence, Warp
from bpd_models.priors import LabelPrior

_TAILS = tuple(Huber(k) for k in (0.3, 0.7, 1.3, 2.5))
_KNOT_LEVELS = np.array([0.2, 0.5, 0.8])
# g is taken as linear on a cell, so no cell within the knots' reach may be wider than this share
# of the distance over which g bends.
_FINENESS = 0.6
# What merging two cells of the training prior may cost a fit, in nats a row.
_MERGE_COST = 1e-4
# Variances of standardised labels. Exact scores must not drive the evidence's down into rounding
# error, and that of scores with no signal makes it flat wherever a prior has mass.
_SHARPEST, _FLAT = 1e-8, 1e8


def explained(y: np.ndarray, score: np.ndarray) -> float:
    """R² of out-of-sample scores of standardised labels."""
    return float(1 - np.mean((y - score) ** 2) / max(np.var(y), 1e-12)) if np.ptp(y) else 0.0


def has_signal(r_squared: float, n: int) -> bool:
    """Whether R² is more than the best of several scores of pure noise tends to reach."""
    # −log(1 − R²) is R² where that is small, and lets a few rows with an exact score count.
    return bool(-n * np.log1p(1e-12 - r_squared) > 8)


def score_constants(
    y: np.ndarray,
    score: np.ndarray,
    prior: LabelPrior,
    precision: np.ndarray | float = 1.0,
    *,
    signal: bool = True,
) -> dict[str, Any]:
    """The constants of the score programs. All arguments are standardised.

    `precision` says how much closer than a typical row each row's score is to its label. Without
    `signal`, the programs give the label prior whatever the score.
    """
    residuals = (y - score) * np.sqrt(precision)
    low, high = y.min(), y.max()
    # Halfway between quantiles and equal steps: both the crowd and the tails get a knot.
    knots = (np.quantile(y, _KNOT_LEVELS) + low + _KNOT_LEVELS * (high - low)) / 2
    warp = Warp(knots, np.array(max(high - low, 1.0) / 10))
    unexplained = np.clip(np.mean(residuals**2), 1e-6, 1 - 1 / max(len(y), 2))
    bare = Evidence(warp, _likeliest_tails(residuals), np.empty(0), np.empty(0))
    guess = np.sqrt(unexplained / (1 - unexplained))
    return {
        "evidence": _coarsened(with_prior(bare, prior)),
        "noise_guess": np.array(guess),
        "least_variance": np.array(_SHARPEST if signal else _FLAT),
    }


def with_prior(evidence: Evidence, prior: LabelPrior) -> Evidence:
    """The same evidence times another standardised label prior."""
    cells, warp = prior.to_binned(), evidence.warp
    step = _FINENESS * warp.softness
    grid = np.arange(warp.knots[0] - 7 * step, warp.knots[-1] + 7 * step, step)
    grid = grid[(grid > cells.edges[0]) & (grid < cells.edges[-1])]
    clearance = np.abs(grid[:, None] - cells.edges).min(axis=1)
    edges = np.union1d(cells.edges, grid[clearance > 0.45 * step])
    log_density = cells.log_density[np.searchsorted(cells.edges, edges[:-1], side="right") - 1]
    return replace(evidence, edges=edges, log_density=log_density)


def _coarsened(evidence: Evidence) -> Evidence:
    """Merge neighbouring cells of nearly equal density, since a gradient costs rows × cells."""
    edges, step = evidence.edges, _FINENESS * evidence.warp.softness
    log_mass = evidence.log_density + np.log(np.diff(edges))
    while len(log_mass) > 1:
        widths, joined = edges[2:] - edges[:-2], np.logaddexp(log_mass[:-1], log_mass[1:])
        own = np.exp(log_mass) * (log_mass - np.log(np.diff(edges)))
        costs = own[:-1] + own[1:] - np.exp(joined) * (joined - np.log(widths))
        best = np.argmin(np.where(widths < step, costs, np.inf))
        if not (widths[best] < step and costs[best] < _MERGE_COST):
            break
        edges, log_mass = np.delete(edges, best + 1), np.delete(log_mass, best + 1)
        log_mass[best] = joined[best]
    return replace(evidence, edges=edges, log_density=log_mass - np.log(np.diff(edges)))


def _likeliest_tails(residuals: np.ndarray) -> Huber:
    scales = (np.mean(np.abs(residuals)) + 1e-9) * np.geomspace(0.15, 2.0, 24)
    z = residuals / scales[:, None]
    return max(_TAILS, key=lambda f: np.max(f.log_pdf(NUMPY, z).mean(axis=1) - np.log(scales)))
