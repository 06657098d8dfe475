"""The share of an effect that a patch recovers, where the effect is large enough to divide by."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from interact.storage.store import Columns
from interact.study.core.noise import REASON_COLUMN

MIN_STANDARD_ERRORS = 2
"""The mean effect must exceed this many standard errors over the prompts."""
LOG_SCORES = ("logit_diff", "log_prob")


@dataclass(frozen=True)
class Recovery:
    """Computes `recovered` = (patched − baseline) / (partner − baseline). The denominator is the effect."""

    score: str
    tolerance: float
    """The rounding error of a logit."""
    hint: str
    """The remedy for an effect that is too small."""

    def compute_columns(self, group_rows: Columns, all_rows: Columns, per_prompt: bool) -> dict[str, object]:
        """Return `recovered` and its reason for a group of `all_rows`: one value, or one for each prompt.

        A single prompt has no standard error, so a group of one also needs a clear effect over `all_rows`.
        """
        reason = self._find_empty_reason(group_rows)
        if len(group_rows["cell"]) == 1:
            reason = reason or self._find_empty_reason(all_rows)
        shifts = group_rows[self.score] - group_rows[f"baseline_{self.score}"]
        effects = self._get_effects(group_rows)
        if not per_prompt:
            recovered = np.nan if reason else np.nanmean(shifts, dtype=float) / np.nanmean(effects, dtype=float)
            return {"recovered": recovered, REASON_COLUMN: reason}
        is_valid = (effects > self._get_rounding_error(group_rows)) & (not reason)
        reason = reason or f"The effect on {self.score} is not positive for this prompt."
        return {
            "recovered": shifts / np.where(is_valid, effects, np.nan),
            REASON_COLUMN: np.where(is_valid, "", reason),
        }

    def _find_empty_reason(self, rows: Columns) -> str:
        """Return why the mean effect over `rows` cannot be a denominator, or "" if it can."""
        effects = self._get_effects(rows)
        effects = effects[~np.isnan(effects)].astype(float)
        if not len(effects):
            return f"No prompt has a {self.score}. Choose another score."
        mean = effects.mean()
        standard_error = effects.std(ddof=1) / math.sqrt(len(effects)) if len(effects) > 1 else 0.0
        rounding_error = self._get_rounding_error(rows)
        if mean > max(MIN_STANDARD_ERRORS * standard_error, rounding_error):
            return ""
        if mean > MIN_STANDARD_ERRORS * standard_error:
            comparison = f"within the rounding error of {rounding_error:.2g}"
        else:
            comparison = f"not clearly positive (standard error {standard_error:.2g}, n = {len(effects)})"
        return f"The mean effect on {self.score}, partner minus baseline, is {mean:.2g}: {comparison}. {self.hint}"

    def _get_effects(self, rows: Columns) -> Float[np.ndarray, " prompt"]:
        return rows[f"partner_{self.score}"] - rows[f"baseline_{self.score}"]

    def _get_rounding_error(self, rows: Columns) -> float:
        """Return `tolerance`, scaled down for a score with a small range, such as a probability."""
        if self.score in LOG_SCORES:
            return self.tolerance
        magnitude = max(np.abs(rows[f"{run}_{self.score}"]).max() for run in ("partner", "baseline"))
        return self.tolerance * min(1.0, float(magnitude))
