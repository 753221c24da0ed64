"""The `BLR` of format 1, whose closed form held the noise and the weights' scale fixed."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bpd_models.backend import NUMPY, Data, Parameters
from bpd_models.likelihoods.normal import Normal
from bpd_models.programs.linear import normal_labels
from bpd_prob.estimators.fitted_embedding import FittedBLR
from bpd_prob.summary import Section


@dataclass(frozen=True, eq=False, kw_only=True)
class Format1BLR(FittedBLR):
    """Predicts from the initial ridge regression, with the weights integrated out."""

    @property
    def _is_closed_form(self) -> bool:
        return self.posterior.diagnostics.engine == "closed form"

    def infer(self, inference: Any, device: str) -> Self:
        return FittedBLR(**vars(self)).infer(inference, device)  # type: ignore[return-value]

    def normal(self, parameters: Parameters, data: Data) -> Normal:
        if not self._is_closed_form:
            return super().normal(parameters, data)
        ridge = self.initial.ridge
        features = data["features"] + ridge.basis.centre
        scale = np.sqrt(ridge.noise**2 + ridge.variance(features))
        return normal_labels(NUMPY, ridge.predict(features)[None], scale, data)

    def describe(self, target: Any) -> dict[str, Section]:
        sections = super().describe(target)
        if self._is_closed_form:
            scales = "given, or chosen by the marginal likelihood"
            sections["Priors"] = {
                "intercept": "flat",
                "noise, weight_scale": scales,
                "weights": "Normal(mean 0, sd weight_scale)",
            }
        return sections
