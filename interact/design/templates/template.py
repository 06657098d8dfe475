"""Prompt templates. `{name}` is a slot, `{name:03d}` is a slot with a format, and any other brace is text."""

import functools
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from interact.design.values import parse_number

_FORMAT = r"(?! )(?:[^{}]?[<>=^])?[-+]?z?#?\d*[_,]?(?:\.\d+)?[bcdeEfFgGnosxX%]?"
"""Python's format specification. A space after the colon, as in `{size: 3}`, makes it text."""
_SUFFIX = rf"(?:![rsa])?(?::(?!\}}){_FORMAT})?"
_IDENTIFIER = r"[^\W\d]\w*"
_CANDIDATE = re.compile(rf"\{{\{{|\}}\}}|\{{(([^{{}}]+?){_SUFFIX})\}}")
MAX_FORMAT_WIDTH = 9999


class BoundTemplate(str):
    """A template with slots whose names are not identifiers, such as {first name}."""

    slot_names: tuple[str, ...]


class Slot(NamedTuple):
    name: str
    format: str

    def format_value(self, value: object) -> str:
        if not self.format:
            return str(value)
        field = f"{{{self.format}}}"
        try:
            return field.format(value)
        except (ValueError, TypeError) as error:
            # Files keep a number such as 1.50 as text, and a numeric format still applies to it.
            with suppress(ValueError, TypeError):
                return field.format(parse_number(value))
            raise ValueError(f"The slot {{{self.name}{self.format}}} cannot take {value!r}: {error}.") from None


def bind_names(template: str, names: Iterable[str]) -> str:
    """Return `template` with each of `names` as a slot, even if it is not an identifier.

    >>> list_slot_names("{np.subj} {verb}"), list_slot_names(bind_names("{np.subj} {verb}", ["np.subj"]))
    (['verb'], ['np.subj', 'verb'])
    """
    used_names = set(find_candidate_names(template)).intersection(names)
    irregular_names = {name for name in used_names if not re.fullmatch(_IDENTIFIER, name)}
    if not irregular_names:
        return template
    bound = BoundTemplate(template)
    bound.slot_names = tuple(sorted(irregular_names, key=lambda name: (-len(name), name)))
    return bound


def find_candidate_names(template: str) -> list[str]:
    """Return every name that would be a slot if the design had a value of that name.

    >>> find_candidate_names("{first name}, {{text}} and {n:02d}")
    ['first name', 'n:02d', 'n']
    """
    return list(dict.fromkeys(name for names in _CANDIDATE.findall(template) for name in names if name))


def split_template(template: str) -> tuple[str | Slot, ...]:
    """Split `template` into literal text and slots. A doubled brace means a single one, as in `str.format`."""
    return _parse_template(template, template.slot_names if isinstance(template, BoundTemplate) else ())


@functools.lru_cache(256)
def _parse_template(template: str, irregular_names: tuple[str, ...]) -> tuple[str | Slot, ...]:
    name_pattern = "|".join([*map(re.escape, irregular_names), _IDENTIFIER])
    pattern = re.compile(rf"\{{\{{|\}}\}}|\{{({name_pattern})({_SUFFIX})\}}")
    matches = list(pattern.finditer(template))
    has_doubled_braces = any(match[1] is None for match in matches)
    if has_doubled_braces and re.search("[{}]", pattern.sub("", template)):
        raise ValueError(
            f"The template {template!r} has both single and doubled literal braces, so a doubled one could mean one "
            "brace or two. Double every literal brace."
        )
    segments: list[str | Slot] = []
    end = 0
    for match in matches:
        if any(float(width) > MAX_FORMAT_WIDTH for width in re.findall(r"\d+", match[2] or "")):
            raise ValueError(f"The format of the slot {match[0]} exceeds the maximum width, {MAX_FORMAT_WIDTH:,}.")
        segments.append(template[end : match.start()])
        segments.append(Slot(match[1], match[2]) if match[1] else match[0][0])
        end = match.end()
    return (*segments, template[end:])


def list_slot_names(template: str) -> list[str]:
    """Return the distinct names of the slots in `template`, in order of appearance.

    >>> list_slot_names("{A}, {{B}}, {C:02d} and {A}")
    ['A', 'C']
    """
    return list(dict.fromkeys(segment.name for segment in split_template(template) if isinstance(segment, Slot)))


def render_template(template: str, values: Mapping[str, object]) -> str:
    """Substitute `values` into `template`. Braces in a value are not interpreted.

    >>> render_template('{"day": {A}}', {"A": "{B}"}), render_template("{{A}} is {A:03d}", {"A": 1})
    ('{"day": {B}}', '{A} is 001')
    """
    return "".join(
        segment if isinstance(segment, str) else segment.format_value(values[segment.name])
        for segment in split_template(template)
    )


def find_slot_spans(template: str, values: Mapping[str, object]) -> list[tuple[int, int]]:
    """Return the start and end character offsets of each slot in the rendered `template`.

    >>> find_slot_spans("{A} to {B:02d}", {"A": "one", "B": 2})
    [(0, 3), (7, 9)]
    """
    slot_spans = []
    end = 0
    for segment in split_template(template):
        start = end
        end += len(segment if isinstance(segment, str) else segment.format_value(values[segment.name]))
        if isinstance(segment, Slot):
            slot_spans.append((start, end))
    return slot_spans


def render_preview(template: str, values: Mapping[str, object]) -> str:
    """Render `template` for display, with a placeholder for each slot that is not in `values`.

    >>> render_preview("{A} to {B:02d}", {"A": 1})
    '1 to [any B]'
    """
    texts = []
    for segment in split_template(template):
        if isinstance(segment, str):
            texts.append(segment)
        else:
            texts.append(
                segment.format_value(values[segment.name]) if segment.name in values else f"[any {segment.name}]"
            )
    return "".join(texts)
