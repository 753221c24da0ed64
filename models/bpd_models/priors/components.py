"""Finding a Gaussian mixture's weights, means and covariances from a tally of labels."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bpd_models.priors.cumulative import Cumulative
from bpd_models.priors.histograms import adaptive_histogram, rank_levels
from bpd_models.priors.support import Support
from bpd_models.priors.tails import ParetoTail, tail_shares
from bpd_models.priors.tally import Tally

_SCALAR_SIZES = (1, 2, 3, 5, 7, 10, 14)
_VECTOR_SIZES = (1, 2, 4, 8, 16)
# A tail is cut into this many parts, each of which becomes a component. Widening them a little
# leaves no dip between two.
_TAIL_PARTS, _OVERLAP = 3, 1.2
_MAX_VECTORS = 2**13


class Components(NamedTuple):
    """Weights [K] in numbers of labels, means [K] or [K, D], and variances [K] or [K, D, D]."""

    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray


def joined(*parts: Components) -> Components:
    """One mixture holding every part's components."""
    return Components(*map(np.concatenate, zip(*parts, strict=True)))


def scalar_components(support: Support, n_components: int | None) -> Components:
    """EM on a fine histogram, so that its cost does not grow with the number of labels.

    Without `n_components`, the Hannan–Quinn criterion chooses how many there are. A few more
    stand for each tail.
    """
    rest, (low, high) = support.rest, support.labels.bulk
    centre, unit = (low + high) / 2, (high - low) / 2
    narrowest = (max(support.step, rest.resolution) / unit) ** 2 / 12
    cells = _cells(Tally((rest.values - centre) / unit, rest.counts), narrowest)
    fit = _best_fit(cells) if n_components is None else _em(cells, n_components)[0]
    own = Components(fit.weights, centre + unit * fit.means, unit**2 * fit.variances)
    return joined(own, _tail_components(support, own))


def _tail_components(support: Support, fitted: Components) -> Components:
    """Ever wider normals that add what the `fitted` ones lack of the tails beyond the labels."""
    (edges, mass), (centre, unit) = adaptive_histogram(support, None), support.labels.units
    ends = support.labels.extent + np.array([-0.5, 0.5]) * support.step
    unit, parts = unit or np.ptp(ends), [np.empty((3, 0))]
    for side in np.flatnonzero(np.isinf(support.limits)):
        # A lower tail is mirrored.
        sign = 2 * side - 1
        table = Cumulative.of(sign * (edges[::sign] - centre) / unit, mass[::sign])
        shares = np.r_[tail_shares(support.labels.total, _TAIL_PARTS)[:-1], 0.0]
        levels = shares * table.above(sign * (ends[side] - centre) / unit)
        cuts = table.quantile(1 - levels, levels)
        first, second = (np.diff(each) / -np.diff(levels) for each in table.partial_moments(cuts))
        z = (sign * (centre - fitted.means) + unit * cuts[:, None]) / np.sqrt(fitted.variances)
        lacking = np.maximum(np.diff(special.ndtr(-z) @ fitted.weights - levels * mass.sum()), 0.0)
        variances = (_OVERLAP * unit) ** 2 * np.maximum(second - first**2, 1e-6)
        parts.append(np.array([lacking, centre + sign * unit * first, variances]))
    return Components(*np.concatenate(parts, axis=1))


def _cells(tally: Tally, narrowest: float) -> Components:
    """About 200 groups of neighbouring labels, each as its count, mean and variance."""
    values, counts = tally.values, tally.counts
    # A label is blurred over the distance to its second neighbour. No component can then collapse
    # on a chance pair in a tail, and an outlier's component is as wide as the outlier is far.
    padded = np.r_[-np.inf, -np.inf, values, np.inf, np.inf]
    around = np.abs([padded[i : i + len(values)] - values for i in (0, 1, 3, 4)])
    second = np.sort(around, axis=0)[1]
    blur = np.maximum(np.nan_to_num(second, posinf=0.0) ** 2 / 12, narrowest)
    widest = np.argsort(-np.diff(values), kind="stable")[:24]
    starts = np.unique(np.r_[0, tally.positions(rank_levels(tally.total, 160)), widest + 1])
    weights = np.add.reduceat(counts, starts)
    means = np.add.reduceat(counts * values, starts) / weights
    deviations = values - np.repeat(means, np.diff(starts, append=len(values)))
    variances = np.add.reduceat(counts * (deviations**2 + blur), starts) / weights
    return Components(weights, means, variances)


def _best_fit(cells: Components) -> Components:
    penalty = 3 * np.log(np.log(max(cells.weights.sum(), 16.0)))
    fits, scores = [], []
    for size in _SCALAR_SIZES:
        fit, log_likelihood = _em(cells, size)
        fits.append(fit)
        scores.append(log_likelihood - penalty * len(fit.weights))
        if len(scores) - np.argmax(scores) > 2:
            break
    return fits[int(np.argmax(scores))]


def _em(cells: Components, size: int) -> tuple[Components, float]:
    total = cells.weights.sum()
    # Starting groups shrink towards the ends, where hard edges and tails need the components.
    levels = (np.cumsum(cells.weights) - cells.weights / 2) / total
    group = np.floor(size * np.arccos(1 - 2 * levels) / np.pi)
    shares = (group == np.unique(group)[:, None]) * cells.weights
    previous = -np.inf
    for _ in range(200):
        shares = shares[shares.sum(axis=1) > 1e-3]
        weights = shares.sum(axis=1)
        means = shares @ cells.means / weights
        squares = (cells.means - means[:, None]) ** 2 + cells.variances
        variances = np.einsum("kc,kc->k", shares, squares) / weights
        height = np.log(weights / total) - 0.5 * np.log(variances)
        log_joint = height[:, None] - squares * (0.5 / variances)[:, None]
        top = log_joint.max(axis=0)
        joint = np.exp(log_joint - top)
        density = joint.sum(axis=0)
        shares = joint * (cells.weights / density)
        log_likelihood = cells.weights @ (top + np.log(density))
        if log_likelihood - previous < 5e-6 * total:
            break
        previous = log_likelihood
    return Components(weights, means, variances), float(log_likelihood)


def vector_components(tally: Tally, n_components: int | None) -> Components:
    """scikit-learn's EM on an even subsample, the number of components chosen by BIC.

    The last components are ever wider, and are together worth one label. Each reaches as far along
    each coordinate as a part of that coordinate's tail.
    """
    from sklearn.mixture import GaussianMixture

    size = max(2, int(min(tally.total, _MAX_VECTORS)))
    sample = tally.values[tally.positions((np.arange(size) + 0.5) / size)]
    margins = [Tally.of(column) for column in sample.T]
    low, high = np.transpose([margin.bulk for margin in margins])
    centre, unit = (low + high) / 2, (high - low) / 2
    # Spreading repeated values over their resolution gives every direction a density.
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, sample.shape)
    points = (sample - centre + jitter * [margin.resolution for margin in margins]) / unit
    # Labels far from the rest would swamp the covariance that they join, and get their own.
    is_far = np.abs(points).max(axis=1) > 2
    far, points, size = points[is_far], points[~is_far], size - is_far.sum()
    each = tally.total / len(is_far)

    def fitted(k: int) -> GaussianMixture:
        return GaussianMixture(min(k, size), max_iter=500, random_state=0).fit(points)

    best = fitted(n_components or 1)
    for k in _VECTOR_SIZES[1:] if n_components is None else ():
        if size < 2 * k * (tally.dim + 1) or (larger := fitted(k)).bic(points) > best.bic(points):
            break
        best = larger
    shares = tail_shares(tally.total, _TAIL_PARTS)
    reach = np.maximum(np.transpose([_tail_reach(each, shares) for each in margins]) / unit, 1.0)
    weights, means, covariances = joined(
        Components(each * size * best.weights_, best.means_, best.covariances_),
        *([_far_component(far, each)] if len(far) else []),
        Components(-np.diff(shares), 0 * reach, reach[:, :, None] ** 2 * np.eye(tally.dim)),
    )
    return Components(weights, centre + unit * means, covariances * np.outer(unit, unit))


def _tail_reach(tally: Tally, shares: np.ndarray) -> np.ndarray:
    """Standard deviations with which normals reach the middle of each part of the longer tail."""
    shares, centre = shares[:-1] / 2, tally.bulk.mean()
    above, below = (ParetoTail.fit(each, 0.0).beyond(shares) for each in (tally, tally.mirrored()))
    return np.maximum(above - centre, below + centre)


def _far_component(points: np.ndarray, each: float) -> Components:
    """One normal over the far labels, which is wider the fewer and the farther they are."""
    mean = points.mean(axis=0)
    blur = np.diag(np.maximum(mean**2 / 12, 1.0) / len(points) ** 2)
    covariance = (points - mean).T @ (points - mean) / len(points) + blur
    covariance += 1e-9 * np.diag(np.diag(covariance))
    return Components(np.array([each * len(points)]), mean[None], covariance[None])
