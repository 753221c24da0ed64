"""Model files hold any fitted state, and refuse what they cannot vouch for."""

import datetime as dt
import errno
import io
import json
import sys
import zipfile
from decimal import Decimal

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import bpd_prob as bp
from bpd_inference import Diagnostics, Posterior
from bpd_prob.archive import ModelFileError, save


class Constant(BaseEstimator):
    def __init__(self, value=1.0):
        self.value = value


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
    model.held_ = value
    save(model, path)


def round_trip(value, path, **options):
    keep(value, path)
    return bp.load(path, **options).held_


def rewrite(path, change=lambda manifest: None, **members):
    with zipfile.ZipFile(path) as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(content["manifest.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, raw in {**content, **members, "manifest.json": json.dumps(manifest)}.items():
            archive.writestr(name, raw)


def test_a_fitted_model_predicts_identically(path):
    X, y = bp.datasets.make_gamma_bags(40, sizes=5, random_state=0)
    model = bp.BLR(n_landmarks=5, random_state=0).fit(X, y)
    model.save(path)
    loaded = bp.load(path)
    np.testing.assert_array_equal(loaded.predict(X, True), model.predict(X, True))
    assert str(loaded.summary()) == str(model.summary())
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        assert "foreign.skops" not in archive.namelist()
    assert manifest["version"] == 1
    assert manifest["libraries"]["numpy"] == np.__version__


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
    with pytest.raises(ModelFileError, match=r"trusted=\['.*test_archive.Constant'\]"):
        round_trip(Constant(2.0), path)
    assert bp.load(path, trusted=[Constant]).held_.value == 2.0


def test_a_lambda_is_refused_when_saving(path):
    with pytest.raises(ModelFileError, match="lambda"):
        keep(FunctionTransformer(lambda x: x), path)
    assert not path.exists()


def test_an_object_that_this_version_cannot_restore_is_reported(path, monkeypatch):
    keep(Constant(), path)
    rewrite(path, lambda manifest: manifest["libraries"].update({"scikit-learn": "0.1"}))
    name = f"{Constant.__module__}.Constant"
    monkeypatch.delattr(sys.modules[Constant.__module__], "Constant")
    with pytest.raises(ModelFileError, match=r"saved with scikit-learn 0.1 \(installed: "):
        bp.load(path, trusted=[name])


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
    assert bp.load(path, kernel=kernel).held_ is kernel


@pytest.mark.parametrize(
    ("module", "name"),
    [("this", "s"), ("pathlib", "Path"), ("bpd_prob.archive.atomic", "Path"), ("bpd_prob", "load")],
)
def test_only_our_own_classes_can_be_named(module, name, path):
    keep(None, path)
    rewrite(path, lambda manifest: manifest["nodes"][-1].__setitem__(slice(1, 3), [module, name]))
    with pytest.raises(ModelFileError, match="not a model class"):
        bp.load(path)
    assert "this" not in sys.modules


def test_a_pickled_array_is_refused(path):
    keep(np.ones(2), path)
    np.save(pickled := io.BytesIO(), np.array([None]), allow_pickle=True)
    with zipfile.ZipFile(path) as archive:
        (member,) = [name for name in archive.namelist() if name.endswith(".npy")]
    rewrite(path, **{member: pickled.getvalue()})
    with pytest.raises(ModelFileError, match="allow_pickle=False"):
        bp.load(path)


def test_truncated_and_damaged_files(path):
    keep(np.arange(1000.0), path)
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
    rewrite(path, lambda manifest: manifest.update(version=2))
    with pytest.raises(ModelFileError, match=r"format 2.*upgrade bpd-prob"):
        bp.load(path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
def test_a_failed_write_leaves_the_old_file_whole(failure, path, monkeypatch):
    def fail(*args, **kwargs):
        raise failure

    keep("old", path)
    monkeypatch.setattr(np, "save", fail)
    with pytest.raises(type(failure)):
        keep(np.ones(2), path)
    assert bp.load(path).held_ == "old"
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
