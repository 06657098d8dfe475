"""Rendering of a tokenizer's chat template with a fixed date instead of the clock's."""

import datetime
import functools
from typing import Any

DEFAULT_CHAT_DATE = datetime.date(2024, 7, 26)
"""Llama 3.1's template has the same default."""

# Templates read the clock through the global `strftime_now`. transformers converts a function among the template's
# variables to text, so a macro shadows the global instead.
_CLOCK_MACRO = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for directive, value in date_fields.items() %}{% set result.text = result.text.replace(directive, value) %}"
    "{% endfor %}{{ result.text }}{% endmacro %}\n"
)


def render_user_turn(tokenizer: Any, text: str, date: datetime.date) -> str:
    """Return `text` as one user turn, up to where the assistant's answer begins."""
    template = tokenizer.get_chat_template()
    variables: dict[str, Any] = {"date_string": date.strftime("%d %b %Y")}  # Llama 3 templates read this first.
    if "strftime_now" in template:
        template = _CLOCK_MACRO + template
        variables["date_fields"] = _format_date_fields(date)
    turn = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(
        turn, chat_template=template, add_generation_prompt=True, tokenize=False, **variables
    )


@functools.cache
def _format_date_fields(date: datetime.date) -> dict[str, str]:
    """Return the text of each `strftime` directive, at midnight of `date`."""
    fields = {f"%{letter}": date.strftime(f"%{letter}") for letter in "aAbBcdDeFhHIjmMpRSTuUwWxXyYzZ"}
    return fields | {f"%-{letter}": str(int(fields[f"%{letter}"])) for letter in "dHIjmM"}
