"""The same work as a skilled user would write it without this package.

Each ablation peer returns a function from a layer and each prompt's vector to the last token's logits.
"""

import torch


def split_batches(tokens, size):
    return [slice(start, start + size) for start in range(0, len(tokens), size)]


def make_subtraction_hook(vectors):
    def hook(resid, hook):
        resid[:, -1] -= vectors.to(resid)
        return resid

    return hook


def capture_residuals(model, tokens, batch_size):
    """Run `run_with_cache`, keeping only the residual stream and computing no logits."""
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]
    caches = (
        model.run_with_cache(tokens[rows], names_filter=names, return_type=None)[1]
        for rows in split_batches(tokens, batch_size)
    )
    return torch.cat([torch.stack([cache[name][:, -1] for name in names]) for cache in caches], 1)


def make_hook_ablator(model, tokens, batch_size):
    """Ablate with `run_with_hooks` on whole prompts."""

    def ablate(layer, vectors):
        name = f"blocks.{layer}.hook_resid_post"
        batches = split_batches(tokens, batch_size)
        return torch.cat(
            [
                model.run_with_hooks(tokens[r], fwd_hooks=[(name, make_subtraction_hook(vectors[r]))])[:, -1]
                for r in batches
            ]
        )

    return ablate


def make_nnsight_ablator(name, tokens, batch_size, dtype):
    """Ablate the transformers model with nnsight, computing logits for the last token only."""
    from nnsight import NNsight
    from transformers import AutoModelForCausalLM

    source = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=tokens.device).eval()
    model = NNsight(source)
    blocks = model.transformer.h if source.config.model_type == "gpt2" else model.model.layers

    def ablate_batch(layer, ids, vectors):
        with model.trace(ids, logits_to_keep=1, use_cache=False):
            blocks[layer].output[:, -1] -= vectors
            logits = model.lm_head.output[:, -1].save()
        return logits  # noqa: RET504 (the block runs when it is left)

    return lambda layer, vectors: torch.cat(
        [ablate_batch(layer, tokens[r], vectors[r].to(dtype)) for r in split_batches(tokens, batch_size)]
    )


def make_expert_ablator(model, tokens):
    """Ablate a HookedTransformer with a frozen KV cache and `start_at_layer`. Filling the cache is not timed."""
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

    cache = TransformerLensKeyValueCache.init_cache(model.cfg, model.cfg.device, len(tokens))
    mask = torch.ones_like(tokens)
    model(tokens[:, :-1], past_kv_cache=cache, attention_mask=mask[:, :-1], return_type=None)
    cache.freeze()
    _, activations = model.run_with_cache(
        tokens[:, -1:],
        past_kv_cache=cache,
        attention_mask=mask[:, -1:],
        names_filter=lambda name: name.endswith("resid_post"),
    )

    def ablate(layer, vectors):
        resid = activations["resid_post", layer] - vectors[:, None].to(model.cfg.dtype)
        return model(resid, start_at_layer=layer + 1, past_kv_cache=cache, attention_mask=mask)[:, -1]

    return ablate


def generate_with_hook(model, prompts, layer, vectors, steps, batch_size):
    """Generate with a steering hook and a KV cache. Prompts are batched by length, so that none is padded."""
    tokens = [model.to_tokens(prompt) for prompt in prompts]
    texts = {}
    for length in {ids.shape[1] for ids in tokens}:
        same_length = [index for index, ids in enumerate(tokens) if ids.shape[1] == length]
        for rows in (same_length[batch] for batch in split_batches(same_length, batch_size)):
            with model.hooks(fwd_hooks=[(f"blocks.{layer}.hook_resid_post", make_subtraction_hook(-vectors[rows]))]):
                output_ids = model.generate(
                    torch.cat([tokens[row] for row in rows]), steps, do_sample=False, verbose=False
                )
            decoded = model.tokenizer.batch_decode(output_ids[:, length:], clean_up_tokenization_spaces=False)
            texts |= {
                row: text.partition(model.tokenizer.eos_token)[0] for row, text in zip(rows, decoded, strict=True)
            }
    return [texts[row] for row in range(len(prompts))]
