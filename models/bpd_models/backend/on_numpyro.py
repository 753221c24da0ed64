"""NumPyro as a `Backend`, and a program's labels as one of its distributions."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions, handlers
from numpyro.distributions import constraints

from bpd_models.backend.arrays import Array, jax_ops
from bpd_models.backend.program import Backend, RowLabels


class _AnyLabel(constraints.Constraint):
    """A masked row keeps its label, since no other is known to be possible."""

    def __init__(self, event_dim: int) -> None:
        self.event_dim = event_dim

    def __call__(self, value: Array) -> Array:
        return jnp.isfinite(value).all(axis=tuple(range(-self.event_dim, 0)))

    def feasible_like(self, prototype: Array) -> Array:
        return prototype

    def tree_flatten(self) -> Any:
        return (), ((), {"event_dim": self.event_dim})


@distributions.biject_to.register(_AnyLabel)
def _unchanged(support: _AnyLabel) -> Any:
    return distributions.biject_to(
        constraints.real_vector if support.event_dim else constraints.real
    )


class Labels(distributions.Distribution):
    """The distribution of a program's labels, with a batch of rows. NumPy draws its samples."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = False

    def __init__(self, labels: RowLabels) -> None:
        self._labels = labels
        super().__init__(labels.shape[:1], labels.shape[1:])

    @property
    def support(self) -> Any:
        return _AnyLabel(self.event_dim)

    def log_prob(self, value: Array) -> Array:
        if value.ndim > len(self.shape()):
            return jax.vmap(self.log_prob)(value)
        return self._labels.likelihood.log_prob(value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        def simulate(seed: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
            return self._labels.simulate(arrays, int(seed), sample_shape)

        seed = jax.random.bits(key, dtype=jnp.uint32)
        return on_host(simulate, self.shape(sample_shape), seed, *self._labels.arrays)


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], *arrays: Array) -> Array:
    """A NumPy function's floats of a given `shape`, also under `jit` and `vmap`. No gradient."""
    dtype, traced = jnp.result_type(float), [isinstance(a, jax.core.Tracer) for a in arrays]
    if not any(traced):
        return jnp.asarray(function(*map(np.asarray, arrays)), dtype)
    # A callback's thread may not have double precision switched on, so arrays cross as bytes.
    known = [
        (a.dtype, a.shape) if flag else np.asarray(a)
        for a, flag in zip(arrays, traced, strict=True)
    ]

    def call(*given: np.ndarray) -> np.ndarray:
        raw = map(np.array, given)
        values = (next(raw).view(a[0]).reshape(a[1]) if isinstance(a, tuple) else a for a in known)
        return np.array(function(*values), dtype).ravel().view(np.uint8)

    given = (jax.lax.stop_gradient(a) for a, flag in zip(arrays, traced, strict=True) if flag)
    result = jax.ShapeDtypeStruct((int(np.prod(shape)) * dtype.itemsize,), jnp.uint8)
    as_bytes = (a.ravel().view(jnp.uint8) for a in given)
    found = jax.pure_callback(call, result, *as_bytes, vmap_method="sequential")
    return found.view(dtype).reshape(shape)


class _Intercept(numpyro.primitives.Messenger):
    def __init__(self, visit: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self.process_message = visit


BACKEND = Backend(
    jax_ops(),
    distributions,
    numpyro.sample,
    numpyro.factor,
    numpyro.plate,
    numpyro.deterministic,
    handlers.scale,
    handlers.mask,
    _Intercept,
    distributions.biject_to,
    Labels,
)
