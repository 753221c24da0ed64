"""The registry of saved classes: validating, renaming and upgrading their records."""

import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import bpd_prob as bp
from bpd_prob.archive import ModelFileError, records, registry
from bpd_prob.archive.format1.migration import migrate

FORMAT_1 = Path(__file__).parent / "saved" / "format-1"


@dataclass
class Mode:
    max_iterations: int


@dataclass
class Search:
    steps: int
    tolerance: float


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"draws",10',
            '"samples",10',
            "lacks the field 'draws' and has the unknown field 'samples'",
        ),
        ('"draws",10,', "", "lacks the field 'draws'"),
        ('"draws",10', '"draws",10,"thin",2', "has the unknown field 'thin'"),
        ('"label_scale"', '"scale"', "'blr/1' lacks the field 'label_scale'"),
        ('"reading_"', '"readings_"', "has the unknown field 'readings_'"),
        ('"nuts/1"', '"nuts/9"', "'nuts/9', which this version does not know: upgrade"),
        ('"nuts/1"', '"this:s"', "does not know"),
    ],
)
def test_records_are_validated(old, new, message, path, file):
    file.keep(bp.NUTS(draws=10))
    file.edit(old, new)
    with pytest.raises(ModelFileError, match=message):
        bp.load(path)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"covariate_scale"', '"gain"', "lacks the field 'covariate_scale'"),
        ('"label_scale"', '"scale"', "lacks the field 'label_scale'"),
        ('"bpd_models.basis", "Basis"', '"this", "s"', "this.s, which is not a model class"),
    ],
)
def test_format_1_records_are_validated(old, new, message, path, file):
    shutil.copy(FORMAT_1 / "BLR.bpd", path)
    file.edit(old, new, "manifest.json")
    with pytest.raises(ModelFileError, match=message):
        bp.load(path)
    assert "this" not in sys.modules


def test_a_class_is_renamed_and_moved_by_one_line(path, monkeypatch, file):
    file.keep(bp.MAP(max_iterations=7))
    monkeypatch.setitem(registry.CLASSES, "map/1", f"{__name__}:Mode")
    assert bp.load(path).reading_ == Mode(7)


def test_upgrade_steps_bring_both_formats_up_to_date(path, monkeypatch, file):
    file.keep(bp.MAP(max_iterations=7))
    monkeypatch.delitem(registry.CLASSES, "map/1")
    monkeypatch.setitem(registry.CLASSES, "map/3", f"{__name__}:Search")
    monkeypatch.setitem(registry.UPGRADES, "map/1", lambda old: {"steps": old["max_iterations"]})
    monkeypatch.setitem(registry.UPGRADES, "map/2", lambda old: old | {"tolerance": 0.5})
    assert bp.load(path).reading_ == Search(7, 0.5)
    assert migrate("bpd_inference.map.MAP", {"max_iterations": 3}) == Search(3, 0.5)


def test_every_tag_names_a_class_of_its_own():
    for tag in registry.CLASSES:
        assert re.fullmatch(r"[a-z0-9-]+/\d+", tag)
        assert records.tag_of(records.class_of(tag)) == tag


def test_a_class_without_a_tag_is_refused_when_saving(monkeypatch, file):
    monkeypatch.delitem(registry.CLASSES, "map/1")
    with pytest.raises(ModelFileError, match="MAP, which has no tag"):
        file.keep(bp.MAP())
