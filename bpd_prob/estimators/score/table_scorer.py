"""`DebiasedRegressor`'s first stage: cross-fitted learners, and a model of their errors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from bpd_models.features.layer import Layer
from bpd_models.features.sums import in_threads
from bpd_models.labels import LabelSummary
from bpd_prob.data import Schema, as_table
from bpd_prob.data.folds import Fold, take
from bpd_prob.estimators.score.experts import RidgeExpert
from bpd_prob.estimators.score.learners import (
    Boosting,
    KernelColumns,
    fit_copy,
    predictions,
    table_matrix,
)
from bpd_prob.estimators.score.stack import Estimates
from bpd_prob.reweighting import label_weights

PLAIN, REWEIGHTED, KERNEL = "wrapped learner", "reweighted learner", "kernel ridge"

# Weights that keep this share of the effective sample size are too even to be worth a second fit.
_EVEN = 0.9
# No row carries more than this share of a reweighted fit.
_GREATEST_WEIGHT = 0.01
_ERROR_ROWS = 100, 8000
_DRAWS = 32


@dataclass(frozen=True, eq=False)
class CrossFitting:
    """The `folds`, in which no row is tested twice, and the `order` of a fit to all rows.

    `interchangeable` says that the folds are random, so that the mean of their models can stand in
    for a model of all rows. `groups` are the rows' groups, if they have any.
    """

    folds: list[Fold]
    order: np.ndarray
    interchangeable: bool
    groups: np.ndarray | None

    @property
    def scored(self) -> np.ndarray:
        """The rows that get an out-of-sample estimate, fold by fold."""
        return np.concatenate([test for _, test in self.folds])

    def first_half(self) -> np.ndarray:
        """Marks about half of the `scored` rows, so that groups and periods stay together."""
        units = self.scored if self.groups is None else self.groups[self.scored]
        _, first, unit = np.unique(units, return_index=True, return_inverse=True)
        return (first[unit] < np.median(first)) if len(first) > 1 else np.arange(len(unit)) % 2 == 0


@dataclass(frozen=True, eq=False)
class TableScorer:
    """The models of each of the `learners`, whose mean is that learner's estimate.

    With a `schema` they are the default boosting on standardised labels, joined by a `kernel`
    ridge. Otherwise they are the user's, and predict column `output` in the `labels`' own units.
    `replicates` are the plain learner's fold models, and `errors` predict √|residual|.
    """

    labels: LabelSummary
    schema: Schema | None
    learners: dict[str, tuple[Any, ...]]
    kernel: tuple[KernelColumns, RidgeExpert] | None = None
    replicates: tuple[Any, ...] = ()
    errors: tuple[Any, ...] = ()
    output: int = 0

    @classmethod
    def fit(
        cls,
        estimator: Any,
        schema: Schema | None,
        X: Any,
        y: np.ndarray,
        weights: np.ndarray,
        labels: LabelSummary,
        plan: CrossFitting,
        seed: int,
    ) -> tuple[Self, Estimates]:
        """Fit a user's `estimator`, or the default learners on a `schema`, to labels y [n].

        The estimates are those of the rows `plan.scored`.
        """
        # Single precision drops the rounding by which units differ, which would settle tied splits.
        z, at = labels.standardise(y).astype(np.float32).astype(float), plan.scored
        inputs = X if schema is None else table_matrix(schema, X)
        bare = cls(labels, schema, {})
        grow = partial(_grow, estimator, schema, inputs, plan, seed)
        each = in_threads if schema else _in_turn

        jobs = {PLAIN: ("plain", weights)}
        rare = _reweighting(z, weights)
        if schema or np.mean(rare / weights) ** 2 < _EVEN * np.mean((rare / weights) ** 2):
            jobs[REWEIGHTED] = "reweighted", rare
        learners, held_out, target = {}, {}, z if schema else y
        for name, (job, own) in jobs.items():
            subsets = [train for train, _ in plan.folds]
            # A user's learner is also fitted whole, so that the wrapper cannot be the worse.
            whole = not plan.interchangeable or (schema is None and name == PLAIN)
            subsets += [plan.order] * whole
            models = each(partial(grow, job, target, own), subsets)
            learners[name] = tuple(models[-1:] if whole else models)
            tests = zip(models, plan.folds, strict=False)
            estimates = [bare._mean((model,), take(inputs, test)) for model, (_, test) in tests]
            held_out[name] = np.concatenate(estimates)
            if name == PLAIN:
                replicates = tuple(models[: len(plan.folds)])

        kernel = None
        if schema:
            kernel, held_out[KERNEL] = _kernel_ridge(schema, X, z, weights, plan)
        values = np.column_stack(list(held_out.values()))
        errors: tuple[Any, ...] = ()
        error = np.zeros(len(at))
        if len(at) >= _ERROR_ROWS[0]:
            roots = np.zeros(len(y))
            roots[at] = np.sqrt(np.abs(_residuals(values.mean(axis=1), z[at]))).astype(np.float32)
            first, step = plan.first_half(), -(-len(at) // _ERROR_ROWS[1])
            subsets = [at[half][::step] for half in (~first, first)]
            errors = tuple(each(partial(grow, "errors", roots, weights), subsets))
            for model, half in zip(errors, (first, ~first), strict=True):
                error[half] = _log_error((model,), take(inputs, at[half]))
        scorer = cls(labels, schema, learners, kernel, replicates, errors)
        return scorer, Estimates(values, error, np.ones(len(at)))

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.learners, KERNEL) if self.kernel else tuple(self.learners)

    def __call__(self, X: Any) -> Estimates:
        inputs = X if self.schema is None else table_matrix(self.schema, X)
        values = [self._mean(models, inputs) for models in self.learners.values()]
        if self.kernel and self.schema:
            columns, ridge = self.kernel
            values.append(ridge.predict(columns(self.schema.encode(as_table(X)))))
        error = _log_error(self.errors, inputs) if self.errors else np.zeros(len(values[0]))
        return Estimates(np.column_stack(values), error, np.ones(len(error)))

    def predict(self, X: Any) -> np.ndarray:
        """The plain learner's prediction, in the label's units."""
        inputs = X if self.schema is None else table_matrix(self.schema, X)
        return self.labels.shift + self.labels.scale * self._mean(self.learners[PLAIN], inputs)

    def deviations(self, X: Any) -> np.ndarray:
        """Draws [draws, n] of the first stage's own error, by the jackknife over its folds.

        The spread of K models is itself uncertain, so the draws are Student's with K − 1 degrees.
        """
        inputs = X if self.schema is None else table_matrix(self.schema, X)
        if (count := len(self.replicates)) < 2:
            return np.zeros((_DRAWS, len(self(X).error)))
        each = np.array([self._mean((model,), inputs) for model in self.replicates])
        rng = np.random.default_rng(0)
        mix = rng.standard_normal((_DRAWS // 2, count))
        mix /= np.sqrt(
            np.mean(mix**2) * rng.chisquare(max(count - 1, 3), (len(mix), 1)) / max(count - 1, 3)
        )
        return np.vstack([mix, -mix]) @ (each - each.mean(axis=0)) * np.sqrt(1 - 1 / count)

    def variance(self, X: Any) -> np.ndarray:
        """The variance [n] of the first stage's own error.

        The jackknife suits a smooth learner. The default trees differ from fold to fold mostly by
        their own randomness, which the mean of the folds removes, so theirs is the plain spread.
        """
        return np.mean(self.deviations(X) ** 2, 0) / (
            max(len(self.replicates) - 1, 1) if self.schema else 1
        )

    def _mean(self, models: tuple[Any, ...], inputs: Any) -> np.ndarray:
        """The standardised mean prediction of some models."""
        if self.schema:
            return np.mean(in_threads(lambda model: model.predict(inputs), models), axis=0)
        mean = np.mean([predictions(model, inputs) for model in models], axis=0)
        return self.labels.standardise(mean[:, self.output])


def _grow(
    estimator: Any,
    schema: Schema | None,
    inputs: Any,
    plan: CrossFitting,
    seed: int,
    job: str,
    y: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
) -> Any:
    """One model, fitted to some rows."""
    if schema is None:
        return fit_copy(estimator, take(inputs, rows), y[rows], weights[rows])
    levels = {i: len(schema.levels(i)) + 1 for i in range(inputs.shape[1]) if schema.levels(i)}
    units = np.arange(len(rows)) if plan.groups is None else plan.groups[rows]
    # Each fold grows other random trees, so that their mean is the steadier.
    own_seed = (
        seed + int(np.argmax(plan.order == rows[0])) + 7 * len(rows) + int(abs(y[rows].sum()))
    )
    return Boosting.fit(inputs[rows], y[rows], weights[rows], units, levels, job, own_seed)


def _in_turn(function: Callable[[Any], Any], items: Any) -> list[Any]:
    return [function(item) for item in items]


def _reweighting(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights that even out the labels, short of letting a few rows be the whole fit."""
    rare = label_weights(z) * weights if np.ptp(z) else weights
    for _ in range(20):
        rare = np.minimum(rare, max(_GREATEST_WEIGHT, 3 / len(z)) * rare.sum())
    return (rare / rare.mean()).astype(np.float32).astype(float)


def _residuals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of the least-squares line through x, unless that falls."""
    x, y = x - x.mean(), y - y.mean()
    return y - x * max(x @ y, 0.0) / (x @ x + 1e-12)


def _kernel_ridge(
    schema: Schema, X: Any, z: np.ndarray, weights: np.ndarray, plan: CrossFitting
) -> tuple[tuple[KernelColumns, RidgeExpert], np.ndarray]:
    """A Matérn ridge and its estimates of the scored rows: by leave-one-out where that is fair."""
    independent = plan.interchangeable and plan.groups is None
    rows = plan.scored if plan.interchangeable else plan.order
    place = np.full(len(z), -1)
    place[rows] = np.arange(len(rows))
    folds = [(place[train][place[train] >= 0], place[test]) for train, test in plan.folds]
    encoded = schema.encode(take(X, rows))
    columns = KernelColumns.fit(encoded)
    x, own = columns(encoded), None if independent else folds
    if own is not None and not all(len(train) for train, _ in own):
        # One fold of a large table has no others among the scored rows, and is halved instead.
        first = plan.first_half()
        own = [(np.flatnonzero(first), np.flatnonzero(~first))]
        own.append(own[0][::-1])
    layer = Layer.fit(x[np.argsort(z[rows], kind="stable")], None)
    ridge, held_out = RidgeExpert.fit(x, z[rows], weights[rows], own, layer)
    return (columns, ridge), held_out[place[plan.scored]]


def _log_error(models: tuple[Any, ...], inputs: Any) -> np.ndarray:
    roots = np.mean([predictions(model, inputs)[:, 0] for model in models], axis=0)
    return np.log(np.maximum(roots, 0.0) + 0.02)
