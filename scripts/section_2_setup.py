"""Section 2: the model's accuracy, and the ensembles on their principal components (figure 1)."""

import common

import interact


def compute_tables(case):
    accuracy = case.study.accuracy(coincident=case.main["coincident"])
    for score, paper in [("top1", "62.2 ± 5.1"), ("top3", "85.4 ± 3.3")]:
        paper_note = f" (the paper: {paper})" if case.is_main_text_setting else ""
        spread = f" ± {100 * accuracy[score].std():.1f}" if len(accuracy) > 1 else ""
        percent = 100 * accuracy[score].mean()
        print(f"{case.options.model}, {case.options.domain}, {score}: {percent:.1f}{spread}{paper_note}")
    return {"accuracy_main": accuracy, "projection_main": case.study.projection(**case.main)}


def draw_figures(tables):
    # Models differ in their layers, so each case has a figure and a slider of its own.
    cases = tables["projection_main"].groupby(["model", "domain"], sort=False)
    return {
        "figure_01_projection" + f"_{model.split('/')[-1]}_{domain}" * (len(cases) > 1): interact.plot.projection(
            points
        )
        for (model, domain), points in cases
    }


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
