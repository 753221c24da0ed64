"""Rank-normalised split R-hat and effective sample sizes (Vehtari et al., 2021).

These agree with ArviZ's, but take all quantities at once and do not import xarray, which would
cost more than a small fit's sampling. Each maps draws [chain, draw, k] to [k].
"""

import numpy as np
from scipy import fft, special


def r_hat(draws: np.ndarray) -> np.ndarray:
    """The larger of the R-hats of the draws and of their distances from the median."""
    halves = _split(draws)
    folded = np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True))
    within, total = zip(*(_variances(_normal_scores(x)) for x in (halves, folded)), strict=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(np.max(np.divide(total, within), axis=0))


def bulk_ess(draws: np.ndarray) -> np.ndarray:
    """The effective sample size of the draws' normal scores."""
    return _ess(_normal_scores(_split(draws)))


def tail_ess(draws: np.ndarray) -> np.ndarray:
    """The lesser effective sample size of the 5% and 95% quantiles."""
    low, high = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    return np.minimum(_ess(_split(draws <= low)), _ess(_split(draws <= high)))


def _split(draws: np.ndarray) -> np.ndarray:
    """Half-chains [k, 2 chain, draw / 2], with the draws contiguous."""
    half = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :half], draws[:, -half:]])
    return np.ascontiguousarray(halves.transpose(2, 0, 1), dtype=float)


def _normal_scores(halves: np.ndarray) -> np.ndarray:
    pooled = halves.reshape(len(halves), -1)
    n = pooled.shape[1]
    # A rejected proposal repeats a draw, and ties share their mean rank: a multiple of ½.
    table = special.ndtri((np.arange(2, 2 * n + 1) / 2 - 3 / 8) / (n + 1 / 4))
    scores = np.empty_like(pooled)
    for values, out in zip(pooled, scores, strict=True):
        _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        out[:] = table[2 * counts.cumsum() - counts - 1][inverse]
    return scores.reshape(halves.shape)


def _variances(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean variance within chains, and the estimate of the whole posterior's."""
    n = halves.shape[2]
    within = halves.var(axis=2, ddof=1).mean(axis=1)
    return within, within * (n - 1) / n + halves.mean(axis=2).var(axis=1, ddof=1)


def _ess(halves: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence of sums of paired autocorrelations."""
    _, chains, n = halves.shape
    length = fft.next_fast_len(2 * n, real=True)
    spectrum = fft.rfft(halves - halves.mean(axis=2, keepdims=True), length)
    covariance = fft.irfft((np.abs(spectrum) ** 2).mean(axis=1), length)[:, : n - n % 2] / n
    within, total = _variances(halves)
    with np.errstate(divide="ignore", invalid="ignore"):
        correlation = 1 - (within[:, None] - covariance) / total[:, None]
    correlation[:, 0] = 1
    pairs = np.minimum.accumulate(correlation[:, ::2] + correlation[:, 1::2], axis=1)
    # The first term past the last positive pair steadies the estimate for antithetic chains.
    last = np.minimum((pairs > 0).sum(axis=1), pairs.shape[1] - 1)
    spare = np.maximum(correlation[np.arange(len(last)), 2 * last], 0)
    time = 2 * np.maximum(pairs, 0).sum(axis=1) - 1 + spare
    return chains * n / np.maximum(time, 1 / np.log10(chains * n))
