"""Simulation-based calibration (Talts et al., 2018): does an engine recover simulated truths?"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bpd_inference import NUTS, ConvergenceWarning, Init, resolve_engine, sample_prior
from bpd_models.backend import NUMPY, Data, Likelihood, Ops, Parameters, Program
from bpd_prob.analysis.reliability import SIGNIFICANCE, uniformity
from bpd_prob.estimators.base import as_seed, fitted
from bpd_prob.estimators.fitted import reported
from bpd_prob.summary import Findings

_SHORT_NUTS = NUTS(draws=300, warmup=200, chains=1)
# Draws that a truth is ranked among: few enough that a chain's are nearly independent.
_RANKED = 49
_ENTRIES_PER_PARAMETER, _FEWEST_SIMULATIONS = 3, 10
# Approximations of the normaliser that suit the real labels, and need not suit simulated ones.
_SHORTCUTS = ("knots", "own_share")


@dataclass(frozen=True, eq=False, repr=False)
class SimulationCalibration:
    """`ranks` has a row per simulation and a column per quantity, scaled to (0, 1).

    `table` has each quantity's `mean_rank` (½ if unbiased), the `coverage` of its central 90%
    interval and a `p_value` for uniformity. `passed` is that test for all of them, at the 1% level.
    """

    ranks: pd.DataFrame
    table: Findings
    passed: bool

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


def simulation_calibration(
    model: Any,
    data: Data | None = None,
    *,
    simulations: int = 100,
    inference: Any = _SHORT_NUTS,
    simulator: Callable[[Ops, Parameters, Data], Likelihood] | None = None,
    random_state: Any = 0,
) -> SimulationCalibration:
    """Draw parameters from the prior, simulate labels, infer, and rank the truth among the draws.

    The ranks are uniform if the engine finds the program's posterior. `model` is a fitted
    estimator, whose inputs, landmarks, units and label prior stay fixed, or a `Program` with its
    `data`. Labels come from the program's own likelihood unless a `simulator` replaces it.

    Ranked are the first few entries of each parameter, and the log likelihood, which also exposes
    an engine that ignores the data.
    """
    if simulations < _FEWEST_SIMULATIONS:
        raise ValueError(
            f"the test needs at least {_FEWEST_SIMULATIONS} simulations, not {simulations}"
        )
    program, data, init = _problem(model, data)
    engine, seed = resolve_engine(inference), as_seed(random_state)
    rng, truths = np.random.default_rng(seed), sample_prior(program, data, simulations, seed)
    rows, diverged = [], 0
    for i in range(simulations):
        truth = {name: values[i : i + 1] for name, values in truths.items()}
        y = (simulator or program.likelihood)(NUMPY, truth, data).sample(rng)[0]
        simulated = {**data, "y": y}
        if simulator and np.isneginf(program.likelihood(NUMPY, truth, data).log_prob(y)).any():
            raise ValueError(
                "the simulator gave a label that the model holds impossible, so there is no "
                "posterior to check: keep its labels within the model's bounds"
            )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            posterior = engine.fit(program, simulated, seed=int(rng.integers(2**31)), init=init)
        diverged += bool(posterior.diagnostics.divergences)
        rows.append(_ranks(program, simulated, truth, posterior.thinned(_RANKED), rng))
    fixed = [name for name, values in _entries(truths).items() if np.ptp(values) == 0]
    return _judge(pd.DataFrame(rows).drop(columns=fixed), engine.name, diverged)


def _problem(model: Any, data: Data | None) -> tuple[Program, Data, Init]:
    if isinstance(model, Program) != (data is not None):
        raise ValueError("pass a fitted estimator alone, or a Program together with its data")
    if data is not None:
        return model, data, None
    fit, purpose = fitted(model), "simulation_calibration"
    fit.training_data(purpose).require_exact(purpose)
    problem = fit.problem(purpose)
    data = {name: None if name in _SHORTCUTS else v for name, v in problem.data.items()}
    if "weight" in data:
        # Every simulated label is an independent and sound one, whatever the real one was.
        data["weight"] = np.ones(len(data["y"]))
    return model.program, data, problem.init


def _entries(draws: Parameters) -> dict[str, np.ndarray]:
    return {
        f"{name}{list(at) if at else ''}": draws[name][:, *at]
        for name in reported(draws)
        for at in list(np.ndindex(draws[name].shape[1:]))[:_ENTRIES_PER_PARAMETER]
    }


def _ranks(
    program: Program, data: Data, truth: Parameters, draws: Parameters, rng: np.random.Generator
) -> dict[str, float]:
    """Each rank is spread evenly over its cell and its ties, so that it is exactly uniform."""
    both = {name: np.concatenate([truth[name], draws[name]]) for name in truth}
    fit = program.likelihood(NUMPY, both, data).log_prob(data["y"]).sum(axis=1)
    return {
        name: (np.sum(v < v[0]) + rng.random() * np.sum(v == v[0])) / len(v)
        for name, v in (_entries(both) | {"log likelihood": fit}).items()
    }


def _judge(ranks: pd.DataFrame, engine: str, diverged: int) -> SimulationCalibration:
    columns = {
        "mean_rank": ranks.mean(),
        "coverage": ((ranks - 0.5).abs() <= 0.45).mean(),
        "p_value": ranks.apply(lambda column: uniformity(column.to_numpy())),
    }
    table = pd.DataFrame(columns).rename_axis("quantity")
    failed = table.index[table["p_value"] < SIGNIFICANCE / len(table)]
    verdict = (
        f"Failed: the ranks of {', '.join(failed)} are not uniform."
        if len(failed)
        else "Passed: the ranks are consistent with a uniform distribution."
    )
    divergences = f", {diverged:,} of them with divergences" if diverged else ""
    notes = [f"{len(ranks):,} simulations, inferred by {engine}{divergences}.", verdict]
    return SimulationCalibration(ranks, Findings.of(table, notes, verdict=verdict), failed.empty)
