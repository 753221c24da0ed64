"""A fitted `BayesianPD`: the features that it is linear in, and its predictions."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY, Array, Data, Parameters, Program
from bpd_models.basis import RowSpace
from bpd_models.features.landmarks import Landmarks
from bpd_models.initial_fit import InitialFit, WeightedLabels
from bpd_models.likelihoods.reweighted import Reweighted, condensed
from bpd_models.likelihoods.shifted import Shifted, knots_suffice
from bpd_models.priors import Empirical, LabelPrior
from bpd_models.programs.shifted import SHIFTED, evidence
from bpd_prob.data import Schema, hash_rows
from bpd_prob.data.repeats import repeats_by_chance
from bpd_prob.embedding.pipeline import EncodedSample, Encoder
from bpd_prob.estimators.bayesian_pd.methods import METHODS
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.estimators.linear_priors import describe_priors
from bpd_prob.summary import Section

if TYPE_CHECKING:
    import torch

_SAMPLE_ROWS = 5000
# A band is all parameter uncertainty, so it needs more draws than a prediction does.
_BAND_DRAWS = 1000
# The scale of evidence that says nothing, in standard deviations of the labels.
_FLAT_EVIDENCE = 1e3


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """x, followed by k(x, u_l) times `kernel_scale` if there are landmarks.

    Keeping x lets the fit continue its trend among the rare labels, where the kernels fade out.
    With far more features than training rows, they are given as coordinates in a `row_space`.
    """

    encoder: Encoder
    landmarks: Landmarks | None = None
    kernel_scale: float = 1.0
    row_space: RowSpace | None = None

    @classmethod
    def linear(cls, table: pd.DataFrame, owners: np.ndarray) -> Self:
        return cls(Encoder.fit(Schema.fit(table, examples=owners).with_features(), table))

    def with_kernel(
        self,
        table: pd.DataFrame,
        owners: np.ndarray,
        labels: WeightedLabels,
        kernel: Any,
        count: Any,
        length: Any,
        seed: int,
    ) -> Self:
        """Add `count` landmarks. The marginal likelihood chooses a `length` that is None."""
        hashes = hash_rows(self.encoder.schema.select(table))
        rows = np.lexsort([*np.atleast_2d(labels.y.T), hashes])
        rows = rows[:: -(-len(rows) // _SAMPLE_ROWS)]
        x = self.encoder.transform(table.iloc[rows])
        # Equal features are one example's, unless the columns have so few values that many agree.
        _, first, equal = np.unique(hashes[rows], return_index=True, return_inverse=True)
        by_chance = repeats_by_chance(table.iloc[rows[first]], np.bincount(equal))
        examples = owners[rows] if by_chance else owners[rows[first]][equal]
        sample = EncodedSample(self.encoder, x, examples, np.ones(len(x)))
        candidates = []
        for landmarks in sample.landmarks(count, kernel, length, seed):
            # Both parts share one prior scale, so they are made to vary equally.
            variance = landmarks.features(x).var(axis=0).sum()
            scale = np.sqrt(x.var(axis=0).sum() / variance) if variance > 1e-20 else 1.0
            candidates.append(type(self)(self.encoder, landmarks, float(scale)))
        features = [candidate.reduced(candidate._extend(x))[1] for candidate in candidates]
        compared = labels[rows].discounted(features[len(features) // 2])
        scores = [InitialFit.linear(each, compared).score for each in features]
        return candidates[int(np.argmax(scores))]

    def reduced(self, features: np.ndarray) -> tuple[Self, np.ndarray]:
        """The map with the row space of some of its `features` if they are wide, and them in it."""
        space = RowSpace.fit(features)
        return replace(self, row_space=space), space.transform(features) if space else features

    @property
    def names(self) -> list[str]:
        if self.row_space:
            return self.row_space.names
        return self.encoder.names + [f"landmark {i}" for i in range(len(self.landmarks or ()))]

    def transform(self, table: pd.DataFrame) -> np.ndarray:
        """float64 [rows, len(names)]."""
        features = self._extend(self.encoder.transform(table))
        return self.row_space.transform(features) if self.row_space else features

    def describe(self) -> str:
        if self.landmarks is None:
            return f"linear in {len(self.encoder.names):,} standardised features"
        kernel, lengths = self.landmarks.kernel, self.landmarks.length_scale
        name = kernel if isinstance(kernel, str) else type(kernel).__name__
        return (
            f"linear, plus the {name} kernel at {len(self.landmarks)} landmarks "
            f"(length scale {np.median(lengths):.3g} sd)"
        )

    def linear_layer(self, weights: np.ndarray, intercept: np.ndarray) -> "torch.nn.Linear":
        """intercept + transform(x) @ weights, with weights [p] or [p, D], as a layer on raw x."""
        import torch

        schema, standardiser = self.encoder.schema, self.encoder.standardiser
        if self.landmarks is not None or schema.is_indicator.any() or len(standardiser.had_blanks):
            raise ValueError(
                "this model is not linear in its raw columns, because it has a kernel, categories "
                "or blanks: fit it to complete numeric features with kernel=None, or call predict"
            )
        if space := self.row_space:
            weights = space.components @ weights[: space.components.shape[1]]
            intercept = intercept - space.centre @ weights
        raw = np.atleast_2d(weights.T) * standardiser.factor
        # The ordinary constructor would draw from torch's global random state.
        layer = torch.nn.utils.skip_init(torch.nn.Linear, *raw.T.shape)
        bias = intercept - raw @ standardiser.centre
        layer.load_state_dict({"weight": torch.tensor(raw), "bias": torch.tensor(bias)})
        return layer

    def _extend(self, x: np.ndarray) -> np.ndarray:
        if self.landmarks is None:
            return x
        return np.hstack([x, self.kernel_scale * self.landmarks.features(x)])


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedBayesianPD(FittedModel):
    """`has_signal` says, for each label dimension, whether the `features` beat a constant.

    `facts` are further lines for the summary. A `calibration` on held-out rows is an offset and a
    slope for the location of the `pooled_evidence`, and a factor for its scale.
    """

    features: FeatureMap
    method: str
    has_signal: np.ndarray
    facts: dict[str, str] = field(default_factory=dict)
    calibration: np.ndarray | None = None
    draws_needed: int = 100

    locations = (*FittedModel.locations, "train_intercept")
    spreads = (*FittedModel.spreads, "train_weights")

    @property
    def program(self) -> Program:
        return SHIFTED

    @property
    def predictive_draws(self) -> int:
        return self.draws_needed

    def infer(self, inference: Any, device: str) -> Self:
        model, knots = super().infer(inference, device), self.constants["knots"]
        if knots is None or knots_suffice(knots, float(np.median(model.posterior.draws["noise"]))):
            return model
        return replace(self, constants=self.constants | {"knots": None}).infer(inference, device)

    def without_training_data(self) -> Self:
        # BMC's priors are the labels themselves, and only a fit needs more than their density.
        prior, target = self.constants["label_prior"], self.target
        if isinstance(target.train, Empirical):
            target = replace(target, train=target.train.smooth)
        smooth = prior.smooth if isinstance(prior, Empirical) else prior
        constants = self.constants | {"label_prior": smooth}
        return replace(self, training=None, target=target, constants=constants)

    def rows(self, X: pd.DataFrame, device: str) -> Rows:
        return {"features": self.features.transform(X) - self.constants["basis"].centre}

    def predictor(self, target: Any) -> Predictor:
        predictor = partial(self._shifted, self.target.standardised(target))
        if self.target.marginals is None or not self.target.is_train(target):
            return predictor
        # A joint mixture knows neither the atoms nor the limits of each label.
        noise = np.median(self.posterior.draws.get("noise", np.ones((1, 1))), axis=(0, 1))
        ratio = self.target.ratio(target, noise / np.hypot(1, noise))
        return predictor if ratio is None else partial(_restricted, predictor, ratio)

    def _shifted(self, prior: LabelPrior | None, parameters: Parameters, data: Data) -> Shifted:
        loc, scale = evidence(parameters, data)
        if self.calibration is not None:
            (offset, slope, factor), (loc, scale) = (
                self.calibration,
                self.pooled_evidence(loc, scale),
            )
            loc, scale = (offset + slope * loc)[None], (factor * scale)[None]
        scale = np.where(self.has_signal, scale, _FLAT_EVIDENCE)
        return Shifted(NUMPY, loc * self.has_signal, scale, prior)

    @staticmethod
    def pooled_evidence(loc: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's normal evidence with the mean and variance of that of all the draws."""
        return loc.mean(axis=0), np.sqrt(np.mean(scale**2, axis=0) + loc.var(axis=0))

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        # Predictions ignore features that show no signal, but their effects are not known to be 0.
        model = replace(self, has_signal=np.ones_like(self.has_signal))
        draws, rows = self.posterior.thinned(_BAND_DRAWS), self.rows(frame, device)
        return model.mixture(model.predictor(target), draws, rows, frame.index).moments_by_draw()[0]

    def linear_layer(self) -> "torch.nn.Linear":
        """The evidence's location at the posterior mean, from raw features to the label's units."""
        draws, labels = self.posterior.thinned(self.predictive_draws), self.labels
        weights = draws["weights"].mean(axis=0) * self.has_signal
        intercept = draws["intercept"].mean(axis=0) - self.constants["basis"].centre @ weights
        if self.calibration is not None:
            offset, slope, _ = self.calibration
            weights, intercept = slope * weights, offset + slope * intercept
        middle = (labels.low + labels.high) / 2
        at_zero = np.where(self.has_signal, labels.shift + labels.scale * intercept, middle)
        return self.features.linear_layer(labels.scale * weights, at_zero)

    def describe(self, target: Any) -> dict[str, Section]:
        model = {"evidence": self.features.describe(), "method": METHODS[self.method]}
        train = self.without_training_data().target.train
        model |= {"training prior": repr(train), **self.target.describe(target), **self.facts}
        if not self.has_signal.all():
            silent = np.flatnonzero(~self.has_signal).tolist()
            model["no signal"] = (
                "the features predict the label no better than a constant does"
                + (f" in dimensions {silent}" if self.has_signal.ndim else "")
                + ", so predictions are the target prior"
            )
        sites = {"intercept": "train_intercept", "weights": "train_weights"}
        lines = describe_priors(self.constants["priors"], self.labels)
        priors = {sites.get(name, name): line for name, line in lines.items()}
        priors["intercept, weights"] = "the train_ ones times 1 + noise² / variance of the labels"
        encoder = self.features.encoder
        return {
            "Model": model,
            "Columns": encoder.schema.describe(),
            "Cells": list(encoder.schema.findings),
            "Priors": priors,
        }


def _restricted(
    predictor: Predictor, ratio: LabelPrior, parameters: Parameters, data: Data
) -> Reweighted:
    """Normals with a predictor's moments, moved to where each label can be."""
    mean, variance = predictor(parameters, data).moments()
    return Reweighted(NUMPY, *condensed(mean, np.sqrt(variance)), ratio)
