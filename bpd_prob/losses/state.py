"""What a loss holds and `state_dict()` carries: its label prior and its noise scale.

A loss keeps its constants in NumPy, and not in buffers, and copies them to whichever device its
inputs are on. Casting a model, averaging it or building it on the meta device cannot then spoil
them, and they reach a device without float64 in single precision.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from bpd_models.backend import Array, map_arrays
from bpd_models.priors import Atoms, LabelPrior, to_numpy

Arrays = dict[str, np.ndarray]

# σ starts at this share of the labels' sd, which is right for a model that explains 80% of them.
INITIAL_SHARE = 0.5
# σ stays within e²⁰ of its start, so that no learning rate takes it to zero or infinity.
_REACH = 20.0
_CPU = torch.device("cpu")


def widest_dtype(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, such as Apple's MPS."""
    if device.type == "mps":
        return torch.float32
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def tensor_of(array: ArrayLike, dtype: torch.dtype, device: torch.device = _CPU) -> Tensor:
    """A copy in float32 or float64, which is rounded before it becomes a tensor."""
    return torch.from_numpy(np.array(array, "f" if dtype == torch.float32 else "d")).to(device)


class Constants:
    """A tree of NumPy arrays (`host`), and its copy as tensors on the device that last asked."""

    def __init__(self, host: Any, device: torch.device = _CPU) -> None:
        self.host = host
        self._copy = self._copied(device, widest_dtype(device))

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return type(self), (self.host,)

    @property
    def tensors(self) -> Any:
        """The copy on any device. Compiled code reads shapes here, and cannot from NumPy."""
        return self._copy[2]

    def on(self, device: torch.device, dtype: torch.dtype) -> Any:
        copy = self._copy
        if copy[0] == device and copy[1] == dtype:
            return copy[2]
        if torch.compiler.is_compiling():
            return map_arrays(lambda tensor: tensor.to(device, dtype), copy[2])
        self._copy = copy = self._copied(device, dtype)
        return copy[2]

    def _copied(self, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any, Any]:
        # A tensor that is made in inference mode cannot be used in training afterwards.
        with torch.inference_mode(False):
            return (
                device,
                dtype,
                map_arrays(partial(tensor_of, dtype=dtype, device=device), self.host),
            )


class HostModule(nn.Module):
    """A module whose `state_dict()` also has the NumPy arrays of `_arrays`.

    They are stored as the bits of their float64 values in int64 tensors, which can be loaded onto
    any device and which no cast of a checkpoint to half precision rounds.
    """

    def _arrays(self) -> Arrays:
        return {}

    def _restore(self, arrays: Arrays) -> None:
        """Take what `_arrays` gave. The sizes may differ from the module's present ones."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Copying the constants now keeps that out of a compiled graph.
        device = fn(torch.empty(0, dtype=torch.bool, device=_CPU)).device
        for constants in vars(self).values():
            if isinstance(constants, Constants) and device.type != "meta":
                constants.on(device, widest_dtype(device))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name, array in self._arrays().items():
            state[prefix + name] = torch.from_numpy(np.array(array, dtype=float).view(np.int64))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        names = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        own = [
            name
            for name in names
            if "." not in name and not isinstance(getattr(self, name, None), nn.Parameter)
        ]
        stored = {name: state.pop(prefix + name) for name in own}
        self._restore({name: _as_array(tensor) for name, tensor in stored.items()})
        super()._load_from_state_dict(state, prefix, *rest)


def _as_array(tensor: Tensor) -> np.ndarray:
    if tensor.is_floating_point():
        return to_numpy(tensor).copy()
    return tensor.numpy(force=True).copy().view(float)


class PriorState(HostModule):
    """Scalar or vector `priors`, and the `constants` that `derive(*priors)` makes of them."""

    def __init__(self, priors: tuple[Any, ...], derive: Callable[..., Any]) -> None:
        super().__init__()
        self.priors, self._derive = priors, derive
        self.constants = Constants(derive(*priors))

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self.priors))

    def _arrays(self) -> Arrays:
        pairs = zip(self.priors, self._prefixes(), strict=True)
        return {name: array for pair in pairs for name, array in _named_arrays(*pair)}

    def _restore(self, arrays: Arrays) -> None:
        if arrays:
            pairs = zip(self.priors, self._prefixes(), strict=True)
            self.priors = tuple(_rebuilt(type(prior), prefix, arrays) for prior, prefix in pairs)
            self.constants = Constants(self._derive(*self.priors))

    def _prefixes(self) -> list[str]:
        return ["", *(f"{d}/" for d in range(1, len(self.priors)))]


def _named_arrays(prior: Any, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for field in fields(prior):
        if is_dataclass(value := getattr(prior, field.name)):
            yield from _named_arrays(value, f"{prefix}{field.name}/")
        elif value is not None:
            yield prefix + field.name, value


def _rebuilt(kind: Any, prefix: str, arrays: Arrays) -> Any:
    values = {field.name: arrays.get(prefix + field.name) for field in fields(kind)}
    if values[fields(kind)[0].name] is None:
        raise ValueError(
            f"the checkpoint does not hold this loss's {kind.__name__} prior: load it into the "
            "kind of loss that saved it"
        )
    if f"{prefix}atoms/values" in arrays:
        values["atoms"] = _rebuilt(Atoms, f"{prefix}atoms/", arrays)
    # The constructor would normalise the masses again, and change their last digits.
    prior = object.__new__(kind)
    vars(prior).update(values)
    return prior


class NoiseScale(HostModule):
    """σ = unit · exp(log_factor), [1] or [D]. The parameter has no units, whatever the labels'.

    A `unit` of zero has yet to be taken from the labels, by `observe`. That goes into a buffer, so
    that it reaches an averaged copy of the model along with the parameter.
    """

    observed: Tensor

    def __init__(self, unit: np.ndarray, learn: bool) -> None:
        super().__init__()
        self.log_factor = nn.Parameter(torch.zeros(len(unit)), requires_grad=learn)
        self.register_buffer("observed", torch.zeros(len(unit)), persistent=False)
        self._state(unit)

    def forward(
        self,
        device: torch.device = _CPU,
        labels: Tensor | None = None,
        slowdown: Tensor | None = None,
    ) -> Tensor:
        """σ on `device`. Until the unit is settled it comes from the finite rows of `labels`.

        The gradient that reaches the parameter is divided by `slowdown`.
        """
        dtype = widest_dtype(device)
        if self._is_stated:
            unit = self._stated.on(device, dtype)
        elif self.settled or labels is None:
            unit = self.observed.to(device).to(dtype, copy=True)
        else:
            unit = self._provisional(labels)[0].to(dtype)
        log_factor = self.log_factor.to(device).to(dtype).clamp(-_REACH, _REACH)
        if slowdown is not None:
            log_factor = log_factor.detach() + (log_factor - log_factor.detach()) / slowdown
        return unit * log_factor.exp()

    def item(self, labels: Tensor | None = None) -> float:
        """σ as a number, if one is shared by all dimensions."""
        if not self.settled and labels is not None:
            return self(labels.device, labels).item()
        unit = self._stated.host if self._is_stated else self.observed
        return unit.item() * math.exp(min(max(self.log_factor.item(), -_REACH), _REACH))

    def observe(self, labels: Tensor) -> None:
        """Settle the unit, if `labels` [B, D] hold enough finite rows and these vary."""
        unit, reliable = (part.to(self.observed.device) for part in self._provisional(labels))
        self.observed.copy_(torch.where(reliable, unit, self.observed))
        if not torch.compiler.is_compiling():
            self.settled = bool(self.observed.all())

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.log_factor)

    def _provisional(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        known, observed = labels.isfinite(), self.observed.to(labels.device)
        labels = torch.where(known, labels.to(widest_dtype(labels.device)), torch.nan)
        variance = (labels - labels.nanmean(dim=0)).square().nanmean(dim=0)
        spread = (variance.mean() if len(observed) == 1 else variance).sqrt().to(observed.dtype)
        # Among equal labels the loss is the same for any σ.
        guess = torch.where(spread > 0, INITIAL_SHARE * spread, 1.0)
        reliable = (spread > 0) & (known.all(dim=1).sum() >= min(len(labels), 32))
        return torch.where(observed > 0, observed, guess), reliable

    def _state(self, unit: np.ndarray) -> None:
        self._stated = Constants(unit)
        self._is_stated = self.settled = bool(unit.all())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def at_least_single(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if tensor.is_meta and not moved.is_meta:
                tensor = moved = torch.zeros_like(moved, dtype=tensor.dtype)
            # In half precision an optimiser's small steps would be rounded away.
            return tensor.to(moved.device) if moved.element_size() < 4 else moved

        return super()._apply(at_least_single, recurse)

    def _arrays(self) -> Arrays:
        is_known = self._is_stated or self.observed.is_meta
        return {"unit": self._stated.host if is_known else to_numpy(self.observed)}

    def _restore(self, arrays: Arrays) -> None:
        if "unit" in arrays:
            self._state(arrays["unit"])
            device = _CPU if self.observed.is_meta else self.observed.device
            self.observed = tensor_of(arrays["unit"], self.observed.dtype, device)


def typical_spread(prior: LabelPrior) -> Array:
    """The prior's sd, unless a few wild labels account for most of it."""
    if prior.dim > 1:
        return prior.std
    bulk = prior.quantile((np.arange(128) + 0.5) / 128).std()
    return min(prior.std, 2 * bulk or np.inf)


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
