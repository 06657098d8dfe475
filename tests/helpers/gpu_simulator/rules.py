"""The calls that CUDA refuses and the CPU would run. Each rule raises an error of the type that CUDA raises."""

import torch
from torch import Tensor

from gpu_simulator.calls import CONSTRUCTORS, HOST, SUBSCRIPTS, TRANSFERS, collect_tensors, is_gpu

MAY_MIX_DEVICES = {
    *TRANSFERS,
    *CONSTRUCTORS,
    "copy_",
    # These take only a shape or a type from their second tensor.
    "expand_as",
    "reshape_as",
    "view_as",
    "_has_compatible_shallow_copy_type",
    # A module moves by `parameter.data = moved`.
    "__set__",
    # Gradients flow back through copies between devices.
    "backward",
    "grad",
}
REFUSE_HOST_SCALARS = {"stack", "nextafter"}
MATMULS = {"mm", "bmm", "addmm", "matmul", "__matmul__", "linear"}


def check(call):
    """Raise if CUDA would refuse this call, which has a tensor or its result on a GPU."""
    if call.name in SUBSCRIPTS:
        _check_subscript(call)
    elif call.name not in MAY_MIX_DEVICES:
        _check_one_device(call)

    if call.name in ("numpy", "__array__") and not call.kwargs.get("force"):
        raise TypeError(f"can't convert {call.gpus[0]} device type tensor to numpy. Use Tensor.cpu() first.")
    if call.kwargs.get("generator") is not None and is_gpu(call.destination):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if call.name in MATMULS and not call.tensors[0].is_floating_point():
        raise NotImplementedError(f"CUDA's {call.name} is not implemented for {call.tensors[0].dtype}")
    if str(call.function).startswith("mkldnn."):
        raise NotImplementedError(f"Could not run '{call.function}' with arguments from the 'CUDA' backend.")


def check_limited_dtypes(call, result):
    if call.kwargs.get("out_dtype") is not None:
        raise RuntimeError("gemm input type at::Half and output type float is only supported for compute capability 8")
    if any(tensor.dtype == torch.float64 and is_gpu(call.get_device(tensor)) for tensor in collect_tensors(result)):
        raise TypeError(f"Cannot convert a tensor to float64 in {call.name}, as this device does not support it.")


def check_on_host(call):
    """Raise if this call has only a CUDA kernel, which the simulation supplies for GPUs alone."""
    if call.name == "mm" and call.get_argument(2, "out_dtype") is not None:
        raise NotImplementedError("Could not run 'aten::mm.dtype' with arguments from the 'CPU' backend.")


def _check_one_device(call):
    devices = {call.get_device(tensor) for tensor in call.tensors if not _passes_as_number(call, tensor)}
    if len(devices) > 1:
        device_names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {call.name} found {device_names}.")


def _passes_as_number(call, tensor):
    """A host tensor with no axes may join a GPU's tensors, as long as it is only read."""
    if tensor.ndim > 0 or call.get_device(tensor) != HOST or call.name in REFUSE_HOST_SCALARS:
        return False
    in_place = call.name.endswith("_") and not call.name.endswith("__")
    written = call.args[0] if in_place else call.kwargs.get("out")
    return tensor is not written


def _check_subscript(call):
    device = call.get_device(call.args[0])
    for index in call.index_arrays:
        if isinstance(index, Tensor) and call.get_device(index) not in (HOST, device):
            raise RuntimeError(
                f"indices should be either on cpu or on the same device as the indexed tensor ({device})"
            )

    # To assign to a slice is to copy, which may cross devices. To assign through an index array is not.
    if call.name == "__setitem__" and call.index_arrays:
        for values in collect_tensors(call.args[2]):
            if values.ndim > 0 and call.get_device(values) != device:
                device_names = f"{call.get_device(values)} and {device}"
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but index_put_ found {device_names}."
                )
