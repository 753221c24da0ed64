"""The normaliser of scalar labels together with its derivatives, in one pass.

For evidence f((y − μ)/s)/s and Z = ∫ evidence × prior, each function returns rows [3, n]:

    value = log(s Z)        slope = s ∂value/∂μ        spread = ∂value/∂log s

With u = (y − μ)/s and normal evidence, the last two are E[u] and E[u²] under evidence × prior, so
they come from the weights that the value needs anyway. This is NumPy because on a batch of a few
hundred labels the cost is the number of calls, and a NumPy call costs a third of a torch one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.priors import Atoms, Binned
from bpd_prob.losses.state import tensor_of, widest_dtype

Slopes = Callable[[np.ndarray], np.ndarray]
"""Predictions [n] to value, slope and spread [3, n], in the predictions' dtype."""

LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
# Weights below exp(−60) count for nothing, and denormal ones are a hundred times slower.
NEGLIGIBLE = -60.0
# Elements of [rows, width] worked on at once: small enough to stay in cache.
BLOCK = 2**16


def in_blocks(slopes: Slopes, loc: np.ndarray, width: int) -> np.ndarray:
    """`slopes(loc)`, a few rows at a time if it sums `width` terms for each."""
    step = max(BLOCK // width, 16)
    if len(loc) <= step:
        return slopes(loc)
    return np.concatenate([slopes(loc[i : i + step]) for i in range(0, len(loc), step)], axis=1)


def mixture_slopes(
    loc: np.ndarray, scale: float, weights: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Normal evidence and a mixture [K]. With ρ = s / √(v + s²) and z = ρ (m − μ) / s,

    s Z = Σ w ρ φ(z),    slope = E[ρ z],    spread = 1 + E[ρ² (z² − 1)].
    """
    rho = (1 + variances / scale**2) ** -0.5
    # Means far from zero would lose their digits in float32, and their offsets do not.
    centre = loc.dtype.type(means[weights.argmax()])
    columns = np.array([means - centre, rho / scale, np.log(weights * rho), rho], dtype=loc.dtype)
    offsets, precision, log_weights, rho = columns
    z = offsets[:, None] - (loc - centre)
    z *= precision[:, None]
    squares = z * z
    w = log_weights[:, None] - 0.5 * squares
    top = w.max(axis=0)
    w = _floored_exp(w - top)
    squares -= 1
    total = w.sum(axis=0)
    slope, spread = rho @ (w * z) / total, (rho * rho) @ (w * squares) / total
    return np.array([top + np.log(total) - LOG_ROOT_2PI, slope, 1 + spread])


def point_slopes(loc: np.ndarray, scale: float, labels: np.ndarray, weight: float) -> np.ndarray:
    """Normal evidence and point masses of equal `weight` at the sorted `labels` [B]."""
    centre, unit = labels[len(labels) // 2], math.sqrt(0.5) / scale
    x, y = (loc - centre) * unit, (labels - centre) * unit
    halves = y[:, None] - x
    np.square(halves, out=halves)
    least = halves.min(axis=0)
    w = _floored_exp(least - halves)
    total, first = np.array([np.ones_like(y), y]) @ w
    value = np.log(total) - least + (math.log(weight) - LOG_ROOT_2PI)
    slope, spread = first / total - x, np.einsum("bn,bn->n", w, halves) / total
    return np.array([value, math.sqrt(2) * slope, 2 * spread])


def _floored_exp(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits.clip(NEGLIGIBLE, 0.0, out=logits), out=logits)


@dataclass(frozen=True)
class Steps:
    """A binned prior as the jumps of its density, scaled to a greatest one of 1, and its atoms."""

    centre: np.floating
    edges: np.ndarray
    levels: np.ndarray
    jumps: np.ndarray
    log_unit: float
    atoms: Atoms | None

    @classmethod
    def of(cls, prior: Binned, dtype: np.dtype) -> Self:
        log_unit = float(prior.log_density.max())
        levels = np.pad(np.exp(prior.log_density - log_unit), 1)
        levels[levels < np.finfo(dtype).tiny ** 0.5] = 0.0
        centre, jumps = dtype.type(prior.quantile(0.5)), np.diff(levels)
        edges, levels = (prior.edges - centre).astype(dtype), levels.astype(dtype)
        signed_and_not = np.array([jumps, np.abs(jumps)], dtype=dtype)
        return cls(centre, edges, levels, signed_and_not, log_unit, prior.atoms)

    def slopes(self, loc: np.ndarray, scale: float, family: Family) -> np.ndarray:
        """The rows for the whole prior. Each atom is one more term of Z, beside the density's."""
        if (atoms := self.atoms) is None or not len(atoms.values):
            return self._density_slopes(loc, scale, family)
        u = (atoms.points - self.centre).astype(loc.dtype)[:, None] - (loc - self.centre)
        u /= scale
        slope = u if family == GAUSSIAN else np.sign(u)
        terms = [
            family.log_pdf(NUMPY, u) + np.log(atoms.masses, dtype=loc.dtype)[:, None],
            slope,
            u * slope,
        ]
        if atoms.rest:
            density = self._density_slopes(loc, scale, family)
            density[0] += math.log(atoms.rest)
            terms = [np.vstack(pair) for pair in zip(terms, density, strict=True)]
        top = terms[0].max(axis=0)
        w = _floored_exp(terms[0] - top)
        total = w.sum(axis=0)
        slope, spread = (np.einsum("kn,kn->n", w, term) / total for term in terms[1:])
        return np.array([top + np.log(total), slope, spread])

    def _density_slopes(self, loc: np.ndarray, scale: float, family: Family) -> np.ndarray:
        """With z = (edge − μ)/s and T the evidence's upper tail,

        Z = prior(μ) + Σ jump sign(z) T(|z|),    slope = Σ jump f(z) / Z,
        spread = 1 + Σ jump z f(z) / Z.

        The sums cancel beside a narrow spike and underflow far outside the prior. Rows where that
        leaves too few digits are NaN, for the caller to compute in another way.
        """
        floor, tolerance = (32.0, 2e-5) if loc.dtype == np.float32 else (300.0, 1e-10)
        loc = loc - self.centre
        z = self.edges[:, None] - loc
        if family == GAUSSIAN:
            z *= math.sqrt(0.5) / scale
            z.clip(-math.sqrt(floor), math.sqrt(floor), out=z)
            tail = torch.from_numpy(np.abs(z)).erfc_().numpy()
            density, height, stretch = np.exp(-z * z), math.exp(-LOG_ROOT_2PI), math.sqrt(2)
        else:
            z /= scale
            z.clip(-floor, floor, out=z)
            density, height, stretch = np.exp(-np.abs(z)), 0.5, 1.0
            tail = density.copy()
        jumps, sizes = self.jumps
        total = self.levels[self.edges.searchsorted(loc)] + 0.5 * (jumps @ np.copysign(tail, z))
        error = np.finfo(loc.dtype).eps * (sizes @ density) + floor * math.exp(-floor) * sizes.sum()
        total[error > tolerance * total] = np.nan
        value = np.log(total) + (self.log_unit + math.log(scale))
        slope, spread = jumps @ density / total, jumps @ (density * z) / total
        return np.array([value, height * slope, 1 + height * stretch * spread])


def fill_gaps(found: np.ndarray, loc: np.ndarray, slopes: Slopes) -> np.ndarray:
    """Replace the NaN columns of `found` [3, n] by what `slopes` gives for their `loc`."""
    (gaps,) = np.isnan(found[0]).nonzero()
    if len(gaps):
        found[:, gaps] = slopes(loc[gaps])
    return found


def autograd_slopes(
    term: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    loc: np.ndarray,
    scale: float,
    device: torch.device,
) -> np.ndarray:
    """The same three rows from any `term`, log Z of `loc` [n, 1] and `scale` [n, 1]."""
    with torch.inference_mode(False), torch.enable_grad():
        x = tensor_of(loc[:, None], widest_dtype(device), device).requires_grad_()
        s = torch.full_like(x, scale, requires_grad=True)
        log_z = term(x, s)
        by_loc, by_scale = torch.autograd.grad(log_z.sum(), (x, s))
    rows = [log_z.detach() + math.log(scale), scale * by_loc[:, 0], 1 + scale * by_scale[:, 0]]
    return torch.stack(rows).numpy(force=True).astype(loc.dtype)
