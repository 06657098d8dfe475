"""The circuit for one of the paper's domains. It covers all layers."""

import common

import interact
from interact.report.findings import select_largest_rows


def compute_tables(case):
    trace = case.study.trace(score="logit_diff", edges=True, coincident=case.main["coincident"])
    return {"cycle_trace": select_largest_rows(trace)}


def draw_figures(tables):
    return {"cycle": interact.plot.circuit(tables["cycle_trace"])}


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
