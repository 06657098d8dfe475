"""At which token and layer AB and ABC are made, and where the model uses them.

Without --layers, it measures every layer, and edits every second one, since an edit at B reruns all later tokens.
"""

import common

import interact

TERMS = ["AB", "ABC"]
POSITIONS = ["B", "C-1", "C", -1]
"""Where AB can first exist, a token that only lies between, where ABC can first exist, and the last."""
DELTA = 2


def compute_tables(case):
    study = case.study
    measured = case.main | {"layers": case.options.layers}
    swept = case.main | {"layers": case.options.layers or range(1, case.model.cfg.n_layers, 2)}
    tables = {
        "made": study.geometry(TERMS, at="all", **measured),
        "used": study.ablate(TERMS, at=POSITIONS, **swept),
        "steered": study.steer("AB", at=["B", -1], deltas=DELTA, **swept),
    }
    if case.donor:
        tables["transplanted"] = study.transplant("AB", at=["B", -1], donor=case.donor, seed=case.seed, **swept)
    return tables


def draw_figures(tables):
    plot = interact.plot
    figures = {
        "made": plot.token_map(tables["made"], "cluster_fraction"),
        "used": plot.token_map(tables["used"], "top1"),
        "steered": plot.sweep(tables["steered"], "top1", by="at"),
    }
    if "transplanted" in tables:
        grafts = tables["transplanted"]
        ablations = tables["used"][(tables["used"].term == "AB") & tables["used"]["at"].isin(grafts["at"])]
        figures["transplanted"] = plot.sweep(grafts, "top1", by="at", beside=ablations)
    return figures


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
