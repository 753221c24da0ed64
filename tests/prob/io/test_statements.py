"""What the user states and what a model was fitted on decide how new cells are read."""

import numpy as np
import pandas as pd
import pytest

import bpd_prob as bp
from bpd_prob.data import DataNotice

pytestmark = pytest.mark.filterwarnings("ignore:read '.*as numbers:bpd_prob.DataNotice")

N = 300


@pytest.fixture
def saved(tmp_path):
    def saved(sep=",", **columns):
        frame = pd.DataFrame(columns)
        frame = frame if "bag" in frame else frame.assign(bag=np.arange(len(frame)))
        frame.to_csv(tmp_path / "a.csv", sep=sep, index=False)
        return tmp_path / "a.csv"

    return saved


def column(X, name):
    return X.collect().frame[name]


def test_missing_blanks_features_and_labels_but_no_key_or_count(read, saved):
    x = ["1.5"] * (N - 3) + ["99", "99.0", "Refused"]
    path = saved(x=x, kind=["a", "refused"] * (N // 2), n=99, y=[99] + [1] * (N - 1))
    with pytest.warns(DataNotice, match="1 row without a label"):
        X, y = read(path, "bag", "y", counts="n", missing=[99, "refused"])
    assert "99" in y.index
    assert set(X.sizes) == {99}
    assert column(X, "x").isna().tolist() == [False] * (N - 4) + [True] * 3
    assert column(X, "kind").dropna().unique().tolist() == ["a"]
    X, y = read(path, "bag", "y", counts="n", missing={"X": ["refused"]})
    assert (column(X, "x").max(), column(X, "kind").nunique(), y.max()) == (99, 2, 99)
    with pytest.raises(ValueError, match="the missing= column 'z' is missing"):
        read(path, "bag", "y", missing={"z": 99})


def test_missing_reaches_covariates_and_a_second_table(read, saved):
    labels = pd.DataFrame({"bag": range(4), "area": [1, 99, 3, 4], "y": ["yes", "no", "?!", "no"]})
    with pytest.warns(DataNotice, match="1 bag .1 row. without a label"):
        X, y = read(
            saved(x=[0.5] * 4), "bag", "y", labels=labels, covariates="area", missing=[99, "?!"]
        )
    assert y.tolist() == [1, 0, 0]
    np.testing.assert_array_equal(X.covariates["area"], [1, np.nan, 4])


@pytest.mark.parametrize("as_covariate", [False, True])
def test_a_saved_model_remembers_what_was_stated(read, saved, tmp_path, as_covariate):
    rng, roles = np.random.default_rng(0), {"covariates": ["age", "w"]} if as_covariate else {}
    age, kg = rng.integers(20, 60, 40), rng.integers(40, 120, 40)
    columns = {
        "age": np.where(age > 55, 99, age),
        "w": [f"{v} kg" for v in kg],
        "x": rng.random(40),
    }
    X, y = read(saved(**columns, y=kg + rng.normal(size=40)), "bag", "y", missing=99, **roles)
    bp.BLR(n_landmarks=4, random_state=0).fit(X[:35], y[:35]).save(tmp_path / "m.bpd")
    model = bp.load(tmp_path / "m.bpd")
    fitted = {"schema": model.schema_, "covariate_schema": model.covariate_schema_}
    expected = model.predict(X)
    np.testing.assert_allclose(model.predict(read(saved(**columns), "bag", **fitted)[0]), expected)
    with pytest.raises(ValueError, match="'w' was fitted on 'kg' but row 2 holds '110 lb'"):
        read(saved(age=[30], w=["110 lb"], x=[0.5]), "bag", **fitted)


WRITTEN = {
    "kg": lambda v: f"{v} kg",
    "lb": lambda v: f"{v} lb",
    "mW": lambda v: f"{v} mW",
    "MW": lambda v: f"{v} MW",
    "percent": lambda v: f"{v}%",
    "plain": lambda v: v + 45_000,
    "date": lambda v: f"{2000 + v}-01-31",
    "timestamp": lambda v: pd.Timestamp(2000 + v, 1, 31),
}


def written(name):
    return pd.DataFrame({"x": [WRITTEN[name](v) for v in range(30)]})


def fit(name, by_reader=True):
    X, y = written(name), np.random.default_rng(0).normal(np.arange(30))
    X = bp.read_table(X, features="x")[0] if by_reader else X
    return bp.BayesianPD(inference="map").fit(X, y)


@pytest.mark.parametrize("by_reader", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [("kg", "lb"), ("MW", "mW"), ("plain", "date"), ("plain", "timestamp"), ("plain", "percent")],
)
def test_new_data_in_another_unit_are_refused(old, new, by_reader):
    model = fit(old, by_reader)
    for use in (model.predict, lambda X: bp.read_table(X, schema=model.schema_)):
        use(written(old))
        with pytest.raises(ValueError, match=r"'x' was fitted on .* but row 0 holds"):
            use(written(new))


def test_a_fit_on_dates_takes_dates_and_no_serial_numbers():
    model = fit("date")
    X, _ = bp.read_table(written("timestamp"), schema=model.schema_)
    np.testing.assert_array_equal(model.predict(X), model.predict(written("date")))
    with pytest.raises(ValueError, match="'x' was fitted on dates but row 0 holds '45000'"):
        bp.read_table(written("plain"), schema=model.schema_)


def test_the_fits_decimal_mark_settles_a_new_file_that_shows_none(read, saved):
    schema = read(saved(";", x=["1.200,50", "3,5"]), "bag")[0].schema()
    for cells, meant in (
        (["1.585"], [1585]),
        (["1,585"], [1.585]),
        (["1.585", "0.5"], [1.585, 0.5]),
    ):
        assert column(read(saved(";", x=cells), "bag", schema=schema)[0], "x").tolist() == meant


def test_a_point_that_could_be_for_thousands_is_a_question_wherever_it_stands(read, saved):
    path = saved(";", x=["945"] * N + ["1.585"] + ["945"] * 50)
    with pytest.raises(ValueError, match=rf"row {N + 2} holds '1.585'.*decimal="):
        read(path, "bag")[0].collect()
    assert column(read(path, "bag", decimal=",")[0], "x").max() == 1585
    path = saved(";", x=["a", "b"], people=["12.345", "1.585"])
    with pytest.raises(ValueError, match=r"'people' is numeric but row 2 .*decimal="):
        read(path, "bag", counts="people")
    assert column(read(path, "bag")[0], "people").tolist() == [12.345, 1.585]


@pytest.mark.parametrize("code", [-999, -9999.0, -3.4028235e38])
def test_a_far_code_is_blank_in_features_and_labels_unless_it_is_stated_to_be_data(
    read, saved, code
):
    x, y = np.random.default_rng(0).normal(size=(2, N))
    x[-5:], y[-9:-6] = code, code
    path = saved(x=x, y=y)
    with pytest.warns(DataNotice, match="counts as blank|3 rows without a label"):
        table, _ = bp.read_table(path, "y", drop="bag")
    with pytest.warns(DataNotice, match="counts as blank|3 bags without a label"):
        X, labels = read(path, "bag", "y")
    with pytest.warns(DataNotice, match="in 'x' is far from all other values"):
        encoded = X.schema().encode(X.collect().frame)
    assert (len(labels), np.isnan(encoded).sum(), table["x"].isna().sum()) == (N - 3, 5, 5)
    X, labels = read(path, "bag", "y", missing=[])
    assert (labels.min(), X.schema().encode(X.collect().frame).min()) == (code, code)


def towns(n=N):
    rng = np.random.default_rng(0)
    columns = {"people": rng.integers(9, 999, n), "rate": rng.random(n).round(3)}
    return pd.DataFrame(columns | {"y": rng.gamma(2, size=n).round(2)}, [f"t{i}" for i in range(n)])


@pytest.mark.parametrize("name", ["Summe", "合計", "Switzerland"])
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("summed", ["people", "y"])
def test_a_row_of_totals_is_found_by_its_sums(read, saved, name, is_first, summed):
    rows = towns()
    totals = rows.mean().round().to_frame(name).T.assign(**{summed: round(rows[summed].sum())})
    path = saved(**pd.concat([totals, rows][:: 1 if is_first else -1]).reset_index(names="bag"))
    with pytest.raises(ValueError, match=f"bag '{name}' looks like a row of totals"):
        read(path, "bag", "y")
    with pytest.raises(ValueError, match=f"row {2 if is_first else N + 2} looks like a row of tot"):
        bp.read_table(path, "y", drop="bag")
    if summed == "people":
        with pytest.raises(ValueError, match="looks like a row of totals"):
            read(path, "bag", "y", counts="people")


def test_a_firm_called_total_and_a_doubling_dose_are_data(read, saved):
    rows = towns(14).rename({"t13": "Total"}).assign(dose=2.0 ** np.arange(14))
    assert read(saved(**rows.reset_index(names="bag")), "bag", "y")[0].ids[-1] == "Total"


@pytest.mark.parametrize("units", [",-,-,EUR", ",,,(kg)", "-,-,-,-", "name,[1],-,kg"])
def test_a_row_of_units_is_not_scored(read, save, units):
    header, body = towns().rename_axis("bag").to_csv().split("\n", 1)
    path = save(f"{header}\n{units}\n{body}")
    for reader in (
        lambda **options: read(path, "bag", **options),
        lambda **o: bp.read_table(path, **o),
    ):
        with pytest.raises(
            ValueError, match="row 2 holds no number, and looks like a row of units"
        ):
            reader(features="rate")


@pytest.mark.parametrize("row", ["t,,,", ",NA,NA,NA", "t,-,-,-", "t,refused,,"])
def test_a_first_row_of_blanks_is_data(save, row):
    header, body = towns().rename_axis("bag").to_csv().split("\n", 1)
    path = save(f"{header}\n{row}\n{body}")
    assert len(bp.read_table(path, features="rate", missing="refused")[0]) == N + 1
