"""The second stage that `BagRegressor` and `DebiasedRegressor` share, once it is fitted."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from bpd_inference import resolve_engine
from bpd_models.backend import NUMPY, Data, Parameters, Program
from bpd_models.label_errors import true_labels
from bpd_models.labels import LabelSummary
from bpd_models.likelihoods.cells import CellEvidence
from bpd_models.likelihoods.joint import Joint, Simplex
from bpd_models.priors import Binned, GaussianMixture, Independent
from bpd_models.programs.score import SCORE, TERMS, ScoreDesign, joined, marginal_likelihoods
from bpd_models.targets import Target
from bpd_prob.data.repeats import design_effect
from bpd_prob.estimators.examples import Examples
from bpd_prob.estimators.fitted import FittedModel, Predictor, Rows
from bpd_prob.estimators.score.stack import Estimates, Stack

# The predictive of a fit to many examples varies little from draw to draw.
_MANY_EXAMPLES = 2000


@dataclass(frozen=True, eq=False)
class Head:
    """All that is learned about one label: its first stage, the stack, and the model's design.

    A `scorer` turns inputs into `Estimates`, has their learners' `names`, and gives the
    `variance` that is due to its own fit.
    """

    column: int
    scorer: Any
    stack: Stack
    design: ScoreDesign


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
        return self.stacked([head.scorer(inputs) for head in self.heads])

    def stacked(self, estimates: list[Estimates]) -> Rows:
        """The rows for each head's estimates."""
        return _by_head([h.stack.rows(own) for h, own in zip(self.heads, estimates, strict=True)])

    def data(self, rows: Rows) -> Data:
        labelled = {name: rows[name] for name in ("y", "weight") if name in rows}
        cells = tuple(head.design.cells(_of_head(rows, d)) for d, head in enumerate(self.heads))
        return self.constants | labelled | {"cells": cells}

    def held_out_estimates(self) -> np.ndarray:
        rows = self.training_data("fit").rows
        estimates = rows["y"].reshape(len(rows["y"]), -1).copy()
        estimates[:, [head.column for head in self.heads]] = rows["score"]
        return estimates.reshape(rows["y"].shape)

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
        level, jump = joint.levels(data["y"][:, [head.column for head in self.heads]])
        pit = level.T - np.random.default_rng(0).random(jump.T.shape) * jump.T
        scores = special.ndtri(np.clip(pit, 1e-4, 1 - 1e-4))
        # One more example, without any correlation, keeps the matrix invertible.
        count = data["weight"].sum()
        covariance = count * np.cov(scores, aweights=data["weight"]) + np.eye(len(scores))
        sd = np.sqrt(np.diag(covariance))
        return replace(
            self, constants=self.constants | {"correlation": covariance / np.outer(sd, sd)}
        )

    def predictor(self, target: Any) -> Predictor:
        return partial(_under, self.designs, self.target_priors(target))

    def prediction_data(self, rows: Rows) -> Data:
        return self.constants | {"rows": rows}

    def target_priors(self, target: Any) -> list[Binned]:
        """The standardised prior of each head's label under a `target=` argument."""
        labels = self.labels
        prior = self.target.standardised(target)
        assert prior is not None
        if isinstance(prior, GaussianMixture) and prior.dim > 1:
            raise ValueError(
                f"for {len(labels.scale)} labels, target must be 'train', 'balanced' or "
                f"bp.priors.Independent with a prior for each, not {target!r}"
            )
        return [prior.marginals[head.column].to_binned() for head in self.heads]

    def split_variance(self, inputs: Any, target: Any) -> dict[str, np.ndarray]:
        """The standardised predictive variance [n, heads] as `label_noise` and `weights`.

        Held-out errors hold the first stage's own error too. Its posterior says how much of them
        that is, and this part is counted with the weights, since more examples would shrink it.
        """
        rows = self.stacked([head.scorer(inputs) for head in self.heads])
        means, variances = self.head_moments(rows, target)
        own = np.column_stack([head.scorer.variance(inputs) for head in self.heads])
        own = own * [head.stack.line[1] ** 2 for head in self.heads]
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
        if not head.stack.has_signal:
            lines["score"] = "none"
            lines["no signal"] = (
                "the inputs say little about the label: predictions are the target prior"
            )
        return lines

    def describe_priors(self) -> dict[str, str]:
        used = {name for head in self.heads for name in head.design.terms}
        return {
            name: f"Normal({term.mean:g}, {term.sd:g})"
            for name, term in TERMS.items()
            if name in used
        }


def training_prior(examples: Examples, bounds: np.ndarray | None) -> Binned | Independent:
    """The distribution of the true labels, without any known measurement error."""
    y, weights = true_labels(examples.y, examples.label_std, examples.weights, bounds)
    if y.ndim == 1:
        return Binned.fit(y, weights=weights, bounds=bounds)
    ends = [None] * y.shape[1] if bounds is None else bounds.T
    columns = zip(y.T, ends, strict=True)
    return Independent(tuple(Binned.fit(c, weights=weights, bounds=e) for c, e in columns))


def learner_weights(examples: Examples) -> np.ndarray:
    """The examples' weights in a first stage [n, D], which trusts a noisy label less."""
    weights = examples.weights[:, None] * np.ones(examples.y[0].size)
    if examples.label_std is None:
        return weights
    variance = examples.y.var(axis=0) + 1e-300
    trust = variance / (variance + examples.label_std.reshape(weights.shape) ** 2)
    return weights * trust / trust.mean(axis=0)


def second_stage(
    examples: Examples,
    labels: LabelSummary,
    target: Target,
    first_stages: dict[int, tuple[Any, Estimates]],
    at: np.ndarray,
    simplex: Simplex | None = None,
) -> tuple[dict[str, Any], Rows]:
    """The fields that every `FittedScoreModel` has, and the rows of the examples `at`.

    `first_stages` maps each modelled label's column to its scorer and held-out estimates.
    """
    z, weights = labels.standardise(examples.y)[at], examples.weights[at]
    groups = None if examples.groups is None else examples.groups[at]
    errors = None if examples.label_std is None else (examples.label_std / labels.scale)[at]
    trained: Any = target.train.standardised(labels.shift, labels.scale) if target.train else None
    heads, parts, count, trust = [], [], weights.sum(), learner_weights(examples)[at]
    for d, (scorer, held_out) in first_stages.items():
        y, prior = z.reshape(len(z), -1)[:, d], trained if z.ndim == 1 else trained.marginals[d]
        # Rows of one group tell less than as many independent ones.
        effect = design_effect(y - held_out.values.mean(axis=1), groups)
        share = min(len(y) / effect / weights.sum(), 1.0)
        stack, rows = Stack.fit(held_out, y, trust[:, d] * share, groups)
        weighted = rows | {"weight": weights * share}
        design = ScoreDesign.fit(prior, weighted, y, scorer.names, stack.has_signal)
        heads.append(Head(d, scorer, stack, design))
        parts.append(
            rows if errors is None else rows | {"label_std": errors.reshape(len(z), -1)[:, d]}
        )
        count = min(count, weights.sum() * share)

    named = [
        (
            f"{labels.names[h.column] if labels.names else h.column}: " * (z.ndim > 1) + name,
            mean,
            sd,
        )
        for h in heads
        for name, _, mean, sd in h.design.coefficients
    ]
    names, means, sds = zip(*(named or [("unused", 0.0, 1.0)]), strict=True)
    constants = {"prior_mean": np.array(means), "prior_sd": np.array(sds), "is_vector": z.ndim > 1}
    fields = {
        "labels": labels,
        "target": target,
        "constants": constants | {"simplex": simplex, "correlation": None},
        "init": {},
        "coords": {"term": list(names)},
        "heads": tuple(heads),
    }
    given = np.argsort(at)
    rows = _by_head(parts) | {"y": z, "weight": weights * count / weights.sum()}
    return fields, {name: values[given] for name, values in rows.items()}


def _by_head(parts: list[Rows]) -> Rows:
    """The heads' rows along a second axis. Those with fewer learners are padded with zeros."""
    most = max(part["estimates"].shape[1] for part in parts)
    for part in parts:
        part["estimates"] = np.pad(
            part["estimates"], ((0, 0), (0, most - part["estimates"].shape[1]))
        )
    return {name: np.stack([part[name] for part in parts], axis=1) for name in parts[0]}


def _of_head(rows: Rows, d: int) -> Rows:
    return {name: values[:, d] for name, values in rows.items() if name not in ("y", "weight")}


def evidence(
    designs: list[ScoreDesign], priors: list[Binned], draws: Parameters, rows: Rows
) -> list[CellEvidence]:
    """Each head's distribution [draws, n] under its prior."""
    ends = np.cumsum([len(design.coefficients) for design in designs])
    each = zip(designs, np.split(draws["coefficients"], ends, axis=1), priors, strict=False)
    return [
        own.evidence(_of_head(rows, d), theta, prior) for d, (own, theta, prior) in enumerate(each)
    ]


def _under(designs: list[ScoreDesign], priors: list[Binned], draws: Parameters, data: Data) -> Any:
    return joined(NUMPY, evidence(designs, priors, draws, data["rows"]), data)
