"""How far a posterior and its predictions move under another engine, or under other priors."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bpd_inference import Engine, Posterior, resolve_engine, summarise
from bpd_models.backend import Backend, Data, Parameters, Program
from bpd_models.distributions.evidence import LOCATION_SCALE, kind_of, unwrapped
from bpd_models.predictive import Predictive
from bpd_prob.estimators.base import fitted
from bpd_prob.estimators.fitted import reported
from bpd_prob.summary import Findings

_MOST_ROWS = 200
# As a share of the typical predictive standard deviation.
_LEAST_SD = 0.1
# In predictive and in posterior standard deviations.
_PREDICTION_SHIFT, _PREDICTION_RATIO, _PARAMETER_SHIFT = 0.1, 1.05, 0.5
# The power of the width that multiplies each parameter of a distribution.
_POWERS: dict[str, dict[str, int]] = {
    **{kind: {"loc": 0, "scale": 1} for kind in (*LOCATION_SCALE, "LogNormal")},
    **{kind: {"scale": 1} for kind in ("HalfNormal", "HalfCauchy")},
    "StudentT": {"df": 0, "loc": 0, "scale": 1},
    "Exponential": {"rate": -1},
    "Gamma": {"concentration": -1, "rate": -1},
    "Beta": {"concentration1": -1, "concentration0": -1},
}


def posterior_distance(model: Any, reference: Any) -> pd.DataFrame:
    """For each parameter, `mean_shift` in the reference's posterior sds, and `sd_ratio` to them.

    The two must share their landmarks and first stage, as `reference = model.refit("nuts")` does.
    A point estimate has `sd_ratio` 0. Parameters that are held fixed are left out.
    """
    rows, other_rows = (
        fitted(each).training_data("posterior_distance").rows for each in (model, reference)
    )
    if rows.keys() != other_rows.keys() or not all(
        np.array_equal(values, other_rows[name], equal_nan=True) for name, values in rows.items()
    ):
        raise ValueError(
            "the two models' parameters mean different things, because their data or landmarks "
            "differ: make one from the other, as in model.refit('nuts')"
        )
    names = reported(reference.posterior_.draws)
    ours, theirs = (summarise(each.posterior_, names) for each in (model, reference))
    if "sd" not in theirs:
        raise ValueError("the reference is a point estimate: use one such as model.refit('nuts')")
    sd = theirs["sd"].where(theirs["sd"] > 0)
    shift, ratio = (ours["mean"] - theirs["mean"]) / sd, ours.get("sd", 0.0) / sd
    return pd.DataFrame({"mean_shift": shift, "sd_ratio": ratio}).dropna().rename_axis("parameter")


def prediction_distance(dist: Predictive, reference: Predictive) -> dict[str, float]:
    """The root mean square shift of the means in the reference's sds, and the mean sd ratio."""
    # A yes/no label can be predicted with certainty. Such a row must not decide the result.
    floor = _LEAST_SD * np.sqrt(np.mean(reference.std() ** 2, axis=0))
    own, sd = (np.maximum(each.std(), floor) for each in (dist, reference))
    return {
        "prediction_shift": float(np.sqrt(np.mean(((dist.mean() - reference.mean()) / sd) ** 2))),
        "prediction_sd_ratio": float(np.exp(np.mean(np.log(own / sd)))),
    }


@dataclass(frozen=True)
class _RescaledPriorEngine:
    """Runs `engine` with the prior of one `site` made `width` times as wide.

    It notes the `sites` whose priors have a width, and the `others`.
    """

    name: ClassVar[str] = "rescaling"

    engine: Engine
    site: str | None = None
    width: float = 1.0
    sites: dict[str, None] = field(default_factory=dict)
    others: dict[str, None] = field(default_factory=dict)

    def check_device(self, device: str) -> None:
        self.engine.check_device(device)

    def fit(self, program: Program, data: Data, **options: Any) -> Posterior:
        def prior(backend: Backend, data: Data) -> Parameters:
            def visit(site: dict[str, Any]) -> None:
                if site["type"] != "sample" or site["is_observed"]:
                    return
                if (widened := _widened(site["fn"], self.width)) is not None:
                    self.sites[site["name"]] = None
                    site["fn"] = widened if site["name"] == self.site else site["fn"]
                elif kind_of(site["fn"]) != "_Subsample":
                    self.others[site["name"]] = None

            with backend.intercept(visit):
                return program.prior(backend, data)

        # A program's own quadratic has the original prior built in.
        return self.engine.fit(replace(program, prior=prior, quadratic=None), data, **options)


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
    unchanged = _RescaledPriorEngine(resolve_engine(inference))
    reference = model.refit(unchanged)
    if not unchanged.sites:
        raise ValueError(
            f"no prior of the model has a width to vary: those are {', '.join(_POWERS)}"
        )
    expected, rows = _predictions(reference), {}
    for site in unchanged.sites:
        for width in (1 / factor, factor):
            other = model.refit(_RescaledPriorEngine(unchanged.engine, site, width))
            shifts = posterior_distance(other, reference)["mean_shift"].abs()
            rows[site.replace("_raw", ""), width] = {
                **prediction_distance(_predictions(other), expected),
                "parameter_shift": shifts.max(),
                "parameter": shifts.idxmax(),
            }
    table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["prior", "width"]))
    notes = [f"Each row is a refit by {unchanged.engine.name}.", _verdict(table, factor)]
    if fixed := unchanged.others:
        notes.insert(
            1, f"The prior of {', '.join(fixed)} has no width to vary, and was left alone."
        )
    return Findings.of(table.sort_index(), notes, verdict=notes[-1])


def _widened(distribution: Any, width: float) -> Any:
    """With its scale multiplied or its concentration divided. None if it has neither."""
    inner = unwrapped(distribution)
    if (powers := _POWERS.get(kind_of(inner))) is None:
        return None
    changed = type(inner)(**{name: getattr(inner, name) * width**p for name, p in powers.items()})
    extra = len(distribution.event_shape) - len(inner.event_shape)
    return changed.expand(tuple(distribution.shape())).to_event(extra)


def _predictions(model: Any) -> Predictive:
    fit, purpose = fitted(model), "prior_sensitivity"
    at = np.random.default_rng(0).permutation(len(fit.training_data(purpose).index))[:_MOST_ROWS]
    return fit.training_predictive(model.target, purpose, at)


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
