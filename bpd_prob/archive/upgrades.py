"""Steps from a record's old fields to its new ones. A new field keeps the old predictions."""

from typing import Any

import numpy as np

from bpd_models.tame import TameScale

Fields = dict[str, Any]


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
