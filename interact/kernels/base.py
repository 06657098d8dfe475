"""The kernel interface, with implementations that run on any accelerator."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interact.kernels.attention import (
    AttentionMetadata,
    ScoreOptions,
    TileKeys,
    TileMask,
    TileQueries,
    compute_attention_weights,
)
from interact.kernels.split_matmul import multiply_split, supports_split_matmul

MAX_UPCAST_ELEMENT_COUNT = 2**24
"""The maximum number of weights that a matmul casts to float32 at a time."""

TensorFunction = Callable[[Tensor], Tensor]
Activation = TensorFunction | None
Input = Float[Tensor, "row d_in"]
Weight = Float[Tensor, "d_out d_in"]
Bias = Float[Tensor, " d_out"] | None
Output = Float[Tensor, "row d_out"]

silu_ = partial(functional.silu, inplace=True)
gelu_tanh = partial(functional.gelu, approximate="tanh")


class Kernels:
    """The operations and sizes that depend on the device. A subclass overrides those that its device does better."""

    logit_chunk_width = 32768
    """The number of vocabulary columns per matmul."""
    max_gather_bytes = sys.maxsize
    """The size of the keys and values that attention gathers at a time."""
    supports_non_blocking_copy = False
    """Whether the host may free an array while its non-blocking copy to the device is pending."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def choose_batch_size(self, d_mlp: int) -> int:
        """Return the default row count of a batch. On an accelerator, it must be enough to hide Python's overhead."""
        return 16384

    def allocate_uninitialized(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a large tensor on the device."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def has_fast_matmul(self, dtype: torch.dtype) -> bool:
        """Return whether the device's optional matmul kernel works for a model in `dtype`."""
        return supports_out_dtype_matmul(self.device, dtype)

    def linear(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = None
    ) -> Tensor:
        """Compute `functional.linear` and then `activation`. Only `input` gets a gradient."""
        if not (input.requires_grad and torch.is_grad_enabled()):
            return self._forward_linear(input, weight, bias, activation)
        output = LinearFunction.apply(self, input, weight.detach(), None if bias is None else bias.detach())
        activation = functional.silu if activation is silu_ else activation
        return activation(output) if activation else output

    def _forward_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        output = functional.linear(input, weight, bias)
        return activation(output) if activation else output

    def compute_logits(self, input: Input, weight: Weight, bias: Bias) -> Output:
        """Multiply in the dtype of `input`, and write at least float32, so that rounding makes no ties."""
        if input.itemsize >= 4:
            return self.linear(input, weight, bias)
        if input.requires_grad or not self.has_fast_matmul(input.dtype):
            return _multiply_with_upcast(input, weight, bias)
        return _add_bias(torch.mm(input, weight.T, out_dtype=torch.float32), bias)

    def multiply_in_float32(self, input: Input, weight: Weight, bias: Tensor | None = None) -> Output:
        """Compute a linear layer with float32's accuracy for a half-precision `weight`. There is no gradient."""
        if weight.dtype == torch.bfloat16 and supports_split_matmul(self.device):
            return _add_bias(multiply_split(input.float(), weight), bias)
        return _multiply_with_upcast(input, weight, bias)

    def apply_rms_norm(self, x: Tensor, weight: Float[Tensor, " d_model"] | None, eps: float) -> Tensor:
        """Normalise the last axis of `x`, and multiply it by `weight` if there is one."""
        return functional.rms_norm(x, x.shape[-1:], None if weight is None else weight.to(x.dtype), eps)

    def attend(
        self,
        queries: Float[Tensor, "row head d_head"],
        layer_cache: Float[Tensor, "2 node kv d_head"],
        metadata: AttentionMetadata,
        options: ScoreOptions,
    ) -> Float[Tensor, "row head d_head"]:
        """Gather each tile's queries, keys and values, attend under its mask, and return the outputs in row order."""
        tile_count, kv_head_count, width = metadata.key_indices.shape
        d_head = queries.shape[-1]
        # The query heads that share a KV head are concatenated in one matrix row.
        flat_queries = queries.reshape(len(queries) * kv_head_count, -1)
        flat_keys, flat_values = layer_cache.flatten(1, 2)
        tile_bytes = 2 * width * kv_head_count * d_head * layer_cache.itemsize
        chunk_size = tile_count if layer_cache.requires_grad else max(1, self.max_gather_bytes // tile_bytes)
        outputs = []
        for start in range(0, tile_count, chunk_size):
            chunk = slice(start, start + chunk_size)
            # `embedding` selects rows of a matrix by an index tensor of any shape.
            k = functional.embedding(metadata.key_indices[chunk], flat_keys)
            v = functional.embedding(metadata.key_indices[chunk], flat_values)
            q = functional.embedding(metadata.query_indices[chunk], flat_queries).view(*k.shape[:2], -1, d_head)
            outputs.append(self._attend_tiles(q, k, v, metadata.mask[chunk], options))
        flat_outputs = torch.cat(outputs).reshape(-1, flat_queries.shape[1])
        return functional.embedding(metadata.output_indices, flat_outputs).view(queries.shape)

    def _attend_tiles(self, q: TileQueries, k: TileKeys, v: TileKeys, mask: TileMask, options: ScoreOptions) -> Tensor:
        if options.soft_cap is None and options.sinks is None:
            return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=options.scale)
        return compute_attention_weights(q, k, mask, options) @ v

    def select_rows_to_rank(self, chunk_max: Float[Tensor, " row"], top: Float[Tensor, "row rank"]) -> Tensor | slice:
        """Select at least the rows in which a chunk of logits with maximum `chunk_max` can enter the `top` logits.

        An accelerator selects all rows, since `nonzero` would force a host sync.
        """
        return slice(None)


class LinearFunction(torch.autograd.Function):
    """`Kernels.linear` with a gradient for `input` only, which is computed by the same kernel."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.kernels, ctx.weight = kernels, weight
        return kernels.linear(input.detach(), weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.kernels.linear(gradients[0].contiguous(), ctx.weight.T), None, None


def _multiply_with_upcast(input: Input, weight: Weight, bias: Tensor | None) -> Output:
    """Compute a linear layer in float32 with public kernels only, upcasting `weight` one chunk at a time."""
    chunks = weight.split(max(1, MAX_UPCAST_ELEMENT_COUNT // weight.shape[1]))
    return _add_bias(torch.cat([input.float() @ chunk.float().T for chunk in chunks], dim=1), bias)


def _add_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output.add_(bias)


@cache
def supports_out_dtype_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `torch.mm` takes `out_dtype` on `device`. ROCm, MPS and GPUs before Ampere do not."""
    return is_kernel_correct(lambda x: torch.mm(x, x.T, out_dtype=torch.float32), device, dtype)


def is_kernel_correct(compute_gram_matrix: TensorFunction, device: torch.device | str, dtype: torch.dtype) -> bool:
    """Return whether `compute_gram_matrix(x)` is `x @ x.T` for small integers, which is exact in any dtype."""
    matrix = torch.arange(256).view(16, 16) % 3
    try:
        output = compute_gram_matrix(matrix.to(device, dtype))
    except RuntimeError, AttributeError:
        return False
    return torch.equal(output.cpu().long(), matrix @ matrix.T)
