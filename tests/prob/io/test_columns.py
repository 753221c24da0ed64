"""What a column's cells are read as, and which columns are left out."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pandas as pd
import pytest

from bpd_prob.data import DataNotice
from bpd_prob.io import partitions, read_bags, read_table

# A column as it was saved, and the numbers that it means.
COLUMNS = {
    **{f"mostly {word}": ([word] * 9 + ["1.5"], [np.nan] * 9 + [1.5]) for word in ("-", "?", "ND")},
    "a unit": (["5 kg", "7.5 kg", "6kg", "5 kg", "NA"], [5, 7.5, 6, 5, np.nan]),
    "a unit of two words": (["500 sq ft", "1200 sq ft", "80 sq ft"], [500, 1200, 80]),
    "a unit with a digit": (["50 m2", "60.5 m2", "-", "80 m2"], [50, 60.5, np.nan, 80]),
    "a unit without a space": (["128GB", "256GB", "64GB"], [128, 256, 64]),
    "a unit with an accent": (["5 zł", "6.5 zł", "7 zł"], [5, 6.5, 7]),
    "other dollars": (["R$ 5", "R$ 6.5"], [5, 6.5]),
    "won": (["₩500", "₩600"], [500, 600]),
    "a plural": (["1 year", "2 years", "3 years"], [1, 2, 3]),
    "percentages": (["12%", "-0.5 %", ""], [0.12, -0.005, np.nan]),
    "dollars": (["$1,200", "-$5", "($30)"], [1200, -5, -30]),
    "euros": (["1.200,50 €", "3,00\u00a0€"], [1200.5, 3]),
    "a unit in two cases": (["5 kg", "6 KG", "7 Kg"], [5, 6, 7]),
    "grams": (["5g", "6g", "7g"], [5, 6, 7]),
    "durations": (["06:00:00", "36:00:00", "2 days, 12:00:00", ""], [0.25, 1.5, 2.5, np.nan]),
    "points for thousands": (["1.585", "945", "1.200.300"], [1585, 945, 1200300]),
    "a currency code": (["EUR 5", "EUR 7.25"], [5, 7.25]),
}


@pytest.mark.filterwarnings("ignore:read 'x' in:bpd_prob.DataNotice")
@pytest.mark.parametrize("name", COLUMNS)
def test_numbers_as_people_write_them(read, tmp_path, name):
    written, meant = COLUMNS[name]
    frame = pd.DataFrame({"bag": "a", "x": written * 40, "y": 1.0})
    frame.to_csv(tmp_path / "a.csv", index=False)
    X, _ = read(tmp_path / "a.csv", "bag", "y")
    np.testing.assert_allclose(X[0]["x"], meant * 40)
    np.testing.assert_allclose(X.schema().encode(frame)[:, 0], meant * 40)


@pytest.mark.parametrize(
    "levels",
    [
        ["1 poor", "2 fair", "3 good"],
        ["1a", "2a", "3a"],
        ["4th", "5th", "6th"],
        ["Zone 1", "Zone 2", "Zone 3"],
        ["ND", "SD"],
        ["+", "-"],
    ],
)
def test_codes_stay_categories(levels):
    X, _ = read_table(pd.DataFrame({"x": levels * 5, "y": 1.0}), "y")
    assert X["x"].tolist() == levels * 5


@pytest.mark.filterwarnings("ignore:read 'x' in:bpd_prob.DataNotice")
def test_a_unit_may_not_change_in_a_later_part(read, save, monkeypatch):
    monkeypatch.setattr(partitions, "rows_per_chunk", lambda n_columns: 40)
    path = save("bag,x\n" + "a,1 kg\na,2 kg\na,3 kg\n" * 99 + "a,4 g\na,5 g\na,6 g\n" * 99)
    with pytest.raises(ValueError, match=r"'x' is (in 'kg'|numeric) but row \d+ holds"):
        read(path, "bag")[0].samples(0)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("outcome", np.arange(12) // 2 / 10, "copy of the label"),
        ("outcome", [f"0,{i // 2}" for i in range(12)], "copy of the label"),
        ("X", [2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377], "row counter"),
        ("rn", np.arange(1, 13) ** 2, "row counter"),
        ("...1", np.arange(12) * 3, "unnamed index"),
        ("price_index", np.arange(100, 112), None),
        ("X", np.arange(12) % 5, None),
    ],
)
def test_columns_that_would_mislead_are_left_out(read, tmp_path, name, values, reason):
    bag, path = np.arange(12) // 2, tmp_path / "a.csv"
    pd.DataFrame({name: values, "bag": bag, "x": 0.5, "y": bag / 10}).to_csv(path, index=False)
    for reader in (partial(read, path, "bag", "y"), partial(read_table, path, "y", drop="bag")):
        with pytest.warns(DataNotice, match=f"'{name}' .{reason}") if reason else nullcontext():
            assert list(reader()[0].columns) == (["x"] if reason else [name, "x"])
        assert list(reader(features=name)[0].columns) == [name]


def test_a_copy_of_a_label_in_a_second_table_or_in_words_is_left_out():
    samples = pd.DataFrame({"bag": range(12), "x": 0.5, "sick": ["yes", "no"] * 6})
    labels = pd.DataFrame({"bag": range(12), "y": [True, False] * 6})[::-1]
    with pytest.warns(DataNotice, match="'sick' .copy of the label"):
        assert list(read_bags(samples, "bag", "y", labels=labels)[0].columns) == ["x"]


@pytest.mark.parametrize(("feature", "label"), [(2, 9), (9, 1), (0, 9)])
def test_a_rounded_copy_of_the_label_is_left_out(read, tmp_path, feature, label):
    y = np.random.default_rng(0).normal(50, 10, 40)
    near = y + np.random.default_rng(1).normal(0, 0.2, 40)
    columns = {"copy": y.round(feature), "near": near.round(1), "y": y.round(label)}
    pd.DataFrame({"bag": range(40), **columns}).to_csv(tmp_path / "a.csv", index=False)
    with pytest.warns(DataNotice, match="'copy' .copy of the label"):
        assert list(read(tmp_path / "a.csv", "bag", "y")[0].columns) == ["near"]


PRICES = np.exp(np.random.default_rng(0).normal(12, 0.3, 120)).round()
COPIES = {
    "thousands": PRICES / 1000,
    "rounded thousands": (PRICES / 1000).round(1),
    "logarithm": np.log(PRICES),
    "rounded logarithm": np.log10(PRICES).round(3),
    "shifted logarithm": np.log1p(PRICES).astype(np.float32),
    "z-score": (PRICES.mean() - PRICES) / PRICES.std(),
    "root": np.sqrt(PRICES),
    "inverse": 1e6 / PRICES,
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("swapped", [False, True])
def test_a_simple_function_of_the_label_is_left_out(read, tmp_path, name, swapped):
    copy, y = (PRICES, COPIES[name]) if swapped else (COPIES[name], PRICES)
    close = copy * np.random.default_rng(1).normal(1, 0.002, 120)
    frame = pd.DataFrame({"bag": range(120), "copy": copy, "close": close, "y": y})
    frame.to_csv(tmp_path / "a.csv", index=False)
    with pytest.warns(DataNotice, match="left out 'copy' .copy of the label.;"):
        assert list(read(tmp_path / "a.csv", "bag", "y")[0].columns) == ["close"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("top", [31, 900])
@pytest.mark.parametrize("n", [60, 1000])
def test_a_set_point_and_a_series_that_grows_with_the_label_are_kept(seed, top, n):
    rng = np.random.default_rng(seed)
    point = np.sort(rng.integers(15, top, n))
    y = np.sort(point + 0.12 * rng.normal(size=n)).round(2)
    frame = pd.DataFrame({"point": point, "running": rng.gamma(1, size=n).cumsum(), "y": y})
    assert list(read_table(frame, "y")[0]) == ["point", "running"]


def test_a_word_in_several_cases_is_one_level_and_codes_stay_apart(read, tmp_path):
    sides = ["North", "north", "South"] * 100 + ["NORTH", "south"]
    codes = {"gene": ["SOD1", "Sod1"], "type": ["AABB", "aabb"], "short": ["MYC", "Myc"]}
    frame = pd.DataFrame({"bag": "a", "side": sides} | {k: v * 151 for k, v in codes.items()})
    frame.to_csv(tmp_path / "a.csv", index=False)
    with pytest.warns(DataNotice, match="in 'side' as .*categorical=|taken for different levels"):
        samples = read(tmp_path / "a.csv", "bag")[0].samples(0)
    assert samples["side"].value_counts().to_dict() == {"North": 201, "South": 101}
    assert {name: list(samples[name][:2]) for name in codes} == codes
    assert (
        read(tmp_path / "a.csv", "bag", categorical=["side", *codes])[0][0]["side"].tolist()
        == sides
    )
