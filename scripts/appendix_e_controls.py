"""Appendix E: the geometry of three prompts without the task (figure 9). Their wording is our own."""

import common
import pandas as pd

import interact


def compute_tables(case):
    if not case.has_all_replicates:  # the controls are studies of their own
        return {}
    designs = [case.options.design(control) for control in ("non-cyclic", "off-by-1", "list")]
    frames = [
        case.options.study(case.model, design)
        .geometry(["AB", "BC", "CA", "ABC"], **case.main)
        .assign(prompt=design.name)
        for design in designs
    ]
    return {"controls": pd.concat(frames, ignore_index=True)}


def draw_figures(tables):
    controls = tables["controls"].assign(domain=lambda frame: frame.domain + ", " + frame.prompt)
    return {"figure_09_controls": interact.plot.geometry(controls)}


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
