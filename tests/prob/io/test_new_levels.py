"""A new level or blank among a bag's samples is averaged over, as one in a row is."""

import re

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp

NEW = 60


def long_table(n, word, seed):
    """The label is ten times the share of a bag that has the word."""
    rng, bag = np.random.default_rng(seed), np.repeat(np.arange(n), 20)
    has_word = rng.random(len(bag)) < rng.random(n)[bag]
    y = 10 * np.bincount(bag, has_word) / 20 + 0.2 * rng.normal(size=n)
    columns = {"sex": np.where(has_word, word, "male"), "x": rng.normal(size=len(bag))}
    return pd.DataFrame(columns | {"bag": bag + 1000 * seed, "y": y[bag]})


MODELS = {
    "BLR": bp.BLR(n_landmarks=10),
    "Shrinkage": bp.Shrinkage(n_landmarks=10),
    "BagRegressor": bp.BagRegressor(nonlinear=False),
    "AggregateRegressor": bp.AggregateRegressor("normal"),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    model, path = MODELS[request.param], tmp_path_factory.mktemp("new") / "m.bpd"
    X, y = bp.read_bags(long_table(120, "female", 0), "bag", "y")
    model.set_params(random_state=0).fit(X, y).save(path)
    return bp.load(path)


@pytest.mark.parametrize("word", ["F", ""])
def test_intervals_cover_and_the_cell_is_named(model, word, tmp_path):
    usual, odd = long_table(20, "female", 1), long_table(NEW, word, 2)
    X, y = bp.read_bags(pd.concat([usual, odd]), "bag", "y")
    has_word = odd.groupby("bag")["sex"].apply(lambda cells: (cells == word).any()).to_numpy()
    with pytest.warns(bp.DataNotice, match=rf"{has_word.sum()} of 80 bags .* 'sex' \('{word}'\)"):
        frame = model.predict_dist(X).to_frame()
    assert frame["far"].to_numpy()[20:][has_word].all()
    assert y.between(frame["lower"], frame["upper"])[20:].mean() > 0.9 - 3 * np.sqrt(0.09 / NEW)
    np.testing.assert_allclose(frame["mean"][:20], model.predict(X[:20]), atol=1e-6)


def test_every_reader_gives_the_same_predictions(read, tmp_path):
    X, y = bp.read_bags(long_table(40, "female", 0), "bag", "y")
    model, new = bp.BLR(n_landmarks=6, random_state=0).fit(X, y), long_table(4, "F", 1)
    new.to_csv(tmp_path / "a.csv", index=False)
    found = []
    for bags in (read(tmp_path / "a.csv", "bag", "y")[0], bp.read_bags(new, "bag", "y")[0]):
        with pytest.warns(bp.DataNotice, match="'F'"):
            found.append(model.predict(bags, return_std=True))
    np.testing.assert_allclose(*found)


def test_rare_levels_in_every_bag_are_nothing_new():
    def with_rare_levels(seed):
        frame = long_table(60, "female", seed)
        own = np.random.default_rng(seed).random(len(frame)) < 0.2
        words = frame["sex"].mask(own, "rare " + frame["bag"].astype(str))
        return bp.read_bags(frame.assign(sex=words), "bag", "y")

    with pytest.warns(bp.DataNotice, match="levels with fewer than three examples"):
        model = bp.BLR(n_landmarks=6, random_state=0).fit(*with_rare_levels(0))
    assert model.fitted_.training_range.unseen(with_rare_levels(1)[0]).mean() < 0.25


@pytest.mark.parametrize("for_bags", [False, True])
@pytest.mark.parametrize("period", [2, 3])
def test_a_notices_share_is_that_of_the_far_column(for_bags, period):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 4, 1))
    y = x.mean(axis=(1, 2)) + 0.3 * rng.normal(size=1000)
    x[200::period] += 50
    model, X = (bp.BLR(n_landmarks=5), x) if for_bags else (bp.BayesianPD(), x.mean(axis=1))
    with pytest.warns(bp.DataNotice, match="unlike all the training") as notices:
        far = model.fit(X[:200], y[:200]).predict_dist(X[200:]).to_frame()["far"]
    assert re.search(r"\d+%", str(notices[0].message))[0] == f"{far.mean():.0%}"
