"""The report's HTML. Every piece of text passes through here, and is escaped."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from typing import Any, Self, TypeAlias

import pandas as pd
from matplotlib.figure import Figure

from bpd_prob.summary import Section, section_html

_INCHES, _DPI = (5.2, 3.6), 160
# Nothing in the page can run a script or fetch anything.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclass(frozen=True)
class Picture:
    png: bytes
    caption: str

    @classmethod
    def of(cls, caption: str, draw: Callable[..., Any], *args: Any, **options: Any) -> Self:
        """One of `bp.plot`'s figures, drawn without pyplot and so without a window."""
        figure, file = Figure(_INCHES, layout="constrained"), io.BytesIO()
        draw(*args, **options, ax=figure.subplots())
        figure.savefig(file, format="png", dpi=_DPI)
        return cls(file.getvalue(), caption)


@dataclass(frozen=True)
class Titled:
    """A section under a small heading."""

    heading: str
    section: Section


@dataclass(frozen=True)
class Headline:
    """A sentence that stands out."""

    text: str


Block: TypeAlias = str | Section | Titled | Picture | Headline


def render(title: str, lead: str, alarming: bool, parts: Mapping[str, Sequence[Block]]) -> str:
    """A whole page. `lead` stands under the title, as a warning if it is `alarming`."""
    style = resources.files(__package__).joinpath("report.css").read_text("utf-8")
    links = "".join(f'<a href="#part{i}">{escape(name)}</a>' for i, name in enumerate(parts))
    sections = "\n".join(
        f'<section id="part{i}"><h2>{escape(name)}</h2>\n{"".join(map(_html, blocks))}</section>'
        for i, (name, blocks) in enumerate(parts.items())
    )
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(title)}</title>
<style>{style}</style>
</head>
<body>
<h1>{escape(title)}</h1>
<p class="{"alarm" if alarming else "lead"}">{escape(lead)}</p>
<nav>{links}</nav>
{sections}
</body>
</html>
"""


def _html(block: Block) -> str:
    if isinstance(block, str):
        return section_html([block])
    if isinstance(block, Headline):
        return f'<p class="headline">{escape(block.text)}</p>'
    if isinstance(block, Titled):
        return f"<h3>{escape(block.heading)}</h3>{_html(block.section)}"
    if isinstance(block, Picture):
        source, caption = base64.b64encode(block.png).decode(), escape(block.caption)
        return (
            f'<figure><img src="data:image/png;base64,{source}" alt="{caption}">'
            f"<figcaption>{caption}</figcaption></figure>"
        )
    if isinstance(block, pd.DataFrame) and block.index.nlevels == block.columns.nlevels == 1:
        # The index's name would otherwise take a second row of headings.
        block = block.rename_axis(index=None, columns=block.index.name)
    return f'<div class="block">{section_html(block)}</div>\n'
