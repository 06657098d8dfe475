"""The description of one measurement or intervention, and the cache key that is derived from it."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from interact.engine import Prompts, Readout
from interact.storage.digests import compute_digest
from interact.storage.store import Columns


@runtime_checkable
class Scorer(Protocol):
    """The prompts and the readout that interventions run on, and the conversion of their outputs to rows.

    It is a field of `Spec`, so it needs a cache key too.
    """

    @property
    def prompts(self) -> Prompts: ...

    @property
    def readout(self) -> Readout: ...

    def compute_rows(self, spec: "Spec", output: Any) -> Columns:
        """Return the rows of `spec` from the engine's `output`, which is None if the intervention did not run."""


@dataclass(frozen=True, eq=False)
class Spec:
    """The smallest unit of work that is stored, such as one edit at one layer of one replicate.

    `function(context, **arguments)` returns the rows of a measurement. If there is a `scorer`, it returns an
    `Intervention` instead, or None if no run is needed. `function` cannot be a closure, so every parameter that affects
    the rows has to be a field, and the cache key is derived from all fields that do not have `compare=False`.
    It includes the names of functions and of `arguments`, so renaming one invalidates the stored results.
    """

    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    context_digest: str = ""
    """A digest of the data, other than the model, that `function` reads from its context."""
    scorer: Scorer | None = None
    """Consecutive specs with equal scorers can share batches."""
    group: int = field(default=0, compare=False)
    """The index of the replicate or task. All specs of a group are assigned to one process."""
    labels: dict[str, Any] = field(default_factory=dict, compare=False)
    """The columns that identify the spec in results."""
    cost: float = field(default=1, compare=False)
    """The weight in the progress bar."""
    batch_id: Hashable = field(default=None, compare=False)
    """If not None, consecutive measurements with this ID are computed by one call of `function`.

    It then receives a positional list for each argument, with one element for each spec, and returns an iterable of
    rows. Parameters that the batch shares are bound with `functools.partial`.
    """

    def call_function(self, context: Any) -> Any:
        return self.function(context, **self.arguments)

    def compute_key(self) -> str | None:
        """Return a digest of all that determines the rows, except the model. Return None if they cannot be cached."""
        try:
            return derive_key(self)
        except _UncacheableError:
            return None


def derive_key(*values: Any) -> str:
    """Return a digest of `values`, by the rules for the fields of a `Spec`."""
    return compute_digest(_convert_to_key(values))


class _UncacheableError(Exception):
    pass


def _convert_to_key(value: Any) -> Any:
    """Convert `value` to data that `compute_digest` accepts. Raise `TypeError` if it could hide a parameter.

    An object may define its own key as `cache_key` or `digest`, in order to omit user-facing names or to hash large
    data once. A `cache_key` of None disables caching, as for a user's function.
    """
    if value is None or type(value) in (bool, int, float, str, np.ndarray):
        return value
    for attribute in ("cache_key", "digest"):
        if (key := getattr(value, attribute, value)) is None:
            raise _UncacheableError
        if key is not value:
            return _convert_to_key(key)
    match value:
        case Enum():
            return value.name
        case np.generic() | str() | int() | float():
            return value
        case Tensor():
            return value.numpy()
        case dict() | Mapping():
            # Keywords are sorted. Other keys keep their order, which may be that of the rows.
            if all(type(name) is str for name in value):
                return {name: _convert_to_key(item) for name, item in value.items()}
            return _convert_to_key(list(value.items()))
        case list() | tuple() | range():
            return list(map(_convert_to_key, value))
        case partial():
            return _convert_to_key([value.func, value.args, value.keywords])
    if inspect.isfunction(value) and "<" not in value.__qualname__:
        return value.__qualname__
    if is_dataclass(value) and not isinstance(value, type):
        return [_convert_to_key(getattr(value, entry.name)) for entry in fields(value) if entry.compare]
    raise TypeError(
        f"No cache key can be derived from {value!r}. Use plain data, a dataclass, a module-level function, "
        "a partial of one, or an object with cache_key."
    )
