"""The jobs of `sweep.py`. Each takes a size and yields named steps, which are run in order."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd

import bpd_prob as bp

BAG_MODELS = ("RBFNetwork", "BLR", "Shrinkage", "BDR", "BagRegressor")
TABLE_MODELS = ("BayesianPD", "DebiasedRegressor")
RECOMMENDED = ("BagRegressor", "DebiasedRegressor")
RIVALS = {True: "bag-regressor,blr", False: "debiased,bayesian-pd"}
ENGINES = ("map", "laplace", "svi", "nuts")
FAST_GZIP = {"method": "gzip", "compresslevel": 1}
WARM_UP_SIZE = 60


def long_table(sizes, features=5):
    """Skewed labels that shift one feature, stretch another and tilt a category."""
    rng = np.random.default_rng(0)
    bag = np.repeat(np.arange(len(sizes)), sizes)
    y = rng.gamma(3.0, size=len(sizes))[bag]
    x = rng.standard_t(6, (len(bag), features))
    x[:, -1] *= np.sqrt(y)
    x[:, 0] += y
    frame = pd.DataFrame(x).add_prefix("x")
    if features > 1:
        frame["kind"] = pd.Categorical.from_codes(rng.binomial(2, y / (y + 3)), ["a", "b", "c"])
    return frame.assign(bag=bag, y=y + rng.normal(0, 0.3, len(sizes))[bag])


def usual_sizes(n):
    """From 1 to a few thousand, and about 100 on average."""
    return np.ceil(np.random.default_rng(1).lognormal(4.0, 1.1, n)).astype(int)


def bags(n, sizes=usual_sizes, features=5):
    return bp.read_bags(long_table(sizes(n), features), bag="bag", label="y")


def table(n, features=5):
    return bp.read_table(long_table(np.ones(n, int), features), label="y", drop=["bag"])


def examples(name, n):
    return table(n) if name in TABLE_MODELS else bags(n)


def estimator(name, n):
    (X, y), model = examples(name, n), getattr(bp, name)(random_state=0)
    other = "train" if name in TABLE_MODELS else "balanced"
    yield "fit", lambda: model.fit(X, y)
    yield "predict", lambda: model.predict(X)
    yield "to_frame", lambda: model.predict_dist(X).to_frame()
    yield f"to_frame, target={other}", lambda: model.predict_dist(X, other).to_frame()
    yield "log_prob", lambda: model.predict_dist(X).log_prob(y)
    yield "sample(100)", lambda: model.predict_dist(X).sample(100)
    yield "save", lambda: model.save("model.bpd")
    yield "load", lambda: bp.load("model.bpd")
    if name in RECOMMENDED:
        yield "summary", lambda: repr(model.summary())
        yield "to_arviz(draws=200)", lambda: model.to_arviz(draws=200)
        yield "estimate_shift", lambda: bp.estimate_shift(model, X)
        yield "decompose", lambda: bp.analysis.decompose(model, X)


def aggregates(n):
    X, y = bp.datasets.make_vote_shares(n, sizes=200, random_state=0)
    model, y = bp.AggregateRegressor(random_state=0), y["left"]
    yield "fit", lambda: model.fit(X, y)
    yield "to_frame", lambda: model.predict_dist(X).to_frame()
    yield "predict_subgroups", lambda: model.predict_subgroups(X, "sex", y).to_frame()
    yield "predict_samples", lambda: model.predict_samples(X[:50], y[:50]).mean()


def engines(name, n):
    X, y = examples(name, n)
    model, refits = getattr(bp, name)(inference="map", random_state=0).fit(X, y), {}
    for engine in ENGINES if n > WARM_UP_SIZE else ["laplace"]:
        yield f"refit, {engine}", lambda e=engine: refits.update({e: model.refit(e)})
        yield f"to_frame, {engine}", lambda e=engine: refits[e].predict_dist(X).to_frame()


def analyses(name, n):
    (X, y), half = examples(name, 2 * n), np.arange(2 * n) < n
    model = getattr(bp, name)(random_state=0).fit(X[half], y[half])
    rival = bp.BayesianPD() if name in TABLE_MODELS else bp.BLR()
    yield "compare, 2 models, 5 folds", lambda: bp.compare([model, rival], X[half], y[half])
    yield "report", lambda: bp.report(model, X[~half], y[~half], "report.html")


def reading(n):
    frame = long_table(usual_sizes(n))
    for name in ("bags.csv", "bags.csv.gz"):
        frame.to_csv(name, index=False, compression=FAST_GZIP if name.endswith("gz") else None)
    frame.to_parquet("bags.parquet")
    frame.to_feather("bags.feather")
    frame.to_json("bags.jsonl", orient="records", lines=True)
    yield "pandas.read_csv, for scale", lambda: pd.read_csv("bags.csv")
    for source in ("bags.csv", "bags.csv.gz", "bags.parquet", "bags.feather", "bags.jsonl"):
        yield f"read_bags, {source}", partial(bp.read_bags, source, bag="bag", label="y")
    yield (
        "read_bags, streamed",
        partial(bp.read_bags, "bags.csv", bag="bag", label="y", stream=True),
    )
    yield "read_bags, DataFrame", partial(bp.read_bags, frame, bag="bag", label="y")
    yield "read_table, bags.csv", partial(bp.read_table, "bags.csv", label="y", drop=["bag"])


def office_files(n):
    import pyreadstat

    frame = long_table(np.ones(n, int)).drop(columns="bag").astype({"kind": object})
    frame.to_excel("rows.xlsx", index=False)
    frame.to_stata("rows.dta", write_index=False)
    pyreadstat.write_sav(frame, "rows.sav")
    pyreadstat.write_xport(frame, "rows.xpt")
    for source in ("rows.xlsx", "rows.dta", "rows.sav", "rows.xpt"):
        yield f"read_table, {source}", partial(bp.read_table, source, label="y")


def labels(n):
    rng = np.random.default_rng(0)
    y, pair = rng.gamma(3.0, size=n), rng.gamma(3.0, size=(n, 2))
    pred, prior = y + rng.normal(size=n), bp.priors.GaussianMixture.fit(y)
    for kind in (bp.priors.GaussianMixture, bp.priors.Binned, bp.priors.Empirical):
        yield f"{kind.__name__}.fit", partial(kind.fit, y)
    yield "GaussianMixture.fit, 2 dimensions", partial(bp.priors.GaussianMixture.fit, pair)
    yield "label_weights", partial(bp.reweighting.label_weights, y)
    for output in ("mean", "mode"):
        yield f"adjust, {output}", partial(bp.adjust, pred, prior, noise=0.8, output=output)
    yield "adjust, tuned", partial(bp.adjust, pred, prior, calibration=(pred, y))
    yield "balanced_mae", partial(bp.metrics.balanced_mae, y, pred)
    yield "errors_by_shot", partial(bp.metrics.errors_by_shot, y, pred, y)
    yield "bootstrap", partial(bp.metrics.bootstrap, bp.metrics.balanced_mae, y, pred)


def scores(n):
    X, y = table(n)
    model = bp.BayesianPD(random_state=0).fit(X[:1000], y[:1000])
    for metric in (bp.metrics.nll, bp.metrics.coverage, bp.metrics.crps):
        yield metric.__name__, lambda m=metric: m(y, model.predict_dist(X))


def losses(n):
    import torch

    y = torch.tensor(np.random.default_rng(0).gamma(3.0, size=n), dtype=torch.float32)
    pred = (y + 0.3 * y.cos()).requires_grad_()
    mixture, bins = bp.priors.GaussianMixture.fit(y), bp.priors.Binned.fit(y)
    for loss in (bp.losses.GAILoss(mixture), bp.losses.BNILoss(bins), bp.losses.BMCLoss()):
        yield type(loss).__name__, lambda each=loss: each(pred, y).backward()
    histogram = bp.losses.HistogramLoss(bins)
    logits = torch.zeros(n, histogram.n_outputs, requires_grad=True)
    yield "HistogramLoss", lambda: histogram(logits, y).backward()


def command(arguments):
    line = [sys.executable, "-m", "bpd_prob.cli", *arguments.split()]
    return lambda: subprocess.run(line, check=True, capture_output=True)


def commands(bagged, n):
    frame = long_table(usual_sizes(2 * n) if bagged else np.ones(2 * n, int))
    for name, rows in frame.groupby(np.where(frame["bag"] < n, "old.csv", "new.csv")):
        rows.drop(columns=[] if bagged else "bag").to_csv(name, index=False)
    data = "old.csv --label y" + " --bag bag" * bagged
    yield "fit", command(f"fit {data} -o model.bpd")
    yield "predict", command("predict model.bpd new.csv -o predictions.csv")
    yield "evaluate", command(f"evaluate {data}")
    yield "report", command("report model.bpd new.csv -o report.html")
    yield "compare, 2 models", command(f"compare {data} --model {RIVALS[bagged]}")
    if bagged:
        yield "fit --model bdr", command(f"fit {data} --model bdr -o model.bpd")
        yield "the same, compiled already", command(f"fit {data} --model bdr -o model.bpd")
        yield "fit --model aggregate", command(f"fit {data} --model aggregate -o model.bpd")
        yield "subgroups", command("subgroups model.bpd old.csv --by kind -o subgroups.csv")


def fit_and_predict(names, make, n):
    X, y = make(n)
    for name in names:
        model = getattr(bp, name)(random_state=0)
        yield f"{name}, fit", partial(model.fit, X, y)
        yield f"{name}, to_frame", lambda m=model: m.predict_dist(X).to_frame()


def on_bags(sizes=usual_sizes, features=5, names=BAG_MODELS):
    return partial(fit_and_predict, names, partial(bags, sizes=sizes, features=features))


def on_table(features):
    return partial(fit_and_predict, TABLE_MODELS, partial(table, features=features))


def usual(name):
    return 10_000 if name in TABLE_MODELS else 1000


WITHOUT_NUTS = [name for name in BAG_MODELS if name != "BDR"]

# A name, its job, and the job's usual size in bags, rows or labels.
USUAL = {
    "reading": (reading, 5000),
    "reading, office files": (office_files, 10_000),
    **{name: (partial(estimator, name), usual(name)) for name in BAG_MODELS + TABLE_MODELS},
    "AggregateRegressor": (aggregates, 1000),
    **{f"engines, {name}": (partial(engines, name), 300) for name in RECOMMENDED},
    **{f"analysis, {name}": (partial(analyses, name), usual(name)) for name in RECOMMENDED},
    "labels": (labels, 100_000),
    "scores": (scores, 10_000),
    "losses": (losses, 100_000),
    "bpd, bags": (partial(commands, True), 300),
    "bpd, table": (partial(commands, False), 2000),
}
AWKWARD = {
    "50 bags": (on_bags(), 50),
    "10⁵ bags of 10": (on_bags(lambda n: np.full(n, 10), names=WITHOUT_NUTS), 100_000),
    "1,500 bags, all sizes distinct": (on_bags(lambda n: np.arange(n) + 1), 1500),
    "300 bags, one of 3 × 10⁶": (on_bags(lambda n: np.r_[10_000 * n, usual_sizes(n - 1)]), 300),
    "1,000 bags, 1 feature": (on_bags(features=1), 1000),
    "500 bags of 20, 4,096 features": (on_bags(lambda n: np.full(n, 20), 4096), 500),
    "50 rows": (on_table(5), 50),
    "10⁶ rows": (on_table(5), 1_000_000),
    "2,000 rows, 512 features": (on_table(512), 2000),
    "1,000 rows, 4,096 features": (on_table(4096), 1000),
    "200 rows, 20,000 features": (on_table(20_000), 200),
}
