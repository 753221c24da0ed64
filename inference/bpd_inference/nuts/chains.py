"""Warm-up and sampling, with the chains in threads on one executable.

The warm-up is ours. All chains pool their draws and gradients to learn one mass matrix, which
takes far fewer iterations than learning it from each chain's draws.
"""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from bpd_inference.engine import BAD_START, Advance
from bpd_inference.nuts.kernel import Kernel
from bpd_inference.nuts.transitions import BoxCox, Chain, Settings

Arrays: TypeAlias = dict[str, np.ndarray]

# Half-widths of the scatter around the start, tried in turn until the density is finite.
_SCATTERS = (0.2, 0.02, 0.0)
# Where a unit is known to be one posterior standard deviation, chains start further apart.
_WHITENED_SCATTER = 2.0
_FIRST_STEP = 0.25
_SHORTEST_WINDOW = 10
_METRIC_SHARE = 0.8
_RESONANT = (0.34, 0.47), (0.8, 1.1)
_RIDGE = 1e-6


class _Diverged(Exception):
    """A run was abandoned at a divergence, after the number of transitions that it carries."""


def run_chains(
    kernel: Kernel,
    root: np.ndarray | None,
    seed: int,
    n_chains: int,
    warmup: int,
    draws: int,
    targets: tuple[float, ...],
    advance: Advance,
) -> tuple[Arrays, Arrays]:
    """The draws and the sampler's statistics, each [chain, draw, ...].

    If the posterior's covariance is roughly known as rootᵀ root, warm-up starts from that.
    At the first divergence, sampling starts again with the next of the acceptance `targets`, and
    with steps that are at most half as long.
    """
    if root is None:
        metric = np.eye(kernel.size) if kernel.dense else np.ones(kernel.size)
    else:
        metric = root if kernel.dense else np.linalg.norm(root, axis=0)
    widths = _SCATTERS if root is None else (_WHITENED_SCATTER, *_SCATTERS)
    skew_map = BoxCox.identity(kernel.size)
    is_normal, budget = np.bool_(root is not None and kernel.dense), np.int64(kernel.budget)
    settings = Settings(metric, is_normal, skew_map, np.True_, np.float64(targets[0]), budget)
    chains = _scatter(kernel, settings, np.random.default_rng(seed), n_chains, widths)
    *windows, last = _windows(warmup)
    for number, length in enumerate(windows, 1):
        chains, trace, _ = _run_all(kernel, settings, chains, length, advance)
        # The last window has to learn its metric under the final change of variable.
        if number == len(windows) - 1:
            skew_map = BoxCox.fit(
                settings.unwhiten(np.concatenate(trace["position"])), kernel.is_scale
            )
        change = whitening(trace["position"], trace["gradient"], dense=kernel.dense)
        if kernel.dense:
            metric, positions = (
                change @ metric,
                np.linalg.solve(change.T, trace["position"][:, -1].T).T,
            )
        else:
            metric, positions = change * metric, trace["position"][:, -1] / change
        settings = settings._replace(metric=metric, skew_map=skew_map)
        chains = [
            Chain(position, chain.key, _tuner(np.log(_FIRST_STEP)))
            for position, chain in zip(positions, chains, strict=True)
        ]
    limit = np.full(n_chains, np.inf)
    for target in targets:
        settings = settings._replace(target_accept=np.float64(target))
        chains, _, _ = _run_all(kernel, settings, chains, last, advance)
        fixed, strict = settings._replace(tuning=np.False_), target != targets[-1]
        # Each chain keeps its own step: one in a funnel's neck would be stuck at the others'.
        steps = np.minimum(np.exp([chain.tuner[1] for chain in chains]), limit)
        limit = steps / 2
        bands = _RESONANT[: 1 + is_normal]
        chains = [
            chain._replace(tuner=_tuner(np.log(_off_resonance(step, bands, may_grow=strict))))
            for chain, step in zip(chains, steps, strict=True)
        ]
        try:
            _, trace, kept = _run_all(kernel, fixed, chains, draws, advance, strict=strict)
            break
        except _Diverged as diverged:
            advance(-diverged.args[0] - n_chains * last)
    return kept, {name: values for name, values in trace.items() if values.ndim == 2}


def _off_resonance(step: float, bands: tuple[tuple[float, float], ...], *, may_grow: bool) -> float:
    """The nearest step at which NUTS sees the U-turn on a whitened normal posterior.

    Its orbits have period 2π. If 7 steps fall short of half an orbit and 15 nearly close one, both
    checks miss, and the trajectory goes round again. The same holds for 3 and 7 steps, of a size
    that only exact rotations reach.

    >>> [_off_resonance(0.43, _RESONANT, may_grow=choice) for choice in (True, False)]
    [0.47, 0.34]
    """
    for low, high in bands:
        if low < step < high:
            return high if may_grow and step > (low + high) / 2 else low
    return step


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


def _scatter(
    kernel: Kernel, settings: Settings, rng: np.random.Generator, n: int, widths: tuple[float, ...]
) -> list[Chain]:
    """`n` chains around the start, as widely spread as leaves the density finite."""
    keys = rng.integers(2**32, size=(n, 2), dtype=np.uint32)
    offsets = rng.uniform(-1, 1, (n, kernel.size))
    for width in widths:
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
            futures = [pool.submit(run_group, group) for group in groups]
            # A wait without a time limit can sleep through Ctrl-C.
            while wait(futures, 0.1).not_done:
                pass
            results = [result for future in futures for result in future.result()]
            if stop.is_set():
                raise _Diverged(sum(done))
        finally:
            # Ctrl-C reaches only this thread. The workers leave after their present call.
            stop.set()
    ends, traces, draws = zip(*results, strict=True)
    return list(ends), _stack(traces), _stack(draws)


def _stack(chains: tuple[Arrays, ...]) -> Arrays:
    return {name: np.stack([chain[name] for chain in chains]) for name in chains[0]}


def whitening(positions: np.ndarray, gradients: np.ndarray, *, dense: bool) -> np.ndarray:
    """A root W with Wᵀ W = Σ, from arrays [chain, draw, size]. A vector unless `dense`.

    For a Gaussian of covariance Σ the gradients are Σ⁻¹ times the draws, so the solution of

        Σ cov(gradients) Σ = cov(draws)

    is exact as soon as the draws span the space, where the draws' covariance alone would need many
    times as many. For other posteriors it is the closest Gaussian in Fisher divergence.
    """
    x, g = (_deviations(values) for values in (positions, gradients))
    spread, gradient_spread = x.std(axis=0), g.std(axis=0)
    # Chains that never moved say nothing.
    known = (spread > 0) & (gradient_spread > 0)
    scale = np.sqrt(np.divide(spread, gradient_spread, out=np.ones_like(spread), where=known))
    if not dense:
        return scale
    if len(x) < 2 * len(scale) or not known.all():
        return np.diag(scale)
    of_x, of_g = _covariance(x / scale), _covariance(g * scale)
    outer, inner = _power(of_g, -0.5), _power(of_g, 0.5)
    return _power(outer @ _power(inner @ of_x @ inner, 0.5) @ outer, 0.5) * scale


def _deviations(values: np.ndarray) -> np.ndarray:
    return np.concatenate(values - values.mean(axis=1, keepdims=True))


def _covariance(deviations: np.ndarray) -> np.ndarray:
    covariance = deviations.T @ deviations / len(deviations)
    return covariance + _RIDGE * np.diag(covariance.diagonal())


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-15 * values[-1]) ** exponent @ vectors.T
