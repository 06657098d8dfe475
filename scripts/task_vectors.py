"""The three kinds of task vector on equal terms: which steers best, transfers, and can be read."""

from collections import defaultdict
from dataclasses import dataclass

import common
import function_vectors
import pandas as pd

import interact
from interact import fv, plot

field = interact.ModelOptions.field
METHODS = ["mean", "heads", "state"]


@dataclass(frozen=True)
class Options(function_vectors.TaskOptions):
    out: str = field("results/task-vectors", "the output directory", metavar="DIR")
    tasks: tuple = field(tuple(fv.TASKS), "built-in tasks or files", nargs="+", metavar="TASK")
    templates: tuple | None = field(None, "their names (default: all eight)", nargs="+", metavar="NAME")
    n_validation: int | None = field(None, "inputs that choose the layer and α (default: 25)", type=int, metavar="N")


def load_tasks(options):
    tasks = list(map(fv.load_task, options.tasks))
    if unknown := {name for task in tasks for name in options.templates or () if name not in task.templates}:
        raise ValueError(f"Unknown template {unknown.pop()!r}. Choose from {', '.join(tasks[0].templates)}.")
    names = [options.templates or task.templates for task in tasks]
    templates = [
        {name: task.templates[name] for name in task_names} for task, task_names in zip(tasks, names, strict=True)
    ]
    return list(map(fv.load_task, options.tasks, templates, strict=True))


def compute_tables(options, tasks, layers):
    model = options.load()
    settings = {"n_test": options.n_test, "n_validation": options.n_validation, "seed": options.seed}
    parts = defaultdict(list)
    for method in METHODS:
        study = fv.Study(model, tasks, method=method, store=options.store, memory_gb=options.memory_gb, **settings)
        for experiment in (study.transfer, study.iid, study.lens):
            parts[experiment.__name__].append(experiment(layers))
    return {name: pd.concat(frames, ignore_index=True) for name, frames in parts.items()} | {"heads": study.heads()}


def build_sections(tables):
    iid = tables["iid"]
    baselines = iid.groupby("task", sort=False)[["unsteered", "few_shot"]].mean()
    accuracy = baselines.join(iid.pivot_table("accuracy", "task", "method")[METHODS])
    accuracy.loc["all tasks"] = accuracy.mean()
    audits = {method: fv.audit(rows) for method, rows in tables["transfer"].groupby("method", sort=False)}
    tables["audit"] = pd.concat([audit.table().assign(method=method) for method, audit in audits.items()])
    verdicts = [f"{method}: {audit.verdict}" for method, audit in audits.items()]
    verdict_table = tables["lens"].pivot_table("verdict", "task", "method", "first", sort=False)
    print(accuracy.round(2), verdict_table, *verdicts, sep="\n\n")
    return {
        "own_template": ["The accuracy of each kind of vector, at its best layer and α.", accuracy.reset_index()],
        "transfer": [verdicts, plot.transfer(tables["transfer"], fits="per-task")],
        "lens": [function_vectors.LENS_CAPTION, verdict_table.reset_index(), plot.lens(tables["lens"])],
        "heads": ["The gain in the answer's probability from each head's mean output.", plot.head_map(tables["heads"])],
    }


if __name__ == "__main__":
    with Options.from_command_line(description=__doc__) as options:
        common.check_png(options)
        tables = compute_tables(options, load_tasks(options), options.chosen_layers())
        common.write_outputs(options, "task_vectors", tables, build_sections(tables))
