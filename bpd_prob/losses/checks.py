"""Warnings for two mistakes that would otherwise train a poor model without a sign.

Both watch only the first calls, and then cost nothing.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bpd_prob.losses.state import typical_spread


class LossWarning(UserWarning):
    """A loss is probably set up wrongly."""


def has_values(pred: Tensor) -> bool:
    """Whether a call is on real data, and not on the meta device, in `torch.func` or in export."""
    if torch.compiler.is_compiling():
        return not torch.compiler.is_exporting()
    return not (pred.is_meta or torch._C._are_functorch_transforms_active())


class OptimiserCheck:
    """Warns when the network is being trained and the noise parameter is not.

    Steps are counted by the in-place updates of one of the network's weights, so gradient
    accumulation raises no false alarm.
    """

    _STEPS, _CALLS = 3, 256

    def __init__(self) -> None:
        self.done = False
        self._steps = self._calls = 0
        self._first: Tensor | None = None
        self._weight: Tensor | None = None
        self._versions = (0, 0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy of a loss starts afresh, and must not drag a weight of the network along.
        return type(self), ()

    def observe(self, pred: Tensor, log_noise: Tensor) -> None:
        if not (pred.requires_grad and log_noise.requires_grad):
            return
        if self._first is None:
            self._first, self._weight = log_noise.detach().clone(), _some_weight(pred)
        versions = (log_noise._version, 0 if self._weight is None else self._weight._version)
        if self._calls:
            self.done = versions[0] != self._versions[0]
            self._steps += versions[1] != self._versions[1]
        self._calls, self._versions = self._calls + 1, versions
        # Some updates leave no trace on the weight, so many backward passes count too.
        overdue = self._calls >= self._CALLS and log_noise.grad is not None
        if not self.done and (self._steps >= self._STEPS or overdue):
            self.done = True
            if torch.equal(self._first.to(log_noise), log_noise):
                warnings.warn(
                    "the noise is learnable, but no optimiser is updating it: pass "
                    "[*model.parameters(), *loss.parameters()] to the optimiser, or construct the "
                    "loss with learn_noise=False",
                    LossWarning,
                    stacklevel=2,
                )
        if self.done:
            self._weight = None


def _some_weight(pred: Tensor) -> Tensor | None:
    nodes: list[Any] = [pred.grad_fn]
    seen = set()
    for node in nodes:
        if hasattr(node, "variable") and isinstance(node.variable, torch.nn.Parameter):
            return node.variable
        if node is not None and node not in seen:
            seen.add(node)
            nodes.extend(parent for parent, _ in node.next_functions)
    return pred if pred.is_leaf else None


class ScaleCheck:
    """Warns when the first targets cannot be draws from the prior, as when one was normalised."""

    _LABELS, _CALLS = 64, 16

    def __init__(self) -> None:
        self.done = False
        self._batches: list[np.ndarray] = []

    def observe(self, target: Tensor, prior: Any) -> None:
        """`target` is [n, D]. Without a prior, it is only checked for missing values."""
        if not torch.isfinite(target).all():
            raise ValueError(
                "target holds NaN or infinite labels: pass mask=, true where the label is valid"
            )
        self._batches.append(target[:: len(target) // 1024 + 1].numpy(force=True).astype(float))
        labels = np.concatenate(self._batches)
        if prior is not None and _is_off_scale(labels, prior):
            self.done = True
            warnings.warn(
                f"the targets (mean {_show(labels.mean(axis=0))}, sd {_show(labels.std(axis=0))}) "
                f"are far off the prior's scale (mean {_show(prior.mean)}, sd {_show(prior.std)}): "
                "fit the prior to the labels as the loss receives them, after any normalisation",
                LossWarning,
                stacklevel=2,
            )
        if self.done or len(labels) >= self._LABELS or len(self._batches) >= self._CALLS:
            self.done, self._batches = True, []


def _is_off_scale(labels: np.ndarray, prior: Any) -> bool:
    # By Chebyshev's inequality, at most 1/16 of any prior's mass lies beyond 4 sd.
    distance = np.median(np.abs(labels - prior.mean), axis=0) / prior.std
    far = distance > (4 if len(labels) >= 8 else 30)
    # Equal labels are a spike of the prior; close but distinct ones are in smaller units.
    varied = len(np.unique(labels, axis=0)) >= 16
    spread = labels.std(axis=0) / typical_spread(prior) if varied else np.inf
    narrow = (spread < 0.01) | ((spread < 0.15) & (distance > 1))
    return bool(np.mean(far | narrow) >= 0.5)


def _show(values: Any) -> str:
    return np.array2string(np.squeeze(values), threshold=4, formatter={"all": "{:.3g}".format})
