"""Keeping a label prior in a module, so that `.to()` and `state_dict()` carry it."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, Self

import torch
from torch import Tensor, nn

from bpd_models.backend import flatten, unflatten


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
