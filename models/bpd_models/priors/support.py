"""What scalar labels say about their support: a lattice, shared values, limits and tails."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from bpd_models.priors.atoms import Atoms
from bpd_models.priors.tails import ParetoTail
from bpd_models.priors.tally import Tally

NATURAL_LIMITS = np.array([0.0, 1.0, 100.0])
"""Where amounts, shares and percentages end."""

# Beyond this, standardising a whole number loses the digits that tell it from its neighbours.
_LARGEST_WHOLE = 1e11
# Evenly spaced values that are not whole are a rating scale up to this many, and then a rounding.
_MOST_RATINGS = 32
_FEW_VALUES = 6
_MOST_SHARED, _LEAST_SHARE = 24, 0.004
_NEIGHBOURS = 10


@dataclass(frozen=True, eq=False)
class Support:
    """`labels` counts copies once. `shared` marks its values that many labels have in common.

    `lattice` is (origin, step) or None. `limits` [2] are infinite where the labels thin out. The
    `tails` are those of minus the labels and of the labels, and None where they end at a limit.
    """

    labels: Tally
    lattice: np.ndarray | None
    shared: np.ndarray
    limits: np.ndarray
    tails: tuple[ParetoTail | None, ParetoTail | None]

    @classmethod
    def of(cls, tally: Tally, open_ends: Any = False) -> Self:
        """Find the support. At any `open_ends` [2] only a natural limit can end it.

        >>> rain = Support.of(Tally.of([0, 0, 0, 0, 0.3, 1.2, 4.7, 0.8]))
        >>> rain.labels.values[rain.shared].tolist(), rain.limits.tolist()
        ([0.0], [0.0, inf])
        """
        tally = _without_light_ends(tally)
        lattice = _lattice(tally)
        shared = _shared(tally, lattice)
        if lattice is None and tally.rows is None and not shared.all():
            # Continuous labels repeat only as copies, which tell nothing new.
            tally = Tally(tally.values, tally.counts / tally.counts.min())
        return cls(
            tally, lattice, shared, *_ends(tally, lattice, shared, np.broadcast_to(open_ends, 2))
        )

    @property
    def step(self) -> float:
        return 0.0 if self.lattice is None else float(self.lattice[1])

    @property
    def n_points(self) -> float:
        """How many points of the lattice the labels span, and infinity without one."""
        return np.ptp(self.labels.values) / self.step + 1 if self.step else math.inf

    @property
    def rest(self) -> Tally:
        """The labels that the continuous part describes. If all are shared it only stands in."""
        kept = ~self.shared | self.shared.all()
        return Tally(self.labels.values[kept], self.labels.counts[kept])

    def unshared(self) -> Self:
        """The same support, with every label left to the continuous part."""
        return replace(self, shared=np.zeros_like(self.shared))

    def fields(self, rest: float) -> dict[str, Any]:
        """A fitted prior's fields, if its continuous part is worth `rest` labels."""
        labels, atoms = self.labels, None
        if self.shared.any() or self.lattice is not None:
            rest = 0.0 if self.shared.all() else rest
            atoms = Atoms(labels.values, labels.counts * self.shared, rest, self.lattice)
        count = np.array(labels.total)
        return {"extent": labels.extent, "atoms": atoms, "count": count, "limits": self.limits}


def _without_light_ends(tally: Tally) -> Tally:
    """Weighted labels at either end that add up to under a tenth of the mean are in the tail."""
    cumulative, least = np.cumsum(tally.counts), 0.1 * tally.total / tally.repeats.sum()
    kept = (cumulative >= least) & (tally.total - cumulative + tally.counts >= least)
    rows = None if tally.rows is None else tally.rows[kept]
    return Tally(tally.values[kept], tally.counts[kept], rows)


def _lattice(tally: Tally) -> np.ndarray | None:
    values, repeats = tally.values, tally.repeats
    whole = np.all(values % 1 == 0) and np.abs(values).max() < _LARGEST_WHOLE
    if len(values) > 1:
        steps = (values - values[0]) / np.diff(values).min()
        even = steps[-1] < _MOST_RATINGS and np.all(np.abs(steps - steps.round()) < 1e-4)
        # Any two values are evenly spaced, and a few whole numbers often are by chance.
        enough = repeats.sum() >= (4 if whole or len(values) == 2 else 2) * len(values)
        if even and enough and (len(values) > 2 or repeats.min() > 1):
            return np.array([values[0], np.ptp(values) / steps[-1].round()])
    return np.array([0.0, 1.0]) if whole and len(values) > 1 else None


def _shared(tally: Tally, lattice: np.ndarray | None) -> np.ndarray:
    """Values that repeat far more often than their neighbours, as copies and rounding do not."""
    values, repeats = tally.values, tally.repeats
    if lattice is None and len(values) <= _FEW_VALUES and np.median(repeats) >= 4:
        # Very few values with equal counts are as likely to be copies of a few labels.
        unequal = len(values) <= 3 or np.ptp(repeats) > 0
        if unequal and repeats.sum() >= 8 * len(values) * (len(values) > 1):
            return np.ones(len(values), dtype=bool)
    shared = np.zeros(len(values), dtype=bool)
    for i in np.argsort(-repeats, kind="stable")[: _MOST_SHARED * (len(values) > 1)]:
        others = np.r_[repeats[max(i - _NEIGHBOURS, 0) : i], repeats[i + 1 :][:_NEIGHBOURS]]
        # A resample repeats one label nine times with a chance of one in a million. A label that
        # is exactly zero, or a whole number at the end of the range, is no chance in itself.
        factor = 9
        if i in (0, len(values) - 1) and values[i] % 1 == 0:
            factor = 2 if values[i] == 0 else 3
        typical = np.quantile(others, 0.5, method="lower")
        shared[i] = repeats[i] >= max(factor * typical, _LEAST_SHARE * repeats.sum())
    return shared


def _ends(
    tally: Tally, lattice: np.ndarray | None, shared: np.ndarray, is_open: np.ndarray
) -> tuple[np.ndarray, tuple[ParetoTail | None, ParetoTail | None]]:
    values = tally.values
    is_yes_no = lattice is not None and len(values) == 2 and not is_open.any() and _is_yes_no(tally)
    if shared.all() or is_yes_no:
        margin = np.array([-1e-9, 1e-9]) * (len(values) == 1) * tally.resolution
        return values[[0, -1]] + margin, (None, None)
    step = 0.0 if lattice is None else lattice[1]
    low, below = _upper_end(tally.mirrored(), step, shared[0], NATURAL_LIMITS[:1], is_open[0])
    high, above = _upper_end(tally, step, shared[-1], NATURAL_LIMITS, is_open[1])
    # Steps that are never negative are counts, ratings, ages or prices.
    is_count = lattice is not None and values[0] >= 0
    return np.array([max(-low, 0.0) if is_count else -low, high]) + 0.0, (below, above)


def _is_yes_no(tally: Tally) -> bool:
    return tally.values.tolist() == [0, 1] or (tally.repeats.min() > 1 and tally.repeats.sum() >= 8)


def _upper_end(
    tally: Tally, step: float, last_is_shared: bool, natural: np.ndarray, is_open: bool
) -> tuple[float, ParetoTail | None]:
    """Where the labels stop, if they pile up against an edge there, or infinity; and their tail."""
    last, count = tally.values[-1], tally.counts[-1]
    if len(tally.values) == 1:
        return math.inf, ParetoTail.fit(tally, step)
    # The decay from the last value but one would have put several labels on the next point.
    expected_next = count * min(count / tally.counts[-2], 1.0) if step else 0.0
    if not is_open and (expected_next >= 4 or (last_is_shared and not step)):
        return last, None
    (mean, sd), tail = tally.units, ParetoTail.fit(tally, step)

    def chance(edge: float) -> float:
        """That as many normal labels with this mean and spread all stay below an edge."""
        return math.exp(tally.total * special.log_ndtr((edge + step / 2 - mean) / sd))

    end = float(tail.beyond(np.array([0.01]))[0])
    # Most labels that have one sign cannot have the other, so zero needs little evidence.
    edges = [e for e in natural if e >= last and chance(e) < (0.05 if e else 0.5)]
    if not is_open and chance(end) < 1e-3 and not (edges and edges[0] < end + sd):
        return (last + step * math.floor((end - last) / step) if step else end), tail
    return (edges[0] if edges else math.inf), tail
