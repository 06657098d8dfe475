"""Overrides for CPUs, where cache locality and the number of memory passes decide the speed."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interact.kernels.attention import ScoreOptions, TileKeys, TileMask, TileQueries, compute_attention_weights
from interact.kernels.base import Activation, Bias, Input, Kernels, Output, Weight, gelu_tanh, is_kernel_correct

MAX_TENSOR_BYTES = 12 * 2**20
"""Limit for a batch's widest tensor, so that all its tensors fit in the heap that `raise_trim_threshold` retains."""
MIN_BLAS_ROW_COUNT = 512
"""From this row count, BLAS is 10% faster than oneDNN on a CPU that has only AVX2."""


class CpuKernels(Kernels):
    """Kernels for the host's processor."""

    # A chunk of logits, or of gathered keys and values, should still be in the processor's cache when it is next read.
    logit_chunk_width = 1024
    max_gather_bytes = 2 * 2**20

    def choose_batch_size(self, d_mlp: int) -> int:
        return int(np.clip(2 ** math.floor(math.log2(MAX_TENSOR_BYTES / (4 * d_mlp))), 256, 2048))

    def allocate_uninitialized(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate with NumPy, whose huge pages make the first write five times as fast."""
        if 0 in shape:
            return super().allocate_uninitialized(shape, dtype)
        return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).reshape(shape)

    def has_fast_matmul(self, dtype: torch.dtype) -> bool:
        return has_onednn()

    def _forward_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        """Use oneDNN for float32.

        PyTorch ships that kernel and its compiler uses it, but eager float32 matmuls go to the BLAS library, which on
        AMD processors with AVX-512 runs at under half the rate.
        """
        if not _should_use_onednn(input, activation):
            return super()._forward_linear(input, weight, bias, activation)
        weight = weight.float()  # during a capture, a half-precision model has float32 inputs
        # A slice of a wider matrix, such as GPT-2's queries, would get oneDNN's very slow reference kernel.
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
        if activation is gelu_tanh:  # the only activation that is much faster when fused into the matmul
            return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "gelu", [], "tanh")
        output = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
        return activation(output) if activation else output

    def compute_logits(self, input: Input, weight: Weight, bias: Bias) -> Output:
        if input.itemsize >= 4:
            return self.linear(input, weight, bias)
        return self.linear(input.float(), weight.float(), None if bias is None else bias.float())

    def apply_rms_norm(self, x: Tensor, weight: Float[Tensor, " d_model"] | None, eps: float) -> Tensor:
        if x.itemsize < 4:
            return super().apply_rms_norm(x, weight, eps)
        return _RMSNorm.apply(x, None if weight is None else weight.detach(), eps)

    def _attend_tiles(self, q: TileQueries, k: TileKeys, v: TileKeys, mask: TileMask, options: ScoreOptions) -> Tensor:
        """Use the fused kernel only in half precision. In float32, it is slow on small tiles."""
        if q.itemsize < 4:
            return super()._attend_tiles(q, k, v, mask, options)
        return compute_attention_weights(q, k, mask, options) @ v

    def select_rows_to_rank(self, chunk_max: Float[Tensor, " row"], top: Float[Tensor, "row rank"]) -> Tensor:
        """Select only the few rows whose maximum is NaN or exceeds the last of `top`, since `topk` is slow."""
        return (~(chunk_max <= top[:, -1])).nonzero()[:, 0]


def _should_use_onednn(input: Tensor, activation: Activation) -> bool:
    if not (input.dtype == torch.float32 and has_onednn()):
        return False
    has_many_rows = input.shape[:-1].numel() >= MIN_BLAS_ROW_COUNT
    return activation is gelu_tanh or not (has_many_rows and torch.backends.cpu.get_cpu_capability() == "AVX2")


@cache
def has_onednn() -> bool:
    """Return whether oneDNN's linear kernel works. It is private to PyTorch, and some builds and CPUs lack it."""
    return is_kernel_correct(
        lambda x: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""), "cpu", torch.float32
    )


class _RMSNorm(torch.autograd.Function):
    """RMS norm in fewer memory passes. PyTorch has no fused CPU kernel, and copies `x` three times each way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        scale = mean_square.add_(eps).rsqrt_()
        ctx.save_for_backward(x, scale, weight)
        return x * scale if weight is None else (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        """Return scale × (g − x × scale² × mean(g × x)), where g is the output's gradient times `weight`."""
        x, scale, weight = ctx.saved_tensors
        g = gradients[0].clone() if weight is None else gradients[0] * weight
        radial_component = torch.linalg.vecdot(g, x)[..., None] * scale.square() / x.shape[-1]
        return g.addcmul_(x, radial_component, value=-1).mul_(scale), None, None
