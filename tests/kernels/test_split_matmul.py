"""The tensor cores' split matmul, emulated on the CPU."""

import pytest
import tiny
import torch
import transformers

import interact
from interact.kernels import split_matmul
from interact.kernels.split_matmul import split_into_bfloat16, supports_split_matmul

CPU = torch.device("cpu")


@pytest.fixture
def out_dtype_matmuls():
    """Give the CPU CUDA's matmuls with `out_dtype`. Yield the shapes of their right operands."""
    shapes = []

    def emulate_mm(left, right, out_dtype):
        assert left.dtype == right.dtype == torch.bfloat16
        shapes.append(right.shape)
        return left.to(out_dtype) @ right.to(out_dtype)

    def emulate_addmm(total, left, right, out_dtype, *, out):
        return torch.add(total, emulate_mm(left, right, out_dtype), out=out)

    supports_split_matmul.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", emulate_mm, "CPU")
        library.impl("addmm.dtype_out", emulate_addmm, "CPU")
        yield shapes
    supports_split_matmul.cache_clear()


def test_three_summands_add_up_exactly():
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(64, 256, generator=generator) * torch.logspace(-20, 20, 64)[:, None]
    assert torch.equal(split_into_bfloat16(values).double().sum(0), values.double())


def test_device_without_out_dtype_is_rejected():
    assert not supports_split_matmul(CPU)


@pytest.mark.parametrize(
    ("summand_scales", "is_accepted"), [((1, 1, 1), True), ((1, 1, 0), False), ((1.5,) * 3, False)]
)
def test_device_check_rejects_inaccurate_results(out_dtype_matmuls, monkeypatch, summand_scales, is_accepted):
    scales = torch.tensor(summand_scales, dtype=torch.bfloat16)[:, None, None]
    monkeypatch.setattr(split_matmul, "split_into_bfloat16", lambda values: split_into_bfloat16(values) * scales)
    assert supports_split_matmul(CPU) == is_accepted


@pytest.mark.pretrained
def test_terms_and_trace_on_real_weights_are_as_accurate_as_float32(tmp_path, out_dtype_matmuls):
    """Use SmolLM2-135M's first three layers, where ABC is smallest, and float64 as the reference."""
    name = "HuggingFaceTB/SmolLM2-135M"
    transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=3).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
    design = tiny.make_design(days=3, replicates=1, space=True)
    split, float32 = (
        interact.Study(interact.load_model(tmp_path, backend="bridge", dtype=dtype), design, progress=False)
        for dtype in ("bfloat16", "float32")
    )
    reference = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.float64)
    reference.norm = torch.nn.Identity()
    with torch.no_grad():
        activations = reference(torch.tensor(split.prompts().token_ids.tolist())).last_hidden_state[:, -1]
    expected = interact.decompose(activations.view(3, 3, 3, -1), "ABC")["ABC"]

    out_dtype_matmuls.clear()
    split_error, float32_error = ((study.terms(2)["ABC"] - expected).norm() for study in (split, float32))
    assert (576, 1536) in out_dtype_matmuls
    assert split_error < 1.5 * float32_error

    split_trace, float32_trace = (
        study.trace("C", at=-1, verify=0).set_index("component").estimate for study in (split, float32)
    )
    assert (split_trace - float32_trace).abs().max() < 1e-4 * float32_trace.abs().max()
