"""Fitting a trained network's evidence to held-out labels, so that its intervals cover.

A loss learns its spread from training residuals, which are too small once the network overfits.
The fits here maximise the shifted likelihood of held-out labels under those labels' own prior, so
the held-out set may be balanced or not. Rare labels are given more weight, because the default
target predicts them as often as common ones.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize, special, stats
from torch import Tensor

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.families import Family
from bpd_models.likelihoods.soft_bins import cell_masses
from bpd_models.priors import Binned
from bpd_prob.reweighting import label_weights

FEWEST_LABELS = 10

# The greatest weight over a typical label's. With more, a handful of labels would decide the fit.
_MAX_RATIO = 10.0
# A pass of fewer labels is topped up with those of the pass before it.
_ENOUGH = 256
# Keys are below this, older passes add multiples of it, and empty slots have the last.
_PASS, _EMPTY = 2**32, 2**62


class HeldOutSample:
    """A uniform sample of at most `size` of the rows that are added to it, on their own device.

    Each row gets a key by hashing its position, and the rows with the least keys are kept. That
    needs no random numbers, and no shape depends on the data, so it can be compiled.
    """

    def __init__(self, size: int) -> None:
        self.size, self._starts_pass = size, False
        self._state: tuple[Tensor, Tensor, Tensor] | None = None

    def start_pass(self) -> None:
        """Let the rows that follow take the place of the present ones."""
        self._starts_pass = True

    def add(
        self, n: int, take: Callable[[Tensor], Tensor], valid: Tensor | None, device: torch.device
    ) -> None:
        """Offer `n` rows, of which `take(indices)` gives some. `valid` [n] marks the real ones."""
        state = self._state and tuple(part.to(device) for part in self._state)
        seen = state[2] if state else torch.zeros((), dtype=torch.int64, device=device)
        # The multiplier is 2³² over the golden ratio, whose multiples are spread most evenly.
        keys = (seen + torch.arange(n, device=device)) % 2**31 * 2654435769 % _PASS
        keys = keys if valid is None else keys.where(valid, _EMPTY)
        keys, chosen = keys.topk(min(n, self.size), largest=False)
        rows = take(chosen)
        if state and state[0].shape[1] == rows.shape[1]:
            old_rows, old_keys = state[0], state[1] + _PASS * self._starts_pass
        else:
            old_rows = rows.new_zeros(self.size, rows.shape[1])
            old_keys = keys.new_full((self.size,), _EMPTY)
        keys, kept = torch.cat([keys, old_keys]).topk(self.size, largest=False)
        self._state, self._starts_pass = (torch.cat([rows, old_rows])[kept], keys, seen + n), False

    def rows(self) -> np.ndarray:
        """The finite rows of the latest pass."""
        if self._state is None:
            return np.empty((0, 0))
        rows, keys = (part.numpy(force=True) for part in self._state[:2])
        rows = rows[: min(max(np.sum(keys < _PASS), _ENOUGH), np.sum(keys < _EMPTY))]
        return rows[np.isfinite(rows).all(axis=1)].astype(float)


def fit_line_and_scale(
    pred: np.ndarray, y: np.ndarray, unit: np.ndarray, family: Family
) -> tuple[float, float, float]:
    """Offset, slope and factor of evidence f((y − offset − slope · pred) / (factor · unit)).

    All arrays are [n]. The line is needed because the centre of the evidence lies further out than
    the mean label does, by an amount that grows with the spread. A weak prior holds it back.
    """
    kept = _without_wild_errors(np.abs(y - pred) / unit)
    pred, y, unit = pred[kept], y[kept], unit[kept]
    centre, spread = np.median(y), y.std()
    error = np.sqrt(np.mean(((y - pred) / unit) ** 2))
    if not (spread > 0 and error > 0):
        return 0.0, 1.0, error or 1e-6 * (spread or 1.0) / unit.mean()
    weights, prior = _balancing_weights(y)
    prior, x, y = (
        prior.standardised(centre, spread),
        (pred - centre) / spread,
        (y - centre) / spread,
    )
    first = error * unit / spread
    # In these units each parameter moves the likelihood about equally.
    step = np.mean(first)

    def losses(loc: np.ndarray, scale: np.ndarray) -> np.ndarray:
        log_evidence = family.log_pdf(NUMPY, (y - loc) / scale) - np.log(scale)
        return prior.log_normaliser(NUMPY, loc, scale, family) - log_evidence

    def objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
        # Rows are independent, so two differences give every row's derivatives.
        loc, scale, h = x + step * (theta[0] + theta[1] * x), first * np.exp(theta[2]), 1e-6
        found = losses(loc, scale)
        by_loc = (losses(loc + h * step, scale) - found) / h
        by_scale = (losses(loc, scale * (1 + h)) - found) / h
        value = weights @ found + theta @ theta / 2
        gradient = np.array([by_loc, by_loc * x, by_scale]) @ weights + theta
        return value / weights.sum(), gradient / weights.sum()

    options = {"gtol": 2e-3, "maxiter": 30}
    a, b, log_factor = optimize.minimize(
        objective, np.zeros(3), jac=True, method="L-BFGS-B", bounds=[(-20, 20)] * 3, options=options
    ).x
    factor = error * np.exp(log_factor) * _small_sample_factor(weights.sum(), 2)
    return step * (a * spread - b * centre), 1 + step * b, factor


def fit_temperature(log_evidence: np.ndarray, y: np.ndarray, cuts: np.ndarray) -> float:
    """The number to divide `log_evidence` [n, K] by, on the cells between `cuts`.

    One number cannot suit common and rare labels alike if the network is more sure of one kind, so
    it is the greater of those for the labels as they are and for balanced ones.
    """
    cell = np.searchsorted(cuts, y)
    if (cell == cell[0]).all():
        return 1.0
    weightings = (np.ones(len(y)), Binned.fit(y)), _balancing_weights(y)
    return max(_temperature(log_evidence, cell, cuts, *each) for each in weightings)


def _temperature(
    log_evidence: np.ndarray, cell: np.ndarray, cuts: np.ndarray, weights: np.ndarray, prior: Binned
) -> float:
    log_prior, own = np.log(cell_masses(prior, cuts)), log_evidence[np.arange(len(cell)), cell]

    def objective(log_temperature: float) -> float:
        sharpness = np.exp(-log_temperature)
        losses = special.logsumexp(sharpness * log_evidence + log_prior, axis=1) - sharpness * own
        # Without this weak prior, a sample with no mistakes would take the temperature to zero.
        return weights @ losses + log_temperature**2 / 8

    best = optimize.minimize_scalar(objective, bounds=(-5, 10), options={"xatol": 1e-3})
    return float(np.exp(best.x) * _small_sample_factor(weights.sum(), 0) ** 2)


def _balancing_weights(y: np.ndarray) -> tuple[np.ndarray, Binned]:
    """Weights that sum to their effective number, and the prior of the labels so weighted."""
    weights = label_weights(y, max_ratio=_MAX_RATIO)
    weights *= weights.sum() / (weights @ weights)
    return weights, Binned.fit(y, weights=weights)


def _without_wild_errors(errors: np.ndarray) -> np.ndarray:
    """Marks all rows but at most 0.2% (or one) whose error is far beyond the others'."""
    ordered = np.sort(errors)
    return errors <= (5 * ordered[-2 - len(errors) // 500] or np.inf)


def _small_sample_factor(n: float, n_coefficients: int) -> float:
    """How much wider than the fitted normal's a 90% prediction interval is after `n` labels."""
    freedom = max(n - n_coefficients, 3.0)
    widening = np.sqrt((freedom + 2 * n_coefficients) / freedom)
    return widening * stats.t.ppf(0.95, freedom) / special.ndtri(0.95)
