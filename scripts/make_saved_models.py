"""Save small models of every kind, with their predictions, for later versions to open.

    python scripts/make_saved_models.py FOLDER

Run it once for each new format version, into a new folder under tests/prob/archive/saved. Never
rerun it into an old folder: those files stand for the ones that users hold. The tests use `read`
and `answers` to put the same questions to a loaded model.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import bpd_prob as bp

ROWS = 6
LEVELS = [0.05, 0.5, 0.95]


def write_data(folder):
    """A long table of 30 bags, and a table with a skewed label and noise that varies."""
    rng = np.random.default_rng(0)
    level, region = 0.5 + rng.gamma(4.0, size=30), rng.choice(["north", "south"], 30)
    bag = np.repeat(np.arange(30), rng.integers(3, 14, 30))
    x = rng.normal(level[bag])
    share = np.round(0.7 / (1 + np.exp(2 - level / 2 + rng.normal(0, 0.1, 30))), 3)
    other = np.round((1 - share) * rng.uniform(0.3, 0.5, 30), 3)
    samples = {
        "bag": [f"b{number:02}" for number in bag],
        "x": x,
        "z": rng.normal(0, 0.3 + level[bag] / 4),
        "kind": np.where(x + rng.normal(size=len(bag)) > 4.5, "high", "low"),
        "w": rng.uniform(0.5, 2, len(bag)),
        "region": region[bag],
        "area": rng.normal(level)[bag],
        "y": level[bag],
        "y2": (np.abs(level - 4) + rng.normal(0, 0.2, 30))[bag],
        "a": share[bag],
        "b": other[bag],
        "c": (1 - share - other)[bag],
    }
    pd.DataFrame(samples).round(3).to_csv(folder / "bags.csv", index=False)

    y, noisy = 0.5 + rng.gamma(2.0, 1.5, 400), rng.random(400) < 0.4
    table = {
        "u": y + rng.normal(size=400) * np.where(noisy, 2.5, 0.5),
        "v": np.log(y) + rng.normal(0, 0.8, 400),
        "noisy": noisy.astype(int),
        "gaps": np.where(rng.random(400) < 0.2, np.nan, rng.normal(y, 3)),
        "town": np.where(y + rng.normal(0, 2, 400) > 4, "Ely", rng.choice(["Rye", "Wells"], 400)),
        "y": y,
    }
    table["y2"] = table["v"] + rng.normal(0, 0.5, 400)
    pd.DataFrame(table).round(3).to_csv(folder / "table.csv", index=False)


def read(folder, data):
    """The inputs and labels that go by the name `data`."""
    labels = {"vector": ["y", "y2"], "shares": ["a", "b", "c"]}.get(data.split()[0], "y")
    if "bags" in data:
        columns = {"features": ["x", "z"] if "array" in data else ["x", "z", "kind"]}
        if "survey" in data:
            columns |= {"weight": "w", "covariates": ["region", "area"]}
        X, y = bp.read_bags(folder / "bags.csv", bag="bag", label=labels, **columns)
        if "array" in data:
            return [X.samples(i).to_numpy() for i in range(len(X))], y.to_numpy()
        return X, y
    features = ["u", "v", "noisy"] + (["gaps", "town"] if "mixed" in data else [])
    X, y = bp.read_table(folder / "table.csv", label=labels, features=features)
    X, y = (X, y) if "long" in data else (X[:120], y[:120])
    if "dated" in data:
        hours = pd.date_range("2020-03-28", periods=len(X), freq="h", tz="dateutil/Europe/Paris")
        X, y = X.set_axis(hours), y.set_axis(hours)
    if "noise" in data:
        X = X[::-1].set_axis(X.index)
    return (X.to_numpy(), y.to_numpy()) if "array" in data else (X, y)


def answers(model, X, y, question):
    """What a model says of the first rows, under the target that `question` names."""
    stated = {
        "own": None,
        "uniform": bp.priors.Uniform(1.0, 9.0),
        "mixture": bp.priors.GaussianMixture([0.6, 0.4], [3.0, 6.0], [1.0, 2.0]),
        "independent": bp.priors.Independent([bp.priors.Uniform(-2, 14), bp.priors.Uniform(-3, 9)]),
    }
    dist = model.predict_dist(X[:ROWS], target=stated.get(question, question))
    return {
        "mean": dist.mean(),
        "std": dist.std(),
        "quantiles": dist.quantile(LEVELS),
        "log_prob": dist.log_prob(np.asarray(y)[:ROWS]),
    }


def cases(folder):
    """Each file's name, with its unfitted model and the name of its data."""
    from gpytorch import kernels
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.frozen import FrozenEstimator
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import KFold
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    priors, quick = bp.priors, {"inference": bp.Laplace(draws=32)}
    few, svi = {"n_landmarks": 4}, bp.SVI(draws=32)
    X, y = read(folder, "long table")
    bags, labels = read(folder, "bags")
    shift = bp.estimate_shift(bp.BLR(**few, random_state=0).fit(bags, labels), bags[labels > 4])
    frozen = FrozenEstimator(Ridge().fit(X[200:], y[200:]))
    pipeline = make_pipeline(StandardScaler(), Ridge())
    forest = RandomForestRegressor(3, max_depth=3)
    mixture = priors.GaussianMixture([0.5, 0.5], [3.0, 7.0], [2.0, 1.0])
    box = priors.Independent([priors.Uniform(-1, 15), priors.GaussianMixture([1.0], [1.0], [4.0])])
    scaled = kernels.ScaleKernel(kernels.MaternKernel(nu=1.5))
    nuts = bp.NUTS(draws=300, warmup=300, chains=2)
    logged = {"bounds": (0, None), "label_scale": "log", "target": "balanced"}

    def debiased(*learner, **options):
        return bp.DebiasedRegressor(*learner, **quick | options)

    def linear_bags(**options):
        return bp.BagRegressor(nonlinear=False, **few | quick | options)

    return {
        "rbf-exact": (bp.RBFNetwork(n_landmarks=None), "bags"),
        "rbf-vector": (bp.RBFNetwork(**few, penalty=0.1), "vector bags"),
        "rbf-laplace": (bp.RBFNetwork(**few, **quick, target=priors.Uniform(1, 10)), "bags"),
        "blr-survey": (bp.BLR(**few, use_bag_size=True, bounds=(0, 15)), "survey bags"),
        "blr-arrays": (bp.BLR(**few, kernel="matern", inference="map"), "array bags"),
        "blr-svi": (bp.BLR(**few, inference=svi, target=mixture), "bags"),
        "blr-shift": (bp.BLR(**few, **quick, target=shift), "bags"),
        "blr-kernel": (bp.BLR(**few, **quick, kernel=scaled, **logged), "bags"),
        "shrinkage-learned": (bp.Shrinkage(**few, learn=True, representers=3), "bags"),
        "shrinkage-vector": (bp.Shrinkage(**few, prior_covariance="rbf"), "vector survey bags"),
        "bdr-binned": (bp.BDR(**few, **quick, target=priors.Binned.fit(y)), "survey bags"),
        "bdr-empirical": (bp.BDR(**few, inference=svi, target=priors.Empirical.fit(y)), "bags"),
        "bag-forest": (bp.BagRegressor(**few, **quick), "vector survey bags"),
        "bag-survey": (bp.BagRegressor(**few, inference=svi, bounds=(0, 15)), "survey bags"),
        "bag-shares": (linear_bags(embedding="additive"), "shares bags"),
        "bag-independent": (linear_bags(embedding="joint", target=box), "vector bags"),
        "bag-arrays": (linear_bags(inference="map", point="median", **logged), "array bags"),
        "bag-nuts": (linear_bags(embedding="additive", inference=nuts, target=shift), "bags"),
        "pd-mixed": (bp.BayesianPD(**quick, bounds=(0, 25)), "mixed table"),
        "pd-bmc": (bp.BayesianPD("bmc", inference="map"), "array table"),
        "pd-bni": (bp.BayesianPD("bni", inference=svi, **logged), "long table"),
        "pd-kernel": (bp.BayesianPD(**few, **quick, kernel="rbf", target=mixture), "table"),
        "pd-vector": (bp.BayesianPD(**quick, target=box), "vector table"),
        "pd-vector-bmc": (bp.BayesianPD("bmc", **quick, shared_noise=True), "vector table"),
        "pd-vector-bni": (bp.BayesianPD("bni", inference="map"), "vector table"),
        "pd-no-signal": (bp.BayesianPD(**quick), "noise table"),
        "debiased-default": (debiased(), "long mixed table"),
        "debiased-arrays": (debiased(cv=2, inference="map", **logged), "array table"),
        "debiased-pipeline": (debiased(pipeline, cv=KFold(3), bounds=(0, 25)), "long table"),
        "debiased-forest": (debiased(forest, inference=svi, point="median"), "array table"),
        "debiased-frozen": (debiased(frozen, target=mixture), "table"),
        "debiased-splitter": (debiased(cv=KFold(2), inference="map"), "dated table"),
        "debiased-wrapped": (debiased(bp.BayesianPD(inference="map"), cv=2), "table"),
        "debiased-no-signal": (debiased(Ridge()), "noise table"),
    }


COMMANDS = {
    "cli-bags": (
        "bags.csv --bag bag --label y --features x,z,kind --weight w --covariates region,area "
        "--n-landmarks 4 --draws 32",
        "survey bags",
    ),
    "cli-table": (
        "table.csv --label y --drop y2 --model bayesian-pd --draws 32",
        "long mixed table",
    ),
}


def record(folder, model, data):
    """The answers of a model to every question that suits its labels."""
    X, y = read(folder, data)
    questions = ["own", "train", "balanced", "uniform", "mixture"]
    if np.ndim(y) == 2:
        swaps = isinstance(model, bp.BagRegressor | bp.BayesianPD)
        questions = questions[: 3 if swaps else 1] + ["independent"] * (swaps and "vector" in data)
    found = {question: answers(model, X, y, question) for question in questions}
    return {"estimator": type(model).__name__, "data": data, "answers": found}


def main(folder):
    folder.mkdir(parents=True)
    write_data(folder)
    records = {}
    for name, (model, data) in cases(folder).items():
        model.set_params(random_state=0).fit(*read(folder, data))
        model.save(folder / f"{name}.bpd", training_data=True)
        records[name] = record(folder, model, data)
    for name, (arguments, data) in COMMANDS.items():
        command = [sys.executable, "-m", "bpd_prob.cli", "fit", *arguments.split()]
        subprocess.run([*command, "-o", f"{name}.bpd"], cwd=folder, check=True)
        records[name] = record(folder, bp.load(folder / f"{name}.bpd"), data)
    digits = np.vectorize(lambda value: float(f"{value:.9g}"))
    lines = [
        f'"{name}": {json.dumps(each, default=lambda array: digits(array).tolist())}'
        for name, each in records.items()
    ]
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
