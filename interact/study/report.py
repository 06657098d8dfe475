"""The selection and order of the experiments in a design's report."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from interact import notation
from interact.design.readers import pairs
from interact.errors import UnsupportedError
from interact.report import findings
from interact.report.failures import Failure, FailureLog
from interact.study.core.context import Context
lazy from interact.study.study import Study

MAX_POSITION_COUNT = 24
MAX_SCATTER_PROMPT_COUNT = 3000
"""The largest design that gets a scatter plot at every layer."""
KEY_TERM_COUNT = 2
"""The number of terms that get an attribution and a ranking of relations."""
PERMUTATION_COUNT = 200
VERIFIED_ROW_COUNT = 10

Tables = list[tuple[str, pd.DataFrame]]


class ReportRun:
    """Runs a report's experiments.

    Their order captures each replicate once if all KV caches fit in memory together, and otherwise twice.
    """

    def __init__(self, context: Context, layers: list[int], seed: int, deep: bool) -> None:
        """Prepare a run whose sweeps edit `layers`."""
        self._context = context
        self._design = context.design
        self._layers = layers
        self._seed = seed
        self._is_deep = deep
        self._omission_notes: list[str] = []
        self._log = FailureLog()

    def run(self, study: "Study", first_replicate: "Study") -> tuple[Tables, dict[str, Any]]:
        """Return the tables and the page's metadata. An experiment that fails is recorded there, and has no table."""
        position_tables = self._run_at_all_positions(first_replicate)
        terms = self._call_isolated("terms", "The ranking of terms", self._select_terms, study, dict(position_tables))
        terms = terms or self._context.terms.resolve_or_all(None)[: findings.MAX_TERMS]
        tables = [*position_tables, *self._compute_table("projection", self._compute_projection, study)]
        replicate_studies = study.by_replicate()
        for replicate_study in replicate_studies:
            self._run_at_last_token(replicate_study, terms)
        tables += self._run_at_last_token(study, terms)
        if len(self._design.replicates) > 1:
            tables += self._compute_table("repeatability", study.repeatability, terms)
        if self._design.answers:
            key_layers = self._select_key_layers(dict(tables).get("ablate"), terms)
            for replicate_study in reversed(replicate_studies):  # the last one's KV cache is not evicted yet
                self._run_at_key_layers(replicate_study, key_layers)
            tables += self._run_at_key_layers(study, key_layers)
        else:
            message = "Scores, edits and the circuit need right answers, and the design has none."
            names = ["trace_largest", *["patch_at"] * self._design.is_paired, "ablate", "attribute"]
            self._log.failures += [Failure(name, message, None) for name in names]
        example = self._call_isolated("example", "The example prompt", self._get_example, study)
        return tables, {
            "example": example,
            "n_layers": self._context.call.adapter.n_layers,
            "left_out": self._omission_notes,
            "failures": list(map(asdict, self._log.failures)),
        }

    def _run_at_all_positions(self, first_replicate: "Study") -> Tables:
        at = self._call_isolated("geometry_at", "The list of earlier tokens", self._select_positions) or ["-1"]
        tables = self._compute_table("geometry_at", first_replicate.geometry, at=at)
        if not self._design.answers:
            return tables

        def run_trace(has_edges: bool) -> pd.DataFrame:
            return findings.select_largest_rows(
                first_replicate.trace(at=at, verify=VERIFIED_ROW_COUNT, edges=has_edges)
            )

        traced = self._call_isolated("trace_largest", "The trace with edges", run_trace, True)
        tables += (
            self._compute_table("trace_largest", run_trace, False) if traced is None else [("trace_largest", traced)]
        )
        if self._design.is_paired:
            tables += self._compute_table("patch_at", first_replicate.patch, pairs.VERSION, self._layers, at=at)
        return tables

    def _select_positions(self) -> list[str]:
        """Return the positions from the first factor on. In a long prompt, keep only slot tokens and the last few."""
        names = [token.name for token in self._context.tokens.resolve_positions(0, "all") if token.seen_axes]
        if len(names) <= MAX_POSITION_COUNT:
            return names
        slot_names = [name for name in names if "+" not in name and "-" not in name]
        selected = {*slot_names, *names[-max(1, MAX_POSITION_COUNT - len(slot_names)) :]}
        self._omission_notes.append(
            f"The maps and the circuit leave out {len(names) - len(selected)} tokens between the slots."
        )
        return [name for name in names if name in selected]

    def _select_terms(self, study: "Study", tables: dict[str, pd.DataFrame]) -> list[str]:
        """Return the terms to edit. In a cyclic design of 3 or more factors, they are the paper's: the interactions."""
        resolver = self._context.terms
        terms = (
            resolver.resolve_or_interactions(None)
            if self._design.cyclic and len(self._design.names) > 2
            else resolver.resolve_or_all(None)
        )
        if len(terms) <= findings.MAX_TERMS:
            return terms
        if "trace_largest" in tables:
            trace = tables["trace_largest"].query("component != 'embedding'")
            sizes, measure = trace.estimate.abs().groupby(trace.term).sum(), "effects in the circuit"
        else:
            sizes, measure = study.geometry().groupby("term").energy_fraction.max(), "energy fractions"
        largest = findings.select_largest_terms(sizes.reindex(terms).fillna(0))
        self._omission_notes.append(
            f"Of {len(terms)} terms, only the {len(largest)} with the largest {measure} are followed."
        )
        return largest

    def _compute_projection(self, study: "Study") -> pd.DataFrame:
        if self._design.size > MAX_SCATTER_PROMPT_COUNT:
            raise UnsupportedError(
                f"The design has {self._design.size:,} prompts, and the limit is {MAX_SCATTER_PROMPT_COUNT:,}."
            )
        return study.projection(layers=self._layers)

    def _run_at_last_token(self, study: "Study", terms: list[str]) -> Tables:
        design = self._design
        seed = self._seed
        tables = self._compute_table(
            "geometry", study.geometry, permutations=PERMUTATION_COUNT * design.cyclic, seed=seed
        )
        if design.answers:
            tables += self._compute_table("accuracy", study.accuracy)
            if design.cyclic and len(design.names) > 1 and notation.OFFSET not in design.names:
                tables += self._compute_table("accuracy_by_gamma", study.accuracy, by=notation.OFFSET)
            tables += self._compute_table("ablate", study.ablate, terms, self._layers, control=self._is_deep, seed=seed)
            tables += self._compute_table("replace", study.replace, ["mean", *terms], self._layers)
        return tables

    def _select_key_layers(self, ablations: pd.DataFrame | None, terms: list[str]) -> dict[str, int]:
        """Map the terms with the largest ablation effect to their layers, or else the first terms to the last layer."""
        fallback = dict.fromkeys(terms[:KEY_TERM_COUNT], max(self._layers))
        if ablations is None:
            return fallback
        subject = "The choice of key layers"
        return (
            self._call_isolated("attribute", subject, findings.find_key_layers, ablations, KEY_TERM_COUNT) or fallback
        )

    def _run_at_key_layers(self, study: "Study", key_layers: dict[str, int]) -> Tables:
        tables = []
        for term, layer in key_layers.items():
            calls: dict[str, Callable[..., pd.DataFrame]] = {"attribute": study.attribute}
            if self._design.cyclic and len(self._context.terms.get_axes(term)) > 1:
                calls["relations"] = study.relations
            if self._is_deep:
                counts = [k for k in (1, 2, 4, 8) if k <= (layer + 1) * (self._context.call.adapter.n_heads + 1)]
                calls["attribute_by_neuron"] = partial(study.attribute, by="neuron")
                calls["knockout"] = partial(study.knockout, k=counts, seed=self._seed)
            for name, call in calls.items():
                table = self._call_isolated(name, f"The table {name} for {term}", call, term, layer)
                if table is not None:
                    tables.append((name, table))
        return tables

    def _get_example(self, study: "Study") -> dict[str, str]:
        """Return the text, answer and foil of the first prompt that the design keeps."""
        cell = int(np.flatnonzero(self._design.get_keep_mask())[0])
        prompts = study.prompts()
        row = prompts.iloc[cell]
        texts = {"prompt": row.prompt}
        if self._design.is_paired:  # version is the last axis, so the corrupted prompt follows the clean one
            texts = {"clean prompt": row.prompt, "corrupted prompt": prompts.prompt.iloc[cell + 1]}
        return texts | {column: str(row[column]) for column in ("answer", "foil") if column in row}

    def _compute_table(self, name: str, experiment: Callable[..., pd.DataFrame], *args: Any, **kwargs: Any) -> Tables:
        """Return the table of `experiment(*args, **kwargs)` under `name`, or no table if it fails."""
        table = self._call_isolated(name, f"The table {name}", partial(experiment, *args, **kwargs))
        return [] if table is None else [(name, table)]

    def _call_isolated[Result](
        self, part: str, subject: str, function: Callable[..., Result], *args: Any
    ) -> Result | None:
        """Return `function(*args)`, or record its failure for the section that shows `part` and return None."""
        result = self._log.call_isolated(part, subject, partial(function, *args))
        return None if isinstance(result, Failure) else result
