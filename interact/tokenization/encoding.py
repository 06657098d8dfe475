"""Encoding of a design's prompts and answers as the tokens that run and the tokens that are scored."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from interact.design.design import Design
from interact.engine import AnswerTrie, Prompts
from interact.tokenization.answer_tokens import AnswerTokens, build_answer_trie
from interact.tokenization.spans import render_prompt
from interact.tokenization.tokenizer import Tokenizer, split_into_chunks
from interact.tokenization.widths import validate_widths


@dataclass(frozen=True)
class EncodedReplicate:
    """The tokenized prompts and answers of one replicate."""

    prompts: Prompts
    answers: AnswerTrie | None
    """Has one answer set for each class of the design's answers, followed by one for each class of its foils."""


def list_answer_texts(design: Design, replicate: int) -> list[str]:
    """Return the distinct texts of the answers and foils."""
    all_labels = filter(None, (design.answers, design.foils))
    return list(
        dict.fromkeys(
            str(answer) for labels in all_labels for answers in labels.get_sets(replicate) for answer in answers
        )
    )


def encode_replicate(
    design: Design,
    replicate: int,
    tokenizer: Tokenizer,
    unspaced: Collection[str] = (),
    mixed_widths: bool = False,
    whole_answers: bool = True,
) -> EncodedReplicate:
    """Tokenize and validate `replicate`. `unspaced` holds the texts of the answers and foils that get no space."""
    first_text = render_prompt(design, replicate, design.columns.get_row(0, replicate), tokenizer)
    answer_sets = [
        answers for labels in (design.answers, design.foils) if labels for answers in labels.get_sets(replicate)
    ]
    index_by_text = {text: index for index, text in enumerate(list_answer_texts(design, replicate))}
    answer_tokens = (
        AnswerTokens(list(index_by_text), first_text, tokenizer, unspaced, whole_answers) if answer_sets else None
    )
    lengths: list[int] = []
    hashes: list[int] = []

    def iterate_prompt_tokens() -> Iterator[list[int]]:
        """Yield each prompt's tokens, encoded in chunks since lists take ten times the memory of arrays."""
        all_texts = (
            render_prompt(design, replicate, values, tokenizer) for values in design.iterate_slot_values(replicate)
        )
        for texts in split_into_chunks(all_texts):
            start = len(lengths)
            prompts = list(tokenizer.encode(texts))
            lengths.extend(map(len, prompts))
            hashes.extend(hash(tuple(prompt)) for prompt in prompts)
            if answer_tokens and design.answers:
                answer_codes = [
                    index_by_text[str(answer_sets[code][0])] for code in design.answers.codes.flat[start : len(lengths)]
                ]
                yield from answer_tokens.extend_prompts(texts, prompts, answer_codes)
            else:
                yield from prompts

    prompts = Prompts(iterate_prompt_tokens())
    _validate_distinct_prompts(design, replicate, np.array(hashes))
    if not mixed_widths and not design.is_paired:
        validate_widths(design, replicate, tokenizer, np.array(lengths))
    if answer_tokens is None:
        return EncodedReplicate(prompts, None)
    token_sets = (
        [answer_tokens.scored_tokens[index_by_text[str(answer)]] for answer in answers] for answers in answer_sets
    )
    return EncodedReplicate(prompts, build_answer_trie(token_sets, whole_answers))


def _validate_distinct_prompts(design: Design, replicate: int, hashes: Int[np.ndarray, " cell"]) -> None:
    """Reject two cells that differ in only one factor's value and have the same tokens.

    A factor that is not a slot may leave some prompts unchanged, as number does with "sheep", but not all.
    """
    axes = range(len(design.names))
    for axis, factor in enumerate(design.names):
        group_indices = design.cells.compute_group_indices(set(axes) - {axis}).ravel()
        order = np.lexsort((hashes, group_indices))
        are_partners = np.diff(group_indices[order]) == 0
        are_identical = (np.diff(hashes[order]) == 0) & are_partners
        if are_identical.any() and (
            factor in design.list_slots(replicate) or np.array_equal(are_identical, are_partners)
        ):
            value, other_value = (design.cells[cell][factor] for cell in order[are_identical.argmax() :][:2].tolist())
            raise ValueError(
                f"The values {value!r:.80} and {other_value!r:.80} of {factor} give the same tokens, so this model "
                "cannot tell them apart. Drop one."
            )
