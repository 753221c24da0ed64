"""Piecewise-constant density estimates of scalar labels: their edges, masses and tails."""

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.priors.support import Support
from bpd_models.priors.tails import tail_shares
from bpd_models.priors.tally import Tally

# Log prior odds against a change of level at any one edge; 4 to 6 give much the same density.
_CHANGE_PENALTY = 5.0
_MOST_CELLS = 80
# In nats over all the labels: two cells that differ by less are one. A pair of cells counts as
# holding a few labels at least, since those in a tail hold much of the mean.
_NEGLIGIBLE, _FEW_LABELS = 0.01, 3.0
# A tail has this many cells up to the last label, and as many beyond it.
_TAIL_CELLS = 12

MOST_LISTED = 128
"""A lattice of up to this many points is listed atom by atom."""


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
    """About `n_bins` equal bins of the ordinary labels; on a lattice, of whole steps each."""
    low, high = tally.binned_range
    if not step:
        # The greatest ordinary label belongs to the last equal bin, and not to the next cell.
        return np.linspace(low, min(high + 1e-9 * (high - low), tally.extent[1]), n_bins + 1)
    first, last = np.round((np.clip([low, high], *tally.values[[0, -1]]) - tally.values[0]) / step)
    even = np.arange(first, last + 1, np.ceil((last - first + 1) / n_bins))
    return tally.values[0] + step * (np.r_[even, last + 1] - 0.5)


def cell_counts(tally: Tally, edges: np.ndarray) -> np.ndarray:
    """The number of labels in each cell."""
    return np.histogram(tally.values, edges, weights=tally.counts)[0]


def averaged_histogram(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Cell masses averaged over every way of merging neighbouring cells into blocks.

    Within a block, masses are proportional to the cells' `sizes`, such as their widths. A block of
    size w that holds c labels has marginal likelihood ∝ Γ(c + ½) w^−c and mean intensity
    (c + ½) / w. Forward and backward sums give each block's posterior probability, so the average
    is smooth where the labels are, and keeps the jumps that they support.
    """
    size = len(counts) + 1
    is_block = np.triu(np.ones((size, size), dtype=bool), 1)
    counts, widths = (np.cumsum(is_block * np.r_[0.0, each], axis=1) for each in (counts, sizes))
    widths[~is_block] = 1.0
    score = special.gammaln(counts + 0.5) - counts * np.log(widths) - _CHANGE_PENALTY
    forward, backward = np.zeros(size), np.zeros(size)
    for j in range(1, size):
        forward[j] = np.logaddexp.reduce(forward[:j] + score[:j, j])
        backward[-1 - j] = np.logaddexp.reduce(score[-1 - j, -j:] + backward[-j:])
    log_posterior = np.where(is_block, forward[:, None] + score + backward - forward[-1], -np.inf)
    intensity = np.exp(log_posterior) * (counts + 0.5) / widths
    # Cell j lies in the blocks that start at or before edge j and end after it.
    covering = np.triu(np.cumsum(intensity, axis=0), 1).sum(axis=1)[:-1]
    return covering * sizes


def merged(edges: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join the neighbouring cells that differ least, until few enough are left."""
    while len(mass) > 1:
        widths, pairs = np.diff(edges), mass[1:] + mass[:-1]
        own = special.xlogy(mass, mass / widths)
        loss = own[1:] + own[:-1] - special.xlogy(pairs, pairs / (widths[1:] + widths[:-1]))
        loss *= np.maximum(_FEW_LABELS / np.maximum(pairs, 1e-300), 1.0)
        # The second term settles ties, which rounding would otherwise do.
        j = int(np.argmin(loss + 1e-6 * pairs))
        if len(mass) <= _MOST_CELLS and loss[j] > _NEGLIGIBLE:
            break
        edges, mass = np.delete(edges, j + 1), np.r_[mass[:j], pairs[j], mass[j + 2 :]]
    return edges, mass


def adaptive_histogram(
    support: Support, bounds: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Edges and masses, in labels, of the default estimate.

    A block of the averaged histogram is flat among the labels, and has the shape of their Pareto
    law in a tail. So the tail is that law unless the labels speak against it, as a cluster does.
    """
    tally, edges = support.rest, _edges_with_tails(support, bounds)
    sizes, middles = np.diff(edges), (edges[1:] + edges[:-1]) / 2
    for sign, tail in zip((-1, 1), support.tails, strict=True):
        if tail is not None:
            # The law's masses, in units that make its density one at the threshold.
            masses = tail.scale * np.abs(np.diff(np.exp(tail.log_survival(sign * edges))))
            sizes = np.where(sign * middles > tail.threshold, masses, sizes)
    # No label tells the cells beyond the last one apart, so they are always in one block.
    low, high = support.labels.extent
    first, last = np.sum(edges[1:] <= low) - 1, np.sum(edges[:-1] < high)
    group = np.clip(np.arange(len(sizes)), first, last)
    group, sizes = group - group[0], np.maximum(sizes, 1e-200)
    totals = np.bincount(group, sizes)
    mass = averaged_histogram(np.bincount(group, cell_counts(tally, edges)), totals)
    mass = sizes * (mass / totals)[group]
    return merged(edges, mass * tally.total / mass.sum())


def _edges_with_tails(support: Support, bounds: np.ndarray | None) -> np.ndarray:
    """`adaptive_edges`, and those of each tail as far as a bound or a limit."""
    step, ends = support.step, support.labels.values[[0, -1]]
    stops = support.limits if bounds is None else np.clip(support.limits, *bounds)
    if support.n_points <= MOST_LISTED / 2:
        # A short lattice stays short enough to be listed.
        room = step * ((MOST_LISTED - support.n_points) // np.sum(stops != ends).clip(1))
        stops = np.clip(stops, ends[0] - room, ends[1] + room)
    edges = [adaptive_edges(support.rest, step), ends + np.array([-0.5, 0.5]) * step]
    for sign, tail in zip((-1, 1), support.tails, strict=True):
        if tail is not None:
            spread = np.geomspace(tail.scale, tail.scale + tail.last - tail.threshold, _TAIL_CELLS)
            outer = tail.beyond(tail_shares(support.labels.total, _TAIL_CELLS)[1:])
            edges.append(sign * np.r_[(spread - tail.scale + tail.threshold)[:-1], outer])
    if not step:
        # Edges that rounding alone parts would merge in other units.
        found = np.unique(np.clip(np.concatenate(edges), *stops))
        found = found[np.diff(found, append=np.inf) > 1e-9 * support.labels.resolution]
        return np.r_[min(found[0], ends[0]), found[1:]] if len(found) > 1 else support.labels.extent
    first, last = np.ceil((stops[0] - ends[0]) / step - 1e-6), (stops[1] - ends[0]) / step + 1e-6
    places = np.round((np.concatenate(edges) - ends[0]) / step + 0.5 + 1e-3)
    return ends[0] + step * (np.unique(np.clip(places, first, np.floor(last) + 1)) - 0.5)


def smoothed_counts(
    tally: Tally, edges: np.ndarray, smoothing: str, bandwidth: float | None
) -> np.ndarray:
    """Those of the labels between the outer edges."""
    if not (among := (tally.values >= edges[0]) & (tally.values <= edges[-1])).any():
        return np.zeros(len(edges) - 1)
    tally = Tally(tally.values[among], tally.counts[among])
    match smoothing:
        case "adaptive":
            return averaged_histogram(cell_counts(tally, edges), np.diff(edges))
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
) -> tuple[np.ndarray, np.ndarray]:
    """Cells and their masses, with the default estimate added beyond them or beyond the labels."""
    own, own_mass = adaptive_histogram(support, bounds)
    ends = support.labels.values[[0, -1]] + np.array([-0.5, 0.5]) * support.step
    ends, margin = np.clip(ends, edges[0], edges[-1]), support.step / 4
    extended = np.union1d(edges, own[(own < edges[0] - margin) | (own > edges[-1] + margin)])
    below = np.r_[0.0, np.cumsum(own_mass)]
    outside = (np.minimum(extended, ends[0]), np.maximum(extended, ends[1]))
    total = sum(np.diff(np.interp(each, own, below)) for each in outside) + np.zeros(1)
    total[np.searchsorted(extended, edges[:-1])] += mass
    return extended, total
