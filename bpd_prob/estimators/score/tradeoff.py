"""What debiasing gains and costs, and `DebiasedRegressor`'s account of what it chose."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bpd_prob.estimators.score.stage import Stage

ADVICE = (
    "Choose target='train' if new labels will be distributed like the training labels and every "
    "row counts alike; choose 'balanced' if rare labels matter as much as common ones."
)


def tradeoff_table(
    y: np.ndarray, predictions: Mapping[str, np.ndarray], weights: np.ndarray, scale: float
) -> pd.DataFrame:
    """A row of errors for each set of standardised predictions, in the label's units."""
    errors = scale * (np.array(list(predictions.values())) - y)
    columns = {
        "MAE": np.abs(errors).mean(axis=1),
        "balanced MAE": np.abs(errors) @ weights,
        "mean bias": errors.mean(axis=1),
    }
    return pd.DataFrame(columns, index=list(predictions))


def describe_choice(stage: Stage, strength: float, n_scored: int) -> dict[str, str]:
    """Lines for the summary's section on the model."""
    lines = {"held-out R²": f"{stage.r_squared:.3f}, on {n_scored:,} rows"}
    if not stage.slope:
        return lines | {
            "no signal": "the features say little about the label: predictions are the target prior"
        }
    shares = {"reweighting": stage.blend, "correction": strength}
    chosen = " and ".join(f"{name} ({share:.0%})" for name, share in shares.items() if share)
    return lines | {
        "chosen": f"{chosen or 'no correction'}, by held-out balanced error",
        "interval width": "follows the score"
        + (" and a model of the errors" if stage.doubt else ""),
    }
