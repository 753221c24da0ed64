import warnings

import dask
import pytest

from bpd_prob.io import partitions, read_bags, tables, text


@pytest.fixture(params=["memory", "streamed", "dask"])
def read(request, monkeypatch):
    """`read_bags` for a path, in each of the three ways that a file is read, in small parts."""
    monkeypatch.setattr(text, "_BLOCK_BYTES", 2**10)
    monkeypatch.setattr(tables, "rows_per_chunk", lambda n_columns: 25)

    def read(path, *columns, **options):
        if request.param == "dask":
            table = tables.open_table(
                path, options.get("encoding", "utf-8"), options.pop("sheet", None), columns[1:2]
            )
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "this process reads the data")
                path = partitions.on_workers(table, block_bytes=2**10)
        return read_bags(path, *columns, stream=request.param != "memory", **options)

    with dask.config.set(scheduler="synchronous"):
        yield read
