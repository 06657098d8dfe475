"""The order in which the loop builds, runs and stores interventions."""

import inspect
import pydoc
from collections import Counter
from contextlib import contextmanager

import experiments
import pandas as pd
import pytest
import tiny

import interact
from interact import fv
from interact.engine import Engine, Schedule
from interact.engine.tree.backend import TreeBackend
from interact.runtime.spec import Spec
from interact.storage.store import Store

TEMPLATE = "{name} from {A} to {B} from {C} is the same as the same as the same as to"
"""The tokens after the last slot make the KV cache large enough to need partitions."""


def make_study(model, **options):
    design = tiny.make_design(TEMPLATE, days=4, replicates=1, space=True)
    return interact.Study(model, design, progress=False, **options)


@pytest.fixture
def chunk_sizes(monkeypatch):
    """Record the number of interventions with edits in each engine call that has any."""
    sizes = []
    run_interventions = Engine.run_interventions

    def record_size(engine, prompts, interventions, *args, **kwargs):
        if size := sum(bool(intervention.edits) for intervention in interventions):
            sizes.append(size)
        return run_interventions(engine, prompts, interventions, *args, **kwargs)

    monkeypatch.setattr(Engine, "run_interventions", record_size)
    return sizes


def test_engine_is_not_reentered_and_builds_no_spec(any_model, monkeypatch):
    active_methods = []
    call_counts = Counter()

    @contextmanager
    def enter_engine(name):
        assert not active_methods, f"{name} was called inside {active_methods[0]}"
        call_counts[name] += 1
        active_methods.append(name)
        yield
        active_methods.pop()

    def guard_method(name):
        method = getattr(Engine, name)

        def call_guarded(*args, **kwargs):
            with enter_engine(name):
                result = method(*args, **kwargs)
            assert name != "run_interventions" or type(args[2]) is type(result) is list
            return result

        def iterate_guarded(*args, **kwargs):
            with enter_engine(name):
                yield from method(*args, **kwargs)

        monkeypatch.setattr(Engine, name, iterate_guarded if name == "compute_gradients" else call_guarded)

    def call_outside_engine(spec, context, call_function=Spec.call_function):
        assert not active_methods
        return call_function(spec, context)

    names = ["read_activations", "plan_schedule", "run_interventions", "compute_gradients"]
    for name in names:
        guard_method(name)
    monkeypatch.setattr(Spec, "call_function", call_outside_engine)
    studies = experiments.Studies(any_model)
    for name in ("transplant aligned", "steer from a donor", "patch", "knockout", "circuit"):
        experiments.EXPERIMENTS[f"Study.{name}"](studies)
    for name in ("transfer", "patching"):
        experiments.EXPERIMENTS[f"fv.Study.{name}"](studies)
    assert set(call_counts) == set(names)


def test_small_design_fills_one_chunk_with_several_layers(any_model, chunk_sizes):
    make_study(any_model).ablate(["AB", "ABC"], [0, 1, 2])
    assert chunk_sizes == [6]


def test_each_partition_is_prefilled_once_for_many_chunks(any_model, monkeypatch, chunk_sizes):
    expected = make_study(any_model).ablate(layers=[0, 1], per_prompt=True)
    monkeypatch.setattr("interact.engine.tree.partition.KV_CACHE_FRACTION", 0.05)
    study = make_study(any_model, memory_gb=0.01)
    study.accuracy()
    partition_counts = []
    prefills = []
    create_schedule = Schedule.__init__
    run_tree = TreeBackend._run_tree

    def record_schedule(schedule, *args):
        create_schedule(schedule, *args)
        partition_counts.append(schedule.partition_count)

    monkeypatch.setattr(Schedule, "__init__", record_schedule)
    monkeypatch.setattr(TreeBackend, "_run_tree", lambda *args: prefills.append(args[1]) or run_tree(*args))
    chunk_sizes.clear()
    actual = study.ablate(layers=[0, 1], per_prompt=True)
    assert 1 < partition_counts[0] < len(chunk_sizes)
    assert len(prefills) == partition_counts[0] - 1  # one is resident
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


def test_interruption_loses_only_the_running_chunk(any_model, tmp_path, monkeypatch, chunk_sizes):
    monkeypatch.setattr("interact.engine.scheduler.MAX_STACK_SIZE", 2)
    save_unit = Store.save_unit

    def interrupt_third_chunk(*args):
        if len(chunk_sizes) == 3:
            raise KeyboardInterrupt
        save_unit(*args)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Store, "save_unit", interrupt_third_chunk)
        make_study(any_model, store=tmp_path).ablate(layers=[0, 1])
    chunk_sizes.clear()
    assert len(make_study(any_model, store=tmp_path).ablate(layers=[0, 1])) == 8
    assert chunk_sizes == [2, 2]


@pytest.mark.parametrize(
    ("method", "names"),
    [(interact.Study.accuracy, ["by", "coincident", "per_prompt"]), (fv.Study.transfer, ["layers"])],
)
def test_public_signature_omits_the_context(method, names):
    assert list(inspect.signature(method).parameters) == ["self", *names]
    assert list(method.__annotations__) == [*names, "return"]
    assert not {"context:", "call:"} & set(pydoc.plaintext.document(method).split())
