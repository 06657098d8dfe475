"""Tokenization of answers, and of the common prefix that is appended to the prompt instead."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from interact.engine import AnswerTrie
from interact.errors import UnsupportedError
from interact.tokenization.tokenizer import Tokenizer

CONTEXT_TOKEN_COUNT = 4
"""The number of trailing prompt tokens that can affect how an answer after them is tokenized."""
PromptSuffix = tuple[int, ...]


def join_answer(text: str, answer: str) -> str:
    """Join `text` and `answer` with one space. Whitespace at the end of `text` or the start of `answer` counts as it.

    >>> join_answer("to", "Mary"), join_answer("to", " Mary"), join_answer("to ", " Mary"), join_answer("to\\n", "Mary")
    ('to Mary', 'to Mary', 'to Mary', 'to\\nMary')
    """
    if answer.startswith(" "):
        return text.removesuffix(" ") + answer
    return text + answer if text[-1:].isspace() or answer[0].isspace() else f"{text} {answer}"


class AnswerTokens:
    """The tokens of the answers, split into a common prefix, which extends the prompt, and each answer's remainder."""

    def __init__(
        self,
        answers: Sequence[str],
        first_text: str,
        tokenizer: Tokenizer,
        unspaced_answers: Collection[str],
        whole_answers: bool,
    ) -> None:
        """Tokenize `answers` after the prompt `first_text`, with a space unless they are in `unspaced_answers`.

        With `whole_answers`, only whitespace tokens can move to the prompt.
        """
        self._answers = answers
        self._tokenizer = tokenizer
        unspaced_codes = [code for code, answer in enumerate(answers) if answer in unspaced_answers]
        unspaced_tokens = tokenizer.encode_continuations([answers[code] for code in unspaced_codes])
        self._unspaced_tokens = dict(zip(unspaced_codes, unspaced_tokens, strict=True))
        self._reference_codes = list({answer in unspaced_answers: code for code, answer in enumerate(answers)}.values())
        """The index of one answer with a space and of one without, if they exist."""

        (prompt,) = tokenizer.encode([first_text])
        completions = list(self._encode_completions([(first_text, prompt, code) for code in range(len(answers))]))
        shared_count = get_common_prefix_length(completions)
        if whole_answers:
            prompt_count = get_common_prefix_length([_get_suffix(prompt), completions[0][:shared_count]])
            token_texts = map(tokenizer.decode_token, completions[0][prompt_count:shared_count])
            shared_count = prompt_count + len(list(itertools.takewhile(str.isspace, token_texts)))
        self.scored_tokens = [tokens[shared_count:] for tokens in completions]
        self._extended_suffixes: dict[PromptSuffix, list[int]] = {}
        self._validated_pairs: set[tuple[PromptSuffix, int]] = set()
        self._validate_distinct_answers()

    def extend_prompts(
        self, texts: list[str], prompts: list[list[int]], answer_codes: Iterable[int]
    ) -> Iterator[list[int]]:
        """Return `prompts` extended by the answers' common prefix. `answer_codes` index each one's correct answer."""
        # Validating every answer after every prompt would take quadratic time, so each suffix is tested with a few.
        pending_cases = []
        for text, prompt, answer_code in zip(texts, prompts, answer_codes, strict=True):
            for code in (*self._reference_codes, answer_code):
                if (pair := (_get_suffix(prompt), code)) not in self._validated_pairs:
                    self._validated_pairs.add(pair)
                    pending_cases.append((text, prompt, code))
        for (_, prompt, code), tokens in zip(pending_cases, self._encode_completions(pending_cases), strict=True):
            extended_suffix = self._extended_suffixes.setdefault(
                _get_suffix(prompt), tokens[: len(tokens) - len(self.scored_tokens[code])]
            )
            if tokens != extended_suffix + self.scored_tokens[code]:
                raise ValueError(
                    "The answers' tokens depend on the value before them. End the template with fixed text."
                )
        return (prompt[:-CONTEXT_TOKEN_COUNT] + self._extended_suffixes[_get_suffix(prompt)] for prompt in prompts)

    def _encode_completions(self, cases: list[tuple[str, list[int], int]]) -> Iterator[list[int]]:
        """Yield for each (text, tokens, answer index) the tokens of text and answer, from the prompt's suffix on."""
        spaced_tokens = self._tokenizer.encode(
            join_answer(text, self._answers[code]) for text, _, code in cases if code not in self._unspaced_tokens
        )
        for _, prompt, code in cases:
            if code in self._unspaced_tokens:
                yield prompt[-CONTEXT_TOKEN_COUNT:] + self._unspaced_tokens[code]
            else:
                yield next(spaced_tokens)[len(prompt[:-CONTEXT_TOKEN_COUNT]) :]

    def _validate_distinct_answers(self) -> None:
        """Require two or more answers, with known and distinct tokens unless they differ only in a leading space."""
        answer_by_tokens: dict[tuple[int, ...], str] = {}
        for answer, tokens in zip(self._answers, self.scored_tokens, strict=True):
            if self._tokenizer.unknown_token_id in tokens:
                raise UnsupportedError(f"This model's vocabulary cannot write the answer {answer!r:.80}. Use another.")
            other_answer = answer_by_tokens.setdefault(tuple(tokens), answer)
            if other_answer.removeprefix(" ") != answer.removeprefix(" "):
                raise ValueError(
                    f"The answers {other_answer!r:.80} and {answer!r:.80} are the same tokens on this model. Keep one."
                )
        if len(answer_by_tokens) < 2:
            raise ValueError(
                f"{self._answers[0]!r:.80} is the only possible answer. Let it vary, or give another foil."
            )


def build_answer_trie(answer_sets: Iterable[Iterable[Sequence[int]]], scores_all_tokens: bool) -> AnswerTrie:
    """Return the trie of `answer_sets`, each of which has the tokens of equally correct answers. Merge duplicates."""
    unique_sets = [list(dict.fromkeys(map(tuple, answers))) for answers in answer_sets]
    index_by_tokens = {tokens: index for index, tokens in enumerate(dict.fromkeys(itertools.chain(*unique_sets)))}
    index_sets = [[index_by_tokens[tokens] for tokens in answers] for answers in unique_sets]
    return AnswerTrie(list(index_by_tokens), index_sets, scores_all_tokens)


def get_common_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    """Return the length of the longest common prefix of `sequences`."""
    columns = zip(*sequences, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))


def _get_suffix(prompt: list[int]) -> PromptSuffix:
    return tuple(prompt[-CONTEXT_TOKEN_COUNT:])
