"""The prior on class labels, which balanced softmax adds to the logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bpd_models.backend import NUMPY, Array, Ops
from bpd_models.priors.interface import Seed, as_probabilities, set_fields
from bpd_models.priors.tally import Tally


@dataclass(frozen=True, eq=False)
class Categorical:
    """Classes 0 to K − 1 with probabilities `probs` [K]; counts are rescaled to sum to one.

    >>> Categorical([30, 10]).probs
    array([0.75, 0.25])
    """

    probs: np.ndarray

    def __post_init__(self) -> None:
        set_fields(self, probs=as_probabilities(self.probs, "probs"))

    @classmethod
    def fit(cls, y: Any, *, n_classes: int | None = None, mask: Any = None) -> "Categorical":
        """Count class indices, given as an array or as a stream of batches.

        A mass of 1/(n + 1) is shared by all classes, so that an unseen one stays possible.
        """
        tally = Tally.of(y, mask)
        classes = tally.values.astype(int)
        if tally.dim != 1 or (classes != tally.values).any() or classes[0] < 0:
            raise ValueError(
                "class labels must be indices 0, 1, 2, ..., one for each example or pixel: encode "
                "names or one-hot rows first, and mask out an ignore index"
            )
        size = classes[-1] + 1 if n_classes is None else n_classes
        if classes[-1] >= size:
            raise ValueError(f"class {classes[-1]} occurs, but n_classes is {size}")
        return cls(np.bincount(classes, tally.counts, minlength=size) + 1 / size)

    @property
    def n_classes(self) -> int:
        return self.probs.shape[0]

    def log_prob(self, y: Array, ops: Ops = NUMPY) -> Array:
        """The log probability of class indices `y`."""
        with np.errstate(divide="ignore"):
            return ops.xp.log(self.probs[y])

    def sample(self, n: int, random_state: Seed = None) -> np.ndarray:
        """Class indices [n]."""
        return np.random.default_rng(random_state).choice(self.n_classes, n, p=self.probs)
