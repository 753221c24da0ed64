"""Reading the model files of bpd-prob 0.1, and all that only they need.

`reading` turns a file into plain records, and `migration` turns those into today's objects. The
score model of `BagRegressor` and `DebiasedRegressor` has since been replaced, so `bags`, `table`,
`learners`, `score_model` and `likelihood` keep as much of the old one as it takes to use it.
`linear` does the same for the closed form of `BLR`, and `targets` for the meaning of "balanced".
"""

from bpd_prob.archive.format1.reading import read

__all__ = ["read"]
