"""What `RBFNetwork`, `BLR`, `Shrinkage` and `BDR` share: a normal regression on embeddings."""

from abc import abstractmethod
from typing import Any, ClassVar, cast

import numpy as np

from bpd_models.initial_fit import InitialFit
from bpd_models.labels import LabelSummary
from bpd_models.priors import Binned, Independent
from bpd_models.targets import Target
from bpd_prob.data import Bags
from bpd_prob.embedding.design import Choice, Design, Search, outputs_of
from bpd_prob.embedding.pipeline import Covariates, EncodedSample
from bpd_prob.estimators.base import BagModel, Examples, fitted
from bpd_prob.estimators.fitted import FittedModel
from bpd_prob.estimators.fitted_embedding import FittedEmbeddingModel
from bpd_prob.estimators.linear_priors import (
    describe_groups,
    fixed_scales,
    linear_priors,
    prior_labels,
    weighted_labels,
)
from bpd_prob.estimators.training_range import BagRange

_FEWEST_BAGS = 3


class EmbeddingModel(BagModel):
    """A subclass chooses a `Design`, and this class makes it into a program's data."""

    kernel: Any
    length_scale: Any
    use_bag_size: bool
    fitted_: FittedEmbeddingModel

    _fitted_class: ClassVar[type[FittedEmbeddingModel]]

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean (or median, by `point=`), and on request its standard deviation."""
        model, bags = cast(FittedEmbeddingModel, fitted(self)), self.inputs(X)[0]
        known = cast(BagRange, model.training_range)
        # With more bags than features, it pays not to hold each bag's embedding.
        is_quicker = len(bags) > len(model.initial.basis.centre) and not known.unseen(bags).any()
        only_mean = self.point == "mean" and not return_std
        if not (is_quicker and only_mean and model.has_normal_mean(self.target)):
            return super().predict(bags, return_std)
        known.give_notice(bags)
        return model.normal_mean(bags, self.device)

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
        bags, sizes = examples.X, examples.X.effective_sizes
        y, options = prior_labels(examples, self.bounds)
        prior = (Binned if y.ndim == 1 else Independent).fit(y, **options)
        scales, covariates = fixed_scales(self, labels), Covariates.fit(bags, self.use_bag_size)
        given = weighted_labels(examples, labels)
        search = Search(given, sizes, covariates, covariates.transform(bags), scales)
        sample = EncodedSample.draw(bags, seed)
        design, features, discounted, initial = self._choose(bags, sample, search, seed)

        ridge, basis, scales = initial.ridge, initial.basis, self._fixed_scales(scales, initial)
        priors = linear_priors(self, labels, features, discounted.weights.sum(), scales)
        start = {"noise": initial.noise, "weight_scale": ridge.weight_scale}
        rows = {"features": features - basis.centre, "size": sizes, **discounted.rows()}
        return self._fitted_class(
            labels=labels,
            target=Target.of(prior, labels, bounds=self.bounds, label_scale=self.label_scale),
            training_range=BagRange.fit(bags),
            seed=seed,
            constants={
                "basis": basis,
                "priors": priors,
                "outputs": outputs_of(y),
                **design.uncertainty(),
            },
            init={
                "intercept": ridge.intercept,
                **{name: value for name, value in start.items() if scales[name] is None},
                **basis.initial("weights", ridge.weights, priors.weights_std(ridge.weight_scale)),
            },
            coords={"feature": design.names},
            training=examples.training_data(rows, None),
            design=design,
            initial=initial,
            sizes=np.quantile(sizes, [0, 0.5, 1]),
            facts=self._facts(design, initial) | describe_groups(given, discounted),
        )
