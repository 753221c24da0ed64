"""`LabelPrior` and `Shifted` as distributions of Pyro."""

import copy
from typing import Any, ClassVar, Self

import torch
from pyro import distributions
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to, transforms

from bpd_models.backend import Backend, pyro_backend, torch_ops
from bpd_models.distributions.evidence import unwrapped
from bpd_models.distributions.interface import LabelMethods, event_shape_of
from bpd_models.distributions.products import as_prior, check_evidence
from bpd_models.distributions.support import LabelSupport, LabelTransform, standard_support


class _Labels(LabelMethods, distributions.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, evidence: Any, prior: Any, validate_args: bool | None) -> None:
        self.evidence, self.prior = unwrapped(evidence), prior
        batch_shape = torch.Size(() if evidence is None else evidence.batch_shape)
        super().__init__(batch_shape, torch.Size(event_shape_of(prior)), validate_args)

    @property
    def backend(self) -> Backend:
        return pyro_backend()

    @property
    def support(self) -> Any:
        standard = standard_support(self.backend, self.prior)
        return _Support(self.prior) if standard is None else standard

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._draw(lambda shape, like: like.new_empty(shape).uniform_(), sample_shape)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.broadcast_shapes(self.batch_shape, tuple(batch_shape))
        return expanded

    def __repr__(self) -> str:
        evidence = "" if self.evidence is None else f"{self.evidence!r}, "
        return f"{type(self).__name__}({evidence}{self.prior!r})"


class LabelPrior(_Labels):
    """Any of `bp.priors` as a distribution.

    `log_prob` and `cdf` follow their argument's precision and device. Samples and moments have the
    given `dtype` and `device`, or else torch's defaults.

    >>> from bpd_models.priors import Uniform
    >>> float(LabelPrior(Uniform(4, 8)).cdf(torch.tensor(5.0)).round(decimals=3))
    0.25
    """

    def __init__(
        self,
        prior: Any,
        *,
        dtype: Any = None,
        device: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        self._placement = {"dtype": dtype, "device": device}
        super().__init__(None, as_prior(prior), validate_args)

    def _default_like(self) -> Tensor:
        return torch.zeros((), **self._placement)


class Shifted(_Labels):
    """p(y) ∝ evidence(y) · prior(y), for any of `bp.priors`.

    The `evidence` is any continuous scalar distribution. For vector labels it is such a one with
    `.to_event(1)`. A `GaussianMixture` on vectors takes a `Normal` or a `MultivariateNormal`.

    >>> from bpd_models.priors import GaussianMixture
    >>> prior = GaussianMixture([1.0], [0.0], [1.0])
    >>> float(Shifted(distributions.Normal(2.0, 1.0), prior).mean.round(decimals=3))
    1.0
    """

    def __init__(self, evidence: Any, prior: Any, *, validate_args: bool | None = None) -> None:
        prior = as_prior(prior)
        check_evidence(evidence, prior, torch.distributions.Distribution)
        super().__init__(evidence, prior, validate_args)


class _Support(LabelSupport, constraints.Constraint):
    def __init__(self, prior: Any) -> None:
        self.prior, self.event_dim = prior, int(prior.dim > 1)

    def check(self, value: Tensor) -> Tensor:
        return self.contains(torch_ops(), value)


class _Transform(transforms.Transform):
    bijective = True
    sign = 1

    def __init__(self, support: _Support) -> None:
        super().__init__()
        self._map = LabelTransform(pyro_backend(), support.prior)
        self.domain = constraints.real_vector if support.event_dim else constraints.real
        self.codomain = support

    def _call(self, x: Tensor) -> Tensor:
        return self._map.forward(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._map.inverse(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._map.log_jacobian(x, y)


biject_to.register(_Support, _Transform)
transform_to.register(_Support, _Transform)
