"""From the user's inputs to the rows of a model function's data."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bpd_prob.data import Bags, Schema, as_table, is_numeric, listing
from bpd_prob.embedding.design import Design
from bpd_prob.estimators.fitted import Rows


@dataclass(frozen=True, eq=False)
class Features:
    """Inputs as numbers of the `shape` of one row, after any fitted `transformer`.

    A `Design` gives the bags' shrunk embeddings. An array that held integers `is_whole`, and
    reaches the function as integers, so that it can index.
    """

    transformer: Any
    shape: tuple[int, ...] = ()
    is_whole: bool = False
    had_blanks: bool = False

    @classmethod
    def fit(cls, transformer: Any, transformed: Any) -> Self:
        """From a fitted transformer or None, and the training inputs after it."""
        is_whole = isinstance(transformed, np.ndarray) and transformed.dtype.kind in "iu"
        x = _numbers(transformed)
        return cls(transformer, x.shape[1:], is_whole, bool(np.isnan(x).any()))

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.transformer, Design)

    def constants(self) -> dict[str, np.ndarray]:
        return self.transformer.uncertainty() if self.is_embedding else {}

    def rows(self, X: Any, schema: Schema | None, device: str) -> Rows:
        if self.is_embedding:
            return _numbered(
                {"mean": self.transformer.features(X, device), "size": X.effective_sizes}
            )
        if self.transformer is not None:
            return self.rows_of(self.transformer.transform(X))
        return self.rows_of(X if schema is None else schema.encode(as_table(X)))

    def rows_of(self, transformed: Any) -> Rows:
        x = _numbers(transformed)
        if x.shape[1:] != self.shape:
            raise ValueError(
                f"a row of X has the shape {x.shape[1:]}, but had {self.shape} in the fit"
            )
        if not self.had_blanks and len(blanks := np.argwhere(np.isnan(x))):
            raise ValueError(
                f"X has a blank in row {blanks[0, 0]} (counted from 0), and had none in the fit: "
                "fill it, or fit with features=SimpleImputer()"
            )
        if self.is_whole and np.any(x % 1 != 0):
            raise ValueError("X was fitted as an array of integers, but now holds other numbers")
        return _numbered({"x": x.astype(np.int64) if self.is_whole else x})

    def endless_rows(self, samples: pd.DataFrame, size: float, device: str) -> Rows:
        """Those of bags that each repeat one sample, with covariates at their training means."""
        if not self.is_embedding:
            raise ValueError("the effect of one sample needs features=BagEmbedding()")
        embedded = self.transformer.sample_features(samples, device)
        mean = np.pad(embedded, ((0, 0), (0, len(self.transformer.covariates.names))))
        return _numbered({"mean": mean, "size": np.full(len(mean), size)})

    def describe(self) -> str:
        if self.is_embedding:
            return f"{len(self.transformer.names)} shrunk embeddings and covariates of each bag"
        return "none" if self.transformer is None else " ".join(repr(self.transformer).split())


def _numbered(rows: Rows) -> Rows:
    return rows | {"position": np.arange(len(next(iter(rows.values()))))}


def _numbers(X: Any) -> np.ndarray:
    if isinstance(X, Bags):
        raise TypeError("X holds bags, which reach a model through features=bp.BagEmbedding()")
    if isinstance(X, pd.DataFrame | pd.Series):
        table = pd.DataFrame(X)
        if others := [name for name, dtype in table.dtypes.items() if not is_numeric(dtype)]:
            raise ValueError(
                f"X reaches the model as an array of numbers, but holds others in {listing(others)}"
                ": encode them, or pass an encoder such as a ColumnTransformer as features="
            )
        return X.to_numpy(float, na_value=np.nan)
    return np.asarray(X.toarray() if sparse.issparse(X) else X, dtype=float)
