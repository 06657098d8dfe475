"""The token range of each slot in each prompt, computed from character offsets."""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from interact.design.design import Design
from interact.design.templates.template import Slot, find_slot_spans, render_template, split_template
from interact.errors import UnsupportedError
from interact.tokenization.tokenizer import Span, Tokenizer

USER_TEXT_MARKER = "\ue000"
"""A private-use character, which locates the user's text in a rendered chat template."""
Appearance = tuple[str, int]
"""A slot's name, and the 1-based index of its appearance."""


@dataclass(frozen=True)
class SlotTokens:
    """The token range of each appearance of a slot in one replicate, in the order of the text."""

    appearances: list[Appearance]
    first_indices: Int[np.ndarray, "appearance cell"]
    last_indices: Int[np.ndarray, "appearance cell"]
    """Inclusive token indices. An empty value's last token is the one before it."""
    fused_tokens: dict[int, str]
    """Maps the index of each appearance that shares a token with adjacent text to the text of such a token."""


def render_prompt(design: Design, replicate: int, values: Mapping[str, Any], tokenizer: Tokenizer) -> str:
    """Render the model's input for the slot values `values`, in the chat template if the design uses it."""
    text = render_template(design.templates[replicate], values)
    return tokenizer.render_chat(text) + render_template(design.reply_template, values) if design.chat else text


def locate_slots(
    design: Design,
    replicate: int,
    tokenizer: Tokenizer,
    lengths: Int[np.ndarray, " cell"],
    cells: Sequence[int] | None = None,
) -> SlotTokens:
    """Locate the slots in `cells`, by default all.

    `lengths` are the token counts of the prompts that run, whose trailing space may have moved to the answer.
    """
    rows = design.iterate_slot_values(replicate)
    if cells is not None:
        rows = (design.columns.get_row(cell, replicate) for cell in cells)
        lengths = lengths[cells]
    appearances = _list_appearances(design.templates[replicate], design.reply_template)
    first_indices = np.empty((len(appearances), len(lengths)), dtype=np.int32)
    last_indices = np.empty_like(first_indices)
    fused_tokens: dict[int, str] = {}
    rendered_prompts = [_render_with_spans(design, replicate, values, tokenizer) for values in rows]
    all_token_spans = tokenizer.compute_spans(text for text, _ in rendered_prompts)
    for cell, ((text, slot_spans), token_spans) in enumerate(zip(rendered_prompts, all_token_spans, strict=True)):
        starts, ends = zip(*token_spans, strict=True)
        for appearance, (start, end) in enumerate(slot_spans):
            first_indices[appearance, cell] = first_index = bisect.bisect_right(ends, start)
            last_indices[appearance, cell] = last_index = bisect.bisect_left(starts, end) - 1
            if start < end and first_index <= last_index:
                leading_text = text[starts[first_index] : start].strip()
                trailing_text = text[end : ends[last_index]].strip()
                if leading_text or trailing_text:
                    fused_span = token_spans[last_index if trailing_text else first_index]
                    fused_tokens.setdefault(appearance, text[slice(*fused_span)])
    return SlotTokens(appearances, first_indices, np.minimum(last_indices, lengths - 1), fused_tokens)


def _list_appearances(*templates: str) -> list[Appearance]:
    appearance_counts: Counter[str] = Counter()
    appearances = []
    for slot in (piece.name for template in templates for piece in split_template(template) if isinstance(piece, Slot)):
        appearance_counts[slot] += 1
        appearances.append((slot, appearance_counts[slot]))
    return appearances


def _render_with_spans(
    design: Design, replicate: int, values: Mapping[str, Any], tokenizer: Tokenizer
) -> tuple[str, list[Span]]:
    """Return the model's input text, and the character span of each appearance of a slot in it."""
    template = design.templates[replicate]
    text = render_template(template, values)
    if not design.chat:
        return text, find_slot_spans(template, values)
    chat_text = tokenizer.render_chat(text)
    user_start = tokenizer.render_chat(USER_TEXT_MARKER).find(USER_TEXT_MARKER)
    # Some chat templates trim the user's text.
    user_text = text if chat_text.startswith(text, user_start) else text.strip()
    if user_start < 0 or not chat_text.startswith(user_text, user_start):
        raise UnsupportedError(
            "This model's chat template rewrites the user's text, so the slots cannot be found in it."
        )
    user_spans = (
        np.clip(np.array(find_slot_spans(template, values)) - text.index(user_text), 0, len(user_text)) + user_start
    )
    reply_spans = [
        (len(chat_text) + start, len(chat_text) + end) for start, end in find_slot_spans(design.reply_template, values)
    ]
    return chat_text + render_template(design.reply_template, values), [*map(tuple, user_spans.tolist()), *reply_spans]
