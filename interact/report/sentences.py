"""The text of the findings, and of the rules that derive them."""

from collections.abc import Callable, Iterable
from functools import partial

import pandas as pd

from interact import frames
from interact.report import findings
from interact.report.failures import Failure, FailureLog
from interact.report.results import Results

FINDINGS_HEADING = "What was found"
SCORE_DEFINITIONS = {
    "top1": "Accuracy is the share of prompts for which the answer is the likeliest of all tokens (top-1).",
    "choice": "Accuracy is the share of prompts for which the answer is likelier than every other possible answer.",
    "logit_diff": "The logit difference is the answer's log-probability less the foil's, so chance is 0. Accuracy is "
    "the share of prompts for which it is positive.",
}
ABLATION_RULE = (
    f"A term matters if removing it at some layer takes away at least {findings.MIN_RELATIVE_DROP:.0%} of the "
    "model's lead over chance. The layers named are those around the worst one at which it takes away at least half as "
    "much as there."
)
ONSET_RULES = {
    "trace": "A term is made by the earliest part of the circuit below that has at least half of its largest effect.",
    "energy_fraction": f"A term is made where it first has {findings.ONSET_RATIO:.0%} of its largest energy fraction.",
    "cluster_fraction": "A term that follows its relation is made where its cluster fraction (see below) first gets "
    f"{findings.ONSET_RATIO:.0%} of the way from what noise scores to its peak.",
}


def list_warnings(results: Results, log: FailureLog) -> list[str]:
    """Return the warnings for the top of the page. A failure is recorded in `log`, and its message is returned."""
    warning = log.call_isolated(FINDINGS_HEADING, "The comparison with chance", partial(_warn_near_chance, results))
    return [_get_text(warning)] if warning else []


def list_findings(results: Results, log: FailureLog) -> list[str]:
    """Return the findings. Each that fails is recorded in `log`, and replaced by its error message."""

    def describe[Result](subject: str, function: Callable[..., Result], *args: str) -> Result | Failure:
        return log.call_isolated(FINDINGS_HEADING, subject, partial(function, results, *args))

    def describe_term(term: str) -> str:
        predicates = []
        if _can_locate_terms(results):
            predicates.append(describe(f"The finding on where {term} is made", _describe_onset, term))
        if "ablate" in results.tables:
            predicates.append(describe(f"The finding on whether {term} matters", _describe_ablation, term))
        statements = ". It ".join(predicate for predicate in predicates if isinstance(predicate, str))
        messages = [predicate.message for predicate in predicates if isinstance(predicate, Failure)]
        return " ".join([f"{term} {statements}."] * bool(statements) + messages)

    items: list[str | Failure] = []
    if "accuracy" in results.tables:
        items.append(describe("The finding on accuracy", _describe_accuracy))
    if "patch_at" in results.tables:
        items.append(describe("The finding on patching", _describe_patching))
    terms = describe("The list of terms", select_reported_terms)
    items += [terms] if isinstance(terms, Failure) else map(describe_term, terms)
    if "replace" in results.tables:
        items.append(describe("The finding on which term is enough", _describe_replacement))
    return [_get_text(item) for item in items if item]


def describe_rules(results: Results) -> list[str]:
    """Return the descriptions of the rules that the findings in `results` use."""
    terms = select_reported_terms(results) if _can_locate_terms(results) else []
    onset_rules = [
        ONSET_RULES[rule]
        for rule in dict.fromkeys(_select_rule(results, term) for term in terms)
        if rule in ONSET_RULES
    ]
    score_definitions = (
        [SCORE_DEFINITIONS[findings.select_main_score(results.tables["accuracy"])]]
        if "accuracy" in results.tables
        else []
    )
    return [*score_definitions, *onset_rules, *[ABLATION_RULE] * ("ablate" in results.tables)]


def select_reported_terms(results: Results) -> list[str]:
    """Return the terms that the report covers: those that were ablated, or without ablations the largest."""
    if "ablate" in results.tables:
        return results.tables["ablate"].term.unique().tolist()
    geometry = results.get_table("geometry", "geometry_at")
    return findings.select_largest_terms(geometry.groupby("term", sort=False).energy_fraction.max().fillna(0))


def format_layers(layers: Iterable[int]) -> str:
    """Format `layers` as a list of ranges.

    >>> format_layers([3]), format_layers([0, 1, 2, 5, 7, 8])
    ('layer 3', 'layers 0 to 2, 5, 7 to 8')
    """
    numbers = pd.Series(sorted(layers))
    runs = numbers.groupby((numbers.diff() > 1).cumsum())
    spans = [f"{run.min()}" + (f" to {run.max()}" if len(run) > 1 else "") for _, run in runs]
    return ("layer " if len(numbers) == 1 else "layers ") + ", ".join(spans)


def format_token(at: str, token_text: str) -> str:
    """Describe the position `at` for use in a sentence.

    >>> format_token("B", " May"), format_token("B+2", " to"), format_token("-1", " is")
    ("B's token", "the token 'to' (B+2)", 'the last token')
    """
    if at == "-1":
        return "the last token"
    return f"the token {token_text.strip() or token_text!r} ({at})" if "+" in at or "-" in at else f"{at}'s token"


def _get_accuracy_and_chance(table: pd.DataFrame) -> tuple[float, float]:
    score = "top1" if findings.select_main_score(table) == "top1" else "choice"
    return findings.get_baseline_score(table, score), frames.compute_chance(table, score)


def _format_score(score: str, value: float) -> str:
    return f"the logit difference is {value:.2f}" if score == "logit_diff" else f"accuracy is {value:.0%}"


def _can_locate_terms(results: Results) -> bool:
    """Return whether to report each term's onset. In a paired design, all terms are already in the embeddings."""
    return "geometry_at" in results.tables and not results.settings["design"].get("paired")


def _get_text(item: str | Failure) -> str:
    return item.message if isinstance(item, Failure) else item


def _warn_near_chance(results: Results) -> str | None:
    table = results.tables.get("accuracy")
    if table is None or not findings.is_near_chance(table, findings.select_main_score(table)):
        return None
    accuracy, chance = _get_accuracy_and_chance(table)
    return f"This model is near chance here ({accuracy:.0%} against {chance:.0%}), so the figures mean little."


def _describe_accuracy(results: Results) -> str:
    table = results.tables["accuracy"]
    accuracy, chance = _get_accuracy_and_chance(table)
    sentence = f"The model's accuracy is {accuracy:.0%}, and chance is {chance:.0%}."
    if (score := findings.select_main_score(table)) == "logit_diff":
        sentence += f" Its logit difference is {findings.get_baseline_score(table, score):.2f}."
    return sentence


def _describe_patching(results: Results) -> str:
    """Name, for each token, the layers at which a patch recovers at least half of the effect."""
    patches = results.tables["patch_at"]
    if patches.recovered.isna().all():
        reasons = frames.get_empty_reasons(patches, ["recovered"])
        return " ".join(["The share of the effect that a patch recovers is undefined.", *reasons[:1]])
    sufficient = patches[patches.recovered >= findings.MIN_RECOVERED_FRACTION].sort_values("token_index", kind="stable")
    if sufficient.empty:
        return f"No patch at one token recovers more than {patches.recovered.max():.0%} of the effect."
    locations = [
        f"at {format_token(at, rows.token_text.iloc[0])} in {format_layers(rows.layer)}"
        for at, rows in sufficient.groupby("at", sort=False)
    ]
    return f"A patch recovers at least {findings.MIN_RECOVERED_FRACTION:.0%} of the effect {', and '.join(locations)}."


def _select_rule(results: Results, term: str) -> str:
    """Return the rule for the onset of `term`. A term can be small at its onset, so the trace precedes its energy."""
    geometry = results.tables["geometry_at"]
    rows = geometry[geometry.term == term]
    if rows[rows.energy_fraction > 0].sort_values("token_index")["at"].head(1).tolist() == [term]:
        return "slot"
    if rows.energy_fraction.hasnans and not (rows.energy_fraction > 0).any():
        return "noise"
    fraction = findings.select_fractions(rows, results.settings["design"]["cyclic"])[term]
    if fraction == "cluster_fraction" and findings.find_onset(rows, fraction) is not None:
        return "cluster_fraction"
    return "trace" if "trace_largest" in results.tables else "energy_fraction"


def _describe_onset(results: Results, term: str) -> str:
    """Return a predicate that states at which token and layer `term` first appears."""
    rule = _select_rule(results, term)
    if rule == "slot":
        return "enters with its own token"
    if rule == "noise":
        return "does not exceed the model's rounding noise at any token"
    if rule == "trace":
        if (writer := findings.find_first_writer(results.tables["trace_largest"], term)) is None:
            return "has no part in the circuit"
        token = format_token(writer["at"], writer.token_text)
        return (
            f"enters with {token}" if writer.component == "embedding" else f"is made at {token} in layer {writer.layer}"
        )
    geometry = results.tables["geometry_at"]
    if (onset := findings.find_onset(geometry[geometry.term == term], rule)) is None:
        return "stays faint at every token"
    return f"is made at {format_token(onset['at'], onset.token_text)} in layer {onset.layer}"


def _describe_ablation(results: Results, term: str) -> str:
    """Return a predicate that states at which layers ablating `term` lowers the main score."""
    ablations = results.tables["ablate"]
    score = findings.select_main_score(ablations)
    layer = findings.find_key_layer(ablations, term, score)
    worst_score_text = _format_score(
        score, findings.drop_controls(ablations).groupby(["term", "layer"])[score].mean()[term, layer]
    )
    if layers := findings.find_critical_layers(findings.compute_relative_drops(ablations, score)[term], layer):
        return f"matters at the last token in {format_layers(layers)}: without it at layer {layer}, {worst_score_text}"
    return f"does not matter at the last token: without it, {worst_score_text} at worst"


def _describe_replacement(results: Results) -> str:
    """Name the best term of `replace` at the last layer. The maximum over all layers would be biased upwards."""
    replacements = results.tables["replace"]
    score = findings.select_main_score(replacements)
    layer = replacements.layer.max()
    rows = replacements[(replacements.layer == layer) & (replacements.term != "mean")]
    term_scores = rows.groupby("term")[score].mean()
    verb = (
        "beats"
        if term_scores.max() > findings.get_baseline_score(rows, score) + frames.RESULT_ATOL
        else "does not beat"
    )
    return (
        f"At layer {layer}, the best single term to keep beside the mean is {term_scores.idxmax()}. "
        f"Then {_format_score(score, term_scores.max())}, which {verb} the unedited model."
    )
