"""From flags to bags or a table."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import bpd_prob as bp
from bpd_prob.cli.flags import ColumnFlags, ExampleFlags, ReadingFlags, flag, given, items

if TYPE_CHECKING:
    import pandas as pd

    from bpd_prob.archive import SavedModel
    from bpd_prob.io.tables import Table

_ONLY_FOR_BAGS = ("weight", "counts", "covariates", "labels", "labels_key", "stream", "scheduler")
_LIMITS = ("upper", "event")
_NUMBER = r"(\d+\.?\d*|\.\d+)(e-?\d+)?"
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Input:
    """A data file, and how to read it."""

    path: Path
    columns: ColumnFlags
    reading: ReadingFlags
    missing_in_fit: dict[str | None, list[str]] | None = None

    def __post_init__(self) -> None:
        asked = given(self.columns) | given(self.reading)
        if not self.columns.bag and (stray := [flag(n) for n in _ONLY_FOR_BAGS if n in asked]):
            hint = "; to weight the rows, use --sample-weight" * ("--weight" in stray)
            flags = ", ".join(stray)
            raise ValueError(f"{flags} is for bags only, and these rows have no --bag{hint}")

    @classmethod
    def for_model(
        cls,
        model: "SavedModel",
        path: Path,
        columns: ColumnFlags,
        reading: ReadingFlags,
        labelled: bool = False,
    ) -> Self:
        """With the columns that a fitted `model` was read with, unless flags name others."""
        kind = model.name
        others = "groups", "target_stated", "missing", *(() if labelled else _LIMITS)
        known = {name: value for name, value in model.reading.items() if name not in others}
        if labelled:
            known["label"] = list(model.fitted.labels.names)
        if columns.labels is None:
            known.pop("labels_key", None)
        if model.takes_bags:
            if not (columns.bag or known.get("bag")):
                raise ValueError(f"this {kind} was fitted on bags: name their key with --bag")
        elif columns.bag:
            raise ValueError(f"this {kind} was fitted on rows, not bags: leave out --bag")
        # The schema knows what is missing among the features, but not among the labels.
        stated = model.reading.get("missing") if labelled else None
        return cls(path, ColumnFlags(**known | given(columns)), reading, stated)

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Bags on a cluster are read again for each pass, so all work on them goes inside this."""
        if self.reading.scheduler is None:
            yield
            return
        try:
            from distributed import Client
        except ImportError as error:
            raise ValueError(
                '--scheduler needs Dask: run pip install ".[dask]" in your clone of bpd-prob'
            ) from error
        with Client(self.reading.scheduler, timeout=_CONNECT_SECONDS):
            yield

    def labelled(
        self, examples: ExampleFlags, model: "SavedModel | None" = None
    ) -> tuple[Any, Any, dict]:
        """X, y and the other arguments of `fit`, whose columns are features only if named so."""
        from bpd_prob.data.names import present

        if not self.columns.label:
            raise ValueError("name the column to predict with --label")
        errors = self.names(examples.label_std)
        is_number = bool(errors) and all(re.fullmatch(_NUMBER, error) for error in errors)
        columns = [examples.groups, examples.sample_weight, *([] if is_number else errors)]
        drop = self.names(self.columns.drop)
        if not self.columns.features:
            drop += present(filter(None, columns), self._table.columns)
        X, y = self.read(model, drop=drop)
        beside = {}
        if examples.groups:
            beside["groups"] = self.groups(X, examples.groups)
        if examples.sample_weight:
            weights = self._numbers(X, [examples.sample_weight], "--sample-weight")
            beside["sample_weight"] = weights[:, 0]
        if is_number:
            beside["label_std"] = [list(map(float, errors))] * len(X)
        elif errors:
            beside["label_std"] = self._numbers(X, errors, "--label-std")
        return X, y, beside

    def groups(self, X: Any, name: str) -> Any:
        """The value that each row or bag of `X` has in a column."""
        return self.beside(X, [name], "groups").iloc[:, 0].to_numpy()

    def has(self, names: list[str]) -> bool:
        """Whether the data, or else their table of labels, have all these columns."""
        from bpd_prob.data.names import present

        header = self._header(self.columns.labels or self.path)
        return bool(names) and all(present([name], header) for name in names)

    def read(self, model: "SavedModel | None" = None, **changes: Any) -> tuple[Any, Any]:
        """X and y, with the column types of a fitted `model` if there is one."""
        options: dict[str, Any] = {
            name: self.names(value) if isinstance(value, list) else value
            for name, value in asdict(self.columns).items()
            if value
        }
        options |= {"encoding": self.reading.encoding, "decimal": self.reading.decimal}
        fitted = self.missing_in_fit if (options | changes).get("label") else None
        if not (options | changes).get("label"):
            options |= dict.fromkeys(_LIMITS)
        options["missing"] = (fitted or {}) | self.missing()
        options["schema"] = None if model is None else model.fitted.schema
        if not self.columns.bag:
            return bp.read_table(self._table, **options | changes)
        options["counts"] = self._counts()
        options["covariate_schema"] = None if model is None else model.fitted.covariate_schema
        return bp.read_bags(self._table, stream=self.reading.stream, **options | changes)

    def missing(self) -> dict[str | None, list[str]]:
        """`missing=` from flags such as `99,refused` for all columns, and `age=99` for one."""
        stated: dict[str | None, list[str]] = {}
        for flag_value in self.reading.missing or ():
            column, _, values = flag_value.rpartition("=")
            stated.setdefault(column or None, []).extend(items(values))
        return stated

    def beside(self, X: Any, names: list[str], role: str) -> "pd.DataFrame":
        """Unconverted columns, with a row for each row or bag of `X`."""
        from bpd_prob.data.names import find_columns
        from bpd_prob.io.long_table import read_keys

        if not self.columns.bag:
            cells = self._cells
            sources = dict(zip(find_columns(names, cells.columns, role), names, strict=True))
            return read_keys(cells.iloc[X.index], sources)
        # As covariates, they are checked to have one value in each bag.
        bags, _ = self.read(label=None, covariates=names, categorical=names, schema=X.schema())
        return bags.covariates.loc[X.ids].astype(object)

    def names(self, values: list[str] | None) -> list[str]:
        """The columns that a flag lists. A comma parts names, unless a column has it in its own."""
        from bpd_prob.data.names import present

        def is_whole(value: str) -> bool:
            files = filter(None, (self.path, self.columns.labels))
            return "," not in value or any(present([value], self._header(path)) for path in files)

        return [name for v in values or () for name in ([v] if is_whole(v) else items(v))]

    def _numbers(self, X: Any, names: list[str], role: str) -> Any:
        """Columns of numbers [examples, names], read by the rules for any other numbers."""
        from bpd_prob.io.columns import numeric_columns
        from bpd_prob.io.statements import Statements

        cells = self.beside(X, names, role).infer_objects()
        cells = cells.set_axis(X.ids if self.columns.bag else self._cells.index[X.index])
        stated = Statements(decimal=self.reading.decimal).about(cells, {})
        return stated.conversion(numeric_columns(names, names, role))(cells).to_numpy()

    def _counts(self) -> Any:
        """`counts=` from a flag such as `people`, `black,white` or `race=black,white`."""
        from bpd_prob.data.names import present

        if not isinstance(self.columns.counts, list):
            return self.columns.counts
        first, *others = self.columns.counts
        if "=" not in first or present([first], self._header(self.path)):
            return self.names([name for name in self.columns.counts if name])
        feature, _, first = first.partition("=")
        return {feature: self.names([first, *others])}

    def _header(self, path: Path) -> list[str]:
        from bpd_prob.io.tables import open_table

        return (
            self._table if path == self.path else open_table(path, self.reading.encoding)
        ).columns

    @cached_property
    def _cells(self) -> "pd.DataFrame":
        from bpd_prob.io.statements import Statements

        return Statements().about(self._table.read(), getattr(self._table, "codebook", {})).frame

    @cached_property
    def _table(self) -> "Table":
        from bpd_prob.io.partitions import on_workers
        from bpd_prob.io.tables import open_table

        table = open_table(self.path, self.reading.encoding, self.reading.sheet)
        return table if self.reading.scheduler is None else on_workers(table)
