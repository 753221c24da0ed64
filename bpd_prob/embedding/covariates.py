"""What is known about a bag as a whole: its covariates and, on request, its size."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bpd_prob.data import Bags, Schema
from bpd_prob.embedding.encoder import Encoder

LOG_SIZE = "log bag size"


@dataclass(frozen=True, eq=False)
class Covariates:
    """Standardised bag-level features, the log of the number of samples being the last.

    `log_size` holds that logarithm's training mean and standard deviation. The deviation is
    infinite if all training bags had one size, so that the feature is zero for any other.
    """

    encoder: Encoder | None
    log_size: tuple[float, float] | None

    @classmethod
    def fit(cls, bags: Bags, use_bag_size: bool) -> Self:
        table, logs = bags.covariates, np.log(bags.sizes)
        encoder = Encoder.fit(Schema.fit(table), table) if table.shape[1] else None
        spread = float(logs.std()) if np.ptp(logs) else np.inf
        return cls(encoder, (float(logs.mean()), spread) if use_bag_size else None)

    @property
    def names(self) -> list[str]:
        return (self.encoder.names if self.encoder else []) + ([LOG_SIZE] if self.log_size else [])

    def transform(self, bags: Bags) -> np.ndarray:
        """[bags, len(names)], which may have no columns."""
        columns = [np.empty((len(bags), 0))]
        if self.encoder:
            if not bags.covariates.shape[1]:
                raise ValueError(
                    f"the model was fitted with the covariates {list(self.encoder.schema.columns)}"
                    ", but these bags have none: read them with the same covariates="
                )
            columns.append(self.encoder.transform(bags.covariates))
        if self.log_size:
            mean, spread = self.log_size
            columns.append((np.log(bags.sizes)[:, None] - mean) / spread)
        return np.hstack(columns)
