"""What `RBFNetwork`, `BLR`, `Shrinkage` and `BDR` share: a normal regression on embeddings."""

from abc import abstractmethod
from typing import Any, cast

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY, Array, Data, Parameters
from bpd_models.likelihoods.normal import Normal
from bpd_models.likelihoods.reweighted import Reweighted, condensed, density_ratio
from bpd_models.priors import Binned
from bpd_models.programs.linear import each_row, linear_mean
from bpd_prob.data import Bags
from bpd_prob.embedding.covariates import Covariates
from bpd_prob.embedding.description import covariate_effects, describe_design, size_contribution
from bpd_prob.embedding.sample import Sample
from bpd_prob.embedding.search import Choice, Search, outputs_of
from bpd_prob.estimators.base import Predictor, Problem
from bpd_prob.estimators.inputs import BagModel
from bpd_prob.estimators.linear_priors import describe_priors, fixed_scales, linear_priors
from bpd_prob.summary import Section
from bpd_prob.targets import describe_target, label_bounds, resolve_target

_FEWEST_BAGS = 3
_BLOCK_ROWS = 1024
# Stands for an open end of the bounds, in standard deviations of the labels.
_ENDLESS = 1e9


class EmbeddingModel(BagModel):
    """A subclass chooses a `Design`, and this class makes it into a program's data.

    Fitted attributes, beside the base's: `design_`; `pilot_`, the closed-form fit that chose it;
    and `train_prior_`, the distribution of scalar training labels.
    """

    kernel: Any
    length_scale: Any
    use_bag_size: bool
    bounds: Any
    label_scale: str

    @abstractmethod
    def _choose(self, bags: Bags, sample: Sample, covariates: Covariates, search: Search) -> Choice:
        """Embed the bags, and settle all that the program holds fixed."""

    def _prepare(self, X: Bags, y: Array) -> Problem:
        if len(X) < _FEWEST_BAGS:
            raise ValueError(f"a fit needs at least {_FEWEST_BAGS} bags, but there are {len(X)}")
        clipped = self.labels_.clip(y)
        labels = self.labels_.standardise(clipped)
        bounds = label_bounds(self.bounds, np.size(self.labels_.scale), y)
        self.train_prior_ = Binned.fit(clipped, bounds=bounds) if y.ndim == 1 else None
        scales = fixed_scales(self, self.labels_)
        covariates = Covariates.fit(X, self.use_bag_size)
        search = Search(labels, X.effective_sizes, covariates.transform(X), scales)
        choice = self._choose(X, Sample.draw(X, self.seed_), covariates, search)
        self.design_, features, self.pilot_ = choice
        self._target_ratio(self.target)  # A bad target should fail before the engine runs.

        ridge, basis = self.pilot_.ridge, self.pilot_.basis
        scales = self._fixed_scales(scales)
        start = {"noise": self.pilot_.noise, "weight_scale": ridge.weight_scale}
        names = [f"point {i}" for i in range(features.shape[1] - len(covariates.names))]
        return Problem(
            rows={"features": features - basis.centre, "size": X.effective_sizes, "y": labels},
            constants={
                "basis": basis,
                "priors": linear_priors(self, self.labels_, features, scales),
                "outputs": outputs_of(y),
                **self.design_.uncertainty(),
            },
            init={
                "intercept": ridge.intercept,
                **{name: value for name, value in start.items() if scales[name] is None},
                **basis.initial("weights", ridge.weights, ridge.weight_scale),
            },
            coords={"feature": names + covariates.names},
        )

    def _fixed_scales(self, given: dict[str, Any]) -> dict[str, Any]:
        """The scales that the program does not sample, once the pilot is known."""
        return given

    def _rows(self, X: Bags) -> dict[str, Array]:
        features = self.design_.features(X, self.device)
        return {"features": features - self.pilot_.basis.centre, "size": X.effective_sizes}

    def _normal(self, parameters: Parameters, data: Data) -> Normal:
        """The predictive under the training prior, for each draw."""
        return cast(Normal, self.program.likelihood(NUMPY, parameters, data))

    def _predictor(self, target: Any) -> Predictor:
        ratio = self._target_ratio(target)
        if ratio is None:
            return self._normal

        def reweighted(parameters: Parameters, data: Data) -> Reweighted:
            normal = self._normal(parameters, data)
            return Reweighted(NUMPY, *condensed(normal.loc, normal.scale), ratio)

        return reweighted

    def _target_ratio(self, target: Any) -> Binned | None:
        """target / train on standardised labels, or None where that is one everywhere."""
        labels, train = self.labels_, self.train_prior_
        bounds = label_bounds(self.bounds, np.size(labels.scale))
        as_trained = isinstance(target, str) and target == "train"
        if as_trained and bounds is None:
            return None
        if train is None:
            raise ValueError(
                f"{type(self).__name__} takes target= and bounds= only for scalar labels: use "
                "BagRegressor"
            )
        if as_trained:
            ends = labels.standardise(bounds)
            return Binned(np.clip(ends, -_ENDLESS, _ENDLESS), np.zeros(1), ends)
        wanted = resolve_target(target, train, labels, self.bounds, self.label_scale)
        wanted, known = (p.standardised(labels.shift, labels.scale) for p in (wanted, train))
        return density_ratio(wanted, known, float(self.pilot_.ridge.noise))

    def _model_facts(self) -> dict[str, str]:
        """A subclass's own lines in the summary of the model."""
        return {}

    def _describe(self) -> dict[str, Section]:
        design, posterior = self.design_, self._reported_posterior()
        sizes = self.problem_.rows["size"]
        model = describe_design(design) | {
            **describe_target(self.target, self.labels_, self.bounds, self.label_scale),
            "effective bag sizes": f"{sizes.min():.4g} to {sizes.max():.4g}, "
            f"median {np.median(sizes):.4g}",
            "bag size": size_contribution(design, posterior, self.labels_.scale),
        }
        priors = self.problem_.constants["priors"]
        by_evidence = self.posterior_.diagnostics.engine == "closed form"
        return {
            "Columns": design.encoder.schema.describe(),
            "Model": model | self._model_facts(),
            "Covariates": covariate_effects(design, posterior),
            "Priors": describe_priors(priors, self.labels_, by_evidence),
        }

    def _variance_parts(self, X: Any) -> pd.DataFrame:
        """The predictive variance under the training prior, by the law of total variance."""
        bags, index = self._accept(X)
        rows, draws = self._rows(bags), self.posterior_.thinned(self._n_draws)
        blocks = []
        for start in range(0, len(bags), _BLOCK_ROWS):
            block = {name: values[start : start + _BLOCK_ROWS] for name, values in rows.items()}
            data = self.problem_.constants | block
            loc, variance = self._normal(draws, data).moments()
            noise = np.mean(each_row(draws["noise"], data) ** 2, axis=0) * np.ones(loc.shape[1:])
            weights, rest = loc.var(axis=0), np.maximum(variance.mean(axis=0) - noise, 0.0)
            # Without shrinkage the rest is the weights' variance, integrated in closed form.
            sampling = rest * (self.design_.shrinkage is not None)
            blocks.append([noise, weights + rest - sampling, sampling])
        parts = np.concatenate(blocks, axis=1) * self.labels_.scale**2
        named = dict(zip(("label_noise", "weights", "bag_sampling"), parts, strict=True))
        if parts.ndim == 2:
            return pd.DataFrame(named, index)
        columns = self.labels_.names or None
        return pd.concat({k: pd.DataFrame(v, index, columns) for k, v in named.items()}, axis=1)

    def _sample_function(self, frame: pd.DataFrame) -> Array:
        """Draws [draws, rows] of f, whose mean over an endless bag is that bag's expected label.

        Covariates are held at their training means.
        """
        embedded = self.design_.sample_features(frame, self.device)
        centred = embedded - self.pilot_.basis.centre[: embedded.shape[1]]
        features = np.pad(centred, ((0, 0), (0, len(self.design_.covariates.names))))
        data = self.problem_.constants | {"features": features}
        values = linear_mean(self.posterior_.thinned(self._n_draws), data)
        return self.labels_.shift + self.labels_.scale * values
