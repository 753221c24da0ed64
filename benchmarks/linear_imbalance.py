"""The synthetic experiments of the Bayesian-PD paper: Table 1, the non-linear cases, ablations.

    python benchmarks/linear_imbalance.py [--parts table table-2d ...] [--seeds 20] [--first-seed 0]

Every figure is the median over seeds of the squared error on a noiseless uniform test set. The
paper's figures are single runs, with checkpoints picked on balanced validation data.
`BayesianPD` has the paper's flat target, bounds=(-inf, inf), unless a row says otherwise.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

import bpd_prob as bp
from bpd_prob.reweighting import label_weights

SKEWS = ("high", "moderate", "low")
SCALAR = {
    f"{distribution} {skew}": {"distribution": distribution, "skew": skew}
    for distribution in ("normal", "exponential")
    for skew in SKEWS
}
VECTOR = {f"MVN {skew}": {"dim": 2, "skew": skew} for skew in SKEWS}
HIGH_SKEW = {name: SCALAR[name] for name in ("normal high", "exponential high")}
NONLINEAR = {function: {"function": function} for function in ("tan", "square", "log", "exp")}
REFERENCE = "Inverse regression"

# Table 1 of the paper: normal, exponential and MVN labels, each at high, moderate and low skew.
PUBLISHED = {
    "Paper: least squares": [5.521, 3.275, 1.936, 18.61, 13.14, 6.038, 5.522, 3.809, 2.570],
    "Paper: reweighting": [1.399, 0.336, 0.092, 4.676, 1.336, 0.128, 3.310, 1.758, 1.001],
    "Paper: GAI, true noise": [0.031, 0.001, 0.001, 0.001, 0.002, 0.004, 0.122, 0.031, 0.011],
    "Paper: BMC, true noise": [0.043, 0.004, 0.000, 0.002, 0.000, 0.000, 0.126, 0.033, 0.011],
    "Paper: GAI": [0.089, 0.008, 0.005, 0.130, 0.082, 0.023, 0.184, 0.021, 0.006],
    "Paper: BMC": [0.141, 0.060, 0.030, 0.122, 0.104, 0.034, 0.142, 0.025, 0.011],
}

# (X, y, test inputs, the generator's options, seed) -> predictions
Method = Callable[[np.ndarray, np.ndarray, np.ndarray, dict, int], np.ndarray]


def least_squares(X, y, test, case, seed):
    return LinearRegression().fit(X, y).predict(test)


def true_density(y, case):
    level = SKEWS.index(case.get("skew", "low"))
    sd = (0.5, 0.75, 1.0)[level]
    if y.ndim == 2:
        return stats.multivariate_normal(cov=sd**2 * np.array([[1, 0.5], [0.5, 1]])).pdf(y)
    if case.get("distribution") == "exponential":
        return stats.expon(scale=1 / (2.0, 1.5, 1.0)[level]).pdf(y)
    return stats.norm(5, sd).pdf(y)


def reweighting(X, y, test, case, seed):
    """As in the paper, by the inverse of the true density."""
    return LinearRegression().fit(X, y, sample_weight=1 / true_density(y, case)).predict(test)


def inverse_regression(X, y, test, case, seed):
    """Maximum likelihood for this generator, which draws x given y."""
    forward = LinearRegression().fit(y.reshape(len(y), -1), X)
    return np.linalg.solve(forward.coef_, (test - forward.intercept_).T).T


def boosting(X, y, test, case, seed, *, weighted):
    model = HistGradientBoostingRegressor(random_state=seed)
    return model.fit(X, y, sample_weight=label_weights(y) if weighted else None).predict(test)


def ours(X, y, test, case, seed, *, predict_for=None, bounds=(-np.inf, np.inf), **options):
    model = bp.BayesianPD(random_state=seed, bounds=bounds, **options).fit(X, y)
    return model.predict_dist(test, predict_for).mean()


def bmc_by_sgd(X, y, test, case, seed, *, batch, **options):
    """A linear layer under `BMCLoss` with the true noise, for the same 1,500 steps at any batch."""
    import torch

    generator, steps = torch.Generator().manual_seed(seed), 1500
    x, labels = torch.tensor(X[:, 0] - X.mean()), torch.tensor(y)
    slope, intercept = line = [torch.tensor(v, requires_grad=True) for v in (0.0, y.mean())]
    loss = bp.losses.BMCLoss(noise=1.0, learn_noise=False, **options)
    optimiser = torch.optim.Adam(line, lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for rows in torch.randint(len(y), (steps, batch), generator=generator):
        optimiser.zero_grad()
        loss(intercept + slope * x[rows], labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return intercept.item() + slope.item() * (test[:, 0] - X.mean())


def errors(methods: dict[str, Method], cases: dict[str, dict], seeds: range, make) -> dict:
    """Each method's median error in each case."""
    found = {name: np.empty((len(cases), len(seeds))) for name in methods}
    for i, case in enumerate(cases.values()):
        for j, seed in enumerate(seeds):
            X, y = map(np.asarray, make(**case, random_state=seed))
            test, truth = map(np.asarray, make(**case, test=True, random_state=10_000 + seed))
            for name, method in methods.items():
                predicted = method(X, y, test, case, seed).reshape(truth.shape)
                found[name][i, j] = np.mean((predicted - truth) ** 2)
    return {name: np.median(values, axis=1) for name, values in found.items()}


def show(title: str, cases: dict, rows: dict) -> None:
    columns = [*cases, "geometric mean"] + ["to inverse regression"] * (REFERENCE in rows)
    print(f"\n### {title}\n\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name, values in rows.items():
        cells = [f"{value:.3f}" for value in values]
        if min(values) > 0:
            cells.append(f"{stats.gmean(values):.4f}")
            if REFERENCE in rows:
                cells.append(f"{stats.gmean(values) / stats.gmean(rows[REFERENCE]):.2f}")
        print(f"| {name} | {' | '.join(cells + [''] * (len(columns) - len(cells)))} |", flush=True)


def table(seeds: range, cases: dict, published: slice, noise: float | None = None) -> None:
    methods = {"Least squares": least_squares, "Reweighting": reweighting}
    methods[REFERENCE] = inverse_regression
    for method in ("gai", "bmc", "bni"):
        methods[method.upper()] = partial(ours, method=method, noise=noise)
    if cases is VECTOR and noise is None:
        methods["GAI, shared noise"] = partial(ours, shared_noise=True)
    rows = errors(methods, cases, seeds, bp.datasets.make_imbalanced_linear)
    alike = [name for name in PUBLISHED if ("true noise" in name) == (noise is not None)]
    rows |= {name: PUBLISHED[name][published] for name in alike}
    title = "Table 1, " + ("two dimensions" if cases is VECTOR else "one dimension")
    show(title + (", learned noise" if noise is None else ", true noise"), cases, rows)


def nonlinear(seeds: range) -> None:
    methods = {
        "Boosting": partial(boosting, weighted=False),
        "Boosting, reweighted": partial(boosting, weighted=True),
        "BayesianPD, linear": ours,
        "BayesianPD, RBF, target=train": partial(ours, kernel="rbf", predict_for="train"),
        "BayesianPD, RBF": partial(ours, kernel="rbf"),
        "BayesianPD, RBF, bounds=(0, 10)": partial(ours, kernel="rbf", bounds=(0, 10)),
    }
    rows = errors(methods, NONLINEAR, seeds, bp.datasets.make_imbalanced_nonlinear)
    show("Non-linear cases", NONLINEAR, rows)


def ablation(seeds: range, title: str, methods: dict[str, Method], cases: dict = HIGH_SKEW) -> None:
    show(title, cases, errors(methods, cases, seeds, bp.datasets.make_imbalanced_linear))


def noise(seeds: range) -> None:
    methods = {
        f"σ = {s or 'learned'}": partial(ours, noise=s) for s in (0.5, 0.8, 1, 1.25, 2, None)
    }
    ablation(seeds, "GAI by noise (the true σ is 1)", methods)


def components(seeds: range) -> None:
    methods = {f"K = {k or 'chosen'}": partial(ours, n_components=k) for k in (1, 2, 4, 16, None)}
    ablation(seeds, "GAI by number of components", methods)


def batch(seeds: range) -> None:
    methods = {
        f"B = {size}{suffix}": partial(bmc_by_sgd, batch=size, **options)
        for suffix, options in (("", {}), (", batch only", {"memory": 0}))
        for size in (256, 16, 8, 4, 2)
    }
    cases = {"normal high": SCALAR["normal high"]}
    ablation(seeds[:5], f"BMCLoss by batch size ({len(seeds[:5])} seeds)", methods, cases)
    print("\nThe paper's Table 8, keeping the target: 0.043, 0.046, 0.033, 0.037, 0.015.")


PARTS = {
    "table": partial(table, cases=SCALAR, published=slice(6)),
    "table-2d": partial(table, cases=VECTOR, published=slice(6, 9)),
    "true-noise": partial(table, cases=SCALAR, published=slice(6), noise=1.0),
    "true-noise-2d": partial(table, cases=VECTOR, published=slice(6, 9), noise=1.0),
    "nonlinear": nonlinear,
    "noise": noise,
    "components": components,
    "batch": batch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    # The paper's test inputs lie far beyond the training data on purpose.
    warnings.filterwarnings("ignore", "About .* are unlike")
    print(f"Median test MSE over {options.seeds} seeds, from seed {options.first_seed}.")
    for part in options.parts:
        PARTS[part](range(options.first_seed, options.first_seed + options.seeds))


if __name__ == "__main__":
    main()
