"""The score model of `BagRegressor` and `DebiasedRegressor`, on standardised labels.

A first stage gives each example an out-of-sample `score` s, which estimates its label, and a
`scale` σ, the expected size of that estimate's error. With r = (y − s) / σ,

    log evidence(y; x) = Σ_k θ_k φ_k(y, x),        θ_k ~ Normal,

where each φ_k is a statistic of r or y, times a covariate of the example. The log posterior is
concave, so Newton's method finds its one mode. `TERMS` lists the statistics.

Beyond the training labels nothing can be learned about θ. There the evidence continues as the
paper's, centred on the label that would give this score, with Student's tails.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike
from scipy import linalg

from bpd_models.backend import NUMPY, Backend, Data, Ops, Parameters, Program, Quadratic
from bpd_models.features.sums import serial_product
from bpd_models.likelihoods.cells import CellEvidence, Cells
from bpd_models.likelihoods.joint import Joint, Shares
from bpd_models.likelihoods.score import ScoreCells, ScoreLikelihood
from bpd_models.priors import Binned


class Term(NamedTuple):
    """The covariates that multiply a statistic, and the normal prior of their coefficients.

    `mean` is that of the first coefficient. The others are centred on zero.
    """

    covariates: tuple[str, ...]
    mean: float
    sd: float


TERMS = {
    "residual": Term(("1", "error", "size", "score"), 0.5, 0.15),
    "bias": Term(("score", "size", "size × score"), 0.0, 0.15),
    "near the score": Term(("1",), 0.0, 0.5),
    "learner's residual": Term(("1", "size"), 0.0, 0.2),
    "label": Term(("1", "size"), 0.0, 1.0),
    "shared value": Term(("score",), 0.0, 1.0),
}

_SCORE_KNOTS, _LABEL_KNOTS, _MOST_UNDONE = 4, 6, 2.5**2
# Every row has cuts that follow the labels, and its own around its score, in units of its scale.
_COMMON_CELLS = 16
_OWN_CUTS = np.r_[-1e3, -50, -16, 1.6 * np.sinh(np.linspace(-2.2, 2.2, 28)), 16, 50, 1e3]
_OUTER_CUTS = np.array([0.0, 0.1, 0.3, 1.0])
# Beyond the labels the evidence is Student's, and counts half with this many examples.
_FREEDOM, _HALF_TRUST = 8, 100
# The statistics level off at residuals of about this size, and a fixed power law takes over. So no
# label can dominate the fit, and no draw of θ can make the evidence rise far from the score.
_REACH, _TAIL_POWER = 10.0, 4.0
_MOST_STEPS, _BLOCK_ROWS = 50, 512


@dataclass(frozen=True, eq=False)
class ScoreDesign:
    """How one label's rows become the cells and statistics of its likelihood.

    The rows are `score` and `scale` [n], the `usual_scale` of any example of that size, each
    learner's `estimates` [n, L], and the standardised covariates `error` and `size` [n].

    `terms` names the statistics in use with their covariates,
    and is empty if the score has no signal. `spread` is the scores' variance, and `trust` the
    power to which the evidence beyond the `label_knots` is raised.
    """

    prior: Binned
    cuts: np.ndarray
    score_knots: np.ndarray
    label_knots: np.ndarray
    learners: tuple[str, ...]
    terms: dict[str, tuple[str, ...]]
    spread: float
    trust: float

    @classmethod
    def fit(
        cls, prior: Binned, rows: Data, y: np.ndarray, learners: tuple[str, ...], signal: bool
    ) -> Self:
        """From the standardised training prior, rows (with their "weight") and labels."""
        score, weight, (low, high) = rows["score"], rows["weight"], np.quantile(y, [0, 1])
        edges, atoms = prior.cell_edges(_COMMON_CELLS), prior.atoms
        is_mixed = atoms is not None and bool(atoms.rest) and len(atoms.values) > 0
        unused = {"shared value": not is_mixed, "learner's residual": len(learners) < 2}
        constant = [name for name in ("error", "size") if not np.ptp(rows[name])]
        terms = {
            name: tuple(c for c in term.covariates if c.split()[0] not in constant)
            for name, term in TERMS.items()
            if signal and not unused.get(name)
        }
        steps = np.linspace(0, 1, _LABEL_KNOTS)
        quantiles = np.quantile(y, steps, weights=weight, method="inverted_cdf")
        # The outermost cuts lie a little past the extreme labels, so that no label is on a cut.
        beyond = (high - low or 1.0) * (_OUTER_CUTS + 1e-4)
        return cls(
            prior,
            np.r_[edges[0] - beyond[::-1], edges[1:-1], edges[-1] + beyond],
            score_knots(score, _SCORE_KNOTS),
            (quantiles + low + (high - low) * steps) / 2,
            learners,
            terms,
            float(np.cov(score, aweights=weight, bias=True)),
            float(weight.sum() / (weight.sum() + _HALF_TRUST)),
        )

    @cached_property
    def coefficients(self) -> list[tuple[str, int, float, float]]:
        """Each coefficient's name, the position of its statistic, and its prior's mean and sd."""
        copies = {
            "learner's residual": [f"residual of {name}" for name in self.learners],
            "label": [f"label {k}" for k in range(_LABEL_KNOTS)],
        }
        statistics = [(name, s) for name in self.terms for s in copies.get(name, [name])]
        # A score already holds the training prior. These means take a normal one out again.
        undone = np.minimum(self.label_knots**2, _MOST_UNDONE) / 2
        means = dict(zip(copies["label"], undone - undone.mean(), strict=True))
        found = []
        for m, (name, statistic) in enumerate(statistics):
            columns = [
                f"{c} {k}" if "score" in c else c
                for c in self.terms[name]
                for k in range(_SCORE_KNOTS if "score" in c else 1)
            ]
            mean, sd = means.get(statistic, TERMS[name].mean), TERMS[name].sd
            found += [(f"{statistic} × {c}", m, mean * (c == "1"), sd) for c in columns]
        return [(name.removesuffix(" × 1"), *rest) for name, *rest in found]  # type: ignore[misc]

    def cells(self, rows: Data) -> ScoreCells:
        """The cells of a likelihood."""
        cuts, points = self._partition(rows)
        log_mass = np.log(np.maximum(Cells(self.prior, cuts).mass, 1e-300))
        offset, statistics, covariates = self._features(rows, points, np.float64)
        fixed = points, log_mass, offset, statistics, covariates, self._membership
        return ScoreCells(self.prior, cuts, *fixed, rows.get("label_std"))

    def evidence(self, rows: Data, coefficients: np.ndarray, prior: Binned) -> CellEvidence:
        """The labels' distribution under any prior, for coefficients [draws, F].

        Single precision is ample for log evidence, and its exponentials are several times quicker.
        """
        cuts, points = self._partition(rows)
        offset, statistics, covariates = self._features(rows, points, np.float32)
        weights = coefficients.T[:, :, None] * self._membership[:, None]
        natural = serial_product(covariates, weights.reshape(len(weights), weights[:1].size))
        shape = len(cuts), len(coefficients), statistics.shape[1]
        evidence = natural.astype(np.float32).reshape(shape) @ statistics
        evidence += offset[:, None]
        return CellEvidence.of(Cells(prior, cuts), evidence.swapaxes(0, 1))

    def _features(self, rows: Data, points: np.ndarray, dtype: type) -> tuple[np.ndarray, ...]:
        """The offset, the statistics and the covariates of `ScoreCells`."""
        score, scale = rows["score"][:, None], rows["scale"][:, None]
        known, (unshrunk, width) = np.clip(points, *self.label_knots[[0, -1]]), self._unshrunk(rows)
        near = self._near(score, scale)
        r = ((known - near) / scale).astype(dtype)
        statistics = self._statistics(rows, known, r, near)
        far, edge = (
            self._continuation(((y - unshrunk) / width).astype(dtype)) for y in (points, known)
        )
        offset = far - edge - _TAIL_POWER / 2 * np.log(1 + (r / _REACH) ** 2)
        return offset * bool(self.terms), statistics, self._covariates(rows)

    @cached_property
    def _membership(self) -> np.ndarray:
        members = np.array([m for _, m, _, _ in self.coefficients], int)
        return 1.0 * (members[:, None] == np.arange(members.max(initial=-1) + 1))

    def _partition(self, rows: Data) -> tuple[np.ndarray, np.ndarray]:
        """Each row's cuts, and its cells' representative labels."""
        prior, n = self.prior, len(rows["score"])
        cuts = np.broadcast_to(self.cuts, (n, len(self.cuts)))
        few = prior.atoms and not prior.atoms.rest and len(prior.atoms.values) <= _COMMON_CELLS
        if self.terms and not few:
            ends, unshrunk = self.label_knots[[0, -1]], self._unshrunk(rows)[0]
            centre = np.clip(rows["score"][:, None], *ends) + unshrunk - np.clip(unshrunk, *ends)
            cuts = np.hstack([cuts, centre + rows["scale"][:, None] * _OWN_CUTS])
            cuts.sort(axis=1)
        edges = np.hstack([cuts[:, :1], cuts, cuts[:, -1:]])
        lower, upper = edges[:, :-1], edges[:, 1:]
        points = (lower + upper) / 2
        if prior.atoms is not None:
            cells = Cells(prior, cuts)
            points = np.where(cells.mass > 1e-9, np.clip(cells.moments[0], lower, upper), points)
        return cuts, points

    def _near(self, estimate: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """An estimate that lies far beyond all labels speaks for the nearest of them."""
        low, high = self.label_knots[[0, -1]]
        return np.clip(estimate, low - 2 * scale, high + 2 * scale)

    def _statistics(self, rows: Data, y: np.ndarray, r: np.ndarray, near: np.ndarray) -> np.ndarray:
        """[n, M, K] at the labels y [n, K], in the precision of their residuals r from `near`."""
        scale, found = rows["scale"][:, None], []
        damping = 1 / (1 + (r / _REACH) ** 2)
        square = r * r * damping
        for name in self.terms:
            match name:
                case "residual":
                    found.append(-4 * np.sqrt(square + 16))
                case "bias":
                    found.append(r * np.sqrt(damping))
                case "near the score":
                    found.append(1 / (1 + square) ** 2)
                case "learner's residual":
                    for own in rows["estimates"].T[: len(self.learners), :, None]:
                        theirs = (
                            r + ((near - self._near(own, scale)) / scale).astype(r.dtype)
                        ) ** 2
                        found.append(-np.sqrt(theirs / (1 + theirs / _REACH**2) + 0.5))
                case "label":
                    found += hats(y, self.label_knots, r.dtype)
                case "shared value":
                    atoms = self.prior.atoms
                    assert atoms is not None
                    nearest = atoms.points[np.argmax(atoms.masses)]
                    found.append(np.abs(y - nearest) < 1e-3 * self.prior.atom_width)
        return np.stack(found, axis=1) if found else np.empty((len(y), 0, y.shape[1]), r.dtype)

    def _covariates(self, rows: Data) -> np.ndarray:
        """[n, F], in the order of `coefficients`."""
        n, near = len(rows["score"]), hats(rows["score"], self.score_knots)
        known = {"1": [np.ones(n)], "error": [rows["error"]], "size": [rows["size"]], "score": near}
        known["size × score"] = [rows["size"] * hat for hat in near]
        copies = {"learner's residual": len(self.learners), "label": _LABEL_KNOTS}
        columns = [
            column
            for name, covariates in self.terms.items()
            for covariate in covariates * copies.get(name, 1)
            for column in known[covariate]
        ]
        return np.column_stack([np.empty((n, 0)), *columns])

    def _unshrunk(self, rows: Data) -> tuple[np.ndarray, np.ndarray]:
        """The evidence's centre and width [n, 1] if the labels and the errors were normal."""
        variance, mean = 2 * rows["usual_scale"][:, None] ** 2, self.prior.mean
        kept = (self.spread + 1e-12) / (self.spread + 1e-12 + variance)
        return mean + (rows["score"][:, None] - mean) / kept, np.sqrt(variance / kept)

    def _continuation(self, z: np.ndarray) -> np.ndarray:
        return -self.trust * (_FREEDOM + 1) / 2 * np.log(1 + z**2 / _FREEDOM)


def score_knots(score: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced over all but the outermost scores."""
    low, high = np.quantile(score, [0.005, 0.995])
    return np.linspace(low, high + 1e-9, count)


def hats(x: np.ndarray, knots: np.ndarray, dtype: DTypeLike = float) -> list[np.ndarray]:
    """The piecewise-linear functions that are one at one knot and zero at the others."""
    place = np.interp(x, knots, np.arange(len(knots))).astype(dtype)
    return [np.maximum(1 - np.abs(place - k), 0.0) for k in range(len(knots))]


def _prior(backend: Backend, data: Data) -> Parameters:
    normal = backend.dist.Normal(data["prior_mean"], data["prior_sd"])
    return {"coefficients": backend.sample("coefficients", normal.to_event(1))}


def marginal_likelihoods(ops: Ops, parameters: Parameters, data: Data) -> list[ScoreLikelihood]:
    """A likelihood for each modelled label, which takes the next stretch of the coefficients."""
    parts, start = [], 0
    for cells in data["cells"]:
        own = parameters["coefficients"][..., start : start + cells.covariates.shape[1]]
        parts.append(ScoreLikelihood(ops, cells.natural(own), cells))
        start += cells.covariates.shape[1]
    return parts


def joined(ops: Ops, parts: list, data: Data) -> ScoreLikelihood | Joint | Shares:
    """The labels' joint distribution, from each modelled label's."""
    if not data["is_vector"]:
        return parts[0]
    joint = Joint(ops, tuple(parts), data["correlation"] if ops is NUMPY else None)
    return joint if data["simplex"] is None else Shares(ops, joint, data["simplex"])


def _likelihood(ops: Ops, parameters: Parameters, data: Data) -> ScoreLikelihood | Joint | Shares:
    return joined(ops, marginal_likelihoods(ops, parameters, data), data)


def _quadratic(data: Data) -> Quadratic:
    """The labels share no coefficient, so each has its own Newton iteration."""
    y = data["y"].reshape(len(data["y"]), -1)
    y = y if data["simplex"] is None else y[:, data["simplex"].modelled]
    ends = np.cumsum([cells.covariates.shape[1] for cells in data["cells"]])
    priors = (np.split(data[name], ends)[:-1] for name in ("prior_mean", "prior_sd"))
    found = [
        _newton(cells, labels, data["weight"], mean, sd)
        for cells, labels, mean, sd in zip(data["cells"], y.T, *priors, strict=True)
    ]
    modes, precisions, values, steps = zip(*found, strict=True)
    # A model without signal has one idle coefficient, so that there is a posterior to report.
    idle = data["prior_sd"][ends[-1] :] ** -2.0
    mode = np.concatenate([*modes, data["prior_mean"][ends[-1] :]])
    constant = -np.sum(np.log(data["prior_sd"] * np.sqrt(2 * np.pi)))
    precision = linalg.block_diag(*(p for p in (*precisions, np.diag(idle)) if p.size))
    return Quadratic({"coefficients": mode}, precision, sum(values) + constant, max(steps))


def _newton(
    cells: ScoreCells, y: np.ndarray, weight: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float, int]:
    """The mode, the precision there, the unnormalised log posterior, and the steps taken."""
    observed, fixed = cells.log_observation(NUMPY, y), cells.offset + cells.log_mass
    member, weighted = cells.membership.argmax(axis=1) if len(mean) else [], weight[:, None]

    def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The log posterior, and the cells' probabilities before and after seeing the label."""
        joint = fixed + (cells.natural(theta)[:, None] @ cells.statistics)[:, 0]
        (total, before), (seen, after) = _normalised(joint), _normalised(joint + observed)
        return weight @ (seen - total) - 0.5 * np.sum(((theta - mean) / sd) ** 2), before, after

    def information(probabilities: np.ndarray) -> np.ndarray:
        """The weighted sum over rows of the covariance of φ."""
        total = np.zeros((len(mean), len(mean)))
        for start in range(0, len(y), _BLOCK_ROWS):
            at = slice(start, start + _BLOCK_ROWS)
            p, x = probabilities[at, None], cells.covariates[at]
            centred = cells.statistics[at] - cells.statistics[at] @ p.mT
            covariance, wx = (centred * p) @ centred.mT, weighted[at] * x
            for m in range(covariance.shape[1]):
                total[member == m] += wx[:, member == m].T @ (covariance[:, m, member] * x)
        return total

    theta, precision, steps = mean, np.diag(sd**-2.0), 0
    value, before, after = evaluate(theta)
    while len(mean) and steps < _MOST_STEPS:
        surprise = (cells.statistics @ (after - before)[..., None])[:, member, 0]
        gradient = np.sum(weighted * surprise * cells.covariates, axis=0) - (theta - mean) / sd**2
        curvature = information(before)
        if cells.label_std is not None:
            # Measurement error withholds information, and far from the mode can remove concavity.
            values, vectors = np.linalg.eigh(curvature - information(after))
            curvature = vectors * np.abs(values) @ vectors.T
        precision = curvature + np.diag(sd**-2.0)
        step, steps = np.linalg.solve(precision, gradient), steps + 1
        if gradient @ step < 1e-3:
            theta = theta + step
            break
        while (trial := evaluate(theta + step))[0] < value and gradient @ step > 1e-9:
            step = step / 2
        theta, (value, before, after) = theta + step, trial
    return theta, precision, value, steps


def _normalised(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of each row's total, and its probabilities."""
    top = logs.max(axis=1, keepdims=True)
    weights = np.exp(np.maximum(logs - top, -700.0))
    total = weights.sum(axis=1, keepdims=True)
    return (np.log(total) + top)[:, 0], weights / total


SCORE = Program(_prior, _likelihood, {"coefficients": ("term",)}, quadratic=_quadratic)
"""Its data are the `cells` of each modelled label, the coefficients' `prior_mean` and `prior_sd`,
and for labels that are vectors (`is_vector`) any `simplex` and the copula's `correlation`. The
engines fit the marginals, and the copula is applied on NumPy."""
