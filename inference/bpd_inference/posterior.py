"""The one result type of every engine."""

from dataclasses import dataclass, field

import numpy as np

from bpd_inference.diagnostics import Diagnostics


@dataclass(frozen=True, eq=False)
class Posterior:
    """Draws [chain, draw, ...] of every sampled site and every parameter derived from them.

    Only Markov chains have `sample_stats` [chain, draw], which carry ArviZ's names.
    """

    draws: dict[str, np.ndarray]
    diagnostics: Diagnostics
    sample_stats: dict[str, np.ndarray] = field(default_factory=dict)

    def thinned(self, n: int) -> dict[str, np.ndarray]:
        """At most `n` draws [n, ...], the same ones on every call.

        Markov chains are thinned evenly. Other draws are cut short, which keeps antithetic pairs.

        >>> Posterior({"a": np.arange(6)[None]}, Diagnostics("laplace")).thinned(4)
        {'a': array([0, 1, 2, 3])}
        """
        thinned = {}
        for name, values in self.draws.items():
            total = values.shape[0] * values.shape[1]
            kept = np.arange(min(n, total))
            if self.sample_stats:
                kept = kept * total // len(kept)
            thinned[name] = values[np.divmod(kept, values.shape[1])]
        return thinned
