"""The order of a report's parts."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from bpd_prob.io.atomic import atomic_write
from bpd_prob.reporting import insight, performance, provenance
from bpd_prob.reporting.page import Block, render
from bpd_prob.reporting.trial import Trial


def report(
    model: Any,
    X: Any,
    y: Any,
    path: str | PathLike[str] = "report.html",
    *,
    cv: Any = 5,
    groups: Any = None,
    title: str | None = None,
) -> Path:
    """Write a fitted model's report on labelled data to one HTML file, and return its path.

    Examples that are new to the model are its test set. Its own training examples are recognised,
    and then it is refitted in each of the `cv` folds, which keep equal `groups` together. With
    `cv=None` they are scored as they are, and the report warns of that at its top.
    """
    # Opened first, so that a path that cannot be written costs no refits.
    with atomic_write(path) as file:
        trial = Trial.of(model, X, y, cv, groups)
        names = ", ".join(model.labels_.names)
        title = title or type(model).__name__ + f" for {names}" * bool(names)
        file.write(render(title, trial.account, trial.in_sample, _parts(model, trial)).encode())
    return Path(path)


def _parts(model: Any, trial: Trial) -> dict[str, list[Block]]:
    held, summary = trial.held, model.summary()
    inputs, flattered = insight.some_inputs(held.examples), " (on training data)" * trial.in_sample
    accuracy = performance.accuracy(model, held)
    calibrated, calibration = performance.calibration(held)
    try:
        helps, debiasing = performance.debiasing(model, held)
    except ValueError as refusal:
        helps = f"Not measured: {refusal}."
        debiasing = [helps]
    errors = f"RMSE {held.value('rmse'):.4g}, MAE {held.value('mae'):.4g}"
    verdicts = {
        "Error": f"{errors}, balanced MAE {held.value('balanced_mae'):.4g}.",
        "Calibration": calibrated,
        "Debiasing": helps,
        "Inference": provenance.convergence(model, list(held.models)),
    }
    return {
        f"In short{flattered}": [verdicts],
        "Data": provenance.data(model, summary, held.examples),
        f"Accuracy{flattered}": accuracy,
        f"Calibration{flattered}": calibration,
        f"Debiasing: does this help me?{flattered}": debiasing,
        "Where the uncertainty comes from": insight.uncertainty(model, inputs),
        "What the model learned": _if_possible(lambda: insight.effects(model, inputs)),
        "What was held fixed": provenance.held_fixed(model, summary),
        "Diagnostics": provenance.diagnostics(summary),
        "Seed and versions": provenance.reproduction(model),
    }


def _if_possible(part: Callable[[], list[Block]]) -> list[Block]:
    """A part, or the model's reason for not having it, as with some vector labels."""
    try:
        return part()
    except ValueError as refusal:
        return [f"Not measured: {refusal}."]
