"""Identification of the model that a saved vector belongs to."""

from dataclasses import dataclass
from pathlib import Path

import torch

from interact.models.adapters.base import Adapter
from interact.models.fingerprint import Fingerprint
from interact.models.precision import compute_relative_error

PROBE_RTOL = 1e-3
"""The relative error up to which two models' probe logits are equal, on any device and in either model class."""


@dataclass(frozen=True)
class ModelIdentity:
    """A model's name, and its logits for a fixed prompt. Files of earlier releases have no `dtype` or `probe`."""

    name: str
    is_processed: bool
    dtype: str | None = None
    probe: tuple[float, ...] | None = None
    """None if the model has user hooks or quantised weights, with which the logits are not reproducible."""

    @classmethod
    def from_model(cls, adapter: Adapter, model_fingerprint: Fingerprint) -> "ModelIdentity":
        dtype = str(adapter.dtype).removeprefix("torch.")
        return cls(adapter.name, adapter.is_processed, dtype, None if adapter.is_quantised else model_fingerprint.probe)

    def find_mismatch(self, current: "ModelIdentity") -> str | None:
        """Describe how `current` differs from this model, or return None if a vector of one is valid in the other."""
        if self.probe and current.probe and self.dtype == current.dtype:
            probes = torch.tensor(current.probe), torch.tensor(self.probe)
            is_same = len(self.probe) == len(current.probe) and compute_relative_error(*probes) <= PROBE_RTOL
        else:
            is_same = _is_same_checkpoint(self.name, current.name)
        if not is_same:
            return "has other weights" if self.name == current.name else f"is {current.name}"
        if self.is_processed != current.is_processed:
            return f"has {'processed' if current.is_processed else 'unprocessed'} weights, unlike the saved one"
        return None


def _is_same_checkpoint(first: str, second: str) -> bool:
    """Accept a name without its owner ("gpt2") and a relative path, as well as equal names."""
    shorter, longer = sorted((Path(first), Path(second)), key=lambda name: len(name.parts))
    return longer.parts[-len(shorter.parts) :] == shorter.parts or shorter.resolve() == longer.resolve()
