"""Model files hold any fitted state, and refuse what they cannot vouch for."""

import datetime as dt
import errno
import io
import json
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from dateutil import tz
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import bpd_prob as bp
from bpd_inference import Diagnostics, Posterior
from bpd_prob.archive import ModelFileError, records, registry, save
from bpd_prob.archive.format1.migration import migrate

FORMAT_1 = Path(__file__).parent / "saved" / "format-1"


class Constant(BaseEstimator):
    def __init__(self, value=1.0):
        self.value = value


@dataclass
class Mode:
    max_iterations: int


@dataclass
class Search:
    steps: int
    tolerance: float


class OwnKernel(gpytorch.kernels.RBFKernel):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bpd"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=200), "k": pd.Categorical(rng.choice([*"xyz"], 200))})
    return X, X["a"] + 3 * (X["k"] == "x")


def keep(value, path):
    model = bp.BLR()
    model.reading_ = value
    save(model, path)


def round_trip(value, path, **options):
    keep(value, path)
    return bp.load(path, **options).reading_


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, changed):
    content = members(path) | changed
    with zipfile.ZipFile(path, "w") as archive:
        for name, raw in content.items():
            archive.writestr(name, raw)


def edit(path, old, new, member="model/nodes.json"):
    text = members(path)[member].decode()
    assert old in text
    rewrite(path, {member: text.replace(old, new)})


def claim_version(path, library, version):
    manifest = json.loads(members(path)["manifest.json"])
    manifest["libraries"][library] = version
    rewrite(path, {"manifest.json": json.dumps(manifest)})


def test_a_fitted_model_predicts_identically(path):
    X, y = bp.datasets.make_gamma_bags(40, sizes=5, random_state=0)
    model = bp.BLR(n_landmarks=5, random_state=0).fit(X, y)
    model.save(path)
    loaded = bp.load(path)
    np.testing.assert_array_equal(loaded.predict(X, True), model.predict(X, True))
    assert str(loaded.summary()) == str(model.summary())
    assert not [name for name in members(path) if name.endswith(".skops")]
    assert json.loads(members(path)["manifest.json"])["version"] == 2


def test_the_manifest_gives_the_versions_that_were_imported(path, tmp_path, monkeypatch):
    (shadow := tmp_path / "numpy-0.1.dist-info").mkdir()
    (shadow / "METADATA").write_text("Metadata-Version: 2.1\nName: numpy\nVersion: 0.1\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path, str(tmp_path)])
    keep(None, path)
    assert json.loads(members(path)["manifest.json"])["libraries"]["numpy"] == np.__version__


def test_loading_imports_no_heavy_library():
    path = FORMAT_1.with_name("format-2") / "debiased-counts.bpd"
    old = [FORMAT_1 / f"{name}.bpd" for name in ("BDR", "BagRegressor", "DebiasedRegressor")]
    program = (
        "import sys, bpd_prob as bp; bp.load(sys.argv[1]);"
        "assert 'bpd_prob.archive.format1' not in sys.modules; list(map(bp.load, sys.argv[2:]));"
        "print(sorted({'torch', 'jax', 'skops'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path, *old]).strip() == b"[]"


@pytest.mark.parametrize(
    ("saved", "loaded"), [("cuda", "auto"), ("cuda:1", "auto"), ("cpu", "cpu")]
)
def test_a_model_from_a_gpu_predicts_without_one(saved, loaded, path):
    X, y = bp.datasets.make_gamma_bags(20, sizes=5, random_state=0)
    model = bp.BLR(n_landmarks=3, random_state=0).fit(X, y)
    expected = model.predict(X)
    model.set_params(device=saved).save(path)
    assert bp.load(path).device == loaded
    np.testing.assert_array_equal(bp.load(path).predict(X), expected)


def test_metadata_requests_are_kept(table, path):
    X, y = table[0][["a"]], table[1]
    with config_context(enable_metadata_routing=True):
        learner = Ridge().set_fit_request(sample_weight=True)
        model = bp.DebiasedRegressor(learner, inference="map").set_fit_request(groups="school")
        model.fit(X, y).save(path)
    loaded = bp.load(path)
    assert loaded.get_metadata_routing().fit.requests["groups"] == "school"
    assert loaded.estimator.get_metadata_routing().fit.requests["sample_weight"] is True
    assert learner.get_metadata_routing().fit.requests["sample_weight"] is True
    np.testing.assert_array_equal(loaded.predict(X[:5]), model.predict(X[:5]))


def test_an_object_that_refers_to_itself_is_named(path):
    learner = Constant()
    learner.value = [learner]
    with pytest.raises(ModelFileError, match=r"refers to itself.*Constant"):
        keep(learner, path)


@pytest.mark.parametrize(
    "zone",
    [
        *(tz.gettz("Europe/Paris"), tz.tzutc(), tz.tzoffset("east", 5400)),
        *(tz.tzlocal(), dt.timezone(dt.timedelta(hours=-3), "west"), dt.UTC),
    ],
    ids=repr,
)
def test_times_in_any_zone_stay_the_same_instants(zone, path):
    index = pd.DatetimeIndex(["2020-01-01", "2020-07-01", None], tz="UTC").tz_convert(zone)
    restored, first = round_trip([index, index[0]], path)
    pd.testing.assert_index_equal(restored.tz_convert("UTC"), index.tz_convert("UTC"))
    assert first == index[0]
    if not isinstance(zone, tz.tzlocal):
        assert list(restored[:2].hour) == list(index[:2].hour)


def test_format_1_ids_keep_their_dateutil_zone():
    model = bp.load(FORMAT_1.with_name("format-1-options") / "debiased-splitter.bpd")
    hours = pd.date_range("2020-03-28", periods=120, freq="h", tz="dateutil/Europe/Paris")
    pd.testing.assert_index_equal(model.fitted_.training.index, pd.DatetimeIndex(hours, freq=None))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"draws",10',
            '"samples",10',
            "lacks the field 'draws' and has the unknown field 'samples'",
        ),
        ('"draws",10,', "", "lacks the field 'draws'"),
        ('"draws",10', '"draws",10,"thin",2', "has the unknown field 'thin'"),
        ('"label_scale"', '"scale"', "'blr/1' lacks the field 'label_scale'"),
        ('"reading_"', '"readings_"', "has the unknown field 'readings_'"),
        ('"nuts/1"', '"nuts/9"', "'nuts/9', which this version does not know: upgrade"),
        ('"nuts/1"', '"this:s"', "does not know"),
    ],
)
def test_records_are_validated(old, new, message, path):
    keep(bp.NUTS(draws=10), path)
    edit(path, old, new)
    with pytest.raises(ModelFileError, match=message):
        bp.load(path)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"covariate_scale"', '"gain"', "lacks the field 'covariate_scale'"),
        ('"label_scale"', '"scale"', "lacks the field 'label_scale'"),
        ('"bpd_models.basis", "Basis"', '"this", "s"', "this.s, which is not a model class"),
    ],
)
def test_format_1_records_are_validated(old, new, message, path):
    shutil.copy(FORMAT_1 / "BLR.bpd", path)
    edit(path, old, new, "manifest.json")
    with pytest.raises(ModelFileError, match=message):
        bp.load(path)
    assert "this" not in sys.modules


def test_a_class_is_renamed_and_moved_by_one_line(path, monkeypatch):
    keep(bp.MAP(max_iterations=7), path)
    monkeypatch.setitem(registry.CLASSES, "map/1", f"{__name__}:Mode")
    assert bp.load(path).reading_ == Mode(7)


def test_upgrade_steps_bring_both_formats_up_to_date(path, monkeypatch):
    keep(bp.MAP(max_iterations=7), path)
    monkeypatch.delitem(registry.CLASSES, "map/1")
    monkeypatch.setitem(registry.CLASSES, "map/3", f"{__name__}:Search")
    monkeypatch.setitem(registry.UPGRADES, "map/1", lambda old: {"steps": old["max_iterations"]})
    monkeypatch.setitem(registry.UPGRADES, "map/2", lambda old: old | {"tolerance": 0.5})
    assert bp.load(path).reading_ == Search(7, 0.5)
    assert migrate("bpd_inference.map.MAP", {"max_iterations": 3}) == Search(3, 0.5)


def test_every_tag_names_a_class_of_its_own():
    for tag in registry.CLASSES:
        assert re.fullmatch(r"[a-z0-9-]+/\d+", tag)
        assert records.tag_of(records.class_of(tag)) == tag


def test_a_class_without_a_tag_is_refused_when_saving(path, monkeypatch):
    monkeypatch.delitem(registry.CLASSES, "map/1")
    with pytest.raises(ModelFileError, match="MAP, which has no tag"):
        keep(bp.MAP(), path)


def test_plain_values_keep_their_types(path):
    values = [
        *(None, True, 2**80, -0.0, float("nan"), -float("inf"), "ü", b"\x00", Decimal("1.10")),
        *((1, [2]), {1: "a", (2, 3): {"node": 0}}, {1}, frozenset(), range(3), slice(1, None)),
        *(np.float32(0.1), np.float64("inf"), np.int8(3), np.True_, np.str_("a"), pd.NA, pd.NaT),
        *(np.datetime64("2020-01-01"), dt.date(2020, 1, 2), dt.datetime(2020, 1, 2, 3)),
        *(np.array(2.0), np.empty((0, 3)), np.array(["a"]), np.array([[None, "a"]], dtype=object)),
        bp.NUTS(draws=10),
        Posterior({"a": np.ones((1, 2))}, Diagnostics("map", ("bad",))),
    ]
    assert list(map(repr, round_trip(values, path))) == list(map(repr, values))


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(2, 6, 2, name="row"),
        pd.Index(["007", None]),
        pd.Index(["007", "NA"], dtype=object),
        pd.Index([1, "a"]),
        pd.Index([(1, 2), (3, 4)], tupleize_cols=False),
        pd.Index([1, None], dtype="Int64"),
        pd.Index([1, 1], dtype="int64[pyarrow]"),
        pd.CategoricalIndex(["b", None], categories=["b", "a"], ordered=True),
        pd.CategoricalIndex(pd.cut([1.0, 2.0], 2)),
        pd.MultiIndex.from_arrays([["MN", "MN"], [1, 2]], names=["state", "county"]),
        pd.DatetimeIndex(["2020-01-01", None]),
        pd.DatetimeIndex(["2020-01-01", "2020-07-01"], tz="Europe/Paris"),
        pd.DatetimeIndex(["2020-01-01", "2020-07-01"], tz="dateutil/Europe/Paris"),
        pd.interval_range(pd.Timestamp("2020-01-01", tz="dateutil/Asia/Tokyo"), periods=2),
        pd.Index([0, 1], dtype="timestamp[s, tz=Europe/Paris][pyarrow]"),
        pd.PeriodIndex(["2020-01", "2020-02"], freq="M"),
    ],
    ids=lambda index: f"{type(index).__name__}-{index.dtype}",
)
def test_pandas_objects_keep_their_dtypes(index, path):
    series = pd.Series(index.to_flat_index(), index, name="value")
    frame = pd.concat([series, series], axis=1)
    restored = round_trip([index, series, frame, frame.iloc[:, :0]], path)
    pd.testing.assert_index_equal(restored[0], index, exact=True)
    pd.testing.assert_series_equal(restored[1], series)
    pd.testing.assert_frame_equal(restored[2], frame)
    assert restored[3].shape == (2, 0)


def test_a_shared_array_is_stored_once(path):
    array = np.arange(10_000.0)
    first, (second,) = round_trip([array, (array,)], path)
    assert first is second
    assert first.flags.writeable
    assert path.stat().st_size < 1.1 * array.nbytes


def test_everyday_scikit_learn_needs_no_permission(table, path):
    encode = (OneHotEncoder(), make_column_selector(dtype_include="category"))
    models = [HistGradientBoostingRegressor(max_iter=3).fit(*table)] + [
        make_pipeline(make_column_transformer(encode, remainder="passthrough"), last).fit(*table)
        for last in (Ridge(), RandomForestRegressor(2))
    ]
    *restored, splitter = round_trip([*models, KFold(3)], path)
    for before, after in zip(models, restored, strict=True):
        np.testing.assert_array_equal(after.predict(table[0]), before.predict(table[0]))
    assert splitter.n_splits == 3


@pytest.mark.parametrize("field", ["left", "feature_idx"])
def test_a_boosted_tree_that_points_outside_itself_is_refused(field, table, path):
    model = HistGradientBoostingRegressor(max_iter=1).fit(*table)
    model._predictors[0][0].nodes[field][0] = 10**6
    with pytest.raises(ModelFileError, match="decision tree"):
        round_trip(model, path)


def test_a_forest_whose_tree_loops_is_refused(table, path):
    model = RandomForestRegressor(2).fit(table[0][["a"]], table[1])
    model.estimators_[1].tree_.children_right[0] = 0
    with pytest.raises(ModelFileError, match="decision tree"):
        round_trip(model, path)


def test_an_untrusted_type_is_named_and_can_be_allowed(path):
    with pytest.raises(ModelFileError, match=r"trusted=\['.*test_files.Constant'\]"):
        round_trip(Constant(2.0), path)
    assert bp.load(path, trusted=[Constant]).reading_.value == 2.0


def test_a_lambda_is_refused_when_saving(path):
    with pytest.raises(ModelFileError, match="lambda"):
        keep(FunctionTransformer(lambda x: x), path)
    assert not path.exists()


def test_an_object_that_this_version_cannot_restore_is_reported(path, monkeypatch):
    keep(Constant(), path)
    claim_version(path, "scikit-learn", "0.1")
    name = f"{Constant.__module__}.Constant"
    monkeypatch.delattr(sys.modules[Constant.__module__], "Constant")
    with pytest.raises(ModelFileError, match=r"saved with scikit-learn 0.1 \(installed: "):
        bp.load(path, trusted=[name])
    with pytest.raises(ModelFileError, match=r"trusted=.*saved with scikit-learn 0.1"):
        bp.load(path)


def test_stock_kernels_are_restored(path):
    kernels = gpytorch.kernels
    matern = kernels.MaternKernel(nu=1.5, ard_num_dims=2, active_dims=[0, 2])
    matern.lengthscale = torch.tensor([0.5, 2.0])
    matern.raw_lengthscale.requires_grad_(False)
    kernel = (kernels.ScaleKernel(matern) + kernels.PolynomialKernel(2)).double()
    restored = round_trip(kernel, path)
    x = torch.tensor(np.random.default_rng(0).normal(size=(4, 3)))
    torch.testing.assert_close(restored(x).to_dense(), kernel(x).to_dense(), rtol=0, atol=0)
    assert not restored.kernels[0].base_kernel.raw_lengthscale.requires_grad


@pytest.mark.parametrize(
    "kernel",
    [
        OwnKernel(),
        gpytorch.kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(1, 2)),
    ],
)
def test_any_other_kernel_is_passed_again(kernel, path):
    with pytest.raises(ModelFileError, match=rf"kernel={type(kernel).__name__}\("):
        round_trip(kernel, path)
    assert bp.load(path, kernel=kernel).reading_ is kernel


def test_a_pickled_array_is_refused(path):
    keep(np.ones(2), path)
    np.save(pickled := io.BytesIO(), np.array([None]), allow_pickle=True)
    (member,) = [name for name in members(path) if name.endswith(".npy")]
    rewrite(path, {member: pickled.getvalue()})
    with pytest.raises(ModelFileError, match="allow_pickle=False"):
        bp.load(path)


def test_truncated_and_damaged_files(path):
    keep(np.random.default_rng(0).random(1000), path)
    whole = path.read_bytes()
    for content in (b"", whole[:2], whole[:-30], whole[:4000] + b"\xff" + whole[4001:]):
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match="truncated or damaged"):
            bp.load(path)


def test_foreign_files(path):
    np.savez(zipped := io.BytesIO(), a=np.ones(2))
    for content in (b"a,b\n1,2\n", zipped.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match=r"model\.bpd: it is not a bpd-prob model"):
            bp.load(path)


def test_a_newer_file(path):
    keep(None, path)
    edit(path, '"version":2', '"version":3', "manifest.json")
    with pytest.raises(ModelFileError, match=r"format 3.*upgrade bpd-prob"):
        bp.load(path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
def test_a_failed_write_leaves_the_old_file_whole(failure, path, monkeypatch):
    def fail(*args, **kwargs):
        raise failure

    keep("old", path)
    monkeypatch.setattr(np, "save", fail)
    with pytest.raises(type(failure)):
        keep(np.ones(2), path)
    assert bp.load(path).reading_ == "old"
    assert list(path.parent.iterdir()) == [path]


def test_permissions_are_those_of_any_file_and_are_kept(path):
    (plain := path.with_name("plain")).touch()
    keep(None, path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    keep(None, path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_missing_folder_is_named(path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        keep(None, path / "model.bpd")
