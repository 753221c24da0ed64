"""Subgroups, individuals and labels: they add up, keep their bounds, and come near the truth."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special

import bpd_prob as bp
from bpd_prob.plot.subgroups import subgroups, tomography


def area_means(draws, people):
    """Of draws [n, subgroups, ...] of three groups in each area."""
    weights = people.reshape(-1, 3) / people.reshape(-1, 3).sum(axis=1, keepdims=True)
    return np.einsum(
        "sag...,ag->sa...", draws.reshape(len(draws), -1, 3, *draws.shape[2:]), weights
    )


def test_given_the_labels_every_draw_adds_up_within_the_bounds(each_family):
    (X, y, truth, people), model = each_family
    groups = model.predict_subgroups(X, by="group", y=y)
    draws, (low, high) = groups.sample(200, 0), groups.bounds()
    np.testing.assert_allclose(area_means(draws, people) - y, 0, atol=1e-10)
    np.testing.assert_allclose(area_means(groups.mean()[None], people)[0], y, atol=1e-10)
    for values in (draws, truth):
        assert np.all((low - 1e-10 <= values) & (values <= high + 1e-10))
    if model.family_ != "normal":
        counts = draws * people.reshape(-1, *[1] * (y.ndim - 1))
        np.testing.assert_allclose(counts, counts.round(), atol=1e-7)
    if model.family_ == "multinomial":
        np.testing.assert_allclose(draws.sum(axis=2), 1)
    errors = [
        np.sqrt(np.average((estimate - truth) ** 2, axis=0, weights=people).mean())
        for estimate in (groups.mean(), model.predict_subgroups(X, "group").mean(), y.repeat(3, 0))
    ]
    assert errors[0] < 0.85 * errors[1] < 0.85 * errors[2]


def test_without_the_labels_subgroups_add_up_to_the_predicted_label(each_family):
    (X, _, _, people), model = each_family
    implied = area_means(model.predict_subgroups(X, by="group").sample(1000, 0), people)
    dist = model.predict_dist(X)
    assert np.mean(np.abs(implied.mean(axis=0) - dist.mean()) / dist.std()) < 0.08
    assert np.median(implied.std(axis=0) / dist.std()) == pytest.approx(1, abs=0.07)


def test_the_bounds_are_those_of_duncan_and_davis(binomial):
    area = bp.Bags([pd.DataFrame({"group": ["a", "b"]})], counts=[[240, 60]])
    low, high = binomial[1].predict_subgroups(area, by="group", y=[0.9]).bounds()
    np.testing.assert_allclose([low, high], [[0.875, 0.5], [1.0, 1.0]])
    with pytest.raises(ValueError, match="pass y="):
        binomial[1].predict_subgroups(area, by="group").bounds()


@pytest.mark.parametrize("label", [0.0, 1.0])
def test_a_unanimous_area_leaves_no_doubt(binomial, label):
    (X, *_), model = binomial
    assert np.all(model.predict_subgroups(X[:2], "group", [label] * 2).sample(50) == label)


def test_k_of_n_is_the_same_model_as_the_rate(binomial):
    (X, y, _, people), rates = binomial
    k = np.rint(y * X.sizes)
    model = bp.AggregateRegressor(aggregate="sum", random_state=0).fit(X, k)
    dist, groups = model.predict_dist(X), model.predict_subgroups(X, by="group", y=k)
    assert model.family_ == "binomial"
    np.testing.assert_allclose(dist.mean() / X.sizes, rates.predict(X), atol=1e-3)
    np.testing.assert_allclose(np.exp(dist.log_prob(k)), dist.mass(k), rtol=0.03)
    assert np.all(dist.to_frame()[["lower", "median", "upper"]] % 1 == 0)
    assert np.all(groups.sample(20).reshape(20, -1, 3).sum(axis=2) == k)
    assert np.all(groups.pooled("group").sum(axis=1) == k.sum())
    np.testing.assert_allclose(groups.per_person().mean() * people, groups.mean())


@pytest.fixture(scope="module")
def microdata():
    """People whose age has a strong effect, so that the link bends within each area."""
    rng = np.random.default_rng(0)
    area = np.repeat(np.arange(120), 60)
    spread = rng.uniform(0.3, 2.0, 120)[area]
    frame = pd.DataFrame({"area": area, "age": rng.normal(0, 1, 120)[area]})
    frame["age"] += spread * rng.normal(size=len(area))
    frame["urban"] = 1 * (rng.random(len(area)) < rng.beta(2, 2, 120)[area])
    chance = special.expit(1.5 * frame["age"] - frame["urban"] - 0.5).to_numpy()
    outcome = 1.0 * (rng.random(len(area)) < chance)
    frame["y"] = pd.Series(outcome).groupby(area).transform("mean")
    X, y = bp.read_bags(frame, bag="area", label="y")
    return frame, X, y, chance, outcome, bp.AggregateRegressor(random_state=0).fit(X, y)


def test_the_link_applies_to_each_individual(microdata):
    _, X, y, chance, outcome, model = microdata
    effects = model.summary()["Effects"]
    assert effects.loc["urban", "5%"] < -1 < effects.loc["urban", "95%"]
    before, after = model.predict_samples(X), model.predict_samples(X, y)
    assert np.sqrt(np.mean((before.mean() - chance) ** 2)) < 0.05
    assert np.abs(before.mean().reshape(120, 60).mean(axis=1) - model.predict(X)).max() < 0.02
    draws = after.sample(30, 0)
    assert set(np.unique(draws.round(9))) == {0.0, 1.0}
    np.testing.assert_allclose(draws.reshape(30, 120, 60).mean(axis=2) - y.to_numpy(), 0, atol=1e-9)
    assert np.mean((after.mean() - outcome) ** 2) < np.mean((before.mean() - outcome) ** 2)
    assert after.index.names == ["area", "sample"]


def test_a_streamed_file_gives_the_same_model(microdata, tmp_path):
    frame, X, y, *_, model = microdata
    frame.sample(frac=1, random_state=0, ignore_index=True).to_parquet(
        tmp_path / "people.parquet", row_group_size=900
    )
    streamed, labels = bp.read_bags(tmp_path / "people.parquet", bag="area", label="y", stream=True)
    other = bp.AggregateRegressor(random_state=0).fit(streamed, labels)
    np.testing.assert_allclose(other.predict(X), model.predict(X), atol=1e-4)
    pooled = [
        each.predict_subgroups(bags, "urban", y).pooled_frame("urban")
        for each, bags in ((model, X), (other, streamed))
    ]
    np.testing.assert_allclose(pooled[0]["mean"], pooled[1]["mean"], atol=0.002)


def test_head_counts_equal_the_people_they_stand_for(binomial):
    (X, y, _, people), model = binomial
    rows = pd.DataFrame({"group": np.repeat(list("abc") * len(X), people)})
    spelled_out = bp.AggregateRegressor(random_state=0).fit(bp.Bags.from_rows(rows, X.sizes), y)
    assert spelled_out.problem_.data["shares"].shape == (len(X), 3)
    np.testing.assert_allclose(spelled_out.predict(X), model.predict(X), atol=1e-3)


def test_a_weighted_survey_of_shares_recovers_the_groups():
    X, y, truth = bp.datasets.make_vote_shares(80, sizes=150, truth_by="sex", random_state=0)
    model = bp.AggregateRegressor(random_state=0).fit(X, 100 * y)
    assert "a sample" in model.summary()
    groups = model.predict_subgroups(X, by="sex", y=100 * y[y.columns[::-1]])
    assert np.sqrt(np.mean((groups.mean() - 100 * truth.to_numpy()) ** 2)) < 3.5
    table = groups.pooled_frame("sex")
    assert table.loc[("left", "female"), "lower"] > table.loc[("left", "male"), "upper"]
    weights = X.chunk(0).weights
    people = model.predict_samples(X[:1], 100 * y[:1]).sample(5, 0)
    np.testing.assert_allclose(
        np.average(people, 1, weights) - 100 * y[:1].to_numpy(), 0, atol=1e-8
    )


def test_a_level_that_the_fit_never_saw_gets_a_wide_interval(binomial):
    areas = [bp.Bags([pd.DataFrame({"group": ["a", g]})], counts=[[150, 150]]) for g in "bz"]
    seen = binomial[1].predict_subgroups(areas[0], "group")
    with pytest.warns(bp.DataNotice):
        unseen = binomial[1].predict_subgroups(areas[1], "group")
    assert unseen.std()[1] > 1.2 * seen.std()[1]
    assert unseen.to_frame()["far"].all()


def test_answers_survive_a_file_and_a_pickle(each_family, tmp_path):
    (X, y, *_), model = each_family
    model.save(tmp_path / "model.bpd")
    loaded = bp.load(tmp_path / "model.bpd")
    for ask in (
        lambda m: m.predict_dist(X[:5]),
        lambda m: m.predict_subgroups(X[:5], "group", y[:5]),
    ):
        pd.testing.assert_frame_equal(
            pickle.loads(pickle.dumps(ask(loaded))).to_frame(), ask(model).to_frame()
        )
    assert repr(loaded.summary()) == repr(model.summary())


def test_the_figures_draw_the_intervals_and_the_lines(binomial):
    (X, y, _, people), model = binomial
    groups = model.predict_subgroups(X, by="group", y=y)
    left, right = plt.figure().subplots(1, 2)
    ends = np.array(subgroups(groups, ax=left).collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, groups.pooled_frame("group")[["lower", "upper"]])
    lines = np.array(tomography(groups, "b", ax=right).collections[0].get_segments())
    share = (people[1::3] / X.sizes)[:, None]
    np.testing.assert_allclose(
        share * lines[..., 0] + (1 - share) * lines[..., 1] - y[:, None], 0, atol=1e-12
    )
    assert np.all(np.isclose(np.abs(lines - 0.5).max(axis=2), 0.5))
    with pytest.raises(ValueError, match="there is no group 'd'"):
        tomography(groups, "d", ax=right)
    plt.close("all")
