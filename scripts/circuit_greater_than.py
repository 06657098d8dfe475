"""GPT-2's circuit for greater-than, beside that of Hanna et al. (arXiv 2305.00586)."""

import common
import pandas as pd
import published_circuits
import torch
from published_circuits import parse_roles, rank_components, select_heads

import interact
from interact.report.findings import select_largest_rows

COMPONENT_ROLES = parse_roles({"head": "5.1, 5.5, 6.9, 7.10, 8.8, 8.11, 9.1", "MLP": "MLP 8, MLP 9, MLP 10, MLP 11"})
SCORE = "prob_diff"
STEP_COUNT = 5

design = interact.Design(
    "The {noun} lasted from the year 13{yy} to the year 13",
    factors={"noun": ["war", "siege", "reign", "journey"], "yy": [13, 22, 27, 34, 38, 43, 47, 52]},
    answer=lambda yy: range(yy + 1, 100),
    foil=lambda yy: [f"{year:02d}" for year in range(yy + 1)],
    space=False,
)


def get_published_ranks(table):
    """Return the ranks of the published heads among all heads, and of the published MLPs among all MLPs."""
    mlps = table[table.component.str.endswith("MLP")]
    rankings = (select_heads(table), mlps.set_axis(range(1, len(mlps) + 1)))
    return {name: rank for ranking in rankings for rank, name in ranking.component.items() if name in COMPONENT_ROLES}


def compute_integrated_trace(study):
    """Trace the year's term at the last token, averaging the gradient as the term is removed from the input."""
    model = study.model
    tokens = torch.tensor(study.prompts().token_ids.tolist(), device=model.cfg.device)
    years = model.to_tokens([f"{year:02d}" for year in range(100)], prepend_bos=False)[:, 0]
    signs = torch.where(torch.arange(100) > torch.tensor(study.prompts().yy.tolist())[:, None], 1, -1).to(years.device)
    names = [
        f"blocks.{layer}.{hook}" for layer in range(model.cfg.n_layers) for hook in ("attn.hook_z", "hook_mlp_out")
    ]

    def compute_year_term(activations):
        term = interact.decompose(activations.detach().unflatten(0, design.shape), design.names)["yy"]
        return term.expand(*design.shape, *activations.shape[1:]).flatten(0, 1)

    def compute_gradients(removed_fraction):
        activations = {}
        hooks = [
            (
                "blocks.0.hook_resid_pre",
                lambda resid, hook: (resid - removed_fraction * compute_year_term(resid)).requires_grad_(),
            )
        ]
        hooks += [(name, lambda value, hook, name=name: activations.update({name: value})) for name in names]
        probabilities = model.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1].softmax(-1)
        outputs = [activations[name] for name in names]
        return outputs, torch.autograd.grad((probabilities[:, years] * signs).sum(1).mean(), outputs)

    unedited, _ = compute_gradients(0)
    steps = [compute_gradients((step + 0.5) / STEP_COUNT)[1] for step in range(STEP_COUNT)]
    rows = []
    for index, (output, *gradients) in enumerate(zip(unedited, *steps, strict=True)):
        estimates = -(compute_year_term(output) * sum(gradients) / STEP_COUNT)[:, -1].sum((0, -1))
        parts = [f"H{head}" for head in range(len(estimates))] if estimates.ndim else ["MLP"]
        rows += zip((f"L{index // 2}.{part}" for part in parts), estimates.flatten().tolist(), strict=True)
    return pd.DataFrame(rows, columns=["component", "estimate"]).assign(replicate=0, at="-1", term="yy")


if __name__ == "__main__":
    with published_circuits.Options.from_command_line(description=__doc__) as options:
        study = options.study(design)
        trace = study.trace(score=SCORE, edges=True)
        site_options = {"components": ["heads", "mlps"], "at": -1}
        ablations = study.ablate("yy", **site_options)
        patches = study.patch("yy", score=SCORE, **site_options).assign(term="yy")
        for scan in (ablations, patches):
            scan["effect"] = scan[SCORE] - scan[f"baseline_{SCORE}"]
        methods = {
            "trace": rank_components(trace.query("at == '-1' and term == 'yy'"), "estimate", COMPONENT_ROLES),
            "trace of logit_diff": rank_components(study.trace("yy", at=-1, verify=0), "estimate", COMPONENT_ROLES),
            "integrated": rank_components(compute_integrated_trace(study), "estimate", COMPONENT_ROLES),
            "exact ablations": rank_components(ablations, "effect", COMPONENT_ROLES),
            "exact patches": rank_components(patches, "effect", COMPONENT_ROLES),
        }
        table = pd.DataFrame({method: get_published_ranks(ranking) for method, ranking in methods.items()}).loc[
            list(COMPONENT_ROLES)
        ]

        print(rank_components(trace, "estimate", COMPONENT_ROLES).head(15).round(3).to_string())
        print(f"\nThe rank of each published component among its kind, for the year at the last token:\n{table}")
        tables = {
            "greater_than_trace": select_largest_rows(trace),
            "greater_than_ranks": table.reset_index(names="component"),
        }
        common.write_outputs(options, "circuit_greater_than", tables, {"greater_than": [interact.plot.circuit(trace)]})
