"""The second stage that `BagRegressor` and `DebiasedRegressor` share, once it is fitted."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bpd_inference import resolve_engine
from bpd_models.backend import NUMPY, Data, Parameters, Program
from bpd_models.likelihoods.cells import CellEvidence
from bpd_models.likelihoods.copula import fit_correlation
from bpd_models.likelihoods.extrapolated import SLIGHT, Extrapolated
from bpd_models.likelihoods.joint import Joint
from bpd_models.predictive import Distribution
from bpd_models.priors import Binned, GaussianMixture
from bpd_models.programs.score import SCORE, joined, marginal_likelihoods
from bpd_models.score_design import TERMS, ScoreDesign
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.estimators.score.heads import Head, by_head, of_head

# The predictive of a fit to many examples varies little from draw to draw.
_MANY_EXAMPLES = 2000


class TargetPrior(NamedTuple):
    """One label's standardised `prior`, and the `open` one that an extrapolation may reach."""

    prior: Binned
    open: Binned | None


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedScoreModel(FittedModel):
    """The score program, with a head for each modelled label.

    Each of the program's rows has an axis for the heads after that for the examples.
    """

    heads: tuple[Head, ...]

    locations = spreads = ()
    has_first_stage = True

    @abstractmethod
    def scorer_inputs(self, X: Any, device: str) -> Any:
        """What the heads' scorers read."""

    @property
    def program(self) -> Program:
        return SCORE

    @property
    def predictive_draws(self) -> int:
        return 48 if self.labels.count < _MANY_EXAMPLES else 8

    @property
    def designs(self) -> list[ScoreDesign]:
        return [head.design for head in self.heads]

    def rows(self, X: Any, device: str) -> Rows:
        inputs = self.scorer_inputs(X, device)
        return by_head([head.rows(inputs) for head in self.heads])

    def data(self, rows: Rows) -> Data:
        labelled = {name: rows[name] for name in ("y", "weight") if name in rows}
        limits = rows.get("limits")
        cells = tuple(
            head.design.cells(of_head(rows, d), None if limits is None else limits[:, head.column])
            for d, head in enumerate(self.heads)
        )
        return self.constants | labelled | {"cells": cells}

    def infer(self, inference: Any, device: str) -> Self:
        data, engine = self.problem("refit").data, resolve_engine(inference)
        posterior = engine.fit(SCORE, data, seed=self.seed, device=device)
        centre = {"coefficients": posterior.draws["coefficients"].mean(axis=(0, 1))}
        return replace(self, posterior=posterior)._assessed(centre, data)

    def _assessed(self, centre: Parameters, data: Data) -> Self:
        """With what follows from the fitted marginals: for several labels, their correlation."""
        if len(self.heads) < 2:
            return self
        joint = Joint(NUMPY, tuple(marginal_likelihoods(NUMPY, centre, data)))
        levels = joint.levels(data["y"][:, [head.column for head in self.heads]])
        correlation = fit_correlation(levels, data["weight"])
        return replace(self, constants=self.constants | {"correlation": correlation})

    def predictor(self, target: Any) -> Predictor:
        return partial(_under, self.designs, self.target_priors(target))

    def prediction_data(self, rows: Rows) -> Data:
        return self.constants | {"rows": rows}

    def target_priors(self, target: Any) -> list[TargetPrior]:
        """The standardised prior of each head's label under a `target=` argument."""
        labels = self.labels
        prior = self.target.standardised(target)
        assert prior is not None
        if isinstance(prior, GaussianMixture) and prior.dim > 1:
            raise ValueError(
                f"for {len(labels.scale)} labels, target must be 'train', 'balanced' or "
                f"bp.priors.Independent with a prior for each, not {target!r}"
            )
        found, ends = [], self.target.open_ends(target)
        for head in self.heads:
            own = prior.marginals[head.column].to_binned()
            if ends is not None and np.isfinite(head.design.score_range).any():
                found.append(TargetPrior(own, own.plus_flat(ends[head.column], SLIGHT)))
            else:
                found.append(TargetPrior(own, None))
        return found

    def split_variance(self, inputs: Any, target: Any) -> dict[str, np.ndarray]:
        """The standardised predictive variance [n, heads] as `label_noise` and `weights`.

        Held-out errors hold the first stage's own error too. Its posterior says how much of them
        that is, and this part is counted with the weights, since more examples would shrink it.
        """
        rows = by_head([head.rows(inputs) for head in self.heads])
        means, variances = self.head_moments(rows, target)
        own = np.column_stack(
            [
                head.scorer.variance(inputs)
                * (head.stack.line[1] / head.design.tame.slope(score)) ** 2
                for head, score in zip(self.heads, rows["score"].T, strict=True)
            ]
        )
        within = variances.mean(axis=0)
        moved = within * np.minimum(own / (2 * rows["scale"] ** 2), 1.0)
        return {"label_noise": within - moved, "weights": means.var(axis=0) + moved}

    def head_moments(self, rows: Rows, target: Any) -> np.ndarray:
        """Standardised means and variances [2, draws, n, heads]."""
        draws, priors = self.posterior.thinned(self.predictive_draws), self.target_priors(target)
        blocks = []
        for start in range(0, len(rows["score"]), 256):
            some = {name: values[start : start + 256] for name, values in rows.items()}
            parts = evidence(self.designs, priors, draws, some)
            blocks.append(np.stack([part.moments() for part in parts], -1))
        return np.concatenate(blocks, axis=2)

    def parts_table(self, parts: dict[str, np.ndarray], index: pd.Index) -> pd.DataFrame:
        """From standardised variances [n, heads]. A share that is the remainder has none."""
        columns = [head.column for head in self.heads]
        parts = {k: v * np.atleast_1d(self.labels.scale)[columns] ** 2 for k, v in parts.items()}
        if np.ndim(self.labels.scale) == 0:
            return pd.DataFrame({name: values[:, 0] for name, values in parts.items()}, index)
        names = [self.labels.names[d] if self.labels.names else d for d in columns]
        return pd.concat({k: pd.DataFrame(v, index, names) for k, v in parts.items()}, axis=1)

    def heading(self, title: str, head: Head) -> str:
        """A summary section's title, with the head's label if there are several."""
        if len(self.heads) == 1:
            return title
        return f"{title} for {self.labels.names[head.column] if self.labels.names else head.column}"

    def findings(self, head: Head) -> dict[str, str]:
        """The summary's lines on what a head learned."""
        shares = sorted(zip(head.stack.shares, head.scorer.names, strict=True), reverse=True)
        lines = {
            "score": ", ".join(f"{name} ({share:.0%})" for share, name in shares if share > 0.005),
            "held-out R²": f"{head.stack.r_squared:.3f}, before the evidence is fitted",
        }
        if head.hurdle is not None:
            lines["commonest value"] = "its chance has learners of its own"
        if 0 < head.design.strength < 1:
            lines["weak signal"] = f"the evidence counts {head.design.strength:.0%}"
        if not head.design.terms:
            lines["score"] = "none"
            lines["no signal"] = (
                "the inputs say little about the label: predictions are the target prior"
            )
        return lines

    def describe_labels(self, target: Any) -> dict[str, str]:
        lines = dict(self.target.describe(target))
        if simplex := self.constants["simplex"]:
            lines["shares"] = f"sum to {simplex.total:g}; the largest is what the rest leave"
        return lines

    def describe_priors(self) -> dict[str, str]:
        used = {name for head in self.heads for name in head.design.terms}
        return {
            name: f"Normal({term.mean:g}, {term.sd:g})"
            for name, term in TERMS.items()
            if name in used
        }


def evidence(
    designs: list[ScoreDesign], priors: list[TargetPrior], draws: Parameters, rows: Rows
) -> list[CellEvidence | Extrapolated]:
    """Each head's distribution [draws, n] under its prior."""
    ends = np.cumsum([len(design.coefficients) for design in designs])
    each = zip(designs, np.split(draws["coefficients"], ends, axis=1), priors, strict=False)
    return [
        own.evidence(of_head(rows, d), theta, *prior) for d, (own, theta, prior) in enumerate(each)
    ]


def _under(
    designs: list[ScoreDesign], priors: list[TargetPrior], draws: Parameters, data: Data
) -> Distribution:
    return joined(NUMPY, evidence(designs, priors, draws, data["rows"]), data)
