"""Failure isolation: an exception in one experiment, sentence or figure does not abort the report."""

import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from interact.errors import ReportError, UnsupportedError
from interact.validation import shorten_message


@dataclass(frozen=True)
class Failure:
    """A part of the report that raised an exception."""

    part: str
    """The name of its table, or the heading of its section."""
    message: str
    """The text that replaces it in the page."""
    traceback: str | None
    """None for an `UnsupportedError`, which is not a bug."""


class FailureLog:
    """The distinct failures of one report, in order. Only text is kept, since an exception would retain tensors."""

    def __init__(self, failures: Iterable[Failure] = ()) -> None:
        self.failures = list(failures)

    def call_isolated[Result](self, part: str, subject: str, function: Callable[[], Result]) -> Result | Failure:
        """Return `function()`, or record and return its failure, whose message begins with `subject`.

        An `OSError` propagates: if the store cannot be written, neither can the page.
        """
        try:
            return function()
        except OSError:
            raise
        except UnsupportedError as error:
            failure = Failure(part, f"{subject} is not available. {error}", None)
        except Exception as error:
            cause = shorten_message(f"{type(error).__name__}: {error}")
            message = f"{subject} failed. Unless the error names a remedy, this is a bug in interact. {cause}"
            failure = Failure(part, message, traceback.format_exc())
        if not any((earlier.part, earlier.message) == (part, failure.message) for earlier in self.failures):
            self.failures.append(failure)
        return failure


def select_bugs(failures: Iterable[Failure]) -> list[Failure]:
    return [failure for failure in failures if failure.traceback is not None]


def raise_for_bugs(failures: Iterable[Failure]) -> None:
    """Raise `ReportError` with the traceback of every failure that is not an `UnsupportedError`, if there is one."""
    if bugs := select_bugs(failures):
        parts = ", ".join(dict.fromkeys(bug.part for bug in bugs))
        error = ReportError(shorten_message(f"The report was written, but these parts failed: {parts}."))
        for bug in bugs:
            error.add_note(f"\n{bug.message}\n{bug.traceback}".rstrip())
        raise error
