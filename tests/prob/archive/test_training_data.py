"""A model file holds the training examples only on request."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import bpd_prob as bp

pytestmark = pytest.mark.filterwarnings("ignore:.*point estimate:bpd_prob.DataNotice")

# A prime, so that no other axis has this length by chance.
N = 211
QUICK = {"inference": "map", "random_state": 0}
MODELS = {
    "RBFNetwork": (bp.RBFNetwork(n_landmarks=5), "bags"),
    "BLR": (bp.BLR(n_landmarks=5), "bags"),
    "Shrinkage": (bp.Shrinkage(n_landmarks=5), "bags"),
    "BagRegressor": (bp.BagRegressor(n_landmarks=5), "bags"),
    "AggregateRegressor": (bp.AggregateRegressor(), "bags"),
    "gai": (bp.BayesianPD("gai"), "table"),
    "bmc": (bp.BayesianPD("bmc"), "table"),
    "bni": (bp.BayesianPD("bni", kernel="rbf", n_landmarks=5), "table"),
    "DebiasedRegressor": (bp.DebiasedRegressor(), "table"),
    "own learner": (bp.DebiasedRegressor(Ridge()), "table"),
}


def examples(kind):
    rng = np.random.default_rng(0)
    ids = pd.Index([f"patient-{number}" for number in range(N)], name="id")
    y = pd.Series(rng.gamma(4.0, size=N), ids)
    owner = np.repeat(np.arange(N), rng.integers(2, 9, N) if kind == "bags" else 1)
    x = rng.normal(y.to_numpy()[owner, None] * [1.0, 0.5, 0.0])
    frame = pd.DataFrame(x, ids[owner], [*"abc"])
    if kind == "table":
        return frame, y, x
    return bp.read_bags(frame.reset_index(), bag="id")[0], y, frame.groupby("id").mean().to_numpy()


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    (model, kind), folder = MODELS[request.param], tmp_path_factory.mktemp("models")
    X, y, features = examples(kind)
    model.set_params(**QUICK).fit(X, y).save(folder / "default.bpd")
    model.save(folder / "whole.bpd", training_data=True)
    return model, X, y, features, folder


def contents(path):
    """All of a file's text, and its arrays."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    arrays = [np.load(io.BytesIO(raw)) for name, raw in members.items() if name.endswith(".npy")]
    return b"".join(members.values()), arrays


def share_found(values, arrays):
    """The greatest share of the values, as they are or standardised, that one array holds."""
    shares = [0.0]
    for version in (values, (values - values.mean()) / values.std()):
        for array in arrays:
            if array.dtype.kind == "f":
                shares.append(
                    np.isin(np.float32(version), np.float32(array.clip(-1e9, 1e9))).mean()
                )
    return max(shares)


def test_a_default_file_holds_no_id_label_or_row(case):
    _, _, y, features, folder = case
    text, arrays = contents(folder / "default.bpd")
    assert b"patient" not in text
    assert not [array.shape for array in arrays if N in array.shape]
    # Ranges, quantiles and the edges of histograms fall on a few of the values.
    for values in (y.to_numpy(), *features.T):
        assert share_found(values, arrays) < 0.3


def test_the_same_search_finds_them_when_they_are_saved(case):
    _, _, y, _, folder = case
    text, arrays = contents(folder / "whole.bpd")
    assert b"patient-210" in text
    assert [array.shape for array in arrays if N in array.shape]
    assert share_found(y.to_numpy(), arrays) > 0.9


def test_a_default_file_predicts_summarises_and_gives_its_draws(case):
    model, X, _, _, folder = case
    loaded = bp.load(folder / "default.bpd")
    for target in ["train"] if isinstance(model, bp.AggregateRegressor) else ["train", "balanced"]:
        found, expected = (m.predict_dist(X[:5], target).to_frame() for m in (loaded, model))
        pd.testing.assert_frame_equal(found, expected, check_exact=True)
    assert str(loaded.summary()) == str(model.summary())
    assert loaded.to_arviz()["posterior"].equals(model.to_arviz()["posterior"])


def test_a_call_that_needs_the_training_data_says_so(case):
    *_, folder = case
    loaded = bp.load(folder / "default.bpd")
    with pytest.raises(ValueError, match=r"refit needs the training data.*training_data=True"):
        loaded.refit("laplace")
    with pytest.raises(ValueError, match="needs the training data"):
        loaded.save(folder / "again.bpd", training_data=True)


def test_a_file_with_training_data_refits_as_the_model_does(case):
    model, X, _, _, folder = case
    found, expected = (
        m.refit("map").predict(X[:5]) for m in (bp.load(folder / "whole.bpd"), model)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_a_wrapped_estimator_leaves_its_training_data_out_too(tmp_path):
    X, y, _ = examples("table")
    bp.DebiasedRegressor(bp.BayesianPD(**QUICK), cv=2, **QUICK).fit(X, y).save(tmp_path / "m.bpd")
    assert b"patient" not in contents(tmp_path / "m.bpd")[0]
