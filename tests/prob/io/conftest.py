import warnings

import dask
import numpy as np
import pandas as pd
import pytest

from bpd_prob.io import partitions, read_bags, tables, text


@pytest.fixture(params=["memory", "streamed", "dask"])
def read(request, monkeypatch):
    """`read_bags` for a path, in each of the three ways that a file is read, in small parts."""
    monkeypatch.setattr(text, "_BLOCK_BYTES", 2**10)
    monkeypatch.setattr(tables, "rows_per_chunk", lambda n_columns: 25)

    def read(path, *columns, **options):
        if request.param == "dask":
            table = tables.open_table(path, options.get("encoding"), options.pop("sheet", None))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "this process reads the data")
                path = partitions.on_workers(table, block_bytes=2**10)
        return read_bags(path, *columns, stream=request.param != "memory", **options)

    with dask.config.set(scheduler="synchronous"):
        yield read


@pytest.fixture
def save(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return tmp_path / "data.csv"

    return save


@pytest.fixture
def clean():
    return pd.DataFrame(
        {
            "bag": ["007", "NA", "007", "7"],
            "wage": [1200.5, np.nan, 0.25, 30],
            "town": ["Zürich", "Bern", "Bern", "Bern"],
            "y": [1.5, -2, 1.5, 4],
        }
    )


@pytest.fixture
def check():
    """Asserts that a source reads as the `clean` table does."""

    def check(path, read=read_bags, **options):
        X, y = read(path, "bag", "y", **options)
        assert list(y.items()) == [("007", 1.5), ("NA", -2), ("7", 4)]
        samples = X.collect().frame
        assert list(samples) == ["wage", "town"]
        assert samples["town"].tolist() == ["Zürich", "Bern", "Bern", "Bern"]
        np.testing.assert_array_equal(samples["wage"], [1200.5, 0.25, np.nan, 30])

    return check
