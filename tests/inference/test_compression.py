"""Compressed rows against the likelihood of all the rows."""

from dataclasses import replace

import numpy as np
import pytest

from bpd_inference import NUTS, SVI
from bpd_models.backend import NUMPY, Observed
from bpd_models.programs.compression import compress_normal_rows
from bpd_models.programs.linear import LINEAR
from bpd_models.programs.shrinkage import SHRINKAGE


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("outputs", [None, 2])
@pytest.mark.parametrize(("program", "sizes"), [(LINEAR, [1]), (SHRINKAGE, [1, 5, 90])])
def test_the_likelihood_is_unchanged(program, sizes, outputs, weighted):
    rng, n, shape = np.random.default_rng(0), 200, (outputs,) if outputs else ()
    size = rng.choice(sizes, n)
    size[:2] = [7, 7] if program is SHRINKAGE else 1
    distinct, index = np.unique(size, return_inverse=True)
    data = {
        "features": rng.normal(size=(n, 1)) + 1e-6 * rng.normal(size=(n, 4)),
        "y": rng.gamma(2.0, size=(n, *shape)),
        "outputs": outputs,
        "loadings": 1e-6 * rng.normal(size=(4, n)),
        "spectrum": rng.random(n),
        "size": size,
        "distinct_sizes": distinct,
        "size_index": index,
    }
    if weighted:
        data["weight"] = rng.choice([0, 0.3, 2], n)
        data["y"][data["weight"] == 0] = np.inf
    weights = 1e6 * rng.normal(size=(4, *shape))
    parameters = {
        "intercept": rng.normal(size=shape),
        "noise": np.full(shape, 0.7),
        "weights": weights - weights.mean(0),
    }

    def total(data):
        likelihood = program.likelihood(NUMPY, parameters, data)
        return Observed.of(NUMPY, data).log_likelihood(likelihood).sum()

    compressed = compress_normal_rows(data)
    assert len(compressed["y"]) <= len(sizes) * (4 + (outputs or 1) + 1) + 2
    assert total(compressed) == pytest.approx(total(data), rel=1e-8)


def test_rows_that_share_no_variance_are_left_alone():
    data = {"features": np.ones((50, 2)), "y": np.ones(50), "size": np.arange(50.0)}
    assert compress_normal_rows(data) is data


@pytest.mark.parametrize("engine", [SVI(), NUTS()], ids=["svi", "nuts"])
def test_engines_fit_the_compressed_rows(engine, conjugate):
    rows = set()

    def likelihood(ops, parameters, data):
        rows.add(len(data["y"]))
        return conjugate.program.likelihood(ops, parameters, {"x": data["features"]})

    program = replace(conjugate.program, likelihood=likelihood, compress=compress_normal_rows)
    data = {**conjugate.data, "features": conjugate.data["x"], "x": np.empty((0, 5))}
    weights = engine.fit(program, data, seed=0).draws["weights"]
    sd = np.sqrt(np.diag(conjugate.covariance))
    assert rows == {7}
    np.testing.assert_allclose((weights.mean((0, 1)) - conjugate.mean) / sd, 0, atol=0.08)
    np.testing.assert_allclose(weights.std((0, 1)), sd, rtol=4 / np.sqrt(1000))
