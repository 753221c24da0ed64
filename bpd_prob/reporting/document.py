"""The order of a report's parts, and the verdict that leads them."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from bpd_prob.analysis import HeldOut
from bpd_prob.estimators.base import fitted
from bpd_prob.io.files import atomic_write
from bpd_prob.reporting import description, performance
from bpd_prob.reporting.evaluation import Evaluation
from bpd_prob.reporting.page import Block, Headline, render

# The share of ordinary inputs that may be flagged as far.
_FAR_BY_CHANCE = 0.02


def report(
    model: Any,
    X: Any,
    y: Any,
    path: str | PathLike[str] = "report.html",
    *,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    label_std: Any = None,
    title: str | None = None,
) -> Path:
    """Write a fitted model's report on labelled data to one HTML file, and return its path.

    Examples that are new to the model are its test set. Its own training examples are recognised,
    and then it is refitted in each of the `cv` folds as by `analysis.cross_predict`, which also
    explains `groups`, `sample_weight` and `label_std`. With `cv=None` they are scored as they are,
    and the report warns of that at its top.
    """
    names = ", ".join(fitted(model).labels.names)
    title = title or type(model).__name__ + f" for {names}" * bool(names)
    # Opened first, so that a path that cannot be written costs no refits.
    with atomic_write(path) as file:
        examples = model.examples(X, y, groups, sample_weight, label_std)
        found = Evaluation.of(model, examples, cv)
        file.write(render(title, found.account, found.in_sample, _parts(model, found)).encode())
    return Path(path)


def _parts(model: Any, evaluation: Evaluation) -> dict[str, list[Block]]:
    held, summary = evaluation.held, model.summary()
    inputs, caveat = (
        description.some_inputs(held.examples),
        " (on training data)" * evaluation.in_sample,
    )
    accuracy, calibration = performance.accuracy(model, held), performance.calibration(held)
    debiasing = performance.debiasing(model, held)
    verdicts = {
        "Error": accuracy.verdict,
        "Calibration": calibration.verdict,
        "Debiasing": debiasing.verdict if debiasing else "",
        "Unusual inputs": _far_inputs(held),
        "Inference": description.convergence(model, list(held.models)),
    }
    subject = "Without debiasing, the model" if debiasing else "The model"
    headline = f"{subject} {accuracy.clause}, and {calibration.clause}."
    effects = _if_possible(lambda: description.effects(model, inputs))
    parts: dict[str, list[Block]] = {
        f"In short{caveat}": [
            Headline(headline),
            {k: text for k, text in verdicts.items() if text},
        ],
        "Data": description.data(model, summary, held.examples),
        f"Accuracy{caveat}": accuracy.blocks,
        f"Calibration{caveat}": calibration.blocks,
        f"Debiasing: does this help me?{caveat}": debiasing.blocks if debiasing else [],
        "Where the uncertainty comes from": description.uncertainty(model, inputs, held),
        "What the model learned": [*effects, *description.findings(summary)],
        "What was held fixed": description.held_fixed(model, summary),
        "Diagnostics": description.diagnostics(summary),
        "Seed and versions": description.reproduction(model),
    }
    return {heading: blocks for heading, blocks in parts.items() if blocks}


def _far_inputs(held: HeldOut) -> str:
    far = held.dist().far
    if far is None or (count := np.sum(far())) <= max(1, _FAR_BY_CHANCE * len(held.y)):
        return ""
    return (
        f"{count:,} of the {len(held.y):,} {held.examples.noun}s lie far from those that the model "
        "was fitted to. The far column of to_frame() marks them."
    )


def _if_possible(part: Callable[[], list[Block]]) -> list[Block]:
    """A part, or the model's reason for not having it."""
    try:
        return part()
    except ValueError as refusal:
        return [f"Not measured: {refusal}."]
