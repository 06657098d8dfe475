"""Conversion of a transformers model to an equivalent HookedTransformer."""

import tempfile
import warnings
from typing import Any

from interact.models.adapters.base import Model
from interact.models.adapters.rotary import get_rope_parameters
from interact.models.loading.equivalence import ModelConversionError

LLAMA_LIKE_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"}


def convert_to_hooked(name: str, hf_model: Any, tokenizer: Any) -> Model:
    """Build a HookedTransformer on the tensors of `hf_model`, so that each matrix keeps its strides for matmuls."""
    # Only TransformerLens 3 has these names.
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.loading_from_pretrained import get_pretrained_model_config, get_pretrained_state_dict

    tensor_options = {"dtype": hf_model.dtype, "device": str(hf_model.device)}
    try:
        if (model_type := hf_model.config.model_type) in {*LLAMA_LIKE_MODEL_TYPES, "gpt2"}:
            convert_config = _convert_gpt2_config if model_type == "gpt2" else _convert_llama_config
            settings = convert_config(hf_model.config)
            cfg = HookedTransformerConfig(
                **settings, **tensor_options, original_architecture=type(hf_model).__name__, init_weights=False
            )
        else:  # TransformerLens rejects hub names that it does not list, but accepts any directory
            with tempfile.TemporaryDirectory() as directory:
                hf_model.config.save_pretrained(directory)
                cfg = get_pretrained_model_config(directory, **tensor_options)
            _validate_long_context(hf_model.config, cfg)
        weights = get_pretrained_state_dict(".", cfg, hf_model, dtype=hf_model.dtype)
    except (ValueError, NotImplementedError, AttributeError) as error:
        raise ModelConversionError(error) from error
    if weights["unembed.W_U"].data_ptr() == weights["embed.W_E"].data_ptr():
        weights["unembed.W_U"] = weights["unembed.W_U"].clone()  # folding a norm into one must not change the other
    cfg.model_name = name.rstrip("/").split("/")[-1]
    cfg.tokenizer_name = name
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        model = HookedTransformer(cfg, tokenizer, move_to_device=False)
    weights = {key: value.detach().to(hf_model.dtype) for key, value in weights.items()}
    try:
        load_result = model.load_state_dict(weights, strict=False, assign=True)
    except RuntimeError as error:
        raise ModelConversionError("its conversion gives weights of the wrong shape") from error
    if missing_keys := [key for key in load_result.missing_keys if "W_" in key]:
        raise ModelConversionError(f"its conversion omits {missing_keys[0]}")
    model.to(tensor_options["device"], print_details=False).requires_grad_(False).eval()
    model.generation_config = hf_model.generation_config
    return model


def _validate_long_context(config: Any, cfg: Any) -> None:
    """Raise `ModelConversionError` if `cfg` lacks a setting of `config` that only long prompts would reveal."""
    is_supported = {"default": True, "yarn": cfg.use_yarn_rope, "llama3": cfg.use_NTK_by_parts_rope}
    for parameters in get_rope_parameters(config):
        if not is_supported.get(parameters["rope_type"]):
            raise ModelConversionError(f"it has no {parameters['rope_type']} RoPE scaling")
    window = getattr(config, "sliding_window", None)
    if window and window < cfg.n_ctx and not cfg.use_local_attn:
        raise ModelConversionError(f"its conversion drops sliding_window={window}")


def _convert_gpt2_config(config: Any) -> dict[str, Any]:
    """Convert a GPT-2 `config`. TransformerLens's converter needs a setting that transformers no longer saves."""
    return {
        "n_layers": config.n_layer,
        "d_model": config.n_embd,
        "n_heads": config.n_head,
        "d_head": config.n_embd // config.n_head,
        "d_mlp": config.n_inner,
        "d_vocab": config.vocab_size,
        "n_ctx": config.n_positions,
        "eps": config.layer_norm_epsilon,
        "act_fn": config.activation_function,
        "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
    }


def _convert_llama_config(config: Any) -> dict[str, Any]:
    """Convert a Llama-like `config` to the arguments of `HookedTransformerConfig`.

    TransformerLens's converter infers settings from the name, caps the context, and drops sliding windows and RoPE
    scaling.
    """
    is_gemma = config.model_type.startswith("gemma")
    d_head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    has_gqa = config.num_key_value_heads != config.num_attention_heads
    return {
        "n_layers": config.num_hidden_layers,
        "d_model": config.hidden_size,
        "n_heads": config.num_attention_heads,
        "n_key_value_heads": config.num_key_value_heads if has_gqa or config.model_type != "llama" else None,
        "d_head": d_head,
        "d_mlp": config.intermediate_size,
        "d_vocab": config.vocab_size,
        "n_ctx": config.max_position_embeddings,
        "eps": config.rms_norm_eps,
        "act_fn": config.hidden_activation if is_gemma else config.hidden_act,
        "gated_mlp": True,
        "normalization_type": "RMS",
        "final_rms": True,
        "use_normalization_before_and_after": is_gemma,
        "use_qk_norm": config.model_type in ("qwen3", "gemma3_text"),
        "attn_scale": (config.query_pre_attn_scalar if is_gemma else d_head) ** 0.5,
        "attn_scores_soft_cap": getattr(config, "attn_logit_softcapping", None) or -1.0,
        "output_logits_soft_cap": getattr(config, "final_logit_softcapping", None) or -1.0,
        "use_local_attn": bool(window),
        "window_size": window,
        "attn_types": [
            "local" if window and layer_type == "sliding_attention" else "global" for layer_type in layer_types
        ],
        "positional_embedding_type": "rotary",
        "rotary_dim": d_head,
        "default_prepend_bos": not config.model_type.startswith("qwen"),
    } | _convert_rope_parameters(config.rope_parameters)


def _convert_rope_parameters(rope: dict[str, Any]) -> dict[str, Any]:
    local_rope = rope.get("sliding_attention", {})
    rope = rope.get("full_attention", rope)
    settings = {"rotary_base": rope["rope_theta"], "rotary_base_local": local_rope.get("rope_theta")}
    if rope["rope_type"] == "llama3":
        return settings | {
            "use_NTK_by_parts_rope": True,
            "NTK_by_parts_factor": rope["factor"],
            "NTK_by_parts_low_freq_factor": rope["low_freq_factor"],
            "NTK_by_parts_high_freq_factor": rope["high_freq_factor"],
            "NTK_original_ctx_len": rope["original_max_position_embeddings"],
        }
    if rope["rope_type"] != "default":
        raise ModelConversionError(f"it has no {rope['rope_type']} RoPE scaling")
    return settings
