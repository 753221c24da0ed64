"""Predictions for examples that the model has not seen, and how good they are."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from bpd_models.censoring import Censored
from bpd_models.joined import JoinedPredictive
from bpd_models.predictive import Predictive
from bpd_prob import metrics
from bpd_prob.analysis.reliability import PitSample, pit
from bpd_prob.data import Bags, counted
from bpd_prob.estimators.base import BayesianRegressor, fitted
from bpd_prob.estimators.examples import Examples
from bpd_prob.metrics import Estimate
from bpd_prob.metrics.balanced import label_bins
from bpd_prob.summary import Findings

_SCORES = ("nll", "crps", "coverage")
_ERRORS = ("rmse", "mae", "balanced_mae", "balanced_rmse")
_CENSORED = ("nll", "coverage")
# A standard error is good to 7% from 100 resamples, which is all that a large table gets.
_RESAMPLES, _RESAMPLED_ROWS = (100, 400), 10**6
# The simulated measurements that a label with a known error is ranked among.
_MEASUREMENTS = 99

Statistic = Callable[[np.ndarray], float]
"""A metric as a function of the positions of some held-out examples."""


@dataclass(frozen=True, eq=False, repr=False)
class HeldOut:
    """Each of `models` predicts the examples at its entry of `tests`. `split` says which those are.

    `y`, `index`, `sizes`, `weights` and `groups` describe the held-out examples in their original
    order. Scores are weighted, and their errors allow for dependence within the groups.
    """

    examples: Examples
    models: Sequence[BayesianRegressor]
    tests: Sequence[np.ndarray]
    split: str
    _known: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<HeldOut {type(self.models[0]).__name__}: {self.split}; see metrics()>"

    @property
    def y(self) -> Any:
        return self.examples.seen[self._at]

    @property
    def is_censored(self) -> bool:
        return self.examples.censored is not None

    @property
    def metric_names(self) -> tuple[str, ...]:
        """Those that can be measured: for censored labels, only the likelihood and coverage."""
        return _CENSORED if self.is_censored else (*_SCORES, *_ERRORS)

    @property
    def index(self) -> pd.Index:
        return self.examples.index[self._at]

    @property
    def weights(self) -> np.ndarray:
        return self.examples.weights[self._at]

    @property
    def groups(self) -> np.ndarray | None:
        return None if self.examples.groups is None else self.examples.groups[self._at]

    @property
    def sizes(self) -> np.ndarray | None:
        return self.examples.X.sizes[self._at] if isinstance(self.examples.X, Bags) else None

    @cached_property
    def has_mass(self) -> np.ndarray:
        """Whether the model gives each label a probability of its own, and not a density."""
        has_mass = self.dist("train").mass(self.examples.y[self._at]) > 0
        return has_mass & self.y.is_exact if self.is_censored else has_mass

    def dist(self, target: Any = None) -> Predictive:
        """The held-out predictive distributions, by default under the model's own target."""
        target = self.models[0].target if target is None else target
        key = "dist", target if isinstance(target, str) else id(target)
        # The target is kept too, so that no other object can take its id.
        return self._once(key, lambda: (target, self._predict(target)))[1]

    def point(self, target: Any = None) -> np.ndarray:
        """What `predict` would return: the mean or the median."""
        dist = self.dist(target)
        is_median = self.models[0].point == "median"
        return self._once(("point", dist), dist.median if is_median else dist.mean)

    def pit(self, target: Any = "train") -> PitSample:
        """The held-out PITs, randomised at atoms. They allow for any known error of the labels."""
        dist = self.dist(target)
        return self._once(("pit", dist), lambda: self._pit(dist))

    def metrics(self, level: float = 0.9, target: Any = "train") -> Findings:
        """Scores with bootstrap standard errors and 90% intervals.

        `target` is the prior that the held-out labels follow, under which distributions are scored.
        """
        rows = {name: self.estimate(name, level, target) for name in self.metric_names}
        table = pd.DataFrame(map(asdict, rows.values()), pd.Index(rows, name="metric"))
        return Findings.of(table, self.notes(level, target), split=self.split)

    def notes(self, level: float, target: Any) -> list[str]:
        """Sentences on the split, and on how the `metrics` are scored."""
        prior = "the training prior" if isinstance(target, str) and target == "train" else target
        notes = [
            f"Split: {self.split}.",
            f"nll, crps and coverage (of the {level:.0%} interval) are under {prior}; the errors "
            "are those of predict(), under the model's own target.",
        ]
        if self.is_censored:
            notes[1] = f"nll and coverage (of the {level:.0%} interval) are under {prior}."
        return notes + self.label_notes()

    def label_notes(self) -> list[str]:
        """What limits, atoms and measurement errors among the labels mean for their scores."""
        notes = []
        if self.is_censored:
            notes.append(
                f"The labels are {self.y.describe()}. A censored one is scored by the probability "
                "between its limits, and its PIT is drawn from there, so it cannot show a fault "
                "within them. CRPS and errors need exact labels, and are left out."
            )
        if self.has_mass.any():
            notes.append(
                "Labels that have a probability of their own are scored by it, and their coverage "
                "is randomised: the intervals that are printed cover more than is stated."
            )
        if self.examples.label_std is not None:
            notes.append("Coverage allows for the labels' known errors. The other scores do not.")
        return notes

    def value(self, name: str, level: float = 0.9, target: Any = "train") -> float:
        """One of the `metrics`, without error bars."""
        return self._statistic(name, level, target)(np.arange(len(self._at)))

    def estimate(
        self,
        name: str,
        level: float = 0.9,
        target: Any = "train",
        baseline: "HeldOut | None" = None,
    ) -> Estimate:
        """One of the `metrics`, or its paired difference from a `baseline` on the same split."""
        theirs = None if baseline is None else baseline._statistic(name, level, target)
        return self._bootstrap(self._statistic(name, level, target), theirs)

    def error(self, name: str, pred: np.ndarray, baseline: np.ndarray | None = None) -> Estimate:
        """An error among the `metrics` for any predictions, or its difference from a baseline's."""
        theirs = None if baseline is None else self._error(name, baseline)
        return self._bootstrap(self._error(name, pred), theirs)

    def gain_over_prior(self) -> Estimate | None:
        """How much less the nll is than under the training prior alone, if the model has one."""
        y = self.y if self.is_censored else Censored(self.y, self.y)
        alone = np.zeros(len(y))
        for model, test in zip(self.models, self.tests, strict=True):
            at, prior = np.searchsorted(self._at, test), model.train_prior_
            if prior is None:
                return None
            columns = (each[at].reshape(len(at), -1).T for each in (y.low, y.high, y.strict))
            for own, low, high, strict in zip(prior.marginals, *columns, strict=True):
                flat = Predictive.from_cells(own, [], np.zeros((len(at), 1)))
                alone[at] -= flat.log_prob(Censored(low, high, strict=strict))
        theirs = partial(_mean, np.where(self.weights > 0, alone, 0.0), self.weights, None)
        return self._bootstrap(theirs, self._statistic("nll", 0.9, "train"))

    def debiasing(self) -> Findings:
        """Does the balanced target help? Errors under both targets, and their paired `change`."""
        if self.is_censored:
            raise ValueError("its errors need exact labels, and these are censored")
        train, balanced, rows = self.point("train"), self.point("balanced"), {}
        columns = {"train": [train], "balanced": [balanced], "change": [balanced, train]}
        for name in ("mae", "rmse", "balanced_mae", "balanced_rmse"):
            found = [self.error(name, *predictions) for predictions in columns.values()]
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
        return self.pit().calibration(self.y, self.dist("train"), by, bins, level)

    @cached_property
    def _at(self) -> np.ndarray:
        return np.sort(np.concatenate(self.tests))

    @cached_property
    def _predictors(self) -> list[Callable[[Any], Predictive]]:
        """For each model, its predictions as a function of the target. Inputs are read once."""
        tested = (self.examples.subset(at) for at in self.tests)
        return [
            fitted(model).predict_under(model.inputs(some.X)[0], some.index, model.device)
            for model, some in zip(self.models, tested, strict=True)
        ]

    @cached_property
    def _label_bins(self) -> np.ndarray:
        return label_bins(self.y)

    def _once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def _predict(self, target: Any) -> Predictive:
        parts = [under(target) for under in self._predictors]
        if len(parts) == 1 and np.array_equal(self.tests[0], self._at):
            return parts[0]
        positions = [np.searchsorted(self._at, at) for at in self.tests]
        return JoinedPredictive.of(parts, positions, self.index, self.examples.names)

    def _pit(self, dist: Predictive) -> PitSample:
        values = pit(self.y, dist)
        if self.examples.label_std is not None:
            # The predictions are of the true label, and what is held out is a measurement of it.
            errors, (own, rng) = (
                self.examples.label_std[self._at],
                np.random.default_rng(0).spawn(2),
            )
            true = dist.sample(_MEASUREMENTS, own)
            measured = rng.normal(true, errors)
            ends = (self.y.low, self.y.high) if self.is_censored else (self.y, self.y)
            first, last = (np.sum(measured < end, axis=0) for end in ends)
            ranks = first + (last + 1 - first) * rng.random(errors.shape)
            values = np.where(errors > 0, ranks / (_MEASUREMENTS + 1), values)
        return PitSample(values, self.weights, self.groups)

    def _statistic(self, name: str, level: float, target: Any) -> Statistic:
        self._require(name)
        if name in _ERRORS:
            return self._error(name, self.point())
        if name == "coverage":
            return partial(_mean, self.pit(target).inside(level), self.weights, None)
        dist, score = self.dist(target), metrics.nll if name == "nll" else metrics.crps
        scores = self._once((name, dist), lambda: score(self.y, dist, average=False))
        return partial(_mean, np.where(self.weights > 0, scores, 0.0), self.weights, None)

    def _require(self, name: str) -> None:
        if name not in (names := self.metric_names):
            which = " of censored labels" * self.is_censored
            raise ValueError(f"the metrics{which} are {', '.join(names)}, not {name!r}")

    def _error(self, name: str, pred: np.ndarray) -> Statistic:
        self._require(name)
        bins = self._label_bins if name.startswith("balanced") else None
        if name.endswith("mae"):
            return partial(_mean, metrics.absolute_errors(self.y, pred), self.weights, bins)
        mean = partial(_mean, metrics.squared_errors(self.y, pred), self.weights, bins)
        return lambda rows: mean(rows) ** 0.5

    def _bootstrap(self, ours: Statistic, theirs: Statistic | None) -> Estimate:
        def statistic(positions: np.ndarray, _: np.ndarray) -> float:
            rows = positions.astype(int)
            return ours(rows) - (theirs(rows) if theirs else 0.0)

        rows = np.flatnonzero(self.weights)
        if not np.isfinite(value := statistic(rows, rows)):
            return Estimate(value, np.nan, np.nan, np.nan)
        count = int(np.clip(_RESAMPLED_ROWS // len(rows), *_RESAMPLES))
        groups = None if self.groups is None else self.groups[rows]
        return metrics.bootstrap(statistic, rows, rows, groups=groups, n_resamples=count)


def held_out(
    model: Any,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    label_std: Any = None,
) -> HeldOut:
    """A fitted model on a test set. It is up to the caller that the model has not seen it."""
    fitted(model)
    return on_test_set(model, model.examples(X, y, groups, sample_weight, label_std))


def on_test_set(model: Any, examples: Examples) -> HeldOut:
    """`held_out` for examples that are already checked."""
    split = f"a test set of {counted(len(examples.y), examples.noun)}"
    return HeldOut(examples.dependent(), [model], [np.arange(len(examples.y))], split)


def _mean(
    scores: np.ndarray, weights: np.ndarray, bins: np.ndarray | None, rows: np.ndarray
) -> float:
    """The weighted mean of some rows' scores. With `bins`, every occupied bin counts alike."""
    if bins is None:
        return float(np.average(scores[rows], weights=weights[rows]))
    totals = np.bincount(bins[rows], weights[rows])
    sums = np.bincount(bins[rows], weights[rows] * scores[rows])
    return float(np.mean(sums[totals > 0] / totals[totals > 0]))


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
