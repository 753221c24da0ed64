"""`BagEmbedding`: the bag models' features as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from bpd_models.backend import torch_device
from bpd_models.labels import LabelSummary
from bpd_models.shrinkage.embeddings import ShrunkEmbeddings
from bpd_prob.data import align_labels, as_bags
from bpd_prob.data.folds import group_codes
from bpd_prob.embedding.design import Design, Search
from bpd_prob.embedding.pipeline import Covariates, EncodedSample
from bpd_prob.embedding.shrinkage import ShrinkageOptions
from bpd_prob.estimators.base import as_seed
from bpd_prob.estimators.examples import Examples, group_names, sample_weights
from bpd_prob.estimators.linear_priors import weighted_labels

_FEWEST_BAGS = 3


class BagEmbedding(TransformerMixin, BaseEstimator):
    """Each bag's kernel mean embedding at k-means landmarks, followed by its covariates.

    `transform` gives the embeddings as they were observed, and `posterior` shrinks them by their
    bags' sizes. The arguments are those of `BDR`, and so are the features if `fit` is given labels.
    Without labels, a `length_scale` of None is the median distance between samples.

    >>> from bpd_prob.datasets import make_gamma_bags
    >>> X, _ = make_gamma_bags(100, random_state=0)
    >>> embedding = BagEmbedding(n_landmarks=10, random_state=0).fit(X)
    >>> variance = embedding.posterior(X).variance(np.ones(10))
    >>> embedding.transform(X).shape, bool(variance[X.sizes == 5][0] > variance[X.sizes == 1000][0])
    ((100, 10), True)
    """

    design_: Design

    def __init__(
        self,
        n_landmarks: int = 50,
        *,
        kernel: Any = "rbf",
        length_scale: Any = None,
        representers: Any = None,
        prior_mean: str = "empirical",
        prior_covariance: str = "estimated",
        eta: float | None = None,
        within_scale: float | None = None,
        learn: Any = (),
        use_bag_size: bool = False,
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.n_landmarks = n_landmarks
        self.kernel = kernel
        self.length_scale = length_scale
        self.representers = representers
        self.prior_mean = prior_mean
        self.prior_covariance = prior_covariance
        self.eta = eta
        self.within_scale = within_scale
        self.learn = learn
        self.use_bag_size = use_bag_size
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Place the landmarks and learn the prior. Any labels choose the width and the scales."""
        options, bags, seed = ShrinkageOptions.of(self), as_bags(X), as_seed(self.random_state)
        torch_device(self.device, work=0)
        labels = np.zeros(len(bags)) if y is None else align_labels(y, bags)
        weights = sample_weights(sample_weight, bags, bags.ids)
        codes = group_codes(group_names(groups, bags, bags.ids))
        examples = Examples(bags, labels, bags.ids, (), (), weights, codes)
        if y is not None:
            examples = examples.without_codes(None).distinct()[0]
            examples = examples.without(examples.typos(None))
        examples.require(_FEWEST_BAGS)
        bags = examples.X
        sample, covariates = EncodedSample.draw(bags, seed), Covariates.fit(bags, self.use_bag_size)
        if y is None:
            self.design_ = options.without_labels(bags, weights, sample, covariates, seed)
            return self
        given = weighted_labels(examples, LabelSummary.fit(examples.y, weights=examples.weights))
        search = Search(given, bags.effective_sizes, covariates, covariates.transform(bags), {})
        self.design_ = options.choose(bags, sample, search, seed).design
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The empirical embeddings [n, d], in one pass over the samples."""
        check_is_fitted(self)
        return self.design_.unshrunk().features(as_bags(X), self.device)

    def posterior(self, X: Any) -> ShrunkEmbeddings:
        """What each bag says of its true embedding: `mean`, `size` and `variance(weights)`."""
        check_is_fitted(self)
        bags, design = as_bags(X), self.design_
        mean = design.features(bags, self.device)
        return ShrunkEmbeddings(mean, bags.effective_sizes, **design.uncertainty())

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the d columns."""
        check_is_fitted(self)
        return np.array(self.design_.names, dtype=object)
