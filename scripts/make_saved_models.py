"""Save small models of every kind, with their predictions, for later versions to open.

    python scripts/make_saved_models.py FOLDER [NAME ...]

Run it for each new format version, into a new folder under tests/prob/archive/saved. For a new
class, name only the models that hold it. Never rerun it into an old folder: those files stand for
the ones that users hold. The tests use `read` and `answers` to put the same questions to a loaded
model.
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
FORMAT_1 = Path(__file__).parents[1] / "tests/prob/archive/saved/format-1-options"
# Models that are opened from format 1 and saved again, with the names of their data.
FROM_FORMAT_1 = {
    "bag-forest": "vector survey bags",
    "blr-survey": "survey bags",
    "debiased-default": "long mixed table",
}


def own_function(bags, y=None):
    """The function of the saved `ModelRegressor`. It must never change."""
    import numpyro
    from numpyro.distributions import HalfNormal, Normal, StudentT

    weights = numpyro.sample("weights", Normal(0.0, 10.0).expand([4]).to_event(1))
    loc = numpyro.sample("intercept", Normal(4.0, 5.0)) + bags.mean @ weights
    variance = numpyro.sample("noise", HalfNormal(1.0)) ** 2 + bags.variance(weights)
    numpyro.sample("y", StudentT(5.0, loc, variance**0.5), obs=y)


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
    if "districts" in data:
        table = pd.read_csv(folder / "table.csv").rename_axis("bag").reset_index()
        table["district"] = "d" + (table["y"].rank(method="first") // 5).astype(str)
        return bp.read_bags(table, bag="bag", label="y", features=["v"], covariates=["district"])
    if "stated" in data:
        table = pd.read_csv(folder / "table.csv")[:120].rename_axis("bag").reset_index()
        table = table.assign(u=table["u"].astype(str) + " kg", gaps=table["gaps"].fillna(99))
        options = {"label": "y", "features": ["u", "gaps", "town"], "missing": {"gaps": 99}}
        return (
            bp.read_bags(table, "bag", **options)
            if "bags" in data
            else bp.read_table(table, **options)
        )
    if "serial" in data:
        # The samples of one bag are neighbours with one level, which is seen only up to a limit.
        table = pd.read_csv(folder / "bags.csv")
        y = (table["y"] + table["z"] / 10).round(3)
        return table[["x", "area"]], bp.Censored(y.clip(upper=6), y.mask(y > 6))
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
    if "counts" in data:
        y = np.floor(y / 2)
    if "claims" in data:
        y = np.expm1(np.maximum(y - 4, 0) / 2)
    if "wide" in data:
        X, y = np.sin(X[:20].to_numpy() @ np.cos(np.arange(1800).reshape(3, 600) ** 2) / 5), y[:20]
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
        "log_prob": dist.log_prob((y if isinstance(y, bp.Censored) else np.asarray(y))[:ROWS]),
    }


def fitted_models(folder, names):
    """Each file's name, model and data. Between them they hold every class in the registry."""
    from gpytorch import kernels
    from sklearn.linear_model import Ridge

    priors, quick = bp.priors, {"inference": bp.Laplace(draws=32)}
    few, svi = {"n_landmarks": 4}, bp.SVI(draws=32)
    bags, labels = read(folder, "bags")
    shift = bp.estimate_shift(bp.BLR(**few, random_state=0).fit(bags, labels), bags[labels > 4])
    box = priors.Independent([priors.Uniform(-1, 15), priors.GaussianMixture([1.0], [1.0], [4.0])])
    scaled = kernels.ScaleKernel(kernels.MaternKernel(nu=1.5))
    nuts = bp.NUTS(draws=500, warmup=300, chains=2)
    logged = {"bounds": (0, None), "label_scale": "log", "target": "balanced"}
    cases = {
        "rbf-exact": (bp.RBFNetwork(n_landmarks=None, target=shift), "bags"),
        "blr-kernel": (bp.BLR(**few, **quick, kernel=scaled, **logged), "bags"),
        "shrinkage-vector": (bp.Shrinkage(**few, inference=bp.MAP()), "vector survey bags"),
        "bdr-nuts": (bp.BDR(**few, inference=nuts), "array bags"),
        "bag-survey": (bp.BagRegressor(**few, **quick), "survey bags"),
        "bag-shares": (
            bp.BagRegressor(**quick, embedding="additive", nonlinear=False),
            "shares bags",
        ),
        "bag-levels": (
            bp.BagRegressor(**quick, embedding="additive", nonlinear=False),
            "districts",
        ),
        "aggregate": (bp.AggregateRegressor(**quick), "survey bags"),
        "aggregate-shares": (bp.AggregateRegressor("multinomial", **quick), "shares bags"),
        "pd-bmc": (bp.BayesianPD("bmc", **few, kernel="rbf", inference=svi), "mixed table"),
        "pd-vector-bni": (bp.BayesianPD("bni", inference="map", target=box), "vector table"),
        "pd-wide": (bp.BayesianPD(inference="map"), "wide table"),
        "debiased-counts": (bp.DebiasedRegressor(cv=2, **quick), "counts mixed table"),
        "debiased-ridge": (bp.DebiasedRegressor(Ridge(), cv=2, **quick), "dated table"),
        "debiased-claims": (bp.DebiasedRegressor(Ridge(), cv=2, **quick), "claims long table"),
        "blr-stated": (bp.BLR(**few), "stated bags"),
        "debiased-stated": (bp.DebiasedRegressor(cv=2, **quick), "stated table"),
        "debiased-serial": (bp.DebiasedRegressor(Ridge(), cv=2, **quick), "serial table"),
        "own-bags": (bp.ModelRegressor(own_function, bp.BagEmbedding(**few), **quick), "bags"),
    }
    for name, (model, data) in cases.items():
        if not names or name in names:
            yield name, model.set_params(random_state=0).fit(*read(folder, data)), data
    for name, data in () if names else FROM_FORMAT_1.items():
        yield f"{name}-from-format-1", bp.load(FORMAT_1 / f"{name}.bpd"), data


def record(folder, model, data):
    """The answers of a model to every question that suits its labels."""
    X, y = read(folder, data)
    questions = ["own", "train", "balanced", "uniform"]
    if isinstance(model, bp.AggregateRegressor) or np.ndim(y) == 2:
        questions = questions[: 3 if isinstance(model, bp.BagRegressor | bp.BayesianPD) else 1]
    found = {question: answers(model, X, y, question) for question in questions}
    return {"estimator": type(model).__name__, "data": data, "answers": found}


def from_command_line(folder):
    """The one file without training data."""
    command = "fit table.csv --label y --drop y2 --model bayesian-pd --draws 32 -o cli-table.bpd"
    subprocess.run([sys.executable, "-m", "bpd_prob.cli", *command.split()], cwd=folder, check=True)
    return record(folder, bp.load(folder / "cli-table.bpd"), "long mixed table")


def main(folder, names):
    folder.mkdir(parents=True)
    write_data(folder)
    records = {}
    for name, model, data in fitted_models(folder, names):
        model.save(folder / f"{name}.bpd", training_data=True)
        records[name] = record(folder, model, data)
    if not names:
        records["cli-table"] = from_command_line(folder)
    digits = np.vectorize(lambda value: float(f"{value:.9g}"))
    lines = [
        f'"{name}": {json.dumps(each, default=lambda array: digits(array).tolist())}'
        for name, each in records.items()
    ]
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
