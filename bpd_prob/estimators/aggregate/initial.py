"""The priors and the closed-form normal fit with which every aggregate model begins."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bpd_models.programs.aggregate import AggregatePriors, OutcomeFamily
from bpd_models.programs.aggregate_normal import NormalRegression, variance_loadings
from bpd_prob.data import Bags
from bpd_prob.embedding.pipeline import Covariates, EncodedSample
from bpd_prob.estimators.aggregate.design import (
    AreaDesign,
    AreaEffects,
    Context,
    PersonFeatures,
    Rows,
    cell_means,
    count_columns,
    group_levels,
)
from bpd_prob.estimators.aggregate.families import remainders

# Each scale's median, on the link's scale or in standard deviations of the areas' labels, and the
# standard deviation of its logarithm. That of the features' weights is narrow, because few weights
# say little about their scale, and a scale near zero would narrow every contrast.
_FEATURES, _CURVES, _BENDS = (1.0, 0.5), (0.25, 1.0), (0.15, 1.0)
_COVARIATE, _AREA_EFFECT = (0.3, 1.0), (0.4, 1.0)
_NOISE_SPREAD, _TOTAL_SPREAD = 1.5, 1.2
# The part of the area effect that follows the area's composition, over the part that does not. A
# group's own effect follows the group's share by this fraction of that.
CONTEXT, _OWN_CONTEXT = 0.5, 0.3
_INTERCEPT_STD, _MOST_WEIGHT = 2.5, 20.0


class Start(NamedTuple):
    """A design without cells, its priors, and each output's regression on the link's scale.

    `means` [n, F] are the areas' mean features, and `sample` is a subsample of the people.
    """

    design: AreaDesign
    priors: AggregatePriors
    regressions: list[NormalRegression]
    means: np.ndarray
    sample: EncodedSample


def start(
    family: OutcomeFamily,
    bags: Bags,
    outcomes: np.ndarray,
    known: Rows,
    groups: Any,
    seed: int,
    strength: float = CONTEXT,
) -> Start:
    """`known` holds the rows of `count_rows`, and the areas' "weight" if they have one.

    `strength` is the `context=` of `AggregateRegressor`.
    """
    sample = EncodedSample.draw(bags, seed)
    people = PersonFeatures.fit(sample, seed)
    effects = AreaEffects.fit(people, people.rotated(sample.x))
    shares, features = cell_means(people, None, bags)
    levels = None if groups is None else group_levels(groups, bags)
    context = Context.fit(effects.of(features[:, 0]))
    design = AreaDesign(people, effects, context, Covariates.fit(bags, False), levels)
    rows = design.cell_rows(shares, features, design.area_rows(bags, shares, features, groups))
    scores, noise = _on_link_scale(family, outcomes, known)
    priors = _priors(family, design, bags, features[:, 0], scores.mean(axis=0), max(strength, 1e-4))
    data: dict[str, Any] = rows | known | noise
    shares = np.median(variance_loadings(data, priors), axis=0) * np.exp(2 * priors.log_medians)
    shares = np.where(np.arange(len(shares)) < priors.n_blocks, 0.0, shares + 1e-12)
    data["priors"] = priors = replace(priors, shares=shares / shares.sum())
    regressions = [NormalRegression.of(data, scores, k) for k in range(scores.shape[1])]
    return Start(design, priors, regressions, features[:, 0], sample)


def label_variances(
    family: OutcomeFamily, label_std: np.ndarray, outcomes: np.ndarray, unit: np.ndarray
) -> np.ndarray:
    """Known errors [n] or [n, D] of the labels, as variances [n, K] of the modelled outcomes."""
    std = np.reshape(label_std, (len(unit), -1)) * np.ones(len(family.order))
    std = std[:, family.order[: outcomes.shape[1]]] / unit[:, None] / family.spread
    return (std / np.maximum(remainders(outcomes), 0.01) if family.is_share else std) ** 2


def coordinates(design: AreaDesign) -> dict[str, list[str]]:
    """The names along the parameters' axes."""
    people, blocks = design.people, design.area_blocks
    curves = [f"curve {j}" for j in range(len(people) - len(people.names))]
    features = np.abs(design.effects.matrix[:, design.context.effects]).argmax(axis=0)
    contexts = [
        f"{shape} {j} in {people.names[feature]}"
        for shape in ("line", "bend")
        for j, feature in enumerate(features)
    ]
    contexts = [f"{whose} context: {name}" for whose in ("group", "area") for name in contexts]
    covariates = [name for _, names in blocks for name in names]
    return {
        "feature": [*people.names, *curves, *contexts, *covariates],
        "block": ["features", "curves", "bends", *(name for name, _ in blocks)],
        "effect": list(design.effects.names),
    }


def _on_link_scale(
    family: OutcomeFamily, outcomes: np.ndarray, known: Rows
) -> tuple[np.ndarray, Rows]:
    """The areas' labels as scores, and the rows that give the scores' noise."""
    if family.name == "normal":
        return (outcomes - family.centre) / family.spread, {}
    # Half an event keeps a rate off the link's limits, if the trials are not too many.
    trials = known["trials"][:, None] / (1 if family.counted else 1000)
    if family.is_share:
        left = remainders(outcomes)
        trials = trials * left + 1
        rates = (np.minimum(outcomes / left, 1) * (trials - 1) + 0.5) / trials
    else:
        rates = outcomes + 0.5 / trials
    slope = family.variance(rates)
    variance = known["label_variance"] / slope**2 + family.counted / (trials * slope)
    sizes = known["sizes"] * np.mean(family.variance(family.centre))
    scores = special.logit(rates) if family.is_share else np.log(rates)
    return scores, {"label_variance": variance, "sizes": sizes}


def _priors(
    family: OutcomeFamily,
    design: AreaDesign,
    bags: Bags,
    means: np.ndarray,
    intercepts: np.ndarray,
    strength: float,
) -> AggregatePriors:
    people, effects, blocks = design.people, design.effects, design.area_blocks
    n_linear, n_blocks, n_areas = len(people.names), 3 + len(blocks), len(effects.names)
    root = np.sqrt(count_columns(people.sources))
    size = 1.0
    if family.name == "normal":
        # Weights of this size would explain the labels' variance.
        between = np.sqrt(means[:, :n_linear].var(axis=0).sum())
        size = root / max(between, root / _MOST_WEIGHT)
    unweighted = np.allclose(bags.effective_sizes, bags.total_weights)
    scales = [_FEATURES, _CURVES, _BENDS, *[_COVARIATE] * len(blocks), *[_AREA_EFFECT] * n_areas]
    medians, spreads = np.transpose([*scales, (_noise_median(family, bags), _NOISE_SPREAD)])
    medians[:2] *= size / root, size

    effect_scales = np.where(effects.scales < 0, 0, n_blocks + effects.scales)
    own = np.tile(effect_scales[design.context.effects], 2)
    contexts = len(design.context.effects)
    runs = [
        (np.zeros(n_linear), 1.0),
        (np.ones(len(people) - n_linear), 1.0),
        (own, _OWN_CONTEXT * strength),
        (np.full(contexts, n_blocks), strength / np.sqrt(max(contexts, 1))),
        # Were bends tied to the area effect, their absence would shrink it and the lines.
        (np.full(contexts, 2), 1 / np.sqrt(max(contexts, 1))),
        *((np.full(len(names), 3 + at), 1.0) for at, (_, names) in enumerate(blocks)),
    ]
    multipliers = np.concatenate([np.full(len(scales), factor) for scales, factor in runs])
    return AggregatePriors(
        intercept_mean=intercepts,
        intercept_std=np.asarray(_INTERCEPT_STD),
        log_medians=np.log(medians),
        spreads=spreads.copy(),
        total_spread=np.asarray(_TOTAL_SPREAD),
        shares=np.zeros(len(spreads)),
        multipliers=multipliers,
        weight_scales=np.concatenate([scales for scales, _ in runs]).astype(np.int64),
        effect_scales=np.r_[effect_scales, np.arange(3, n_blocks)],
        centring=np.ones((len(intercepts), len(multipliers))),
        n_blocks=n_blocks,
        # A complete count of yes/no outcomes has the binomial's noise and no other.
        has_noise=not (family.is_share and family.counted and unweighted),
    )


def _noise_median(family: OutcomeFamily, bags: Bags) -> float:
    """Of the noise of one person, over the family's own standard deviation."""
    if family.name == "normal":
        return min(0.5 * np.sqrt(np.median(bags.effective_sizes)), 3.0)
    if family.counted:
        return 0.2
    return 0.5 if family.is_share else float(np.sqrt(family.centre[0]))
