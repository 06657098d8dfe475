"""Slots that are computed from the other values."""

import graphlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from interact.design.labels.functions import Formula, TemplateFormula, bind_formula, build_formula
from interact.validation import validate_str


class ComputedSlots:
    """The formulas of the computed slots. Each is a function or a template of the values, and may use other slots."""

    def __init__(
        self, definitions: Any, factors: Sequence[str], columns: Collection[str], replicates: Sequence[Collection[str]]
    ) -> None:
        """Bind `definitions`, the `slots` argument of `Design`, to the factors, table columns and replicates."""
        self.replicate_names = list(dict.fromkeys(name for replicate in replicates for name in replicate))
        other_names = [*columns, *self.replicate_names]
        if not isinstance(definitions, Mapping):
            raise ValueError(
                f'slots must map each name to a function, as in {{"S": lambda A: A}}, not be {definitions!r}.'
            )
        self._factors = factors
        self._other_names = [*other_names, *(validate_str("A slot's name", name) for name in definitions)]
        formulas = {}
        for name, function in definitions.items():
            if name in factors or name in other_names:
                raise ValueError(f"The slot {name} already has a value, from a factor, a column or a replicate.")
            if not callable(function) and not isinstance(function, str | TemplateFormula):
                raise ValueError(f"The slot {name} must be a template or a function of the values, not {function!r}.")
            source = TemplateFormula(function) if isinstance(function, str) else function
            formulas[name] = self.build_formula(bind_formula(source, {*factors, *self._other_names}))
        try:
            order = graphlib.TopologicalSorter({name: formulas[name].names for name in formulas}).static_order()
            self.formulas = {name: formulas[name] for name in order if name in formulas}
            """In topological order: each slot follows its inputs."""
        except graphlib.CycleError as error:
            raise ValueError(f"A slot is computed from itself: {' → '.join(error.args[1])}.") from None

    def build_formula(self, function: Any) -> Formula:
        return build_formula(function, self._factors, self._other_names)

    def collect_inputs(self, names: Iterable[str]) -> set[str]:
        """Return `names` and, transitively, the inputs of the computed slots among them."""
        names = set(names)
        return names.union(*(self.collect_inputs(self.formulas[name].names) for name in names & self.formulas.keys()))

    def evaluate_formula(self, formula: Formula, values: Mapping[str, Any]) -> Any:
        """Evaluate `formula` on one cell's `values`, computing only the slots that it depends on."""
        formulas = self.formulas
        return formula.compute(
            *(
                self.evaluate_formula(formulas[name], values) if name in formulas else values[name]
                for name in formula.names
            )
        )
