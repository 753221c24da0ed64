"""Where each prediction's variance comes from."""

from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.analysis.findings import Findings
from bpd_prob.estimators.base import BagModel, fitted
from bpd_prob.estimators.embedding_model import EmbeddingModel

# Removing a smaller share of the variance narrows the intervals by under 5%.
_WORTHWHILE = 0.1


def decompose(model: Any, X: Any) -> Findings:
    """Split each predictive variance by the law of total variance, in the label's units squared.

    With θ the parameters and μ the embedding that an endless bag would have,

        Var y  =  E Var[y | μ, θ]  +  Var E[y | θ]  +  E Var_μ E[y | μ, θ]
        total  =  label_noise      +  weights       +  bag_sampling

    Bags are decomposed under the training prior. A table's rows have no `bag_sampling`, and are
    decomposed under the model's own target. Vector labels get columns (part, label).

    >>> import bpd_prob as bp
    >>> X, y = bp.datasets.make_gamma_bags(100, sizes=5, random_state=0)
    >>> decompose(bp.BLR(n_landmarks=5, random_state=0).fit(X, y), X).columns.tolist()
    ['label_noise', 'weights', 'bag_sampling', 'total']
    """
    fit = fitted(model)
    table = fit.variance_parts(*model.inputs(X), model.target, model.device)
    parts = {name: table[name] for name in table.columns.unique(level=0)}
    total: Any = sum(parts.values())
    # Each label's variance is in its own units, so shares are taken label by label.
    shares = {name: float(np.mean(part.mean() / total.mean())) for name, part in parts.items()}
    remedies, notes = _remedies(model)
    verdict, table = _advice(shares, remedies), pd.concat(parts | {"total": total}, axis=1)
    return Findings.of(table, [*notes, verdict], shares=shares, verdict=verdict)


def _remedies(model: Any) -> tuple[dict[str, str], list[str]]:
    """What would shrink each part that the model can see, and notes on what it cannot."""
    bags, linear = isinstance(model, BagModel), isinstance(model, EmbeddingModel)
    remedies, notes = {}, []
    if model.fitted_.n_draws > 1:
        remedies["weights"] = "more bags" if bags else "more rows"
    else:
        notes.append("A point estimate cannot say what more data would do: use refit('laplace').")
    if bags and not model.fitted_.models_bag_sampling:
        notes.append(
            "This model takes embeddings as exact, so it counts bag sampling as label noise and "
            "cannot say what bigger bags would do: use BDR or BagRegressor."
        )
    elif bags:
        remedies["bag_sampling"] = "bigger bags"
    if linear and model.bounds is not None:
        notes.append("The variances are those before the cut to bounds.")
    if model.fitted_.has_first_stage:
        notes.append("The first stage's errors count as label noise, but more data lessen them.")
    return remedies, notes


def _advice(shares: dict[str, float], remedies: dict[str, str]) -> str:
    split = ", ".join(f"{share:.0%} {name.replace('_', ' ')}" for name, share in shares.items())
    effects = [
        f"{remedies[name]} would change little"
        if shares[name] < _WORTHWHILE
        else f"{remedies[name]} could cut the predictive sd by up to "
        f"{1 - np.sqrt(max(1 - shares[name], 0)):.0%}"
        for name in sorted(remedies, key=shares.__getitem__, reverse=True)
    ]
    return f"The variance is {split}." + f" By this model, {', and '.join(effects)}." * bool(
        effects
    )
