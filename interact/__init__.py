"""Find where a language model combines the slots of a prompt, what shape the result has, and whether it is used."""

# torch and TransformerLens take seconds to import.
lazy from interact import anova, fv, plot
lazy from interact.anova import decompose
lazy from interact.cli.args import ModelOptions, Options
lazy from interact.design.design import Design
lazy from interact.errors import PlainPathWarning, ReportError, UnsupportedError
lazy from interact.models.loading.loader import load_model
lazy from interact.paper.domains import domain
lazy from interact.report.findings import windows
lazy from interact.storage.store import Store
lazy from interact.study import Study

__all__ = [
    "Design",
    "ModelOptions",
    "Options",
    "PlainPathWarning",
    "ReportError",
    "Store",
    "Study",
    "UnsupportedError",
    "anova",
    "decompose",
    "domain",
    "fv",
    "load_model",
    "plot",
    "windows",
]
