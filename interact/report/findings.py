"""The rules that derive findings from a study's tables."""

import pandas as pd

from interact import frames
from interact.notation import EARLY_TERM, LATE_TERM

NEAR_CHANCE_FRACTION = 0.1
"""A model is near chance if its accuracy exceeds chance by less than this fraction of (1 - chance)."""
MIN_RELATIVE_DROP = 0.25
"""A term matters if ablating it at some layer costs at least this fraction of the model's margin over chance."""
ONSET_RATIO = 2 / 3
"""A term's onset is where its fraction, less the null value, first reaches this ratio of its peak."""
MIN_PEAK_ABOVE_NULL = {"cluster_fraction": 0.1, "energy_fraction": 0.01}
"""A term whose peak exceeds its null value by less than this has no onset."""
MIN_CIRCUIT_RATIO = 0.1
"""A term is not in the circuit if its estimates are below this ratio of the largest of any head or MLP."""
MIN_RECOVERED_FRACTION = 0.5
"""The findings name the tokens and layers at which a patch recovers at least this fraction of the effect."""
MAX_TERMS = 7
"""The number of terms that a figure has distinct colours for."""


def is_near_chance(frame: pd.DataFrame, score: str) -> bool:
    """Return whether the unedited model's `score` is near chance. `logit_diff` is judged by `choice`, its sign."""
    accuracy_column = "choice" if score == "logit_diff" else score
    chance = frames.compute_chance(frame, accuracy_column)
    return bool(get_baseline_score(frame, accuracy_column) - chance < NEAR_CHANCE_FRACTION * (1 - chance))


def get_baseline_score(frame: pd.DataFrame, score: str) -> float:
    """Return the unedited model's mean `score`, from the frame of a sweep or of `Study.accuracy`."""
    return float(frame.get(f"baseline_{score}", frame[score]).mean())


def select_main_score(frame: pd.DataFrame) -> str:
    """Return the report's score: "logit_diff" with a foil, else "top1", or "choice" if only that is above chance."""
    if "prob_diff" in frame:
        return "logit_diff"
    return "choice" if is_near_chance(frame, "top1") and not is_near_chance(frame, "choice") else "top1"


def drop_controls(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[~frames.is_control(frame)]


def compute_relative_drops(ablations: pd.DataFrame, score: str = "top1") -> pd.DataFrame:
    """Return the drop in `score` for each layer and ablated term, as a fraction of the margin over chance."""
    rows = _validate_ablations(ablations, [score, f"baseline_{score}", "chance"])
    baseline = get_baseline_score(rows, score)
    margin = baseline - (0 if score == "logit_diff" else frames.compute_chance(rows, score))
    drops = baseline - rows.groupby(["layer", "term"])[score].mean().unstack()
    return drops * 0 if is_near_chance(rows, score) or margin <= 0 else drops / margin


@frames.validate_frame_arguments
def find_key_layer(ablations: pd.DataFrame, term: str, score: str = "log_prob") -> int:
    """Return the layer at which ablating `term` lowers `score` most. The answer's log-probability breaks ties."""
    scores = list(dict.fromkeys([score, "log_prob"]))
    rows = _validate_ablations(ablations, scores)
    if term not in set(rows.term):
        raise ValueError(f"The frame has no ablation of {term}. Ablate it too.")
    return int(rows[rows.term == term].groupby("layer")[scores].mean().sort_values(scores).index[0])


def find_key_layers(ablations: pd.DataFrame, term_count: int) -> dict[str, int]:
    """Map the `term_count` terms whose ablation lowers the main score most to the layer at which it does."""
    score = select_main_score(ablations)
    means = drop_controls(ablations).groupby(["term", "layer"])[[score, "log_prob"]].mean()
    terms = means.sort_values([score, "log_prob"]).reset_index().term.unique()[:term_count]
    return {term: find_key_layer(ablations, term, score) for term in terms}


def select_largest_terms(sizes: pd.Series) -> list[str]:
    """Return the `MAX_TERMS` terms with the largest `sizes`, in their original order."""
    largest = sizes.nlargest(MAX_TERMS).index
    return [term for term in sizes.index if term in largest]


def select_largest_rows(trace: pd.DataFrame, count: int = 300) -> pd.DataFrame:
    """Return the `count` largest node rows and edge rows of each replicate of `trace`, most of whose rows are small.

    Each position keeps at least one row, so that a figure still shows all tokens.
    """
    magnitudes = trace.estimate.fillna(trace.get("edge_estimate", 0)).abs()
    ranks = magnitudes.groupby([trace.replicate, trace.estimate.isna()]).rank(ascending=False, method="first")
    selected_rows = trace[(ranks <= count) | ~trace.duplicated(["replicate", "at"])].reset_index(drop=True)
    selected_rows.attrs = {}  # it is no longer the stored table
    return selected_rows


def select_fractions(geometry: pd.DataFrame, is_cyclic: bool) -> dict[str, str]:
    """Map each term to the fraction that locates it. `cluster_fraction` is informative only for a cyclic relation."""
    has_relation = geometry.groupby("term").cluster_null.count() > 0
    return {
        term: "cluster_fraction" if is_cyclic and is_related else "energy_fraction"
        for term, is_related in has_relation.items()
    }


def find_first_writer(trace: pd.DataFrame, term: str) -> pd.Series | None:
    """Return the earliest row of `term` in `trace` whose absolute estimate is at least half of the term's largest.

    Return None if the term is negligible by `MIN_CIRCUIT_RATIO`.
    """
    magnitudes = trace.estimate.abs()
    max_magnitude = magnitudes[trace.term == term].max()
    if not max_magnitude > MIN_CIRCUIT_RATIO * magnitudes[trace.component != "embedding"].max():
        return None
    return trace[(trace.term == term) & (magnitudes >= max_magnitude / 2)].sort_values(["layer", "token_index"]).iloc[0]


def find_onset(geometry: pd.DataFrame, fraction: str) -> pd.Series | None:
    """Return the earliest row of one term's `geometry` at which `fraction` reaches `ONSET_RATIO`, if any."""
    above_null = geometry[fraction] - (geometry.cluster_null if fraction == "cluster_fraction" else 0)
    if not above_null.max() >= MIN_PEAK_ABOVE_NULL[fraction]:
        return None
    return geometry[above_null >= ONSET_RATIO * above_null.max()].sort_values(["layer", "token_index"]).iloc[0]


@frames.validate_frame_arguments
def windows(ablations: pd.DataFrame, early: str = EARLY_TERM, late: str = LATE_TERM) -> pd.DataFrame:
    """Find the layer ranges that the paper shades in grey.

    A term matters if its ablation costs at least a quarter of the model's top-1 margin over chance. No term matters in
    a model near chance.

    Args:
        ablations: The result of `Study.ablate`.
        early: The term whose window is returned.
        late: The term whose hand-off is returned.

    Returns:
        A frame with one row per model and domain. `first` and `last` bound the contiguous layers around the largest
        cost of `early` at which it costs at least half as much. `handoff` is the first such layer of `late`. `summary`
        states both as text, with "none" for a term that does not matter.
    """
    frames.require_columns(ablations)
    cases = frames.iter_groups(ablations, frames.get_present_columns(ablations, frames.CASE_COLUMNS))
    result = pd.DataFrame([case | _find_window(rows, early, late) for case, rows in cases])
    return result.astype(dict.fromkeys(["first", "last", "handoff"], "Int64"))


def find_critical_layers(drops: pd.Series, peak_layer: int | None = None) -> list[int]:
    """Return the contiguous layers around the largest of `drops` at which the drop is at least half as large.

    Return no layers if it is below `MIN_RELATIVE_DROP`. `peak_layer` breaks a tie for the largest drop.
    """
    drops = drops.dropna()
    if drops.max() < MIN_RELATIVE_DROP:
        return []
    is_large = drops >= drops.max() / 2
    run_ids = (~is_large).cumsum()
    return drops.index[is_large & (run_ids == run_ids[drops.idxmax() if peak_layer is None else peak_layer])].tolist()


def _validate_ablations(ablations: pd.DataFrame, scores: list[str]) -> pd.DataFrame:
    """Return the non-control rows, after checking that they have one model, domain and value for each condition."""
    frames.require_columns(ablations, "layer", "term", *scores, numeric=scores)
    if varying_columns := frames.get_varying_columns(ablations, frames.CASE_COLUMNS):
        raise ValueError(f"The frame has several values of {varying_columns[0]!r}. Pass the rows of one.")
    rows = drop_controls(ablations)
    frames.reject_conflicting_rows(rows, ["layer", "term"], scores)
    return rows


def _find_window(ablations: pd.DataFrame, early: str, late: str) -> dict[str, int | str | None]:
    relative_drops = compute_relative_drops(ablations)
    for term in (early, late):
        if term not in relative_drops:
            raise ValueError(f"The frame has no ablation of {term}. Ablate it too, or pass early= and late=.")
    window = find_critical_layers(relative_drops[early])
    first = min(window, default=None)
    last = max(window, default=None)
    handoff = min(find_critical_layers(relative_drops[late]), default=None)
    window_text = f"layers {first} to {last}" if window else "none"
    handoff_text = "none" if handoff is None else f"layer {handoff}"
    summary = f"{early} window: {window_text}. Hand-off to {late}: {handoff_text}."
    return {"first": first, "last": last, "handoff": handoff, "summary": summary, "early": early, "late": late}
