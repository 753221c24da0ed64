"""Rows in order of time or by patient: coverage and error, beside conformal LightGBM.

    python benchmarks/dependent.py --data DIR

DIR holds series/. Each model trains on the earlier rows, or on two thirds of the patients, less a
random 15% that are the "same" rows. `DebiasedRegressor` is told nothing of the dependence. The peer
takes the 90% quantile of its absolute errors in time-ordered or grouped folds. Default CatBoost is
the yardstick for the time of a fit.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from harness import header, row
from lightgbm import LGBMRegressor
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

import bpd_prob as bp


def tasks(data: Path, rng: np.random.Generator) -> dict:
    """For each name: the table, a mark on its new rows, and any groups, for the peer."""
    air, power, visits = (
        pd.read_csv(data / f"series/{name}.csv.gz")
        for name in ("beijing_pm25", "electricity", "patient_visits")
    )
    year, patient = air.pop("year"), visits.pop("group").to_numpy()
    patients = rng.permutation(np.unique(patient))
    return {
        "Beijing, next year": (air, (year > year.min()).to_numpy(), None),
        "Electricity, later months": (power, np.arange(len(power)) >= 6000, None),
        "Visits, new patients": (visits, np.isin(patient, patients[::3]), patient),
    }


def conformal(X, y, train, groups):
    """Predictions for all rows, and the half width of their intervals."""
    x, errors = pd.get_dummies(X).to_numpy(float), []
    splitter = TimeSeriesSplit() if groups is None else GroupKFold()
    for a, b in splitter.split(train, groups=None if groups is None else groups[train]):
        model = LGBMRegressor(verbose=-1).fit(x[train[a]], y[train[a]])
        errors += list(np.abs(model.predict(x[train[b]]) - y[train[b]]))
    return LGBMRegressor(verbose=-1).fit(x[train], y[train]).predict(x), np.quantile(errors, 0.9)


def one_run(table, is_new, groups, rng):
    X, y = table.drop(columns="y"), table["y"].to_numpy()
    is_same = ~is_new & (rng.random(len(y)) < 0.15)
    train, found = np.flatnonzero(~is_new & ~is_same), {}

    def scores(point, low, high, claimed=np.nan, seconds=np.nan):
        inside, errors = 100 * ((low <= y) & (y <= high)), np.abs(point - y)
        return [
            inside[is_new].mean(),
            inside[is_same].mean(),
            errors[is_new].mean(),
            claimed,
            seconds,
        ]

    start = time.perf_counter()
    boosting = CatBoostRegressor(verbose=0, allow_writing_files=False)
    boosting.fit(pd.get_dummies(X).iloc[train], y[train])
    unit = time.perf_counter() - start
    for name, cv in {"default": None, "cv=TimeSeriesSplit": TimeSeriesSplit()}.items():
        if cv is None or groups is None:
            start = time.perf_counter()
            model = bp.DebiasedRegressor(target="train", cv=cv, random_state=0)
            model.fit(X.iloc[train], y[train])
            seconds, dist = time.perf_counter() - start, model.predict_dist(X)
            claimed = model.tradeoff_.at["target='train'", "MAE"]
            found[name] = scores(dist.mean(), *dist.interval(0.9), claimed, seconds / unit)
    point, half = conformal(X, y, train, groups)
    found["LightGBM, conformal"] = scores(point, point - half, point + half)
    return pd.DataFrame(found).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bp.DataNotice)
    runs = {}
    for seed in range(options.seeds):
        rng = np.random.default_rng(seed)
        for name, task in tasks(options.data, rng).items():
            runs.setdefault(name, []).append(one_run(*task, rng))
    columns = "Covers new, %", "Covers same, %", "MAE on new", "tradeoff_", "Fit / CatBoost"
    header("Data", "Model", *columns)
    for name, tables in runs.items():
        for model, values in (sum(tables) / len(tables)).iterrows():
            row(name, model, *("" if np.isnan(value) else f"{value:.3g}" for value in values))


if __name__ == "__main__":
    main()
