"""What a loss holds and `state_dict()` carries: its label prior and its noise scale."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from bpd_models.backend import Array, flatten, unflatten
from bpd_models.priors import LabelPrior, to_numpy

# σ starts at this share of the labels' sd, which is right for a model that explains 80% of them.
INITIAL_SHARE = 0.5
# σ stays within e²⁰ of its start, so that no learning rate takes it to zero or infinity.
_REACH = 20.0


class PreciseModule(nn.Module):
    """A module whose buffers follow it between devices, but keep their precision.

    `model.bfloat16()` would otherwise round a prior's means to three digits. A loaded buffer takes
    the saved size, as the number of components or bins is itself learned.
    """

    def _refresh(self) -> None:
        """Rebuild whatever is derived from the buffers."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, moved in list(self.named_buffers(recurse=False)):
            if moved.dtype != before[name].dtype:
                setattr(self, name, before[name].to(moved.device))
        self._refresh()
        return self

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            if prefix + name in state:
                setattr(self, name, buffer.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *rest)
        self._refresh()


class PriorBuffers(PreciseModule):
    """A prior's arrays as buffers. `on_host` is the prior itself, `on_device` holds tensors."""

    on_host: Any
    on_device: Any

    def __init__(self, prior: Any, kind: type, remedy: str) -> None:
        super().__init__()
        if not isinstance(prior, kind):
            raise TypeError(
                f"this loss needs a {kind.__name__} prior, not a {type(prior).__name__}: {remedy}"
            )
        self._structure = flatten(prior)[1]
        for field in fields(prior):  # type: ignore[arg-type]
            if (array := getattr(prior, field.name)) is not None:
                self.register_buffer(field.name, torch.tensor(array.copy()))
        self._refresh()

    def _refresh(self) -> None:
        buffers = list(self.buffers())
        self.on_device = unflatten(self._structure, buffers)
        self.on_host = unflatten(self._structure, [b.numpy(force=True).copy() for b in buffers])

    def extra_repr(self) -> str:
        return repr(self.on_host)


class NoiseScale(PreciseModule):
    """σ = unit · exp(log_factor), [1] or [D]. The parameter has no units, whatever the labels'.

    A `unit` of zero has yet to be taken from the labels, by `observe`.
    """

    unit: Tensor

    def __init__(self, unit: np.ndarray, learn: bool) -> None:
        super().__init__()
        self.register_buffer("unit", torch.tensor(unit, dtype=torch.float64))
        self.log_factor = nn.Parameter(torch.zeros(len(unit)), requires_grad=learn)
        self._refresh()

    def _refresh(self) -> None:
        self.settled = bool(self.unit.all())

    def forward(self, labels: Tensor | None = None, slowdown: Tensor | None = None) -> Tensor:
        """σ in float64. Until the unit is settled it comes from the finite rows of `labels` [B, D].

        The gradient that reaches the parameter is divided by `slowdown`.
        """
        unit = self.unit if self.settled or labels is None else self._provisional(labels)[0]
        log_factor = self.log_factor.double().clamp(-_REACH, _REACH)
        if slowdown is not None:
            log_factor = log_factor.detach() + (log_factor - log_factor.detach()) / slowdown
        return unit * log_factor.exp()

    def item(self, labels: Tensor | None = None) -> float:
        """σ as a number, if one is shared by all dimensions."""
        if not self.settled:
            return self(labels).item()
        return self.unit.item() * math.exp(min(max(self.log_factor.item(), -_REACH), _REACH))

    def observe(self, labels: Tensor) -> None:
        """Settle the unit, if `labels` [B, D] hold enough finite rows and these vary."""
        unit, reliable = self._provisional(labels)
        self.unit.copy_(torch.where(reliable, unit, self.unit))
        if not torch.compiler.is_compiling():
            self._refresh()

    def _provisional(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        known = labels.isfinite()
        labels = torch.where(known, labels.double(), torch.nan)
        variance = (labels - labels.nanmean(dim=0)).square().nanmean(dim=0)
        spread = (variance.mean() if len(self.unit) == 1 else variance).sqrt()
        # Among equal labels the loss is the same for any σ.
        guess = torch.where(spread > 0, INITIAL_SHARE * spread, 1.0)
        reliable = (spread > 0) & (known.all(dim=1).sum() >= min(len(labels), 32))
        return torch.where(self.unit > 0, self.unit, guess), reliable


def typical_spread(prior: LabelPrior) -> Array:
    """The prior's sd, unless a few wild labels account for most of it."""
    if prior.dim > 1:
        return prior.std
    bulk = prior.quantile((np.arange(128) + 0.5) / 128).std()
    return min(prior.std, 2 * bulk)


def initial_noise(
    noise: ArrayLike | None, per_dimension: bool, dim: int | None, std: ArrayLike
) -> np.ndarray:
    """The first σ, [1] or [dim]: `noise` if it is given, and otherwise from the labels' `std`."""
    if noise is None:
        spread = np.atleast_1d(std)
        values = INITIAL_SHARE * (
            spread if per_dimension else np.mean(spread**2, keepdims=True) ** 0.5
        )
    else:
        values = np.atleast_1d(to_numpy(noise))
        if values.ndim > 1 or not np.all((values > 0) & (values < np.inf)):
            raise ValueError(
                f"noise is a positive standard deviation, or a list of them: not {noise}"
            )
    if len(values) > 1 and dim not in (None, len(values)):
        raise ValueError(f"noise has {len(values)} values, but the labels have {dim} dimensions")
    if not per_dimension or len(values) > 1:
        return values
    if dim is None:
        raise ValueError("per_dimension=True needs the size of a label in advance: pass dim=")
    return np.repeat(values, dim)
