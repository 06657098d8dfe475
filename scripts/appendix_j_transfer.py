"""Appendix J: transfer between domains, directly (figures 18 to 24) and after alignment (25 to 28)."""

import common

import interact

# Each figure's number, transplant, mode, terms and score.
FIGURES = [
    (18, "direct", "ablate", ["AB"], "top1"),
    (19, "direct", "ablate", ["AB"], "top3"),
    (20, "direct", "replace", ["AB"], "top1"),
    (21, "direct", "replace", ["AB"], "top3"),
    (23, "direct", "ablate", ["ABC"], "top3"),
    (24, "direct", "replace", ["ABC"], "top3"),
    (25, "aligned", "ablate", ["AB", "ABC"], "top1"),
    (26, "aligned", "ablate", ["AB", "ABC"], "top3"),
    (27, "aligned", "replace", ["AB", "ABC"], "top1"),
    (28, "aligned", "replace", ["AB", "ABC"], "top3"),
]


def compute_tables(case):
    if not case.donor:
        return {}
    study = case.study
    terms = ["AB", "ABC"]
    donor_options = {"donor": case.donor, "seed": case.seed, **case.appendix}
    kinds = ["aligned", "direct"] if case.has_all_replicates else ["direct"]
    tables = {
        f"transplant_{kind}_{mode}": study.transplant(terms, mode=mode, align=kind == "aligned", **donor_options)
        for kind in kinds
        for mode in ("ablate", "replace")
    }
    host_tables = {
        "own_ablate": study.ablate(terms, **case.appendix),
        "own_replace": study.replace(terms, **case.appendix),
    }
    return tables | host_tables | {"steer_from_donor": study.steer("AB", **donor_options)}


def draw_figures(tables):
    figures = {"figure_22_steering_from_donor": interact.plot.steering_map(tables["steer_from_donor"])}
    for number, kind, mode, terms, score in FIGURES:
        frame = tables[f"transplant_{kind}_{mode}"].loc[lambda rows, terms=terms: rows.term.isin(terms)]
        beside = tables[f"own_{mode}"].merge(frame[["model", "domain", "replicate", "term"]].drop_duplicates())
        figures[f"figure_{number}_{kind}_{mode}_{score}"] = interact.plot.sweep(
            {f"{mode}, {kind} transplant": frame}, score, beside=beside
        )
    return dict(sorted(figures.items()))


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures, min_replicate_count=2)
