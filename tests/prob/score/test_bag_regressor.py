import io
import re
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score

import bpd_prob as bp
from bpd_prob.embedding.embeddings import Embedder
from bpd_prob.estimators.score import bag_scorer, fitted_bags


def normal_bags(y, sizes, rng):
    """Samples Normal(y, 2²) beside a useless feature: the evidence is Normal(mean, 4 / N)."""
    return [rng.normal([label, 0.0], 2.0, (n, 2)) for label, n in zip(y, sizes, strict=True)]


def covered(dist, y):
    return np.mean(np.abs(dist.cdf(y) - 0.5) < 0.45)


def fit_skewed(seed):
    rng = np.random.default_rng(seed)
    y = rng.exponential(1.0, 500)
    X = normal_bags(y, rng.choice([3, 12, 100], 500), rng)
    return X, y, bp.BagRegressor(random_state=0).fit(X, y)


@pytest.fixture(scope="module")
def skewed():
    return fit_skewed(0)


def exact(X, log_prior, high):
    edges = np.linspace(0, high, 801)
    grid = (edges[1:] + edges[:-1]) / 2
    evidence = [stats.norm.logpdf(grid, bag[:, 0].mean(), 2 / len(bag) ** 0.5) for bag in X]
    return bp.Predictive.from_grid(edges, np.array(evidence) + log_prior(grid))


@pytest.mark.parametrize("size", [3, 100])
def test_it_is_close_to_bayes_rule_and_calibrated_at_each_size(skewed, size):
    rng = np.random.default_rng(size)
    y = rng.exponential(1.0, 1000)
    X = normal_bags(y, [size] * 1000, rng)
    dist = skewed[2].predict_dist(X)
    assert np.mean(exact(X, np.negative, 14).log_prob(y) - dist.log_prob(y)) < 0.1
    assert covered(dist, y) == pytest.approx(0.9, abs=0.04)
    if size == 3:
        assert np.mean(dist.mean() > dist.median()) > 0.75


def test_a_target_swaps_the_label_prior(skewed):
    rng = np.random.default_rng(1)
    y = rng.uniform(0, 4, 1000)
    X = normal_bags(y, [6] * 1000, rng)
    models = skewed[2], fit_skewed(1)[2], fit_skewed(2)[2]
    swapped = [model.predict_dist(X, target=bp.priors.Uniform(0, 4)) for model in models]
    best = exact(X, np.zeros_like, 4).log_prob(y)
    assert np.mean([best - dist.log_prob(y) for dist in swapped]) < 0.06
    assert np.mean([covered(dist, y) for dist in swapped]) == pytest.approx(0.9, abs=0.04)
    assert np.mean(skewed[2].predict(X) - y) < -0.25


def test_a_higher_score_means_a_higher_label(skewed):
    model = skewed[2].fitted_
    rows = {k: np.repeat(v[:1], 40, axis=0) for k, v in model.training.rows.items() if k != "y"}
    rows["score"] = np.linspace(-1.5, 6, 40)[:, None]
    rows["estimates"] = rows["score"][..., None] + 0 * rows["estimates"]
    for target in ("train", "balanced"):
        medians = model.predictive(rows, pd.RangeIndex(40), target).median()
        assert np.diff(medians).min() > -0.02
        assert medians[0] < 0.5 < 4 < medians[-1]


@pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")
def test_variance_parts_add_up_and_sampling_fades_with_size(skewed):
    X = normal_bags([1.5] * 40, [3] * 20 + [3000] * 20, np.random.default_rng(2))
    parts = bp.analysis.decompose(skewed[2], X).drop(columns="total")
    assert parts.sum(axis=1).to_numpy() == pytest.approx(skewed[2].predict_dist(X).std() ** 2)
    share = parts["bag_sampling"] / parts.sum(axis=1)
    assert share[:20].mean() > 0.8 > 0.4 > share[20:].mean()


def test_order_and_units_do_not_matter(skewed):
    X, y, model = skewed
    order = np.random.default_rng(0).permutation(len(y))
    other = clone(model).fit([X[i][::-1] for i in order], 1e9 * y[order])
    assert other.predict(X[:50]) / 1e9 == pytest.approx(model.predict(X[:50]), abs=5e-3)


def test_pure_noise_gives_the_target_prior():
    rng = np.random.default_rng(3)
    y, X = rng.gamma(3.0, size=400), normal_bags(np.zeros(700), rng.integers(1, 30, 700), rng)
    model = bp.BagRegressor(random_state=0).fit(X[:400], y)
    assert "no signal" in model.summary()
    dist = model.predict_dist(X[400:])
    assert dist.mean() == pytest.approx(y.mean(), abs=0.02 * y.std())
    assert dist.cdf(2.0) == pytest.approx(model.train_prior_.cdf(2.0), abs=1e-3)
    flat = model.predict_dist(X[400:], "balanced")
    assert flat.cdf(3.0) == pytest.approx(model.fitted_.target.resolve("balanced").cdf(3.0))


@pytest.mark.parametrize("seed", range(3))
def test_a_faint_signal_moves_predictions_only_a_little(seed):
    rng = np.random.default_rng(seed)
    y = rng.gamma(3.0, size=1500)
    X = normal_bags(0.1 * y, rng.integers(1, 12, 1500), rng)
    model = bp.BagRegressor(random_state=0).fit(X[:1000], y[:1000])
    assert "no signal" not in model.summary()
    dist = model.predict_dist(X[1000:])
    assert np.abs(dist.mean() - y.mean()).max() < 1.5 * y.std()
    bayes = exact(X[1000:], stats.gamma(3.0, scale=0.1).logpdf, 2)
    assert dist.std() == pytest.approx(10 * bayes.std(), abs=0.75 * y.std())
    assert np.median(dist.std()) == pytest.approx(10 * np.median(bayes.std()), rel=0.1)
    assert covered(dist, y[1000:]) == pytest.approx(0.9, abs=0.045)


def test_covariates_size_weights_and_blanks():
    rng = np.random.default_rng(4)
    sizes, region = rng.integers(4, 80, 300), rng.choice(["north", "south"], 300)
    y = np.log(sizes) + (region == "north") + rng.normal(0, 0.1, 300)
    bag = np.repeat(np.arange(300), sizes)
    frame = pd.DataFrame({"bag": bag, "region": region[bag], "y": y[bag]})
    frame["x"] = np.where(rng.random(len(bag)) < 0.2, np.nan, rng.normal(size=len(bag)))
    frame["w"] = rng.uniform(0.5, 2, len(bag))

    def fit(frame):
        X, y = bp.read_bags(frame, bag="bag", label="y", weight="w", covariates=["region"])
        model = bp.BagRegressor(random_state=0).fit(X[:250], y.iloc[:250])
        return model, model.predict(X[250:])

    model, predicted = fit(frame)
    assert np.std(predicted - y[250:]) < 0.15
    effect = model.summary()["Covariates"].loc["log bag size"].item()
    assert effect == pytest.approx(np.log(sizes).std(), rel=0.15)
    assert fit(frame.assign(w=frame["w"] * 1e6))[1] == pytest.approx(predicted, abs=5e-3)


def test_vector_labels_keep_their_correlation(tmp_path):
    rng = np.random.default_rng(5)
    mean = rng.normal(size=500)
    y = mean[:, None] * [1, -2] + rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 500) * 0.5
    X = normal_bags(mean, [400] * 500, rng)
    model = bp.BagRegressor(random_state=0).fit(X[:300], pd.DataFrame(y[:300], columns=["a", "b"]))
    dist = model.predict_dist(X[300:])
    errors = (y[300:] - dist.mean()).T
    spread = (dist.sample(50, random_state=0) - dist.mean()).reshape(-1, 2).T
    assert np.corrcoef(spread)[0, 1] == pytest.approx(np.corrcoef(errors)[0, 1], abs=0.12)
    assert (
        dist.log_prob(y[300:]).mean()
        > -stats.multivariate_normal(cov=np.cov(errors)).entropy() - 0.15
    )
    model.save(tmp_path / "model.bpd")
    assert np.array_equal(bp.load(tmp_path / "model.bpd").predict(X[300:]), dist.mean())


@pytest.fixture(scope="module")
def votes():
    X, y, truth = bp.datasets.make_vote_shares(300, truth_by="sex", random_state=0)
    return X, y, truth, bp.BagRegressor(random_state=0).fit(X, y)


def test_shares_stay_on_the_simplex(votes):
    X, y, _, model = votes
    dist = model.predict_dist(X[:20])
    for values in (dist.mean(), dist.sample(50, random_state=0)):
        assert values.min() >= 0
        assert values.sum(axis=-1) == pytest.approx(1.0)
    assert np.all(np.abs(dist.mean() - y[:20]).mean() < 0.5 * y.std())


def test_subgroups_recover_the_known_truth(votes):
    X, y, truth, model = votes
    groups = model.predict_subgroups(X[:60], by="sex")
    truth = truth.loc[groups.index]
    parents = y.loc[groups.index.get_level_values(0)].to_numpy()
    error = np.abs(groups.mean() - truth).mean(axis=None)
    assert error < 0.7 * np.abs(parents - truth).mean(axis=None)
    pooled = groups.pooled("sex", 400, random_state=0)[y.columns[0]]
    weighted = truth.iloc[:, 0].mul(groups.weights).groupby("sex").sum()
    wanted = weighted / groups.weights.groupby("sex").sum()
    contrast, true = pooled.iloc[:, 0] - pooled.iloc[:, 1], wanted.iloc[0] - wanted.iloc[1]
    assert abs(contrast.mean() - true) < 3 * contrast.std() < abs(true)


@pytest.mark.parametrize("engine", ["map", "svi", "nuts"])
def test_engines_agree(engine):
    X, y = bp.datasets.make_gamma_bags(140, sizes=np.resize([10, 60], 140), random_state=0)
    laplace = bp.BagRegressor(random_state=0).fit(X[:100], y[:100])
    wanted, dist = laplace.predict_dist(X[100:]), laplace.refit(engine).predict_dist(X[100:])
    assert np.median(np.abs(dist.mean() - wanted.mean()) / wanted.std()) < 0.15
    assert np.median(dist.std() / wanted.std()) == pytest.approx(1, abs=0.15)


def test_it_works_with_model_selection():
    X, y = bp.datasets.make_gamma_bags(90, sizes=200, random_state=0)
    model = bp.BagRegressor(nonlinear=False, inference="map", random_state=0)
    assert cross_val_score(model, X, y, cv=2).min() > 0.6
    search = GridSearchCV(model, {"embedding": ["leaves", "additive"]}, cv=2).fit(X, y)
    assert search.best_params_ == {"embedding": "additive"}


@pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")
def test_blocks_of_bags_and_unused_embeddings_change_no_prediction(monkeypatch):
    rng = np.random.default_rng(6)
    sizes, region = rng.integers(1, 9, 300), rng.normal(size=300)
    x, counts = rng.normal(size=(sizes.sum(), 2)), rng.integers(1, 4, sizes.sum())
    X = bp.Bags.from_rows(x, sizes, weights=1 + x[:, 1] ** 2, counts=counts, covariates=region)
    y = x[np.cumsum(sizes) - 1, 0] + region
    # Only the best expert is kept, so the joint embedding or the leaves are of no use.
    monkeypatch.setattr(bag_scorer, "_LEAST_SHARE", 1.0)
    lean = bp.BagRegressor(random_state=0).fit(X, y)
    monkeypatch.setattr(Embedder, "keeping", lambda self, names: self)
    whole = clone(lean).fit(X, y)
    assert len(lean.fitted_.embedder.features) < len(whole.fitted_.embedder.features)
    wanted = whole.predict(X)
    monkeypatch.setattr(fitted_bags, "_BLOCK_BAGS", 70)
    assert lean.predict(X) == pytest.approx(wanted, abs=1e-4)


def test_the_first_stage_shows_progress_on_a_terminal(skewed, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    bp.BagRegressor(random_state=0).fit(skewed[0][:60], skewed[1][:60])
    steps = [int(count) for count in re.findall(r"First stage.*?(\d+)/\?", stream.getvalue())]
    assert steps[0] == 0 < 5 < steps[-1]


def test_bad_arguments_are_named(skewed):
    X, y, _ = skewed
    with pytest.raises(ValueError, match="embedding must be"):
        bp.BagRegressor(embedding="rbf").fit(X, y)
    with pytest.raises(ValueError, match="shares=True needs"):
        bp.BagRegressor(shares=True).fit(X, y)
    with pytest.raises(ValueError, match="bounds"):
        bp.BagRegressor(bounds=(0, 1)).fit(X, y)
