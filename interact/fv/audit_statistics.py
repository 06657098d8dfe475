"""Test of a pooled correlation for Simpson's paradox. It needs no model."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from interact import frames
from interact.validation import validate_minimum

RESAMPLE_COUNT = 1000
MIN_TEMPLATE_COUNT = 4
"""If a group has fewer templates, their bootstrap samples barely vary, so rows are resampled instead."""
MIN_POINT_COUNT = 10
"""The minimum for an interval. Within groups, each mean costs one degree of freedom, and a group of two counts as 0."""
Interval = tuple[float, float]
NO_INTERVAL = (np.nan, np.nan)


@dataclass(frozen=True)
class Audit:
    """A correlation decomposed by group. Intervals are 95%, or NaN for too few points.

    It prints as the verdict and the table.
    """

    pooled_r: float
    """Pearson's r over all rows, regardless of the gate."""
    pooled_interval: Interval
    within_r: pd.Series
    """The r of each group. It is NaN where x or y is constant."""
    within_intervals: pd.DataFrame
    pooled_within_r: float
    """The r over all rows, after subtracting each group's means."""
    pooled_within_interval: Interval
    between_r: float
    """The r of the groups' means, weighted by size. NaN for two groups, whose means are always collinear."""
    between_part: float
    """The contribution of the covariance of the groups' means to `pooled_r`. The remainder is within-group."""
    added_r2: float
    """The fraction of y's variance that x explains beyond the groups."""
    confounded: bool
    """Whether the pooled r is an artefact of pooling. False if there are too few points to tell."""
    verdict: str
    resampled: str
    """What the intervals resample: "templates" or "rows"."""
    excluded: tuple[str, ...] = ()
    """The groups that failed the gate."""
    gated: "Audit | None" = None
    """The audit without the `excluded` groups, if some but not all are excluded."""

    @property
    def headline_r(self) -> float:
        """The pooled r of the groups that passed the gate."""
        if self.gated:
            return self.gated.pooled_r
        return np.nan if self.excluded else self.pooled_r

    def table(self) -> pd.DataFrame:
        """Tabulate the pooled and within-group correlations.

        Returns:
            A frame with the columns `correlation`, `r`, `low`, `high` and `note`.
        """
        rows: list[tuple[object, ...]] = [
            ("pooled", self.pooled_r, *self.pooled_interval),
            ("within groups", self.pooled_within_r, *self.pooled_within_interval),
        ]
        if self.gated:
            rows.append(("pooled, past the gate", self.gated.pooled_r, *self.gated.pooled_interval))
        rows += [(f"within {group}", r, *self.within_intervals.loc[group]) for group, r in self.within_r.items()]
        frame = pd.DataFrame(rows, columns=["correlation", "r", "low", "high"])
        notes = {"no r: constant": frame.r.isna(), "no interval: too few points": frame.low.isna()}
        return frame.assign(note=np.select(list(notes.values()), list(notes), ""))

    def __str__(self) -> str:
        return f"{self.verdict}\n{self.table().to_string(index=False, float_format='%.3f', na_rep='-')}"


@dataclass(frozen=True)
class _Correlation:
    """The centred sums of squares and products of x and y, with their Pearson r and its bootstrap interval."""

    xx: float
    yy: float
    xy: float
    r: float
    interval: Interval

    @classmethod
    def from_sums(cls, samples: Float[np.ndarray, "sample 3"], has_interval: bool) -> "_Correlation":
        """Build it from `samples`: the centred sums of the data, followed by those of each bootstrap sample."""
        r = _compute_pearson_r(samples)
        bootstrap_r = r[1:][np.isfinite(r[1:])]
        interval = NO_INTERVAL
        if has_interval and len(bootstrap_r):
            low, high = np.quantile(bootstrap_r, [0.025, 0.975]).tolist()
            interval = (low, high)
        xx, yy, xy = samples[0].tolist()
        return cls(xx, yy, xy, float(r[0]), interval)

    def is_consistent_with(self, r: float) -> bool:
        low, high = self.interval
        return low <= r <= high

    def has_same_sign(self, r: float) -> bool:
        """Return whether both bounds of the interval have the sign of `r`."""
        return all(bound * r > 0 for bound in self.interval)


@frames.validate_frame_arguments
def audit(frame: pd.DataFrame, x: str = "cosine", y: str = "accuracy", group: str = "task", *, seed: int = 0) -> Audit:
    """Check the correlation of `x` and `y` for Simpson's paradox over `group`.

    The pooled r is called an artefact if its interval excludes 0, most of it comes from between the groups, and the
    trend within the groups has the opposite sign, is not significant, or is under a third of it in both r and slope.
    The verdict is "too few to tell" if the groups have fewer than ten points to fit a trend to, or if the interval of
    that trend contains both 0 and the pooled r.
    If the frame has `source` and `target` or `template` columns, the intervals resample templates, since rows that
    share one are not independent.

    Args:
        frame: Any frame, such as that of `Study.transfer`.
        x, y: The two numeric columns.
        group: The column that defines the groups.
        seed: The seed of the bootstrap.

    Returns:
        The pooled, within-group and between-group correlations, and a verdict.
    """
    validate_minimum("seed", seed, 0)
    for column in (x, y, group):
        if column not in frame:
            raise ValueError(
                f"The frame has no column {column!r}. It has {list(frame.columns)}. Pass x=, y= and group=."
            )
    frames.require_columns(frame, x, y, group, *frames.get_present_columns(frame, ["in_headline"]))
    # Domains may classify the groups. They are separate runs if a group occurs in several.
    has_domain_runs = "domain" in frame and frame.groupby(group).domain.nunique().max() > 1
    run_columns = ["model", "method", *["domain"] * bool(has_domain_runs)]
    for column in frames.get_varying_columns(frame, [column for column in run_columns if column != group]):
        hint = f'Audit each of frame.groupby("{column}"), or pass group="{column}" to audit the pooling of {column}s.'
        raise ValueError(f"The frame contains several {column}s, whose rows must not be pooled. {hint}")
    frame = frames.drop_repeated_cells(frame, [x, y], [group])
    result = _compute_audit(frame, x, y, group, seed)
    if "in_headline" not in frame or frame.in_headline.all():
        return result

    is_in_headline = frame.in_headline.astype(bool)
    names = frame["task" if "task" in frame else group]
    excluded = tuple(map(str, names[~is_in_headline].unique()))
    gated = _compute_audit(frame[is_in_headline], x, y, group, seed) if is_in_headline.any() else None
    headline = "no task remains" if gated is None else _describe_headline(gated)
    verdict = f"{result.verdict} Without the tasks that fail the gate ({', '.join(excluded)}), {headline}."
    return replace(result, excluded=excluded, gated=gated, verdict=verdict)


@frames.validate_frame_arguments
def dissociations(frame: pd.DataFrame, cosine: float = 0.8, accuracy: float = 0.4) -> pd.DataFrame:
    """Count the template pairs whose vectors are aligned but do not transfer.

    Args:
        frame: The frame of `Study.transfer`.
        cosine: A pair is aligned if its cosine is above this.
        accuracy: A pair does not transfer if its accuracy is below this.

    Returns:
        One row per task, and one for "all". `rate_given_high_cosine` is the fraction of the task's aligned pairs that
        do not transfer. `share_of_dissociations` is the task's fraction of all such pairs. Several models, domains or
        methods are counted separately, under a column of that name.
    """
    frames.require_columns(frame, "task", "cosine", "accuracy", numeric=["cosine", "accuracy"])
    frame = frames.drop_repeated_cells(frame, ["cosine", "accuracy"])
    cases = frames.get_varying_columns(frame, [*frames.CASE_COLUMNS, "method"])
    tables = [
        _count_dissociations(rows, cosine, accuracy).assign(**case) for case, rows in frames.iter_groups(frame, cases)
    ]
    joined = pd.concat(tables, ignore_index=True)
    return joined[[*cases, *joined.columns.drop(cases)]]


def _count_dissociations(frame: pd.DataFrame, cosine: float, accuracy: float) -> pd.DataFrame:
    is_aligned = frame.cosine > cosine
    flags = pd.DataFrame(
        {"pairs": 1, "high_cosine": is_aligned, "dissociations": is_aligned & (frame.accuracy < accuracy)}
    )
    by_task = flags.groupby(frame.task.to_numpy(), sort=False).sum()
    counts = pd.concat([by_task, flags.sum().to_frame("all").T])
    counts["rate_given_high_cosine"] = counts.dissociations / counts.high_cosine
    counts["share_of_dissociations"] = counts.dissociations / flags.dissociations.sum()
    return counts.reset_index(names="task")


def _compute_audit(frame: pd.DataFrame, x: str, y: str, group: str, seed: int) -> Audit:
    moments = _compute_moments(frame, x, y)
    codes, names = pd.factorize(frame[group])
    group_masks = [codes == code for code in range(len(names))]
    template_columns = _find_template_columns(frame, group_masks)
    rng = np.random.default_rng(seed)
    sums = np.stack(
        [_bootstrap_sums(moments[mask], frame.loc[mask, template_columns].to_numpy(), rng) for mask in group_masks]
    )
    point_counts = [_count_points(frame[mask], x) for mask in group_masks]
    has_enough_points = sum(count - 1 for count in point_counts if count > 2) >= MIN_POINT_COUNT

    group_sums = _centre_sums(sums)
    pooled_sums = _centre_sums(sums.sum(0))
    group_correlations = [
        _Correlation.from_sums(centred, count >= MIN_POINT_COUNT)
        for centred, count in zip(group_sums, point_counts, strict=True)
    ]
    pooled = _Correlation.from_sums(pooled_sums, has_enough_points)
    within = _Correlation.from_sums(group_sums.sum(0), has_enough_points)
    between = _Correlation.from_sums(pooled_sums - group_sums.sum(0), has_interval=False)

    has_variance = not np.isnan(pooled.r)
    between_part = between.xy / np.sqrt(pooled.xx * pooled.yy) if has_variance else np.nan
    added_r2 = np.nan_to_num(within.r) ** 2 * within.yy / pooled.yy if has_variance else 0.0
    is_mostly_between = between_part * np.sign(pooled.r) > abs(pooled.r) / 2
    is_suspect = pooled.has_same_sign(pooled.r) and is_mostly_between and not _has_within_group_trend(pooled, within)
    is_undecided = is_suspect and within.is_consistent_with(0) and within.is_consistent_with(pooled.r)
    has_too_few_points = not has_enough_points or is_undecided
    is_confounded = bool(is_suspect and not has_too_few_points)
    if has_too_few_points:
        verdict = _format_too_few_verdict(pooled, group)
    else:
        verdict = _format_verdict(pooled, within, is_confounded, group)
    return Audit(
        pooled_r=pooled.r,
        pooled_interval=pooled.interval,
        within_r=pd.Series(
            [correlation.r for correlation in group_correlations], index=pd.Index(names, name=group), name="r"
        ),
        within_intervals=pd.DataFrame(
            [correlation.interval for correlation in group_correlations], index=names, columns=["low", "high"]
        ),
        pooled_within_r=within.r,
        pooled_within_interval=within.interval,
        between_r=between.r if len(names) > 2 else np.nan,
        between_part=float(between_part),
        added_r2=float(added_r2),
        confounded=is_confounded,
        verdict=verdict,
        resampled="templates" if template_columns else "rows",
    )


def _has_within_group_trend(pooled: _Correlation, within: _Correlation) -> bool:
    """Return whether `within` has the sign of `pooled`, and at least a third of its r or of its slope.

    Either suffices, because range restriction of x within the groups attenuates r but not the slope.
    """
    if not within.has_same_sign(pooled.r):
        return False
    has_strong_r = abs(within.r) >= abs(pooled.r) / 3
    has_strong_slope = abs(within.xy) * pooled.xx >= abs(pooled.xy) * within.xx / 3
    return has_strong_r or has_strong_slope


def _compute_moments(frame: pd.DataFrame, x: str, y: str) -> Float[np.ndarray, "row 6"]:
    """Return each row's 1, x, y, x², y² and xy."""
    values = np.column_stack([pd.to_numeric(frame[column], errors="coerce").to_numpy(float) for column in (x, y)])
    if not np.isfinite(values).all():
        raise ValueError(f"The audit needs {x} and {y} to be finite numbers in every row.")
    # Rescale, so that one threshold detects a constant column in any units.
    values = values - values[0]
    values /= np.maximum(np.abs(values).max(0), 1e-300)
    return np.column_stack([np.ones(len(frame)), values, values**2, values.prod(1)])


def _find_template_columns(frame: pd.DataFrame, group_masks: list[np.ndarray]) -> list[str]:
    """Return the columns that name templates, or [] unless every group has `MIN_TEMPLATE_COUNT` templates."""
    for columns in (["source", "target"], ["template"]):
        if set(columns) <= set(frame):
            frames.require_columns(frame, *columns)
            counts = [len(set(frame.loc[mask, columns].to_numpy().flat)) for mask in group_masks]
            return columns if min(counts) >= MIN_TEMPLATE_COUNT else []
    return []


def _count_points(rows: pd.DataFrame, x: str) -> int:
    """Count `rows`. The two directions of a template pair count once if they have the same `x`, such as a cosine."""
    if not {"source", "target"} <= set(rows):
        return len(rows)
    pairs = map(frozenset, zip(rows.source, rows.target, strict=True))
    values = pd.to_numeric(rows[x]).astype(np.float32)  # the two directions may differ by rounding
    return len(set(zip(pairs, values, strict=True)))


def _bootstrap_sums(
    moments: Float[np.ndarray, "row 6"], templates: np.ndarray, rng: np.random.Generator
) -> Float[np.ndarray, "sample 6"]:
    """Sum `moments` over the data, and then over each bootstrap sample.

    A row's weight is the product of the draw counts of its `templates`. Without templates, rows are resampled.
    """
    if templates.size:
        unit_indices = pd.factorize(templates.ravel())[0].reshape(templates.shape)
    else:
        unit_indices = np.arange(len(moments))[:, None]
    unit_count = unit_indices.max() + 1
    sums = [moments.sum(0)]
    for _ in range(RESAMPLE_COUNT):
        draw_counts = np.bincount(rng.integers(unit_count, size=unit_count), minlength=unit_count)
        row_weights = draw_counts[unit_indices].prod(1)
        sums.append(row_weights @ moments)
    return np.stack(sums)


def _centre_sums(sums: Float[np.ndarray, "*batch 6"]) -> Float[np.ndarray, "*batch 3"]:
    """Convert the sums of 1, x, y, x², y² and xy to the sums of squares and products about the means."""
    n, x, y, xx, yy, xy = np.moveaxis(sums, -1, 0)
    n = np.maximum(n, 1)
    centred = np.stack([xx - x * x / n, yy - y * y / n, xy - x * y / n], -1)
    return np.where(np.abs(centred) > 1e-12 * n[..., None], centred, 0)


def _compute_pearson_r(centred: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch"]:
    xx, yy, xy = np.moveaxis(centred, -1, 0)
    return xy / np.sqrt(np.where((xx > 0) & (yy > 0), xx * yy, np.nan))


def _describe_headline(gated: Audit) -> str:
    """State the r of the tasks that pass the gate, with the same checks as the pooled r."""
    if np.isnan(gated.pooled_r):
        return "one of the two variables is constant"
    low, high = gated.pooled_interval
    headline = f"the headline r is {gated.pooled_r:.2f}"
    if np.isnan(low):
        return f"{headline}, from too few points for an interval"
    if low <= 0 <= high:
        return f"{headline}, which cannot be told from zero"
    return f"{headline}, which comes from pooling" if gated.confounded else headline


def _format_too_few_verdict(pooled: _Correlation, group: str) -> str:
    subject = "pooling makes a trend" if np.isnan(pooled.r) else f"the pooled r = {pooled.r:.2f} comes from pooling"
    return f"The points within each {group} are too few to tell whether {subject}. Add templates or layers."


def _format_verdict(pooled: _Correlation, within: _Correlation, is_confounded: bool, group: str) -> str:
    if np.isnan(pooled.r):
        return "There is no correlation to audit, because one of the two variables is constant."
    within_summary = "one of the variables is constant" if np.isnan(within.r) else f"taken together, r = {within.r:.2f}"
    within_clause = f"within each {group}, {within_summary}"
    subject = f"The pooled r = {pooled.r:.2f}"
    if is_confounded:
        return f"{subject} is an artefact of pooling: it comes from differences by {group}, and {within_clause}."
    if pooled.has_same_sign(pooled.r):
        return f"{subject} is not an artefact of pooling: {within_clause}."
    return f"{subject} cannot be told from zero, so there is no trend for pooling to have made; {within_clause}."
