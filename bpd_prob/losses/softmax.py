"""Balanced softmax: Bayesian-PD for class labels (Eq. 2.6, Table 5)."""

from typing import Any

import torch
from torch import Tensor, nn

from bpd_prob.logits import class_log_prior
from bpd_prob.losses.layout import Reduction, check_reduction, working_dtype
from bpd_prob.losses.state import PreciseModule


class BalancedSoftmaxLoss(PreciseModule):
    """Cross-entropy of logits + τ log prior, so that the logits alone are the balanced ones.

    `prior` is a `Categorical`, or the classes' counts. Logits are [B, K] or per-pixel
    [B, K, H, W]; targets are class indices [B] or [B, H, W], or probabilities shaped like the
    logits. Labels equal to `ignore_index`, or false in `mask`, are left out.

    >>> loss = BalancedSoftmaxLoss([90, 10])
    >>> round(loss(torch.zeros(1, 2), torch.tensor([1])).item(), 4)  # −log 0.1
    2.3026
    """

    log_prior: Tensor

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
        self.register_buffer("log_prior", torch.tensor(class_log_prior(prior)))

    def forward(self, pred: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        n_classes, labels = len(self.log_prior), (*pred.shape[:1], *pred.shape[2:])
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
        offsets = self.log_prior.to(working_dtype(pred, target)).view(-1, *[1] * (pred.ndim - 2))
        logits = torch.add(pred, offsets, alpha=self.tau)
        if soft and mask is None:
            return nn.functional.cross_entropy(logits, target, reduction=self.reduction)
        if soft:
            target = torch.where(mask.unsqueeze(1), target, 0.0)  # type: ignore[union-attr]
        else:
            target = target.long() if mask is None else target.long().where(mask, self.ignore_index)
        return self._reduced(logits, target, mask)

    def _reduced(self, logits: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
        """Unlike torch's, the mean over no valid label is 0 and not NaN."""
        soft = target.is_floating_point()
        reduction = "none" if self.reduction == "none" else "sum"
        ignored = -100 if soft else self.ignore_index
        loss = nn.functional.cross_entropy(
            logits, target, ignore_index=ignored, reduction=reduction
        )
        if self.reduction != "mean":
            return loss
        valid = mask if soft and mask is not None else target != self.ignore_index
        return loss / valid.sum().clamp(min=1)
