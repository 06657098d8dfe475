"""Every experiment on simulated GPUs, and planted bugs that show what the simulation would catch."""

import functools
import gc
import inspect
import itertools
import re
from collections import Counter
from typing import NamedTuple

import experiments
import pytest
import tiny
import torch
import transformers
from experiments import EXPERIMENTS
from gpu_simulator import SimulatedGPUs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import interact
from interact.cli import main
from interact.engine import Prompts
from interact.engine.memory.budget import MemoryBudget
from interact.engine.tree.partition import partition_tree
from interact.kernels.base import supports_out_dtype_matmul
from interact.models import devices
from interact.models.adapters.registry import get_adapter
from interact.models.loading import checkpoints
from interact.storage.workers import WorkerInfo

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03}
"""Against the CPU in the same precision. One rounding step of bfloat16 is up to 0.008 of a value."""
MEMORY_GB = 0.04
"""Less than the wide model's keys and values take for a study's two replicates."""


class Setup(NamedTuple):
    backend: str
    gpu_count: int = 1
    dtype: str = "float32"
    family: str = "llama"

    def __str__(self):
        return "-".join(map(str, self))


def load_on_gpus(get_checkpoint, setup):
    """Create simulated GPUs, and load a model onto them."""
    placement = {"device": "cuda"} if setup.gpu_count == 1 else {"device_map": experiments.TWO_GPUS}
    with SimulatedGPUs(setup.gpu_count, limited_dtypes=setup.dtype != "bfloat16") as gpus:
        model = interact.load_model(get_checkpoint(setup.family), backend=setup.backend, dtype=setup.dtype, **placement)
    return gpus, model


@pytest.fixture(scope="module")
def on_gpus(get_checkpoint):
    """Return a cached function from a setup to its GPUs and its model, which tests must not modify."""
    return functools.cache(functools.partial(load_on_gpus, get_checkpoint))


@pytest.fixture(scope="module")
def cpu_result(get_checkpoint):
    """Return a function from an experiment's name and a setup to its result on the CPU."""
    load = functools.cache(interact.load_model)
    run = functools.cache(experiments.run)

    def result(name, setup):
        return run(name, load(get_checkpoint(setup.family), backend=setup.backend, dtype=setup.dtype, device="cpu"))

    return result


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Return GPUs and a model with heads so wide that the KV cache dominates its memory usage."""
    config = transformers.LlamaConfig(**tiny.BASE_OPTIONS | {"head_dim": 1024, "initializer_range": 0.05})
    checkpoint = tiny.save_checkpoint(tmp_path_factory.mktemp("wide"), config)
    with SimulatedGPUs() as gpus:
        model = interact.load_model(checkpoint, device="cuda", dtype="float32")
    return gpus, model


def build_study(model, **options):
    return experiments.Studies(model, **options).study


# Results

ONE_GPU = [Setup(backend, 1, dtype) for backend in tiny.BACKENDS for dtype in TOLERANCES]
TWO_GPUS = [Setup("bridge", 2, "bfloat16")]
REPRESENTATIVE_SETUPS = [Setup("bridge"), *TWO_GPUS, *[Setup("hooked", dtype="bfloat16")] * tiny.HAS_HOOKED]


ONLY_WRITE_FILES = {"Study.report", "fv.Study.save", "fv.save_vector"}


def test_every_public_experiment_is_listed():
    public = set()
    for prefix, study in {"Study": interact.Study, "fv.Study": interact.fv.Study}.items():
        public |= {f"{prefix}.{name}" for name in vars(study) if name[0] != "_" and callable(vars(study)[name])}
    for name in interact.fv.__all__:
        member = getattr(interact.fv, name)
        if inspect.isfunction(member) and "model" in inspect.signature(member).parameters:
            public.add(f"fv.{name}")
    assert {name.split()[0] for name in EXPERIMENTS} == public - ONLY_WRITE_FILES


@pytest.mark.parametrize("name", EXPERIMENTS)
@pytest.mark.parametrize("setup", REPRESENTATIVE_SETUPS, ids=str)
def test_results_match_cpu(on_gpus, cpu_result, setup, name):
    gpus, model = on_gpus(setup)
    with gpus:
        actual = experiments.run(name, model)
    experiments.assert_close(actual, cpu_result(name, setup), TOLERANCES[setup.dtype])


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_other_families_match_cpu(on_gpus, cpu_result, backend, family):
    setup = Setup(backend, family=family)
    gpus, model = on_gpus(setup)
    for name in ["Study.knockout", "fv.generate"]:
        with gpus:
            actual = experiments.run(name, model)
        experiments.assert_close(actual, cpu_result(name, setup), TOLERANCES[setup.dtype])


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")
@pytest.mark.parametrize("name", ["Study.knockout", "fv.generate"])
def test_eager_backend_matches_cpu(on_gpus, cpu_result, name):
    setup = Setup("bridge", gpu_count=2)
    gpus, model = on_gpus(setup)
    with gpus, model.blocks[1].register_forward_hook(lambda *_: None):
        actual = experiments.run(name, model)
    experiments.assert_close(actual, cpu_result(name, setup), TOLERANCES[setup.dtype])


@pytest.mark.parametrize("setup", ONE_GPU + TWO_GPUS, ids=str)
def test_weights_are_allocated_on_gpus(on_gpus, setup):
    gpus, model = on_gpus(setup)
    with gpus:
        assert {weight.device.index for weight in model.parameters()} == set(range(setup.gpu_count))
        for index in range(setup.gpu_count):
            sizes = {w.data_ptr(): w.nbytes for w in model.parameters() if w.device == gpus[index].device}
            assert gpus[index].allocated_bytes >= sum(sizes.values())


def test_an_automatic_device_map_finds_the_gpus(get_checkpoint):
    with SimulatedGPUs(2):
        model = interact.load_model(get_checkpoint("llama"), device_map="auto")
        assert all(weight.is_cuda for weight in model.parameters())


def test_an_edit_that_mixes_the_host_with_a_gpu_is_caught(on_gpus, backend):
    def add_host_vector(activations, terms):
        return activations + torch.ones(activations.shape[-1])

    gpus, model = on_gpus(Setup(backend))
    with gpus, pytest.raises(RuntimeError, match="same device, but add found cpu and cuda:0"):
        build_study(model).edit(add_host_vector, 0)


def test_an_edit_that_mixes_two_gpus_is_caught(on_gpus):
    def add_vector_of_other_gpu(activations, terms):
        other_gpu = 1 - activations.device.index
        return activations + torch.ones(activations.shape[-1], device=other_gpu)

    gpus, model = on_gpus(Setup("bridge", gpu_count=2))
    with gpus, pytest.raises(RuntimeError, match="same device, but add found cuda:0 and cuda:1"):
        build_study(model).edit(add_vector_of_other_gpu, 0)


class Upcast(TorchDispatchMode):
    """Computes in float32 beneath the simulation, which still sees operands in bfloat16."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            args = tree_map_only(torch.Tensor, self._upcast, args)
        return operator(*args, **(kwargs or {}))

    @staticmethod
    def _upcast(tensor):
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def test_a_model_runs_under_other_modes(on_gpus):
    gpus, model = on_gpus(Setup("bridge", 2, "bfloat16"))
    with gpus, torch.inference_mode(), torch.inference_mode(False), torch.no_grad():
        tokens = torch.arange(5, device="cuda")[None]
        with torch.autocast("cuda", enabled=False), Upcast():
            logits = model(tokens)
            product = torch.mm(logits[0], logits[0].bfloat16().T, out_dtype=torch.float32)
        assert logits.dtype == torch.float32
        assert logits.is_cuda
        assert product.device == logits.device


# Synchronisations


def record_sweep_syncs(gpus, model, layer):
    """Return the host syncs of an ablation at `layer`, after the prompts have been captured."""
    with gpus:
        study = interact.Study(model, tiny.make_design(replicates=1), progress=False)
        study.ablate("BC", layer)
        gpus.syncs.clear()
        study.ablate("AB", layer)
    return list(gpus.syncs)


@pytest.mark.parametrize("setup", REPRESENTATIVE_SETUPS, ids=str)
def test_sync_count_does_not_grow_with_layer_count(on_gpus, setup):
    gpus, model = on_gpus(setup)
    through_two_layers = record_sweep_syncs(gpus, model, layer=0)
    through_none = record_sweep_syncs(gpus, model, layer=2)
    assert 0 < len(through_two_layers) <= len(through_none)


def test_sync_count_does_not_grow_with_edit_count(llama_shaped):
    one_edit, _ = count_syncs_and_launches(*llama_shaped(2), lambda study: study.patch("A", 0, at="A", coincident=True))
    many_edits, _ = count_syncs_and_launches(*llama_shaped(2), INNER_LOOPS["position map"])
    assert many_edits == one_edit


class CheckedSiLU(torch.nn.Module):
    def forward(self, values):
        assert torch.isfinite(values).all()
        return torch.nn.functional.silu(values)


def test_per_layer_sync_is_reported_with_its_line(get_checkpoint):
    gpus, model = load_on_gpus(get_checkpoint, Setup("bridge"))
    for block in model.blocks:
        block.mlp.original_component.act_fn = CheckedSiLU()
    through_two_layers = record_sweep_syncs(gpus, model, layer=0)
    through_none = record_sweep_syncs(gpus, model, layer=2)
    assert len(through_two_layers) > len(through_none)
    line_of_assert = CheckedSiLU.forward.__code__.co_firstlineno + 1
    assert set(Counter(through_two_layers) - Counter(through_none)) == {("__bool__", __file__, line_of_assert)}


H100_FLOPS = 800e12
LAUNCH_SECONDS = 20e-6
"""What Python and the driver take for one kernel, generously."""
EIGHT_BILLION = {"n_layers": 32, "d_model": 4096, "d_mlp": 14336, "d_head": 128, "d_kv": 1024, "d_vocab": 128256}
INNER_LOOPS = {
    "sweep": lambda study: study.ablate("AB", 0),
    "position map": lambda study: study.patch("A", 0, at="all", coincident=True),
    "trace": lambda study: study.trace(at=["B", -1], verify=0),
    "generation": lambda study: interact.fv.generate(study.model, "from {x} to", tiny.DAYS, max_new_tokens=3),
}


@pytest.fixture(scope="module")
def llama_shaped(tmp_path_factory):
    """Return a loader by layer count: a narrow model with Llama-3.1-8B's heads, and an H100's remaining memory."""

    @functools.cache
    def load(layers):
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 4, "num_hidden_layers": layers}
        checkpoint = tiny.save_checkpoint(
            tmp_path_factory.mktemp("deep"), transformers.LlamaConfig(**tiny.BASE_OPTIONS | heads)
        )
        with SimulatedGPUs(capacity=64 * 10**9) as gpus:
            return gpus, interact.load_model(checkpoint, backend="bridge")

    return load


def count_syncs_and_launches(gpus, model, function, **limits):
    """Count the host syncs and kernel launches of a repeated call, excluding the fingerprint's syncs."""
    with gpus:
        study = interact.Study(model, tiny.make_design(days=3, replicates=1, space=True), progress=False, **limits)
        function(study)
        gpus.syncs.clear()
        gpus.launches.clear()
        function(study)
    return Counter(
        sync for sync in gpus.syncs if not re.search("site-packages|fingerprint", sync.file)
    ), gpus.launches.total()


@pytest.mark.parametrize("loop", INNER_LOOPS)
def test_inner_loops_never_wait_and_launches_do_not_limit_a_full_batch(llama_shaped, loop):
    syncs, launches = count_syncs_and_launches(*llama_shaped(2), INNER_LOOPS[loop])
    deeper_syncs, deeper_launches = count_syncs_and_launches(*llama_shaped(3), INNER_LOOPS[loop])
    small_batch_syncs, _ = count_syncs_and_launches(*llama_shaped(2), INNER_LOOPS[loop], batch_size=8)
    assert deeper_syncs == syncs == small_batch_syncs

    gpus, model = llama_shaped(2)
    with gpus:
        adapter = get_adapter(model)
        vars(adapter).update(EIGHT_BILLION)
        months = Prompts([[1] * 8 + [a, 2, b, *range(9), c, 3] for a, b, c in itertools.product(range(12), repeat=3)])
        rows = partition_tree(MemoryBudget(adapter), months, torch.bfloat16, step_count=3).batch_size
    layer_flops = 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    passes = {"trace": 2, "generation": 3}.get(loop, 1)
    assert (deeper_launches - launches) * LAUNCH_SECONDS < passes * rows * layer_flops / H100_FLOPS


# Loading


def test_gpu_without_bfloat16_gets_float32_or_float16(get_checkpoint):
    weights = tiny.make_hf_model(tiny.make_config("llama")).num_parameters()
    with SimulatedGPUs(limited_dtypes=True):
        assert get_adapter(interact.load_model(get_checkpoint("llama"))).dtype == torch.float32
    with SimulatedGPUs(capacity=4 * weights, limited_dtypes=True) as gpus:
        assert devices.select_dtype(None, [gpus[0].device], weights) == torch.float16


def test_float16_runs_without_out_dtype_matmul(on_gpus, cpu_result):
    supports_out_dtype_matmul.cache_clear()
    setup = Setup("bridge", dtype="float16")
    gpus, model = on_gpus(setup)
    with gpus:
        actual = experiments.run("Study.ablate", model)
    supports_out_dtype_matmul.cache_clear()
    experiments.assert_close(actual, cpu_result("Study.ablate", setup), 0.01)


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (2, {}, r'takes 0.000\d+ GB in bfloat16.* Use device_map="auto", or a quantised'),
        (1, {"device_map": "auto"}, "Use a quantised checkpoint"),
        (1, {"device_map": {"model": 0, "lm_head": "cpu"}}, "offloads weights"),
    ],
)
def test_oversized_model_is_refused_before_loading(get_checkpoint, monkeypatch, count, options, message):
    checkpoint = get_checkpoint("llama")
    monkeypatch.setattr(checkpoints, "load_hf_model", lambda *_: pytest.fail("the weights loaded"))
    with SimulatedGPUs(count, capacity=10**5), pytest.raises((MemoryError, ValueError), match=message):
        interact.load_model(checkpoint, **options)


def test_default_device_is_local_rank_gpu_or_mps(monkeypatch):
    monkeypatch.setattr(devices, "get_worker_info", lambda: WorkerInfo(5, 8, 1, 4))
    with SimulatedGPUs(4):
        assert devices.get_default_device() == "cuda:1"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.get_default_device() == "mps"


def test_the_check_passes_on_a_gpu(get_checkpoint, capsys):
    checkpoint = get_checkpoint("llama")
    with SimulatedGPUs():
        main(["--check", "--model", checkpoint])
    output = capsys.readouterr().out
    assert output.count("agrees with the plain path") == 4 and "torch.bfloat16 on cuda:0" in output


# Memory

UNBUDGETED = {"Study.by_replicate", "Study.prompts", "fv.extract", "fv.extract by heads", "fv.generate"}
LIKE_GEOMETRY = {
    "Study.attention",
    "Study.geometry at all tokens",
    "Study.activations",
    "Study.terms",
    "Study.projection",
    "Study.norms",
    "Study.lens",
    "Study.relations",
}
LIKE_ABLATE = {
    "Study.ablate components together",
    "Study.circuit",
    "Study.accuracy",
    "Study.replace",
    "Study.edit",
    "Study.steer pointwise",
    "Study.steer_to",
}
PARTS_OF_OTHERS = {
    "Study.attribute by head",
    "fv.Study.vectors",
    "fv.Study.alignment",
    "fv.Study.iid",
    "fv.Study.heads",
}
UNMEASURED = UNBUDGETED | LIKE_GEOMETRY | LIKE_ABLATE | PARTS_OF_OTHERS
"""A small budget means small batches, which are slow. A new experiment is measured unless it is named here."""


def measure_peak_gb(gpus, function):
    """Return the peak gigabytes that `function` allocates on the first GPU."""
    before = gpus[0].allocated_bytes
    gpus[0].reset_peak()
    with gpus:
        function()
    return (gpus[0].peak - before) / 1e9


def measure_leaked_bytes(gpus, function):
    gc.collect()
    before = gpus[0].allocated_bytes
    with gpus:
        function()
    gc.collect()
    return gpus[0].allocated_bytes - before


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name not in UNMEASURED])
def test_peak_memory_stays_within_the_budget(wide, name):
    gpus, model = wide
    assert measure_peak_gb(gpus, lambda: experiments.run(name, model, memory_gb=MEMORY_GB)) <= MEMORY_GB


@pytest.mark.parametrize("name", ["Study.ablate", "fv.Study.patching"])
def test_a_larger_budget_would_be_used(wide, name):
    """Otherwise the test above would pass even if the budget were ignored."""
    gpus, model = wide
    assert measure_peak_gb(gpus, lambda: experiments.run(name, model, memory_gb=10 * MEMORY_GB)) > MEMORY_GB


def test_an_edit_that_overshoots_the_budget_for_a_moment_is_caught(wide):
    def average_many_copies(activations, terms):
        copies = 1 + int(MEMORY_GB * 1e9 / activations.nbytes)
        return torch.stack([activations] * copies).mean(0)

    gpus, model = wide
    assert (
        measure_peak_gb(gpus, lambda: build_study(model, memory_gb=MEMORY_GB).edit(average_many_copies, 2)) > MEMORY_GB
    )


@pytest.mark.parametrize("name", ["Study.transplant aligned", "fv.Study.transfer"])
def test_collected_study_frees_its_memory(on_gpus, backend, name):
    gpus, model = on_gpus(Setup(backend))
    assert measure_leaked_bytes(gpus, lambda: experiments.run(name, model)) == 0


def test_an_edit_that_leaks_is_caught(on_gpus):
    kept = []

    def leak_activations(activations, terms):
        kept.append(activations.clone())
        return activations

    gpus, model = on_gpus(Setup("bridge"))
    leaked = measure_leaked_bytes(gpus, lambda: build_study(model).edit(leak_activations, 0))
    assert leaked == sum(tensor.nbytes for tensor in kept) > 0
