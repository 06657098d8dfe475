"""The report's page, for readers who know neither the design nor the method. Each section reads its own tables."""

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from interact import notation, plot
from interact.plot.html import Document
from interact.plot.style import escape_text, isolate_colours
from interact.report import findings, sentences
from interact.report.failures import FailureLog, select_bugs
from interact.report.results import RenderedPage, Results
from interact.report.sentences import format_layers
from interact.report.writer import SectionWriter

REST_TERM = "rest"
CITATION = (
    "The method is that of Liu et al., Causal and Interpretable Structures in LLM Compositional Tasks, arXiv "
    "2609.35970."
)


@dataclass(frozen=True)
class Section:
    heading: str
    write: Callable[[Results, SectionWriter], None]
    parts: tuple[str, ...] = ()
    """The tables and other parts of the run whose failures it reports."""
    needs_table: bool = True
    """Whether `write` runs only if a table of `parts` exists. With no table and no failure, the section is omitted."""


def render_page(results: Results) -> RenderedPage:
    """Render the page. Its bytes depend only on `results`, and a part that fails is replaced by its cause."""
    name = textwrap.shorten(results.settings["design"]["name"], 80, placeholder="…")
    document = Document(f"{results.settings['model']} on {name}")
    log = FailureLog(results.failures)
    with isolate_colours():
        for section in SECTIONS:
            messages = [failure.message for failure in results.failures if failure.part in section.parts]
            has_content = not section.needs_table or any(part in results.tables for part in section.parts)
            if not (has_content or messages):
                continue
            writer = SectionWriter(document, log, section.heading)
            for message in messages:
                document.add_notice(message)
            if has_content:
                writer.evaluate("This section", partial(section.write, results, writer))
    warnings = sentences.list_warnings(results, log)
    if select_bugs(log.failures):
        warnings.append("This report is incomplete. Each part that failed is replaced by its error.")
    return RenderedPage(document.render(warnings), log.failures)


def _write_setup(results: Results, writer: SectionWriter) -> None:
    if example := results.about["example"]:
        writer.add_block("The model read prompts like this one.")
        writer.add_block(pd.DataFrame([example]))
        if "foil" in example:
            writer.add_block("The foil is the wrong answer that the right one is compared with.")
    for describe in (
        _describe_template,
        _list_factors,
        _describe_prompt_count,
        _describe_bos_rule,
        _define_terms,
        _describe_layer_coverage,
    ):
        writer.add_text(describe, results)
    if results.about["left_out"]:
        writer.add_block(results.about["left_out"])


def _describe_template(results: Results) -> str:
    design = results.settings["design"]
    if design.get("paired"):
        return (
            "They come in pairs: a clean prompt, and a corrupted one that lacks what the answer depends on. What "
            "varies between prompts is called a factor."
        )
    template = design.get("templates", [design["template"]])[0].replace("\n", "\\n")
    return f"They come from the template “{template}”. What varies between them is called a factor."


def _list_factors(results: Results) -> pd.DataFrame:
    factors = results.settings["design"]["factors"]
    return pd.DataFrame({"factor": list(factors), "values": list(map(_format_levels, factors.values()))})


def _describe_bos_rule(results: Results) -> str:
    """Return the stored sentence. Earlier releases stored only `prepend_bos`."""
    prepend_bos = results.settings["prepend_bos"]
    fallback = f"{'A' if prepend_bos else 'No'} BOS token is prepended to each prompt ({prepend_bos=})."
    rule = results.settings.get("bos_rule", fallback)
    return f"{rule} BOS is the beginning-of-sequence token, which can change every score."


def _format_levels(values: list[Any]) -> str:
    """Join `values` with commas, truncated to 10 if there are more than 12."""
    displayed_values = values if len(values) <= 12 else [*values[:10], f"and {len(values) - 10:,} more"]
    return ", ".join(map(str, displayed_values))


def _describe_prompt_count(results: Results) -> str:
    design = results.settings["design"]
    grid_size = math.prod(map(len, design["factors"].values()))
    cell_count = design.get("cells", grid_size)
    parts = [
        f"There are {cell_count:,} prompts, "
        + ("one for each combination." if cell_count == grid_size else f"of {grid_size:,} combinations.")
    ]
    if (replicate_count := len(design["replicates"])) > 1:
        parts.append(
            f"Each is run in {replicate_count} wordings, or replicates. Lines in the figures are their means, and the"
        )
        parts.append("pale band around a line holds the central 80% of them.")
    if design["cyclic"]:
        parts.append("The values lie on a cycle, and prompts that repeat a value are not scored or measured.")
    if design.get("paired"):
        parts.append("Accuracy and edits are scored on the clean prompts, against their answers.")
    elif "accuracy" in results.tables and (scored_count := results.tables["accuracy"].n.iloc[0]) < cell_count:
        parts.append(f"That leaves {scored_count:,}.")
    return " ".join(parts)


def _define_terms(results: Results) -> str:
    factors = list(results.settings["design"]["factors"])
    terms = results.get_table("geometry", "geometry_at", "ablate").term.unique().tolist()
    parts = [
        "At each token and layer, the model holds a vector of activations, its residual stream. Over all prompts, that",
        "splits exactly into a mean and some terms. A term is the part that depends on certain factors and on no",
        f"others: the term {factors[0]} is what changes with {factors[0]} alone.",
    ]
    if results.settings["design"].get("paired"):
        parts.append("The term version is the part of the difference between clean and corrupted that all pairs share,")
        parts.append("and pair:version is the rest of each pair's difference. Tokens are counted from the prompt's end")
        parts.append("and named after the first prompt's, so the same column can hold other words in other pairs.")
    elif interaction := next((term for term in terms if term not in (*factors, REST_TERM)), None):
        parts.append(
            f"A term of several factors, such as {interaction}, is their interaction: what remains when the terms of"
        )
        parts.append("fewer factors are taken away. It is there only where the model has combined them.")
    if REST_TERM in terms and REST_TERM not in factors:
        parts.append(f"The term “{REST_TERM}” holds all higher interactions together.")
    return " ".join(parts)


def _describe_layer_coverage(results: Results) -> str:
    edited_layers = set(results.get_table("ablate", "replace", "projection", "geometry").layer)
    if (layer_count := results.about["n_layers"]) is None:
        return f"Layers count from 0. This report covers only {format_layers(edited_layers)}."
    sentence = f"The model has {layer_count} layers, counted from 0."
    if not (skipped_layers := set(range(layer_count)) - edited_layers):
        return f"{sentence} All are covered."
    return f"{sentence} All are measured, but the edits and the scatter leave out {format_layers(skipped_layers)}."


def _write_findings(results: Results, writer: SectionWriter) -> None:
    if items := sentences.list_findings(results, writer.log):
        writer.add_block(items)
        writer.add_text(lambda: " ".join(sentences.describe_rules(results)))
    else:
        writer.add_block("This report has no table to draw a finding from.")


def _select_reported_rows(results: Results, writer: SectionWriter, table_name: str) -> pd.DataFrame:
    """Return the table's rows for the reported terms, or for its first terms if those cannot be determined."""
    table = results.tables[table_name]
    terms = writer.evaluate("The list of terms", partial(sentences.select_reported_terms, results))
    return table[table.term.isin(terms or table.term.unique()[: findings.MAX_TERMS])]


def _write_token_geometry(results: Results, writer: SectionWriter) -> None:
    rows = _select_reported_rows(results, writer, "geometry_at")
    is_interaction = ~rows.term.isin(list(results.settings["design"]["factors"]))
    writer.add_block(
        "Each panel is a term, with the tokens across and the layers upwards. Darker means more of it. The words are "
        "those of the first prompt, with the template's names in bold. That a term is there does not yet show that the "
        "model uses it."
    )
    fractions = rows.term.map(findings.select_fractions(rows, results.settings["design"]["cyclic"]))
    defined_fractions = set()
    for (fraction, _), group_rows in rows.groupby([fractions, is_interaction]):
        if fraction not in defined_fractions:
            defined_fractions.add(fraction)
            writer.add_text(_define_fraction, fraction, group_rows)
        writer.add_figure(plot.token_map, group_rows, fraction)


def _define_fraction(fraction: str, rows: pd.DataFrame) -> str:
    if fraction == "energy_fraction":
        return "The energy fraction is a term's size: its share of all that varies between the prompts at that place."
    if fraction == "held_out_energy_fraction":
        return "With prompts missing, a term also takes up some noise. The held-out energy fraction leaves that out."
    relations = ", ".join(
        f"{relation} for {term}" for term, relation in rows.groupby("term", sort=False).relation.first().items()
    )
    return (
        f"A term's relation is a number of steps on the cycle that it may stand for: {relations}. The cluster fraction "
        "is the share of the term's variance that this explains. At 1, the term depends on nothing else."
    )


def _write_circuit(results: Results, writer: SectionWriter) -> None:
    trace = results.tables["trace_largest"]
    if not trace[trace.component != "embedding"].estimate.any():
        writer.add_block("No head or MLP changes the score.")
        return
    writer.add_text(_describe_nodes, trace)
    writer.add_text(_describe_edges, trace)
    writer.add_figure(plot.circuit, trace)


def _describe_nodes(trace: pd.DataFrame) -> str:
    score_names = {"log_prob": "the answer's log-probability", "logit_diff": "the logit difference"}
    return (
        "Each layer has attention heads, which move information between tokens, and an MLP, which works on one token. "
        "“8.6” is head 6 of layer 8. Each circle is one of them at one token, in the first wording. Its area is how "
        f"much {score_names[trace.score.iloc[0]]} changes without its terms, and its colour is the term that counts "
        "most."
    )


def _describe_edges(trace: pd.DataFrame) -> str:
    verified_rows = trace.dropna(subset="effect")
    close_count = ((verified_rows.estimate - verified_rows.effect).abs() <= verified_rows.effect.abs() / 4).sum()
    return (
        "A line leads to a later part that reads what it wrote. A head reads as a query to choose where it looks, as a "
        "key to be chosen, and as a value to carry something on. The logits are the model's output. The sizes are "
        f"estimates from one gradient. The {len(verified_rows)} largest were checked by real edits, and "
        f"{close_count} of those were within a quarter of the real effect. Hover for the numbers."
    )


def _write_patching(results: Results, writer: SectionWriter) -> None:
    writer.add_block(
        "The corrupted prompt gets the clean prompt's residual stream at one token, after one layer, and the model "
        "runs on. The effect is the difference between the two prompts' unedited scores. A patch that recovers all of "
        "it (1) restores the clean prompt's score, and one that recovers none (0) changes nothing."
    )
    writer.add_figure(plot.token_map, results.tables["patch_at"])


def _write_edits(results: Results, writer: SectionWriter) -> None:
    titles = {"ablate": "Without one term", "replace": "With only the mean and one term"}
    panels = {title: results.tables[name] for name, title in titles.items() if name in results.tables}
    table = results.get_table(*titles)
    paragraph = (
        "The last token's residual stream is edited after one layer, and the model runs on. In one panel a term is "
        "removed: where its line dips, the model needs it. In the other all else but the mean is removed: where the "
        "line stays high, that term is enough. “Unedited” is the model as it is."
    )
    if "control" in table:
        paragraph += " “Random” moves each prompt as far in a random direction."
    windows, caption = writer.evaluate("The shading", partial(_get_shading, results)) or (None, "")
    writer.add_block(paragraph + caption)
    writer.add_figure(plot.sweep, panels, findings.select_main_score(table), windows=windows)


def _get_shading(results: Results) -> tuple[pd.DataFrame | None, str]:
    """Return the windows to shade and their caption, if the design is cyclic and has the paper's terms."""
    ablations = results.tables.get("ablate")
    early, late = notation.EARLY_TERM, notation.LATE_TERM
    if ablations is None or not results.settings["design"]["cyclic"] or not {early, late} <= set(ablations.term):
        return None, ""
    windows = findings.windows(ablations)
    if findings.select_main_score(ablations) != "top1" or windows[["first", "handoff"]].isna().all(axis=None):
        return None, ""
    return windows, f" The light grey window is where {early} matters, and the dark hand-off where {late} begins to."


def _write_geometry(results: Results, writer: SectionWriter) -> None:
    rows = _select_reported_rows(results, writer, "geometry")
    cyclic_rows = rows[
        rows.term.map(findings.select_fractions(rows, results.settings["design"]["cyclic"])) == "cluster_fraction"
    ]
    rows_by_fraction = {"energy_fraction": rows} | ({} if cyclic_rows.empty else {"cluster_fraction": cyclic_rows})
    if "held_out_energy_fraction" in rows:
        rows_by_fraction["held_out_energy_fraction"] = rows
    windows, caption = writer.evaluate("The shading", partial(_get_shading, results)) or (None, "")
    writer.add_text(lambda: _describe_fractions(rows_by_fraction) + caption)
    writer.add_figure(plot.geometry, rows, list(rows_by_fraction), windows=windows)


def _describe_fractions(rows_by_fraction: dict[str, pd.DataFrame]) -> str:
    definitions = [_define_fraction(fraction, rows) for fraction, rows in rows_by_fraction.items()]
    if "cluster_fraction" in rows_by_fraction:
        definitions.append("A term above its dotted line does better than it would if the cycle's order were shuffled.")
    return " ".join(["This is the last token, layer by layer.", *definitions])


def _write_projection(results: Results, writer: SectionWriter) -> None:
    paragraph = (
        "The last token's activations, and some terms by themselves, are drawn in the plane in which they vary most: "
        "their first two principal components (PC). Each point is a prompt, or all prompts that share the term's "
        "factors. If the colours form groups or a ring, the vectors are organised by what the colours stand for. The "
        "slider moves through the layers."
    )
    writer.add_block(paragraph)
    writer.add_figure(plot.projection, results.tables["projection"])


def _write_accuracy_by_offset(results: Results, writer: SectionWriter) -> None:
    first, second, *_ = results.settings["design"]["factors"]
    paragraph = (
        f"The offset is the number of steps on the cycle from {first} to {second}. Top-1 asks that the answer be the "
        "likeliest token, and top-3 that it be among the three likeliest."
    )
    axis_title = f"offset, {escape_text(second)} − {escape_text(first)}"
    writer.add_block(paragraph)
    writer.add_figure(lambda: plot.accuracy(results.tables["accuracy_by_gamma"]).update_xaxes(title_text=axis_title))


def _write_relations(results: Results, writer: SectionWriter) -> None:
    paragraph = (
        "Every sum and difference of a term's factors on the cycle is tried as its relation. A bar is the share of the "
        "term's variance that one explains, with the total at its end. The colours split that by frequency: at "
        "frequency k, the values lie on a ring that goes round k times for each turn of the cycle."
    )
    writer.add_text(lambda: paragraph + _describe_key_layers(results, "relations"))
    writer.add_figure(plot.relations, results.tables["relations"])


def _write_attribution(results: Results, writer: SectionWriter) -> None:
    paragraph = (
        "The residual stream is the sum of the embedding and of all heads and MLPs so far, so each term splits among "
        "them, in shares that total 1. “L8.H6” is head 6 of layer 8. A negative share works against the term."
    )
    writer.add_text(lambda: paragraph + _describe_key_layers(results, "attribute"))
    writer.add_figure(plot.attribution, results.tables["attribute"])


def _describe_key_layers(results: Results, table_name: str) -> str:
    """Return a sentence that says so if each term of the table is at its key layer, and otherwise an empty string."""
    if (ablations := results.tables.get("ablate")) is None:
        return ""
    score = findings.select_main_score(ablations)
    layers = results.tables[table_name].groupby("term").layer.first()
    are_key_layers = all(findings.find_key_layer(ablations, term, score) == layer for term, layer in layers.items())
    return " Each term is taken at the layer where removing it costs most." * are_key_layers


def _write_neurons(results: Results, writer: SectionWriter) -> None:
    table = results.tables["attribute_by_neuron"]
    if "cluster_fraction" not in table or table.cluster_fraction[table.kind == "neuron"].isna().any():
        writer.add_block("The same, with each MLP split into its neurons. “L8.N6” is neuron 6 of layer 8.")
        writer.add_figure(plot.attribution, table)
        return
    paragraph = (
        "Each point is one of an MLP's neurons. Further right it writes more of the term, and further up its activity "
        "follows the term's relation more closely. On a cycle, its colour is its main frequency."
    )
    writer.add_block(paragraph)
    writer.add_figure(plot.neurons, table)


def _write_knockouts(results: Results, writer: SectionWriter) -> None:
    table = results.tables["knockout"]
    paragraph = (
        "The term is removed only from the k heads and MLPs with the largest shares, and for comparison from k random "
        "ones. If the first line falls and the second does not, those few carry it."
    )
    writer.add_block(paragraph)
    writer.add_figure(plot.knockout, table, findings.select_main_score(table))


def _write_repeatability(results: Results, writer: SectionWriter) -> None:
    paragraph = (
        "The repeatable fraction is the share of a term at the last token that is the same in different wordings. "
        "Near 1 it belongs to the factors, and near 0 it is an accident of the wording."
    )
    writer.add_block(paragraph)
    writer.add_figure(plot.repeatability, _select_reported_rows(results, writer, "repeatability"))


def _write_settings(results: Results, writer: SectionWriter) -> None:
    settings = results.settings
    names = ["model", "revision", "class", "dtype", "prepend_bos", "whole_answers", "chat_date"]
    displayed_settings = {name: settings[name] for name in names if name in settings}
    design = settings["design"]
    displayed_settings |= {"replicates": design["replicates"]} if any(design["replicates"]) else {}
    displayed_settings |= {} if design["seed"] is None else {"seed": design["seed"]}
    displayed_settings |= settings["versions"]
    writer.add_block(
        pd.DataFrame({"setting": list(displayed_settings), "value": list(map(str, displayed_settings.values()))})
    )
    writer.add_block(CITATION)


SECTIONS = [
    Section("What was run", _write_setup, ("example", "terms"), needs_table=False),
    Section(sentences.FINDINGS_HEADING, _write_findings, ("accuracy",), needs_table=False),
    Section("Where each term is made", _write_token_geometry, ("geometry_at",)),
    Section("The circuit", _write_circuit, ("trace_largest",)),
    Section("Where a patch restores the answer", _write_patching, ("patch_at",)),
    Section("Which terms the model uses", _write_edits, ("ablate", "replace")),
    Section("How large and how organised the terms are", _write_geometry, ("geometry",)),
    Section("The prompts in the plane", _write_projection, ("projection",)),
    Section("Accuracy by offset", _write_accuracy_by_offset, ("accuracy_by_gamma",)),
    Section("Which relation each term carries", _write_relations, ("relations",)),
    Section("Which components write each term", _write_attribution, ("attribute",)),
    Section("Which neurons write each term", _write_neurons, ("attribute_by_neuron",)),
    Section("Without those components", _write_knockouts, ("knockout",)),
    Section("What repeats across wordings", _write_repeatability, ("repeatability",)),
    Section("Settings", _write_settings, needs_table=False),
]
