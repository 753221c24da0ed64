"""The immutable result of a fit, which predicts, and which analysis, plots and files read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from bpd_inference import Diagnostics, Posterior, resolve_engine, summarise
from bpd_models.backend import NUMPY, Array, Data, Likelihood, Parameters, Program
from bpd_models.features.sums import in_threads
from bpd_models.joined import JoinedPredictive
from bpd_models.labels import LabelSummary, LabelUnits
from bpd_models.likelihoods.joint import Pooled
from bpd_models.predictive import Distribution, Predictive
from bpd_models.targets import Target, target_name
from bpd_prob.data import Schema
from bpd_prob.data.folds import take
from bpd_prob.estimators.training_range import BagRange, TableRange
from bpd_prob.summary import Section

Rows = dict[str, Array]
"""Named arrays with an entry for each example."""

Predictor = Callable[[Parameters, Data], Distribution]
"""The distribution of standardised labels, for each posterior draw and row. It can be pickled."""

# Pairs of a draw and a training label whose likelihood is held at once.
_BLOCK = 2**13


@dataclass(frozen=True, eq=False)
class TrainingData:
    """All that a model holds about single training examples. Model files omit it by default.

    `rows` are the program's, with the standardised labels under "y", and `index` has their ids.
    `fingerprints` are hashes by which a report recognises the examples.
    """

    index: pd.Index
    rows: Rows
    fingerprints: np.ndarray

    @property
    def is_censored(self) -> np.ndarray:
        """Marks the labels, in their shape, that lie within "limits". Their "y" only stands in."""
        y, limits = self.rows["y"], self.rows.get("limits")
        if limits is None:
            return np.zeros(y.shape, dtype=bool)
        return (limits[..., 0] < limits[..., 1]).reshape(y.shape)

    def require_exact(self, purpose: str) -> None:
        if self.is_censored.any():
            raise ValueError(
                f"{purpose} simulates whole labels, and cannot simulate how these were censored: "
                "check the model with analysis.cross_predict and its calibration"
            )


@dataclass(frozen=True)
class Problem:
    """The `data` that a program was fitted to, and the starting values `init` of its sites."""

    data: Data
    init: dict[str, Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedModel(ABC):
    """A program on standardised labels, all that it holds fixed, and its posterior.

    `constants` is the part of the program's data that has no entry for each example, and `coords`
    labels the axes of its parameters. `training_range` is None for inputs without columns.
    `notes` say what was found among the examples. The posterior has no draws until `infer` has run.
    """

    labels: LabelSummary
    target: Target
    training_range: BagRange | TableRange | None
    seed: int
    constants: dict[str, Any]
    init: dict[str, Array]
    coords: dict[str, list[Any]]
    training: TrainingData | None
    notes: dict[str, str] = field(default_factory=dict)
    posterior: Posterior = field(default_factory=lambda: Posterior({}, Diagnostics("none")))

    # Parameters that are measured in the label's units, and are reported in them.
    locations: ClassVar[tuple[str, ...]] = ("intercept",)
    spreads: ClassVar[tuple[str, ...]] = ("noise", "weight_scale", "weights")
    # Whether the program reads scores that other learners made from the labels.
    has_first_stage: ClassVar[bool] = False
    # Whether the variance that comes from a bag's finite size is told apart from label noise.
    models_bag_sampling: ClassVar[bool] = False
    # The summary lists the parameters that have up to this many numbers.
    most_summarised: ClassVar[int] = 6

    @property
    @abstractmethod
    def program(self) -> Program:
        """The generative program, which runs on `problem.data` under Pyro or NumPyro."""

    @abstractmethod
    def rows(self, X: Any, device: str) -> Rows:
        """The program's rows for new inputs, without labels."""

    @abstractmethod
    def predictor(self, target: Any) -> Predictor:
        """The likelihood under a `target=` argument."""

    @abstractmethod
    def describe(self, target: Any) -> dict[str, Section]:
        """The summary's sections on the model, its columns and its priors."""

    @property
    def schema(self) -> Schema | None:
        return self.training_range.schema if self.training_range else None

    @property
    def takes_bags(self) -> bool:
        return isinstance(self.training_range, BagRange)

    @property
    def learned_beforehand(self) -> str | None:
        """What was chosen with the labels in view and is held fixed, if the fit alone can tell."""
        return "first stage, label prior" if self.has_first_stage else None

    @property
    def covariate_schema(self) -> Schema | None:
        """The bag-level columns, if there are any."""
        known = self.training_range
        return known.covariates.schema if isinstance(known, BagRange) and known.covariates else None

    @property
    def predictive_draws(self) -> int:
        """How many posterior draws a prediction averages over."""
        return 200

    @property
    def n_draws(self) -> int:
        """The number of posterior draws, which is one for a point estimate."""
        chains, length = next(iter(self.posterior.draws.values())).shape[:2]
        return chains * length

    def data(self, rows: Rows) -> Data:
        """The program's data for some rows."""
        return self.constants | rows

    def prediction_data(self, rows: Rows) -> Data:
        """What a `predictor` reads of some rows."""
        return self.data(rows)

    def training_data(self, purpose: str) -> TrainingData:
        """The training data, or an error that names the `purpose` they were needed for."""
        if self.training is None:
            raise ValueError(
                f"{purpose} needs the training data, and this model was saved without them: save "
                "it with training_data=True (--training-data on the command line), or fit it again"
            )
        return self.training

    def without_training_data(self) -> Self:
        return replace(self, training=None)

    def problem(self, purpose: str = "problem_") -> Problem:
        return Problem(self.data(self.training_data(purpose).rows), self.init)

    def infer(self, inference: Any, device: str) -> Self:
        """The same model with the posterior that an engine finds."""
        engine, data = resolve_engine(inference), self.problem("refit").data
        posterior = engine.fit(self.program, data, seed=self.seed, device=device, init=self.init)
        return replace(self, posterior=posterior)

    def predict(self, X: Any, index: pd.Index, target: Any, device: str) -> Predictive:
        """The predictive distributions of inputs with the ids `index`."""
        return self.predict_under(X, index, device)(target)

    def predict_under(self, X: Any, index: pd.Index, device: str) -> Callable[[Any], Predictive]:
        """A function from a target to the predictive distributions, which reads the inputs once.

        A cell that the fit never saw the like of, a new level or a new blank, is averaged over
        the values that its column had in training.
        """
        known = self.training_range
        unseen, parts = known.unseen(X) if known else np.zeros(len(index), dtype=bool), []
        for at in (np.flatnonzero(~unseen), np.flatnonzero(unseen)):
            if len(at):
                some = X if len(at) == len(index) else take(X, at)
                versions = known.imputations(some) if known and unseen[at[0]] else [some]
                parts.append((at, some, [self.rows(each, device) for each in versions]))
        return partial(self.without_training_data()._predict_parts, parts, index)

    def _predict_parts(
        self, parts: list[tuple[np.ndarray, Any, list[Rows]]], index: pd.Index, target: Any
    ) -> Predictive:
        """Each part has its positions, its inputs, and the rows of each version of those."""
        dists = []
        for at, X, versions in parts:
            dist, *others = (self.predictive(rows, index[at], target) for rows in versions)
            if others:
                pooled = partial(_pool, [each.likelihood for each in (dist, *others)])
                dist = replace(dist, likelihood=pooled)
            if self.training_range is not None:
                dist = replace(dist, far=partial(_is_far, self.training_range, X, dist.far))
            dists.append(dist)
        if len(dists) == 1:
            return dists[0]
        return JoinedPredictive.of(dists, [at for at, _, _ in parts], index, self.labels.names)

    def predictive(self, rows: Rows, index: pd.Index, target: Any) -> Predictive:
        """The predictive distributions of the program's rows."""
        predictor = self.without_training_data().predictor(target)
        draws = self.posterior.thinned(self.predictive_draws)
        dist = self.mixture(predictor, draws, rows, index, type(self).prediction_data)
        ends = self.target.default_bounds(target)
        return replace(dist, default_bounds=ends, target=target_name(target))

    def mixture(
        self,
        predictor: Predictor,
        draws: Parameters,
        rows: Rows,
        index: pd.Index,
        read: Callable[[Any, Rows], Data] | None = None,
    ) -> Predictive:
        """The average of a predictor over some draws, computed a block of rows at a time.

        `read(model, rows)` gives the predictor's data, which by default are the program's.
        """
        # A predictive can be pickled and shared, so it must not hold the training data.
        data = partial(read or type(self).data, self.without_training_data())
        block = partial(_predict_block, predictor, draws, data, rows)
        return Predictive(block, index, self.labels.shift, self.labels.scale, self.labels.names)

    def training_predictive(self, target: Any, purpose: str, at: Any = slice(None)) -> Predictive:
        """The predictive distributions of the training examples at some positions."""
        training = self.training_data(purpose)
        rows = {name: values[at] for name, values in training.rows.items() if name != "y"}
        return self.predictive(rows, training.index[at], target)

    def program_units(self, purpose: str) -> LabelUnits:
        """Those of the program's labels, with its atoms. Measured labels have no marginals."""
        row = {name: values[:1] for name, values in self.training_data(purpose).rows.items()}
        likelihood = self.program.likelihood(NUMPY, self.posterior.thinned(1), self.data(row))
        atoms = tuple(each.atoms for each in getattr(likelihood, "marginals", ()))
        shift, scale = self.labels.shift, self.labels.scale
        return LabelUnits(shift, scale, atoms or (None,) * np.size(scale), np.shape(scale))

    def for_training_rows(
        self,
        function: Callable[[Likelihood, Array, int], Array],
        draws: Parameters,
        purpose: str,
        at: Any = slice(None),
    ) -> Array:
        """Results [draws, rows, ...] for the training rows `at`, a block of them at a time.

        `function` gets a block's likelihood, its standardised labels and its number.
        """
        rows = {name: values[at] for name, values in self.training_data(purpose).rows.items()}
        step = max(1, _BLOCK // (len(next(iter(draws.values()))) * rows["y"][0].size))

        def of_block(number: int) -> Array:
            some = {name: values[number * step :][:step] for name, values in rows.items()}
            likelihood = self.program.likelihood(NUMPY, draws, self.data(some))
            return function(likelihood, some["y"], number)

        return np.concatenate(in_threads(of_block, range(-(-len(rows["y"]) // step))), axis=1)

    def variance_parts(self, X: Any, index: pd.Index, target: Any, device: str) -> pd.DataFrame:
        """The predictive variance in columns by its source, with a second level for vectors."""
        means, variances = self.predict(X, index, target, device).moments_by_draw()
        parts = {"label_noise": variances.mean(axis=0), "weights": means.var(axis=0)}
        return self.parts_table(parts, index)

    def parts_table(self, parts: dict[str, np.ndarray], index: pd.Index) -> pd.DataFrame:
        """Named arrays [n] or [n, D] as the columns of `variance_parts`."""
        if np.ndim(self.labels.scale) == 0:
            return pd.DataFrame(parts, index)
        names = self.labels.names or None
        return pd.concat({k: pd.DataFrame(v, index, names) for k, v in parts.items()}, axis=1)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        """Draws [draws, rows, ...] of the learned function of one sample, in the label's units.

        For a table model that is the predictive mean of a row.
        """
        return self.predict(frame, frame.index, target, device).moments_by_draw()[0]

    def reported_posterior(self) -> Posterior:
        """The posterior, with the parameters that have the label's units converted to them."""
        draws, labels = dict(self.posterior.draws), self.labels
        for name in draws.keys() & {*self.locations, *self.spreads}:
            # A scale shared by several labels has no one unit, and stays standardised.
            if draws[name].ndim - 2 >= np.ndim(labels.scale):
                shift = labels.shift if name in self.locations else 0.0
                draws[name] = shift + labels.scale * draws[name]
        return replace(self.posterior, draws=draws)

    def summary(self, target: Any) -> dict[str, Section]:
        posterior = self.reported_posterior()
        short = [
            n
            for n in reported(posterior.draws)
            if posterior.draws[n][0, 0].size <= self.most_summarised
        ]
        return {
            "Data": {"examples": f"{self.labels.count:,}", **self.labels.describe(), **self.notes},
            **self.describe(target),
            "Parameters": summarise(posterior, short, 0.9),
            "Inference": {**posterior.diagnostics.describe(), "seed": str(self.seed)},
        }


def reported(names: Iterable[str]) -> list[str]:
    """Without the raw sites, which are an engine's coordinates for parameters that are listed."""
    return [name for name in names if "_raw" not in name]


def _predict_block(
    predictor: Predictor, draws: Parameters, data: Callable[[Rows], Data], rows: Rows, block: slice
) -> Distribution:
    return predictor(draws, data({name: values[block] for name, values in rows.items()}))


def _pool(likelihoods: list[Callable[[slice], Distribution]], block: slice) -> Pooled:
    return Pooled(tuple(likelihood(block) for likelihood in likelihoods))


def _is_far(inputs: BagRange | TableRange, X: Any, also: Callable[[], Array] | None) -> Array:
    return inputs.far(X) | (also() if also else False)
