"""The recommended estimator for tables."""

import copy
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags, indexable
from sklearn.utils.validation import check_is_fitted

from bpd_models.backend import NUMPY, Array, Data, Parameters
from bpd_models.labels import LabelSummary
from bpd_models.programs.score import marginal_likelihoods
from bpd_models.targets import Target, label_bounds
from bpd_prob.data import Schema, as_pandas
from bpd_prob.data.folds import count_units, make_folds, shuffled
from bpd_prob.estimators.base import TableModel
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.score.fitted import (
    FittedScoreModel,
    learner_weights,
    second_stage,
    training_prior,
)
from bpd_prob.estimators.score.learners import predictions, seeded
from bpd_prob.estimators.score.stack import Estimates
from bpd_prob.estimators.score.table_scorer import PLAIN, REWEIGHTED, CrossFitting, TableScorer
from bpd_prob.estimators.training_range import TableRange
from bpd_prob.metrics import balancing_weights
from bpd_prob.summary import Section

if TYPE_CHECKING:
    import torch

ADVICE = (
    "Choose target='train' if new labels will be distributed like the training labels and every "
    "row counts alike; choose 'balanced' if rare labels matter as much as common ones."
)

_FEWEST_ROWS, _FOLDS = 5, 5
# By default folds stop once they have scored this many rows, which is plenty for the second stage.
_ENOUGH_ROWS = 20_000
_BINS, _ROWS_PER_BIN, _LEAST_IN_BIN = 20, 25, 5


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedDebiasedRegressor(FittedScoreModel):
    """The score model on a table. `tradeoff` holds held-out errors of the `point` predictions."""

    point: str
    tradeoff: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def learner(self) -> Any:
        scorers = [head.scorer for head in self.heads]
        models = [s if s.schema else s.learners[PLAIN][0] for s in scorers]
        return models if np.ndim(self.labels.scale) else models[0]

    @property
    def reweighting(self) -> float:
        shares = (dict(zip(h.scorer.names, h.stack.shares, strict=True)) for h in self.heads)
        return float(np.mean([each.get(REWEIGHTED, 0.0) for each in shares]))

    @property
    def correction(self) -> float:
        return float(np.mean([head.stack.has_signal for head in self.heads]))

    def scorer_inputs(self, X: Any, device: str) -> Any:
        return X

    def variance_parts(self, X: Any, index: pd.Index, target: Any, device: str) -> pd.DataFrame:
        return self.parts_table(self.split_variance(X, target), index)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        """Draws of the predictive mean, in which the first stage's estimates vary too."""
        estimates = [head.scorer(frame) for head in self.heads]
        deviations = np.stack([head.scorer.deviations(frame) for head in self.heads], axis=1)
        draws, priors = self.posterior.thinned(len(deviations)), self.target_priors(target)
        means = np.empty((len(deviations), len(frame), len(self.heads)))
        for i, moves in enumerate(deviations):
            theta = draws["coefficients"][i % len(draws["coefficients"])]
            cells = tuple(
                head.design.cells(head.stack.rows(own._replace(values=own.values + move[:, None])))
                for head, own, move in zip(self.heads, estimates, moves, strict=True)
            )
            parts = marginal_likelihoods(NUMPY, {"coefficients": theta}, {"cells": cells})
            means[i] = np.transpose(
                [p.under(q).moments()[0] for p, q in zip(parts, priors, strict=True)]
            )
        return self.labels.shift + self.labels.scale * means.reshape(
            *means.shape[:2], *np.shape(self.labels.scale)
        )

    def _assessed(self, centre: Parameters, data: Data) -> Self:
        """Also measure each learner and each target on the held-out rows."""
        rows, parts = self.training_data("refit").rows, marginal_likelihoods(NUMPY, centre, data)
        priors, tables = {name: self.target_priors(name) for name in ("train", "balanced")}, {}
        used = rows["weight"] > 0
        for d, (head, part) in enumerate(zip(self.heads, parts, strict=True)):
            points = dict(zip(head.scorer.names, rows["learners"][:, d].T, strict=False))
            for name, prior in priors.items():
                dist, half = part.under(prior[d]), np.full(len(used), 0.5)
                point = dist.moments()[0] if self.point == "mean" else dist.quantile(half)
                points[f"target={name!r}"] = point
            y, labels = rows["y"].reshape(len(used), -1)[used, d], self.labels.column(d)
            errors = labels.scale * (np.array(list(points.values()))[:, used] - y)
            tables[labels.names[0] if labels.names else d] = _errors_table(errors, y, list(points))
        tradeoff = pd.concat(tables) if np.ndim(self.labels.scale) else tables.popitem()[1]
        return replace(super()._assessed(centre, data), tradeoff=tradeoff)

    def describe(self, target: Any) -> dict[str, Section]:
        scorer = self.heads[0].scorer
        learner = "gradient boosting, plain and reweighted, and a kernel ridge"
        if scorer.schema is None:
            own = scorer.learners[PLAIN][0]
            learner = "the given predictions" if own is None else " ".join(repr(own).split())
        shared = {"learner": learner, **self.target.describe(target)}
        as_given = ["All go to the learner as given."]
        return {
            "Columns": scorer.schema.describe() if scorer.schema else as_given,
            **{self.heading("Model", head): shared | self.findings(head) for head in self.heads},
            "Cross-validated errors": self.tradeoff,
            "Which target": [ADVICE],
            "Priors": self.describe_priors(),
        }


class DebiasedRegressor(TableModel):
    """Any scikit-learn regressor, turned into evidence about the label, times a label prior.

    The regressor is cross-fitted as it is and to reweighted labels. The score model learns from the
    held-out predictions how much they say about the label.

    Parameters
    ----------
    estimator : a regressor or pipeline, which gets X as it is given. By default, gradient boosting
        and a kernel ridge, which take text and blank cells. A `FrozenEstimator` is never refitted.
    target : "balanced", "train" or a label prior.
    cv : a number of folds (5), a splitter or a list of splits. "prefit" corrects a fitted
        `estimator` or torch module or, without one, the predictions that are passed as X.
    bounds : (low, high) outside which a label is impossible. None at either end leaves it open.
    label_scale : "log" makes the balanced target flat in log y.
    point : "mean" or "median", for `predict`.
    inference : "laplace", "map", "svi", "nuts" or a configured engine.

    Attributes
    ----------
    tradeoff_ : held-out MAE, balanced MAE and mean bias of the learners and under each target.
    reweighting_ : the reweighted learner's share of the score, from 0 to 1.
    correction_ : 1 if Bayes' rule is applied to the score, and 0 if the score has no signal.
    estimator_ : the wrapped regressor, fitted to all rows. For vector labels, a list of them.
    train_prior_ : the distribution of the training labels.

    Examples
    --------
    >>> import bpd_prob as bp
    >>> from sklearn.linear_model import Ridge
    >>> X, y = bp.datasets.make_imbalanced_linear(300, random_state=0)
    >>> model = bp.DebiasedRegressor(Ridge(), random_state=0).fit(X, y)
    >>> model.tradeoff_["balanced MAE"].idxmin() != "wrapped learner"
    True
    """

    fitted_: FittedDebiasedRegressor

    def __init__(
        self,
        estimator: Any = None,
        *,
        target: Any = "balanced",
        cv: Any = None,
        bounds: Any = None,
        label_scale: str = "linear",
        point: str = "mean",
        inference: Any = "laplace",
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.estimator = estimator
        self.target = target
        self.cv = cv
        self.bounds = bounds
        self.label_scale = label_scale
        self.point = point
        self.inference = inference
        self.random_state = random_state
        self.device = device

    @property
    def estimator_(self) -> Any:
        return self.fitted_.learner

    @property
    def reweighting_(self) -> float:
        return self.fitted_.reweighting

    @property
    def correction_(self) -> float:
        return self.fitted_.correction

    @property
    def tradeoff_(self) -> pd.DataFrame:
        return self.fitted_.tradeoff

    def to_module(self, *, target: Any = None, level: float = 0.9) -> "torch.nn.Module":
        """A prefit correction as a plain module that gives "mean", "median", "lower" and "upper".

        It takes the inputs of a torch `estimator`, which it includes, and otherwise the estimator's
        predictions. `target` is by default the model's own.
        """
        from bpd_prob.estimators.networks import correction_module

        check_is_fitted(self)
        if not self._is_frozen:
            raise ValueError("only the correction of a fitted model is a module: use cv='prefit'")
        return correction_module(self.fitted_, self.target if target is None else target, level)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if hasattr(self.estimator, "__sklearn_tags__"):
            tags.input_tags = copy.copy(get_tags(self.estimator).input_tags)
        elif self._is_frozen:
            tags.input_tags.allow_nan = False
        tags.target_tags.multi_output = True
        return tags

    def inputs(self, X: Any) -> tuple[Any, pd.Index]:
        """A user's own learner gets X as it is, unless its rows cannot be indexed."""
        X = X.detach().cpu().numpy() if hasattr(X, "detach") else X
        if self.estimator is None and not self._is_frozen:
            return super().inputs(X)
        X = as_pandas(X)
        if isinstance(X, pd.DataFrame | pd.Series):
            return X, X.index
        X = indexable(X)[0]
        return X, pd.RangeIndex(X.shape[0] if hasattr(X, "shape") else len(X))

    @property
    def _is_frozen(self) -> bool:
        prefit = isinstance(self.cv, str) and self.cv == "prefit"
        return prefit or isinstance(self.estimator, FrozenEstimator)

    def _with_splits(self, examples: Examples) -> Examples:
        if self.cv is None or isinstance(self.cv, Integral) or self._is_frozen:
            return examples
        splits = make_folds(self.cv, examples.X, examples.y, examples.groups, 0)
        return replace(examples, splits=splits)

    def _prepare(
        self, examples: Examples, labels: LabelSummary, seed: int
    ) -> FittedDebiasedRegressor:
        examples.require(_FEWEST_ROWS)
        X, y, estimator = examples.X, examples.y, self.estimator
        if hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator):
            raise ValueError(f"{estimator!r} is a classifier: see bp.adjust_logits for classes")
        prior = training_prior(
            examples,
            label_bounds(self.bounds, y[0].size, y if examples.label_std is None else None),
        )
        target = Target.of(prior, labels, bounds=self.bounds, label_scale=self.label_scale)
        target.resolve(self.target)  # A bad target should fail before the learners run.
        schema = Schema.fit(X) if estimator is None and not self._is_frozen else None
        takes_blanks = get_tags(self).input_tags.allow_nan or hasattr(estimator, "steps")
        known = TableRange.fit(schema, X) if schema else TableRange.of_numbers(X, takes_blanks)

        if self._is_frozen:
            first_stages, at = _frozen(estimator, X, labels), np.arange(len(y))
        else:
            plan, weights = _cross_fitting(self.cv, examples, seed), learner_weights(examples)
            estimator, at = None if schema else seeded(estimator, seed), plan.scored
            first_stages = {
                d: TableScorer.fit(
                    estimator, schema, X, column, weights[:, d], labels.column(d), plan, seed
                )
                for d, column in enumerate(y.reshape(len(y), -1).T)
            }
        fields, rows = second_stage(examples, labels, target, first_stages, at)
        learners = np.zeros_like(rows["estimates"])
        for d, (_, held_out) in first_stages.items():
            learners[:, d, : held_out.values.shape[1]] = held_out.values[np.argsort(at)]
        rows["learners"] = learners
        return FittedDebiasedRegressor(
            **fields,
            training_range=known,
            seed=seed,
            training=examples.training_data(rows, known.schema if known else None, np.sort(at)),
            point=self.point,
        )


def _frozen(model: Any, X: Any, labels: LabelSummary) -> dict[int, tuple[TableScorer, Estimates]]:
    """The first stages of a model that was fitted to other rows."""
    model = copy.deepcopy(model)
    if hasattr(model, "forward"):
        model.eval()
    elif model is not None:
        remedy = "cv='prefit' needs a fitted %(name)s; FrozenEstimator keeps one through clone"
        check_is_fitted(model, msg=remedy)
    values, count = predictions(model, X), np.size(labels.scale)
    if values.shape[1] != count:
        remedy = "pass a fitted regressor as estimator, or its predictions as X"
        raise ValueError(
            f"cv='prefit' got {values.shape[1]} predictions a row for {count} label(s): {remedy}"
        )
    found, n = {}, len(values)
    for d in range(count):
        own = labels.column(d)
        estimates = Estimates(own.standardise(values[:, [d]]), np.zeros(n), np.ones(n))
        found[d] = TableScorer(own, None, {PLAIN: (model,)}, output=d), estimates
    return found


def _cross_fitting(cv: Any, examples: Examples, seed: int) -> CrossFitting:
    X, y, groups = examples.X, examples.y, examples.groups
    if examples.splits is None:
        count = min(_FOLDS if cv is None else int(cv), count_units(len(y), groups))
        folds = make_folds(count, X, y, groups, seed)
        sizes = np.array([len(test) for _, test in folds])
        if cv is None:
            folds = folds[: np.sum(np.cumsum(sizes) - sizes < _ENOUGH_ROWS)]
        if cv is None and groups is None and sizes[0] > _ENOUGH_ROWS:
            train, test = folds[0]
            folds = [(np.r_[train, test[_ENOUGH_ROWS:]], test[:_ENOUGH_ROWS])]
        return CrossFitting(folds, shuffled(X, y, seed), True, groups)

    # A row keeps its first estimate only: a mean of several would understate one model's error.
    folds, tested = [], np.zeros(len(y), dtype=bool)
    for split in examples.splits:
        train, test = (examples.index.isin(rows) for rows in split)
        if (test := test & ~tested).any() and train.any():
            folds.append((np.flatnonzero(train), np.flatnonzero(test)))
            tested |= test
    if tested.sum() < _FEWEST_ROWS:
        raise ValueError(f"cv tests {tested.sum()} rows, but at least {_FEWEST_ROWS} are needed")
    return CrossFitting(folds, np.arange(len(y)), False, groups)


def _errors_table(errors: np.ndarray, y: np.ndarray, names: list[str]) -> pd.DataFrame:
    """From errors [k, n]. Bins with too few labels to judge by count for nothing in the balance."""
    bins, weights = int(np.clip(len(y) // _ROWS_PER_BIN, 2, _BINS)), np.full(len(y), 1 / len(y))
    if np.ptp(y):
        least = min(_LEAST_IN_BIN, len(y) // bins)
        weights = balancing_weights(y, bins=bins, min_count=least, bounds=(y.min(), y.max()))
    columns = {"MAE": np.abs(errors).mean(axis=1), "balanced MAE": np.abs(errors) @ weights}
    return pd.DataFrame(columns | {"mean bias": errors.mean(axis=1)}, names)
