"""The scoring of a sweep's interventions on a design, beside the unedited model's baseline."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from interact.engine import UNSCORED, Intervention, Scores, Scoring
from interact.runtime.spec import Spec
from interact.storage.digests import compute_digest
from interact.storage.store import Columns
from interact.study.core.context import Context
from interact.study.core.scores import add_baseline_scores, compute_scores
from interact.study.core.targets import Targets

MAX_CACHED_TARGET_COUNT = 2
"""With more targets than this, the baseline of only one replicate is cached."""


class TargetTable:
    """All targets of one sweep side by side, so that one pass scores the unedited model against all of them."""

    def __init__(self, subsets: Mapping[Targets, Sequence[Targets]]) -> None:
        """Give columns to each key of `subsets`. Its values are restrictions to fewer cells, which share them."""
        self.sets = np.column_stack([targets.sets for targets in subsets])
        self.cells = np.flatnonzero((self.sets != UNSCORED).any(1))
        self.digest = compute_digest(self.sets)
        columns = np.arange(self.sets.shape[1]).reshape(len(subsets), -1)
        self.columns = {subset: columns[index] for index, group in enumerate(subsets.values()) for subset in group}


class ReplicateScorer:
    """The `Scorer` of one replicate in one sweep. A spec is scored against its argument `targets`."""

    def __init__(self, context: Context, replicate: int, table: TargetTable) -> None:
        self._context = context
        self._replicate = replicate
        self._table = table
        self.prompts = context.tokens.get_prompts(replicate)
        # The user's metrics may give other scores in another call.
        self.cache_key = None if context.metrics.names else context.tokens.get_digest(replicate)
        self._baseline_key = (object() if context.metrics.names else table.digest, self.prompts)

    @cached_property
    def readout(self) -> Scoring:
        answers = self._context.tokens.get_answer_trie(self._replicate)
        return Scoring(answers, self._table.sets, self._context.metrics.bind_replicate(self._replicate))

    def compute_rows(self, spec: Spec, output: Scores | None) -> Columns:
        """Return the edited and the unedited scores of each prompt. They are equal if `output` is None."""
        targets = spec.arguments["targets"]
        baseline = self._get_baseline(targets)
        return add_baseline_scores(self._build_rows(targets, output or baseline), self._build_rows(targets, baseline))

    def _build_rows(self, targets: Targets, scores: Scores) -> Columns:
        """Return the stored columns for each prompt: its cell, its targets, the predicted token and the scores."""
        sides = targets.sets[targets.cells].T
        indices = {
            "cell": targets.cells,
            **dict(zip(["target", "foil_set"], sides, strict=False)),
            "token": scores.token,
        }
        return indices | compute_scores(scores, range(len(sides)), self._context.metrics.names)

    def _get_baseline(self, targets: Targets) -> Scores:
        """Return the unedited model's scores against `targets`, in native precision."""
        baselines = self._context.baseline_cache
        if self._replicate not in baselines or baselines[self._replicate][0] != self._baseline_key:
            self._cache_baseline(self._run_baseline())
        rows = np.searchsorted(self._table.cells, targets.cells)
        token, *by_target, metrics = (column[rows] for column in baselines[self._replicate][1])
        log_prob, m1, m3, margin = (column[:, self._table.columns[targets]] for column in by_target)
        return Scores(token, log_prob, m1, m3, margin, metrics)

    def _run_baseline(self) -> Scores:
        cells = self._table.cells
        sets = self._table.sets[cells]
        # Where a cell is not scored, any of its other targets serves as a placeholder.
        unedited = Intervention(cells, targets=np.where(sets == UNSCORED, sets.max(1, keepdims=True), sets))
        (scores,) = self._context.call.engine.run_interventions(self.prompts, [unedited], self.readout)
        return scores

    def _cache_baseline(self, unedited: Scores) -> None:
        """Cache the scores `unedited` for later calls with the same targets."""
        if unedited.log_prob.shape[1] > MAX_CACHED_TARGET_COUNT:
            self._context.baseline_cache.clear()
        self._context.baseline_cache[self._replicate] = self._baseline_key, unedited


class BaselineScorer(ReplicateScorer):
    """The `Scorer` of a spec without edits, whose output is itself the baseline."""

    def compute_rows(self, spec: Spec, output: Scores | None) -> Columns:
        assert output is not None
        self._cache_baseline(output)
        return self._build_rows(spec.arguments["targets"], output)
