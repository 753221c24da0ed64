"""PyEI's side of `aggregates.py`, which runs this file under the Python that has PyEI.

    python aggregates_pyei.py TABLE.npz RESULT.npz

The table holds `people` [areas, 2] and the areas' rates `y`. The result holds each group's mean and
90% interval in each area, the worst R̂, and the seconds that the fit took, imports aside.
"""

import sys
import time

import arviz
import numpy as np
import pymc.sampling.jax  # noqa: F401  (The fit would import it.)
from pyei.two_by_two import TwoByTwoEI

if __name__ == "__main__":
    table = np.load(sys.argv[1])
    people = table["people"].sum(axis=1)
    wall, cpu = time.perf_counter(), time.process_time()
    model = TwoByTwoEI("king99_pareto_modification")
    model.fit(
        table["people"][:, 0] / people,
        table["y"],
        people.astype(int),
        tune=500,
        draws=500,
        chains=2,
        random_seed=0,
        progressbar=False,
    )
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    posterior = model.sim_trace["posterior"][["b_1", "b_2"]]
    draws = np.stack([posterior[name].to_numpy() for name in ("b_1", "b_2")], axis=-1)
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    r_hat = float(arviz.rhat(posterior).to_array().max())
    mean = draws.mean(axis=(0, 1))
    np.savez(sys.argv[2], mean=mean, lower=lower, upper=upper, r_hat=r_hat, wall=wall, cpu=cpu)
