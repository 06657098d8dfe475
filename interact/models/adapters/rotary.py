"""RoPE scaling whose frequencies depend on the length of the sequence."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LengthScaling:
    """LongRoPE or dynamic NTK scaling, which change the rotation of every token once a sequence is long enough."""

    switch_length: int
    """The longest sequence that gets the original frequencies."""
    dynamic_factor: float | None
    """With dynamic scaling, each longer length has its own frequencies. None for LongRoPE, which has two sets."""

    def is_constant(self, min_length: int, max_length: int) -> bool:
        """Return whether all sequences from `min_length` to `max_length` tokens get the same frequencies."""
        if max_length <= self.switch_length or min_length == max_length:
            return True
        return self.dynamic_factor is None and min_length > self.switch_length


def get_rope_parameters(config: Any) -> list[dict[str, Any]]:
    """Return the RoPE parameters of a transformers config: one set, one for each layer type, or none."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in parameters:
        return [parameters]
    return [value for value in parameters.values() if isinstance(value, dict)]


def get_length_scaling(config: Any) -> LengthScaling | None:
    """Return the length-dependent RoPE scaling of a transformers config, if it has one."""
    for parameters in get_rope_parameters(config):
        if "dynamic" in parameters["rope_type"]:
            return LengthScaling(config.max_position_embeddings, parameters["factor"])
        if parameters["rope_type"] == "longrope":
            return LengthScaling(parameters["original_max_position_embeddings"], None)
    return None
