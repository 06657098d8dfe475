"""Parsing and formatting of term names: "mean", "AB", "subject:verb" and sums such as "A+B"."""

from collections.abc import Collection, Sequence
from itertools import combinations

from interact import notation

Axes = tuple[int, ...]
"""A term, as the indices of the factors that it depends on. The mean is ()."""
Term = Axes | str
"""`Axes`, or the name of a term that has no factors, such as `REST`."""
REST = "rest"
"""The residual after all terms up to the design's order."""
MAX_TERMS_IN_MESSAGE = 32


class TermNameError(ValueError):
    """The text does not name a term of the design, or a sum of distinct terms."""


def list_all_terms(factors: Sequence[str], order: int | None = None) -> list[Term]:
    """List every term up to `order` except the mean: lowest order first, and adjacent factors before distant ones.

    >>> list_all_terms("ABC", order=1)
    [(0,), (1,), (2,), 'rest']
    """
    max_order = min(order or len(factors), len(factors))
    terms = [axes for size in range(max_order) for axes in combinations(range(len(factors)), size + 1)]
    terms.sort(key=lambda axes: (len(axes), axes[-1] - axes[0]))
    return [*terms, REST] if max_order < len(factors) else [*terms]


def list_terms_for_axes(factors: Sequence[str], order: int | None, axes: Axes) -> list[Term]:
    """List the terms of a tensor that depends only on the factors at `axes`.

    >>> list_terms_for_axes("ABC", 1, (0, 2)), list_terms_for_axes("ABC", 2, (0, 2))
    ([(0,), (2,), 'rest'], [(0,), (2,), (0, 2)])
    """
    has_rest = order is not None and len(axes) > order
    return [term for term in list_all_terms(factors, order) if (has_rest if term == REST else set(term) <= set(axes))]


def format_term_name(term: Term, factors: Sequence[str]) -> str:
    """Return the canonical name of `term`, which results use.

    >>> format_term_name((0, 2), "ABC"), format_term_name((0, 1), ["subject", "verb"])
    ('CA', 'subject:verb')
    """
    if isinstance(term, str):
        return term
    separator = "" if all(len(factor) == 1 for factor in factors) else ":"
    name = separator.join(factors[axis] for axis in term) or "mean"
    return notation.SPELLINGS.get(name, name) if tuple(factors) == notation.FACTORS else name


def parse_sum(text: str, factors: Sequence[str], valid_terms: Collection[Term]) -> list[Term]:
    """Return the summands of `text`. Each must be the mean or in `valid_terms`.

    >>> parse_sum("mean + CA", "ABC", list_all_terms("ABC"))
    [(), (0, 2)]
    """
    terms = [_parse_term(summand.strip(), list(factors), valid_terms) for summand in text.split("+")]
    if len(set(terms)) < len(terms):
        raise TermNameError(f"{text!r} names a term twice. Name each term of a sum once.")
    return terms


def _parse_term(name: str, factors: list[str], valid_terms: Collection[Term]) -> Term:
    if name == "mean":
        return ()
    if name in valid_terms:
        return name
    term_factors = name.split(":") if ":" in name or name in factors else list(name)
    if not term_factors or len(set(term_factors)) < len(term_factors) or not set(term_factors) <= set(factors):
        names = [format_term_name(term, factors) for term in dict.fromkeys([(), *valid_terms])]
        choices = ", ".join(names[:MAX_TERMS_IN_MESSAGE]) + (" and more" if len(names) > MAX_TERMS_IN_MESSAGE else "")
        raise TermNameError(f"Unknown term {name!r}. The terms are {choices}. Join them with + for a sum.")
    axes = tuple(sorted(factors.index(factor) for factor in term_factors))
    if axes in valid_terms:
        return axes
    if REST in valid_terms and all(len(axes) > len(term) for term in valid_terms if not isinstance(term, str)):
        raise TermNameError(f'The term {name} is part of "{REST}". Raise the order to {len(axes)} to separate it.')
    raise TermNameError(f"The cells cannot tell {name} from the terms of fewer factors. Add cells to the design.")
