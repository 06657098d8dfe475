"""Appendix B.3: the norms by difference, which show why coincident prompts are left out (table 5)."""

import common

import interact


def compute_tables(case):
    return {"table_5": case.study.norms(["AB", "BC", "CA"], case.get_key_layer("AB"))}


def draw_figures(tables):
    means = tables["table_5"].pivot_table("norm", ["model", "domain", "layer", "relation"], "label").reset_index()
    return {"table_5_norms": interact.plot.norms(tables["table_5"]), "table_5": means}


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
