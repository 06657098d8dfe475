"""Section 3: how organised and how large each interaction is (figure 2)."""

import common

import interact


def compute_tables(case):
    return {"geometry_main": case.study.geometry(["AB", "BC", "CA", "ABC"], **case.main), "windows": case.windows}


def draw_figures(tables):
    fractions = ["mode_fraction", "energy_fraction"]
    return {"figure_02_geometry": interact.plot.geometry(tables["geometry_main"], fractions, windows=tables["windows"])}


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
