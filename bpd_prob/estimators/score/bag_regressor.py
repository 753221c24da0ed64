"""The recommended estimator for bags."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_inference import resolve_engine
from bpd_models.backend import NUMPY, Array, Data, Parameters, Program
from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.joint import Joint, Simplex
from bpd_models.priors import GaussianMixture
from bpd_models.programs.product import merge, part, product
from bpd_models.programs.score import BAG_SCORE, variance_parts
from bpd_models.targets import Target, label_bounds
from bpd_prob.data import Bags
from bpd_prob.embedding.embeddings import Embedder, Embeddings
from bpd_prob.embedding.pipeline import Covariates
from bpd_prob.estimators.base import BagModel, Examples, fitted
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.estimators.score.bag_head import Head, fit_head
from bpd_prob.estimators.score.bag_stage import EMBEDDINGS
from bpd_prob.estimators.score.bag_summary import describe_heads
from bpd_prob.estimators.score.vector_labels import (
    copula_correlation,
    find_simplex,
    marginal_target,
    side_by_side,
)
from bpd_prob.estimators.subgroups import Subgroups
from bpd_prob.estimators.training_range import BagRange
from bpd_prob.summary import Section

_FEWEST_BAGS = 5
_SUBGROUP_DRAWS = 200
_BLOCK_BAGS = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedBags(FittedModel):
    """A head for each modelled label, and the `correlation` of the copula that joins them."""

    embedder: Embedder
    covariates: Covariates
    heads: tuple[Head, ...]
    simplex: Simplex | None
    correlation: np.ndarray | None

    predictive_draws = 32
    locations = spreads = ()
    has_first_stage = models_bag_sampling = True

    @property
    def program(self) -> Program:
        return product(BAG_SCORE, len(self.heads)) if self._is_vector else BAG_SCORE

    def infer(self, inference: Any, device: str) -> Self:
        if not self._is_vector:
            return super().infer(inference, device)
        engine, data, count = resolve_engine(inference), self.problem("refit").data, len(self.heads)
        # The labels' programs share no parameter, so fitting each alone gives the same posterior.
        fit = partial(engine.fit, BAG_SCORE, device=device)
        posterior = side_by_side(
            [fit(part(data, d), seed=self.seed + d, init=part(self.init, d)) for d in range(count)]
        )
        centre = {name: draws.mean(axis=(0, 1)) for name, draws in posterior.draws.items()}
        parts = (BAG_SCORE.likelihood(NUMPY, part(centre, d), part(data, d)) for d in range(count))
        scores = Joint(NUMPY, tuple(parts)).normal_scores(data["y"][:, self._modelled])
        return replace(self, posterior=posterior, correlation=copula_correlation(scores))

    def rows(self, X: Bags, device: str) -> Rows:
        return self._rows_of(self.embedder(X, self.covariates.transform(X), device))

    def _rows_of(self, embedded: Embeddings) -> Rows:
        return self._merged([head.stage.rows(embedded) for head in self.heads])

    def predictor(self, target: Any) -> Predictor:
        dim = np.size(self.labels.scale)
        return self._under([marginal_target(target, d, dim) for d in self._modelled])

    def _under(self, targets: Sequence[Any]) -> Predictor:
        """The predictor with a target for each head."""
        pairs = zip(self.heads, targets, strict=True)
        swapped = self._merged([{"evidence": head.evidence_under(t)} for head, t in pairs])
        return partial(self._likelihood, swapped | {"correlation": self.correlation})

    def _likelihood(self, swapped: dict[str, Any], parameters: Parameters, data: Data) -> Any:
        return self.program.likelihood(NUMPY, parameters, {**data, **swapped})

    def subgroups(self, bags: Bags, by: Any, target: Any, device: str) -> Subgroups:
        subgroups, groups = bags.split(by)
        covariates = self.covariates.transform(bags)[groups["parent"]]
        embedded = self.embedder(subgroups, covariates, device)
        wide = self._under(self._widened(embedded)) if target is None else self.predictor(target)
        draws, rows = self.posterior.thinned(_SUBGROUP_DRAWS), self._rows_of(embedded)
        dist = self.mixture(wide, draws, rows, subgroups.ids)
        given = {field.name: getattr(dist, field.name) for field in fields(dist)}
        return Subgroups(**given, weights=pd.Series(subgroups.total_weights, subgroups.ids))

    def _widened(self, embedded: Embeddings) -> list[GaussianMixture]:
        """Normal priors with the bags' variance, plus whatever more these bags' scores have."""
        priors = []
        for head in self.heads:
            square = np.average(head.stage.score(embedded) ** 2, weights=embedded.sizes)
            variance = head.labels.scale**2 * (1 + max(square - head.score_variance, 0.0))
            priors.append(GaussianMixture(np.ones(1), np.r_[head.labels.shift], np.r_[variance]))
        return priors

    def describe(self, target: Any) -> dict[str, Section]:
        lines = self.target.describe(target)
        if self.simplex:
            lines["shares"] = f"sum to {self.simplex.total:g}; the largest is what the rest leave"
        return {
            "Columns": self.embedder.encoder.schema.describe(),
            **describe_heads(self.heads, self.covariates.names, lines),
        }

    def variance_parts(self, X: Bags, index: pd.Index, target: Any, device: str) -> pd.DataFrame:
        """The predictive variance under the training prior, for each label that has a head."""
        rows, draws = self.rows(X, device), self.posterior.thinned(self.predictive_draws)
        trained = [{"evidence": head.evidence_under("train")} for head in self.heads]
        constants, blocks = self.constants | self._merged(trained), []
        for at in np.array_split(np.arange(len(X)), -(-len(X) // _BLOCK_BAGS)):
            data = constants | {name: values[at] for name, values in rows.items()}
            blocks.append(list(map(variance_parts, self._split(draws), self._split(data))))
        parts = np.concatenate(blocks, axis=2).T * [head.labels.scale**2 for head in self.heads]
        columns = ["label_noise", "weights", "bag_sampling"]
        if self._is_vector:
            names = [self.labels.names[d] if self.labels.names else d for d in self._modelled]
            columns = pd.MultiIndex.from_product([columns, names])
        return pd.DataFrame(parts.reshape(len(X), -1), index, columns)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        """Draws of the score of a bag that holds only copies of each sample."""
        alone = Bags.from_rows(frame, np.ones(len(frame), dtype=int))
        embedded = self.embedder(alone, np.zeros((len(frame), len(self.covariates.names))), device)
        posterior, scores = self.posterior.thinned(_SUBGROUP_DRAWS), []
        for head, draws in zip(self.heads, self._split(posterior), strict=True):
            rows = head.stage.rows(embedded.resized(head.stage.typical_size))
            score = draws["gain"][:, None] * rows["score"] + draws["weights"] @ rows["features"].T
            scores.append(
                head.labels.shift + head.labels.scale * (draws["offset"][:, None] + score)
            )
        if self.simplex:
            scores.insert(self.simplex.rest, self.simplex.total - sum(scores))
        return np.stack(scores, axis=-1) if self._is_vector else scores[0]

    @property
    def _is_vector(self) -> bool:
        return np.ndim(self.labels.scale) > 0

    @property
    def _modelled(self) -> list[int]:
        return self.simplex.modelled if self.simplex else list(range(np.size(self.labels.scale)))

    def _merged(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        return merge(parts) if self._is_vector else parts[0]

    def _split(self, merged: Any) -> list[Any]:
        return [part(merged, d) for d in range(len(self.heads))] if self._is_vector else [merged]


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

    fitted_: FittedBags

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

    def predict_subgroups(self, X: Any, by: Any, target: Any = None) -> Subgroups:
        """The label of each subgroup of each bag, split by the sample columns `by`.

        This assumes that a subgroup's label follows from its samples as a whole bag's does, which
        bag labels alone cannot confirm. A subgroup keeps its parent's covariates, size included;
        its own size sets only the noise. Subgroups usually differ more than bags do, so by
        default the label prior is a normal one that is as wide as these subgroups' scores call for.
        """
        fitted(self)
        return self.fitted_.subgroups(self.inputs(X)[0], by, target, self.device)

    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedBags:
        bags, y, names = examples.X, examples.y, _embeddings(self.embedding)
        examples.require(_FEWEST_BAGS)
        columns, simplex = y.reshape(len(y), -1), find_simplex(y, labels, self.shares)
        if simplex and self.point == "median":
            raise ValueError("the shares' medians do not sum to the whole: use point='mean'")
        covariates = Covariates.fit(bags, self.use_bag_size)
        embedder = Embedder.fit(bags, names, self.n_landmarks, seed)
        embedded = embedder(bags, covariates.transform(bags), self.device)
        stated = (0.0, simplex.total) if simplex and self.bounds is None else self.bounds
        bounds, options = label_bounds(stated, y[0].size, y), (names, self.nonlinear, seed)
        parts = []
        for d in simplex.modelled if simplex else range(y[0].size):
            ends = None if bounds is None else bounds.reshape(2, -1)[:, d]
            label = columns[:, d], labels.column(d), ends, self.label_scale
            parts.append(fit_head(embedded, *label, *options))
        heads, *problems = zip(*parts, strict=True)
        rows, constants, init = (merge(each) if y.ndim == 2 else each[0] for each in problems)
        rows["y"], target = labels.standardise(labels.clip(y)), heads[0].target
        if y.ndim == 2:
            target = Target.of(None, labels, bounds=self.bounds, label_scale=self.label_scale)
        return FittedBags(
            labels=labels,
            target=target,
            training_range=BagRange.fit(bags),
            seed=seed,
            constants=constants | ({"simplex": simplex} if simplex else {}),
            init=init,
            coords={},
            training=examples.training_data(rows, None),
            embedder=embedder,
            covariates=covariates,
            heads=heads,
            simplex=simplex,
            correlation=None,
        )


def _embeddings(embedding: str | Sequence[str]) -> tuple[str, ...]:
    names = [embedding] if isinstance(embedding, str) else list(embedding)
    if names == ["auto"]:
        return EMBEDDINGS
    if not names or not set(names) <= set(EMBEDDINGS):
        raise ValueError(f"embedding must be 'auto' or some of {EMBEDDINGS}, not {embedding!r}")
    return tuple(name for name in EMBEDDINGS if name in names)
