"""Interventions that remove or keep terms (section 4), and user-defined edits."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from interact.anova import Terms
from interact.models.precision import require_finite
from interact.runtime.spec import Spec
from interact.study.core.context import Context
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.targets import Targets
from interact.study.interventions.changes import Changes, compute_changes
from interact.study.interventions.edit_specs import build_edit_spec
from interact.validation import validate_str


def build_term_specs(
    context: Context, equation: Callable[..., Tensor], terms: list[str], locations: list[Location], targets: Targets
) -> list[Spec]:
    """Return a spec for each location and term. `equation(terms, term)` returns the edited activations."""
    return [
        build_edit_spec(context, compute_term_changes, location, {"term": term}, targets, equation=equation, term=term)
        for location, term in itertools.product(locations, terms)
    ]


def compute_term_changes(context: Context, location: Location, equation: Callable[..., Tensor], term: str) -> Changes:
    return compute_changes(context, location, lambda _, terms: equation(terms, term))


@dataclass(frozen=True)
class _UserEdit:
    name: str
    function: Callable[..., Any]
    cache_key = None  # a change in the function cannot be detected


def build_user_specs(context: Context, function: Any, locations: list[Location], targets: Targets) -> list[Spec]:
    """Return an uncached spec for each location and edit. `function` is a callable, or a mapping from names to them."""
    functions = function if isinstance(function, Mapping) else {getattr(function, "__name__", "edit"): function}
    if not functions or not all(map(callable, functions.values())):
        raise ValueError(f"The edit must be a function, or several in a dict by name, not {function!r}.")
    edits = [_UserEdit(validate_str("An edit's name", name), function) for name, function in functions.items()]
    return [
        build_edit_spec(context, _compute_user_changes, location, {"edit": edit.name}, targets, edit=edit)
        for location, edit in itertools.product(locations, edits)
    ]


def _compute_user_changes(context: Context, location: Location, edit: _UserEdit) -> Changes:
    def apply_edit(address: ActivationAddress, terms: Terms) -> Tensor:
        # The function may work in place.
        copied_terms = context.activations.decompose(terms.activations, address.token.seen_axes).clone()
        return _validate_edit(edit.name, edit.function(copied_terms.activations, copied_terms), terms.activations)

    return compute_changes(context, location, apply_edit)


def _validate_edit(name: str, edited: Any, activations: Tensor) -> Tensor:
    """Validate the result of the edit `name`, and return it with the dtype and device of `activations`.

    A single vector for all cells is accepted, and so is a size of 1 along any factor's axis.
    """
    expected_shape = tuple(activations.shape)
    actual_shape = tuple(edited.shape) if isinstance(edited, Tensor) else edited
    has_valid_shape = (
        isinstance(edited, Tensor)
        and len(actual_shape) in (1, len(expected_shape))
        and actual_shape[-1] == expected_shape[-1]
    )
    if not has_valid_shape or any(
        size not in (1, full_size) for size, full_size in zip(actual_shape[:-1], expected_shape, strict=False)
    ):
        raise ValueError(
            f"The edit {name} returned {actual_shape}. It must return the new activations, of shape {expected_shape}."
        )
    edited = edited.to(activations)
    require_finite(edited, f"The activations that the edit {name} returned")
    return edited
