"""Binding of a user's function or template to the named values of a cell."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from interact.design.templates.template import bind_names, find_candidate_names, list_slot_names, render_template
from interact.validation import get_signature


@dataclass(frozen=True)
class Formula:
    """A function, `compute`, whose positional arguments are a cell's values of `names`."""

    names: Sequence[str]
    compute: Callable[..., Any]


def build_lookup_formula(name: str) -> Formula:
    """Return the formula that gives a cell's value of `name` unchanged."""
    return Formula([name], lambda value: value)


class TemplateFormula:
    """A template or a list of templates, or a mapping from each value of the factor `selector` to such an entry.

    Which braces are slots depends on the design's names, so `bind` turns it into a `Formula` once they are known.
    """

    def __init__(self, entry: Any, selector: str | None = None) -> None:
        self._entries: Mapping[str | None, Any] = {None: entry} if selector is None else entry
        self._selector = selector
        self.candidate_names = _collect_names(self._entries, find_candidate_names)

    def bind(self, known_names: Collection[str]) -> Formula:
        entries = {
            key: _map_templates(entry, lambda template: bind_names(template, known_names))
            for key, entry in self._entries.items()
        }
        selector = self._selector
        names = list(
            dict.fromkeys([*([] if selector is None else [selector]), *_collect_names(entries, list_slot_names)])
        )

        def compute(*values: Any) -> Any:
            named_values = dict(zip(names, values, strict=True))
            entry = entries[None if selector is None else named_values[selector]]
            return _map_templates(entry, lambda template: render_template(template, named_values))

        return Formula(names, compute)


def bind_formula(argument: Any, known_names: Collection[str]) -> Any:
    """Bind `argument` if it is a `TemplateFormula`, and otherwise return it unchanged."""
    return argument.bind(known_names) if isinstance(argument, TemplateFormula) else argument


def _map_templates(entry: Any, function: Callable[[str], Any]) -> Any:
    if isinstance(entry, list):
        return [_map_templates(item, function) for item in entry]
    return function(entry) if isinstance(entry, str) else entry


def _collect_names(entries: Mapping[str | None, Any], find_names: Callable[[str], list[str]]) -> list[str]:
    names: list[str] = []
    _map_templates(list(entries.values()), lambda template: names.extend(find_names(template)))
    return list(dict.fromkeys(names))


def _bind_keywords(names: Sequence[str], function: Callable[..., Any]) -> Formula:
    return Formula(names, lambda *values: function(**dict(zip(names, values, strict=True))))


def build_formula(
    function: Formula | Callable[..., Any], factors: Sequence[str], other_names: Collection[str]
) -> Formula:
    """Bind the parameters of `function` to the values of the same names, or if none matches to `factors` in order.

    `other_names` are the names of the slots, the table's columns and the replicates' values.
    """
    if isinstance(function, Formula):
        if unknown_names := [name for name in function.names if name not in factors and name not in other_names]:
            raise ValueError(
                f"The slot {{{unknown_names[0]}}} has no value. The names are {', '.join([*factors, *other_names])}."
            )
        return function
    signature = get_signature(function)
    parameters = signature.parameters.values()
    keyword_names = [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    input_names = [name for name in keyword_names if name in factors or name in other_names]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        input_names = list(dict.fromkeys([*factors, *input_names]))
    hint = f"Write it as lambda {', '.join([*factors, *other_names])}: ..., with any of those."
    try:
        if input_names:
            signature.bind(**dict.fromkeys(input_names))
            return _bind_keywords(input_names, function)
        signature.bind(*factors)
    except TypeError:
        raise ValueError(
            f"A function of the values takes {signature}, which does not match their names. {hint}"
        ) from None
    folded_names = [name.casefold() for name in (*factors, *other_names)]
    for name, factor in zip(signature.parameters, factors, strict=False):
        if name.casefold() in folded_names and name.casefold() != factor.casefold():
            raise ValueError(
                f"A function of the values takes {signature}, so {name} would get {factor}'s value. {hint}"
            )
    return Formula(factors, function)
