"""The replicates of a design: template variants, or values for the slots that nothing else fills."""

from collections.abc import Collection, Mapping
from typing import Any

from interact.design.templates.template import find_candidate_names
from interact.design.values import FrozenList, Value, convert_value
from interact.validation import ensure_list, validate_str

TEMPLATE = "template"


def parse_replicates(replicates: Any, template: str, reserved_names: Collection[str]) -> tuple[FrozenList, FrozenList]:
    """Return the template of each replicate, and the slot values of each.

    No replicate may set one of `reserved_names`, which are the names of the factors and of a table's columns.
    """
    if replicates is None:
        replicates = {}
    definitions = [replicates] if isinstance(replicates, Mapping) else ensure_list(replicates, "replicates")
    if not definitions:
        raise ValueError("The list of replicates is empty. Give at least one, or leave it out.")
    parsed = [
        _parse_replicate(index, replicate, template, reserved_names) for index, replicate in enumerate(definitions)
    ]
    return FrozenList(variant for variant, _ in parsed), FrozenList(values for _, values in parsed)


def _parse_replicate(
    index: int, replicate: Any, template: str, reserved_names: Collection[str]
) -> tuple[str, Mapping[str, Value]]:
    if isinstance(replicate, str):
        return replicate, frozendict()
    if not isinstance(replicate, Mapping):
        raise ValueError(
            f"Replicate {index} is {replicate!r}. A replicate is a whole template, or gives the values of the slots "
            'that are not factors, as in replicates=[{"name": "John"}, {"name": "Mary"}].'
        )
    values = dict(replicate)
    if TEMPLATE not in find_candidate_names(template):
        template = validate_str(f"The template of replicate {index}", values.pop(TEMPLATE, template))
    for name in values:
        if name in reserved_names:
            raise ValueError(f"Replicate {index} sets {name}, which is a factor or a column. Remove it there.")
    return template, frozendict({name: convert_value(values[name], f"{name} in replicate {index}") for name in values})
