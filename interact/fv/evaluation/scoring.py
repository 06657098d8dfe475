"""Incremental matching of a continuation against the correct answers, so that decoding can stop early."""

import functools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from interact.engine import GeneratedTokens, GreedyDecoding, Prompts
from interact.runtime.spec import Spec
from interact.storage.digests import compute_digest
from interact.storage.store import Columns
from interact.tokenization.tokenizer import ModelTokenizer

MIN_DECODING_STEPS = 5


class AnswerMatcher:
    """Decides whether generated tokens answer an input. `answers` has the correct answers of each input."""

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        answers: Sequence[Sequence[str]],
        is_case_sensitive: bool,
        is_substring_match: bool,
    ) -> None:
        self.answers = answers
        self._tokenizer = tokenizer
        self._is_case_sensitive = is_case_sensitive
        self._is_substring_match = is_substring_match
        # Decoding one token past the longest answer shows whether there is a word boundary after it.
        prefix, *prefixed = tokenizer.encode(["a", *(f"a {y}" for texts in answers for y in texts)])
        self.max_new_tokens = max(MIN_DECODING_STEPS, max(map(len, prefixed)) - len(prefix) + 1)
        self.digest = compute_digest(
            answers, is_case_sensitive, is_substring_match, self.max_new_tokens, tokenizer.digest
        )
        self.match_tokens = functools.lru_cache(2**16)(self._match_tokens)

    def _match_tokens(self, input_index: int, tokens: tuple[int, ...]) -> bool | None:
        """Return whether `tokens` answer the input correctly, or None if further tokens could change the result."""
        is_finished = tokens[-1] in self._tokenizer.stop_tokens or len(tokens) == self.max_new_tokens
        text = self._tokenizer.decode_continuation(tokens)
        return match_answer(
            text, self.answers[input_index], self._is_case_sensitive, self._is_substring_match, is_finished
        )


@dataclass(frozen=True)
class GenerationScorer:
    """Decodes `prompts` greedily until `matcher` has decided. A spec's rows cycle through its argument `inputs`."""

    prompts: Prompts
    matcher: AnswerMatcher

    @functools.cached_property
    def readout(self) -> GreedyDecoding:
        matcher = self.matcher
        return GreedyDecoding(
            matcher.max_new_tokens, lambda index, tokens: matcher.match_tokens(index, tokens) is not None
        )

    def compute_rows(self, spec: Spec, output: GeneratedTokens) -> Columns:
        inputs = np.resize(spec.arguments["inputs"], len(output.tokens)).tolist()
        is_correct = map(self.matcher.match_tokens, inputs, output.to_sequences(), strict=True)
        return {"right": np.array(list(is_correct), dtype=bool)}


def match_answer(
    text: str, answers: Sequence[str], is_case_sensitive: bool, is_substring_match: bool, is_finished: bool
) -> bool | None:
    """Return whether `text` matches one of `answers`, or None if it is unfinished and more text could change that.

    `text` must start with an answer followed by a word boundary. With `is_substring_match`, it need only contain one.

    >>> [match_answer(text, ["BOOK"], True, False, is_finished=False) for text in (" BOO", " BOOK", " BOOK.", " BOOKS")]
    [None, None, True, False]
    """
    if not is_finished:
        text = text.rstrip("\ufffd")  # an incomplete UTF-8 sequence
    text = _normalise_text(text.lstrip(), is_case_sensitive)
    answers = [_normalise_text(answer, is_case_sensitive) for answer in answers]
    if is_substring_match:
        is_match = any(answer in text for answer in answers)
        is_undecided = True
    else:
        boundaries = [
            _is_word_boundary(answer, text.removeprefix(answer), is_finished)
            for answer in answers
            if text.startswith(answer)
        ]
        is_match = any(boundaries)
        is_undecided = None in boundaries or any(answer.startswith(text) for answer in answers)
    if is_undecided and not is_match and not is_finished:
        return None
    return is_match


def _normalise_text(text: str, is_case_sensitive: bool) -> str:
    return unicodedata.normalize("NFC", text if is_case_sensitive else text.casefold())


def _is_word_boundary(answer: str, suffix: str, is_finished: bool) -> bool | None:
    """Return whether a word ends between `answer` and `suffix`, or None if that depends on the next character.

    There is no boundary inside "can't", "e-mail" or "3.5".
    """
    result_at_end = True if is_finished else None
    if not suffix:
        return result_at_end
    if suffix[0] in "-'’":
        is_word_character = str.isalnum
    elif suffix[0] in ".," and answer[-1].isdigit():
        is_word_character = str.isdigit
    else:
        return unicodedata.category(suffix[0])[0] not in "LNM"  # letter, number or combining mark
    if len(suffix) == 1:
        return result_at_end
    return not is_word_character(suffix[1])
