"""The logit lens on a task's answers, without and with steering (arXiv 2604.02608)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int

from interact.engine import LENS_MAX_RANK, Edit, Prompts, Site, compute_lens_ranks
from interact.fv.evaluation.encoded_task import EncodedTask
from interact.fv.evaluation.intervals import compute_interval
from interact.fv.extraction.methods import FunctionVector, TaskVectors
from interact.runtime.calls import Call
from interact.runtime.results import format_lens_tokens, stack_results
from interact.runtime.spec import Spec
from interact.runtime.sweep import collect_rows
from interact.storage.store import Columns
from interact.tokenization.tokenizer import ModelTokenizer

MIN_READABLE_ACCURACY = 0.1
"""A task is readable if, at some layer, its unsteered top-10 accuracy exceeds this and is significantly above
chance."""
VERDICTS = {(True, True): "both", (True, False): "steers", (False, True): "reads", (False, False): "neither"}
"""Maps (passes_gate, readable) to the `verdict` column."""


def run_logit_lens(
    call: Call, tasks: Sequence[EncodedTask], vectors: Sequence[TaskVectors], iid_frame: pd.DataFrame
) -> pd.DataFrame:
    """Rank each template's answers at every layer, unsteered and steered at the layer and α in `iid_frame`."""
    settings = iid_frame.set_index(["task", "template"])
    specs = []
    for task, task_vectors in zip(tasks, vectors, strict=True):
        for template, vector in task_vectors.items():
            row = settings.loc[task.name, template]
            layer, alpha = int(row.layer), float(row.alpha)
            arguments = {"vector": vector, "layer": layer, "alpha": alpha, "tokenizer": task.builder.tokenizer}
            arguments["inputs"] = _build_lens_inputs(task, template)
            labels = {"task": task.name, "template": template, "steered_layer": layer, "alpha": alpha}
            specs.append(Spec(_measure_ranks, arguments, group=task.index, labels=labels))
    results = collect_rows(call, "lens ranks", specs)
    rank_frame = stack_results(zip((spec.labels for spec in specs), results, strict=True))
    frame = summarise_ranks(rank_frame, call.adapter.n_layers)
    frame["passes_gate"] = frame.task.map(iid_frame.groupby("task").passes_gate.first())
    return frame.assign(verdict=list(map(VERDICTS.get, zip(frame.passes_gate, frame.readable, strict=True))))


def summarise_ranks(rank_frame: pd.DataFrame, layer_count: int) -> pd.DataFrame:
    """Aggregate `rank_frame` over the test inputs, and decide whether each task is readable."""
    rank_frame = rank_frame.assign(
        **{f"{prefix}top10": rank_frame[f"{prefix}rank"] <= LENS_MAX_RANK for prefix in ("", "chance_", "steered_")}
    )
    rank_frame["lead"] = rank_frame.top10.astype(float) - rank_frame.chance_top10
    frame = rank_frame.groupby(["task", "template", "steered_layer", "alpha", "layer"], sort=False, as_index=False).agg(
        rank=("rank", "median"),
        top10=("top10", "mean"),
        chance_top10=("chance_top10", "mean"),
        steered_rank=("steered_rank", "median"),
        steered_top10=("steered_top10", "mean"),
        tokens=("tokens", "first"),
        n=("input", "size"),
    )
    # Templates share their test inputs, so the interval is over inputs. Any one layer can make a task readable.
    by_input = rank_frame.groupby(["task", "layer", "input"], as_index=False).lead.mean()
    frame = frame.merge(compute_interval(by_input, ["task", "layer"], "lead", "task_lead", layer_count), how="left")
    task_top10 = frame.groupby(["task", "layer"]).top10.transform("mean")
    is_readable = (task_top10 > MIN_READABLE_ACCURACY) & (frame.task_lead_low > 0)
    return frame.assign(readable=is_readable.groupby(frame.task).transform("any"))


class _LensInputs(NamedTuple):
    """One template's test prompts, each up to where its answer's first informative token is predicted."""

    prompts: Prompts
    space_counts: Int[np.ndarray, " input"]
    """The number of space tokens appended to each prompt: 0 or 1."""
    answer_tokens: Int[np.ndarray, "input answer"]
    """The next token of each correct answer, padded by repetition."""


def _measure_ranks(
    call: Call, inputs: _LensInputs, vector: FunctionVector, layer: int, alpha: float, tokenizer: ModelTokenizer
) -> Columns:
    adapter = call.adapter
    values = vector.values.to(adapter.device)
    # Each input's answers, and an adjacent input's, whose rank is the baseline for a lens that ignores the input.
    candidate_tokens = np.stack([inputs.answer_tokens, np.roll(inputs.answer_tokens, 1, 0)], 1)

    def rank_candidates(layers: range, edits: Sequence[Edit]) -> Int[np.ndarray, "candidate _layer input"]:
        recordings = call.engine.read_activations(inputs.prompts, map(Site, layers), edits)
        residuals = torch.cat([recording.select_all_rows() for recording in recordings.values()])
        ranks = compute_lens_ranks(adapter, residuals, np.tile(candidate_tokens, (len(layers), 1, 1)))
        return ranks.T.reshape(2, len(layers), -1)

    unsteered_ranks, chance_ranks = rank_candidates(range(adapter.n_layers), ())
    edits = vector.method.build_extended_edits(layer, alpha * values[layer][None], inputs.space_counts)
    downstream_ranks, _ = rank_candidates(range(layer, adapter.n_layers), edits)
    steered_ranks = np.concatenate([unsteered_ranks[:layer], downstream_ranks])
    layer_indices, input_indices = np.indices(unsteered_ranks.shape).reshape(2, -1)
    return {
        "layer": layer_indices,
        "input": input_indices,
        "rank": unsteered_ranks.ravel(),
        "chance_rank": chance_ranks.ravel(),
        "steered_rank": steered_ranks.ravel(),
        "tokens": format_lens_tokens(adapter, tokenizer, values)[layer_indices],
    }


def _build_lens_inputs(task: EncodedTask, template: str) -> _LensInputs:
    """Return the zero-shot test prompts of `template`, with their answers' next tokens.

    If the space before an answer is a separate token, as before digits, it is uninformative and joins the prompt.
    """
    zero_shot = task.prompts[template].zero_shot_inputs
    tokenizer = task.builder.tokenizer
    prompts, space_counts, next_tokens = [], [], []
    for index in task.test_indices.tolist():
        answers = task.builder.encode_answers(task.matcher.answers[index])
        spaced_answers = [
            answer for answer in answers if len(answer) > 1 and tokenizer.decode_token(answer[0]).isspace()
        ]
        has_space = answers[0] in spaced_answers
        compatible_answers = [answer for answer in answers if (answer in spaced_answers) == has_space]
        prompts.append([*zero_shot.get_token_ids(index), *answers[0][:has_space]])
        space_counts.append(int(has_space))
        next_tokens.append([answer[has_space] for answer in compatible_answers])
    max_answer_count = max(map(len, next_tokens))
    padded_tokens = np.array([np.resize(tokens, max_answer_count) for tokens in next_tokens])
    return _LensInputs(Prompts(prompts), np.array(space_counts), padded_tokens)
