"""A GPyTorch kernel between bags, for building your own Gaussian process."""

from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bpd_models.features.modules import kernel_matrix
from bpd_prob.data import Schema, Standardiser, as_bags
from bpd_prob.embedding.design import MOST_SAMPLES

__all__ = ["BagKernel"]

_BLOCK_VALUES = 2**22


class BagKernel(gpytorch.kernels.Kernel):
    """K(A, B) = ⟨μ̂_A, μ̂_B⟩ = Σ_j Σ_j' w_j w_j' k(a_j, b_j'), for any base kernel k on samples.

    GPyTorch's inputs are tensors and bags are ragged, so the kernel keeps the samples: `add(bags)`
    stores them and returns the [n, 1] tensor that stands for them, for training and for prediction
    alike. Gradients reach the base kernel's parameters, and memory is linear in the samples.

    With `landmarks` [L, p], K is the Nyström approximation μ̂_A(u)ᵀ k(u, u)⁻¹ μ̂_B(u), whose time is
    linear too, and the landmarks are parameters. Categories are one-hot encoded. `standardise`
    also scales the features and fills blanks, as the estimators do, by the first bags added.

    >>> kernel = BagKernel(gpytorch.kernels.RBFKernel())
    >>> x = kernel.add([np.zeros((3, 2)), np.ones((5, 2))])
    >>> kernel(x).to_dense().detach().round(decimals=3)
    tensor([[1.0000, 0.1250],
            [0.1250, 1.0000]])
    """

    def __init__(self, base_kernel: Any, landmarks: Any = None, standardise: bool = False) -> None:
        super().__init__()
        self.base_kernel, self.standardise = base_kernel, standardise
        self.schema: Schema | None = None
        self.standardiser: Standardiser | None = None
        like = next(base_kernel.parameters(), torch.empty(0)).detach()
        self.landmarks: Any = (
            None
            if landmarks is None
            else torch.nn.Parameter(torch.as_tensor(landmarks).to(like).clone())
        )
        # Data, not state: a saved state_dict must load whichever bags have been added.
        self.register_buffer("samples", like.new_empty(0), persistent=False)
        self.register_buffer("shares", like.new_empty(0), persistent=False)
        self.register_buffer("offsets", like.new_zeros(1, dtype=torch.long), persistent=False)

    def add(self, X: Any) -> Tensor:
        """Store `Bags`, or a list of arrays or DataFrames, and return their inputs [n, 1]."""
        bags = as_bags(X)
        frame, bag, weights = bags.subsample(int(bags.sizes.sum()), seed=0)
        schema = self.schema or bags.schema()
        x = schema.encode(frame)
        if self.standardise:
            self.standardiser = self.standardiser or Standardiser.fit(x)
            x = self.standardiser.transform(x)
        elif np.isnan(x).any():
            raise ValueError("the bags have blank cells: fill them, or pass standardise=True")
        self.schema, order = schema, np.argsort(bag, kind="stable")
        shares = (1.0 if weights is None else weights) / bags.total_weights[bag]
        first, ends = len(self.offsets) - 1, self.offsets.new_tensor(np.cumsum(bags.sizes))
        self.samples: Tensor = torch.cat([self.samples, self.samples.new_tensor(x[order])])
        self.shares: Tensor = torch.cat([self.shares, self.shares.new_tensor(shares[order])])
        self.offsets: Tensor = torch.cat([self.offsets, self.offsets[-1] + ends])
        return torch.arange(first, first + len(bags)).to(self.samples)[:, None]

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        left, right = self._positions(x1), self._positions(x2)
        if self.landmarks is not None:
            a = self._whitened(left)
            b = a if torch.equal(left, right) else self._whitened(right)
            return torch.sum(a * b, dim=1) if diag else a @ b.T
        if diag:
            pairs = zip(left[:, None], right[:, None], strict=True)
            return torch.cat([self._double_sums(*pair)[0] for pair in pairs])
        return self._double_sums(left, right)

    def _positions(self, x: Tensor) -> Tensor:
        positions = x.long().flatten()
        known = (positions == x.flatten()) & (positions >= 0) & (positions < len(self.offsets) - 1)
        if x.shape != (len(positions), 1) or not known.all():
            raise ValueError("the inputs of a BagKernel are rows of what its add(bags) returned")
        return positions

    def _gather(self, bags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The samples of some bags, their shares, and the place of each one's bag among those."""
        sizes = self.offsets[bags + 1] - self.offsets[bags]
        owner = torch.repeat_interleave(sizes)
        before = torch.cumsum(sizes, 0) - sizes
        rows = (self.offsets[bags] - before)[owner] + torch.arange(len(owner), device=owner.device)
        return self.samples[rows], self.shares[rows], owner

    def _double_sums(self, left: Tensor, right: Tensor) -> Tensor:
        points, shares, owner = self._gather(right)
        pairs = len(points) * int(self.offsets.diff()[left].sum())
        if pairs > MOST_SAMPLES**2:
            raise ValueError(
                f"the double sum has {pairs:.1e} pairs of samples, and is limited to "
                f"{MOST_SAMPLES**2:.0e}: pass landmarks= to BagKernel"
            )

        def by_bag(values: Tensor) -> Tensor:
            return values.new_zeros(len(values), len(right)).index_add(1, owner, values * shares)

        return self._means(left, points, by_bag)

    def _whitened(self, bags: Tensor) -> Tensor:
        gram = kernel_matrix(self.base_kernel, self.landmarks, self.landmarks)
        jitter = 100 * len(gram) * torch.finfo(gram.dtype).eps * gram.diag().mean()
        lower = torch.linalg.cholesky(gram + jitter * torch.eye(len(gram)).to(gram))
        embeddings = self._means(bags, self.landmarks, lambda values: values)
        return torch.linalg.solve_triangular(lower, embeddings.T, upper=False).T

    def _means(self, bags: Tensor, points: Any, reduce: Any) -> Tensor:
        """Each bag's mean of `reduce(k(x, points))`. Blocks are recomputed for the gradient."""

        def block(x: Tensor, shares: Tensor, owner: Tensor) -> Tensor:
            values = shares[:, None] * reduce(kernel_matrix(self.base_kernel, x, points))
            return values.new_zeros(len(bags), values.shape[1]).index_add(0, owner, values)

        rows = max(_BLOCK_VALUES // len(points), 1)
        blocks = zip(*(part.split(rows) for part in self._gather(bags)), strict=True)
        sums = (checkpoint(block, *parts, use_reentrant=False) for parts in blocks)
        return sum(sums, start=points.new_zeros(()))
