"""The rows that the score model is fitted to: all of the rare labels, and some of the common ones.

Choosing rows by their label alone changes the label prior and leaves the evidence as it was. So a
fit under the chosen rows' own prior learns the same evidence, at a cost that does not grow with the
table, and the crowd of common labels cannot bend it at the expense of the tails.
"""

from typing import Any

import numpy as np
import pandas as pd

from bpd_models.labels import LabelSummary
from bpd_models.priors import Binned
from bpd_prob.estimators.fitted import Rows
from bpd_prob.estimators.score.evidence import score_constants
from bpd_prob.estimators.score.stage import HeldOut

_BINS = 20
_MOST_ROWS = 1500
# In sds of the label. Exact scores would send the noise to zero, where no engine converges.
_JITTER = 1e-3


def calibration_problem(
    held_out: HeldOut, trusted: np.ndarray, labels: LabelSummary, bounds: np.ndarray | None
) -> tuple[Rows, dict[str, Any]]:
    """The score program's rows and constants, from the held-out rows whose labels are `trusted` (a mask)."""
    kept, signal = np.flatnonzero(trusted), bool(np.ptp(held_out.rows["score"]))
    kept = kept[_stratified(held_out.positions[kept])]
    rows = {name: values[kept] for name, values in held_out.rows.items()}
    rows["score"] += _JITTER * np.random.default_rng(0).standard_normal(len(kept))
    prior = Binned.fit(rows["y"], bounds=None if bounds is None else labels.standardise(bounds))
    constants = score_constants(rows["y"], rows["score"], prior, signal=signal)
    return rows, constants


def _stratified(positions: np.ndarray) -> np.ndarray:
    """A mask of at most about `_MOST_ROWS` rows: those of each label bin, up to a common limit."""
    edges = np.linspace(positions.min(), positions.max(), _BINS + 1)[1:-1]
    # The nudge keeps whole-number labels that fall on an edge in one bin whatever their units.
    bins = np.digitize(positions, edges + 1e-7 * np.ptp(positions))
    counts = np.bincount(bins)
    totals = np.minimum(counts, np.arange(1, _MOST_ROWS + 1)[:, None]).sum(axis=1)
    share = np.minimum(np.sum(totals <= _MOST_ROWS) / counts[bins], 1.0)
    # Evenly spaced, since the rows may be in order of time.
    rank = pd.Series(bins).groupby(bins).cumcount().to_numpy()
    return np.floor((rank + 1) * share) > np.floor(rank * share)
