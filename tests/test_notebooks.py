"""The notebooks run at a small size, and their stored outputs are fit to read on a code host."""

import ast
import io
import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
import torch

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == kind]


def run(source, name, namespace):
    """Execute a cell as a kernel would, rendering its last expression and its figures."""
    tree = ast.parse(source)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec"), namespace)
    if last is not None:
        value = eval(compile(ast.Expression(last), name, "eval"), namespace)
        getattr(value, "_repr_html_", value.__repr__)()
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), format="raw", dpi=30)
    plt.close("all")


@pytest.fixture
def small_session(tmp_path, monkeypatch):
    """One process serves all the notebooks, to import torch and JAX once: undo what each sets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BPD_SMALL_NOTEBOOKS", "1")
    plt.switch_backend("agg")
    with plt.rc_context(), pd.option_context("display.precision", 6), torch.random.fork_rng([]):
        yield
    plt.close("all")


@each_notebook
@pytest.mark.usefixtures("small_session")
# The small size cuts chains short.
@pytest.mark.filterwarnings("ignore::bpd_inference.ConvergenceWarning")
def test_runs_at_a_small_size(path):
    namespace = {"__name__": "__main__"}
    for number, cell in enumerate(cells(path, "code"), 1):
        run(cell.source, f"{path.name}, cell {number}", namespace)
    assert namespace["SMALL"]


@each_notebook
def test_is_stored_with_the_outputs_of_one_clean_run(path):
    code = cells(path, "code")
    outputs = [output for cell in code for output in cell.outputs]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert not any(each.output_type == "error" or each.get("name") == "stderr" for each in outputs)
    assert any("image/png" in each.get("data", {}) for each in outputs)
    assert "text/markdown" in code[-1].outputs[0].data
    assert not re.search(r"site-packages|/(home|Users|tmp)/\w+/| at 0x|iopub", path.read_text())


@each_notebook
def test_is_listed_and_its_links_resolve(path):
    assert f"]({path.name})" in (FOLDER / "README.md").read_text()
    text = "\n".join(cell.source for kind in ("markdown", "code") for cell in cells(path, kind))
    targets = re.findall(r"\]\(([\w./-]+\.(?:md|ipynb))\)", text)
    assert [target for target in targets if not (FOLDER / target).exists()] == []


def test_all_seven_stay_small():
    assert len(NOTEBOOKS) == 7
    assert sum(path.stat().st_size for path in NOTEBOOKS) < 2_000_000
