"""`BagRegressor`'s first stage: regressions on several embeddings, scored on held-out bags."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bpd_models.features.forest import Forest
from bpd_models.features.layer import Layer, variances
from bpd_prob.data.folds import Fold
from bpd_prob.embedding.embeddings import Embeddings
from bpd_prob.estimators.score.experts import RidgeExpert
from bpd_prob.estimators.score.stack import Estimates, SizeNoise, Stack

FOREST = "forest on summaries"

# A covariate's prior weight, beside an embedding whose coordinates have a total variance of one.
_COVARIATE = 0.5
# An expert with a smaller share of the stack is not worth computing for new bags.
_LEAST_SHARE = 0.04
# Many bags can spare some for each leaf, which keeps the trees quick and the model file small.
_BAGS_PER_LEAF_SIZE = 2500


@dataclass(frozen=True, eq=False)
class BagExpert:
    """A ridge expert on one `embedding`, times its `gain`, and on the covariates."""

    embedding: str
    gain: float
    ridge: RidgeExpert

    def predict(self, embedded: Embeddings) -> np.ndarray:
        return self.ridge.predict(_design(embedded, self.embedding, self.gain))


@dataclass(frozen=True, eq=False)
class BagScorer:
    """The `experts` that were kept, best first, and a forest whose disagreement predicts errors.

    `ranking` maps the name of every expert that was tried to its held-out R².
    """

    experts: dict[str, BagExpert]
    forest: Forest | None
    ranking: dict[str, float]

    @classmethod
    def fit(
        cls,
        embedded: Embeddings,
        y: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
        folds: list[Fold] | None,
        embeddings: tuple[str, ...],
        rng: np.random.Generator | None,
    ) -> tuple[Self, Estimates]:
        """Fit standardised labels y [n]. Without `rng` only the linear experts are tried."""
        experts: dict[str, BagExpert] = {}
        held_out: dict[str, np.ndarray] = {}

        def add(name: str, embedding: str, relevance: np.ndarray | None = None) -> None:
            total = variances(getattr(embedded, embedding)).sum()
            gain = float(total**-0.5) if total > 1e-12 else 0.0
            x, is_linear = _design(embedded, embedding, gain), name == embedding
            layer = None if is_linear else Layer.fit(x, relevance)
            options = {"transform": name == "additive"}
            ridge, held_out[name] = RidgeExpert.fit(x, y, precision, folds, layer, **options)
            experts[name] = BagExpert(embedding, gain, ridge)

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
            min_leaf = max(min_leaf, min(len(y) // _BAGS_PER_LEAF_SIZE, 5))
            table = _design(embedded, "summaries", 1.0)
            forest, votes, importances = Forest.fit(table, y, weights, groups, min_leaf, rng)
            held_out[FOREST], error = votes[0], _log_disagreement(votes[1])
            add("layer on summaries", "summaries", importances)
            for name in embeddings:
                if name != "joint" or len(embeddings) == 1:
                    add(f"layer on {name}", name)

        every = Estimates(np.column_stack(list(held_out.values())), error, embedded.sizes)
        shares = dict(zip(held_out, Stack.fit(every, y, weights, groups)[0].shares, strict=True))
        best, *others = sorted(experts, key=lambda name: -shares[name])
        kept = [best, *(name for name in others if shares[name] >= _LEAST_SHARE)]
        ranking = {name: explained(name) for name in held_out}
        scorer = cls({name: experts[name] for name in kept}, forest, ranking)
        return scorer, every._replace(values=np.column_stack([held_out[k] for k in scorer.names]))

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.experts, FOREST) if self.forest else tuple(self.experts)

    def __call__(self, embedded: Embeddings) -> Estimates:
        values = [expert.predict(embedded) for expert in self.experts.values()]
        error = np.zeros(len(embedded.sizes))
        if self.forest:
            mean, spread = self.forest.predict(_design(embedded, "summaries", 1.0))
            values, error = [*values, mean], _log_disagreement(spread)
        return Estimates(np.column_stack(values), error, embedded.sizes)

    def variance(self, embedded: Embeddings) -> np.ndarray:
        """The variance [n] of the first stage's own error: that of its best ridge expert."""
        best = next(iter(self.experts.values()))
        return np.mean(best.ridge.deviations(_design(embedded, best.embedding, best.gain)) ** 2, 0)


def _design(embedded: Embeddings, name: str, gain: float) -> np.ndarray:
    embedding = getattr(embedded, name)
    return np.hstack([gain * embedding, _COVARIATE * embedded.covariates], dtype=embedding.dtype)


def _log_disagreement(spread: np.ndarray) -> np.ndarray:
    """The floor is there because unanimous trees can still be wrong."""
    return np.log(spread + 0.05)
