"""`DebiasedRegressor`'s first stage: cross-fitted learners, and a model of their errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bpd_inference import progress
from bpd_models.features.sums import in_threads
from bpd_models.labels import LabelSummary
from bpd_prob.data import Schema
from bpd_prob.data.folds import Fold, take
from bpd_prob.estimators.score.default_learners import (
    BOOSTING,
    CLOSE_FIT,
    Boosting,
    KernelRidges,
    LabelLink,
    table_inputs,
)
from bpd_prob.estimators.score.heads import Task
from bpd_prob.estimators.score.learners import fit_copy, predictions, seeded
from bpd_prob.estimators.score.stack import Estimates
from bpd_prob.reweighting import label_weights

PLAIN, REWEIGHTED, KERNEL = "wrapped learner", "reweighted learner", "kernel ridge"

# Weights that keep this share of the effective sample size are too even to be worth a second fit.
_EVEN = 0.9
# Trees cannot take back what a kernel wrongly makes of many irrelevant columns, so they start from
# only this share of its estimate.
_KERNEL_SHARE = 0.7
_ERROR_ROWS = 100, 8000
_DRAWS = 32
_BLOCK_ROWS = 2**15


@dataclass(frozen=True, eq=False)
class CrossFitting:
    """The `folds`, in which no row is tested twice, and the `order` of a fit to all rows.

    The models of the first `kept` folds together stand in for a model of all rows, and the others
    only measure errors. `groups` are the rows' groups, and `blocked` the folds that hold those out.
    The `checks` are further folds that the user stated, whose estimates follow all the others.
    """

    folds: list[Fold]
    kept: int
    order: np.ndarray
    groups: np.ndarray | None
    blocked: list[Fold] | None
    checks: Sequence[Fold] = ()

    @property
    def scored(self) -> np.ndarray:
        """The rows that get an out-of-sample estimate, fold by fold."""
        return np.concatenate([test for _, test in self.folds])

    @property
    def subsets(self) -> list[np.ndarray]:
        """The training rows of each fold and check."""
        return [train for train, _ in (*self.folds, *self.checks)]

    @property
    def tests(self) -> list[np.ndarray]:
        return [test for _, test in (*self.folds, *self.checks)]

    @property
    def checked(self) -> np.ndarray:
        """The rows that the checks test."""
        return np.concatenate(self.tests)[len(self.scored) :]

    def first_half(self) -> np.ndarray:
        """Marks about half of the `scored` rows, so that groups and periods stay together."""
        units = self.scored if self.groups is None else self.groups[self.scored]
        _, first, unit = np.unique(units, return_index=True, return_inverse=True)
        return (first[unit] < np.median(first)) if len(first) > 1 else np.arange(len(unit)) % 2 == 0


@dataclass(frozen=True, eq=False, kw_only=True)
class TableScorer(ABC):
    """Several learners' estimates of one standardised label. `errors` predict √|residual|."""

    labels: LabelSummary
    errors: tuple[Any, ...] = ()

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The learners, of which the plain one is the first."""

    @property
    def learner(self) -> Any:
        """What gives the plain learner's predictions."""
        return self

    @abstractmethod
    def __call__(self, X: Any) -> Estimates: ...

    @abstractmethod
    def _replicates(self, X: Any) -> np.ndarray:
        """The plain learner's estimates [folds, n] by the model of each fold."""

    def predict(self, X: Any) -> np.ndarray:
        """The plain learner's prediction, in the label's units."""
        return self.labels.shift + self.labels.scale * self(X).values[:, 0]

    def deviations(self, X: Any) -> np.ndarray:
        """Draws [draws, n] of the first stage's own error, by the jackknife over its folds.

        The spread of K models is itself uncertain, so the draws are Student's with K − 1 degrees.
        """
        each = self._replicates(X)
        count, rng = len(each), np.random.default_rng(0)
        mix = rng.standard_normal((_DRAWS // 2, count))
        mix /= np.sqrt(
            np.mean(mix**2) * rng.chisquare(max(count - 1, 3), (len(mix), 1)) / max(count - 1, 3)
        )
        return np.vstack([mix, -mix]) @ (each - each.mean(axis=0)) * np.sqrt(1 - 1 / count)

    def variance(self, X: Any) -> np.ndarray:
        """The variance [n] of the first stage's own error."""
        return np.mean(self.deviations(X) ** 2, axis=0)

    def _estimates(self, values: list[np.ndarray], inputs: Any) -> Estimates:
        error = _log_error(self.errors, inputs) if self.errors else np.zeros(len(values[0]))
        return Estimates(np.column_stack(values), error, np.ones(len(error)))


@dataclass(frozen=True, eq=False, kw_only=True)
class WrappingScorer(TableScorer):
    """The models of a user's `learners`, which predict column `output` in the labels' own units.

    `replicates` are the plain learner's fold models.
    """

    learners: dict[str, tuple[Any, ...]]
    replicates: tuple[Any, ...] = ()
    output: int = 0

    @classmethod
    def fit(
        cls, estimator: Any, X: Any, plan: CrossFitting, seed: int, task: Task
    ) -> tuple[Self, Estimates]:
        """The scorer, and the estimates of the rows `plan.scored`."""
        estimator, y, weights, labels = seeded(estimator, seed), task.y, task.weights, task.labels

        def grow(label: np.ndarray, own: np.ndarray, at: np.ndarray) -> Any:
            return fit_copy(estimator, take(X, at), label[at], own[at])

        # The learner is also fitted to all rows, so that the wrapper cannot be the worse.
        z, count = _rounded(task.z), len(plan.tests)
        jobs, rare = {PLAIN: (weights, [*plan.subsets, plan.order])}, _reweighting(z, weights)
        is_even = np.mean(rare / weights) ** 2 >= _EVEN * np.mean((rare / weights) ** 2)
        if not (is_even or task.is_hurdle):
            jobs[REWEIGHTED] = rare, plan.subsets
        with progress("First stage", sum(len(subsets) for _, subsets in jobs.values())) as advance:
            models = {
                name: [_counted(advance, grow(y, own, at)) for at in subsets]
                for name, (own, subsets) in jobs.items()
            }
        held_out = [
            np.hstack([predictions(each[k], take(X, test)) for each in models.values()])
            for k, test in enumerate(plan.tests)
            if len(test)
        ]
        values = labels.standardise(np.concatenate(held_out))
        errors, estimates = _error_models(
            lambda roots, halves: [grow(roots, weights, at) for at in halves], X, values, z, plan
        )
        learners = {name: tuple(each[count:] or each[: plan.kept]) for name, each in models.items()}
        replicates = tuple(models[PLAIN][: plan.kept])
        return cls(
            labels=labels, errors=errors, learners=learners, replicates=replicates
        ), estimates

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.learners)

    @property
    def learner(self) -> Any:
        return self.learners[PLAIN][0]

    def __call__(self, X: Any) -> Estimates:
        return self._estimates([_centre(self._each(m, X)) for m in self.learners.values()], X)

    def _replicates(self, X: Any) -> np.ndarray:
        return self._each(self.replicates or self.learners[PLAIN], X)

    def _each(self, models: tuple[Any, ...], X: Any) -> np.ndarray:
        each = np.array([predictions(model, X)[:, self.output] for model in models])
        return self.labels.standardise(each)


@dataclass(frozen=True, eq=False, kw_only=True)
class DefaultScorer(TableScorer):
    """The default learners, with a model for each of the folds and perhaps one for all rows.

    The k-th `plain` model adds to a `kernel_share` of the k-th of the `kernel` ridges, on the scale
    of the `link`. The `reweighted` models predict standardised labels. The first `n_folds` of each
    are the folds'. The ridges are also a third learner, unless the table `has_repeats`.
    """

    schema: Schema
    link: LabelLink
    kernel: KernelRidges
    plain: tuple[Boosting, ...]
    reweighted: tuple[Boosting, ...]
    n_folds: int
    has_repeats: bool
    kernel_share: float

    @classmethod
    def fit(
        cls, schema: Schema, X: Any, owners: np.ndarray, plan: CrossFitting, seed: int, task: Task
    ) -> tuple[Self, Estimates]:
        """The scorer, and the estimates of the rows `plan.scored`."""
        z, weights, subsets = _rounded(task.z), task.weights, plan.subsets
        link, (matrix, encoded) = LabelLink.fit(z), table_inputs(schema, X)
        g, kept = link(z), slice(plan.kept)
        kernel = KernelRidges.fit(encoded, owners, g, weights, plan.order, subsets, plan.blocked)
        ridges = kernel(encoded).T
        starts = _KERNEL_SHARE * ridges
        levels = {i: len(schema.levels(i)) + 1 for i in range(matrix.shape[1]) if schema.levels(i)}

        def grow(job: Any, label: Any, own: Any, at: Any, start: Any, k: int) -> Boosting:
            # Each fold grows other random trees, so that together they are the steadier.
            return Boosting.fit(matrix[at], label[at], own[at], levels, job, seed + k, start[at])

        def grow_errors(roots: np.ndarray, halves: list[np.ndarray]) -> list[Boosting]:
            return in_threads(
                lambda at: grow(BOOSTING["errors"], roots, weights, at, 0 * z, 0), halves
            )

        rare, repeats = _reweighting(z, weights), _repeat(weights)
        first, second = (
            BOOSTING[job] | (CLOSE_FIT if repeats else {}) for job in ("plain", "reweighted")
        )
        if task.is_hurdle:
            # One yes or no tells little, so small trees take the place of the reweighted ones.
            second, rare = BOOSTING["hurdle"], weights
        jobs = [(first, g, weights, at, starts[k], k) for k, at in enumerate(subsets)]
        jobs += [(second, z, rare, at, 0 * z, k) for k, at in enumerate(subsets)]
        with progress("First stage", len(jobs)) as advance:
            models = in_threads(lambda job: _counted(advance, grow(*job)), jobs)
        plain, reweighted = models[: len(subsets)], models[len(subsets) :]

        def held_out(k: int, at: np.ndarray) -> np.ndarray:
            own = link.inverse(starts[k, at] + plain[k].predict(matrix[at]))
            columns = [own, reweighted[k].predict(matrix[at]), link.inverse(ridges[k, at])]
            return np.column_stack(columns[: 2 if repeats else 3])

        values = np.concatenate(in_threads(held_out, range(len(subsets)), plan.tests))
        errors, estimates = _error_models(grow_errors, matrix, values, z, plan)
        scorer = cls(
            labels=task.labels,
            errors=errors,
            schema=schema,
            link=link,
            kernel=replace(
                kernel, weights=kernel.weights[:, kept], intercepts=kernel.intercepts[kept]
            ),
            plain=tuple(plain[kept]),
            reweighted=tuple(reweighted[kept]),
            n_folds=plan.kept,
            has_repeats=repeats,
            kernel_share=_KERNEL_SHARE,
        )
        return scorer, estimates

    @property
    def names(self) -> tuple[str, ...]:
        return (PLAIN, REWEIGHTED) if self.has_repeats else (PLAIN, REWEIGHTED, KERNEL)

    def __call__(self, X: Any) -> Estimates:
        matrix, encoded = table_inputs(self.schema, X)
        final = slice(self.n_folds, None) if len(self.plain) > self.n_folds else slice(None)

        def of_rows(start: int) -> Estimates:
            rows = slice(start, start + _BLOCK_ROWS)
            each = self._each(matrix[rows], encoded[rows], final)[: len(self.names)]
            return self._estimates(list(map(_centre, each)), matrix[rows])

        blocks = in_threads(of_rows, range(0, len(matrix), _BLOCK_ROWS))
        values, error = (np.concatenate([block[k] for block in blocks]) for k in (0, 1))
        return Estimates(values, error, np.ones(len(error)))

    def variance(self, X: Any) -> np.ndarray:
        """The plain spread of the fold models, and not the jackknife's multiple of it.

        Trees differ from fold to fold mostly by their own randomness, which averaging removes.
        """
        return super().variance(X) / max(self.n_folds - 1, 1)

    def _replicates(self, X: Any) -> np.ndarray:
        return self._each(*table_inputs(self.schema, X), slice(self.n_folds))[0]

    def _each(self, matrix: np.ndarray, encoded: np.ndarray, models: slice) -> list[np.ndarray]:
        """The estimates [models, n] of the plain, the reweighted and the kernel learner."""
        ridges = self.kernel(encoded).T[models]
        plain, reweighted = (
            np.array([model.predict(matrix) for model in learner[models]])
            for learner in (self.plain, self.reweighted)
        )
        plain += self.kernel_share * ridges
        return [self.link.inverse(plain), reweighted, self.link.inverse(ridges)]


def _repeat(weights: np.ndarray) -> bool:
    """Whether the weights count copies, and most rows are copies.

    Then so will most new rows be, and held-out errors speak only for the others. So the trees fit
    closely, and the ridge, which cannot reproduce a row that it has seen, stays out of the blend.
    """
    counts = weights / weights.min()
    return bool(np.allclose(counts, counts.round()) and counts.mean() > 2)


def _counted(advance: Callable[[int], None], model: Any) -> Any:
    advance(1)
    return model


def _rounded(values: np.ndarray) -> np.ndarray:
    """Single precision drops the rounding by which units differ, which would settle tied splits."""
    return values.astype(np.float32).astype(float)


def _centre(each: np.ndarray) -> np.ndarray:
    """The mean of the fold models' estimates [folds, n], without the least and the greatest.

    A row that is like one training row is known to all models but one, which this outvotes.
    """
    return np.mean(np.sort(each, axis=0)[1:-1] if len(each) > 2 else each, axis=0)


def _error_models(
    grow: Callable[[np.ndarray, list[np.ndarray]], list[Any]],
    inputs: Any,
    values: np.ndarray,
    z: np.ndarray,
    plan: CrossFitting,
) -> tuple[tuple[Any, ...], Estimates]:
    """Models of the errors of the held-out `values`, each fitted to half of the scored rows.

    `grow(labels, subsets)` fits a model to each subset.
    """
    at, models = plan.scored, []
    error, roots = np.zeros(len(values)), np.zeros(len(z))
    if len(at) >= _ERROR_ROWS[0]:
        residuals = _residuals(values[: len(at)].mean(axis=1), z[at])
        roots[at] = np.sqrt(np.abs(residuals)).astype(np.float32)
        first, step = plan.first_half(), -(-len(at) // _ERROR_ROWS[1])
        models = grow(roots, [at[half][::step] for half in (~first, first)])
        tested = np.concatenate(plan.tests)
        first = np.isin(tested, at[first])
        for model, half in zip(models, (first, ~first), strict=True):
            error[half] = _log_error((model,), take(inputs, tested[half]))
    return tuple(models), Estimates(values, error, np.ones(len(values)))


def _reweighting(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights that even out the labels."""
    rare = label_weights(z) * weights if np.ptp(z) else weights
    return _rounded(rare / rare.mean())


def _residuals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of the least-squares line through x, unless that falls."""
    x, y = x - x.mean(), y - y.mean()
    return y - x * max(x @ y, 0.0) / (x @ x + 1e-12)


def _log_error(models: tuple[Any, ...], inputs: Any) -> np.ndarray:
    roots = np.mean([predictions(model, inputs)[:, 0] for model in models], axis=0)
    return np.log(np.maximum(roots, 0.0) + 0.02)
