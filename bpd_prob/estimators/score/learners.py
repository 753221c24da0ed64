"""How a user's own learner is seeded, fitted with weights, and asked for predictions."""

from typing import Any

import numpy as np

from bpd_prob.data.folds import take

_MOST_COPIES = 20


def seeded(estimator: Any, seed: int) -> Any:
    """An unfitted copy in which every `random_state` that was None is `seed`."""
    from sklearn.base import clone

    copy = clone(estimator)
    unseeded = [
        name
        for name, value in copy.get_params().items()
        if name.split("__")[-1] == "random_state" and value is None
    ]
    return copy.set_params(**dict.fromkeys(unseeded, seed))


def fit_copy(estimator: Any, X: Any, y: np.ndarray, weights: np.ndarray) -> Any:
    """A copy of a user's estimator, fitted with weights.

    A heavy row is repeated, and its weight shared among the copies. Weights alone cannot give
    a few rare labels a leaf of their own, since trees count rows, and some learners take none.
    """
    from sklearn import clone, config_context

    if np.ptp(weights) == 0:
        return clone(estimator).fit(X, y)
    # Single precision drops the rounding by which the label's units differ.
    weights = (weights / weights.mean()).astype(np.float32).astype(float)
    copies = np.clip(np.round(weights), 1, _MOST_COPIES).astype(int)
    # Round by round, so that the copies of a row are not neighbours.
    order = np.concatenate([np.flatnonzero(copies > k) for k in range(copies.max())])
    keyword = _weight_keyword(estimator)
    options = {keyword: (weights / copies)[order]} if keyword else {}
    # Under metadata routing a Pipeline would hand the weights only to steps that had asked.
    with config_context(enable_metadata_routing=False):
        return clone(estimator).fit(take(X, order), y[order], **options)


def _weight_keyword(estimator: Any) -> str | None:
    from sklearn.utils.validation import has_fit_parameter

    if steps := getattr(estimator, "steps", None):
        inner = _weight_keyword(steps[-1][1])
        return inner and f"{steps[-1][0]}__{inner}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def predictions(model: Any, X: Any) -> np.ndarray:
    """A learner's or a torch module's predictions [n, D], checked. None passes X through."""
    if hasattr(model, "forward"):
        values = _forward(model, X)
    else:
        values = np.asarray(X if model is None else model.predict(X), dtype=float)
    name = "X" if model is None else type(model).__name__
    if values.ndim > 2:
        raise ValueError(f"{name} gives shape {values.shape}, but one row of numbers is needed")
    if (wrong := ~np.isfinite(values).reshape(len(values), -1).all(axis=1)).any():
        raise ValueError(
            f"{name} predicted NaN or infinity for {wrong.sum()} of {len(values)} rows: check "
            "those rows' features, or wrap another estimator"
        )
    return values.reshape(len(values), -1)


def _forward(module: Any, X: Any) -> np.ndarray:
    import torch

    inputs, like = torch.tensor(np.asarray(X)), next(module.parameters(), torch.empty(0))
    inputs = inputs.to(like) if inputs.is_floating_point() else inputs.to(like.device)
    with torch.no_grad():
        return torch.cat([module(batch) for batch in inputs.split(256)]).double().cpu().numpy()
