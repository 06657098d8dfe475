"""Writes the report's sections so that a block that fails is replaced by its cause."""

from collections.abc import Callable
from functools import partial
from typing import Any

from interact.plot.html import Document
from interact.report.failures import Failure, FailureLog


class SectionWriter:
    """Appends blocks under one heading. Each method isolates the function that it calls."""

    def __init__(self, document: Document, log: FailureLog, heading: str) -> None:
        self.log = log
        self._document = document
        self._heading = heading
        document.add_heading(heading)

    def evaluate[Result](self, subject: str, function: Callable[[], Result]) -> Result | None:
        """Return `function()`. If it raises, append a notice that begins with `subject` and return None."""
        result = self.log.call_isolated(self._heading, subject, function)
        if isinstance(result, Failure):
            self._document.add_notice(result.message)
            return None
        return result

    def add_block(self, block: Any) -> None:
        """Append a paragraph, a list of texts or a frame."""
        self.evaluate("A paragraph", partial(self._document.add_block, block))

    def add_text(self, describe: Callable[..., Any], *args: Any) -> None:
        """Append the block that `describe(*args)` returns."""
        self.evaluate("A paragraph", lambda: self._document.add_block(describe(*args)))

    def add_figure(self, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Append the figure that `draw(*args, **kwargs)` returns."""
        self.evaluate("A figure", lambda: self._document.add_block(draw(*args, **kwargs)))
