"""Appendix H: replacement, with coincident prompts (figures 14 and 15)."""

import common

import interact


def compute_tables(case):
    return {"replace_all": case.study.replace(**case.appendix), "windows": case.windows}


def draw_figures(tables):
    return {
        f"figure_{number}_replacement_{score}": interact.plot.sweep(
            {"Replacement": tables["replace_all"]}, score, windows=tables["windows"]
        )
        for number, score in [(14, "top1"), (15, "top3")]
    }


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
