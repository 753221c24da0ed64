"""The evidence of `BagRegressor` and `DebiasedRegressor`, for standardised labels y.

It is written in g = g(y), the label on a scale on which its tails are tame. A first stage gives
each example an out-of-sample `score` s, which estimates g, and a `scale` σ, the expected size of
that estimate's error. With r = (g − s) / σ,

    log evidence(y; x) = Σ_k θ_k φ_k(g, x),        θ_k ~ Normal,

where each φ_k is a statistic of r or g, times a covariate of the example. `TERMS` lists them.

Beyond the training labels nothing can be learned about θ. There the evidence continues as the
paper's, centred on the label that would give this score, with Student's tails. In a heavy tail g
grows as log y, so the evidence hardly changes, and leaves the far tail to the prior.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike
from scipy import special

from bpd_models.features.sums import serial_product
from bpd_models.likelihoods.cells import CellEvidence, Cells
from bpd_models.likelihoods.extrapolated import Extrapolated
from bpd_models.likelihoods.observation import Observation
from bpd_models.likelihoods.score import ScoreCells
from bpd_models.priors import Binned
from bpd_models.tame import TameScale


class Scores(NamedTuple):
    """What the evidence reads of n examples, for one label.

    `score` and `scale` are [n], as is the `usual_scale` of any example of that size. `estimates`
    [n, L] are each learner's. `error` and `size` [n] are standardised covariates, and `chance` [n]
    is the log of the odds of the shared value over its usual odds. `label_std` [n] holds any known
    errors of the training labels.
    """

    score: np.ndarray
    scale: np.ndarray
    usual_scale: np.ndarray
    error: np.ndarray
    size: np.ndarray
    estimates: np.ndarray
    chance: np.ndarray | float = 0.0
    label_std: np.ndarray | None = None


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
    "shared value": Term(("score", "chance"), 0.0, 1.0),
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
# An extrapolation by the learner is uncertain by this share of its length.
_EXTRAPOLATION_ERROR = 0.25
# The standard deviation of normal errors, in units of their scale.
_SD_PER_SCALE = 1.5


@dataclass(frozen=True, eq=False)
class ScoreDesign:
    """How one label's rows become the cells and statistics of its likelihood.

    `terms` names the statistics in use with their covariates, and is empty if the score has no
    signal. `strength` is the power to which a weak signal raises the evidence, and `trust` the
    further one beyond the `label_knots`. `centre` is the labels' mean and `spread` the scores'
    variance. A score outside the `score_range` is an extrapolation. `shared` is the value of the
    term that has its name.

    The `cuts` and `shared` are labels. Knots and scores are on the `tame` scale.
    """

    prior: Binned
    tame: TameScale
    cuts: np.ndarray
    score_knots: np.ndarray
    score_range: np.ndarray
    label_knots: np.ndarray
    learners: tuple[str, ...]
    terms: dict[str, tuple[str, ...]]
    shared: float
    centre: float
    spread: float
    strength: float
    trust: float

    @classmethod
    def fit(
        cls,
        prior: Binned,
        tame: TameScale,
        rows: Scores,
        g: np.ndarray,
        weights: np.ndarray,
        learners: tuple[str, ...],
        strength: float,
    ) -> Self:
        """From the standardised training prior, and the examples with their tame labels g [n]."""
        (low, high), edges = np.quantile(g, [0, 1]), prior.cell_edges(_COMMON_CELLS)
        shared, atoms = shared_value(prior), prior.atoms
        unused = {"shared value": np.isnan(shared), "learner's residual": len(learners) < 2}
        constant = [name for name in ("error", "size", "chance") if not np.ptp(getattr(rows, name))]
        terms = {
            name: tuple(c for c in term.covariates if c.split()[0] not in constant)
            for name, term in TERMS.items()
            if strength and not unused.get(name)
        }
        steps = np.linspace(0, 1, _LABEL_KNOTS)
        quantiles = np.quantile(g, steps, weights=weights, method="inverted_cdf")
        # The outermost cuts lie a little past the extreme labels, so that no label is on a cut.
        beyond, (first, last) = (high - low or 1.0) * (_OUTER_CUTS + 1e-4), tame(edges[[0, -1]])
        cuts = np.r_[edges[1:-1], tame.inverse(np.r_[first - beyond, last + beyond])]
        if atoms is not None and atoms.spacing and not np.isnan(shared):
            cuts = np.r_[cuts, shared + atoms.spacing * np.array([-0.5, 0.5])]
        # Where the labels end at a value that many of them share, no trend goes further.
        is_open = np.asarray(prior.limits) != prior.extent
        return cls(
            prior,
            tame,
            np.sort(cuts),
            score_knots(rows.score, _SCORE_KNOTS),
            np.where(is_open, np.quantile(rows.score, [0, 1]), [-np.inf, np.inf]),
            (quantiles + low + (high - low) * steps) / 2,
            learners,
            terms,
            shared,
            float(np.average(g, weights=weights)),
            float(np.cov(rows.score, aweights=weights, bias=True)),
            strength,
            float(weights.sum() / (weights.sum() + _HALF_TRUST)),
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

    def cells(self, rows: Scores, limits: np.ndarray | None = None) -> ScoreCells:
        """The cells of a likelihood, for labels that may be censored to `limits` [n, 2]."""
        cuts, points = self._partition(rows)
        log_mass = np.maximum(Cells(self.prior, cuts).log_mass, -700.0)
        offset, statistics, covariates = self._features(rows, self.tame(points), np.float64)
        fixed = points, log_mass, offset, statistics, covariates, self._membership
        seen = Observation(rows.label_std, limits)
        return ScoreCells(self.prior, cuts, *fixed, seen, seen.log_shares(self.prior, cuts))

    def evidence(
        self, rows: Scores, coefficients: np.ndarray, prior: Binned, open_prior: Binned | None
    ) -> CellEvidence | Extrapolated:
        """The labels' distribution under any prior, for coefficients [draws, F].

        An extrapolation is followed to the labels that an `open_prior` allows. Single precision is
        ample for log evidence, and its exponentials are several times quicker.
        """
        beyond = (
            rows.score - np.clip(rows.score, *self.score_range) if self.terms else 0 * rows.score
        )
        share = -np.expm1(-((beyond / rows.scale) ** 2) / 2) * (open_prior is not None)
        rows = rows._replace(scale=np.hypot(rows.scale, _EXTRAPOLATION_ERROR * beyond))
        cuts, points = self._partition(rows, share)
        g = self.tame(points)
        offset, statistics, covariates = self._features(rows, g, np.float32)
        weights = coefficients.T[:, :, None] * self._membership[:, None]
        natural = serial_product(covariates, weights.reshape(len(weights), weights[:1].size))
        shape = len(cuts), len(coefficients), statistics.shape[1]
        evidence = natural.astype(np.float32).reshape(shape) @ statistics
        evidence += offset[:, None]
        usual = CellEvidence.of(Cells(prior, cuts), evidence.swapaxes(0, 1))
        if open_prior is None or not (at := share > 0).any():
            return usual
        # A flat target may already have taken a prediction further out than its score.
        own, centre = (
            special.softmax(usual.log_weights[:, at], axis=-1).mean(axis=0),
            rows.score.copy(),
        )
        side = np.sign(beyond[at])
        centre[at] = side * np.maximum(side * centre[at], side * np.vecdot(own, g[at]))
        scale = _SD_PER_SCALE * rows.scale * self.tame.slope(centre)
        return Extrapolated(usual, open_prior, share, self.tame.inverse(centre), scale)

    def _features(self, rows: Scores, g: np.ndarray, dtype: type) -> tuple[np.ndarray, ...]:
        """The offset, the statistics and the covariates of `ScoreCells`, at the labels g [n, K]."""
        score, scale = rows.score[:, None], rows.scale[:, None]
        known, (unshrunk, width) = np.clip(g, *self.label_knots[[0, -1]]), self._unshrunk(rows)
        near = self._near(score, scale)
        r = ((known - near) / scale).astype(dtype)
        statistics = self._statistics(rows, known, r, near)
        far, edge = (self._continuation(((y - unshrunk) / width).astype(dtype)) for y in (g, known))
        offset = far - edge - _TAIL_POWER / 2 * np.log(1 + (r / _REACH) ** 2)
        return self.strength * offset, statistics, self.strength * self._covariates(rows)

    @cached_property
    def _membership(self) -> np.ndarray:
        members = np.array([m for _, m, _, _ in self.coefficients], int)
        return 1.0 * (members[:, None] == np.arange(members.max(initial=-1) + 1))

    def _partition(
        self, rows: Scores, followed: np.ndarray | float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's cuts, and its cells' representative labels.

        A row's own cuts move to its score by the share that is `followed` of an extrapolation.
        """
        prior, n = self.prior, len(rows.score)
        cuts = np.broadcast_to(self.cuts, (n, len(self.cuts)))
        few = prior.atoms and not prior.atoms.rest and len(prior.atoms.values) <= _COMMON_CELLS
        if self.terms and (not few or np.any(followed)):
            ends, unshrunk = self.label_knots[[0, -1]], self._unshrunk(rows)[0][:, 0]
            centre = np.clip(rows.score, *ends) + unshrunk - np.clip(unshrunk, *ends)
            centre += followed * (rows.score - centre)
            own = self.tame.inverse(centre[:, None] + rows.scale[:, None] * _OWN_CUTS)
            cuts = np.hstack([cuts, own])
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

    def _statistics(
        self, rows: Scores, y: np.ndarray, r: np.ndarray, near: np.ndarray
    ) -> np.ndarray:
        """[n, M, K] at the labels y [n, K], in the precision of their residuals r from `near`."""
        scale, found = rows.scale[:, None], []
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
                    for own in rows.estimates.T[: len(self.learners), :, None]:
                        theirs = (
                            r + ((near - self._near(own, scale)) / scale).astype(r.dtype)
                        ) ** 2
                        found.append(-np.sqrt(theirs / (1 + theirs / _REACH**2) + 0.5))
                case "label":
                    found += hats(y, self.label_knots, r.dtype)
                case "shared value":
                    assert self.prior.atoms is not None
                    tolerance = self.prior.atoms.spacing / 4 or 1e-3 * self.prior.atom_width
                    found.append(np.abs(y - self.tame(np.array(self.shared))) < tolerance)
        return np.stack(found, axis=1) if found else np.empty((len(y), 0, y.shape[1]), r.dtype)

    def _covariates(self, rows: Scores) -> np.ndarray:
        """[n, F], in the order of `coefficients`."""
        n, near = len(rows.score), hats(rows.score, self.score_knots)
        known = {"1": [np.ones(n)], "error": [rows.error], "size": [rows.size], "score": near}
        known |= {
            "size × score": [rows.size * hat for hat in near],
            "chance": [np.asarray(rows.chance)],
        }
        copies = {"learner's residual": len(self.learners), "label": _LABEL_KNOTS}
        columns = [
            column
            for name, covariates in self.terms.items()
            for covariate in covariates * copies.get(name, 1)
            for column in known[covariate]
        ]
        return np.column_stack([np.empty((n, 0)), *columns])

    def _unshrunk(self, rows: Scores) -> tuple[np.ndarray, np.ndarray]:
        """The evidence's centre and width [n, 1] if the labels and the errors were normal."""
        variance, mean = 2 * rows.usual_scale[:, None] ** 2, self.centre
        kept = (self.spread + 1e-12) / (self.spread + 1e-12 + variance)
        return mean + (rows.score[:, None] - mean) / kept, np.sqrt(variance / kept)

    def _continuation(self, z: np.ndarray) -> np.ndarray:
        return -self.trust * (_FREEDOM + 1) / 2 * np.log(1 + z**2 / _FREEDOM)


def shared_value(prior: Binned) -> float:
    """A value that most labels have, or else the greatest atom beside a density, or else NaN."""
    atoms, middle = prior.atoms, float(prior.quantile(0.5))
    if atoms is None or (not atoms.rest and len(atoms.values) < 3):
        return np.nan
    if prior.is_atom(middle) and np.exp(prior.log_prob(middle)) > 0.5:
        return middle
    is_mixed = atoms.rest and len(atoms.values)
    return float(atoms.points[np.argmax(atoms.masses)]) if is_mixed else np.nan


def score_knots(score: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced over all but the outermost scores."""
    low, high = np.quantile(score, [0.005, 0.995])
    return np.linspace(low, high + 1e-9, count)


def hats(x: np.ndarray, knots: np.ndarray, dtype: DTypeLike = float) -> list[np.ndarray]:
    """The piecewise-linear functions that are one at one knot and zero at the others."""
    place = np.interp(x, knots, np.arange(len(knots))).astype(dtype)
    return [np.maximum(1 - np.abs(place - k), 0.0) for k in range(len(knots))]
