"""CUDA GPUs, simulated on the CPU, so that the code for a GPU is tested where there is none.

    with SimulatedGPUs(count=2) as gpus:
        model = interact.load_model(directory, device="cuda:1")
        ...
    gpus[1].peak            # the most bytes that the GPU has held
    gpus.syncs   # each host sync, with the line that caused it

Every tensor really stays on the CPU. The simulation notes which GPU each storage would be on, and sees each call to
torch before it runs:

    memory.py    the device of each storage, and each GPU's memory usage
    calls.py     a parsed torch call
    rules.py     the calls that CUDA refuses
    syncs.py     the calls that synchronise the host with a GPU
    machine.py   applies those to each call, and mocks `torch.cuda`

It cannot see:

- CUDA's own rounding, speed and choice of kernels. The arithmetic is the CPU's.
- Memory that is used only inside one call, the allocator's cache, or fragmentation.
- What runs beneath a call: in a TorchDispatchMode or a backward hook, every tensor says that it is on the CPU.
- Other threads, or races after a copy with `non_blocking=True`.

Streams, events, pinned memory and CUDA's generators are not simulated. They raise, as they do without a GPU.
"""

from gpu_simulator.machine import SimulatedGPUs

__all__ = ["SimulatedGPUs"]
