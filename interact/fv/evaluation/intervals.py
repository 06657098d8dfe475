"""Sampling error of means over a task's inputs."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import stats

SIGNIFICANCE_LEVEL = 0.05
PERMUTATION_COUNT = 2000


def compute_interval(rows: pd.DataFrame, by: list[str], column: str, name: str, test_count: int = 1) -> pd.DataFrame:
    """Return the mean of a difference of accuracies for each group, with Student's 95% interval.

    The result has the columns `by`, `name`, `name_low` and `name_high`. The intervals of `test_count` groups hold
    simultaneously, by Bonferroni's correction.
    """
    values = rows.groupby(by)[column]
    mean, row_count, standard_error = values.mean(), values.size(), values.sem()
    # Identical outcomes would give an interval of zero width. Use the standard error if one of them differed.
    standard_error = standard_error.where(standard_error > 1e-12, 1 / row_count)
    half_width = standard_error * stats.t.isf(SIGNIFICANCE_LEVEL / 2 / test_count, row_count - 1)
    return pd.DataFrame({name: mean, f"{name}_low": mean - half_width, f"{name}_high": mean + half_width}).reset_index()


def find_significant(differences: Float[np.ndarray, "candidate sample"]) -> Bool[np.ndarray, " candidate"]:
    """Return which candidates' paired differences are positive, at a family-wise error rate of 5%.

    Each signed-rank sum is compared with the largest over all candidates when the samples' signs are flipped at random.
    Ranks keep one large difference, or one candidate with a large variance, from deciding the threshold.
    """
    signed_ranks = np.sign(differences) * stats.rankdata(np.abs(differences), axis=1)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (differences.shape[1], PERMUTATION_COUNT))
    threshold = np.quantile((signed_ranks @ signs).max(0), 1 - SIGNIFICANCE_LEVEL)
    return (signed_ranks.sum(1) > threshold) & (differences.mean(1) > 0)
