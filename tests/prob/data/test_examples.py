import numpy as np
import pandas as pd
import pytest

from bpd_prob.data import Bags, align_labels, as_table, coded_labels, label_levels


def bags(ids):
    return Bags([np.zeros((1, 1))] * 3, ids=ids)


@pytest.mark.parametrize(
    ("ids", "y"),
    [
        (["c", "a", "b"], pd.Series({"a": 2, "b": 3, "c": 1})),
        (["c", "a", "b"], [1, 2, 3]),
        (["c", "a", "b"], np.array([[1], [2], [3]])),
        (["003", "001", "002"], pd.Series({1: 2, 2: 3, 3: 1})),
        (["7", "07", "007"], pd.Series({"007": 3, "7": 1, "07": 2})),
        ([0, 1, 2], pd.Series({2: 3, 0: 1, 1: 2})),
        ([2, 0, 1], pd.Series({2: 1, 0: 2, 1: 3})),
        (pd.Index([2, 0, 1], name="bag"), pd.Series([2, 3, 1]).rename_axis("bag")),
        ([(1, "b"), (1, "a"), (2, "a")], pd.Series({(2, "a"): 3, (1, "a"): 2, (1, "b"): 1})),
        (None, pd.Series({10: 1, 4: 2, 7: 3})),
    ],
)
def test_labels_follow_their_bags(ids, y):
    assert align_labels(y, bags(ids)).tolist() == [1, 2, 3]


def test_vector_labels_are_aligned_by_id():
    y = pd.DataFrame({"u": [3, 2, 1], "v": [6, 5, 4]}, index=["c", "b", "a"])
    assert align_labels(y, bags(["a", "b", "c"])).tolist() == [[1, 4], [2, 5], [3, 6]]


@pytest.mark.parametrize(
    ("ids", "y", "message"),
    [
        ([2, 0, 1], pd.Series([1, 2, 3]), "ambiguous"),
        (["2", "0", "1"], pd.Series([1, 2, 3]), "ambiguous"),
        (None, pd.Series({2: 1, 0: 2, 1: 3}), "ambiguous"),
        ([1, 2, 3], pd.Series([1, 2, 3]), "lacks '3' and has '0', which X has not"),
        (["a", "b", "c"], pd.Series([1, 2, 3], list("aab")), "repeats the ids 'a'"),
        (None, [1, 2], "3 bags but 2 labels"),
        (None, [1, np.nan, 3], "NaN or infinity for bag 1"),
        (["a", "b", "c"], pd.Series([1, np.inf, 3], list("abc")), "finite.*row b"),
        (None, None, "y is None"),
    ],
)
def test_doubtful_labels_are_refused(ids, y, message):
    with pytest.raises(ValueError, match=message):
        align_labels(y, bags(ids))


def test_labels_of_a_table_pair_by_position_unless_the_index_says_otherwise():
    table, y = pd.DataFrame({"x": [0.0, 1.0, 2.0]}), pd.Series([5.0, 6.0, 7.0])
    assert align_labels(y.set_axis([7, 8, 9]), table).tolist() == [5, 6, 7]
    assert align_labels(y[::-1], table[::-1]).tolist() == [7, 6, 5]
    assert align_labels(y[::-1], as_table(table.to_numpy())).tolist() == [7, 6, 5]
    with pytest.raises(ValueError, match="ambiguous"):
        align_labels(y[::-1], table)


def test_tables_may_have_blanks_but_not_infinities_or_bags():
    assert as_table([[1.0, np.nan]]).shape == (1, 2)
    with pytest.raises(ValueError, match="infinity"):
        as_table([[np.inf]])
    with pytest.raises(TypeError, match="X holds bags"):
        as_table(bags(None))


@pytest.mark.parametrize("box", [list, np.array, pd.Series, pd.Categorical, pd.DataFrame])
@pytest.mark.parametrize(
    ("zero", "one"),
    [(False, True), ("no", "yes"), ("N", "Y"), ("not cured", "cured"), ("cat", "dog")],
)
def test_two_words_are_yes_and_no_even_where_only_one_is_present(box, zero, one):
    y, table = box([one, zero, one]), as_table(np.zeros((3, 1)))
    levels = label_levels(y)
    assert levels == ((str(zero), str(one)),)
    assert align_labels(y, bags(None)).tolist() == align_labels(y, table).tolist() == [1, 0, 1]
    assert align_labels(box([one] * 3), bags(None), levels).tolist() == [1, 1, 1]
    assert align_labels(box([str(zero).upper()] * 3), table, levels=levels).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("y", "levels", "message"),
    [
        (pd.Series(["a", "b", "c"]), (), "a number or one of two words"),
        (["a", "b", "c"], (), "a number or one of two words"),
        (pd.Series(["yes", "no", "NA"]), (), "NaN or infinity for bag 2"),
        (["dog", "fox", "dog"], [("cat", "dog")], "is 'cat' or 'dog' but row 1 holds 'fox'"),
        (coded_labels(pd.Series(["dog", "fox", "dog"])), [("cat", "dog")], "holds 'fox'"),
    ],
)
def test_other_words_are_refused(y, levels, message):
    with pytest.raises(ValueError, match=message):
        align_labels(y, bags(None), levels)
