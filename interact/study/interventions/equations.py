"""The paper's edit equations. Each returns the edited activation φ̃ on the full grid."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.anova import Clusters, Terms
from interact.design.labels.relations import Labels

Grid = Float[Tensor, "... d_model"]
"""One axis for each factor, of full size or of size 1, followed by d_model."""


def ablate_term(terms: Terms, term: str) -> Grid:
    """Return φ − h, where h is `term` (equation 7)."""
    return terms.activations - terms[term]


def replace_with_term(terms: Terms, term: str) -> Grid:
    """Return μ + h, where h is `term`, or μ alone for "mean" (equation 8)."""
    return terms[term] if "mean" in term.split("+") else terms["mean"] + terms[term]


def transplant_term(terms: Terms, term: str, donor_term: Grid, mode: str) -> Grid:
    """Substitute `donor_term` for the host's `term` (equations 14 and 15, or 52 and 53 if it is aligned)."""
    return (ablate_term(terms, term) if mode == "ablate" else terms["mean"]) + donor_term


def steer_by_centroid(terms: Terms, source: Terms, term: str, relation: Labels, delta: int, alpha: float) -> Grid:
    """Return φ + α (h̄ of label + δ in `source` − h̄ of label in `terms`) (equations 10 and 16)."""
    shifted_codes = (relation.codes + delta) % len(relation.classes)
    target_centroids = compute_centroids(source[term], relation.codes)[shifted_codes]
    current_centroids = compute_centroids(terms[term], relation.codes)[torch.tensor(relation.codes)]
    return terms.activations + alpha * (target_centroids - current_centroids)


def steer_pointwise(terms: Terms, source: Terms, term: str, relation: Labels, delta: int, alpha: float) -> Grid:
    """Return φ + α (h̃ − h) (equations 43 to 45).

    h̃ is the term of `source`, averaged over the factors whose shift would add `delta` to the label.
    """
    shifted_terms = [
        source[term].roll(-sign * delta, axis) for axis, sign in enumerate(relation.coefficients or ()) if sign
    ]
    return terms.activations + alpha * (sum(shifted_terms[1:], shifted_terms[0]) / len(shifted_terms) - terms[term])


def steer_to_label(terms: Terms, codes: Int[np.ndarray, "*cells"], target_code: int, alpha: float) -> Grid:
    """Return φ + α (E[φ | target label] − E[φ | the prompt's label]).

    This is the right side of equation 34, which holds for any labels.
    """
    means = compute_centroids(terms.activations - terms["mean"], codes)
    return terms.activations + alpha * (means[target_code] - means[torch.tensor(codes)])


def compute_centroids(term: Grid, codes: Int[np.ndarray, "*cells"]) -> Float[Tensor, "label d_model"]:
    """Return the mean of `term` in each class of `codes`, over the full grid (equations 9 and 11)."""
    classes = torch.tensor(codes)
    return Clusters(classes[None], torch.ones_like(classes, dtype=torch.bool), term.shape).centroids(term)[0]
