"""Attempts to read names, labels and rows of single examples from a default model file."""

import io
import zipfile
from dataclasses import fields, is_dataclass

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.base import clone

import bpd_prob as bp
from bpd_models.anonymity import shared_clusters
from bpd_models.features.boosting import BoostedTrees
from bpd_models.features.forest import Forest
from bpd_models.features.landmarks import Landmarks, place_landmarks
from bpd_models.features.layer import Layer
from bpd_prob.embedding.pipeline import Encoder
from bpd_prob.estimators.score.default_learners import Boosting

pytestmark = pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")

N, MANY = 60, 200
BAG_MODELS = [
    bp.RBFNetwork(n_landmarks=MANY),
    bp.BLR(n_landmarks=MANY),
    bp.Shrinkage(n_landmarks=MANY, representers=MANY),
    bp.BDR(n_landmarks=MANY),
    bp.BagRegressor(n_landmarks=MANY, embedding="joint"),
    bp.AggregateRegressor("normal"),
]
TABLE_MODELS = [bp.BayesianPD(kernel="rbf", n_landmarks=MANY), bp.DebiasedRegressor()]


def people(rows_each):
    """Each person has a name, which one other shares, and rows with the same two features."""
    rng, person = np.random.default_rng(0), np.repeat(np.arange(N), rows_each)
    x = rng.normal(size=(N, 2))
    frame = pd.DataFrame(x[person], columns=["a", "b"]).assign(person=person)
    frame["name"] = pd.Categorical([f"secret {each // 2}" for each in person])
    frame["team"] = np.where(person % 2, "common one", "common two")
    return frame.assign(y=(x[:, 0] + 0.05 * rng.normal(size=N))[person])


def saved(model, tmp_path, *data, **options):
    """The model as its file gives it back, and all the file's bytes."""
    model = clone(model).set_params(inference="map", random_state=0).fit(*data, **options)
    model.save(tmp_path / "m.bpd")
    with zipfile.ZipFile(tmp_path / "m.bpd") as archive:
        members = [archive.read(name) for name in archive.namelist()]
    texts = (np.load(io.BytesIO(raw)) if raw[1:6] == b"NUMPY" else raw for raw in members)
    return bp.load(tmp_path / "m.bpd"), " ".join(str(np.ravel(each).tolist()) for each in texts)


def parts(value, kind):
    """Every object of one kind that a fitted model holds."""
    if isinstance(value, kind):
        return [value]
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    items = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | list | tuple)
    return [part for item in items for part in parts(item, kind)] if is_container else []


@pytest.fixture
def layers(monkeypatch):
    """Each layer that is fitted, with the examples in its own coordinates."""
    fit, seen = Layer.fit, []

    def watched(x, *arguments):
        seen.append((fit(x, *arguments), x))
        return seen[-1][0]

    monkeypatch.setattr(Layer, "fit", watched)
    return seen


def recovered(points, x):
    """How many points are one of the rows x, or the mean of two."""
    x = np.unique(x, axis=0)
    means = ((x[:, None] + x) / 2).reshape(-1, x.shape[1])
    return int(np.sum(cdist(points, means).min(axis=1) < 1e-7))


@pytest.mark.parametrize("model", BAG_MODELS, ids=lambda model: type(model).__name__)
def test_no_name_sample_or_label_of_a_bag_can_be_read(model, tmp_path, layers):
    frame = people(3).assign(patient=lambda frame: frame["name"])
    frame["b"] += np.random.default_rng(1).normal(size=len(frame))
    X, y = bp.read_bags(frame, "person", "y", covariates="patient")
    groups = {"groups": X.covariates["patient"]} if hasattr(model, "predict_samples") else {}
    loaded, text = saved(model, tmp_path, X, y, **groups)
    assert "secret" not in text
    assert "common one" in text

    encoder = parts(loaded.fitted_, Encoder)[0]
    x, landmarks = encoder.transform(X.collect().frame), parts(loaded.fitted_, Landmarks)
    versions = [x]
    if isinstance(model, bp.BagRegressor):
        pairs = zip(loaded.fitted_.embedder.features.marginals, x.T, strict=True)
        versions.append(np.column_stack([m.normal_scores(*m.locate(c)) for m, c in pairs]))
        (forest,) = parts(loaded.fitted_, Forest)
        z = loaded.labels_.standardise(y.to_numpy())
        # Of some thousand means, a few fall beside a label by chance.
        assert np.mean(np.abs(forest.values[:, None] - z).min(axis=1) < 2e-5) < 0.005
        assert layers
    assert landmarks
    assert not any(recovered(each.points, version) for each in landmarks for version in versions)
    assert not any(recovered(layer.anchors, x) for layer, x in layers)


@pytest.mark.parametrize("model", TABLE_MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("rows", ["single", "copies", "new labels", "visits"])
def test_no_name_or_row_of_a_table_can_be_read(model, rows, tmp_path, layers):
    frame, rng = people(1 if rows == "single" else 4), np.random.default_rng(1)
    if rows == "new labels":
        frame = frame.assign(y=rng.normal(frame["y"])).drop(columns="name")
    if rows == "visits":
        frame["b"] += 0.01 * rng.normal(size=len(frame))
    X = frame.drop(columns=["person", "y"])
    loaded, text = saved(model, tmp_path, X, frame["y"])
    assert "secret" not in text
    assert "common one" in text
    found = [(layer.anchors, x) for layer, x in layers]
    for each in parts(loaded.fitted_, Landmarks):
        found.append((each.points, parts(loaded.fitted_, Encoder)[0].transform(X)))
    assert found
    # Every row of one person has the same first feature.
    assert not any(recovered(points[:, :1], x[:, :1]) for points, x in found)


def test_levels_hold_only_the_order_of_their_labels(tmp_path):
    """Their means would differ between folds by the labels that were held out."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"firm": [f"f{i % 40}" for i in range(200)], "x": rng.normal(size=200)})
    loaded, _ = saved(bp.DebiasedRegressor(), tmp_path, X, rng.normal(np.arange(200) % 40))
    values = np.array([each.level_values[0] for each in parts(loaded.fitted_, Boosting)])
    assert np.all(values % 1 == 0)
    assert np.ptp(values) > 30


def test_no_leaf_of_a_boosted_tree_is_one_heavy_row():
    rng = np.random.default_rng(0)
    x, y, weights = np.arange(100.0)[:, None], rng.normal(size=100), np.ones(100)
    y[[0, 50, 51]], weights[[0, 50, 51]] = [30, -40, -40], 50
    options = {"num_iterations": 1, "learning_rate": 1.0, "min_data_in_leaf": 3, "num_leaves": 16}
    fitted = BoostedTrees.fit(x, y, weights, **options).predict(x)
    assert np.abs(fitted[[0, 50, 51]] - y[[0, 50, 51]]).min() > 0.3


@pytest.mark.parametrize("seed", range(20))
def test_every_cluster_has_three_examples_and_every_point_a_cluster(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(6, 80)
    points, examples = rng.standard_cauchy((n, 2)), np.arange(n) % rng.integers(3, n)
    seeds, mass = points[: rng.integers(1, n)], rng.uniform(0.1, 5, n)
    shares = shared_clusters(points, seeds, np.array([np.arange(n), examples]), mass).toarray()
    assert min(len(set(examples[row > 0])) for row in shares) >= 3
    assert np.all(np.sum(shares > 0, axis=0) == 1)
    np.testing.assert_allclose(shares.sum(axis=1), 1)


def test_a_value_that_three_bags_share_is_a_landmark_of_its_own():
    x = np.repeat([0.0, 1, 5], [3, 3, 40])[:, None]
    bags = np.r_[0, 1, 2, 0, 1, 2, np.arange(40) % 2]
    np.testing.assert_allclose(place_landmarks(x, bags, 10, 0).ravel(), [0, 203 / 43])
    np.testing.assert_allclose(place_landmarks(x, np.arange(46), 10, 0).ravel(), [0, 1, 5])
