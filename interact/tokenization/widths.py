"""Validation that each slot takes the same tokens in every prompt, so that value is not confounded with position."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from interact.design.design import Design
from interact.design.templates.template import Slot, split_template
from interact.errors import UnsupportedError
from interact.tokenization.spans import locate_slots, render_prompt
from interact.tokenization.tokenizer import Tokenizer

MAX_LISTED_WIDTHS = 4
MAX_LINE_LENGTH = 80


def validate_widths(design: Design, replicate: int, tokenizer: Tokenizer, lengths: Int[np.ndarray, " cell"]) -> None:
    """Raise `ValueError` if the prompts differ in their token counts, `lengths`, or in where any slot ends."""
    if not np.ptp(lengths) and _are_slots_aligned(design, replicate, tokenizer, lengths):
        return
    lines = itertools.islice(_describe_widths(design, replicate, tokenizer), MAX_LISTED_WIDTHS)
    raise ValueError(
        "The values take different numbers of tokens, which confounds value with position:\n"
        + "".join(f"  {textwrap.shorten(line, MAX_LINE_LENGTH, placeholder=' ...')}\n" for line in lines)
        + "Choose values of one width, or accept them with mixed_widths=True or --mixed-widths."
    )


def _are_slots_aligned(design: Design, replicate: int, tokenizer: Tokenizer, lengths: Int[np.ndarray, " cell"]) -> bool:
    """Detect widths that cancel in the total, on one cell for each value and each pair of adjacent values."""
    groups = _group_slots(design, replicate)
    if len(groups) < 2:
        return True
    cells: set[int] = set()
    for group in groups:
        columns = (map(str, design.columns.get_column(slot, replicate)) for slot in group)
        cells.update(dict(zip(zip(*columns, strict=True), range(design.size), strict=True)).values())
    try:
        slots = locate_slots(design, replicate, tokenizer, lengths, sorted(cells))
    except UnsupportedError:  # Without character offsets no slot has a position, and only the totals are known.
        return True
    return not np.ptp(slots.last_indices, axis=1).any()


def _group_slots(design: Design, replicate: int) -> list[tuple[str, ...]]:
    """Return each slot alone, and each two with no whitespace between them, which may share a token."""
    groups: list[tuple[str, ...]] = [(slot,) for slot in design.list_slots(replicate)]
    for template in (design.templates[replicate], design.reply_template):
        previous_slot = None
        for segment in split_template(template):
            if isinstance(segment, Slot):
                groups += [(previous_slot, segment.name)] if previous_slot else []
                previous_slot = segment.name
            elif any(map(str.isspace, segment)):
                previous_slot = None
    return groups


def _describe_widths(design: Design, replicate: int, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield a line for each width of each slot whose width varies, as measured in the first prompt."""
    first_row = design.columns.get_row(0, replicate)
    segments = (*split_template(design.templates[replicate]), *split_template(design.reply_template))
    for slot in design.list_slots(replicate):
        values = {str(value): value for value in design.columns.get_column(slot, replicate)}
        texts = (render_prompt(design, replicate, first_row | {slot: value}, tokenizer) for value in values.values())
        lengths = np.array(list(map(len, tokenizer.encode(texts))))
        if not np.ptp(lengths):
            continue
        anchor_tokens, shortest_tokens = tokenizer.encode(["a", f"a {list(values)[lengths.argmin()]}"])
        appearance_count = sum(isinstance(segment, Slot) and segment.name == slot for segment in segments)
        widths = len(shortest_tokens) - len(anchor_tokens) + (lengths - lengths.min()) // appearance_count
        values_by_width = defaultdict(list)
        for width, value in zip(widths.tolist(), values, strict=True):
            values_by_width[width].append(value)
        for width in sorted(values_by_width):
            yield f"{slot}, {width} {'token' if width == 1 else 'tokens'}: {', '.join(values_by_width[width])}"
