"""Predictions for examples that the model has not seen, and how good they are."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from bpd_models.joined import JoinedPredictive
from bpd_models.predictive import Predictive
from bpd_prob import metrics
from bpd_prob.analysis.findings import Findings
from bpd_prob.analysis.reliability import calibration
from bpd_prob.data import Bags, counted
from bpd_prob.data.folds import Fold, count_units, make_folds
from bpd_prob.estimators.base import BayesianRegressor, Examples, as_seed, require_estimator
from bpd_prob.metrics import Estimate

ERRORS: dict[str, Callable[..., float]] = {
    "rmse": metrics.rmse,
    "mae": metrics.mae,
    "balanced_mae": metrics.balanced_mae,
    "balanced_rmse": metrics.balanced_rmse,
}
SCORES = ("nll", "crps", "coverage")
SCORING = (
    "nll, crps and coverage (of the {level:.0%} interval) are under {prior}; the errors are those "
    "of predict(), under the model's own target."
)
# A standard error is good to 7% from 100 resamples, which is all that a large table gets.
_RESAMPLES, _RESAMPLED_ROWS = (100, 400), 10**6


@dataclass(frozen=True, eq=False, repr=False)
class HeldOut:
    """Each of `models` predicts the examples at its entry of `tests`. `split` says which those are.

    `y`, `index`, `sizes` and `groups` describe the held-out examples in their original order.
    """

    examples: Examples
    models: Sequence[BayesianRegressor]
    tests: Sequence[np.ndarray]
    split: str
    _known: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<HeldOut {type(self.models[0]).__name__}: {self.split}; see metrics()>"

    @property
    def y(self) -> np.ndarray:
        return self.examples.y[self._at]

    @property
    def index(self) -> pd.Index:
        return self.examples.index[self._at]

    @property
    def groups(self) -> np.ndarray | None:
        return None if self.examples.groups is None else self.examples.groups[self._at]

    @property
    def sizes(self) -> np.ndarray | None:
        return self.examples.X.sizes[self._at] if isinstance(self.examples.X, Bags) else None

    def dist(self, target: Any = None) -> Predictive:
        """The held-out predictive distributions, by default under the model's own target."""
        target = self.models[0].target if target is None else target
        if not isinstance(target, str):
            return self._predict(target)
        if target not in self._known:
            self._known[target] = self._predict(target)
        return self._known[target]

    def point(self, target: Any = None) -> np.ndarray:
        """What `predict` would return: the mean or the median."""
        dist = self.dist(target)
        return dist.median() if self.models[0].point == "median" else dist.mean()

    def metrics(self, level: float = 0.9, target: Any = "train") -> Findings:
        """Scores with bootstrap standard errors and 90% intervals.

        `target` is the prior that the held-out labels follow, under which distributions are scored.
        """
        rows = {name: self.estimate(name, level, target) for name in (*SCORES, *ERRORS)}
        prior = "the training prior" if isinstance(target, str) and target == "train" else target
        notes = [f"Split: {self.split}.", SCORING.format(level=level, prior=prior)]
        table = pd.DataFrame(map(asdict, rows.values()), pd.Index(rows, name="metric"))
        return Findings.of(table, notes, split=self.split)

    def value(self, name: str, level: float = 0.9, target: Any = "train") -> float:
        """One of the `metrics`, without error bars."""
        if name in ERRORS:
            return ERRORS[name](self.y, self.point())
        return float(self._scores(name, level, target).mean())

    def estimate(
        self,
        name: str,
        level: float = 0.9,
        target: Any = "train",
        baseline: "HeldOut | None" = None,
    ) -> Estimate:
        """One of the `metrics`, or its paired difference from a `baseline` on the same split."""
        if name in ERRORS:
            return self._bootstrap(
                ERRORS[name], self.y, self.point(), baseline and baseline.point()
            )
        ours = self._scores(name, level, target)
        theirs = baseline._scores(name, level, target) if baseline else None
        if not np.isfinite(ours).all() or (theirs is not None and not np.isfinite(theirs).all()):
            return Estimate(np.nan if baseline else np.inf, np.nan, np.nan, np.nan)
        return self._bootstrap(lambda _, scores: scores.mean(), ours, ours, theirs)

    def debiasing(self) -> Findings:
        """Does the balanced target help? Errors under both targets, and their paired `change`."""
        train, balanced, rows = self.point("train"), self.point("balanced"), {}
        columns = {
            "train": (train, None),
            "balanced": (balanced, None),
            "change": (balanced, train),
        }
        for name in ("mae", "rmse", "balanced_mae", "balanced_rmse"):
            found = [self._bootstrap(ERRORS[name], self.y, *pair) for pair in columns.values()]
            rows[name] = [number for each in found for number in (each.value, each.std_error)]
        names = [name + ending for name in columns for ending in ("", "_se")]
        table = pd.DataFrame.from_dict(rows, "index", columns=names).rename_axis("metric")
        notes = [f"Split: {self.split}.", _debiasing_verdict(table)]
        return Findings.of(table, notes, split=self.split, verdict=notes[-1])

    def calibration(self, by: Any = "prediction", bins: int = 5, level: float = 0.9) -> Findings:
        """`analysis.calibration` under the training prior. For bags, `by` may also be "size"."""
        if isinstance(by, str) and by == "size":
            if self.sizes is None:
                raise ValueError("the rows of a table have no size: use by='prediction' or 'label'")
            by = pd.Series(self.sizes, name="bag size")
        return calibration(self.y, self.dist("train"), by=by, bins=bins, level=level)

    @cached_property
    def _at(self) -> np.ndarray:
        return np.sort(np.concatenate(self.tests))

    def _predict(self, target: Any) -> Predictive:
        pairs = zip(self.models, self.tests, strict=True)
        parts = [model.predict_dist(self.examples.inputs(at), target) for model, at in pairs]
        if len(parts) == 1 and np.array_equal(self.tests[0], self._at):
            return replace(parts[0], index=self.index)
        positions = [np.searchsorted(self._at, at) for at in self.tests]
        return JoinedPredictive.of(parts, positions, self.index, self.examples.names)

    def _scores(self, name: str, level: float, target: Any) -> np.ndarray:
        key = name, level, self.dist(target)
        if key not in self._known:
            options = {"level": level} if name == "coverage" else {}
            self._known[key] = getattr(metrics, name)(self.y, key[2], average=False, **options)
        return self._known[key]

    def _bootstrap(self, metric: Any, y: Any, pred: Any, baseline: Any) -> Estimate:
        count = int(np.clip(_RESAMPLED_ROWS // len(y), *_RESAMPLES))
        return metrics.bootstrap(
            metric, y, pred, baseline=baseline, groups=self.groups, n_resamples=count
        )


def cross_predict(
    model: Any, X: Any, y: Any, *, cv: Any = 5, groups: Any = None, random_state: Any = 0
) -> HeldOut:
    """Refit a copy of the model in each fold, from the landmarks on, and predict what it left out.

    `cv` is a number of shuffled folds, a scikit-learn splitter or a list of (train, test) pairs.
    Examples with equal `groups` are held out together, and resampled together for error bars.
    `random_state` seeds the folds, and the model if it has no seed of its own.
    """
    seed, examples = as_seed(random_state), require_estimator(model).examples(X, y, groups)
    folds, split = named_folds(examples, cv, seed)
    models = [fit_copy(seeded(model, seed), examples, train) for train, _ in folds]
    return HeldOut(examples, models, [test for _, test in folds], split)


def held_out(model: Any, X: Any, y: Any, *, groups: Any = None) -> HeldOut:
    """A fitted model on a test set. It is up to the caller that the model has not seen it."""
    examples = require_estimator(model).examples(X, y, groups)
    check_is_fitted(model)
    split = f"a test set of {counted(len(examples.y), examples.noun)}"
    return HeldOut(examples, [model], [np.arange(len(examples.y))], split)


def named_folds(examples: Examples, cv: Any, seed: int) -> tuple[list[Fold], str]:
    """The folds of a number, a splitter or a list of splits, and a name for them."""
    n, groups = len(examples.y), examples.groups
    folds = make_folds(cv, examples.X, examples.y, groups, seed)
    if isinstance(cv, Integral):
        units = counted(count_units(n, groups), examples.noun if groups is None else "group")
        name = f"{cv}-fold cross-validation over {units}, shuffled (seed {seed})"
    else:
        name = " ".join(repr(cv).split()) if hasattr(cv, "split") else "the given splits"
    times = np.bincount(np.concatenate([test for _, test in folds]), minlength=n)
    if times.max() > 1:
        raise ValueError(
            f"cv holds some {examples.noun}s out more than once, so they have no one prediction: "
            "use a splitter whose test sets do not overlap, such as KFold"
        )
    return folds, name if times.all() else f"{name}, holding out {times.sum():,} of {n:,}"


def fit_copy(model: Any, examples: Examples, at: np.ndarray | None = None) -> BayesianRegressor:
    """A copy of the model fitted to the examples `at`, or to all of them."""
    X, rows = (examples.X, slice(None)) if at is None else (examples.inputs(at), at)
    if examples.groups is not None and has_fit_parameter(model, "groups"):
        return clone(model).fit(X, examples.y[rows], groups=examples.groups[rows])
    return clone(model).fit(X, examples.y[rows])


def seeded(model: Any, seed: int) -> BayesianRegressor:
    """An unfitted copy, which takes `seed` if it has no random_state of its own."""
    model = clone(require_estimator(model))
    return model.set_params(random_state=seed) if model.random_state is None else model


def _debiasing_verdict(table: pd.DataFrame) -> str:
    def change(name: str) -> str:
        row = table.loc[name] / (table.at[name, "train"] or 1.0)
        return f"{row['change']:+.1%} ± {row['change_se']:.1%}"

    gain, error = -table.at["balanced_mae", "change"], table.at["balanced_mae", "change_se"]
    if gain > 2 * error:
        advice = "Use it if rare labels matter as much as common ones."
    elif gain < -2 * error:
        advice = "It does harm here: use target='train'."
    else:
        advice = "These data show no clear gain from it."
    return (
        f"The balanced target changes balanced MAE by {change('balanced_mae')} and plain MAE by "
        f"{change('mae')}. {advice}"
    )
