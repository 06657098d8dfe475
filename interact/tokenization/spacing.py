"""Selection of the answers and foils that follow the prompt without a space.

Orthography gives each text a default. The model overrides it only on clear evidence, because both forms of an unlikely
word have tiny probabilities, whose ratio means little.
"""

import enum
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from interact.design.design import Design
from interact.engine import Engine, Intervention, Prompts, Scoring
from interact.tokenization.answer_tokens import get_common_prefix_length, join_answer
from interact.tokenization.encoding import list_answer_texts
from interact.tokenization.spans import render_prompt
from interact.tokenization.tokenizer import Tokenizer

PROBE_COUNT = 8
"""The maximum number of prompts on which a category of texts, or one text, is probed."""
MAX_PROBE_COUNT = 128
"""If a category's texts are probed separately they share this many prompts, but each gets at least one."""
MIN_LOG_ODDS = math.log(10)
"""How much likelier than its default form the other form of a text must be, in the mean over prompts."""
MIN_PROBABILITY = 0.05
"""With this probability for the other form, the model is taken to expect it."""
SUFFIXES = frozenset(["s", "es", "ed", "ing", "er", "est", "ly", "ness", "st", "nd", "rd", "th"])
_FIRST_WORD_PATTERN = re.compile(r"\S{1,32}")
_NUMBER_PATTERN = re.compile(r"[-+−]?\d")
_ATTACHED_PATTERN = re.compile(
    r"[.,;:!?%)\]}…”»。，、！？；：]+(?!\w)|(['’](s|t|d|m|re|ve|ll)|n['’]t)\b|’", re.IGNORECASE
)


class Category(enum.Enum):
    """Texts that are usually spaced alike. Any other symbol is a category of its own."""

    WORD = enum.auto()
    UNCASED_WORD = enum.auto()
    NUMBER = enum.auto()
    ATTACHED = enum.auto()
    """Closing punctuation, and clitics such as 's."""
    SUFFIX = enum.auto()


class Probe(NamedTuple):
    text: str
    """An answer or a foil."""
    prompt: str


class ProbeResults(NamedTuple):
    log_odds: Float[np.ndarray, " probe"]
    """The log-odds of the other form against the default form."""
    probability: Float[np.ndarray, " probe"]
    """The probability of the other form."""
    top_probability: Float[np.ndarray, " probe"]
    """The probability of the model's top token if that has the same category and the other form, and otherwise 0."""


def find_unspaced_answers(engine: Engine, design: Design, replicate: int, tokenizer: Tokenizer) -> frozenset[str]:
    """Return the texts of the answers and foils of `replicate` that get no space."""
    sampler = ProbeSampler(design, replicate, tokenizer)
    # A text that starts with whitespace is scored as it is written.
    unspaced = {text for text in sampler.texts if text[0].isspace() and text[0] != " "}
    last_character = sampler.get_prompt(0)[-1:]
    suffixes = _find_suffixes(sampler.texts) if last_character.isalnum() else set()
    texts_by_category = defaultdict(list)
    for text in sampler.texts:
        if not text[0].isspace():
            texts_by_category[Category.SUFFIX if text in suffixes else get_category(text)].append(text)
    for category, texts in texts_by_category.items():
        has_space = category not in (Category.ATTACHED, Category.SUFFIX) or last_character.isspace()
        is_overridden = _detect_overrides(engine, tokenizer, sampler, category, texts, has_space)
        unspaced.update(text for text, overridden in zip(texts, is_overridden, strict=True) if overridden == has_space)
    return frozenset(unspaced)


def get_category(text: str) -> Category | str:
    """Classify a text by how it starts.

    >>> [get_category(text).name for text in ("was", "-5", "...", "'s", "北京")], get_category(".txt")
    (['WORD', 'NUMBER', 'ATTACHED', 'ATTACHED', 'UNCASED_WORD'], '.')
    """
    if _ATTACHED_PATTERN.match(text):
        return Category.ATTACHED
    if _NUMBER_PATTERN.match(text):
        return Category.NUMBER
    if text[:1].isalpha():
        return Category.WORD if _is_cased(text[0]) else Category.UNCASED_WORD
    return text[:1]


class ProbeSampler:
    """Pairs answers and foils with prompts on which they are scored."""

    def __init__(self, design: Design, replicate: int, tokenizer: Tokenizer) -> None:
        self._design = design
        self._replicate = replicate
        self._tokenizer = tokenizer
        self._cells: dict[str, list[Int[np.ndarray, " cell"]]] = defaultdict(list)
        for labels in filter(None, (design.answers, design.foils)):
            codes = labels.codes.ravel()
            cells_by_code = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
            for answers, cells in zip(labels.get_sets(replicate), cells_by_code, strict=False):
                for answer in answers:
                    self._cells[str(answer)].append(cells)
        # A value of a cycle may be no cell's answer, but steering is still scored against it.
        self.texts = list_answer_texts(design, replicate)

    def get_prompt(self, cell: int) -> str:
        values = self._design.columns.get_row(cell, self._replicate)
        return render_prompt(self._design, self._replicate, values, self._tokenizer)

    def sample(self, texts: Sequence[str], total_count: int) -> Iterator[Probe]:
        """Yield about `total_count` probes, of which each text gets 1 to `PROBE_COUNT`."""
        count = min(PROBE_COUNT, max(1, total_count // len(texts)))
        for index, text in enumerate(texts):
            cells = np.concatenate([np.empty(0, dtype=int), *self._cells[text]])
            # Each text starts at another offset, so that together they cover the other factors' values.
            fractions = (np.arange(count) + (index + 0.5) / len(texts)) / count
            selected = cells[(fractions * len(cells)).astype(int)].tolist() if len(cells) else [0]
            yield from (Probe(text, self.get_prompt(cell)) for cell in dict.fromkeys(selected))


def _find_suffixes(texts: Sequence[str]) -> set[str]:
    """Return the texts in `SUFFIXES`, except letters and two-letter codes that appear among others of their kind.

    >>> _find_suffixes(["s", "was"]), _find_suffixes(["r", "s", "t"]), _find_suffixes(["es", "fr"])
    ({'s'}, set(), set())
    """
    code_lengths = {len(text) for text in texts if len(text) <= 2 and text.isalpha() and text not in SUFFIXES}
    return {text for text in texts if text in SUFFIXES and len(text) not in code_lengths}


def _detect_overrides(
    engine: Engine,
    tokenizer: Tokenizer,
    sampler: ProbeSampler,
    category: Category | str,
    texts: list[str],
    has_space: bool,
) -> Bool[np.ndarray, " text"]:
    """For texts of one category, return which take the other form than the default `has_space`."""
    indices = np.unique(np.linspace(0, len(texts) - 1, PROBE_COUNT).round().astype(int)).tolist()
    probes = list(sampler.sample([texts[index] for index in indices], PROBE_COUNT))
    results = _run_probes(engine, tokenizer, probes, has_space)

    # Where the other form is unusual, odds do not suffice: an untrained model has large ones by chance.
    is_fusion = category is Category.WORD and any(_is_cased(probe.prompt[-1:]) for probe in probes)
    is_unusual = is_fusion or not has_space
    is_category_overridden = results.log_odds.mean() >= MIN_LOG_ODDS and (
        not is_unusual or results.probability.max() >= MIN_PROBABILITY
    )
    # Numbers are compared with each other, so they are all spaced alike unless their prompts clearly disagree.
    if category is Category.NUMBER and min(results.log_odds.max(), -results.log_odds.min()) < MIN_LOG_ODDS:
        return np.full(len(texts), is_category_overridden)
    min_text_log_odds = MIN_LOG_ODDS if is_fusion else 0.0
    if is_category_overridden and (results.log_odds > min_text_log_odds).all():
        return np.ones(len(texts), dtype=bool)
    if not is_category_overridden and max(*results.probability, *results.top_probability) < MIN_PROBABILITY:
        return np.zeros(len(texts), dtype=bool)

    # The sample is mixed, so each text is decided on its own prompts.
    if (all_probes := list(sampler.sample(texts, MAX_PROBE_COUNT))) != probes:
        results = _run_probes(engine, tokenizer, all_probes, has_space)
    index_by_text = {text: index for index, text in enumerate(texts)}
    text_indices = np.array([index_by_text[probe.text] for probe in all_probes])
    means = ProbeResults(*(np.bincount(text_indices, values) / np.bincount(text_indices) for values in results))
    if is_category_overridden:
        return means.log_odds > min_text_log_odds
    return (means.log_odds >= MIN_LOG_ODDS) & (means.probability >= MIN_PROBABILITY)


def _run_probes(engine: Engine, tokenizer: Tokenizer, probes: list[Probe], has_space: bool) -> ProbeResults:
    """Score the first word of each text in both forms, from the first token at which they differ."""
    prompts = [probe.prompt for probe in probes]
    words = [_FIRST_WORD_PATTERN.findall(probe.text)[0] for probe in probes]
    prompt_tokens = list(tokenizer.encode(prompts))
    spaced = list(tokenizer.encode(map(join_answer, prompts, words, strict=True)))
    unspaced = [
        prompt + word for prompt, word in zip(prompt_tokens, tokenizer.encode_continuations(words), strict=True)
    ]

    prefixes: dict[tuple[int, ...], int] = {}
    steps = []
    for probe_index, forms in enumerate(zip(spaced, unspaced, strict=True)):
        start = max(1, get_common_prefix_length(forms))
        for is_other, tokens in enumerate(forms if has_space else forms[::-1]):
            for position in range(start, len(tokens)):
                prefix_index = prefixes.setdefault(tuple(tokens[:position]), len(prefixes))
                steps.append((probe_index, is_other, position == start, prefix_index, tokens[position]))
    if not steps:
        return ProbeResults(*np.zeros((3, len(probes))))
    probe_indices, are_other, are_first, prefix_indices, targets = np.array(steps).T
    distinct_targets, target_indices = np.unique(targets, return_inverse=True)
    baseline = Intervention(prefix_indices, targets=target_indices[:, None])
    (scores,) = engine.run_interventions(
        Prompts(prefixes), [baseline], Scoring.from_tokens(distinct_targets), should_warn=False
    )
    log_probs = np.zeros((len(probes), 2))
    np.add.at(log_probs, (probe_indices, are_other), scores.log_prob[:, 0])

    probability, top_probability = np.zeros((2, len(probes)))
    for step in np.flatnonzero(are_first & are_other).tolist():
        probe_index = probe_indices[step]
        probability[probe_index] = math.exp(log_probs[probe_index, 1])
        top_text = tokenizer.decode_token(int(scores.token[step]))
        is_same_category = get_category(top_text.removeprefix(" ")) == get_category(words[probe_index])
        if is_same_category and top_text.startswith(" ") != has_space:
            top_probability[probe_index] = math.exp(scores.log_prob[step, 0] - min(scores.m1[step, 0], 0))
    return ProbeResults(log_probs[:, 1] - log_probs[:, 0], probability, top_probability)


def _is_cased(character: str) -> bool:
    return character.lower() != character.upper()
