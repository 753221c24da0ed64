"""A fitted `DebiasedRegressor`: the score model on a table, and its held-out errors."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY, Array, Data, Parameters
from bpd_models.programs.score import marginal_likelihoods
from bpd_models.score_design import Scores
from bpd_prob.estimators.fitted import Rows
from bpd_prob.estimators.score.fitted import FittedScoreModel, evidence
from bpd_prob.estimators.score.heads import Head, by_head, side_by_side
from bpd_prob.estimators.score.table_scorer import REWEIGHTED, DefaultScorer, TableScorer
from bpd_prob.metrics import balancing_weights
from bpd_prob.summary import Section

ADVICE = (
    "Choose target='train' if new labels will be distributed like the training labels and every "
    "row counts alike; choose 'balanced' if rare labels matter as much as common ones."
)

_NO_ERRORS = "The errors of censored labels are not known: score such a model by its likelihood."
_CHECK = "check of "
_BINS, _ROWS_PER_BIN, _LEAST_IN_BIN = 20, 25, 5


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedDebiasedRegressor(FittedScoreModel):
    """The score model on a table. `tradeoff` holds held-out errors of the `point` predictions."""

    heads: tuple[Head[TableScorer], ...]
    point: str
    tradeoff: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def learner(self) -> Any:
        models = [head.scorer.learner for head in self.heads]
        return models if np.ndim(self.labels.scale) else models[0]

    @property
    def reweighting(self) -> float:
        shares = (dict(zip(h.scorer.names, h.stack.shares, strict=True)) for h in self.heads)
        return float(np.mean([each.get(REWEIGHTED, 0.0) for each in shares]))

    @property
    def correction(self) -> float:
        return float(np.mean([head.design.strength for head in self.heads]))

    def scorer_inputs(self, X: Any, device: str) -> Any:
        return X

    def variance_parts(self, X: Any, index: pd.Index, target: Any, device: str) -> pd.DataFrame:
        return self.parts_table(self.split_variance(X, target), index)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        """Draws of the predictive mean, in which the first stage's estimates vary too."""
        estimates = [head.estimates(frame) for head in self.heads]
        chances = [head.chance(frame) for head in self.heads]
        deviations = np.stack([head.scorer.deviations(frame) for head in self.heads], axis=1)
        draws = self.posterior.thinned(len(deviations))["coefficients"]
        priors = self.target_priors(target)
        means = np.empty((len(deviations), len(frame), len(self.heads)))
        for i, moves in enumerate(deviations):
            moved = [
                head.rows_of(own._replace(values=own.values + move[:, None]), chance)
                for head, own, move, chance in zip(
                    self.heads, estimates, moves, chances, strict=True
                )
            ]
            theta = {"coefficients": draws[[i % len(draws)]]}
            parts = evidence(self.designs, priors, theta, by_head(moved))
            means[i] = np.transpose([part.moments()[0][0] for part in parts])
        if simplex := self.constants["simplex"]:
            means = simplex.complete(means)
        return self.labels.shift + self.labels.scale * means.reshape(
            *means.shape[:2], *np.shape(self.labels.scale)
        )

    def _assessed(self, centre: Parameters, data: Data) -> Self:
        """Also measure each learner and each target on the held-out rows."""
        rows = self.training_data("refit").rows
        if "limits" in rows:
            return super()._assessed(centre, data)
        checks = {k.removeprefix(_CHECK): v for k, v in rows.items() if k.startswith(_CHECK)}
        rows = rows | checks
        parts = marginal_likelihoods(NUMPY, centre, self.data(rows) if checks else data)
        priors, tables = {name: self.target_priors(name) for name in ("train", "balanced")}, {}
        used = (rows["weight"] > 0) & rows.get("judged", True)
        for d, (head, part) in enumerate(zip(self.heads, parts, strict=True)):
            column = head.column
            points = dict(zip(head.scorer.names, rows["learners"][:, d].T, strict=False))
            for name, prior in priors.items():
                dist, half = part.under(prior[d].prior), np.full(len(used), 0.5)
                point = dist.moments()[0] if self.point == "mean" else dist.quantile(half)
                points[f"target={name!r}"] = point
            y, labels = rows["y"].reshape(len(used), -1)[used, column], self.labels.column(column)
            errors = labels.scale * (np.array(list(points.values()))[:, used] - y)
            tables[labels.names[0] if labels.names else column] = _errors_table(
                errors, y, list(points)
            )
        tradeoff = pd.concat(tables) if np.ndim(self.labels.scale) else tables.popitem()[1]
        return replace(super()._assessed(centre, data), tradeoff=tradeoff)

    def describe(self, target: Any) -> dict[str, Section]:
        scorer = self.heads[0].scorer
        columns: Section = ["All go to the learner as given."]
        if isinstance(scorer, DefaultScorer):
            learner = "gradient boosting, plain and reweighted, and a kernel ridge"
            columns = scorer.schema.describe()
        else:
            own = scorer.learner
            learner = "the given predictions" if own is None else " ".join(repr(own).split())
        shared = {"learner": learner, **self.describe_labels(target)}
        return {
            "Columns": columns,
            **{self.heading("Model", head): shared | self.findings(head) for head in self.heads},
            "Cross-validated errors": [_NO_ERRORS] if self.tradeoff.empty else self.tradeoff,
            "Which target": [ADVICE],
            "Priors": self.describe_priors(),
        }


def with_checks(rows: Rows, checks: list[tuple[Scores, np.ndarray]], at: np.ndarray) -> Rows:
    """The training rows, and a second set for `tradeoff` in which those `at` have their checks."""
    scores, learners = zip(*checks, strict=True)
    found = {"judged": np.isin(np.arange(len(rows["y"])), at)}
    for name, values in (by_head(scores) | {"learners": side_by_side(learners)}).items():
        found[name] = rows[name].copy()
        found[name][at] = values
    return rows | {_CHECK + name: values for name, values in found.items()}


def _errors_table(errors: np.ndarray, y: np.ndarray, names: list[str]) -> pd.DataFrame:
    """From errors [k, n]. Bins with too few labels to judge by count for nothing in the balance."""
    bins, weights = int(np.clip(len(y) // _ROWS_PER_BIN, 2, _BINS)), np.full(len(y), 1 / len(y))
    if np.ptp(y):
        least = min(_LEAST_IN_BIN, len(y) // bins)
        weights = balancing_weights(y, bins=bins, min_count=least, bounds=(y.min(), y.max()))
    columns = {"MAE": np.abs(errors).mean(axis=1), "balanced MAE": np.abs(errors) @ weights}
    return pd.DataFrame(columns | {"mean bias": errors.mean(axis=1)}, names)
