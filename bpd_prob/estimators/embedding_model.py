"""What `RBFNetwork`, `BLR`, `Shrinkage` and `BDR` share: a normal regression on embeddings."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd

from bpd_inference import Posterior, summarise
from bpd_models.backend import NUMPY, Array, Data, Parameters
from bpd_models.features.landmarks import DoubleSum
from bpd_models.labels import LabelSummary, show
from bpd_models.likelihoods.normal import Normal
from bpd_models.likelihoods.reweighted import Reweighted, condensed
from bpd_models.priors import Binned
from bpd_models.programs.linear import each_row, linear_mean
from bpd_models.ridge import InitialFit
from bpd_models.targets import Target, label_bounds
from bpd_prob.data import Bags
from bpd_prob.embedding.design import Choice, Design, Search, outputs_of
from bpd_prob.embedding.pipeline import Covariates, EncodedSample
from bpd_prob.estimators.base import BagModel, Examples
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.estimators.linear_priors import describe_priors, fixed_scales, linear_priors
from bpd_prob.estimators.training_range import BagRange
from bpd_prob.summary import Section

CLOSED_FORM = "closed_form"

_FEWEST_BAGS = 3
_BLOCK_ROWS = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedEmbeddingModel(FittedModel):
    """A `design` that turns bags into features, and the closed-form fit that chose it.

    `sizes` are the least, median and greatest effective size of the training bags. `facts` are the
    estimator's own lines in the summary.
    """

    design: Design
    initial: InitialFit
    sizes: np.ndarray
    facts: dict[str, str]

    def rows(self, X: Bags, device: str) -> Rows:
        features = self.design.features(X, device)
        return {"features": features - self.initial.basis.centre, "size": X.effective_sizes}

    def normal(self, parameters: Parameters, data: Data) -> Normal:
        """The predictive under the training prior, for each draw."""
        return cast(Normal, self.program.likelihood(NUMPY, parameters, data))

    def predictor(self, target: Any) -> Predictor:
        ratio = self.target.ratio(target, float(np.mean(self.initial.ridge.noise)))
        return self.normal if ratio is None else partial(self._reweighted, ratio)

    def _reweighted(self, ratio: Binned, parameters: Parameters, data: Data) -> Reweighted:
        normal = self.normal(parameters, data)
        return Reweighted(NUMPY, *condensed(normal.loc, normal.scale), ratio)

    def variance_parts(self, X: Bags, index: pd.Index, target: Any, device: str) -> pd.DataFrame:
        """The variance under the training prior, whatever the target."""
        rows, draws = self.rows(X, device), self.posterior.thinned(self.predictive_draws)
        blocks = []
        for start in range(0, len(X), _BLOCK_ROWS):
            block = {name: values[start : start + _BLOCK_ROWS] for name, values in rows.items()}
            data = self.data(block)
            loc, variance = self.normal(draws, data).moments()
            noise = np.mean(each_row(draws["noise"], data) ** 2, axis=0) * np.ones(loc.shape[1:])
            weights, rest = loc.var(axis=0), np.maximum(variance.mean(axis=0) - noise, 0.0)
            # Without shrinkage the rest is the weights' variance, integrated in closed form.
            sampling = rest * self.models_bag_sampling
            blocks.append([noise, weights + rest - sampling, sampling])
        parts = np.concatenate(blocks, axis=1) * self.labels.scale**2
        names = "label_noise", "weights", "bag_sampling"
        return self.parts_table(dict(zip(names, parts, strict=True)), index)

    def sample_function(self, frame: pd.DataFrame, target: Any, device: str) -> Array:
        """Draws of f, whose mean over an endless bag is that bag's expected label.

        Covariates are held at their training means.
        """
        embedded = self.design.sample_features(frame, device)
        centred = embedded - self.initial.basis.centre[: embedded.shape[1]]
        features = np.pad(centred, ((0, 0), (0, len(self.design.covariates.names))))
        draws = self.posterior.thinned(self.predictive_draws)
        values = linear_mean(draws, self.constants | {"features": features})
        return self.labels.shift + self.labels.scale * values

    def describe(self, target: Any) -> dict[str, Section]:
        design, posterior = self.design, self.reported_posterior()
        least, median, greatest = self.sizes
        model = _describe_kernel(design) | {
            **self.target.describe(target),
            "effective bag sizes": f"{least:.4g} to {greatest:.4g}, median {median:.4g}",
            "bag size": _size_contribution(design, posterior, self.labels.scale),
        }
        closed_form = posterior.diagnostics.engine == "closed form"
        return {
            "Columns": design.encoder.schema.describe(),
            "Model": model | self.facts,
            "Covariates": _covariate_effects(design, posterior),
            "Priors": describe_priors(self.constants["priors"], self.labels, closed_form),
        }


class EmbeddingModel(BagModel):
    """A subclass chooses a `Design`, and this class makes it into a program's data."""

    kernel: Any
    length_scale: Any
    use_bag_size: bool
    fitted_: FittedEmbeddingModel

    _fitted_class: ClassVar[type[FittedEmbeddingModel]]

    @abstractmethod
    def _choose(self, bags: Bags, sample: EncodedSample, search: Search, seed: int) -> Choice:
        """Embed the bags, and settle all that the program holds fixed."""

    def _fixed_scales(self, given: dict[str, Any], initial: InitialFit) -> dict[str, Any]:
        """The scales that the program does not sample."""
        return given

    def _facts(self, design: Design, initial: InitialFit) -> dict[str, str]:
        """A subclass's own lines in the summary of the model."""
        return {}

    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedModel:
        examples.require(_FEWEST_BAGS)
        bags, y, sizes = examples.X, examples.y, examples.X.effective_sizes
        bounds, z = label_bounds(self.bounds, y[0].size, y), labels.standardise(labels.clip(y))
        prior = Binned.fit(labels.clip(y), bounds=bounds) if y.ndim == 1 else None
        scales, covariates = fixed_scales(self, labels), Covariates.fit(bags, self.use_bag_size)
        search = Search(z, sizes, covariates, covariates.transform(bags), scales)
        design, features, initial = self._choose(bags, EncodedSample.draw(bags, seed), search, seed)

        ridge, basis, scales = initial.ridge, initial.basis, self._fixed_scales(scales, initial)
        start = {"noise": initial.noise, "weight_scale": ridge.weight_scale}
        points = [f"point {i}" for i in range(features.shape[1] - len(covariates.names))]
        rows = {"features": features - basis.centre, "size": sizes, "y": z}
        return self._fitted_class(
            labels=labels,
            target=Target.of(prior, labels, bounds=self.bounds, label_scale=self.label_scale),
            training_range=BagRange.fit(bags),
            seed=seed,
            constants={
                "basis": basis,
                "priors": linear_priors(self, labels, features, scales),
                "outputs": outputs_of(y),
                **design.uncertainty(),
            },
            init={
                "intercept": ridge.intercept,
                **{name: value for name, value in start.items() if scales[name] is None},
                **basis.initial("weights", ridge.weights, ridge.weight_scale),
            },
            coords={"feature": points + covariates.names},
            training=examples.training_data(rows, None),
            design=design,
            initial=initial,
            sizes=np.quantile(sizes, [0, 0.5, 1]),
            facts=self._facts(design, initial),
        )


def _describe_kernel(design: Design) -> dict[str, str]:
    """The kernel and its points."""
    features = design.landmarks
    exact = isinstance(features, DoubleSum)
    landmarks = features.samples if isinstance(features, DoubleSum) else features
    kernel, lengths = landmarks.kernel, landmarks.length_scale
    lines = {
        "kernel": kernel if isinstance(kernel, str) else f"GPyTorch {type(kernel).__name__}",
        "length scale": f"{show(lengths if np.ptp(lengths) else lengths[0])} sd of each feature",
        "landmarks": f"none: the double sum over {len(landmarks):,} samples"
        if exact
        else str(len(landmarks)),
    }
    if design.representers is not design.landmarks:
        lines["representer points"] = str(len(design.representers))
    return lines


def _covariate_effects(design: Design, posterior: Posterior) -> pd.DataFrame:
    """The change in the label for one standard deviation of each covariate, or for a category."""
    names = design.covariates.names
    if not names:
        return pd.DataFrame()
    effects = design.covariate_scale * posterior.draws["weights"][:, :, -len(names) :]
    draws = {name: effects[:, :, i] for i, name in enumerate(names)}
    return summarise(Posterior(draws, posterior.diagnostics, posterior.sample_stats))


def _size_contribution(design: Design, posterior: Posterior, label_std: np.ndarray) -> str:
    """What `use_bag_size=True` contributes, from a posterior in the label's units."""
    if design.covariates.log_size is None:
        return "not a covariate (use_bag_size=False)"
    _, spread = design.covariates.log_size
    if np.isinf(spread):
        return "contributes nothing: all training bags have one size"
    effect = design.covariate_scale * posterior.draws["weights"][:, :, -1].mean(axis=(0, 1))
    return (
        f"doubling it adds {show(np.log(2) * effect / spread)} to the prediction; its term varies "
        f"by {show(np.round(np.abs(effect) / label_std, 2))} sd of the labels"
    )
