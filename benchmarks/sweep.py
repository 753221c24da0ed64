"""Time and peak memory of everything that users call, in Python and through `bpd`.

    python benchmarks/sweep.py [--only TEXT ...] [--parts usual start-up scaling awkward]

By default every feature is timed at a usual size. `scaling` compares that with ten times the size,
and marks with ! a step that grew more than fifteenfold. `awkward` has extreme shapes.
Both are slow.

Each job runs in a process of its own, first on a small input so that imports are not counted.
Compiling NUTS is counted, and so is everything that a `bpd` command does. CPU seconds are those of
all threads and of any command. Memory is the peak rise in resident size during the step.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from functools import partial

import psutil
from harness import header, in_new_process, row
from sweep_jobs import AWKWARD, USUAL, WARM_UP_SIZE, command


def resident():
    process = psutil.Process()
    try:
        return sum(each.memory_info().rss for each in [process, *process.children()])
    except psutil.NoSuchProcess:
        return 0


def clocks():
    used = os.times()
    return time.perf_counter(), time.process_time() + used.children_user + used.children_system


def measure(step):
    """Seconds, CPU seconds, and the peak rise in megabytes."""
    before, sizes, done = resident(), [], threading.Event()

    def watch():
        while not done.wait(0.05):
            sizes.append(resident())

    threading.Thread(target=watch, daemon=True).start()
    start = clocks()
    step()
    seconds, cpu = (now - then for now, then in zip(clocks(), start, strict=True))
    done.set()
    return seconds, cpu, max(max([resident(), *sizes]) - before, 0) / 1e6


def run(name, size):
    job = (USUAL | AWKWARD)[name][0]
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
    for name, (_, size) in chosen(USUAL, only).items():
        usual, large = (in_new_process(run, name, n) for n in (size, 10 * size))
        for label, (seconds, *_) in usual.items():
            more, _, memory = large[label]
            growth = f"{more / seconds:.1f}×" + " !" * (more > 15 * seconds and more > 0.2)
            row(name, f"{size:,}", label, f"{seconds:.3f}", f"{more:.3f}", growth, f"{memory:.0f}")


def once(jobs, only):
    header("Job", "Size", "Step", "s", "CPU s", "MB")
    for name, (_, size) in chosen(jobs, only).items():
        for label, (seconds, cpu, memory) in in_new_process(run, name, size).items():
            row(name, f"{size:,}", label, f"{seconds:.3f}", f"{cpu:.2f}", f"{memory:.0f}")


def start_up(only):
    def python(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    header("Start-up", "s")
    steps = {code: python(code) for code in ("import pandas", "import bpd_prob")}
    for name, step in (steps | {"bpd --help": command("--help")}).items():
        row(f"`{name}`", f"{min(measure(step)[0] for _ in range(5)):.2f}")


def main():
    parts = {"usual": partial(once, USUAL), "start-up": start_up}
    parts |= {"scaling": scaling, "awkward": partial(once, AWKWARD)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", help="the jobs whose names hold any of these")
    parser.add_argument("--parts", nargs="+", choices=parts, default=["usual", "start-up"])
    options = parser.parse_args()
    # An installed package has its bytecode compiled.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for part in options.parts:
        parts[part](options.only)


if __name__ == "__main__":
    main()
