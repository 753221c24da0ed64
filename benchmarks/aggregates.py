"""`AggregateRegressor` on data whose subgroups are known, beside PyEI and Goodman's regression.

    python benchmarks/aggregates.py tables --data DIR --pyei PYTHON [--cache FOLDER]
    python benchmarks/aggregates.py others votes --data DIR
    python benchmarks/aggregates.py simulated ranks scale

PYTHON is the interpreter of an environment that has PyEI. Its results are kept in the cache, so
leave that out to time both sides in one run. The truth is hidden from every fit. The error is the
RMSE of the subgroups' labels over areas and groups, weighted by people, given each area's label.
"""

import argparse
import importlib
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import header, row
from scipy import special, stats
from sklearn.metrics import roc_auc_score

import bpd_prob as bp

TABLES = ("carolina_party", "registration_1968", "literacy_1910")
FAMILIES = ("normal", "binomial", "poisson", "multinomial")
# Areas, their typical people, the area effects' correlation with a group's share, and `context=`.
SETTINGS = (
    (30, 500, 0.0, 0.0),
    (150, 20, 0.0, 0.0),
    (150, 500, 0.0, 0.0),
    (150, 500, 0.0, 0.5),
    (150, 500, 0.5, 0.0),
    (150, 500, 0.5, 0.5),
)


def as_areas(people, y):
    """Bags from head counts [areas, groups]."""
    wide = pd.DataFrame(people).rename(columns=str).rename_axis("area").reset_index()
    X, _ = bp.read_bags(wide.assign(y=0.0), bag="area", label="y", counts=list(wide.columns[1:]))
    return X, y


def two_groups(frame, in_group):
    """Head counts and true means [areas, 2], the group first, and the areas' means."""
    sums = frame.assign(total=frame["truth"] * frame["people"]).groupby(["bag", ~in_group])
    sums = sums[["people", "total"]].sum().unstack(fill_value=0)
    people, totals = sums["people"].to_numpy(float), sums["total"].to_numpy(float)
    return people, totals / np.maximum(people, 1), totals.sum(axis=1) / people.sum(axis=1)


def ours(people, y, seed, **arguments):
    """The mean, lower and upper limit [areas, groups, ...] of each subgroup."""
    X, y = as_areas(people, y)
    model = bp.AggregateRegressor(random_state=seed, **arguments).fit(X, y)
    groups = model.predict_subgroups(X, by="group", y=y)
    parts = np.zeros((3, *people.shape, *y.shape[1:]))
    parts[:, people > 0] = groups.mean(), *groups.interval(0.9)
    return parts, groups


def goodman(people, y):
    shares = people / people.sum(axis=1, keepdims=True)
    return np.broadcast_to(np.linalg.lstsq(shares, y)[0], people.shape)


def error(mean, truth, people):
    return np.sqrt(np.average((mean - truth) ** 2, weights=people))


def coverage(lower, upper, truth, people):
    """Of each group, over the areas that have it. The files hold the truth to six digits."""
    return np.average((lower - 1e-6 <= truth) & (truth <= upper + 1e-6), 0, people > 0)


def percent(shares):
    return ", ".join(f"{share:.0%}" for share in np.atleast_1d(shares))


def import_libraries():
    """What a first fit would import. torch imports SymPy for its first second derivative."""
    for name in ("pyro", "sympy", "bpd_prob.io", "bpd_prob.estimators.aggregate.estimator"):
        importlib.import_module(name)


def pyei(name, people, y, options):
    with tempfile.TemporaryDirectory() as folder:
        table, result = Path(folder) / "table.npz", Path(options.cache or folder) / f"{name}.npz"
        if not result.exists():
            result.parent.mkdir(parents=True, exist_ok=True)
            np.savez(table, people=people, y=y)
            script = Path(__file__).with_name("aggregates_pyei.py")
            subprocess.run([options.pyei, script, table, result], check=True, capture_output=True)
        return dict(np.load(result))


def tables(options):
    """Black against all others. Neither side's time includes importing its libraries."""
    import_libraries()

    header(
        *("Table", "Goodman", "PyEI", "its coverage", "its R̂", "ours", "our coverage", "over PyEI"),
        *("PyEI's seconds (CPU)", "our seconds (CPU)", "speed-up"),
    )
    ratios, coverages = [], []
    for name in options.tables:
        frame = pd.read_csv(options.data / f"areas/{name}.csv.gz")
        people, truth, _ = two_groups(frame, frame["race"] == "black")
        y = frame.groupby("bag")["y"].first().to_numpy()
        peer = pyei(name, people, y, options)
        wall, cpu = time.perf_counter(), time.process_time()
        (mean, *limits), _ = ours(people, y, options.seed)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        errors = [error(each, truth, people) for each in (goodman(people, y), peer["mean"], mean)]
        ratios.append(errors[2] / errors[1])
        coverages.append(coverage(*limits, truth, people))
        row(
            *(name, f"{errors[0]:.3f}", f"{errors[1]:.3f}"),
            percent(coverage(peer["lower"], peer["upper"], truth, people)),
            *(f"{peer['r_hat']:.2f}", f"{errors[2]:.3f}", percent(coverages[-1])),
            *(f"{ratios[-1]:.2f}", f"{peer['wall']:.0f} ({peer['cpu']:.0f})"),
            *(f"{wall:.1f} ({cpu:.1f})", f"{peer['wall'] / wall:.0f}× ({peer['cpu'] / cpu:.0f}×)"),
        )
    print(f"\nOver PyEI {stats.gmean(ratios):.2f}; mean coverage {np.mean(coverages):.0%}.")


def other_tasks(data):
    """Individual records made into areas of two groups: a name, the areas, outcome and group."""
    f = pd.read_csv(data / "areas/vote_2016.csv.gz")
    yield "vote, by college", f["bag"], f["truth"], f["collegeed"] == 1
    yield "vote, by born again", f["bag"], f["truth"], f["bornagain"] == 1
    yield "vote, by white", f["bag"], f["truth"], f["racef"] == "White"
    yield "vote, by age*", f["bag"], f["truth"], f["age"] >= 55
    yield "vote, by sex*", f["bag"], f["truth"], f["female"] == 1
    f = pd.read_csv(data / "areas/census_wages.csv.gz")
    yield "log wage, by experience*", f["bag"], f["truth"], f["exper"] >= 20
    f = pd.read_csv(data / "bags/chem97_schools.csv.gz")
    yield "high GCSE score, by gender*", f["bag"], f["gcsescore"] > 6.5, f["gender"] == 1
    f = pd.read_csv(data / "bags/radon_counties.csv.gz")
    yield "log radon, by basement*", f["bag"], f["log_activity"], f["in_basement"] == 1
    f = pd.read_csv(data / "bags/aircraft_seats.csv.gz")
    yield "long flight, by morning*", f["bag"], f["distance"] > 1000, f["hour"] < 12


def others(options):
    """Areas of at least 15 records. Tasks with a star played no part in choosing the priors."""
    header("Task", "areas", "the area's own label", "Goodman", "ours", "our coverage")
    for name, bag, outcome, in_group in other_tasks(options.data):
        frame = pd.DataFrame({"bag": bag, "truth": 1.0 * outcome, "people": 1})
        large = frame.groupby("bag")["people"].transform("sum") >= 15
        people, truth, y = two_groups(frame[large], in_group[large])
        (mean, *limits), _ = ours(people, y, options.seed)
        errors = (f"{error(m, truth, people):.3f}" for m in (y[:, None], goodman(people, y), mean))
        row(name, str(len(y)), *errors, percent(coverage(*limits, truth, people).mean()))


def votes(options):
    """Individual votes from 51 state totals."""
    frame = pd.read_csv(options.data / "areas/vote_2016.csv.gz").sort_values("bag", kind="stable")
    X, y = bp.read_bags(frame.drop(columns="truth"), bag="bag", label="y")
    model = bp.AggregateRegressor(random_state=options.seed).fit(X, y)
    features = pd.get_dummies(frame[X.columns], dtype=float)
    slopes = np.linalg.lstsq(features.groupby(frame["bag"]).mean().loc[X.ids], y)[0]
    header("Method", "AUC")
    row("Goodman", f"{roc_auc_score(frame['truth'], features @ slopes):.3f}")
    for name, known in (("ours", None), ("ours, given the totals", y)):
        row(name, f"{roc_auc_score(frame['truth'], model.predict_samples(X, known).mean()):.3f}")


def simulate(family, n, size, context, rng):
    """People [n, 3], their groups' realised means, and the areas' means.

    Effects are normal on the link's scale, which the model's are not. `context` is the correlation
    of the area effect with the first group's share.
    """
    shares = rng.dirichlet([1.5, 2.0, 1.0], n)
    people = rng.multinomial(np.ceil(size * rng.lognormal(0, 0.5, n)).astype(int), shares)
    classes = 3 if family == "multinomial" else 1
    composition = stats.zscore(shares[:, 0])[:, None, None]
    area = context * composition + np.sqrt(1 - context**2) * rng.normal(size=(n, 1, classes))
    score = rng.normal(0, 0.8, (3, classes)) + 0.3 * area + 0.25 * rng.normal(size=(n, 3, classes))
    if family == "multinomial":
        totals = rng.multinomial(people, special.softmax(score, axis=-1))
    elif family == "binomial":
        totals = rng.binomial(people, special.expit(score[..., 0]))
    elif family == "poisson":
        totals = rng.poisson(people * np.exp(score[..., 0] - 2))
    else:
        totals = rng.normal(people * score[..., 0], np.sqrt(people))
    sizes = people.reshape(n, 3, *[1] * (totals.ndim - 2))
    return people, totals / np.maximum(sizes, 1), totals.sum(axis=1) / sizes.sum(axis=1)


def simulated(options):
    """Coverage of 90% intervals. Those of subgroups are randomised, since counts have ties."""
    header(
        "Family",
        "areas",
        "people",
        "correlation",
        "context=",
        "subgroups",
        "pooled groups",
        "labels",
    )
    for family in options.families:
        for n, size, context, allowed in SETTINGS:
            rng, found = np.random.default_rng(options.seed), []
            for _ in range(options.repeats):
                people, truth, y = simulate(family, 2 * n, size, context, rng)
                (X, _), fitted = as_areas(people, y), people[:n] > 0
                model = bp.AggregateRegressor(family, context=allowed, random_state=0).fit(
                    X[:n], y[:n]
                )
                groups = model.predict_subgroups(X[:n], by="group", y=y[:n])
                weights = (people[:n] / people[:n].sum(axis=0)).T
                pooled = np.einsum("gn,ng...->...g", weights, truth[:n]).ravel()
                draws = groups.pooled("group").sort_index(axis=1).to_numpy()
                pits = (
                    groups.pit(truth[:n][fitted], rng),
                    np.mean(draws < pooled, axis=0),
                    model.predict_dist(X[n:]).pit(y[n:], rng),
                )
                found.append([np.mean(np.abs(pit - 0.5) <= 0.45) for pit in pits])
            spread = stats.sem(found, axis=0)
            cells = (
                f"{m:.0%} ± {100 * s:.0f}" for m, s in zip(np.mean(found, 0), spread, strict=True)
            )
            row(family, str(n), str(size), f"{context:g}", f"{allowed:g}", *cells)


def ranks(options):
    """Simulation-based calibration under NUTS, on 40 areas of three groups."""
    header("Family", "simulations", "quantities", "least p-value", "mean coverage", "passed")
    for family in options.families:
        people, _, y = simulate(family, 40, 100, 0.0, np.random.default_rng(options.seed))
        model = bp.AggregateRegressor(family, random_state=0).fit(*as_areas(people, y))
        result = bp.analysis.simulation_calibration(model, simulations=options.simulations)
        table = result.table
        row(
            *(family, str(len(result.ranks)), str(len(table)), f"{table['p_value'].min():.3f}"),
            *(percent(table["coverage"].mean()), "yes" if result.passed else "no"),
        )


def scale(options):
    """Areas of 1,000 people with two numeric columns and a category, and a yes/no outcome."""
    import_libraries()

    header("Areas", "people", "fit: seconds (CPU)", "subgroups: seconds (CPU)")
    for n in options.areas:
        rng = np.random.default_rng(options.seed)
        x = np.repeat(0.5 * rng.normal(size=(n, 3)), 1000, axis=0) + rng.normal(size=(1000 * n, 3))
        group = np.digitize(x[:, 2], [-0.5, 0.7])
        score = 0.6 * x[:, 0] - 0.4 * x[:, 1] + 0.5 * group + np.repeat(rng.normal(0, 0.3, n), 1000)
        y = np.mean((rng.logistic(size=len(x)) < score).reshape(n, -1), axis=1)
        columns = {"age": x[:, 0], "income": x[:, 1]}
        columns["group"] = pd.Categorical.from_codes(group, ["a", "b", "c"])
        X = bp.Bags.from_rows(pd.DataFrame(columns), np.full(n, 1000))
        clocks = [(time.perf_counter(), time.process_time())]
        model = bp.AggregateRegressor(random_state=0).fit(X, y)
        clocks.append((time.perf_counter(), time.process_time()))
        model.predict_subgroups(X, by="group", y=y).to_frame()
        clocks.append((time.perf_counter(), time.process_time()))
        row(f"{n:,}", f"{len(x):,}", *(f"{w:.1f} ({c:.1f})" for w, c in np.diff(clocks, axis=0)))


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (tables, others, votes, simulated, ranks, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=list(tasks))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--pyei", help="the Python of an environment that has PyEI")
    parser.add_argument("--cache", help="a folder that keeps PyEI's results")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--areas", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--simulations", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.tasks:
        tasks[name](options)
