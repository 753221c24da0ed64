"""Test-time debiasing (Eq. 2.5): a predictive under the training prior, times target / train.

The training density in the denominator is blurred by the predictive's own noise, keeping its mean
and variance, because a normal predictive holds no finer detail of the prior to divide out. For a
scalar normal prior that changes nothing. It is floored too, or the ratio would explode in a tail.

Yes/no labels, labels in steps of over twice the noise, and labels that nearly all share one value
are far from normal, and only the predictive's mean is used. The evidence is then placed so that
under the training prior it gives that mean. For a yes/no label this adjusts the odds, as is usual.
"""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from bpd_models.backend import NUMPY, Array
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.priors import Binned, Independent, LabelPrior

FLOOR = 1e-3
"""The least training density, as a share of the peak of a normal with the labels' spread."""

_N_CELLS = 64
_FEW_DRAWS = 8
_NEARLY_ALL = 0.8
_TABLE_SIZE = 400
_TABLE_LEVELS = 1 / (1 + np.exp(np.linspace(-9, 9, _TABLE_SIZE)))


def log_train_density(train: LabelPrior, y: Array, noise: Array, floor: float = FLOOR) -> Array:
    """The blurred and floored log training density at `y` [...] or [..., D]."""
    if not 0 < floor <= 1:
        raise ValueError(f"floor must be above 0 and at most 1, not {floor}")
    train = train.with_density()
    mean, std = train.mean, _spread(train)
    blur = np.minimum(noise, 0.95 * std)
    shrink = np.sqrt(1 - (blur / std) ** 2)
    blurred = train.log_normaliser(NUMPY, mean + (y - mean) / shrink, blur / shrink)
    return np.logaddexp(blurred - np.sum(np.log(shrink)), _log_floor(train, floor))


@dataclass(frozen=True, eq=False, repr=False)
class MeanMatched(Binned):
    """A target prior, with the evidence's `locs` that give the `means` under the training prior."""

    means: Array = None
    locs: Array = None
    evidence_scale: Array = None


def evidence_for(ratio: Any, loc: Array, scale: Array) -> tuple[Array, Array]:
    """The location and scale of the evidence that a `density_ratio` is to be multiplied by."""
    if isinstance(ratio, MeanMatched):
        return np.interp(loc, ratio.means, ratio.locs), ratio.evidence_scale * np.ones_like(scale)
    if isinstance(ratio, Independent):
        loc, scale = np.broadcast_arrays(loc, scale)
        parts = [evidence_for(p, loc[..., d], scale[..., d]) for d, p in enumerate(ratio.marginals)]
        loc, scale = np.stack(parts, axis=-1)
    return loc, scale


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
    if _is_far_from_normal(train.atoms, noise):
        return _mean_matched(cells, train.to_binned(), noise)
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
            cells = cells.plus_flat(floored, np.exp(_log_floor(train, floor)), edges)
    return cells.reweighted(lambda y: -log_train_density(train, y, np.asarray(noise), floor))


def mass_ratio(target: LabelPrior, train: LabelPrior) -> Binned:
    """target / train for a predictive that gives whole numbers probabilities, and needs no blur."""
    floor = _log_floor(train, FLOOR)
    return target.to_binned().reweighted(lambda y: -np.maximum(train.log_prob(np.round(y)), floor))


def _is_far_from_normal(atoms: Any, noise: float) -> bool:
    if atoms is None or not len(atoms.values):
        return False
    is_coarse = len(atoms.values) == 2 or np.all(np.diff(atoms.points) > 2 * noise)
    return bool(atoms.masses.max() > _NEARLY_ALL or (is_coarse and not atoms.rest))


def _mean_matched(target: Binned, train: Binned, noise: float) -> MeanMatched:
    atoms: Any = train.atoms
    std, (low, high) = _spread(train), train.quantile([0.0, 1.0])
    # Under a normal prior, evidence of this width would leave the stated noise.
    scale = noise / np.sqrt(1 - min(noise / std, 0.95) ** 2)
    step = np.diff(atoms.points).min() if len(atoms.values) > 1 and not atoms.rest else 0.0
    # Evidence much narrower than a step would make the mean a staircase, with no inverse.
    scale = max(scale, step / 4)
    beyond = scale * np.sinh(np.linspace(0, 7, _TABLE_SIZE))
    among = np.r_[np.linspace(low, high, _TABLE_SIZE), train.spread().quantile(_TABLE_LEVELS)]
    locs = np.unique(np.r_[low - beyond, among, high + beyond])
    means = np.maximum.accumulate(Shifted(NUMPY, locs, np.asarray(scale), train).moments()[0])
    # No prediction is surer than the number of training labels allows.
    least = (step or std) / (2 + (train.count or 1e4))
    kept = ((means >= low + least) & (means <= high - least)) | (high - low < 3 * least)
    table = {"means": means[kept], "locs": locs[kept], "evidence_scale": scale}
    return MeanMatched(**{f.name: getattr(target, f.name) for f in fields(Binned)}, **table)


def _spread(train: LabelPrior) -> Array:
    """The prior's sd, or a stand-in for that of a single atom."""
    return np.where(train.std > 0, train.std, 1.0)


def _log_floor(train: LabelPrior, floor: float) -> float:
    return np.log(floor) - np.sum(np.log(np.sqrt(2 * np.pi) * _spread(train)))


def condensed(loc: Array, scale: Array) -> tuple[Array, Array]:
    """A few of the normals [draws, n], adjusted to give the mean and variance of them all.

    Reweighting costs draws × cells for each row.
    """
    if len(loc) <= _FEW_DRAWS:
        return loc, scale
    kept = np.arange(_FEW_DRAWS) * len(loc) // _FEW_DRAWS
    gaps = loc[kept] - loc[kept].mean(axis=0)
    gaps *= loc.std(axis=0) / np.maximum(gaps.std(axis=0), 1e-9 * scale[0])
    growth = np.sqrt(np.mean(scale**2, axis=0) / np.mean(scale[kept] ** 2, axis=0))
    return loc.mean(axis=0) + gaps, growth * scale[kept]


@dataclass(frozen=True)
class Reweighted(Shifted):
    """Normal(y; loc, scale²) · target(y) / train(y): pass `density_ratio(...)` as the prior."""

    def __post_init__(self) -> None:
        loc, scale = evidence_for(self.prior, self.loc, self.scale)
        vars(self).update(loc=loc, scale=scale)
