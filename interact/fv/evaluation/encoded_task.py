"""One task of a study, tokenized for its model."""

from collections import Counter

import numpy as np
from jaxtyping import Bool

from interact.fv.evaluation.scoring import AnswerMatcher
from interact.fv.extraction.heads import HeadPrompts
from interact.fv.extraction.methods import ExtractionPrompts
from interact.fv.tasks.prompts import PromptBuilder, TemplatePrompts
from interact.fv.tasks.splits import Split
from interact.fv.tasks.task import Task


class EncodedTask:
    """A task's prompts in each template, and the answers of its scored inputs: the test, then the validation inputs."""

    def __init__(
        self,
        index: int,
        task: Task,
        split: Split,
        builder: PromptBuilder,
        max_query_count: int | None,
        is_substring_match: bool,
        seed: int,
        excluded_inputs: set[str],
    ) -> None:
        """Tokenize the task's prompts. `excluded_inputs`, which are casefolded, are omitted from the head prompts."""
        self.index = index
        self.name = task.name
        self.builder = builder
        self.seed = seed
        answers = [task.answers[x] for x in [*split.test, *split.validation]]
        self.matcher = AnswerMatcher(builder.tokenizer, answers, task.case_sensitive, is_substring_match)
        self.test_indices = np.arange(len(split.test))
        self.has_validation = bool(split.validation)
        self.selection_indices = np.arange(len(split.test) if split.validation else 0, len(answers))
        """The inputs on which α is selected: the validation inputs, or else the test inputs."""
        self.is_majority_correct = _score_majority_answer(task, split.test)
        self.prompts = {
            name: TemplatePrompts.from_split(builder, split, name, template, max_query_count)
            for name, template in task.templates.items()
        }
        extraction_inputs = {name: [*dict(split.demos[name]), *split.queries[name]] for name in task.templates}
        pools = {
            name: {x: task.answers[x] for x in inputs if x.casefold() not in excluded_inputs}
            for name, inputs in extraction_inputs.items()
        }
        self.extraction_prompts = ExtractionPrompts(
            HeadPrompts(task.name, builder, task.templates, pools, seed),
            {name: prompts.few_shot_queries for name, prompts in self.prompts.items()},
            {name: prompts.zero_shot_queries for name, prompts in self.prompts.items()},
        )


def _score_majority_answer(task: Task, test_inputs: list[str]) -> Bool[np.ndarray, " input"]:
    """Return whether the most frequent answer of the task's other inputs is correct for each of `test_inputs`."""
    normalise = str if task.case_sensitive else str.casefold
    held_out = set(test_inputs)
    counts = Counter(normalise(y) for x, answers in task.answers.items() if x not in held_out for y in answers)
    ((majority, _),) = counts.most_common(1)
    return np.array([majority in map(normalise, task.answers[x]) for x in test_inputs])
