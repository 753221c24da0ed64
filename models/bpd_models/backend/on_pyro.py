"""Pyro as a `Backend`, and a program's labels as one of its distributions."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pyro
import torch
from pyro import distributions, poutine
from pyro.ops.provenance import detach_provenance
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to, constraints

from bpd_models.backend.arrays import torch_ops
from bpd_models.backend.program import Backend, RowLabels


class Labels(distributions.TorchDistribution):
    """The distribution of a program's labels, with a batch of rows. NumPy draws its samples."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, labels: RowLabels) -> None:
        self._labels = labels
        super().__init__(torch.Size(labels.shape[:1]), torch.Size(labels.shape[1:]))

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, self.event_dim)

    def log_prob(self, value: Tensor) -> Tensor:
        if value.ndim > len(self.shape()):
            return torch.stack([self.log_prob(each) for each in value])
        return self._labels.likelihood.log_prob(value)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        arrays = [detach_provenance(array) for array in self._labels.arrays]
        on_host = [a.numpy(force=True) if torch.is_tensor(a) else np.asarray(a) for a in arrays]
        seed = int(torch.rand((), dtype=torch.float64, device="cpu") * 2**53)
        drawn = self._labels.simulate(on_host, seed, tuple(sample_shape))
        return arrays[0].new_tensor(drawn)


class _Intercept(Messenger):
    def __init__(self, visit: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._process_message = visit


BACKEND = Backend(
    torch_ops(),
    distributions,
    pyro.sample,
    pyro.factor,
    pyro.plate,
    pyro.deterministic,
    poutine.scale,
    poutine.mask,
    _Intercept,
    biject_to,
    Labels,
)
