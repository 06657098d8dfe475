"""Function vectors across templates, and the audit of their pooled correlation for Simpson's paradox."""

from collections import defaultdict
from dataclasses import dataclass, replace

import common
import pandas as pd

import interact
from interact import fv, plot

field = interact.ModelOptions.field
LENS_CAPTION = (
    "A task steers if its vectors pass the gate. It reads if, at some layer of the unsteered model, the final norm and "
    "the unembedding put the answer among the top 10 tokens for more than a tenth of the inputs, and the interval of "
    "its lead over chance is above 0."
)


@dataclass(frozen=True)
class TaskOptions(interact.ModelOptions):
    model: str = field("HuggingFaceTB/SmolLM2-360M", "a hub name or a directory", metavar="NAME")
    n_test: int | None = field(None, "test inputs (default: 50, or fewer in a small task)", type=int, metavar="N")
    png: bool = field(False, "also write each figure as a PNG, which needs the png extra", action="store_true")


@dataclass(frozen=True)
class Options(TaskOptions):
    method: str = field("mean", "the kind of vector", choices=["mean", "heads", "state"])
    out: str = field("results/function-vectors", "the output directory", metavar="DIR")
    compare: str | None = field(None, "a second model to draw beside it, such as its instruct version", metavar="NAME")
    chat: bool = field(False, "use the chat template, on the second model if there are two", action="store_true")
    tasks: tuple = field(tuple(fv.TASKS[:3]), "built-in tasks or files", nargs="+", metavar="TASK")
    protocol: str = field("default", "post reproduces the post's method, flaws included", choices=["default", "post"])
    post: bool = field(
        False, "the post's full setting: its protocol, on Llama-3.1-8B and its instruct version", action="store_true"
    )


def compute_tables(options, tasks):
    model = options.load()
    settings = {"chat": options.chat, "seed": options.seed, "store": options.store, "memory_gb": options.memory_gb}
    settings["method"] = options.method
    study = fv.Study(model, tasks, protocol=options.protocol, n_test=options.n_test, **settings)
    layers = options.chosen_layers()
    tables = {"transfer": study.transfer(layers), "iid": study.iid(layers), "patching": study.patching(layers)}
    tables["lens"] = study.lens(layers)
    # The post blames its high cosines on inputs that all templates share. Distinct ones need a larger task.
    alignments = []
    for task in tasks:
        for extraction in ("shared", "distinct"):
            try:
                alignment_study = fv.Study(model, [task], extraction=extraction, n_test=2, n_validation=1, **settings)
            except ValueError as reason:
                print(f"Leaving out {extraction} extraction inputs. {reason}")
            else:
                alignments.append(alignment_study.alignment().assign(extraction=extraction))
    tables["alignment"] = pd.concat(alignments).query("source < target")
    return {name: table.assign(model=options.model_label + " (chat)" * options.chat) for name, table in tables.items()}


def build_sections(tables):
    audits = {model: fv.audit(rows) for model, rows in tables["transfer"].groupby("model", sort=False)}
    tables["audit"] = pd.concat([audit.table().assign(model=model) for model, audit in audits.items()])
    tables["dissociations"] = (
        tables["transfer"].groupby("model", sort=False).apply(fv.dissociations).reset_index(level=0)
    )
    verdicts = [
        f"{model}: {audit.verdict} Cosine adds {audit.added_r2:.3f} to R² beyond the task."
        for model, audit in audits.items()
    ]
    print(*verdicts, sep="\n")
    gate = tables["iid"][
        ["model", "task", "task_lift", "task_lift_low", "task_lift_high", "passes_gate"]
    ].drop_duplicates()
    return {
        "verdict": [verdicts, tables["audit"]],
        "own_template": ["Whether each vector steers at all, at its best layer and α.", gate, plot.iid(tables["iid"])],
        "lens": [
            LENS_CAPTION,
            tables["lens"][["model", "task", "verdict"]].drop_duplicates(),
            plot.lens(tables["lens"]),
        ],
        "pooled_fit": ["Every pair of templates at every layer, gated or not.", plot.transfer(tables["transfer"])],
        "per_task_fits": [plot.transfer(tables["transfer"], fits="per-task")],
        "dissociations": ["Pairs with a cosine above 0.8 and an accuracy below 0.4.", tables["dissociations"]],
        "transfer_map": [plot.transfer_map(tables["transfer"])],
        "alignment": [
            "With the same extraction inputs in every template, and with different ones.",
            plot.alignment(tables["alignment"]),
        ],
        "patching": [
            "The last token's residual is copied from the source's few-shot run.",
            plot.patching(tables["patching"]),
        ],
    }


if __name__ == "__main__":
    with Options.from_command_line(description=__doc__) as options:
        common.check_png(options)
        if options.post and options.revision:
            raise ValueError("--revision applies to --model, which --post replaces. Omit one of them.")
        if options.post:
            base = "meta-llama/Llama-3.1-8B"
            options = replace(options, model=base, compare=f"{base}-Instruct", protocol="post")
        runs = (
            [replace(options, chat=False), replace(options, model=options.compare, revision=None)]
            if options.compare
            else [options]
        )
        tasks = list(map(fv.load_task, options.tasks))
        parts = defaultdict(list)
        for run in runs:
            run.chosen_layers()  # a wrong name or layer is refused before any model runs
        for run in runs:
            for name, table in compute_tables(run, tasks).items():
                parts[name].append(table)
        tables = {name: pd.concat(frames, ignore_index=True) for name, frames in parts.items()}
        common.write_outputs(options, "function_vectors", tables, build_sections(tables))
