"""The landmark approximation: a sample's features are its kernel with a few fixed points.

The default kernels, RBF and Matérn, are one matrix product and an in-place exponential in NumPy,
because importing torch takes longer than embedding ten million samples. The tests hold them equal
to GPyTorch's own.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.lib.introspect import opt_func_info

from bpd_models.anonymity import distinct_rows, shared_clusters
from bpd_models.backend import torch_device
from bpd_models.features.sums import BLOCK_BYTES, bag_sums, serial_product

# Single precision is used only where its speed is felt, and where the cancellation in
# |x|² − 2x·u + |u|² leaves a kernel value right to about 1e-6.
_SINGLE_FROM_VALUES = 1_500_000
_SINGLE_UP_TO_SQUARED_NORM = 100.0


@dataclass(frozen=True, eq=False)
class Landmarks:
    """The features φ_l(x) = k(x / ℓ, u_l / ℓ), whose mean over a bag is its embedding μ̂(u_l).

    `points` u are [L, p] and `length_scale` ℓ is [p]. `kernel` is "rbf", "matern" (ν = 5/2) or a
    GPyTorch kernel, which is never changed: its parameters are those in `state`.

    >>> landmarks = Landmarks.at(np.array([[0.0], [2.0]]), length_scale=2.0)
    >>> landmarks.features(np.array([[0.0]])).round(3)
    array([[1.   , 0.607]])
    """

    points: np.ndarray
    length_scale: np.ndarray
    kernel: Any = "rbf"
    state: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def at(cls, points: np.ndarray, length_scale: np.ndarray | float, kernel: Any = "rbf") -> Self:
        """Landmarks at given points, with one length scale or one for each feature."""
        lengths = np.broadcast_to(length_scale, points.shape[1:]).astype(float)
        if not np.all(np.isfinite(lengths) & (lengths > 0)):
            raise ValueError(f"length_scale must be positive and finite, not {length_scale}")
        if not isinstance(kernel, str):
            from bpd_models.features.modules import module_state

            return cls(points, lengths, kernel, module_state(kernel))
        if kernel not in PROFILES:
            raise ValueError(f"kernel must be 'rbf', 'matern' or a GPyTorch kernel, not {kernel!r}")
        return cls(points, lengths, kernel)

    def __len__(self) -> int:
        return len(self.points)

    def widened(self, factor: float) -> Self:
        """The same landmarks with every length scale multiplied by `factor`."""
        return replace(self, length_scale=factor * self.length_scale)

    def module(self) -> Any:
        """The kernel as a new GPyTorch module, to be applied to inputs divided by ℓ."""
        from bpd_models.features.modules import build_module

        return build_module(self.kernel, self.state)

    def features(self, x: np.ndarray) -> np.ndarray:
        """φ(x) for samples [n, p], as float64 [n, L]."""
        if isinstance(self.kernel, str):
            return stock_kernel(self.kernel, x, self.points, self.length_scale, float)(slice(None))
        return self.sums(x, np.arange(len(x) + 1), None, "cpu")

    def sums(
        self, x: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None, device: str = "auto"
    ) -> np.ndarray:
        """Σ_j w_j φ(x_j) over rows `offsets[i]:offsets[i + 1]` of x, as float64 [bags, L]."""
        if (chosen := self._torch_device(x, device)) is not None:
            from bpd_models.features.modules import module_sums

            x, points = x / self.length_scale, self.points / self.length_scale
            return module_sums(self.module(), x, points, offsets, weights, chosen)
        features, block_rows = self._blocked_features(x)
        return bag_sums(features, offsets, weights, block_rows)

    def _torch_device(self, x: np.ndarray, device: str) -> str | None:
        """The device on which torch computes the features of x, or None if NumPy does."""
        stock, work = isinstance(self.kernel, str), len(x) * len(self) * (x.shape[1] + 2)
        # The NumPy path finishes a billion operations before torch has been imported.
        device = torch_device(device, work / (100 if stock else 1))
        return None if stock and device == "cpu" else device

    def _blocked_features(self, x: np.ndarray) -> tuple[Callable[[slice], np.ndarray], int]:
        """φ as a function of a slice of the rows of x, and how many rows to ask for at once."""
        reach = np.sum(((self.points - self.points.mean(axis=0)) / self.length_scale) ** 2, axis=1)
        is_large = len(x) * len(self) >= _SINGLE_FROM_VALUES
        dtype = np.float32 if is_large and reach.max() <= _SINGLE_UP_TO_SQUARED_NORM else np.float64
        rows = max(BLOCK_BYTES // (np.dtype(dtype).itemsize * len(self)), 64)
        return stock_kernel(self.kernel, x, self.points, self.length_scale, dtype), rows


@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """The functions f_d(x) = Σ_l β_ld φ_l(x), for `coefficients` β [L, D].

    The mean of f over a bag is β·μ̂, which is found here without holding any bag's embedding.
    """

    landmarks: Landmarks
    coefficients: np.ndarray

    def __len__(self) -> int:
        return self.coefficients.shape[1]

    def sums(
        self, x: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None, device: str = "auto"
    ) -> np.ndarray:
        """Σ_j w_j f(x_j) over rows `offsets[i]:offsets[i + 1]` of x, as float64 [bags, D]."""
        if self.landmarks._torch_device(x, device) is not None:
            return self.landmarks.sums(x, offsets, weights, device) @ self.coefficients
        features, step = self.landmarks._blocked_features(x)
        values = np.empty((len(x), len(self)))
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            block = features(rows)
            values[rows] = serial_product(block, self.coefficients.astype(block.dtype))
        if weights is not None:
            values *= weights[:, None]
        return np.add.reduceat(values, offsets[:-1])


_POINTS_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class DoubleSum:
    """The features φ_i(x) = μ̂_i(x), one for each stored bag, so that a bag's mean of them is

        ⟨μ̂, μ̂_i⟩ = Σ_j Σ_j' w_j w_ij' k(x_j, x_ij').

    `samples.points` holds every stored sample, bag i in rows `offsets[i]:offsets[i + 1]`, and
    `shares` their weights, which sum to one within a bag.
    """

    samples: Landmarks
    offsets: np.ndarray
    shares: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def sums(
        self, x: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None, device: str = "auto"
    ) -> np.ndarray:
        """Σ_j w_j φ(x_j) over rows `offsets[i]:offsets[i + 1]` of x, [bags, stored bags]."""

        def inner_sums(stored: slice) -> np.ndarray:
            part = replace(self.samples, points=self.samples.points[stored])
            return part.sums(x, offsets, weights, device).T

        return bag_sums(inner_sums, self.offsets, self.shares, _POINTS_AT_ONCE).T


MOST_LANDMARKS = 10_000
_KMEANS_STEPS = 15
_POINTS_PER_LANDMARK = 40
_DISTANCE_POINTS = 500


def place_landmarks(
    x: np.ndarray, examples: np.ndarray, n_landmarks: int, seed: int, weights: Any = None
) -> np.ndarray:
    """Up to L k-means centres [L, p] of samples x [n, p] in random order, or its distinct samples.

    Each is a mean of samples from at least three of the `examples` [n], such as their bags.

    >>> place_landmarks(np.array([[1.0], [0.0]] * 3), np.arange(6), n_landmarks=5, seed=0)
    array([[0.],
           [1.]])
    """
    if n_landmarks > MOST_LANDMARKS:
        raise ValueError(
            f"{n_landmarks:,} landmarks are past the limit of {MOST_LANDMARKS:,}, since time grows "
            "with the cube of their number: a few hundred are usually enough"
        )
    used = slice(max(_POINTS_PER_LANDMARK * n_landmarks, 2000))
    first, inverse = distinct_rows(x[used])
    if len(first) <= n_landmarks:
        # The first rows may be dominated by a few values, so look at the others too.
        used = slice(None)
        first, inverse = distinct_rows(x)
    seeds = points = x[first]
    mass = np.bincount(inverse, None if weights is None else weights[used] / weights[used].mean())
    if len(points) > n_landmarks:
        from sklearn.cluster import KMeans

        means = KMeans(n_landmarks, n_init=1, max_iter=_KMEANS_STEPS, random_state=seed % 2**32)
        seeds = means.fit(points, sample_weight=mass).cluster_centers_
    return shared_clusters(points, seeds, np.array([inverse, examples[used]]), mass) @ points


def median_distance(x: np.ndarray) -> float:
    """The median heuristic: the median distance between unequal samples [n, p] in random order.

    >>> median_distance(np.array([[0.0], [0.0], [0.0], [3.0]]))
    3.0
    """
    from scipy.spatial.distance import pdist

    distances = pdist(x[:_DISTANCE_POINTS])
    unequal = distances[distances > 0]
    return float(np.median(unequal)) if len(unequal) else 1.0


# Far enough for any kernel to vanish, and near enough for a square to fit in single precision.
_FARTHEST = 1e12
# exp2 is the quicker where NumPy has a vectorised one, and the slower elsewhere.
_HAS_EXP2 = "baseline" not in opt_func_info("^exp2$")["exp2"]["ff"]["current"]
_POWER, _LOG_E = (np.exp2, np.log2(np.e)) if _HAS_EXP2 else (np.exp, 1.0)


def _rbf(block: np.ndarray) -> np.ndarray:
    """exp(−r²/2), from its logarithm to the base of `_POWER`."""
    return _POWER(block, out=block)


def _matern(block: np.ndarray) -> np.ndarray:
    """(1 + √5 r + 5r²/3) exp(−√5 r), from 5r²."""
    root = np.sqrt(np.maximum(block, 0.0, out=block))
    block /= 3.0
    block += root
    block += 1.0
    block *= np.exp(np.negative(root, out=root), out=root)
    return block


# Each kernel as a function of a multiple of the squared distance.
PROFILES = {"rbf": (-0.5 * _LOG_E, _rbf), "matern": (5.0, _matern)}


def stock_kernel(
    name: str, x: np.ndarray, points: np.ndarray, length_scale: np.ndarray, dtype: type
) -> Callable[[slice], np.ndarray]:
    """A function from a slice of the rows of x [n, p] to their kernel with points [L, p].

    |x − u|² = (x, |x|², 1) · (−2u, 1, |u|²), so one product gives every squared distance.
    """
    multiple, profile = PROFILES[name]
    centre = points.mean(axis=0)
    scaled = (points - centre) / length_scale
    left = np.column_stack([-2.0 * scaled, np.ones(len(points)), np.sum(scaled**2, axis=1)])
    left = np.ascontiguousarray(multiple * left.T, dtype=dtype)

    # Samples run along the rows, so that every step works on long contiguous vectors.
    right: np.ndarray = np.empty((x.shape[1] + 2, len(x)), dtype=dtype)
    samples, right[-1] = right[:-2], 1.0
    with np.errstate(over="ignore"):
        np.subtract(x.T, centre[:, None], out=samples)
        samples *= (1.0 / length_scale[:, None]).astype(dtype)
    np.clip(samples, -_FARTHEST, _FARTHEST, out=samples)
    np.einsum("pn,pn->n", samples, samples, out=right[-2])
    return lambda rows: profile(serial_product(right[:, rows].T, left))
