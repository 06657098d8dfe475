"""The adapter for TransformerBridge."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from interact.errors import UnsupportedError
from interact.kernels import fused
from interact.models.adapters.base import (
    MLP,
    Adapter,
    Block,
    Hook,
    Model,
    RotaryEmbedding,
    TensorFunction,
    has_quantised_weights,
    identity,
    make_full_width_norm,
    parse_soft_cap,
)
from interact.models.adapters.families import FAMILIES, Family
from interact.models.adapters.rotary import get_length_scaling
from interact.models.hooks import has_user_hooks

LLAMA_LIKE_PREFIXES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Granite", "Olmo2", "Olmo3")
FUSED_RMS_NORM_CLASSES = {f"{family}RMSNorm" for family in (*LLAMA_LIKE_PREFIXES, "Mixtral", "Qwen3Moe", "Olmoe")}
FUSED_MLP_CLASSES = {
    f"{family}MLP" for family in (*LLAMA_LIKE_PREFIXES, "Gemma2", "Gemma3", "GPT2", "GPTNeoX", "GPTNeo", "GPTJ", "Phi")
}
"""The class names that have a fused kernel."""
HOOK_PATHS = {
    Hook.RESID_PRE: "hook_in",
    Hook.QUERIES: "attn.q.hook_out",
    Hook.KEYS: "attn.k.hook_out",
    Hook.VALUES: "attn.v.hook_out",
    Hook.PATTERN: "attn.hook_pattern",
    Hook.HEADS: "attn.o.hook_in",
    Hook.NEURONS: "mlp.out.hook_in",
    Hook.MLP_OUT: "mlp.hook_out",
    Hook.RESID_POST: "hook_out",
}


class BridgeAdapter(Adapter):
    FINGERPRINT_LABEL = "BridgeAdapter"

    def __init__(self, model: Model, rotary_length: int | None = None) -> None:
        super().__init__(model)
        self._rotary_length = rotary_length
        self._config = model.original_model.config.get_text_config()
        self._family = FAMILIES.get(self._config.model_type, Family())
        self.logit_scale = float(self._family.get_logit_scale(self._config))
        self.residual_scale = float(self._family.get_residual_scale(self._config))
        self._rotary_embeddings: dict[str | None, RotaryEmbedding] = {}
        self.length_scaling = get_length_scaling(self._config)
        if self.length_scaling and self.length_scaling.dynamic_factor:
            self.n_ctx = int(self.n_ctx * self.length_scaling.dynamic_factor)

    @property
    def name(self) -> str:
        return self.model.cfg.model_name

    @property
    def is_processed(self) -> bool:
        return bool(getattr(self.model, "_weights_processed", False))

    @property
    def unsupported_reason(self) -> str | None:
        return super().unsupported_reason or self._family.get_unsupported_reason(self._config)

    def get_config(self) -> dict[str, Any]:
        return self._config.to_dict() | {"compatibility_mode": self.model.compatibility_mode}

    def build_block(self, layer: int) -> Block:
        config = self._config
        family = self._family
        block = self.model.blocks[layer]
        attn = block.attn
        rotary_embedding = self._get_rotary_embedding(layer)
        has_shared_norm = self.shares_attention_norm(layer, Hook.MLP_IN)
        attn_norm = self.build_attention_norm(layer)
        return Block(
            device=attn.o.weight.device,
            attn_norm=attn_norm,
            project_qkv=self._build_qkv_projection(attn, rotary_embedding),
            rotary_embedding=rotary_embedding,
            scale=family.attention_scale or float(getattr(attn, "scaling", self.d_head**-0.5)),
            soft_cap=parse_soft_cap(getattr(config, "attn_logit_softcapping", None)),
            sliding_window=family.get_sliding_window(config, layer),
            sinks=getattr(attn, "sinks", None),
            attn_out=attn.o,
            attn_post_norm=self.get_post_norm(layer, Hook.HEADS),
            mlp_norm=attn_norm if has_shared_norm or family.is_post_norm else self._build_norm(block.ln2),
            mlp=self._build_fused_mlp(block.mlp) or self.wrap_mlp_module(layer),
            mlp_post_norm=self.get_post_norm(layer, Hook.NEURONS),
            is_parallel=has_shared_norm or bool(getattr(config, "use_parallel_residual", False)),
            residual_scale=self.residual_scale,
        )

    def build_attention_norm(self, layer: int) -> TensorFunction:
        return identity if self._family.is_post_norm else self._build_norm(self.model.blocks[layer].ln1)

    def shares_attention_norm(self, layer: int, hook: Hook) -> bool:
        if hook is Hook.MLP_IN:
            return not self._family.is_post_norm and not hasattr(self.model.blocks[layer], "ln2")
        return super().shares_attention_norm(layer, hook)

    def project_head(
        self, layer: int, hook: Hook, head: int, normed: Float[Tensor, "1 token d_model"]
    ) -> Float[Tensor, "1 token d_head"]:
        module = getattr(self.model.blocks[layer].attn, hook.name[0].lower()).original_component
        if not is_standard_linear(module):
            return module(normed).narrow(-1, head * self.d_head, self.d_head)
        weight, bias = _get_weight_and_bias(module)
        rows = slice(head * self.d_head, (head + 1) * self.d_head)
        return linear(normed, weight[rows], None if bias is None else bias[rows])

    def embed_tokens(self, tokens: Int[Tensor, " row"], positions: Int[Tensor, " row"]) -> Float[Tensor, "row d_model"]:
        resid = self.model.embed(tokens[None])[0] * self._family.get_embedding_scale(self._config)
        if self.model.cfg.positional_embedding_type != "rotary":
            return resid + self.model.pos_embed.weight[positions + self._family.position_offset]
        return resid

    def wrap_mlp_module(self, layer: int) -> MLP:
        """Wrap the MLP of `layer`. OPT has no MLP module: its linear layers and activation belong to the block."""
        block = self.model.blocks[layer]
        if (activation := getattr(block.original_component, "activation_fn", None)) is None:
            return super().wrap_mlp_module(layer)
        up_proj = getattr(block.mlp, "in")
        return lambda normed, neuron_hook: block.mlp.out(neuron_hook(activation(up_proj(normed))))

    def pin_rotary_length(self, length: int) -> Adapter:
        is_scaled = self.length_scaling is not None and length > self.length_scaling.switch_length
        return type(self)(self.model, length) if is_scaled else self

    def run_forward(self, tokens: Int[Tensor, "prompt position"]) -> Float[Tensor, "prompt _position vocab"]:
        self._reset_dynamic_rope()
        return super().run_forward(tokens)

    def run_with_kv_cache(
        self, tokens: Int[Tensor, "prompt position"], cached_length: int, kv_cache: Any
    ) -> tuple[Tensor, Any]:
        self._reset_dynamic_rope()
        tokens = tokens.to(self.model.cfg.device)
        mask = tokens.new_ones(len(tokens), cached_length + tokens.shape[1])
        output = self.model.original_model(tokens, attention_mask=mask, past_key_values=kv_cache, use_cache=True)
        return output.logits, output.past_key_values

    def get_output_layer(self) -> nn.Module:
        module = self.model.original_model.get_output_embeddings()
        module = self.model.unembed if module is None else module
        return getattr(module, "original_component", module)

    def get_unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None] | None:
        return _get_weight_and_bias(self.output_layer) if is_standard_linear(self.output_layer) else None

    def get_hook_path(self, layer: int, hook: Hook) -> str:
        """Return the attribute path of `hook`, which for `MLP_OUT` is the target of the bridge's alias.

        Without that alias, as in Granite, the block's `hook_mlp_out` does not run torch's forward hooks.
        """
        if hook is Hook.MLP_OUT:
            return self.model.blocks[layer].hook_aliases.get(hook.value, HOOK_PATHS[hook])
        if hook is not Hook.MLP_IN:
            return HOOK_PATHS[hook]
        if reason := self._family.get_unsupported_reason(self._config):
            raise UnsupportedError(f"The input of this model's MLPs cannot be read or edited, because {reason}.")
        if self.shares_attention_norm(layer, hook):
            return "mlp.hook_in"
        return "mlp" if self._family.is_post_norm else "ln2"

    def count_neurons(self, layer: int) -> int:
        module = self._get_output_projection(layer, Hook.NEURONS)
        return getattr(module, "in_features", None) or module.nx  # GPT-2's Conv1D calls it nx

    def get_output_matrix(self, layer: int, hook: Hook) -> Float[Tensor, "width d_model"]:
        module = self._get_output_projection(layer, hook)
        if _is_linear_class(module):
            weight, _ = _get_weight_and_bias(module)
            return weight.T
        # For a LoRA or quantised layer, recover the matrix by applying the layer to the identity matrix.
        tensor_options = {"dtype": self.dtype, "device": next(module.parameters()).device}
        width = self.get_width(layer, hook)
        return module(torch.eye(width, **tensor_options)) - module(torch.zeros(1, width, **tensor_options))

    def get_post_norm(self, layer: int, hook: Hook) -> TensorFunction:
        """Return the norm that the bridge's `hook_attn_out` or `hook_mlp_out` alias points to, or else `identity`."""
        block = self.model.blocks[layer]
        alias = "hook_attn_out" if hook is Hook.HEADS else "hook_mlp_out"
        module_name, _, _ = block.hook_aliases.get(alias, "").partition(".")
        return getattr(block, module_name) if module_name.startswith("ln") else identity

    def _get_output_projection(self, layer: int, hook: Hook) -> Any:
        block = self.model.blocks[layer]
        wrapper = block.attn.o if hook is Hook.HEADS else block.mlp.out
        return wrapper.original_component

    def _build_qkv_projection(
        self, attn: Any, rotary_embedding: RotaryEmbedding | None
    ) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
        layout = self._family.rotary_layout
        norms = [getattr(attn, f"{name}_norm", None) or identity for name in "qk"]
        if self._family.has_full_width_qk_norm:
            norms = list(map(make_full_width_norm, norms))
        rotary_dim = getattr(self._config, "rotary_dim", None) or self.d_head if rotary_embedding else 0

        def project_qkv(normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            q, k, v = (module(normed).unflatten(-1, (-1, self.d_head)) for module in (attn.q, attn.k, attn.v))
            q, k = (
                layout.permute_to_halves(norm(heads), rotary_dim) for norm, heads in zip(norms, (q, k), strict=True)
            )
            return q, k, v

        return project_qkv

    def _get_rotary_embedding(self, layer: int) -> RotaryEmbedding | None:
        if self.model.cfg.positional_embedding_type != "rotary" or not self._family.has_rope(self._config, layer):
            return None
        layer_types = getattr(self._config, "layer_types", None)
        layer_type = layer_types[layer] if layer_types else None
        return self._rotary_embeddings.setdefault(layer_type, partial(self._compute_cos_sin, layer_type))

    def _compute_cos_sin(
        self, layer_type: str | None, positions: Int[Tensor, " row"]
    ) -> tuple[Float[Tensor, "row pair"], Float[Tensor, "row pair"]]:
        if not hasattr(self.model, "rotary_emb"):  # GPT-J's attention has one table: the sines, then the cosines
            table = self.model.blocks[0].attn.embed_positions
            sin, cos = table[positions.to(table.device)].to(positions.device, self.dtype).chunk(2, -1)
            return cos, sin
        row_count = len(positions)
        if self._rotary_length:  # transformers infers the sequence length from the largest position
            positions = pad(positions, (0, 1), value=self._rotary_length - 1)
        self._reset_dynamic_rope()
        tables = self._run_rotary_module(layer_type, positions)
        cos, sin = (self._family.rotary_layout.deduplicate_angles(table[0, :row_count]) for table in tables)
        return cos.to(positions.device), sin.to(positions.device)

    def _run_rotary_module(self, layer_type: str | None, positions: Int[Tensor, " row"]) -> tuple[Tensor, Tensor]:
        rotary_module = self.model.rotary_emb.original_component
        dummy_input = torch.empty(0, dtype=self.dtype, device=positions.device)
        # Gemma 3's local layers have another RoPE base.
        extra_args = [layer_type] if hasattr(rotary_module, "layer_types") else []
        return rotary_module(dummy_input, positions[None], *extra_args)

    def _reset_dynamic_rope(self) -> None:
        """Run position 0, since dynamic scaling keeps the frequencies of its longest sequence until a short one."""
        if self.length_scaling and self.length_scaling.dynamic_factor:
            for layer_type in set(getattr(self._config, "layer_types", None) or [None]):
                self._run_rotary_module(layer_type, torch.zeros(1, dtype=torch.int64, device=self.model.cfg.device))

    def _unwrap_module(self, wrapper: Any) -> Any:
        """Return the transformers module in `wrapper`, or None if the bridge is processed and so differs from it."""
        return None if self.is_processed else getattr(wrapper, "original_component", None)

    def _build_norm(self, wrapper: Any) -> TensorFunction:
        module = self._unwrap_module(wrapper)
        if type(module).__name__ in FUSED_RMS_NORM_CLASSES:
            return fused.make_rms_norm(module.weight, module.variance_epsilon)
        if type(module) is nn.LayerNorm:
            return fused.make_layer_norm(module.weight, module.bias, module.eps)
        return wrapper

    def _build_fused_mlp(self, wrapper: Any) -> MLP | None:
        module = self._unwrap_module(wrapper)
        if type(module).__name__ not in FUSED_MLP_CLASSES:
            return None
        # Quantised and LoRA layers have other classes, or replace the bridge's wrappers.
        layers = [self._unwrap_module(child) for child in module.children() if list(child.parameters())]
        if not all(map(_is_linear_class, layers)):
            return None
        in_proj, *gated_projs, out_proj = map(_get_weight_and_bias, layers)
        activation = next(getattr(module, name) for name in ("act_fn", "act", "activation_fn") if hasattr(module, name))
        return fused.FusedMLP(in_proj, activation, gated_projs[0] if gated_projs else None, out_proj)


def is_standard_linear(module: Any) -> bool:
    """Return whether `module` computes exactly the affine map of its `weight` and `bias`."""
    return _is_linear_class(module) and not (has_quantised_weights(module) or has_user_hooks([module]))


def _is_linear_class(module: Any) -> bool:
    """Return whether `module` is torch's Linear or transformers' Conv1D. PEFT has a class called Linear too."""
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def _get_weight_and_bias(module: Any) -> fused.WeightAndBias:
    """Return the [d_out, d_in] weight and the bias of `module`. GPT-2's Conv1D stores the transpose."""
    weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
    return weight, module.bias
