"""A design whose kernel and points have been learned on a subsample that fits in memory."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import pandas as pd
import torch

from bpd_models.backend import map_arrays, torch_device
from bpd_models.embedding.landmarks import Landmarks
from bpd_models.shrinkage.learning import Examples, ShrinkageNetwork, learn_points
from bpd_prob.data import Bags
from bpd_prob.embedding.design import Design
from bpd_prob.embedding.sample import Sample
from bpd_prob.embedding.search import Choice, Search
from bpd_prob.embedding.shrunk import EmbeddingPrior

# Values of the samples that are drawn, and the rows kept of them by thinning the largest bags.
_DRAWN_VALUES, _KEPT_ROWS = 2**23, 40_000


def learn_design(
    bags: Bags,
    start: Choice,
    search: Search,
    prior: EmbeddingPrior,
    learn: tuple[str, ...],
    seed: int,
    device: str,
) -> Design:
    """Move what `learn` names, from the design that the search chose."""
    design = start.design
    u, z = cast(Landmarks, design.landmarks), cast(Landmarks, design.representers)
    rows = max(_DRAWN_VALUES // u.points.shape[1], 2000)
    sample = Sample.draw(bags, seed, rows, design.encoder)
    examples = _examples(sample, search.y, design.covariate_scale * search.covariates)

    noise, scale = (float(np.mean(s)) for s in (start.pilot.noise, start.pilot.ridge.weight_scale))
    separate = z is not u or "representers" in learn
    network = ShrinkageNetwork(
        u,
        z.points if separate else None,
        prior.mean,
        prior.covariance,
        (design.eta, design.within_scale, noise, scale),
    )
    device = torch_device(device, work=10 * examples.x.size * len(u))
    on_device = map_arrays(partial(torch.tensor, device=device), examples)
    u, z = learn_points(network.to(device), on_device, learn)
    return replace(design, landmarks=u, representers=z, shrinkage=None, eta=1.0, within_scale=1.0)


def _examples(sample: Sample, y: np.ndarray, covariates: np.ndarray) -> Examples:
    rank = pd.Series(sample.bag).groupby(sample.bag).cumcount().to_numpy()
    kept = np.sort(np.argsort(rank, kind="stable")[:_KEPT_ROWS])
    # Numbering bags as they turn up in the subsample leaves no trace of their original order.
    bag, positions = pd.factorize(sample.bag[kept])
    shares = sample.weights[kept] / np.bincount(bag, sample.weights[kept])[bag]
    # Sizes are rounded to powers of √2, because each distinct one costs a Cholesky factor.
    sizes = 2.0 ** (np.round(-2.0 * np.log2(np.bincount(bag, shares**2))) / 2.0)
    labels = y[positions].reshape(len(positions), -1)
    return Examples(sample.x[kept], bag, shares, sizes, covariates[positions], labels)
