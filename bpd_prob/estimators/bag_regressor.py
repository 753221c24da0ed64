"""The recommended estimator for bags."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from bpd_inference import Posterior, resolve_engine
from bpd_models.backend import NUMPY, Array, Data, Parameters, Program
from bpd_models.likelihoods.joint import Joint
from bpd_models.predictive import Distribution
from bpd_models.priors import Binned, GaussianMixture
from bpd_models.programs.product import merge, part, product
from bpd_models.programs.score import BAG_SCORE, variance_parts
from bpd_prob.data import Bags
from bpd_prob.embedding.covariates import Covariates
from bpd_prob.embedding.views import Viewer, Views
from bpd_prob.estimators.bag_head import fit_head
from bpd_prob.estimators.bag_stage import EMBEDDINGS
from bpd_prob.estimators.bag_summary import describe_heads
from bpd_prob.estimators.base import Predictor, Problem
from bpd_prob.estimators.inputs import BagModel
from bpd_prob.estimators.subgroups import Subgroups
from bpd_prob.estimators.vector_labels import (
    copula_correlation,
    find_simplex,
    marginal_target,
    side_by_side,
)
from bpd_prob.summary import Section
from bpd_prob.targets import describe_target, label_bounds

_FEWEST_BAGS = 5
_SUBGROUP_DRAWS = 200
_BLOCK_BAGS = 64


class BagRegressor(BagModel):
    """Evidence that sharpens with a bag's size, times a label prior.

    Several embeddings are weighed by how well they predict held-out bags. The final program then
    holds weights on the embedding together with the evidence's shape, so predictives are skewed
    and bounded as the labels are, and `target=` can swap the label prior.

    Parameters
    ----------
    embedding : "auto" for all, or some of "additive", "joint" and "leaves".
    nonlinear : whether layers and a forest over the embeddings may join the linear models.
    n_landmarks : landmarks of the joint embedding.
    use_bag_size : whether log bag size is a covariate. Size sets the noise either way.
    shares : whether vector labels are parts of a whole. None looks at whether they sum to 1 or 100.
    target : "train", "balanced" or a label prior.
    bounds : (low, high) outside which a label is impossible. None at either end leaves it open.
    label_scale : "log" makes the balanced target flat in log y.
    point : "mean" or "median", for `predict`.
    inference : "laplace", "map", "svi", "nuts" or a configured engine.

    Examples
    --------
    >>> import bpd_prob as bp
    >>> X, y = bp.datasets.make_gamma_bags(120, sizes=50, random_state=0)
    >>> model = bp.BagRegressor(random_state=0).fit(X[:100], y[:100])
    >>> model.predict_dist(X[100:]).interval(0.9)[0].shape
    (20,)
    """

    _n_draws: ClassVar[int] = 32
    _locations = _spreads = ()

    def __init__(
        self,
        *,
        embedding: str | Sequence[str] = "auto",
        nonlinear: bool = True,
        n_landmarks: int = 100,
        use_bag_size: bool = True,
        shares: bool | None = None,
        target: Any = "train",
        bounds: Any = None,
        label_scale: str = "linear",
        point: str = "mean",
        inference: Any = "laplace",
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.embedding = embedding
        self.nonlinear = nonlinear
        self.n_landmarks = n_landmarks
        self.use_bag_size = use_bag_size
        self.shares = shares
        self.target = target
        self.bounds = bounds
        self.label_scale = label_scale
        self.point = point
        self.inference = inference
        self.random_state = random_state
        self.device = device

    @property
    def program(self) -> Program:
        return product(BAG_SCORE, len(self.heads_)) if self._is_vector else BAG_SCORE

    @property
    def train_prior_(self) -> Binned | None:
        """The distribution of scalar training labels."""
        return None if self._is_vector else self.heads_[0].train_prior

    def predict_subgroups(self, X: Any, by: Any, target: Any = None) -> Subgroups:
        """The label of each subgroup of each bag, split by the sample columns `by`.

        This assumes that a subgroup's label follows from its samples as a whole bag's does, which
        bag labels alone cannot confirm. A subgroup keeps its parent's covariates, size included;
        its own size sets only the noise. Subgroups usually differ more than bags do, so by
        default the label prior is a normal one that is as wide as these subgroups' scores call for.
        """
        check_is_fitted(self)
        bags, _ = self._accept(X)
        subgroups, groups = bags.split(by)
        covariates = self.covariates_.transform(bags)[groups["parent"]]
        views = self.viewer_(subgroups, covariates, self.device)
        predictor = self._under(self._widened(views)) if target is None else self._predictor(target)
        dist = self._mixture(predictor, self._rows_of(views), subgroups.ids, _SUBGROUP_DRAWS)
        given = {field.name: getattr(dist, field.name) for field in fields(dist)}
        return Subgroups(**given, weights=pd.Series(subgroups.total_weights, subgroups.ids))

    def _prepare(self, X: Bags, y: Array) -> Problem:
        embeddings = _embeddings(self.embedding)
        if len(X) < _FEWEST_BAGS:
            raise ValueError(f"a fit needs at least {_FEWEST_BAGS} bags, but there are {len(X)}")
        columns, self.simplex_ = y.reshape(len(y), -1), find_simplex(y, self.labels_, self.shares)
        if self.simplex_ and self.point == "median":
            raise ValueError("the shares' medians do not sum to the whole: use point='mean'")
        self.covariates_ = Covariates.fit(X, self.use_bag_size)
        self.viewer_ = Viewer.fit(X, self.n_landmarks, self.seed_)
        views, options = self._views(X), (embeddings, self.nonlinear, self.seed_)
        fitted = [
            fit_head(views, columns[:, d], self.labels_.column(d), self._bounds(d, y), *options)
            for d in self._modelled
        ]
        self.heads_, problems = map(tuple, zip(*fitted, strict=True))
        self._predictor(self.target)  # A bad target should fail before the engine runs.
        if not self._is_vector:
            return problems[0]
        return Problem(
            merge(p.rows for p in problems) | {"y": self.labels_.standardise(self.labels_.clip(y))},
            merge(p.constants for p in problems) | self._simplex_constant(),
            merge(p.init for p in problems),
        )

    def _infer(self) -> Posterior:
        if not self._is_vector:
            return super()._infer()
        engine, data, init = resolve_engine(self.inference), self.problem_.data, self.problem_.init
        # The labels' programs share no parameter, so fitting each alone gives the same posterior.
        posterior = side_by_side(
            [
                engine.fit(
                    BAG_SCORE,
                    part(data, d),
                    seed=self.seed_ + d,
                    device=self.device,
                    init=part(init, d),
                )
                for d in range(len(self.heads_))
            ]
        )
        centre = {name: draws.mean(axis=(0, 1)) for name, draws in posterior.draws.items()}
        scores = self._marginals(centre, data).normal_scores(data["y"][:, self._modelled])
        self.correlation_ = copula_correlation(scores)
        return posterior

    def _views(self, X: Bags) -> Views:
        return self.viewer_(X, self.covariates_.transform(X), self.device)

    def _rows(self, X: Bags) -> dict[str, Array]:
        return self._rows_of(self._views(X))

    def _rows_of(self, views: Views) -> dict[str, Array]:
        return self._merged([head.stage.rows(views) for head in self.heads_])

    def _predictor(self, target: Any) -> Predictor:
        dim = np.size(self.labels_.scale)
        return self._under([marginal_target(target, d, dim) for d in self._modelled])

    def _under(self, targets: Sequence[Any]) -> Predictor:
        """The predictor with a target for each head."""
        pairs = zip(self.heads_, targets, strict=True)
        swapped = self._merged(
            [{"evidence": h.evidence_under(t, self.label_scale)} for h, t in pairs]
        )
        swapped["correlation"] = getattr(self, "correlation_", None)
        program = self.program

        def predictor(parameters: Parameters, data: Data) -> Distribution:
            return program.likelihood(NUMPY, parameters, {**data, **swapped})  # type: ignore[return-value]

        return predictor

    def _widened(self, views: Views) -> list[GaussianMixture]:
        """Normal priors with the bags' variance, plus whatever more the scores of `views` have."""
        priors = []
        for head in self.heads_:
            square = np.average(head.stage.score(views) ** 2, weights=views.sizes)
            variance = head.labels.scale**2 * (1 + max(square - head.score_variance, 0.0))
            priors.append(GaussianMixture(np.ones(1), np.r_[head.labels.shift], np.r_[variance]))
        return priors

    def _describe(self) -> dict[str, Section]:
        target = describe_target(self.target, self.labels_, self.bounds, self.label_scale)
        if self.simplex_:
            target["shares"] = f"sum to {self.simplex_.total:g}; the largest is what the rest leave"
        return {
            "Columns": self.viewer_.encoder.schema.describe(),
            **describe_heads(self.heads_, self.covariates_.names, target),
        }

    def _variance_parts(self, X: Any) -> pd.DataFrame:
        """The predictive variance under the training prior, for each label that has a head."""
        bags, index = self._accept(X)
        rows, draws = self._rows(bags), self.posterior_.thinned(self._n_draws)
        trained = [{"evidence": h.evidence_under("train", "linear")} for h in self.heads_]
        constants, blocks = self.problem_.constants | self._merged(trained), []
        for at in np.array_split(np.arange(len(bags)), -(-len(bags) // _BLOCK_BAGS)):
            data = constants | {name: values[at] for name, values in rows.items()}
            blocks.append(list(map(variance_parts, self._split(draws), self._split(data))))
        parts = np.concatenate(blocks, axis=2).T * [head.labels.scale**2 for head in self.heads_]
        columns = ["label_noise", "weights", "bag_sampling"]
        if self._is_vector:
            names = [self.labels_.names[d] if self.labels_.names else d for d in self._modelled]
            columns = pd.MultiIndex.from_product([columns, names])
        return pd.DataFrame(parts.reshape(len(bags), -1), index, columns)

    def _sample_function(self, frame: pd.DataFrame) -> Array:
        """Draws [draws, rows, ...] of the score of a bag that holds only copies of each sample.

        With linear embeddings alone, its mean over a bag's samples is that bag's score.
        """
        alone = Bags.from_rows(frame, np.ones(len(frame), dtype=int))
        views = self.viewer_(
            alone, np.zeros((len(frame), len(self.covariates_.names))), self.device
        )
        posterior, scores = self.posterior_.thinned(_SUBGROUP_DRAWS), []
        for head, draws in zip(self.heads_, self._split(posterior), strict=True):
            rows = head.stage.rows(views.resized(head.stage.typical_size))
            score = draws["gain"][:, None] * rows["score"] + draws["weights"] @ rows["features"].T
            scores.append(
                head.labels.shift + head.labels.scale * (draws["offset"][:, None] + score)
            )
        if self.simplex_:
            scores.insert(self.simplex_.rest, self.simplex_.total - sum(scores))
        return np.stack(scores, axis=-1) if self._is_vector else scores[0]

    @property
    def _is_vector(self) -> bool:
        return np.ndim(self.labels_.scale) > 0

    @property
    def _modelled(self) -> list[int]:
        return self.simplex_.modelled if self.simplex_ else list(range(np.size(self.labels_.scale)))

    def _merged(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        return merge(parts) if self._is_vector else parts[0]

    def _split(self, merged: Any) -> list[Any]:
        return [part(merged, d) for d in range(len(self.heads_))] if self._is_vector else [merged]

    def _marginals(self, parameters: Parameters, data: Data) -> Joint:
        count = range(len(self.heads_))
        parts = (BAG_SCORE.likelihood(NUMPY, part(parameters, d), part(data, d)) for d in count)
        return Joint(NUMPY, tuple(parts))

    def _simplex_constant(self) -> dict[str, Any]:
        return {"simplex": self.simplex_} if self.simplex_ else {}

    def _bounds(self, d: int, y: Array) -> np.ndarray | None:
        stated = (
            (0.0, self.simplex_.total) if self.simplex_ and self.bounds is None else self.bounds
        )
        ends = label_bounds(stated, np.size(self.labels_.scale), y)
        return ends if ends is None else ends.reshape(2, -1)[:, d]


def _embeddings(embedding: str | Sequence[str]) -> tuple[str, ...]:
    names = [embedding] if isinstance(embedding, str) else list(embedding)
    if names == ["auto"]:
        return EMBEDDINGS
    if not names or not set(names) <= set(EMBEDDINGS):
        raise ValueError(f"embedding must be 'auto' or some of {EMBEDDINGS}, not {embedding!r}")
    return tuple(name for name in EMBEDDINGS if name in names)
