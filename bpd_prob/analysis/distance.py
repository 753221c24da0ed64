"""How far one posterior, or its predictions, lie from a reference."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_inference import summarise
from bpd_models.predictive import Predictive
from bpd_prob.estimators.base import fitted
from bpd_prob.estimators.fitted import reported


def posterior_distance(model: Any, reference: Any) -> pd.DataFrame:
    """For each parameter, `mean_shift` in the reference's posterior sds, and `sd_ratio` to them.

    The two must share their landmarks and first stage, as `reference = model.refit("nuts")` does.
    A point estimate has `sd_ratio` 0. Parameters that are held fixed are left out.
    """
    rows, other_rows = (
        fitted(each).training_data("posterior_distance").rows for each in (model, reference)
    )
    if rows.keys() != other_rows.keys() or not all(
        np.array_equal(values, other_rows[name]) for name, values in rows.items()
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
    sd = reference.std()
    return {
        "prediction_shift": float(np.sqrt(np.mean(((dist.mean() - reference.mean()) / sd) ** 2))),
        "prediction_sd_ratio": float(np.exp(np.mean(np.log(dist.std() / sd)))),
    }
