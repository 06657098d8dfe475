"""The state of a public experiment call: its engine session, its result cache and its provenance metadata."""

import copy
import functools
from annotationlib import Format, get_annotations
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Concatenate, Protocol, runtime_checkable

import pandas as pd

from interact.engine import Engine, Prompts
from interact.models.adapters.base import Adapter, Model
from interact.progress import Progress, ProgressBar
from interact.runtime.cache import ResultCache
from interact.runtime.spec import Spec
from interact.storage.digests import compute_digest
from interact.storage.store import Store
from interact.validation import get_signature, validate_arguments

RECORDED_LIBRARIES = ["interact-lens", "torch", "transformer-lens", "transformers"]
NODES_PER_PROMPT = 4.0
"""The approximate number of tokens that a prompt adds to the prefix tree."""


@dataclass(frozen=True)
class Call:
    """The engine, adapter and result cache of one experiment call."""

    runner: "Runner"
    adapter: Adapter
    cache: ResultCache
    prompt_groups: Sequence[Sequence[Prompts]]
    """The prompt sets of each `Spec.group`."""
    latest_results: dict[Callable[..., Any], tuple[Any, Any]] = field(default_factory=dict)
    """Each function's latest arguments and result, for `reuse_latest`."""

    @property
    def engine(self) -> Engine:
        return self.runner.engine

    @property
    def progress(self) -> Progress:
        return self.runner.progress

    @property
    def capture_cost(self) -> float:
        """The `Spec.cost` of a capture. The unit is one pass of all of a group's last tokens through one layer."""
        return NODES_PER_PROMPT * self.adapter.n_layers

    def reuse_latest[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(*args)`, which runs only if its previous use in this call had other `args`.

        Consecutive specs use it to share a result that is too large to keep for all of them.
        """
        if function not in self.latest_results or self.latest_results[function][0] != args:
            self.latest_results[function] = args, function(*args)
        return self.latest_results[function][1]

    @contextmanager
    def show_sweep_progress(self, name: str, specs: list[Spec]) -> Iterator[tuple[ProgressBar, Iterator[list[Spec]]]]:
        """Show a bar for `specs`, and yield it with an iterator over their groups.

        Groups whose captures are still cached come first, before other captures evict them.
        """
        if specs:
            self.runner.log_size([prompts for group in self.prompt_groups for prompts in group])
        specs_by_group = defaultdict(list)
        for spec in specs:
            specs_by_group[spec.group].append(spec)
        start_costs = {group: self._get_start_cost(group) for group in specs_by_group}

        def iterate_groups() -> Iterator[list[Spec]]:
            for group in sorted(specs_by_group, key=start_costs.__getitem__):
                bar.expect_capture(self.capture_cost, start_costs[group])
                yield specs_by_group[group]

        with self.progress.show_bar(name, sum(start_costs.values()) + sum(spec.cost for spec in specs)) as bar:
            yield bar, iterate_groups()

    def finalize_table(self, name: str, frame: pd.DataFrame, should_store: bool = True) -> pd.DataFrame:
        """Add the column `model` to `frame` and, if `should_store`, store it as the table `name`.

        That column prevents concatenated frames from being averaged across models.
        """
        frame = frame.assign(model=self.adapter.name).reset_index(drop=True)
        if should_store:
            self.cache.publish_table(name, frame)
        return frame

    def _get_start_cost(self, group: int) -> float:
        """Count half a capture if only the residuals of `group` are cached, since it may not need the KV cache."""
        cached_count = max(sum(self.engine.get_cache_status(prompts)) for prompts in self.prompt_groups[group])
        return self.capture_cost * (1 - cached_count / 2)


class Runner:
    """The state that all calls of one study share: the engine, the store and the progress display."""

    def __init__(
        self, model: Model, store: Any, memory_gb: float | None, batch_size: int | None, progress: bool
    ) -> None:
        self.model = model
        self.store = store if store is None or isinstance(store, Store) else Store(store)
        self.progress = Progress(progress)
        self.engine = Engine(model, memory_gb, batch_size, self.progress.advance_capture)
        self._has_logged_size = False

    def with_store(self, store: Store) -> "Runner":
        """Return a copy that shares the engine, and uses `store` unless this runner already has a store."""
        runner = copy.copy(self)
        runner.store = self.store or store
        return runner

    @contextmanager
    def open_call(
        self,
        settings: Mapping[str, Any],
        arguments: Mapping[str, Any],
        prompts: Sequence[Sequence[Prompts]],
        **cache_options: Any,
    ) -> Iterator[Call]:
        """Open an engine session, and yield its `Call`.

        The study's `settings` and the call's `arguments` are recorded as metadata. `prompts` has the prompt sets of
        each group. `cache_options` are passed to `ResultCache`.
        """
        with self.engine.open_session() as adapter:
            fingerprint = self.engine.fingerprint
            metadata = {
                "study": compute_digest(fingerprint.digest, settings),
                "model": adapter.name,
                "processed": adapter.is_processed,
                "revision": getattr(self.model, "revision", None),
                "class": type(self.model).__name__,
                "dtype": str(adapter.dtype).removeprefix("torch."),
                "weights": fingerprint.digest,
                **settings,
                "arguments": {name: repr(value) for name, value in arguments.items()},
                "versions": _get_library_versions(),
            }
            call = Call(self, adapter, ResultCache(fingerprint, metadata, self.store, **cache_options), prompts)
            try:
                yield call
            finally:
                call.latest_results.clear()  # they may refer to the call, and the cycle would keep its tensors alive

    @contextmanager
    def show_capture_progress(self, prompts: Prompts) -> Iterator[None]:
        """Show a progress bar for a capture of `prompts` outside any sweep."""
        is_cached, _ = self.engine.get_cache_status(prompts)
        with self.progress.show_bar("capture", 0 if is_cached else 1) as bar:
            bar.expect_capture(1, 1)
            yield

    def log_size(self, prompt_sets: Sequence[Prompts]) -> None:
        if not self._has_logged_size:
            self._has_logged_size = True
            needed_bytes, _ = self.engine.estimate_memory(prompt_sets)
            prompt_count = sum(map(len, prompt_sets))
            max_length = max(prompts.max_length for prompts in prompt_sets)
            self.progress.log_once(
                f"{prompt_count:,} prompts of up to {max_length} tokens, "
                f"in about {needed_bytes / 1e9:.2g} GB beyond the weights."
            )


@runtime_checkable
class CallOwner(Protocol):
    """An object with methods under `@experiment`."""

    def _open_call(self, arguments: Mapping[str, Any]) -> AbstractContextManager[Any]: ...


def experiment[Owner: CallOwner, **Parameters, Result](
    method: Callable[Concatenate[Owner, Any, Parameters], Result],
) -> Callable[Concatenate[Owner, Parameters], Result]:
    """Make a public method of `method`, whose parameter after `self` receives what `self._open_call` yields.

    That parameter is removed from the signature, and the other arguments are validated.
    """
    signature = get_signature(method)
    self_parameter, context_parameter, *parameters = signature.parameters.values()
    signature = signature.replace(parameters=[self_parameter, *parameters])

    @functools.wraps(method)
    def run_in_call(self: Owner, *args: Any, **kwargs: Any) -> Result:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        with self._open_call({name: value for name, value in bound.arguments.items() if name != "self"}) as context:
            return method(self, context, *args, **kwargs)

    def annotate(annotation_format: int) -> dict[str, Any]:
        annotations = get_annotations(method, format=Format(annotation_format))
        return {name: annotation for name, annotation in annotations.items() if name != context_parameter.name}

    setattr(run_in_call, "__signature__", signature)  # noqa: B010
    setattr(run_in_call, "__annotate__", annotate)  # noqa: B010
    return validate_arguments(run_in_call)


@functools.cache
def _get_library_versions() -> dict[str, str]:
    return {library: version(library) for library in RECORDED_LIBRARIES}
