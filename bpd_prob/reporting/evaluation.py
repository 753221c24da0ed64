"""Finding predictions that a model can fairly be judged on, and saying which they are."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bpd_models.labels import LabelSummary
from bpd_prob.analysis.cross_validation import cross_validate
from bpd_prob.analysis.holdout import HeldOut, on_test_set
from bpd_prob.data import counted, fingerprints
from bpd_prob.estimators.base import fitted
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.fitted import FittedModel

# New data can repeat a few training examples by chance.
_COINCIDENCE = 0.05


@dataclass(frozen=True)
class Evaluation:
    """Predictions, an `account` of where they come from, and whether they are `in_sample`."""

    held: HeldOut
    account: str
    in_sample: bool = False

    @classmethod
    def of(cls, model: Any, examples: Examples, cv: Any) -> Self:
        """The model's own predictions if the examples are new to it, and else cross-validated."""
        fit, noun = fitted(model), examples.noun
        are_new, finding = _recognise(fit, examples)
        if are_new:
            tested = f"The model is tested on {counted(len(examples.y), noun)}."
            return cls(on_test_set(model, examples), f"{tested} {finding}.")
        obstacle = "cross-validation was turned off"
        if cv:
            try:
                held = cross_validate(model, examples, cv, fit.seed)
            except ValueError as error:
                obstacle = f"they could not be cross-validated ({error})"
            else:
                return cls(
                    held,
                    f"{finding}, so every score here comes from refitting the model without the "
                    f"{noun}s that it predicts: {held.split}.",
                )
        return cls(
            replace(on_test_set(model, examples), split=f"none; these are training {noun}s"),
            f"{finding}, and {obstacle}. The scores and calibration here are therefore NOT held "
            "out, and flatter the model.",
            in_sample=True,
        )


def _recognise(fit: FittedModel, examples: Examples) -> tuple[bool, str]:
    """Whether the examples are new to the model, and a sentence on what is known of that."""
    n, noun = len(examples.y), examples.noun
    if fit.training is None:
        if _summaries_agree(fit.labels, examples):
            return False, (
                f"The labels of the {n:,} {noun}s given have the number and the range of the "
                "training labels, and are taken to be those"
            )
        return True, (
            "They are not its training set, but it was saved without its training data, so a "
            "partial overlap cannot be ruled out"
        )
    # A model that was fitted to a plain list of bags knows them without their ids.
    marks = (fingerprints(examples.X, examples.y, fit.schema, ids=ids) for ids in (True, False))
    seen = int(np.any([np.isin(each, fit.training.fingerprints) for each in marks], axis=0).sum())
    how = "label and features" if noun == "row" else "label and size, and any id,"
    if not seen:
        return True, f"None of them is among the training {noun}s"
    if seen <= _COINCIDENCE * n:
        return True, f"{seen:,} of them have the {how} of a training {noun}"
    some = "All" if seen == n else f"{seen:,} of the"
    return False, f"{some} {n:,} {noun}s given have the {how} of a training {noun}"


def _summaries_agree(known: LabelSummary, examples: Examples) -> bool:
    """Without the training data, only the whole training set can be recognised, by its labels."""
    y = examples.y
    at_ends = np.array([np.isclose(y, end, 1e-6, 0).sum(axis=0) for end in (known.low, known.high)])
    if known.count != len(y) or not at_ends.all():
        return False
    # Continuous labels never repeat both extremes by chance. Whole ones do, so their mean decides.
    if examples.censored is not None:
        return True
    shift = LabelSummary.fit(y, weights=examples.weights).shift
    return bool(np.any(y % 1) or np.all(np.abs(shift - known.shift) < 1e-3 * known.scale))
