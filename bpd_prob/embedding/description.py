"""A fitted design in words, for summaries."""

import numpy as np
import pandas as pd

from bpd_inference import Posterior, summarise
from bpd_models.embedding.double_sum import DoubleSum
from bpd_prob.embedding.design import Design
from bpd_prob.labels import show


def describe_design(design: Design) -> dict[str, str]:
    """The kernel and its points."""
    features = design.landmarks
    exact = isinstance(features, DoubleSum)
    landmarks = features.samples if isinstance(features, DoubleSum) else features
    kernel, lengths = landmarks.kernel, landmarks.length_scale
    lines = {
        "kernel": kernel if isinstance(kernel, str) else f"GPyTorch {type(kernel).__name__}",
        "length scale": f"{show(lengths if np.ptp(lengths) else lengths[0])} sd of each feature",
        "landmarks": f"none: the double sum over {len(landmarks):,} samples"
        if exact
        else str(len(landmarks)),
    }
    if design.representers is not design.landmarks:
        lines["representer points"] = str(len(design.representers))
    return lines


def covariate_effects(design: Design, posterior: Posterior) -> pd.DataFrame:
    """The change in the label for one standard deviation of each covariate, or for a category."""
    names = design.covariates.names
    if not names:
        return pd.DataFrame()
    effects = design.covariate_scale * posterior.draws["weights"][:, :, -len(names) :]
    draws = {name: effects[:, :, i] for i, name in enumerate(names)}
    return summarise(Posterior(draws, posterior.diagnostics, posterior.sample_stats))


def size_contribution(design: Design, posterior: Posterior, label_std: np.ndarray) -> str:
    """What `use_bag_size=True` contributes, from a posterior in the label's units."""
    if design.covariates.log_size is None:
        return "not a covariate (use_bag_size=False)"
    _, spread = design.covariates.log_size
    if np.isinf(spread):
        return "contributes nothing: all training bags have one size"
    effect = design.covariate_scale * posterior.draws["weights"][:, :, -1].mean(axis=(0, 1))
    return (
        f"doubling it adds {show(np.log(2) * effect / spread)} to the prediction; its term varies "
        f"by {show(np.round(np.abs(effect) / label_std, 2))} sd of the labels"
    )
