"""Intercepts each torch call to simulate GPUs, and mocks `torch.cuda`."""

import os
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpu_simulator import rules
from gpu_simulator.calls import CONSTRUCTORS, TRANSFERS, Call, collect_tensors, is_gpu
from gpu_simulator.memory import Memory
from gpu_simulator.syncs import HostSync, is_synchronizing

DEVICE_PARSERS = (torch.device, torch._C._nn._parse_to)


class SimulatedGPUs:
    """Context manager inside which torch has `count` GPUs of `capacity` bytes each.

    It may be entered again, and its tensors are then on their GPUs as before. Outside, they are CPU tensors.
    """

    def __init__(self, count=1, capacity=80 * 10**9, limited_dtypes=False):
        """With `limited_dtypes`, omit what a T4 or MPS lacks: bfloat16, `mm` with `out_dtype`, and float64."""
        self._limited_dtypes = limited_dtypes
        self._memory = Memory(count, capacity)
        self.syncs = []
        """The host syncs so far, in order. Clear the list to restart the count."""
        self.launches = Counter()
        """How often each call has written to a GPU. A view launches nothing."""

    def __getitem__(self, index):
        return self._memory.gpus[index]

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cuda, **self._build_cuda_mocks()))
            stack.enter_context(mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")))
            # Otherwise transformers loads weights in other threads, where a mode does not apply.
            stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
            # Beneath every mode, as CUDA's kernel is, so that it gets the operands that a TorchDispatchMode passes on.
            kernels = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            kernels.impl("mm.dtype", _mm_with_out_dtype, "CPU")
            stack.enter_context(_CudaMode(self._memory, self.syncs, self.launches, self._limited_dtypes))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._exit_stack.close()

    def _build_cuda_mocks(self):
        def get_gpu(device):
            return self[self._memory.resolve_device(device or "cuda").index]

        return {
            "is_available": lambda: True,
            "device_count": lambda: len(self._memory.gpus),
            "current_device": lambda: 0,
            "is_bf16_supported": lambda including_emulation=True: not self._limited_dtypes,
            "get_device_name": lambda device=None: "simulated",
            "is_current_stream_capturing": lambda: False,
            "get_device_properties": lambda device=None: SimpleNamespace(total_memory=get_gpu(device).capacity),
            "mem_get_info": lambda device=None: (
                get_gpu(device).capacity - get_gpu(device).allocated_bytes,
                get_gpu(device).capacity,
            ),
            "memory_allocated": lambda device=None: get_gpu(device).allocated_bytes,
            "memory_reserved": lambda device=None: get_gpu(device).allocated_bytes,
            "synchronize": lambda device=None: self.syncs.append(HostSync.from_call_stack("synchronize")),
        }


class _CudaMode(TorchFunctionMode):
    """Intercepts every torch call. The mode is off inside its own methods, so there every tensor is on the CPU."""

    def __init__(self, memory, syncs, launches, limited_dtypes):
        super().__init__()
        self._launches = launches
        self._limited_dtypes = limited_dtypes
        self._memory = memory
        self._syncs = syncs

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.__name__ == "__get__":
            return self._get_attribute(function, args[0])
        if function in DEVICE_PARSERS:
            return function(*_normalize_device_args(args), **kwargs)

        call = Call(function, args, kwargs, self._memory)
        if not call.gpus and not is_gpu(call.destination):
            rules.check_on_host(call)
            return function(*args, **kwargs)

        rules.check(call)
        if is_synchronizing(call):
            self._syncs.append(HostSync.from_call_stack(call.name))
        result = _run_on_cpu(call)
        self._register_result(call, result)
        if self._limited_dtypes:
            rules.check_limited_dtypes(call, result)
        if _launches_a_kernel(call, result):
            self._launches[call.name] += 1
        return result

    def _get_attribute(self, getter, tensor):
        device = self._memory.get_device(tensor)
        value = getter(tensor)
        if not is_gpu(device):
            return value
        if isinstance(value, Tensor):  # such as the gradient
            self._memory.allocate(value, device)
        on_gpu = {"device": device, "is_cuda": True, "is_cpu": False}
        return on_gpu.get(getter.__self__.__name__, value)

    def _register_result(self, call, result):
        if call.function is torch.autograd.grad:
            for source, gradient in zip(collect_tensors(call.args[1]), result, strict=True):
                self._register_new_tensors(call, gradient, call.get_device(source))
        else:
            self._register_new_tensors(call, result, call.destination)

    def _register_new_tensors(self, call, result, device):
        """Register the tensors that `call` allocated on `device`. A view keeps the device of its base."""
        if not is_gpu(device):
            return
        for tensor in collect_tensors(result):
            storage = tensor.untyped_storage()
            if not any(storage is argument.untyped_storage() for argument in call.tensors):
                self._memory.allocate(tensor, device)


def _launches_a_kernel(call, result):
    storages = [tensor.untyped_storage() for tensor in call.tensors]
    is_new = any(all(tensor.untyped_storage() is not old for old in storages) for tensor in collect_tensors(result))
    return is_new or call.name == "__setitem__" or (call.name.endswith("_") and not call.name.endswith("__"))


def _normalize_device_args(args):
    """Convert a bare device index to a CUDA device name, which a build without CUDA does not do."""
    match args:
        case [int() as index, *others]:
            return [f"cuda:{index}", *others]
    return args


def _run_on_cpu(call):
    real_device = "cpu" if is_gpu(call.destination) else call.destination
    if call.name in TRANSFERS:
        return _transfer(call, real_device)

    kwargs = dict(call.kwargs)
    if "device" in kwargs:
        kwargs["device"] = real_device
    result = call.function(*call.args, **kwargs)

    if call.name in CONSTRUCTORS and _changes_device(call):
        return result.clone()  # on the CPU alone, the result may share the data's memory
    return result


def _changes_device(call):
    source = call.get_argument(0, "data")
    return not isinstance(source, Tensor) or call.get_device(source) != call.destination


def _transfer(call, real_device):
    tensor, *options = call.args
    dtype = call.kwargs.get("dtype")
    for option in options:
        if isinstance(option, Tensor):
            dtype = option.dtype
        elif isinstance(option, torch.dtype):
            dtype = option
    copy = _changes_device(call) or call.kwargs.get("copy", False)
    memory_format = call.kwargs.get("memory_format", torch.preserve_format)
    return tensor.to(real_device, dtype, copy=copy, memory_format=memory_format)


def _mm_with_out_dtype(left, right, out_dtype):
    """Emulate CUDA's `mm` with `out_dtype`, which accumulates in float32."""
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return (left.float() @ right.float()).to(out_dtype)
