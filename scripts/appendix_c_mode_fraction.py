"""Appendix C: the mode fraction, with coincident prompts (figure 7)."""

import common

import interact


def compute_tables(case):
    return {"geometry_all": case.study.geometry(["AB", "BC", "CA", "ABC"], **case.appendix), "windows": case.windows}


def draw_figures(tables):
    return {
        "figure_07_mode_fraction": interact.plot.geometry(
            tables["geometry_all"], "mode_fraction", windows=tables["windows"]
        )
    }


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
