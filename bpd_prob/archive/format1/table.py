"""A `DebiasedRegressor` that was saved in format 1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_inference import resolve_engine
from bpd_models.backend import NUMPY, Data, Parameters, Program
from bpd_models.predictive import Predictive
from bpd_prob.archive.format1.learners import StoredBoosting
from bpd_prob.archive.format1.likelihood import WarpedEvidence
from bpd_prob.archive.format1.score_model import (
    ORIGIN,
    PRIORS,
    TABLE_PROGRAM,
    table_likelihood,
)
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows, TrainingData
from bpd_prob.summary import Section

# The values that the row "doubt" can take.
_ERROR_LEVELS = np.linspace(-2.0, 2.0, 9)


@dataclass(frozen=True, eq=False, kw_only=True)
class Format1Table(FittedModel):
    """The learners, the score model, and an adjustment that applies under "balanced" alone.

    A row's estimate is the `learner`'s, moved by the share `reweighting` toward the mean of the
    `reweighted` committees. Its score is the `line` (intercept, slope) at the standardised
    estimate. The `error_models` predict the score's error, with a mean and sd of `error_units`.

    Under "balanced", the evidence's scale is multiplied by `widening`, and scores are moved by
    interpolating `moves`: error levels [L], scores [K], and the move [L, K] at each pair. The score
    model was fitted to the rows in `calibration`, under the prior in `calibration_evidence`.
    """

    learner: Any
    reweighted: tuple[tuple[Any, ...], ...]
    reweighting: float
    line: tuple[float, float]
    error_models: tuple[Any, ...]
    error_units: tuple[float, float]
    correction: float
    widening: float
    moves: tuple[np.ndarray, np.ndarray, np.ndarray] | None
    calibration: TrainingData | None
    calibration_evidence: WarpedEvidence
    score_range: np.ndarray
    tradeoff: pd.DataFrame
    facts: dict[str, str]

    predictive_draws = 16
    locations = spreads = ()
    has_first_stage = True

    @property
    def program(self) -> Program:
        return TABLE_PROGRAM

    def without_training_data(self) -> Self:
        return replace(self, training=None, calibration=None)

    def infer(self, inference: Any, device: str) -> Self:
        """Another engine's posterior. The adjustment and `tradeoff` stay, as the learners do."""
        rows = replace(self, training=self.calibration).training_data("refit").rows
        data = self.constants | rows | {"evidence": self.calibration_evidence}
        engine = resolve_engine(inference)
        posterior = engine.fit(self.program, data, seed=self.seed, device=device, init=self.init)
        return replace(self, posterior=posterior)

    def rows(self, X: Any, device: str) -> Rows:
        estimate = _mean_prediction([self.learner], X)
        if self.reweighted:
            other = np.mean([_mean_prediction(models, X) for models in self.reweighted], axis=0)
            estimate += self.reweighting * (other - estimate)
        (intercept, slope), (centre, spread) = self.line, self.error_units
        score, level = (
            intercept + slope * self.labels.standardise(estimate),
            np.zeros(len(estimate)),
        )
        if self.error_models:
            error = (_mean_prediction(self.error_models, X) - centre) / spread
            level = _ERROR_LEVELS[np.digitize(error, _ERROR_LEVELS[1:] - 0.25)]
        return {"score": score, "doubt": level}

    def predictor(self, target: Any) -> Predictor:
        evidence = self.calibration_evidence.under(self.target.standardised(target))
        return partial(_widened, evidence, self.widening if _is_balanced(target) else 1.0)

    def predictive(self, rows: Rows, index: pd.Index, target: Any) -> Predictive:
        far = np.abs(rows["score"] - self.score_range.mean()) > np.ptp(self.score_range)
        if self.moves and _is_balanced(target):
            (levels, scores, moves), score = self.moves, rows["score"].copy()
            nearest = np.digitize(rows["doubt"], (levels[1:] + levels[:-1]) / 2)
            for level, curve in enumerate(moves):
                score[nearest == level] += np.interp(score[nearest == level], scores, curve)
            rows = rows | {"score": score}
        return replace(super().predictive(rows, index, target), far=far.copy)

    def describe(self, target: Any) -> dict[str, Section]:
        columns = ["All go to the learner as given."]
        learner = {"learner": " ".join(repr(self.learner).split())}
        own = isinstance(self.learner, StoredBoosting)
        return {
            "Columns": self.learner.schema.describe() if own else columns,
            "Model": learner | self.target.describe(target) | self.facts | ORIGIN,
            "Cross-validated errors": self.tradeoff,
            "Priors": PRIORS,
        }


def _is_balanced(target: Any) -> bool:
    return isinstance(target, str) and target == "balanced"


def _widened(evidence: WarpedEvidence, widening: float, parameters: Parameters, data: Data) -> Any:
    likelihood = table_likelihood(NUMPY, parameters, {**data, "evidence": evidence})
    return replace(likelihood, scale=widening * likelihood.scale)


def _mean_prediction(models: Sequence[Any], X: Any) -> np.ndarray:
    mean = np.mean([np.ravel(model.predict(X)) for model in models], axis=0, dtype=float)
    if not np.isfinite(mean).all():
        raise ValueError(
            f"{type(models[0]).__name__} predicted NaN or infinity for "
            f"{np.sum(~np.isfinite(mean))} of {len(mean)} rows: check those rows' features"
        )
    return mean
