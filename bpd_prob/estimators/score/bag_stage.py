"""`BagRegressor`'s first stage: weigh the embeddings by how well they predict held-out bags.

Experts are stacked by non-negative least squares on their out-of-sample scores. Smooth linear
embeddings with few effective weights then go into the final program as features, to be fitted
again jointly with the evidence. The other experts' blend goes in as one score.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import lsq_linear

from bpd_models.basis import Basis
from bpd_models.features.forest import Forest
from bpd_models.ridge import Ridge
from bpd_prob.embedding.embeddings import Embeddings
from bpd_prob.estimators.score.evidence import explained
from bpd_prob.estimators.score.experts import (
    Design,
    ForestExpert,
    LayerExpert,
    LinearExpert,
    compress,
)

EMBEDDINGS = ("additive", "joint", "leaves")
_SMOOTH = ("additive", "joint")
_MOST_DIRECTIONS = 96
# An in-sample fit flatters itself by its weights' count over the bags': keep that share small.
_BAGS_PER_WEIGHT = 16
# A stack may undo a little shrinkage, but must not inflate an expert that found nothing.
_MOST_WEIGHT = 1.25
_LEAST_WEIGHT = 0.04
# Many bags can spare some for each leaf, which keeps the trees quick and the model file small.
_BAGS_PER_LEAF_SIZE = 2500
_SHARES = 1 - np.geomspace(1.0, 1e-3, 25)


@dataclass(frozen=True, eq=False)
class Member:
    """An expert in the stack. Its score is divided by 1 + `shrinkage` · N₀/N."""

    expert: Callable[[Embeddings], np.ndarray]
    weight: float
    shrinkage: float


@dataclass(frozen=True, eq=False)
class BagStage:
    """Turns `Embeddings` into the rows of the final program.

    `ranking` maps each expert's name to its out-of-sample R² and its weight in the stack.
    """

    members: tuple[Member, ...]
    doubter: Forest | None
    doubt_centre: float
    design: Design
    projection: np.ndarray
    centre: np.ndarray
    weights: np.ndarray
    typical_size: float
    ranking: dict[str, tuple[float, float]]

    def score(self, embedded: Embeddings) -> np.ndarray:
        """The stack's estimate of the standardised labels, less its mean."""
        rows = self.rows(embedded)
        return rows["score"] + rows["features"] @ self.weights

    def rows(self, embedded: Embeddings) -> dict[str, np.ndarray]:
        inverse_size = self.typical_size / embedded.sizes
        score, doubt = np.zeros((2, len(inverse_size)))
        for member in self.members:
            score += member.weight * member.expert(embedded) / (1 + member.shrinkage * inverse_size)
        if self.doubter:
            doubt = (
                _doubt(self.doubter.predict(ForestExpert.design(embedded))[1]) - self.doubt_centre
            )
        features = self.design(embedded) @ self.projection - self.centre
        return {"score": score, "doubt": doubt, "inverse_size": inverse_size, "features": features}


@dataclass(frozen=True, eq=False)
class Fitted:
    """A stage with what only its training bags have: out-of-sample rows, and a start."""

    stage: BagStage
    rows: dict[str, np.ndarray]
    constants: dict[str, object]
    init: dict[str, np.ndarray]
    stacked: np.ndarray
    precision: np.ndarray

    @classmethod
    def fit(
        cls,
        embedded: Embeddings,
        y: np.ndarray,
        embeddings: tuple[str, ...],
        nonlinear: bool,
        seed: int,
    ) -> Self:
        """Fit standardised labels y [n] of bags in an order that does not depend on the user's."""
        typical_size = float(np.exp(np.mean(np.log(embedded.sizes))))
        inverse_size = typical_size / embedded.sizes
        pool = _Pool(embedded, y, inverse_size)
        pool.add_linear(embeddings)
        if nonlinear:
            pool.add_nonlinear(embeddings, np.random.default_rng(seed))
        weights, stacked = pool.stack()

        direct = {name for name in pool.few_weights if name in _SMOOTH}
        kept = [name for name, weight in weights.items() if weight and name not in direct]
        score = sum((weights[name] * pool.scores[name] for name in kept), np.zeros(len(y)))
        smooth = [name for name in embeddings if name in _SMOOTH] or embeddings
        design = Design.fit(embedded, {name: weights[name] + 1e-3 for name in smooth})
        x = design(embedded)
        features, directions = compress(x)
        ridge = Ridge.fit(features, y - score, pool.linear_precision)
        values = ridge.basis.values / ridge.noise**2
        most = min(_MOST_DIRECTIONS, 4 * len(y) // _BAGS_PER_WEIGHT)
        rank = max(1, min(most, int(np.sum(values * ridge.weight_scale**2 > 0.02))))
        axes = ridge.basis.vectors[:, :rank]
        # Signs that rounding cannot flip, so that the seeded draws do not depend on it.
        axes = axes * np.where(np.cos(np.arange(x.shape[1])) @ directions @ axes < 0, -1, 1)
        basis = Basis(np.zeros(rank), np.eye(rank), values[:rank])

        doubt_centre = float(pool.doubt.mean())
        stage = BagStage(
            tuple(Member(pool.experts[k], weights[k], pool.shrinkage[k]) for k in kept),
            pool.doubter,
            doubt_centre,
            design,
            directions @ axes,
            ridge.basis.centre @ axes,
            ridge.weights @ axes,
            typical_size,
            {name: (explained(y, pool.scores[name]), weights[name]) for name in weights},
        )
        rows = {
            "score": score,
            "doubt": pool.doubt - doubt_centre,
            "inverse_size": inverse_size,
            "features": x @ stage.projection - stage.centre,
        }
        share = _sampling_share(y - stacked, inverse_size)
        init = basis.initial("weights", stage.weights, ridge.weight_scale)
        init |= {"offset": ridge.intercept, "sampling_share": np.clip(share, 0.05, 0.99)}
        constants = {"basis": basis, "weight_scale": ridge.weight_scale}
        return cls(stage, rows, constants, init, stacked, _precision(share, inverse_size))


class _Pool:
    """The experts fitted so far, with their out-of-sample scores."""

    def __init__(self, embedded: Embeddings, y: np.ndarray, inverse_size: np.ndarray) -> None:
        self.embedded, self.y, self.inverse_size = embedded, y, inverse_size
        self.experts: dict[str, Callable[[Embeddings], np.ndarray]] = {}
        self.scores: dict[str, np.ndarray] = {}
        self.shrinkage: dict[str, float] = {}
        self.few_weights: set[str] = set()
        self.linear_precision = np.ones(len(y))
        self.doubter: Forest | None = None
        self.doubt = np.zeros(len(y))

    def add_linear(self, embeddings: tuple[str, ...]) -> None:
        # Weighting rows sharpens the fit on large bags, which changes the best weights: iterate.
        for _ in range(2 if np.ptp(self.inverse_size) else 0):
            _, scores, _ = LinearExpert.fit(
                self.embedded, embeddings[0], self.y, self.linear_precision
            )
            self.linear_precision = self._precision_of(scores)
        for name in embeddings:
            expert, scores, freedom = LinearExpert.fit(
                self.embedded, name, self.y, self.linear_precision
            )
            self._add(name, expert, scores)
            if freedom <= min(len(self.y) / _BAGS_PER_WEIGHT, _MOST_DIRECTIONS / 1.5):
                self.few_weights.add(name)

    def add_nonlinear(self, embeddings: tuple[str, ...], rng: np.random.Generator) -> None:
        embedded, y, precision = self.embedded, self.y, self._precision_of(self._best())
        table = ForestExpert.design(embedded)
        # The weaker the signal, the more bags a leaf must average.
        min_leaf = round(1 + 6 * (1 - max(explained(y, self._best()), 0.0)) ** 2)
        min_leaf = max(min_leaf, min(len(y) // _BAGS_PER_LEAF_SIZE, 5))
        self.doubter, scores, spread, importances = Forest.fit(table, y, min_leaf, rng)
        self.doubt = _doubt(spread)
        self._add("forest on summaries", ForestExpert(self.doubter), scores)
        layer = LayerExpert.fit(embedded, "summaries", y, precision, importances)
        self._add("layer on summaries", *layer)
        for name in embeddings:
            if name != "joint" or len(embeddings) == 1:
                self._add(f"layer on {name}", *LayerExpert.fit(embedded, name, y, precision))

    def stack(self) -> tuple[dict[str, float], np.ndarray]:
        scores = np.column_stack(list(self.scores.values()))
        root = np.sqrt(self._precision_of(self._best()))
        weights, used = np.zeros(scores.shape[1]), np.arange(scores.shape[1])
        while len(used):
            system = scores[:, used] * root[:, None], self.y * root
            found = lsq_linear(*system, (0, _MOST_WEIGHT), method="bvls").x
            if found.min() >= _LEAST_WEIGHT:
                weights[used] = found
                break
            used = np.delete(used, found.argmin())
        return dict(zip(self.scores, weights.tolist(), strict=True)), scores @ weights

    def _add(
        self, name: str, expert: Callable[[Embeddings], np.ndarray], scores: np.ndarray
    ) -> None:
        """Experts are compared after each has been shrunk as far as small bags call for."""
        strengths = np.r_[0.0, np.geomspace(0.01, 3.0, 16)] if np.ptp(self.inverse_size) else [0.0]
        shrunk = scores / (1 + np.outer(strengths, self.inverse_size))
        weighted = shrunk * self._precision_of(scores)
        fit = weighted @ self.y
        gains = np.clip(fit / (np.sum(weighted * shrunk, axis=1) + 1e-12), 0, _MOST_WEIGHT)
        best = np.argmax(gains * (2 * fit - gains * np.sum(weighted * shrunk, axis=1)))
        self.experts[name], self.scores[name] = expert, shrunk[best]
        self.shrinkage[name] = float(strengths[best])

    def _best(self) -> np.ndarray:
        return max(self.scores.values(), key=lambda scores: explained(self.y, scores))

    def _precision_of(self, scores: np.ndarray) -> np.ndarray:
        return _precision(_sampling_share(self.y - scores, self.inverse_size), self.inverse_size)


def _precision(share: np.ndarray | float, inverse_size: np.ndarray) -> np.ndarray:
    return 1 / (1 + share * (inverse_size - 1))


def _sampling_share(residuals: np.ndarray, inverse_size: np.ndarray) -> float:
    """The likeliest ρ, where residuals have variances σ² (1 − ρ + ρ N₀/N)."""
    precisions = _precision(_SHARES[:, None], inverse_size)
    deviance = np.log(precisions @ residuals**2 + 1e-12) - np.log(precisions).mean(axis=1)
    return float(_SHARES[np.argmin(deviance)])


def _doubt(spread: np.ndarray) -> np.ndarray:
    """The log of the trees' disagreement, floored since unanimous trees can still be wrong."""
    return np.log(spread + 0.05)
