"""The `Design` class: a prompt template, the values of its slots, and the correct answer of each combination."""

import datetime
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from interact import notation
from interact.design import validation
from interact.design.grid import selection
from interact.design.grid.columns import Columns
from interact.design.labels import relations
from interact.design.labels.answers import Answers, validate_alternatives
from interact.design.labels.functions import Formula, TemplateFormula, bind_formula, build_lookup_formula
from interact.design.labels.labelling import build_answers, build_labels, resolve_formula
from interact.design.labels.relations import Labels
from interact.design.readers import pairs
from interact.design.readers.design_file import read_arguments
from interact.design.readers.table import Table, TableRequest, read_table
from interact.design.templates.chat import validate_chat_date
from interact.design.templates.replicates import parse_replicates
from interact.design.templates.slots import ComputedSlots
from interact.design.templates.template import bind_names, list_slot_names, render_template
from interact.design.values import FrozenList, convert_value, raise_immutable_error
from interact.errors import UnsupportedError
from interact.progress import Progress
from interact.validation import ensure_list, validate_arguments, validate_bool, validate_path

type AnswerArgument = str | Callable[..., object] | Collection[object] | TemplateFormula
"""A name, arithmetic on the cycle, a function of the values, answers for every cell, or a design file's template."""
type Relation = str | Callable[..., object]
"""A factor or label by name, arithmetic on the cycle such as "B - A", or a function of a prompt's values."""
type Replicate = str | Mapping[str, object]
type TableSource = pd.DataFrame | str | os.PathLike[str]


class Design:
    """An immutable table with one prompt in each row, or cell.

    A "function of the values" takes any factor, slot or replicate value by name. A foil or a label may take `answer`.

    Args:
        template: The prompt. `{name}` is a slot, and may appear more than once.
        factors: Each factor's values. By default, every combination of them is a cell.
        slots: Slots that are not factors, each with a function of the values.
        answer: A function of the values, which returns one answer or a list of which any is correct. Or the name of a
            factor or a slot, or arithmetic on the cycle such as "C + B - A".
        foil: The wrong answer to compare with, in any form that `answer` takes.
        where: A function of the values that returns whether to run a cell.
        sample: The number of cells to draw, with each factor's values equally frequent. It requires `order`.
        order: The maximum number of factors in a term. The higher terms together are "rest".
        cyclic: Whether the values lie on a cycle, in the order given.
        replicates: Template variants. Each is a template that replaces `template`, or values for its other slots.
        space: Whether a space comes before every answer and foil. By default it is decided for each: a word gets one
            and closing punctuation does not, unless the model clearly expects the opposite.
        chat: True makes the prompt a user's turn in the model's chat template. A string does too, and is
            the template of the start of the assistant's turn.
        chat_date: The date that the chat template prints, if it prints one. By default "2024-07-26".
        seed: The random seed for `sample`.
        name: The design's name in stored results and figures. By default, `template`.

    >>> design = Design("{a} + {b} =", factors={"a": [1, 2], "b": [1, 2, 3]}, answer=lambda a, b: a + b)
    >>> design.prompts()[-1], design.shape
    ('2 + 3 =', (2, 3))
    """

    @validate_arguments
    def __init__(
        self,
        template: str,
        factors: Mapping[str, Iterable[object]] | Table,
        *,
        slots: Mapping[str, str | Callable[..., object] | TemplateFormula] | None = None,
        answer: AnswerArgument | None = None,
        foil: AnswerArgument | None = None,
        where: Callable[..., object] | None = None,
        sample: int | None = None,
        order: int | None = None,
        cyclic: bool = False,
        replicates: Replicate | Iterable[Replicate] | None = None,
        space: bool | None = None,
        chat: bool | str = False,
        chat_date: datetime.date | str | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        is_full_grid = sample is None and where is None
        table = factors if isinstance(factors, Table) else Table(validation.validate_factors(factors, is_full_grid))
        self.is_paired = table.is_paired
        """Whether `from_pairs` made the design, so that only its clean prompts are scored."""
        self.names = FrozenList(table.factors)
        self.order = validation.validate_order(order, self.names, is_sampled=sample is not None)
        self.cyclic = cyclic
        self.space = space
        self.chat = isinstance(chat, str) or validate_bool("chat", chat)
        self.chat_date = validate_chat_date(chat_date, self.chat)
        self.seed = seed
        self.name = name or template
        templates, self.replicates = parse_replicates(replicates, template, [*self.names, *table.columns])
        computed_slots = ComputedSlots({} if slots is None else slots, self.names, table.columns, self.replicates)
        known_names = {*self.names, *table.columns, *computed_slots.replicate_names, *computed_slots.formulas}
        self.answer = bind_formula(answer, known_names)
        self.foil = bind_formula(foil, known_names)
        self.template = bind_names(template, known_names)
        self.templates = FrozenList(bind_names(variant, known_names) for variant in templates)
        self.reply_template = bind_names(chat, known_names) if isinstance(chat, str) else ""
        """The template of the start of the assistant's turn."""

        self.cells, table_values = selection.select_cells(
            table, computed_slots, where, sample, self.order, seed or 0, cyclic
        )
        self.factors = self.cells.factors
        self.shape = self.cells.shape
        self.size = self.cells.size
        self.coefficient_count = selection.count_coefficients(self.cells, self.order)
        if cyclic:
            relations.validate_cycle(self.cells)
        self.columns = Columns(self.cells, self.replicates, table_values)
        self._fill_slots(computed_slots, table.columns)

        # The table's column "answer" can be the foil, and storing the answers replaces that column.
        is_foil_column = isinstance(self.foil, str) and self.foil == "answer" and "answer" in table.columns
        column_foils = build_answers(self.foil, "The foil", self.columns, cyclic) if is_foil_column else None
        self.answers = self._store_answers("answer", build_answers(self.answer, "The answer", self.columns, cyclic))
        self.foils = self._store_answers(
            "foil", column_foils or build_answers(self.foil, "The foil", self.columns, cyclic)
        )
        validate_alternatives(self.answers, self.foils, self.cells, cyclic, space)
        if self.is_paired:
            pairs.validate_pairs(self.cells, self.answers, self.foils)
        self._is_frozen = True

    @classmethod
    @validate_arguments
    def from_table(
        cls,
        template: str,
        table: TableSource,
        factors: str | Iterable[str] | Mapping[str, Iterable[object]],
        *,
        answer: AnswerArgument | None = None,
        foil: AnswerArgument | None = None,
        **options: Any,
    ) -> "Design":
        """Create a design with one cell for each row of `table`.

        Every column can fill the slot of its name, and be an argument of a function of the values.

        Args:
            template: The prompt, as for `Design`.
            table: A frame, or the path of a CSV, TSV, JSON, JSON Lines or Parquet file.
            factors: The columns that are factors. As a mapping, it also gives the order of each one's values. A cycle
                of text needs that, or columns that are ordered Categoricals.
            answer, foil: A column, or as for `Design`. By default, the columns of those names if there are any.
            options: As for `Design`.

        Returns:
            The design. A row with an empty answer is a missing cell.
        """
        request = _build_request(template, answer, foil, options)
        parsed_table = read_table(table, factors, request)
        design = cls(template, parsed_table, **request.resolve_scores(parsed_table), **options)
        dropped_count = parsed_table.dropped_row_count
        if dropped_count or not design.cells.is_grid:
            suffix = f" Rows without an answer: {dropped_count:,}." if dropped_count else ""
            grid_size = math.prod(design.cells.sizes)
            Progress(is_enabled=True).log_once(
                f"The design has {design.size:,} of its grid's {grid_size:,} cells.{suffix}"
            )
        return design

    @classmethod
    @validate_arguments
    def from_pairs(
        cls,
        table: TableSource,
        *,
        clean: str = "clean",
        corrupted: str = "corrupted",
        answer: AnswerArgument | None = None,
        foil: AnswerArgument | None = None,
        **options: Any,
    ) -> "Design":
        """Create a design from a table with one clean and one corrupted prompt in each row.

        Args:
            table: A frame or a file, as for `from_table`. Its other columns are labels and function arguments.
            clean, corrupted: The columns of the prompts.
            answer, foil: The clean prompt's: a column, or as for `Design`. By default, the columns of those names.
            options: As for `Design`, except `cyclic`, `sample` and `order`.

        Returns:
            A design with the factors `pair` (the row's index, or the column "pair") and `version`.
        """
        pairs.validate_options(options)
        request = _build_request("", answer, foil, options)
        template, parsed_table = pairs.read_pairs(table, clean, corrupted, request)
        options["name"] = options.get("name") or pairs.get_default_name(table)
        design = cls(template, parsed_table, **request.resolve_scores(parsed_table), **options)
        if parsed_table.dropped_row_count:
            Progress(is_enabled=True).log_once(
                f"Rows without an answer are left out: {parsed_table.dropped_row_count:,}."
            )
        return design

    @classmethod
    @validate_arguments
    def from_file(cls, file: str | os.PathLike[str]) -> "Design":
        """Read a design from a TOML file, without running any code.

        Args:
            file: The file's path. Its keys are the arguments of `Design`, `from_table` or `from_pairs`.

        Returns:
            The design, which by default is named after the file.
        """
        location = validate_path("file", file)
        try:
            arguments = read_arguments(location)
            if "pairs" in arguments:
                return cls.from_pairs(arguments.pop("pairs"), **arguments)
            return cls.from_table(**arguments) if "table" in arguments else cls(**arguments)
        except ValueError as error:
            raise ValueError(f"{location}: {error}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_is_frozen"):
            raise_immutable_error()
        super().__setattr__(name, value)

    __delattr__ = raise_immutable_error

    def __repr__(self) -> str:
        factors = " × ".join(f"{name} ({len(values)})" for name, values in self.factors.items())
        fields = [repr(self.template), factors, f"{self.size:,} prompts", *["cyclic"] * self.cyclic]
        if len(self.replicates) > 1:
            fields.append(f"{len(self.replicates)} replicates")
        fields += [
            f"{role}: {_describe_answer(argument)}"
            for role in ("answer", "foil")
            if (argument := getattr(self, role)) is not None
        ]
        return f"Design({', '.join(fields)})"

    def build_metadata(self) -> dict[str, Any]:
        """Describe the design for the metadata of stored results.

        Returns:
            A JSON-serializable mapping of its settings.
        """
        return {
            "name": self.name,
            "template": self.template,
            "factors": dict(self.factors),
            "cells": self.size,
            "order": self.order,
            "cyclic": self.cyclic,
            "paired": self.is_paired,
            "chat": self.reply_template or self.chat,
            "answer": _describe_answer(self.answer),
            "foil": _describe_answer(self.foil),
            "replicates": [
                {slot: str(value) for slot, value in slot_values.items()} for slot_values in self.replicates
            ],
            "templates": list(dict.fromkeys(self.templates)),
            "seed": self.seed,
        }

    def prompts(self, replicate: int = 0) -> list[str]:
        """Render the prompt of each cell.

        Args:
            replicate: The index of the replicate.

        Returns:
            One text for each cell. With `chat`, it is the user's turn.
        """
        return [render_template(self.templates[replicate], values) for values in self.iterate_slot_values(replicate)]

    def list_slots(self, replicate: int) -> list[str]:
        """List the slots of the prompt template and of the assistant's reply.

        Args:
            replicate: The index of the replicate.

        Returns:
            The distinct slot names, in order of appearance.
        """
        return list(dict.fromkeys([*list_slot_names(self.templates[replicate]), *list_slot_names(self.reply_template)]))

    def iterate_slot_values(self, replicate: int) -> Iterator[dict[str, Any]]:
        """Iterate over the slot values of the cells.

        Args:
            replicate: The index of the replicate.

        Returns:
            An iterator with a mapping from slot name to value for each cell.
        """
        names = self.list_slots(replicate)
        rows = zip(*(self.columns.get_column(name, replicate) for name in names), strict=True)
        return (dict(zip(names, row, strict=True)) for row in rows)

    def collect_values(self, replicate: int) -> dict[str, Sequence[Any]]:
        """Collect every named value of each cell, including its answer and its foil.

        Args:
            replicate: The index of the replicate.

        Returns:
            A mapping from name to a list with one value for each cell. A set of answers is a tuple.
        """
        names = [name for name in (*self.names, *self.columns.names) if self.columns.has_column(name, replicate)]
        return {name: list(self.columns.get_column(name, replicate)) for name in names}

    def get_keep_mask(self, coincident: bool | None = None) -> Bool[np.ndarray, "*cells"]:
        """Select the cells that are scored and measured.

        Args:
            coincident: Whether to keep the cells that repeat a value. By default, only a cyclic design drops them.

        Returns:
            A mask with the design's shape, which is True for the kept cells.
        """
        if coincident is None:
            coincident = not self.cyclic
        is_kept = ~self.cells.find_coincident() | coincident
        if not is_kept.any():
            raise UnsupportedError(
                "Every prompt of this design repeats a value. Pass coincident=True to keep such prompts."
            )
        return is_kept

    @validate_arguments
    def compute_labels(self, relation: Relation) -> Labels:
        """Label every cell by a relation that is the same in all replicates.

        Args:
            relation: The name of a factor, slot or column, arithmetic on the cycle, or a function of the values.

        Returns:
            The class of each cell.
        """
        labels, *other_labels = self.compute_replicate_labels(relation)
        if not all(
            np.array_equal(labels.codes, other.codes) and labels.classes == other.classes for other in other_labels
        ):
            raise UnsupportedError(
                f"The labels of {labels.name} differ between replicates, so they have no one term or geometry. "
                "They can split scores, with by=."
            )
        return labels

    @validate_arguments
    def compute_replicate_labels(self, relation: Relation) -> list[Labels]:
        """Label every cell by a relation that may depend on the replicate.

        Args:
            relation: As for `compute_labels`.

        Returns:
            One `Labels` for each replicate, or a single one if `relation` takes no value that depends on it.
        """
        return build_labels(relation, self.columns, self.cyclic)

    def compute_offset_labels(self) -> Labels:
        """Label every cell by the distance along the cycle from the first factor to the second.

        Returns:
            Labels whose classes are the offsets.
        """
        if len(self.names) < 2:
            raise UnsupportedError("An offset lies between two factors, and the design has one.")
        coefficients = notation.get_default_coefficients((0, 1), len(self.names))
        assert coefficients is not None
        return relations.label_by_arithmetic(coefficients, self.cells)

    def get_default_relation(self, term: tuple[int, ...]) -> Labels | None:
        """Return the relation that `term` is measured against by default.

        On a cycle, the term of the answer's factors has the answer's arithmetic, and any other pair or triple has the
        paper's. Off a cycle, the highest term has the answer.

        Args:
            term: The axes of the term's factors.

        Returns:
            The relation's labels, or None if the term has no default.
        """
        answers = self.answers
        if not self.cyclic:
            has_shared_answers = answers is not None and 1 < len(answers.classes) < self.size
            return answers if has_shared_answers and len(term) == len(self.names) else None
        coefficients = answers.coefficients if answers else None
        if coefficients is None or len(term) == 1 or tuple(np.flatnonzero(coefficients)) != term:
            coefficients = notation.get_default_coefficients(term, len(self.names))
        return relations.label_by_arithmetic(coefficients, self.cells) if coefficients else None

    def _fill_slots(self, computed_slots: ComputedSlots, table_columns: list[str]) -> None:
        """Compute and store the columns of all slots, and validate the template of each replicate."""
        slots_by_replicate = [self.list_slots(replicate) for replicate in range(len(self.replicates))]
        # Only rendered columns are validated: a table's other columns may hold any type.
        for name in set(table_columns).intersection(itertools.chain(*slots_by_replicate)):
            self.columns.compute_slot(name, build_lookup_formula(name), convert_value)
        for name, formula in computed_slots.formulas.items():
            self.columns.compute_slot(name, formula, convert_value)
        formulas = [
            resolve_formula(self.answer, self.columns),
            resolve_formula(self.foil, self.columns, extra_names=["answer"]),
        ]
        answer_inputs = [name for formula in formulas if formula for name in formula.names]
        for index, values in enumerate(self.replicates):
            for template in (self.templates[index], self.reply_template):
                validation.validate_braces(template, [*self.names, *self.columns.names])
            validation.validate_replicate(
                index, slots_by_replicate[index], values, self.names, table_columns, computed_slots, answer_inputs
            )

    def _store_answers(self, role: str, answers: Answers | None) -> Answers | None:
        """Return `answers`, and store them as the column `role` unless a factor or a slot has that name.

        `role` is "answer" or "foil". Functions that are evaluated later can take the column as a parameter.
        """
        slot_names = (slot for replicate in range(len(self.replicates)) for slot in self.list_slots(replicate))
        if answers and role not in (*self.names, *slot_names):
            self.columns.store_column(role, answers.expand_to_cells())
        return answers


def _build_request(template: str, answer: Any, foil: Any, options: dict[str, Any]) -> TableRequest:
    """Collect how the arguments use a table. Replace an iterator of replicates in `options` with a list."""
    if isinstance(options.get("replicates"), Iterator):
        options["replicates"] = ensure_list(options["replicates"], "replicates")
    templates, _ = parse_replicates(options.get("replicates"), template, reserved_names=())
    slot_definitions = options["slots"].values() if isinstance(options.get("slots"), Mapping) else ()
    sources = [*templates, options.get("chat"), *slot_definitions]
    formulas = [TemplateFormula(source) for source in sources if isinstance(source, str)]
    formulas += [source for source in (*sources, answer, foil) if isinstance(source, TemplateFormula)]
    rendered_names = [name for formula in formulas for name in formula.candidate_names]
    cyclic = validate_bool("cyclic", options.get("cyclic", False))
    return TableRequest(answer, foil, list(dict.fromkeys(rendered_names)), options.get("where") is not None, cyclic)


def _describe_answer(argument: Any) -> str | None:
    if callable(argument) or isinstance(argument, Formula):
        return "a function"
    return argument if argument is None else str(argument)
