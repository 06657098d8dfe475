"""The steering and patching sweeps. Each returns one row per cell (source, target, layer) and test input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine import Edit, EditKind, Intervention, Prompts, Site, copy_to_device
from interact.fv.evaluation.encoded_task import EncodedTask
from interact.fv.evaluation.scoring import GenerationScorer
from interact.fv.extraction.methods import ExtractionMethod, FunctionVector, TaskVectors
from interact.runtime.calls import Call
from interact.runtime.controls import sample_control_vectors
from interact.runtime.results import stack_results
from interact.runtime.spec import Spec
from interact.runtime.sweep import run_specs
from interact.storage.digests import derive_seed
from interact.storage.store import Columns

InputIndices = Int[np.ndarray, " input"]


class Cell(NamedTuple):
    """The zero-shot prompts of the template `target`, edited after `layer` with activations from `source`."""

    task: EncodedTask
    target: str
    layer: int
    source: str

    @property
    def labels(self) -> dict[str, Any]:
        return {"task": self.task.name, "target": self.target, "layer": self.layer, "source": self.source}

    @property
    def control_seed(self) -> int:
        return derive_seed(self.task.seed, self.task.name, self.target, self.layer)

    def build_spec(
        self, function: Callable[..., Intervention], inputs: InputIndices, repeat_count: int, **arguments: Any
    ) -> Spec:
        """Return the spec of `function`, whose intervention runs all `inputs` under each of `repeat_count` edits."""
        scorer = GenerationScorer(self.task.prompts[self.target].zero_shot_inputs, self.task.matcher)
        arguments |= {"inputs": inputs, "layer": self.layer}
        cost = repeat_count * len(inputs)
        return Spec(function, arguments, scorer=scorer, group=self.task.index, labels=self.labels, cost=cost)


def run_steering(
    call: Call,
    tasks: Sequence[EncodedTask],
    vectors: Sequence[TaskVectors],
    layers: list[int],
    alphas: list[float],
    is_iid_only: bool,
) -> pd.DataFrame:
    """Steer each target template with each source's vector, at the best of `alphas`.

    If `is_iid_only`, the target is the only source. Otherwise the sources include it, since the gate needs those cells.
    """
    cells = [cell for cell in _list_cells(tasks, layers) if cell.source == cell.target or not is_iid_only]
    # Both sweeps run on one target at a time, before another's capture can evict its KV cache. The tasks of other
    # processes come last and together, since their rows only have to be loaded.
    cell_groups: dict[tuple[EncodedTask, str] | None, list[Cell]] = {}
    for cell in sorted(cells, key=lambda cell: not call.cache.is_assigned(cell.task.index)):
        key = (cell.task, cell.target) if call.cache.is_assigned(cell.task.index) else None
        cell_groups.setdefault(key, []).append(cell)
    outcomes: dict[Cell, Columns] = {}
    with call.progress.show_bar("steering", len(cell_groups)) as bar:
        for cell_group in cell_groups.values():
            outcomes |= _select_and_test(
                call, {cell: vectors[cell.task.index][cell.source] for cell in cell_group}, alphas
            )
            bar.advance(1)
    return stack_results((cell.labels, outcomes[cell]) for cell in cells)


def run_patching(call: Call, tasks: Sequence[EncodedTask], layers: list[int]) -> pd.DataFrame:
    """Patch each target's zero-shot prompts with the last-token residuals of each source's few-shot prompts."""
    specs = {}
    for cell in _list_cells(tasks, layers):
        source = _PatchSource(cell.task.prompts[cell.source].few_shot_tests, cell.task, layers)
        specs[cell] = cell.build_spec(
            _patch_with_control, cell.task.test_indices, 2, source=source, seed=cell.control_seed
        )
    scores, baselines = _run_with_baselines(call, specs)
    return stack_results(
        (cell.labels, {"accuracy": scores[cell][0], "random": scores[cell][1]} | baselines[cell]) for cell in specs
    )


def _list_cells(tasks: Sequence[EncodedTask], layers: list[int]) -> list[Cell]:
    """List all cells. Those that share a capture are adjacent, and among them those that resume at the same layer."""
    return [
        Cell(task, target, layer, source)
        for task in tasks
        for target in task.prompts
        for layer in layers
        for source in task.prompts
    ]


def _select_and_test(call: Call, vectors: dict[Cell, FunctionVector], alphas: list[float]) -> dict[Cell, Columns]:
    """Select each cell's α in one sweep. In a second, score the test inputs at that α and under a random control."""
    selection_specs = {
        cell: cell.build_spec(_steer_at_alphas, cell.task.selection_indices, len(alphas), vector=vector, alphas=alphas)
        for cell, vector in vectors.items()
    }
    selection_scores, baselines = _run_with_baselines(call, selection_specs)
    best_indices = {cell: scores.mean(1).argmax() for cell, scores in selection_scores.items()}

    test_specs = {
        cell: cell.build_spec(
            _steer_with_control,
            cell.task.test_indices,
            1 + cell.task.has_validation,
            vector=vector,
            alpha=alphas[best_indices[cell]],
            seed=cell.control_seed,
            is_control_only=not cell.task.has_validation,  # the first sweep has then scored the test inputs
        )
        for cell, vector in vectors.items()
    }
    test_scores = _run_generation(call, test_specs)

    outcomes = {}
    for cell, best_index in best_indices.items():
        best_scores = selection_scores[cell][best_index]
        control = test_scores[cell][-1]
        outcomes[cell] = {
            "accuracy": test_scores[cell][0] if cell.task.has_validation else best_scores,
            "random": control,
            "alpha": np.full(len(control), alphas[best_index]),
            "chosen_on": np.full(len(control), best_scores.mean()),
        } | baselines[cell]
    return outcomes


def _run_generation(call: Call, specs: dict[Any, Spec]) -> dict[Any, Float[np.ndarray, "_edit _input"]]:
    """Run `specs` as one sweep. Return for each key 1 where an input is answered correctly under an edit, else 0."""
    results = dict(run_specs(call, "generation", list(specs.values())))
    return {
        key: results[spec]["right"].reshape(-1, len(spec.arguments["inputs"])).astype(float)
        for key, spec in specs.items()
    }


def _run_with_baselines(call: Call, specs: dict[Cell, Spec]) -> tuple[dict[Any, np.ndarray], dict[Cell, Columns]]:
    """Run `specs`, with each target's unedited prompts before its first cell, so that they share its capture.

    Return the result of `_run_generation`, and each cell's baseline columns.
    """
    all_specs: dict[Any, Spec] = {}
    for cell, spec in specs.items():
        task, target = cell.task, cell.target
        if (task, target, "few_shot") not in all_specs:
            prompts = task.prompts[target]
            for name, baseline_prompts in ("few_shot", prompts.few_shot_tests), ("unsteered", prompts.zero_shot_inputs):
                all_specs[task, target, name] = Spec(
                    _build_unedited_run,
                    {"inputs": task.test_indices},
                    scorer=GenerationScorer(baseline_prompts, task.matcher),
                    group=task.index,
                    labels={"task": task.name, "target": target, "baseline": name},
                    cost=len(task.test_indices),
                )
        all_specs[cell] = spec
    scores = _run_generation(call, all_specs)
    baselines = {
        cell: {name: scores[cell.task, cell.target, name][0] for name in ("few_shot", "unsteered")}
        | {"majority": cell.task.is_majority_correct.astype(float), "input": cell.task.test_indices}
        for cell in specs
    }
    return {cell: scores[cell] for cell in specs}, baselines


def _build_unedited_run(call: Call, inputs: InputIndices) -> Intervention:
    return Intervention(inputs)


def _steer_at_alphas(
    call: Call, inputs: InputIndices, layer: int, vector: FunctionVector, alphas: list[float]
) -> Intervention:
    values = copy_to_device(vector.values[layer].numpy(), call.adapter.device)
    return _steer_inputs(inputs, layer, vector.method, torch.stack([alpha * values for alpha in alphas]))


def _steer_with_control(
    call: Call, inputs: InputIndices, layer: int, vector: FunctionVector, alpha: float, seed: int, is_control_only: bool
) -> Intervention:
    values = alpha * copy_to_device(vector.values[layer].numpy(), call.adapter.device)[None]
    control = sample_control_vectors(values, seed)
    return _steer_inputs(inputs, layer, vector.method, control if is_control_only else torch.cat([values, control]))


def _steer_inputs(
    inputs: InputIndices, layer: int, method: ExtractionMethod, vectors: Float[Tensor, "vector d_model"]
) -> Intervention:
    """Apply each of `vectors` to each of `inputs`, in one row per (vector, input)."""
    edit = method.build_edit(layer, vectors.repeat_interleave(len(inputs), dim=0))
    return Intervention(np.tile(inputs, len(vectors)), (edit,))


@dataclass(frozen=True)
class _PatchSource:
    """The few-shot `prompts` to patch from. They are read at all `layers`, with those of all templates of `task`."""

    prompts: Prompts
    task: EncodedTask = field(compare=False)
    layers: list[int] = field(compare=False)


def _patch_with_control(call: Call, inputs: InputIndices, layer: int, source: _PatchSource, seed: int) -> Intervention:
    """Overwrite the last prompt token with its residual in `source`, and then with a random vector of the same norm."""
    all_residuals = call.reuse_latest(_read_few_shot_residuals, call, source.task, source.layers)
    residuals = all_residuals[source.prompts.digest, layer].float()
    values = torch.cat([residuals, sample_control_vectors(residuals, seed)])
    return Intervention(np.tile(inputs, 2), (Edit(Site(layer), values, kind=EditKind.OVERWRITE),))


def _read_few_shot_residuals(call: Call, task: EncodedTask, layers: list[int]) -> dict[tuple[str, int], Tensor]:
    """Return copies of the last-token residuals of the few-shot test prompts, by the prompts' digest and layer."""
    return {
        (prompts.few_shot_tests.digest, site.layer): recording.select_all_rows().to(call.adapter.device, copy=True)
        for prompts in task.prompts.values()
        for site, recording in call.engine.read_activations(prompts.few_shot_tests, map(Site, layers)).items()
    }
