"""The Gaussian mixture label prior, under which the shifted likelihood has a closed form (GAI)."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.priors.atoms import Atoms
from bpd_models.priors.binned import Binned, as_edges, rebinned
from bpd_models.priors.checks import as_bounds, as_probabilities, require_scalar, set_fields
from bpd_models.priors.components import scalar_components, vector_components
from bpd_models.priors.cumulative import Cumulative
from bpd_models.priors.interface import Seed
from bpd_models.priors.mixed import MixedPrior
from bpd_models.priors.support import Support
from bpd_models.priors.tally import Tally

# The cells of `to_binned`, and those that cdfs, quantiles and predictions are read from. The latter
# reach as many standard deviations as a probability can be held for.
_N_CELLS, _FINE_CELLS, _REACH = 72, 4096, 36.0
_TAIL_LEVELS = 10.0 ** -np.arange(3, 10)
# Labels on up to this many points of a lattice are atoms alone: normals would describe them badly.
_FEW_POINTS = 16
_LOG_2PI = math.log(2 * math.pi)


@dataclass(frozen=True, eq=False, repr=False)
class GaussianMixture(MixedPrior):
    """p(y) = Σ_k weights[k] Normal(y; means[k], covariances[k]).

    `means` is [K, D] and `covariances` [K, D, D]; for scalar labels both may be given as [K]. With
    `bounds` (scalar labels) each component is truncated to them and keeps its weight. `variances`
    [K, D] and `axes` [K, D, D] are the covariances' eigenvalues and eigenvectors. With `atoms`, the
    components describe the labels that are not listed there. `LabelPrior` explains the rest.

    >>> prior = GaussianMixture([0.5, 0.5], [-3, 3], [16, 16])
    >>> float(prior.std), float(prior.cdf(0).round(6))
    (5.0, 0.5)
    """

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    bounds: np.ndarray | None = None
    extent: np.ndarray | None = None
    atoms: Atoms | None = None
    count: Array | None = None
    limits: np.ndarray | None = None
    variances: np.ndarray = field(init=False)
    axes: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        weights = as_probabilities(self.weights, "weights")
        means, covariances = np.asarray(self.means, float), np.asarray(self.covariances, float)
        if means.ndim == covariances.ndim == 1:
            means, covariances = means[:, None], covariances[:, None, None]
        size, dim = len(weights), means.shape[-1] if means.ndim else 0
        if means.shape != (size, dim) or covariances.shape != (size, dim, dim):
            raise ValueError(
                f"{size} weights need means [{size}, D] and covariances [{size}, D, D], or both "
                f"[{size}], not {np.shape(self.means)} and {np.shape(self.covariances)}"
            )
        if not (np.isfinite(means).all() and _positive_definite(covariances)):
            raise ValueError("means must be finite, and covariances symmetric positive definite")
        if self.bounds is not None:
            require_scalar(dim, "a GaussianMixture with bounds")
        used = weights > 0
        variances, axes = np.linalg.eigh(covariances[used])
        set_fields(self, weights=weights[used], means=means[used], covariances=covariances[used])
        # Rounding can take the least eigenvalue below zero when the columns' units differ widely.
        set_fields(self, variances=np.abs(variances), axes=axes, bounds=as_bounds(self.bounds))

    @classmethod
    def fit(
        cls,
        y: Any,
        *,
        weights: Any = None,
        n_components: int | None = None,
        bounds: Any = None,
        mask: Any = None,
    ) -> "GaussianMixture":
        """Estimate the distribution of labels, given as an array or as a stream of batches.

        By default the number of components is chosen from the data. A few more, ever wider, stand
        for each Pareto tail. Scalar labels get atoms and take `weights` as in `Binned.fit`.
        Normals spill over the labels' `limits`, at which targets and `to_binned` cut them off.
        """
        if n_components is not None and n_components < 1:
            raise ValueError(f"n_components must be at least 1, or None, not {n_components}")
        bounds = as_bounds(bounds)
        tally = Tally.of(y, mask, bounds, weights)
        if tally.dim > 1:
            components = vector_components(tally, n_components)
            return cls(*components, bounds, tally.extent, count=np.array(tally.total))
        support = Support.of(tally)
        # Steps that are not whole numbers are listed too, which keeps their exact values.
        if support.n_points <= _FEW_POINTS or support.step not in (0, 1):
            atoms = Binned.fit(tally, bounds=bounds).atoms
            if atoms is not None and not atoms.rest:
                components = scalar_components(support.unshared(), 1)
                return replace(cls(*components, bounds, **support.fields(1.0)), atoms=atoms)
        components = scalar_components(support, n_components)
        return cls(*components, bounds, **support.fields(components.weights.sum()))

    def __repr__(self) -> str:
        labels = f"mean {self.mean:.4g}, sd {self.std:.4g}" if self.dim == 1 else f"dim {self.dim}"
        normals = f"{len(self.weights)} components" if self.atoms is None or self.atoms.rest else ""
        return f"GaussianMixture({normals}{self._describe_atoms()}, {labels})"

    @property
    def dim(self) -> int:
        return self.means.shape[1]

    @cached_property
    def cumulative(self) -> Cumulative:
        steps = np.linspace(-1, 1, max(_FINE_CELLS // len(self.weights), 128) | 1)
        z = 2 * np.sinh(np.arcsinh(_REACH / 2) * steps)
        edges = np.append(self.means + np.sqrt(self.variances) * z, self._points)
        if (ends := self.ends()) is not None:
            # Bounds far out in a component's tail hold its mass against the nearer one.
            inward = np.sqrt(self.variances).min() * np.geomspace(1e-4, 1.0, 64)
            edges = np.clip(np.r_[edges, ends[0] + inward, ends[1] - inward], *ends)
        return rebinned(self, np.unique(edges[np.isfinite(edges)]), self._log_masses).cumulative

    def _marginal(self, d: int) -> "GaussianMixture":
        extent = None if self.extent is None else self.extent[:, d]
        components = self.weights, self.means[:, d], self.covariances[:, d, d]
        return GaussianMixture(*components, None, extent, count=self.count)

    @cached_property
    def _moments(self) -> np.ndarray:
        if self.atoms is not None or self.bounds is not None:
            return super()._moments
        mean = self.weights @ self.means
        variance = self.weights @ (np.linalg.diagonal(self.covariances) + (self.means - mean) ** 2)
        return np.array([mean, variance])[:, 0 if self.dim == 1 else slice(None)]

    def ends(self, ops: Ops = NUMPY) -> Array | None:
        """Where the components are truncated: on a lattice, half a step beyond its last points."""
        bounds, atoms = self.bounds, self.atoms
        if bounds is None or atoms is None:
            return bounds
        return ops.xp.stack([atoms.edge_below(bounds[0], ops), atoms.edge_above(bounds[1], ops)])

    def log_overlaps(self, ops: Ops, loc: Array, scale: Array, ends: Any = None) -> Array:
        """Each component's share [..., K] of the normaliser: log φ_k S_k in the paper.

        `ends` are the limits of the integral over scalar labels, by default all of them.
        """
        noise_variance = ops.xp.ones_like(self.weights[0]) * scale**2
        terms = self._log_terms(ops, loc, noise_variance)
        if (ends := self.ends(ops) if ends is None else ends) is None:
            return terms
        return terms + log_mass_within(ops, *self.products(loc, noise_variance), ends)

    def products(self, loc: Array, noise_variance: Array) -> tuple[Array, Array]:
        """The mean and sd [..., K] of the normal that is scalar evidence times each component."""
        means, variances, noise = self.means[:, 0], self.variances[:, 0], noise_variance[..., None]
        gain = variances / (variances + noise)
        return means + gain * (loc[..., None] - means), (gain * noise) ** 0.5

    def sample(self, n: int, random_state: Seed = None) -> np.ndarray:
        if self.dim == 1:
            return super().sample(n, random_state)
        rng = np.random.default_rng(random_state)
        k, labels = rng.choice(len(self.weights), n, p=self.weights), rng.normal(size=(n, self.dim))
        for j, lower in enumerate(np.linalg.cholesky(self.covariances)):
            labels[k == j] = self.means[j] + labels[k == j] @ lower.T
        return labels

    def standardised(self, shift: Array, scale: Array) -> "GaussianMixture":
        covariances = self.covariances / np.outer(scale, scale)
        moved = self._rescaled_fields(shift, scale)
        return replace(self, means=(self.means - shift) / scale, covariances=covariances, **moved)

    def to_binned(self, edges: ArrayLike | None = None) -> Binned:
        require_scalar(self.dim, "to_binned")
        cuts = self.own_edges() if edges is None else as_edges(edges)
        if edges is None and self.limits is not None:
            cuts = np.unique(np.clip(cuts, *self.limits))
        return rebinned(self, cuts, self._log_masses)

    def truncated(self, bounds: np.ndarray) -> "GaussianMixture":
        require_scalar(self.dim, "truncation")
        cut = replace(self, bounds=self._narrowed(bounds))
        kept = self._log_weights(NUMPY) - cut._log_weights(NUMPY)
        weights = self.weights * np.exp(kept - kept.max())
        atoms = self.atoms and self.atoms.within(bounds[0], bounds[1], self.weights @ np.exp(kept))
        return replace(cut, weights=weights, atoms=atoms)

    def log_unrounded(self, y: Array, ops: Ops) -> Array:
        no_noise = ops.xp.zeros_like(self.means[0] if self.dim > 1 else self.weights[0])
        return self._inside(y, ops, ops.logsumexp(self._log_terms(ops, y, no_noise), -1))

    def _log_continuous(self, y: Array, ops: Ops) -> Array:
        if self.atoms is None or self.atoms.lattice is None:
            return self.log_unrounded(y, ops)
        sd, step = self.variances[:, 0] ** 0.5, self._step_around(y)
        terms = self._log_weights(ops) + log_mass_within(ops, self.means[:, 0], sd, step)
        return self._inside(y, ops, ops.logsumexp(terms, -1))

    def _log_overlap(
        self, ops: Ops, loc: Array, scale: Array, family: Family, around: Array | None = None
    ) -> Array:
        if family != GAUSSIAN:
            raise ValueError(
                "a mixture has a closed form for normal evidence only: use to_binned()"
            )
        if around is None:
            return ops.logsumexp(self.log_overlaps(ops, loc, scale), -1)
        terms = self.log_overlaps(ops, loc, scale, self._step_around(around))
        return self._inside(around, ops, ops.logsumexp(terms, -1))

    def _step_around(self, y: Array) -> tuple[Array, Array]:
        assert self.atoms is not None
        return y[..., None] - self.atoms.spacing / 2, y[..., None] + self.atoms.spacing / 2

    def _inside(self, y: Array, ops: Ops, values: Array) -> Array:
        if (ends := self.ends(ops)) is None:
            return values
        return ops.xp.where((y >= ends[0]) & (y <= ends[1]), values, -np.inf)

    def _log_weights(self, ops: Ops) -> Array:
        """The log weights [K] of the components before they are truncated."""
        log_weights = ops.xp.log(self.weights)
        if (ends := self.ends(ops)) is None:
            return log_weights
        return log_weights - log_mass_within(
            ops, self.means[:, 0], self.variances[:, 0] ** 0.5, ends
        )

    def _log_terms(self, ops: Ops, loc: Array, noise_variance: Array) -> Array:
        if self.dim == 1:
            total = self.variances[:, 0] + noise_variance[..., None]
            squares = (loc[..., None] - self.means[:, 0]) ** 2
            terms = squares * (-0.5 / total) - 0.5 * (ops.xp.log(total) + _LOG_2PI)
        elif noise_variance.shape[-1:] == (self.dim,):
            terms = diagonal_component_terms(ops, loc, noise_variance, self.means, self.covariances)
        else:
            terms = isotropic_component_terms(
                ops, loc, noise_variance, self.means, self.variances, self.axes
            )
        return self._log_weights(ops) + terms

    @property
    def _points(self) -> np.ndarray:
        return np.empty(0) if self.atoms is None else self.atoms.points

    def _log_masses(self, edges: np.ndarray) -> np.ndarray:
        """The continuous part's, between consecutive edges."""
        edges = edges if (ends := self.ends()) is None else np.clip(edges, *ends)
        z = (edges - self.means) / np.sqrt(self.variances)
        inside = np.where(np.diff(z) > 0, GAUSSIAN.log_masses(NUMPY, z), -np.inf)
        return NUMPY.logsumexp(self._log_weights(NUMPY)[:, None] + inside, 0)

    def own_edges(self) -> np.ndarray:
        """Edges that lose least: cell density ∝ (p · (log p)′²)^⅓, found on a fine grid."""
        smooth = replace(self, atoms=None)
        grid = self.means + np.sqrt(self.variances) * np.linspace(-4, 4, 65)
        grid = np.unique(grid if self.bounds is None else np.clip(grid, *self.bounds))
        if len(grid) == 1:
            grid = np.unique(smooth.quantile(np.linspace(1e-4, 1 - 1e-4, 65)))
        mass, change = np.diff(smooth.cdf(grid)), np.diff(smooth._log_continuous(grid, NUMPY))
        need = np.r_[0.0, np.cumsum(np.cbrt(mass * change**2) + mass + 1e-4)]
        chosen = np.searchsorted(need, np.linspace(0, need[-1], _N_CELLS + 1))
        edges = grid[np.unique(np.minimum(chosen, len(grid) - 1))]
        tails = smooth.quantile(np.r_[_TAIL_LEVELS, 1 - _TAIL_LEVELS])
        edges = np.r_[edges, tails, self._points]
        edges = np.unique(edges if self.bounds is None else np.clip(edges, *self.bounds))
        # Edges that rounding alone parts would merge in other units.
        return edges[np.diff(edges, append=np.inf) > 1e-9 * np.median(np.diff(edges))]


def _positive_definite(covariances: np.ndarray) -> bool:
    diagonal = np.linalg.diagonal(covariances)
    if not (np.isfinite(covariances).all() and (diagonal > 0).all()):
        return False
    sd = np.sqrt(diagonal)
    correlations = covariances / (sd[:, :, None] * sd[:, None, :])
    symmetric = np.allclose(correlations, correlations.mT, atol=1e-6)
    return bool(symmetric and (np.linalg.eigvalsh(correlations) > 0).all())


def isotropic_component_terms(
    ops: Ops, loc: Array, noise_variance: Array, means: Array, variances: Array, axes: Array
) -> Array:
    """log Normal(loc; μ_k, Σ_k + σ² I) with Σ_k = U_k diag(v_k) U_kᵀ: [..., D] gives [..., K].

    `means` and `variances` are [K, D], `axes` is U [K, D, D], and `noise_variance` broadcasts
    against [..., 1]. In a component's eigenbasis adding σ² is diagonal, so one matrix product
    rotates into all of them and nothing is factorised.
    """
    xp = ops.xp
    n_components, dim = means.shape
    rotation = xp.reshape(xp.permute_dims(axes, (1, 0, 2)), (dim, n_components * dim))
    rotated = xp.reshape(loc @ rotation, (*loc.shape[:-1], n_components, dim))
    offsets = rotated - (means[:, None, :] @ axes)[:, 0, :]
    total = variances + noise_variance[..., None]
    log_determinant = xp.sum(xp.log(total), axis=-1)
    return -0.5 * (xp.sum(offsets**2 / total, axis=-1) + log_determinant + dim * _LOG_2PI)


def diagonal_component_terms(
    ops: Ops, loc: Array, noise_variance: Array, means: Array, covariances: Array
) -> Array:
    """`component_terms` for noise with the variances [..., D]."""
    identity = ops.xp.diag(ops.xp.ones_like(means[0]))
    return component_terms(ops, loc, noise_variance[..., None] * identity, means, covariances)


def component_terms(ops: Ops, loc: Array, noise: Array, means: Array, covariances: Array) -> Array:
    """log Normal(loc; μ_k, Σ_k + S), for a covariance S [..., D, D]: [..., D] gives [..., K].

    Noise that is shared by the rows costs K factorisations, however many rows there are.
    """
    xp, dim = ops.xp, means.shape[-1]
    lower = xp.linalg.cholesky(covariances + noise[..., None, :, :])
    whitened = xp.einsum("...kij,...kj->...ki", xp.linalg.inv(lower), loc[..., None, :] - means)
    log_determinant = 2 * xp.sum(xp.log(xp.linalg.diagonal(lower)), axis=-1)
    return -0.5 * (xp.sum(whitened**2, axis=-1) + log_determinant + dim * _LOG_2PI)


def log_mass_within(ops: Ops, loc: Array, scale: Array, bounds: Array) -> Array:
    """The log mass of Normal(loc, scale²) between `bounds` [2], which may be infinite."""
    xp = ops.xp
    # An infinite bound would make the gradient in `scale` NaN, so it enters as a constant.
    low, high = (
        xp.where(xp.isinf(end), far, (xp.where(xp.isinf(end), 0.0, end) - loc) / scale)
        for end, far in ((bounds[0], -1e8), (bounds[1], 1e8))
    )
    return GAUSSIAN.log_mass(ops, low, high)
