import json

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp


@pytest.fixture(scope="module")
def election(bpd, tmp_path_factory):
    """A wide table in which 80% of one group and 30% of the other vote yes, and its model."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("election")
    black, white = rng.integers(1, 900, size=(2, 40))
    share = (rng.binomial(black, 0.8) + rng.binomial(white, 0.3)) / (black + white)
    columns = {"black": black, "white": white, "state": np.arange(40) % 4, "share": share}
    frame = pd.DataFrame({"county": [f"{i:03}" for i in range(40)], **columns})
    frame.to_csv(folder / "a.csv", index=False)
    flags = "--bag county --label share --counts race=black,white --groups state --model aggregate"
    result = bpd("fit", folder / "a.csv", flags, "-o", folder / "m")
    assert result.code == 0, result.err
    return frame, folder / "m", folder / "a.csv"


def test_pooled_rates_are_right_and_each_area_adds_up(bpd, election, tmp_path):
    frame, *files = election
    result = bpd("subgroups", *files, "--by race --json -o", tmp_path / "areas.csv")
    assert result.code == 0, result.err
    pooled = {row["race"]: row["mean"] for row in json.loads(result.out)["pooled"]}
    assert pooled == pytest.approx({"black": 0.8, "white": 0.3}, abs=0.03)
    areas = pd.read_csv(tmp_path / "areas.csv", dtype={"county": str})
    rates = areas.pivot(index="county", columns="race", values="mean").loc[frame["county"]]
    implied = np.average(rates, axis=1, weights=frame[["black", "white"]])
    np.testing.assert_allclose(implied, frame["share"], atol=1e-6)
    text = bpd("subgroups", *files, "--by race").out
    assert f"{pooled['black']:.4g}" in text
    assert "add up to" in text


def test_labels_are_used_only_if_they_are_there_and_wanted(bpd, election, tmp_path):
    frame, model, data = election
    frame.drop(columns="share").to_csv(tmp_path / "new.csv", index=False)
    without = bpd("subgroups", model, tmp_path / "new.csv", "--by race").out
    assert "do not use" in without
    assert without == bpd("subgroups", model, data, "--by race --no-condition").out


def test_predictions_use_the_higher_level_of_the_fit(bpd, election):
    frame, model, data = election
    X, _ = bp.read_bags(data, "county", counts={"race": ["black", "white"]}, features="race")
    for flags, groups in (([], frame["state"].astype(str)), (["--groups", ""], None)):
        expected = bp.load(model).predict_dist(X, groups=groups).std()
        np.testing.assert_allclose(bpd("predict", model, data, flags).table()["std"], expected)


def test_errors(bpd, election, bag_model, pupils):
    assert "fit with --model aggregate" in bpd("subgroups", bag_model, pupils, "--by sex").error()
    assert "'age' is missing" in bpd("subgroups", *election[1:], "--by age").error()
    assert "without --groups" in bpd("predict", bag_model, pupils, "--groups town").error()
