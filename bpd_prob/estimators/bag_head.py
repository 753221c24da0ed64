"""All that `BagRegressor` learns about one label before inference."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bpd_models.likelihoods.score import Evidence
from bpd_models.priors import Binned, LabelPrior
from bpd_prob.embedding.views import Views
from bpd_prob.estimators.bag_stage import BagStage, Fitted
from bpd_prob.estimators.base import Problem
from bpd_prob.estimators.evidence import explained, has_signal, score_constants, with_prior
from bpd_prob.labels import LabelSummary
from bpd_prob.targets import resolve_target

_ABLATED_BAGS = 500


@dataclass(frozen=True, eq=False)
class Head:
    """`r_squared` is the stack's, out of sample. `covariate_effects` holds, for each covariate,
    how far scores move (root mean square, in label units) when it is set to its mean."""

    labels: LabelSummary
    bounds: np.ndarray | None
    train_prior: Binned
    stage: BagStage
    evidence: Evidence
    r_squared: float
    score_variance: float
    covariate_effects: np.ndarray

    def evidence_under(self, target: Any, label_scale: str) -> Evidence:
        prior = resolve_target(target, self.train_prior, self.labels, self.bounds, label_scale)
        return with_prior(self.evidence, _standardised(prior, self.labels))


def fit_head(
    views: Views,
    y: np.ndarray,
    labels: LabelSummary,
    bounds: np.ndarray | None,
    embeddings: tuple[str, ...],
    nonlinear: bool,
    seed: int,
) -> tuple[Head, Problem]:
    """A head for labels y [n] in their own units, and the problem for the score program."""
    train_prior = Binned.fit(labels.clip(y), bounds=bounds)
    order = views.canonical_order(y)
    views, z = views[order], labels.standardise(labels.clip(y))[order]
    first = Fitted.fit(views, z, embeddings, nonlinear, seed)
    prior, r_squared = _standardised(train_prior, labels), explained(z, first.stacked)
    signal = has_signal(r_squared, len(z))
    constants = score_constants(z, first.stacked, prior, first.precision, signal=signal)
    head = Head(
        labels,
        bounds,
        train_prior,
        first.stage,
        constants["evidence"],
        r_squared,
        float(first.stacked.var()),
        labels.scale * _covariate_effects(first.stage, views),
    )
    given = np.argsort(order)
    rows = {name: values[given] for name, values in (first.rows | {"y": z}).items()}
    init = first.init | {"noise": constants["noise_guess"]}
    return head, Problem(rows, first.constants | constants, init)


def _standardised(prior: LabelPrior, labels: LabelSummary) -> LabelPrior:
    return prior.standardised(labels.shift, labels.scale)


def _covariate_effects(stage: BagStage, views: Views) -> np.ndarray:
    n_bags, count = views.covariates.shape
    views = views[np.arange(0, n_bags, -(-n_bags // _ABLATED_BAGS))]
    score = stage.score(views)
    without = (replace(views, covariates=views.covariates * keep) for keep in 1 - np.eye(count))
    return np.array([np.sqrt(np.mean((stage.score(other) - score) ** 2)) for other in without])
