"""GAI, BMC and BNI: three ways to represent the training prior inside the shifted likelihood."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from bpd_models.initial_fit import WeightedLabels
from bpd_models.likelihoods.boxes import Grid, cells_per_axis
from bpd_models.likelihoods.shifted import knots_for
from bpd_models.priors import Binned, Empirical, GaussianMixture, Independent, LabelPrior
from bpd_models.priors.tally import Tally

METHODS = {
    "gai": "GAI: a Gaussian mixture, integrated in closed form",
    "bmc": "BMC: a sum over training labels",
    "smoothed bmc": "BMC, with the labels' fitted distribution in place of the labels themselves",
    "bni": "BNI: bins, with the evidence integrated over each",
}

_MOST_CANDIDATES, _FEWEST_CANDIDATES = 1024, 128
# Vector labels get no table, so their candidates are limited to this many pairs with the rows.
_MOST_PAIRS = 2**24
_FEWEST_NEIGHBOURS = 10
_MOST_KNOTS = 2048
# A greater difference comes from a few far labels, and is no reason to move all the others.
_MOST_STRETCH = 0.02


def training_prior(
    method: str,
    y: np.ndarray,
    n_components: int | None,
    weights: np.ndarray,
    bounds: np.ndarray | None,
) -> LabelPrior:
    """The distribution of the labels `y`, in the form that the method integrates over."""
    if method not in ("gai", "bmc", "bni"):
        raise ValueError(f"method must be 'gai', 'bmc' or 'bni', not {method!r}")
    if n_components is not None and method != "gai":
        raise ValueError(f"n_components= is for method='gai', not {method!r}")
    if method == "bni" and y.ndim == 2:
        _grid_size(y)
    tally, bounds = Tally.of(y, weights=weights), bounds if y.ndim == 1 else None
    if method == "bmc":
        return _candidates(tally, bounds)
    if method == "bni" and y.ndim == 1:
        return Binned.fit(tally, bounds=bounds)
    return GaussianMixture.fit(tally, n_components=n_components, bounds=bounds)


def normaliser_data(
    method: str, prior: Any, labels: WeightedLabels, noise: np.ndarray
) -> dict[str, Any]:
    """The program's entries for a standardised prior and labels, and a first guess of the noise."""
    data: dict[str, Any] = {"label_prior": prior, "own_share": None, "knots": None}
    y = labels.y
    if labels.errors is not None or isinstance(prior, Independent):
        # Each row then has a normaliser of its own, which needs a density and can share no table.
        return data | {"label_prior": prior.with_density()}
    if method == "bni" and y.ndim == 2:
        data["label_prior"] = _histogram(y, labels.weights)
    if method != "bmc" and y.ndim == 1:
        prior = data["label_prior"] = _with_moments_of(labels, prior)
    if method == "bmc" and (_is_too_sparse(prior, noise) or n_listed(prior.smooth)):
        return normaliser_data("gai" if y.ndim == 2 else "bni", prior.smooth, labels, noise)
    if method == "bmc" and min(len(y), len(prior.weights)) > (limit := _limit(y.shape)):
        data["own_share"] = np.array(1 / (limit + 1))
    if y.ndim == 2 or noise <= 1e-2:
        return data
    # Between atoms that are further apart than the noise, the normaliser turns too sharply.
    smooth = prior.atoms is None or np.all(np.diff(prior.atoms.points) < noise)
    if smooth and len(knots := knots_for(float(noise))) <= _MOST_KNOTS:
        # In units of a normal's density, its cdf costs about 4, and a table's spline 8.
        terms = len(prior.edges if method == "bni" else prior.weights)
        terms *= 4 if method == "bni" or (method == "gai" and prior.bounds is not None) else 1
        terms += len(prior.atoms.values) if prior.atoms and method != "bmc" else 0
        data["knots"] = knots if len(knots) * terms < len(y) * (terms - 8) / 2 else None
    return data


def n_listed(prior: LabelPrior) -> int:
    """How many values a scalar label can take if they are a short list, and otherwise 0."""
    atoms = prior.atoms
    return len(atoms.values) if atoms is not None and not atoms.rest else 0


def _with_moments_of(labels: WeightedLabels, prior: LabelPrior) -> LabelPrior:
    """A mixture without its tails, and a prior that is free to move with the labels' moments.

    Tails are there for new labels. In the fit, any variance that they add would flatten the
    balanced slope by that share over R².
    """
    if isinstance(prior, GaussianMixture) and prior.extent is not None:
        means = prior.means[:, 0]
        prior = replace(
            prior, weights=prior.weights * (np.abs(means - np.clip(means, *prior.extent)) < 1e-9)
        )
    mean = labels.mean(labels.y)
    std = np.sqrt(labels.mean((labels.y - mean) ** 2))
    if prior.atoms or prior.bounds is not None or not abs(prior.std - std) < _MOST_STRETCH * std:
        return prior
    return prior.standardised(prior.mean - mean * prior.std / std, prior.std / std)


def _is_too_sparse(prior: Empirical, noise: np.ndarray) -> bool:
    """Whether few labels lie within the evidence's reach of a prediction.

    BMC's sum then holds the row's own label alone, and says nothing about the weights or σ.
    """
    return bool(len(prior.weights) * np.prod(noise / np.hypot(1, noise)) < _FEWEST_NEIGHBOURS)


def _limit(shape: tuple[int, ...]) -> int:
    allowed = _MOST_CANDIDATES if len(shape) == 1 else _MOST_PAIRS // shape[0]
    return int(np.clip(allowed, _FEWEST_CANDIDATES, _MOST_CANDIDATES))


def _candidates(tally: Tally, bounds: np.ndarray | None) -> Empirical:
    """The labels, or some that stand for them all."""
    limit = _limit((round(tally.total), *tally.values.shape[1:]))
    kept = tally if len(tally.counts) <= limit else _matched_sample(tally, limit)
    return Empirical(kept.values, kept.counts, Empirical.fit(tally, bounds=bounds).smooth)


def _matched_sample(tally: Tally, size: int) -> Tally:
    """Some of the labels, moved to have the mean and covariance of all.

    Thinning loses a little variance, and the fitted slope would multiply that error.
    """
    some = tally.values[tally.positions((np.arange(size) + 0.5) / size)].reshape(size, -1)
    every = tally.values.reshape(len(tally.counts), -1)
    mean = tally.counts @ every / tally.total
    unit = np.ptp(tally.extent, axis=0)
    some, every = (some - some.mean(axis=0)) / unit, (every - mean) / unit
    whiten = np.linalg.inv(_root(some, np.ones(size)))
    moved = mean + unit * (some @ whiten @ _root(every, tally.counts))
    return Tally(moved.reshape(size, *tally.values.shape[1:]), np.full(size, tally.total / size))


def _root(centred: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The symmetric square root of a covariance, kept invertible."""
    values, vectors = np.linalg.eigh(centred.T * counts @ centred / counts.sum())
    return vectors * np.sqrt(np.maximum(values, 0.0) + 1e-6 * values.max()) @ vectors.T


def _grid_size(y: np.ndarray) -> int:
    return cells_per_axis(y.shape[1], "method='bni'", "use method='gai' or 'bmc'")


def _histogram(y: np.ndarray, weights: np.ndarray) -> Grid:
    """Counts on a grid, and one label's worth of a wide normal over it and two outer cells."""
    size = _grid_size(y) - 2
    inner = [np.linspace(column.min() - 0.01, column.max() + 0.01, size + 1) for column in y.T]
    edges = tuple(np.r_[e[0] - 1e3 * np.ptp(e), e, e[-1] + 1e3 * np.ptp(e)] for e in inner)
    wide, volume = np.ones(()), np.ones(())
    for axis in edges:
        z = (axis - axis.mean()) / (axis[-2] - axis[1])
        wide = np.multiply.outer(wide, np.diff(special.ndtr(z)))
        volume = np.multiply.outer(volume, np.diff(axis))
    return Grid(edges, np.log((np.histogramdd(y, edges, weights=weights)[0] + wide) / volume))
