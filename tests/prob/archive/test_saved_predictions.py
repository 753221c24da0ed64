"""A model file predicts as its estimator does, without making one."""

import json
import runpy
from pathlib import Path

import pandas as pd
import pytest

import bpd_prob as bp
from bpd_prob import archive

pytestmark = pytest.mark.filterwarnings("ignore::bpd_prob.DataNotice")

SAVED = Path(__file__).parent / "saved"
read = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "make_saved_models.py"))["read"]


@pytest.mark.parametrize(
    "name",
    [
        *(
            "format-2/aggregate",
            "format-2/bag-survey",
            "format-2/shrinkage-vector",
            "format-2/cli-table",
        ),
        *("format-2/pd-bmc", "format-1-options/bag-survey", "format-1-options/blr-survey"),
        "format-1-options/debiased-default",
    ],
)
def test_it_equals_the_estimator(name):
    path = SAVED / f"{name}.bpd"
    saved, model = archive.read(path), bp.load(path)
    X, _ = read(
        path.parent, json.loads(path.with_name("answers.json").read_text())[path.stem]["data"]
    )
    assert (saved.name, saved.takes_bags) == (type(model).__name__, isinstance(X, bp.Bags))
    found, expected = saved.predict_dist(X[:4], None, "cpu"), model.predict_dist(X[:4])
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame())


def test_arguments_that_were_set_after_the_fit_count(tmp_path):
    X, y = bp.datasets.make_gamma_bags(40, sizes=5, random_state=0)
    model = bp.BLR(n_landmarks=5, random_state=0).fit(X, y)
    model.set_params(target="balanced", bounds=(3.9, 8.1)).save(tmp_path / "model.bpd")
    found = archive.read(tmp_path / "model.bpd").predict_dist(X, None, "cpu").to_frame()
    pd.testing.assert_frame_equal(found, model.predict_dist(X).to_frame())
    assert found["lower"].min() > 3.9


def test_an_unfitted_estimator_says_so(tmp_path):
    archive.save(bp.BLR(), tmp_path / "model.bpd")
    with pytest.raises(bp.ModelFileError, match="BLR was saved before it had been fitted"):
        archive.read(tmp_path / "model.bpd").predict_dist(bp.Bags([[[0.0]]]), None, "cpu")
