"""The three extraction methods: difference of means, sum of heads, and residual state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine import LAST_TOKEN, Edit, EditKind, Position, Prompts, Site
from interact.fv.extraction import heads
from interact.fv.extraction.decomposition import validate_head_decomposition
from interact.fv.extraction.heads import HeadPrompts
from interact.models.adapters.base import Adapter
from interact.runtime.calls import Call
from interact.runtime.spec import Spec
from interact.runtime.sweep import run_specs
from interact.storage.store import Columns
from interact.validation import validate_choice, validate_each, validate_float, validate_minimum

DEFAULT_ALPHAS = (0.5, 1.0, 1.5, 2.0, 2.5)


class ExtractionPrompts(NamedTuple):
    """The prompts from which one task's vectors are extracted."""

    head_prompts: HeadPrompts
    few_shot: dict[str, Prompts]
    """Each template's queries, preceded by the demonstrations."""
    zero_shot: dict[str, Prompts]


@dataclass(frozen=True, eq=False)
class FunctionVector:
    """The vector that `method` extracted from one template, at every layer."""

    method: "ExtractionMethod"
    values: Float[Tensor, "layer d_model"] = field(compare=False)
    source_key: Any
    """All that determines `values`, except the model. Cache keys hold it, since `values` vary with the device."""


type TaskVectors = dict[str, FunctionVector]
"""One task's vectors by template name."""


@dataclass(frozen=True)
class ExtractionMethod(ABC):
    """How a vector is extracted and applied. By default, α times the vector is added to the residual stream.

    The field names are keys of the stored settings: do not rename them.
    """

    name: ClassVar[str]
    max_query_count: ClassVar[int | None] = None
    """The number of a split's queries that the method uses. None selects all."""
    top_heads: int | None = None
    shared_heads: bool = False

    @abstractmethod
    def extract_vectors(self, call: Call, tasks: Sequence[ExtractionPrompts]) -> list[TaskVectors]:
        """Return the vectors of each of `tasks`, from the cache where possible."""

    @property
    def cache_key(self) -> str:
        """What determines how a vector is applied. The fields only affect its extraction."""
        return self.name

    def get_settings(self) -> dict[str, Any]:
        return {"name": self.name} | asdict(self)

    def resolve_alphas(self, alphas: float | Iterable[float] | None, argument_name: str = "alphas") -> list[float]:
        """Validate `alphas`, and return them in ascending order. None selects the method's default."""
        return sorted(validate_each(argument_name, DEFAULT_ALPHAS if alphas is None else alphas, validate_float))

    def build_edit(self, layer: int, vectors: Float[Tensor, "#row d_model"], position: Position = LAST_TOKEN) -> Edit:
        """Return the edit that applies `vectors` to the residual stream after `layer`."""
        return Edit(Site(layer, position=position), vectors)

    def build_extended_edits(
        self, layer: int, vector: Float[Tensor, "1 d_model"], appended_counts: Int[np.ndarray, " prompt"]
    ) -> list[Edit]:
        """Return edits that steer as in generation, for prompts that already end in 0 or 1 generated tokens."""
        edits = [self.build_edit(layer, vector, Position(-1 - appended_counts))]
        if appended_counts.any():
            edits.append(self.build_edit(layer, vector * torch.from_numpy(appended_counts).to(vector)[:, None]))
        return edits


class MeanMethod(ExtractionMethod):
    """The mean last-token residual of the few-shot prompts, minus that of the zero-shot prompts."""

    name = "mean"

    def extract_vectors(self, call: Call, tasks: Sequence[ExtractionPrompts]) -> list[TaskVectors]:
        return _extract_residuals(call, self, tasks)


class HeadsMethod(ExtractionMethod):
    """The sum of the top heads' mean outputs (Todd et al.). It is the same at every layer."""

    name = "heads"

    def extract_vectors(self, call: Call, tasks: Sequence[ExtractionPrompts]) -> list[TaskVectors]:
        prompts = [task.head_prompts for task in tasks]
        validate_head_decomposition(call, next(iter(prompts[0].clean.values())))
        means = heads.compute_head_means(call, prompts)
        top_heads = heads.select_top_heads(heads.scan_heads(call, prompts, means), self.top_heads, self.shared_heads)
        vectors = []
        for task, task_means, task_heads in zip(prompts, means, top_heads, strict=True):
            sums = heads.sum_head_outputs(call.adapter, task_means, task_heads)
            head_names = sorted(head.name for head in task_heads)
            vectors.append(
                {
                    template: FunctionVector(self, total.repeat(call.adapter.n_layers, 1), (clean.digest, head_names))
                    for (template, clean), total in zip(task.clean.items(), sums, strict=True)
                }
            )
        return vectors


class StateMethod(ExtractionMethod):
    """The last-token residual of a few-shot prompt, which overwrites that of the last prompt token (Hendel et al.)."""

    name = "state"
    max_query_count = 1

    def extract_vectors(self, call: Call, tasks: Sequence[ExtractionPrompts]) -> list[TaskVectors]:
        return _extract_residuals(call, self, [task._replace(zero_shot={}) for task in tasks])

    def resolve_alphas(self, alphas: float | Iterable[float] | None, argument_name: str = "alphas") -> list[float]:
        if alphas is not None:
            raise ValueError(
                f"{argument_name}={alphas!r} is not supported with method='state', which overwrites the residual "
                f"stream. Omit {argument_name}."
            )
        return [1.0]

    def build_edit(self, layer: int, vectors: Float[Tensor, "#row d_model"], position: Position = LAST_TOKEN) -> Edit:
        return Edit(Site(layer, position=position), vectors, kind=EditKind.OVERWRITE)

    def build_extended_edits(
        self, layer: int, vector: Float[Tensor, "1 d_model"], appended_counts: Int[np.ndarray, " prompt"]
    ) -> list[Edit]:
        return [self.build_edit(layer, vector, Position(-1 - appended_counts))]


METHODS: dict[str, type[ExtractionMethod]] = {method.name: method for method in (MeanMethod, HeadsMethod, StateMethod)}


def create_method(
    adapter: Adapter, name: str, top_heads: int | None = None, shared_heads: bool = False, alpha: float = 1.0
) -> ExtractionMethod:
    """Return the method called `name`. Raise `ValueError` unless it and the model support the other arguments."""
    method = METHODS[validate_choice("method", name, list(METHODS))](top_heads, shared_heads)
    head_count = adapter.n_layers * adapter.n_heads
    if top_heads is not None and validate_minimum("top_heads", top_heads, 1) > head_count:
        raise ValueError(f"top_heads is {top_heads}, and the model has {head_count} heads.")
    if alpha != 1:
        method.resolve_alphas(alpha, "alpha")
    return method


def _extract_residuals(call: Call, method: ExtractionMethod, tasks: Sequence[ExtractionPrompts]) -> list[TaskVectors]:
    """Return each template's mean few-shot residual, minus its mean zero-shot residual if it has such prompts."""
    specs = [
        Spec(
            _measure_residual_difference,
            {"prompts": prompts, "baseline_prompts": task.zero_shot.get(template)},
            group=group,
            labels={"task": task.head_prompts.task_name, "template": template},
        )
        for group, task in enumerate(tasks)
        for template, prompts in task.few_shot.items()
    ]
    results = dict(run_specs(call, "vectors", specs))
    vectors: list[TaskVectors] = [{} for _ in tasks]
    for spec in specs:
        values = torch.tensor(results[spec]["vector"]).view(call.adapter.n_layers, -1)
        vectors[spec.group][spec.labels["template"]] = FunctionVector(method, values, spec.compute_key())
    return vectors


def _measure_residual_difference(call: Call, prompts: Prompts, baseline_prompts: Prompts | None) -> Columns:
    vector = _compute_mean_residual(call, prompts)
    if baseline_prompts is not None:
        vector = vector - _compute_mean_residual(call, baseline_prompts)
    return {"vector": vector.flatten().cpu().numpy()}


def _compute_mean_residual(call: Call, prompts: Prompts) -> Float[Tensor, "layer d_model"]:
    recordings = call.engine.read_activations(prompts, map(Site, range(call.adapter.n_layers)))
    return torch.stack([recording.select_all_rows().float().mean(0) for recording in recordings.values()])
