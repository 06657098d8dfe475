"""GPT-2's circuit for indirect objects, beside that of Wang et al. (arXiv 2211.00593)."""

import common
import published_circuits
from published_circuits import parse_roles, rank_components, select_heads

import interact
from interact.report.findings import select_largest_rows

TEMPLATES = [
    "When {A} and {B} went to the store, {S} gave a drink to",
    "After {A} and {B} went to the office, {S} gave a book to",
    "Then, {A} and {B} arrived at the school. {S} handed a ring to",
    "While {A} and {B} worked in the garden, {S} passed a bag to",
]
COMPONENT_ROLES = parse_roles(
    {
        "name mover": "9.9, 9.6, 10.0",
        "backup name mover": "9.0, 9.7, 10.1, 10.2, 10.6, 10.10, 11.2, 11.9",
        "negative name mover": "10.7, 11.10",
        "S-inhibition": "7.3, 7.9, 8.6, 8.10",
        "induction": "5.5, 5.8, 5.9, 6.9",
        "duplicate token": "0.1, 0.10, 3.0",
        "previous token": "2.2, 4.11",
    }
)
TOP_HEAD_COUNT = 15

design = interact.Design(
    TEMPLATES[0],
    factors={
        "A": ["Mary", "John", "Alice", "Tom"],
        "B": ["James", "Sarah", "Paul", "Emma"],
        "repeated": ["first", "second"],
    },
    slots={"S": lambda A, B, repeated: A if repeated == "first" else B},
    answer=lambda A, B, repeated: B if repeated == "first" else A,
    foil="S",
    replicates=TEMPLATES,
)


def sum_edges_by_role(trace):
    """Sum the edge estimates over terms, and over the writers and readers of each role."""
    edges = trace.assign(writers=trace.component.map(COMPONENT_ROLES), readers=trace.reader.map(COMPONENT_ROLES))
    sums = edges.groupby(["writers", "readers", "reads"], as_index=False).edge_estimate.sum()
    sums["edge_estimate"] /= len(TEMPLATES)
    return sums.sort_values("edge_estimate", key=abs, ascending=False)


if __name__ == "__main__":
    with published_circuits.Options.from_command_line(description=__doc__) as options:
        study = options.study(design)
        trace = study.trace(edges=True)
        heads = select_heads(rank_components(trace, "estimate", COMPONENT_ROLES))
        edges = sum_edges_by_role(trace)
        kept = study.circuit(seed=options.seed)

        print(heads.head(len(COMPONENT_ROLES)).round(2).to_string())
        published_count = heads.head(TOP_HEAD_COUNT).component.isin(COMPONENT_ROLES).sum()
        print(f"\n{published_count} of the top {TOP_HEAD_COUNT} heads are among the published.")
        missed = heads[len(COMPONENT_ROLES) :].query("published != '–'")
        print(f"\nPublished heads outside the top {len(COMPONENT_ROLES)}:\n{missed.round(2).to_string()}")
        print(f"\nThe largest edges between roles:\n{edges.head(8).round(2).to_string(index=False)}")
        scores = kept.pivot_table("logit_diff", "k", "control").set_axis(["top heads", "random heads"], axis=1)
        print(f"\nThe logit difference is {kept.baseline_logit_diff.mean():.2f}. With only k heads:\n{scores.round(2)}")

        tables = {"ioi_trace": select_largest_rows(trace), "ioi_heads": heads, "ioi_edges": edges, "ioi_kept": kept}
        common.write_outputs(options, "circuit_indirect_objects", tables, {"ioi": [interact.plot.circuit(trace)]})
