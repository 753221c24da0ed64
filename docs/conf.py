"""Sphinx settings for `make docs`. The source folder is the repository's root, so that the links
between the pages are the same on the site as in a repository browser."""

import re

from sphinx.application import Sphinx

import bpd_prob

project = "bpd-prob"
release = bpd_prob.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "docs/*.md",
    "docs/*.rst",
    "notebooks/*.md",
    "notebooks/*.ipynb",
]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3
nb_execution_mode = "off"
nb_render_markdown_format = "myst"

default_role = "literal"
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    # scikit-learn adds these to every estimator, with links into its own manual.
    "exclude-members": "set_fit_request, set_predict_request, set_score_request",
}
autodoc_typehints = "none"
napoleon_custom_sections = [("Columns", "params_style")]
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

SIDEBAR = {
    "Start": "docs/choosing docs/data docs/cli notebooks/README",
    "Bags": "docs/bag-regressor docs/bags docs/aggregates",
    "Imbalanced labels": "docs/debiased docs/imbalance docs/priors docs/shift docs/losses "
    "docs/faces",
    "Harder data": "docs/censored docs/dependent",
    "Checking a model": "docs/metrics docs/inference docs/own-model docs/analysis docs/reports",
    "Evidence": "docs/accuracy docs/calibration docs/performance",
    "Reference": "docs/api docs/reference docs/model-files docs/mathematics docs/architecture "
    "CHANGELOG",
}


def toctree(pages: str, option: str) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", option, *pages.split(), "```", ""])


def add_sidebar(app: Sphinx, page: str, source: list[str]) -> None:
    """Add the tables of contents here, since a repository browser would show them as code."""
    if page == root_doc:
        source[0] += "".join(toctree(each, f":caption: {name}") for name, each in SIDEBAR.items())
    elif page == "notebooks/README":
        source[0] += toctree("*", ":glob:")


def split_parameters(
    app: Sphinx, kind: str, name: str, documented: object, options: object, lines: list[str]
) -> None:
    """Docstrings write `name : meaning`, where NumPy's style expects a type after the colon."""
    lines[:] = re.sub(r"(?m)^(\w+(?:, \w+)*) : ", r"\1\n    ", "\n".join(lines)).split("\n")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_sidebar)
    app.connect("autodoc-process-docstring", split_parameters, priority=400)  # Before Napoleon.
