"""The score model as a program, on the cells and statistics of `score_design`.

The log posterior of its coefficients is concave, so Newton's method finds the one mode.
"""

import numpy as np
from scipy import linalg

from bpd_models.backend import NUMPY, Backend, Data, Ops, Parameters, Program, Quadratic
from bpd_models.features.sums import in_threads
from bpd_models.likelihoods.joint import Joint, Shares
from bpd_models.likelihoods.score import ScoreCells, ScoreLikelihood

_MOST_STEPS, _BLOCK_ROWS = 50, 512


def _prior(backend: Backend, data: Data) -> Parameters:
    normal = backend.dist.Normal(data["prior_mean"], data["prior_sd"])
    return {"coefficients": backend.sample("coefficients", normal.to_event(1))}


def marginal_likelihoods(ops: Ops, parameters: Parameters, data: Data) -> list[ScoreLikelihood]:
    """A likelihood for each modelled label, which takes the next stretch of the coefficients."""
    parts, start = [], 0
    for cells in data["cells"]:
        own = parameters["coefficients"][..., start : start + cells.covariates.shape[1]]
        parts.append(ScoreLikelihood(ops, cells.natural(own), cells))
        start += cells.covariates.shape[1]
    return parts


def joined(ops: Ops, parts: list, data: Data) -> ScoreLikelihood | Joint | Shares:
    """The labels' joint distribution, from each modelled label's."""
    if not data["is_vector"]:
        return parts[0]
    joint = Joint(ops, tuple(parts), data["correlation"] if ops is NUMPY else None)
    return joint if data["simplex"] is None else Shares(ops, joint, data["simplex"])


def _likelihood(ops: Ops, parameters: Parameters, data: Data) -> ScoreLikelihood | Joint | Shares:
    return joined(ops, marginal_likelihoods(ops, parameters, data), data)


def _quadratic(data: Data) -> Quadratic:
    """The labels share no coefficient, so each has its own Newton iteration."""
    y = data["y"].reshape(len(data["y"]), -1)
    y = y if data["simplex"] is None else y[:, data["simplex"].modelled]
    ends = np.cumsum([cells.covariates.shape[1] for cells in data["cells"]])
    priors = (np.split(data[name], ends)[:-1] for name in ("prior_mean", "prior_sd"))
    found = [
        _newton(cells, labels, data["weight"], mean, sd)
        for cells, labels, mean, sd in zip(data["cells"], y.T, *priors, strict=True)
    ]
    modes, precisions, values, steps = zip(*found, strict=True)
    # A model without signal has one idle coefficient, so that there is a posterior to report.
    idle = data["prior_sd"][ends[-1] :] ** -2.0
    mode = np.concatenate([*modes, data["prior_mean"][ends[-1] :]])
    constant = -np.sum(np.log(data["prior_sd"] * np.sqrt(2 * np.pi)))
    precision = linalg.block_diag(*(p for p in (*precisions, np.diag(idle)) if p.size))
    return Quadratic({"coefficients": mode}, precision, sum(values) + constant, max(steps))


def _newton(
    cells: ScoreCells, y: np.ndarray, weight: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float, int]:
    """The mode, the precision there, the unnormalised log posterior, and the steps taken."""
    observed, fixed = cells.log_observation(NUMPY, y), cells.offset + cells.log_mass
    member, weighted = cells.membership.argmax(axis=1) if len(mean) else [], weight[:, None]

    def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The log posterior, and the cells' probabilities before and after seeing the label."""
        joint = fixed + (cells.natural(theta)[:, None] @ cells.statistics)[:, 0]
        (total, before), (seen, after) = _normalised(joint), _normalised(joint + observed)
        return weight @ (seen - total) - 0.5 * np.sum(((theta - mean) / sd) ** 2), before, after

    def information(probabilities: np.ndarray) -> np.ndarray:
        """The weighted sum over rows of the covariance of φ."""

        def of_block(start: int) -> np.ndarray:
            at = slice(start, start + _BLOCK_ROWS)
            p, x = probabilities[at, None], cells.covariates[at]
            centred = cells.statistics[at] - cells.statistics[at] @ p.mT
            covariance, wx = (centred * p) @ centred.mT, weighted[at] * x
            statistics = range(covariance.shape[1])
            return np.vstack(
                [wx.T[member == m] @ (covariance[:, m, member] * x) for m in statistics]
            )

        return np.sum(in_threads(of_block, range(0, len(y), _BLOCK_ROWS)), axis=0)

    theta, precision, steps = mean, np.diag(sd**-2.0), 0
    if len(y) > 8 * _BLOCK_ROWS:
        # The mode for every eighth row is one or two steps from that for all.
        theta = _newton(cells.every(8), y[::8], 8 * weight[::8], mean, sd)[0]
    value, before, after = evaluate(theta)
    while len(mean) and steps < _MOST_STEPS:
        surprise = (cells.statistics @ (after - before)[..., None])[:, member, 0]
        gradient = np.sum(weighted * surprise * cells.covariates, axis=0) - (theta - mean) / sd**2
        curvature = information(before)
        if not cells.seen.is_exact:
            # Errors and limits withhold information, and far from the mode can remove concavity.
            values, vectors = np.linalg.eigh(curvature - information(after))
            curvature = vectors * np.abs(values) @ vectors.T
        precision = curvature + np.diag(sd**-2.0)
        step, steps = np.linalg.solve(precision, gradient), steps + 1
        if gradient @ step < 1e-3:
            theta = theta + step
            break
        while (trial := evaluate(theta + step))[0] < value and gradient @ step > 1e-9:
            step = step / 2
        theta, (value, before, after) = theta + step, trial
    return theta, precision, value, steps


def _normalised(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of each row's total, and its probabilities."""
    top = logs.max(axis=1, keepdims=True)
    weights = np.exp(np.maximum(logs - top, -700.0))
    total = weights.sum(axis=1, keepdims=True)
    return (np.log(total) + top)[:, 0], weights / total


SCORE = Program(_prior, _likelihood, {"coefficients": ("term",)}, quadratic=_quadratic)
"""Its data are the `cells` of each modelled label, the coefficients' `prior_mean` and `prior_sd`,
and for labels that are vectors (`is_vector`) any `simplex` and the copula's `correlation`. The
engines fit the marginals, and the copula is applied on NumPy."""
