"""Piecewise-constant density estimates of scalar labels: their edges, masses and tails."""

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.priors.support import TAIL_REACH, Support, tail_scales
from bpd_models.priors.tally import Tally

# Log prior odds against a change of level at any one edge; 4 to 6 give much the same density.
_CHANGE_PENALTY = 5.0
_MOST_CELLS = 68
# In nats over all the labels: two cells that differ by less are one.
_NEGLIGIBLE = 0.01
# A tail is exponential with a scale that is known from about this many gaps, which is a Lomax law.
_TAIL_SHAPE = 4.0
_FEW_LABELS = 100


def rank_levels(total: float, n_cells: int) -> np.ndarray:
    """Quantile levels that crowd towards both ends, down to the last few labels."""
    outermost = special.ndtri(1 - min(1.5 / total, 0.25))
    tails = special.ndtr(np.linspace(-outermost, outermost, n_cells // 2))
    return np.union1d(tails, np.linspace(0, 1, n_cells // 2 + 1)[1:-1])


def adaptive_edges(tally: Tally, step: float) -> np.ndarray:
    """Edges at quantiles, on an even grid and on both sides of wide gaps.

    They lie midway between labels, so that rounded labels give no comb. On a lattice with the given
    `step` they lie midway between its points, and the most frequent points get a cell each.
    """
    values, gaps = tally.values, np.diff(tally.values)
    ends = values[[0, -1]] + np.array([-0.5, 0.5]) * step
    if not len(gaps):
        return np.unique(ends)
    size = int(np.clip(2 * np.sqrt(tally.total), 8, 128))
    even = np.searchsorted(values, np.linspace(tally.bulk[0], tally.bulk[1], size)[1:-1]) - 1
    at = np.clip(np.r_[tally.positions(rank_levels(tally.total, size)), even], 0, len(gaps) - 1)
    widest = np.argsort(-gaps, kind="stable")[:4]
    widest = widest[gaps[widest] > 0.05 * np.ptp(tally.bulk)]
    around = np.pad(gaps, 3, constant_values=np.inf)[widest[:, None] + np.arange(7)]
    # A margin is the usual gap on its own side of the wide one.
    left, right = (np.median(side, axis=1) for side in (around[:, :3], around[:, 4:]))
    is_wide = 4 * np.stack([left, right]) < gaps[widest]
    margins = np.stack([values[widest] + left, values[widest + 1] - right])[is_wide]
    inner = np.r_[values[at] + gaps[at] / 2, margins]
    if step:
        frequent = np.argsort(-tally.counts, kind="stable")[:24]
        frequent = values[frequent[tally.counts[frequent] >= max(3, 0.004 * tally.total)]]
        places = (np.r_[inner, frequent, frequent - step] - values[0]) / step
        places = np.unique(np.floor(places + 1e-3).clip(-1, round(np.ptp(values) / step)))
        return values[0] + step * (np.union1d(places, [-1, round(np.ptp(values) / step)]) + 0.5)
    return np.unique(np.r_[inner, ends])


def even_edges(tally: Tally, n_bins: int, step: float) -> np.ndarray:
    """About `n_bins` equal bins; for labels on a lattice, a whole number of its steps each."""
    ends, covered = tally.extent, tally.binned_range
    # Any labels beyond get ever wider bins.
    outer = [
        np.geomspace(np.ptp(covered) / n_bins, gap, n_bins // 10 + 2)[1:-1]
        if gap > np.ptp(covered) / n_bins
        else np.empty(0)
        for gap in np.abs(ends - covered)
    ]
    edges = np.r_[covered[0] - outer[0], covered[1] + outer[1]]
    if not step:
        # The greatest ordinary label belongs to the last equal bin, and not to the next one.
        high = min(covered[1] + 1e-9 * np.ptp(covered), ends[1])
        return np.unique(np.r_[edges, ends, np.linspace(covered[0], high, n_bins + 1)])
    first, last, end = np.round((np.r_[covered, tally.values[-1]] - tally.values[0]) / step).clip(0)
    even = np.arange(first, min(last, end) + 1, np.ceil((last - first + 1) / n_bins))
    places = np.r_[0, even, np.round((edges - tally.values[0]) / step), end + 1]
    return tally.values[0] + step * (np.unique(places.clip(0, end + 1)) - 0.5)


def cell_counts(tally: Tally, edges: np.ndarray) -> np.ndarray:
    """The number of labels in each cell."""
    return np.histogram(tally.values, edges, weights=tally.counts)[0]


def averaged_histogram(tally: Tally, edges: np.ndarray) -> np.ndarray:
    """Cell masses averaged over every way of merging neighbouring cells into flat blocks.

    A block of width w that holds c labels has marginal likelihood ∝ Γ(c + ½) w^−c and mean
    intensity (c + ½) / w. Forward and backward sums give each block's posterior probability, so
    the average is smooth where the labels are, and keeps the jumps that they support.
    """
    cumulative = np.r_[0.0, np.cumsum(cell_counts(tally, edges))]
    size = len(edges)
    is_block = np.triu(np.ones((size, size), dtype=bool), 1)
    counts = np.where(is_block, cumulative - cumulative[:, None], 0.0)
    widths = np.where(is_block, edges - edges[:, None], 1.0)
    score = special.gammaln(counts + 0.5) - counts * np.log(widths) - _CHANGE_PENALTY
    forward, backward = np.zeros(size), np.zeros(size)
    for j in range(1, size):
        forward[j] = np.logaddexp.reduce(forward[:j] + score[:j, j])
        backward[-1 - j] = np.logaddexp.reduce(score[-1 - j, -j:] + backward[-j:])
    log_posterior = np.where(is_block, forward[:, None] + score + backward - forward[-1], -np.inf)
    intensity = np.exp(log_posterior) * (counts + 0.5) / widths
    # Cell j lies in the blocks that start at or before edge j and end after it.
    covering = np.triu(np.cumsum(intensity, axis=0), 1).sum(axis=1)[:-1]
    return covering * np.diff(edges)


def merged(edges: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join the neighbouring cells that differ least, until few enough are left."""
    while len(mass) > 1:
        widths, pairs = np.diff(edges), mass[1:] + mass[:-1]
        own = special.xlogy(mass, mass / widths)
        loss = own[1:] + own[:-1] - special.xlogy(pairs, pairs / (widths[1:] + widths[:-1]))
        # The second term settles ties, which rounding would otherwise do.
        j = int(np.argmin(loss + 1e-6 * pairs))
        if len(mass) <= _MOST_CELLS and loss[j] > _NEGLIGIBLE:
            break
        edges, mass = np.delete(edges, j + 1), np.r_[mass[:j], pairs[j], mass[j + 2 :]]
    return edges, mass


def moment_matched(
    tally: Tally, edges: np.ndarray, mass: np.ndarray, tails: np.ndarray, step: float
) -> np.ndarray:
    """Tilt the masses and tails by exp(a y + b y²) towards the labels' own mean and variance.

    The shifted likelihood confounds that tilt with the evidence, so with weak features an error
    of 1% in the prior's variance would move the fitted slope by several times as much. Among few
    labels the tails still add to the variance, as new labels spread more than those seen.
    """
    low, high = tally.bulk + np.array([-0.5, 0.5]) * step
    scaled = (2 * edges - low - high) / (high - low)
    centres, widths = (scaled[1:] + scaled[:-1]) / 2, np.diff(scaled)
    # The cell of an outlier would be all that the variance reflects.
    near = (scaled[:-1] > -4) & (scaled[1:] < 4)
    terms = np.stack([np.ones_like(centres), centres, centres**2 + widths**2 / 12]) * near
    kept = near[np.searchsorted(edges[1:-1], tally.values, side="right")]
    if not kept.any():
        return mass + tails
    values = (2 * tally.values[kept] - low - high) / (high - low)
    powers = np.stack([values**0, values, values**2 + (2 * step / (high - low)) ** 2 / 12])
    own, extra = np.average(powers, 1, tally.counts[kept]), few_labels(tally.total) * tails
    mass = mass + tails
    wanted = own * (near @ (mass - extra)) + terms @ extra
    tilt = np.zeros(3)
    for _ in range(8):
        tilted = mass * np.exp(tilt @ terms)
        # A weak normal prior on the tilt settles it where the cells cannot match the moments.
        gradient = wanted - terms @ tilted - tilt / 4
        tilt += np.linalg.solve(terms * tilted @ terms.T + np.eye(3) / 4, gradient).clip(-1, 1)
    return mass * np.exp(tilt @ terms)


def few_labels(total: float) -> float:
    """The share of its tails' extra variance that a fitted prior keeps: near one for few labels."""
    return _FEW_LABELS / (_FEW_LABELS + total)


def adaptive_histogram(
    support: Support, bounds: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Edges and masses of the default estimate, whose cells follow the labels.

    n continuous labels enclose n − 1 gaps, so the two outermost labels count half.
    """
    tally, step = support.rest, support.step
    edges, mass = adaptive_edges(tally, step), np.empty(0)
    if len(edges) > 1:
        counts = tally.counts.copy()
        counts[[0, -1]] -= np.minimum(counts[[0, -1]], 1.0) / 2 * (not step)
        edges, mass = merged(edges, averaged_histogram(Tally(tally.values, counts), edges))
        mass *= counts.sum() / mass.sum()
    edges, mass, tails = with_tails(edges, mass, support, bounds)
    return edges, moment_matched(tally, edges, mass, tails, step)


def smoothed_counts(
    support: Support, edges: np.ndarray, smoothing: str, bandwidth: float | None
) -> np.ndarray:
    """Smoothed counts in the bins of the ordinary labels, and plain counts in any far beyond."""
    rest, (low, high) = support.rest, support.labels.binned_range
    among = (rest.values >= low) & (rest.values <= high)
    if among.all() or not among.any():
        return _smoothed(rest, edges, smoothing, bandwidth)
    first = np.searchsorted(edges, low, side="right") - 1
    last = max(np.searchsorted(edges, high), first + 1)
    mass = cell_counts(Tally(rest.values[~among], rest.counts[~among]), edges)
    ordinary = Tally(rest.values[among], rest.counts[among])
    mass[first:last] += _smoothed(ordinary, edges[first : last + 1], smoothing, bandwidth)
    return mass


def _smoothed(
    tally: Tally, edges: np.ndarray, smoothing: str, bandwidth: float | None
) -> np.ndarray:
    match smoothing:
        case "adaptive":
            return averaged_histogram(tally, edges)
        case "histogram":
            return cell_counts(tally, edges)
        case "kde":
            return kernel_smoothed(tally, edges, bandwidth)
        case "lds":
            return label_smoothed(tally, edges, bandwidth)
    raise ValueError(
        f"smoothing must be 'adaptive', 'histogram', 'kde' or 'lds', not {smoothing!r}"
    )


def kernel_smoothed(tally: Tally, edges: np.ndarray, bandwidth: float | None) -> np.ndarray:
    """Cell masses of a Gaussian kernel density estimate, by default at Silverman's bandwidth.

    Each kernel is renormalised over the cells, so that no mass is lost at the ends.
    """
    if bandwidth is None:
        first, third = tally.values[tally.positions(np.array([0.25, 0.75]))]
        spread = (third - first) / 1.34 or np.ptp(tally.bulk) / 4
        bandwidth = max(0.9 * spread * tally.total**-0.2, tally.resolution / 2)
    centres = tally.thinned(2048)
    return _spread(centres.values, centres.counts, edges, bandwidth)


def label_smoothed(tally: Tally, edges: np.ndarray, bandwidth: float | None) -> np.ndarray:
    """Label distribution smoothing: the histogram blurred by a Gaussian, by default of 2 bins."""
    bandwidth = 2 * float(np.median(np.diff(edges))) if bandwidth is None else bandwidth
    return _spread((edges[1:] + edges[:-1]) / 2, cell_counts(tally, edges), edges, bandwidth)


def _spread(at: np.ndarray, counts: np.ndarray, edges: np.ndarray, bandwidth: float) -> np.ndarray:
    if not bandwidth > 0:
        raise ValueError(f"bandwidth must be positive, in the labels' units, not {bandwidth}")
    z = (edges - at[:, None]) / bandwidth
    return counts @ special.softmax(GAUSSIAN.log_masses(NUMPY, z), axis=1)


def with_tails(
    edges: np.ndarray, mass: np.ndarray, support: Support, bounds: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Extended edges, the masses on them, and tails of one more label beyond each end.

    A new label is as likely to be the least or the greatest as to fall in any one gap. A tail stops
    at a bound or a limit, and a side with no room gets none.
    """
    rest, step = support.rest, support.step
    starts = rest.values[[0, -1]] + np.array([-0.5, 0.5]) * step
    # Beside a shared value the other labels may be very few, and their gaps all small by chance.
    least = min(3.0 / rest.total, 1.0) if support.shared.any() else 0.5 / rest.total
    scales = tail_scales(rest, max(step / 2, least * np.ptp(support.labels.bulk)))
    stops = support.limits if bounds is None else np.clip(support.limits, *bounds)
    room = np.abs(stops - rest.values[[0, -1]])
    reach = np.minimum(np.outer(scales, TAIL_REACH), room[:, None])
    if step:
        reach = step * np.floor(np.minimum(np.ceil(reach / step), room[:, None] / step) + 1e-6)
    below, above = starts[0] - reach[0], starts[1] + reach[1]
    outer = np.r_[below[below < edges[0] - step / 4], above[above > edges[-1] + step / 4]]
    # A subtraction may have rounded past the limit.
    extended = np.union1d(edges, outer if step else np.clip(outer, *stops))
    inner, tails = np.zeros((2, len(extended) - 1))
    inner[np.searchsorted(extended, edges[:-1])] = mass
    for sign, start, scale in zip((-1, 1), starts, scales, strict=True):
        beyond = np.maximum(sign * (extended - start) - 1e-6 * step, 0.0)
        tail = np.abs(np.diff((1 + beyond / (_TAIL_SHAPE * scale)) ** -_TAIL_SHAPE))
        tails += tail / max(tail.sum(), 0.5)
    return extended, inner, tails
