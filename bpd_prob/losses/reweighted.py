"""The baseline that Bayesian-PD is compared with: errors weighted by the rarity of their label."""

from typing import Literal

import torch
from torch import Tensor

from bpd_models.priors import LabelPrior
from bpd_prob.losses.layout import Layout, Reduction, check_reduction, reduce, working_dtype
from bpd_prob.losses.state import PreciseModule
from bpd_prob.reweighting import MAX_RATIO, cell_weights


class ReweightedLoss(PreciseModule):
    """w(target) · (pred − target)², or the absolute error with `error="absolute"`.

    w is prior(target)^−power, as in `bpd_prob.reweighting.label_weights`, and averages one under
    the prior. Labels are scalar, in the shapes and with the `mask` that `GAILoss` takes.

    >>> from bpd_models.priors import Binned
    >>> loss = ReweightedLoss(Binned([0, 1, 2], torch.tensor([3.0, 1.0]).log()), reduction="none")
    >>> loss(torch.tensor([1.5, 2.5]), torch.tensor([0.5, 1.5]))
    tensor([0.6667, 2.0000])
    """

    cuts: Tensor
    weights: Tensor

    def __init__(
        self,
        prior: LabelPrior,
        *,
        power: float = 1.0,
        max_ratio: float = MAX_RATIO,
        error: Literal["squared", "absolute"] = "squared",
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__()
        if error not in ("squared", "absolute"):
            raise ValueError(f"error must be 'squared' or 'absolute', not {error!r}")
        self.error, self.reduction = error, check_reduction(reduction)
        cuts, weights = cell_weights(prior, power, max_ratio)
        self.register_buffer("cuts", torch.tensor(cuts))
        self.register_buffer("weights", torch.tensor(weights))

    def forward(self, pred: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        layout, dtype = Layout.of(pred, target, mask, 1), working_dtype(pred, target)
        pred, target = (layout.rows(values).reshape(-1).to(dtype) for values in (pred, target))
        weights = self.weights.to(dtype)[torch.bucketize(target.double(), self.cuts, right=True)]
        errors = (pred - target).square() if self.error == "squared" else (pred - target).abs()
        loss = reduce(weights * errors, self.reduction)
        return layout.restore(loss) if self.reduction == "none" else loss
