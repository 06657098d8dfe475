"""Progress bars and status messages. Of a launcher's processes, only the first shows any."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from interact.storage.workers import get_worker_info

BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} done, {remaining} left"

logger = logging.getLogger("interact")


class Progress:
    """The progress bars and messages of one study."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._logged_messages: set[str] = set()
        self._bars: list[ProgressBar] = []

    def log_once(self, message: str, always: bool = False) -> None:
        """Log `message` once, at level INFO. With `always`, log it as a WARNING, even if progress is disabled."""
        if (self._is_enabled or always) and message not in self._logged_messages and get_worker_info().is_first:
            self._logged_messages.add(message)
            _log_message(logging.WARNING if always else logging.INFO, message)

    @contextmanager
    def show_bar(self, name: str, total: float) -> Iterator["ProgressBar"]:
        is_hidden = not (self._is_enabled and total > 0 and get_worker_info().is_first)
        with tqdm(
            desc=name, total=total, bar_format=BAR_FORMAT, smoothing=0, miniters=0, leave=None, disable=is_hidden
        ) as display:
            bar = ProgressBar(display)
            self._bars.append(bar)
            try:
                yield bar
            finally:
                self._bars.remove(bar)

    def advance_capture(self, fraction: float) -> None:
        """Advance the innermost bar, if there is one, by `fraction` of a capture."""
        if self._bars:
            self._bars[-1].advance_capture(fraction)


class ProgressBar:
    """A bar whose total includes the expected captures. Any other capture increases the total."""

    def __init__(self, display: tqdm) -> None:
        self._display = display
        self._capture_cost = 0.0
        self._reserved_cost = 0.0

    def expect_capture(self, cost: float, reserved_cost: float) -> None:
        """Set the `cost` of a full capture, of which the total already includes `reserved_cost`."""
        self._capture_cost = cost
        self._reserved_cost = reserved_cost

    def advance_capture(self, fraction: float) -> None:
        cost = fraction * self._capture_cost
        self._display.total += max(0, cost - self._reserved_cost)
        self._reserved_cost = max(0, self._reserved_cost - cost)
        self._update_display(cost)

    def advance(self, cost: float) -> None:
        """Advance by the `cost` of a finished unit, plus the cost that is still reserved for its capture."""
        self._update_display(cost + self._reserved_cost)
        self._reserved_cost = 0

    def _update_display(self, cost: float) -> None:
        self._display.update(min(cost, self._display.total - self._display.n))


def _log_message(level: int, message: str) -> None:
    """Log `message` between redraws of the progress bars, and print it on stderr if logging would hide it."""
    with tqdm.external_write_mode(file=sys.stderr):
        logger.log(level, message)
        if _is_hidden_by_default(level):
            print(message, file=sys.stderr)


def _is_hidden_by_default(level: int) -> bool:
    """Return whether a record of `level` misses the console only because the user has not configured logging."""
    root = logging.getLogger()
    is_level_configured = logger.level != logging.NOTSET or root.level != logging.WARNING
    if is_level_configured and not logger.isEnabledFor(level):
        return False
    if not logger.hasHandlers():
        return level < logging.WARNING  # Python's last-resort handler prints the others.
    if is_level_configured or logger.handlers:
        return False
    # A root handler alone is no sign of configuration: pytest adds some, as does any call of `logging.warning`.
    has_console_handler = any(getattr(handler, "stream", None) in (sys.stderr, sys.stdout) for handler in root.handlers)
    return level < logging.WARNING or not has_console_handler
