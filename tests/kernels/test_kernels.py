"""Each implementation of the kernel interface against float64 formulas, on CPU tensors."""

import math
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import interact
from interact.kernels import get_kernels
from interact.kernels.attention import AttentionMetadata, ScoreOptions
from interact.kernels.base import Kernels, gelu_tanh, silu_
from interact.kernels.cpu import CpuKernels
from interact.kernels.cuda import CudaKernels

CPU = torch.device("cpu")
DEVICE_TYPE_TEST = re.compile(r"""\.is_(cpu|cuda|mps)\b|device\w*\.type\b|([!=]= |startswith\()"(cpu|cuda|mps)""")


@pytest.fixture(params=[Kernels, CpuKernels])
def kernels(request):
    return request.param(CPU)


def make_random_tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def assert_value_and_gradient_match(function, reference, values):
    """Compare `function` with `reference` in float64: without autograd, with it, and in the gradient of `values`."""
    leaf, reference_leaf = values.clone().requires_grad_(), values.double().requires_grad_()
    actual, expected = function(leaf), reference(reference_leaf)
    (output_gradient,) = make_random_tensors(actual.shape)
    actual.backward(output_gradient)
    expected.backward(output_gradient.double())
    torch.testing.assert_close(function(values), expected.float())
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(leaf.grad, reference_leaf.grad.float())


@pytest.mark.parametrize(
    ("name", "expected_class"),
    [("cpu", CpuKernels), ("cuda:0", CudaKernels), ("cuda:1", CudaKernels), ("mps", Kernels)],
)
def test_get_kernels_returns_one_instance_per_device(name, expected_class):
    kernels = get_kernels(torch.device(name))
    assert type(kernels) is expected_class
    assert kernels is get_kernels(torch.device(name))
    assert kernels.device == torch.device(name)
    assert kernels.supports_non_blocking_copy == name.startswith("cuda")


def test_only_kernels_and_devices_test_the_device_type():
    package = Path(interact.__file__).parent
    paths = [path for path in package.rglob("*.py") if DEVICE_TYPE_TEST.search(path.read_text(encoding="utf-8"))]
    assert {path.relative_to(package).as_posix() for path in paths} == {"kernels/__init__.py", "models/devices.py"}


@pytest.mark.parametrize(
    ("activation", "reference"), [(None, torch.clone), (silu_, functional.silu), (gelu_tanh, gelu_tanh)]
)
def test_linear_matches_formula(kernels, activation, reference):
    inputs, wide_matrix, bias = make_random_tensors((1, 5, 8), (8, 18), (6,))
    weight = wide_matrix[:, :6].T  # strided, like GPT-2's queries
    assert_value_and_gradient_match(
        lambda x: kernels.linear(x, weight, bias, activation),
        lambda x: reference(x @ weight.double().T + bias),
        inputs,
    )


@pytest.mark.parametrize("method", ["compute_logits", "multiply_in_float32"])
def test_half_precision_matmul_is_not_rounded(kernels, method):
    inputs, weight, bias = (tensor.bfloat16() for tensor in make_random_tensors((5, 8), (6, 8), (6,)))
    expected = inputs.double() @ weight.double().T + bias
    torch.testing.assert_close(getattr(kernels, method)(inputs, weight, bias), expected.float())


def test_rms_norm_matches_formula(kernels):
    inputs, weight = make_random_tensors((1, 5, 8), (8,))
    assert_value_and_gradient_match(
        lambda x: kernels.apply_rms_norm(x, weight, 0.1),
        lambda x: x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight,
        inputs,
    )


@pytest.mark.parametrize(("soft_cap", "sinks"), [(None, None), (2.0, None), (None, torch.tensor([0.5, -1.0]))])
@pytest.mark.parametrize("max_gather_bytes", [1, 2**20])
def test_attend_matches_causal_attention(kernels, soft_cap, sinks, max_gather_bytes):
    """Split four tokens into two tiles. Two query heads share the one KV head."""
    kernels.max_gather_bytes = max_gather_bytes
    queries, layer_cache = make_random_tensors((4, 2, 8), (2, 4, 1, 8))
    causal_mask = torch.full((4, 4), -math.inf).triu(1)
    tokens = torch.arange(4)
    metadata = AttentionMetadata(
        query_indices=tokens.view(2, 1, 2),
        key_indices=tokens.expand(2, 1, 4),
        mask=causal_mask.repeat_interleave(2, 0).view(2, 1, 4, 4),
        output_indices=tokens[:, None],
    )

    def attend_causally(cache):
        keys, values = cache[:, :, 0]
        scores = 0.3 * queries.double() @ keys.T
        scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
        weights = (scores + causal_mask[:, None]).exp()
        sink_weights = 0 if sinks is None else sinks[:, None].exp()
        return weights / (weights.sum(-1, keepdim=True) + sink_weights) @ values

    options = ScoreOptions(scale=0.3, soft_cap=soft_cap, sinks=sinks)
    assert_value_and_gradient_match(
        lambda cache: kernels.attend(queries, cache, metadata, options), attend_causally, layer_cache
    )
