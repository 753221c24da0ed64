"""The recommended estimator for tables."""

import copy
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags, indexable
from sklearn.utils.validation import check_is_fitted

from bpd_inference import resolve_engine
from bpd_models.backend import NUMPY, Array, Data, Parameters, Program
from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.score import Evidence
from bpd_models.predictive import Predictive
from bpd_models.priors import Binned
from bpd_models.programs.score import PRIORS, SCORE
from bpd_models.targets import Target, label_bounds
from bpd_prob.data import Schema
from bpd_prob.data.folds import shuffled
from bpd_prob.estimators.base import Examples, TableModel
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.estimators.score.calibration import calibration_problem
from bpd_prob.estimators.score.choice import covering_weights, judging_weights
from bpd_prob.estimators.score.cross_fitting import FEWEST_ROWS, Folds
from bpd_prob.estimators.score.evidence import with_prior
from bpd_prob.estimators.score.guard import Curves, Guard, fit_guard
from bpd_prob.estimators.score.learners import Boosting, seeded
from bpd_prob.estimators.score.stage import HeldOut, Stage, cross_fitted_stage, frozen_stage
from bpd_prob.estimators.score.tabulated import Tabulated
from bpd_prob.estimators.score.tradeoff import ADVICE, describe_choice, tradeoff_table
from bpd_prob.estimators.training_range import TableRange
from bpd_prob.summary import Section

_MOST_EXACT_ROWS = 500
# Of interpolated predictions, as a share of the held-out residuals' standard deviation.
_TOLERANCE = 0.005


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedTable(FittedModel):
    """The learners, and the score model that was fitted to `calibration_rows`.

    Those rows are training data, and are dropped with the rest. The training rows also hold each
    learner's held-out estimate, and the `position` on which labels are balanced.
    """

    stage: Stage
    calibration_evidence: Evidence
    calibration_rows: Rows | None
    guard: Guard
    tradeoff: pd.DataFrame
    point: str
    score_range: np.ndarray
    n_scored: int

    predictive_draws = 16
    locations = spreads = ()
    has_first_stage = True

    @property
    def program(self) -> Program:
        return SCORE

    def without_training_data(self) -> Self:
        return replace(self, training=None, calibration_rows=None)

    def infer(self, inference: Any, device: str) -> Self:
        """Fit the score model, then guard it and measure it at the posterior's centre."""
        rows = self.training_data("refit").rows
        data = self.data(self.calibration_rows or {})
        data = {**data, "evidence": self.calibration_evidence}
        engine = resolve_engine(inference)
        posterior = engine.fit(SCORE, data, seed=self.seed, device=device, init=self.init)
        centre = {name: np.median(draws, axis=(0, 1)) for name, draws in posterior.draws.items()}
        model = replace(self, posterior=posterior, guard=Guard())
        weights = judging_weights(rows["position"])
        if self.stage.slope:
            balanced: Any = partial(model.predictor("balanced"), centre)
            flat = covering_weights(rows["position"])
            model = replace(model, guard=fit_guard(balanced, self.stage, rows, weights, flat))

        grid, predictions = Curves.grid(rows), {k: rows[k] for k in rows if "learner" in k}
        for name in ("train", "balanced"):
            curves = grid.holding(self._centre_of(model.predictor(name)(centre, grid.rows)))
            predictions[f"target={name!r}"] = curves(model._guard_of(name)(rows))
        tradeoff = tradeoff_table(rows["y"], predictions, weights, self.labels.scale)
        return replace(model, tradeoff=tradeoff)

    def _centre_of(self, likelihood: Any) -> Array:
        if self.point == "mean":
            return likelihood.moments()[0]
        return likelihood.quantile(np.full(likelihood.loc.shape, 0.5))

    def rows(self, X: Any, device: str) -> Rows:
        return self.stage.rows(X)

    def predictor(self, target: Any) -> Predictor:
        prior = self.target.standardised(target) or self.target.flat
        constants = self.constants | {"evidence": with_prior(self.calibration_evidence, prior)}
        return partial(_guarded, constants, self._guard_of(target))

    def _guard_of(self, target: Any) -> Guard:
        return self.guard if isinstance(target, str) and target == "balanced" else Guard()

    def predictive(self, rows: Rows, index: pd.Index, target: Any) -> Predictive:
        far = np.abs(rows["score"] - self.score_range.mean()) > np.ptp(self.score_range)
        rows = self._guard_of(target)(rows)
        dist = replace(super().predictive(rows, index, target), far=far.copy)
        if len(index) <= _MOST_EXACT_ROWS:
            return dist
        model = self.without_training_data()
        residual = self.labels.scale * np.sqrt(max(1 - self.stage.r_squared, 1e-6))
        return Tabulated(
            **{field.name: getattr(dist, field.name) for field in fields(dist)},
            exact=partial(model._exact, model.predictor(target), rows, index),
            score=rows["score"],
            curve=rows["doubt"],
            tolerance=_TOLERANCE * residual,
        )

    def _exact(
        self, predictor: Predictor, rows: Rows, index: pd.Index, at: np.ndarray
    ) -> Predictive:
        some = {name: values[at] for name, values in rows.items()}
        draws = self.posterior.thinned(self.predictive_draws)
        return self.mixture(predictor, draws, some, index[at])

    def describe(self, target: Any) -> dict[str, Section]:
        learner, own = self.stage.plain, isinstance(self.stage.plain, Boosting)
        model = {
            "learner": "histogram gradient boosting" if own else " ".join(repr(learner).split()),
            **self.target.describe(target),
            **describe_choice(self.stage, self.guard.strength, self.n_scored),
        }
        priors = {name: text for name, text in PRIORS.items() if name in self.posterior.draws}
        return {
            "Columns": learner.schema.describe() if own else ["All go to the learner as given."],
            "Model": model,
            "Cross-validated errors": self.tradeoff,
            "Which target": [ADVICE],
            "Priors": {"units": "standard deviations of the label", **priors},
        }


def _guarded(constants: dict[str, Any], guard: Guard, parameters: Parameters, data: Data) -> Any:
    likelihood: Any = SCORE.likelihood(NUMPY, parameters, {**data, **constants})
    return guard.widen(likelihood)


class DebiasedRegressor(TableModel):
    """Any scikit-learn regressor, turned into evidence about the label, times a label prior.

    The regressor is cross-fitted as it is and to reweighted labels. Held-out balanced error blends
    the two, and sets how much of the correction the balanced target gets.

    Parameters
    ----------
    estimator : a regressor or pipeline, which gets X as it is given. By default, histogram gradient
        boosting that takes text and blank cells. A `FrozenEstimator` is corrected, never refitted.
    target : "balanced", "train" or a label prior.
    cv : a number of folds (5), a splitter, a list of splits, or "prefit" for a fitted `estimator`.
    bounds : (low, high) outside which a label is impossible. None at either end leaves it open.
    label_scale : "log" makes the balanced target flat in log y.
    point : "mean" or "median", for `predict`.
    inference : "laplace", "map", "svi", "nuts" or a configured engine.

    Attributes
    ----------
    tradeoff_ : held-out MAE, balanced MAE and mean bias of the learners and under each target.
    reweighting_, correction_ : how much of each remedy was chosen, from 0 to 1.
    estimator_ : the wrapped regressor, fitted to all rows.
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

    fitted_: FittedTable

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
        return self.fitted_.stage.plain

    @property
    def reweighting_(self) -> float:
        return self.fitted_.stage.blend

    @property
    def correction_(self) -> float:
        return self.fitted_.guard.strength

    @property
    def tradeoff_(self) -> pd.DataFrame:
        return self.fitted_.tradeoff

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.estimator is not None:
            tags.input_tags = copy.copy(get_tags(self.estimator).input_tags)
        return tags

    def inputs(self, X: Any) -> tuple[Any, pd.Index]:
        """A user's own learner gets X as it is, unless its rows cannot be indexed."""
        if self.estimator is None:
            return super().inputs(X)
        if isinstance(X, pd.DataFrame | pd.Series):
            return X, X.index
        X = indexable(X)[0]
        return X, pd.RangeIndex(X.shape[0] if hasattr(X, "shape") else len(X))

    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedTable:
        examples.require(FEWEST_ROWS)
        X, y, own = examples.X, examples.y, self.estimator is None
        known = TableRange.fit(Schema.fit(X), X) if own else TableRange.of_numbers(X)
        clipped, bounds = labels.clip(y), label_bounds(self.bounds, 1, y)
        prior = Binned.fit(clipped, bounds=bounds)
        target = Target.of(prior, labels, bounds=self.bounds, label_scale=self.label_scale)
        target.resolve(self.target)  # A bad target should fail before the learners run.
        positions = np.log(clipped) if self.label_scale == "log" else clipped
        schema = known.schema if known else None
        stage, held_out = self._first_stage(examples, labels, schema, positions, seed)

        trusted = (clipped == y)[held_out.at]
        calibration, constants = calibration_problem(held_out, trusted, labels, bounds)
        given = np.argsort(held_out.at)
        rows = {name: values[given] for name, values in held_out.rows.items()}
        rows |= {name: values[given] for name, values in held_out.learners.items()}
        rows["position"] = held_out.positions[given]
        training = examples.training_data(rows, schema, held_out.at[given])
        trained = with_prior(constants["evidence"], prior.standardised(labels.shift, labels.scale))
        return FittedTable(
            labels=labels,
            target=target,
            training_range=known,
            seed=seed,
            constants=constants | {"evidence": trained},
            init={"noise": constants["noise_guess"]},
            coords={},
            training=training,
            stage=stage,
            calibration_evidence=constants["evidence"],
            calibration_rows=calibration,
            guard=Guard(),
            tradeoff=pd.DataFrame(),
            point=self.point,
            score_range=np.quantile(rows["score"], [0, 1]),
            n_scored=len(given),
        )

    def _first_stage(
        self,
        examples: Examples,
        labels: LabelSummary,
        schema: Schema | None,
        positions: Array,
        seed: int,
    ) -> tuple[Stage, HeldOut]:
        estimator, X, y = self.estimator, examples.X, examples.y
        if estimator is not None and is_classifier(estimator):
            raise ValueError(f"{estimator!r} is a classifier: see bp.adjust_logits for classes")
        if isinstance(estimator, FrozenEstimator) or (
            isinstance(self.cv, str) and self.cv == "prefit"
        ):
            if estimator is None:
                raise ValueError("cv='prefit' corrects a fitted regressor: pass it as estimator")
            remedy = "cv='prefit' needs a fitted %(name)s; FrozenEstimator keeps one through clone"
            check_is_fitted(estimator, msg=remedy)
            order = shuffled(X, y, seed)
            return frozen_stage(copy.deepcopy(estimator), X, y, order, labels, positions)
        folds = Folds.make(self.cv, X, y, examples.groups, seed)
        estimator = seeded(Boosting(schema) if estimator is None else estimator, seed)
        return cross_fitted_stage(estimator, X, y, folds, labels, positions)
