"""Whether predictive distributions mean what they say, overall and in parts of the data."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bpd_models.predictive import Predictive
from bpd_prob.analysis.findings import Findings
from bpd_prob.analysis.uniformity import SIGNIFICANCE, uniformity
from bpd_prob.metrics.balanced import position

_BY_LABEL = (
    "Even a perfect model is not calibrated given the true label, because predictions shrink "
    "toward common labels: these bins show that bias. Judge calibration with by='prediction'."
)


def pit(y: ArrayLike, dist: Predictive) -> np.ndarray:
    """The probability integral transform F(y), which is uniform if the model is calibrated."""
    return dist.cdf(y)


def calibration(
    y: ArrayLike, dist: Predictive, *, by: Any = "prediction", bins: int = 5, level: float = 0.9
) -> Findings:
    """Coverage of the central `level` interval and the PIT, in bins of about equal counts.

    `by` is "prediction" (the predictive mean), "label", or a number for each row, such as its
    bag's size. `coverage_se` is the standard error that a calibrated model would have, `pit_mean`
    is above ½ where predictions are too low, and `p_value` tests that the PIT is uniform. Vector
    labels pool their dimensions, and are binned by their distance from the mean.
    """
    if not 0 < level < 1 or bins < 1:
        raise ValueError(f"level must be in (0, 1) and bins at least 1, not {level} and {bins}")
    u = pit(y, dist)
    name, values = _binned_by(by, y, dist)
    codes = bin_codes(values, bins)
    rows = [_row(u[codes == code], values[codes == code], level) for code in np.unique(codes)]
    names = [span(row["low"], row["high"]) for row in rows]
    table = pd.DataFrame([*rows, _row(u, values, level)], pd.Index([*names, "all"], name=name))
    by_label = isinstance(by, str) and by == "label"
    verdict = _verdict(table.tail(1) if by_label else table, level)
    return Findings.of(table, [_BY_LABEL] * by_label + [verdict], verdict=verdict)


def _binned_by(by: Any, y: ArrayLike, dist: Predictive) -> tuple[str, np.ndarray]:
    if isinstance(by, str) and by in ("prediction", "label"):
        values = (
            dist.mean() if by == "prediction" else dist.shift + dist.scale * dist.standardise(y)
        )
        return by, position(values, values)
    if np.shape(by) != (len(dist),) or not np.isfinite(values := np.asarray(by, dtype=float)).all():
        raise ValueError(
            f"by must be 'prediction', 'label' or a finite number for each of the {len(dist)} "
            "rows, such as X.sizes"
        )
    return getattr(by, "name", None) or "by", values


def bin_codes(values: np.ndarray, bins: int) -> np.ndarray:
    """Equal values share a bin, and have one to themselves if there are few distinct ones."""
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) <= bins:
        return codes
    return ((np.cumsum(counts) - counts / 2) * bins // len(values))[codes]


def span(low: float, high: float) -> str:
    """A bin's name."""
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


def _row(u: np.ndarray, values: np.ndarray, level: float) -> dict[str, float]:
    return {
        "low": values.min(),
        "high": values.max(),
        "rows": len(u),
        "coverage": np.mean(np.abs(2 * u - 1) <= level),
        "coverage_se": np.sqrt(level * (1 - level) / len(u)),
        "pit_mean": u.mean(),
        "p_value": uniformity(u),
    }


def _verdict(table: pd.DataFrame, level: float) -> str:
    overall = f"The {level:.0%} intervals cover {table['coverage'].iloc[-1]:.1%} of the labels."
    doubtful = table[table["p_value"] < SIGNIFICANCE / len(table)]
    if doubtful.empty:
        return f"{overall} There is no sign of miscalibration."
    places = (
        ("overall" if name == "all" else f"for {table.index.name} {name}")
        + f" (coverage {row.coverage:.0%}, mean PIT {row.pit_mean:.2f})"
        for name, row in doubtful.iterrows()
    )
    return f"{overall} The PIT is not uniform {'; '.join(places)}."
