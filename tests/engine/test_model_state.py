"""The state that the studies of one model share, and the memory limit across models."""

import copy
import gc
import weakref

import pytest
import tiny
import torch

import interact
from interact.engine import Engine, Precision, Prompts, Site, backend_selection, model_state
from interact.engine.memory.budget import CACHE_FRACTION
from interact.engine.memory.cache_manager import CacheTier
from interact.engine.model_state import get_model_state


@pytest.fixture
def load_fresh_model(get_checkpoint):
    return lambda: interact.load_model(get_checkpoint("llama"), device="cpu")


def create_study(model, build_design=tiny.make_design, **limits):
    return interact.Study(model, build_design(replicates=1, space=True), progress=False, **limits)


def record_calls(monkeypatch, module, name):
    calls = []
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(name) or function(*arguments))
    return calls


def test_studies_of_one_model_share_verification_and_one_fingerprint_per_call(load_fresh_model, monkeypatch):
    model = load_fresh_model()
    verifications = record_calls(monkeypatch, backend_selection, "_find_mismatch")
    for _ in range(2):
        create_study(model).accuracy()
    assert len(verifications) == 1
    study, donor = create_study(model), create_study(model, tiny.make_donor_design)
    fingerprints = record_calls(monkeypatch, model_state, "compute_fingerprint")
    study.steer("AB", 0, deltas=1, donor=donor)
    assert len(fingerprints) == 1


def test_state_is_not_copied_with_model_and_does_not_keep_it_alive(load_fresh_model):
    model = load_fresh_model()
    create_study(model).accuracy()
    assert not get_model_state(copy.deepcopy(model))._selections
    references = weakref.ref(model), weakref.ref(get_model_state(model))
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_studies_of_several_models_stay_within_one_cache_capacity(load_fresh_model):
    memory_gb = 1e-3
    studies = [create_study(load_fresh_model(), memory_gb=memory_gb) for _ in range(4)]
    for study in studies:
        study.ablate("AB", 0)
    entries = [entry for study in studies for entry in get_model_state(study.model).cache.entries]
    entries = [entry for entry in entries if entry.tier is not CacheTier.DISK]
    resident_bytes = sum(entry.size_bytes for entry in entries if entry)
    assert 0 < resident_bytes <= CACHE_FRACTION * memory_gb * 1e9 < sum(entry.size_bytes for entry in entries)


def test_decorrelated_read_runs_only_the_required_layers(any_model):
    engine = Engine(any_model)
    prompts = Prompts([[1, 2, 3], [1, 2, 4]])
    layer_counts = []
    with engine.open_session():
        for site in map(Site, (0, 2, 1)):
            actual = engine.read_activations(prompts, [site], precision=Precision.DECORRELATED)[site].vectors
            expected = engine.read_activations(prompts, [site])[site].vectors
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
            layer_counts.append(engine._backends[prompts.digest, Precision.DECORRELATED, 1].adapter.n_layers)
    assert layer_counts == [1, 3, 3]
