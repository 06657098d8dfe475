"""Batched encoding and decoding that follows TransformerLens's tokenization rules."""

import datetime
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transformers import GenerationConfig

from interact.errors import UnsupportedError
from interact.models.adapters.base import Model
from interact.models.adapters.registry import get_adapter
from interact.storage.digests import compute_digest
from interact.tokenization.chat_template import DEFAULT_CHAT_DATE, render_user_turn
from interact.validation import ensure_list

CHUNK_CHARACTER_COUNT = 50_000
"""The approximate size of a batch. The `tokenizers` library allocates 100 bytes or more for each token."""
CONTEXT_MARGIN_TOKENS = 64
"""The tokenizer refuses a text that exceeds the context by this many tokens. The engine checks the exact limit."""
Span = tuple[int, int]
"""Start and end offsets in a text, in characters."""


class Tokenizer:
    """A transformers tokenizer, for lists of texts and without padding or special tokens."""

    def __init__(self, tokenizer: Any, chat_date: datetime.date | None = None) -> None:
        if tokenizer is None:
            raise ValueError("The model has no tokenizer. Load it with one, or call model.set_tokenizer.")
        self._tokenizer = tokenizer
        self.chat_date = chat_date or DEFAULT_CHAT_DATE
        (self._anchor_tokens,) = self._encode_raw(["a"])
        self.decode = functools.lru_cache(2**16)(self._decode)

    def encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        for chunk in split_into_chunks(texts):
            yield from self._encode_chunk(chunk)

    @property
    def has_spans(self) -> bool:
        return bool(self._tokenizer.is_fast)

    def compute_spans(self, texts: Iterable[str]) -> Iterator[list[Span]]:
        """Yield the character span of each token that `encode` returns for each text. A BOS has an empty span."""
        if not self.has_spans:
            raise UnsupportedError(
                "This model's tokenizer does not say which characters its tokens take, so only the last token can be "
                "read or edited. Give the model a tokenizer from the `tokenizers` library."
            )
        for chunk in split_into_chunks(texts):
            encoding = self._tokenizer(chunk, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            for tokens, spans in zip(self._encode_chunk(chunk), encoding.offset_mapping, strict=True):
                added_count = len(tokens) - len(spans)
                yield [(0, 0)] * added_count + spans[max(0, -added_count) :]

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode each text without a BOS, and without the prefix space that some tokenizers add to a whole text."""
        if not texts:
            return []
        newline, *after_newline = self._encode_raw(["\n", *(f"\n{text}" for text in texts)])
        return [
            tokens[len(newline) :] if tokens[: len(newline)] == newline else raw_tokens
            for tokens, raw_tokens in zip(after_newline, self._encode_raw(texts), strict=True)
        ]

    def decode_token(self, token: int) -> str:
        return self.decode((token,))

    def render_chat(self, text: str) -> str:
        """Render `text` as one user turn in the chat template, up to where the assistant's answer begins."""
        if not self._tokenizer.chat_template:
            raise UnsupportedError(
                "This model's tokenizer has no chat template. Leave out chat=True, or use an instruct model."
            )
        return render_user_turn(self._tokenizer, text, self.chat_date)

    @functools.cached_property
    def unknown_token_id(self) -> int | None:
        """The ID of the unknown token, or None if there is none or it is also the BOS or EOS token."""
        token = self._tokenizer.unk_token_id
        return None if token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id) else token

    def _encode_chunk(self, texts: list[str]) -> Iterable[list[int]]:
        return self._encode_raw(texts)

    def _decode(self, tokens: tuple[int, ...]) -> str:
        """Decode `tokens` after an anchor, since some would lose their leading space at the start of a text."""
        text = self._tokenizer.decode([*self._anchor_tokens, *tokens], clean_up_tokenization_spaces=False)
        return text.partition("a")[2]

    def _encode_raw(self, texts: Sequence[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(list(texts), **options).input_ids


class ModelTokenizer(Tokenizer):
    """A tokenizer that matches `model.to_tokens(text, truncate=False)`, but never adds a second BOS."""

    def __init__(
        self, model: Model, prepend_bos: bool | None = None, chat: bool = False, chat_date: datetime.date | None = None
    ) -> None:
        """Wrap the tokenizer of `model`.

        With `chat`, no BOS is prepended by default, since the chat template contains any that the model needs.
        """
        self._context_length = get_adapter(model).n_ctx
        super().__init__(model.tokenizer, chat_date)
        self._model = model
        self._prepend_bos = prepend_bos
        self._is_chat = chat

    @property
    def prepend_bos(self) -> bool:
        """Whether a BOS is prepended. The model's default can change, which invalidates any cached tokens."""
        if self._prepend_bos is not None:
            return self._prepend_bos
        return not self._is_chat and bool(self._model.cfg.default_prepend_bos)

    def describe_bos_rule(self, first_token: int | None) -> str:
        """Return a sentence that says whether a prompt that starts with `first_token` has a BOS, and why."""
        if self._prepend_bos is not None:
            source = "as requested"
        else:
            source = "the default with a chat template" if self._is_chat else "this model's default"
        setting = f"prepend_bos={self.prepend_bos}, {source}"
        if first_token is None or not self._has_bos([first_token]):
            return f"Prompts start without a BOS token ({setting})."
        origin = "" if self.prepend_bos else ", which is part of their text"
        return f"Prompts start with the BOS token {self._tokenizer.bos_token!r}{origin} ({setting})."

    @functools.cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The end-of-text and end-of-turn tokens. Often only the generation config lists the latter."""
        tokens = [
            self._tokenizer.eos_token_id,
            *ensure_list(getattr(self._get_generation_config(), "eos_token_id", None)),
        ]
        return frozenset(token for token in tokens if token is not None)

    def decode_continuation(self, tokens: tuple[int, ...]) -> str:
        """Decode generated `tokens`, without a trailing stop token."""
        return self.decode(tokens[:-1] if tokens[-1] in self.stop_tokens else tokens)

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the vocabulary and the stop tokens, which determine how generated tokens are decoded."""
        return compute_digest(self._tokenizer.get_vocab(), sorted(self.stop_tokens))

    def _encode_chunk(self, texts: list[str]) -> Iterable[list[int]]:
        raw_tokens = self._encode_raw(texts)
        first_prompt = self._apply_bos_rule(texts[0], raw_tokens[0])
        prefix = first_prompt[: len(first_prompt) - len(raw_tokens[0])]
        if prefix + raw_tokens[0] == first_prompt and len(set(map(self._has_bos, raw_tokens))) == 1:
            return (prefix + tokens for tokens in raw_tokens)
        # Some tokenizers split the first word differently after a BOS.
        return map(self._apply_bos_rule, texts, raw_tokens, strict=True)

    def _encode_raw(self, texts: Sequence[str]) -> list[list[int]]:
        """Refuse a text that is far too long as soon as a prefix of it is, before the rest is tokenized."""
        longest_text = max(texts, key=len, default="")
        prefix_length = CHUNK_CHARACTER_COUNT
        while 2 * prefix_length < len(longest_text):
            self._validate_token_count(len(super()._encode_raw([longest_text[:prefix_length]])[0]))
            prefix_length *= 2
        encoded = super()._encode_raw(texts)
        self._validate_token_count(max(map(len, encoded), default=0))
        return encoded

    def _validate_token_count(self, token_count: int) -> None:
        if token_count > self._context_length + CONTEXT_MARGIN_TOKENS:
            raise ValueError(
                f"A prompt or an answer takes at least {token_count:,} tokens, and the model's context is "
                f"{self._context_length}. Shorten it."
            )

    def _has_bos(self, tokens: list[int]) -> bool:
        return tokens[:1] == [self._tokenizer.bos_token_id]

    def _apply_bos_rule(self, text: str, raw_tokens: list[int]) -> list[int]:
        if self._has_bos(raw_tokens):
            return raw_tokens
        return self._model.to_tokens(text, prepend_bos=self.prepend_bos, truncate=False)[0].tolist()

    def _get_generation_config(self) -> Any:
        """Return the model's config, or its checkpoint's: a HookedTransformer has one only from `load_model`."""
        source: Any = getattr(self._model, "original_model", self._model)
        if hasattr(source, "generation_config"):
            return source.generation_config
        try:
            return GenerationConfig.from_pretrained(self._tokenizer.name_or_path, local_files_only=True)
        except OSError:
            return None


def split_into_chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yield consecutive texts in lists of about `CHUNK_CHARACTER_COUNT` characters."""
    chunk: list[str] = []
    character_count = 0
    for text in texts:
        chunk.append(text)
        character_count += len(text)
        if character_count >= CHUNK_CHARACTER_COUNT:
            yield chunk
            chunk = []
            character_count = 0
    if chunk:
        yield chunk
