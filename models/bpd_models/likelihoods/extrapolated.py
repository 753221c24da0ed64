"""Predictions for rows whose score lies beyond all the training scores.

A fitted prior says how rare a label is among inputs like the training inputs. It cannot speak
against a learner that follows a trend to other inputs. So with a probability that grows with the
score's distance from the training scores, the label is normal round the score instead.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bpd_models.backend import NUMPY
from bpd_models.likelihoods.cells import CellEvidence, Cells, Product
from bpd_models.likelihoods.families import GAUSSIAN
from bpd_models.priors import Binned

SLIGHT = 1e-40
"""A density that makes labels possible, and changes no cell that has mass of its own."""


@dataclass(frozen=True, eq=False)
class Extrapolated(Product):
    """The `usual` distributions [draws, n], each mixed with a `share` [n] of Normal(loc, scale²).

    The normal is cut to the labels that the `open_prior` allows, and takes its steps and atoms.
    """

    usual: CellEvidence
    open_prior: Binned
    share: np.ndarray
    loc: np.ndarray
    scale: np.ndarray

    row_fields: ClassVar[tuple[str, ...]] = ()

    @cached_property
    def summary(self) -> CellEvidence:
        at, log_weights = self.share > 0, self.usual.log_weights.copy()
        own = log_weights[..., at, :]
        own -= NUMPY.logsumexp(own, -1)[..., None]
        kept, moved = self._log_shares[:, at, None]
        log_weights[..., at, :] = np.logaddexp(kept + own, moved + self._normal.log_weights)
        return CellEvidence(Cells(self.open_prior, self.usual.cells.cuts), log_weights)

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        at, (kept, moved) = self.share > 0, self._log_shares
        log_prob = kept + self.usual.log_prob(y)
        log_prob[..., at] = np.logaddexp(
            log_prob[..., at], moved[at] + self._normal.log_prob(y[at])
        )
        return log_prob

    @cached_property
    def _log_shares(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log([1 - self.share, self.share])

    @cached_property
    def _normal(self) -> CellEvidence:
        """On the cells of the rows that have a share of it."""
        at, table = self.share > 0, self.open_prior.cumulative
        cells = Cells(self.open_prior, self.usual.cells.cuts[at])
        edges = np.clip(cells.edges, table.edges[0], table.edges[-1])
        z = (edges - self.loc[at, None]) / self.scale[at, None]
        log_masses = np.where(cells.mass > 0, GAUSSIAN.log_masses(NUMPY, z), -np.inf)
        return CellEvidence(cells, log_masses - NUMPY.logsumexp(log_masses, -1)[:, None])
