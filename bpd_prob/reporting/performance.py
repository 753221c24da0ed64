"""The parts of a report that compare predictions with labels, each with its verdict."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bpd_models.priors import Uniform
from bpd_prob import plot
from bpd_prob.analysis import Findings, HeldOut
from bpd_prob.estimators.arviz import label_names
from bpd_prob.estimators.base import fitted
from bpd_prob.plot.checks import coverage_curves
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
_MOST_LABELS, _DRAWN_LABELS, _LEVEL = 6, 5000, 0.9


@dataclass(frozen=True)
class Assessment:
    """A `verdict` in a sentence or two, its evidence, and a `clause` for the report's headline."""

    verdict: str
    blocks: list[Block]
    clause: str = ""


def drawn_labels(model: Any) -> list[str]:
    """The names of the label dimensions that get a figure each."""
    return label_names(fitted(model))[:_MOST_LABELS]


def accuracy(model: Any, held: HeldOut) -> Assessment:
    scores = held.metrics()
    table = pd.DataFrame(
        {"value ± standard error": _with_errors(scores["value"], scores["std_error"])}
    )
    if held.is_censored:
        return _likelihood(model, held, table.rename(_METRICS))
    dist, y = held.dist(), _named_labels(model, held)
    caption = "Predictions against the true {}. Perfect predictions lie on the dashed line."
    blocks: list[Block] = [
        table.rename(_METRICS),
        "Lower is better, except for coverage. Balanced errors give each of 20 equal label bins "
        "the same weight, so rare labels count as much as common ones. The first three scores are "
        "under the training prior; the errors and figures are under the model's own target.",
        *held.label_notes(),
        *(
            Picture.of(caption.format(name), plot.predicted_against_true, y, dist, dimension=d)
            for d, name in enumerate(drawn_labels(model))
        ),
    ]
    verdict = (
        "Predictions miss by {mae:.3g} on average, or by {balanced_mae:.3g} if rare labels count "
        "as much as common ones. The RMSE is {rmse:.3g}."
    ).format(**scores["value"])
    return Assessment(verdict, blocks, _skill(held))


def _likelihood(model: Any, held: HeldOut, table: pd.DataFrame) -> Assessment:
    """The accuracy on censored labels, which have no errors."""
    dist, caption = held.dist("train"), "The share of rows whose {} exceeds each value."
    figures = (
        Picture.of(caption.format(name), plot.survival, dist, held.y, dimension=d)
        for d, name in enumerate(drawn_labels(model))
    )
    blocks: list[Block] = [table, "All is under the training prior.", *held.label_notes(), *figures]
    verdict = f"The negative log likelihood is {held.value('nll'):.3g}."
    if (gain := held.gain_over_prior()) is None:
        return Assessment(verdict, blocks, "is judged by its likelihood alone")
    clause = "is not clearly better than"
    if abs(gain.value) > 2 * gain.std_error:
        clause = "predicts better than" if gain.value > 0 else "is worse than"
    verdict += f" The inputs gain {gain.value:.3g} ± {gain.std_error:.2g} over the label prior."
    return Assessment(verdict, blocks, f"{clause} the label prior alone")


def _skill(held: HeldOut) -> str:
    """How the predictive means compare with the mean of the labels, which needs no model."""
    mean = np.average(held.y, axis=0, weights=held.weights)
    constant = np.broadcast_to(mean, held.y.shape)
    change = held.error("rmse", held.dist("train").mean(), constant)
    if abs(change.value) <= 2 * change.std_error:
        return "is not clearly better than always predicting the mean label"
    if change.value > 0:
        return "is worse than always predicting the mean label"
    gain = -change.value / held.error("rmse", constant).value
    return f"has {gain:.0%} less error than always predicting the mean label"


def calibration(held: HeldOut) -> Assessment:
    kinds = ["prediction", *["size"] * (held.sizes is not None)]
    by_label = ["label"] * (not held.is_censored)
    tables, sample = [held.calibration(by, level=_LEVEL) for by in kinds + by_label], held.pit()
    last = tables[len(kinds) - 1]
    blocks: list[Block] = [
        "Intervals are judged under the training prior, which these labels are taken to follow. "
        "The PIT is the predicted probability of a label below the true one: it is uniform, with "
        "mean 0.5, if the model is calibrated, and the p-value tests that. Errors and p-values "
        "allow for groups, repeated examples and dependent neighbours.",
        Picture.of(
            "Below the band, intervals are too narrow; above it, too wide.",
            coverage_curves,
            {"the model": sample},
        ),
        Picture.of(
            f"Coverage by {last.index.name}, and where chance alone would put it.",
            plot.coverage,
            last,
        ),
    ]
    for table in tables:
        blocks += [Titled(f"By {table.index.name}", _calibration_table(table)), *table.notes[:-1]]
    faults = _main_faults(tables[: len(kinds)])
    if faults:
        fault, where = next(iter(faults.items()))
        clause = f"its {fault}" + f" for some {held.examples.noun}s" * bool(where)
    elif sample.is_small:
        clause = "its intervals show no fault on these few examples"
    else:
        clause = "its intervals hold"
    verdict = sample.verdict(faults, _LEVEL)
    return Assessment(verdict, [verdict, *blocks], clause)


def _main_faults(tables: list[Findings]) -> dict[str, str]:
    """At most two, those of the intervals first. A bag size is the plainest place to name."""
    faults: dict[str, str] = {}
    for table in tables:
        faults |= {k: where for k, where in table.attrs["faults"].items() if faults.get(k) != ""}
    ranked = sorted(faults, key=lambda fault: ("narrow" not in fault, "intervals" not in fault))
    return {fault: faults[fault] for fault in ranked[:2]}


def debiasing(model: Any, held: HeldOut) -> Assessment | None:
    """None for a model that predicts under the training prior, and for censored labels."""
    if fitted(model).target.is_train(model.target) or held.is_censored:
        return None
    found = held.debiasing()
    titles = {"train": "target: train", "balanced": "target: balanced", "change": "change"}
    table = pd.DataFrame(
        {title: _with_errors(found[name], found[f"{name}_se"]) for name, title in titles.items()}
    )
    points = {f"predicted under {target}": held.point(target) for target in ("train", "balanced")}
    train, balanced = points.values()
    y, y_train = _named_labels(model, held), _training_labels(model, held)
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
            y_train,
        ),
    ]
    if held.y.ndim == 1:
        blocks.append(
            Picture.of(
                "The training labels, the predictions, and the target that the model has.",
                plot.marginals,
                pd.Series(y_train, name=y.name),
                points,
                _drawn_target(model),
            )
        )
    return Assessment(found.attrs["verdict"], blocks)


def _named_labels(model: Any, held: HeldOut) -> Any:
    return held.y if held.y.ndim > 1 else pd.Series(held.y, held.index, name=drawn_labels(model)[0])


def _training_labels(model: Any, held: HeldOut) -> np.ndarray:
    """Labels that are distributed like the training labels, with or without the training data."""
    fit = fitted(model)
    if fit.target.train is None:
        return held.y
    if fit.target.train.dim > 1:
        return fit.target.train.sample(_DRAWN_LABELS, 0)
    levels = (np.arange(_DRAWN_LABELS) + 0.5) / _DRAWN_LABELS
    return np.clip(fit.target.train.quantile(levels), fit.labels.low, fit.labels.high)


def _drawn_target(model: Any) -> Any:
    """The model's target. One that is flat without end is drawn over the labels' range."""
    fit = fitted(model)
    prior, ends = fit.target.resolve(model.target), np.array([fit.labels.low, fit.labels.high])
    return Uniform(*ends) if prior is None or prior.std > 1e3 * np.ptp(ends) else prior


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
