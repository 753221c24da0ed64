"""Fitting both stages for each label: learners, their blend, and the design of the evidence."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from scipy import special

from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.joint import Simplex
from bpd_models.priors import LabelPrior
from bpd_models.score_design import ScoreDesign, Scores, shared_value
from bpd_models.tame import TameScale
from bpd_prob.data.repeats import independent_share
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.fitted import Rows
from bpd_prob.estimators.score.distance import Distance
from bpd_prob.estimators.score.stack import SCALE_PER_ERROR, Estimates, Stack

# The log odds on the label's own scale beforehand, for scores with an R² of 0 and of 1.
_OWN_SCALE_ODDS = -20.0, 10.0
# Not zero, since some learners refuse that.
_BLANK_WEIGHT = 1e-3


class Scorer(Protocol):
    """A first stage, which estimates a standardised label."""

    @property
    def names(self) -> tuple[str, ...]:
        """Those of its learners."""

    def __call__(self, inputs: Any, /) -> Estimates: ...

    def variance(self, inputs: Any, /) -> np.ndarray:
        """The variance [n] of the error that is due to its own fit."""


class Task(NamedTuple):
    """What a first stage learns: `y` [n], the label in a `column` or a function of it."""

    column: int
    y: np.ndarray
    weights: np.ndarray
    labels: LabelSummary
    is_hurdle: bool = False

    @property
    def z(self) -> np.ndarray:
        return self.labels.standardise(self.y)


S = TypeVar("S", bound=Scorer)

FirstStage = Callable[[Task], tuple[S, Estimates]]
"""It gives a scorer, and the held-out estimates of the examples that the second stage is given."""


@dataclass(frozen=True, eq=False)
class Hurdle(Generic[S]):
    """A first stage for whether a label has the value that most labels have.

    Its learners predict the first of two standardised `values` for that, and the second for any
    other label. `usual` is the share of the first.
    """

    scorer: S
    stack: Stack
    values: np.ndarray
    usual: float

    @classmethod
    def fit(
        cls,
        first_stage: FirstStage[S],
        task: Task,
        value: float,
        at: np.ndarray,
        groups: np.ndarray | None,
    ) -> tuple[Self, np.ndarray] | None:
        """The hurdle and the held-out `chance` of the examples `at`. None if none is called for."""
        is_usual = np.isclose(task.z, value, rtol=0, atol=1e-9)
        usual, others = np.average(is_usual, weights=task.weights), task.y[~is_usual]
        if usual <= 0.5 or len(np.unique(others)) < 2:
            return None
        # Two real labels, since a user's learner may refuse any others, such as zero.
        values = np.array([task.y[is_usual][0], np.quantile(others, 0.5, method="lower")])
        task = task._replace(y=np.where(is_usual, *values), is_hurdle=True)
        scorer, held_out = first_stage(task)
        stack, rows = Stack.fit(held_out.of(slice(len(at))), task.z[at], task.weights[at], groups)
        if not stack.strength:
            return None
        hurdle = cls(scorer, stack, task.labels.standardise(values), usual)
        return hurdle, hurdle._log_odds(rows.score)

    def chance(self, inputs: Any) -> np.ndarray:
        """The log of the value's odds over its usual odds."""
        return self._log_odds(self.stack.rows(self.scorer(inputs)).score)

    def _log_odds(self, score: np.ndarray) -> np.ndarray:
        # Least squares can overshoot zero and one, so it is not trusted near either.
        least = (1 - self.usual) / 10
        chance = (score - self.values[1]) / (self.values[0] - self.values[1])
        return special.logit(np.clip(chance, least, 1 - least)) - special.logit(self.usual)


@dataclass(frozen=True, eq=False)
class Head(Generic[S]):
    """All that is learned about the label in one `column`."""

    column: int
    scorer: S
    stack: Stack
    design: ScoreDesign
    hurdle: Hurdle[S] | None
    distance: Distance | None

    @property
    def scorers(self) -> tuple[S, ...]:
        return (self.scorer,) if self.hurdle is None else (self.scorer, self.hurdle.scorer)

    def rows(self, inputs: Any) -> Scores:
        return self.rows_of(self.estimates(inputs), self.chance(inputs))

    def estimates(self, inputs: Any) -> Estimates:
        distance = None if self.distance is None else self.distance(inputs)
        return self.scorer(inputs)._replace(distance=distance)

    def chance(self, inputs: Any) -> np.ndarray | float:
        return self.hurdle.chance(inputs) if self.hurdle else 0.0

    def rows_of(self, estimates: Estimates, chance: np.ndarray | float) -> Scores:
        return self.stack.rows(estimates.on(self.design.tame))._replace(chance=chance)


class SecondStage(NamedTuple, Generic[S]):
    """The `heads`, the program's `constants` and `coords`, and its `rows` for the scored examples.

    The rows are in the examples' order, and so are each head's `held_out` estimates [n, L].
    `checks` has each head's rows and estimates for any checked examples.
    """

    heads: tuple[Head[S], ...]
    constants: dict[str, Any]
    coords: dict[str, list[Any]]
    rows: Rows
    held_out: list[np.ndarray]
    checks: list[tuple[Scores, np.ndarray]]


def fit_heads(
    examples: Examples,
    labels: LabelSummary,
    train: LabelPrior,
    first_stage: FirstStage[S],
    at: np.ndarray,
    *,
    simplex: Simplex | None = None,
    learns: bool = True,
    distance: tuple[Distance, np.ndarray] | None = None,
    is_near: np.ndarray,
    checked: np.ndarray | None = None,
) -> SecondStage[S]:
    """Run the first stage for each modelled label, and prepare the second on the examples `at`.

    A first stage that only corrects a fitted model never `learns` anything else, such as a hurdle.
    Its estimates of the examples `at` may be followed by some of `checked` ones, whose errors the
    predictions have to allow for. Any `distance` comes with the held-out ones of them all. Of the
    examples `at`, those that are `is_near` were scored by random folds.
    """
    y, weights = examples.y.reshape(len(examples.y), -1), examples.weights[at]
    centres = y if examples.centres is None else examples.centres.reshape(y.shape)
    groups = None if examples.groups is None else examples.groups[at]
    errors = None if examples.label_std is None else examples.label_std.reshape(y.shape)
    priors, trust = (
        train.standardised(labels.shift, labels.scale).marginals,
        _learner_weights(examples),
    )
    heads, parts, estimates, count = [], [], [], weights.sum()
    checks: list[tuple[Scores, np.ndarray]] = []
    for d in simplex.modelled if simplex else range(y.shape[1]):
        own, prior = labels.column(d), priors[d].to_binned()
        task = Task(d, y[:, d], trust[:, d], own)
        (scorer, held_out), z = first_stage(task._replace(y=centres[:, d])), task.z[at]
        held_out = held_out._replace(distance=distance and distance[1])
        held_out, further = held_out.of(slice(len(at))), held_out.of(slice(len(at), None))
        share = _independent_share(z - held_out.values.mean(axis=1), groups, weights, is_near)
        tame = TameScale.fit(task.z, examples.weights, prior)
        tame, stack, rows = _best_stack(tame, held_out, z, task.weights[at] * share, groups)
        hurdle, strength = None, stack.strength
        if learns and (found := Hurdle.fit(first_stage, task, shared_value(prior), at, groups)):
            hurdle, rows = found[0], rows._replace(chance=found[1])
            strength = max(strength, hurdle.stack.strength)
        design = ScoreDesign.fit(
            prior, tame, rows, tame(z), weights * share, scorer.names, strength
        )
        if checked is not None and len(checked):
            stack = stack.widened_for(
                further.on(tame), tame(task.z[checked]), task.weights[checked]
            )
            chance = np.broadcast_to(rows.chance, len(at))[np.argsort(at)][
                np.searchsorted(np.sort(at), checked)
            ]
            checks.append((stack.rows(further.on(tame))._replace(chance=chance), further.values))
        heads.append(Head(d, scorer, stack, design, hurdle, distance and distance[0]))
        parts.append(rows if errors is None else rows._replace(label_std=errors[at, d] / own.scale))
        estimates.append(held_out.values)
        count = min(count, weights.sum() * share)

    is_vector, given = examples.y.ndim > 1, np.argsort(at)
    names, means, sds = zip(*_coefficients(heads, labels.names, is_vector), strict=True)
    constants = {"prior_mean": np.array(means), "prior_sd": np.array(sds), "is_vector": is_vector}
    labelled = {"y": labels.standardise(examples.y)[at], "weight": weights * count / weights.sum()}
    return SecondStage(
        tuple(heads),
        constants | {"simplex": simplex, "correlation": None},
        {"term": list(names)},
        {name: values[given] for name, values in (by_head(parts) | labelled).items()},
        [values[given] for values in estimates],
        checks,
    )


def _independent_share(
    residuals: np.ndarray, groups: np.ndarray | None, weights: np.ndarray, is_near: np.ndarray
) -> float:
    """A group shares its error only where it was held out whole, so each kind is counted apart."""
    if groups is None:
        return independent_share(residuals, None, weights)
    kinds = [kind for kind in (is_near, ~is_near) if kind.any()]
    shares = [independent_share(residuals[kind], groups[kind], weights[kind]) for kind in kinds]
    return float(np.average(shares, weights=[weights[kind].sum() for kind in kinds]))


def _best_stack(
    tame: TameScale,
    held_out: Estimates,
    z: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
) -> tuple[TameScale, Stack, Scores]:
    """The stack on the `tame` scale or on the label's own, whichever Laplace errors fit better.

    Labels can have a heavy tail while their errors have none, as where the features foretell a far
    cluster. The tame scale would throw the precision of such predictions away. A weak score has
    none to lose, and should leave the tail to the prior.
    """
    stacks, losses = [], []
    for scale in (TameScale(), tame) if tame.rates.any() else (tame,):
        stack, rows = Stack.fit(held_out.on(scale), g := scale(z), weights, groups)
        size = rows.scale / SCALE_PER_ERROR
        stacks.append((scale, stack, rows))
        losses.append(weights @ (np.abs(g - rows.score) / size + np.log(size * scale.slope(g))))
    odds = np.interp(stacks[0][1].r_squared, [0, 1], _OWN_SCALE_ODDS)
    return stacks[-1 if losses[-1] < losses[0] - odds else 0]


def _coefficients(
    heads: Iterable[Head], names: tuple[str, ...], is_vector: bool
) -> list[tuple[str, float, float]]:
    """Each one's name and prior. A model without signal has an idle one, to have a posterior."""
    found = [
        (f"{names[head.column] if names else head.column}: " * is_vector + name, mean, sd)
        for head in heads
        for name, _, mean, sd in head.design.coefficients
    ]
    return found or [("unused", 0.0, 1.0)]


def _learner_weights(examples: Examples) -> np.ndarray:
    """The examples' weights in a first stage [n, D], which trusts a noisy label less."""
    weights = examples.weights[:, None] * np.ones(examples.y[0].size)
    if examples.censored is not None:
        weights *= np.where(examples.censored.is_blank, _BLANK_WEIGHT, 1.0).reshape(weights.shape)
    if examples.label_std is None:
        return weights
    variance = examples.y.var(axis=0) + 1e-300
    trust = variance / (variance + examples.label_std.reshape(weights.shape) ** 2)
    return weights * trust / trust.mean(axis=0)


def by_head(parts: Sequence[Scores]) -> Rows:
    """The program's rows, which have the heads along a second axis."""
    n, estimates = len(parts[0].score), side_by_side([part.estimates for part in parts])
    columns = zip(Scores._fields, zip(*parts, strict=True), strict=True)
    return {"estimates": estimates} | {
        name: np.stack([np.broadcast_to(each, n) for each in values], axis=1)
        for name, values in columns
        if name != "estimates" and values[0] is not None
    }


def of_head(rows: Rows, d: int) -> Scores:
    """The inverse of `by_head`, for one head."""
    return Scores(**{name: rows[name][:, d] for name in Scores._fields if name in rows})


def side_by_side(estimates: Sequence[np.ndarray]) -> np.ndarray:
    """[n, heads, L], where a head that has fewer learners is padded with zeros."""
    most = max(each.shape[1] for each in estimates)
    return np.stack([np.pad(each, ((0, 0), (0, most - each.shape[1]))) for each in estimates], 1)
