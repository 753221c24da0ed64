"""The parts of a report that describe the fitted model: its data, findings and reproduction."""

from typing import Any, cast

import numpy as np
import pandas as pd

from bpd_prob import analysis, plot
from bpd_prob.analysis.leave_one_out import learned_beforehand
from bpd_prob.archive import manifest
from bpd_prob.data import Bags
from bpd_prob.estimators.base import fitted
from bpd_prob.estimators.examples import Examples
from bpd_prob.plot.explanation import variance_by_size
from bpd_prob.reporting.page import Block, Picture, Titled
from bpd_prob.reporting.performance import drawn_labels
from bpd_prob.summary import Summary

_LIBRARIES = (*manifest.LIBRARIES, "pyro-ppl", "numpyro", "matplotlib")
# The summary's sections that are findings of the fit, and those that other parts show.
_LEARNED = ("Covariates", "Effects", "What the totals can tell")
_SHOWN_ELSEWHERE = ("Data", "Columns", "Parameters", "Inference", *_LEARNED)
_MOST_EXAMPLES = 500
_MOST_FEATURES, _MOST_FIGURES, _POINTS = 16, 6, 13


def some_inputs(examples: Examples) -> Any:
    """Enough inputs for a figure, chosen at random."""
    chosen = np.random.default_rng(0).permutation(len(examples.y))[:_MOST_EXAMPLES]
    return examples.inputs(np.sort(chosen))


def data(model: Any, summary: Summary, examples: Examples) -> list[Block]:
    given = {f"{examples.noun}s": f"{len(examples.y):,}"}
    if isinstance(examples.X, Bags):
        sizes = examples.X.sizes
        given["samples"] = f"{sizes.sum():,}"
        given["bag sizes"] = f"{sizes.min():,} to {sizes.max():,}, median {np.median(sizes):,g}"
    if examples.censored is not None:
        given["labels"] = f"{examples.censored.describe()}; below, a limit stands for its label"
    names, columns = drawn_labels(model), cast(Any, summary["Columns"])
    labels = pd.DataFrame(examples.y.reshape(len(examples.y), -1)[:, : len(names)], columns=names)
    return [
        Titled("Fitted on", summary["Data"]),
        Titled("Given to this report", given),
        labels.describe().T.drop(columns="count"),
        Titled("Columns", columns.set_index("column") if "column" in columns else columns),
    ]


def uncertainty(model: Any, X: Any, held: analysis.HeldOut) -> list[Block]:
    parts, sizes = analysis.decompose(model, X), X.sizes if isinstance(X, Bags) else None
    blocks: list[Block] = [*reversed(parts.notes)]
    is_vector = parts.columns.nlevels > 1
    columns = parts.columns.unique(level=1)[: len(drawn_labels(model))] if is_vector else [None]
    for column in columns:
        table = parts.xs(column, axis=1, level=1) if is_vector else parts
        name = column if isinstance(column, str) else drawn_labels(model)[column or 0]
        caption = f"The sources of the predictive variance of {name}."
        blocks.append(Picture.of(caption, plot.decomposition, table, sizes))
    if sizes is not None and np.ptp(X.effective_sizes) > 0:
        caption = "Near 1, a bag says little and its prediction is close to the typical label."
        bags = held.examples.inputs(np.sort(np.concatenate(held.tests)))
        spread = held.dist("train").std() / fitted(model).labels.scale
        blocks.append(Picture.of(caption, variance_by_size, bags, spread))
    return blocks


def findings(summary: Summary) -> list[Block]:
    sections = summary.sections.items()
    return [
        Titled(name, section) for name, section in sections if name in _LEARNED and len(section)
    ]


def effects(model: Any, X: Any) -> list[Block]:
    """The features that move predictions most, among the first few."""
    if model.schema_ is None:
        return ["The model's inputs have no columns to vary."]
    columns = model.schema_.columns
    table = analysis.sample_function(model, X, features=columns[:_MOST_FEATURES], points=_POINTS)
    keys = ["feature", *["label"] * ("label" in table)]
    curves = sorted(table.groupby(keys, sort=False), key=lambda curve: -np.ptp(curve[1]["mean"]))
    unit = "every sample of a bag" if isinstance(X, Bags) else "a row"
    among = f", among the first {_MOST_FEATURES} of {len(columns)}" * (
        len(columns) > _MOST_FEATURES
    )
    return [
        f"How the prediction moves when one feature of {unit} is set to a value, with a 90% "
        f"credible band. The largest effects come first{among}. They describe the model, and need "
        "not be causes.",
        *(
            Picture.of(
                f"The effect of {'feature ' * (not isinstance(key[0], str))}{key[0]}.",
                plot.sample_function,
                curve,
            )
            for key, curve in curves[:_MOST_FIGURES]
        ),
    ]


def held_fixed(model: Any, summary: Summary) -> list[Block]:
    sections = summary.sections.items()
    return [
        "The posterior is conditional on what was settled before "
        f"inference. Learned from the labels and then held fixed: {learned_beforehand(model)}. "
        "Also fixed are the columns' encoding, any kernel landmarks, and the choices below.",
        *(
            Titled(name, section)
            for name, section in sections
            if name not in _SHOWN_ELSEWHERE and len(section)
        ),
    ]


def diagnostics(summary: Summary) -> list[Block]:
    return [summary["Inference"], Titled("Parameters, with 90% intervals", summary["Parameters"])]


def convergence(model: Any, refits: list[Any]) -> str:
    """A verdict on the fit, and on any `refits` that cross-validation made."""
    found = model.posterior_.diagnostics
    verdict = f"The fit ({found.engine}) {'converged' if found.converged else 'did NOT converge'}."
    failed = sum(
        not refit.posterior_.diagnostics.converged for refit in refits if refit is not model
    )
    folds = [f"{failed} of the {len(refits)} cross-validation fits did not."] * bool(failed)
    return " ".join([verdict, *found.problems, *folds])


def reproduction(model: Any) -> list[Block]:
    versions = ", ".join(map(" ".join, sorted(manifest.versions(_LIBRARIES).items())))
    return [
        {
            "seed": str(model.fitted_.seed),
            "estimator": " ".join(repr(model).split()),
            "versions": versions,
        }
    ]
