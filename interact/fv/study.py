"""Evaluation of function vectors within and across templates."""

import datetime
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interact.fv.evaluation import experiments, tables
from interact.fv.evaluation.encoded_task import EncodedTask
from interact.fv.evaluation.lens import run_logit_lens
from interact.fv.extraction import heads
from interact.fv.extraction.methods import TaskVectors, create_method
from interact.fv.extraction.vectors import Layers
from interact.fv.saving import save_vector, validate_output_path
from interact.fv.tasks.prompts import PromptBuilder
from interact.fv.tasks.splits import split_task
from interact.fv.tasks.task import Task, load_task
from interact.models.adapters.base import Model
from interact.models.adapters.registry import get_adapter
from interact.runtime.cache import MemoryCache
from interact.runtime.calls import Call, Runner, experiment
from interact.storage.store import Store
from interact.validation import ensure_list, resolve_layers, validate_arguments, validate_choice, validate_minimum

type TaskSource = Task | str | os.PathLike[str]


class Study:
    """Function-vector experiments on one model. In each method, `layers` defaults to the odd layers: 1, 3, 5, etc.

    Args:
        model: A HookedTransformer or a TransformerBridge.
        tasks: Tasks, or the names or files that `load_task` takes.
        method: The extraction method: "mean" (a difference of means), "heads" (Todd et al.) or "state" (Hendel et al.).
        top_heads: The number of heads to sum. By default one in 45.
        shared_heads: Select one set of heads for all tasks, instead of one set per task.
        protocol: "default" selects α and the layer on validation inputs, matches whole words, and excludes tasks that
            fail the gate from the headline. "post" selects on the test inputs, matches substrings, and pools all tasks.
        extraction: Whether all templates extract from "shared" inputs or each from "distinct" ones. By default shared,
            except for antonym under the post's protocol.
        alphas: The candidate steering coefficients. Not supported with `method="state"`.
        n_test: The number of test inputs. By default 50, or fewer in a small task.
        n_validation: The number of inputs on which α and the layer are selected. By default 25, or fewer likewise.
        chat: Wrap each prompt in the tokenizer's chat template, as one user turn.
        chat_date: The date that the chat template prints, if it prints one. By default "2024-07-26".
        seed: The seed of the split and the random control vectors.
        store, prepend_bos, memory_gb, batch_size, progress: As for `interact.Study`.
    """

    @validate_arguments
    def __init__(
        self,
        model: Model,
        tasks: TaskSource | Iterable[TaskSource],
        *,
        method: str = "mean",
        top_heads: int | None = None,
        shared_heads: bool = False,
        protocol: str = "default",
        extraction: str | None = None,
        alphas: float | Iterable[float] | None = None,
        n_test: int | None = None,
        n_validation: int | None = None,
        chat: bool = False,
        chat_date: datetime.date | str | None = None,
        seed: int = 0,
        store: Store | str | os.PathLike[str] | None = None,
        prepend_bos: bool | None = None,
        memory_gb: float | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        self.tasks = [task if isinstance(task, Task) else load_task(task) for task in ensure_list(tasks)]
        names = [task.name for task in self.tasks]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"tasks must have at least one task, and unique names, not {names}.")
        self._is_post_protocol = validate_choice("protocol", protocol, ["default", "post"]) == "post"
        self._method = create_method(get_adapter(model), method, top_heads, shared_heads)
        self._alphas = self._method.resolve_alphas(alphas)
        if n_test is not None:
            validate_minimum("n_test", n_test, 2)
        if n_validation is not None and not self._is_post_protocol:
            validate_minimum("n_validation", n_validation, 1)
        validation_count = 0 if self._is_post_protocol else n_validation
        if extraction is None:
            is_distinct = {name: self._is_post_protocol and name == "antonym" for name in names}
        else:
            is_distinct = dict.fromkeys(
                names, validate_choice("extraction", extraction, ["shared", "distinct"]) == "distinct"
            )
        self.splits = {
            task.name: split_task(task, n_test, validation_count, is_distinct[task.name], seed) for task in self.tasks
        }
        """Each task's test, validation, demonstration and extraction inputs."""

        self._runner = Runner(model, store, memory_gb, batch_size, progress)
        self._builder = PromptBuilder(model, chat, prepend_bos, chat_date)
        self._seed = seed
        self._settings: dict[str, Any] = {
            "fv": {
                "method": self._method.get_settings(),
                "protocol": protocol,
                "distinct": is_distinct,
                "alphas": self._alphas,
                "n_test": n_test,
                "seed": seed,
                "n_validation": n_validation,
                "chat": chat,
                "chat_date": self._builder.tokenizer.chat_date.isoformat() if chat else None,
                "templates": {task.name: task.templates for task in self.tasks},
            },
        }
        self._build_prompts()
        for message in filter(None, (split.resize_message for split in self.splits.values())):
            self._runner.progress.log_once(message, always=True)
        self._memory_cache: MemoryCache = {}

    def __repr__(self) -> str:
        return f"fv.Study({get_adapter(self._runner.model).name!r}, {[task.name for task in self.tasks]})"

    @experiment
    def vectors(self, call: Call) -> dict[str, Float[Tensor, "_template layer d_model"]]:
        """Extract the function vectors.

        Returns:
            Each task's vectors by task name, with the templates in the task's order.
        """
        return dict(zip((task.name for task in self.tasks), self._stack_vectors(call), strict=True))

    @experiment
    def heads(self, call: Call) -> pd.DataFrame:
        """Patch each head, in prompts with shuffled labels, with its mean output from prompts with correct labels.

        Returns:
            One row per task and head. `effect` is the mean gain in the answer's probability. The `chosen` heads form
            the vector of `method="heads"`. A head is `significant` if its gains are positive by a signed-rank test,
            corrected for the number of heads.
        """
        prompts = [task.extraction_prompts.head_prompts for task in self._encoded_tasks]
        gains = heads.scan_heads(call, prompts, heads.compute_head_means(call, prompts))
        selected_heads = heads.select_top_heads(gains, self._method.top_heads, self._method.shared_heads)
        frame = heads.build_head_frame([task.name for task in self.tasks], gains, selected_heads)
        return call.finalize_table("heads", frame)

    @experiment
    def iid(self, call: Call, layers: Layers | None = None) -> pd.DataFrame:
        """Steer each template with the vector that was extracted from it.

        Args:
            layers: The candidate layers.

        Returns:
            One row per task and template, at the best layer and α, with the baselines and the task's gate.
        """
        return self._finalize_table(call, "iid", self._evaluate_iid(call, layers))

    @experiment
    def lens(self, call: Call, layers: Layers | None = None) -> pd.DataFrame:
        """Rank the answer at every layer with the logit lens, without and with steering.

        Args:
            layers: The candidate layers for steering. It uses the layer and α that `iid` selects.

        Returns:
            One row per task, template and layer, with the ranks and the vector's top `tokens`. `verdict` combines the
            gate with the lens.
        """
        iid_frame = self._evaluate_iid(call, layers)
        frame = run_logit_lens(call, self._encoded_tasks, self._extract_vectors(call), iid_frame)
        return self._finalize_table(call, "fv_lens", frame)

    @experiment
    def save(
        self, call: Call, file: str | os.PathLike[str], task: str, template: str, layers: Layers | None = None
    ) -> None:
        """Write one template's vector as `save_vector` does, with the layer and α that `iid` selects.

        Args:
            file: The output path. It may replace only a saved vector.
            task: The task's name.
            template: The template's name.
            layers: The candidate layers.
        """
        validate_output_path(file)
        task_names = [entry.name for entry in self.tasks]
        task_index = task_names.index(validate_choice("task", task, task_names))
        templates = self.tasks[task_index].templates
        validate_choice("template", template, list(templates))
        iid_row = self._evaluate_iid(call, layers).set_index(["task", "template"]).loc[task, template]
        save_vector(
            file,
            self._runner.model,
            templates[template],
            vector=self._extract_vectors(call)[task_index][template].values[iid_row.layer],
            layer=iid_row.layer,
            alpha=iid_row.alpha,
            method=self._method.name,
            chat=self._settings["fv"]["chat"],
            chat_date=self._settings["fv"]["chat_date"],
            prepend_bos=self._settings["prepend_bos"],
        )

    @experiment
    def transfer(self, call: Call, layers: Layers | None = None) -> pd.DataFrame:
        """Steer each target template's prompts with each other template's vector.

        α is selected separately for each pair of templates and layer.

        Args:
            layers: The layers to steer, one at a time.

        Returns:
            One row per task, ordered pair of templates and layer, with the `cosine` of the two vectors, the steered
            `accuracy` and its baselines, the selected `alpha`, and the task's `passes_gate` and `in_headline`.
        """
        outcomes = self._run_steering(call, layers, is_iid_only=False)
        frame = tables.build_transfer_frame(outcomes, tables.build_cosine_frame(self.tasks, self._stack_vectors(call)))
        return self._finalize_table(
            call, "transfer", frame.assign(in_headline=frame.passes_gate | self._is_post_protocol)
        )

    @experiment
    def alignment(self, call: Call) -> pd.DataFrame:
        """Compute the cosine similarity between the templates' vectors.

        Returns:
            One row per task, ordered pair of templates and layer.
        """
        cosines = tables.build_cosine_frame(self.tasks, self._stack_vectors(call))
        return self._finalize_table(call, "alignment", cosines[cosines.source != cosines.target])

    @experiment
    def patching(self, call: Call, layers: Layers | None = None) -> pd.DataFrame:
        """Patch the last token's residual in each target's zero-shot prompt from the source's few-shot prompt.

        Both prompts have the same input.

        Args:
            layers: The layers to patch, one at a time.

        Returns:
            One row per task, source, target and layer, with the patched `accuracy` and its baselines.
        """
        outcomes = experiments.run_patching(call, self._encoded_tasks, _resolve_layers(call, layers))
        return call.finalize_table("patching", tables.average_by_cell(outcomes))

    def _build_prompts(self) -> None:
        self._settings["prepend_bos"] = self._builder.tokenizer.prepend_bos
        # Shared heads are selected on all tasks' extraction inputs, so those must not leak any task's test pairs.
        test_pairs = [(x, task.answers[x]) for task in self.tasks for x in self.splits[task.name].test]
        test_words = {word.casefold() for x, answers in test_pairs for word in (x, *answers)}
        self._encoded_tasks: list[EncodedTask] = [
            EncodedTask(
                index,
                task,
                self.splits[task.name],
                self._builder,
                self._method.max_query_count,
                is_substring_match=self._is_post_protocol,
                seed=self._seed,
                excluded_inputs=test_words if self._method.shared_heads else set(),
            )
            for index, task in enumerate(self.tasks)
        ]
        for encoded_task in self._encoded_tasks:
            max_prompt_length = max(prompts.few_shot_tests.max_length for prompts in encoded_task.prompts.values())
            self._runner.engine.check_length(max_prompt_length + encoded_task.matcher.max_new_tokens - 1)
        first_prompt = next(iter(self._encoded_tasks[0].prompts.values())).zero_shot_inputs.get_token_ids(0)
        self._settings["bos_rule"] = self._builder.tokenizer.describe_bos_rule(first_prompt[0])
        self._runner.progress.log_once(self._settings["bos_rule"])

    def _extract_vectors(self, call: Call) -> list[TaskVectors]:
        prompts = [task.extraction_prompts for task in self._encoded_tasks]
        return call.reuse_latest(self._method.extract_vectors, call, prompts)

    def _stack_vectors(self, call: Call) -> list[Float[Tensor, "_template layer d_model"]]:
        return [torch.stack([vector.values for vector in vectors.values()]) for vectors in self._extract_vectors(call)]

    def _evaluate_iid(self, call: Call, layers: Layers | None) -> pd.DataFrame:
        return tables.build_iid_frame(self._run_steering(call, layers, is_iid_only=True))

    def _run_steering(self, call: Call, layers: Layers | None, is_iid_only: bool) -> pd.DataFrame:
        layer_indices = _resolve_layers(call, layers)
        vectors = self._extract_vectors(call)
        return experiments.run_steering(call, self._encoded_tasks, vectors, layer_indices, self._alphas, is_iid_only)

    def _finalize_table(self, call: Call, name: str, frame: pd.DataFrame) -> pd.DataFrame:
        """Store and return `frame` with a `method` column, so that joined frames are not pooled across methods."""
        return call.finalize_table(name, frame.assign(method=self._method.name))

    @contextmanager
    def _open_call(self, arguments: Mapping[str, Any]) -> Iterator[Call]:
        """Open the call that `@experiment` runs a method in. Rebuild the prompts if `prepend_bos` has changed."""
        if self._builder.tokenizer.prepend_bos != self._settings["prepend_bos"]:
            self._build_prompts()
        prompts_by_task = [
            [prompts for template_prompts in task.prompts.values() for prompts in template_prompts.to_list()]
            for task in self._encoded_tasks
        ]
        with self._runner.open_call(self._settings, arguments, prompts_by_task, memory=self._memory_cache) as call:
            yield call


def _resolve_layers(call: Call, layers: Layers | None) -> list[int]:
    layer_count = call.adapter.n_layers
    return resolve_layers(range(1, layer_count, 2) if layers is None else layers, layer_count)
