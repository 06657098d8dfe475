"""What the paper's scripts share: their options, the loop over models and domains, and the writing of results.

A script has two functions. `compute_tables(case)` returns its tables for one model and domain, and
`draw_figures(tables)` its figures from the joined tables. All scripts share one store, so none repeats the work of
another.
"""

import importlib.util
import io
from collections import defaultdict
from contextlib import redirect_stdout
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

import interact
from interact.report.findings import find_key_layer
from interact.storage.workers import get_worker_info

PAPER_MODELS = [
    "meta-llama/Llama-3.2-3B",
    "meta-llama/Llama-3.1-8B",
    "Qwen/Qwen2.5-7B",
    "Qwen/Qwen3-8B-Base",
    "google/gemma-2-9b",
    "google/gemma-3-12b-pt",
    "mistralai/Mistral-Small-24B-Base-2501",
]
DONORS = {"months": "hours", "hours": "months", "weekdays": "music", "music": "weekdays"}


@dataclass(frozen=True)
class Options(interact.Options):
    out: str = interact.Options.field("results/paper", "the output directory, which the scripts share", metavar="DIR")
    paper: bool = interact.Options.field(
        False, "the paper's seven models, four domains and 10 replicates", action="store_true"
    )
    coincident: str | None = interact.Options.field(
        None, "whether to keep prompts that repeat a value (default: as in the paper)", choices=["keep", "drop"]
    )
    png: bool = interact.Options.field(
        False, "also write each figure as a PNG, which needs the png extra", action="store_true"
    )


class Case:
    """One model on one domain."""

    def __init__(self, options, study, donor):
        self.options = options
        self.model = study.model
        self.layers = options.chosen_layers()
        self.seed = options.seed
        self.study = study
        self.donor = donor
        self.has_all_replicates = True
        # The main text leaves coincident prompts out, and the appendices keep them.
        self.main = {"layers": self.layers, "coincident": options.coincident == "keep"}
        self.appendix = {"layers": self.layers, "coincident": options.coincident != "drop"}
        self.is_main_text_setting = "llama-3.1-8b" in options.model.lower() and options.domain == "months"

    @cached_property
    def ablations(self):
        return self.study.ablate(["AB", "ABC"], **self.main)

    @cached_property
    def windows(self):
        return interact.windows(self.ablations)

    def get_key_layer(self, term):
        return find_key_layer(self.ablations, term)

    def by_replicate(self):
        """Yield a case per replicate if their KV caches do not fit together. They share this case's key layers."""
        for study in self.study.by_replicate():
            replicate_case = copy(self)
            replicate_case.ablations = self.ablations
            replicate_case.study = study
            replicate_case.has_all_replicates = False
            yield replicate_case


def build_designs(options):
    """Return the design of each domain that the tokenizer supports, without loading the model's weights."""
    designs = {}
    for domain in DONORS if options.paper else [options.domain, DONORS[options.domain]]:
        try:
            designs[domain] = replace(options, domain=domain).design()
        except ValueError as reason:
            if domain != "hours" or (options.domain == "hours" and not options.paper):
                raise
            print(f"Leaving out hours, and so the transfer between months and hours. {reason}")
    return designs


def run_scripts(description, scripts, min_replicate_count=1):
    """Run `scripts`, which maps each script's name to its `compute_tables` and `draw_figures`."""
    with Options.from_command_line(description=description) as base_options:
        check_png(base_options)
        if base_options.replicates is not None and base_options.replicates < min_replicate_count:
            raise ValueError(f"This script compares replicates, so it needs at least {min_replicate_count}.")
        model_options = [base_options]
        if base_options.paper and base_options.revision:
            raise ValueError("--revision applies to one --model. Omit it with --paper.")
        if base_options.paper:
            model_options = [
                replace(base_options, model=name, replicates=base_options.replicates or 10) for name in PAPER_MODELS
            ]
        tables = {name: defaultdict(list) for name in scripts}
        for options, designs, _ in [(item, build_designs(item), item.chosen_layers()) for item in model_options]:
            model = options.load()
            studies = {domain: options.study(model, design) for domain, design in designs.items()}
            for domain in designs if options.paper else [options.domain]:
                case = Case(replace(options, domain=domain), studies[domain], studies.get(DONORS[domain]))
                if len(scripts) > 1:
                    fill_store(case, [compute_tables for compute_tables, _ in scripts.values()])
                for name, (compute_tables, _) in scripts.items():
                    for title, table in compute_tables(case).items():
                        tables[name][title].append(label_table(table, options.model_label, domain))
            del model, studies, case
        for name, (_, draw_figures) in scripts.items():
            if joined := {title: pd.concat(parts, ignore_index=True) for title, parts in tables[name].items()}:
                write_outputs(
                    base_options, name, joined, {title: [figure] for title, figure in draw_figures(joined).items()}
                )


def fill_store(case, table_functions):
    """Finish one replicate before the next, so that each script need not capture all of them again."""
    with redirect_stdout(io.StringIO()):  # the scripts report once they have all replicates
        for replicate_case in case.by_replicate():
            for compute_tables in table_functions:
                compute_tables(replicate_case)


def label_table(table, model, domain):
    return pd.DataFrame({"model": model, "domain": domain} | dict(table.drop(columns="model", errors="ignore")))


def check_png(options):
    if options.png and importlib.util.find_spec("kaleido") is None:
        raise ValueError('--png needs kaleido. In a clone, install it with: pip install ".[png]"')


def main(file, description, compute_tables, draw_figures, min_replicate_count=1):
    run_scripts(description, {Path(file).stem: (compute_tables, draw_figures)}, min_replicate_count)


def round_tables(content):
    """Round the frames in a section's content, which is one block or a list of blocks, for display."""
    if isinstance(content, list | tuple):
        return list(map(round_tables, content))
    return content.round(3) if isinstance(content, pd.DataFrame) else content


def write_outputs(options, name, tables, sections):
    """Write each table as CSV and the sections as one page. With --png, also write each figure as a PNG."""
    if not get_worker_info().is_first:
        return
    output_directory = options.folder
    store = options.store
    for title, table in tables.items():
        store.publish(output_directory / f"{title}.csv", table)
    for title, blocks in sections.items():
        for block in blocks if options.png else ():
            if hasattr(block, "to_image"):
                store.publish(output_directory / f"{title}.png", block.to_image("png", scale=1.25))
    titled_sections = {title.replace("_", " ").capitalize(): round_tables(blocks) for title, blocks in sections.items()}
    store.publish(
        output_directory / f"{name}.html", interact.plot.page(name.replace("_", " ").capitalize(), titled_sections)
    )
    print(f"Wrote {output_directory / name}.html")
