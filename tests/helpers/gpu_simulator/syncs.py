"""The torch calls that synchronise the host with a GPU.

They follow the cases of `test_sync_warning` in torch's own tests, ATen's TensorIndexing.h and IndexingUtils.h, the
operators tagged `dynamic_output_shape` or `data_dependent_output`, and the notes in `torch.linalg`'s documentation.
"""

import inspect
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_simulator.calls import CONSTRUCTORS, HOST, SUBSCRIPTS, TRANSFERS, collect_tensors, is_gpu, is_index_array

READ_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
CONVERT_TO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__format__", "__repr__"}
SHAPE_DEPENDS_ON_VALUES = {"nonzero", "argwhere", "masked_select", "bincount", "unique", "unique_consecutive"}
DECOMPOSITIONS = ["cholesky", "eig", "eigh", "eigvals", "eigvalsh", "lu_factor", "svd", "svdvals"]
SOLVERS = ["cond", "inv", "lstsq", "matrix_rank", "pinv", "solve"]
CHECK_FOR_FAILURE = {f"linalg_{name}" for name in DECOMPOSITIONS + SOLVERS}
ALWAYS_SYNCHRONIZING = READ_VALUES | CONVERT_TO_PYTHON | SHAPE_DEPENDS_ON_VALUES | CHECK_FOR_FAILURE
FORWARDING_PACKAGES = {"torch", "gpu_simulator", "jaxtyping", "checked_shapes"}
"""Their frames only forward a call. In tests, jaxtyping wraps each function of the package."""


class HostSync(NamedTuple):
    operation: str
    file: str
    line: int

    @classmethod
    def from_call_stack(cls, operation):
        """Attribute `operation` to the innermost frame that does not merely forward it."""
        frame = inspect.currentframe()
        while _is_forwarding_frame(frame):
            frame = frame.f_back
        return cls(operation, frame.f_code.co_filename, frame.f_lineno)


def _is_forwarding_frame(frame):
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in FORWARDING_PACKAGES or frame.f_code.co_name == "__torch_function__"


def is_synchronizing(call):
    """Return whether the host synchronises in this call, which has a tensor or its result on a GPU."""
    if call.name in TRANSFERS:
        return _is_blocking_copy(call, call.get_device(call.args[0]), call.destination)
    if call.name == "copy_":
        return _is_blocking_copy(call, call.get_device(call.args[1]), call.get_device(call.args[0]))
    if call.name in CONSTRUCTORS:
        data = call.get_argument(1 if call.name == "new_tensor" else 0, "data")
        return _is_blocking_copy(call, _get_data_device(call, data), call.destination) or _reads_list_of_tensors(
            call, data
        )
    if call.name in SUBSCRIPTS:
        return _is_subscript_synchronizing(call)
    if call.name == "where":  # with the condition alone, it is `nonzero`
        return len(call.args) + len(call.kwargs) == 1
    if call.name == "one_hot":
        return call.get_argument(1, "num_classes") in (None, -1)
    if call.name == "repeat_interleave":
        return not isinstance(call.get_argument(1, "repeats"), int) and call.kwargs.get("output_size") is None
    return call.name in ALWAYS_SYNCHRONIZING


def _is_blocking_copy(call, source, destination):
    """Return whether a copy blocks: one between host and GPU does without `non_blocking`, and others do not."""
    positional_flags = [argument for argument in call.args if isinstance(argument, bool)]
    non_blocking = positional_flags[0] if positional_flags else call.kwargs.get("non_blocking")
    return _crosses_host_boundary(source, destination) and not non_blocking


def _crosses_host_boundary(source, destination):
    return {source.type, destination.type} == {"cpu", "cuda"}


def _get_data_device(call, data):
    return call.get_device(data) if isinstance(data, Tensor) else HOST


def _reads_list_of_tensors(call, data):
    return not isinstance(data, Tensor) and any(is_gpu(call.get_device(item)) for item in collect_tensors(data))


def _is_subscript_synchronizing(call):
    if call.name == "__getitem__":
        return any(_is_index_synchronizing(call, index) for index in call.indices)
    if _fills_under_mask(call):
        return False
    return any(_is_index_synchronizing(call, index) for index in call.indices) or _is_assignment_synchronizing(call)


def _is_index_synchronizing(call, index):
    if not is_index_array(index):  # a single position or the ends of a slice, which the host must know
        return any(is_gpu(call.get_device(number)) for number in collect_tensors(index))
    if not isinstance(index, Tensor):  # a list or a NumPy array, which is uploaded
        return True
    if index.dtype == torch.bool:  # the host must know how many are true
        return is_gpu(call.get_device(index))
    return call.get_device(index) == HOST


def _fills_under_mask(call):
    """Return whether this is `tensor[mask] = number`, which runs as `masked_fill_`."""
    match call.indices, call.args[2]:
        case [Tensor(dtype=torch.bool) as mask], int() | float():
            return is_gpu(call.get_device(mask))
    return False


def _is_assignment_synchronizing(call):
    target, subscript, value = call.args
    source = _get_data_device(call, value)
    is_number = source == HOST and getattr(value, "ndim", 0) == 0
    if is_number and not call.index_arrays and target[subscript].ndim > 0:
        return False  # it runs as `fill_`
    return _crosses_host_boundary(source, call.get_device(target))
