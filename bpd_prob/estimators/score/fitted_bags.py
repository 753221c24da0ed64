"""A fitted `BagRegressor`: the score model on embedded bags."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bpd_models.backend import Array
from bpd_models.features.sums import in_threads
from bpd_prob.data import Bags
from bpd_prob.data.storage import InMemory, Piece
from bpd_prob.embedding.embeddings import Embedder, Embeddings, level_shares
from bpd_prob.embedding.pipeline import LOG_SIZE, Covariates
from bpd_prob.estimators.aggregate import NormalAggregate, Subgroups
from bpd_prob.estimators.fitted import Rows
from bpd_prob.estimators.score.bag_scorer import LEVELS, BagScorer
from bpd_prob.estimators.score.fitted import FittedScoreModel
from bpd_prob.estimators.score.heads import Head
from bpd_prob.summary import Section

_BLOCK_BAGS = 2000


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedBagRegressor(FittedScoreModel):
    """The score model on embedded bags.

    `covariate_effects` [heads, covariates] says how far scores move (root mean square, in the
    label's units) when a covariate is set to its mean. `aggregate` answers for subgroups.
    """

    heads: tuple[Head[BagScorer], ...]
    embedder: Embedder
    covariates: Covariates
    covariate_effects: np.ndarray
    aggregate: NormalAggregate

    models_bag_sampling = True

    def rows(self, X: Bags, device: str) -> Rows:
        """Many small bags take less memory than their embeddings, so they are scored in blocks."""
        score, n = super().rows, len(X)
        if n <= _BLOCK_BAGS or X.sizes.mean() * len(X.columns) > len(self.embedder.features):
            return score(X, device)
        held = Bags(InMemory(Piece(np.arange(n), X.collect()), n), covariates=X.covariates)
        blocks = np.array_split(np.arange(n), -(-n // _BLOCK_BAGS))
        parts = in_threads(lambda at: score(held[at], device), blocks)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def scorer_inputs(self, X: Bags, device: str) -> Embeddings:
        embedded = self.embedder(X, self.covariates.transform(X), device)
        if not any(LEVELS in each.names for head in self.heads for each in head.scorers):
            return embedded
        return replace(embedded, levels=level_shares(X, self.embedder.encoder, self.covariates))

    def subgroups(self, bags: Bags, by: Any, y: Any, device: str) -> Subgroups:
        assert self.training_range is not None
        return self.aggregate.subgroups(bags, by, y, self.training_range.far)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        """The mean outcome of one sample, if a bag's label is the mean of its samples' outcomes."""
        return self.aggregate.sample_function(frame)

    def variance_parts(self, X: Bags, index: pd.Index, target: Any, device: str) -> pd.DataFrame:
        """The variance under the training prior, whatever the target."""
        parts = self.split_variance(self.scorer_inputs(X, device), "train")
        shares = [head.stack.size_noise.sampling_share(X.effective_sizes) for head in self.heads]
        sampling = parts["label_noise"] * np.column_stack(shares)
        parts |= {"label_noise": parts["label_noise"] - sampling, "bag_sampling": sampling}
        return self.parts_table(parts, index)

    def describe(self, target: Any) -> dict[str, Section]:
        shared, names = self.describe_labels(target), self.covariates.names
        encoder = self.embedder.encoder
        sections: dict[str, Section] = {"Columns": encoder.schema.describe()}
        sections["Cells"] = list(encoder.schema.findings)
        for head, effects in zip(self.heads, self.covariate_effects, strict=True):
            size = "sets the noise only"
            if LOG_SIZE in names:
                size = (
                    f"sets the noise, and as a covariate moves predictions by {effects[-1]:.3g} "
                    "(root mean square); pass use_bag_size=False if new bags are sampled "
                    "differently"
                )
            shares = dict(zip(head.scorer.names, head.stack.shares, strict=True))
            ranking = pd.DataFrame({"held-out R²": head.scorer.ranking, "weight": shares})
            sections |= {
                self.heading("Model", head): shared | self.findings(head) | {"bag size": size},
                self.heading("Embeddings", head): ranking.fillna(0.0).round(3),
                self.heading("Covariates", head): pd.DataFrame(
                    {"moves predictions by": effects}, names
                ),
            }
        return sections | {"Priors": self.describe_priors()}
