import dask
import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster

import bpd_prob as bp
from bpd_prob.io.partitions import on_workers
from bpd_prob.io.tables import open_table


def test_a_cluster_gives_the_result_of_one_process(bpd, pupils, quick_bags, bag_model, tmp_path):
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **local) as cluster:
        address, model = ["--scheduler", cluster.scheduler_address], tmp_path / "m"
        flags = quick_bags, "--weight w --covariates area --drop town"
        result = bpd("fit", pupils, *flags, address, "-o", model)
        assert result.code == 0, result.err
        found = bpd("predict", model, pupils, address).table()
        assert cluster.scheduler.n_tasks > 0
    expected = bpd("predict", bag_model, pupils).table()
    pd.testing.assert_frame_equal(found, expected, rtol=1e-6)


@pytest.fixture
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.usefixtures("in_this_thread")
def test_blocks_of_an_untidy_file_read_as_the_whole_does(pupils, tmp_path):
    lines = pupils.read_text().replace(",", ";").replace(".", ",").splitlines()
    path = tmp_path / "untidy.csv"
    path.write_bytes("\r\n".join(["\ufeffA title", "", *lines[:99], "", *lines[99:], ""]).encode())
    frame = on_workers(open_table(path), block_bytes=4000)
    assert len(frame.delayed([])) > 2
    (X, y), (whole, labels) = (
        bp.read_bags(source, "school", "score", decimal=",") for source in (frame, path)
    )
    pd.testing.assert_series_equal(y, labels, check_index_type=False)
    np.testing.assert_array_equal(X[3]["age"], whole[3]["age"])


@pytest.mark.usefixtures("in_this_thread")
@pytest.mark.parametrize("line", ["s1,old,f,1,0,01,5", "s1,3"])
def test_an_error_names_its_row_in_the_whole_file(pupils, tmp_path, line):
    lines = pupils.read_text().splitlines()
    path = tmp_path / "bad.csv"
    path.write_text("\n".join([*lines[:350], line, *lines[350:]]))
    with pytest.raises(ValueError, match="row 351"):
        bp.read_bags(on_workers(open_table(path), block_bytes=4000), "school")[0].subsample(9, 0)


def test_a_file_that_workers_cannot_share_is_read_here(pupils, tmp_path):
    pd.read_csv(pupils).to_csv(tmp_path / "c.csv.gz")
    table = open_table(tmp_path / "c.csv.gz")
    with pytest.warns(bp.DataNotice, match="this process reads the data"):
        assert on_workers(table) is table
