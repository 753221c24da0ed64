"""What the constructors of label priors share: checks of their arguments, and plain pickles."""

from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class PlainPickle:
    """A dataclass that pickles its arrays as lists, which `torch.load(weights_only=True)` reads."""

    def __getstate__(self) -> dict[str, Any]:
        state = {f.name: getattr(self, f.name) for f in fields(self)}  # type: ignore[arg-type]
        arrays = np.ndarray | np.generic
        return {name: v.tolist() if isinstance(v, arrays) else v for name, v in state.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            set_fields(
                self, **{name: np.array(value) if isinstance(value, list | float) else value}
            )


def set_fields(prior: object, **values: Any) -> None:
    """Replace the fields of a frozen dataclass that is being constructed."""
    vars(prior).update(values)


def positive(name: str, value: Any) -> float | None:
    """An argument that is None or one positive number."""
    if value is None:
        return None
    if not (isinstance(value, int | float | np.number) and 0 < value < np.inf):
        raise ValueError(f"{name} must be a positive number or None, not {value!r}")
    return float(value)


def as_bounds(bounds: Any) -> np.ndarray | None:
    """(low, high) as an array [2] or [2, D], with None at either end meaning open."""
    if bounds is None:
        return None
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (low, high), not {bounds!r}")
    low, high = (
        np.where(np.equal(np.array(end, dtype=object), None), far, end).astype(float)  # type: ignore[call-overload]
        for end, far in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    if not np.all(low < high):
        raise ValueError(f"bounds must be (low, high) with low < high, not ({low}, {high})")
    return np.stack(np.broadcast_arrays(low, high))


def as_probabilities(weights: ArrayLike, name: str) -> np.ndarray:
    """Non-negative weights [K], rescaled to sum to one."""
    values = np.asarray(weights, dtype=float)
    if values.ndim != 1 or not np.isfinite(values).all() or (values < 0).any() or not values.any():
        raise ValueError(f"{name} must be a list of finite non-negative numbers, not all zero")
    return values / values.sum()


def as_levels(q: ArrayLike) -> np.ndarray:
    """Quantile levels, checked."""
    levels = np.asarray(q, dtype=float)
    if not np.all((levels >= 0) & (levels <= 1)):
        raise ValueError(f"quantile levels must lie between 0 and 1, not {levels}")
    return levels


def require_scalar(dim: int, what: str) -> None:
    """Refuse an operation that vector labels do not have."""
    if dim != 1:
        raise ValueError(
            f"{what} needs scalar labels, but these have {dim} dimensions: pass one column, call "
            "it on one of `prior.marginals`, or fit a GaussianMixture, which takes any dimension"
        )


def require_within(y: np.ndarray, bounds: np.ndarray) -> None:
    """Refuse labels that the stated bounds call impossible."""
    if np.any((y < bounds[0]) | (y > bounds[1])):
        raise ValueError(
            f"the labels run from {y.min(axis=0)} to {y.max(axis=0)}, outside "
            f"bounds=({bounds[0]}, {bounds[1]}): widen the bounds or drop those rows"
        )
