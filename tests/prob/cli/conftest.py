import io
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from bpd_prob.cli import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    def table(self):
        assert self.code == 0, self.err
        return pd.read_csv(io.StringIO(self.out), converters={0: str}, keep_default_na=False)

    def error(self):
        """The one line of a failure."""
        assert self.code == 1
        assert self.out == ""
        (line,) = [line for line in self.err.splitlines() if not line.startswith("Notice")]
        assert line.startswith("Error: ")
        return line


@pytest.fixture(scope="session")
def bpd(tmp_path_factory):
    """Runs the command in this process. Text is split at spaces; paths and lists are not."""
    cache = str(tmp_path_factory.mktemp("cache"))

    def words(part):
        return part.split() if isinstance(part, str) else part if isinstance(part, list) else [part]

    def run(*parts):
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as exit,
        ):
            main([str(word) for part in parts for word in words(part)])
        return Result(exit.value.code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def pupils(tmp_path_factory):
    """40 schools, whose rows are scattered, with ids that a careless reader would change."""
    rng = np.random.default_rng(0)
    ids = np.array(["007", "7", "NA", "[b]x[/b]", *(f"s{i}" for i in range(36))])
    score, school = rng.uniform(2, 8, 40), np.r_[np.arange(40), rng.integers(40, size=360)]
    frame = pd.DataFrame(
        {
            "school": ids[school],
            "age": rng.normal(score[school]).round(3),
            "sex": rng.choice(["f", "m"], 400),
            "w": rng.uniform(1, 3, 400).round(2),
            "area": rng.normal(size=40).round(2)[school],
            "town": np.array([f"0{i % 8}" for i in range(40)])[school],
            "score": score.round(3)[school],
        }
    )
    path = tmp_path_factory.mktemp("pupils") / "pupils.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def houses(tmp_path_factory):
    rng = np.random.default_rng(1)
    price = rng.gamma(3, 1, 120).round(3)
    frame = pd.DataFrame(
        {
            "ref": [f"h{i:03}" for i in range(120)],
            "area, m2": rng.normal(price).round(3),
            "kind": rng.choice(["flat", "villa"], 120),
            "price": price,
        }
    )
    path = tmp_path_factory.mktemp("houses") / "houses.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def quick_bags():
    return "--bag school --label score --model blr --n-landmarks 8"


@pytest.fixture(scope="session")
def bag_model(bpd, pupils, quick_bags):
    path = pupils.with_name("bags.bpd")
    result = bpd("fit", pupils, quick_bags, "--weight w --covariates area --drop town -o", path)
    assert result.code == 0, result.err
    return path


@pytest.fixture(scope="session")
def table_fit(bpd, houses):
    path = houses.with_name("table.bpd")
    result = bpd("fit", houses, "--label price --cv 2 -o", path)
    assert result.code == 0, result.err
    return path, result
