"""Censored labels: held-out NLL beside a Tobit model, a log-normal model and XGBoost's AFT.

    python benchmarks/censored.py --data DIR

DIR holds incomplete/rotterdam.csv.gz, incomplete/wells.csv.gz and tables/cps1988.csv.gz. All models
have default settings and the same five folds. A label is scored by the probability of its limits,
and an exact one by that of a step around it, so that densities and masses compare. The
two linear models are fitted by maximum likelihood. XGBoost chooses its scale and its number of
trees on a fifth of the training rows.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, special
from sklearn.model_selection import KFold

import bpd_prob as bp

_BRACKETS = np.array([0, 200, 400, 600, 900, 1500, np.inf])
_CAP = 825.0


def tasks(data: Path) -> dict:
    """For each name: the features, the labels, and the step that exact labels are scored by."""
    X, y = bp.read_table(data / "incomplete/rotterdam.csv.gz", "y", event="event")
    found = {"rotterdam": (X, y.by_position(), 1.0)}
    X = pd.read_csv(data / "incomplete/wells.csv.gz")
    y, below = X.pop("y").to_numpy(), X.pop("below_limit").to_numpy() == 1
    found["wells"] = X, bp.Censored(np.where(below, -np.inf, y), y, strict=below), 1.0
    X = pd.read_csv(data / "tables/cps1988.csv.gz")
    y = X.pop("y").to_numpy()
    capped = bp.Censored(np.minimum(y, _CAP), np.where(y > _CAP, np.inf, y))
    found["wages, top-coded"] = X, capped, 50.0
    at = np.searchsorted(_BRACKETS, y)
    found["wages in brackets"] = X, bp.Censored(_BRACKETS[at - 1], _BRACKETS[at]), 0.0
    return found


def widened(y: bp.Censored, step: float) -> bp.Censored:
    """Each exact label as the step around a multiple of `step`, which a strict limit excludes."""
    if not step:
        return y
    middle, inward = step * np.round(np.where(y.is_exact, y.low, 0) / step), y.strict * step / 2
    low = np.where(y.is_exact, middle - step / 2, y.low + inward)
    return bp.Censored(low, np.where(y.is_exact, middle + step / 2, y.high - inward))


def _nll(limits: np.ndarray, loc: np.ndarray, scale: float) -> np.ndarray:
    low, high = (limits - loc) / scale
    low, high = np.where(low > 0, [-high, -low], [low, high])
    return -np.log(np.maximum(special.ndtr(high) - special.ndtr(low), 1e-16))


def _limits(y: bp.Censored, step: float, in_logs: bool) -> np.ndarray:
    y = widened(y, step)
    with np.errstate(divide="ignore"):
        return np.log(np.maximum([y.low, y.high], 0.0)) if in_logs else np.array([y.low, y.high])


def _matrices(X: pd.DataFrame, new: pd.DataFrame) -> list[np.ndarray]:
    both = pd.get_dummies(pd.concat([X, new]), drop_first=True).to_numpy(float)
    own = both[: len(X)]
    return np.split((both - own.mean(axis=0)) / (own.std(axis=0) + 1e-9), [len(X)])


def linear(X, y, new, truth, step, in_logs):
    x, new = (np.c_[np.ones(len(each)), each] for each in _matrices(X, new))
    limits = _limits(y, step, in_logs)
    finite = limits[np.isfinite(limits)]
    mean, sd = finite.mean(), finite.std()

    def loss(theta):
        return _nll((limits - mean) / sd, x @ theta[1:], np.exp(theta[0])).mean()

    theta = optimize.minimize(loss, np.zeros(1 + x.shape[1])).x
    return _nll((_limits(truth, step, in_logs) - mean) / sd, new @ theta[1:], np.exp(theta[0]))


def aft(X, y, new, truth, step):
    import xgboost

    (x, new), limits = _matrices(X, new), _limits(y, step, True)
    parts, fits = [], []
    for at in (np.arange(len(x)) % 5 > 0, np.arange(len(x)) % 5 == 0):
        low, high = np.exp(limits[:, at])
        parts.append(xgboost.DMatrix(x[at], label_lower_bound=low, label_upper_bound=high))
    options = {"objective": "survival:aft", "max_depth": 3, "eta": 0.05}
    options["base_score"] = np.exp(np.median(limits[np.isfinite(limits)]))
    stopping = {"evals": [(parts[1], "held")], "early_stopping_rounds": 30, "verbose_eval": False}
    for scale in (0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8):
        own = options | {"aft_loss_distribution_scale": scale}
        model = xgboost.train(own, parts[0], 1000, **stopping)
        predict = partial(model[: model.best_iteration + 1].predict, output_margin=True)
        # XGBoost's own metric hardly depends on the scale.
        fits.append((_nll(limits[:, at], predict(parts[1]), scale).mean(), scale, predict))
    _, scale, predict = min(fits)
    return _nll(_limits(truth, step, True), predict(xgboost.DMatrix(new)), scale)


def ours(kind):
    def run(X, y, new, truth, step):
        dist = kind(target="train", random_state=0).fit(X, y).predict_dist(new)
        return -dist.log_prob(widened(truth, step))

    return run


MODELS = {
    "DebiasedRegressor": ours(bp.DebiasedRegressor),
    "BayesianPD": ours(bp.BayesianPD),
    "Tobit": lambda *task: linear(*task, in_logs=False),
    "log-normal": lambda *task: linear(*task, in_logs=True),
    "XGBoost AFT": aft,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    options = parser.parse_args()
    warnings.simplefilter("ignore", bp.DataNotice)
    for task, (X, y, step) in tasks(options.data).items():
        folds, first = list(KFold(5, shuffle=True, random_state=options.seed).split(X)), None
        print(f"{task}: {y.describe()}")
        for name in options.models:
            start = time.perf_counter()
            runs = (MODELS[name](X.iloc[a], y[a], X.iloc[b], y[b], step) for a, b in folds)
            nll, seconds = np.concatenate(list(runs)), (time.perf_counter() - start) / len(folds)
            first = nll if first is None else first
            gap = f"{np.mean(nll - first):+.3f} ± {np.std(nll - first) / len(nll) ** 0.5:.3f}"
            print(f"  {name:18} NLL {nll.mean():.3f} ({gap})  {seconds:.2f} s a fold", flush=True)


if __name__ == "__main__":
    main()
