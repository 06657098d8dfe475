"""The device of each storage, and the memory usage of each simulated GPU."""

import weakref
from dataclasses import dataclass

import torch


@dataclass
class SimulatedDevice:
    """One simulated GPU. Sizes are in bytes."""

    device: torch.device
    capacity: int
    allocated_bytes: int = 0
    peak: int = 0

    def reset_peak(self):
        self.peak = self.allocated_bytes


class Allocation:
    """An allocation on a GPU, which is freed when this object is collected."""

    def __init__(self, gpu, size):
        self.gpu = gpu
        self.size = size
        gpu.allocated_bytes += size
        gpu.peak = max(gpu.peak, gpu.allocated_bytes)

    def __del__(self):
        self.gpu.allocated_bytes -= self.size


class Memory:
    """The memory of all GPUs. It tracks storages, so a view has its base's device and allocates nothing."""

    def __init__(self, count, capacity):
        self.gpus = [SimulatedDevice(torch.device("cuda", index), capacity) for index in range(count)]
        self._allocations = weakref.WeakKeyDictionary()

    def resolve_device(self, device):
        """Return the device for a name or an index. Plain "cuda" is the first GPU."""
        if isinstance(device, int):
            device = torch.device("cuda", device)
        device = torch.device(device)
        if device.type != "cuda":
            return device
        index = device.index or 0
        if index >= len(self.gpus):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.gpus[index].device

    def get_device(self, tensor):
        allocation = self._allocations.get(tensor.untyped_storage())
        return allocation.gpu.device if allocation else tensor.device

    def allocate(self, tensor, device):
        """Register a tensor's storage on `device`, unless it is already registered."""
        storage = tensor.untyped_storage()
        if storage in self._allocations:
            return
        gpu = self.gpus[device.index]
        size = storage.nbytes()
        free = gpu.capacity - gpu.allocated_bytes
        if size > free:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes with {free} free.")
        self._allocations[storage] = Allocation(gpu, size)
