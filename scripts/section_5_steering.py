"""Section 5: steering by the centroids of γ and of D (figure 4)."""

import common

import interact


def compute_tables(case):
    prompts = case.study.steer(["AB", "ABC"], per_prompt=True, **case.main)
    pooled = prompts.groupby(["layer", "term", "delta", "chance"], as_index=False).agg(
        median_delta_m3=("delta_m3", "median")
    )
    by_four = case.study.steer(["AB", "ABC"], deltas=[4], **case.main)
    return {"steer_pooled": pooled, "steer_by_4": by_four, "windows": case.windows}


def draw_figures(tables):
    return {
        "figure_04ab_steering": interact.plot.steering(tables["steer_pooled"], windows=tables["windows"]),
        "figure_04c_steered_accuracy": interact.plot.sweep({"δ = 4": tables["steer_by_4"]}, windows=tables["windows"]),
    }


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
