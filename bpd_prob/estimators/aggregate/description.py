"""What the summary of an aggregate model says, and why it may be unable to tell groups apart."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bpd_models.programs.aggregate import OutcomeFamily
from bpd_prob.embedding.pipeline import EncodedSample
from bpd_prob.estimators.aggregate.design import PersonFeatures
from bpd_prob.estimators.aggregate.outcomes import OutcomeModel
from bpd_prob.summary import Section

# An effect is poorly determined when the posterior keeps this share of the prior's spread.
_POORLY_DETERMINED = 0.5
# Shares of a feature's variance: too little lies between areas, or other features explain most.
_LITTLE, _MOST = 0.02, 0.8
_MOST_SENTENCES = 8
_SCALES = {
    "normal": "standard deviations of the areas' mean outcomes",
    "binomial": "log odds",
    "poisson": "log rates",
    "multinomial": "log odds of each class against the larger classes",
}
_FALLACY = (
    "Totals cannot tell a group's own effect from that of the areas where it lives (the ecological "
    "fallacy). The intervals allow for area effects that follow an area's composition as far as "
    "context= says, by default moderately, and can miss if they follow it more closely."
)


@dataclass(frozen=True, eq=False)
class Variation:
    """For each linear feature, the share of its variance that lies `between` areas, and the share
    of that which is `explained` by the areas' means of the other columns."""

    between: np.ndarray
    explained: np.ndarray

    @classmethod
    def of(cls, people: PersonFeatures, sample: EncodedSample, means: np.ndarray) -> Self:
        sources = people.sources
        centred = means[:, : len(sources)] - means[:, : len(sources)].mean(axis=0)
        covariance = centred.T @ centred / len(centred)
        between, explained = np.diag(covariance), np.zeros(len(sources))
        for source in np.unique(sources[sources >= 0]):
            own, others = sources == source, sources != source
            cross = covariance[np.ix_(others, own)]
            slopes = np.linalg.lstsq(covariance[np.ix_(others, others)], cross, rcond=1e-10)[0]
            explained[own] = np.sum(slopes * cross, axis=0) / (between[own] + 1e-12)
        total = people.rotated(sample.x).var(axis=0)
        return cls(np.minimum(between / (total + 1e-12), 1.0), explained)


def describe(model: OutcomeModel, reason: str, variation: Variation) -> dict[str, Section]:
    """The summary's sections on the columns, the model and the features' effects."""
    family, design, encoder = model.family, model.design, model.design.people.encoder
    facts = {
        "family": f"{family.name}, {reason}",
        "label": f"the {'sum' if family.summed else 'mean'} of the outcomes of an area's people",
        "effects are in": _SCALES[family.name],
    }
    if family.name != "normal":
        facts["people"] = _sampling(family)
    if design.groups is not None:
        facts["higher level"] = f"{len(design.groups):,} groups, as a random effect"
    effects, kept = _effects(model)
    return {
        "Columns": encoder.schema.describe(),
        "Cells": list(encoder.schema.findings),
        "Model": facts,
        "Effects": effects,
        "What the totals can tell": [*_weaknesses(design.people, kept, variation), _FALLACY],
    }


def _sampling(family: OutcomeFamily) -> str:
    if family.counted:
        return "a complete count, since every label stands for a whole number of events"
    return "a sample, since the labels stand for no whole numbers of events among them"


def _effects(model: OutcomeModel) -> tuple[pd.DataFrame, np.ndarray]:
    """Each linear feature's effect, and the share of its prior spread that the posterior keeps.

    A level is measured against the mean of its column's levels.
    """
    people, order = model.design.people, model.family.order
    sources = people.sources
    together = (sources[:, None] == sources) & people.is_level[:, None] & people.is_level
    contrasts = np.eye(len(sources)) - together / np.maximum(together.sum(axis=0), 1)
    effects = model.draws["weights"][..., : len(sources)] @ contrasts
    prior = np.sqrt(np.mean(model.draws["weight_scale"][..., :1] ** 2, axis=0) * np.diag(contrasts))
    lower, upper = np.quantile(effects, [0.05, 0.95], axis=0)
    columns = {"mean": effects.mean(axis=0), "5%": lower, "95%": upper}
    index = pd.Index(people.names)
    if len(order) > 1:
        outputs = [model.names[d] if model.names else d for d in order[: len(lower)]]
        index = pd.MultiIndex.from_product([outputs, index])
    table = pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)
    return table, np.max(effects.std(axis=0) / (prior + 1e-12), axis=0)


def _weaknesses(people: PersonFeatures, kept: np.ndarray, variation: Variation) -> list[str]:
    """A sentence for each of the columns whose effect is least well determined."""
    facts = {"kept": kept, "between": variation.between, "explained": variation.explained}
    columns = pd.DataFrame(facts).groupby(people.sources).median().drop(-1, errors="ignore")
    weak = columns[(columns["kept"] > _POORLY_DETERMINED) | (columns["between"] < _LITTLE / 4)]
    sentences = []
    for source, row in weak.nlargest(_MOST_SENTENCES, "kept").iterrows():
        if row["between"] < _LITTLE:
            why = f"areas hardly differ in it ({row['between']:.1%} of its variance)"
        elif row["explained"] > _MOST:
            why = f"across areas it moves with other columns (R² {row['explained']:.2f})"
        else:
            why = "there are too few areas, or they differ too much for other reasons"
        name = people.encoder.schema.columns[source]
        sentences.append(
            f"The totals say little about {name!r}, because {why}. Intervals for its groups are "
            "wide, and rest largely on the prior."
        )
    return sentences
