"""Raw columns as the standardised numbers that a kernel sees."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bpd_prob.data import Schema, Standardiser


@dataclass(frozen=True, eq=False)
class Encoder:
    """Numbers centred and scaled, categories one-hot, and an indicator for columns with blanks."""

    schema: Schema
    standardiser: Standardiser

    @classmethod
    def fit(cls, schema: Schema, frame: pd.DataFrame) -> Self:
        return cls(schema, Standardiser.fit(schema.encode(frame)))

    @property
    def names(self) -> list[str]:
        return list(self.standardiser.names(self.schema))

    @property
    def sources(self) -> np.ndarray:
        """The position in `schema.columns` that each encoded feature comes from."""
        return self.standardiser.sources(self.schema)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Finite float64 [rows, len(names)]."""
        return self.standardiser.transform(self.schema.encode(frame))
