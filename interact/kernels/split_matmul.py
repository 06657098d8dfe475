"""Float32 matmuls against bfloat16 weights on tensor cores.

Three bfloat16 summands hold all 24 significant bits of a float32 activation, and tensor cores multiply bfloat16
exactly. Only their accumulation is inexact, so each device is checked before it is used.
"""

from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

MAX_REDUCTION_SIZE = 1024
"""The most input features of the leading summand in one matmul.

Tensor cores truncate their running sum, so its error grows linearly with this size. Partial results are added with
round-to-nearest.
"""
MAX_RELATIVE_ERROR = 1e-5
MAX_RELATIVE_NOISE = 1e-6
"""The largest accepted error that is not additive in the inputs, and so would appear as an interaction term.

A sequential float32 sum of 4,096 products has about this much. Two summands instead of three have 2.5e-6.
"""


def split_into_bfloat16(values: Float[Tensor, "row d_in"]) -> Float[Tensor, "3 row d_in"]:
    """Split float32 `values` into three bfloat16 summands, largest first."""
    summands = values.new_empty(3, *values.shape, dtype=torch.bfloat16)
    remainder = values - summands[0].copy_(values)
    torch.sub(remainder, summands[1].copy_(remainder), out=summands[2])
    return summands


def multiply_split(
    inputs: Float[Tensor, "row d_in"], weight: Float[Tensor, "d_out d_in"]
) -> Float[Tensor, "row d_out"]:
    """Compute `inputs @ weight.T` in float32 for a bfloat16 `weight`, without casting it. There is no gradient."""
    high, middle, low = split_into_bfloat16(inputs)
    output = torch.mm(low, weight.T, out_dtype=torch.float32)
    leading_chunks = zip(high.split(MAX_REDUCTION_SIZE, 1), weight.split(MAX_REDUCTION_SIZE, 1), strict=True)
    for summand, weight_chunk in [(middle, weight), *leading_chunks]:
        torch.addmm(output, summand, weight_chunk.T, out_dtype=torch.float32, out=output)
    return output


@cache
def supports_split_matmul(device: torch.device) -> bool:
    """Return whether `multiply_split` runs on `device` with about float32's accuracy, in both weight layouts."""
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(4, 64, 4 * MAX_REDUCTION_SIZE, generator=generator, dtype=torch.float64, device="cpu")
    base, first_effect, second_effect, weight = samples
    # A 2 × 2 grid of nearby inputs, such as the prompts of two factors give.
    grid = [base + (first * first_effect + second * second_effect) / 32 for first in (0, 1) for second in (0, 1)]
    inputs, weight = torch.cat(grid).float(), weight.bfloat16()
    expected = inputs.double() @ weight.double().T
    for layout in (weight, weight.T.contiguous().T):
        try:
            output = multiply_split(inputs.to(device), layout.to(device))
        except RuntimeError:  # CPUs, MPS, ROCm and GPUs before Ampere have no matmul with out_dtype
            return False
        errors = (output.cpu() - expected) / expected.norm()
        neither, second_only, first_only, both = errors.chunk(4)
        interaction = neither - second_only - first_only + both
        if not (errors.norm() <= MAX_RELATIVE_ERROR and interaction.norm() <= MAX_RELATIVE_NOISE):
            return False
    return True
