"""With length-dependent RoPE scaling, each prompt gives what it gives when it runs alone."""

import copy
import warnings

import numpy as np
import pytest
import tiny
import torch
import transformers

import interact
from interact import fv
from interact.engine import AnswerTrie, Engine, Intervention, Prompts, Scoring, backend_selection
from interact.engine.model_state import get_model_state

SWITCH_LENGTH = 12
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [6.0] * 4}
CONFIGS = {
    "longrope": lambda: transformers.Phi3Config(
        **tiny.BASE_OPTIONS, original_max_position_embeddings=SWITCH_LENGTH, rope_parameters=dict(LONGROPE)
    ),
    "dynamic": lambda: transformers.LlamaConfig(
        **tiny.BASE_OPTIONS | {"max_position_embeddings": SWITCH_LENGTH},
        rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
    ),
}


@pytest.fixture(scope="module", params=CONFIGS)
def scaled_models(request):
    """Return the scaling's name, a transformers model that never runs, and a model that is loaded from it."""
    hf_model = tiny.make_hf_model(CONFIGS[request.param]())
    return request.param, hf_model, interact.load_model(hf_model, tokenizer=tiny.make_tokenizer())


def run_single_prompt(hf_model, tokens):
    """Return the next token's log-probabilities from a copy of `hf_model`, which has no state from earlier calls."""
    return copy.deepcopy(hf_model)(torch.tensor([tokens])).logits[0, -1].log_softmax(0)


@pytest.mark.parametrize(
    ("lengths", "answer", "tree_backend_scalings"),
    [
        ([5, 12, 9], (7,), {"longrope", "dynamic"}),
        ([20, 20, 20], (7,), {"longrope", "dynamic"}),
        ([30, 14, 20], (7, 8), {"longrope"}),
        ([20, 20, 5, 12, 13], (7,), set()),
        ([11, 11], (7, 8, 9, 10), set()),
    ],
    ids=["short", "long", "long and unequal", "both sides", "answer crosses"],
)
def test_scores_equal_each_prompt_run_alone(scaled_models, lengths, answer, tree_backend_scalings):
    name, hf_model, model = scaled_models
    rng = np.random.default_rng(0)
    prompts = [[1, 2, 3, *rng.integers(1, tiny.VOCAB_SIZE, length - 3).tolist()] for length in lengths]
    targets = np.zeros((len(prompts), 1), dtype=int)
    get_model_state(model)._selections.clear()
    engine = Engine(model, batch_size=8)
    with warnings.catch_warnings(record=True, action="always") as caught, engine.open_session():
        readout = Scoring(AnswerTrie([answer], [[0]], scores_all_tokens=True), targets)
        (scores,) = engine.run_interventions(
            Prompts(prompts), [Intervention(np.arange(len(prompts)), (), targets)], readout
        )
    expected = [
        sum(run_single_prompt(hf_model, [*prompt, *answer[:step]])[token].item() for step, token in enumerate(answer))
        for prompt in prompts
    ]
    np.testing.assert_allclose(scores.log_prob[:, 0], expected, atol=1e-3)
    assert any(warning.category is interact.PlainPathWarning for warning in caught) == (
        name not in tree_backend_scalings
    )


@pytest.mark.filterwarnings("ignore::interact.PlainPathWarning")
def test_generation_across_the_switch_equals_whole_forward_passes(scaled_models):
    _, hf_model, model = scaled_models
    text = " ".join(tiny.DAYS)
    tokens = model.to_tokens(f"{text} to")[0].tolist()
    assert len(tokens) < SWITCH_LENGTH < len(tokens) + 6
    for _ in range(8):
        tokens.append(int(run_single_prompt(hf_model, tokens).argmax()))
    assert fv.generate(model, "{x} to", text, max_new_tokens=8) == [model.tokenizer.decode(tokens[-8:])]


def test_verification_samples_shortest_and_longest_prompt():
    prompts = Prompts([[1] * length for length in (6, 6, 9, 2, 7)])
    assert backend_selection._sample_prompts(prompts, 11).lengths.tolist() == [6, 6, 2, 11]


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="needs HookedTransformer")
@pytest.mark.parametrize(
    "options",
    [
        {"sliding_window": 40},
        {"original_max_position_embeddings": 40, "rope_parameters": LONGROPE | {"attention_factor": 1.0}},
    ],
    ids=["window", "longrope"],
)
def test_hooked_conversion_keeps_or_refuses_long_context_settings(options):
    hf_model = tiny.make_hf_model(transformers.Phi3Config(**tiny.BASE_OPTIONS, **options))
    model = interact.load_model(hf_model, tokenizer=tiny.make_tokenizer())
    token_ids = torch.randint(1, tiny.VOCAB_SIZE, (1, 60))
    torch.testing.assert_close(model(token_ids), hf_model(token_ids).logits, atol=1e-3, rtol=0)
