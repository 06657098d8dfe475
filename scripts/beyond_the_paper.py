"""Beyond the paper: who writes each term, which relation it carries, and whether it is noise."""

import common
import pandas as pd

import interact


def compute_tables(case):
    study = case.study
    coincident = case.main["coincident"]
    seed = case.seed
    calls = {
        "relations": lambda term, layer: study.relations(term, layer, coincident=coincident),
        "components": lambda term, layer: study.attribute(term, layer),
        "neurons": lambda term, layer: study.attribute(term, layer, by="neuron").groupby("replicate").head(200),
        "knockout": lambda term, layer: study.knockout(term, layer, seed=seed, coincident=coincident),
    }
    tables = {
        name: pd.concat([call(t, case.get_key_layer(t)) for t in ("AB", "ABC")], ignore_index=True)
        for name, call in calls.items()
    }
    return tables | {
        "null": study.geometry(["AB", "BC", "CA", "ABC"], permutations=200, seed=seed, **case.main),
        "repeatability": study.repeatability(**case.main),
        "ablate_random": study.ablate(["AB", "ABC"], control=True, seed=seed, **case.main),
    }


def draw_figures(tables):
    plot = interact.plot
    return {
        "components": plot.attribution(tables["components"]),
        "neurons": plot.neurons(tables["neurons"]),
        "knockout": plot.knockout(tables["knockout"]),
        "relations": plot.relations(tables["relations"]),
        "null": plot.geometry(tables["null"], ["cluster_fraction", "mode_fraction"]),
        "repeatability": plot.repeatability(tables["repeatability"]),
        "ablate_random": plot.sweep(tables["ablate_random"], "top1"),
    }


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures, min_replicate_count=2)
