"""`BagRegressor`'s first stage: regressions on several embeddings, scored on held-out bags."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from bpd_inference import Advance
from bpd_models.anonymity import FEWEST_EXAMPLES
from bpd_models.features.forest import Forest
from bpd_models.features.layer import Layer, principal_span, variances
from bpd_models.random_effects import HeldOut, RandomEffects
from bpd_prob.data.folds import Fold, count_units
from bpd_prob.embedding.embeddings import Embeddings
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.score.distance import Distance, near_examples
from bpd_prob.estimators.score.experts import RidgeExpert
from bpd_prob.estimators.score.stack import Estimates, SizeNoise, Stack

FOREST, LEVELS = "forest on summaries", "effects of levels"

# A covariate's prior weight, beside an embedding whose coordinates have a total variance of one.
_COVARIATE = 0.5
# An expert with a smaller share of the stack is not worth computing for new bags.
_LEAST_SHARE = 0.04
# Many bags can spare some for each leaf, which keeps the trees quick and the model file small.
_BAGS_PER_LEAF_SIZE = 2500
_GROUP_FOLDS, _LEVEL_FOLDS, _DRAWS = 8, 10, 32


class Blocks(NamedTuple):
    """How bags are held out: with their `groups`, in `folds`, unless they are `is_near`.

    Without groups, and if they are near, they are held out alone. See `Examples` for the `owners`.
    """

    groups: np.ndarray | None
    folds: list[Fold] | None
    is_near: np.ndarray
    owners: np.ndarray

    @classmethod
    def of(cls, examples: Examples, order: np.ndarray, seed: int) -> "Blocks":
        """For the examples in another `order`, which does not depend on their own."""
        n, owners = len(order), examples.owners[order]
        if examples.groups is None:
            return cls(None, None, np.zeros(n, dtype=bool), owners)
        ordered = replace(examples, y=examples.y[order], groups=examples.groups[order])
        folds = ordered.folds(min(_GROUP_FOLDS, count_units(n, examples.groups)), seed)
        groups = examples.groups[order]
        for number, (_, test) in enumerate(folds if examples.serial else ()):
            groups[test] = number
        return cls(groups, folds, near_examples(ordered, seed), owners)

    def distance(self, embedded: Embeddings, sequence: np.ndarray) -> tuple[Distance, np.ndarray]:
        """The distance for new bags, and that of each training bag as it was held out."""
        near, rows = np.flatnonzero(self.is_near), np.arange(len(sequence))
        folds = [
            (np.delete(rows, near[k::_GROUP_FOLDS]), near[k::_GROUP_FOLDS])
            for k in range(_GROUP_FOLDS)
        ]
        folds += [(train, test[~self.is_near[test]]) for train, test in self.folds or ()]
        model, held_out = Distance.fit(embedded, None, sequence, folds)
        return model, held_out[np.argsort(np.concatenate([test for _, test in folds]))]


@dataclass(frozen=True, eq=False)
class BagExpert:
    """A ridge expert on one `embedding`, times its `gain`, and on the covariates."""

    embedding: str
    gain: float
    ridge: RidgeExpert

    def predict(self, embedded: Embeddings) -> np.ndarray:
        return self.ridge.predict(_design(embedded, self.embedding, self.gain))

    def variance(self, embedded: Embeddings) -> np.ndarray:
        """The posterior variance [n] of `predict`."""
        return np.mean(self.ridge.deviations(_design(embedded, self.embedding, self.gain)) ** 2, 0)


@dataclass(frozen=True, eq=False)
class LevelExpert:
    """A ridge `expert`, plus the mean over a bag of the `effects` of its many levels.

    `variances` are those of the effects, in units of `noise`². `share` is its share of the stack.
    """

    expert: BagExpert
    effects: np.ndarray
    variances: np.ndarray
    noise: float
    share: float = 1.0

    @classmethod
    def fit(
        cls,
        base: BagExpert,
        embedded: Embeddings,
        y: np.ndarray,
        precision: np.ndarray,
        folds: list[Fold] | None,
    ) -> tuple[Self, HeldOut] | None:
        """Fit the features of `base` again, jointly with the levels. None if those do not help.

        A level's mean label is not handed to the other experts as a feature: beside the level's
        indicator, the means of the other folds would give away a held-out bag's own label.
        """
        x, layer = _design(embedded, base.embedding, base.gain), base.ridge.layer
        features, directions = principal_span(x) if layer is None else layer.features(x)
        # A level's bags are spread over the folds, so each is scored with nearly all the others.
        fold = np.argsort(np.lexsort(embedded.content())) % _LEVEL_FOLDS
        for number, (_, test) in enumerate(folds or ()):
            fold[test] = number
        if not (found := RandomEffects.fit(features, embedded.levels, y, precision, fold)):
            return None
        fit, held_out = found
        draws = fit.root @ np.random.default_rng(0).standard_normal((len(fit.root), _DRAWS))
        weights = directions @ np.column_stack([fit.weights, draws])
        intercept = np.r_[fit.intercept, -features.mean(axis=0) @ draws]
        expert = BagExpert(base.embedding, base.gain, RidgeExpert(layer, weights, intercept, None))
        return cls(expert, fit.effects, fit.variances, fit.noise), held_out

    @property
    def embedding(self) -> str:
        return self.expert.embedding

    def predict(self, embedded: Embeddings) -> np.ndarray:
        return self.expert.predict(embedded) + sparse.hstack(embedded.levels) @ self.effects

    def level_variance(self, embedded: Embeddings) -> np.ndarray:
        """The variance [n] of the levels' part of `predict`, in units of `noise`²."""
        return sparse.hstack(embedded.levels) ** 2 @ self.variances

    def variance(self, embedded: Embeddings) -> np.ndarray:
        """The posterior variance [n] of `predict`."""
        return self.expert.variance(embedded) + self.noise**2 * self.level_variance(embedded)

    def error(self, level_variance: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The log size of the stack's errors, from that of the `others`, who ignore the levels."""
        return self.share * np.log1p(level_variance) / 2 + (1 - self.share) * others


@dataclass(frozen=True, eq=False)
class BagScorer:
    """The `experts` that were kept, best first, and a forest whose disagreement predicts errors.

    `ranking` maps the name of every expert that was tried to its held-out R².
    """

    experts: dict[str, BagExpert | LevelExpert]
    forest: Forest | None
    ranking: dict[str, float]

    @classmethod
    def fit(
        cls,
        embedded: Embeddings,
        y: np.ndarray,
        weights: np.ndarray,
        blocks: Blocks,
        embeddings: tuple[str, ...],
        rng: np.random.Generator | None,
        advance: Advance,
    ) -> tuple[Self, Estimates]:
        """Fit standardised labels y [n]. Without `rng` only the linear experts are tried.

        `advance` is called for each regression that is done.
        """
        groups, folds, is_near, owners = blocks
        experts: dict[str, BagExpert] = {}
        held_out: dict[str, np.ndarray] = {}

        def add(name: str, embedding: str, relevance: np.ndarray | None = None) -> None:
            total = variances(getattr(embedded, embedding)).sum()
            gain = float(total**-0.5) if total > 1e-12 else 0.0
            x, is_linear = _design(embedded, embedding, gain), name == embedding
            layer = None if is_linear else Layer.fit(x, relevance, owners)
            options = {"transform": name == "additive"}
            ridge, held_out[name] = RidgeExpert.fit(
                x, y, precision, folds, is_near, layer, **options
            )
            experts[name] = BagExpert(embedding, gain, ridge)
            advance(1)

        def explained(name: str) -> float:
            return float(1 - weights @ (y - held_out[name]) ** 2 / (weights @ y**2 + 1e-300))

        def by_size(name: str) -> np.ndarray:
            sizes = embedded.sizes
            return weights / SizeNoise.fit(y - held_out[name], sizes, weights)(sizes)

        # Weighting bags by size sharpens the fit on large ones, which changes the weights: iterate.
        precision = weights
        for _ in range(2 if np.ptp(embedded.sizes) else 0):
            add(embeddings[0], embeddings[0])
            precision = by_size(embeddings[0])
        for name in embeddings:
            add(name, name)

        forest, error = None, np.zeros(len(y))
        if rng is not None:
            best = max(held_out, key=explained)
            precision = by_size(best)
            # The weaker the signal, the more bags a leaf must average.
            min_leaf = round(1 + 6 * (1 - max(explained(best), 0.0)) ** 2)
            fewest = (FEWEST_EXAMPLES - 1) * int(np.bincount(owners).max()) + 1
            min_leaf = max(min_leaf, fewest, min(len(y) // _BAGS_PER_LEAF_SIZE, 5))
            table = _design(embedded, "summaries", 1.0)
            forest, votes, importances = Forest.fit(
                table, y, weights, groups, is_near, min_leaf, rng
            )
            held_out[FOREST], error = votes[0], _log_disagreement(votes[1])
            advance(1)
            add("layer on summaries", "summaries", importances)
            for name in embeddings:
                if name != "joint" or len(embeddings) == 1:
                    add(f"layer on {name}", name)

        tried: dict[str, BagExpert | LevelExpert] = dict(experts)
        base, level_variance = experts[max(experts, key=explained)], np.zeros(len(y))
        if embedded.levels and (found := LevelExpert.fit(base, embedded, y, precision, folds)):
            tried[LEVELS], (held_out[LEVELS], level_variance) = found

        every = Estimates(np.column_stack(list(held_out.values())), error, embedded.sizes)
        shares = dict(zip(held_out, Stack.fit(every, y, weights, groups)[0].shares, strict=True))
        best, *others = sorted(tried, key=lambda name: -shares[name])
        kept = [best, *(name for name in others if shares[name] >= _LEAST_SHARE)]
        if LEVELS in kept and isinstance(levels := tried[LEVELS], LevelExpert):
            tried[LEVELS] = levels = replace(levels, share=float(shares[LEVELS]))
            error = levels.error(level_variance, error)
        ranking = {name: explained(name) for name in held_out}
        scorer = cls({name: tried[name] for name in kept}, forest, ranking)
        values = np.column_stack([held_out[name] for name in scorer.names])
        return scorer, Estimates(values, error, embedded.sizes)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.experts, FOREST) if self.forest else tuple(self.experts)

    def __call__(self, embedded: Embeddings) -> Estimates:
        values = [expert.predict(embedded) for expert in self.experts.values()]
        error = np.zeros(len(embedded.sizes))
        if self.forest:
            mean, spread = self.forest.predict(_design(embedded, "summaries", 1.0))
            values, error = [*values, mean], _log_disagreement(spread)
        if isinstance(levels := self.experts.get(LEVELS), LevelExpert):
            error = levels.error(levels.level_variance(embedded), error)
        return Estimates(np.column_stack(values), error, embedded.sizes)

    def variance(self, embedded: Embeddings) -> np.ndarray:
        """The variance [n] of the first stage's own error: that of its best ridge expert."""
        return next(iter(self.experts.values())).variance(embedded)


def _design(embedded: Embeddings, name: str, gain: float) -> np.ndarray:
    embedding = getattr(embedded, name)
    return np.hstack([gain * embedding, _COVARIATE * embedded.covariates], dtype=embedding.dtype)


def _log_disagreement(spread: np.ndarray) -> np.ndarray:
    """The floor is there because unanimous trees can still be wrong."""
    return np.log(spread + 0.05)
