"""The control for an edit: a shift of the same norm in a random direction."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor


def sample_control_vectors(
    vectors: Float[Tensor, "row width"], seed: int, directions: Int[np.ndarray, " row"] | None = None
) -> Float[Tensor, "row width"]:
    """Return random vectors with the norms of `vectors`.

    Rows with the same index in `directions` share a direction. By default all rows do.
    """
    if directions is None:
        directions = np.zeros(len(vectors), dtype=int)
    generator = torch.Generator().manual_seed(seed)
    samples = torch.randn(directions.max() + 1, vectors.shape[1], generator=generator, dtype=torch.float32)
    unit_vectors = torch.nn.functional.normalize(samples, dim=1)[torch.tensor(directions)]
    return unit_vectors.to(vectors) * vectors.norm(dim=1, keepdim=True)
