"""Warm-up and sampling, with the chains in threads on one executable."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from bpd_inference.layout import BAD_START
from bpd_inference.on_jax.bend import Bend
from bpd_inference.on_jax.kernel import Kernel
from bpd_inference.on_jax.metric import whitening
from bpd_inference.on_jax.transitions import Chain, Settings
from bpd_inference.progress import Advance

Arrays: TypeAlias = dict[str, np.ndarray]

# Half-widths of the scatter around the start, tried in turn until the density is finite.
_SCATTERS = (0.2, 0.02, 0.0)
_FIRST_STEP = 0.25
_SHORTEST_WINDOW = 10
_METRIC_SHARE = 0.8
_RESONANT = (0.34, 0.47)


class _Diverged(Exception):
    """A run was abandoned at a divergence, after the number of transitions that it carries."""


def run_chains(
    kernel: Kernel,
    seed: int,
    n_chains: int,
    warmup: int,
    draws: int,
    targets: tuple[float, ...],
    advance: Advance,
) -> tuple[Arrays, Arrays]:
    """The draws and the sampler's statistics, each [chain, draw, ...].

    At the first divergence, sampling starts again with the next of the acceptance `targets`.
    """
    metric = np.eye(kernel.size) if kernel.dense else np.ones(kernel.size)
    bend = Bend.none(kernel.size)
    settings = Settings(metric, bend, np.True_, np.float64(targets[0]), np.int64(kernel.budget))
    chains = _scatter(kernel, settings, np.random.default_rng(seed), n_chains)
    *windows, last = _windows(warmup)
    for number, length in enumerate(windows, 1):
        chains, trace, _ = _run_all(kernel, settings, chains, length, advance)
        # The last window has to learn its metric under the final bend.
        if number == len(windows) - 1:
            bend = Bend.fit(settings.unwhiten(np.concatenate(trace["position"])), kernel.is_scale)
        root = whitening(trace["position"], trace["gradient"], dense=kernel.dense)
        if kernel.dense:
            metric, positions = root @ metric, np.linalg.solve(root.T, trace["position"][:, -1].T).T
        else:
            metric, positions = root * metric, trace["position"][:, -1] / root
        settings = settings._replace(metric=metric, bend=bend)
        chains = [
            Chain(position, chain.key, _tuner(np.log(_FIRST_STEP)))
            for position, chain in zip(positions, chains, strict=True)
        ]
    for target in targets:
        settings = settings._replace(target_accept=np.float64(target))
        chains, _, _ = _run_all(kernel, settings, chains, last, advance)
        fixed, strict = settings._replace(tuning=np.False_), target != targets[-1]
        step = np.exp(np.median([chain.tuner[1] for chain in chains]))
        tuned = _tuner(np.log(_off_resonance(step, may_grow=strict)))
        chains = [chain._replace(tuner=tuned) for chain in chains]
        try:
            _, trace, kept = _run_all(kernel, fixed, chains, draws, advance, strict=strict)
            break
        except _Diverged as diverged:
            advance(-diverged.args[0] - n_chains * last)
    return kept, {name: values for name, values in trace.items() if values.ndim == 2}


def _off_resonance(step: float, *, may_grow: bool) -> float:
    """The nearest step at which NUTS sees the U-turn on a whitened normal posterior.

    Its orbits have period 2π. If 7 steps fall short of half an orbit and 15 nearly close one, both
    checks miss, and the trajectory goes round again.

    >>> _off_resonance(0.43, may_grow=True), _off_resonance(0.43, may_grow=False)
    (0.47, 0.34)
    """
    low, high = _RESONANT
    if not low < step < high:
        return step
    return high if may_grow and step > (low + high) / 2 else low


def _windows(warmup: int) -> list[int]:
    """Doubling windows that each end in a new metric, and a last one for the step size.

    >>> _windows(500)
    [12, 13, 25, 50, 100, 200, 100]
    """
    ends = [warmup]
    end = int(_METRIC_SHARE * warmup)
    while end >= _SHORTEST_WINDOW:
        ends.append(end)
        end //= 2
    return [stop - start for start, stop in pairwise([0, *reversed(ends)])]


def _tuner(log_step: float) -> tuple[np.generic, ...]:
    """Dual averaging that starts at a step size and leans towards a few times that."""
    log_step = np.float64(log_step)
    return log_step, log_step, np.float64(0), np.int64(0), log_step + np.log(4)


def _scatter(kernel: Kernel, settings: Settings, rng: np.random.Generator, n: int) -> list[Chain]:
    keys = rng.integers(2**32, size=(n, 2), dtype=np.uint32)
    offsets = rng.uniform(-1, 1, (n, kernel.size))
    for width in _SCATTERS:
        chains = [
            Chain(width * offset, key, _tuner(np.log(_FIRST_STEP)))
            for offset, key in zip(offsets, keys, strict=True)
        ]
        groups = _groups(chains, kernel.lanes)
        if all(run.finite for g in groups for run in kernel(settings, g, [0] * len(g))):
            return chains
    raise ValueError(BAD_START)


def _groups(chains: list[Chain], lanes: int) -> list[list[Chain]]:
    return [chains[start : start + lanes] for start in range(0, len(chains), lanes)]


def _run_all(
    kernel: Kernel,
    settings: Settings,
    chains: list[Chain],
    length: int,
    advance: Advance,
    *,
    strict: bool = False,
) -> tuple[list[Chain], Arrays, Arrays]:
    """`length` transitions of every chain: the chains after them, their trace and their draws."""
    stop = threading.Event()
    done: list[int] = []

    def run_group(group: list[Chain]) -> list[tuple[Chain, Arrays, Arrays]]:
        wanted = [length] * len(group)
        calls = []
        while any(wanted) and not stop.is_set():
            calls.append(runs := kernel(settings, group, wanted))
            group = [run.chain for run in runs]
            wanted = [left - int(run.count) for left, run in zip(wanted, runs, strict=True)]
            done.append(count := sum(int(run.count) for run in runs))
            advance(count)
            if strict and any(run.trace["diverging"].any() for run in runs):
                stop.set()
        return [
            (
                lane[-1].chain,
                {k: np.concatenate([r.trace[k][: r.count] for r in lane]) for k in lane[0].trace},
                {k: np.concatenate([r.draws[k][: r.count] for r in lane]) for k in lane[0].draws},
            )
            for lane in zip(*calls, strict=True)
        ]

    groups = _groups(chains, kernel.lanes)
    with ThreadPoolExecutor(len(groups)) as pool:
        try:
            results = [result for group in pool.map(run_group, groups) for result in group]
            if stop.is_set():
                raise _Diverged(sum(done))
        finally:
            # Ctrl-C reaches only this thread. The workers leave after their present call.
            stop.set()
    ends, traces, draws = zip(*results, strict=True)
    return list(ends), _stack(traces), _stack(draws)


def _stack(chains: tuple[Arrays, ...]) -> Arrays:
    return {name: np.stack([chain[name] for chain in chains]) for name in chains[0]}
