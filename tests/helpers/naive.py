"""A naive reference implementation of the method, with `run_with_hooks` and NumPy. It shares no package code."""

import contextlib
import itertools

import numpy as np
import torch


def tokenize_prompts(model, design, replicate=0):
    return torch.cat([model.to_tokens(prompt) for prompt in design.prompts(replicate)])


@torch.no_grad()
def read_activations(model, design, layer, replicate=0, name="hook_resid_post", hooks=()):
    recordings = []
    record = (f"blocks.{layer}.{name}", lambda value, hook: recordings.append(value[:, -1].clone()))
    model.run_with_hooks(tokenize_prompts(model, design, replicate), fwd_hooks=[*hooks, record])
    return recordings[0].double().numpy().reshape(*design.shape, -1)


def compute_term(phi, axes, factors=3):
    """Compute the term of the factors `axes` by inclusion-exclusion over the marginal means of `phi`."""
    subsets = (kept for size in range(len(axes) + 1) for kept in itertools.combinations(axes, size))
    return sum(
        (-1) ** (len(axes) - len(kept)) * phi.mean(tuple(a for a in range(factors) if a not in kept), keepdims=True)
        for kept in subsets
    )


def make_overwrite_hook(layer, edited, shape, name="hook_resid_post"):
    """Return a named hook that overwrites the last token's activation with `edited`."""

    def overwrite(value, hook):
        value = value.clone()
        full = np.broadcast_to(edited, (*shape, edited.shape[-1]))
        value[:, -1] = torch.tensor(full).reshape(value[:, -1].shape)
        return value

    return f"blocks.{layer}.{name}", overwrite


@torch.no_grad()
def compute_logits(model, design, hooks=(), replicate=0):
    return model.run_with_hooks(tokenize_prompts(model, design, replicate), fwd_hooks=list(hooks))[:, -1]


def compute_scores(model, logits, answers, possible):
    """Compute each prompt's scores against `answers`. These and the `possible` answers are single tokens."""
    ids = {str(answer): model.to_tokens(f" {answer}", prepend_bos=False)[0, 0].item() for answer in possible}
    rows = []
    for row, answer in zip(logits, answers, strict=True):
        answer_id = ids[str(answer)]
        others = torch.cat([row[:answer_id], row[answer_id + 1 :]]).sort(descending=True).values
        competitor_logit = max(row[other] for other in ids.values() if other != answer_id)
        rows.append(
            [
                row[answer_id] > others[0],
                row[answer_id] > others[2],
                row.log_softmax(0)[answer_id],
                row[answer_id] - competitor_logit,
                row[answer_id] - others[2],
            ]
        )
    return dict(zip(["top1", "top3", "log_prob", "logit_diff", "m3"], np.array(rows, dtype=float).T, strict=True))


def compute_cyclic_answers(design, delta=0):
    values = design.factors["A"]
    a, b, c = np.indices(design.shape)
    return np.array(values)[(c + b - a + delta) % len(values)].ravel()


def assert_scores(frame, model, design, hooks, answers=None, replicate=0):
    """Assert that `frame`, with one row for each prompt of the full grid, has the scores of a run under `hooks`."""
    answers = compute_cyclic_answers(design) if answers is None else answers
    expected = compute_scores(model, compute_logits(model, design, hooks, replicate), answers, design.answers.classes)
    for name, values in expected.items():
        np.testing.assert_allclose(frame[name], values, atol=2e-4, err_msg=name)


def iter_blocks(source):
    """Yield each block of the transformers model `source`, with the output projections of its attention and MLP."""
    layers = next(m for n, m in source.named_modules() if n.endswith(("layers", ".h")) and "vision" not in n)
    for block in layers:
        modules = dict(block.named_modules())
        heads = next(m for n, m in modules.items() if n.endswith(("o_proj", "out_proj", "attn.c_proj", "n.dense")))
        suffixes = ("down_proj", "mlp.c_proj", "dense_4h_to_h", "fc2", "fc_out")
        yield (
            block,
            heads,
            next(
                (m for n, m in modules.items() if n.endswith(suffixes)),
                modules.get("mlp") or modules.get("block_sparse_moe"),
            ),
        )


@contextlib.contextmanager
def record_modules(modules, shape):
    """Yield a dict that a forward pass fills with the last token's input and output of each of `modules`."""
    recordings = {}

    def select_last_token(value):
        return (value[0] if isinstance(value, tuple) else value).reshape(*shape, -1)[:, -1].clone()

    with contextlib.ExitStack() as stack:
        for module in modules:
            hook = module.register_forward_hook(
                lambda m, inputs, out: recordings.update({m: (select_last_token(inputs), select_last_token(out))})
            )
            stack.enter_context(hook)
        yield recordings


@torch.no_grad()
def compute_shares(source, ids, shape, layer, axes, neurons=False):
    """Compute each component's share of a term, from its residual contribution in the transformers model `source`."""
    included_blocks = list(iter_blocks(source))[: layer + 1]
    with record_modules([module for modules in included_blocks for module in modules], ids.shape) as recordings:
        source(ids, attention_mask=torch.ones_like(ids))
    config = source.config.get_text_config()
    has_post_norms = config.model_type.startswith(("gemma", "olmo2", "olmo3"))

    def scale_to_residual(contribution, total, norm):
        if has_post_norms:
            gain = norm.weight + config.model_type.startswith("gemma")
            contribution = contribution * gain / (total.square().mean(-1, keepdim=True) + config.rms_norm_eps).sqrt()
        return contribution * getattr(config, "residual_multiplier", 1)

    def iter_contributions(module, count, norm):
        inputs, total = recordings[module]
        for mask in torch.eye(count).repeat_interleave(inputs.shape[1] // count, 1):
            yield scale_to_residual(module(inputs * mask) - module(0 * inputs), total, norm)

    contributions = {"embedding": recordings[included_blocks[0][0]][0]}
    for layer_index, (block, heads, mlp) in enumerate(included_blocks):
        norms = [getattr(block, f"post_{name}_layernorm", None) for name in ("attention", "feedforward")]
        for head, contribution in enumerate(iter_contributions(heads, config.num_attention_heads, norms[0])):
            contributions[f"L{layer_index}.H{head}"] = contribution
        if neurons:
            for neuron, contribution in enumerate(iter_contributions(mlp, recordings[mlp][0].shape[1], norms[1])):
                contributions[f"L{layer_index}.N{neuron}"] = contribution
        else:
            contributions[f"L{layer_index}.MLP"] = scale_to_residual(recordings[mlp][1], recordings[mlp][1], norms[1])

    def extract_term(values):
        return compute_term(values.double().numpy().reshape(*shape, -1), tuple(axes), len(shape))

    residual_term = extract_term(recordings[included_blocks[-1][0]][1])
    return {
        name: (extract_term(contribution) * residual_term).sum() / (residual_term**2).sum()
        for name, contribution in contributions.items()
    }


def compute_hooker_terms(levels, phi, order=None):
    """Decompose `phi` with an explicit basis for each term and one least-squares fit. `levels` is [factor, cell]."""
    factors = range(len(levels))

    def build_indicators(axes):
        cells = [tuple(cell) for cell in levels[list(axes)].T]
        return np.array([[cell == other for other in set(cells)] for cell in cells], dtype=float)

    bases = {(): build_indicators(())}
    for size in range(1, (order or len(levels)) + 1):
        for axes in itertools.combinations(factors, size):
            lower = np.hstack([build_indicators(lower_axes) for lower_axes in itertools.combinations(axes, size - 1)])
            indicators = build_indicators(axes)
            left, values, _ = np.linalg.svd(
                indicators - lower @ np.linalg.lstsq(lower, indicators)[0], full_matrices=False
            )
            bases[axes] = left[:, values > 1e-8]
    coefficients = np.linalg.lstsq(np.hstack(list(bases.values())), phi)[0]
    offsets = np.cumsum([basis.shape[1] for basis in bases.values()])
    terms = {
        axes: bases[axes] @ weights for axes, weights in zip(bases, np.split(coefficients, offsets[:-1]), strict=True)
    }
    return terms | {"rest": phi - sum(terms.values())} if order else terms


@torch.no_grad()
def compute_answer_scores(model, prompt, right, possible, hooks=(), whole=False):
    """Score `prompt` against the answers `right`. All are token lists, and `hooks` must edit only the prompt."""

    def compute_next_log_probs(prefix):
        return (
            model.run_with_hooks(torch.tensor([prompt + prefix]), fwd_hooks=list(hooks))[0, -1].double().log_softmax(0)
        )

    def has_prefix(answer, prefix):
        return answer[: len(prefix)] == prefix

    def score_answer(answer):
        """Return the log-probability of `answer`, and its worst rank and smallest margin over all steps."""
        steps = []
        for length in range(len(answer) + 1):
            prefix = answer[:length]
            matching = [other for other in possible if has_prefix(other, prefix)]
            if length and len(matching) == 1 and (length == len(answer) or not whole):
                break
            log_probs = compute_next_log_probs(prefix)
            is_terminator = torch.ones_like(log_probs, dtype=torch.bool)
            is_terminator[[other[length] for other in matching if other != prefix]] = False

            def get_step_log_probs(other, prefix=prefix, log_probs=log_probs, is_terminator=is_terminator):
                return log_probs[is_terminator] if other == prefix else log_probs[other[len(prefix)]][None]

            answer_log_probs = get_step_log_probs(answer)
            competitors = [
                other for other in matching if other not in right and other[: length + 1] != answer[: length + 1]
            ]
            best_competitor = max((get_step_log_probs(other).logsumexp(0) for other in competitors), default=-np.inf)
            log_prob = answer_log_probs.logsumexp(0)
            steps.append([log_prob, (log_probs >= answer_log_probs.max()).sum(), log_prob - best_competitor])
        log_probs, ranks, margins = np.array(steps, dtype=float).T
        return log_probs.sum(), ranks.max(), margins.min()

    log_probs, ranks, margins = np.array(list(map(score_answer, right))).T
    log_prob = np.logaddexp.reduce(log_probs)
    return {"log_prob": log_prob, "top1": ranks.min() <= 1, "top3": ranks.min() <= 3, "logit_diff": margins.max()}
