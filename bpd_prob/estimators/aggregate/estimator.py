"""The estimator for labels that are the mean or the sum of unseen individual outcomes."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from bpd_models.labels import LabelSummary
from bpd_models.predictive import Predictive
from bpd_models.programs.aggregate import OutcomeFamily
from bpd_models.targets import Target
from bpd_prob.data import Bags
from bpd_prob.estimators.aggregate.description import Variation
from bpd_prob.estimators.aggregate.design import AreaDesign, PersonCells, cell_means
from bpd_prob.estimators.aggregate.families import (
    choose_family,
    count_rows,
    fit_family,
    mean_outcomes,
)
from bpd_prob.estimators.aggregate.fitted import FittedAggregate
from bpd_prob.estimators.aggregate.initial import (
    CONTEXT,
    Start,
    coordinates,
    label_variances,
    start,
)
from bpd_prob.estimators.aggregate.subgroups import Subgroups
from bpd_prob.estimators.base import BagModel, Examples, fitted
from bpd_prob.estimators.training_range import BagRange


class AggregateRegressor(BagModel):
    """Ecological inference: the outcomes of groups and individuals, from their areas' totals.

    Each person's outcome follows from their features, an effect of their area, and an effect of
    their group in that area. An area's label is the mean or the sum of its people's outcomes.

    In `fit`, `groups=` names a higher level, such as each area's state, as a random effect.

    Parameters
    ----------
    family : "normal", "binomial", "poisson", "multinomial", or "auto" to choose from the labels.
    aggregate : "mean" if a label is a rate or an average, and "sum" if it is a count or a total.
    context : how strongly area effects may follow an area's composition, relative to their other
        variation. 0 is the classical assumption that they do not, and gives narrower intervals.
    point : "mean" or "median", for `predict`.
    inference : "laplace", "map", "svi", "nuts" or a configured engine.

    Examples
    --------
    >>> import bpd_prob as bp
    >>> X, y = bp.datasets.make_vote_shares(60, sizes=100, random_state=0)
    >>> model = bp.AggregateRegressor(random_state=0).fit(X, y["left"])
    >>> model.family_
    'binomial'
    >>> model.predict_subgroups(X, by="sex", y=y["left"]).pooled("sex").mean().idxmax()
    'female'
    """

    fitted_: FittedAggregate
    target, bounds, label_scale = "train", None, "linear"
    _embeds_on_device = False

    def __init__(
        self,
        family: str = "auto",
        *,
        aggregate: str = "mean",
        context: float = CONTEXT,
        point: str = "mean",
        inference: Any = "laplace",
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.family = family
        self.aggregate = aggregate
        self.context = context
        self.point = point
        self.inference = inference
        self.random_state = random_state
        self.device = device

    @property
    def family_(self) -> str:
        """The family that was fitted."""
        return self.fitted_.family.name

    def predict_dist(self, X: Any, target: Any = None, *, groups: Any = None) -> Predictive:
        """Each area's label. Without its `groups`, the higher level's effect counts as unknown."""
        model, bags = self._ask(X)
        target = self.target if target is None else target
        return model.predict(bags, bags.ids, target, self.device, groups)

    def predict_subgroups(self, X: Any, by: Any, y: Any = None, *, groups: Any = None) -> Subgroups:
        """The label of each subgroup of each area, split by the people's columns `by`.

        Given the areas' labels `y`, every draw adds up to them and stays within the bounds that
        they imply. Pass them whenever they are known.
        """
        model, bags = self._ask(X)
        return model.outcomes.subgroups(bags, by, y, groups, model.training_range.far)

    def predict_samples(self, X: Any, y: Any = None, *, groups: Any = None) -> Predictive:
        """The outcome of each row, indexed by its area and its position there.

        A row with a count gets the mean outcome of its people. Given `y`, every draw adds up to it.
        """
        model, bags = self._ask(X)
        return model.outcomes.samples(bags, y, groups, model.training_range.far)

    def _ask(self, X: Any) -> tuple[FittedAggregate, Bags]:
        """The fitted model and the areas, after notice of any that are unlike the training ones."""
        fitted(self)
        bags = self.inputs(X)[0]
        self.fitted_.training_range.give_notice(bags)
        return self.fitted_, bags

    def _typos(self, examples: Examples) -> np.ndarray:
        """None, since an area's total may be any multiple of the others'."""
        return np.empty(0, dtype=int)

    def _prepare(self, examples: Examples, labels: LabelSummary, seed: int) -> FittedAggregate:
        examples.require(2)
        if not (isinstance(self.context, Real) and 0 <= self.context < np.inf):
            raise ValueError(
                f"context must be a number from 0 up, such as 0.5, not {self.context!r}"
            )
        bags, y = examples.X, examples.y
        groups, label_std = examples.group_names, examples.label_std
        name, reason = choose_family(self.family, self.aggregate, y, bags)
        family = fit_family(name, self.aggregate == "sum", y, bags, labels)
        known, outcomes = count_rows(family, bags), mean_outcomes(family, y, bags)
        known["weight"] = examples.weights
        if label_std is not None:
            known["label_variance"] = label_variances(family, label_std, outcomes, known["unit"])
        begun = start(family, bags, outcomes, known, groups, seed, self.context)
        init, centring, slopes = _initial_values(begun)
        design, shares, features, cells = _with_cells(family, begun, bags, slopes, seed)
        rows = design.cell_rows(shares, features, design.area_rows(bags, shares, features, groups))
        rows |= known | {"y": labels.standardise(_exact_labels(family, y, known["unit"]))}
        priors = replace(begun.priors, centring=centring)
        outputs = [labels.names[d] if labels.names else str(d) for d in family.order]
        return FittedAggregate(
            labels=labels,
            target=Target.of(None, labels),
            training_range=(training_range := BagRange.fit(bags)),
            seed=seed,
            constants={"family": family, "priors": priors, **cells},
            init=init,
            coords=coordinates(design) | {"output": outputs[: len(family.centre)]},
            training=examples.training_data(rows, training_range.schema),
            design=design,
            reason=reason,
            variation=Variation.of(design.people, begun.sample, begun.means),
        )


def _initial_values(begun: Start) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """The sites' starting values, the weights' centring, and the weights [F, K] of the people."""
    fits = [regression.optimum()[0] for regression in begun.regressions]
    centring = np.array([fit.centring for fit in fits])
    means, std = np.array([fit.mean for fit in fits]), np.array([fit.std[1:] for fit in fits])
    init = {
        "intercept_raw": begun.priors.intercept_mean + means[:, 0],
        "scales_raw": np.array([fit.raw for fit in fits]),
        "weights_raw": means[:, 1:] / std ** (1 - centring),
    }
    return init, centring, means[:, 1 : 1 + len(begun.design.people)].T


def _with_cells(
    family: OutcomeFamily, begun: Start, bags: Bags, weights: np.ndarray, seed: int
) -> tuple[AreaDesign, np.ndarray, np.ndarray, dict[str, Any]]:
    """The design, its cells' shares and features, and the constants that describe the cells.

    Normal outcomes are linear in the features, so one cell holds all of an area.
    """
    if family.name == "normal":
        return (
            begun.design,
            np.ones((len(bags), 1)),
            begun.means[:, None],
            {"within": np.zeros((0, 0))},
        )
    people, sample = begun.design.people, begun.sample
    x = people.rotated(sample.x)
    cells = PersonCells.fit(people, sample, weights, len(bags), seed)
    shares, features = cell_means(people, cells, bags, trim=False)
    residuals = people.times(x, np.eye(len(people))) - features[sample.bag, cells.of(people, x)]
    within = (residuals.T * sample.weights) @ residuals / sample.weights.sum()
    pooled = np.einsum("nc,ncf->cf", shares, features) / (shares.sum(axis=0)[:, None] + 1e-300)
    effects = np.pad(begun.design.effects.of(pooled), ((0, 0), (0, len(begun.design.area_blocks))))
    constants = {"within": within, "population": (shares.mean(axis=0), pooled, effects)}
    return replace(begun.design, cells=cells), shares, features, constants


def _exact_labels(family: OutcomeFamily, y: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """Shares that were rounded are made to sum to the whole."""
    return y * (unit / y.sum(axis=1))[:, None] if family.is_chain else y
