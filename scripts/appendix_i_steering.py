"""Appendix I: steering by centroids (figure 16), by strength (figure 11) and pointwise (figure 17)."""

import common
import pandas as pd

import interact


def compute_tables(case):
    study = case.study
    coincident = case.appendix["coincident"]
    strengths = [
        study.steer(term, case.get_key_layer(term), alphas=[0, 0.5, 1, 1.5, 2], coincident=coincident)
        for term in ("AB", "ABC")
    ]
    return {
        "steer_all": study.steer(["AB", "ABC"], **case.appendix),
        "steer_pointwise": study.steer(["AB", "ABC"], method="pointwise", **case.appendix),
        "steer_strength": pd.concat(strengths, ignore_index=True),
    }


def draw_figures(tables):
    return {
        "figure_11_steering_strength": interact.plot.steering(tables["steer_strength"], x="alpha"),
        "figure_16_steering_map": interact.plot.steering_map(tables["steer_all"]),
        "figure_17_pointwise_steering_map": interact.plot.steering_map(tables["steer_pointwise"]),
    }


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
