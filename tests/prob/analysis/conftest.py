import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp


def normal_bags(n_bags, seed, sizes=(2, 8, 50)):
    """Bags of Normal(m, 1) samples, labelled m + Normal(0, 0.3²), with m ~ Normal(0, 1)."""
    rng = np.random.default_rng(seed)
    means, counts = rng.normal(size=n_bags), np.resize(sizes, n_bags)
    rows = pd.DataFrame({"x": np.repeat(means, counts) + rng.normal(size=counts.sum())})
    rows["idle"] = rng.normal(size=len(rows))
    return bp.Bags.from_rows(rows, counts), means + 0.3 * rng.normal(size=n_bags)


@pytest.fixture(scope="session")
def make_bags():
    return normal_bags


@pytest.fixture(scope="session")
def bags():
    return normal_bags(240, 0)


@pytest.fixture(scope="session")
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=300), "kind": rng.choice(["a", "b"], 300)})
    X.index = [f"row {i}" for i in rng.permutation(300)]
    return X, 10 + 2 * X["x"] + 3 * (X["kind"] == "b") + rng.normal(size=300)


@pytest.fixture(scope="session")
def fitted(bags, table):
    """Each of the estimators with its training data, fitted when first asked for."""
    from sklearn.linear_model import LinearRegression

    numeric = table[0].assign(kind=1.0 * (table[0]["kind"] == "b")), table[1]
    recipes = {
        "RBFNetwork": (bp.RBFNetwork(n_landmarks=10), bags),
        "BLR": (bp.BLR(n_landmarks=10), bags),
        "Shrinkage": (bp.Shrinkage(n_landmarks=10), bags),
        "BDR": (bp.BDR(n_landmarks=10, inference="laplace"), bags),
        "BagRegressor": (bp.BagRegressor(n_landmarks=10), bags),
        "AggregateRegressor": (bp.AggregateRegressor(), bags),
        "BayesianPD": (bp.BayesianPD(), table),
        "DebiasedRegressor": (bp.DebiasedRegressor(LinearRegression()), numeric),
    }

    def get(name):
        model, (X, y) = recipes[name]
        if not hasattr(model, "posterior_"):
            model.set_params(random_state=0).fit(X, y)
        return model, X, y

    return get


@pytest.fixture(
    params=[
        "RBFNetwork",
        "BLR",
        "Shrinkage",
        "BDR",
        "BagRegressor",
        "AggregateRegressor",
        "BayesianPD",
        "DebiasedRegressor",
    ]
)
def each(request, fitted):
    return fitted(request.param)
