"""The recommended estimator for tables."""

import copy
from dataclasses import fields, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from bpd_inference import Posterior, resolve_engine
from bpd_models.backend import NUMPY, Array, Data, Parameters, Program
from bpd_models.predictive import Predictive
from bpd_models.priors import Binned
from bpd_models.programs.score import PRIORS, SCORE
from bpd_prob.data import table_labels
from bpd_prob.estimators.base import BayesianRegressor, Predictor, Problem
from bpd_prob.estimators.debiased.calibration import calibration_problem
from bpd_prob.estimators.debiased.choice import covering_weights, judging_weights
from bpd_prob.estimators.debiased.folds import FEWEST_ROWS, Folds, shuffled
from bpd_prob.estimators.debiased.guard import Curves, Guard, fit_guard
from bpd_prob.estimators.debiased.inputs import Grouped, NumericTerritory, as_given
from bpd_prob.estimators.debiased.learners import Boosting, seeded
from bpd_prob.estimators.debiased.stage import HeldOut, Stage, cross_fitted_stage, frozen_stage
from bpd_prob.estimators.debiased.tabulated import Tabulated
from bpd_prob.estimators.debiased.tradeoff import ADVICE, describe_choice, tradeoff_table
from bpd_prob.estimators.evidence import with_prior
from bpd_prob.estimators.inputs import TableModel
from bpd_prob.estimators.territory import TableTerritory
from bpd_prob.summary import Section
from bpd_prob.targets import describe_target, label_bounds, resolve_target

_MOST_EXACT_ROWS = 500
# Of interpolated predictions, as a share of the held-out residuals' standard deviation.
_TOLERANCE = 0.005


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

    index_: pd.Index
    _n_draws: ClassVar[int] = 16
    _locations = _spreads = ()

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
    def program(self) -> Program:
        return SCORE

    @property
    def estimator_(self) -> Any:
        return self.stage_.plain

    @property
    def reweighting_(self) -> float:
        return self.stage_.blend

    @property
    def correction_(self) -> float:
        return self.guard_.strength

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to inputs and labels. Rows with equal `groups` are held out together."""
        return BayesianRegressor.fit(self, Grouped(X, groups), y)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.estimator is not None:
            tags.input_tags = copy.copy(get_tags(self.estimator).input_tags)
        return tags

    def _accept(self, X: Any) -> tuple[Any, pd.Index]:
        if isinstance(X, Grouped):
            inputs, index = self._accept(X.X)
            return replace(X, X=inputs), index
        return super()._accept(X) if self.estimator is None else as_given(X)

    def _accept_labels(self, y: Any, X: Any) -> Array:
        rows = X.X if isinstance(X.X, pd.DataFrame) else pd.DataFrame(index=self.index_)
        return table_labels(y, rows, multi_output=False)

    def _survey(self, X: Grouped) -> TableTerritory | None:
        return super()._survey(X.X) if self.estimator is None else NumericTerritory.of(X.X)

    def _fingerprints(self, X: Any, y: Array) -> np.ndarray:
        return super()._fingerprints(X.X if isinstance(X, Grouped) else X, y)

    def _prepare(self, X: Grouped, y: Array) -> Problem:
        if len(y) < FEWEST_ROWS:
            raise ValueError(f"a fit needs at least {FEWEST_ROWS} rows, but got {len(y)} sample(s)")
        clipped, bounds = self.labels_.clip(y), label_bounds(self.bounds, 1, y)
        self.train_prior_ = Binned.fit(clipped, bounds=bounds)
        # Bad arguments should fail before the learners run.
        self._prior(self.target), self._prior("balanced"), resolve_engine(self.inference)
        positions = np.log(clipped) if self.label_scale == "log" else clipped
        self.stage_, held_out = self._first_stage(X, y, positions)
        self._note_features(X.X)
        trusted = (clipped == y)[held_out.at]
        self.calibration_ = calibration_problem(held_out, trusted, self.labels_, bounds)
        given = np.argsort(held_out.at)
        self.index_ = self.index_[held_out.at[given]]
        self.learner_estimates_ = {name: each[given] for name, each in held_out.learners.items()}
        self.positions_ = held_out.positions[given]
        constants = self.calibration_.constants
        evidence = with_prior(constants["evidence"], self._prior("train"))
        rows = {name: values[given] for name, values in held_out.rows.items()}
        return Problem(rows, constants | {"evidence": evidence}, self.calibration_.init)

    def _first_stage(self, X: Grouped, y: Array, positions: Array) -> tuple[Stage, HeldOut]:
        estimator, labels = self.estimator, self.labels_
        if estimator is not None and is_classifier(estimator):
            raise ValueError(f"{estimator!r} is a classifier: see bp.adjust_logits for classes")
        if isinstance(estimator, FrozenEstimator) or (
            isinstance(self.cv, str) and self.cv == "prefit"
        ):
            if estimator is None:
                raise ValueError("cv='prefit' corrects a fitted regressor: pass it as estimator")
            remedy = "cv='prefit' needs a fitted %(name)s; FrozenEstimator keeps one through clone"
            check_is_fitted(estimator, msg=remedy)
            order = shuffled(X.X, y, self.seed_)
            return frozen_stage(copy.deepcopy(estimator), X.X, y, order, labels, positions)
        folds = Folds.make(self.cv, X.X, y, X.groups, self.seed_)
        estimator = seeded(Boosting(self.schema_) if estimator is None else estimator, self.seed_)
        return cross_fitted_stage(estimator, X.X, y, folds, labels, positions)

    def _note_features(self, X: Any) -> None:
        if getattr(X, "ndim", 0) == 2:
            self.n_features_in_ = X.shape[1]
        elif hasattr(self.estimator_, "n_features_in_"):
            self.n_features_in_ = self.estimator_.n_features_in_
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = np.asarray(X.columns, dtype=object)

    def _infer(self) -> Posterior:
        """Fit the score model, then guard it and measure it at the posterior's centre."""
        problem, rows = self.calibration_, self.problem_.rows
        posterior = resolve_engine(self.inference).fit(
            SCORE, problem.data, seed=self.seed_, device=self.device, init=problem.init
        )
        centre = {name: np.median(draws, axis=(0, 1)) for name, draws in posterior.draws.items()}
        weights, self.guard_ = judging_weights(self.positions_), Guard()
        if self.stage_.slope:
            balanced: Any = partial(self._predictor("balanced"), centre)
            flat = covering_weights(self.positions_)
            self.guard_ = fit_guard(balanced, self.stage_, rows, weights, flat)
        grid, predictions = Curves.grid(rows), dict(self.learner_estimates_)
        for name in ("train", "balanced"):
            curves = grid.holding(self._centre_of(self._predictor(name)(centre, grid.rows)))
            predictions[f"target={name!r}"] = curves(self._guard_of(name)(rows))
        self.tradeoff_ = tradeoff_table(rows["y"], predictions, weights, self.labels_.scale)
        return posterior

    def _centre_of(self, likelihood: Any) -> Array:
        if self.point == "mean":
            return likelihood.moments()[0]
        return likelihood.quantile(np.full(likelihood.loc.shape, 0.5))

    def _rows(self, X: Any) -> dict[str, Array]:
        return self.stage_.rows(X)

    def _prior(self, target: Any) -> Any:
        labels = self.labels_
        prior = resolve_target(target, self.train_prior_, labels, self.bounds, self.label_scale)
        return prior.standardised(labels.shift, labels.scale)

    def _predictor(self, target: Any) -> Predictor:
        constants, guard = self.calibration_.constants, self._guard_of(target)
        constants = constants | {"evidence": with_prior(constants["evidence"], self._prior(target))}

        def predictor(parameters: Parameters, data: Data) -> Any:
            likelihood: Any = SCORE.likelihood(NUMPY, parameters, {**data, **constants})
            return guard.widen(likelihood)

        return predictor

    def _guard_of(self, target: Any) -> Guard:
        return self.guard_ if isinstance(target, str) and target == "balanced" else Guard()

    def _predictive(self, rows: dict[str, Array], index: pd.Index, target: Any) -> Predictive:
        seen = self.problem_.rows["score"]
        far = np.abs(rows["score"] - (seen.min() + seen.max()) / 2) > np.ptp(seen)
        rows = self._guard_of(target)(rows)
        dist = replace(super()._predictive(rows, index, target), far=lambda: far)
        if len(index) <= _MOST_EXACT_ROWS:
            return dist
        predictor = self._predictor(target)

        def exact(at: np.ndarray) -> Predictive:
            some = {name: values[at] for name, values in rows.items()}
            return self._mixture(predictor, some, index[at], self._n_draws)

        residual = self.labels_.scale * np.sqrt(max(1 - self.stage_.r_squared, 1e-6))
        return Tabulated(
            **{field.name: getattr(dist, field.name) for field in fields(dist)},
            exact=exact,
            score=rows["score"],
            curve=rows["doubt"],
            tolerance=_TOLERANCE * residual,
        )

    def _describe(self) -> dict[str, Section]:
        learner, own = self.estimator_, isinstance(self.estimator_, Boosting)
        model = {
            "learner": "histogram gradient boosting" if own else " ".join(repr(learner).split()),
            **describe_target(self.target, self.labels_, self.bounds, self.label_scale),
            **describe_choice(self.stage_, self.correction_, len(self.index_)),
        }
        priors = {name: text for name, text in PRIORS.items() if name in self.posterior_.draws}
        return {
            "Columns": learner.schema.describe() if own else ["All go to the learner as given."],
            "Model": model,
            "Cross-validated errors": self.tradeoff_,
            "Which target": [ADVICE],
            "Priors": {"units": "standard deviations of the label", **priors},
        }
