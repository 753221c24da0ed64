"""What every estimator shares: checking the examples, the steps of a fit, and the public methods."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from bpd_inference import Posterior, resolve_engine
from bpd_models.backend import Program, torch_device
from bpd_models.labels import LabelSummary
from bpd_models.predictive import Predictive
from bpd_models.priors import LabelPrior
from bpd_prob.data import (
    Bags,
    Schema,
    align_labels,
    as_bags,
    as_table,
    fingerprints,
    table_labels,
)
from bpd_prob.data.folds import group_codes, take
from bpd_prob.estimators.fitted import FittedModel, Problem, Rows, TrainingData
from bpd_prob.estimators.training_range import BagRange
from bpd_prob.summary import Summary


@dataclass(frozen=True, eq=False)
class Examples:
    """Checked inputs `X`, with their ids, labels and `groups` in one order.

    `y` is [n] or [n, D] in its own units, and `names` are those of its columns.
    """

    X: Any
    y: np.ndarray
    index: pd.Index
    names: tuple[str, ...]
    groups: np.ndarray | None = None

    @property
    def noun(self) -> str:
        return "bag" if isinstance(self.X, Bags) else "row"

    def inputs(self, at: np.ndarray) -> Any:
        return take(self.X, at)

    def require(self, count: int) -> None:
        if len(self.y) < count:
            raise ValueError(
                f"a fit needs at least {count} {self.noun}s, but got {len(self.y)} sample(s)"
            )

    def training_data(
        self, rows: Rows, schema: Schema | None, at: Any = slice(None)
    ) -> TrainingData:
        """The record of a fit whose program has `rows` for the examples `at`."""
        return TrainingData(self.index[at], rows, fingerprints(self.X, self.y, schema))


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

    @abstractmethod
    def inputs(self, X: Any) -> tuple[Any, pd.Index]:
        """The inputs in the form that this model reads, and their ids."""

    @abstractmethod
    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedModel:
        """Learn all that the program holds fixed."""

    def _check_inference(self, inference: Any) -> None:
        """Refuse an engine that this estimator cannot run, before any work is done."""
        resolve_engine(inference)

    def examples(self, X: Any, y: Any, groups: Any = None) -> Examples:
        """The data of a fit, checked and aligned."""
        X, index = self.inputs(X)
        if isinstance(X, Bags):
            labels = align_labels(y, X)
        else:
            table = X if isinstance(X, pd.DataFrame) else pd.DataFrame(index=index)
            vectors = self.__sklearn_tags__().target_tags.multi_output
            labels = table_labels(y, table, multi_output=vectors)
        columns = y.columns if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
        names = tuple(str(name) for name in columns if name is not None)
        return Examples(X, labels, index, names, group_codes(groups, index))

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to inputs and their labels. A failed fit leaves the estimator as it was."""
        return self._fit(self.examples(X, y))

    def _fit(self, examples: Examples) -> Self:
        if self.point not in ("mean", "median"):
            raise ValueError(f"point must be 'mean' or 'median', not {self.point!r}")
        torch_device(self.device, work=0)
        self._check_inference(self.inference)
        labels = LabelSummary.fit(examples.y, examples.names)
        model = self._prepare(examples, labels, as_seed(self.random_state))
        model.predictor(self.target)  # A bad target should fail before the engine runs.
        model = model.infer(self.inference, self.device)
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self.fitted_ = model
        self._note_columns(examples.X)
        return self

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
        return fitted(self).predict(*self.inputs(X), target, self.device)

    def summary(self) -> Summary:
        """The data, model, priors, parameters and diagnostics, for printing or a notebook."""
        return Summary(type(self).__name__, fitted(self).summary(self.target))

    def to_arviz(self, draws: int | None = None) -> Any:
        """An xarray DataTree in the label's units, for ArviZ's plots, diagnostics and LOO.

        `log_likelihood` and `posterior_predictive` are those of the training rows, under the
        training prior. Each holds a number for every draw and row: `draws` limits the draws.
        A model that was saved without its training data gives the posterior alone.
        """
        return fitted(self).to_arviz(draws)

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

    @property
    def covariate_schema_(self) -> Schema | None:
        """The fitted bag-level columns, if any, which `read_bags` takes as `covariate_schema=`."""
        known = self.fitted_.training_range
        return known.covariates.schema if isinstance(known, BagRange) and known.covariates else None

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


def require_estimator(model: Any) -> BayesianRegressor:
    if not isinstance(model, BayesianRegressor):
        raise TypeError(
            f"expected an estimator of bpd-prob, such as BagRegressor(), but got {model!r}; "
            "wrap a scikit-learn regressor in DebiasedRegressor"
        )
    return model


def fitted(model: Any) -> FittedModel:
    """The fitted model of an estimator, or an error that says why there is none."""
    check_is_fitted(require_estimator(model))
    return model.fitted_


def as_seed(random_state: Any) -> int:
    """An integer from any form of `random_state=`."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31 - 1))
