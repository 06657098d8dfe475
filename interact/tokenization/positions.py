"""Resolution of position names, such as "B", "B#2", "B+1", "B-1" and integers, to token indices."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from interact.anova.names import Axes
from interact.design.design import Design
from interact.design.readers.pairs import PAIR
from interact.engine import LAST_TOKEN, Position, Prompts
from interact.errors import UnsupportedError
from interact.tokenization.spans import Appearance, SlotTokens
from interact.validation import unwrap_scalar

ALL_POSITIONS = "all"
LAST_POSITION_NAME = "-1"
_SLOT_POSITION_PATTERN = re.compile(
    r"(?P<slot>.+?)(?:\s*#\s*(?P<appearance>[1-9]\d*))?(?:\s*(?P<sign>[+-])\s*(?P<offset>\d+))?", re.DOTALL
)
_INTEGER_PATTERN = re.compile(r"-?\s*\d+")


class SlotPosition(NamedTuple):
    """A position that is counted from the last token of a slot."""

    slot: str
    appearance: int = 1
    offset: int = 0

    @classmethod
    def parse(cls, name: str) -> "SlotPosition | None":
        """Parse the position `name`. Return None if it is an integer."""
        match = None if _INTEGER_PATTERN.fullmatch(name) else _SLOT_POSITION_PATTERN.fullmatch(name)
        if match is None:
            return None
        offset = int(match["sign"] + match["offset"]) if match["offset"] else 0
        return cls(match["slot"], int(match["appearance"] or 1), offset)

    def __str__(self) -> str:
        """Format the name. Write "#1" only if the slot's name would parse as another position, as "all" or "t-1"."""
        is_ambiguous = self.slot == ALL_POSITIONS or self.parse(self.slot) != SlotPosition(self.slot)
        name = f"{self.slot}#{self.appearance}" if self.appearance > 1 or is_ambiguous else self.slot
        return f"{name}{self.offset:+d}" if self.offset else name


@dataclass(frozen=True)
class NamedPosition:
    """A position's name, and the token that it selects in every prompt of one replicate."""

    name: str
    position: Position
    seen_axes: Axes
    """The axes of the factors that can affect the tokens up to and including this one."""

    @property
    def cache_key(self) -> tuple[Position, Axes]:
        """A key without the name."""
        return self.position, self.seen_axes


def normalize_position_name(argument_name: str, argument: Any) -> str:
    """Validate `argument` as a position, and return the canonical name that results use.

    >>> [normalize_position_name("at", argument) for argument in (-2, "B#1 + 0", "B#2 - 1")]
    ['-2', 'B', 'B#2-1']
    """
    argument = unwrap_scalar(argument)
    name = str(argument).strip() if isinstance(argument, str | int) and not isinstance(argument, bool) else ""
    if not name:
        raise ValueError(
            f'{argument_name} must be a position such as "B", "B#2", "B+1", -1 or "all", not {argument!r:.80}.'
        )
    if name == ALL_POSITIONS:
        return ALL_POSITIONS
    return str(SlotPosition.parse(name) or int("".join(name.split())))


def rename_slot(name: str, new_names: dict[str, str]) -> str:
    position = SlotPosition.parse(name)
    return str(position._replace(slot=new_names.get(position.slot, position.slot))) if position else name


def get_last_position(design: Design) -> NamedPosition:
    return NamedPosition(LAST_POSITION_NAME, LAST_TOKEN, design.cells.axes)


class Positions:
    """A resolver of position names for the prompts of one replicate."""

    def __init__(self, design: Design, replicate: int, prompts: Prompts, slots: SlotTokens) -> None:
        self._design = design
        self._replicate = replicate
        self._prompts = prompts
        self._slots = slots
        self._axes_by_appearance = [self._find_slot_axes(slot) for slot, _ in slots.appearances]
        self._positions: dict[str, NamedPosition] = {}

    def __getitem__(self, name: str) -> NamedPosition:
        if name not in self._positions:
            indices = self.get_token_indices(name)
            self._positions[name] = NamedPosition(
                name, Position(indices - self._prompts.lengths), self._find_seen_axes(indices)
            )
        return self._positions[name]

    def get_token_indices(self, name: str) -> Int[np.ndarray, " cell"]:
        """Return the token index of the position `name` in each prompt, counted from the first token."""
        lengths = self._prompts.lengths
        if position := SlotPosition.parse(name):
            indices = self._slots.last_indices[self._find_appearance(position)] + position.offset
        else:
            if self._design.is_paired and int(name) >= 0:
                self._validate_start_index(int(name))
            indices = int(name) + lengths * (int(name) < 0)
        if (is_out_of_range := (indices < 0) | (indices >= lengths)).any():
            cell = int(is_out_of_range.argmax())
            raise UnsupportedError(
                f"The position {name:.80} lies outside the prompt for {self._design.cells[cell]!s:.200} in replicate "
                f"{self._replicate}, which has {lengths[cell]} tokens. study.prompts() shows their names."
            )
        return indices

    def get_slot_widths(self) -> dict[Appearance, set[int]]:
        """Return the set of token counts that each appearance of a slot has across the prompts."""
        counts = self._slots.last_indices - self._slots.first_indices + 1
        return {
            appearance: set(np.unique(token_counts).tolist())
            for appearance, token_counts in zip(self._slots.appearances, counts, strict=True)
        }

    def list_names(self, varying_appearances: Collection[Appearance]) -> list[str]:
        """Name every position from the first slot on that all prompts have. A token with two names gets the later.

        Each of `varying_appearances` contributes only its last token. The tokens of pairs are counted from the end.
        """
        if self._design.is_paired:
            return list(map(str, range(-(self._prompts.lengths - self._slots.first_indices[0]).min(), 0)))
        names = {self.get_token_indices(name).tobytes(): name for name in self._iterate_names(varying_appearances)}
        return list(names.values())

    def find_unnamed_positions(self, names: list[str]) -> dict[str, list[Position]]:
        """Map each of the ordered `names` to the positions between it and the previous one, or the first slot.

        A prompt with fewer such tokens is padded with the named token.
        """
        positions_by_name = {}
        start_indices = self._slots.first_indices[0]
        for name in names:
            named_indices = self.get_token_indices(name)
            steps = range(1, (named_indices - start_indices).max() + 1)
            earlier_indices = (
                np.where(named_indices - step >= start_indices, named_indices - step, named_indices) for step in steps
            )
            positions_by_name[name] = [Position(indices - self._prompts.lengths) for indices in earlier_indices]
            start_indices = named_indices + 1
        return positions_by_name

    def describe_fusion(self, name: str) -> str | None:
        """Return a warning if the position `name` is counted from a slot that shares a token with adjacent text."""
        position = SlotPosition.parse(name)
        if position is None or (index := self._find_appearance(position)) not in self._slots.fused_tokens:
            return None
        slot = position._replace(offset=0)
        return (
            f"The slot {slot} fuses with its neighbour into one token, as in {self._slots.fused_tokens[index]!r}. "
            f'The position "{slot}" is the token that holds its last character.'
        )

    def _iterate_names(self, varying_appearances: Collection[Appearance]) -> Iterator[str]:
        slots = self._slots
        next_starts = [*slots.first_indices[1:], self._prompts.lengths]
        for appearance, first, last, next_start in zip(
            slots.appearances, slots.first_indices, slots.last_indices, next_starts, strict=True
        ):
            is_final = appearance == slots.appearances[-1]
            preceding_count = 0 if appearance in varying_appearances else max(0, (last - first).min())
            following_count = (next_start - last - 1).min()
            if last.min() >= 0:
                offsets = range(-preceding_count, max(1, following_count + 1 - is_final))
                yield from (str(SlotPosition(*appearance, offset)) for offset in offsets)
        if (slots.last_indices[-1] < self._prompts.lengths - 1).any():
            yield LAST_POSITION_NAME

    def _find_appearance(self, position: SlotPosition) -> int:
        appearances = self._slots.appearances
        if position[:2] not in appearances:
            names = ", ".join(str(SlotPosition(*appearance)) for appearance in appearances)
            raise UnsupportedError(
                f"The prompt of replicate {self._replicate} has no slot {SlotPosition(*position[:2])!s:.80}. "
                f"Its slots are {names:.300}."
            )
        return appearances.index(position[:2])

    def _validate_start_index(self, index: int) -> None:
        """Refuse an index from the start that lies past the common prefix of two paired prompts of unequal length."""
        lengths = self._prompts.lengths.reshape(-1, 2)
        is_misaligned = (lengths[:, 0] != lengths[:, 1]) & (find_first_differences(self._prompts) <= index)
        if is_misaligned.any():
            raise UnsupportedError(
                f"The position {index} is counted from the start, but the two prompts of "
                f"{self._design.cells[2 * int(is_misaligned.argmax())][PAIR]!r:.80} in the factor {PAIR} differ in "
                "length, so it would misalign them. Count from the end, as in at=-3."
            )

    def _find_slot_axes(self, slot: str) -> set[int]:
        """Return the axes of the factors that `slot` depends on. In an incomplete design, assume all if it varies."""
        design = self._design
        if slot in design.names:
            return {design.names.index(slot)}
        texts = np.array(list(map(str, design.columns.get_column(slot, self._replicate))), dtype=object)
        axes = range(len(design.names))
        if not design.cells.is_grid:
            return set(axes) if len(set(texts)) > 1 else set()
        grid = texts.reshape(design.shape)
        return {axis for axis in axes if (grid != grid.take([0], axis)).any()}

    def _find_seen_axes(self, indices: Int[np.ndarray, " cell"]) -> Axes:
        """Return the axes of the factors that can affect the tokens up to and including `indices`."""
        are_started = np.any(self._slots.first_indices <= indices, axis=1).tolist()
        seen_axes = set().union(
            *(axes for axes, is_started in zip(self._axes_by_appearance, are_started, strict=True) if is_started)
        )
        # A later slot can still decide which token this is, or how the text before it is tokenized.
        representatives = self._design.cells.find_representatives(seen_axes)
        representative_cells = np.broadcast_to(representatives, self._design.shape).ravel()
        tokens = self._prompts.varying_tokens
        is_different = (tokens != tokens[representative_cells]) & (self._prompts.varying_positions <= indices[:, None])
        if is_different.any() or (indices != indices[representative_cells]).any():
            return self._design.cells.axes
        return tuple(sorted(seen_axes))


def find_first_differences(prompts: Prompts) -> Int[np.ndarray, " pair"]:
    """Return the index of the first token at which the two prompts of each pair differ, or else `prompts.longest`."""
    is_different = prompts.varying_tokens[::2] != prompts.varying_tokens[1::2]
    return np.where(is_different, prompts.varying_positions, prompts.max_length).min(1, initial=prompts.max_length)
