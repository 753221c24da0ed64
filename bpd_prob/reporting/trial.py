"""Finding predictions that a model can fairly be judged on, and saying which they are."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bpd_models.labels import LabelSummary
from bpd_prob.analysis import HeldOut, cross_predict, held_out
from bpd_prob.data import counted, fingerprints

# New data can repeat a few training examples by chance.
_COINCIDENCE = 0.05


@dataclass(frozen=True)
class Trial:
    """Predictions, an `account` of where they come from, and whether they are `in_sample`."""

    held: HeldOut
    account: str
    in_sample: bool = False

    @classmethod
    def of(cls, model: Any, X: Any, y: Any, cv: Any, groups: Any) -> Self:
        """The model's own predictions if the examples are new to it, and else cross-validated."""
        given = held_out(model, X, y, groups=groups)
        seen, n, noun = _count_seen(model, given), len(given.y), given.examples.noun
        if not seen and model.fitted_.training is None:
            return cls(
                given,
                f"The model is tested on {counted(n, noun)}. They are not its training set, but it "
                "was saved without its training data, so a partial overlap cannot be ruled out.",
            )
        if seen <= _COINCIDENCE * n:
            repeats = f"{seen:,} of them are identical to" if seen else "None of them is among the"
            return cls(
                given, f"The model is tested on {counted(n, noun)}. {repeats} training {noun}s."
            )
        finding = (
            f"{'All' if seen == n else f'{seen:,} of the'} {n:,} {noun}s given are training {noun}s"
        )
        obstacle = "cross-validation was turned off"
        if cv:
            try:
                held = cross_predict(
                    model, X, y, cv=cv, groups=groups, random_state=model.fitted_.seed
                )
            except ValueError as error:
                obstacle = f"they could not be cross-validated ({error})"
            else:
                return cls(
                    held,
                    f"{finding}, so every score here comes from refitting the model without the "
                    f"{noun}s that it predicts: {held.split}.",
                )
        return cls(
            HeldOut(given.examples, given.models, given.tests, f"none; these are training {noun}s"),
            f"{finding}, and {obstacle}. The scores and calibration here are therefore NOT held "
            "out, and flatter the model.",
            in_sample=True,
        )


def _count_seen(model: Any, given: HeldOut) -> int:
    if model.fitted_.training is None:
        # Only the whole training set can be recognised, by the summary of its labels.
        known, found = model.labels_, LabelSummary.fit(given.y)
        pairs = (known.shift, found.shift), (known.low, found.low), (known.high, found.high)
        same = known.count == found.count and all(np.allclose(*pair) for pair in pairs)
        return len(given.y) * same
    # A model that was fitted to a plain list of bags knows them without their ids.
    marks = (
        fingerprints(given.examples.X, given.y, model.schema_, ids=ids) for ids in (True, False)
    )
    return int(
        np.any([np.isin(each, model.fitted_.training.fingerprints) for each in marks], axis=0).sum()
    )
