"""Shared fixtures, and the markers that select test tiers. `pyproject.toml` describes each marker."""

import functools
import gc
from pathlib import Path

import checked_shapes
import jaxtyping
import pytest
import tiny

import interact
from interact.engine import Engine

TESTS_DIRECTORY = Path(__file__).parent
MARKED_PATHS = {
    "end_to_end": ["report", "plot", "storage/test_store.py", "test_docs.py", "test_scripts.py"],
    "simulated_gpu": ["gpu/test_simulated_gpu.py"],
    "library_version": ["engine/test_engine.py", "models"],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        markers = {
            marker
            for marker, paths in MARKED_PATHS.items()
            if any(item.path.is_relative_to(TESTS_DIRECTORY / path) for path in paths)
        }
        markers |= {marker.name for marker in item.iter_markers("pretrained")}
        if {"load_pretrained", "gpt2"} & set(item.fixturenames):
            markers.add("pretrained")
        parameter_ids = set(item.callspec.id.split("-")) if hasattr(item, "callspec") else set()
        if "hooked" in parameter_ids:
            markers.add("hooked")
        if parameter_ids & (tiny.CONFIGS.keys() - {"llama"}):
            markers.add("other_family")
        if markers & {"end_to_end", "simulated_gpu", "pretrained"}:
            markers.add("slow")
        elif not {"backend", "get_checkpoint"} & set(item.fixturenames):
            markers.add("unit")
        for marker in markers:
            item.add_marker(marker)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    """Skip the shape checks in tests that repeat the calls of other tests, and restart their call counts."""
    markers = {marker.name for marker in item.iter_markers()}
    is_second_class = "hooked" in markers and "library_version" not in markers
    is_redundant = is_second_class or not markers.isdisjoint({"end_to_end", "simulated_gpu"})
    was_disabled = jaxtyping.config.jaxtyping_disable
    jaxtyping.config.update("jaxtyping_disable", was_disabled or is_redundant)
    try:
        return (yield)
    finally:
        jaxtyping.config.update("jaxtyping_disable", was_disabled)
        if nextitem is None or nextitem.nodeid.partition("[")[0] != item.nodeid.partition("[")[0]:
            checked_shapes.call_counts.clear()


def pytest_collection_finish():
    """Exclude the libraries' objects from garbage collection, which runs each time that a model is loaded."""
    gc.freeze()


def pytest_sessionfinish():
    """Unfreeze the objects, or Triton reports all of its own as leaked."""
    gc.unfreeze()


@pytest.fixture(scope="session")
def get_checkpoint(tmp_path_factory):
    """Return a function from an architecture's name to the directory of a tiny checkpoint."""
    return functools.cache(
        lambda name: tiny.save_checkpoint(tmp_path_factory.mktemp("checkpoint"), tiny.make_config(name))
    )


@pytest.fixture(scope="session", params=tiny.BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def model(get_checkpoint, backend):
    """A tiny Llama of each class. Tests must restore any change that they make."""
    return interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")


@pytest.fixture(scope="session")
def any_model(get_checkpoint):
    """A tiny Llama, for tests that do not depend on the model class."""
    return interact.load_model(get_checkpoint("llama"), device="cpu")


@pytest.fixture
def study(model):
    return interact.Study(model, tiny.make_design(), progress=False)


@pytest.fixture(scope="session")
def load_pretrained(backend):
    """Return a cached function that loads a model from the hub by name."""
    return functools.cache(lambda name: interact.load_model(name, backend=backend, device="cpu"))


@pytest.fixture(scope="session")
def smollm2(load_pretrained):
    return load_pretrained("HuggingFaceTB/SmolLM2-135M")


@pytest.fixture
def forbid_forward(monkeypatch):
    """Return a function after whose call the test fails if the engine runs any prompts."""

    def forbid():
        for name in ("read_activations", "run_interventions", "compute_gradients"):
            monkeypatch.setattr(Engine, name, lambda *_, **__: pytest.fail("the model ran"))
        monkeypatch.setattr("interact.study.core.tokens.find_unspaced_answers", lambda *_: frozenset())

    return forbid
