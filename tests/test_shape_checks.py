"""The tests' own run-time check of shape annotations."""

import jaxtyping
import numpy as np
import pytest
import torch

from interact.engine.indexing import gather_rows


@pytest.mark.skipif(jaxtyping.config.jaxtyping_disable, reason="JAXTYPING_DISABLE is set")
def test_wrong_shape_is_rejected():
    with pytest.raises(jaxtyping.TypeCheckError):
        gather_rows(torch.ones(3), np.zeros((1, 1), dtype=int))
