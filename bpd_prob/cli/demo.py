"""`bpd demo`: both jobs on real data, in words for a newcomer."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bpd_prob as bp
from bpd_prob.cli.flags import Seed
from bpd_prob.cli.output import check_output

if TYPE_CHECKING:
    import numpy as np

# Every fourth aircraft is held out at random, and every fourth week of delays.
_HELD_OUT = 4
_ROWS_A_WEEK = 370
# Longer delays are too rare among the held-out rows to be reweighted to an even mix.
_EVEN = (0, 120)
_LEVEL = 0.9


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The report.")] = Path(
        "bpd-demo.html"
    ),
    seed: Seed = 0,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
) -> None:
    """Run both jobs on flights from New York, and write a report."""
    check_output(output)
    options = {"random_state": seed, "device": device}
    _aircraft(options)
    model, X, y, weeks = _delays(options)
    bp.report(model, X, y, output, groups=weeks, title="Departure delays at New York's airports")
    print(f"\nWrote a report on the last model to {output}. For your data, see bpd fit --help.")


def _aircraft(options: dict[str, Any]) -> None:
    import numpy as np

    X, y = bp.datasets.load_aircraft()
    test = np.random.default_rng(options["random_state"]).permutation(len(X)) % _HELD_OUT == 0
    _say(
        "1. Bags of samples: how many seats has an aircraft, judging by its flights?",
        f"Each of {len(X):,} aircraft is a bag of {X.sizes.min()} to {X.sizes.max()} flights "
        f"(distance, air time, hour) with one label. {test.sum():,} are held out for testing.",
    )
    models = {"BDR (the published model)": bp.BDR, "BagRegressor (recommended)": bp.BagRegressor}
    guess = np.full(test.sum(), y[~test].mean())
    rows = {"always the mean": {"RMSE, seats": f"{bp.metrics.rmse(y[test], guess):.1f}"}}
    for name, kind in models.items():
        dist = _fit(kind(**options), X[~test], y[~test]).predict_dist(X[test])
        low, high = dist.interval(_LEVEL)
        rows[name] = {
            "RMSE, seats": f"{bp.metrics.rmse(y[test], dist.mean()):.1f}",
            "90% intervals cover": f"{np.mean((low <= y[test]) & (y[test] <= high)):.0%}",
            "mean width": f"{np.mean(high - low):.0f}",
        }
    _show(
        rows,
        "RMSE is the typical error: lower is better. Honest 90% intervals hold the true number "
        "for about 90% of the aircraft; among honest ones, narrower is better.",
    )


def _delays(options: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the last model, and the held-out rows with their labels and weeks."""
    import numpy as np

    X, y = bp.datasets.load_delays()
    weeks = np.arange(len(X)) // _ROWS_A_WEEK
    test = weeks % _HELD_OUT == _HELD_OUT - 1
    _say(
        "2. Imbalanced labels: how late will this hour's departures be?",
        f"Each of {len(X):,} rows is an hour at an airport, with its weather, traffic and earlier "
        f"delay. Only {np.mean(y > 60):.0%} are over an hour late, so a plain model underrates "
        f"long delays. Every fourth week ({test.sum():,} rows) is held out for testing.",
    )
    models = {"BayesianPD (the published model)": bp.BayesianPD}
    models["DebiasedRegressor (recommended)"] = bp.DebiasedRegressor
    # Each model's "balanced" is its own, so an even target that both share is stated.
    even = bp.metrics.balancing_weights(y[test], bounds=_EVEN)
    mixes = {"usual": ("train", None), "even": (bp.priors.Uniform(*_EVEN), even)}
    rows: dict[str, dict[str, dict[str, str]]] = {mix: {} for mix in mixes}
    for name, kind in models.items():
        grouped = {"groups": weeks[~test]} if kind is bp.DebiasedRegressor else {}
        model = _fit(kind(**options), X[~test], y[~test], **grouped)
        for mix, (target, weights) in mixes.items():
            dist = model.predict_dist(X[test], target=target)
            rows[mix][name] = _scores(dist, y[test].to_numpy(), weights, even)
    _show(
        {(mix, name): scores for mix in rows for name, scores in rows[mix].items()},
        "One fit predicts for any mix of delays that it is told to expect, its target. Both "
        "models get the same two: the usual mix, and an even one from {} to {} minutes. MAE is "
        "the mean error in minutes over all hours, and even MAE counts short and long delays in "
        "that range equally: the target trades one for the other. The 90% intervals are judged "
        "on the mix that they expect.".format(*_EVEN),
    )
    return model, X[test], y[test], weeks[test]


def _scores(
    dist: "bp.Predictive", y: "np.ndarray", weights: "np.ndarray | None", even: "np.ndarray"
) -> dict[str, str]:
    """Errors over all hours and over an `even` mix, and coverage under the target's `weights`."""
    import numpy as np

    errors, inside = np.abs(dist.mean() - y), np.abs(2 * bp.analysis.pit(y, dist) - 1) <= _LEVEL
    return {
        "MAE": f"{errors.mean():.1f}",
        "even MAE": f"{np.average(errors, weights=even):.1f}",
        "90% intervals cover": f"{np.average(inside, weights=weights):.0%}",
    }


def _fit(model: Any, X: Any, y: Any, **options: Any) -> Any:
    print(f"   Fitting {type(model).__name__} ...", flush=True)
    found = model.fit(X, y, **options).posterior_.diagnostics
    line = f"{found.engine}: {'converged' if found.converged else 'did not converge'}"
    if found.r_hat is not None:
        line += (
            f"; R-hat {found.r_hat:.3f} (1 is ideal), {found.ess:,.0f} effective draws, "
            f"{found.divergences} divergences"
        )
    print(f"     {line}", flush=True)
    return model


def _say(heading: str, text: str) -> None:
    print(f"\n{heading}\n\n{_paragraph(text)}\n", flush=True)


def _show(rows: dict[Any, dict[str, str]], meaning: str) -> None:
    import pandas as pd

    table = pd.DataFrame.from_dict(rows, "index").to_string(na_rep="")
    print(f"\n{textwrap.indent(table, '   ')}\n\n{_paragraph(meaning)}", flush=True)


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 92, initial_indent="   ", subsequent_indent="   ")
