import copy
import warnings
from dataclasses import replace

import naive
import numpy as np
import pytest
import tiny
import torch
import transformers
from engine_checks import (
    EDITABLE_HOOKS,
    VOCABULARY_SCORING,
    assert_falls_back_to_eager,
    assert_tree_backend_matches_hooks,
    create_execution_backend,
    make_mixed_prompts,
    make_vocabulary_intervention,
)
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

import interact
from interact.engine import (
    Edit,
    EditKind,
    Engine,
    GreedyDecoding,
    Intervention,
    Prompts,
    Site,
)
from interact.engine.eager.backend import EagerBackend
from interact.engine.readout.logits import compute_logit_chunks, reduce_logit_chunks, select_greedy_tokens
from interact.engine.scheduler import schedule_interventions
from interact.engine.tree import backend as tree_backend_module
from interact.engine.tree.backend import TreeBackend
from interact.engine.tree.prefix_tree import PrefixTree, argsort_prompts
from interact.engine.tree.tiles import group_rows_into_tiles
from interact.errors import PlainPathWarning
from interact.models.adapters.base import Hook
from interact.models.adapters.families import FAMILIES
from interact.models.adapters.registry import get_adapter


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_loaded_model_matches_transformers_and_tree_backend_matches_hooks(get_checkpoint, backend, name):
    model = interact.load_model(get_checkpoint(name), backend=backend, device="cpu")
    assert type(model).__name__ == {"hooked": "HookedTransformer", "bridge": "TransformerBridge"}[backend]
    ids = torch.randint(1, tiny.VOCAB_SIZE, (2, 40), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = tiny.make_hf_model(tiny.CONFIGS[name]())(ids).logits
        assert (model(ids) - expected).norm() < 1e-4 * expected.norm()
    assert_tree_backend_matches_hooks(model, make_mixed_prompts())


@pytest.mark.parametrize(
    "change", [{"sliding_window": 100}, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}]
)
def test_tiny_gemma2_logits_depend_on_sliding_window_and_soft_caps(change):
    config = tiny.CONFIGS["gemma2"]()
    ids = torch.arange(12)[None]
    changed_config = copy.deepcopy(config)
    changed_config.update(change)
    assert (tiny.make_hf_model(config)(ids).logits - tiny.make_hf_model(changed_config)(ids).logits).abs().max() > 0.1


def test_tree_backend_supports_user_built_multimodal_bridge():
    source = tiny.make_hf_model(tiny.CONFIGS["gemma3-multimodal"]())
    assert_tree_backend_matches_hooks(
        build_bridge_from_module(source, type(source).__name__, hf_config=source.config), make_mixed_prompts()
    )


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="needs HookedTransformer")
def test_tree_backend_supports_processed_hooked_transformer():
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    cfg = HookedTransformerConfig(
        n_layers=3, d_model=32, d_head=8, n_ctx=32, d_vocab=tiny.VOCAB_SIZE, act_fn="gelu", seed=0, device="cpu"
    )
    model = HookedTransformer(cfg)
    model.process_weights_()
    assert_tree_backend_matches_hooks(model, make_mixed_prompts())


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="needs HookedTransformer")
def test_process_weights_preserves_log_probs_with_tied_embeddings(get_checkpoint):
    model = interact.load_model(get_checkpoint("gpt2"), device="cpu")
    ids = torch.arange(9)[None]
    expected = model(ids).log_softmax(-1)
    model.process_weights_()
    torch.testing.assert_close(model(ids).log_softmax(-1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@torch.no_grad()
def test_tree_backend_fuses_known_norms_and_mlps(get_checkpoint, backend, name):
    model = interact.load_model(get_checkpoint(name), backend=backend, device="cpu")
    called_modules = []
    block = model.blocks[1]
    for module in (block.ln1, block.ln2, block.mlp):
        module.register_forward_hook(lambda module, *_: called_modules.append(module))
    for backend_class, expected_count in [(TreeBackend, 0), (EagerBackend, 3)]:
        create_execution_backend(model, backend_class, [[1, 2, 3]]).get_residuals()
        assert len(set(called_modules)) == expected_count


class DoublingWrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def test_tree_backend_supports_custom_modules(get_checkpoint, backend):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    first_mlp, second_mlp, third_mlp = (getattr(block.mlp, "original_component", block.mlp) for block in model.blocks)
    first_mlp.act_fn = torch.nn.Tanh()
    if backend == "hooked":
        second_mlp.b_in += 0.5
        model.blocks[2].ln2 = DoublingWrapper(model.blocks[2].ln2)
    else:
        third_mlp.up_proj = DoublingWrapper(third_mlp.up_proj)
    assert_tree_backend_matches_hooks(model, make_mixed_prompts())


def test_tree_backend_supports_bridge_in_compatibility_mode(get_checkpoint):
    model = interact.load_model(get_checkpoint("gpt2"), backend="bridge", device="cpu")
    model.enable_compatibility_mode()
    assert_tree_backend_matches_hooks(model, make_mixed_prompts())


def test_load_model_uses_bridge_for_unsupported_rope_scaling(tmp_path):
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}}
    rope["sliding_attention"] = {"rope_type": "default", "rope_theta": 100.0}
    path = tiny.save_checkpoint(tmp_path, transformers.Gemma3TextConfig(**tiny.GEMMA_OPTIONS, rope_parameters=rope))
    model = interact.load_model(path, device="cpu")
    assert type(model).__name__ == "TransformerBridge"
    assert_tree_backend_matches_hooks(model, make_mixed_prompts())
    with pytest.raises(ValueError, match=r"linear RoPE|no HookedTransformer"):
        interact.load_model(path, backend="hooked")


def test_load_model_uses_bridge_if_conversion_changes_logits(tmp_path):
    path = tiny.save_checkpoint(tmp_path, transformers.LlamaConfig(**tiny.GQA_OPTIONS, attention_bias=True))
    assert type(interact.load_model(path, device="cpu")).__name__ == "TransformerBridge"


@pytest.mark.parametrize("batch_size", [1, 7])
def test_results_are_independent_of_batch_size(model, batch_size):
    assert_tree_backend_matches_hooks(model, make_mixed_prompts(1, count=8), batch_size=batch_size)


@torch.no_grad()
def test_kv_cache_over_budget_is_recomputed_per_partition(model):
    assert (
        len(create_execution_backend(model, TreeBackend, make_mixed_prompts(2), memory_gb=1.4e-4).get_partitions()) > 2
    )
    assert_tree_backend_matches_hooks(model, make_mixed_prompts(2), memory_gb=1.4e-4)


@pytest.mark.parametrize("seed", range(5))
def test_prefix_tree_has_one_node_per_prefix_and_tiles_cover_all_rows(seed):
    token_lists = make_mixed_prompts(seed, count=1 + 40 * seed)
    prompts = Prompts(token_lists)
    assert list(map(prompts.get_token_ids, range(len(token_lists)))) == token_lists
    tree = PrefixTree(prompts, argsort_prompts(prompts))
    leaf_paths = tree.build_leaf_paths(np.arange(len(token_lists)))
    tokens, inner_paths = tree.get_inner_tokens_and_paths(np.arange(tree.inner_node_count))
    assert tree.inner_node_count == len(
        {tuple(prompt[:end]) for prompt in token_lists for end in range(1, len(prompt))}
    )
    for prompt_index, path in zip(tree.prompt_indices, leaf_paths, strict=True):
        assert tokens[path[path >= 0][:-1]].tolist() == token_lists[prompt_index][:-1]
    for paths in (leaf_paths, leaf_paths[:1], inner_paths):
        assert list(dict.fromkeys(group_rows_into_tiles(paths).ravel().tolist())) == list(range(len(paths)))


def test_out_of_memory_error_halves_batch_size(model, monkeypatch):
    original_forward = tree_backend_module.forward_layers
    row_counts = []

    def forward_with_memory_limit(adapter, cache, resid, *args, **kwargs):
        row_counts.append(len(resid))
        if len(resid) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original_forward(adapter, cache, resid, *args, **kwargs)

    monkeypatch.setattr(tree_backend_module, "forward_layers", forward_with_memory_limit)
    monkeypatch.setattr("interact.engine.tree.capture.forward_layers", forward_with_memory_limit)
    assert_tree_backend_matches_hooks(model, make_mixed_prompts(3))
    assert max(row_counts) > 10


@torch.no_grad()
def test_generation_with_kv_cache_matches_eager_backend(get_checkpoint, backend):
    model = interact.load_model(get_checkpoint("gemma2"), backend=backend, device="cpu")
    prompts = make_mixed_prompts(4, count=6)
    rows = np.repeat(np.arange(len(prompts)), 2)[::-1].copy()
    vectors = torch.randn(len(rows), 32, generator=torch.Generator().manual_seed(0))
    additive_edits = [Edit(Site(layer), vectors * (1 + layer)) for layer in range(3)]
    overwriting_edits = [
        Edit(Site(layer), vectors, kind=EditKind.OVERWRITE, overwrite_mask=torch.arange(32) < 20) for layer in (0, 2)
    ]
    edit_lists = [
        (),
        *((edit,) for edit in additive_edits),
        (additive_edits[0], additive_edits[2]),
        *((edit,) for edit in overwriting_edits),
    ]
    interventions = [Intervention(rows, edits) for edits in edit_lists]
    readout = GreedyDecoding(6, lambda _, new_tokens: new_tokens[-1] % 5 == 0)

    def generate_tokens(backend_class, memory_gb):
        execution_backend = create_execution_backend(model, backend_class, prompts, 6, memory_gb=memory_gb)
        return [result.to_sequences() for result in schedule_interventions(execution_backend, interventions, readout)]

    actual = generate_tokens(TreeBackend, 4e-4)
    assert actual == generate_tokens(EagerBackend, 1)
    assert len(set(map(str, actual))) == len(interventions)
    assert len(set(map(len, actual[1]))) > 1


@pytest.mark.parametrize("name", ["llama", "gemma2", "pythia"])
@torch.no_grad()
def test_stacked_component_edits_match_eager_backend(get_checkpoint, backend, name):
    model = interact.load_model(get_checkpoint(name), backend=backend, device="cpu")
    prompts = make_mixed_prompts(5)
    generator = torch.Generator().manual_seed(0)

    def make_random_edit(layer, hook):
        width = get_adapter(model).get_width(layer, hook)
        values = torch.randn(len(prompts), width, generator=generator)
        return Edit(Site(layer, hook), values, kind=EditKind.OVERWRITE, overwrite_mask=torch.arange(width) % 3 == 0)

    interventions = [make_vocabulary_intervention(len(prompts), make_random_edit(1, hook)) for hook in EDITABLE_HOOKS]
    interventions.append(
        make_vocabulary_intervention(len(prompts), make_random_edit(0, Hook.HEADS), make_random_edit(2, Hook.NEURONS))
    )
    actual, expected = (
        [
            scores.log_prob
            for scores in schedule_interventions(
                create_execution_backend(model, backend_class, prompts), interventions, VOCABULARY_SCORING
            )
        ]
        for backend_class in (TreeBackend, EagerBackend)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.abs(np.diff(actual, axis=0)).max(axis=(1, 2)).min() > 0.1


@pytest.mark.parametrize("backend_class", [TreeBackend, EagerBackend])
@torch.no_grad()
def test_unfired_hook_raises_error(get_checkpoint, backend_class):
    model = interact.load_model(get_checkpoint("llama"), backend="bridge", device="cpu")
    execution_backend = create_execution_backend(model, backend_class, [[1, 2, 3]])
    model.blocks[1].mlp.forward = lambda x: 0 * x
    model.blocks[1].mlp.original_component.up_proj = DoublingWrapper(
        torch.nn.Linear(1, 1)
    )  # so that the MLP is not fused
    intervention = make_vocabulary_intervention(1, Edit(Site(1, Hook.NEURONS), torch.ones(1, 48)))
    with pytest.raises(ValueError, match=r"never reached blocks\.1\.mlp\.hook_post"):
        list(schedule_interventions(execution_backend, [intervention], VOCABULARY_SCORING))


def test_mismatching_architecture_falls_back_to_eager_and_warns_once(get_checkpoint, monkeypatch):
    monkeypatch.delitem(FAMILIES, "granite")
    model = interact.load_model(get_checkpoint("granite"), device="cpu")
    design = tiny.make_design(days=3, replicates=1)
    with pytest.warns(PlainPathWarning, match="differs from the model's own") as caught_warnings:
        study = interact.Study(model, design, progress=False)
        frame = study.accuracy(coincident=True, per_prompt=True)
        interact.Study(model, design, progress=False).ablate("AB")
    assert sum(warning.category is PlainPathWarning for warning in caught_warnings) == 1
    naive.assert_scores(frame, model, design, [])


def compute_distorted_logits(*args):
    return (chunk + 0.01 * chunk.sin() for chunk in compute_logit_chunks(*args))


def test_verification_detects_error_despite_logit_offset(get_checkpoint, backend, monkeypatch):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    get_adapter(model).unembedding[1].data += 300
    monkeypatch.setattr(tree_backend_module, "compute_logit_chunks", compute_distorted_logits)
    assert_falls_back_to_eager(model)


@pytest.mark.parametrize("scale_factor", [1.1, 1.01])
def test_verification_detects_wrong_attention_scale_in_bfloat16(get_checkpoint, backend, monkeypatch, scale_factor):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu", dtype="bfloat16")
    adapter_class = type(get_adapter(model))
    build_block = adapter_class.build_block

    def build_misscaled_block(*args):
        block = build_block(*args)
        return replace(block, scale=scale_factor * block.scale)

    monkeypatch.setattr(adapter_class, "build_block", build_misscaled_block)
    assert_falls_back_to_eager(model)


def test_verification_ignores_implausible_rounding_estimate(get_checkpoint, backend, monkeypatch):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu")
    monkeypatch.setattr("interact.engine.backend.perturb_by_ulp", lambda values, *_: 1e3 * values.flip(-1))
    monkeypatch.setattr(tree_backend_module, "compute_logit_chunks", compute_distorted_logits)
    assert_falls_back_to_eager(model)


@torch.no_grad()
def test_bfloat16_model_returns_float32_logits_on_both_backends(get_checkpoint, backend):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu", dtype="bfloat16")
    unedited = [make_vocabulary_intervention(len(make_mixed_prompts()))]
    actual, expected = (
        torch.from_numpy(
            schedule_interventions(
                create_execution_backend(model, backend_class, make_mixed_prompts()), unedited, VOCABULARY_SCORING
            )[0].log_prob
        )
        for backend_class in (TreeBackend, EagerBackend)
    )
    for log_probs in (actual, expected):
        assert len(log_probs[0].unique()) > 0.99 * tiny.VOCAB_SIZE
    actual, expected = (log_probs - log_probs.mean(1, keepdim=True) for log_probs in (actual, expected))
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("widths", [[4096, 4096, 1105], [700], [512, 3]])
def test_chunked_logit_reduction_matches_full_vocabulary(widths):
    logits = torch.randn(9, sum(widths), generator=torch.Generator().manual_seed(0))
    logits[0, :4] += 10  # puts the four largest logits in one top-k block
    logits[1:3] += torch.tensor([[300], [-300]])  # exp would overflow or underflow without the shift
    candidate_token_ids = np.array([0, 300, sum(widths) - 1])
    stats = reduce_logit_chunks(logits.clone().split(widths, 1), candidate_token_ids)
    assert torch.equal(stats.top_logits, logits.topk(4).values)
    assert torch.equal(stats.candidate_logits, logits[:, candidate_token_ids])
    assert stats.token.tolist() == select_greedy_tokens(logits.split(widths, 1)).tolist() == logits.argmax(1).tolist()
    torch.testing.assert_close(stats.logsumexp, logits.logsumexp(1))
    non_candidate_logits = logits.index_fill(1, torch.from_numpy(candidate_token_ids), -torch.inf)
    torch.testing.assert_close(stats.non_candidate_logsumexp, non_candidate_logits.logsumexp(1))


def list_forward_hooks(model):
    return {
        name: list(module._forward_hooks)
        for name, module in model.named_modules()
        if name.endswith(("hook_out", "post", "hook_in"))
    }


@pytest.mark.parametrize("has_user_hook", [False, True])
@pytest.mark.parametrize("error_class", [KeyboardInterrupt, ZeroDivisionError])
def test_model_state_is_restored_after_exception(get_checkpoint, backend, error_class, has_user_hook, monkeypatch):
    model = interact.load_model(get_checkpoint("llama"), backend=backend, device="cpu").train().requires_grad_(True)
    if has_user_hook:
        model.add_hook("blocks.1.hook_resid_post", lambda resid, hook: resid * 2)
    original_hooks = list_forward_hooks(model)
    original_weights = copy.deepcopy(model.state_dict())

    def raise_error(_edits, resid, _token_indices):
        assert not resid.requires_grad
        raise error_class

    monkeypatch.setattr("interact.engine.batch.BatchedEdits.apply_in_place", raise_error)
    engine = Engine(model)
    with warnings.catch_warnings(action="ignore"), pytest.raises(error_class), engine.open_session():
        engine.read_activations(Prompts(make_mixed_prompts()), [Site(2)], [Edit(Site(1), torch.ones(1, 32))])
    assert list_forward_hooks(model) == original_hooks
    assert model.training and torch.is_grad_enabled()
    assert all(torch.equal(value, original_weights[name]) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "other"}, "Unknown backend"),
        ({"dtype": "int8"}, "Unknown dtype"),
        ({"device": "gpu"}, "Cannot use the device"),
        ({"name": "no such/model !"}, "spelling"),
    ],
)
def test_load_model_error_names_invalid_argument(get_checkpoint, arguments, message):
    with pytest.raises(ValueError, match=message):
        interact.load_model(**{"name": get_checkpoint("llama")} | arguments)


def test_load_model_explains_access_to_gated_repository(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def raise_gated_error(name, **_):
        raise OSError("gated") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", raise_gated_error)
    with pytest.raises(ValueError, match="accept its licence"):
        interact.load_model("meta-llama/Llama-3.1-8B")


def test_study_rejects_unwrapped_transformers_model():
    with pytest.raises(TypeError, match="load_model"):
        interact.Study(tiny.make_hf_model(tiny.CONFIGS["llama"]()), tiny.make_design())
