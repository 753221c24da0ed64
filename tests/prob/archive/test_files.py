"""A model file is written whole, predicts as its model did, and is refused if damaged."""

import errno
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import bpd_prob as bp
from bpd_prob.archive import ModelFileError, save

FORMAT_1 = Path(__file__).parent / "saved" / "format-1"


def test_a_fitted_model_predicts_identically(path, file):
    X, y = bp.datasets.make_gamma_bags(40, sizes=5, random_state=0)
    model = bp.BLR(n_landmarks=5, random_state=0).fit(X, y)
    model.save(path)
    loaded = bp.load(path)
    np.testing.assert_array_equal(loaded.predict(X, True), model.predict(X, True))
    assert str(loaded.summary()) == str(model.summary())
    assert not [name for name in file.members() if name.endswith(".skops")]
    assert json.loads(file.members()["manifest.json"])["version"] == 2


def test_the_manifest_gives_the_versions_that_were_imported(tmp_path, monkeypatch, file):
    (shadow := tmp_path / "numpy-0.1.dist-info").mkdir()
    (shadow / "METADATA").write_text("Metadata-Version: 2.1\nName: numpy\nVersion: 0.1\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path, str(tmp_path)])
    file.keep(None)
    assert json.loads(file.members()["manifest.json"])["libraries"]["numpy"] == np.__version__


def test_loading_imports_no_heavy_library():
    path = FORMAT_1.with_name("format-2") / "debiased-counts.bpd"
    old = [FORMAT_1 / f"{name}.bpd" for name in ("BDR", "BagRegressor", "DebiasedRegressor")]
    program = (
        "import sys, bpd_prob as bp; bp.load(sys.argv[1]);"
        "assert 'bpd_prob.archive.format1' not in sys.modules; list(map(bp.load, sys.argv[2:]));"
        "print(sorted({'torch', 'jax', 'skops'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path, *old]).strip() == b"[]"


@pytest.mark.parametrize(
    ("saved", "loaded"), [("cuda", "auto"), ("cuda:1", "auto"), ("cpu", "cpu")]
)
def test_a_model_from_a_gpu_predicts_without_one(saved, loaded, path):
    X, y = bp.datasets.make_gamma_bags(20, sizes=5, random_state=0)
    model = bp.BLR(n_landmarks=3, random_state=0).fit(X, y)
    expected = model.predict(X)
    model.set_params(device=saved).save(path)
    assert bp.load(path).device == loaded
    np.testing.assert_array_equal(bp.load(path).predict(X), expected)


def test_a_pickled_array_is_refused(path, file):
    file.keep(np.ones(2))
    np.save(pickled := io.BytesIO(), np.array([None]), allow_pickle=True)
    (member,) = [name for name in file.members() if name.endswith(".npy")]
    file.rewrite({member: pickled.getvalue()})
    file.edit('"members"', '"unlisted"', "manifest.json")
    with pytest.raises(ModelFileError, match="allow_pickle=False"):
        bp.load(path)


def test_truncated_and_damaged_files(path, file):
    file.keep(np.random.default_rng(0).random(1000))
    whole = path.read_bytes()
    for content in (b"", whole[:2], whole[:-30], whole[:4000] + b"\xff" + whole[4001:]):
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match="truncated or damaged"):
            bp.load(path)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The bytes of a small model with its training data, and what it predicts."""
    X, y = bp.datasets.make_gamma_bags(12, sizes=3, random_state=0)
    model = bp.BLR(n_landmarks=2, random_state=0).fit(X, y)
    model.save(path := tmp_path_factory.mktemp("whole") / "m.bpd", training_data=True)
    return path.read_bytes(), X[:2], model.predict(X[:2])


def test_a_flipped_bit_is_refused_or_changes_nothing(path, whole):
    content, X, expected = whole
    directory, rng, refused = content.index(b"PK\x01\x02"), np.random.default_rng(0), 0
    places = np.r_[directory : directory + 46, -22:0, rng.integers(len(content), size=40)]
    for place, bit in zip(np.repeat(places, 2), rng.integers(8, size=2 * len(places)), strict=True):
        flipped = bytearray(content)
        flipped[place] ^= 1 << bit
        path.write_bytes(flipped)
        try:
            model = bp.load(path)
        except ModelFileError:
            refused += 1
        else:
            np.testing.assert_array_equal(model.predict(X), expected)
            assert model.fitted_.training is not None
    assert refused > 80


def test_a_missing_member_and_a_shortened_array_are_refused(path, file, whole):
    path.write_bytes(whole[0])
    members = file.members()
    for name, raw in members.items():
        versions = [{other: each for other, each in members.items() if other != name}]
        if name.endswith(".npy") and (array := np.load(io.BytesIO(raw))).ndim and len(array):
            np.save(shorter := io.BytesIO(), array[:-1])
            versions.append(members | {name: shorter.getvalue()})
        for version in versions:
            with zipfile.ZipFile(path, "w") as archive:
                for member in version.items():
                    archive.writestr(*member)
            with pytest.raises(ModelFileError, match=r"damaged|not a bpd-prob model"):
                bp.load(path)


def test_foreign_files(path):
    np.savez(zipped := io.BytesIO(), a=np.ones(2))
    for content in (b"a,b\n1,2\n", zipped.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match=r"model\.bpd: it is not a bpd-prob model"):
            bp.load(path)


def test_a_newer_file(path, file):
    file.keep(None)
    file.edit('"version":2', '"version":3', "manifest.json")
    with pytest.raises(ModelFileError, match=r"format 3.*upgrade bpd-prob"):
        bp.load(path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
def test_a_failed_write_leaves_the_old_file_whole(failure, path, monkeypatch, file):
    def fail(*args, **kwargs):
        raise failure

    file.keep("old")
    monkeypatch.setattr(np, "save", fail)
    with pytest.raises(type(failure)):
        file.keep(np.ones(2))
    assert bp.load(path).reading_ == "old"
    assert list(path.parent.iterdir()) == [path]


def test_permissions_are_those_of_any_file_and_are_kept(path, file):
    (plain := path.with_name("plain")).touch()
    file.keep(None)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    file.keep(None)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_missing_folder_is_named(path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        save(bp.BLR(), path / "model.bpd")


def test_a_subclass_is_saved_as_its_base_unless_it_adds_state(tmp_path):
    class Small(bp.BLR):
        def __init__(self):
            super().__init__(n_landmarks=3)

    X, y = bp.datasets.make_gamma_bags(20, sizes=5, random_state=0)
    model = Small().fit(X, y)
    model.save(tmp_path / "small.bpd")
    again = bp.load(tmp_path / "small.bpd")
    assert (type(again), again.n_landmarks) == (bp.BLR, 3)
    np.testing.assert_array_equal(again.predict(X), model.predict(X))
    model.units = "kg"
    with pytest.raises(bp.ModelFileError, match="would lose units"):
        model.save(tmp_path / "small.bpd")
