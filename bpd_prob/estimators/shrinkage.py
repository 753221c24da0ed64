"""Regression on embeddings that are themselves uncertain: `Shrinkage` and `BDR`."""

from inspect import signature
from typing import Any

from bpd_models.initial_fit import InitialFit
from bpd_prob.data import Bags
from bpd_prob.embedding.design import Choice, Design, Search
from bpd_prob.embedding.pipeline import EncodedSample
from bpd_prob.embedding.shrinkage import ShrinkageOptions
from bpd_prob.estimators.embedding_model import EmbeddingModel
from bpd_prob.estimators.fitted_embedding import FittedShrinkage


class BDR(EmbeddingModel):
    """Bayesian distribution regression: uncertain about both the embeddings and the weights.

    A bag's true embedding has the prior μ ~ GP(m0, η R) and is seen at the landmarks u with noise
    Σ/N, so a small bag is shrunk toward the typical bag and gets a wide predictive. The label is
    y ~ Normal(b + α·μ(z), σ²), with α ~ Normal(0, ρ²).

    Parameters
    ----------
    n_landmarks
        The number of k-means landmarks u.
    kernel, length_scale
        "rbf", "matern" or a GPyTorch kernel, on standardised features. The length scale is one
        number, or one for each column as a sequence or a dict. None chooses it from the data.
    representers
        The points z: None for the landmarks, a number of k-means centres, or a table of samples.
    prior_mean, prior_covariance, eta
        m0 is "empirical" (the mean embedding of the training bags) or "zero". R is "estimated"
        from the bags, "rbf" or "convolved". None chooses η by leave-one-out.
    within_scale
        A multiple of the pooled Σ. It is 1 for independent samples from an endless population, as
        in Law et al., less where a bag is most of its population, and more where samples are
        correlated. None starts from 1 and chooses by leave-one-out.
    learn
        Any of "kernel", "landmarks" and "representers", to be learned by backpropagation and then
        held fixed. True is all three.
    use_bag_size
        Whether the log of a bag's size is a covariate.
    noise, weight_scale
        Fixed values of σ and ρ, in the label's units.
    intercept_prior, noise_prior, weight_scale_prior
        The (mean, sd) of b's normal prior, the scale of σ's half-normal and the median of ρ's
        log-normal, in the label's units. None scales them to the data.
    target, bounds, label_scale
        The label prior to predict under: "train", "balanced" (flat over `bounds`, in y or with
        `label_scale="log"` in log y) or any prior.
    point
        What `predict` returns: "mean" or "median".
    inference, random_state, device
        The engine, by name or configured; the seed; and "auto", "cpu" or "cuda".
    """

    _fitted_class = FittedShrinkage

    def __init__(
        self,
        *,
        n_landmarks: int = 50,
        kernel: Any = "rbf",
        length_scale: Any = None,
        representers: Any = None,
        prior_mean: str = "empirical",
        prior_covariance: str = "estimated",
        eta: float | None = None,
        within_scale: float | None = None,
        learn: Any = (),
        use_bag_size: bool = False,
        noise: float | None = None,
        weight_scale: float | None = None,
        intercept_prior: tuple[float, float] | None = None,
        noise_prior: float | None = None,
        weight_scale_prior: float | None = None,
        target: Any = "train",
        bounds: Any = None,
        label_scale: str = "linear",
        point: str = "mean",
        inference: Any = "nuts",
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
        self.noise = noise
        self.weight_scale = weight_scale
        self.intercept_prior = intercept_prior
        self.noise_prior = noise_prior
        self.weight_scale_prior = weight_scale_prior
        self.target = target
        self.bounds = bounds
        self.label_scale = label_scale
        self.point = point
        self.inference = inference
        self.random_state = random_state
        self.device = device

    def _choose(self, bags: Bags, sample: EncodedSample, search: Search, seed: int) -> Choice:
        return ShrinkageOptions.of(self).choose(bags, sample, search, seed)

    def _facts(self, design: Design, initial: InitialFit) -> dict[str, str]:
        covariance = f"{design.eta:.4g} × {self.prior_covariance} covariance"
        return {
            "prior on embeddings": f"GP({self.prior_mean} mean, {covariance})",
            "within-bag covariance": f"{design.within_scale:.4g} × pooled",
            "learned by backpropagation": ", ".join(ShrinkageOptions.of(self).learn) or "nothing",
        }


class Shrinkage(BDR):
    """The program of `BDR` with point weights.

    It takes the same arguments, and differs only in that `inference` is "map" by default. Its
    intervals allow for the error of that point, which matters when there are few bags.

    >>> from bpd_prob.datasets import make_gamma_bags
    >>> X, y = make_gamma_bags(200, random_state=0)
    >>> _, std = Shrinkage(n_landmarks=10, random_state=0).fit(X, y).predict(X, return_std=True)
    >>> bool(std[X.sizes == 5].min() > 2 * std[X.sizes == 1000].max())
    True
    """

    def __init__(
        self,
        *,
        n_landmarks: int = 50,
        kernel: Any = "rbf",
        length_scale: Any = None,
        representers: Any = None,
        prior_mean: str = "empirical",
        prior_covariance: str = "estimated",
        eta: float | None = None,
        within_scale: float | None = None,
        learn: Any = (),
        use_bag_size: bool = False,
        noise: float | None = None,
        weight_scale: float | None = None,
        intercept_prior: tuple[float, float] | None = None,
        noise_prior: float | None = None,
        weight_scale_prior: float | None = None,
        target: Any = "train",
        bounds: Any = None,
        label_scale: str = "linear",
        point: str = "mean",
        inference: Any = "map",
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        # scikit-learn reads the defaults from the signature, so it has to be written out again.
        arguments = locals()
        super().__init__(**{name: arguments[name] for name in signature(BDR).parameters})
