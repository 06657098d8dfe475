"""User-defined metrics."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.design.design import Design
from interact.design.validation import RESERVED_NAMES
from interact.engine import Metrics
from interact.models.precision import require_finite
from interact.study.core.scores import BUILT_IN_COLUMNS
from interact.validation import get_signature, validate_str


class UserMetrics:
    """The functions in `Study(metrics=...)`. Each takes a batch of last-token logits, then those prompts' values.

    A parameter with a value's name receives that value as an array. Any other receives a frame of all values.
    """

    def __init__(self, functions: Any, design: Design, value_cells: Int[np.ndarray, " cell"] | None = None) -> None:
        """Validate `functions`. With `value_cells`, each prompt gets the values of that cell instead of its own."""
        if functions is None:
            functions = {}
        if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
            raise ValueError(f"metrics must map each name to a function of the logits, not be {functions!r}.")
        self._design = design
        self._value_cells = slice(None) if value_cells is None else value_cells
        self._functions = dict(functions)
        self.names = [validate_str("A metric's name", name) for name in functions]
        for name in self.names:
            if name in (*RESERVED_NAMES, *BUILT_IN_COLUMNS, *design.names) or name.startswith(("baseline_", "median_")):
                raise ValueError(f"Results have a column called {name!r}. Give that metric another name.")
        value_names = list(design.collect_values(0)) if functions else []
        self._parameters = {
            name: _select_parameters(name, function, value_names) for name, function in functions.items()
        }

    def select_metrics(self, names: Collection[str]) -> "UserMetrics":
        return UserMetrics({name: self._functions[name] for name in self.names if name in names}, self._design)

    def remap_values(self, value_cells: Int[np.ndarray, " cell"]) -> "UserMetrics":
        return UserMetrics(self._functions, self._design, value_cells)

    def bind_replicate(self, replicate: int) -> Metrics | None:
        """Return all metrics as one function for `replicate`."""
        if not self.names:
            return None
        value_frame = pd.DataFrame(self._design.collect_values(replicate))
        return partial(self._compute_metrics, value_frame.iloc[self._value_cells])

    def _compute_metrics(
        self, value_frame: pd.DataFrame, logits: Float[Tensor, "row vocab"], prompt_indices: Int[np.ndarray, " row"]
    ) -> Float[Tensor, "row metric"]:
        columns = []
        for name, function in self._functions.items():
            # Pass copies, since the function may modify its arguments in place.
            values = value_frame.iloc[prompt_indices].reset_index(drop=True)
            arguments = {
                parameter: np.array(values[parameter]) if parameter in values else values
                for parameter in self._parameters[name]
            }
            columns.append(_validate_scores(name, function(logits.clone(), **arguments), logits))
        return torch.stack(columns, 1)


def _select_parameters(name: str, function: Callable[..., Any], value_names: list[str]) -> list[str]:
    """Return the names of the arguments to pass to the metric `function` after the logits."""
    parameters = list(get_signature(function).parameters.values())
    keyword_parameters = [
        parameter
        for parameter in parameters[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    selected = [
        parameter.name
        for parameter in keyword_parameters
        if parameter.name in value_names or parameter.default is parameter.empty
    ]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        selected = list(dict.fromkeys([*selected, *value_names]))
    if not parameters or len(set(selected) - set(value_names)) > 1:
        raise ValueError(
            f"The metric {name} takes {get_signature(function)}. Write it as lambda logits, values: ..., or take "
            f"any of {', '.join(value_names)} by name after the logits."
        )
    return selected


def _validate_scores(name: str, scores: Any, logits: Float[Tensor, "row vocab"]) -> Float[Tensor, " row"]:
    requirement = f"The metric {name} must return one number for each of its {len(logits)} prompts"
    try:
        scores = scores if isinstance(scores, Tensor) else torch.tensor(np.asarray(scores, dtype=float))
    except TypeError, ValueError:
        raise ValueError(f"{requirement}, not a {type(scores).__name__} of anything else.") from None
    if scores.shape not in ((len(logits),), (len(logits), 1)):
        raise ValueError(f"{requirement}, and returned the shape {tuple(scores.shape)}.")
    scores = scores.flatten().to(logits)
    require_finite(scores, f"The scores of the metric {name}")
    return scores
