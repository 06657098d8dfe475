"""Colour scales for the values of one variable, such as the answers or the labels that a sweep steers to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from plotly import colors

from interact.plot.style import CATEGORICAL_COLOURS, escape_text

MAX_LEGEND_ENTRIES = 12
"""Above this count, ordered values get a colour bar, and unordered values are named only on hover."""
COLOUR_STEP_COUNT = 64
"""The number of steps to which a continuous scale is quantised."""
CYCLIC_PALETTES = [colors.cyclical.Phase, colors.cyclical.IceFire]
SEQUENTIAL_PALETTES = [colors.sequential.Viridis, colors.sequential.Plasma]
CATEGORICAL_PALETTES = [
    CATEGORICAL_COLOURS + colors.qualitative.Dark24,
    colors.qualitative.Prism + colors.qualitative.Light24,
]
"""Each type of scale has two palettes, so that two variables in one figure can have different colours."""


@dataclass(frozen=True)
class ColourScale:
    """A mapping from the values of one variable to colours."""

    title: str
    labels: dict[float, str]
    """The label of each value, by its coordinate on the scale."""
    palette: list[str]
    limits: tuple[float, float] | None
    """The coordinates of the two ends of `palette`, or None for unordered values."""

    @classmethod
    def from_cycle(cls, title: str, labels: dict[float, str], period: int, palette_index: int = 0) -> "ColourScale":
        return cls(title, labels, CYCLIC_PALETTES[palette_index % 2], (0, period))

    @classmethod
    def from_numbers(cls, title: str, numbers: pd.Series, palette_index: int = 0) -> "ColourScale":
        """Create a scale whose labels are `numbers` as written. They may be numeric text."""
        distinct_numbers = numbers.drop_duplicates()
        labels = dict(sorted(zip(map(float, pd.to_numeric(distinct_numbers)), map(str, distinct_numbers), strict=True)))
        return cls(title, labels, SEQUENTIAL_PALETTES[palette_index % 2], (min(labels), max(labels)))

    @classmethod
    def from_names(cls, title: str, labels: dict[float, str], palette_index: int = 0) -> "ColourScale":
        return cls(title, labels, CATEGORICAL_PALETTES[palette_index % 2], None)

    @property
    def fits_legend(self) -> bool:
        """Whether each value has an entry in the legend."""
        return len(self.labels) <= MAX_LEGEND_ENTRIES

    def get_colour(self, coordinate: float) -> str:
        if self.limits is None:
            return self.palette[int(coordinate) % len(self.palette)]
        step = round(COLOUR_STEP_COUNT * np.interp(coordinate, self.limits, [0, 1]))
        return colors.sample_colorscale(self.palette, [step / COLOUR_STEP_COUNT])[0]

    def make_marker(self) -> dict[str, Any]:
        """Return the marker for an empty trace that displays the colour bar."""
        assert self.limits is not None
        low, high = self.limits
        ticks: Sequence[float] = list(self.labels)[:: 1 + len(self.labels) // 8]
        colourbar = make_colourbar(self.title) | {
            "tickvals": ticks,
            "ticktext": [escape_text(self.labels[tick]) for tick in ticks],
        }
        return {"color": [low], "cmin": low, "cmax": high, "colorscale": self.palette, "colorbar": colourbar}


def make_colourbar(title: str) -> dict[str, Any]:
    """Return colour bar settings with `title` along the side, where it does not overlap the ticks."""
    return {"title": {"text": title, "side": "right"}, "thickness": 14, "y": 1, "yanchor": "top"}
