"""Activation patching as a skilled user would write it without this package. Filling the caches is not timed.

Each peer returns a function from some sites to the last token's logits in each. A site is a layer and a position, or
in a scan a layer and a head at the last token.
"""

import pandas as pd
import torch


def make_transformer_lens_patcher(model, token_ids, partners, is_scan):
    """Patch with `generic_activation_patch`, which implements `get_act_patch_resid_pre` and related functions."""
    from transformer_lens import patching

    _, cache = model.run_with_cache(partners)

    def patch(sites):
        logits = []

        def record_logits(sequence_logits):
            logits.append(sequence_logits[:, -1].clone())
            return sequence_logits[0, 0, 0]

        if is_scan:
            setter, name = patching.layer_pos_head_vector_patch_setter, "z"
            table = pd.DataFrame([(layer, -1, head) for layer, head in sites])
        else:
            setter, name, table = patching.layer_pos_patch_setter, "resid_post", pd.DataFrame(sites)
        patching.generic_activation_patch(model, token_ids, cache, record_logits, setter, name, index_df=table)
        return logits

    return patch


def make_nnsight_patcher(name, token_ids, partners, is_scan):
    """Patch the transformers model of GPT-2 with nnsight, computing logits for the last token only."""
    from nnsight import NNsight
    from transformers import AutoModelForCausalLM

    source = AutoModelForCausalLM.from_pretrained(name, device_map=token_ids.device).eval()
    model = NNsight(source)
    width = source.config.n_embd // source.config.n_head

    def get_activation(layer):
        block = model.transformer.h[layer]
        return block.attn.c_proj.input if is_scan else block.output

    cache = []
    with model.trace(partners, logits_to_keep=1, use_cache=False):
        for layer in range(source.config.n_layer):
            cache.append(get_activation(layer).clone().save())

    def patch_site(layer, index):
        selection = (slice(None), -1, slice(index * width, (index + 1) * width)) if is_scan else (slice(None), index)
        with model.trace(token_ids, logits_to_keep=1, use_cache=False):
            get_activation(layer)[selection] = cache[layer][selection]
            logits = model.lm_head.output[:, -1].save()
        return logits  # noqa: RET504 (the block runs when it is left)

    return lambda sites: [patch_site(*site) for site in sites]


def make_expert_patcher(model, token_ids, partners, is_scan):
    """Patch a HookedTransformer with a frozen KV cache and `start_at_layer`.

    It runs only the tokens from the patch on, unembeds only the last, and skips the sites in which nothing changes.
    """
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

    unedited, cache = model.run_with_cache(token_ids)
    _, partner_cache = model.run_with_cache(partners)
    mask = torch.ones_like(token_ids)
    length = token_ids.shape[1]
    prefix_caches = {}
    for position in range(1, length):
        kv_cache = prefix_caches[position] = TransformerLensKeyValueCache.init_cache(
            model.cfg, model.cfg.device, len(token_ids)
        )
        model(token_ids[:, :position], past_kv_cache=kv_cache, attention_mask=mask[:, :position], return_type=None)
        kv_cache.freeze()

    def resume_forward(resid, layer):
        kv_cache = prefix_caches[length - resid.shape[1]]
        options = {"start_at_layer": layer, "stop_at_layer": model.cfg.n_layers, "attention_mask": mask}
        return model.unembed(model.ln_final(model(resid, past_kv_cache=kv_cache, **options)[:, -1:]))[:, 0]

    def patch_residual(layer, position):
        if torch.equal(token_ids[:, : position + 1], partners[:, : position + 1]):
            return unedited[:, -1]
        resid = cache["resid_post", layer][:, position:].clone()
        resid[:, 0] = partner_cache["resid_post", layer][:, position]
        return resume_forward(resid, layer + 1)

    def patch_head(layer, index):
        def hook(z, hook):
            z[:, -1, index] = partner_cache["z", layer][:, -1, index]

        with model.hooks(fwd_hooks=[(f"blocks.{layer}.attn.hook_z", hook)]):
            return resume_forward(cache["resid_pre", layer][:, -1:], layer)

    return lambda sites: [(patch_head if is_scan else patch_residual)(*site) for site in sites]


def run_attribution_patching(model, token_ids, partners, answers, batch_size):
    """Use TransformerLens's backward hooks to score every head and MLP at every token, for one corruption.

    It unembeds only the last token, and the weights get no gradients.
    """
    layers = range(model.cfg.n_layers)
    names = [f"blocks.{layer}.{hook}" for layer in layers for hook in ("attn.hook_z", "hook_mlp_out")]
    estimates = dict.fromkeys(names, 0)
    model.requires_grad_(False)
    for start in range(0, len(token_ids), batch_size):
        rows = slice(start, start + batch_size)
        _, partner_cache = model.run_with_cache(partners[rows], names_filter=names, return_type=None)
        cache = {}

        def save_activation(value, hook, ours=cache):
            ours[hook.name] = value.detach()

        def add_estimate(gradient, hook, ours=cache, theirs=partner_cache):
            estimates[hook.name] += ((theirs[hook.name] - ours[hook.name]) * gradient).sum((0, -1))

        forward = [("blocks.0.hook_resid_pre", lambda resid, hook: resid.detach().requires_grad_())]
        forward += [(name, save_activation) for name in names]
        with torch.enable_grad(), model.hooks(fwd_hooks=forward, bwd_hooks=[(name, add_estimate) for name in names]):
            resid = model(token_ids[rows], stop_at_layer=model.cfg.n_layers)[:, -1:]
            log_probs = model.unembed(model.ln_final(resid))[:, 0].log_softmax(-1)
            (log_probs.gather(1, answers[rows, None]).sum() / len(token_ids)).backward()
    return estimates
