"""Plain values, arrays and pandas objects come back from a model file as they were."""

import datetime as dt
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dateutil import tz

import bpd_prob as bp
from bpd_inference import Diagnostics, Posterior

FORMAT_1 = Path(__file__).parent / "saved" / "format-1"


def test_plain_values_keep_their_types(file):
    values = [
        *(None, True, 2**80, -0.0, float("nan"), -float("inf"), "ü", b"\x00", Decimal("1.10")),
        *((1, [2]), {1: "a", (2, 3): {"node": 0}}, {1}, frozenset(), range(3), slice(1, None)),
        *(np.float32(0.1), np.float64("inf"), np.int8(3), np.True_, np.str_("a"), pd.NA, pd.NaT),
        *(np.datetime64("2020-01-01"), dt.date(2020, 1, 2), dt.datetime(2020, 1, 2, 3)),
        *(np.array(2.0), np.empty((0, 3)), np.array(["a"]), np.array([[None, "a"]], dtype=object)),
        bp.NUTS(draws=10),
        Posterior({"a": np.ones((1, 2))}, Diagnostics("map", ("bad",))),
    ]
    assert list(map(repr, file.round_trip(values))) == list(map(repr, values))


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
def test_pandas_objects_keep_their_dtypes(index, file):
    series = pd.Series(index.to_flat_index(), index, name="value")
    frame = pd.concat([series, series], axis=1)
    restored = file.round_trip([index, series, frame, frame.iloc[:, :0]])
    pd.testing.assert_index_equal(restored[0], index, exact=True)
    pd.testing.assert_series_equal(restored[1], series)
    pd.testing.assert_frame_equal(restored[2], frame)
    assert restored[3].shape == (2, 0)


@pytest.mark.parametrize(
    "zone",
    [
        *(tz.gettz("Europe/Paris"), tz.tzutc(), tz.tzoffset("east", 5400)),
        *(tz.tzlocal(), dt.timezone(dt.timedelta(hours=-3), "west"), dt.UTC),
    ],
    ids=repr,
)
def test_times_in_any_zone_stay_the_same_instants(zone, file):
    index = pd.DatetimeIndex(["2020-01-01", "2020-07-01", None], tz="UTC").tz_convert(zone)
    restored, first = file.round_trip([index, index[0]])
    pd.testing.assert_index_equal(restored.tz_convert("UTC"), index.tz_convert("UTC"))
    assert first == index[0]
    if not isinstance(zone, tz.tzlocal):
        assert list(restored[:2].hour) == list(index[:2].hour)


def test_format_1_ids_keep_their_dateutil_zone():
    model = bp.load(FORMAT_1.with_name("format-1-options") / "debiased-splitter.bpd")
    hours = pd.date_range("2020-03-28", periods=120, freq="h", tz="dateutil/Europe/Paris")
    pd.testing.assert_index_equal(model.fitted_.training.index, pd.DatetimeIndex(hours, freq=None))


def test_a_shared_array_is_stored_once(path, file):
    array = np.arange(10_000.0)
    first, (second,) = file.round_trip([array, (array,)])
    assert first is second
    assert first.flags.writeable
    assert path.stat().st_size < 1.1 * array.nbytes
