"""Formatting and tokenization of a task's prompts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from interact.design.templates.chat import validate_chat_date
from interact.design.templates.template import render_template
from interact.engine import Prompts
from interact.fv.tasks.splits import Split
from interact.fv.tasks.task import validate_template
from interact.models.adapters.base import Model
from interact.tokenization.tokenizer import ModelTokenizer


class PromptBuilder:
    """Formatter and tokenizer of prompts for one model, with optional demonstrations and chat template."""

    def __init__(self, model: Model, is_chat: bool, prepend_bos: bool | None, chat_date: Any) -> None:
        self._is_chat = is_chat
        self.tokenizer = ModelTokenizer(model, prepend_bos, is_chat, validate_chat_date(chat_date, is_chat))

    def build_prompts(self, template: str, inputs: Iterable[str], demos: Iterable[Sequence[str]] = ()) -> Prompts:
        return self.encode_texts(self.format_texts(template, inputs, demos))

    def format_texts(self, template: str, inputs: Iterable[str], demos: Iterable[Sequence[str]] = ()) -> list[str]:
        """Fill `template` with each of `inputs`, after one line for each of `demos`."""
        validate_template(template)
        prefix = "".join(f"{render_template(template, {'x': x})} {y.removeprefix(' ')}\n" for x, y in demos)
        return [prefix + render_template(template, {"x": x}) for x in inputs]

    def encode_texts(self, texts: list[str]) -> Prompts:
        return Prompts(self.tokenizer.encode(map(self.tokenizer.render_chat, texts) if self._is_chat else texts))

    def encode_answers(self, answers: Sequence[str]) -> list[tuple[int, ...]]:
        """Return the unique token sequences of `answers` after a space, or at the start of the assistant's turn."""
        space = "" if self._is_chat else " "
        encoded = self.tokenizer.encode_continuations([space + answer.removeprefix(" ") for answer in answers])
        return list(dict.fromkeys(map(tuple, encoded)))


@dataclass(frozen=True)
class TemplatePrompts:
    """A task's prompts in one template."""

    few_shot_queries: Prompts
    zero_shot_queries: Prompts
    few_shot_tests: Prompts
    zero_shot_inputs: Prompts
    """The test inputs, followed by the validation inputs."""

    @classmethod
    def from_split(
        cls, builder: PromptBuilder, split: Split, name: str, template: str, max_query_count: int | None
    ) -> "TemplatePrompts":
        queries = split.queries[name][:max_query_count]
        return cls(
            few_shot_queries=builder.build_prompts(template, queries, split.demos[name]),
            zero_shot_queries=builder.build_prompts(template, queries),
            few_shot_tests=builder.build_prompts(template, split.test, split.demos[name]),
            zero_shot_inputs=builder.build_prompts(template, [*split.test, *split.validation]),
        )

    def to_list(self) -> list[Prompts]:
        return [self.few_shot_queries, self.zero_shot_queries, self.few_shot_tests, self.zero_shot_inputs]
