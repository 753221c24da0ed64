from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp
from bpd_prob.estimators.training_range import BagRange, FeatureRange

DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: 1e9 + rng.random(shape),
    "log-normal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "Cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "counts": lambda rng, shape: 1.0 * rng.poisson(0.3, shape),
    "sparse": lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.2),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("n", "p", "most"), [(60, 3, 0.04), (1000, 10, 0.01), (1000, 200, 0.03)])
def test_few_false_alarms(name, n, p, most):
    rng, draw = np.random.default_rng(0), DISTRIBUTIONS[name]
    rates = [
        FeatureRange.fit(draw(rng, (n, p))).outside(draw(rng, (1000, p))).mean() for _ in range(5)
    ]
    assert np.mean(rates) < most


def test_an_unusual_combination_is_far_and_a_typo_does_not_hide_it():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1000, 1)) + 0.1 * rng.normal(size=(1000, 2))
    points[0, 0] = 1e6
    found = FeatureRange.fit(points).outside(np.array([[2.0, 2.0], [2.0, -2.0], [12.0, 12.0]]))
    assert found.tolist() == [False, True, True]


def test_blank_and_constant_columns():
    known = FeatureRange.fit(np.tile([np.nan, 0.1], (50, 1)))
    assert known.outside(np.array([[np.nan, 0.3 - 0.2], [np.nan, 0.2]])).tolist() == [False, True]


def test_bags_are_far_by_their_mean_spread_or_covariates_or_size():
    rng = np.random.default_rng(0)
    ages = pd.DataFrame({"age": rng.normal(size=200)})
    known = BagRange.fit(bp.Bags(rng.normal(size=(200, 300, 2)), covariates=ages))
    small = bp.Bags([rng.normal(size=(1 + i % 5, 2)) for i in range(200)], covariates=ages)
    assert known.far(small).all()
    # Apart from that, a small bag is forgiven its noise.
    assert replace(known, sizes=None).far(small).mean() < 0.02
    usual = rng.normal(size=(300, 2))
    odd = bp.Bags([usual, usual + 1, 2 * usual, usual], covariates={"age": [0, 0, 0, 50.0]})
    assert known.far(odd).tolist() == [False, True, True, True]


def test_every_estimator_flags_far_inputs_after_loading(each, tmp_path):
    model, X, _ = each
    model.save(tmp_path / "model.bpd")
    model = bp.load(tmp_path / "model.bpd")
    is_bags = isinstance(X, bp.Bags)
    new = [X[2], X[2] + 100] if is_bags else X[:2].assign(x=[0.0, 100.0])
    with pytest.warns(bp.DataNotice, match="About 50%"):
        assert model.predict_dist(new).to_frame()["far"].tolist() == [False, True]
    assert model.schema_.columns[0] == "x"
    assert not is_bags or model.covariate_schema_ is None


def test_rows_just_past_the_end_of_a_trend_are_far():
    rng = np.random.default_rng(0)
    known = FeatureRange.fit(np.c_[np.arange(500.0), rng.normal(size=500)])
    assert known.outside(np.c_[np.arange(500.0, 750), np.zeros(250)]).mean() > 0.85


def test_a_bag_is_far_if_size_tells_the_label_and_is_unusual_for_its_features():
    rng = np.random.default_rng(0)
    z = rng.normal(size=600)
    y = z + 0.5 * rng.normal(size=600)
    sizes = np.exp(4 + 0.5 * y).astype(int)

    def bags(at, factor):
        return bp.Bags([rng.normal(z[i], 1, (factor * sizes[i], 1)) for i in at])

    known = BagRange.fit(bags(range(300), 1), y[:300])
    assert known.far(bags(range(300, 600), 1)).mean() < 0.07
    assert known.far(bags(range(300, 600), 3)).mean() > 0.9
