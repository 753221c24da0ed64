"""Execute the notebooks, each in a fresh kernel, and store their outputs in place.

    python notebooks/build.py [NOTEBOOK ...]

A notebook that fails or warns is left as it was.
"""

import argparse
import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
# Versions, timings and widget state are left out, so that a diff shows only what was computed.
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def build(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    client.execute(env=os.environ | {"BPD_SMALL_NOTEBOOKS": "0"})
    for cell in notebook.cells:
        cell.metadata = {}
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                raise SystemExit(f"{path.name}, cell {cell.execution_count} warned:\n{output.text}")
    notebook.metadata = METADATA
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    for path in parser.parse_args().notebooks:
        print(path.name, flush=True)
        build(path)


if __name__ == "__main__":
    main()
