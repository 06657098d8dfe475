"""The prompts and answers on which an edit is scored."""

from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from interact.design.design import Design
from interact.design.readers.pairs import VERSION, VERSIONS
from interact.engine import UNSCORED
from interact.storage.digests import compute_digest
from interact.study.core.context import Context

CLEAN, CORRUPTED = VERSIONS


def select_scored_cells(design: Design, coincident: bool | None, version: str = CLEAN) -> Bool[np.ndarray, "*cells"]:
    """Return the mask of the cells that are scored. Of each pair, that is only the prompt of this `version`."""
    is_kept = design.get_keep_mask(coincident)
    if not design.is_paired:
        return is_kept
    return is_kept & (design.cells.get_levels()[design.names.index(VERSION)] == VERSIONS.index(version))


def get_unscored_hint(design: Design, coincident: bool | None) -> str:
    """Return a sentence to append to a message, about the cells that are not scored. It is empty if all are."""
    if design.is_paired:
        return " Of each pair, only the clean prompt is scored."
    if design.get_keep_mask(coincident).all():
        return ""
    return " Prompts that repeat a value, or whose partner does, are left out. Pass coincident=True to keep them."


class Targets:
    """For each cell, the index of the answer set that it is scored against, and that of its foil set if any."""

    def __init__(self, sets: Int[np.ndarray, "cell side"]) -> None:
        self.sets = sets.astype(np.int32)

    @classmethod
    def for_all_cells(cls, context: Context) -> "Targets":
        """Return the design's answers and foils, also for the cells that are not scored."""
        sides = [context.answers.codes]
        if context.design.foils:
            sides.append(len(context.answers.classes) + context.design.foils.codes)
        return cls(np.column_stack([codes.ravel() for codes in sides]))

    @classmethod
    def from_design(cls, context: Context, coincident: bool | None) -> "Targets":
        """Return the design's answers and foils, in the cells that `select_scored_cells` selects."""
        return cls.for_all_cells(context).select_cells(select_scored_cells(context.design, coincident))

    @classmethod
    def from_answers(cls, context: Context, coincident: bool | None, answers: Int[np.ndarray, "..."]) -> "Targets":
        """Target the answer classes `answers`. If the design has foils, a replaced answer becomes the cell's foil."""
        original = cls.for_all_cells(context).sets
        sets = original.copy()
        sets[:, 0] = np.broadcast_to(answers, context.design.shape).ravel()
        if context.design.foils:
            sets[:, 1] = np.where(sets[:, 0] == original[:, 0], original[:, 1], original[:, 0])
        return cls(sets).select_cells(select_scored_cells(context.design, coincident))

    @classmethod
    def from_partners(
        cls, context: Context, coincident: bool | None, partners: Int[np.ndarray, "*cells"], version: str = CLEAN
    ) -> "Targets":
        """Return the answers and foils of `partners`. A cell whose partner is missing or left out is not scored."""
        has_partner = (partners >= 0) & context.design.get_keep_mask(coincident).ravel()[partners]
        is_scored = select_scored_cells(context.design, coincident, version) & has_partner
        return cls(cls.for_all_cells(context).sets[partners.ravel()]).select_cells(is_scored)

    @property
    def cells(self) -> Int[np.ndarray, " row"]:
        return np.flatnonzero(self.sets[:, 0] != UNSCORED)

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.sets)

    def select_cells(self, cell_mask: np.ndarray) -> "Targets":
        return Targets(np.where(cell_mask.reshape(-1, 1), self.sets, UNSCORED))
