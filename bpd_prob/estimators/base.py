"""What every estimator shares: the steps of a fit, and the public methods."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from bpd_inference import Posterior, resolve_engine
from bpd_models.backend import Program, torch_device
from bpd_models.censoring import TAKEN_BY, Censored, label_names, with_blanks
from bpd_models.labels import LabelSummary
from bpd_models.predictive import Predictive
from bpd_models.priors import LabelPrior
from bpd_models.targets import label_bounds
from bpd_prob.data import (
    Bags,
    Schema,
    align_labels,
    align_limits,
    as_bags,
    as_pandas,
    as_table,
    coded_labels,
    fingerprints,
    label_levels,
    paired,
)
from bpd_prob.data.folds import group_codes
from bpd_prob.estimators.arviz import to_arviz
from bpd_prob.estimators.examples import Examples, group_names, label_errors, sample_weights
from bpd_prob.estimators.fitted import FittedModel, Problem, Rows, TrainingData
from bpd_prob.estimators.input_profile import InputProfile
from bpd_prob.metrics.balanced import target_weights
from bpd_prob.summary import Summary


class BayesianRegressor(RegressorMixin, BaseEstimator, ABC):
    """An estimator holds its arguments and, after `fit`, one immutable model in `fitted_`.

    A subclass says how inputs are read, and prepares a `FittedModel` for an engine to complete.
    """

    inference: Any
    random_state: Any
    device: str
    point: str
    target: Any
    bounds: Any
    label_scale: str
    fitted_: FittedModel
    takes_censored: ClassVar[bool] = False

    @abstractmethod
    def inputs(self, X: Any) -> tuple[Any, pd.Index]:
        """The inputs in the form that this model reads, and their ids."""

    @abstractmethod
    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedModel:
        """Learn all that the program holds fixed."""

    def _check_inference(self, inference: Any) -> None:
        """Refuse an engine that this estimator cannot run, before any work is done."""
        resolve_engine(inference).check_device(self.device)

    def examples(
        self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None, label_std: Any = None
    ) -> Examples:
        """Data for a fit or a test, checked and aligned.

        Yes/no labels keep the meaning that they had in the last fit, if there was one.
        """
        known = self.fitted_.labels.levels if self.__sklearn_is_fitted__() else ()
        return self._examples(X, y, known, groups, sample_weight, label_std)

    def _examples(
        self, X: Any, y: Any, levels: Any, groups: Any, sample_weight: Any, label_std: Any
    ) -> Examples:
        X, index = self.inputs(X)
        known = X if isinstance(X, Bags | pd.DataFrame | pd.Series) else pd.DataFrame(index=index)
        vectors = isinstance(X, Bags) or self.__sklearn_tags__().target_tags.multi_output
        y, groups = as_pandas(y), group_names(groups, known, index)
        seen, censored = with_blanks(coded_labels(y, levels)), None
        if not isinstance(seen, Censored):
            labels = align_labels(y, known, levels, vectors)
        elif (censored := align_limits(seen, known)).is_exact.all():
            labels, censored = align_labels(censored.low, known, (), vectors), None
        else:
            labels = censored.stand_ins()
        return Examples(
            X,
            labels,
            index,
            label_names(y),
            levels or (() if isinstance(y, Censored) else label_levels(y)),
            sample_weights(sample_weight, known, index),
            group_codes(groups),
            label_errors(label_std, known, index, labels),
            groups,
            censored=censored,
        ).without_codes(label_bounds(self.bounds, labels[0].size))

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, label_std: Any = None
    ) -> Self:
        """Fit to inputs and their labels. A failed fit leaves the estimator as it was.

        `sample_weight` is each example's importance, and a whole number equals that many copies.
        Examples with equal `groups` are not taken as independent. `label_std` is the known
        standard deviation of each label's measurement error: predictions are of the true label.
        If the estimator `takes_censored` labels, y may be `Censored`, or vectors with blanks.
        """
        if self.point not in ("mean", "median"):
            raise ValueError(f"point must be 'mean' or 'median', not {self.point!r}")
        self._check_inference(self.inference)
        examples = self._for_fitting(self._examples(X, y, (), groups, sample_weight, label_std))
        if examples.censored is not None and not self.takes_censored:
            raise ValueError(
                f"{type(self).__name__} needs exact labels, and these are censored or blank "
                f"({examples.censored.describe()}): {TAKEN_BY} take them"
            )
        distinct, source = self._distinct(examples)
        model = self._prepare_distinct(examples, distinct, source, as_seed(self.random_state))
        model.predictor(self.target)  # A bad target should fail before the engine runs.
        model = model.infer(self.inference, self.device)
        profile = InputProfile.fit(distinct, model.training_range) if model.target.train else None
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self.fitted_, self.input_profile_ = model, profile
        self.reading_ = dict(examples.X.reading) if isinstance(examples.X, Bags) else {}
        self._note_columns(examples.X)
        return self

    def _for_fitting(self, examples: Examples) -> Examples:
        """The examples as a fit needs them, such as with the folds of a first stage."""
        return examples

    def _distinct(self, examples: Examples) -> tuple[Examples, np.ndarray]:
        return examples.distinct()

    def _for_preparing(self, distinct: Examples) -> Examples:
        """The distinct examples as `_prepare` needs them, such as with blocks."""
        return distinct

    def _typos(self, examples: Examples) -> np.ndarray:
        return examples.typos(label_bounds(self.bounds, examples.y[0].size))

    def _prepare_distinct(
        self, examples: Examples, distinct: Examples, source: np.ndarray, seed: int
    ) -> FittedModel:
        """Prepare on the distinct examples, without any whose label is a typo."""
        notes = {}
        if len(typos := self._typos(distinct)):
            notes["wild labels"] = examples.name_typos(distinct.index[typos].to_numpy())
            distinct = distinct.without(typos)
        distinct = self._for_preparing(distinct)
        distinct = distinct.completed(label_bounds(self.bounds, distinct.y[0].size))
        known: dict[str, Any] = {"weights": distinct.weights, "levels": distinct.levels}
        model = self._prepare(distinct, LabelSummary.fit(distinct.y, distinct.names, **known), seed)
        if (copies := np.sum(source != np.arange(len(source)))) > 0:
            notes["copies"] = f"{copies:,}, counted as weight on their originals"
        notes |= distinct.describe_dependence()
        training = self._all_rows(model, examples, distinct, source)
        labels = replace(model.labels, count=len(source))
        if (censored := examples.censored) is not None:
            notes["censored labels"] = censored.describe()
            seen = examples.y[distinct.index]
            labels = replace(labels, low=seen.min(axis=0), high=seen.max(axis=0))
        return replace(model, training=training, labels=labels, notes=notes)

    def _all_rows(
        self, model: FittedModel, examples: Examples, distinct: Examples, source: np.ndarray
    ) -> TrainingData:
        """The training data with a row for each given example, and not each distinct one.

        Copies share their original's row and weight. Examples that the model was not prepared on
        get the row of a new input, and no weight.
        """
        training = model.training_data("fit")
        positions, rows = training.index.to_numpy(), dict(training.rows)
        if np.array_equal(positions, np.arange(len(source))):
            return replace(training, index=examples.index, rows=rows | _limits(model, examples))
        if len(unused := np.setdiff1d(source, distinct.index)):
            more = model.rows(examples.inputs(unused), self.device)
            more["y"] = model.labels.standardise(examples.y[unused])
            for name, values in rows.items():
                zeros = np.zeros((len(unused), *values.shape[1:]), values.dtype)
                rows[name] = np.concatenate([values, more.get(name, zeros)])
            positions = np.r_[positions, unused]
        scored, first = np.unique(positions, return_index=True)
        given = np.flatnonzero(np.isin(source, scored))
        place = np.searchsorted(scored, source[given])
        totals = np.bincount(positions, rows["weight"])[scored]
        rows = {name: values[first[place]] for name, values in rows.items()}
        rows["weight"] = (totals / np.bincount(place))[place]
        rows |= {name: values[given] for name, values in _limits(model, examples).items()}
        marks = fingerprints(examples.X, examples.y, model.schema)
        return replace(training, index=examples.index[given], rows=rows, fingerprints=marks)

    def _note_columns(self, X: Any) -> None:
        """Set the attributes by which scikit-learn describes a table."""
        if getattr(X, "ndim", 0) == 2:
            self.n_features_in_ = X.shape[1]
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = np.asarray(X.columns, dtype=object)

    def refit(self, inference: Any) -> Self:
        """A copy fitted by another engine, with the same landmarks, priors and first stage."""
        model, other = fitted(self), copy.copy(self)
        self._check_inference(inference)
        other.inference, other.fitted_ = inference, model.infer(inference, self.device)
        return other

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean (or median, by `point=`), and on request its standard deviation."""
        dist = self.predict_dist(X)
        point = dist.median() if self.point == "median" else dist.mean()
        return (point, dist.std()) if return_std else point

    def predict_dist(self, X: Any, target: Any = None) -> Predictive:
        """Each row's predictive distribution. `target=` swaps the label prior without a refit."""
        target = self.target if target is None else target
        model, (X, index) = fitted(self), self.inputs(X)
        if model.training_range is not None:
            model.training_range.give_notice(X)
        return model.predict(X, index, target, self.device)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R² of `predict`, with the examples weighted so that they follow the model's `target`.

        Plain R² would prefer a model that is not debiased. It is the score under "train".
        Censored labels have no R², and get their mean log likelihood under "train".
        """
        model = fitted(self)
        y = paired(with_blanks(coded_labels(y, model.labels.levels)), X, "y", spare=False)
        sample_weight = paired(sample_weight, X, "sample_weight")
        if isinstance(y, Censored):
            logs = self.predict_dist(X, "train").log_prob(y)
            return float(np.average(logs, weights=sample_weight))
        if model.target.is_train(self.target):
            return super().score(X, y, sample_weight)
        pred = self.predict(X)
        given = 1.0 if sample_weight is None else np.asarray(sample_weight, dtype=float)
        columns = (np.reshape(each, (len(pred), -1)).T for each in (np.asarray(y, float), pred))
        priors = model.target.proper(self.target).marginals
        parts = zip(*columns, priors, strict=True)
        scores = [r2_score(a, b, sample_weight=target_weights(a, p, given)) for a, b, p in parts]
        return float(np.mean(scores))

    def summary(self) -> Summary:
        """The data, model, priors, parameters and diagnostics, for printing or a notebook."""
        return Summary(type(self).__name__, fitted(self).summary(self.target))

    def to_arviz(self, draws: int | None = None) -> Any:
        """An xarray DataTree in the label's units, for ArviZ's plots, diagnostics and LOO.

        `log_likelihood` and `posterior_predictive` are those of the training rows, under the
        training prior. Each holds a number for every draw and row: `draws` limits the draws.
        A model that was saved without its training data gives the posterior alone.
        """
        return to_arviz(fitted(self), draws)

    def save(self, path: str | PathLike[str], training_data: bool = False) -> None:
        """Write the fitted model to a file that `bp.load` opens.

        `training_data=True` also keeps each training example's id, label and features, which
        `refit`, LOO and the predictive checks need.
        """
        from bpd_prob.archive import save

        check_is_fitted(self)
        save(self, path, training_data)

    @property
    def program(self) -> Program:
        """The generative program, which runs on `problem_.data` under Pyro or NumPyro."""
        return fitted(self).program

    @property
    def problem_(self) -> Problem:
        """The data that the program was fitted to, with standardised labels."""
        return self.fitted_.problem()

    @property
    def posterior_(self) -> Posterior:
        return self.fitted_.posterior

    @property
    def labels_(self) -> LabelSummary:
        """The training labels' names, units and range."""
        return self.fitted_.labels

    @property
    def train_prior_(self) -> LabelPrior | None:
        """The distribution of the training labels."""
        return self.fitted_.target.train

    @property
    def schema_(self) -> Schema | None:
        """The fitted columns, which the readers take as `schema=` to read new data alike."""
        return self.fitted_.schema

    def __sklearn_is_fitted__(self) -> bool:
        return "fitted_" in vars(self)

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**kwargs)
        if self.__sklearn_is_fitted__():
            bundle["text/html"] = self.summary()._repr_html_()
        return bundle


class BagModel(BayesianRegressor):
    """An estimator whose example is a bag."""

    # Whether torch embeds the samples on `device`, whichever library the engine runs on.
    _embeds_on_device: ClassVar[bool] = True

    def _check_inference(self, inference: Any) -> None:
        super()._check_inference(inference)
        if self._embeds_on_device:
            torch_device(self.device, work=0)

    @property
    def covariate_schema_(self) -> Schema | None:
        """The fitted bag-level columns, if any, which `read_bags` takes as `covariate_schema=`."""
        return self.fitted_.covariate_schema

    def inputs(self, X: Any) -> tuple[Bags, pd.Index]:
        bags = as_bags(X)
        return bags, bags.ids


class TableModel(BayesianRegressor):
    """An estimator whose example is a row."""

    def inputs(self, X: Any) -> tuple[Any, pd.Index]:
        table = as_table(X)
        return table, table.index

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _limits(model: FittedModel, examples: Examples) -> Rows:
    """The standardised `Observation.limits` [n, D, 2], if any label is censored."""
    if examples.censored is None or model.target.train is None:
        return {}
    limits = examples.censored.half_open([each.atoms for each in model.target.train.marginals])
    return {"limits": model.labels.standardise(limits.mT).mT}


def require_estimator(model: Any) -> BayesianRegressor:
    if not isinstance(model, BayesianRegressor):
        raise TypeError(
            f"expected an estimator of bpd-prob, such as BagRegressor(), but got {model!r}; "
            "wrap a scikit-learn regressor in DebiasedRegressor, and a NumPyro or Pyro function in "
            "ModelRegressor"
        )
    return model


def fitted(model: Any) -> FittedModel:
    """The fitted model of an estimator, under the `bounds` and `label_scale` that it has now."""
    check_is_fitted(require_estimator(model))
    fit = model.fitted_
    return replace(fit, target=fit.target.restated(model.bounds, model.label_scale))


def as_seed(random_state: Any) -> int:
    """An integer from any form of `random_state=`."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31 - 1))
