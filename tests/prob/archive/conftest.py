import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

import bpd_prob as bp
from bpd_prob.archive import save


@dataclass
class ModelFile:
    """Saves any value as a part of a model, and alters the file that results."""

    path: Path

    def keep(self, value):
        model = bp.BLR()
        model.reading_ = value
        save(model, self.path)

    def round_trip(self, value):
        self.keep(value)
        return bp.load(self.path).reading_

    def members(self):
        with zipfile.ZipFile(self.path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def rewrite(self, changed):
        content = self.members() | changed
        with zipfile.ZipFile(self.path, "w") as archive:
            for name, raw in content.items():
                archive.writestr(name, raw)

    def edit(self, old, new, member="model/nodes.json"):
        text = self.members()[member].decode()
        assert old in text
        self.rewrite({member: text.replace(old, new)})

    def claim_version(self, library, version):
        manifest = json.loads(self.members()["manifest.json"])
        manifest["libraries"][library] = version
        self.rewrite({"manifest.json": json.dumps(manifest)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bpd"


@pytest.fixture
def file(path):
    return ModelFile(path)
