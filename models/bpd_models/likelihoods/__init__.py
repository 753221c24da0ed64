"""Likelihood terms: each a frozen dataclass over `Ops`, so that it runs on every backend.

`log_prob` is normalised and differentiable everywhere. `sample`, `moments` and `marginals`
serve prediction and simulation, and take NumPy arrays.
"""
