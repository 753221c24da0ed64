"""Categories with more levels than get an indicator, as covariates and among the samples."""

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp
from bpd_prob.embedding.embeddings import level_shares
from bpd_prob.estimators.score.bag_scorer import LEVELS

pytestmark = pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")

TRAIN, TEST = 1500, 1500
# Three standard errors, with those of the training bags' own error sizes.
MARGIN = 3 * np.sqrt(0.09 / TEST + 0.09 / TRAIN)


def districts(is_covariate, n_levels, strength, n=TRAIN + TEST):
    """A long table whose skewed label follows the mean effect of a bag's districts."""
    rng = np.random.default_rng(n_levels)
    bag, area = np.repeat(np.arange(n), rng.integers(1, 6, n)), rng.normal(size=n)
    code = rng.integers(n_levels, size=len(bag))
    code = code[bag] if is_covariate else code
    effect = np.bincount(bag, rng.normal(size=n_levels)[code]) / np.bincount(bag)
    y = np.exp(strength * effect + 0.2 * area + 0.15 * rng.normal(size=n))
    columns = {"district": pd.Categorical([f"d{i}" for i in code]), "y": y[bag]}
    return pd.DataFrame(columns | {"bag": bag, "x": rng.normal(area[bag], 0.3)})


def read(source, is_covariate, **options):
    covariates = ["district"] if is_covariate else None
    return bp.read_bags(source, bag="bag", label="y", covariates=covariates, **options)


def covered(dist, y):
    return np.abs(np.asarray(dist.cdf(y)) - 0.5) < 0.45


@pytest.mark.parametrize("is_covariate", [True, False])
@pytest.mark.parametrize(("n_levels", "strength"), [(200, 0.5), (2000, 0.5), (70, 0), (2000, 0)])
def test_it_beats_group_means_and_covers(is_covariate, n_levels, strength):
    frame = districts(is_covariate, n_levels, strength)
    X, y = read(frame, is_covariate)
    model = bp.BagRegressor(random_state=0).fit(X[:TRAIN], y[:TRAIN])
    dist, y = model.predict_dist(X[TRAIN:]), y[TRAIN:].to_numpy()
    old, new = frame[frame["bag"] < TRAIN], frame[frame["bag"] >= TRAIN]
    means = old.groupby("district", observed=True)["y"].mean().reindex(new["district"])
    means = means.fillna(old["y"].mean()).groupby(new["bag"].to_numpy()).mean()
    # Most of 2,000 districts have fewer than three bags, and a model keeps nothing of those.
    is_sparse = is_covariate and n_levels == 2000 and strength
    assert np.std(dist.mean() - y) < (1.15 if is_sparse else 0.95) * np.std(means - y)
    assert covered(dist, y).mean() == pytest.approx(0.9, abs=MARGIN)
    if strength:
        assert model.summary()["Embeddings"]["weight"].idxmax() == LEVELS
        seen = new["district"].isin(old["district"]).groupby(new["bag"]).all().to_numpy()
        if (~seen).sum() > 300:
            assert covered(dist, y)[~seen].mean() == pytest.approx(0.9, abs=1.5 * MARGIN)
    else:
        # What x alone explains of the label's variance, at best.
        assert 0.5 < model.fitted_.heads[0].stack.r_squared < 0.65


@pytest.fixture(scope="module")
def small():
    frame = districts(True, 100, 0.5, 700)
    X, y = read(frame, True)
    return frame, X, y, bp.BagRegressor(nonlinear=False, random_state=0).fit(X, y)


def test_with_districts_as_groups_new_and_known_ones_are_both_covered(small):
    _, X, y, _ = small
    model = bp.BagRegressor(nonlinear=False, random_state=0)
    new = X.covariates["district"].cat.codes.to_numpy() % 3 == 0
    known = ~new & (np.arange(len(y)) % 4 == 0)
    train = np.flatnonzero(~new & ~known)
    model.fit(X[train], y.iloc[train], groups=X.covariates["district"].iloc[train])
    with pytest.warns(bp.DataNotice):
        dist = model.predict_dist(X)
    inside = bp.metrics.coverage(y, dist, average=False)
    # Thirty-three new districts give a standard error of about 0.04.
    assert min(inside[new].mean(), inside[known].mean()) > 0.82
    assert bp.metrics.rmse(y[known], dist.mean()[known]) < 0.8 * y.std()


def test_a_label_does_not_reach_its_own_held_out_estimate(small):
    _, X, y, model = small
    district = X.covariates["district"].astype(str)
    # Bags of the rarest districts, in which one label would weigh the most.
    chosen = district.map(district.value_counts()).groupby(district).head(1).nsmallest(20).index
    change = pd.Series(np.resize([0.3, -0.3], 20), chosen).reindex(y.index, fill_value=0.0)
    other = bp.BagRegressor(nonlinear=False, random_state=0).fit(X, y + change)
    held_out = [
        each.labels_.shift + each.labels_.scale * each.fitted_.training.rows["score"][:, 0]
        for each in (model, other)
    ]
    fitted = [each.fitted_.rows(X, "cpu")["score"][:, 0] for each in (model, other)]
    moved = model.labels_.scale * change @ (fitted[1] - fitted[0])
    assert moved > 0.15 * (change @ change)
    assert abs(change @ (held_out[1] - held_out[0])) < 0.2 * moved


def test_effects_are_saved_and_do_not_depend_on_the_order_of_bags(small, tmp_path):
    _, X, y, model = small
    model.save(tmp_path / "model.bpd")
    assert np.array_equal(bp.load(tmp_path / "model.bpd").predict(X[:50]), model.predict(X[:50]))
    other = bp.BagRegressor(nonlinear=False, random_state=0).fit(X[::-1], y[::-1])
    assert other.predict(X[:50]) == pytest.approx(model.predict(X[:50]), abs=5e-3)
    parts = bp.analysis.decompose(model, X[:50])
    # With seven bags a level, an effect has a seventh of the noise variance.
    assert parts["weights"].sum() / parts["total"].sum() > 0.1


def test_shares_are_weighted_and_join_across_partitions():
    dask = pytest.importorskip("dask.dataframe")
    frame = districts(False, 100, 0.5, 200).sample(frac=1.0, random_state=0, ignore_index=True)
    frame["w"] = np.random.default_rng(0).uniform(0.5, 2.0, len(frame))
    X, y = read(dask.from_pandas(frame, npartitions=3), False, weight="w")
    fitted = bp.BagRegressor(nonlinear=False, random_state=0).fit(X, y).fitted_
    (shares,) = level_shares(X, fitted.embedder.encoder, fitted.covariates)
    wanted = pd.crosstab(frame["bag"], frame["district"], frame["w"], aggfunc="sum").fillna(0.0)
    wanted = wanted.div(wanted.sum(axis=1), axis=0).loc[X.ids, list(X.schema().levels(0))]
    assert shares.toarray()[:, 1:] == pytest.approx(wanted.to_numpy())
