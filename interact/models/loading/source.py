"""Detects when a model in memory has diverged from the TransformerLens model that `load_model` made of it.

The two share most weights, but not their modules, and a conversion copies some weights. After training or a change of
adapter, the TransformerLens model could otherwise be a mixture of the old state and the new.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from interact.errors import UnsupportedError
from interact.models.adapters.base import Model
from interact.models.adapters.registry import get_adapter
from interact.models.fingerprint import Fingerprint, compute_fingerprint, compute_module_digest
from interact.models.hooks import has_user_hooks


@dataclass
class _TrackedSource:
    source: Any
    reload: Callable[[], Model]
    state: tuple[str, bool]
    """The state of `source` when the two models were last known to agree."""


_TRACKED_SOURCES: weakref.WeakKeyDictionary[Model, _TrackedSource] = weakref.WeakKeyDictionary()


def track_source(model: Model, source: Any, reload: Callable[[], Model]) -> None:
    """Record that `model` was made of `source`, and that `reload` converts `source` in its current state."""
    _TRACKED_SOURCES[model] = _TrackedSource(source, reload, _compute_state(source))


def validate_source(model: Model, current: Fingerprint) -> None:
    """Raise `ValueError` if the source of `model` has changed, and loading it again would give another model."""
    tracked = _TRACKED_SOURCES.get(model)
    if tracked is None or (state := _compute_state(tracked.source)) == tracked.state:
        return
    try:
        is_current = (
            state[1] == tracked.state[1] and compute_fingerprint(get_adapter(tracked.reload())).digest == current.digest
        )
    except UnsupportedError:
        is_current = False
    if not is_current:
        raise ValueError(
            f"The {type(tracked.source).__name__} that you passed to load_model has changed: its weights, adapters, "
            "modules or hooks differ. Load it again with load_model, and make a new study. To keep an earlier state, "
            "load a copy.deepcopy of the model."
        )
    tracked.state = state


def _compute_state(source: Any) -> tuple[str, bool]:
    """Return the digest of a transformers or PEFT model, and whether it has user hooks."""
    modules = list(source.modules())
    # save_pretrained fills in these two settings.
    config = source.config.to_dict() | {"architectures": None, "dtype": None}
    return compute_module_digest(modules, config, source.device), has_user_hooks(modules)
