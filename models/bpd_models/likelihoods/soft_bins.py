"""Free-form evidence on cells of a scalar label, and the loss that trains it on soft targets.

A network's outputs give log evidence e_k for each cell k. With t the label's soft target, and q the
mean soft target of the weighted training labels, the shifted likelihood is p = softmax(e + log q):

    L  =  w(y) · (−Σ_k t_k log p_k  +  λ · mean_j (P_j − T_j)²)

P and T are the distribution functions of p and t at some thresholds, so the second term is a
ranked probability score. Both terms are least at p = E[t | x], where e is free of the prior.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from bpd_models.backend import Array, Ops
from bpd_models.priors import Binned, LabelPrior
from bpd_models.priors.checks import require_scalar
from bpd_models.targets import Target

SMOOTHING, POWER, CRPS_WEIGHT = 0.035, 0.5, 40.0
"""The defaults, whose ablations are in the documentation."""

_CELLS, _MOST_ATOMS, _THRESHOLDS = 64, 128, 32
# How far an output reaches into its neighbours' evidence, on the scale of `smoothing`.
_COUPLING = 0.05
_LEAST_MASS = 1e-12


@dataclass(frozen=True, eq=False)
class SoftBins:
    """The constants of the histogram loss, for K cells that lie between `cuts` [K − 1].

    Row k of `soft_targets` [K, K] is the target of a label in cell k, and `weights` [K] its weight.
    `log_prior` [K] is log q. `below` [K, J] marks the cells under each threshold, times √(λ / J).
    `coupling` [K, K] turns outputs into log evidence, unless it is None and they are the same.

    >>> bins = SoftBins.of(Binned([0, 1, 2], np.log([3, 1])), smoothing=0, power=0)
    >>> bins.n_outputs, np.exp(bins.log_prior).round(2)
    (2, array([0.75, 0.25]))
    """

    cuts: Array
    soft_targets: Array
    weights: Array
    log_prior: Array
    below: Array
    coupling: Array | None

    @classmethod
    def of(
        cls,
        prior: LabelPrior,
        *,
        smoothing: float = SMOOTHING,
        power: float = POWER,
        crps_weight: float = CRPS_WEIGHT,
    ) -> Self:
        """The cells of a scalar training prior. The arguments are those of `HistogramLoss`."""
        if not (0 <= smoothing <= 0.5 and 0 <= power <= 1 and 0 <= crps_weight < np.inf):
            raise ValueError(
                "smoothing is a share of the labels from 0 to 0.5, power lies from 0 to 1, and "
                f"crps_weight is 0 or more: not {smoothing}, {power} and {crps_weight}"
            )
        cuts = cell_cuts(prior)
        train = cell_masses(prior, cuts)
        balanced = cell_masses(Target.of(prior).resolve("balanced"), cuts)
        # On this scale, rare labels are smoothed over a wider range than common ones, and an atom
        # that many labels share is far from its neighbours.
        places = np.r_[0.0, np.cumsum(train + balanced) / 2]
        soft_targets = _blurred(places, smoothing)
        weights = ((balanced @ soft_targets) / (train @ soft_targets)) ** power
        weights /= train @ weights
        levels = (np.arange(_THRESHOLDS if crps_weight else 0) + 0.5) / _THRESHOLDS
        last = np.minimum(np.searchsorted(np.cumsum(balanced), levels), len(cuts) - 1)
        below = (np.arange(len(train))[:, None] <= last) * np.sqrt(crps_weight / _THRESHOLDS)
        coupling = None
        if _stated_edges(prior) is None:
            coupling = _blurred(places, _COUPLING)
            # Rows that sum to one learn too slowly, and rows of unit length overfit.
            coupling /= np.sqrt(np.linalg.norm(coupling, axis=1, keepdims=True))
        log_prior = np.log((train * weights) @ soft_targets)
        return cls(cuts, soft_targets, weights, log_prior, below, coupling)

    @property
    def n_outputs(self) -> int:
        return self.weights.shape[0]

    def cell(self, ops: Ops, y: Array) -> Array:
        """The cell of each label. The first and the last cell are open-ended."""
        return ops.xp.searchsorted(self.cuts, y)

    def log_evidence(self, outputs: Array) -> Array:
        """e [..., K], from the network's outputs [..., K]."""
        return outputs if self.coupling is None else outputs @ self.coupling.T

    def loss(self, ops: Ops, outputs: Array, cell: Array) -> Array:
        """L [...] for outputs [..., K] and the labels' cells [...]."""
        xp, soft = ops.xp, self.soft_targets[cell]
        logits = self.log_evidence(outputs) + self.log_prior
        log_p = logits - ops.logsumexp(logits, -1)[..., None]
        gaps = (xp.exp(log_p) - soft) @ self.below
        return self.weights[cell] * (xp.sum(gaps**2, axis=-1) - xp.sum(soft * log_p, axis=-1))


def cell_cuts(prior: Any) -> np.ndarray:
    """The cuts between a prior's stated bins, or else between cells that suit its labels."""
    if not isinstance(prior, LabelPrior):
        raise TypeError(
            f"the cells come from a label prior, not a {type(prior).__name__}: "
            "pass bp.priors.Binned.fit(y)"
        )
    require_scalar(prior.dim, "a histogram")
    cells = prior.to_binned()
    if (edges := _stated_edges(prior)) is not None:
        # A stated bin includes its left edge, also once a label is rounded to single precision.
        cuts = edges[1:-1] - np.minimum(2e-7 * np.abs(edges).max(), 1e-3 * np.diff(edges).min())
    else:
        is_listed = cells.atoms is not None and not cells.atoms.rest
        cuts = cells.cell_edges(_MOST_ATOMS if is_listed else _CELLS)[1:-1]
    if not len(cuts):
        raise ValueError(
            "the prior has one cell, so there is nothing to predict: check that the labels vary, "
            "or fit it with more bins"
        )
    return cuts


def cell_masses(prior: Any, cuts: np.ndarray) -> np.ndarray:
    """The probability [K] of each cell, which is never quite zero."""
    return np.maximum(np.diff(np.r_[0.0, prior.cdf(cuts), 1.0]), _LEAST_MASS)


def _stated_edges(prior: LabelPrior) -> np.ndarray | None:
    """The edges that the user chose, by `bins=` or by writing the prior down."""
    if not isinstance(prior, Binned):
        return None
    return prior.edges if prior.extent is None and len(prior.edges) > 2 else prior.stated_edges


def _blurred(places: np.ndarray, sd: float) -> np.ndarray:
    """Row k is a normal round the middle of cell k, as masses of the cells between `places`."""
    if not sd:
        return np.eye(len(places) - 1)
    middles = (places[1:] + places[:-1]) / 2
    masses = np.diff(special.ndtr((places - middles[:, None]) / sd), axis=1)
    # Products with still smaller numbers underflow in single precision, which is slow.
    masses = np.where((masses > 1e-7) | np.eye(len(masses), dtype=bool), masses, 0.0)
    return masses / masses.sum(axis=1, keepdims=True)
