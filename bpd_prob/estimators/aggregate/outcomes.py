"""The outcomes of subgroups and of individuals, drawn from an aggregate model's posterior."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from bpd_models.backend import NUMPY, Parameters
from bpd_models.labels import show
from bpd_models.likelihoods.allocation import Parts, draw_outcomes, draw_rates
from bpd_models.predictive import Predictive
from bpd_models.programs.aggregate import OutcomeFamily, outcome_moments
from bpd_prob.data import Bags, align_labels, listing
from bpd_prob.estimators.aggregate.design import AreaDesign, Rows, cell_means
from bpd_prob.estimators.aggregate.families import (
    as_labels,
    in_fitted_order,
    mean_outcomes,
)
from bpd_prob.estimators.aggregate.subgroups import Draws, Subgroups

Far = Callable[[Bags], np.ndarray]

_SUBGROUP_DRAWS, _SAMPLE_DRAWS = 1000, 200
# The parts in a block of areas, the values worked on at once, and the draws that are kept.
_BLOCK_PARTS, _WORKING, _KEPT = 2048, 2**20, 2**25
_LINKS = {"normal": "identity", "poisson": "log", "binomial": "probit", "multinomial": "probit"}


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """The aggregate program's design, `constants` and posterior `draws`, and its labels' names."""

    design: AreaDesign
    constants: dict[str, Any]
    draws: dict[str, np.ndarray]
    names: tuple[str, ...]
    seed: int

    @property
    def family(self) -> OutcomeFamily:
        return self.constants["family"]

    def subgroups(self, bags: Bags, by: Any, y: Any, groups: Any, far: Far | None) -> Subgroups:
        """See `AggregateRegressor.predict_subgroups`. A subgroup is `far` if its bag is."""
        totals, (split, table) = self._totals(y, bags), bags.split(by)
        area, weights = table["parent"].to_numpy(), split.total_weights
        shares, features = cell_means(self.design.people, self.design.cells, split)
        rows = {"shares": shares, "features": features, "sizes": split.effective_sizes}
        rows |= {"area": area, "weights": weights}
        if self.family.counted:
            rows["trials"] = weights
        simulation = self._simulation(bags, groups, rows, totals, _SUBGROUP_DRAWS)
        subgroups = Subgroups(
            simulation,
            split.ids,
            names=self.names,
            far=partial(_far_parts, far, bags, area) if far else None,
            weights=pd.Series(weights, split.ids),
            shares=weights / np.bincount(area, weights)[area],
            limits=self._limits(),
            totals=None if totals is None else as_labels(self.family, totals[area]),
        )
        return subgroups.summed() if self.family.summed else subgroups

    def samples(self, bags: Bags, y: Any, groups: Any, far: Far | None) -> Predictive:
        """See `AggregateRegressor.predict_samples`."""
        totals, family = self._totals(y, bags), self.family
        chunk = bags.collect()
        area = np.repeat(np.arange(len(bags)), chunk.sizes)
        ones = np.ones(len(area))
        weights = ones if chunk.weights is None else chunk.weights
        sizes = ones if chunk.counts is None else chunk.counts
        rows = {"linear": self.design.people.linear(chunk.frame), "sizes": sizes}
        rows |= {"area": area, "weights": weights}
        if family.is_share:
            # A yes/no outcome has the binomial's noise, whatever the survey adds to an area's.
            rows |= {"trials": sizes, "sizes": np.inf * ones}
        if family.counted:
            rows["trials"] = weights
        ids = bags.ids[area]
        position = np.arange(len(area)) - np.repeat(chunk.offsets[:-1], chunk.sizes)
        levels = [ids.get_level_values(level) for level in range(ids.nlevels)]
        index = pd.MultiIndex.from_arrays([*levels, pd.Index(position, name="sample")])
        simulation = self._simulation(bags, groups, rows, totals, _SAMPLE_DRAWS)
        return Predictive(
            simulation,
            index,
            names=self.names,
            far=partial(_far_parts, far, bags, area) if far else None,
        )

    def sample_function(self, frame: pd.DataFrame) -> np.ndarray:
        """Draws [draws, rows, ...] of each person's mean outcome, in an area of average context."""
        family, people = self.family, self.design.people
        features = people.times(people.linear(frame), np.eye(len(people)))
        weights = self.draws["weights"][..., : len(people)]
        scores = self.draws["intercept"][..., None] + weights @ features.T
        means = np.moveaxis(family.mean(NUMPY, scores, 0.0), 1, 2)
        if family.name == "normal":
            return as_labels(family, family.centre + family.spread * means)
        left = np.cumprod(np.concatenate([np.ones_like(means[..., :1]), 1 - means], -1), axis=-1)
        return as_labels(family, means * left[..., :-1])

    def _totals(self, y: Any, bags: Bags) -> np.ndarray | None:
        if y is None:
            return None
        labels = align_labels(in_fitted_order(y, self.names), bags)
        totals, (low, high) = mean_outcomes(self.family, labels, bags), self.family.limits
        if (wrong := np.any((totals < low - 1e-9) | (totals > high + 1e-9), axis=1)).any():
            raise ValueError(
                f"area {listing(bags.ids[wrong][:1])} has the label {labels[wrong][0].tolist()}, "
                f"outside the range from {show(low)} to {show(high)} that the model was fitted for"
            )
        return totals

    def _limits(self) -> np.ndarray:
        """The least and the greatest mean outcome [2, ...] of each label."""
        family = self.family
        if family.is_chain:
            return np.outer((0.0, family.total), np.ones(len(family.order)))
        return as_labels(family, family.limits)

    def _simulation(
        self, bags: Bags, groups: Any, parts: Rows, totals: np.ndarray | None, n_draws: int
    ) -> "Simulation":
        areas = self.design.area_rows(bags, *cell_means(self.design.people, None, bags), groups)
        return Simulation(self, areas, parts, totals, n_draws)


@dataclass(frozen=True, eq=False)
class Simulation:
    """Joint draws of the mean outcomes of `parts`, made for one block of whole areas at a time.

    Each block has a seed of its own, so it gives the same draws whenever it is asked for.
    """

    model: OutcomeModel
    areas: Rows
    parts: Rows
    totals: np.ndarray | None
    n_draws: int
    _kept: dict[int, np.ndarray] = field(default_factory=dict, repr=False)

    def __call__(self, rows: slice) -> Draws:
        start, stop, _ = rows.indices(self._edges[-1])
        first = int(np.searchsorted(self._edges, start, side="right")) - 1
        pieces = [
            self._block(at)[:, :, max(start - edge, 0) : stop - edge]
            for at, edge in enumerate(self._edges[first:][self._edges[first:] < stop], first)
        ]
        return Draws(*np.concatenate(pieces, axis=2))

    @cached_property
    def _edges(self) -> np.ndarray:
        area = self.parts["area"]
        return np.unique(np.append(np.searchsorted(area, area[::_BLOCK_PARTS]), len(area)))

    def _block(self, at: int) -> np.ndarray:
        """The outcomes and their expectations, [2, draws, parts, ...]."""
        if (block := self._kept.get(at)) is None:
            block = self._simulate(at)
            if len(self._kept) * block.size > _KEPT:
                self._kept.clear()
            self._kept[at] = block
        return block

    def _simulate(self, at: int) -> np.ndarray:
        model, rng = self.model, np.random.default_rng([self.model.seed, at])
        rows = {name: v[self._edges[at] : self._edges[at + 1]] for name, v in self.parts.items()}
        area, people, data = rows["area"], model.design.people, dict(model.constants)
        if "linear" in rows:
            rows["features"] = people.times(rows["linear"], np.eye(len(people)))[:, None]
            rows["shares"], data["within"] = np.ones((len(area), 1)), 0 * data["within"]
        areas = {name: values[area] for name, values in self.areas.items()}
        data |= model.design.cell_rows(rows["shares"], rows["features"], areas)
        data["sizes"] = rows["sizes"]
        starts = np.flatnonzero(np.diff(area, prepend=-1))
        weights = rows["weights"] / np.add.reduceat(rows["weights"], starts)[area - area[0]]
        parts = Parts(starts, weights, rows.get("trials"))
        totals = None if self.totals is None else self.totals[area[starts]]
        # A point estimate is repeated, and a longer chain is spread over the draws.
        available = len(model.draws["intercept"])
        chosen = np.arange(self.n_draws) % available
        step = max(1, _WORKING // (len(area) * sum(data["effects"].shape[1:])))
        batches = (
            {name: values[chosen[start : start + step]] for name, values in model.draws.items()}
            for start in range(0, self.n_draws, step)
        )
        drawn = [_draw(parameters, data, parts, totals, rng) for parameters in batches]
        return as_labels(model.family, np.concatenate(drawn, axis=1))


def _far_parts(far: Far, bags: Bags, area: np.ndarray) -> np.ndarray:
    return far(bags)[area]


def _draw(
    parameters: Parameters,
    data: dict[str, Any],
    parts: Parts,
    totals: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Outcomes and their expectations [2, draws, parts, K], one output after another.

    Each class of a share is drawn among the people whom the earlier classes have left.
    """
    family, moments = data["family"], outcome_moments(NUMPY, parameters, data)
    left, drawn = np.ones(moments.mean[:, 0].shape), []
    for k, (centre, spread) in enumerate(zip(family.centre, family.spread, strict=True)):
        mean, loadings, noise = (values[:, k] for values in moments)
        total = None if totals is None else totals[:, k]
        remaining = parts.of(left) if family.is_chain and k else parts
        if family.name == "normal":
            scaled = centre + spread * mean, spread * loadings, spread**2 * noise
            rates = draw_rates("identity", parts, scaled, total, rng) / np.maximum(left, 1e-12)
        else:
            rates = draw_rates(_LINKS[family.name], remaining, (mean, loadings, noise), total, rng)
        outcome, expected = draw_outcomes(remaining, rates, family.limits[:, k], total, rng)
        drawn.append(left * np.stack([outcome, outcome if family.is_chain else expected]))
        if family.is_chain:
            left = left - drawn[-1][0]
    return np.stack(drawn, axis=-1)
