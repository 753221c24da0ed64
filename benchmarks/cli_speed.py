"""`bpd fit` and `bpd predict` beside scripts with scikit-learn's boosting, as whole processes.

python benchmarks/cli_speed.py [--rows 500] [--repeats 5]

The two sides take turns, and each figure is the median of the repeats. A first run of each command
is not timed, so that files are cached and Python's bytecode is compiled, as after an installation.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import header, row

FIT = """
import joblib
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

table = pd.read_csv("train.csv", dtype={"district": "category"})
model = HistGradientBoostingRegressor().fit(table.drop(columns="price"), table["price"])
joblib.dump(model, "model.joblib")
"""
PREDICT = """
import joblib
import pandas as pd

table = pd.read_csv("new.csv", dtype={"district": "category"})
predictions = joblib.load("model.joblib").predict(table)
pd.DataFrame({"mean": predictions}).to_csv("theirs.csv")
"""
BPD = [sys.executable, "-m", "bpd_prob.cli"]
COMMANDS = {
    "fit": ([sys.executable, "-c", FIT], [*BPD, "fit", "train.csv", "--label", "price"]),
    "predict": (
        [sys.executable, "-c", PREDICT],
        [*BPD, "predict", "model.bpd", "new.csv", "-o", "ours.csv"],
    ),
}


def make_table(rows, rng):
    x = rng.normal(size=(rows, 8))
    district = rng.integers(5, size=rows)
    signal = 0.5 * x[:, 0] + 0.2 * x[:, 1] * x[:, 2] + 0.15 * district
    table = pd.DataFrame(x).add_prefix("x").assign(district=np.array(list("abcde"))[district])
    return table.assign(price=np.exp(signal + 0.2 * rng.normal(size=rows)))


def seconds(command, folder):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    train, new = make_table(options.rows, rng), make_table(options.rows, rng)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train.to_csv(folder / "train.csv", index=False)
        new.drop(columns="price").to_csv(folder / "new.csv", index=False)
        header("Command", "The script", "bpd", "Ratio")
        for title, pair in COMMANDS.items():
            runs = [[seconds(each, folder) for each in pair] for _ in range(1 + options.repeats)]
            theirs, ours = np.median(runs[1:], axis=0)
            row(f"`bpd {title}`", f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.2f}×")
        header("Predictions", "MAE on the new rows")
        for title, file in {"The script": "theirs.csv", "bpd": "ours.csv"}.items():
            errors = pd.read_csv(folder / file)["mean"] - new["price"]
            row(title, f"{errors.abs().mean():.3f}")


if __name__ == "__main__":
    main()
