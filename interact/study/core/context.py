"""The context that a call on a design passes to its experiment, and the specs of its measurements."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from interact.design.design import Design
from interact.design.labels.answers import Answers
from interact.engine import Scores
from interact.errors import UnsupportedError
from interact.runtime.calls import Call
from interact.runtime.spec import Spec
from interact.runtime.sweep import collect_rows
from interact.storage.digests import compute_digest
from interact.storage.store import Columns
from interact.study.core.activations import ActivationReader
from interact.study.core.locations import ActivationAddress, Location, list_locations
from interact.study.core.metrics import UserMetrics
from interact.study.core.noise import NoiseEstimator
from interact.study.core.term_resolver import TermResolver
from interact.study.core.tokens import DesignTokens
from interact.validation import validate_choice


@dataclass(frozen=True, eq=False)
class Context:
    """The state of one call on one design. Its methods resolve the user's arguments against design and model."""

    call: Call
    arguments: Mapping[str, Any]
    """The public method's arguments by name, including defaults."""
    design: Design
    tokens: DesignTokens
    terms: TermResolver
    activations: ActivationReader
    noise: NoiseEstimator
    metrics: UserMetrics
    replicates: Sequence[int]
    baseline_cache: dict[int, tuple[object, Scores]]
    """Each replicate's latest unedited scores for the current model state, with their cache key."""

    @property
    def design_id(self) -> str:
        """A short digest of the design, by which figures detect rows of different designs."""
        return compute_digest(self.design.build_metadata())[:8]

    @property
    def answers(self) -> Answers:
        if self.design.answers is None:
            raise UnsupportedError("This needs right answers, and the design has none. Pass answer= to Design.")
        return self.design.answers

    def get_cell_mask(self, coincident: bool | None) -> Bool[Tensor, "*cells"]:
        return torch.from_numpy(self.design.get_keep_mask(coincident))

    def resolve_score(self, name: str | None, extra_choices: Sequence[str] = ()) -> str:
        """Return the default score, or validate `name`: a differentiable score, a metric or one of `extra_choices`."""
        has_foil = self.design.foils is not None
        if name is None:
            return "logit_diff" if has_foil else "log_prob"
        return validate_choice(
            "score", name, ["logit_diff", "log_prob", *["prob_diff"] * has_foil, *extra_choices, *self.metrics.names]
        )

    def resolve_locations(
        self, layers: Any, at: Any, components: Any = None, together: bool = False, replicate: int | None = None
    ) -> list[Location]:
        """Return the locations in `replicate`, or by default in all of the call's replicates."""
        replicates = self.replicates if replicate is None else [replicate]
        return list_locations(self.call.adapter, self.tokens, replicates, layers, at, components, together)

    def filter_nonzero_locations(self, candidates: list[Location], term: str) -> list[Location]:
        """Return the `candidates` at which all factors of the single `term` have appeared."""
        if nonzero := [
            location for location in candidates if not self.terms.is_zero_at(term, location.address.token.seen_axes)
        ]:
            return nonzero
        raise UnsupportedError(
            f"The term {term} is zero at {candidates[0].address.token.name}, before its factors have all appeared."
        )

    def map_to_replicate(
        self, address: ActivationAddress, replicate: int, name: str | None = None
    ) -> ActivationAddress:
        """Return the same component's address in `replicate`, at the position `name` or else that of `address`."""
        return ActivationAddress(
            replicate, address.component, self.tokens.get_position(replicate, name or address.token.name)
        )

    def register_reads(self, read_locations: Iterable[Location]) -> None:
        self.activations.register_reads(address for location in read_locations for address in location.addresses)

    def build_spec(
        self,
        function: Callable[..., Any],
        location: Location,
        labels: Mapping[str, Any] | None = None,
        batch_id: Hashable = None,
        **arguments: Any,
    ) -> Spec:
        """Return the spec of `function(context, location, **arguments)`. `labels` extend those of `location`."""
        return Spec(
            function,
            {"location": location, **arguments},
            self.tokens.get_digest(location.replicate),
            group=location.replicate,
            labels={**location.labels, **(labels or {})},
            batch_id=batch_id,
        )

    def finalize_table(self, name: str, frame: pd.DataFrame) -> pd.DataFrame:
        """Store `frame` under a name that distinguishes it from the default sweep over layers at the last token."""
        has_components, has_positions = (self.arguments.get(argument) is not None for argument in ("components", "at"))
        suffix = "_of_components" * has_components + "_at" * has_positions
        return self.call.finalize_table(name + (suffix or "_together" * self.arguments.get("together", False)), frame)


def run_measurements(context: Context, name: str, specs: list[Spec]) -> list[tuple[dict[str, Any], Columns]]:
    """Return the labels and the rows of each of `specs`, which are from `Context.build_spec`."""
    context.register_reads(spec.arguments["location"] for spec in specs)
    results = collect_rows(context.call, name, specs, context)
    return [(spec.labels, rows) for spec, rows in zip(specs, results, strict=True)]
