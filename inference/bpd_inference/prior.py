"""Draws from a program's prior, for predictive checks and simulation."""

import numpy as np

from bpd_models.backend import Data, Program


def sample_prior(program: Program, data: Data, n: int, seed: int) -> dict[str, np.ndarray]:
    """`n` independent draws [n, ...] of every site and parameter. `data` needs no labels."""
    from bpd_inference.on_torch.sites import draw_prior, to_tensors

    return draw_prior(program, to_tensors(data, "cpu"), n, seed)
