"""Streamed files and Dask DataFrames give what the same table gives in memory."""

import os
import tracemalloc
import warnings
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_worker

from bpd_prob.io import partitions, read_bags, reading, tables, text

ROLES = {"bag": "bag", "label": "y", "weight": "w", "covariates": "zone"}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 2**14)
    monkeypatch.setattr(tables, "rows_per_chunk", lambda n_columns: 400)
    monkeypatch.setattr(partitions, "rows_per_chunk", lambda n_columns: 1000)
    monkeypatch.setattr(partitions, "_WINDOW", 3)


@pytest.fixture(scope="module")
def table():
    """Each bag's rows are scattered, and one category appears only at the end."""
    rng = np.random.default_rng(0)
    bag = rng.integers(40, size=1000)
    kind = [*rng.choice(["a", "b", None], 996), *["late"] * 4]
    columns = {"x": rng.normal(size=1000), "kind": kind, "w": rng.uniform(1, 2, 1000)}
    zone = [f"zone {i // 2}" for i in bag]
    return pd.DataFrame({"bag": [f"{i:03}" for i in bag], **columns, "zone": zone, "y": bag / 7})


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, processes=True, **options) as cluster, Client(cluster) as client:
        yield client


def means(bags):
    schema = bags.schema()
    sums = bags.reduce(lambda chunk: chunk.sum(schema.encode(chunk.frame)))
    return sums / bags.total_weights[:, None]


def assert_same(bags, expected):
    warnings.filterwarnings("ignore", ".*fewer than three examples")
    assert list(bags.ids) == list(expected.ids)
    assert bags.schema() == expected.schema()
    pd.testing.assert_frame_equal(bags.covariates, expected.covariates)
    np.testing.assert_allclose(bags.totals, expected.totals)
    np.testing.assert_allclose(means(bags), means(expected), atol=1e-12)
    sample, wanted = bags.subsample(100, seed=0), expected.subsample(100, seed=0)
    np.testing.assert_array_equal(sample.bag, wanted.bag)
    np.testing.assert_array_equal(*(bags.schema().encode(s.frame) for s in (sample, wanted)))


def assert_same_in_use(source, table, **options):
    X, y = read_bags(source, **ROLES, **options)
    expected, labels = read_bags(table, **ROLES)
    pd.testing.assert_series_equal(y, labels)
    assert_same(X, expected)
    assert_same(X[[30, 2, 2, 17]][1:], expected[[2, 2, 17]])
    assert_same(X.split("kind")[0][:3], expected.split("kind")[0][:3])


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet"])
def test_streaming_equals_memory(table, tmp_path, name):
    (table.to_parquet if "parquet" in name else table.to_csv)(tmp_path / name, index=False)
    assert_same_in_use(tmp_path / name, table, stream=True)


def test_a_label_that_varies_between_parts_is_refused(table, tmp_path):
    table.assign(y=np.arange(1000) // 400).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="'y' varies within bag"):
        read_bags(tmp_path / "a.parquet", **ROLES, stream=True)


def test_a_large_file_is_streamed_unasked(table, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "STREAM_ABOVE_BYTES", 1000)
    table.to_parquet(tmp_path / "a.parquet")
    X, _ = read_bags(tmp_path / "a.parquet", **ROLES)
    (tmp_path / "a.parquet").unlink()
    with pytest.raises(FileNotFoundError):
        means(X)


@pytest.mark.parametrize("change", ["values", "order", "rows"])
def test_a_file_that_changes_is_never_used(read, table, tmp_path, change, request):
    path, table = tmp_path / "a.csv", table.head(60)
    table.to_csv(path, index=False)
    os.utime(path, (0, 0))
    X, _ = read(path, **ROLES)
    before = means(X)
    changed = {
        "values": table.assign(x=table["x"].to_numpy()[::-1]),
        "order": table[["bag", "w", "kind", "x", "zone", "y"]],
        "rows": table.head(50),
    }
    changed[change].to_csv(path, index=False)
    if "memory" in request.node.name:
        np.testing.assert_array_equal(means(X), before)
    else:
        with pytest.raises(ValueError, match=r"a\.csv has changed since read_bags"):
            means(X)


def test_a_dask_frame_may_have_its_key_in_the_index(table):
    indexed = table.set_index("bag").sort_index(kind="stable")
    X, _ = read_bags(dd.from_pandas(indexed, npartitions=3), **ROLES)
    assert_same(X, read_bags(indexed, **ROLES)[0])


def test_memory_does_not_follow_the_number_of_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "rows_per_chunk", lambda n_columns: 10_000)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200_000, 10))).add_prefix("x")
    frame.assign(bag=rng.integers(50, size=len(frame))).to_parquet(tmp_path / "a.parquet")
    tracemalloc.start()
    X, _ = read_bags(tmp_path / "a.parquet", "bag", stream=True)
    means(X), X.subsample(100, seed=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < frame.memory_usage().sum() / 3


def test_dask_equals_memory(table, client):
    empty = dd.from_pandas(table.head(0), npartitions=1)
    assert_same_in_use(dd.concat([empty, dd.from_pandas(table, npartitions=3)]), table)


def test_a_worker_may_die_midway(table, client, tmp_path):
    def sum_or_die(marker, chunk):
        get_worker()  # Raises, rather than ending the tests, if this is not a worker.
        if "late" in chunk.frame["kind"].cat.categories and not marker.exists():
            marker.touch()
            os._exit(1)
        return chunk.sum(chunk.frame[["x"]].to_numpy())

    X, _ = read_bags(dd.from_pandas(table, npartitions=6), **ROLES)
    sums = X.reduce(partial(sum_or_die, tmp_path / "died"))
    assert (tmp_path / "died").exists()
    expected = (table["x"] * table["w"]).groupby(table["bag"], sort=False).sum()
    np.testing.assert_allclose(sums[:, 0], expected)
