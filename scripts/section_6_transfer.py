"""Section 6: transplanting and steering AB from another domain (figure 5)."""

import common

import interact


def compute_tables(case):
    if not case.donor:
        return {}
    study = case.study
    donor_options = {"donor": case.donor, "seed": case.seed, **case.main}
    return {
        "transplant_ablate_main": study.transplant("AB", mode="ablate", **donor_options),
        "transplant_replace_main": study.transplant("AB", mode="replace", **donor_options),
        "ablate_ab": study.ablate("AB", **case.main),
        "replace_ab": study.replace("AB", **case.main),
        "steer_from_donor_main": study.steer("AB", **donor_options),
    }


def draw_figures(tables):
    titles = {"Ablate and transplant": "ablate", "Replace and transplant": "replace"}
    panels = {title: tables[f"transplant_{mode}_main"] for title, mode in titles.items()}
    beside = {title: tables[f"{mode}_ab"] for title, mode in titles.items()}
    return {
        "figure_05ab_transplant": interact.plot.sweep(panels, beside=beside),
        "figure_05c_steering_from_donor": interact.plot.steering(tables["steer_from_donor_main"]),
    }


if __name__ == "__main__":
    common.main(__file__, __doc__, compute_tables, draw_figures)
