"""A scalar prior as one table of cumulative sums, from which all of its summaries are read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bpd_models.priors.atoms import Atoms

_EPS = float(np.finfo(float).eps)


@dataclass(frozen=True, eq=False)
class Cumulative:
    """Pieces with the probabilities `mass` [P], each flat between two of the `edges` [P + 1].

    A piece of no width is an atom. If the `atoms` have a lattice, the others are rounded to it.

    >>> table = Cumulative.of(np.array([0.0, 2.0]), np.ones(1), Atoms([1.0], [0.5], rest=0.5))
    >>> table.quantile(np.array([0.1, 0.3, 0.7, 0.9])).round(6)
    array([0.4, 1. , 1. , 1.6])
    """

    edges: np.ndarray
    mass: np.ndarray
    atoms: Atoms | None = None

    @classmethod
    def of(cls, edges: np.ndarray, mass: np.ndarray, atoms: Atoms | None = None) -> Self:
        """From cells with the given masses, beside any listed atoms."""
        listed = atoms or Atoms([], [], rest=1.0)
        # Moments are summed outwards from zero, so that is an edge too.
        parted = np.union1d(edges, np.r_[listed.points, np.clip(0.0, edges[0], edges[-1])])
        density = np.r_[0.0, listed.rest * mass / np.diff(edges), 0.0]
        mass = density[np.searchsorted(edges, parted[:-1], side="right")] * np.diff(parted)
        at = np.searchsorted(parted, listed.points)
        edges, mass = np.insert(parted, at, listed.points), np.insert(mass, at, listed.masses)
        first, last = np.flatnonzero(mass)[[0, -1]]
        return cls(edges[first : last + 2], mass[first : last + 1] / mass.sum(), atoms)

    @property
    def spacing(self) -> float:
        """The step to which the pieces of some width are rounded, or 0."""
        return float(self.atoms.spacing) if self.atoms and self.atoms.rest else 0.0

    def position(self, y: np.ndarray) -> np.ndarray:
        """The place among the pieces that has just the labels up to `y` at or below it."""
        return y if self.atoms is None else self.atoms.just_above(y)

    def below(self, position: np.ndarray) -> np.ndarray:
        """The mass up to a position."""
        return np.interp(position, self.edges, self._below, left=0.0)

    def above(self, position: np.ndarray) -> np.ndarray:
        """The mass beyond a position, which keeps its digits where `below` is near one."""
        return np.interp(position, self.edges, self._above, left=1.0)

    def quantile(self, below: np.ndarray, above: np.ndarray | None = None) -> np.ndarray:
        """The least label with the mass `below` up to it, and so `above` beyond it."""
        # The levels move by a rounding error, so that the top of an atom's jump is that atom.
        above = 1 - below + 4 * _EPS * (below < 1) if above is None else above
        edges = self.edges[::-1]
        lower = np.interp(-below * (1 - 4 * _EPS), -self._below[::-1], edges)
        found = np.where(below <= 0.5, lower, np.interp(above, self._above[::-1], edges))
        if not (self.atoms and self.spacing):
            return found
        # The very start of a cell would be rounded to the lattice point before it.
        return self.atoms.rounded(np.maximum(found, self.edges[0] + 1e-3 * self.spacing))

    def parted(self, positions: np.ndarray) -> np.ndarray:
        """The ends and the mass [3, pieces] of the pieces that have mass, parted at positions."""
        new = np.setdiff1d(np.clip(positions, self.edges[0], self.edges[-1]), self.edges)
        at = np.searchsorted(self.edges, new)
        edges, old = (
            np.insert(self.edges, at, new),
            np.insert(np.arange(len(self.mass)), at, at - 1),
        )
        widths = np.diff(self.edges)[old]
        shares = np.divide(np.diff(edges), widths, out=np.ones(len(old)), where=widths > 0)
        mass = shares * self.mass[old]
        return np.array([edges[:-1], edges[1:], mass])[:, mass > 0]

    def moments(self) -> tuple[float, float]:
        """The mean and the variance."""
        mean = self.mass @ self._middles
        return mean, self.mass @ ((self._middles - mean) ** 2 + self._variances)

    def partial_moments(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The integrals of y and of y² from zero to each position."""
        # Interpolation searches from its last result, which is quick for sorted positions.
        piece = np.interp(position, self.edges, np.arange(1, len(self.edges) + 1), 0).astype(int)
        start, density, first, second = (each.take(piece) for each in self._from_zero)
        width = np.clip(position, self.edges[0], self.edges[-1]) - start
        mass, middle = density * width, start + width / 2
        return first + mass * middle, second + mass * (middle**2 + self._variance(width))

    @cached_property
    def _below(self) -> np.ndarray:
        return np.minimum(np.r_[0.0, np.cumsum(self.mass)[:-1], 1.0], 1.0)

    @cached_property
    def _above(self) -> np.ndarray:
        return np.r_[np.cumsum(self.mass[::-1])[::-1], 0.0]

    @property
    def _middles(self) -> np.ndarray:
        return (self.edges[1:] + self.edges[:-1]) / 2

    @property
    def _variances(self) -> np.ndarray:
        widths = np.diff(self.edges)
        return self._variance(widths) * (widths > 0)

    def _variance(self, width: np.ndarray) -> np.ndarray:
        return (width**2 - self.spacing**2) / 12

    @cached_property
    def _from_zero(self) -> np.ndarray:
        """Each piece's end nearer to zero, its density, and the partial moments at that end.

        There is an empty piece before the first and after the last, so the shape is [4, P + 2].
        """
        widths, negative = np.diff(self.edges), self._middles < 0
        terms = self.mass * np.array([self._middles, self._middles**2 + self._variances])
        up = np.cumsum(np.pad(terms * ~negative, ((0, 0), (1, 0))), axis=1)
        down = np.cumsum(np.pad(terms * negative, ((0, 0), (0, 1)))[:, ::-1], axis=1)[:, ::-1]
        near = np.r_[0, np.arange(len(widths)) + negative, len(widths)]
        density = np.pad(self.mass / np.where(widths > 0, widths, np.inf), 1)
        return np.vstack([self.edges[near], density, (up - down)[:, near]])
