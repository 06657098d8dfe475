"""Appendix F: ABC after AB was ablated upstream (figure 10)."""

import common

import interact


def compute_tables(case):
    # The paper ablates where the window opens: layer 15 of 15 to 17.
    layer = case.windows["first"].fillna(case.get_key_layer("AB")).item()
    return {"handoff": case.study.handoff("AB", int(layer), **case.main), "windows": case.windows}


def draw_figures(tables):
    return {"figure_10_handoff": interact.plot.handoff(tables["handoff"], windows=tables["windows"])}


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
