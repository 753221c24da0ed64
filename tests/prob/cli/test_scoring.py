import json
import re

import pytest

import bpd_prob as bp


def test_evaluate_gives_the_librarys_numbers_as_pure_json(bpd, pupils, quick_bags):
    result = bpd("evaluate", pupils, quick_bags, "--features age --cv 3 --json")
    found = json.loads(result.out)
    X, y = bp.read_bags(pupils, "school", "score", features="age")
    held = bp.analysis.cross_predict(bp.BLR(n_landmarks=8), X, y, cv=3)
    assert found["split"] == held.split
    assert found["metrics"]["rows"]["rmse"]["value"] == pytest.approx(held.value("rmse"))
    assert found["calibration_by_size"]["rows"]["all"]["rows"] == 40
    assert "balanced MAE" in found["debiasing"]["verdict"]


def test_evaluate_holds_groups_out_together(bpd, pupils, quick_bags):
    out = bpd("evaluate", pupils, quick_bags, "--groups town --cv 2").out
    assert out.count("2-fold cross-validation over 8 groups") == 1
    for heading in ("Metrics", "Calibration by prediction", "Calibration by size", "Debiasing"):
        assert f"\n{heading}\n" in out


def test_groups_reach_a_model_that_cross_fits_and_are_no_feature(bpd, pupils, tmp_path):
    flags = "--label score --drop school --groups town --cv 2 --inference map -o"
    assert bpd("fit", pupils, flags, tmp_path / "m").code == 0
    assert bp.load(tmp_path / "m").schema_.columns == ("age", "sex", "w", "area")


def test_compare_models(bpd, pupils, quick_bags):
    args = "compare", pupils, quick_bags, "--model rbf-network --features age --cv 2"
    found = json.loads(bpd(*args, "--json").out)
    assert sorted(found["rows"]) == ["BLR", "RBFNetwork"]
    assert found["rows"]["BLR"]["r_hat"] is None
    text = bpd(*args).out
    assert f"{found['rows']['BLR']['nll']:.4g}" in text
    assert "Distance from NUTS" not in text
    assert "The least held-out NLL" in " ".join(text.split())


def test_compare_engines(bpd, pupils, quick_bags):
    flags = "--inference closed-form,map --features age --cv 2 --json"
    found = json.loads(bpd("compare", pupils, quick_bags, flags).out)
    assert sorted(found["rows"]) == ["BLR (closed-form)", "BLR (map)"]


def test_report_recognises_the_training_file(bpd, pupils, bag_model, tmp_path):
    path = tmp_path / "r.html"
    result = bpd("report", bag_model, pupils, "--cv 2 --groups town -o", path)
    assert result.code == 0, result.err
    assert re.search("taken to be those.*over 8 groups", path.read_text("utf-8"))


def test_demo(bpd, tmp_path, monkeypatch):
    """On a part of each data set."""
    (bags, seats), (rows, delay) = bp.datasets.load_aircraft(), bp.datasets.load_delays()
    monkeypatch.setattr(bp.datasets, "load_aircraft", lambda: (bags[:120], seats[:120]))
    monkeypatch.setattr(bp.datasets, "load_delays", lambda: (rows[:1300], delay[:1300]))
    result = bpd("demo -o", tmp_path / "demo.html")
    assert result.code == 0, result.err
    assert re.search(r"nuts: converged; R-hat 1\.0", result.out)
    for name in ("BDR", "BagRegressor", "BayesianPD", "DebiasedRegressor"):
        assert re.search(rf"{name} \(.*\d%", result.out)
    assert re.search(r"even +BayesianPD .*\n +DebiasedRegressor", result.out)
    assert "The model is tested on 190 rows" in (tmp_path / "demo.html").read_text("utf-8")


def test_evaluate_passes_on_weights_and_known_errors(bpd, pupils, quick_bags):
    flags = "--features age --sample-weight town --label-std 0.2 --cv 2 --json"
    found = json.loads(bpd("evaluate", pupils, quick_bags, flags).out)
    X, y = bp.read_bags(pupils, "school", "score", features="age")
    beside = {"sample_weight": [i % 8 for i in range(40)], "label_std": 0.2}
    held = bp.analysis.cross_predict(bp.BLR(n_landmarks=8), X, y, cv=2, **beside)
    assert found["metrics"]["rows"]["rmse"]["value"] == pytest.approx(held.value("rmse"))
