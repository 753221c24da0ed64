from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import bpd_prob as bp
from bpd_prob.reporting.evaluation import Evaluation

MARKUP = '<script>"&</script>$\\x_$'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + " "


@pytest.fixture(scope="module")
def bags():
    X, y = bp.datasets.make_gamma_bags(80, sizes=np.tile([5, 50], 40), n_features=1, random_state=0)
    return bp.BLR(n_landmarks=5, random_state=0).fit(X[:40], y[:40]), X, y


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    y = pd.Series(rng.poisson(3.0, 160), name=f"y{MARKUP}")
    X = pd.DataFrame({f"x{MARKUP}": rng.normal(y), "kind": rng.choice(["a", MARKUP], 160)})
    return bp.BayesianPD(inference="map").fit(X[:80], y[:80]), X, y


def test_a_report_has_every_part_needs_nothing_else_and_escapes_users_text(table, tmp_path):
    model, X, y = table
    page = Page(bp.report(model, X[80:], y[80:], tmp_path / "r.html", title=MARKUP))
    parts = "Data", "Calibration", "does this help me?", "held fixed", "Diagnostics", "versions"
    for text in (*parts, f"x{MARKUP}", f"y{MARKUP}", f"bpd-prob {bp.__version__}"):
        assert text in page.text
    assert "Not measured" not in page.text
    for target in ("train", "balanced"):
        error = bp.metrics.balanced_mae(y[80:], model.predict_dist(X[80:], target).mean())
        assert f"{error:.4g} ± " in page.text
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    links = [found[key] for _, found in page.tags for key in ("src", "href") if key in found]
    assert all(link.startswith(("#", "data:image/png")) for link in links)
    assert f"The effect of x{MARKUP}." in [found.get("alt") for _, found in page.tags]


@pytest.mark.parametrize("data", ["bags", "table"])
def test_training_examples_are_recognised_in_any_order_and_company(data, request):
    model, X, y = request.getfixturevalue(data)
    n, rng = len(y) // 2, np.random.default_rng(0)

    def account(at):
        inputs = X[at] if data == "bags" else X.iloc[at, ::-1].reset_index(drop=True)
        found = Evaluation.of(model, model.examples(inputs, y.to_numpy()[at]), None)
        return found.in_sample, found.account.split(" given")[0]

    noun = "bags" if data == "bags" else "rows"
    assert account(rng.permutation(n)) == (True, f"All {n} {noun}")
    assert account(rng.permutation(n)[:10]) == (True, f"All 10 {noun}")
    assert account(rng.permutation(2 * n)) == (True, f"{n} of the {2 * n} {noun}")
    in_sample, text = account(np.arange(n, 2 * n))
    assert not in_sample
    assert "None of them" in text


def test_training_examples_are_cross_validated(bags):
    model, X, y = bags
    found = Evaluation.of(model, model.examples(X[:40], y[:40]), 2)
    expected = bp.analysis.cross_predict(model, X[:40], y[:40], cv=2)
    assert not found.in_sample
    assert expected.split in found.account
    np.testing.assert_array_equal(found.held.point(), expected.point())


def test_a_model_that_cannot_be_refitted_is_reported_with_a_warning(tmp_path):
    X, y = (part.to_numpy() for part in bp.datasets.make_imbalanced_linear(80, random_state=0))
    model = bp.DebiasedRegressor(Ridge().fit(X, y), cv="prefit", inference="map", random_state=0)
    page = Page(bp.report(model.fit(X, y), X, y, tmp_path / "r.html"))
    assert ("p", {"class": "alarm"}) in page.tags
    assert "could not be cross-validated" in page.text
    assert "Calibration (on training data)" in page.text


def test_a_debiasing_model_of_vector_labels_is_reported_in_full(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 2))
    y = pd.DataFrame(rng.normal(X), columns=["a", "b"])
    model = bp.DebiasedRegressor(Ridge(), random_state=0).fit(X[:80], y[:80])
    text = Page(bp.report(model, X[80:], y[80:], tmp_path / "r.html")).text
    assert "Without debiasing, the model has" in text
    assert "The balanced target changes" in text
    assert "Not measured" not in text


@pytest.mark.parametrize("kind", [bp.BLR, bp.BagRegressor])
def test_vector_labels_get_a_figure_each(kind, tmp_path):
    X, y = bp.datasets.make_vote_shares(45, sizes=10, random_state=0)
    y = y.iloc[:, :2] if kind is bp.BLR else y
    model = kind(n_landmarks=5, inference="map", random_state=0).fit(X[:30], y[:30])
    page = Page(bp.report(model, X[30:], y[30:], tmp_path / "r.html"))
    for name in y:
        assert f"against the true {name}" in page.text
    assert page.text.count("The sources of the predictive variance of") == 2
    assert "Debiasing" not in page.text


def test_the_verdict_is_in_plain_words_and_each_input_is_read_once(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    y, sizes = rng.normal(size=700), np.tile([1, 30], 350)
    X = bp.Bags.from_rows(rng.normal(np.repeat(y, sizes))[:, None], sizes)
    model = bp.BLR(n_landmarks=8, target="balanced", random_state=0).fit(X[:100], y[:100])
    kind, sizes = type(model.fitted_), []
    rows = kind.rows
    monkeypatch.setattr(kind, "rows", lambda *given: sizes.append(len(given[1])) or rows(*given))
    text = Page(bp.report(model, X[100:], y[100:], tmp_path / "r.html")).text
    assert sizes == [600, 500]
    in_short = text[text.rindex("In short") : text.index("Fitted on")]
    assert "mean label, and its intervals are too narrow for some bags." in in_short
    assert "% less error than" in in_short
    assert "size is 1, and the intervals are too wide where the bag size is 30." in in_short
    assert "PIT" not in in_short


def test_a_model_saved_without_training_data_recognises_only_the_whole_set(table, tmp_path):
    model, X, y = table
    model.save(tmp_path / "model.bpd")
    model = bp.load(tmp_path / "model.bpd")
    assert Evaluation.of(model, model.examples(X[:80][::-1], y[:80][::-1]), None).in_sample
    text = Page(bp.report(model, X[80:], y[80:], tmp_path / "r.html")).text
    assert "a partial overlap cannot be ruled out" in text
    assert "The balanced target changes" in text


def test_the_aggregate_model_shows_what_its_totals_can_tell(tmp_path):
    X, y = bp.datasets.make_vote_shares(50, sizes=30, random_state=0)
    model = bp.AggregateRegressor(random_state=0).fit(X, y["left"])
    text = Page(bp.report(model, X, y["left"], tmp_path / "r.html", cv=2)).text
    learned = text[text.rindex("What the model learned") : text.rindex("What was held fixed")]
    assert "What the totals can tell" in learned
    assert "The effect of sex." in learned
    assert "Not measured" not in text


def test_a_failure_leaves_the_old_report(bags, tmp_path):
    model, X, y = bags
    path = tmp_path / "r.html"
    path.write_text("old")
    with pytest.raises(ValueError, match="label"):
        bp.report(model, X, y.to_numpy()[:5], path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
