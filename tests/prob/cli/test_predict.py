import subprocess
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp
from bpd_prob.estimators.score.fitted import FittedScoreModel
from bpd_prob.io import read_frame

COLUMNS = ["mean", "std", "median", "lower", "upper", "at_bound", "far"]
TRAIN = ["train_mean", "train_lower", "train_upper"]


def cells(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_bags_need_no_flags_and_agree_with_python(bpd, pupils, bag_model):
    X, y = bp.read_bags(pupils, "school", "score", weight="w", covariates="area", drop="town")
    model = bp.BLR(n_landmarks=8, random_state=0).fit(X, y)
    found = bpd("predict", bag_model, pupils, "--level 0.5 --target balanced").table()
    assert list(found) == ["school", *COLUMNS]
    assert found["school"].tolist()[:4] == ["007", "7", "NA", "[b]x[/b]"]
    expected = model.predict_dist(X, "balanced").to_frame(0.5)
    np.testing.assert_allclose(found[COLUMNS[:5]], expected[COLUMNS[:5]], rtol=1e-9)


def test_a_bags_own_columns_can_be_kept_or_name_it(bpd, pupils, bag_model, tmp_path):
    path = tmp_path / "out.csv"
    assert bpd("predict", bag_model, pupils, "--id town --keep school,score -o", path).code == 0
    names = ["town", "school", "score"]
    assert list(cells(path)) == ["town", *COLUMNS, "school", "score"]
    assert cells(path)[names].equals(cells(pupils).head(40)[names])
    assert "'sex'" in bpd("predict", bag_model, pupils, "--keep sex").error()


def test_rows_keep_their_order_with_blank_cells_and_new_categories(bpd, table_fit, tmp_path):
    path = tmp_path / "new.csv"
    path.write_text('KIND,mean,ref,"area, m2"\nhut,a,007,6\n,b,=1+1,\nflat,c,NA,1\nflat,d,z,1e6\n')
    result = bpd("predict", table_fit[0], path, "--id ref --keep mean")
    found = result.table()
    assert list(found) == ["ref", *COLUMNS, *TRAIN, "mean_input"]
    assert found["ref"].tolist() == ["007", "'=1+1", "NA", "z"]
    assert found["mean"][0] > found["mean"][2]
    assert found["far"].tolist()[2:] == [False, True]
    assert f"Notice: {found['far'].sum()} of 4 predictions (column far)" in result.err
    assert bpd("predict", table_fit[0], path).table()["id"].tolist() == list("0123")


def test_an_unstated_target_gets_both_answers(bpd, houses, table_fit):
    model, fit = table_fit
    assert "train_mean, train_lower and train_upper" in " ".join(fit.out.split())
    both, train, balanced = (
        bpd("predict", model, houses, "--level 0.8", flags).table()
        for flags in ("", "--target train", "--target balanced")
    )
    assert list(train) == list(balanced) == ["id", *COLUMNS]
    pd.testing.assert_frame_equal(both.drop(columns=TRAIN), balanced)
    np.testing.assert_array_equal(both[TRAIN], train[["mean", "lower", "upper"]])


def test_both_answers_score_the_rows_and_give_notice_once(bpd, houses, table_fit, tmp_path):
    rows = FittedScoreModel.rows
    with mock.patch.object(FittedScoreModel, "rows", autospec=True, side_effect=rows) as scored:
        assert bpd("predict", table_fit[0], houses).code == 0
    assert scored.call_count == 1
    cells(houses).head(3).assign(kind="hut").to_csv(tmp_path / "new.csv", index=False)
    assert bpd("predict", table_fit[0], tmp_path / "new.csv").err.count("never saw") == 1


def test_a_target_stated_in_the_fit_gets_one_answer(bpd, houses, tmp_path):
    flags = "--label price --model bayesian-pd --inference map --target balanced -o"
    assert "train_mean" not in bpd("fit", houses, flags, tmp_path / "m").out
    assert list(bpd("predict", tmp_path / "m", houses).table()) == ["id", *COLUMNS]


def test_each_of_several_labels_gets_both_answers(bpd, houses, tmp_path):
    frame, path, model = pd.read_csv(houses), tmp_path / "two.csv", tmp_path / "m"
    frame.assign(rent_mean=np.sqrt(frame["price"]) + frame.index % 3).to_csv(path, index=False)
    assert bpd("fit", path, "--label price,rent_mean --cv 2 --inference map -o", model).code == 0
    names = [f"{label}_{part}" for label in ("price", "rent_mean") for part in TRAIN]
    assert list(bpd("predict", model, path).table())[-7:] == ["far", *names]


def test_the_target_can_be_estimated_from_the_file(bpd, pupils, bag_model, tmp_path):
    frame = cells(pupils)
    frame[frame["score"].astype(float) > 5.5].to_csv(tmp_path / "high.csv", index=False)
    results = [
        bpd("predict", bag_model, tmp_path / "high.csv", "--target", target)
        for target in ("train", "estimated")
    ]
    assert results[1].table()["lower"].mean() > results[0].table()["lower"].mean()
    assert "Target: Shift(" in results[1].err


@pytest.mark.parametrize("name", ["p.tsv", "p.csv.gz", "p.parquet", "p.xlsx"])
def test_the_outputs_ending_sets_its_format(bpd, pupils, bag_model, tmp_path, name):
    assert bpd("predict", bag_model, pupils, "-o", tmp_path / name).code == 0
    assert read_frame(tmp_path / name)["school"].tolist()[:3] == ["007", "7", "NA"]
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_models_from_python_work_with_flags(bpd, pupils, tmp_path):
    X, y = bp.read_bags(pupils, "school", "score", features="age")
    arrays = [X[i].to_numpy() for i in range(len(X))]
    for name, bags, flags in (("a", X, ""), ("b", arrays, "--bag school --features age")):
        model = bp.BLR(n_landmarks=8, random_state=0).fit(bags, y.to_numpy())
        model.save(tmp_path / name)
        found = bpd("predict", tmp_path / name, pupils, flags).table()
        np.testing.assert_allclose(found["mean"], model.predict(bags))
    assert "name their key with --bag" in bpd("predict", tmp_path / "b", pupils).error()


def test_a_second_table_and_a_key_of_two_columns(bpd, pupils, tmp_path):
    frame, (samples, facts, model) = cells(pupils), (tmp_path / n for n in ("s.csv", "f.csv", "m"))
    frame[["town", "school", "age"]].to_csv(samples, index=False)
    frame.head(40)[["town", "school", "area", "score"]].rename(columns={"town": "t"}).to_csv(
        facts, index=False
    )
    flags = "--bag town,school --label score --covariates area --labels-key t,school --model blr"
    assert bpd("fit", samples, flags, "--labels", facts, "-o", model).code == 0
    found = bpd("predict", model, samples, "--labels", facts).table()
    assert (list(found)[:3], len(found)) == (["town", "school", "mean"], 40)
    assert "covariate column 'area' is missing" in bpd("predict", model, samples).error()


def test_inputs_are_never_overwritten(bpd, pupils, bag_model):
    for path in (pupils, bag_model):
        before = path.read_bytes()
        assert "is an input" in bpd("predict", bag_model, pupils, "-o", path).error()
        assert path.read_bytes() == before


def test_a_failed_write_leaves_the_old_file(bpd, pupils, bag_model, tmp_path, monkeypatch):
    def full_disk(self, file, **options):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path = tmp_path / "old.csv"
    path.write_text("old")
    monkeypatch.setattr(pd.DataFrame, "to_csv", full_disk)
    assert "No space left" in bpd("predict", bag_model, pupils, "-o", path).error()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_errors(bpd, pupils, houses, bag_model, table_fit):
    assert "not a bpd-prob model file" in bpd("predict", pupils, bag_model).error()
    assert "No such file" in bpd("predict", pupils.with_name("none"), pupils).error()
    assert "'area, m2' is missing" in bpd("predict", table_fit[0], pupils).error()
    assert "leave out --bag" in bpd("predict", table_fit[0], houses, "--bag ref").error()
    assert "such as 0.9" in bpd("predict", bag_model, pupils, "--level 90").error()
    assert "--target is one of" in bpd("predict", bag_model, pupils, "--target flat").error()
    assert "--id column 'x' is missing" in bpd("predict", table_fit[0], houses, "--id x").error()


def test_head_counts_in_a_wide_table_are_remembered(bpd, tmp_path):
    rng, path, model = np.random.default_rng(0), tmp_path / "wide.csv", tmp_path / "m"
    black, white = rng.integers(900, size=(2, 30))
    rate = (0.8 * black + 0.3 * white) / (black + white) + rng.normal(0, 0.01, 30)
    frame = pd.DataFrame({"county": range(30), "black": black, "white": white, "rate": rate})
    frame.to_csv(path, index=False)
    flags = "--bag county --label rate --counts race=black,white --model blr -o"
    assert "race" in bpd("fit", path, flags, model).out
    np.testing.assert_allclose(bpd("predict", model, path).table()["mean"], rate, atol=0.04)


def test_training_rows_are_saved_only_on_request(bpd, pupils, quick_bags, bag_model, tmp_path):
    assert bpd("fit", pupils, quick_bags, "--training-data -o", tmp_path / "m").code == 0
    assert len(bp.load(tmp_path / "m").problem_.data["y"]) == 40
    assert bp.load(bag_model).fitted_.training is None


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files as Unix does")
@pytest.mark.parametrize("rows", [3, 500], ids=["the workbook", "its temporary file"])
def test_a_full_disk_is_one_line(bpd, tmp_path, rows):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 2)), columns=["x", "y"])
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert (
        bpd("fit", tmp_path / "a.csv", "--label y --model bayesian-pd -o", tmp_path / "m").code == 0
    )
    frame[:rows].to_csv(tmp_path / "a.csv", index=False)
    program = (
        "import resource; from bpd_prob.cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000));"
        "main('predict m a.csv -o out.xlsx'.split())"
    )
    result = subprocess.run(
        [sys.executable, "-B", "-c", program],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line[:6]) == (1, "Error:")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "m"]
