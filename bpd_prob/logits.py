"""Test-time adjustment of a classifier's logits (Eq. 2.6, Table 5)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bpd_models.likelihoods.soft_bins import cell_cuts, cell_masses
from bpd_models.priors import Binned, Categorical, LabelPrior, is_tensor, to_numpy
from bpd_models.targets import Target


def adjust_logits(logits: Any, prior: Any, tau: float = 1.0, *, target: Any = "balanced") -> Any:
    """logits − τ log prior + log target: a classifier's logits under other class shares.

    `logits` is an array, DataFrame or tensor, [K], [B, K] or [B, K, H, W], and the result is of the
    same kind. `prior` and `target` are `Categorical`s or the classes' counts. τ is 1 for a
    calibrated classifier, and otherwise tuned on validation data. After training with
    `BalancedSoftmaxLoss` the logits are balanced already: pass `tau=0` and a `target`.

    For a classifier of binned labels, `prior` is a `Binned` and the classes are its bins. `target`
    is then "balanced", "train" or a label prior.

    >>> adjust_logits(np.log([0.9, 0.1]), [90, 10]).round(6) + 0.0
    array([0., 0.])
    """
    if isinstance(prior, Binned):
        prior, target = _on_cells(prior, target, np.shape(logits))
    offsets = -tau * class_log_prior(prior)
    if not isinstance(target, str):
        with np.errstate(divide="ignore"):
            wanted = np.log(_probabilities(target))
        if len(wanted) != len(offsets):
            raise ValueError(f"target has {len(wanted)} classes, but prior has {len(offsets)}")
        offsets = offsets + wanted
    elif target != "balanced":
        raise ValueError(f"target must be 'balanced', a Categorical or counts, not {target!r}")
    logits = np.asarray(logits) if isinstance(logits, Sequence) else logits
    shape = tuple(logits.shape)
    if (shape[1:2] or shape) != offsets.shape:
        raise ValueError(
            f"the prior has {len(offsets)} classes, but the logits have shape {shape}: "
            "the classes belong on axis 1"
        )
    offsets = offsets.reshape(-1, *[1] * (len(shape) - 2))
    if is_tensor(logits):
        # Multiplying by a Python number turns integers, and only integers, into floats.
        logits = logits * 1.0
        return logits + logits.new_tensor(offsets)
    return logits + offsets.astype(np.result_type(np.asarray(logits), 1.0))


def _on_cells(prior: Binned, target: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The masses of the training prior and of the target, in each of the prior's bins."""
    cuts = cell_cuts(prior)
    # A fitted prior also has cells in its tails, and a network may have a logit for each.
    if (shape[1:2] or shape) == prior.mass.shape != (len(cuts) + 1,):
        cuts = prior.edges[1:-1]
    return cell_masses(prior, cuts), cell_masses(Target.of(prior).resolve(target), cuts)


def class_log_prior(prior: Any) -> np.ndarray:
    """log p_train [K], from a `Categorical` or the classes' counts."""
    probs = _probabilities(prior)
    if not probs.all():
        raise ValueError(
            f"class {probs.argmin()} has probability 0, which no logit can make up for: use "
            "bp.priors.Categorical.fit(y, n_classes=...), which keeps unseen classes possible"
        )
    return np.log(probs)


def _probabilities(prior: Any) -> np.ndarray:
    if isinstance(prior, LabelPrior):
        raise TypeError(
            f"classes need a Categorical prior, not a {type(prior).__name__}: "
            "pass bp.priors.Categorical.fit(y)"
        )
    return (prior if isinstance(prior, Categorical) else Categorical(to_numpy(prior))).probs
