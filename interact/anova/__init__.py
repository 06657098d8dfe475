"""The functional ANOVA decomposition and the geometry of its terms. Tensors only: no model, no prompts."""

from interact.anova.alignment import Alignment, align
from interact.anova.clusters import Clusters, Fractions
from interact.anova.energy import energy_fractions
from interact.anova.terms import Terms, decompose

__all__ = ["Alignment", "Clusters", "Fractions", "Terms", "align", "decompose", "energy_fractions"]
