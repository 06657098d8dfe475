"""Colours, dash patterns and labels that all figures share."""

import html
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from plotly import colors

from interact import notation

TERM_COLOURS = notation.COLOURS | {"mean": "#777777"}
# Paul Tol's palette, which is safe for colour-blind readers.
CATEGORICAL_COLOURS = [
    "#332288",
    "#DDAA33",
    "#117733",
    "#CC6677",
    "#44AA99",
    "#AA4499",
    "#999933",
    "#882255",
    "#88CCEE",
]
FOREGROUND_COLOUR = "#222222"
GREY = "#888888"
DASH_PATTERNS = ["solid", "dash", "dashdot", "longdash", "dot", "longdashdot"]
COLUMN_LABELS = {
    "top1": "top-1 accuracy",
    "top3": "top-3 accuracy",
    "log_prob": "log-probability of the answer",
    "logit_diff": "logit difference",
    "prob_diff": "probability difference",
    "choice": "accuracy among the answers",
    "recovered": "share of the effect recovered",
    "held_out_energy_fraction": "held-out energy fraction",
    "top10": "top-10 accuracy",
    "rank": "the answer's rank",
    "share": "share of the term",
    "median_delta_m3": "median Δm₃",
    "normalized_delta_m3": "normalised median Δm₃",
    notation.OFFSET: notation.OFFSET_LABEL,
    "delta": "δ",
    "alpha": "α",
    "k": "components, k",
}

# Excludes the colours that resemble those of the terms A and B, which appear in the same figures.
PREFERRED_COLOURS = ["#332288", "#CC6677", "#117733", "#AA4499", "#44AA99", "#999933", "#882255"]
PALETTE = [*PREFERRED_COLOURS, *colors.qualitative.Dark24[:7]]
_assigned_colours: dict[str, str] = {}


def get_colour(name: str) -> str:
    """Return the fixed colour of the term `name`. Assign any other name a palette colour on first use."""
    return TERM_COLOURS.get(name) or _assigned_colours.setdefault(name, PALETTE[len(_assigned_colours) % len(PALETTE)])


@contextmanager
def isolate_colours() -> Iterator[None]:
    """Assign colours from the start of the palette within the block, whatever the process has drawn before."""
    outer_colours = _assigned_colours.copy()
    _assigned_colours.clear()
    try:
        yield
    finally:
        _assigned_colours.clear()
        _assigned_colours.update(outer_colours)


def apply_opacity(colour: str, opacity: float) -> str:
    """Convert a hex or `rgb()` string `colour` to an `rgba()` string with `opacity`."""
    red, green, blue = colors.hex_to_rgb(colour) if colour.startswith("#") else colors.unlabel_rgb(colour)
    return f"rgba({red:.0f},{green:.0f},{blue:.0f},{opacity})"


def make_bar_marker(colours: str | list[str]) -> dict[str, Any]:
    """Return a bar marker with an outline, which keeps a bar of length zero visible."""
    return {"color": colours, "line": {"color": colours, "width": 2}}


def escape_text(value: Any) -> str:
    """Convert `value` to a string and escape it, since plotly interprets HTML tags, TeX and templates in labels."""
    return html.escape(str(value), quote=False).replace("$", "&#36;").replace("%{", "&#37;{").replace("\n", "⏎")


def get_label(column: str) -> str:
    """Return the escaped display name of `column`."""
    return COLUMN_LABELS.get(column) or escape_text(column).replace("_", " ")


def shorten_model_names(models: Sequence[Any]) -> list[str]:
    """Return the shortest path suffix of each of `models` that distinguishes it from the others.

    >>> shorten_model_names(["a/gpt2", "runs/b/gpt2", "a/llama"])
    ['a/gpt2', 'b/gpt2', 'llama']
    >>> shorten_model_names(["a/gpt2@refs/pr/1", "a/gpt2@main"])
    ['gpt2@refs/pr/1', 'gpt2@main']
    """
    paths = []
    for model in models:
        path, separator, revision = str(model).partition("@")
        *directories, name = path.rstrip("/").split("/")
        paths.append([*directories, name + separator + revision])
    names = []
    for model, parts in zip(models, paths, strict=True):
        suffixes = [parts[-length:] for length in range(1, len(parts) + 1)]
        unique_suffixes = [
            suffix for suffix in suffixes if sum(other[-len(suffix) :] == suffix for other in paths) == 1
        ]
        names.append("/".join(unique_suffixes[0]) if unique_suffixes else str(model))
    return names
