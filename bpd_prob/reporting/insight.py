"""The parts of a report that look inside the fitted model."""

from typing import Any

import numpy as np

from bpd_prob import analysis, plot
from bpd_prob.data import Bags
from bpd_prob.estimators.base import Examples
from bpd_prob.reporting.page import Block, Picture
from bpd_prob.reporting.performance import label_names

_MOST_EXAMPLES = 500
_MOST_FEATURES, _MOST_FIGURES, _POINTS = 16, 6, 13


def some_inputs(examples: Examples) -> Any:
    """Enough inputs for a figure, chosen at random."""
    chosen = np.random.default_rng(0).permutation(len(examples.y))[:_MOST_EXAMPLES]
    return examples.inputs(np.sort(chosen))


def uncertainty(model: Any, X: Any) -> list[Block]:
    blocks: list[Block] = []
    sizes = X.sizes if isinstance(X, Bags) else None
    # The split of a first stage's variance is drawn for scalar labels only.
    if not (model.fitted_.has_first_stage and np.ndim(model.labels_.scale)):
        parts = analysis.decompose(model, X)
        blocks += reversed(parts.notes)
        for d, name in enumerate(label_names(model)):
            table = (
                parts.xs(parts.columns[d][1], axis=1, level=1)
                if parts.columns.nlevels > 1
                else parts
            )
            caption = f"The sources of the predictive variance of {name}."
            blocks.append(Picture.of(caption, plot.decomposition, table, sizes))
    if sizes is not None:
        caption = "Near 1, a bag says little and its prediction is close to the typical label."
        blocks.append(Picture.of(caption, plot.shrinkage, model, X))
    return blocks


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
        "not be causes. The bands leave out the uncertainty of whatever was held fixed.",
        *(
            Picture.of(f"The effect of {key[0]}.", plot.sample_function, curve)
            for key, curve in curves[:_MOST_FIGURES]
        ),
    ]
