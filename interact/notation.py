"""The paper's names and defaults for designs of three factors on a cycle. This module imports nothing."""

FACTORS = ("A", "B", "C")
EARLY_TERM = "AB"
"""The interaction that the model needs first."""
LATE_TERM = "ABC"
"""The interaction that the model needs after `EARLY_TERM`."""
SPELLINGS = {"AC": "CA"}
"""The paper writes its pairs in cyclic order."""

OFFSET = "gamma"
"""The name of B − A, as a column and as an argument."""
OFFSET_NAMES = (OFFSET, "γ")
OFFSET_LABEL = "γ = B − A"

COLOURS = {
    "A": "#E69F00",
    "B": "#56B4E9",
    "C": "#B8AC1F",
    "AB": "#0072B2",
    "BC": "#009E73",
    "CA": "#CC79A7",
    "ABC": "#D55E00",
}
"""From Okabe and Ito's palette, which is safe for colour-blind readers."""


def get_default_coefficients(term: tuple[int, ...], factor_count: int) -> tuple[int, ...] | None:
    """Return the coefficients of B − A, C − B, A − C or C + B − A if `term` is a pair or a triple, or else None.

    >>> get_default_coefficients((0, 1), 3), get_default_coefficients((0, 2), 3), get_default_coefficients((0,), 3)
    ((-1, 1, 0), (1, 0, -1), None)
    """
    if len(term) not in (2, 3):
        return None
    is_wraparound = term == (0, 2) and factor_count == 3
    subtracted_axis = term[-1] if is_wraparound else term[0]
    coefficients = [int(axis in term) for axis in range(factor_count)]
    coefficients[subtracted_axis] = -1
    return tuple(coefficients)


def list_main_terms(factor_count: int) -> list[tuple[int, ...]]:
    """Return the terms that the paper analyses: the first pair, and the interaction of all factors."""
    return list(dict.fromkeys([(0, 1), tuple(range(factor_count))]))
