"""Piecewise-constant density estimates of scalar labels: their edges, masses and tails."""

import numpy as np
from scipy import special

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.families import GAUSSIAN, LAPLACE
from bpd_models.priors.tally import Tally

# In units of the label range. The last is far enough that no finite label is impossible.
_TAIL_REACH = np.array([0.25, 0.5, 1, 2, 4, 16, 1e3, 1e12])
# Log prior odds against a change of level at any one edge; 4 to 6 give much the same density.
_CHANGE_PENALTY = 5.0
_MOST_CELLS = 68
# In nats over all the labels: two cells that differ by less are one.
_NEGLIGIBLE = 0.01


def rank_levels(total: float, n_cells: int) -> np.ndarray:
    """Quantile levels that crowd towards both ends, down to the last few labels."""
    outermost = special.ndtri(1 - min(1.5 / total, 0.25))
    tails = special.ndtr(np.linspace(-outermost, outermost, n_cells // 2))
    return np.union1d(tails, np.linspace(0, 1, n_cells // 2 + 1)[1:-1])


def outer_edges(tally: Tally, bounds: np.ndarray | None) -> np.ndarray:
    """Where the labels end: half a lattice step, or half a typical gap, past each extreme."""
    ends = tally.values[[0, -1]]
    gaps = np.diff(tally.values)
    margins = np.full(2, tally.resolution / 2)
    if len(gaps) and not tally.step:
        typical = np.array([np.median(gaps[:8]), np.median(gaps[-8:])])
        margins = np.where(tally.counts[[0, -1]] > 2, margins, np.maximum(margins, typical / 2))
    ends = ends + margins * [-1, 1]
    return ends if bounds is None else np.clip(ends, *bounds)


def adaptive_edges(tally: Tally, bounds: np.ndarray | None) -> np.ndarray:
    """Edges at quantiles, on an even grid, round repeated values and on both sides of gaps."""
    values, half = tally.values, tally.resolution / 2
    low, high = outer_edges(tally, bounds)
    gaps = np.diff(values)
    size = int(np.clip(2 * np.sqrt(tally.total), 8, 128))
    at = np.minimum(tally.positions(rank_levels(tally.total, size)), len(gaps) - 1)
    between = (values[at] + values[at + 1]) / 2 if len(gaps) else np.empty(0)
    grid = np.r_[between, np.linspace(*tally.core, size)[1:-1]]
    if tally.step:
        below = values[np.maximum(np.searchsorted(values, grid) - 1, 0)]
        grid = below + (np.floor((grid - below) / tally.step) + 0.5) * tally.step
    frequent = np.argsort(-tally.counts, kind="stable")[:24]
    spikes = values[frequent[tally.counts[frequent] >= max(3, 0.004 * tally.total)]]
    widest = np.argsort(-gaps, kind="stable")[:4]
    widest = widest[gaps[widest] > max(0.05 * np.ptp(tally.core), 4 * half)]
    margin = np.maximum(half, 0.0 if tally.step else np.ptp(tally.core) / (4 * tally.total))
    margin = np.minimum(margin, gaps[widest] / 4)
    shores = np.r_[values[widest] + margin, values[widest + 1] - margin]
    loose = np.r_[grid, shores]
    loose = loose[np.all(np.abs(loose[:, None] - spikes) > 1.01 * half, axis=1)]
    inner = np.unique(np.r_[loose, spikes - half, spikes + half])
    inner = inner[(inner > low + 0.1 * half) & (inner < high - 0.1 * half)]
    return np.r_[low, inner[np.diff(inner, prepend=-np.inf) > 0.1 * half], high]


def even_edges(tally: Tally, n_bins: int, bounds: np.ndarray | None) -> np.ndarray:
    """About `n_bins` equal bins; for labels on a lattice, a whole number of its steps each."""
    low, high = outer_edges(tally, bounds)
    if not tally.step:
        return np.linspace(low, high, n_bins + 1)
    start = tally.values[0] - tally.step / 2
    width = tally.step * np.ceil((high - start) / (tally.step * n_bins) - 1e-6)
    inner = start + width * np.arange(1, np.ceil((high - start) / width - 1e-6))
    return np.r_[low, inner, high]


def with_tail_edges(edges: np.ndarray, span: float, bounds: np.ndarray | None) -> np.ndarray:
    """Add growing cells on both sides, as far as the `bounds` or 10¹² times `span`."""
    reach = span * np.r_[1 / 64, 1 / 16, _TAIL_REACH]
    extended = np.r_[edges[0] - reach[::-1], edges, edges[-1] + reach]
    return np.unique(extended if bounds is None else np.clip(extended, *bounds))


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


def moment_matched(tally: Tally, edges: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Tilt the masses by exp(a y + b y²) towards the labels' own mean and variance.

    The shifted likelihood confounds that tilt with the evidence, so with weak features an error
    of 1% in the prior's variance would move the fitted slope by several times as much.
    """
    low, high = tally.core
    scaled = (2 * edges - low - high) / (high - low)
    centres, widths = (scaled[1:] + scaled[:-1]) / 2, np.diff(scaled)
    # The cell of an outlier would be all that the variance reflects.
    near = (scaled[:-1] > -2) & (scaled[1:] < 2)
    cell = np.searchsorted(edges[1:-1], tally.values, side="right")
    values = (2 * tally.values[near[cell]] - low - high) / (high - low)
    counts = tally.counts[near[cell]]
    spread = (2 * tally.step / (high - low)) ** 2 / 12
    wanted = np.array([counts.sum(), counts @ values, counts @ (values**2 + spread)])
    terms = np.stack([np.ones_like(centres), centres, centres**2 + widths**2 / 12]) * near
    tilt = np.zeros(3)
    for _ in range(8):
        tilted = mass * np.exp(tilt @ terms)
        # A unit normal prior on the tilt settles it where the cells cannot match the moments.
        gradient = wanted - terms @ tilted - tilt
        tilt += np.linalg.solve(terms * tilted @ terms.T + np.eye(3), gradient).clip(-1, 1)
    return mass * np.exp(tilt @ terms)


def with_shoulders(
    tally: Tally, edges: np.ndarray, mass: np.ndarray, bounds: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Put half a label just past each end, where the next record is likely to fall."""
    margins = np.abs(edges[[0, -1]] - tally.values[[0, -1]])
    open_ended = (tally.counts[[0, -1]] <= 2) & (tally.step == 0)
    below, above = np.outer(margins * open_ended, [4, 16])
    extended = np.r_[edges[0] - below[::-1], edges, edges[-1] + above]
    extended = extended if bounds is None else np.clip(extended, *bounds)
    kept = np.diff(extended) > 0
    return np.unique(extended), np.r_[0.15, 0.35, mass, 0.35, 0.15][kept]


def adaptive_histogram(tally: Tally, bounds: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Edges and masses of the default estimate, whose cells follow the labels."""
    edges = adaptive_edges(tally, bounds)
    edges, mass = merged(edges, averaged_histogram(tally, edges))
    edges, mass = with_shoulders(tally, edges, mass, bounds)
    return edges, moment_matched(tally, edges, mass)


def kernel_smoothed(tally: Tally, edges: np.ndarray, bandwidth: float | None) -> np.ndarray:
    """Cell masses of a Gaussian kernel density estimate, by default at Silverman's bandwidth.

    Each kernel is renormalised over the cells, so that no mass is lost at the ends.
    """
    if bandwidth is None:
        first, third = tally.values[tally.positions(np.array([0.25, 0.75]))]
        spread = (third - first) / 1.34 or np.ptp(tally.core) / 4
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


def with_wide_component(
    edges: np.ndarray,
    mass: np.ndarray,
    n_labels: float,
    core: tuple[float, float],
    bounds: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Edges and log densities after giving 1/(n + 1) of the mass to a wide Laplace component.

    It is centred on the range `core`, with a third of it as its scale. Much wider, and weak
    evidence for an extreme label would drag whole predictions far outside the range.
    """
    span = core[1] - core[0]
    extended = with_tail_edges(edges, span, bounds)
    z = (extended - (core[0] + span / 2)) / (span / 3)
    wide = LAPLACE.log_masses(NUMPY, z)
    inner = np.zeros(len(wide))
    inner[np.searchsorted(extended, edges[:-1])] = mass / mass.sum()
    with np.errstate(divide="ignore"):
        log_mass = np.logaddexp(np.log(n_labels * inner), special.log_softmax(wide))
    return extended, log_mass - np.log(np.diff(extended))
