"""What the benchmarks share: Markdown tables, timing, and fresh processes."""

import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def fastest(function, repeats=3):
    """The least seconds of several calls."""
    return min(timeit.repeat(function, number=1, repeat=repeats))


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_processes(function, jobs):
    """`function(*job)` for each job, on every core. Not for timing."""
    with ProcessPoolExecutor(mp_context=get_context("spawn"), initializer=_one_thread) as pool:
        return list(pool.map(function, *zip(*jobs, strict=True)))


def _one_thread():
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
