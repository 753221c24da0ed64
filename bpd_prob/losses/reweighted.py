"""The baseline that Bayesian-PD is compared with: errors weighted by the rarity of their label."""

from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bpd_models.likelihoods.losses import noise_family
from bpd_models.priors import LabelPrior
from bpd_prob.losses.checks import has_values
from bpd_prob.losses.layout import Layout, Reduction, check_reduction, reduce, working_dtype
from bpd_prob.losses.regression import LocationLoss
from bpd_prob.losses.state import PriorState, widest_dtype
from bpd_prob.reweighting import MAX_RATIO, cell_weights


class ReweightedLoss(LocationLoss):
    """w(target) · (pred − target)², or the absolute error with `error="absolute"`.

    w is prior(target)^−power, as in `bpd_prob.reweighting.label_weights`, and averages one under
    the prior. Labels are scalar, in the shapes and with the `mask` that `GAILoss` takes. It learns
    no σ, so `predict_dist` and `to_module` need a calibration first.

    >>> from bpd_models.priors import Binned
    >>> loss = ReweightedLoss(Binned([0, 1, 2], torch.tensor([3.0, 1.0]).log()), reduction="none")
    >>> loss(torch.tensor([1.5, 2.5]), torch.tensor([0.5, 1.5]))
    tensor([0.6667, 2.0000])
    """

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
        self.family, self._scale_per_sd = noise_family(
            "gaussian" if error == "squared" else "laplace"
        )
        derive = partial(cell_weights, power=power, max_ratio=max_ratio)
        # The checks of `cell_weights` name anything that is no scalar prior.
        is_scalar = isinstance(prior, LabelPrior) and prior.dim == 1
        self.dim, self.prior = 1, PriorState((prior.to_binned() if is_scalar else prior,), derive)

    def forward(self, pred: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        layout, dtype = Layout.of(pred, target, mask, 1), working_dtype(pred, target)
        if has_values(pred):
            self._observe(pred, target, mask)
        pred, target = (layout.rows(values).reshape(-1).to(dtype) for values in (pred, target))
        cuts, weights = self.prior.constants.on(pred.device, widest_dtype(pred.device))
        weights = weights.to(dtype)[torch.bucketize(target.to(cuts.dtype), cuts, right=True)]
        errors = (pred - target).square() if self.error == "squared" else (pred - target).abs()
        loss = reduce(weights * errors, self.reduction)
        return layout.restore(loss) if self.reduction == "none" else loss

    def _training_prior(self) -> LabelPrior:
        return self.prior.priors[0]

    def _training_sd(self) -> np.ndarray:
        raise ValueError(
            "ReweightedLoss learns no spread: call loss.calibrate(pred, y) on held-out data first, "
            "or call the loss on validation batches after loss.eval()"
        )
