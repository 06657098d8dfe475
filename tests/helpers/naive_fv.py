"""Reference implementations of residual reads and steered decoding, with plain hooks."""

import torch

DEMOS = [("May", "June"), ("Monday", "Tuesday")]
TEMPLATES = {"to": "from {x} to", "is": "the note {x} is"}


@torch.no_grad()
def read_reference_residuals(model, prompt):
    return torch.stack(
        [model.run_with_cache(prompt)[1][f"blocks.{layer}.hook_resid_post"][0, -1] for layer in range(3)]
    )


@torch.no_grad()
def generate_reference_text(model, prompt, layer=0, edit=lambda resid: resid, max_new_tokens=5):
    """Decode greedily without a KV cache. `edit` receives the residuals from the last prompt token onwards."""
    tokens = model.to_tokens(prompt)
    prompt_length = tokens.shape[1]

    def apply_edit(resid, hook):
        return torch.cat([resid[:, : prompt_length - 1], edit(resid[:, prompt_length - 1 :])], 1)

    for _ in range(max_new_tokens):
        token = model.run_with_hooks(tokens, fwd_hooks=[(f"blocks.{layer}.hook_resid_post", apply_edit)])[
            :, -1:
        ].argmax(-1)
        if token.item() == model.tokenizer.eos_token_id:
            break
        tokens = torch.cat([tokens, token], 1)
    return model.tokenizer.decode(tokens[0, prompt_length:])
