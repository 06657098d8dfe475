"""Todd et al.'s function vector (arXiv 2310.15213): the summed mean outputs of the heads with the largest effect."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine import AnswerTrie, Edit, Intervention, Prompts, Scores, Scoring, Site, copy_to_device
from interact.errors import UnsupportedError
from interact.fv.evaluation.intervals import find_significant
from interact.fv.tasks.prompts import PromptBuilder
from interact.models.adapters.base import Adapter, Hook
from interact.models.components import Component
from interact.models.output_projection import compute_output_projection
from interact.runtime.calls import Call
from interact.runtime.spec import Spec
from interact.runtime.sweep import collect_rows
from interact.storage.store import Columns
from interact.tokenization.answer_tokens import build_answer_trie

SHOT_COUNT = 10
CLEAN_PROMPT_COUNT = 50
"""The number of prompts with correct labels for each template."""
MIN_DEMO_SET_COUNT = 5
"""The minimum number of sampled demonstration sets. The prompts of one set share it as a prefix, which runs once."""
SHUFFLED_PROMPT_COUNT = 25
"""The number of prompts with shuffled labels for each task."""
HEADS_PER_SELECTED_HEAD = 45
"""By default, one head in this many is summed: 10 of GPT-J's 448, as in the paper."""

InputPool = Mapping[str, Sequence[str]]
"""Maps each extraction input to its correct answers."""
ProbabilityGains = Float[np.ndarray, "task layer head prompt"]


@dataclass(frozen=True, eq=False)
class HeadPrompts:
    """The prompts from which one task's heads are averaged and scanned. They are built on first access."""

    task_name: str
    builder: PromptBuilder
    templates: Mapping[str, str]
    pools: Mapping[str, InputPool]
    """The input pool of each template."""
    seed: int
    queries: Sequence[str] = ()
    """The queries of the `clean` prompts. By default, the pool's inputs that are not among the demonstrations."""

    @cached_property
    def clean(self) -> dict[str, Prompts]:
        """Each template's prompts with correct labels, over which the heads' outputs are averaged."""
        set_count = MIN_DEMO_SET_COUNT if self.queries else self._count_demo_sets(CLEAN_PROMPT_COUNT)
        prompts = {}
        for name, template in self.templates.items():
            texts = []
            for set_index in range(set_count):
                demos, unused_inputs = self._sample_demos(name, set_index)
                texts += self.builder.format_texts(template, self.queries or unused_inputs, demos)
            prompts[name] = self.builder.encode_texts(texts)
        return prompts

    @cached_property
    def shuffled(self) -> "ShuffledPrompts":
        """The scanned prompts, round-robin over the templates. Each demonstration has the label of the next one."""
        names = list(self.templates)
        set_count = max(self._count_demo_sets(SHUFFLED_PROMPT_COUNT), len(names))
        texts, template_indices, answer_sets = [], [], []
        for prompt_index in range(SHUFFLED_PROMPT_COUNT):
            query_index, set_index = divmod(prompt_index, set_count)
            name = names[set_index % len(names)]
            demos, unused_inputs = self._sample_demos(name, MIN_DEMO_SET_COUNT + set_index)
            inputs, labels = zip(*demos, strict=True)
            query = unused_inputs[query_index % len(unused_inputs)]
            shuffled_demos = zip(inputs, labels[1:] + labels[:1], strict=True)
            texts += self.builder.format_texts(self.templates[name], [query], shuffled_demos)
            template_indices.append(set_index % len(names))
            answer_sets.append(self.builder.encode_answers(self.pools[name][query]))
        trie = build_answer_trie(answer_sets, scores_all_tokens=True)
        return ShuffledPrompts(self.builder.encode_texts(texts), np.array(template_indices), trie)

    def _count_demo_sets(self, prompt_count: int) -> int:
        """Return the number of sets needed for `prompt_count` prompts. A small pool leaves few queries per set."""
        queries_per_set = max(1, min(map(len, self.pools.values())) - SHOT_COUNT)
        return max(MIN_DEMO_SET_COUNT, math.ceil(prompt_count / queries_per_set))

    def _sample_demos(self, template_name: str, set_index: int) -> tuple[list[tuple[str, str]], list[str]]:
        """Return the demonstration set number `set_index`, and the pool's remaining inputs."""
        pool = self.pools[template_name]
        if len(pool) < 3:
            raise UnsupportedError(
                f"The head scan of {self.task_name} shuffles labels, which needs at least 3 extraction inputs, and "
                f"got {len(pool)}. Give 11 or more. With shared_heads=True, other tasks' test inputs do not count."
            )
        inputs = random.Random(f"{self.seed} {set_index}").sample(list(pool), len(pool))
        shot_count = min(SHOT_COUNT, len(inputs) - 1)
        return [(x, pool[x][0]) for x in inputs[:shot_count]], inputs[shot_count:]


@dataclass(frozen=True, eq=False)
class ShuffledPrompts:
    """Few-shot prompts with shuffled labels, and the scorer of their correct answers' probability."""

    prompts: Prompts
    template_indices: Int[np.ndarray, " prompt"]
    answers: AnswerTrie
    """One answer set for each prompt."""

    @cached_property
    def readout(self) -> Scoring:
        return Scoring(self.answers, np.arange(SHUFFLED_PROMPT_COUNT)[:, None])

    def compute_rows(self, spec: Spec, output: Scores) -> Columns:
        return {"probability": np.exp(output.log_prob[:, 0].astype(float))}


@dataclass(frozen=True)
class HeadMeans:
    """The concatenated head outputs at the last token, averaged over the clean `prompts` of each template of a task."""

    prompts: list[Prompts]
    outputs: Float[Tensor, "template layer width"] = field(compare=False)
    scaled: Float[Tensor, "template layer width"] = field(compare=False)
    """The mean after scaling each prompt by the post-attention norm of Gemma and OLMo."""


def compute_head_means(call: Call, tasks: Sequence[HeadPrompts]) -> list[HeadMeans]:
    """Return each task's mean head outputs, from the cache where possible."""
    specs = [
        Spec(_measure_head_means, {"prompts": prompts}, group=group, labels={"task": task.task_name, "template": name})
        for group, task in enumerate(tasks)
        for name, prompts in task.clean.items()
    ]
    results = iter(collect_rows(call, "head means", specs))
    means = []
    for task in tasks:
        task_results = [next(results) for _ in task.templates]
        arrays = (np.stack([columns[name] for columns in task_results]) for name in ("outputs", "scaled"))
        tensors = (torch.from_numpy(array).unflatten(1, (call.adapter.n_layers, -1)) for array in arrays)
        means.append(HeadMeans(list(task.clean.values()), *tensors))
    return means


def scan_heads(call: Call, tasks: Sequence[HeadPrompts], means: Sequence[HeadMeans]) -> ProbabilityGains:
    """Compute the gain in the answer's probability when one head of each shuffled prompt is patched with its mean."""
    n_layers, n_heads = call.adapter.n_layers, call.adapter.n_heads
    specs = [
        Spec(
            _patch_heads,
            {"shuffled": task.shuffled, "means": means[group], "layer": layer},
            scorer=task.shuffled,
            group=group,
            labels={"task": task.task_name, "layer": layer},
            cost=0 if layer is None else n_heads * (n_layers - layer),
        )
        for group, task in enumerate(tasks)
        for layer in (None, *range(n_layers))
    ]
    probabilities = np.concatenate([rows["probability"] for rows in collect_rows(call, "heads", specs)])
    baseline, patched = np.split(probabilities.reshape(len(tasks), -1, SHUFFLED_PROMPT_COUNT), [1], axis=1)
    return (patched - baseline).reshape(len(tasks), n_layers, n_heads, SHUFFLED_PROMPT_COUNT)


def select_top_heads(gains: ProbabilityGains, count: int | None, is_shared: bool) -> list[list[Component]]:
    """Return each task's `count` heads with the largest mean gain. If `is_shared`, average over the tasks too."""
    effects = gains.mean(3)
    heads = _list_heads(gains)
    count = count or max(1, round(len(heads) / HEADS_PER_SELECTED_HEAD))
    sort_keys = np.broadcast_to(effects.mean(0), effects.shape) if is_shared else effects
    top_indices = np.argsort(-sort_keys.reshape(len(effects), -1), kind="stable")[:, :count]
    return [[heads[index] for index in indices] for indices in top_indices]


def sum_head_outputs(
    adapter: Adapter, means: HeadMeans, heads: Sequence[Component]
) -> Float[Tensor, "template d_model"]:
    """Project the mean output of each of `heads` through its rows of W_O, and sum the results."""
    total = torch.zeros(len(means.scaled), adapter.d_model, device=adapter.device)
    for head in heads:
        outputs = means.scaled[:, head.layer].to(adapter.device)
        _, matrix = compute_output_projection(adapter, head.layer, head.hook, outputs)
        assert matrix is not None
        coordinates = copy_to_device(head.get_coordinates(adapter).numpy(), adapter.device)
        total += outputs[:, coordinates] @ matrix[coordinates]
    return total.cpu()


def build_head_frame(
    task_names: Sequence[str], gains: ProbabilityGains, top_heads: list[list[Component]]
) -> pd.DataFrame:
    """Return one row per task and head, sorted by descending effect within each task."""
    heads = _list_heads(gains)
    frames = []
    for name, task_gains, task_heads in zip(task_names, gains, top_heads, strict=True):
        rows = [(name, head.layer, head.indices[0], head.name) for head in heads]
        frame = pd.DataFrame(rows, columns=["task", "layer", "index", "component"]).assign(
            effect=task_gains.mean(2).ravel(),
            chosen=[head in task_heads for head in heads],
            significant=find_significant(task_gains.reshape(len(heads), -1)),
        )
        frames.append(frame.sort_values("effect", ascending=False))
    return pd.concat(frames)


def _list_heads(gains: ProbabilityGains) -> list[Component]:
    return [Component(layer, Hook.HEADS, (index,)) for layer, index in np.ndindex(gains.shape[1:3])]


def _measure_head_means(call: Call, prompts: Prompts) -> Columns:
    outputs = _read_head_outputs(call, prompts)
    scaled = torch.stack(
        [compute_output_projection(call.adapter, layer, Hook.HEADS, z)[0] for layer, z in enumerate(outputs)]
    )
    return {name: tensor.mean(1).flatten().cpu().numpy() for name, tensor in [("outputs", outputs), ("scaled", scaled)]}


def _patch_heads(call: Call, shuffled: ShuffledPrompts, means: HeadMeans, layer: int | None) -> Intervention:
    """Patch each head of `layer` separately, in one row per (head, prompt). `layer=None` is the baseline run."""
    adapter = call.adapter
    rows = np.arange(SHUFFLED_PROMPT_COUNT)
    if layer is None:
        return Intervention(rows, targets=rows[:, None])
    mean = means.outputs[shuffled.template_indices, layer].to(adapter.device)
    delta = mean - call.reuse_latest(_read_head_outputs, call, shuffled.prompts)[layer]
    head_masks = torch.eye(adapter.n_heads, device=adapter.device).repeat_interleave(adapter.d_head, 1)
    edit = Edit(Site(layer, Hook.HEADS), (head_masks[:, None] * delta).flatten(0, 1))
    prompt_indices = np.tile(rows, adapter.n_heads)
    return Intervention(prompt_indices, (edit,), prompt_indices[:, None])


def _read_head_outputs(call: Call, prompts: Prompts) -> Float[Tensor, "layer prompt width"]:
    recordings = call.engine.read_activations(
        prompts, (Site(layer, Hook.HEADS) for layer in range(call.adapter.n_layers))
    )
    return torch.stack([recording.select_all_rows() for recording in recordings.values()]).to(
        call.adapter.device, torch.float32
    )
