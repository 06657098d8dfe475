"""A spec's cache key follows from its fields."""

from dataclasses import dataclass, field, fields, replace
from functools import partial

import numpy as np
import pytest
import tiny
import torch

import interact
from interact.engine import Prompts, Scoring
from interact.runtime.spec import Spec, derive_key


def scale_values(context, factor): ...


def shift_values(context, factor): ...


@dataclass(frozen=True)
class FakeScorer:
    prompts: Prompts
    readout = Scoring.from_tokens(np.array([1]))

    def compute_rows(self, spec, output): ...


@dataclass(frozen=True)
class NamedSetting:
    name: str = field(compare=False)
    value: object


class UserObject:
    cache_key = None


SPEC = Spec(scale_values, {"factor": 2}, "digest", FakeScorer(Prompts([[1, 2]])))
KEY_FIELD_CHANGES = {
    "function": shift_values,
    "arguments": {"factor": 3},
    "context_digest": "other",
    "scorer": FakeScorer(Prompts([[1, 3]])),
}
OTHER_FIELD_CHANGES = {"group": 1, "labels": {"term": "AB"}, "cost": 2.0, "batch_id": 0}


@pytest.mark.parametrize("name", [entry.name for entry in fields(Spec)])
def test_each_field_changes_the_key_unless_it_only_schedules_or_labels(name):
    changed = replace(SPEC, **{name: (KEY_FIELD_CHANGES | OTHER_FIELD_CHANGES)[name]})
    assert (changed.compute_key() != SPEC.compute_key()) == (name in KEY_FIELD_CHANGES)


def test_nested_values_reach_the_key():
    values = [
        *(None, True, 1, 1.0, "1", [1], {"a": 1}, {"b": 1}, {1: 1}),
        *(np.array([1, 2]), np.array([1, 3]), np.array([[1, 2]]), torch.tensor([1.0]), torch.tensor([2.0])),
        *(partial(scale_values, 1), partial(scale_values, factor=1), partial(shift_values, factor=1)),
        *(NamedSetting("a", 2), NamedSetting("a", partial(scale_values, factor=2))),
    ]
    assert len(set(map(derive_key, values))) == len(values)
    assert derive_key(NamedSetting("a", 2)) == derive_key(NamedSetting("b", 2))


def test_values_that_could_hide_a_parameter_are_rejected():
    def scale_by_closure(context): ...

    for value in (scale_by_closure, lambda context: None, partial(scale_by_closure), SPEC.compute_key, object()):
        with pytest.raises(TypeError, match="No cache key can be derived"):
            replace(SPEC, arguments={"factor": [value]}).compute_key()


def test_argument_without_key_disables_caching():
    assert replace(SPEC, arguments={"factor": NamedSetting("a", UserObject())}).compute_key() is None


def record_keys(monkeypatch, experiment):
    """Return the keys of the first sweep of `experiment()`, which stops before it computes anything."""
    keys = set()

    def stop_sweep(cache, progress, name, specs):
        keys.update((name, spec.compute_key()) for spec in specs)
        raise KeyboardInterrupt

    monkeypatch.setattr("interact.runtime.sweep.WorkQueue", stop_sweep)
    with pytest.raises(KeyboardInterrupt):
        experiment()
    return keys


def test_each_steering_argument_changes_the_key(any_model, monkeypatch):
    study, donor = (
        interact.Study(any_model, make_design(days=4, replicates=1, space=True), progress=False)
        for make_design in (tiny.make_design, tiny.make_donor_design)
    )
    defaults = {"terms": "AB", "layers": 0, "deltas": 1}
    changes = [{}, {"terms": "ABC"}, {"layers": 1}, {"deltas": 2}, {"alphas": 2}, {"method": "pointwise"}]
    changes += [{"at": "C"}, {"layers": None, "components": "L0.H0"}, {"donor": donor}]
    changes += [{"control": True}, {"control": True, "seed": 1}]
    keys = set().union(*(record_keys(monkeypatch, partial(study.steer, **defaults | change)) for change in changes))
    assert len(keys) == len(changes)


def test_keys_depend_on_label_classes_and_not_on_names(any_model, monkeypatch):
    def get_keys(first, second, label):
        factors = dict.fromkeys([first, second], tiny.DAYS[:3])
        design = interact.Design(f"from {{{first}}} to {{{second}}} is", factors, answer=first, space=True)
        study = interact.Study(any_model, design, progress=False)
        return [
            record_keys(monkeypatch, experiment)
            for experiment in (
                partial(study.ablate, [f"{first}:{second}", label], 0, at=second),
                partial(study.geometry, [first, label], 0, at=second),
                partial(study.attention, "L0.H0", [label], to=first),
            )
        ]

    keys = get_keys("A", "B", lambda A, B: A == B)
    assert keys == get_keys("start", "end", lambda start, end: start == end)
    assert all(map(set.__ne__, keys, get_keys("A", "B", lambda A, B: A < B), strict=True))
