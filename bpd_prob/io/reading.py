"""`read_bags` and `read_table`: from a file or a DataFrame to what the estimators take."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import pandas as pd

from bpd_prob.data.bags import Bags
from bpd_prob.data.cells import CATEGORY
from bpd_prob.data.examples import coded_labels, label_numbers
from bpd_prob.data.names import Names, as_list, counted, find_columns, listing, notify, present
from bpd_prob.data.schema import Schema
from bpd_prob.data.storage import InMemory, Partitioned, Source
from bpd_prob.io.columns import (
    Column,
    Conversion,
    Counts,
    Roles,
    feature_columns,
    find_notations,
    label_columns,
    without_label_copies,
)
from bpd_prob.io.long_table import BagTable, LongTable, join_labels, read_keys, tabulate, to_piece
from bpd_prob.io.partitions import TableParts, first_rows, version_of
from bpd_prob.io.tables import Loaded, is_dask, open_table

STREAM_ABOVE_BYTES = 2**28


def read_bags(
    source: Any,
    bag: Names,
    label: Names | None = None,
    *,
    features: Names | None = None,
    drop: Names | None = None,
    categorical: Names | None = None,
    weight: str | None = None,
    counts: Counts | None = None,
    covariates: Names | None = None,
    labels: Any = None,
    labels_key: Names | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    sheet: str | None = None,
    stream: bool | None = None,
    schema: Schema | None = None,
    covariate_schema: Schema | None = None,
) -> tuple[Bags, Any]:
    """Bags from a long table with a row for each sample, and their labels indexed by bag id.

    Bags keep the order of first appearance. `y` is a Series, a DataFrame for several labels, or
    None without `label`. Whatever is left out is reported by a `DataNotice` warning.

    Args:
        source: a pandas, Polars, Arrow or Dask table, a file, or a folder of Parquet files.
        bag: the column, or columns, that say which bag a row belongs to.
        label: the column, or columns, to predict. They are constant within a bag. Two words,
            such as yes and no, become 1 and 0.
        features: the columns to use. By default, all but row counters, free text, dates and
            copies of the label.
        drop: columns not to use.
        categorical: columns whose numbers are codes.
        weight: a column of survey weights.
        counts: a column that says how many samples each row stands for. For a wide table, a
            column of head counts for each group: `{"race": ["black", "white"]}` makes them the
            levels of a feature called race, and a plain list calls that feature "group".
        covariates: columns that describe the whole bag, here or in `labels`.
        labels: a second table that holds `label`, with a row for each bag.
        labels_key: its key columns, if they are not named as in `bag`.
        encoding: that of text files.
        decimal: "." or ",", for numbers such as 1,234 that do not show which is meant.
        sheet: the sheet of a workbook, if it is not the first.
        stream: whether to read the source again for each pass rather than hold its samples.
            By default Dask DataFrames are streamed, and files of over about 250 MB.
        schema: a fitted model's features, to read new data with the same types.
        covariate_schema: the same for its covariates.

    >>> table = pd.DataFrame({"school": ["b", "a", "b"], "age": [9, 11, 10], "score": [5, 7, 5]})
    >>> X, y = read_bags(table, bag="school", label="score")
    >>> X.sizes, y.to_dict()
    (array([2, 1]), {'b': 5.0, 'a': 7.0})
    """
    table = open_table(_with_keys_as_columns(source, bag), encoding, sheet, label)
    version = version_of(table)
    if stream is None:
        stream = table.memory > STREAM_ABOVE_BYTES
    stream = stream and not isinstance(table, Loaded)
    frame = _not_empty(first_rows(table) if stream else table.read())
    key = bag if labels_key is None else labels_key
    if labels is not None:
        labels = open_table(_with_keys_as_columns(labels, key), encoding, label=label).read()
    elif labels_key is not None:
        raise ValueError("labels_key= names the key of a second table; pass that table as labels=")

    roles = Roles.find(
        frame, labels, bag, label, weight, counts, covariates, categorical, covariate_schema
    )
    choose = partial(
        feature_columns,
        reserved=roles.reserved,
        features=features,
        drop=drop,
        categorical=roles.categorical,
        schema=schema,
        leave_out=stream or label is not None or labels is not None,
    )
    if roles.group is None:
        columns = choose(frame)
    else:
        columns = _wide_features(frame, roles, choose, features is not None or schema is not None)
    notations = find_notations(
        frame, [*columns, *roles.facts, *roles.weight, *roles.counts], decimal
    )
    long, convert = LongTable.of(roles, notations), Conversion(columns, notations)

    rows = long.rows(frame)
    if stream:
        found = reduce(BagTable.merge, TableParts(table, long.sources, version).map(long.tabulate))
    else:
        found = tabulate(rows)
    if roles.counts:
        found = found.occupied()
    _report(found.left_out, len(found.facts))
    if labels is not None:
        joined = Conversion(roles.joined, find_notations(labels, roles.joined, decimal))
        key_columns = find_columns(as_list(key), labels.columns, "labels' key")
        found = join_labels(found, labels, key_columns, joined, as_list(label))

    ids = found.facts.index
    if label is not None and features is None and schema is None:
        repeated = found.facts[as_list(label)].reset_index(drop=True).reindex(rows.positions(ids))
        convert = without_label_copies(convert, rows.chunk.frame, repeated)
    group = partial(to_piece, ids, convert)
    samples: Source
    if stream:
        stored = [source for source in convert.sources if source != roles.group]
        parts = TableParts(table, [*long.sources, *stored], version)
        template = convert(rows.chunk.frame.head(0))
        samples = Partitioned(parts, template, (long.rows, group), len(ids))
    else:
        samples = InMemory(group(rows), len(ids))
    X = Bags(samples, ids=ids, covariates=found.facts[roles.covariates])
    X.totals = found.totals
    X.reading |= {"weight": weight, "counts": roles.counts_argument}
    return X, _as_labels(found.facts[as_list(label)])


def read_table(
    source: Any,
    label: Names | None = None,
    *,
    features: Names | None = None,
    drop: Names | None = None,
    categorical: Names | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    sheet: str | None = None,
    schema: Schema | None = None,
) -> tuple[pd.DataFrame, Any]:
    """Features as floats and categoricals, and their labels. The arguments are `read_bags`'s.

    Rows keep a DataFrame's index. Those of a file are numbered from 0, as in `read_frame`.

    >>> X, y = read_table(pd.DataFrame({"Area": ["50", "72,5"], "Price": [1, 2]}), label="price")
    >>> X["Area"].tolist(), y.name
    ([50.0, 72.5], 'price')
    """
    frame = _not_empty(open_table(source, encoding, sheet, label).read())
    targets = label_columns(label, frame)
    columns = feature_columns(
        frame,
        reserved={column.source: "label" for column in targets},
        features=features,
        drop=drop,
        categorical=find_columns(as_list(categorical), frame.columns, "categorical"),
        schema=schema,
        leave_out=label is not None,
    )
    notations = find_notations(frame, [*columns, *targets], decimal)
    y = Conversion(targets, notations)(frame)
    keep = y.notna().all(axis=1).to_numpy()
    _report({"without a label": int((~keep).sum())}, int(keep.sum()))
    index = frame.index if isinstance(source, pd.DataFrame) else y.index
    if not keep.all():
        frame, y, index = frame[keep], y[keep], index[keep]
    convert = Conversion(columns, notations)
    if targets and features is None and schema is None:
        convert = without_label_copies(convert, frame, y)
    return convert(frame).set_axis(index), _as_labels(y.set_axis(index))


def read_frame(source: Any, *, encoding: str = "utf-8", sheet: str | None = None) -> pd.DataFrame:
    """Every column unconverted, with the rows numbered from 0. Text files give text."""
    return open_table(source, encoding, sheet).read().reset_index(drop=True)


def _with_keys_as_columns(source: Any, keys: Names) -> Any:
    """A DataFrame may hold its key in the index, and a Series of labels always does."""
    if isinstance(source, pd.Series):
        source = source.to_frame()
    if not (isinstance(source, pd.DataFrame) or is_dask(source)):
        return source
    names = [source.index.name] if is_dask(source) else source.index.names
    levels = present([key for key in as_list(keys) if not present([key], source.columns)], names)
    if not levels:
        return source
    return source.reset_index() if is_dask(source) else source.reset_index(levels)


def _wide_features(
    frame: pd.DataFrame, roles: Roles, choose: Callable, named: bool
) -> list[Column]:
    """The feature that a wide table's columns of counts become, and any others.

    Where a bag has one row, the other columns are its totals or its results, and no sample's own.
    """
    group = Column(roles.group, roles.group, CATEGORY)
    frame = frame.copy(deep=False)
    frame[roles.group] = pd.Categorical([""]).repeat(len(frame))
    columns = [column for column in choose(frame) if column.source != roles.group]
    if columns and not named and not read_keys(frame, roles.keys).dropna().duplicated().any():
        notify(
            f"left out {listing(column.name for column in columns)}, which describe whole bags; "
            "to use such a column, name it in covariates="
        )
        return [group]
    return [group, *columns]


def _not_empty(frame: pd.DataFrame) -> pd.DataFrame:
    if not len(frame):
        raise ValueError(f"the table has no rows below its header ({listing(frame.columns)})")
    return frame


def _report(left_out: dict[str, int], n_kept: int) -> None:
    reasons = [f"{counted(count, 'row')} {why}" for why, count in left_out.items() if count]
    if not n_kept:
        raise ValueError(f"no row can be used: there are {' and '.join(reasons) or 'no samples'}")
    if reasons:
        notify(f"left out {' and '.join(reasons)}")


def _as_labels(labels: pd.DataFrame) -> pd.Series | pd.DataFrame | None:
    if labels.shape[1] == 0:
        return None
    labels = coded_labels(labels)
    for name, column in list(labels.items()):
        # One word alone is left for a fitted model, which knows the other one.
        if column.dtype.kind != "f" and column.nunique() > 1:
            labels[name] = label_numbers(column)
    return labels.iloc[:, 0] if labels.shape[1] == 1 else labels
