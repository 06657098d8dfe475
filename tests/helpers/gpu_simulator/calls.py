"""A parsed torch call: its tensors, their devices, and the device of its result."""

import numpy as np
import torch
from torch import Tensor

HOST = torch.device("cpu")

TRANSFERS = {"to", "cpu", "cuda", "type_as"}
"""Methods that return their tensor on another device."""
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
"""Functions that make a tensor from data, which may be on the host."""
SUBSCRIPTS = {"__getitem__", "__setitem__"}


def is_gpu(device):
    return device.type == "cuda"


def collect_tensors(value):
    """Return the tensors in `value`, searching nested lists, tuples and slices."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, slice):
        return collect_tensors([value.start, value.stop, value.step])
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in collect_tensors(item)]
    return []


def is_index_array(index):
    """Return whether this part of a subscript is an index array or a mask, and not a scalar index."""
    if isinstance(index, Tensor | np.ndarray):
        return index.ndim > 0
    return isinstance(index, list | tuple | range)


class Call:
    def __init__(self, function, args, kwargs, memory):
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.name = function.__name__
        self.get_device = memory.get_device
        self.tensors = collect_tensors([*args, *kwargs.values()])
        self.gpus = [device for device in map(memory.get_device, self.tensors) if is_gpu(device)]
        """The GPU of each tensor that is on one."""
        requested = self._get_requested_device()
        self.destination = self._get_default_device() if requested is None else memory.resolve_device(requested)
        """The device of the new tensors in the result."""

    def get_argument(self, position, keyword):
        """Return the argument at `position` or with `keyword`, or None."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword)

    @property
    def indices(self):
        """The parts of a subscript, one for each comma."""
        subscript = self.args[1]
        return subscript if isinstance(subscript, tuple) else (subscript,)

    @property
    def index_arrays(self):
        return [index for index in self.indices if is_index_array(index)]

    def _get_requested_device(self):
        match self.name, self.args[1:]:
            case "cpu", _:
                return HOST
            case "cuda", _:
                return self.get_argument(1, "device") or "cuda"
            case "to" | "type_as", [Tensor() as other, *_]:
                return self.get_device(other)
            case "to", [torch.device() | str() | int() as device, *_]:
                return device
        return self.kwargs.get("device")

    def _get_default_device(self):
        if self.name in CONSTRUCTORS and not isinstance(self.get_argument(0, "data"), Tensor):
            return HOST
        return self.gpus[0] if self.gpus else HOST
