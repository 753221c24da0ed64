"""The linear program on embeddings taken as exact, whose posterior needs no engine."""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from bpd_inference import Diagnostics, Posterior
from bpd_models.backend import Program
from bpd_models.programs.linear import LINEAR
from bpd_prob.data import Bags
from bpd_prob.embedding.covariates import Covariates
from bpd_prob.embedding.design import Design
from bpd_prob.embedding.means import embed
from bpd_prob.embedding.sample import Sample
from bpd_prob.embedding.search import Candidate, Choice, Search
from bpd_prob.estimators.embedding_model import EmbeddingModel

CLOSED_FORM = "closed_form"


class LinearModel(EmbeddingModel):
    """The base of `RBFNetwork` and `BLR`."""

    @property
    def program(self) -> Program:
        return LINEAR

    @abstractmethod
    def _closed_form_draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The intercept and the weights [chain, draw, ...], and the noise."""

    def _choose_landmarks(
        self, bags: Bags, sample: Sample, covariates: Covariates, search: Search, count: Any
    ) -> Choice:
        widths = sample.landmarks(count, self.kernel, self.length_scale, self.seed_)
        embeddings = embed(bags, sample.encoder, widths, self.device)
        designs = [Design(sample.encoder, covariates, points, points) for points in widths]
        return search.best(
            [partial(Candidate, *pair) for pair in zip(designs, embeddings, strict=True)]
        )

    def _infer(self) -> Posterior:
        if self.inference != CLOSED_FORM:
            return super()._infer()
        intercept, weights, noise = self._closed_form_draws()
        scale = self.pilot_.ridge.weight_scale
        draws = {
            "intercept": intercept,
            "noise": np.full(intercept.shape, noise),
            "weight_scale": np.full(intercept.shape, scale),
            "weights": weights,
        }
        return Posterior(draws, Diagnostics("closed form"))
