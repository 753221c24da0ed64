"""Families, bad labels, the arguments of `fit`, the engines and the summary."""

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp
from bpd_prob.estimators.aggregate.families import choose_family

THREE = bp.Bags([[[0.0], [1.0]]] * 3, ids=["Ash", "Elm", "Oak"], counts=[[60, 40]] * 3)


def fit(X, y, family="auto", aggregate="mean", **arguments):
    return bp.AggregateRegressor(family, aggregate=aggregate, random_state=0).fit(X, y, **arguments)


@pytest.mark.parametrize(
    ("aggregate", "y", "family"),
    [
        ("mean", [0.0, 0.5, 1.0], "binomial"),
        ("mean", [2.0, 0.5, -1.0], "normal"),
        ("mean", [[0.2, 0.8], [0.5, 0.5], [0.33, 0.66]], "multinomial"),
        ("mean", [[20, 80], [50, 50], [33, 66]], "multinomial"),
        ("mean", [[0.2, 0.3], [0.5, 0.1], [0.3, 0.3]], "normal"),
        ("sum", [30, 50, 100], "binomial"),
        ("sum", [0, 3, 1], "poisson"),
        ("sum", [300, 50, 170], "poisson"),
        ("sum", [30.5, 50, 70], "normal"),
        ("sum", [[20, 80], [50, 50], [0, 100]], "multinomial"),
    ],
)
def test_auto_reads_the_family_from_the_labels(aggregate, y, family):
    assert choose_family("auto", aggregate, np.array(y, dtype=float), THREE)[0] == family


def test_rates_per_100_000_are_read_as_counts_of_events(simulate):
    X, y, _, people = simulate("poisson", n=30)
    rates = np.round(1e5 * y, 1)
    groups = fit(X, rates, "poisson").predict_subgroups(X, by="group", y=rates)
    events = groups.median() * people / 1e5
    np.testing.assert_allclose(events, events.round(), atol=0.001)


def test_auto_names_the_lone_label_that_is_no_rate(binomial):
    X, y, *_ = binomial[0]
    with pytest.warns(bp.DataNotice, match="except in 'area 7'"):
        assert choose_family("auto", "mean", np.where(np.arange(80) == 7, 55, y), X)[0] == "normal"


@pytest.mark.parametrize(
    ("family", "aggregate", "y", "message"),
    [
        ("binomial", "mean", [0.2, 1.2, 0.4], "area 'Elm'.*from 0 to 1"),
        ("binomial", "mean", [0.2, 0.3, -0.1], "area 'Oak'.*from 0 to 1"),
        ("binomial", "sum", [20, 101, 30], "area 'Elm'.*100 people.*cannot exceed"),
        ("poisson", "sum", [-1, 2, -3], r"area 'Ash' \(and 1 other\).*negative"),
        ("multinomial", "mean", [[0.5, 0.5], [0.5, 0.4], [0.1, 0.9]], "area 'Elm'.*must sum to 1"),
        ("multinomial", "sum", [[50, 50], [50, 50], [10, 70]], "area 'Oak'.*the area's people"),
        ("multinomial", "mean", [0.2, 0.3, 0.4], "a column of y for each class"),
        ("poisson", "sum", [[1, 2]] * 3, "takes one label"),
        ("gamma", "mean", [0.2, 0.3, 0.4], "family must be"),
        ("auto", "total", [0.2, 0.3, 0.4], "aggregate must be"),
    ],
)
def test_bad_labels_are_refused_by_the_areas_name(family, aggregate, y, message):
    with pytest.raises(ValueError, match=message):
        fit(THREE, y, family, aggregate)


def test_bad_questions_are_refused(binomial):
    (X, *_), model = binomial
    with pytest.raises(ValueError, match=r"area 'area 1'.*from 0 to 1"):
        model.predict_subgroups(X[:2], by="group", y=[0.5, 50])
    with pytest.raises(ValueError, match="no label prior to swap"):
        model.predict_dist(X, target="balanced")
    with pytest.raises(ValueError, match="fitted without groups="):
        model.predict_dist(X, groups=np.zeros(len(X)))


@pytest.mark.parametrize(
    ("family", "aggregate", "y"),
    [("binomial", "mean", [0.0] * 3), ("poisson", "sum", [0] * 3), ("normal", "sum", [5, 7.5, 6])],
)
def test_three_alike_areas_give_finite_answers_that_add_up(family, aggregate, y):
    model = fit(THREE, y, family, aggregate)
    assert np.isfinite(model.predict_dist(THREE).log_prob(y)).all()
    draws = model.predict_subgroups(THREE, by=0, y=y).per_person().sample(10).reshape(10, 3, 2)
    np.testing.assert_allclose(draws @ [0.6, 0.4] - np.divide(y, 100), 0, atol=1e-12)


def test_the_summary_says_why_groups_cannot_be_told_apart(simulate, binomial):
    alike = simulate("binomial", size=3000, concentration=500)
    vague, clear = fit(alike.X, alike.y), binomial[1]
    assert "say little about 'group', because areas hardly differ" in vague.summary()
    assert "say little" not in clear.summary()
    assert "binomial, chosen because" in clear.summary()
    pooled = vague.predict_subgroups(alike.X, by="group", y=alike.y).pooled_frame("group", 0.99)
    truth = np.average(alike.truth.reshape(-1, 3), axis=0, weights=alike.people.reshape(-1, 3))
    assert np.all((pooled["lower"] < truth) & (truth < pooled["upper"]) & (pooled["std"] > 0.07))


@pytest.mark.parametrize("route", ["groups", "covariate"])
def test_a_higher_level_is_a_random_effect(simulate, route):
    state = np.arange(200) % 20
    effects = np.random.default_rng(1).normal(0, 0.8, 20)
    X, y, *_ = simulate("normal", n=200, shift=effects[state])
    names = np.array([f"state {s}" for s in state])
    train, known, new = (state < 15) & (np.arange(200) < 140), (state < 15), state >= 15
    known = known & ~train
    if route == "groups":
        model = fit(X[train], y[train], groups=names[train])
        dists = [model.predict_dist(X[at], groups=names[at]) for at in (known, new)]
    else:
        X = bp.Bags(X, ids=X.ids, covariates=pd.DataFrame({"state": names}))
        model = fit(X[train], y[train])
        with pytest.warns(bp.DataNotice):
            dists = [model.predict_dist(X[at]) for at in (known, new)]
    assert np.sqrt(np.mean((dists[0].mean() - y[known]) ** 2)) < 0.45
    assert dists[0].std().mean() < 0.45
    assert dists[1].std().mean() == pytest.approx(np.hypot(effects[:15].std(), 0.33), rel=0.25)


def test_weights_count_and_known_errors_are_taken_out(simulate):
    X, y, *_ = simulate("normal", n=150)
    clean = fit(X, y).predict_dist(X)
    spoiled = np.where(np.arange(150) < 20, y + 5, y)
    dropped = fit(X, spoiled, sample_weight=1.0 * (np.arange(150) >= 20)).predict_dist(X)
    assert np.mean(np.abs(dropped.mean() - clean.mean())) < 0.15 * clean.std().mean()
    errors = np.resize([0.05, 1.0], 150)
    noisy = y + errors * np.random.default_rng(0).normal(size=150)
    told = fit(X, noisy, label_std=errors).predict_dist(X)
    assert np.median(told.std() / clean.std()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    "engine", ["map", "svi", bp.NUTS(draws=800, warmup=300, chains=1)], ids=str
)
# One short chain cannot meet the thresholds that are set for four long ones.
@pytest.mark.filterwarnings("ignore:The nuts fit:bpd_inference.ConvergenceWarning")
def test_engines_agree(binomial, engine):
    (X, y, *_), laplace = binomial
    model = laplace.refit(engine)
    if isinstance(engine, bp.NUTS):
        assert model.posterior_.diagnostics.r_hat < 1.05
        assert model.posterior_.diagnostics.divergences < 0.01 * engine.draws
    wanted, dist = laplace.predict_dist(X), model.predict_dist(X)
    assert np.median(np.abs(dist.mean() - wanted.mean()) / wanted.std()) < 0.1
    assert np.median(dist.std() / wanted.std()) == pytest.approx(1, abs=0.15)
    wanted, pooled = (
        m.predict_subgroups(X, "group", y).pooled_frame("group") for m in (laplace, model)
    )
    assert np.all(np.abs(pooled["mean"] - wanted["mean"]) < 0.5 * wanted["std"])
    if engine != "map":
        np.testing.assert_allclose(pooled["std"], wanted["std"], rtol=0.3)


def test_arviz_gets_the_density_of_the_labels(each_family):
    (X, y, *_), model = each_family
    tree = model.to_arviz(draws=64)
    density = np.exp(tree["log_likelihood"]["y"].to_numpy()).mean(axis=(0, 1))
    np.testing.assert_allclose(np.log(density), model.predict_dist(X).log_prob(y), atol=1e-6)
    assert "group=a" in tree["posterior"]["weights"].coords["feature"]
