"""A fitted `ModelRegressor`: its features, its predictions under any target, and its summary."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY, Array, Data, Likelihood, Parameters, Program
from bpd_models.labels import LabelUnits
from bpd_models.likelihoods.joint import Joint
from bpd_models.likelihoods.normal import CorrelatedNormal, DiagonalNormal, Normal
from bpd_models.likelihoods.reweighted import MeanMatched, Reweighted, condensed, mass_ratio
from bpd_models.likelihoods.shifted import Shifted
from bpd_models.likelihoods.vector_mixture import VectorMixture
from bpd_models.predictive import Distribution, Predictive
from bpd_models.priors import Atoms, GaussianMixture, Independent, LabelPrior
from bpd_prob.data import listing
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.estimators.own_model.features import Features
from bpd_prob.estimators.own_model.function import ModelFunction, count_draws
from bpd_prob.estimators.own_model.inspection import probe
from bpd_prob.estimators.own_model.labels import SiteEvidence, normal_parameters
from bpd_prob.summary import Section

_NORMAL = ("Normal", "MultivariateNormal")
_NOISE_ROWS = 32
# A bag of this size has no sampling variance left.
_ENDLESS = 1e15


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedFunction(FittedModel):
    """A user's `model`, whose program and parameters are in the labels' own units.

    Predictions are computed in the units of `target.labels`. `noise` is a typical predictive
    standard deviation in those. `signature` holds made-up rows, and their log density under the
    function, by which a file recognises it.
    """

    model: ModelFunction
    features: Features
    signature: tuple[Rows, np.ndarray]
    noise: Any = 0.5

    locations = ()
    spreads = ()
    most_summarised = 32

    @property
    def program(self) -> Program:
        return self.model.program

    @property
    def models_bag_sampling(self) -> bool:  # type: ignore[override]
        return self.features.is_embedding

    @property
    def learned_beforehand(self) -> str:
        learned = {
            "kernel and shrinkage": self.features.is_embedding,
            "features": self.features.transformer is not None and not self.features.is_embedding,
            "label prior": self.model.label_prior is not None,
        }
        return ", ".join(name for name, chosen in learned.items() if chosen) or "nothing"

    def program_units(self, purpose: str) -> LabelUnits:
        shape = self.model.label_shape
        return LabelUnits(np.zeros(shape), np.ones(shape), (None,) * int(np.prod(shape)), shape)

    def rows(self, X: Any, device: str) -> Rows:
        return self.features.rows(X, self.schema, device)

    def infer(self, inference: Any, device: str) -> Self:
        fit = super().infer(inference, self.model.device(device))
        in_order = {name: fit.posterior.draws[name] for name in self.model.dims}
        fit = replace(fit, posterior=replace(fit.posterior, draws=in_order))
        if self.model.label_prior is not None:
            return fit
        return replace(fit, noise=fit._typical_noise())

    def _typical_noise(self) -> np.ndarray:
        """From a few training rows, which also show whether the site's density is a whole one."""
        count = len(self.training_data("refit").index)
        at = np.linspace(0, count - 1, min(count, _NOISE_ROWS)).astype(int)
        dist = self.training_predictive("train", "refit", at)
        block = dist.likelihood(slice(None))
        for part in getattr(block, "parts", [block]):
            if isinstance(part, SiteEvidence) and part.is_flat:
                part.require_normalised()
        low, high = dist.interval(0.683)
        return np.median(high - low, axis=0) / (2 * self.target.labels.scale)

    def without_training_data(self) -> Self:
        draws = self.posterior.draws
        shared = {name: v for name, v in draws.items() if name not in self.model.row_axes}
        init = {name: v for name, v in self.init.items() if name not in self.model.row_axes}
        return replace(
            self, training=None, init=init, posterior=replace(self.posterior, draws=shared)
        )

    def check_function(self) -> None:
        """Raise a ValueError unless the function is the one that was fitted."""
        rows, expected = self.signature
        found = probe(self.model, self.data(rows))["log_prob"]
        if found.shape != expected.shape or not np.allclose(found, expected, 1e-4, equal_nan=True):
            raise ValueError("it gives other densities")

    def for_training_rows(
        self,
        function: Callable[[Likelihood, Array, int], Array],
        draws: Parameters,
        purpose: str,
        at: Any = slice(None),
    ) -> Array:
        """In one block, since the function runs a draw at a time."""
        rows = {name: values[at] for name, values in self.training_data(purpose).rows.items()}
        return function(self.program.likelihood(NUMPY, draws, self.data(rows)), rows["y"], 0)

    def mixture(
        self,
        predictor: Predictor,
        draws: Parameters,
        rows: Rows,
        index: pd.Index,
        read: Callable[[Any, Rows], Data] | None = None,
    ) -> Predictive:
        draws = {name: v for name, v in draws.items() if name not in self.model.row_axes}
        if self.model.row_axes:
            # Even a point estimate has to be averaged over the latent values of a new row.
            at = np.resize(np.arange(count_draws(draws)), self.predictive_draws)
            draws = {name: values[at] for name, values in draws.items()}
        rows = {name: values for name, values in rows.items() if name != "weight"}
        if self.model.kind in _NORMAL:
            rows = normal_parameters(self.model, draws, self.data(rows))
        units = self.target.labels
        dist = super().mixture(predictor, draws, rows, index, read)
        return replace(dist, shift=units.shift, scale=units.scale)

    def predictor(self, target: Any) -> Predictor:
        prior = self._prior(target)
        if self.model.kind == "Normal":
            return partial(self._from_normal, prior)
        if self.model.kind == "MultivariateNormal":
            if not (prior is None or isinstance(prior, GaussianMixture)):
                raise ValueError(
                    "a MultivariateNormal takes no bounds, and as its target only a "
                    "GaussianMixture, in a Shifted site: for others use Normal(...).to_event(1)"
                )
            return partial(self._from_correlated, prior)
        return partial(self._from_cells, prior)

    def _prior(self, target: Any) -> LabelPrior | None:
        """What the site's evidence is multiplied by, standardised. None is for nothing."""
        known, own = self.target, self.model.label_prior
        as_written = known.is_train(target) and known.bounds is None
        if own is not None:
            return self._standardised(own if as_written else known.proper(target))
        if known.is_train(target):
            return None if as_written else self._possible_labels()
        if self.model.label_shape:
            raise ValueError("target= for vector labels needs a site that is Shifted")
        if self.model.is_discrete:
            assert known.train is not None
            return self._standardised(mass_ratio(known.proper(target), known.train))
        return known.ratio(target, self.noise)

    def _standardised(self, prior: LabelPrior) -> LabelPrior:
        return prior.standardised(self.target.labels.shift, self.target.labels.scale)

    def _possible_labels(self) -> LabelPrior:
        """Flat within any bounds, standardised, and on the whole numbers for a discrete site."""
        parts = [part.to_binned() for part in self.target.flat().marginals]
        if self.model.is_discrete:
            whole = Atoms([], [], 1.0, lattice=np.array([0.0, 1.0]))
            parts = [replace(part, atoms=whole).to_binned(part.edges) for part in parts]
        return self._standardised(Independent(tuple(parts)) if self.model.label_shape else parts[0])

    def _from_normal(self, prior: LabelPrior | None, _: Parameters, data: Data) -> Distribution:
        units = self.target.labels
        loc = units.standardise(data["loc"].swapaxes(0, 1))
        scale = data["scale"].swapaxes(0, 1) / units.scale
        if prior is None:
            return (DiagonalNormal if self.model.label_shape else Normal)(NUMPY, loc, scale)
        if self.model.label_prior is None:
            return Reweighted(NUMPY, *condensed(loc, scale), prior)
        return Shifted(NUMPY, loc, scale, prior)

    def _from_correlated(self, prior: GaussianMixture | None, _: Parameters, data: Data) -> Any:
        units = self.target.labels
        loc = units.standardise(data["loc"].swapaxes(0, 1))
        covariance = data["covariance"].swapaxes(0, 1) / np.outer(units.scale, units.scale)
        if prior is None:
            return CorrelatedNormal(loc, covariance)
        return VectorMixture(NUMPY, loc, covariance, prior)

    def _from_cells(self, prior: LabelPrior | None, draws: Parameters, data: Data) -> Any:
        if isinstance(prior, MeanMatched):
            mean, variance = self._from_cells(None, draws, data).moments()
            return Reweighted(NUMPY, *condensed(mean, np.sqrt(variance)), prior)
        columns = []
        for d, part in enumerate((prior or self._possible_labels()).marginals):
            units = self.target.labels.column(d)
            site = self.model, draws, data, d, units.shift, units.scale
            columns.append(SiteEvidence(*site, part, is_flat=prior is None))
        return Joint(NUMPY, tuple(columns)) if self.model.label_shape else columns[0]

    def variance_parts(self, X: Any, index: pd.Index, target: Any, device: str) -> pd.DataFrame:
        """For embeddings, `bag_sampling` is the variance that endless bags would not have."""
        if not self.features.is_embedding:
            return super().variance_parts(X, index, target, device)
        rows = self.rows(X, device)
        (means, variances), (_, least) = (
            self.predictive(each, index, "train").moments_by_draw()
            for each in (rows, rows | {"size": np.full(len(index), _ENDLESS)})
        )
        total = variances.mean(axis=0)
        noise = np.minimum(least.mean(axis=0), total)
        parts = {"label_noise": noise, "weights": means.var(axis=0), "bag_sampling": total - noise}
        return self.parts_table(parts, index)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        """For embeddings, the expected label of an endless bag of one repeated sample."""
        if not self.takes_bags:
            return super().sample_function(frame, target, device)
        rows = self.features.endless_rows(frame, _ENDLESS, device)
        return self.predictive(rows, frame.index, "train").moments_by_draw()[0]

    def describe(self, target: Any) -> dict[str, Section]:
        model, prior = self.model, self.model.label_prior
        lines = {
            "function": f"{function_name(model.function)}, in {model.library}",
            "labels": model.kind if prior is None else f"{model.kind} evidence × {prior!r}",
            "features": self.features.describe(),
            **self.target.describe(target),
        }
        if model.scales:
            lines["scales, for MAP and Laplace"] = listing(model.scales)
        columns = self.schema.describe() if self.schema else {"inputs": "passed on as they are"}
        return {"Columns": columns, "Model": lines, "Priors": dict(model.priors)}


def function_name(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)
