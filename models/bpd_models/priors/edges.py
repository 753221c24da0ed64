"""Where the edges of the cells go, when scalar labels are binned."""

import numpy as np
from scipy import special

from bpd_models.priors.tally import Tally

# In units of the label range. The last is far enough that no finite label is impossible.
_TAIL_REACH = np.array([0.25, 0.5, 1, 2, 4, 16, 1e3, 1e12])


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
