"""One label's target prior: balanced, cut to bounds, and moved to the labels that can occur."""

from dataclasses import replace
from typing import Any

import numpy as np

from bpd_models.labels import LabelSummary, show
from bpd_models.priors import Binned, GaussianMixture, LabelPrior, Uniform
from bpd_models.priors.binned import FINE_LATTICE, snapped

OPEN = np.array([-np.inf, np.inf])
# An open end of a flat prior lies this many label scales away. That is as good as infinite, and
# cells keep their precision.
_OPEN_END = 1e6
_LOG_CELLS = 48
# Under "balanced" no training label carries more than this share of the mass or, among few labels,
# more than twice its even share.
_GREATEST_SHARE = 0.01


def balanced_prior(
    train: LabelPrior | None,
    labels: LabelSummary,
    bounds: np.ndarray,
    label_scale: str,
    extrapolates: bool,
) -> tuple[LabelPrior, np.ndarray, str]:
    """One label's balanced prior, the ends of it that are defaults, and words that describe it."""
    in_logs = label_scale == "log"
    words = "flat in log y" if in_logs else "flat"
    if in_logs and labels.low <= 0 and not bounds[0] > 0:
        raise ValueError(
            f"label_scale='log' needs positive labels, but the least is {labels.low:g}: add a "
            "constant to the labels, or use label_scale='linear'"
        )
    if extrapolates:
        bounds = narrowed_ends(bounds, train)
    if extrapolates or np.isfinite(bounds).all():
        low, high = finite_ends(bounds, labels)
        flat: LabelPrior = Uniform(low, high)
        if in_logs:
            edges = np.geomspace(low if low > 0 else labels.low / 2, high, _LOG_CELLS + 1)
            flat = Binned(edges, -np.log(np.diff(edges)), bounds)
        prior = with_atoms_of(train, flat)
        words += f" from {show(bounds[0])} to {show(bounds[1])}"
        words = "flat everywhere" if np.isinf(bounds).all() else words
        return (
            prior,
            OPEN,
            words + ", over the labels' steps" * bool(prior.atoms and prior.atoms.spacing),
        )
    if train is None:
        train = Binned.fit(
            np.linspace(labels.low, labels.high, max(labels.count, 1)) + 1e-9 * labels.scale
        )
    count = train.count or labels.count
    ends = np.array([max(bounds[0], 0.0), bounds[1]]) if in_logs else bounds
    cells = cut_to_bounds(train, ends, True).to_binned()
    if in_logs and (cells.atoms is None or cells.atoms.rest):
        finer = np.geomspace(labels.low, labels.high, _LOG_CELLS)[1:-1].clip(*cells.edges[[0, -1]])
        finer = finer[np.abs(finer[:, None] / cells.edges[1:] - 1).min(axis=1) > 1e-3]
        cells = cells.to_binned(np.union1d(cells.edges, finer))
    prior = _with_lighter_tails(cells.flattened(min(1 / (_GREATEST_SHARE * count), 0.5), in_logs))
    is_default = np.isinf(narrowed_ends(bounds, train))
    words += " where there are labels to learn from, and like them where they thin out"
    return prior, np.where(is_default, [labels.low, labels.high], OPEN), words


def _with_lighter_tails(flat: Binned) -> Binned:
    """Beyond the labels, the density times the share of that tail which lies still further out.

    That halves a tail's shape. Flattening has multiplied its mass, so that it would otherwise
    decide every mean, from where there is no label to learn from.
    """
    if flat.extent is None:
        return flat
    table, (low, high) = flat.cumulative, flat.extent

    def log_share(y: np.ndarray) -> np.ndarray:
        left = np.where(y < low, table.below(y), table.above(y)) + 1e-300
        whole = np.where(y < low, table.below(low), table.above(high)) + 1e-300
        return np.where((y < low) | (y > high), np.log(left / whole), 0.0)

    return flat.reweighted(log_share)


def cut_to_bounds(prior: Any, bounds: np.ndarray, at_limits: bool) -> Any:
    """A scalar prior within `bounds` [2]. A mixture's components also end at its own limits."""
    if at_limits and isinstance(prior, GaussianMixture) and prior.limits is not None:
        bounds = np.clip(narrowed_ends(bounds, prior), *bounds)
    own = OPEN if prior.bounds is None else prior.bounds
    if own[0] >= bounds[0] and own[1] <= bounds[1]:
        return prior
    return (prior.to_binned() if isinstance(prior, Uniform) else prior).truncated(bounds)


def with_atoms_of(train: LabelPrior | None, prior: Any) -> Any:
    """A scalar prior without atoms, moved to the labels that `train` says can occur.

    An atom gets the prior's density there times the stretch of labels that it counts as. Beside a
    density it gets no more than it had in training.
    """
    if train is None or train.atoms is None or prior.atoms is not None:
        return prior
    cells, seen = prior.to_binned(), train.atoms
    values, masses, rest = np.empty(0), np.empty(0), float(bool(seen.rest or seen.spacing))
    if not seen.spacing or np.ptp(np.asarray(train.extent)) > FINE_LATTICE * seen.spacing:
        values, density = seen.points, np.exp(prior.log_prob(seen.points))
        masses = (
            np.minimum(density * train.to_binned().atom_width, seen.masses) if rest else density
        )
        if not (rest or masses.any()):
            raise ValueError("the target prior has no mass at any value that the labels take")
    atoms = replace(seen, values=values, masses=masses, rest=rest, units=np.array([0.0, 1.0]))
    if not seen.spacing:
        return replace(cells, atoms=atoms)
    atoms = replace(atoms, lattice=np.array([seen.at(0.0), seen.spacing]))
    edges = snapped(cells.edges, atoms)
    # Every point of a new cell lies in the same old cell as its first.
    first = atoms.restored(edges[:-1] + seen.spacing / 2).clip(*cells.edges[[0, -1]])
    rounded = replace(cells, edges=edges, log_density=cells.log_prob(first), atoms=atoms)
    return rounded.listed(seen.points)


def finite_ends(ends: np.ndarray, labels: LabelSummary) -> np.ndarray:
    """Bounds with every open end replaced by a finite one that is out of reach."""
    reach = np.maximum(_OPEN_END * labels.scale, 2 * (labels.high - labels.low))
    far = labels.shift + np.multiply.outer([-1, 1], reach)
    return np.where(np.isinf(ends), far, ends)


def narrowed_ends(ends: np.ndarray, prior: LabelPrior | None) -> np.ndarray:
    """Bounds [2] with an open end closed at the prior's limit, if that leaves any room."""
    limits = None if prior is None else prior.limits
    closed = ends if limits is None else np.where(np.isinf(ends), limits, ends)
    return closed if closed[0] < closed[1] else ends
