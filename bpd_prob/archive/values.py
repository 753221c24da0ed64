"""Python, NumPy and pandas values, each taken apart into simpler ones and put together again."""

import datetime as dt
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

_NO_TIME = dt.timedelta(0)


class Codec(NamedTuple):
    """`build(*parts(value))` equals the value."""

    matches: Callable[[Any], bool]
    parts: Callable[[Any], Iterable[Any]]
    build: Callable[..., Any]


def _exactly(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _any_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


def _container(kind: type) -> Codec:
    return Codec(_exactly(kind), iter, lambda *items: kind(items))


def _as_text(kind: type, parse: Callable[[str], Any]) -> Codec:
    return Codec(_exactly(kind), lambda value: [str(value)], parse)


def _constant(constant: Any) -> Codec:
    return Codec(lambda value: value is constant, lambda value: [], lambda: constant)


def _objects(shape: tuple[int, ...], *items: Any) -> np.ndarray:
    return np.fromiter(items, dtype=object, count=len(items)).reshape(shape)


def _values(column: pd.Series | pd.Index) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _series(values: Any, index: pd.Index | None = None, name: Any = None) -> pd.Series:
    # Without the dtype, pandas would infer one for objects.
    return pd.Series(values, index, values.dtype, name)


def _frame(index: pd.Index, columns: pd.Index, *values: Any) -> pd.DataFrame:
    frame = pd.DataFrame(dict(enumerate(map(_series, values))), index=range(len(index)))
    return frame.set_axis(index).set_axis(columns, axis=1)


def _zone_name(zone: dt.tzinfo | None) -> str | None:
    """The name by which pandas finds the zone. One that has no name is stored as UTC."""
    if zone is None:
        return None
    # zoneinfo keeps the name in `key`, pytz in `zone`, and dateutil only in its repr.
    if name := getattr(zone, "key" if isinstance(zone, ZoneInfo) else "zone", None):
        return name
    return dateutil_zone_name(repr(zone)) or str(dt.timezone(zone.utcoffset(None) or _NO_TIME))


def dateutil_zone_name(text: str) -> str | None:
    """The name of a dateutil zone from the time zone database, given its repr."""
    found = re.fullmatch(r"tzfile\('(?:.*zoneinfo[/\\]+)?(\w[\w/+-]*)'\)", text)
    return f"dateutil/{found[1]}" if found else None


def _timestamp(instant: np.datetime64, zone: str | None) -> pd.Timestamp:
    return pd.Timestamp(instant, tz="UTC").tz_convert(zone)


def _is_zoned(values: Any) -> bool:
    return isinstance(values, pd.arrays.DatetimeArray) and values.tz is not None


# The first match is used, so subclasses come before their parents.
CODECS = {
    "list": _container(list),
    "tuple": _container(tuple),
    "set": _container(set),
    "frozenset": _container(frozenset),
    "dict": Codec(
        _exactly(dict, MappingProxyType),
        lambda mapping: chain.from_iterable(mapping.items()),
        lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    ),
    "range": Codec(_exactly(range), lambda r: (r.start, r.stop, r.step), range),
    "slice": Codec(_exactly(slice), lambda s: (s.start, s.stop, s.step), slice),
    "bytes": Codec(_exactly(bytes), lambda raw: [raw.hex()], bytes.fromhex),
    "float": _as_text(float, float),
    "decimal": _as_text(Decimal, Decimal),
    "date": _as_text(dt.date, dt.date.fromisoformat),
    "time": _as_text(dt.time, dt.time.fromisoformat),
    "datetime": _as_text(dt.datetime, dt.datetime.fromisoformat),
    "number": Codec(
        lambda value: isinstance(value, np.generic) and value.dtype.kind in "biufU",
        lambda number: (number.dtype.str, number.item()),
        lambda dtype, item: np.dtype(dtype).type(item),
    ),
    "scalar": Codec(_any_of(np.generic), lambda value: [np.array(value)], lambda a: a[()]),
    "objects": Codec(_exactly(np.ndarray), lambda array: (array.shape, *array.flat), _objects),
    "na": _constant(pd.NA),
    "nat": _constant(pd.NaT),
    "timestamp": Codec(
        _any_of(pd.Timestamp), lambda t: (t.to_datetime64(), _zone_name(t.tz)), _timestamp
    ),
    "timedelta": Codec(_any_of(pd.Timedelta), lambda t: [t.to_timedelta64()], pd.Timedelta),
    "period": Codec(_any_of(pd.Period), lambda p: (str(p), p.freqstr), pd.Period),
    "interval": Codec(_any_of(pd.Interval), lambda i: (i.left, i.right, i.closed), pd.Interval),
    "categories": Codec(
        _any_of(pd.CategoricalDtype), lambda d: (d.categories, d.ordered), pd.CategoricalDtype
    ),
    "categorical": Codec(
        _any_of(pd.Categorical),
        lambda values: (values.codes, values.dtype),
        lambda codes, dtype: pd.Categorical.from_codes(codes, dtype=dtype),
    ),
    "zoned times": Codec(
        _is_zoned,
        lambda times: (times.tz_convert(None).to_numpy(), _zone_name(times.tz)),
        lambda instants, zone: pd.DatetimeIndex(instants, tz="UTC").tz_convert(zone).array,
    ),
    "intervals": Codec(
        _any_of(pd.arrays.IntervalArray),
        lambda values: (values.left, values.right, values.closed),
        pd.arrays.IntervalArray.from_arrays,
    ),
    "extension": Codec(
        _any_of(ExtensionArray),
        lambda values: (str(values.dtype), *values.tolist()),
        lambda dtype, *items: pd.array(list(items), dtype=dtype),
    ),
    "range index": Codec(
        _any_of(pd.RangeIndex),
        lambda index: (range(index.start, index.stop, index.step), index.name),
        lambda positions, name: pd.RangeIndex(positions, name=name),
    ),
    "multi-index": Codec(
        _any_of(pd.MultiIndex),
        lambda index: (list(index.levels), list(index.codes), list(index.names)),
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    "index": Codec(
        _any_of(pd.Index),
        lambda index: (_values(index), index.name),
        lambda values, name: pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False),
    ),
    "series": Codec(_exactly(pd.Series), lambda s: (_values(s), s.index, s.name), _series),
    "frame": Codec(
        _exactly(pd.DataFrame),
        lambda frame: (frame.index, frame.columns, *(_values(c) for _, c in frame.items())),
        _frame,
    ),
}
