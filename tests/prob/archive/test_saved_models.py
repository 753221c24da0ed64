"""Files that earlier versions saved open whole. If a test here fails, write a migration."""

import json
import pickle
import runpy
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from sklearn.exceptions import InconsistentVersionWarning

import bpd_prob as bp
from bpd_prob.archive import registry
from bpd_prob.archive.records import class_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(point estimate|'u' in kg):bpd_prob.DataNotice")

SAVED = Path(__file__).parent / "saved"
SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "make_saved_models.py"))
read, answers = SCRIPT["read"], SCRIPT["answers"]

DEFAULTS = sorted((SAVED / "format-1").glob("*.bpd"))
RECORDS = {
    path.with_name(f"{name}.bpd"): record
    for path in sorted(SAVED.glob("*/answers.json"))
    for name, record in json.loads(path.read_text()).items()
}
# In predictive standard deviations, and for log densities in nats.
TOLERANCE = 0.02
# A mixture as the target is laid on cells. Against quadrature, those of version 0.1 put the saved
# log densities out by up to 0.08, so finer cells cannot reproduce them more closely.
MIXTURE_NATS = 0.1
OWN_LEARNERS = {
    "debiased-claims",
    "debiased-forest",
    "debiased-frozen",
    "debiased-no-signal",
    "debiased-pipeline",
    "debiased-ridge",
}


def load(path):
    """Only a user's own learner may depend on the scikit-learn that saved it, and then says so."""
    if path.stem not in OWN_LEARNERS:
        return bp.load(path, model=SCRIPT["own_function"])
    try:
        with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
            return bp.load(path)
    except bp.ModelFileError as error:
        if "It was saved with scikit-learn" in str(error):
            pytest.skip(str(error))
        raise


def name_of(path):
    return f"{path.parent.name}/{path.stem}"


def test_every_estimator_and_every_class_in_the_registry_has_a_saved_model():
    newest = {path: record for path, record in RECORDS.items() if "format-2" in path.parent.name}
    estimators = {name for name in bp.__all__ if hasattr(getattr(bp, name), "predict_dist")}
    assert {record["estimator"] for record in newest.values()} == estimators
    saved = set()
    for path in newest:
        with zipfile.ZipFile(path) as archive:
            for name in {"model/nodes.json", "training/nodes.json"} & set(archive.namelist()):
                saved |= {node[1] for node in json.loads(archive.read(name)) if node[0] == "record"}
    assert set(map(class_of, saved)) == set(map(class_of, registry.CLASSES))


@pytest.mark.parametrize("path", DEFAULTS, ids=name_of)
def test_a_default_model_predicts_summarises_and_refits_as_when_saved(path):
    model, samples = load(path), path.with_name("samples.csv")
    if path.stem in ("BayesianPD", "DebiasedRegressor"):
        X, y = bp.read_table(samples, label="y", drop=["bag"])
    else:
        X, y = bp.read_bags(samples, bag="bag", label="y")
    saved = pd.read_csv(path.with_name("predictions.csv"), index_col=[0, 1]).loc[path.stem]
    found = model.predict_dist(X[:5]).to_frame()[saved.columns]
    errors = (found.to_numpy(float) - saved.to_numpy(float)) / saved[["std"]].to_numpy()
    assert np.abs(errors).max() < TOLERANCE
    assert "kind" in model.summary()
    assert model.to_arviz(draws=4)["log_likelihood"]["y"].shape[-1] == len(y)
    moved = model.refit("map").predict(X[:5]) - saved["mean"]
    assert np.all(np.abs(moved) < 0.5 * saved["std"])


@pytest.mark.parametrize("path", RECORDS, ids=name_of)
def test_it_predicts_under_every_target_as_when_saved(path):
    model, record = load(path), RECORDS[path]
    X, y = read(path.parent, record["data"])
    assert type(model) is getattr(bp, record["estimator"])
    for question, saved in record["answers"].items():
        target = model.target if question == "own" else question
        on_cells = target == "mixture" or isinstance(target, bp.priors.GaussianMixture)
        nats = MIXTURE_NATS / TOLERANCE if on_cells else 1.0
        for name, found in answers(model, X, y, question).items():
            unit = nats if name == "log_prob" else np.array(saved["std"])
            np.testing.assert_allclose(
                found / unit, saved[name] / np.array(unit), 0, TOLERANCE, err_msg=question + name
            )


@pytest.mark.parametrize("path", RECORDS, ids=name_of)
def test_it_summarises_converts_and_saves_again(path, tmp_path):
    model = load(path)
    X, y = read(path.parent, RECORDS[path]["data"])
    assert {"Data", "Columns", "Inference"} <= set(model.summary().sections)
    tree = model.to_arviz(draws=4)
    if name_of(path) == "format-2/cli-table":
        assert list(tree.children) == ["posterior"]
    else:
        assert tree["log_likelihood"]["y"].shape[-1] == len(y)
        assert np.isfinite(tree["log_likelihood"]["y"]).all()
    model.save(tmp_path / "again.bpd")
    again = bp.load(tmp_path / "again.bpd", model=SCRIPT["own_function"])
    np.testing.assert_array_equal(again.predict(X[:3], True), model.predict(X[:3], True))
    assert str(again.summary()) == str(model.summary())


@pytest.mark.parametrize(
    "name",
    [
        *("rbf-exact", "blr-survey", "shrinkage-vector", "bag-survey", "bag-shares"),
        *("pd-bmc", "pd-vector", "debiased-default", "debiased-frozen"),
    ],
)
def test_it_refits(name):
    path = SAVED / "format-1-options" / f"{name}.bpd"
    model, (X, _) = load(path), read(path.parent, RECORDS[path]["data"])
    mean, std = model.predict(X[:6], return_std=True)
    assert np.all(np.abs(model.refit("map").predict(X[:6]) - mean) < 0.5 * std)


@pytest.mark.parametrize(
    ("name", "subgroups", "parts"),
    [
        ("bag-survey", [4.7625, 4.0404, 5.5374, 4.3802], [0.036772, 0.004642, 0.06448]),
        ("bag-shares", [0.43317, 0.23491, 0.33193, 0.32773], [0.000448, 0.00125, 0.000023]),
    ],
)
def test_a_format_1_bag_regressor_explains_itself_as_it_did(name, subgroups, parts):
    path = SAVED / "format-1-options" / f"{name}.bpd"
    model, (X, _) = load(path), read(path.parent, RECORDS[path]["data"])
    found = model.predict_subgroups(X[:2], by="kind").mean()
    np.testing.assert_allclose(found.ravel()[:4], subgroups, rtol=1e-3)
    np.testing.assert_allclose(bp.analysis.decompose(model, X[:1]).iloc[0, :3], parts, rtol=0.03)


@pytest.mark.parametrize("name", ["bag-survey", "bag-shares", "debiased-default", "pd-mixed"])
def test_a_format_1_predictive_pickles(name):
    path = SAVED / "format-1-options" / f"{name}.bpd"
    dist = load(path).predict_dist(read(path.parent, RECORDS[path]["data"])[0][:3])
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(dist)).to_frame(), dist.to_frame())


def test_a_format_1_score_model_respects_a_target_with_atoms():
    path = SAVED / "format-1-options" / "debiased-default.bpd"
    model, (X, _) = load(path), read(path.parent, RECORDS[path]["data"])
    dist = model.predict_dist(X[:6], target=bp.priors.Binned.fit(np.repeat([2.0, 6.0], 200)))
    drawn = dist.sample(200, random_state=0)
    assert np.mean(np.minimum(np.abs(drawn - 2), np.abs(drawn - 6)) < 0.01) > 0.97


@pytest.mark.parametrize("name", ["bag-survey", "bag-forest", "debiased-default", "pd-mixed"])
def test_bounds_can_be_set_on_a_format_1_model(name):
    path = SAVED / "format-1-options" / f"{name}.bpd"
    model, (X, _) = load(path), read(path.parent, RECORDS[path]["data"])
    assert model.predict_dist(X[:6]).quantile(0.95).max() > 3.5
    assert model.set_params(bounds=(0, 3.5)).predict_dist(X[:6]).quantile(0.95).max() <= 3.5


def test_a_file_without_notations_reads_new_data_as_its_version_did(tmp_path):
    model = load(SAVED / "format-2" / "pd-bmc.bpd")
    X = read(SAVED / "format-2", "mixed table")[0][:3].assign(v=[1.0, np.nan, 0.0])
    saved = X.assign(
        u=[f"{value} kg" for value in X["u"]], v=[1.0, 99, 0], town=X["town"].str.upper()
    )
    words = {"v": {99: "Don't know", 0: "No missing teeth"}}
    pyreadstat.write_sav(saved, tmp_path / "a.sav", variable_value_labels=words)
    with warnings.catch_warnings(action="ignore", category=bp.DataNotice):
        new, _ = bp.read_table(tmp_path / "a.sav", schema=model.schema_)
        np.testing.assert_array_equal(model.predict(new), model.predict(X))
