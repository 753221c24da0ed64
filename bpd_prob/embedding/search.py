"""Choosing the kernel's width and the scales of R, Σ and the covariates by a closed-form score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bpd_models.backend import NUMPY
from bpd_models.pilot import Pilot
from bpd_models.programs.shrinkage import sampling_variance
from bpd_prob.embedding.design import Design

# Multiples of a candidate's own η and Σ, and of the scale at which the covariates together vary
# as much as the embedding does. Each search starts in the middle.
_MULTIPLES = tuple(4.0**power for power in range(-6, 7))
# More bags than this would only sharpen differences that no longer matter.
_MOST_BAGS = 4000
# A smaller gain in log score is a tie, and rounding must not settle it.
_WORTH_A_STEP = 0.05


class Candidate(NamedTuple):
    """A design, and the training bags' empirical embeddings [n, L] under it."""

    design: Design
    embeddings: np.ndarray


class Choice(NamedTuple):
    """A design, the training bags' features [n, d] under it, and the pilot fit to them."""

    design: Design
    features: np.ndarray
    pilot: Pilot


@dataclass(frozen=True, eq=False)
class Search:
    """The training bags' standardised labels, effective sizes and encoded covariates.

    `scales` holds the `noise` and `weight_scale` that the user fixed.
    """

    y: np.ndarray
    sizes: np.ndarray
    covariates: np.ndarray
    scales: Mapping[str, float | None]

    def best(
        self,
        candidates: Sequence[Callable[[], Candidate]],
        free_eta: bool = False,
        free_within: bool = False,
    ) -> Choice:
        """Climb to the best pilot score. Candidates go from narrow to wide, built on demand."""
        built = [cache(candidate) for candidate in candidates]
        free = free_eta, free_within, self.covariates.shape[1] > 0
        grids = [_MULTIPLES if searched else (1.0,) for searched in free]
        # Taken evenly through an order that the bags' own order has no part in.
        order = np.argsort(built[len(built) // 2]().embeddings.sum(axis=1), kind="stable")
        some = order[:: -(-len(order) // _MOST_BAGS)]

        def choice(rows: np.ndarray | slice, place: tuple[int, ...]) -> Choice:
            eta, within, spread = (grid[i] for grid, i in zip(grids, place[1:], strict=True))
            design, embeddings = built[place[0]]()
            return self._evaluate(design.scaled(eta, within), embeddings, spread, rows)

        shape = len(built), *map(len, grids)
        return choice(slice(None), _climb(lambda place: choice(some, place).pilot.score, shape))

    def _evaluate(
        self, design: Design, embeddings: np.ndarray, spread: float, rows: np.ndarray | slice
    ) -> Choice:
        y, sizes = self.y[rows], self.sizes[rows]
        embedded, covariates = design.embedded(embeddings[rows], sizes), self.covariates
        variance = embedded.var(axis=0).sum()
        scale = spread * np.sqrt(
            (variance if variance > 1e-20 else 1.0) / (covariates.shape[1] or 1)
        )
        design = replace(design, covariate_scale=float(scale))
        features = np.hstack([embedded, scale * covariates[rows]])
        if design.shrinkage is None:
            return Choice(design, features, Pilot.linear(features, y, **self.scales))
        data = design.uncertainty() | {"size": sizes, "outputs": outputs_of(y)}
        variance_of = partial(sampling_variance, NUMPY, data=data)
        return Choice(design, features, Pilot.reweighted(features, y, variance_of, **self.scales))


def outputs_of(y: np.ndarray) -> int | None:
    """A program's "outputs": None for labels [n], and D for labels [n, D]."""
    return y.shape[1] if y.ndim == 2 else None


def _climb(score: Callable[[tuple[int, ...]], float], shape: tuple[int, ...]) -> tuple[int, ...]:
    """A local maximum on a grid, by steps along its axes from the middle."""
    if max(shape) == 1:
        return (0,) * len(shape)
    score, place = cache(score), tuple(length // 2 for length in shape)
    while True:
        neighbours = [
            (*place[:axis], place[axis] + step, *place[axis + 1 :])
            for axis, length in enumerate(shape)
            for step in (1, -1)
            if 0 <= place[axis] + step < length
        ]
        best = max(neighbours, key=score)
        if not score(best) > score(place) + _WORTH_A_STEP:
            return place
        place = best
