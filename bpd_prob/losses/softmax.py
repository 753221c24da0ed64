"""Balanced softmax: Bayesian-PD for class labels (Eq. 2.6, Table 5)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bpd_prob.logits import class_log_prior
from bpd_prob.losses.layout import Reduction, check_reduction, reduce, working_dtype
from bpd_prob.losses.state import Arrays, Constants, HostModule


class BalancedSoftmaxLoss(HostModule):
    """Cross-entropy of logits + τ log prior, so that the logits alone are the balanced ones.

    `prior` is a `Categorical`, or the classes' counts. Logits are [B, K] or per-pixel
    [B, K, H, W]; targets are class indices [B] or [B, H, W], or probabilities shaped like the
    logits. Labels equal to `ignore_index`, or false in `mask`, are left out.

    >>> loss = BalancedSoftmaxLoss([90, 10])
    >>> round(loss(torch.zeros(1, 2), torch.tensor([1])).item(), 4)  # −log 0.1
    2.3026
    """

    def __init__(
        self,
        prior: Any,
        *,
        tau: float = 1.0,
        reduction: Reduction = "mean",
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        self.tau, self.reduction, self.ignore_index = tau, check_reduction(reduction), ignore_index
        self._log_prior = Constants(class_log_prior(prior))

    def forward(self, pred: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        n_classes, labels = len(self._log_prior.tensors), (*pred.shape[:1], *pred.shape[2:])
        if pred.ndim < 2 or pred.shape[1] != n_classes:
            raise ValueError(
                f"the prior has {n_classes} classes, but the logits have shape "
                f"{list(pred.shape)}: the classes belong on axis 1"
            )
        soft = target.is_floating_point()
        if target.shape != (pred.shape if soft else labels):
            raise ValueError(
                f"logits {list(pred.shape)} need integer classes {list(labels)} or probabilities "
                f"{list(pred.shape)}, not {target.dtype} {list(target.shape)}"
            )
        if mask is not None and (mask.shape != labels or mask.dtype != torch.bool):
            raise ValueError(
                f"mask must be boolean {list(labels)}, not {mask.dtype} {list(mask.shape)}"
            )
        offsets = self._log_prior.on(pred.device, working_dtype(pred, target))
        if pred.ndim > 2:
            offsets = offsets.view(-1, *[1] * (pred.ndim - 2))
        logits, target = torch.add(pred, offsets, alpha=self.tau), target if soft else target.long()
        # torch accepts only its default ignore_index beside probabilities.
        ignored = -100 if soft else self.ignore_index
        if mask is None:
            return cross_entropy(logits, target, ignore_index=ignored, reduction=self.reduction)
        if soft:
            target = target.where(mask.unsqueeze(1), 0.0)
        else:
            target, mask = target.where(mask, ignored), mask & (target != ignored)
        losses = cross_entropy(logits, target, ignore_index=ignored, reduction="none")
        return losses if self.reduction == "none" else reduce(losses[mask], self.reduction)

    def _arrays(self) -> Arrays:
        return {"log_prior": self._log_prior.host}

    def _restore(self, arrays: Arrays) -> None:
        self._log_prior = Constants(arrays.get("log_prior", self._log_prior.host))
