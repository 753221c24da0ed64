"""The features that `BayesianPD` is linear in: encoded columns, and kernels at landmarks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bpd_models.embedding.landmarks import Landmarks
from bpd_models.ridge import Ridge
from bpd_prob.data import Schema, hash_rows
from bpd_prob.embedding.encoder import Encoder
from bpd_prob.embedding.sample import Sample

if TYPE_CHECKING:
    import torch

_SAMPLE_ROWS = 5000


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """x, followed by k(x, u_l) times `kernel_scale` if there are landmarks.

    Keeping x lets the fit continue its trend among the rare labels, where the kernels fade out.
    """

    encoder: Encoder
    landmarks: Landmarks | None = None
    kernel_scale: float = 1.0

    @classmethod
    def linear(cls, table: pd.DataFrame) -> Self:
        return cls(Encoder.fit(Schema.fit(table), table))

    def with_kernel(
        self, table: pd.DataFrame, y: np.ndarray, kernel: Any, count: Any, length: Any, seed: int
    ) -> Self:
        """Add `count` landmarks. Unless `length` is given, the evidence chooses the width."""
        rows = np.lexsort([*np.atleast_2d(y.T), hash_rows(self.encoder.schema.select(table))])
        rows = rows[:: -(-len(rows) // _SAMPLE_ROWS)]
        x = self.encoder.transform(table.iloc[rows])
        sample = Sample(self.encoder, x, np.arange(len(x)), np.ones(len(x)))
        candidates = []
        for landmarks in sample.landmarks(count, kernel, length, seed):
            # Both parts share one prior scale, so they are made to vary equally.
            variance = landmarks.features(x).var(axis=0).sum()
            scale = np.sqrt(x.var(axis=0).sum() / variance) if variance > 1e-20 else 1.0
            candidates.append(type(self)(self.encoder, landmarks, float(scale)))
        return max(candidates, key=lambda c: Ridge.fit(c._extend(x), y[rows]).log_evidence.sum())

    @property
    def names(self) -> list[str]:
        return self.encoder.names + [f"landmark {i}" for i in range(len(self.landmarks or ()))]

    def transform(self, table: pd.DataFrame) -> np.ndarray:
        """float64 [rows, len(names)]."""
        return self._extend(self.encoder.transform(table))

    def describe(self) -> str:
        if self.landmarks is None:
            return f"linear in {len(self.names):,} standardised features"
        kernel, lengths = self.landmarks.kernel, self.landmarks.length_scale
        name = kernel if isinstance(kernel, str) else type(kernel).__name__
        return (
            f"linear, plus the {name} kernel at {len(self.landmarks)} landmarks "
            f"(length scale {np.median(lengths):.3g} sd)"
        )

    def linear_layer(self, weights: np.ndarray, intercept: np.ndarray) -> "torch.nn.Linear":
        """intercept + transform(x) @ weights, with weights [p] or [p, D], as a layer on raw x."""
        import torch

        schema, standardiser = self.encoder.schema, self.encoder.standardiser
        if self.landmarks is not None or schema.is_indicator.any() or len(standardiser.had_blanks):
            raise ValueError(
                "this model is not linear in its raw columns, because it has a kernel, categories "
                "or blanks: fit it to complete numeric features with kernel=None, or call predict"
            )
        raw = np.atleast_2d(weights.T) * standardiser.factor
        # The ordinary constructor would draw from torch's global random state.
        layer = torch.nn.utils.skip_init(torch.nn.Linear, *raw.T.shape)
        bias = intercept - raw @ standardiser.centre
        layer.load_state_dict({"weight": torch.tensor(raw), "bias": torch.tensor(bias)})
        return layer

    def _extend(self, x: np.ndarray) -> np.ndarray:
        if self.landmarks is None:
            return x
        return np.hstack([x, self.kernel_scale * self.landmarks.features(x)])
