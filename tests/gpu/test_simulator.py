"""The simulated GPUs behave as CUDA does, in plain torch."""

import os

import numpy as np
import pytest
import torch
from gpu_simulator import SimulatedGPUs
from torch.nn import functional


@pytest.fixture
def gpus():
    with SimulatedGPUs(count=2) as gpus:
        yield gpus


@pytest.fixture
def namespace(gpus):
    """Return the globals of the statements below. Tensors are on the first GPU unless named otherwise."""
    tensors = {
        "x": torch.ones(4, device="cuda"),
        "number": torch.tensor(2.0, device="cuda"),
        "index": torch.tensor([0, 2], device="cuda"),
        "mask": torch.tensor([True, False, True, False], device="cuda"),
        "square": torch.eye(4, device="cuda"),
        "second": torch.ones(4, device="cuda:1"),
        "host": torch.ones(4),
        "host_number": torch.tensor(2.0),
        "host_index": torch.tensor([0, 2]),
        "host_mask": torch.tensor([True, False, True, False]),
    }
    gpus.syncs.clear()
    return tensors | {"torch": torch, "functional": functional, "np": np}


REFUSED = {
    "x + host": "same device",
    "x + second": "same device",
    "number + second": "same device",
    "torch.cat([x, host])": "same device",
    "torch.stack([number, host_number])": "same device",
    "torch.add(x, x, out=host)": "same device",
    "host_number.add_(number)": "same device",
    "torch.where(host_mask, x, x)": "same device",
    "x.index_select(0, host_index)": "same device",
    "x.gather(0, host_index)": "same device",
    "x.index_copy_(0, index, host[:2])": "same device",
    "functional.embedding(host_index, square)": "same device",
    "x[index] = host[:2]": "same device",
    "host[host_index] = x[:2]": "same device",
    "host[index]": "indices should be",
    "second[index]": "indices should be",
    "x.numpy()": "to numpy",
    "np.asarray(x)": "to numpy",
    "torch.randn(2, device='cuda', generator=torch.Generator())": "generator",
    "x.normal_(generator=torch.Generator())": "generator",
    "square.long() @ square.long()": "not implemented",
    "torch.ops.mkldnn._linear_pointwise(square, square, None, 'none', [], '')": "'CUDA' backend",
    "torch.mm(host[None], host[:, None], out_dtype=torch.float32)": "'CPU' backend",
    "torch.mm(square, square.bfloat16(), out_dtype=torch.float32)": "input dtypes",
    "torch.mm(square, square, out_dtype=torch.bfloat16)": "out_dtype",
    "x.to('cuda:2')": "invalid device ordinal",
}


@pytest.mark.parametrize(("statement", "message"), REFUSED.items())
def test_invalid_cuda_calls_raise(namespace, statement, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        exec(statement, namespace)


DEVICES = {
    "x * host_number": "cuda:0",
    "host_number * second": "cuda:1",
    "second[host_index]": "cuda:1",
    "second.view(torch.int32)": "cuda:1",
    "second.sort().indices": "cuda:1",
    "second.new_tensor([1.0])": "cuda:1",
    "torch.zeros_like(second)": "cuda:1",
    "torch.zeros_like(second, device='cpu')": "cpu",
    "torch.as_tensor(host, device=1)": "cuda:1",
    "torch.tensor([number, number])": "cpu",
    "host.to(second)": "cuda:1",
    "host.cuda(1)": "cuda:1",
    "second.to(0)": "cuda:0",
    "second.cuda(0)": "cuda:0",
    "second.to(torch.bfloat16)": "cuda:1",
    "second.cpu()": "cpu",
    "host.copy_(x)": "cpu",
    "host_number.expand_as(x)": "cpu",
    "torch.nn.Linear(2, 2).to(1).weight": "cuda:1",
    "torch.mm(square.bfloat16(), square.bfloat16(), out_dtype=torch.float32)": "cuda:0",
}


@pytest.mark.parametrize(("expression", "device"), DEVICES.items())
def test_result_devices_match_cuda(namespace, expression, device):
    assert eval(expression, namespace).device == torch.device(device)
    assert namespace["host"].is_cpu
    assert namespace["second"].device.index == 1


def test_gradients_have_device_of_their_tensors(gpus):
    first = torch.ones(2, device="cuda:0", requires_grad=True)
    loss = first.to("cuda:1").square().sum()
    (gradient,) = torch.autograd.grad(loss, first, retain_graph=True)
    loss.backward()
    assert gradient.device == first.grad.device == first.device


SYNC_STATEMENTS = [
    "number.item()",
    "x.tolist()",
    "bool(torch.isfinite(x).all())",
    "f'{number:.1f}'",
    "torch.equal(x, x)",
    "x.cpu()",
    "host.to('cuda')",
    "host.copy_(x)",
    "torch.tensor([1.0], device='cuda')",
    "torch.tensor([number])",
    "x.nonzero()",
    "x.unique()",
    "torch.where(mask)",
    "functional.one_hot(index)",
    "x[:2].repeat_interleave(index)",
    "torch.linalg.svd(square)",
    "x[mask]",
    "x[host_index]",
    "x[[0, 2]]",
    "x[np.array([0, 2])]",
    "x[: index[1]]",
    "x[mask] = number",
    "x[index] = 1.0",
    "x[0] = 1.0",
    "host[:] = x",
    "torch.cuda.synchronize()",
]
ASYNC_STATEMENTS = [
    "torch.isfinite(x).all()",
    "x * host_number",
    "x.to('cuda:1')",
    "x.to(x.device, torch.bfloat16)",
    "host.to('cuda', non_blocking=True)",
    "x.copy_(host, True)",
    "torch.arange(4, device='cuda')",
    "torch.where(mask, x, 0)",
    "functional.one_hot(index, 4)",
    "x.repeat_interleave(2)",
    "x[:2].repeat_interleave(index, output_size=2)",
    "x[index]",
    "x[host_mask]",
    "x[mask] = 1.0",
    "x[index] = number",
    "x[:2] = 1.0",
    "second[:] = x",
    "x.data_ptr(), x.untyped_storage().nbytes()",
    "host.sum().item()",
]


@pytest.mark.parametrize("statement", SYNC_STATEMENTS)
def test_sync_is_recorded_once_with_its_line(gpus, namespace, statement):
    exec(compile(f"pass\n{statement}", "script.py", "exec"), namespace)
    (sync,) = gpus.syncs
    assert sync.file == "script.py"
    assert sync.line == 2


@pytest.mark.parametrize("statement", ASYNC_STATEMENTS)
def test_async_calls_record_no_sync(gpus, namespace, statement):
    exec(statement, namespace)
    assert gpus.syncs == []


def test_memory_is_freed_with_last_view(gpus):
    view = torch.empty(100, device="cuda:1")[:10]
    assert gpus[0].allocated_bytes == 0
    assert gpus[1].allocated_bytes == 400
    del view
    assert gpus[1].allocated_bytes == 0
    assert gpus[1].peak == 400


def test_a_full_gpu_refuses_more_and_recovers():
    with SimulatedGPUs(capacity=1000):
        allocation = torch.empty(200, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            allocation.clone()
        assert torch.cuda.mem_get_info() == (200, 1000)
        del allocation
        torch.empty(250, device="cuda")


def get_global_state():
    return {
        "torch.cuda": dict(vars(torch.cuda)),
        "accelerator": torch.accelerator.current_accelerator(),
        "environment": dict(os.environ),
        "modes": torch.overrides._get_current_function_mode_stack(),
        "mm has out_dtype": torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm.dtype", "CPU"),
    }


def test_torch_is_left_as_it_was_even_after_an_error():
    before = get_global_state()
    with pytest.raises(TypeError, match="to numpy"), SimulatedGPUs():
        tensor = torch.ones(2, device="cuda")
        tensor.numpy()
    assert get_global_state() == before
    assert tensor.is_cpu
