"""Three-layer random models of each architecture, and a tokenizer for them. Nothing is downloaded."""

import importlib.util
from importlib.resources import files

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import interact

HAS_HOOKED = importlib.util.find_spec("transformer_lens.HookedTransformer") is not None
BACKENDS = ["hooked", "bridge"] if HAS_HOOKED else ["bridge"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
VOCAB_SIZE = 1024

BASE_OPTIONS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.25,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
GQA_OPTIONS = BASE_OPTIONS | {"num_key_value_heads": 2, "head_dim": 16}
SLIDING_WINDOW_OPTIONS = GQA_OPTIONS | {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
GEMMA_OPTIONS = SLIDING_WINDOW_OPTIONS | {"query_pre_attn_scalar": 12}
LLAMA_3_ROPE_OPTIONS = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
VISION_OPTIONS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**GQA_OPTIONS),
    "llama3": lambda: transformers.LlamaConfig(
        **BASE_OPTIONS, rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **LLAMA_3_ROPE_OPTIONS}
    ),
    "qwen2": lambda: transformers.Qwen2Config(**SLIDING_WINDOW_OPTIONS, use_sliding_window=True),
    "qwen3": lambda: transformers.Qwen3Config(**SLIDING_WINDOW_OPTIONS, use_sliding_window=True),
    "mistral": lambda: transformers.MistralConfig(**GQA_OPTIONS, sliding_window=5),
    "gemma2": lambda: transformers.Gemma2Config(
        **GEMMA_OPTIONS, attn_logit_softcapping=1.5, final_logit_softcapping=3.0
    ),
    "gemma3": lambda: transformers.Gemma3TextConfig(**GEMMA_OPTIONS),
    "gemma3-multimodal": lambda: transformers.Gemma3Config(
        text_config=GEMMA_OPTIONS, vision_config=VISION_OPTIONS, mm_tokens_per_image=4
    ),
    "gpt2": lambda: transformers.GPT2Config(**BASE_OPTIONS),
    "pythia": lambda: transformers.GPTNeoXConfig(**BASE_OPTIONS),
}
MOE_OPTIONS = {"num_experts": 4, "num_experts_per_tok": 2}
WIDE_MLP_OPTIONS = BASE_OPTIONS | {"intermediate_size": 128}
LINEAR_ATTENTION_OPTIONS = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXTRA_CONFIGS = {
    "granite": lambda: transformers.GraniteConfig(
        **BASE_OPTIONS, residual_multiplier=0.5, embedding_multiplier=2.0, logits_scaling=4.0, attention_multiplier=0.2
    ),
    "granite-moe": lambda: transformers.GraniteMoeConfig(
        **BASE_OPTIONS, residual_multiplier=0.25, embedding_multiplier=2.0, logits_scaling=4.0, num_local_experts=4
    ),
    "olmo2": lambda: transformers.Olmo2Config(**BASE_OPTIONS),
    "olmo3": lambda: transformers.Olmo3Config(
        **BASE_OPTIONS, sliding_window=5, layer_types=SLIDING_WINDOW_OPTIONS["layer_types"]
    ),
    "smollm3": lambda: transformers.SmolLM3Config(**BASE_OPTIONS, num_key_value_heads=2, no_rope_layer_interval=2),
    "gptj": lambda: transformers.GPTJConfig(**BASE_OPTIONS, rotary_dim=4),
    "gpt-neo": lambda: transformers.GPTNeoConfig(
        **WIDE_MLP_OPTIONS | {"initializer_range": 0.15},
        num_layers=3,
        attention_types=[[["local", "global", "local"], 1]],
        window_size=5,
    ),
    "opt": lambda: transformers.OPTConfig(
        **BASE_OPTIONS | {"pad_token_id": 1}, ffn_dim=48, word_embed_proj_dim=32, init_std=0.25
    ),
    "phi": lambda: transformers.PhiConfig(**BASE_OPTIONS),
    "phi3": lambda: transformers.Phi3Config(**BASE_OPTIONS),
    "falcon": lambda: transformers.FalconConfig(**BASE_OPTIONS),
    "cohere": lambda: transformers.CohereConfig(**BASE_OPTIONS, logit_scale=0.5),
    "mixtral": lambda: transformers.MixtralConfig(**GQA_OPTIONS, num_local_experts=4),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(**GQA_OPTIONS, **MOE_OPTIONS, moe_intermediate_size=16),
    "olmoe": lambda: transformers.OlmoeConfig(**BASE_OPTIONS, **MOE_OPTIONS),
    "gpt-oss": lambda: transformers.GptOssConfig(**SLIDING_WINDOW_OPTIONS, num_local_experts=4, num_experts_per_tok=2),
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(
        **GQA_OPTIONS,
        **LINEAR_ATTENTION_OPTIONS,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
    ),
    "bloom": lambda: transformers.BloomConfig(**BASE_OPTIONS),
}
"""Architectures that not every model class or execution backend can run."""


def make_config(name):
    return (CONFIGS | EXTRA_CONFIGS)[name]()


def make_tokenizer(single_digits=False):
    """Train a byte-level BPE tokenizer in which every word of the paper's designs is one token."""
    bpe = Tokenizer(models.BPE())
    digit_splitters = [pre_tokenizers.Digits(individual_digits=True)] * single_digits
    bpe.pre_tokenizer = pre_tokenizers.Sequence([*digit_splitters, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    bpe.decoder = decoders.ByteLevel()
    corpus = (
        files("interact.paper").joinpath("domains.toml").read_text(encoding="utf-8").replace('"', " ").replace("[", " ")
    )
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([line for line in corpus.splitlines() if not line.startswith("#")], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="<s>")


def make_hf_model(hf_config, seed=0):
    """Return a random transformers model whose norm weights and biases are all perturbed from their initial values."""
    torch.manual_seed(seed)
    model = (
        transformers.AutoModelForCausalLM.from_config(hf_config, attn_implementation="eager")
        .eval()
        .requires_grad_(False)
    )
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def save_checkpoint(directory, hf_config, seed=0, single_digits=False):
    """Save a random model and the tokenizer in `directory`, and return its path as a string."""
    make_hf_model(hf_config, seed).save_pretrained(directory)
    make_tokenizer(single_digits).save_pretrained(directory)
    return str(directory)


def make_design(template="Hi {name}, from {A} to {B} is the same as from {C} to", days=5, replicates=2, **options):
    names = [{"name": name} for name in ["John", "Mary", "Paul", "Anna"][:replicates]]
    factors = dict.fromkeys("ABC", DAYS[:days])
    return interact.Design(template, factors, **{"cyclic": True, "answer": "C + B - A", "replicates": names} | options)


def make_donor_design(**options):
    return make_design("{name}: the interval from {A} to {B} is the interval from {C} to", **options)
