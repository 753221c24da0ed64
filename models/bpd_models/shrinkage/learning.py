"""Learning the kernel, the landmarks and the representer points by backpropagation.

Here shrinkage takes its dense form, with one Cholesky factor for each distinct bag size: the
diagonal form needs eigenvectors, whose gradients are NaN where eigenvalues repeat. For the same
reason an "estimated" R is the covariance of the embeddings with bags weighted by their sizes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bpd_models.backend import torch_ops
from bpd_models.features.landmarks import Landmarks
from bpd_models.features.modules import kernel_matrix, module_state
from bpd_models.likelihoods.normal import Normal
from bpd_models.shrinkage.posterior import kernel_covariance, pooled_covariance

_STEPS, _PATIENCE, _RATE = 150, 25, 0.03
# Points move in units of this share of a length scale.
_POINT_STEP = 0.3
_COVARIANCE_ROWS = 4000
# One group of bags in this many only decides when to stop.
_HOLD_OUT_EVERY = 5


@dataclass(frozen=True, eq=False)
class LearningData:
    """Samples `x` [m, p] in random order with their `bag` and `shares` of its weight, and the bags'
    `sizes` [n] (of few distinct values), `covariates` [n, c] and standardised labels `y` [n, D],
    with the labels' `error_variance` [n, D], `weights` [n], and `group` [n] numbered from zero.
    """

    x: Any
    bag: Any
    shares: Any
    sizes: Any
    covariates: Any
    y: Any
    error_variance: Any
    weights: Any
    group: Any


class ShrinkageNetwork(torch.nn.Module):
    """The shrinkage model as a differentiable function of its kernel and its points.

    `scales` are the starting η, multiple of Σ, σ and ρ. `representers` None ties z to u.
    """

    def __init__(
        self,
        landmarks: Landmarks,
        representers: np.ndarray | None,
        prior_mean: str,
        prior_covariance: str,
        scales: tuple[float, float, float, float],
    ) -> None:
        super().__init__()
        self.start, self.prior_mean, self.prior_covariance = landmarks, prior_mean, prior_covariance
        self.kernel = landmarks.module()
        self.unit = torch.nn.Buffer(torch.tensor(_POINT_STEP * landmarks.length_scale))
        self.log_length = torch.nn.Parameter(torch.tensor(np.log(landmarks.length_scale)))
        self.log_scales = torch.nn.Parameter(torch.tensor(np.log(scales)))
        self.u = torch.nn.Parameter(torch.tensor(landmarks.points) / self.unit)
        z = np.empty((0, len(self.unit))) if representers is None else representers
        self.z = torch.nn.Parameter(torch.tensor(z) / self.unit)

    def shrink(self, examples: LearningData) -> tuple[Tensor, Tensor, Tensor]:
        """E[μ(z)] [n, S], its covariance [G, S, S] for each distinct size, and each bag's G [n]."""
        xp, length = torch_ops().xp, self.log_length.exp()
        eta, within_scale, _, _ = self.log_scales.exp()
        u, z = slice(len(self.u)), slice(len(self.u) if len(self.z) else 0, None)
        points = torch.cat([self.u, self.z]) * self.unit / length
        features = kernel_matrix(self.kernel, examples.x / length, points)
        bag, shares, sizes = examples.bag, examples.shares, examples.sizes
        embeddings = features.new_zeros(len(sizes), len(points))
        embeddings = embeddings.index_add(0, bag, shares[:, None] * features)

        some = slice(_COVARIANCE_ROWS)
        within = within_scale * pooled_covariance(
            xp, features[some, u], embeddings[:, u], bag[some], shares[some], sizes
        )
        mean = embeddings.mean(dim=0) * (self.prior_mean == "empirical")
        deviations = embeddings - mean
        if self.prior_covariance == "estimated":
            prior = eta * deviations.T @ (sizes[:, None] * deviations) / sizes.sum()
        else:
            prior = eta * kernel_covariance(xp, self.prior_covariance, points)

        distinct, group = torch.unique(sizes, return_inverse=True)
        lower = torch.linalg.cholesky(prior[u, u] + within / distinct[:, None, None])
        gains = torch.cholesky_solve(prior[u, z], lower)
        shrunk = torch.zeros_like(embeddings[:, z])
        for index, gain in enumerate(gains):
            shrunk[group == index] = deviations[group == index, u] @ gain
        return mean[z] + shrunk, prior[z, z] - prior[z, u] @ gains, group

    def forward(self, examples: LearningData, train: Tensor) -> tuple[Tensor, Tensor]:
        """Each bag's weighted negative log likelihood [n], and the weights' share of the loss.

        The weights solve a weighted ridge regression on the `train` bags, so the optimiser never
        has to follow their narrow valley.
        """
        shrunk, covariance, group = self.shrink(examples)
        features, y = torch.cat([shrunk, examples.covariates], dim=1), examples.y
        _, _, noise, scale = self.log_scales.exp()
        precision = train * examples.weights
        for _ in range(2):
            centred = features - precision @ features / precision.sum()
            intercept = precision @ y / precision.sum()
            weighted = centred.T * precision
            lower = torch.linalg.cholesky(
                scale**2 * weighted @ centred + torch.diag(torch.ones_like(centred[0]))
            )
            weights = scale**2 * torch.cholesky_solve(weighted @ (y - intercept), lower)
            alpha = weights[: shrunk.shape[1]]
            variance = noise**2 + torch.sum(alpha * (covariance @ alpha), dim=1).relu()[group]
            variance = variance + examples.error_variance
            precision = train * examples.weights / variance.mean(dim=1)
        likelihood = Normal(torch_ops(), intercept + centred @ weights, variance.sqrt())
        penalty = 0.5 * torch.sum((weights / scale) ** 2) + y.shape[1] * lower.diag().log().sum()
        return -examples.weights * likelihood.log_prob(y).sum(dim=1), penalty

    def points(self) -> tuple[Landmarks, Landmarks]:
        """The present u and z as plain arrays: one object twice if they are tied."""
        values = (self.u * self.unit, self.z * self.unit, self.log_length.exp())
        u, z, length = (value.detach().cpu().numpy() for value in values)
        state = {} if isinstance(self.start.kernel, str) else module_state(self.kernel)
        landmarks = replace(self.start, points=u, length_scale=length, state=state)
        return landmarks, replace(landmarks, points=z) if len(z) else landmarks


def learn_points(
    network: ShrinkageNetwork, examples: LearningData, learn: tuple[str, ...]
) -> tuple[Landmarks, Landmarks]:
    """Maximise the marginal likelihood by Adam, and keep the step that fits held-out bags best.

    A user's kernel learns its own parameters, and a stock kernel a length for each feature.
    """
    stock = isinstance(network.start.kernel, str)
    own = [parameter for parameter in network.kernel.parameters() if parameter.requires_grad]
    groups = {
        "kernel": [network.log_length] if stock else own,
        "landmarks": [network.u],
        "representers": [network.z],
    }
    chosen = [network.log_scales, *(parameter for name in learn for parameter in groups[name])]
    optimiser = torch.optim.Adam(chosen, lr=_RATE)
    train = examples.group % _HOLD_OUT_EVERY > 0
    best, best_step, points = np.inf, 0, network.points()
    for step in range(_STEPS):
        with torch.enable_grad():
            losses, penalty = network(examples, train)
            loss = (losses[train].sum() + penalty) / train.sum()
        if (held_out := losses[~train].mean().item()) < best:
            best, best_step, points = held_out, step, network.points()
        if step - best_step >= _PATIENCE:
            break
        optimiser.zero_grad()
        loss.backward(inputs=chosen)
        optimiser.step()
    return points
