"""Appendix G: ablation, with coincident prompts (figures 12 and 13)."""

import common

import interact


def compute_tables(case):
    return {"ablate_all": case.study.ablate(**case.appendix), "windows": case.windows}


def draw_figures(tables):
    return {
        f"figure_{number}_ablation_{score}": interact.plot.sweep(
            {"Ablation": tables["ablate_all"]}, score, windows=tables["windows"]
        )
        for number, score in [(12, "top1"), (13, "top3")]
    }


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
