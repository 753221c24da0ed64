"""Plain torch modules that summarise a predictive distribution, for serving without this package.

Each returns a dict of "mean", "median", "lower" and "upper", in the shape of the labels: [n] or
[n, D], and per pixel [B, H, W] or [B, D, H, W]. They hold only buffers, and use only operations
that `torch.export`, ONNX and `torch.compile` have for any batch size. Importing this loads torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bpd_models.likelihoods.families import GAUSSIAN, Family
from bpd_models.likelihoods.losses import shifted_predictive
from bpd_models.predictive import Predictive
from bpd_models.priors import GaussianMixture, LabelPrior

NAMES = ("mean", "median", "lower", "upper")

# A table's error, as a share of the unit that it is given.
_TOLERANCE = 2e-4
_MOST_KNOTS = 2**16
# How far a table goes beyond the labels, in widths of their range.
_REACH = 1e3
# The most points of a lattice whose steps a table resolves one by one.
_MOST_STEPS = 400


def evidence_module(
    prior: LabelPrior,
    train: LabelPrior | None,
    family: Family,
    line: np.ndarray,
    level: float,
    predicted_noise: bool,
) -> nn.Module:
    """The summary of evidence f((y − offset − slope · pred) / scale) times the target `prior`.

    `line` [3, 1 or D] holds the offset, slope and scale. With `predicted_noise`, the scale
    multiplies the module's second input. The `train` prior says where precision is needed.
    """
    line = np.broadcast_to(line, (3, prior.dim))
    if isinstance(prior, GaussianMixture) and prior.dim > 1:
        if predicted_noise:
            raise ValueError(
                "a joint mixture cannot be exported with predicted noise: use the default target, "
                "or target=bp.priors.Independent.fit(y)"
            )
        return MixtureSummary(prior, line, level)
    columns = list(zip(prior.marginals, line.T, strict=True))
    if predicted_noise:
        return EachDimension([EvidenceSummary(part, family, one, level) for part, one in columns])

    def table(
        part: LabelPrior, usual: LabelPrior, offset: float, slope: float, scale: float
    ) -> nn.Module:
        def predict(pred: np.ndarray) -> Predictive:
            loc = offset + slope * pred[:, None]
            return shifted_predictive(loc, np.array([scale]), family, part)

        ends = usual.quantile([1e-4, 1 - 1e-4])
        if np.ptp(ends) > _REACH * scale and train is None:
            # A flat target is open on a side, and all that happens is at the other, if anywhere.
            ends = min(usual.quantile([0.0, 1.0]), key=abs) + scale * np.array([-4, 4])
        return SummaryTable(predict, (ends - offset) / (slope or 1.0), scale, level)

    usual = (train or prior).marginals
    return EachDimension([table(p, u, *one) for (p, one), u in zip(columns, usual, strict=True)])


class EachDimension(nn.Module):
    """Applies one scalar summary to each label dimension, which is axis 1 of every input."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.eval()

    def forward(self, pred: Tensor, noise: Tensor | None = None) -> dict[str, Tensor]:
        inputs = [pred]
        if noise is not None:
            inputs.append((noise.unsqueeze(1) if noise.ndim < pred.ndim else noise).expand_as(pred))
        if len(self.parts) == 1:
            is_column = pred.ndim in (2, 4, 5) and pred.shape[1] == 1
            return self.parts[0](*(values[:, 0] if is_column else values for values in inputs))
        if pred.ndim < 2 or pred.shape[1] != len(self.parts):
            raise ValueError(f"pred needs {len(self.parts)} label dimensions on axis 1")
        return _stacked([part(*(x[:, d] for x in inputs)) for d, part in enumerate(self.parts)])


class SummaryTable(nn.Module):
    """The summary of any `predict(pred)`, interpolated in a table against the scalar `pred`.

    Knots are added until the error between the two `ends` is under 2 × 10⁻⁴ `unit`, so they close
    in on each step of a quantile from one atom to the next. Beyond the ends, and on a lattice of
    over 400 points, a quantile may be one step off. The table goes on for a thousand times its
    width, and then is flat. For vector labels it describes one `column` of the predictions.
    """

    knots: Tensor
    values: Tensor

    def __init__(
        self,
        predict: Callable[[np.ndarray], Predictive],
        ends: np.ndarray,
        unit: float,
        level: float,
        column: int = 0,
    ) -> None:
        super().__init__()
        levels, (low, high) = _levels(level), sorted(ends)
        low, high = low - 3 * unit, high + 3 * unit
        beyond = np.geomspace(unit, _REACH * (high - low), 48)
        knots = np.r_[low - beyond, np.linspace(low, high, 129), high + beyond]
        knots = np.unique(knots.astype(np.float32))
        self.lattice = _lattice(predict(np.array([low])).atoms[column])
        step = self.lattice[1]

        def summary(pred: np.ndarray) -> np.ndarray:
            dist = predict(pred.astype(float))
            found = np.array([dist.mean(), *dist.quantile(levels, tolerance=1e-6)])
            return found.reshape(4, len(pred), -1)[..., column].T

        def tolerance(pred: np.ndarray) -> np.ndarray:
            outside = np.abs(pred - pred.clip(low, high))[:, None]
            is_coarse = (outside > 0) | (high - low > _MOST_STEPS * step)
            return _TOLERANCE * (unit + outside) + step * is_coarse * np.array([0, 1, 1, 1])

        values, is_open = summary(knots), np.ones(len(knots) - 1, dtype=bool)
        while is_open.any() and len(knots) < _MOST_KNOTS:
            (left,), widths = is_open.nonzero(), np.diff(knots)[is_open]
            # Off centre, since a staircase can meet its chord at the middle.
            inner = knots[left] + np.float32(0.382) * widths
            share, found = (inner - knots[left]) / widths, summary(inner)
            chord = values[left] + share[:, None] * np.diff(values, axis=0)[left]
            failed = (np.abs(found - chord) > tolerance(inner)).any(axis=1)
            is_open[left] = failed = failed & (share > 0) & (share < 1) & (widths > 1e-6 * unit)
            at = left[failed] + 1
            knots, is_open = np.insert(knots, at, inner[failed]), np.insert(is_open, at, True)
            values = np.insert(values, at, found[failed], axis=0)
        self.depth = math.ceil(math.log2(len(knots) - 1))
        _register(self, knots=knots, values=values)
        self.eval()

    def forward(self, pred: Tensor) -> dict[str, Tensor]:
        x, last = pred.to(self.knots.dtype), self.knots.shape[0] - 2
        # A binary search, written out because ONNX has no operation for it.
        left = torch.zeros_like(x, dtype=torch.int64)
        for power in reversed(range(self.depth)):
            further = (left + 2**power).clamp(max=last)
            left = torch.where(self.knots[further] <= x, further, left)
        start, stop = self.knots[left], self.knots[left + 1]
        share = ((x - start) / (stop - start)).clamp(0.0, 1.0).unsqueeze(-1)
        found = self.values[left] + share * (self.values[left + 1] - self.values[left])
        return _named(found[..., 0], _rounded(found[..., 1:], self.lattice))


class _Pieces(nn.Module):
    """A scalar target prior as sorted pieces, each an atom or flat from `low` to `high`."""

    low: Tensor
    high: Tensor
    log_mass: Tensor
    levels: Tensor

    def __init__(self, prior: LabelPrior, cuts: np.ndarray, level: float) -> None:
        super().__init__()
        table, self.lattice = prior.to_binned().cumulative, _lattice(prior.atoms)
        low, high, mass = table.parted(table.position(cuts))
        self.middles = (low + high) / 2
        _register(self, low=low, high=high, log_mass=np.log(mass))
        _register(self, levels=_levels(level))

    def _located(self, p: Tensor) -> tuple[Tensor, Tensor]:
        """For probabilities [..., G], each quantile's piece [..., 3] and its share of it."""
        up_to = p.cumsum(dim=-1)
        piece = (up_to[..., :-1].unsqueeze(-2) < self.levels.unsqueeze(-1)).long().sum(dim=-1)
        above = (up_to.gather(-1, piece) - self.levels) / p.gather(-1, piece).clamp(min=1e-30)
        return piece, (1 - above).clamp(0.0, 1.0)


class _CellSummary(_Pieces):
    matrix: Tensor

    def __init__(self, prior: LabelPrior, cuts: np.ndarray, matrix: np.ndarray, level: float):
        super().__init__(prior, cuts, level)
        _register(self, matrix=matrix[:, np.searchsorted(cuts, self.middles)])

    def forward(self, outputs: Tensor) -> dict[str, Tensor]:
        p = (outputs.to(self.matrix.dtype) @ self.matrix + self.log_mass).softmax(dim=-1)
        piece, share = self._located(p)
        quantiles = self.low[piece] + share * (self.high - self.low)[piece]
        mean = (p * (self.low + self.high)).sum(dim=-1) / 2
        return _named(mean, _rounded(quantiles, self.lattice))


class HistogramSummary(nn.Module):
    """The summary of evidence on cells, from a network's outputs [B, K] or [B, K, H, W].

    Each of `heads` has a label dimension's target prior, the cuts between its cells, its slice of
    the outputs, and the matrix that turns those into log evidence.
    """

    def __init__(self, heads: Sequence[tuple[Any, np.ndarray, slice, np.ndarray]], level: float):
        super().__init__()
        self.spans = [(span.start, span.stop) for _, _, span, _ in heads]
        self.parts = nn.ModuleList(_CellSummary(p, cuts, m, level) for p, cuts, _, m in heads)
        self.eval()

    def forward(self, pred: Tensor) -> dict[str, Tensor]:
        if pred.ndim < 2 or pred.shape[1] != self.spans[-1][1]:
            raise ValueError(f"pred needs {self.spans[-1][1]} outputs on axis 1")
        rows = pred.movedim(1, -1)
        found = [part(rows[..., a:b]) for part, (a, b) in zip(self.parts, self.spans, strict=True)]
        return found[0] if len(found) == 1 else _stacked(found)


class EvidenceSummary(_Pieces):
    """The summary of location-scale evidence whose scale differs from row to row."""

    nodes: Tensor
    node_weights: Tensor

    def __init__(self, prior: LabelPrior, family: Family, line: np.ndarray, level: float) -> None:
        if isinstance(prior, GaussianMixture):
            edges = prior.to_binned().edges
            steps = np.arange(8 * len(edges) - 7) / 8
            prior = prior.to_binned(np.interp(steps, np.arange(len(edges)), edges))
        super().__init__(prior, np.empty(0), level)
        self.family, (self.offset, self.slope, self.scale) = family, line.tolist()
        nodes, weights = np.polynomial.legendre.leggauss(10)
        _register(self, nodes=(nodes + 1) / 2, node_weights=weights / 2)

    def forward(self, pred: Tensor, noise: Tensor) -> dict[str, Tensor]:
        loc = (self.offset + self.slope * pred.to(self.low.dtype)).unsqueeze(-1)
        scale = self.scale * noise.to(self.low.dtype).unsqueeze(-1)
        # Each piece is cut to where its evidence is within e⁻¹⁶ of the greatest on it.
        nearest = torch.minimum(torch.maximum(loc, self.low), self.high)
        z = (nearest - loc) / scale
        reach = 32 / ((z * z + 32).sqrt() + z.abs()) if self.family == GAUSSIAN else 16 + 0 * z
        first = torch.maximum((self.low - nearest) / scale, -reach)
        last = torch.minimum((self.high - nearest) / scale, reach)
        (below, moment_below), (above, moment_above) = (
            self._integrals(z, end) for end in (first, last)
        )
        area, width = above - below, (self.high - self.low) / scale
        is_atom = self.high == self.low
        log_area = torch.where(is_atom, 0.0, (area / width.clamp(min=1e-30)).clamp(min=1e-30).log())
        log_height = -z * z / 2 if self.family == GAUSSIAN else -z.abs()
        p = (log_height + log_area + self.log_mass).softmax(dim=-1)
        means = nearest + scale * (moment_above - moment_below) / area.clamp(min=1e-30)
        piece, share = self._located(p)
        z, first, last, wanted = (v.gather(-1, piece) for v in (z, first, last, below))
        wanted = wanted + share * area.gather(-1, piece)
        found = _solved(lambda end: self._integrals(z, end)[0] - wanted, first, last, 8)
        quantiles = nearest.gather(-1, piece) + scale * found
        return _named((p * means).sum(dim=-1), _rounded(quantiles, self.lattice))

    def _integrals(self, z: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        """∫ (1, t) f(z + t) / f(z) dt from 0 to `end`, by Gauss–Legendre quadrature."""
        t, z = end.unsqueeze(-1) * self.nodes, z.unsqueeze(-1)
        fall = t * (z + t / 2) if self.family == GAUSSIAN else t.abs()
        terms = (-fall).exp() * self.node_weights * end.unsqueeze(-1)
        return terms.sum(dim=-1), (terms * t).sum(dim=-1)


class MixtureSummary(nn.Module):
    """The summary of normal evidence times a Gaussian mixture on vector labels, in closed form."""

    whiten: Tensor
    gain: Tensor
    means: Tensor
    sd: Tensor
    log_weights: Tensor
    line: Tensor
    levels: Tensor

    def __init__(self, prior: GaussianMixture, line: np.ndarray, level: float) -> None:
        super().__init__()
        total = prior.covariances + np.diag(line[2] ** 2)
        whiten, gain = (
            np.linalg.inv(np.linalg.cholesky(total)),
            np.linalg.solve(total, prior.covariances),
        )
        log_weights = np.log(prior.weights) + np.log(np.linalg.diagonal(whiten)).sum(axis=1)
        sd = np.sqrt(np.linalg.diagonal(gain)) * line[2]
        _register(self, whiten=whiten.mT, gain=gain, means=prior.means, sd=sd, line=line)
        _register(self, log_weights=log_weights, levels=_levels(level))
        self.eval()

    def forward(self, pred: Tensor) -> dict[str, Tensor]:
        loc = self.line[0] + self.line[1] * pred.movedim(1, -1).to(self.line.dtype)
        offsets = (loc.unsqueeze(-2) - self.means).unsqueeze(-2)
        distances = (offsets @ self.whiten).square().sum(dim=-1)
        p = (self.log_weights.unsqueeze(-1) - distances / 2).softmax(dim=-2)
        means = self.means + (offsets @ self.gain).squeeze(-2)
        mean = (p * means).sum(dim=-2)
        # By Chebyshev's inequality, the quantiles lie within so many sd of the mean.
        sd = (p * (self.sd**2 + (means - mean.unsqueeze(-2)) ** 2)).sum(dim=-2).sqrt()
        reach = sd.unsqueeze(-1) * self.levels[1].rsqrt().expand(3)

        def excess(y: Tensor) -> Tensor:
            z = (y.unsqueeze(-3) - means.unsqueeze(-1)) / (math.sqrt(2) * self.sd.unsqueeze(-1))
            return (p.unsqueeze(-1) * (1 + z.erf()) / 2).sum(dim=-3) - self.levels

        found = _solved(excess, mean.unsqueeze(-1) - reach, mean.unsqueeze(-1) + reach, 10)
        return {name: values.movedim(-1, 1) for name, values in _named(mean, found).items()}


def _solved(excess: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, halvings: int) -> Tensor:
    """The root of an increasing function, by bisection and then one step of interpolation."""
    for _ in range(halvings):
        middle = (low + high) / 2
        is_short = excess(middle) < 0
        low, high = torch.where(is_short, middle, low), torch.where(is_short, high, middle)
    below, above = excess(low), excess(high)
    return low + (high - low) * (-below / (above - below).clamp(min=1e-30)).clamp(0.0, 1.0)


def _levels(level: float) -> np.ndarray:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability, such as 0.9, not {level}")
    return np.array([0.5, (1 - level) / 2, (1 + level) / 2])


def _lattice(atoms: Any) -> tuple[float, float]:
    """The origin and step that a prior's continuous part is rounded to, or a step of 0."""
    if atoms is None or not (atoms.spacing and atoms.rest):
        return 0.0, 0.0
    return float(atoms.at(0.0)), float(atoms.spacing)


def _rounded(values: Tensor, lattice: tuple[float, float]) -> Tensor:
    origin, step = lattice
    return origin + step * ((values - origin) / step).round() if step else values


def _register(module: nn.Module, **arrays: np.ndarray) -> None:
    for name, array in arrays.items():
        module.register_buffer(name, torch.from_numpy(np.array(array, np.float32, order="C")))


def _named(mean: Tensor, quantiles: Tensor) -> dict[str, Tensor]:
    # A prediction that is NaN must not pass for the first atom.
    quantiles = quantiles + 0 * mean.unsqueeze(-1)
    return dict(zip(NAMES, (mean, *(quantiles[..., i] for i in range(3))), strict=True))


def _stacked(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([part[name] for part in parts], dim=1) for name in NAMES}
