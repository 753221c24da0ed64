import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import bpd_prob as bp


@pytest.fixture(scope="package")
def measure():
    """Features that are the label plus unit normal noise, so that p(x | y) is known."""

    def measure(y, seed=0):
        return (y + np.random.default_rng(seed).normal(size=len(y)))[:, None]

    return measure


@pytest.fixture(scope="package")
def data(measure):
    y = np.random.default_rng(1).normal(5, 1.5, 3000)
    return measure(y), y


@pytest.fixture(scope="package")
def model(data):
    return bp.DebiasedRegressor(LinearRegression(), random_state=0).fit(*data)
