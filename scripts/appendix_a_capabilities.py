"""Appendix A: accuracy by γ (figure 6) and overall (table 4)."""

import common

import interact


def compute_tables(case):
    coincident = case.appendix["coincident"]
    overall = case.study.accuracy(coincident=coincident)[["top1", "top3"]].agg(["mean", "std"]).T
    return {
        "accuracy_gamma": case.study.accuracy("gamma", coincident=coincident),
        "table_4": overall.reset_index(names="score"),
    }


def draw_figures(tables):
    return {"figure_06_accuracy": interact.plot.accuracy(tables["accuracy_gamma"]), "table_4": tables["table_4"]}


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
