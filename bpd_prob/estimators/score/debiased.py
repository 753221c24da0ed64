"""The recommended estimator for tables."""

import copy
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags, indexable
from sklearn.utils.validation import check_is_fitted

from bpd_models.labels import LabelSummary
from bpd_models.targets import Target
from bpd_prob.data import Schema, as_pandas
from bpd_prob.data.folds import Fold, as_frame, count_units, make_folds, shuffled
from bpd_prob.estimators.base import TableModel, fitted
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.pilot import plain_schema
from bpd_prob.estimators.score.distance import Distance, near_examples
from bpd_prob.estimators.score.fitted_table import FittedDebiasedRegressor, with_checks
from bpd_prob.estimators.score.heads import (
    FirstStage,
    Task,
    fit_heads,
    side_by_side,
)
from bpd_prob.estimators.score.learners import predictions
from bpd_prob.estimators.score.shares import find_simplex, fitting_bounds
from bpd_prob.estimators.score.stack import Estimates, fit_line
from bpd_prob.estimators.score.table_scorer import (
    PLAIN,
    CrossFitting,
    DefaultScorer,
    TableScorer,
    WrappingScorer,
)
from bpd_prob.estimators.training_range import TableRange

if TYPE_CHECKING:
    import torch

_FEWEST_ROWS, _FOLDS = 5, 5
# By default folds stop once they have scored this many rows, which is plenty for the second stage.
_ENOUGH_ROWS = 20_000


class DebiasedRegressor(TableModel):
    """Any scikit-learn regressor, turned into evidence about the label, times a label prior.

    The regressor is cross-fitted as it is and to reweighted labels. The score model learns from the
    held-out predictions how much they say about the label.

    Parameters
    ----------
    estimator : a regressor or pipeline, which gets X as it is given. By default, gradient boosting
        from a kernel ridge, which takes text and blanks. A `FrozenEstimator` is never refitted.
    target : "balanced", "train" or a label prior.
    cv : a number of folds (5), a splitter or a list of splits. "prefit" corrects a fitted
        `estimator` or torch module or, without one, the predictions that are passed as X.
    shares : whether vector labels are parts of a whole. None looks at whether they sum to 1 or 100.
    bounds : (low, high) outside which a label is impossible. None at either end leaves it open.
    label_scale : "log" makes the balanced target flat in log y.
    point : "mean" or "median", for `predict`.
    inference : "laplace", "map", "svi", "nuts" or a configured engine.

    Attributes
    ----------
    tradeoff_ : held-out MAE, balanced MAE and mean bias of the learners and under each target.
        It is empty if labels are censored, since their errors are not known.
    reweighting_ : the reweighted learner's share of the score, from 0 to 1.
    correction_ : the power of the evidence: 1 for a clear signal, and 0 for none.
    estimator_ : the wrapped regressor, fitted to all rows. For vector labels, a list of them,
        without one for the largest of some shares.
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
    takes_censored = True

    def __init__(
        self,
        estimator: Any = None,
        *,
        target: Any = "balanced",
        cv: Any = None,
        shares: bool | None = None,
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
        self.shares = shares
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

        model = cast(FittedDebiasedRegressor, fitted(self))
        if not self._is_frozen:
            raise ValueError("only the correction of a fitted model is a module: use cv='prefit'")
        if model.constants["simplex"]:
            raise ValueError("a module corrects each label on its own: fit with shares=False")
        return correction_module(model, self.target if target is None else target, level)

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

    def _for_fitting(self, examples: Examples) -> Examples:
        if self.cv is None or isinstance(self.cv, Integral) or self._is_frozen:
            return examples
        splits = make_folds(self.cv, examples.X, examples.y, examples.groups, 0)
        return replace(examples, splits=splits)

    def _for_preparing(self, distinct: Examples) -> Examples:
        return distinct.in_blocks()

    def _prepare(
        self, examples: Examples, labels: LabelSummary, seed: int
    ) -> FittedDebiasedRegressor:
        examples.require(_FEWEST_ROWS)
        X, y, estimator = examples.X, examples.y, self.estimator
        if hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator):
            raise ValueError(f"{estimator!r} is a classifier: see bp.adjust_logits for classes")
        # Medians never sum to the whole.
        shares = False if self.shares is None and self.point == "median" else self.shares
        simplex = find_simplex(examples, labels, shares, self.point)
        prior = examples.label_prior(fitting_bounds(examples, self.bounds, simplex))
        target = Target.of(prior, labels, bounds=self.bounds, label_scale=self.label_scale)
        target.resolve(self.target)  # A bad target should fail before the learners run.
        is_default = estimator is None and not self._is_frozen
        schema = Schema.fit(X, examples=examples.owners).with_features() if is_default else None
        takes_blanks = get_tags(self).input_tags.allow_nan or hasattr(estimator, "steps")
        known = TableRange.fit(schema, X) if schema else TableRange.of_numbers(X, takes_blanks)

        first_stage: FirstStage[TableScorer]
        is_near, distance, checked = np.zeros(len(y), dtype=bool), None, np.empty(0, int)
        if self._is_frozen:
            model, given = _frozen_predictions(estimator, X, np.size(labels.scale))
            first_stage, at = partial(_frozen_stage, model, given), np.arange(len(y))
        else:
            measured = schema or (None if examples.groups is None else plain_schema(as_frame(X)))
            is_near = near_examples(examples, seed) if measured else is_near
            plan = _cross_fitting(self.cv, examples, is_near, seed)
            if is_near.any():
                distance = Distance.fit(X, measured, examples.sequence, [*plan.folds, *plan.checks])
            checked = plan.checked
            first_stage, at = partial(WrappingScorer.fit, estimator, X, plan, seed), plan.scored
            if schema:
                first_stage = partial(DefaultScorer.fit, schema, X, examples.owners, plan, seed)
        options: dict[str, Any] = {"distance": distance, "checked": checked, "simplex": simplex}
        options |= {"is_near": is_near[at], "learns": not self._is_frozen}
        stage = fit_heads(examples, labels, prior, first_stage, at, **options)
        learners = side_by_side(stage.held_out)
        if self._is_frozen:
            learners = labels.standardise(given)[:, [head.column for head in stage.heads], None]
        rows = stage.rows | {"learners": learners, "judged": ~is_near[np.sort(at)]}
        if stage.checks:
            rows = with_checks(rows, stage.checks, checked)
        return FittedDebiasedRegressor(
            labels=labels,
            target=target,
            constants=stage.constants,
            init={},
            coords=stage.coords,
            heads=stage.heads,
            training_range=known,
            seed=seed,
            training=examples.training_data(rows, known.schema if known else None, np.sort(at)),
            point=self.point,
        )


def _frozen_predictions(model: Any, X: Any, count: int) -> tuple[Any, np.ndarray]:
    """A copy of a model that was fitted to other rows, and its predictions of `count` labels."""
    model = copy.deepcopy(model)
    if hasattr(model, "forward"):
        model.eval()
    elif model is not None:
        remedy = "cv='prefit' needs a fitted %(name)s; FrozenEstimator keeps one through clone"
        check_is_fitted(model, msg=remedy)
    values = predictions(model, X)
    if values.shape[1] != count:
        remedy = "pass a fitted regressor as estimator, or its predictions as X"
        raise ValueError(
            f"cv='prefit' got {values.shape[1]} predictions a row for {count} label(s): {remedy}"
        )
    return model, values


def _frozen_stage(model: Any, given: np.ndarray, task: Task) -> tuple[WrappingScorer, Estimates]:
    """The predictions may be in other units, which a line undoes before they are made tame."""
    own, values, n = task.labels, given[:, task.column], len(given)
    intercept, slope = fit_line(own.standardise(values), task.z, task.weights)
    if slope:
        own = replace(own, shift=own.shift - own.scale * intercept / slope, scale=own.scale / slope)
    scorer = WrappingScorer(labels=own, learners={PLAIN: (model,)}, output=task.column)
    return scorer, Estimates(own.standardise(values[:, None]), np.zeros(n), np.ones(n))


def _cross_fitting(cv: Any, examples: Examples, is_near: np.ndarray, seed: int) -> CrossFitting:
    """Shuffled folds for the model, and beside them any blocked or stated ones for its errors."""
    X, y, groups = examples.X, examples.y, examples.groups
    count = int(cv) if isinstance(cv, Integral) else _FOLDS
    order, stated = shuffled(X, y, seed), _stated_folds(examples)
    most, blocked = _ENOUGH_ROWS if cv is None else len(y), _completed(stated, len(y))
    checks = stated if any(len(train) + len(test) < len(y) for train, test in stated) else []
    if not blocked and groups is not None:
        blocked = _enough(examples.folds(min(count, count_units(len(y), groups)), seed), most)
    if examples.entities is not None and not stated:
        return CrossFitting(blocked, len(blocked), order, groups, blocked)
    folds = _enough(make_folds(min(count, len(y)), X, y, None, seed), most)
    if len(folds[0][1]) > most:
        train, test = folds[0]
        folds = [(np.r_[train, test[most:]], test[:most])]
    if not blocked:
        return CrossFitting(folds, len(folds), order, None, None)
    near = [(train, test[is_near[test]]) for train, test in folds]
    far = [(train, test[~is_near[test]][:most]) for train, test in blocked]
    return CrossFitting(near + far, len(near), order, groups, blocked, checks)


def _enough(folds: list[Fold], most: int) -> list[Fold]:
    """The first folds, until they have tested the `most` rows."""
    sizes = np.array([len(test) for _, test in folds])
    return folds[: np.sum(np.cumsum(sizes) - sizes < most)]


def _stated_folds(examples: Examples) -> list[Fold]:
    """A row keeps its first estimate only: a mean of several would understate one model's error."""
    folds, tested = [], np.zeros(len(examples.y), dtype=bool)
    for split in examples.splits or ():
        train, test = (examples.index.isin(rows) for rows in split)
        if (test := test & ~tested).any() and train.any():
            folds.append((np.flatnonzero(train), np.flatnonzero(test)))
            tested |= test
    if examples.splits is not None and tested.sum() < _FEWEST_ROWS:
        raise ValueError(f"cv tests {tested.sum()} rows, but at least {_FEWEST_ROWS} are needed")
    return folds


def _completed(stated: list[Fold], n: int) -> list[Fold]:
    """Each stated test set against all other rows, and likewise stretches of the untested rows.

    Models of a small share of the rows, such as the first months, would misjudge the learners.
    """
    if not stated:
        return []
    rows, tests = np.arange(n), [test for _, test in stated]
    if len(rest := np.setdiff1d(rows, np.concatenate(tests))):
        tests += np.array_split(rest, min(-(-_FOLDS * len(rest) // n), len(rest)))
    return [(np.setdiff1d(rows, test), test) for test in tests]
