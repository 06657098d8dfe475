"""Validation of the date that a chat template prints."""

import datetime
from typing import Any


def validate_chat_date(chat_date: Any, is_chat: bool) -> datetime.date | None:
    """Convert a date or its ISO text to a date. None stands for the tokenizer's fixed default.

    >>> validate_chat_date("2025-03-01", is_chat=True)
    datetime.date(2025, 3, 1)
    """
    if chat_date is None:
        return None
    if not is_chat:
        raise ValueError(
            "chat_date is the date in the chat template, which is not in use. Set chat, or omit chat_date."
        )
    try:
        return datetime.datetime.fromisoformat(str(chat_date)).date()
    except ValueError:
        raise ValueError(f'chat_date must be a date such as "2025-03-01", not {chat_date!r:.80}.') from None
