"""A second torch device for machines without a GPU.

Its tensors claim to be on the "meta" device, and compute on the CPU. As on a GPU, they cannot be
mixed with CPU tensors or read by NumPy. So a test on it finds tensors that were left on the wrong
device, but says nothing of CUDA's own kernels.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# A GPU also takes CPU tensors as the source of a copy, and as indices.
MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        remote = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device="meta", **layout
        )
        remote.held = values
        return remote

    def __repr__(self):
        return f"Remote({self.held})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


def _dispatch(operator, args, kwargs):
    # Second derivatives make zeros that have no memory, which an operator run from here would read.
    if operator is aten._efficientzerotensor.default:
        operator = aten.zeros.default
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    remote = any(isinstance(tensor, Remote) for tensor in tensors)
    local = [tensor for tensor in tensors if tensor.ndim and not isinstance(tensor, Remote)]
    if remote and local and operator.overloadpacket not in MAY_MIX:
        raise RuntimeError(f"{operator} was given tensors on two devices")
    if kwargs.get("device") is not None:
        remote, kwargs = kwargs["device"].type == "meta", {**kwargs, "device": torch.device("cpu")}
    held_args, held_kwargs = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs))
    result = operator(*held_args, **held_kwargs)
    if not remote:
        return result
    return return_and_correct_aliasing(
        operator, args, kwargs, tree_map_only(torch.Tensor, Remote, result)
    )


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """torch drops the values of a new "meta" tensor before any operator sees them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in FROM_DATA and result.is_meta and not isinstance(result, Remote):
            values = function(*args, **{**(kwargs or {}), "device": "cpu"})
            remote = Remote(values.detach())
            return remote.requires_grad_() if result.requires_grad else remote
        return result


@contextmanager
def second_torch_device():
    with _Operators(), _Constructors():
        yield
