"""Time and peak memory of everything that users call, at a usual size and at ten times that.

    python benchmarks/sweep.py [--only TEXT ...] [--parts scaling awkward start-up]

Each job runs in a process of its own, first on a small input so that imports are not counted.
Compiling NUTS is counted, and so is everything that a `bpd` command does. Memory is the peak rise
in resident size during the step. A step marked ! grew more than fifteenfold.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings

import psutil
from harness import header, in_new_process, row
from sweep_jobs import AWKWARD, SCALING, command

WARM_UP_SIZE = 60


def resident():
    process = psutil.Process()
    try:
        return sum(each.memory_info().rss for each in [process, *process.children()])
    except psutil.NoSuchProcess:
        return 0


def measure(step):
    """Seconds, and the peak rise in megabytes."""
    before, sizes, done = resident(), [], threading.Event()

    def watch():
        while not done.wait(0.05):
            sizes.append(resident())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    done.set()
    return seconds, max(max([resident(), *sizes]) - before, 0) / 1e6


def run(name, size):
    job = (SCALING | AWKWARD)[name][0]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        if not name.startswith("bpd"):
            with warnings.catch_warnings(action="ignore"):
                for _, step in job(WARM_UP_SIZE):
                    step()
        return {label: measure(step) for label, step in job(size)}


def chosen(jobs, only):
    return {name: job for name, job in jobs.items() if not only or any(t in name for t in only)}


def scaling(only):
    header("Job", "Size", "Step", "s", "s at 10×", "Growth", "MB at 10×")
    for name, (_, size) in chosen(SCALING, only).items():
        usual, large = (in_new_process(run, name, n) for n in (size, 10 * size))
        for label, (seconds, _) in usual.items():
            more, memory = large[label]
            growth = f"{more / seconds:.1f}×" + " !" * (more > 15 * seconds and more > 0.2)
            row(name, f"{size:,}", label, f"{seconds:.3f}", f"{more:.3f}", growth, f"{memory:.0f}")


def awkward(only):
    header("Input", "Step", "s", "MB")
    for name, (_, size) in chosen(AWKWARD, only).items():
        for label, (seconds, memory) in in_new_process(run, name, size).items():
            row(name, label, f"{seconds:.3f}", f"{memory:.0f}")


def start_up(only):
    def python(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    header("Start-up", "s")
    steps = {code: python(code) for code in ("import pandas", "import bpd_prob")}
    for name, step in (steps | {"bpd --help": command("--help")}).items():
        row(f"`{name}`", f"{min(measure(step)[0] for _ in range(5)):.2f}")


def main():
    parts = {"scaling": scaling, "awkward": awkward, "start-up": start_up}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", help="the jobs whose names hold any of these")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.only)


if __name__ == "__main__":
    main()
