"""A `BagRegressor` that was saved in format 1."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bpd_inference import resolve_engine
from bpd_models.backend import NUMPY, Array, Data, Parameters, Program
from bpd_models.priors import GaussianMixture, Independent
from bpd_models.targets import Target
from bpd_prob.archive.format1.learners import StoredForest, StoredRidge
from bpd_prob.archive.format1.likelihood import WarpedEvidence
from bpd_prob.archive.format1.score_model import (
    BAG_PRIORS,
    BAG_PROGRAM,
    ORIGIN,
    bag_variance_parts,
    suffixed,
    unsuffixed,
    vector_program,
)
from bpd_prob.data import Bags
from bpd_prob.embedding.embeddings import Embedder, Embeddings
from bpd_prob.embedding.pipeline import Covariates
from bpd_prob.estimators.aggregate import Subgroups
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.summary import Section

_SUBGROUP_DRAWS = 200
_BLOCK_BAGS = 64


@dataclass(frozen=True, eq=False)
class BagHead:
    """The first stage and the evidence for the label in one `column`.

    Each of the `experts` is (expert, weight, s), and its score is divided by 1 + s · N₀/N. The
    spread of the `forest`'s trees predicts the error. `projection` gives the program's features,
    on which the first stage put `weights`. `facts` and `tables` are for the summary.
    """

    column: int
    target: Target
    evidence: WarpedEvidence
    experts: tuple[tuple[Callable[[Embeddings], np.ndarray], float, float], ...]
    forest: StoredForest | None
    error_centre: float
    projection: StoredRidge
    weights: np.ndarray
    typical_size: float
    score_variance: float
    facts: dict[str, str]
    tables: dict[str, pd.DataFrame]

    def rows(self, bags: Embeddings, sizes: np.ndarray) -> Rows:
        inverse_size = self.typical_size / sizes
        score, error = np.zeros((2, len(sizes)))
        for expert, weight, shrinkage in self.experts:
            score += weight * expert(bags) / (1 + shrinkage * inverse_size)
        if self.forest:
            error = np.log(self.forest.moments(bags)[1] + 0.05) - self.error_centre
        features = self.projection(bags)
        return {"score": score, "doubt": error, "inverse_size": inverse_size, "features": features}

    def subgroup_prior(self, rows: Rows, sizes: np.ndarray) -> GaussianMixture:
        """A normal prior with the bags' variance, plus whatever more these rows' scores have."""
        square = np.average((rows["score"] + rows["features"] @ self.weights) ** 2, weights=sizes)
        labels = self.target.labels
        variance = labels.scale**2 * (1 + max(square - self.score_variance, 0.0))
        return GaussianMixture(np.ones(1), np.r_[labels.shift], np.r_[variance])


@dataclass(frozen=True, eq=False, kw_only=True)
class Format1Bags(FittedModel):
    """A head for each modelled label, and the `correlation` of the copula that joins them.

    Of shares, the largest has no head, and `constants["simplex"]` completes it.
    """

    embedder: Embedder
    covariates: Covariates
    heads: tuple[BagHead, ...]
    correlation: np.ndarray | None

    predictive_draws = 32
    locations = spreads = ()
    has_first_stage = models_bag_sampling = True

    @property
    def program(self) -> Program:
        return vector_program(len(self.heads)) if self._is_vector else BAG_PROGRAM

    def infer(self, inference: Any, device: str) -> Self:
        """Another engine's posterior. The first stages and the `correlation` stay."""
        data = dict(self.problem("refit").data)
        if simplex := data.pop("simplex", None):
            data["y"] = data["y"][:, simplex.modelled]
        engine = resolve_engine(inference)
        posterior = engine.fit(self.program, data, seed=self.seed, device=device, init=self.init)
        return replace(self, posterior=posterior)

    def rows(self, X: Bags, device: str) -> Rows:
        embedded = self.embedder(X, self.covariates.transform(X), device)
        return self._merged([head.rows(embedded, X.effective_sizes) for head in self.heads])

    def predictor(self, target: Any) -> Predictor:
        dim = np.size(self.labels.scale)
        if isinstance(target, str) or dim == 1:
            return self._under([target] * len(self.heads))
        if not isinstance(target, Independent) or target.dim != dim:
            raise ValueError(
                f"for {dim} labels, target must be 'train', 'balanced' or bp.priors.Independent "
                f"with a prior for each, not {target!r}"
            )
        return self._under([target.marginals[head.column] for head in self.heads])

    def _under(self, targets: Sequence[Any]) -> Predictor:
        model = self.without_training_data()
        return partial(model._likelihood, self._evidence(targets))

    def _evidence(self, targets: Sequence[Any]) -> dict[str, Any]:
        pairs = zip(self.heads, targets, strict=True)
        return self._merged(
            [
                {"evidence": head.evidence.under(self._target_of(head).standardised(t))}
                for head, t in pairs
            ]
        )

    def _target_of(self, head: BagHead) -> Target:
        """One label's part of the target, whose bounds and scale may have been set anew."""
        if not self._is_vector:
            return self.target
        bounds = head.target.bounds if "simplex" in self.constants else None
        if self.target.bounds is not None:
            bounds = self.target.bounds[:, head.column]
        return head.target.restated(bounds, self.target.label_scale)

    def _likelihood(self, evidence: dict[str, Any], parameters: Parameters, data: Data) -> Any:
        swapped = {**data, **evidence, "correlation": self.correlation}
        return self.program.likelihood(NUMPY, parameters, swapped)

    def subgroups(self, bags: Bags, by: Any, y: Any, device: str) -> Subgroups:
        """Each subgroup's label, predicted as if the subgroup were a bag."""
        if y is not None:
            raise ValueError(
                "this model was saved by bpd-prob 0.1, and cannot condition subgroups on the bags' "
                "labels: leave y= out, or fit it again"
            )
        subgroups, groups = bags.split(by)
        covariates, sizes = self.covariates.transform(bags), subgroups.effective_sizes
        embedded = self.embedder(subgroups, covariates[groups["parent"]], device)
        rows = [head.rows(embedded, sizes) for head in self.heads]
        wide = [h.subgroup_prior(each, sizes) for h, each in zip(self.heads, rows, strict=True)]
        draws = self.posterior.thinned(_SUBGROUP_DRAWS)
        dist = self.mixture(self._under(wide), draws, self._merged(rows), subgroups.ids)
        given = {field.name: getattr(dist, field.name) for field in fields(dist)}
        return Subgroups(**given, weights=pd.Series(subgroups.total_weights, subgroups.ids))

    def describe(self, target: Any) -> dict[str, Section]:
        shared = self.target.describe(target)
        if simplex := self.constants.get("simplex"):
            shared["shares"] = f"sum to {simplex.total:g}; the largest is what the rest leave"
        sections: dict[str, Section] = {"Columns": self.embedder.encoder.schema.describe()}
        for number, head in enumerate(self.heads):
            names = ", ".join(head.target.labels.names)
            label = f" for {names} (_{number})" if len(self.heads) > 1 else ""
            sections[f"Model{label}"] = shared | head.facts | ORIGIN
            sections |= {f"{title}{label}": table for title, table in head.tables.items()}
        return sections | {"Priors": BAG_PRIORS}

    def variance_parts(self, X: Bags, index: pd.Index, target: Any, device: str) -> pd.DataFrame:
        """The predictive variance under the training prior, for each label that has a head."""
        rows, draws = self.rows(X, device), self.posterior.thinned(self.predictive_draws)
        constants, blocks = self.constants | self._evidence(["train"] * len(self.heads)), []
        for at in np.array_split(np.arange(len(X)), -(-len(X) // _BLOCK_BAGS)):
            data = constants | {name: values[at] for name, values in rows.items()}
            blocks.append(list(map(bag_variance_parts, self._split(draws), self._split(data))))
        units = [head.target.labels.scale**2 for head in self.heads]
        parts, columns = (
            np.concatenate(blocks, axis=2).T,
            ["label_noise", "weights", "bag_sampling"],
        )
        if self._is_vector:
            names = self.labels.names or range(np.size(self.labels.scale))
            columns = pd.MultiIndex.from_product([columns, [names[h.column] for h in self.heads]])
        return pd.DataFrame((parts * units).reshape(len(X), -1), index, columns)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        """Draws of the score of a bag of typical size that holds only copies of each sample."""
        alone = Bags.from_rows(frame, np.ones(len(frame), dtype=int))
        embedded = self.embedder(alone, np.zeros((len(frame), len(self.covariates.names))), device)
        posterior, scores = self.posterior.thinned(_SUBGROUP_DRAWS), []
        for head, draws in zip(self.heads, self._split(posterior), strict=True):
            rows, labels = (
                head.rows(embedded, np.full(len(frame), head.typical_size)),
                head.target.labels,
            )
            score = draws["gain"][:, None] * rows["score"] + draws["weights"] @ rows["features"].T
            scores.append(labels.shift + labels.scale * (draws["offset"][:, None] + score))
        if simplex := self.constants.get("simplex"):
            scores.insert(simplex.rest, simplex.total - sum(scores))
        return np.stack(scores, axis=-1) if self._is_vector else scores[0]

    @property
    def _is_vector(self) -> bool:
        return np.ndim(self.labels.scale) > 0

    def _merged(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        return suffixed(parts) if self._is_vector else parts[0]

    def _split(self, merged: Any) -> list[Any]:
        count = len(self.heads)
        return [unsuffixed(merged, d) for d in range(count)] if self._is_vector else [merged]
