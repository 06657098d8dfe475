"""A self-contained HTML page of figures, tables and text."""

import base64
import itertools
import re
from collections.abc import Iterable, Mapping
from html import escape
from importlib.resources import files
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from interact.storage.spreadsheet import to_csv
from interact.validation import ensure_list, validate_arguments, validate_str

ASSETS = files("interact.plot")

type Block = go.Figure | pd.DataFrame | str | Iterable[str]


@validate_arguments
def page(title: str, sections: Mapping[str, Block | Iterable[Block]], warnings: Iterable[str] = ()) -> str:
    """Render an HTML document that works offline. All text is escaped.

    Args:
        title: The document's title.
        sections: A mapping from each heading to a block or a list of blocks. A block is a figure, a frame, a string
            for a paragraph, or a nested list of strings for a bulleted list.
        warnings: Messages to highlight under the title.

    Returns:
        The document's HTML.
    """
    if not isinstance(sections, Mapping):
        raise ValueError(f"sections must map each heading to its content, and is a {type(sections).__name__}.")
    document = Document(title)
    for heading, content in sections.items():
        document.add_heading(validate_str("Each heading in sections", heading))
        is_single_block = isinstance(content, go.Figure | pd.DataFrame | Mapping)
        for block in [content] if is_single_block else ensure_list(content):
            document.add_block(block)
    return document.render(warnings)


class Document:
    """An HTML page that is built block by block. A block that raises an exception leaves it unchanged."""

    def __init__(self, title: str) -> None:
        self._title = escape(title)
        self._heading = ""
        self._elements: list[str] = []
        self._figure_names: list[str] = []

    def add_heading(self, heading: str) -> None:
        self._heading = heading
        self._elements.append(f"<h2>{escape(heading)}</h2>")

    def add_block(self, block: Any) -> None:
        """Append a figure, a frame, a paragraph or a list of strings."""
        if isinstance(block, go.Figure):
            name = _make_file_name(self._heading, self._figure_names)
            self._elements.append(_render_figure(block, name))
            self._figure_names.append(name)
        else:
            self._elements.append(_render_block(f"sections[{self._heading!r}]", block))

    def add_notice(self, message: str) -> None:
        """Append a highlighted paragraph that explains why something is missing."""
        self._elements.append(f'<p class="notice">{escape(message)}</p>')

    def render(self, warnings: Iterable[str]) -> str:
        """Return the HTML, with `warnings` under the title."""
        style, script = (ASSETS.joinpath(name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
        head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{self._title}</title>'
        head += f"<style>{style}</style><script>{get_plotlyjs()}</script>"
        banners = [f'<p class="warning">{warning}</p>' for warning in _escape_texts("warnings", warnings)]
        body = [f"<h1>{self._title}</h1>", *banners, *self._elements, f"<script>{script}</script>"]
        return "\n".join(['<!doctype html><html lang="en"><head>', head, "</head><body>", *body, "</body></html>"])


def _make_file_name(heading: str, used_names: list[str]) -> str:
    """Return a slug of `heading` that is not in `used_names`.

    >>> _make_file_name("Where is AB made?", ["where-is-ab-made"])
    'where-is-ab-made-2'
    """
    stem = "-".join(re.findall(r"\w+", heading.lower()))[:80] or "figure"
    numbered_names = (f"{stem}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered_names) if name not in used_names)


def _render_figure(figure: go.Figure, name: str) -> str:
    """Render the element that `page.js` draws `figure` in, with download links for files called `name`.

    Plotly's JSON escapes every `<`, so no label can close the script element.
    """
    parts = [f'<script type="application/json">{figure.to_json()}</script>', '<div class="plotly-graph-div"></div>']
    links = ['<a href="#" class="picture">picture (SVG)</a>']
    if (frame := getattr(figure, "_source_frame", None)) is not None:
        data = base64.b64encode(to_csv(frame).encode()).decode()
        links.append(f'<a download="{name}.csv" href="data:text/csv;base64,{data}">numbers (CSV)</a>')
    caption = f"<figcaption>Download the {' or the '.join(links)}</figcaption>"
    return f'<figure data-name="{name}"><div class="frame">{"".join(parts)}</div>{caption}</figure>'


def _render_block(name: str, block: Any) -> str:
    if isinstance(block, pd.DataFrame):
        table = block.to_html(index=False, border=0, na_rep="–", float_format=str)
        return f'<div class="wide">{table}</div>'
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    items = "".join(f"<li>{item}</li>" for item in _escape_texts(name, block))
    return f"<ul>{items}</ul>"


def _escape_texts(name: str, texts: Any) -> list[str]:
    if isinstance(texts, Mapping | pd.DataFrame):
        raise ValueError(f"{name} must hold text or a list of texts, not a {type(texts).__name__}.")
    return [escape(validate_str(f"Each text in {name}", value)) for value in ensure_list(texts)]
