"""The adapter for HookedTransformer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import linear

from interact.kernels import fused
from interact.models.adapters.base import (
    MLP,
    Adapter,
    Block,
    Hook,
    Model,
    RotaryEmbedding,
    TensorFunction,
    identity,
    make_full_width_norm,
    parse_soft_cap,
)
from interact.models.adapters.families import RotaryLayout
from interact.models.hooks import has_user_hooks

POST_NORM_ARCHITECTURES = ("Olmo2ForCausalLM", "Olmo3ForCausalLM")
"""In these architectures, ln1 and ln2 come after attention and the MLP."""
FULL_WIDTH_QK_NORM_ARCHITECTURES = (*POST_NORM_ARCHITECTURES, "OlmoeForCausalLM")


class HookedAdapter(Adapter):
    FINGERPRINT_LABEL = "HookedAdapter"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._rotary_layout = RotaryLayout.INTERLEAVED if model.cfg.rotary_adjacent_pairs else RotaryLayout.ROTATE_HALF
        self._rotary_embeddings: dict[tuple[str, str], RotaryEmbedding] = {}
        self._float32_tables: dict[tuple[Any, int], tuple[Tensor, Tensor]] = {}

    @property
    def name(self) -> str:
        """Return the model's name. Only `tokenizer_name` includes the hub owner, so use it if it names this model.

        Unrelated models can share a tokenizer.
        """
        cfg = self.model.cfg
        has_matching_tokenizer = str(cfg.tokenizer_name).rstrip("/").split("/")[-1] == cfg.model_name
        name = cfg.tokenizer_name if has_matching_tokenizer else cfg.model_name
        return f"{name} at {cfg.checkpoint_label_type} {cfg.checkpoint_value}" if cfg.from_checkpoint else name

    @property
    def is_processed(self) -> bool:
        return str(self.model.cfg.normalization_type).endswith("Pre")

    @property
    def unsupported_reason(self) -> str | None:
        if self.model.cfg.use_dynamic_ntk_rope:
            return "use_dynamic_ntk_rope rebuilds its rotary tables for each sequence length"
        return super().unsupported_reason

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self.model.cfg))

    @contextmanager
    def upcast_to_float32(self) -> Iterator[None]:
        """Compute in float32, with float32 rotary tables: their rounding alone changes early layers' terms by 20%."""
        has_rounded_tables = self.can_upcast and self.model.cfg.positional_embedding_type == "rotary"
        attn_modules = [block.attn for block in self.model.blocks] if has_rounded_tables else []
        rounded_tables = [(attn.rotary_sin, attn.rotary_cos) for attn in attn_modules]
        try:
            for attn in attn_modules:
                attn.rotary_sin, attn.rotary_cos = self._get_float32_tables(attn)
            with super().upcast_to_float32():
                yield
        finally:
            for attn, tables in zip(attn_modules, rounded_tables, strict=True):
                attn.rotary_sin, attn.rotary_cos = tables

    def _get_float32_tables(self, attn: Any) -> tuple[Tensor, Tensor]:
        """Return the sin and cos tables of `attn` in float32, or its current tables if the user has modified them."""
        current = (attn.rotary_sin, attn.rotary_cos)
        length = len(attn.rotary_sin)
        if (attn, length) not in self._float32_tables:
            rotary_dim = self.model.cfg.rotary_dim
            recomputed = attn.calculate_sin_cos_rotary(rotary_dim, length, attn._rotary_base(), torch.float32)
            sin, cos = (table.to(attn.rotary_sin.device) for table in recomputed)
            is_unmodified = all(
                torch.equal(exact.to(table), table) for exact, table in zip((sin, cos), current, strict=True)
            )
            self._float32_tables[attn, length] = (sin, cos) if is_unmodified else current
        return self._float32_tables[attn, length]

    def build_block(self, layer: int) -> Block:
        cfg = self.model.cfg
        block = self.model.blocks[layer]
        attn = block.attn
        device = attn.W_Q.device
        rotary_embedding = None
        if cfg.positional_embedding_type == "rotary":
            key = (attn.attn_type, str(device))
            rotary_embedding = self._rotary_embeddings.setdefault(key, partial(self._compute_cos_sin, attn))
        is_post_norm = cfg.original_architecture in POST_NORM_ARCHITECTURES
        return Block(
            device=device,
            attn_norm=self.build_attention_norm(layer),
            project_qkv=partial(self._project_qkv, attn),
            rotary_embedding=rotary_embedding,
            scale=1 / float(attn.attn_scale),
            soft_cap=parse_soft_cap(cfg.attn_scores_soft_cap),
            sliding_window=cfg.window_size if attn.attn_type == "local" else None,
            sinks=getattr(attn, "sinks", None),
            attn_out=lambda heads: linear(heads, attn.W_O.flatten(0, 1).T, attn.b_O),
            attn_post_norm=self.get_post_norm(layer, Hook.HEADS),
            mlp_norm=identity if is_post_norm else _build_norm(block.ln2),
            mlp=_build_fused_mlp(block.mlp) or self.wrap_mlp_module(layer),
            mlp_post_norm=self.get_post_norm(layer, Hook.NEURONS),
            is_parallel=cfg.parallel_attn_mlp,
        )

    def build_attention_norm(self, layer: int) -> TensorFunction:
        is_post_norm = self.model.cfg.original_architecture in POST_NORM_ARCHITECTURES
        return identity if is_post_norm else _build_norm(self.model.blocks[layer].ln1)

    def project_head(
        self, layer: int, hook: Hook, head: int, normed: Float[Tensor, "1 token d_model"]
    ) -> Float[Tensor, "1 token d_head"]:
        attn = self.model.blocks[layer].attn
        letter = hook.name[0]
        prefix = "_" if hasattr(attn, f"_W_{letter}") else ""  # `W_K` and `W_V` repeat each KV head for its group
        weights, biases = (getattr(attn, f"{prefix}{name}_{letter}") for name in "Wb")
        return linear(normed, weights[head].T, biases[head])

    def _project_qkv(self, attn: Any, normed: Float[Tensor, "1 row d_model"]) -> tuple[Tensor, Tensor, Tensor]:
        cfg = self.model.cfg
        inputs = [normed] * 3
        if cfg.use_split_qkv_input or cfg.use_attn_in:  # these give each head a separate input
            kv_head_count = self.n_heads if cfg.ungroup_grouped_query_attention else self.d_kv // self.d_head
            inputs = [
                normed[:, :, None].expand(-1, -1, count, -1) for count in (self.n_heads, kv_head_count, kv_head_count)
            ]
        q, k, v = attn.calculate_qkv_matrices(*inputs)
        if cfg.original_architecture in FULL_WIDTH_QK_NORM_ARCHITECTURES:
            q, k = make_full_width_norm(attn.q_norm)(q), make_full_width_norm(attn.k_norm)(k)
        q, k = (self._rotary_layout.permute_to_halves(heads, cfg.rotary_dim or 0) for heads in (q, k))
        return q, k, v

    def _compute_cos_sin(
        self, attn: Any, positions: Int[Tensor, " row"]
    ) -> tuple[Float[Tensor, "row pair"], Float[Tensor, "row pair"]]:
        # The tables grow to the longest prompt that the model has run, and backend verification runs the longest.
        cos, sin = (
            self._rotary_layout.deduplicate_angles(table[positions]) for table in (attn.rotary_cos, attn.rotary_sin)
        )
        return cos, sin

    def embed_tokens(self, tokens: Int[Tensor, " row"], positions: Int[Tensor, " row"]) -> Float[Tensor, "row d_model"]:
        resid = self.model.embed(tokens[None])[0]
        if self.model.cfg.positional_embedding_type == "standard":
            return resid + self.model.W_pos[positions]
        return resid

    def get_output_layer(self) -> nn.Module:
        return self.model.unembed

    def get_unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None] | None:
        is_standard = type(self.output_layer).__module__.startswith("transformer_lens.")
        return (self.model.W_U.T, self.model.b_U) if is_standard and not has_user_hooks([self.output_layer]) else None

    def get_hook_path(self, layer: int, hook: Hook) -> str:
        is_unnormed = hook is Hook.MLP_IN and self.model.cfg.original_architecture in POST_NORM_ARCHITECTURES
        return "mlp" if is_unnormed else hook.value

    def count_neurons(self, layer: int) -> int:
        return self.d_mlp

    def get_output_matrix(self, layer: int, hook: Hook) -> Float[Tensor, "width d_model"]:
        block = self.model.blocks[layer]
        return block.attn.W_O.flatten(0, 1) if hook is Hook.HEADS else block.mlp.W_out

    def get_post_norm(self, layer: int, hook: Hook) -> TensorFunction:
        name = "ln1" if hook is Hook.HEADS else "ln2"
        if self.model.cfg.original_architecture not in POST_NORM_ARCHITECTURES:
            name += "_post"
        return getattr(self.model.blocks[layer], name, identity)


def _build_norm(module: Any) -> TensorFunction:
    """Return a fused kernel for `module`, or else `module`. A processed model's "Pre" norms have no weights."""
    class_name = type(module).__name__.removesuffix("Pre")
    weight = getattr(module, "w", None)
    if class_name == "RMSNorm":
        return fused.make_rms_norm(weight, module.eps)
    if class_name == "LayerNorm":
        return fused.make_layer_norm(weight, getattr(module, "b", None), module.eps)
    return module


def _build_fused_mlp(module: Any) -> MLP | None:
    class_name = type(module).__name__
    if class_name not in ("MLP", "GatedMLP") or module.cfg.is_layer_norm_activation():
        return None
    out_proj = (module.W_out.T, module.b_out)
    if class_name == "MLP":
        return fused.FusedMLP((module.W_in.T, module.b_in), module.act_fn, None, out_proj)
    if module.b_in.any():  # GatedMLP adds it after the gating
        return None
    return fused.FusedMLP((module.W_gate.T, None), module.act_fn, (module.W_in.T, None), out_proj)
