"""`ModelRegressor`: a NumPyro or Pyro function of the user's own, as an estimator."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import Tags, indexable

from bpd_inference import resolve_engine
from bpd_models.backend import cuda_index
from bpd_models.labels import LabelSummary
from bpd_models.priors import Binned, Independent, is_tensor
from bpd_models.targets import Target
from bpd_prob.data import Bags, as_bags, as_pandas
from bpd_prob.estimators.bag_embedding import BagEmbedding
from bpd_prob.estimators.base import BayesianRegressor
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.fitted import Rows
from bpd_prob.estimators.linear_priors import prior_labels
from bpd_prob.estimators.own_model.features import Features
from bpd_prob.estimators.own_model.fitted import FittedFunction
from bpd_prob.estimators.own_model.inspection import check_rows, probe, read_function
from bpd_prob.estimators.training_range import BagRange, TableRange

_FEWEST_EXAMPLES = 3
# Labels are centred only if they lie this many standard deviations from zero.
_FAR_FROM_ZERO = 8.0


class ModelRegressor(BayesianRegressor):
    """An estimator made of a stock NumPyro or Pyro function.

    Parameters
    ----------
    model
        `model(X, y=None)`, which observes `sample("y", distribution, obs=y)` in the label's own
        units. Given the latent sites, a row's label must not depend on the other rows.
    features
        None passes X as an array of the model's library, in double precision. A scikit-learn
        transformer is fitted and applied first. With a `BagEmbedding`, the model gets its
        `posterior`.
    target, bounds, label_scale
        The label prior to predict under. "train" is the model as it is written. Another replaces
        the prior of a `Shifted` site exactly, and reweights any other by target / training prior.
    inference, point, random_state, device
        As for every estimator.

    Every row counts as the model says, times its `sample_weight`. `groups` only decide which rows
    are held out together.

    >>> import numpyro
    >>> from numpyro.distributions import HalfNormal, Normal
    >>> def line(X, y=None):
    ...     slope = numpyro.sample("slope", Normal(0, 5))
    ...     noise = numpyro.sample("noise", HalfNormal(1))
    ...     numpyro.sample("y", Normal(slope * X[:, 0], noise), obs=y)
    >>> x = np.linspace(0, 1, 50)[:, None]
    >>> y = 3 * x[:, 0] + np.cos(40 * x[:, 0]) / 10
    >>> ModelRegressor(line, inference="map").fit(x, y).predict([[0.5]]).round(1)
    array([1.5])
    """

    fitted_: FittedFunction

    def __init__(
        self,
        model: Callable[..., Any],
        features: Any = None,
        *,
        inference: Any = "nuts",
        target: Any = "train",
        bounds: Any = None,
        label_scale: str = "linear",
        point: str = "mean",
        random_state: Any = 0,
        device: str = "auto",
    ) -> None:
        self.model = model
        self.features = features
        self.inference = inference
        self.target = target
        self.bounds = bounds
        self.label_scale = label_scale
        self.point = point
        self.random_state = random_state
        self.device = device

    def inputs(self, X: Any) -> tuple[Any, pd.Index]:
        if isinstance(X, Bags) or isinstance(self.features, BagEmbedding):
            bags = as_bags(X)
            return bags, bags.ids
        X = as_pandas(X.detach().cpu().numpy() if is_tensor(X) else X)
        if isinstance(X, pd.DataFrame | pd.Series):
            return X, X.index
        X = indexable(X)[0] if self.features is not None or hasattr(X, "tocsr") else np.asarray(X)
        return X, pd.RangeIndex(X.shape[0] if hasattr(X, "shape") else len(X))

    def _check_inference(self, inference: Any) -> None:
        # Which library has to see the device is known only once the function has run.
        resolve_engine(inference), cuda_index(self.device)

    def _for_fitting(self, examples: Examples) -> Examples:
        if examples.label_std is not None:
            raise ValueError(
                "ModelRegressor takes no label_std: pass the errors as a column of X, and add them "
                "to the noise in the model"
            )
        return examples.subset(np.flatnonzero(examples.weights))

    def _distinct(self, examples: Examples) -> tuple[Examples, np.ndarray]:
        n = len(examples.y)
        return replace(examples, index=pd.RangeIndex(n)), np.arange(n)

    def _typos(self, examples: Examples) -> np.ndarray:
        return np.empty(0, dtype=int)

    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedFunction:
        examples.require(_FEWEST_EXAMPLES)
        X, (y, options) = examples.X, prior_labels(examples, self.bounds)
        features, rows = self._fit_features(examples, seed)
        known = BagRange.fit(X) if isinstance(X, Bags) else TableRange.of_numbers(X, False)
        constants = {"unit": np.ones(1), **features.constants()}
        inputs = constants | rows
        model = read_function(self.model, inputs | {"y": examples.y})
        check_rows(model, inputs | {"y": examples.y})
        train = model.label_prior or (Binned if y.ndim == 1 else Independent).fit(y, **options)
        made_up = _made_up(rows | {"y": examples.y})
        return FittedFunction(
            labels=labels,
            target=Target.of(
                train, _exact_units(labels), bounds=self.bounds, label_scale=self.label_scale
            ),
            training_range=known,
            seed=seed,
            constants=constants,
            init=model.starting_values(inputs),
            coords={},
            training=examples.training_data(
                rows | {"y": examples.y}, known.schema if known else None
            ),
            model=model,
            features=features,
            signature=(made_up, probe(model, constants | made_up)["log_prob"]),
        )

    def _fit_features(self, examples: Examples, seed: int) -> tuple[Features, Rows]:
        X, transformer = examples.X, None if self.features is None else clone(self.features)
        if isinstance(transformer, BagEmbedding):
            if transformer.random_state is None:
                transformer.set_params(random_state=seed)
            features = Features(
                transformer.fit(X, examples.y, examples.weights, examples.groups).design_
            )
            return features, features.rows(X, None, self.device)
        transformed = X if transformer is None else transformer.fit_transform(X, examples.y)
        features = Features.fit(transformer, transformed)
        return features, features.rows_of(transformed)

    def __sklearn_clone__(self) -> Self:
        """The function is shared, so that `compare` can tell that two models have the same."""
        cloned = super().__sklearn_clone__()
        cloned.model = self.model
        return cloned

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _exact_units(labels: LabelSummary) -> LabelSummary:
    """Units from which a label, such as a zero at the end of a support, returns unchanged."""
    is_far = np.abs(labels.shift) > _FAR_FROM_ZERO * labels.scale
    return replace(
        labels, shift=labels.shift * is_far, scale=2.0 ** np.round(np.log2(labels.scale))
    )


def _made_up(rows: Rows) -> Rows:
    """Three rows, which hold the quartiles of every column."""
    quartiles = {
        name: np.sort(values, axis=0)[np.arange(1, 4) * len(values) // 4]
        for name, values in rows.items()
    }
    return quartiles | {"position": np.arange(3)}
