"""Imports take most of a small command's time, so each command's are pinned here."""

import json
import subprocess
import sys
from pathlib import Path

SAVED = Path(__file__).parents[1] / "archive" / "saved" / "format-2"
COMMANDS = """
import json, sys
from bpd_prob.cli import main
for arguments in json.loads(sys.argv[1]):
    try:
        main(arguments)
    except SystemExit as exit:
        assert not exit.code
"""
# Whatever these import in turn is their own affair, and differs between their versions.
NEEDED = """
import numpy, pandas, pyarrow.compute, pyarrow.csv, pyarrow.parquet, threadpoolctl, typer
import scipy.linalg, scipy.sparse, scipy.special
from pathlib import Path
app = typer.Typer()
@app.command()
def command(path: Path = Path(), count: int = 1): ...
app(["--count", "2"], standalone_mode=False)
"""


def imported(script, *arguments):
    """The libraries outside Python's own, and the public subpackages of SciPy and of this one."""
    command = [sys.executable, "-c", script + "import sys; print(*sys.modules)", *arguments]
    names = subprocess.check_output(command, encoding="utf-8").splitlines()[-1].split()
    paths = (name.split(".") for name in names)
    kept = (path[: 2 if path[0] in ("scipy", "bpd_prob") else 1] for path in paths)
    return {
        ".".join(path)
        for path in kept
        if path[0] not in sys.stdlib_module_names and not path[-1].startswith("_")
    }


def imported_by(*commands):
    return imported(COMMANDS, json.dumps(commands, default=str))


def test_predicting_imports_only_what_it_uses(bpd, pupils, houses, bag_model, table_fit, tmp_path):
    default = tmp_path / "default.bpd"
    assert bpd("fit", pupils, "--bag school --label score -o", default).code == 0
    pairs = [(table_fit[0], houses), (default, pupils), (bag_model, pupils)]
    pairs += [(SAVED / "pd-bmc.bpd", SAVED / "table.csv")]
    pairs += [
        (SAVED / f"{name}.bpd", SAVED / "bags.csv") for name in ("shrinkage-vector", "aggregate")
    ]
    found = imported_by(*(["predict", *pair] for pair in pairs)) - imported(NEEDED)
    ours = "archive cli data embedding estimators io metrics reweighting summary"
    assert found <= {"bpd_inference", "bpd_models", "bpd_prob"} | {
        f"bpd_prob.{name}" for name in ours.split()
    }


def test_the_default_fit_of_a_table_imports_neither_torch_nor_jax(houses, tmp_path):
    found = imported_by(["fit", houses, "--label", "price", "-o", tmp_path / "model.bpd"])
    assert {"sklearn", "bpd_prob.estimators"} <= found
    assert not found & {"torch", "jax", "skops", "xarray", "arviz_stats", "bpd_prob.analysis"}
