"""The state that all engines of one model share: the open session, the verified backends and the cache entries."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from interact.engine.backend_selection import BackendSelection
from interact.engine.memory.cache_manager import CacheManager
from interact.models.adapters.base import Adapter, Model
from interact.models.adapters.registry import get_adapter
from interact.models.fingerprint import Fingerprint, compute_fingerprint
from interact.models.hooks import list_modules
from interact.models.loading.source import validate_source
from interact.models.precision import use_standard_numerics


class ModelState:
    """The shared state of one model. It refers to the model only during a session, so it never keeps it alive."""

    def __init__(self) -> None:
        self.cache = CacheManager(lambda: [state.cache for state in _STATE_BY_MODEL.values()])
        self._selections: list[BackendSelection] = []
        self._session: tuple[Adapter, Fingerprint] | None = None

    @contextmanager
    def open_session(self, model: Model) -> Iterator[tuple[Adapter, Fingerprint]]:
        """Put `model` in inference mode, and yield its current adapter and fingerprint.

        The model is assumed not to change during a session, so a nested one, such as a donor's, reuses both.
        """
        if self._session:
            yield self._session
            return
        training_modules = [module for module in list_modules(model) if module.training]
        try:
            for module in training_modules:
                module.training = False
            with use_standard_numerics():
                adapter = get_adapter(model)
                fingerprint = compute_fingerprint(adapter)
                validate_source(model, fingerprint)
                self._session = adapter, fingerprint
                yield self._session
        finally:
            self._session = None
            for module in training_modules:
                module.training = True

    def get_backend_selection(self, fingerprint: Fingerprint) -> BackendSelection:
        """Return the verification results for the model in the state `fingerprint`, creating them on first use."""
        for selection in self._selections:
            cached = selection.fingerprint
            if (fingerprint.has_user_hooks and cached.has_user_hooks) or fingerprint.matches(
                cached.digest, cached.probe
            ):
                return selection
        self._selections.append(BackendSelection(fingerprint))
        return self._selections[-1]


_STATE_BY_MODEL: weakref.WeakKeyDictionary[Model, ModelState] = weakref.WeakKeyDictionary()
"""The state is not an attribute of the model, so that it stays out of the model's copies, pickles and fingerprint."""


def get_model_state(model: Model) -> ModelState:
    return _STATE_BY_MODEL.setdefault(model, ModelState())
