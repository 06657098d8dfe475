"""Parsing of a report's HTML page."""

import html
import re


def read_sections(directory):
    """Return the HTML under each heading of the report in `directory`."""
    body = (directory / "report.html").read_text(encoding="utf-8").rpartition("</head><body>")[2]
    _, *headings_and_contents = re.split("<h2>(.*?)</h2>", html.unescape(body))
    return dict(zip(headings_and_contents[::2], headings_and_contents[1::2], strict=True))


def count_figures(sections):
    return {heading: content.count("<figure ") for heading, content in sections.items()}
