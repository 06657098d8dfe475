"""The package's own exception types."""


class UnsupportedError(ValueError):
    """The request is valid, but this model or design does not support it. The message names the cause."""


class ReportError(RuntimeError):
    """The report was written, but a part of it failed unexpectedly. Each failure's traceback is an exception note."""


class PlainPathWarning(UserWarning):
    """The model runs whole forward passes under hooks. The results are correct, but far slower to compute."""
