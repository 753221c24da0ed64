"""Time and peak memory of a streamed fit and prediction, as the number of samples grows.

    python benchmarks/streaming.py [--samples 1e6 1e7 1e8] [--bags 10000] [--folder DIR]

Each Parquet file has five features, and every bag's rows are scattered through it. It takes about
55 bytes a sample in a temporary folder. Each measurement runs in a process of its own, and the
files that fit in memory are also read whole, for comparison.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import in_new_process

import bpd_prob as bp

ROW_GROUP = 10**6
FITS_IN_MEMORY = 10**7
FEATURES = [f"x{i}" for i in range(5)]


def write(path: Path, n_samples: int, n_bags: int) -> None:
    """The gamma problem: each coordinate is χ²(y) / y, with y uniform on [4, 8]."""
    rng = np.random.default_rng(0)
    labels = rng.uniform(4, 8, n_bags)
    schema = pa.schema([("bag", pa.int64()), *((name, pa.float64()) for name in ["y", *FEATURES])])
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, n_samples, ROW_GROUP):
            bag = rng.integers(n_bags, size=min(ROW_GROUP, n_samples - start))
            y = labels[bag]
            writer.write_table(
                pa.table([bag, y, *(rng.chisquare(y) / y for _ in FEATURES)], schema)
            )


def measure(path: Path, stream: bool) -> tuple[np.ndarray, float, float]:
    """Seconds to read, fit and predict; peak gigabytes; training RMSE."""
    model = bp.BLR(random_state=0)
    clock = [time.perf_counter()]
    X, y = bp.read_bags(path, bag="bag", label="y", stream=stream)
    clock.append(time.perf_counter())
    model.fit(X, y)
    clock.append(time.perf_counter())
    predictions = model.predict(X)
    clock.append(time.perf_counter())
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    return np.diff(clock), peak, float(np.sqrt(np.mean((predictions - y) ** 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=float, nargs="+", default=[1e6, 1e7, 1e8])
    parser.add_argument("--bags", type=int, default=10_000)
    parser.add_argument("--folder", type=Path, help="where to put the temporary files")
    options = parser.parse_args()

    print("| Samples | Held | Read (s) | Fit (s) | Predict (s) | s per 10⁶ | Peak (GB) | RMSE |")
    print("|---:|---|---:|---:|---:|---:|---:|---:|")
    for n in map(int, options.samples):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path = Path(folder) / "samples.parquet"
            # A child starts from its parent's peak memory, so the parent does none of the work.
            in_new_process(write, path, n, options.bags)
            for stream in (True, False) if n <= FITS_IN_MEMORY else (True,):
                seconds, peak, rmse = in_new_process(measure, path, stream)
                held = "streamed" if stream else "in memory"
                figures = " | ".join(f"{x:.2f}" for x in [*seconds, seconds.sum() * 1e6 / n, peak])
                print(f"| {n:,} | {held} | {figures} | {rmse:.6f} |", flush=True)


if __name__ == "__main__":
    main()
