"""Partition of a task's inputs into test, validation, demonstration and query sets."""

import random
from dataclasses import dataclass

from interact.fv.tasks.task import Task

DEMO_COUNT = 5
QUERY_COUNT = 15
DEFAULT_TEST_COUNT = 50
DEFAULT_VALIDATION_COUNT = 25
MIN_SUBSET_SIZES = {"test": 6, "validation": 3, "extraction": 11}
"""The limits to which a small task's subsets shrink. A ten-shot prompt needs 11 extraction inputs."""


@dataclass(frozen=True)
class Split:
    """Disjoint subsets of a task's inputs. `demos` and `queries` are keyed by template name."""

    test: list[str]
    validation: list[str]
    demos: dict[str, list[tuple[str, str]]]
    queries: dict[str, list[str]]
    resize_message: str | None = None
    """The message to log if the task is too small for the default sizes."""


def split_task(task: Task, n_test: int | None, n_validation: int | None, is_distinct: bool, seed: int) -> Split:
    """Split the inputs of `task`. A size of None means the default, or less if the task has few inputs.

    If `is_distinct`, each template gets separate extraction inputs. That does not change the test or validation inputs.
    """
    inputs = _list_independent_inputs(task, seed)
    requested_sizes = {"test": n_test, "validation": n_validation, "extraction": None}
    target_sizes = {
        "test": n_test or DEFAULT_TEST_COUNT,
        "validation": DEFAULT_VALIDATION_COUNT if n_validation is None else n_validation,
        "extraction": DEMO_COUNT + QUERY_COUNT,
    }
    is_fixed = is_distinct or None not in (n_test, n_validation)
    resizable_subsets = [] if is_fixed else [subset for subset, size in requested_sizes.items() if size is None]
    sizes = _shrink_sizes(target_sizes, resizable_subsets, len(inputs))
    n_test, n_validation, inputs_per_template = sizes.values()
    scored_count = n_test + n_validation
    extraction_count = inputs_per_template * len(task.templates) if is_distinct else inputs_per_template
    summary = f"{n_test} to test, {n_validation} to validate and {extraction_count} to extract from"
    if len(inputs) < scored_count + extraction_count:
        cause = f"The task {task.name} has {len(inputs)} distinct inputs, counting a pair and its reverse once"
        hint = "Add pairs, or lower n_test or n_validation"
        if is_distinct:
            hint += ", or extract from shared inputs"
        raise ValueError(f"{cause}, and needs {scored_count + extraction_count}: {summary}. {hint}.")
    demos = {}
    queries = {}
    start = scored_count
    for template in task.templates:
        extraction_inputs = inputs[start : start + inputs_per_template]
        demos[template] = [(x, task.answers[x][0]) for x in extraction_inputs[:DEMO_COUNT]]
        queries[template] = extraction_inputs[DEMO_COUNT:]
        if is_distinct:
            start += inputs_per_template
    resize_message = None
    if sizes != target_sizes:
        resize_message = f"The task {task.name} has only {len(inputs)} inputs, so it takes {summary}."
    return Split(inputs[:n_test], inputs[n_test:scored_count], demos, queries, resize_message)


def _shrink_sizes(target_sizes: dict[str, int], resizable_subsets: list[str], input_count: int) -> dict[str, int]:
    """Decrement the subset with the largest fraction of its target size, until all fit in `input_count`."""
    sizes = dict(target_sizes)
    while sum(sizes.values()) > input_count:
        candidates = [subset for subset in resizable_subsets if sizes[subset] > MIN_SUBSET_SIZES[subset]]
        if not candidates:
            break
        sizes[max(candidates, key=lambda subset: sizes[subset] / target_sizes[subset])] -= 1
    return sizes


def _list_independent_inputs(task: Task, seed: int) -> list[str]:
    """Shuffle the inputs, and drop any that repeats or reverses an earlier one: hot → cold leaks cold → hot."""
    inputs = list(task.answers)
    random.Random(seed).shuffle(inputs)
    independent_inputs = []
    answers_by_input: dict[str, set[str]] = {}
    for x in inputs:
        key = x.casefold()
        answers = {y.casefold() for y in task.answers[x]}
        is_reverse = any(key in answers_by_input.get(y, ()) for y in answers)
        if key not in answers_by_input and not is_reverse:
            independent_inputs.append(x)
            answers_by_input[key] = answers
    return independent_inputs
