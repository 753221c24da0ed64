"""The poster's other tasks: the entropy of a projection, and vote shares.

python benchmarks/bag_tasks.py entropy votes
"""

import argparse

import numpy as np
import pandas as pd
from real_bags import PEERS, summaries
from scipy import stats
from sklearn.model_selection import cross_val_predict

import bpd_prob as bp

MODELS = (bp.RBFNetwork, bp.BLR, bp.Shrinkage, bp.BDR, bp.BagRegressor)


def show(title, rows):
    """Each method's mean over the splits, with the standard deviation in brackets."""
    groups = pd.DataFrame(rows).groupby("method", sort=False)
    means, sds = groups.mean(), groups.std()
    print(f"\n| {title} | {' | '.join(means)} |\n|---" + "|---" * means.shape[1] + "|")
    for name in means.index:
        cells = zip(means.loc[name], sds.loc[name], strict=True)
        texts = ("" if np.isnan(mean) else f"{mean:.3f} ({sd:.3f})" for mean, sd in cells)
        print(f"| {name} | {' | '.join(texts)} |", flush=True)


def rms(errors):
    return np.sqrt(np.mean(errors**2))


def scored(method, y, mean, log_prob=np.nan):
    return {"method": method, "RMSE": rms(y - mean), "NLL": -np.mean(log_prob)}


def bag_models(X, y, train, test, seed):
    for model in MODELS:
        dist = model(random_state=seed).fit(X[train], y[train]).predict_dist(X[test])
        yield scored(model.__name__, y[test], dist.mean(), dist.log_prob(y[test]))


def table_of(X):
    parts = [pd.get_dummies(X.samples(i), dtype=float).assign(bag=i, y=0) for i in range(len(X))]
    return summaries(pd.concat(parts).fillna(0.0))


def entropy():
    rows = []
    for seed in range(3):
        X, y = bp.datasets.make_entropy_bags(1000, random_state=seed)
        y, table, (train, test) = y.to_numpy(), table_of(X), np.split(np.arange(1000), 2)
        for name, make in PEERS.items():
            mean = make(seed).fit(table[train], y[train]).predict(table[test])
            sd = np.std(y[train] - cross_val_predict(make(seed), table[train], y[train], cv=3))
            rows.append(scored(name, y[test], mean, stats.norm.logpdf(y[test], mean, sd)))
        rows += bag_models(X, y, train, test, seed)
    show("Entropy", rows)


def votes():
    bags, subgroups = [], []
    for seed in range(3):
        X, y, truth = bp.datasets.make_vote_shares(600, truth_by="sex", random_state=seed)
        y, table, (train, test) = y.to_numpy(), table_of(X), np.split(np.arange(600), 2)
        for name, make in PEERS.items():
            mean = [make(seed).fit(table[train], v[train]).predict(table[test]) for v in y.T]
            bags.append({"method": name, "RMSE": rms(np.transpose(mean) - y[test])})
        for model in (bp.BLR, bp.Shrinkage, bp.BagRegressor):
            fitted = model(random_state=seed).fit(X[train], y[train])
            bags.append({"method": model.__name__, "RMSE": rms(fitted.predict(X[test]) - y[test])})
        groups = fitted.predict_subgroups(X[test], by="sex")
        truth, (low, high) = truth.loc[groups.index].to_numpy(), groups.interval(0.9)
        parents = y[X.ids.get_indexer(groups.index.get_level_values(0))]
        subgroups += [
            {"method": "the county's own shares", "RMSE": rms(parents - truth)},
            {
                "method": "predict_subgroups",
                "RMSE": rms(groups.mean() - truth),
                "90% coverage": np.mean((low <= truth) & (truth <= high)),
            },
        ]
    show("Vote shares", bags)
    show("Vote shares by sex", subgroups)


if __name__ == "__main__":
    TASKS = {task.__name__: task for task in (entropy, votes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    arguments = parser.parse_args()
    for chosen in arguments.tasks:
        TASKS[chosen]()
