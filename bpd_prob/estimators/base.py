"""What every estimator shares: the story of a fit, and all that follows from a posterior."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from bpd_inference import Posterior, resolve_engine, summarise, to_datatree
from bpd_models.backend import NUMPY, Array, Data, Parameters, Program, torch_device
from bpd_models.predictive import Distribution, Predictive
from bpd_prob.labels import LabelSummary
from bpd_prob.summary import Section, Summary

Predictor = Callable[[Parameters, Data], Distribution]


@dataclass(frozen=True)
class Problem:
    """A program's data: `rows` has an entry per example (labels under "y"), `constants` the rest.

    `init` holds starting values of the sampled sites, and `coords` labels the program's dims.
    """

    rows: dict[str, Array]
    constants: dict[str, Any]
    init: dict[str, Array] = field(default_factory=dict)
    coords: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def data(self) -> Data:
        return {**self.constants, **self.rows}


class BayesianRegressor(RegressorMixin, BaseEstimator, ABC):
    """The shared surface of the estimators.

    A subclass turns inputs into a `Problem` for its `program`, on standardised labels. Fitted
    attributes: `labels_`, `problem_`, `posterior_`, `index_` (the training ids) and `seed_`.
    """

    inference: Any
    random_state: Any
    device: str
    point: str = "mean"
    target: Any = "train"

    # Posterior draws that a prediction averages over.
    _n_draws: ClassVar[int] = 200
    # Parameters that are measured in the label's units, and are reported in them.
    _locations: ClassVar[tuple[str, ...]] = ("intercept",)
    _spreads: ClassVar[tuple[str, ...]] = ("noise", "weight_scale", "weights")

    @property
    @abstractmethod
    def program(self) -> Program:
        """The generative program, which runs on `problem_.data` under Pyro or NumPyro."""

    @abstractmethod
    def _accept(self, X: Any) -> tuple[Any, pd.Index]:
        """The inputs as `Bags` or a DataFrame, and their ids."""

    @abstractmethod
    def _accept_labels(self, y: Any, X: Any) -> Array:
        """Finite labels [n] or [n, D], in the order of the accepted inputs."""

    @abstractmethod
    def _prepare(self, X: Any, y: Array) -> Problem:
        """Learn all that the program holds fixed. `y` is in the label's own units."""

    @abstractmethod
    def _rows(self, X: Any) -> dict[str, Array]:
        """`Problem.rows` for new inputs, without labels."""

    @abstractmethod
    def _predictor(self, target: Any) -> Predictor:
        """The likelihood of standardised labels under a `target=` argument."""

    @abstractmethod
    def _describe(self) -> dict[str, Section]:
        """The summary's sections on the model, its columns and its priors."""

    def _default_bounds(self, target: Any) -> tuple[Array, Array] | None:
        """The range that `target` is flat over, if the user did not state it."""
        by_default = isinstance(target, str) and getattr(self, "bounds", None) is None
        return (self.labels_.low, self.labels_.high) if by_default and target != "train" else None

    def _infer(self) -> Posterior:
        return resolve_engine(self.inference).fit(
            self.program,
            self.problem_.data,
            seed=self.seed_,
            device=self.device,
            init=self.problem_.init,
        )

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to inputs and their labels. A failed fit leaves the estimator as it was."""
        if self.point not in ("mean", "median"):
            raise ValueError(f"point must be 'mean' or 'median', not {self.point!r}")
        torch_device(self.device, work=0)
        fresh = type(self)(**self.get_params(deep=False))
        X, fresh.index_ = fresh._accept(X)
        labels = fresh._accept_labels(y, X)
        fresh.seed_ = _seed(self.random_state)
        fresh.labels_ = LabelSummary.fit(labels, _label_names(y))
        fresh.problem_ = fresh._prepare(X, labels)
        fresh.posterior_ = fresh._infer()
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        vars(self).update(vars(fresh))
        return self

    def refit(self, inference: Any) -> Self:
        """A copy fitted by another engine, with the same landmarks, priors and first stage."""
        check_is_fitted(self)
        other = copy.copy(self)
        other.inference = inference
        other.posterior_ = other._infer()
        return other

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean (or median, by `point=`), and on request its standard deviation."""
        dist = self.predict_dist(X)
        point = dist.median() if self.point == "median" else dist.mean()
        return (point, dist.std()) if return_std else point

    def predict_dist(self, X: Any, target: Any = None) -> Predictive:
        """Each row's predictive distribution. `target=` swaps the label prior without a refit."""
        check_is_fitted(self)
        X, index = self._accept(X)
        return self._predictive(self._rows(X), index, self.target if target is None else target)

    def _predictive(self, rows: dict[str, Array], index: pd.Index, target: Any) -> Predictive:
        dist = self._mixture(self._predictor(target), rows, index, self._n_draws)
        return replace(dist, default_bounds=self._default_bounds(target))

    def _mixture(
        self, predictor: Predictor, rows: dict[str, Array], index: pd.Index, n_draws: int
    ) -> Predictive:
        draws = self.posterior_.thinned(n_draws)
        constants, labels = self.problem_.constants, self.labels_

        def likelihood(block: slice) -> Distribution:
            return predictor(draws, constants | {name: rows[name][block] for name in rows})

        return Predictive(likelihood, index, labels.shift, labels.scale, labels.names)

    def summary(self) -> Summary:
        """The data, model, priors, parameters and diagnostics, for printing or a notebook."""
        check_is_fitted(self)
        posterior, diagnostics = self._reported_posterior(), self.posterior_.diagnostics
        short = [name for name, draws in posterior.draws.items() if draws[0, 0].size <= 6]
        sections: dict[str, Section] = {
            "Data": {"examples": f"{self.labels_.count:,}", **self.labels_.describe()},
            **self._describe(),
            "Parameters": summarise(posterior, short, 0.9),
            "Inference": {**diagnostics.describe(), "seed": str(self.seed_)},
        }
        return Summary(type(self).__name__, sections)

    def to_arviz(self) -> Any:
        """An xarray DataTree in the label's units, for ArviZ's plots, diagnostics and LOO.

        `log_likelihood` and `posterior_predictive` are those of the training rows, under the
        training prior.
        """
        check_is_fitted(self)
        labels, y = self.labels_, self.problem_.rows["y"]
        log_likelihood, replicated = self._replicate()
        return to_datatree(
            self._reported_posterior(),
            self.program.dims,
            coords={**self.problem_.coords, "row": self.index_},
            observed=labels.shift + labels.scale * y,
            log_likelihood=log_likelihood - np.sum(np.log(labels.scale)),
            posterior_predictive=labels.shift + labels.scale * replicated,
        )

    def _replicate(self) -> tuple[Array, Array]:
        """The training labels' log density and a replicate of them, for each [chain, draw]."""
        data, draws = self.problem_.data, self.posterior_.draws
        rng = np.random.default_rng(self.seed_)
        n_chains, n_draws = next(iter(draws.values())).shape[:2]
        log_likelihood = np.empty((n_chains, n_draws, len(data["y"])))
        replicated = np.empty((n_chains, n_draws, *data["y"].shape))
        step = max(1, 2**13 // data["y"].size)
        for chain in range(n_chains):
            for start in range(0, n_draws, step):
                block = np.s_[chain, start : start + step]
                parameters = {name: values[block] for name, values in draws.items()}
                likelihood = self.program.likelihood(NUMPY, parameters, data)
                log_likelihood[block] = likelihood.log_prob(data["y"])
                replicated[block] = likelihood.sample(rng)
        return log_likelihood, replicated

    def _reported_posterior(self) -> Posterior:
        draws, labels = dict(self.posterior_.draws), self.labels_
        for name in draws.keys() & {*self._locations, *self._spreads}:
            # A scale shared by several labels has no one unit, and stays standardised.
            if draws[name].ndim - 2 >= np.ndim(labels.scale):
                shift = labels.shift if name in self._locations else 0.0
                draws[name] = shift + labels.scale * draws[name]
        return Posterior(draws, self.posterior_.diagnostics, self.posterior_.sample_stats)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted model to a file that `bp.load` opens."""
        from bpd_prob.archive import save

        check_is_fitted(self)
        save(self, path)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def _repr_html_inner(self) -> str:
        if self.__sklearn_is_fitted__():
            return self.summary()._repr_html_()
        return super()._repr_html_inner()

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}


def _seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31 - 1))


def _label_names(y: Any) -> tuple[str, ...]:
    names = y.columns if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
    return tuple(str(name) for name in names if name is not None)
