"""Appendix D: the energy fraction, with coincident prompts (figure 8)."""

import common

import interact


def compute_tables(case):
    return {"geometry_all": case.study.geometry(["AB", "BC", "CA", "ABC"], **case.appendix), "windows": case.windows}


def draw_figures(tables):
    return {
        "figure_08_energy_fraction": interact.plot.geometry(
            tables["geometry_all"], "energy_fraction", windows=tables["windows"]
        )
    }


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
