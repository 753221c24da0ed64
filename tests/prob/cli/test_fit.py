import os
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp
from bpd_prob.cli.fitting import Training
from bpd_prob.cli.flags import ColumnFlags, EngineFlags, ExampleFlags, ModelFlags, ReadingFlags
from bpd_prob.cli.models import BAG_MODELS, TABLE_MODELS, build_models


def test_help_loads_no_numerical_library_and_points_jax_at_the_cache(tmp_path):
    script = """
import os, sys
from bpd_prob.cli import main
for args in (["--help"], ["fit", "--help"], ["--version"]):
    try:
        main(args)
    except SystemExit as exit:
        assert not exit.code
assert not {"torch", "jax", "numpy", "pandas", "sklearn", "matplotlib"} & sys.modules.keys()
print(os.environ["JAX_COMPILATION_CACHE_DIR"])
"""
    env = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    env["XDG_CACHE_HOME"] = str(tmp_path)
    out = subprocess.check_output([sys.executable, "-c", script], env=env, encoding="utf-8")
    assert out.splitlines()[-2:] == [f"bpd-prob {bp.__version__}", str(tmp_path / "bpd-prob/jax")]


def test_every_argument_has_a_flag():
    kinds = [getattr(bp, name) for name in (BAG_MODELS | TABLE_MODELS).values()]
    arguments = {name for kind in kinds for name in kind().get_params(deep=False)}
    flags = {field.name for field in fields(ModelFlags)}
    assert arguments ^ flags == {"random_state", "seed", "inference", "cv", "estimator"}
    engines = {f.name for engine in (bp.MAP, bp.Laplace, bp.SVI, bp.NUTS) for f in fields(engine)}
    assert engines == {field.name for field in fields(EngineFlags)}


def test_flags_become_arguments():
    settings = ModelFlags(bounds=(0, np.inf), length_scale="1,2.5", learn="kernel,landmarks")
    (model,) = build_models(["BDR"], [], True, settings, EngineFlags(draws=50)).values()
    assert (model.length_scale, model.learn) == ([1, 2.5], ["kernel", "landmarks"])
    assert (model.inference, model.random_state) == (bp.NUTS(draws=50), 0)
    exact = build_models(["rbf_network"], [], True, ModelFlags(n_landmarks="none"), EngineFlags())
    assert exact["RBFNetwork"].n_landmarks is None
    flags = ColumnFlags(bag=["id"]), ModelFlags(), ExampleFlags(), ReadingFlags(), EngineFlags()
    assert type(Training("data.csv", *flags).model(None, None)) is bp.BagRegressor


def test_a_flag_goes_to_the_models_that_have_it():
    models = build_models(["blr", "bdr"], [], True, ModelFlags(eta=2.0), EngineFlags(chains=2))
    assert (models["BDR"].eta, models["BDR"].inference.chains) == (2.0, 2)
    assert models["BLR"].inference == "closed_form"


def test_the_default_for_a_table_states_columns_target_and_trade_off(table_fit):
    path, result = table_fit
    assert type(bp.load(path)) is bp.DebiasedRegressor
    for text in ("area, m2", "balanced: flat", "balanced MAE", "mean bias", "--target train"):
        assert text in result.out
    assert result.err.startswith("Notice: ")
    assert "'ref'" in result.err
    assert "--features" in result.err


def test_the_default_seed_gives_the_same_file(bpd, pupils, quick_bags, tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, seed in zip(paths, ("", "--seed 0", "--seed 1"), strict=True):
        assert bpd("fit", pupils, quick_bags, seed, "-o", path).code == 0
    first, second, third = (path.read_bytes() for path in paths)
    assert first == second != third


def test_a_name_may_hold_a_comma(bpd, houses, tmp_path):
    args = "fit", houses, "--label price --model bayesian-pd --inference map -o", tmp_path / "m"
    assert bpd(*args, ["--features", "Area, m2"]).code == 0
    assert bp.load(tmp_path / "m").schema_.columns == ("Area, m2",)


def test_encoding_and_decimal(bpd, pupils, quick_bags, tmp_path):
    frame = pd.read_csv(pupils, dtype={"school": str}, keep_default_na=False)
    path = tmp_path / "de.csv"
    frame.rename(columns={"age": "größe"}).to_csv(
        path, sep=";", decimal=",", encoding="cp1252", index=False
    )
    args = "fit", path, quick_bags, "-o", tmp_path / "m"
    assert "--encoding, such as" in bpd(*args).error()
    assert "größe" in bpd(*args, "--encoding cp1252 --decimal ,").out


def test_a_fit_that_did_not_converge_says_so_plainly(bpd, houses, tmp_path):
    flags = "--label price --drop ref --model bayesian-pd --inference svi --max-steps 2 -o"
    result = bpd("fit", houses, flags, tmp_path / "m")
    assert result.code == 0
    assert result.err.startswith("Warning: The svi fit has not converged.")
    assert "raise --max-steps, or use --inference nuts" in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bag school", "name the column to predict with --label"),
        ("--bag school --label [red]x[/red]", "the label column '[red]x[/red]' is missing"),
        ("--bag school --label age", "'age'"),
        ("--label score --model blr", "BLR is a model of bags"),
        ("--bag school --label score --model debiased", "leave out --bag"),
        ("--label score --model forest", "there is no model 'forest'"),
        ("--bag school --label score --model blr --method bmc", "BLR has no --method"),
        ("--bag school --label score --chains 2", "--inference laplace has no --chains"),
        ("--bag school --label score --cv 3", "BagRegressor holds no rows out"),
        ("--bag school --label score --n-landmarks many", "--n-landmarks takes a whole number"),
        ("--label score --weight w", "--weight is for bags only"),
        ("--label score --inference gibbs", "not 'gibbs'"),
        ("--bag school --label score --device tpu", "not 'tpu'"),
        ("--bag school --label score --model blr --bounds 3 inf", "bounds"),
    ],
)
def test_an_error_is_one_line_and_leaves_no_file(bpd, pupils, tmp_path, flags, message):
    assert message in bpd("fit", pupils, flags, "-o", tmp_path / "m").error()
    assert not list(tmp_path.iterdir())


def test_a_traceback_is_given_on_request(bpd, tmp_path):
    args = "fit", tmp_path / "none.csv", "--label y -o", tmp_path / "m"
    assert "there is no file" in bpd(*args).error()
    with pytest.raises(FileNotFoundError):
        bpd(*args, "--traceback")


def test_the_output_is_checked_before_the_data_are_read(bpd, pupils, tmp_path):
    missing = tmp_path / "none.csv"
    assert "there is no folder" in bpd("fit", missing, "--label y -o", tmp_path / "a/m").error()
    assert "not a regular file" in bpd("fit", missing, "--label y -o", tmp_path).error()
    (tmp_path / "link").symlink_to(pupils)
    assert "is an input" in bpd("fit", pupils, "--label score -o", tmp_path / "link").error()


@pytest.mark.parametrize("std", ["0.3", "error"])
@pytest.mark.parametrize("for_bags", [False, True])
def test_weights_errors_and_groups_reach_the_fit(bpd, pupils, tmp_path, for_bags, std):
    frame = pd.read_csv(pupils, dtype={"school": str}, keep_default_na=False)
    frame = frame.assign(w=1.5 + frame["town"]).drop(columns=["area", "sex"])
    frame = frame.assign(error=0.3) if std == "error" else frame
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    flags = "--bag school --model blr" if for_bags else "--drop school --model bayesian-pd"
    flags += f" --label score --sample-weight w --groups town --label-std {std} --inference map -o"
    result = bpd("fit", tmp_path / "a.csv", flags, tmp_path / "m")
    assert result.code == 0, result.err
    if for_bags:
        kind, (X, y) = bp.BLR, bp.read_bags(frame, "school", "score", features="age")
    else:
        kind, (X, y) = bp.BayesianPD, bp.read_table(frame, "score", features="age")
    each = frame.head(len(X)).set_axis(y.index)  # The first rows are one of each school.
    model = kind(inference="map", random_state=0)
    model.fit(X, y, sample_weight=each["w"], groups=each["town"], label_std=0.3)
    found = bp.load(tmp_path / "m").predict(X, return_std=True)
    np.testing.assert_allclose(found, model.predict(X, return_std=True), rtol=1e-5)


@pytest.mark.parametrize("flags", ["--missing -1,Refused", "--missing x=-1 --missing y=refused"])
def test_missing_is_stated_once_for_fit_predict_and_report(bpd, tmp_path, flags):
    rng = np.random.default_rng(0)
    x = rng.uniform(2, 8, 80)
    frame = pd.DataFrame({"x": np.r_[-1, np.nan, x[2:]], "y": rng.normal(x).astype(object)})
    frame.loc[79, "y"] = "Refused"
    frame.to_csv(data := tmp_path / "a.csv", index=False)
    assert "--missing" in bpd("fit", data, "--label y -o", tmp_path / "m").error()
    result = bpd("fit", data, f"--label y --model bayesian-pd {flags} -o", tmp_path / "m")
    assert "left out 1 row without a label" in result.err
    means = bpd("predict", tmp_path / "m", data).table()["mean"]
    assert means[0] == means[1]
    assert bpd("report", tmp_path / "m", data, "--cv 0 -o", tmp_path / "r.html").code == 0
