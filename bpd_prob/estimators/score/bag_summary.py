"""`BagRegressor`'s sections of a summary."""

from collections.abc import Sequence

import pandas as pd

from bpd_models.programs.score import PRIORS
from bpd_prob.embedding.pipeline import LOG_SIZE
from bpd_prob.estimators.score.bag_head import Head
from bpd_prob.estimators.score.evidence import has_signal
from bpd_prob.summary import Section


def describe_heads(
    heads: Sequence[Head], covariates: list[str], model: dict[str, str]
) -> dict[str, Section]:
    """`model` holds the lines that all labels share."""
    sections: dict[str, Section] = {}
    for number, head in enumerate(heads):
        label = f" for {', '.join(head.labels.names)} (_{number})" if len(heads) > 1 else ""
        sections[f"Model{label}"] = model | _findings(head, covariates)
        ranking = pd.DataFrame(head.stage.ranking, index=["held-out R²", "weight"]).T
        sections[f"Embeddings{label}"] = ranking.round(3)
        effects = {"moves predictions by": head.covariate_effects}
        sections[f"Covariates{label}"] = pd.DataFrame(effects, index=covariates)
    sections["Priors"] = {"units": "standard deviations of the label", **PRIORS}
    return sections


def _findings(head: Head, covariates: list[str]) -> dict[str, str]:
    weights = {name: weight for name, (_, weight) in head.stage.ranking.items() if weight}
    chosen = sorted(weights, key=lambda name: -weights[name])
    lines = {
        "chosen": ", ".join(f"{name} ({weights[name]:.2f})" for name in chosen) or "none",
        "held-out R²": f"{head.r_squared:.3f}, before the evidence is fitted",
        "bag size": "sets the noise only",
    }
    if LOG_SIZE in covariates:
        lines["bag size"] = (
            f"sets the noise, and as a covariate moves predictions by "
            f"{head.covariate_effects[-1]:.3g} (root mean square); pass use_bag_size=False if new "
            "bags are sampled differently"
        )
    if not has_signal(head.r_squared, head.labels.count):
        lines["no signal"] = "the bags say little about the label: predictions are the target prior"
    return lines
