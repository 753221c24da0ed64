"""The parts of a report that compare predictions with labels."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_prob import plot
from bpd_prob.analysis import Findings, HeldOut
from bpd_prob.reporting.page import Block, Picture, Titled

_METRICS = {
    "nll": "negative log likelihood",
    "crps": "CRPS",
    "coverage": "coverage of the 90% interval",
    "rmse": "RMSE",
    "mae": "MAE",
    "balanced_mae": "balanced MAE",
    "balanced_rmse": "balanced RMSE",
}
_MOST_LABELS = 6


def label_names(model: Any) -> list[str]:
    """Of the label dimensions that get a figure each."""
    labels = model.labels_
    numbered = (
        [f"y{d}" for d in range(np.size(labels.shift))] if np.ndim(labels.shift) else ["label"]
    )
    return list(labels.names or numbered)[:_MOST_LABELS]


def accuracy(model: Any, held: HeldOut) -> list[Block]:
    scores, dist, y = held.metrics(), held.dist(), _named_labels(model, held)
    table = pd.DataFrame(
        {"value ± standard error": _with_errors(scores["value"], scores["std_error"])}
    )
    caption = "Predictive means against the true {}. Perfect predictions lie on the dashed line."
    return [
        table.rename(_METRICS),
        "Lower is better, except for coverage. Balanced errors give each of 20 equal label bins "
        "the same weight, so rare labels count as much as common ones. The first three scores are "
        "under the training prior; the errors are under the model's own target.",
        *(
            Picture.of(caption.format(name), plot.predicted_against_true, y, dist, dimension=d)
            for d, name in enumerate(label_names(model))
        ),
    ]


def calibration(held: HeldOut) -> tuple[str, list[Block]]:
    """The verdict, and the evidence for it."""
    kinds = ["prediction", *["size"] * (held.sizes is not None), "label"]
    tables = [held.calibration(by) for by in kinds]
    blocks: list[Block] = [
        "Intervals are judged under the training prior, which these labels are taken to follow. "
        "The PIT is the predicted probability of a label below the true one: it is uniform, with "
        "mean 0.5, if the model is calibrated, and the p-value tests that. Errors and p-values "
        "here assume independent examples, and are too small if neighbours are alike.",
        Picture.of(
            "Below the band, intervals are too narrow; above it, too wide.",
            plot.calibration,
            held.y,
            held.dist("train"),
        ),
        Picture.of(
            f"Coverage by {tables[-2].index.name}, and where chance alone would put it.",
            plot.coverage,
            tables[-2],
        ),
    ]
    for table in tables:
        blocks += [Titled(f"By {table.index.name}", _calibration_table(table)), *table.notes]
    return tables[0].attrs["verdict"], blocks


def debiasing(model: Any, held: HeldOut) -> tuple[str, list[Block]]:
    """The verdict, and the evidence for it."""
    found = held.debiasing()
    titles = {"train": "target: train", "balanced": "target: balanced", "change": "change"}
    table = pd.DataFrame(
        {title: _with_errors(found[name], found[f"{name}_se"]) for name, title in titles.items()}
    )
    points = {f"predicted under {target}": held.point(target) for target in ("train", "balanced")}
    train, balanced = points.values()
    y = _named_labels(model, held)
    blocks: list[Block] = [
        found.attrs["verdict"],
        table.rename(_METRICS),
        "The same fit predicts under either target. A negative change is a gain, and its standard "
        "error is that of the paired difference.",
        Picture.of("Both errors under both targets, ± 1 standard error.", plot.debiasing, found),
        Picture.of(
            "Where the balanced target gains on the training prior, ± 1 standard error.",
            plot.gain_by_label,
            y,
            balanced,
            train,
            _training_labels(model, held),
        ),
    ]
    if held.y.ndim == 1:
        blocks.append(
            Picture.of(
                "The training labels, the predictions, and the target that the model has.",
                plot.marginals,
                pd.Series(_training_labels(model, held), name=y.name),
                points,
                model.target,
                bounds=model.bounds,
                label_scale=model.label_scale,
            )
        )
    return found.attrs["verdict"], blocks


def _named_labels(model: Any, held: HeldOut) -> Any:
    return held.y if held.y.ndim > 1 else pd.Series(held.y, held.index, name=label_names(model)[0])


def _training_labels(model: Any, held: HeldOut) -> np.ndarray:
    """The training labels or, if the model was saved without them, labels distributed alike."""
    fit = held.models[0].fitted_ if model.fitted_.training is None else model.fitted_
    if fit.training is not None:
        return fit.training_labels("the report")
    return fit.target.train.sample(fit.labels.count, 0) if fit.target.train else held.y


def _with_errors(values: pd.Series, errors: pd.Series) -> pd.Series:
    return values.combine(errors, "{:.4g} ± {:.2g}".format)


def _calibration_table(table: Findings) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "count": table["rows"].map("{:,}".format),
            "coverage": table["coverage"].combine(table["coverage_se"], "{:.1%} ± {:.1%}".format),
            "mean PIT": table["pit_mean"].map("{:.2f}".format),
            "p-value": table["p_value"].map(lambda p: f"{p:.3f}" if p >= 0.001 else "< 0.001"),
        }
    )
