"""The synthetic problems of the Bayesian-PD paper: skewed training labels, a uniform test set."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd

T = TypeVar("T")

_NORMAL_SD = {"high": 0.5, "moderate": 0.75, "low": 1.0}
_EXPONENTIAL_RATE = {"high": 2.0, "moderate": 1.5, "low": 1.0}

# x as a function of the noiseless label t, each defined well beyond 0 ≤ t ≤ 10.
_INVERSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tan": lambda t: np.arctan((t - 5) / 2),
    "square": lambda t: np.sign(t) * np.sqrt(np.abs(t)),
    "log": lambda t: np.exp(t / 4),
    "exp": lambda t: np.log(np.maximum(t + 5, 0.1)),
}


def make_imbalanced_linear(
    n_samples: int = 1024,
    *,
    distribution: str = "normal",
    skew: str = "high",
    dim: int = 1,
    noise: float = 1.0,
    test: bool = False,
    random_state: int | np.random.Generator | None = None,
) -> tuple[pd.DataFrame, pd.Series | pd.DataFrame]:
    """Pairs with x = y − ε and ε ~ Normal(0, noise²), whose labels are imbalanced.

    For a `skew` of "high", "moderate" or "low", labels are Normal(5, σ²) with σ = 0.5, 0.75 or 1,
    or "exponential" with rate 2, 1.5 or 1, trimmed to [0, 10]. With `dim=2` they are
    Normal(0, σ² [[1, ½], [½, 1]]), trimmed to [−5, 5]². `test=True` gives the balanced test set:
    x = y, uniform over the same region.

    >>> X, y = make_imbalanced_linear(100, dim=2, random_state=0)
    >>> list(X), list(y)
    (['x1', 'x2'], ['y1', 'y2'])
    """
    rng = np.random.default_rng(random_state)
    low, high = _choose("dim", dim, {1: (0.0, 10.0), 2: (-5.0, 5.0)})
    if test:
        x = y = rng.uniform(low, high, (n_samples, dim))
    else:
        y = np.empty((0, dim))
        while len(y) < n_samples:
            draws = _draw_labels(n_samples, distribution, skew, dim, rng)
            y = np.vstack([y, draws[np.all((draws >= low) & (draws <= high), axis=1)]])[:n_samples]
        x = y - rng.normal(0.0, noise, y.shape)
    if dim == 1:
        return pd.DataFrame(x, columns=["x"]), pd.Series(y[:, 0], name="y")
    return pd.DataFrame(x, columns=["x1", "x2"]), pd.DataFrame(y, columns=["y1", "y2"])


def make_imbalanced_nonlinear(
    n_samples: int = 1024,
    *,
    function: str = "tan",
    distribution: str = "normal",
    skew: str = "low",
    noise: float = 1.0,
    test: bool = False,
    random_state: int | np.random.Generator | None = None,
) -> tuple[pd.DataFrame, pd.Series]:
    """The labels of `make_imbalanced_linear`, with y = f(x) + ε.

    The paper shows four non-linear cases without naming them, so these are our choice: "tan" is
    5 + 2 tan x, "square" is `x |x|`, "log" is 4 log x and "exp" is eˣ − 5.

    >>> X, y = make_imbalanced_nonlinear(function="log", test=True, random_state=0)
    >>> np.allclose(4 * np.log(X["x"]), y)
    True
    """
    inverse = _choose("function", function, _INVERSES)
    X, y = make_imbalanced_linear(
        n_samples,
        distribution=distribution,
        skew=skew,
        noise=noise,
        test=test,
        random_state=random_state,
    )
    return pd.DataFrame({"x": inverse(X["x"].to_numpy())}), y


def _draw_labels(
    n: int, distribution: str, skew: str, dim: int, rng: np.random.Generator
) -> np.ndarray:
    tables = {"normal": _NORMAL_SD} | ({"exponential": _EXPONENTIAL_RATE} if dim == 1 else {})
    value = _choose("skew", skew, _choose(f"with dim={dim}, distribution", distribution, tables))
    if distribution == "exponential":
        return rng.exponential(1 / value, (n, 1))
    if dim == 1:
        return rng.normal(5.0, value, (n, 1))
    return value * rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], n, method="cholesky")


def _choose(argument: str, value: object, options: Mapping[Any, T]) -> T:
    if value not in options:
        raise ValueError(f"{argument} is {value!r}, but needs to be one of {list(options)}")
    return options[value]
