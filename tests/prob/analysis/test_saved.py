"""Analysis of a model that was saved without its training data."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bpd_prob as bp
from bpd_prob import analysis


def reloaded(model, folder):
    model.save(folder / "model.bpd")
    return bp.load(folder / "model.bpd")


def test_what_reads_only_new_inputs_gives_the_same_answers(each, tmp_path):
    model, X, y = each
    calls = [
        lambda m: analysis.decompose(m, X[:10]),
        lambda m: analysis.sample_function(m, X[:20], features="x", points=2),
        lambda m: analysis.held_out(m, X[:20], y[:20]).calibration(bins=1),
    ]
    if isinstance(X, bp.Bags):
        calls.append(lambda m: analysis.influential_samples(m, X, 1))
    loaded = reloaded(model, tmp_path)
    for call in calls:
        pd.testing.assert_frame_equal(call(loaded), call(model))


@pytest.mark.parametrize(
    "call",
    [
        analysis.loo,
        analysis.prior_predictive,
        analysis.posterior_predictive,
        analysis.prior_sensitivity,
        analysis.simulation_calibration,
        lambda model: analysis.posterior_distance(model, model),
        lambda model: bp.plot.map_over_posterior(model, ax=Figure().subplots()),
    ],
)
def test_the_rest_says_what_it_needs(fitted, tmp_path, call):
    with pytest.raises(ValueError, match="save it with training_data=True"):
        call(reloaded(fitted("BLR")[0], tmp_path))


def test_cross_validation_refits_from_the_data_given(fitted, tmp_path):
    model, X, y = fitted("BLR")
    ours, theirs = (
        analysis.cross_predict(each, X[:40], y[:40], cv=2).point()
        for each in (reloaded(model, tmp_path), model)
    )
    np.testing.assert_array_equal(ours, theirs)
