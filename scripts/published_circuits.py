"""What the two scripts on GPT-2 share: their options, and the comparison with a published circuit."""

from dataclasses import dataclass

import common

import interact


@dataclass(frozen=True)
class Options(interact.ModelOptions):
    model: str = interact.ModelOptions.field("openai-community/gpt2", "the published heads are GPT-2's", metavar="NAME")
    out: str = interact.ModelOptions.field("results/circuits", "the output directory", metavar="DIR")
    png: bool = interact.ModelOptions.field(False, "also write each figure as a PNG", action="store_true")

    def check(self):
        super().check()
        common.check_png(self)
        if self.layers:
            raise ValueError("A trace covers all layers. Leave out --layers.")

    def study(self, design):
        return interact.Study(self.load(), design, store=self.store, memory_gb=self.memory_gb)


def parse_roles(published):
    """Invert a mapping from each role to its components, which are written as "9.9" or "MLP 8"."""
    return {_parse_component(label): role for role, labels in published.items() for label in labels.split(", ")}


def rank_components(frame, column, component_roles):
    """Rank components by the total size of `column`, with their role and their largest row's position and term."""
    means = frame.groupby(["component", "at", "term"], as_index=False)[column].sum()
    means[column] /= frame.replicate.nunique()
    means = means.assign(size=means[column].abs()).sort_values("size", ascending=False)
    table = means.groupby("component").agg(size=("size", "sum"), at=("at", "first"), term=("term", "first"))
    table = table.drop(index="embedding", errors="ignore").sort_values("size", ascending=False).reset_index()
    return table.assign(published=table.component.map(component_roles).fillna("–")).set_axis(range(1, len(table) + 1))


def select_heads(table):
    heads = table[table.component.str.contains(".H", regex=False)]
    return heads.set_axis(range(1, len(heads) + 1))


def _parse_component(label):
    return f"L{label.removeprefix('MLP ')}.MLP" if "MLP" in label else "L" + label.replace(".", ".H")
