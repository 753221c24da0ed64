"""What every estimator shares: the story of a fit, and all that follows from a posterior."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from bpd_inference import Posterior, resolve_engine, summarise, to_datatree
from bpd_models.backend import NUMPY, Array, Data, Likelihood, Parameters, Program, torch_device
from bpd_models.predictive import Distribution, Predictive
from bpd_prob.data import Schema, fingerprints
from bpd_prob.estimators.territory import BagTerritory, TableTerritory
from bpd_prob.labels import LabelSummary
from bpd_prob.summary import Section, Summary

Predictor = Callable[[Parameters, Data], Distribution]

# Pairs of a draw and a training label whose likelihood is held at once.
_BLOCK = 2**12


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
    attributes: `labels_`, `problem_`, `posterior_`, `index_` (the training ids), `seed_`,
    `fingerprints_`, and `territory_`, which knows the training inputs' columns and extent.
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
    def _survey(self, X: Any) -> BagTerritory | TableTerritory | None:
        """Describe the accepted inputs, unless they are of a kind that has no columns."""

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

    @property
    def schema_(self) -> Schema | None:
        """The fitted columns, which the readers take as `schema=` to read new data alike."""
        return self.territory_.schema if self.territory_ else None

    def _fingerprints(self, X: Any, y: Array) -> np.ndarray:
        """A hash of each example, by which a report recognises training data."""
        return fingerprints(X, y, self.schema_ if hasattr(X, "shape") else None)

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
        fresh.seed_ = as_seed(self.random_state)
        fresh.labels_ = LabelSummary.fit(labels, _label_names(y))
        fresh.territory_ = fresh._survey(X)
        fresh.fingerprints_ = fresh._fingerprints(X, labels)
        fresh.problem_ = fresh._prepare(X, labels)
        fresh.posterior_ = fresh._infer()
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self.__dict__.update(vars(fresh))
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
        # A predictive computes on demand, and must not follow a later fit of this estimator.
        model = copy.copy(self)
        dist = model._predictive(model._rows(X), index, self.target if target is None else target)
        if not (territory := self.territory_):
            return dist
        return replace(dist, far=cache(lambda: territory.far(X) | (dist.far or bool)()))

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
        named = reported(posterior.draws)
        short = [name for name in named if posterior.draws[name][0, 0].size <= 6]
        sections: dict[str, Section] = {
            "Data": {"examples": f"{self.labels_.count:,}", **self.labels_.describe()},
            **self._describe(),
            "Parameters": summarise(posterior, short, 0.9),
            "Inference": {**diagnostics.describe(), "seed": str(self.seed_)},
        }
        return Summary(type(self).__name__, sections)

    def to_arviz(self, draws: int | None = None) -> Any:
        """An xarray DataTree in the label's units, for ArviZ's plots, diagnostics and LOO.

        `log_likelihood` and `posterior_predictive` are those of the training rows, under the
        training prior. Each holds a number for every draw and row: `draws` limits the draws.
        """
        check_is_fitted(self)
        model = copy.copy(self)
        model.posterior_ = self.posterior_ if draws is None else _thinned(self.posterior_, draws)
        labels, y, rng = self.labels_, self.problem_.rows["y"], np.random.default_rng(self.seed_)
        shape = next(iter(model.posterior_.draws.values())).shape[:2]
        pooled = model.posterior_.thinned(shape[0] * shape[1])
        blocks = [(each.log_prob(y), each.sample(rng)) for each in self._likelihoods(pooled)]
        log_likelihood, replicated = map(np.concatenate, zip(*blocks, strict=True))
        return to_datatree(
            model._reported_posterior(),
            self.program.dims,
            coords={**self.problem_.coords, "row": self.index_.to_flat_index().rename(None)},
            observed=labels.shift + labels.scale * y,
            log_likelihood=log_likelihood.reshape(*shape, -1) - np.sum(np.log(labels.scale)),
            posterior_predictive=labels.shift + labels.scale * replicated.reshape(shape + y.shape),
        )

    def _likelihoods(self, draws: Parameters, at: Any = slice(None)) -> Iterator[Likelihood]:
        """The likelihood of the training rows `at`, for one block of `draws` after another."""
        rows = {name: values[at] for name, values in self.problem_.rows.items()}
        step = max(1, _BLOCK // rows["y"].size)
        for start in range(0, len(next(iter(draws.values()))), step):
            block = {name: values[start : start + step] for name, values in draws.items()}
            yield self.program.likelihood(NUMPY, block, self.problem_.constants | rows)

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


def reported(names: Iterable[str]) -> list[str]:
    """Without the raw sites, which are an engine's coordinates for parameters that are listed."""
    return [name for name in names if "_raw" not in name]


def _thinned(posterior: Posterior, draws: int) -> Posterior:
    """About `draws` in all, still in chains. Only Markov chains gain from spacing them out."""
    if draws < 1:
        raise ValueError(f"draws must be at least 1, not {draws}")
    chains, length = next(iter(posterior.draws.values())).shape[:2]
    kept = np.arange(min(-(-draws // chains), length))
    kept = kept * length // len(kept) if posterior.sample_stats else kept
    return replace(
        posterior,
        draws={name: values[:, kept] for name, values in posterior.draws.items()},
        sample_stats={name: values[:, kept] for name, values in posterior.sample_stats.items()},
    )


def as_seed(random_state: Any) -> int:
    """An integer from any form of `random_state=`."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31 - 1))


def _label_names(y: Any) -> tuple[str, ...]:
    names = y.columns if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
    return tuple(str(name) for name in names if name is not None)
