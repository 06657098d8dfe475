"""A small call of every public experiment, for the tests that compare a GPU with the CPU.

To add one, give it the name of the method or function that it calls. Further words tell variants apart.
"""

from functools import cached_property

import pandas as pd
import tiny
import torch

import interact
from interact import fv

TEMPLATES = ["{x} to", "from {x} is"]
WORDS = [f"{first} {second}" for first in tiny.DAYS for second in tiny.DAYS]
UNSTABLE_COLUMNS = r"top1|top3|choice|predicted|_p$|normalized"
"""Columns that magnify a rounding error, because they count, rank or divide by a small number."""
TWO_GPUS = {
    "model.embed_tokens": 0,
    "model.rotary_emb": 0,
    "model.layers.0": 0,
    "model.layers.1": 1,
    "model.layers.2": 1,
    "model.norm": 1,
    "lm_head": 1,
}
"""A `device_map` for the tiny Llama."""


class Studies:
    """Fresh studies of one model. The options, such as `memory_gb`, go to each."""

    def __init__(self, model, **options):
        self.model = model
        self._options = options | {"progress": False}

    @cached_property
    def study(self):
        return interact.Study(self.model, tiny.make_design(days=4), **self._options)

    @cached_property
    def donor(self):
        return interact.Study(self.model, tiny.make_donor_design(days=4), **self._options)

    @cached_property
    def sampled(self):
        """With sets of answers of several tokens, a foil and a metric."""
        design = interact.Design(
            "from {A} to {B} is the same as from {C} to",
            dict.fromkeys("ABC", tiny.DAYS[:4]),
            answer=lambda A, B: [A, f"{A} to {B}"],
            foil=["May"],
            sample=40,
            order=1,
        )
        metrics = {"largest": lambda logits: logits.amax(1)}
        return interact.Study(self.model, design, metrics=metrics, **self._options)

    @cached_property
    def fv_study(self):
        # A random model solves no task. But the post's protocol scores substrings, and it often writes an "e".
        task = fv.Task("letter", dict.fromkeys(WORDS, "e"), TEMPLATES)
        return fv.Study(self.model, task, protocol="post", alphas=[2], n_test=4, **self._options)


def halve_ab(activations, terms):
    return activations - terms["AB"] / 2


def compute_unsigned_projection(studies):
    """Drop the signs of the principal components, which are arbitrary."""
    frame = studies.study.projection("AB", 1)
    return frame.assign(pc1=frame.pc1.abs(), pc2=frame.pc2.abs())


def sort_by_label(frame, label):
    """Sort by `label`, since rounding may swap rows that are ranked by nearly equal values."""
    return frame.sort_values(label, kind="stable", ignore_index=True)


def compute_neuron_shares(studies):
    """Keep only the shares. The other columns are rounding error for a neuron that hardly ever fires."""
    frame = studies.study.attribute("AB", 2, by="neuron")
    return sort_by_label(frame[["component", "share"]], "component")


def compute_trace_sums(studies):
    """Sum the edges of each row, since rounding can change which rows are the largest."""
    frame = studies.sampled.trace("A", at=["A", -1], verify=0, edges=40)
    return frame.groupby(["component", "at"])[["estimate", "edge_estimate"]].sum()


def extract_vector(studies):
    return fv.extract(studies.model, TEMPLATES[0], [("Monday", "Tuesday")], tiny.DAYS[2:])


def generate_steered(studies):
    return fv.generate(studies.model, TEMPLATES[0], tiny.DAYS, vector=extract_vector(studies)[1], layer=1)


EXPERIMENTS = {
    "Study.by_replicate": lambda s: s.study.by_replicate(),
    "Study.prompts": lambda s: s.study.prompts(),
    "Study.activations": lambda s: s.study.activations(1),
    "Study.terms": lambda s: dict(s.study.terms(2, replicate=1)),
    "Study.accuracy": lambda s: s.study.accuracy(by="gamma"),
    "Study.geometry": lambda s: s.study.geometry(layers=[0, 2], permutations=3),
    "Study.projection": compute_unsigned_projection,
    "Study.norms": lambda s: s.study.norms("AB", 1),
    "Study.lens": lambda s: s.study.lens("ABC", 2).drop(columns=["tokens", "rank"]),
    "Study.handoff": lambda s: s.study.handoff("AB", 0),
    "Study.relations": lambda s: sort_by_label(s.study.relations("ABC", 2), "relation"),
    "Study.repeatability": lambda s: s.study.repeatability(layers=1),
    "Study.attribute by head": lambda s: sort_by_label(s.study.attribute("AB", 2), "component"),
    "Study.attribute by neuron": compute_neuron_shares,
    "Study.ablate": lambda s: s.study.ablate("AB", [0, 2], control=True),
    "Study.replace": lambda s: s.study.replace("AB", 0, per_prompt=True),
    "Study.edit": lambda s: s.study.edit(halve_ab, 0),
    "Study.steer pointwise": lambda s: s.study.steer("AB", 0, deltas=1, method="pointwise", control=True),
    "Study.steer from a donor": lambda s: s.study.steer("AB", 0, deltas=1, donor=s.donor),
    "Study.steer_to": lambda s: s.study.steer_to("C", tiny.DAYS[0], 0, control=True),
    "Study.transplant aligned": lambda s: s.study.transplant("AB", 0, donor=s.donor, align=True),
    "Study.knockout": lambda s: s.study.knockout("AB", 2, k=2),
    "Study.geometry at all tokens": lambda s: s.sampled.geometry(layers=1, at="all"),
    "Study.ablate components together": lambda s: s.sampled.ablate(
        "A", components=["L0.H1", "L2.MLP"], at=["A", -1], together=True, control=True
    ),
    "Study.patch": lambda s: s.study.patch("B", 0, at=["A", "B", -1]).drop(columns="recovered"),
    "Study.trace": compute_trace_sums,
    "Study.circuit": lambda s: s.study.circuit(0),
    "Study.attention": lambda s: s.study.attention("L2.H1", "AB", at="C"),
    "Study.geometry of a sample": lambda s: s.sampled.geometry(layers=1, relation="A"),
    "Study.ablate in a sample": lambda s: s.sampled.ablate(["rest", lambda A, B: A == B], 0, by="A"),
    "fv.extract": extract_vector,
    "fv.generate": generate_steered,
    "fv.Study.vectors": lambda s: s.fv_study.vectors(),
    # In layer 0, a sliding window may hide the demonstrations, and the vector is then only rounding error.
    "fv.Study.alignment": lambda s: s.fv_study.alignment().query("layer > 0"),
    "fv.Study.heads": lambda s: sort_by_label(s.fv_study.heads().drop(columns="chosen"), "component"),
    "fv.Study.lens": lambda s: s.fv_study.lens(1).drop(columns=["tokens", "rank", "steered_rank"]),
    "fv.extract by heads": lambda s: fv.extract(
        s.model, "{x}", dict.fromkeys(WORDS[:3], "May"), "to", method="heads", top_heads=12
    ),
    "fv.Study.iid": lambda s: s.fv_study.iid(1),
    "fv.Study.transfer": lambda s: s.fv_study.transfer([1, 2]),
    "fv.Study.patching": lambda s: s.fv_study.patching(0),
}


def run(name, model, **options):
    """Run the experiment `name` on new studies."""
    return EXPERIMENTS[name](Studies(model, **options))


def assert_close(actual, expected, tolerance):
    """Compare two results of an experiment, on whichever devices. The tolerance is both absolute and relative."""
    if isinstance(expected, pd.DataFrame):
        unstable = expected.filter(regex=UNSTABLE_COLUMNS).columns
        actual = actual.drop(columns=unstable)
        expected = expected.drop(columns=unstable)
        pd.testing.assert_frame_equal(actual, expected, atol=tolerance, rtol=tolerance)
    elif isinstance(expected, list):
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_device=False)
