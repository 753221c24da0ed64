"""`read_bags` and `read_table`: from a file or a DataFrame to what the estimators take."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from bpd_prob.data.bags import Bags
from bpd_prob.data.cells import CATEGORY
from bpd_prob.data.names import Names, as_list, counted, find_columns, listing, notify, present
from bpd_prob.data.notation import Notation, code_reach, code_sizes, has_extremes, with_notations
from bpd_prob.data.schema import Schema, code_notice
from bpd_prob.data.storage import Chunk, InMemory, Partitioned, Source
from bpd_prob.io.columns import Column, Counts, Roles, count_names, feature_columns
from bpd_prob.io.labels import LabelColumns
from bpd_prob.io.long_table import BagTable, LongTable, join_labels, read_keys, tabulate, to_piece
from bpd_prob.io.non_data import refuse_totals, refuse_units, without_label_copies
from bpd_prob.io.partitions import TableParts, first_rows, version_of
from bpd_prob.io.statements import Missing, StatedTable, Statements
from bpd_prob.io.tables import Loaded, Table, is_dask, open_table

STREAM_ABOVE_BYTES = 2**28


def read_bags(
    source: Any,
    bag: Names,
    label: Names | None = None,
    *,
    upper: Names | None = None,
    event: Names | None = None,
    features: Names | None = None,
    drop: Names | None = None,
    categorical: Names | None = None,
    missing: Missing | None = None,
    weight: str | None = None,
    counts: Counts | None = None,
    covariates: Names | None = None,
    labels: Any = None,
    labels_key: Names | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    stream: bool | None = None,
    schema: Schema | None = None,
    covariate_schema: Schema | None = None,
) -> tuple[Bags, Any]:
    """Bags from a long table with a row for each sample, and their labels indexed by bag id.

    Bags keep the order of first appearance. `y` is a Series, a DataFrame for several labels,
    `Censored` if some are limits, or None without `label`. Whatever is left out is reported by a
    `DataNotice` warning.

    Args:
        source: a pandas, Polars, Arrow or Dask table, a file, or a folder of Parquet files.
        bag: the column, or columns, that say which bag a row belongs to.
        label: the column, or columns, to predict. They are constant within a bag. Two words,
            such as yes and no, become 1 and 0. Cells such as <0.5, >90, ≤1 and 5+ are limits.
        upper: the column of upper limits, where `label` has the lower ones. A blank is open.
        event: a column with 1 where `label` is the time of an event, and 0 where it came later.
        features: the columns to use. By default, all but row counters, free text, dates and
            copies of the label.
        drop: columns not to use.
        categorical: columns whose numbers are codes.
        missing: numbers and words that mean no answer, for all columns or in a dict by column.
        weight: a column of survey weights.
        counts: a column that says how many samples each row stands for. For a wide table, a
            column of head counts for each group: `{"race": ["black", "white"]}` makes them the
            levels of a feature called race, and a plain list calls that feature "group".
        covariates: columns that describe the whole bag, here or in `labels`.
        labels: a second table that holds `label`, with a row for each bag.
        labels_key: its key columns, if they are not named as in `bag`.
        encoding: that of the file. Text is UTF-8 by default, and Stata, SPSS and SAS name theirs.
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
    table = open_table(_with_keys_as_columns(source, bag), encoding, sheet)
    version, asked = version_of(table), LabelColumns.of(label, upper, event)
    if stream is None:
        stream = table.memory > STREAM_ABOVE_BYTES
    stream = stream and not isinstance(table, Loaded)
    key = as_list(bag if labels_key is None else labels_key)
    if labels is not None:
        labels = open_table(_with_keys_as_columns(labels, key), encoding)
    elif labels_key is not None:
        raise ValueError("labels_key= names the key of a second table; pass that table as labels=")
    statements = Statements(
        missing,
        decimal,
        asked.names,
        as_list(categorical),
        keys=[*as_list(bag), *key],
        amounts=[*as_list(weight), *count_names(counts)],
        schemas=(schema, covariate_schema),
    )
    statements.check([*table.columns, *(labels.columns if labels else ())])
    stated = _stated(table, first_rows(table) if stream else table.read(), statements)
    second = _stated(labels, labels.read(), statements) if labels else None
    frame, beside = stated.frame, second.frame if second else None

    targets = asked.columns(frame if beside is None else beside)
    roles = Roles.find(
        frame, beside, bag, targets, weight, counts, covariates, categorical, covariate_schema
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
    every = stated.conversion([*columns, *roles.facts, *roles.weight, *roles.counts], roles.counts)
    long = LongTable.of(roles, every, LabelColumns([], [], []) if second else asked)
    convert = replace(every, columns=columns)
    notations = every.by_name

    rows = long.rows(frame)
    if stream:
        found = reduce(BagTable.merge, TableParts(table, long.sources, version).map(long.tabulate))
    else:
        found = tabulate(rows)
    if roles.counts:
        found = found.occupied()
    _report(found.left_out, len(found.facts))
    if second is not None:
        joined = second.conversion(roles.joined)
        key = find_columns(key, second.frame.columns, "labels' key")
        found = join_labels(found, second.frame, key, joined, asked)
        notations = notations | joined.by_name
    found.facts[asked.names] = _without_codes(found.facts[asked.names], notations)
    if not (known := asked.is_known(found.facts)).all():
        notify(f"left out {counted(np.sum(~known), 'bag')} without a label")
        found = found.only(known)

    ids = found.facts.index
    if label is not None and features is None and schema is None:
        repeated = found.facts[asked.label].reset_index(drop=True).reindex(rows.positions(ids))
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
    X = Bags(samples, ids=ids, covariates=with_notations(found.facts[roles.covariates], notations))
    X.totals = found.totals
    X.reading |= {"weight": weight, "counts": roles.counts_argument}
    _refuse_bag_of_totals(X, found.facts, bool(roles.counts))
    words = (second or stated).words_of([*roles.facts, *roles.joined])
    return X, asked.labels(found.facts, words)


def read_table(
    source: Any,
    label: Names | None = None,
    *,
    upper: Names | None = None,
    event: Names | None = None,
    features: Names | None = None,
    drop: Names | None = None,
    categorical: Names | None = None,
    missing: Missing | None = None,
    encoding: str | None = None,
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
    table, asked = open_table(source, encoding, sheet), LabelColumns.of(label, upper, event)
    statements = Statements(missing, decimal, asked.names, as_list(categorical), schemas=[schema])
    statements.check(table.columns)
    stated = _stated(table, table.read(), statements)
    frame = stated.frame
    targets = asked.columns(frame)
    columns = feature_columns(
        frame,
        reserved={column.source: "label" for column in targets},
        features=features,
        drop=drop,
        categorical=find_columns(as_list(categorical), frame.columns, "categorical"),
        schema=schema,
        leave_out=label is not None,
    )
    every = stated.conversion([*columns, *targets])
    convert, y = replace(every, columns=columns), replace(every, columns=targets)(frame)
    y = _without_codes(y, every.by_name)
    keep = asked.is_known(y)
    _report({"without a label": int((~keep).sum())}, int(keep.sum()))
    index = (frame.index if isinstance(source, pd.DataFrame) else y.index)[keep]
    if not keep.all():
        frame, y = frame[keep], y[keep]
    if targets and features is None and schema is None:
        convert = without_label_copies(convert, frame, y[asked.label])
    X = _without_codes(convert(frame), every.by_name)
    numbers = np.hstack([each.select_dtypes(float).to_numpy() for each in (X, y[asked.label])])
    refuse_totals(numbers, np.abs(numbers) > 0, [f"row {row}" for row in frame.index[[0, -1]]])
    return X.set_axis(index), asked.labels(y.set_axis(index), stated.words_of(targets))


def read_frame(
    source: Any, *, encoding: str | None = None, sheet: str | None = None
) -> pd.DataFrame:
    """Every column unconverted, with the rows numbered from 0. Text files give text."""
    table = open_table(source, encoding, sheet)
    frame = Statements().about(table.read(), getattr(table, "codebook", {})).frame
    return frame.reset_index(drop=True)


def _stated(table: Table, frame: pd.DataFrame, statements: Statements) -> StatedTable:
    if not len(frame):
        raise ValueError(f"the table has no rows below its header ({listing(frame.columns)})")
    stated = statements.about(frame, getattr(table, "codebook", {}))
    # With a label, a row of units has none or is refused for it.
    if not statements.label:
        refuse_units(stated.frame)
    return stated


def _without_codes(table: pd.DataFrame, notations: Mapping[Hashable, Notation]) -> pd.DataFrame:
    """Converted columns with blanks, and a notice, for codes such as -999."""
    numbers = table.select_dtypes(float)
    for name in numbers.columns if has_extremes(numbers.to_numpy()) else ():
        values = numbers[name].to_numpy()[:, None]
        sizes = code_sizes(values)[:, 0]
        if (is_code := sizes > max(notations[name].codes_beyond, *code_reach(values))).any():
            notify(code_notice(name, sizes.max()))
            table[name] = table[name].mask(is_code)
    return table


def _refuse_bag_of_totals(X: Bags, facts: pd.DataFrame, is_counted: bool) -> None:
    """Such a bag is one row, or has counts. Only then are the samples summed for this."""
    if len(X) < 3 or not (is_counted or 1 in X.sizes[[0, -1]]):
        return
    own = np.nan_to_num(facts.select_dtypes(float).to_numpy())
    if is_counted:
        sums = np.c_[own, X.total_weights]
        terms = sums != 0
    else:
        sums, terms = np.hsplit(X.reduce(_sums_and_terms), 2)
        sums, terms = (
            np.c_[sums, own * X.sizes[:, None]],
            np.c_[terms, (own != 0) * X.sizes[:, None]],
        )
    refuse_totals(sums, terms, [f"bag {listing([each])}" for each in X.ids[[0, -1]]])


def _sums_and_terms(chunk: Chunk) -> np.ndarray:
    numbers = np.nan_to_num(chunk.frame.select_dtypes(float).to_numpy())
    return np.add.reduceat(np.c_[numbers, numbers != 0], chunk.offsets[:-1])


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


def _report(left_out: dict[str, int], n_kept: int) -> None:
    reasons = [f"{counted(count, 'row')} {why}" for why, count in left_out.items() if count]
    if not n_kept:
        raise ValueError(f"no row can be used: there are {' and '.join(reasons) or 'no samples'}")
    if reasons:
        notify(f"left out {' and '.join(reasons)}")
