"""How much the priors on the parameters matter, found by refitting with each one rescaled."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bpd_inference import Engine, Posterior, resolve_engine
from bpd_models.backend import Backend, Data, Parameters, Program
from bpd_models.predictive import Predictive
from bpd_prob.analysis.distance import posterior_distance, prediction_distance
from bpd_prob.analysis.findings import Findings
from bpd_prob.estimators.base import fitted

_MOST_ROWS = 200
# In predictive and in posterior standard deviations.
_PREDICTION_SHIFT, _PREDICTION_RATIO, _PARAMETER_SHIFT = 0.1, 1.05, 0.5


@dataclass(frozen=True)
class _Rescaling:
    """Runs `engine` with the prior of one `site` made `width` times as wide, noting all sites."""

    name: ClassVar[str] = "rescaling"

    engine: Engine
    site: str | None = None
    width: float = 1.0
    sites: dict[str, None] = field(default_factory=dict)

    def fit(self, program: Program, data: Data, **options: Any) -> Posterior:
        def prior(backend: Backend, data: Data) -> Parameters:
            def sample(name: str, distribution: Any) -> Any:
                self.sites[name] = None
                chosen = name == self.site
                return backend.sample(
                    name, _widened(distribution, self.width) if chosen else distribution
                )

            return program.prior(replace(backend, sample=sample), data)

        return self.engine.fit(replace(program, prior=prior), data, **options)


def prior_sensitivity(model: Any, *, factor: float = 2.0, inference: Any = "laplace") -> Findings:
    """Refit with each prior in turn `factor` times narrower and wider, and see what moves.

    All refits use `inference` and one seed, and are measured against such a refit with the priors
    unchanged. `prediction_shift` is the root mean square move of the predictions for training
    inputs, in predictive sds. `parameter_shift` is the largest move of a posterior mean, in
    posterior sds, and `parameter` names it. For the label prior, use `predict_dist(target=)`.
    """
    fitted(model).training_data("prior_sensitivity")
    if not 1 < factor < np.inf:
        raise ValueError(f"factor must be a number above 1, such as 2, not {factor}")
    unchanged = _Rescaling(resolve_engine(inference))
    reference = model.refit(unchanged)
    expected, rows = _predictions(reference), {}
    for site in unchanged.sites:
        for width in (1 / factor, factor):
            other = model.refit(_Rescaling(unchanged.engine, site, width))
            shifts = posterior_distance(other, reference)["mean_shift"].abs()
            rows[site.replace("_raw", ""), width] = {
                **prediction_distance(_predictions(other), expected),
                "parameter_shift": shifts.max(),
                "parameter": shifts.idxmax(),
            }
    table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["prior", "width"]))
    notes = [f"Each row is a refit by {unchanged.engine.name}.", _verdict(table, factor)]
    return Findings.of(table.sort_index(), notes, verdict=notes[-1])


def _widened(distribution: Any, width: float) -> Any:
    """A Pyro or NumPyro distribution with its scale multiplied, or its concentration divided."""
    kind = type(distribution)
    if kind.__name__ == "Independent":
        inner = _widened(distribution.base_dist, width)
        return inner.to_event(distribution.reinterpreted_batch_ndims)
    if kind.__name__ == "Beta":
        return kind(distribution.concentration1 / width, distribution.concentration0 / width)
    if kind.__name__ == "HalfNormal":
        return kind(distribution.scale * width)
    return kind(distribution.loc, distribution.scale * width)


def _predictions(model: Any) -> Predictive:
    count = len(model.fitted_.training.index)
    at = np.random.default_rng(0).permutation(count)[:_MOST_ROWS]
    return model.fitted_.training_predictive(model.target, "prior_sensitivity", at)


def _verdict(table: pd.DataFrame, factor: float) -> str:
    def priors(moved: pd.Series) -> str:
        return ", ".join(table.index[moved].unique(level="prior"))

    respread = np.abs(np.log(table["prediction_sd_ratio"])) > np.log(_PREDICTION_RATIO)
    predictions = priors((table["prediction_shift"] > _PREDICTION_SHIFT) | respread)
    parameters = priors(table["parameter_shift"] > _PARAMETER_SHIFT)
    return " ".join(
        f"The {what} depend on the prior of {names}."
        if names
        else f"The {what} hardly move when any prior is {factor:g} times wider or narrower."
        for what, names in (("predictions", predictions), ("parameters", parameters))
    )
