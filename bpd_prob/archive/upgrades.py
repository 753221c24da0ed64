"""Steps from a record's old fields to its new ones. A new field keeps the old predictions."""

from typing import Any

import numpy as np

from bpd_models.tame import TameScale
from bpd_prob.data.notation import Notation

Fields = dict[str, Any]


_NO_ANSWER = (
    *(
        "missing",
        "refused",
        "refusal",
        "don't know",
        "don’t know",
        "dont know",
        "do not know",
        "dk",
    ),
    *("unknown", "no answer", "n/a", "na", "niu", "inapplicable", "not applicable", "not stated"),
    *("not reported", "not asked", "not answered", "not ascertained", "not in universe"),
)


def schema(fields: Fields) -> Fields:
    """Any unit was taken, -999 was left to the standardiser, and some value labels were blanks."""
    notation = Notation(unit=None, missing=_NO_ANSWER, codes_beyond=np.inf)
    numeric = (
        n for n, kind in zip(fields["columns"], fields["kinds"], strict=True) if kind == "numeric"
    )
    return fields | {"notations": dict.fromkeys(numeric, notation), "findings": ()}


def score_design(fields: Fields) -> Fields:
    """Labels kept their scale, no score extrapolated, and the greatest atom was the shared one."""
    prior, has_shared = fields["prior"], "shared value" in fields["terms"]
    return fields | {
        "tame": TameScale(),
        "score_range": np.array([-np.inf, np.inf]),
        "shared": float(prior.atoms.points[np.argmax(prior.atoms.masses)] if has_shared else "nan"),
        "centre": float(prior.mean),
        "strength": float(bool(fields["terms"])),
    }


def stack(fields: Fields) -> Fields:
    """A signal counted in full or not at all."""
    strength = float(fields.pop("has_signal"))
    return fields | {"strength": strength}


def stack_without_distance(fields: Fields) -> Fields:
    """Errors did not depend on the distance from the training examples."""
    from bpd_prob.estimators.score.stack import DistanceNoise

    return fields | {"distance_noise": DistanceNoise()}
