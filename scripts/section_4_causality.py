"""Section 4: ablating each interaction, and keeping only it (figure 3)."""

import common

import interact


def compute_tables(case):
    tables = {"ablate_main": case.study.ablate(**case.main), "replace_main": case.study.replace(**case.main)}
    paper_note = " (The paper: AB at layers 15 to 17, ABC from 18.)" if case.is_main_text_setting else ""
    print(f"{case.options.model}, {case.options.domain}. {case.windows.summary.item()}{paper_note}")
    return tables | {"windows": case.windows}


def draw_figures(tables):
    panels = {"Ablation": tables["ablate_main"], "Replacement": tables["replace_main"]}
    return {"figure_03_ablation_and_replacement": interact.plot.sweep(panels, "top3", windows=tables["windows"])}


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
