"""Test-time debiasing (Eq. 2.5): a predictive under the training prior, times target / train.

The training density in the denominator is blurred by the predictive's own noise, keeping its mean
and variance, because a normal predictive holds no finer detail of the prior to divide out. For a
scalar normal prior that changes nothing. It is floored too, or the ratio would explode in a tail.
"""

from dataclasses import dataclass, replace

import numpy as np

from bpd_models.backend import NUMPY, Array
from bpd_models.likelihoods.shifted import Shifted, with_density
from bpd_models.priors import Binned, LabelPrior

FLOOR = 1e-3
"""The least training density, as a share of the peak of a normal with the labels' spread."""

_N_CELLS = 64
_FEW_DRAWS = 8


def log_train_density(train: LabelPrior, y: Array, noise: Array, floor: float = FLOOR) -> Array:
    """The blurred and floored log training density at `y` [...] or [..., D]."""
    if not 0 < floor <= 1:
        raise ValueError(f"floor must be above 0 and at most 1, not {floor}")
    train = with_density(train)
    mean, std = train.mean, _spread(train)
    blur = np.minimum(noise, 0.95 * std)
    shrink = np.sqrt(1 - (blur / std) ** 2)
    blurred = train.log_normaliser(NUMPY, mean + (y - mean) / shrink, blur / shrink)
    return np.logaddexp(blurred - np.sum(np.log(shrink)), _log_floor(train, floor))


def density_ratio(
    target: LabelPrior,
    train: LabelPrior,
    noise: float,
    floor: float = FLOOR,
    floored: np.ndarray | None = None,
) -> Binned:
    """target / train for scalar labels, up to a constant. `noise` is a typical predictive sd.

    Between the ends `floored` [2] the target gets the floor too, so that the ratio is one wherever
    neither prior has mass.
    """
    cells = target.to_binned()
    if floored is not None or cells.atoms is None or cells.atoms.rest:
        low, high = cells.quantile([1e-3, 1 - 1e-3])
        finer = np.r_[np.linspace(low, high, _N_CELLS), train.quantile(np.linspace(0.01, 0.99, 24))]
        finer = np.unique(finer[(finer > cells.edges[0]) & (finer < cells.edges[-1])])
        finer = finer[np.abs(finer[:, None] - cells.edges).min(axis=1) > 1e-6 * (high - low)]
        finer = finer[np.diff(finer, prepend=-np.inf) > 1e-6 * (high - low)]
        edges = np.union1d(cells.edges, finer)
        if floored is None:
            cells = cells.to_binned(edges)
        else:
            cells = _plus_flat(cells, edges, floored, np.exp(_log_floor(train, floor)))
    return cells.reweighted(lambda y: -log_train_density(train, y, np.asarray(noise), floor))


def _spread(train: LabelPrior) -> Array:
    """The prior's sd, or a stand-in for that of a single atom."""
    return np.where(train.std > 0, train.std, 1.0)


def _log_floor(train: LabelPrior, floor: float) -> float:
    return np.log(floor) - np.sum(np.log(np.sqrt(2 * np.pi) * _spread(train)))


def _plus_flat(prior: Binned, edges: np.ndarray, ends: np.ndarray, density: float) -> Binned:
    cells = prior.to_binned(np.unique(np.clip(np.r_[edges, ends], *ends)))
    rest = 1.0 if cells.atoms is None else cells.atoms.rest
    heights = rest * np.exp(cells.log_density) + density
    atoms = cells.atoms and replace(cells.atoms, rest=heights @ np.diff(cells.edges))
    return replace(cells, log_density=np.log(heights), atoms=atoms)


def condensed(loc: Array, scale: Array) -> tuple[Array, Array]:
    """A few of the normals [draws, n], adjusted to give the mean and variance of them all.

    Reweighting costs draws × cells for each row.
    """
    if len(loc) <= _FEW_DRAWS:
        return loc, scale
    kept = np.arange(_FEW_DRAWS) * len(loc) // _FEW_DRAWS
    gaps = loc[kept] - loc[kept].mean(axis=0)
    gaps *= loc.std(axis=0) / np.maximum(gaps.std(axis=0), 1e-300)
    growth = np.sqrt(np.mean(scale**2, axis=0) / np.mean(scale[kept] ** 2, axis=0))
    return loc.mean(axis=0) + gaps, growth * scale[kept]


@dataclass(frozen=True)
class Reweighted(Shifted):
    """Normal(y; loc, scale²) · target(y) / train(y): pass `density_ratio(...)` as the prior."""
