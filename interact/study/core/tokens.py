"""The tokenization of a design for one model."""

import reprlib
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from interact.design.design import Design
from interact.design.labels.answers import Answers
from interact.design.readers.pairs import PAIR
from interact.design.values import Value, build_column
from interact.engine import AnswerTrie, Position, Prompts
from interact.runtime.calls import Runner
from interact.storage.digests import compute_digest
from interact.tokenization.encoding import EncodedReplicate, encode_replicate, list_answer_texts
from interact.tokenization.positions import (
    ALL_POSITIONS,
    LAST_POSITION_NAME,
    NamedPosition,
    Positions,
    SlotPosition,
    find_first_differences,
    get_last_position,
    normalize_position_name,
)
from interact.tokenization.spacing import find_unspaced_answers
from interact.tokenization.spans import Appearance, locate_slots, render_prompt
from interact.tokenization.tokenizer import ModelTokenizer
from interact.validation import validate_each


class DesignTokens:
    """The encoded prompts, answers and named positions of each replicate."""

    def __init__(
        self, runner: Runner, design: Design, tokenizer: ModelTokenizer, mixed_widths: bool, whole_answers: bool
    ) -> None:
        self._runner = runner
        self._design = design
        self.tokenizer = tokenizer
        self._mixed_widths = mixed_widths
        self._whole_answers = whole_answers
        self._cells_digest = compute_digest(design.cells.get_levels(), design.order)
        self._is_spacing_detected = design.space is None and design.answers is not None
        self._spacing_model_state: object = None
        self._encoded: list[EncodedReplicate] = []
        self._positions: dict[int, Positions] = {}
        self._unspaced: list[frozenset[str]] = []
        """For each replicate, the answers and foils that get no leading space."""
        self._space_settings: list[bool | list[str]] = []
        self._prepend_bos: bool | None = None
        self._bos_rule = ""
        self.refresh()

    def refresh(self) -> None:
        """Re-encode if the model's BOS rule, or the leading spaces that it expects, have changed."""
        design = self._design
        replicates = range(len(design.replicates))
        if self.tokenizer.prepend_bos != self._prepend_bos:
            (first_prompt,) = self.tokenizer.encode([self._get_first_text(0)])
            self._bos_rule = self.tokenizer.describe_bos_rule(first_prompt[0] if first_prompt else None)
            self._runner.progress.log_once(self._bos_rule)
            self._prepend_bos = self.tokenizer.prepend_bos
            self._spacing_model_state = None
            self._unspaced = []
        if self._is_spacing_detected:
            engine = self._runner.engine
            with engine.open_session():
                if engine.fingerprint is not self._spacing_model_state:
                    self._encode_replicates(
                        [find_unspaced_answers(engine, design, replicate, self.tokenizer) for replicate in replicates]
                    )
                    self._spacing_model_state = engine.fingerprint
        elif not self._unspaced:
            self._encode_replicates(
                [frozenset(() if design.space else list_answer_texts(design, replicate)) for replicate in replicates]
            )

    def get_settings(self) -> dict[str, Any]:
        """Return the record of the design and its tokenization that is stored with each result."""
        return {
            "design": self._design.build_metadata() | {"space": self._space_settings},
            "prepend_bos": self.tokenizer.prepend_bos,
            "bos_rule": self._bos_rule,
            "whole_answers": self._whole_answers,
        } | ({"chat_date": self.tokenizer.chat_date.isoformat()} if self._design.chat else {})

    def get_prompts(self, replicate: int) -> Prompts:
        return self._encoded[replicate].prompts

    def get_answer_trie(self, replicate: int) -> AnswerTrie:
        answers = self._encoded[replicate].answers
        assert answers is not None
        return answers

    def get_digest(self, replicate: int) -> str:
        """Return a digest of the replicate's cells, their tokens and the answers' tokens."""
        encoded = self._encoded[replicate]
        return compute_digest(self._cells_digest, encoded.prompts.digest, encoded.answers and encoded.answers.digest)

    def resolve_positions(self, replicate: int, at: Any, argument_name: str = "at") -> list[NamedPosition]:
        """Return the positions that `at` names, or the last if it is None. Errors refer to `argument_name`."""
        requested = [LAST_POSITION_NAME] if at is None else validate_each(argument_name, at, normalize_position_name)
        if ALL_POSITIONS in requested and (message := self._describe_omitted_tokens(replicate)):
            self._runner.progress.log_once(message, always=True)
        names = [
            name
            for item in requested
            for name in (self._list_position_names(replicate) if item == ALL_POSITIONS else [item])
        ]
        return [self.get_position(replicate, name) for name in dict.fromkeys(names)]

    def get_position(self, replicate: int, name: str) -> NamedPosition:
        if name == LAST_POSITION_NAME:
            return get_last_position(self._design)
        positions = self._get_positions(replicate)
        if message := positions.describe_fusion(name):
            self._runner.progress.log_once(message, always=True)
        return positions[name]

    def get_unnamed_positions(self, replicate: int) -> dict[str, list[Position]]:
        """Return the positions that "all" omits, grouped by the name of the next position that it includes."""
        return self._get_positions(replicate).find_unnamed_positions(self._list_position_names(replicate))

    def get_position_columns(self, replicate: int, tokens: list[NamedPosition]) -> dict[str, Any]:
        """Return the result columns for `tokens`. A single position also gets its index and text in prompt 0."""
        if len(tokens) > 1:
            return {"at": ", ".join(token.name for token in tokens)}
        prompt = self.get_prompts(replicate).get_token_ids(0)
        index = len(prompt) + int(tokens[0].position.get_offsets(np.zeros(1, dtype=int))[0])
        return {"at": tokens[0].name, "token_index": index, "token_text": self.tokenizer.decode_token(prompt[index])}

    def decode_tokens(self, token_ids: Int[np.ndarray, " row"]) -> np.ndarray:
        distinct, inverse = np.unique(token_ids, return_inverse=True)
        return np.array(list(map(self.tokenizer.decode_token, distinct.tolist())), dtype=object)[inverse]

    def build_prompt_frame(self, replicate: int) -> pd.DataFrame:
        design = self._design
        token_ids = list(map(self.get_prompts(replicate).get_token_ids, range(design.size)))
        texts = [
            render_prompt(design, replicate, slots, self.tokenizer) for slots in design.iterate_slot_values(replicate)
        ]
        columns: dict[str, object] = {"prompt": texts, "token_ids": token_ids}
        columns["tokens"] = [list(map(self.tokenizer.decode_token, row)) for row in token_ids]
        if self.tokenizer.has_spans:
            columns["position_names"] = self._build_position_names(replicate)
        if design.answers is not None:
            scored_texts = self._decode_scored_texts(replicate)
            columns["answer"] = _format_answers(design.answers, replicate)
            columns["answer_token"] = scored_texts[design.answers.codes.ravel()].tolist()
            if design.foils is not None:
                columns["foil"] = _format_answers(design.foils, replicate)
                columns["foil_token"] = scored_texts[len(design.answers.classes) + design.foils.codes.ravel()].tolist()
        columns["prepend_bos"] = self.tokenizer.prepend_bos
        excluded = (*design.names, *design.replicates[replicate], *columns)
        slots = {
            slot: design.columns.get_column(slot, replicate)
            for slot in design.list_slots(replicate)
            if slot not in excluded
        }
        return pd.DataFrame(merge_columns(design.cells.build_columns(np.arange(design.size)), {**slots, **columns}))

    def _get_first_text(self, replicate: int) -> str:
        return render_prompt(self._design, replicate, self._design.columns.get_row(0, replicate), self.tokenizer)

    def _describe_omitted_tokens(self, replicate: int) -> str | None:
        """Return a message if "all" omits tokens that depend on the factors."""
        if not self._design.is_paired:
            widths = self._get_positions(replicate).get_slot_widths()
            slots = " and ".join(str(SlotPosition(*appearance)) for appearance in widths if len(widths[appearance]) > 1)
            return f'"all" has only the last token of {slots}, whose values differ in width.' if slots else None
        prompts = self.get_prompts(replicate)
        token_count = len(self._list_position_names(replicate))
        first_indices = prompts.lengths.reshape(-1, 2).max(1) - token_count
        if pair_count := (find_first_differences(prompts) < first_indices).sum():
            return (
                f'"all" has the last {token_count} tokens, which every prompt has. In {pair_count:,} of the '
                f"{len(first_indices):,} pairs, the clean and the corrupted prompt differ before those."
            )
        return None

    def _get_positions(self, replicate: int) -> Positions:
        if replicate not in self._positions:
            prompts = self.get_prompts(replicate)
            slots = locate_slots(self._design, replicate, self.tokenizer, prompts.lengths)
            self._positions[replicate] = Positions(self._design, replicate, prompts, slots)
        return self._positions[replicate]

    def _list_position_names(self, replicate: int) -> list[str]:
        """Return the position names that "all" expands to.

        A slot's width also counts as variable if it differs between replicates, so that a name means the same in each.
        """
        widths: dict[Appearance, set[int]] = defaultdict(set)
        for index in range(len(self._design.replicates)):
            for slot, slot_widths in self._get_positions(index).get_slot_widths().items():
                widths[slot] |= slot_widths
        return self._get_positions(replicate).list_names([slot for slot in widths if len(widths[slot]) > 1])

    def _build_position_names(self, replicate: int) -> list[list[str]]:
        """Return the position name of each token of each prompt, or "" for a token that "all" omits."""
        prompts = self.get_prompts(replicate)
        names = np.full((len(prompts), prompts.max_length), "", dtype=object)
        for name in self._list_position_names(replicate):
            names[np.arange(len(prompts)), self._get_positions(replicate).get_token_indices(name)] = name
        return [row[:length] for row, length in zip(names.tolist(), prompts.lengths, strict=True)]

    def _decode_scored_texts(self, replicate: int) -> np.ndarray:
        """Return the scored text of each answer set, with its answers joined by " | "."""
        answers = self.get_answer_trie(replicate)
        texts = list(map(self.tokenizer.decode, answers.scored_tokens))
        sets = (members[:size] for members, size in zip(answers.set_members.tolist(), answers.set_sizes, strict=True))
        return np.array([" | ".join(texts[member] for member in members) for members in sets], dtype=object)

    def _encode_replicates(self, unspaced: list[frozenset[str]]) -> None:
        if unspaced == self._unspaced:
            return
        design = self._design
        self._encoded = [
            encode_replicate(design, replicate, self.tokenizer, texts, self._mixed_widths, self._whole_answers)
            for replicate, texts in enumerate(unspaced)
        ]
        self._positions = {}
        self._runner.engine.check_length(max(encoded.prompts.max_length for encoded in self._encoded))
        self._unspaced = unspaced
        self._space_settings = [
            sorted(texts) if 0 < len(texts) < len(list_answer_texts(design, replicate)) else not texts
            for replicate, texts in enumerate(unspaced)
        ]
        for replicate in range(len(unspaced)):
            for message in filter(None, [self._describe_spacing(replicate), self._describe_unequal_pairs(replicate)]):
                self._runner.progress.log_once(message, always=True)

    def _describe_spacing(self, replicate: int) -> str | None:
        """Return a message if the study chose to omit any space."""
        setting = self._space_settings[replicate]
        if not self._is_spacing_detected or setting is True:
            return None
        text = self._get_first_text(replicate)
        ending = text[text.rstrip().rfind(" ") + 1 :][-20:]
        if setting is False:
            return f"The answers are scored straight after {ending!r}, as with space=False."
        return f"Of the answers and foils, {reprlib.repr(setting)} are scored without a leading space."

    def _describe_unequal_pairs(self, replicate: int) -> str | None:
        """Return a message if a clean prompt and its corrupted one differ in length."""
        if not self._design.is_paired:
            return None
        is_unequal = np.ptp(self.get_prompts(replicate).lengths.reshape(-1, 2), axis=1) > 0
        if not is_unequal.any():
            return None
        return (
            f"In {is_unequal.sum():,} of the {len(is_unequal):,} pairs, the clean and the corrupted prompt differ in "
            f"token count, first in {self._design.factors[PAIR][is_unequal.argmax()]!r:.80}. They are aligned at "
            "their ends, so a position before a difference in width is not the same word in both."
        )


def _format_answers(answers: Answers, replicate: int) -> list[Value]:
    return build_column(answers.format_classes(replicate))[answers.codes.ravel()].tolist()


def merge_columns(*tables: dict[str, Any]) -> dict[str, Any]:
    """Merge the columns of `tables`. Reject a duplicate name, which would shadow a factor or a metric."""
    merged: dict[str, object] = {}
    for table in tables:
        if duplicates := merged.keys() & table.keys():
            raise ValueError(
                f"This result has a column called {duplicates.pop()!r}. Give that factor or metric another name."
            )
        merged |= table
    return merged
