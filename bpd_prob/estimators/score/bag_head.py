"""All that `BagRegressor` learns about one label before inference."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.score import Evidence
from bpd_models.priors import Binned, LabelPrior
from bpd_models.targets import Target
from bpd_prob.embedding.embeddings import Embeddings
from bpd_prob.estimators.score.bag_stage import BagStage, Fitted
from bpd_prob.estimators.score.evidence import explained, has_signal, score_constants, with_prior

_ABLATED_BAGS = 500


@dataclass(frozen=True, eq=False)
class Head:
    """`r_squared` is the stack's, out of sample. `covariate_effects` holds, for each covariate,
    how far scores move (root mean square, in label units) when it is set to its mean."""

    labels: LabelSummary
    target: Target
    stage: BagStage
    evidence: Evidence
    r_squared: float
    score_variance: float
    covariate_effects: np.ndarray

    def evidence_under(self, target: Any) -> Evidence:
        return with_prior(self.evidence, self.target.standardised(target) or self.target.flat)


def fit_head(
    embedded: Embeddings,
    y: np.ndarray,
    labels: LabelSummary,
    bounds: np.ndarray | None,
    label_scale: str,
    embeddings: tuple[str, ...],
    nonlinear: bool,
    seed: int,
) -> tuple[Head, dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A head for labels y [n] in their own units, and the score program's rows, constants and start."""
    train_prior = Binned.fit(labels.clip(y), bounds=bounds)
    order = embedded.canonical_order(y)
    embedded, z = embedded[order], labels.standardise(labels.clip(y))[order]
    first = Fitted.fit(embedded, z, embeddings, nonlinear, seed)
    prior, r_squared = _standardised(train_prior, labels), explained(z, first.stacked)
    signal = has_signal(r_squared, len(z))
    constants = score_constants(z, first.stacked, prior, first.precision, signal=signal)
    head = Head(
        labels,
        Target.of(train_prior, labels, bounds=bounds, label_scale=label_scale),
        first.stage,
        constants["evidence"],
        r_squared,
        float(first.stacked.var()),
        labels.scale * _covariate_effects(first.stage, embedded),
    )
    given = np.argsort(order)
    rows = {name: values[given] for name, values in (first.rows | {"y": z}).items()}
    init = first.init | {"noise": constants["noise_guess"]}
    return head, rows, first.constants | constants, init


def _standardised(prior: LabelPrior, labels: LabelSummary) -> LabelPrior:
    return prior.standardised(labels.shift, labels.scale)


def _covariate_effects(stage: BagStage, embedded: Embeddings) -> np.ndarray:
    n_bags, count = embedded.covariates.shape
    embedded = embedded[np.arange(0, n_bags, -(-n_bags // _ABLATED_BAGS))]
    score = stage.score(embedded)
    without = (
        replace(embedded, covariates=embedded.covariates * keep) for keep in 1 - np.eye(count)
    )
    return np.array([np.sqrt(np.mean((stage.score(other) - score) ** 2)) for other in without])
