"""The recommended estimator for bags."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bpd_inference import Advance, progress
from bpd_models.labels import LabelSummary
from bpd_models.targets import Target
from bpd_prob.embedding.embeddings import Embedder, Embeddings, level_shares, with_many_levels
from bpd_prob.embedding.pipeline import Covariates
from bpd_prob.estimators.aggregate import NormalAggregate, Subgroups
from bpd_prob.estimators.base import BagModel, fitted
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.score.bag_scorer import BagScorer, Blocks, LevelExpert
from bpd_prob.estimators.score.fitted_bags import FittedBagRegressor
from bpd_prob.estimators.score.heads import Head, Task, fit_heads
from bpd_prob.estimators.score.shares import find_simplex, fitting_bounds
from bpd_prob.estimators.score.stack import Estimates
from bpd_prob.estimators.training_range import BagRange

EMBEDDINGS = ("additive", "joint", "leaves")

_FEWEST_BAGS, _ABLATED_BAGS = 5, 500


class BagRegressor(BagModel):
    """Evidence that sharpens with a bag's size, times a label prior.

    Several embeddings are weighed by how well they predict held-out bags. The score model then
    turns their blend into evidence, so predictives are skewed, bounded or discrete as the labels
    are, and `target=` can swap the label prior.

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

    fitted_: FittedBagRegressor
    takes_censored = True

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

    def predict_subgroups(self, X: Any, by: Any, y: Any = None) -> Subgroups:
        """The label of each subgroup of each bag, split by the sample columns `by`.

        This takes a bag's label for the mean of its samples' unseen outcomes, and answers with the
        normal family of `AggregateRegressor`. Given the bags' labels `y`, subgroups add up to them.
        """
        model: Any = fitted(self)
        return model.subgroups(self.inputs(X)[0], by, y, self.device)

    def _for_preparing(self, distinct: Examples) -> Examples:
        return distinct.in_blocks()

    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedBagRegressor:
        with progress("First stage") as advance:
            return self._first_stage(examples, labels, seed, advance)

    def _first_stage(
        self, examples: Examples, labels: LabelSummary, seed: int, advance: Advance
    ) -> FittedBagRegressor:
        bags, y, names = examples.X, examples.y, _embeddings(self.embedding)
        examples.require(_FEWEST_BAGS)
        simplex = find_simplex(examples, labels, self.shares, self.point)
        bounds = fitting_bounds(examples, self.bounds, simplex)
        options = {"bounds": self.bounds, "label_scale": self.label_scale}
        prior = examples.label_prior(bounds)
        target = Target.of(prior, labels, **options)
        target.resolve(self.target)  # A bad target should fail before the first stage runs.

        covariates = Covariates.fit(bags, self.use_bag_size)
        embedder = Embedder.fit(bags, names, self.n_landmarks, seed)
        embedded = embedder(bags, covariates.transform(bags), self.device)
        embedded = replace(embedded, levels=level_shares(bags, embedder.encoder, covariates))
        advance(1)
        order = embedded.canonical_order(y)
        embedded = embedded[order]
        blocks, distance = Blocks.of(examples, order, seed), None
        if blocks.is_near.any():
            distance = blocks.distance(embedded, examples.sequence[order])

        def first_stage(task: Task) -> tuple[BagScorer, Estimates]:
            rng = np.random.default_rng(seed) if self.nonlinear else None
            label = task.z[order], task.weights[order], blocks
            return BagScorer.fit(embedded, *label, names, rng, advance)

        held: dict[str, Any] = {"distance": distance, "is_near": blocks.is_near}
        stage = fit_heads(examples, labels, prior, first_stage, order, simplex=simplex, **held)
        scorers = [each for head in stage.heads for each in head.scorers]
        experts = [each for scorer in scorers for each in scorer.experts.values()]
        training_range = BagRange.fit(bags, y if self.use_bag_size else None)
        if levels := [each for each in experts if isinstance(each, LevelExpert)]:
            training_range = _spanning_effects(training_range, embedded, levels[0], seed)
        known: dict[str, Any] = {"names": labels.names, "bounds": bounds, "shares": bool(simplex)}
        known |= {"weights": examples.weights, "label_std": examples.label_std}
        return FittedBagRegressor(
            labels=labels,
            target=target,
            constants=stage.constants,
            init={},
            coords=stage.coords,
            heads=stage.heads,
            training_range=training_range,
            seed=seed,
            training=examples.training_data(stage.rows, None),
            embedder=embedder.keeping({expert.embedding for expert in experts}),
            covariates=covariates,
            covariate_effects=np.array([_effects(h, embedded, labels) for h in stage.heads]),
            aggregate=NormalAggregate.fit(bags, y, seed=seed, **known),
        )


def _embeddings(embedding: str | Sequence[str]) -> tuple[str, ...]:
    names = [embedding] if isinstance(embedding, str) else list(embedding)
    if names == ["auto"]:
        return EMBEDDINGS
    if not names or not set(names) <= set(EMBEDDINGS):
        raise ValueError(f"embedding must be 'auto' or some of {EMBEDDINGS}, not {embedding!r}")
    return tuple(name for name in EMBEDDINGS if name in names)


def _spanning_effects(
    known: BagRange, embedded: Embeddings, expert: LevelExpert, seed: int
) -> BagRange:
    """The range, with the levels that stand in for a new one at even quantiles of the effects."""
    if known.covariates is None or known.covariates.values is None:
        return known
    schema, values = known.covariates.schema, known.covariates.values.copy()
    effects = np.split(expert.effects, np.cumsum([each.shape[1] for each in embedded.levels])[:-1])
    rng, places = np.random.default_rng(seed), (np.arange(len(values)) + 0.5) / len(values)
    # The covariates' categories are the last.
    for at, column in enumerate(reversed(with_many_levels(schema)), 1):
        codes = embedded.levels[-at].argmax(axis=1)
        chosen = codes[np.argsort(effects[-at][codes])][(places * len(codes)).astype(int)]
        values[column] = rng.permutation(np.array([None, *schema.levels(column)])[chosen])
    return replace(known, covariates=replace(known.covariates, values=values))


def _effects(head: Head, embedded: Embeddings, labels: LabelSummary) -> np.ndarray:
    """How far the head's scores move, in the label's units, without each covariate in turn."""
    n_bags, count = embedded.covariates.shape
    some = embedded[np.arange(0, n_bags, -(-n_bags // _ABLATED_BAGS))]
    versions = (replace(some, covariates=some.covariates * keep) for keep in 1 - np.eye(count))
    score, *others = (head.design.tame.inverse(head.rows(each).score) for each in (some, *versions))
    moves = [np.sqrt(np.mean((other - score) ** 2)) for other in others]
    return labels.column(head.column).scale * np.array(moves)
