"""The public facade. Each method resolves its arguments and delegates to the experiment's module.

`@experiment` supplies the parameter `context` from `Study._open_call`, and removes it from the public signature.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor, nn

from interact.anova import Terms
from interact.design.design import Design, Relation
from interact.design.values import Value
from interact.models.adapters.base import Model
from interact.models.adapters.registry import get_adapter
from interact.report.page import render_page
from interact.report.results import ReportDirectory, save_report
from interact.runtime.calls import Runner, experiment
from interact.storage.store import Store
from interact.storage.workers import get_worker_info
from interact.study.analysis import attention, geometry, relations, significance
from interact.study.analysis.accuracy import measure_accuracy
from interact.study.analysis.handoff import measure_handoff
from interact.study.analysis.lens import compute_lens
from interact.study.analysis.projection import compute_projection
from interact.study.circuits import attribution
from interact.study.circuits.circuit import build_circuit_specs, resolve_circuit_sizes
from interact.study.circuits.dictionary import attribute_to_features
from interact.study.circuits.trace import DEFAULT_EDGE_ROW_COUNT, run_trace
from interact.study.core.context import Context
from interact.study.core.factory import ContextFactory, reserve_term_memory
from interact.study.core.frame_builder import FrameBuilder
from interact.study.core.metrics import UserMetrics
from interact.study.core.noise import get_score_tolerance, normalize_shifts
from interact.study.core.targets import Targets
from interact.study.core.tokens import DesignTokens
from interact.study.interventions import ablation, equations, steering
from interact.study.interventions.edit_specs import add_controls, run_edit_specs
from interact.study.interventions.patching import run_patching
from interact.study.interventions.transplant import Donor, build_transplant_specs
from interact.study.report import ReportRun
from interact.tokenization.positions import ALL_POSITIONS
from interact.tokenization.tokenizer import ModelTokenizer
from interact.validation import (
    resolve_layers,
    unwrap_scalar,
    validate_arguments,
    validate_int,
    validate_minimum,
    validate_path,
)

type OneOrMany[Item] = Item | Iterable[Item]
type Layers = OneOrMany[int]
type Positions = OneOrMany[str | int]
type Components = OneOrMany[str]
type TermName = str | Callable[..., object]
"""A term's or label's name, a sum of terms, or a function that labels the cells."""
type TermNames = OneOrMany[TermName]
type GroupBy = OneOrMany[Relation] | Mapping[str, Relation]
type Metric = Callable[..., Tensor | ArrayLike]
type EditFunction = Callable[[Tensor, Terms], Tensor]
type FeatureDictionary = Autoencoder | nn.Module
"""An object with `encode` and `decode`, or with `encoder` and `decoder`."""


class Autoencoder(Protocol):
    def encode(self, activations: Tensor, /) -> Any: ...

    def decode(self, features: Tensor, /) -> Tensor: ...


class Study:
    """A design on a model. Results are tidy pandas frames.

    The methods share these arguments. Wherever a list is expected, a single value or an array is also accepted.

    - `terms`: Term names such as "AB" or "subject:verb". Edits also take sums such as "A+B". A label, given by name or
      as a function of the values, can be used as a term.
    - `layers`: The layers whose residual stream is read or edited, by default all.
    - `components`: Names such as "L8.H6" and "L0.MLP", or "heads" or "mlps". They are used instead of `layers`.
    - `at`: Token positions such as "B", "B+1" and -1, or "all". The default is the last token. A location is one layer
      or component at one position.
    - `together`: Make one edit at all of those locations, instead of one edit at each.
    - `coincident`: Whether to include prompts that repeat a value. By default a cyclic design excludes them.
    - `by`: Factors, labels or "gamma" (B − A on a cycle), which split the scores into groups. A dict also names their
      columns.
    - `per_prompt`: Return one row for each prompt, instead of their mean.
    - `control`: Add rows for random directions of the same norms, which the column `control` marks.

    On a design of pairs, `patch("version")` scores the corrupted prompts, and all else scores the clean ones.
    A ratio that would only measure noise is NaN, and the column `empty_reason` gives the cause.

    Args:
        model: A HookedTransformer or a TransformerBridge.
        design: The prompts.
        store: A directory in which results are saved as they finish, so that no work is repeated.
        prepend_bos: Whether prompts start with a BOS token. By default, the model's rule, which the study logs.
        mixed_widths: Accept values that take different numbers of tokens.
        whole_answers: Score every token of an answer. With False, the tokens that all answers start with join the
            prompt, and an answer is scored only until it differs from the others.
        metrics: Custom scores by name, each `function(logits, values)` for a batch of last-token logits.
        memory_gb: The memory budget in GB, beyond the weights. By default, most of the free memory.
        batch_size: The maximum number of rows in a batch.
        progress: Whether to show progress bars and status messages.
    """

    @validate_arguments
    def __init__(
        self,
        model: Model,
        design: Design,
        *,
        store: str | os.PathLike[str] | Store | None = None,
        prepend_bos: bool | None = None,
        mixed_widths: bool = False,
        whole_answers: bool = True,
        metrics: Mapping[str, Metric] | None = None,
        memory_gb: float | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        if not isinstance(design, Design):
            raise TypeError(f"Expected a Design, not a {type(design).__name__}. interact.Design(...) makes one.")
        self._design = design
        self._runner = Runner(model, store, memory_gb, batch_size, progress)
        reserve_term_memory(self._runner, design)
        user_metrics = UserMetrics(metrics, design)
        tokenizer = ModelTokenizer(model, prepend_bos, design.chat, design.chat_date)
        self._tokens = DesignTokens(self._runner, design, tokenizer, mixed_widths, whole_answers)
        self._context_factory = ContextFactory(self._runner, design, self._tokens, user_metrics)
        self._replicates: Sequence[int] = range(len(design.replicates))

    def __repr__(self) -> str:
        store = f", store={str(self._runner.store.folder)!r}" if self._runner.store else ""
        return f"Study({get_adapter(self.model).name!r}, {self.design!r}{store})"

    @property
    def model(self) -> Model:
        return self._runner.model

    @property
    def design(self) -> Design:
        return self._design

    def by_replicate(self) -> list["Study"]:
        """Split the study by replicate, if the replicates' KV caches do not fit in memory together.

        Making all calls on each of these studies first captures each replicate once, and fills the store. The same
        calls on this study are then served from it.

        Returns:
            A study for each of this process's replicates. The list is empty if all replicates fit, if there is only
            one, or if the study has no store.
        """
        _, is_within_budget = self._runner.engine.estimate_memory(map(self._tokens.get_prompts, self._replicates))
        if is_within_budget or self._runner.store is None or len(self._replicates) == 1:
            return []
        worker = get_worker_info()
        return [self._select_replicate(replicate) for replicate in self._replicates[worker.rank :: worker.count]]

    @validate_arguments
    def report(
        self, folder: str | os.PathLike[str], layers: Layers | None = None, *, deep: bool = False, seed: int = 0
    ) -> Path:
        """Run the experiments that suit the design, and write their CSV tables and a page that explains them.

        Args:
            folder: The output directory. It also serves as the store, unless the study has one.
            layers: The layers to edit, by default all.
            deep: Whether to add random directions, neurons and knockouts.
            seed: The seed of the permutations and the controls.

        Returns:
            The path of the page.

        Raises:
            ReportError: If a part of the report failed with anything but `UnsupportedError`. The page is written first.
        """
        destination = ReportDirectory(validate_path("folder", folder))
        study = copy.copy(self)
        study._runner = self._runner.with_store(destination.store)
        with study._open_call({"layers": layers, "deep": deep, "seed": seed}) as context:
            edited_layers = resolve_layers(layers, context.call.adapter.n_layers)
            tables, page_metadata = ReportRun(context, edited_layers, seed, deep).run(study, study._select_replicate(0))
        if get_worker_info().is_first:
            for store in filter(None, [self._runner.store, destination.store]):
                save_report(store, tables, context.call.cache.metadata, page_metadata)
            results = destination.load_latest()
            destination.write(results.tables, render_page(results))
        return destination.page_path

    @validate_arguments
    def prompts(self, replicate: int = 0) -> pd.DataFrame:
        """List the prompts as the model receives them.

        Args:
            replicate: The index of the replicate.

        Returns:
            One row for each prompt: its values, text, tokens and position names, and the answer tokens that are scored.
        """
        self._tokens.refresh()
        return self._tokens.build_prompt_frame(self._validate_replicate(replicate))

    @validate_arguments
    def activations(
        self,
        layer: int | None = None,
        replicate: int = 0,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        to: Positions | None = None,
    ) -> Float[Tensor, "*factors width"]:
        """Read the residual stream after a layer, or one component's output (equation 1).

        Args:
            layer: The layer. Omit it if `components` is given.
            replicate: The index of the replicate.
            at: One token position, by default the last.
            components: One component, to read instead of the residual stream.
            to: The attended positions, to read a head's attention pattern instead of its output.

        Returns:
            A tensor with one axis for each factor, then the activation's width. An incomplete design has one axis for
            its cells instead, in the order of `prompts`.
        """
        return self.terms(layer, replicate, at=at, components=components, to=to).activations

    @experiment
    def terms(
        self,
        context: Context,
        layer: int | None = None,
        replicate: int = 0,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        to: Positions | None = None,
    ) -> Terms:
        """Decompose the activations at one location into terms (equations 2 and 3).

        Args:
            layer: The layer. Omit it if `components` is given.
            replicate: The index of the replicate.
            at: One token position, by default the last.
            components: One component, to read instead of the residual stream.
            to: The attended positions, to read a head's attention pattern instead of its output.

        Returns:
            A mapping from each term's name to its tensor.
        """
        location, *others = context.resolve_locations(
            _require_layer_or_components(layer, components),
            at,
            components,
            replicate=self._validate_replicate(replicate),
        )
        if others:
            raise ValueError(
                f"The result is one tensor, but at and components select {len(others) + 1} locations. "
                "Give one position, and one layer or component."
            )
        with self._runner.show_capture_progress(self._tokens.get_prompts(replicate)):
            if to is None:
                return context.activations.read_terms(location.address).clone()
            (pattern,) = attention.get_pattern_locations([location])
            return attention.decompose_pattern(
                context, pattern.address, attention.resolve_key_positions(context, pattern.address, to)
            ).clone()

    @experiment
    def accuracy(
        self, context: Context, by: GroupBy | None = None, *, coincident: bool | None = None, per_prompt: bool = False
    ) -> pd.DataFrame:
        """Score the unedited model.

        Args:
            by: The factors or labels that group the scores.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores of each replicate.
        """
        frame_builder = FrameBuilder(context, by, per_prompt)
        return frame_builder.finalize_table("accuracy", measure_accuracy(context, coincident, frame_builder))

    @experiment
    def geometry(
        self,
        context: Context,
        terms: TermNames | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        relation: Relation | None = None,
        coincident: bool | None = None,
        permutations: int = 0,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Measure each term's mode, cluster and energy fraction (equations 5, 25 and 6).

        Args:
            terms: The terms, by default all.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            relation: The labels to measure every term against, instead of its default relation. The sum of the terms is
                then measured too, as the term "whole".
            coincident: Whether to include prompts that repeat a value.
            permutations: How many times to shuffle the order of the values, for a null band and a p-value.
            seed: The seed of the permutations.

        Returns:
            One row for each replicate, location and term, with the fractions and the null values of the first two.
        """
        names = context.terms.resolve_or_all(terms)
        fractions = geometry.TermFractions(
            context, names, relation, context.get_cell_mask(coincident), permutations, seed
        )
        return context.finalize_table(
            "geometry", geometry.measure_geometry(context, fractions, context.resolve_locations(layers, at, components))
        )

    @experiment
    def projection(
        self,
        context: Context,
        terms: TermNames | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        replicate: int = 0,
        coincident: bool | None = None,
    ) -> pd.DataFrame:
        """Project the activations, and each of `terms`, on their first two principal components (figure 1).

        Args:
            terms: The terms. By default, that of the first two factors and that of all, such as AB and ABC.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            replicate: The index of the replicate.
            coincident: Whether to include prompts that repeat a value.

        Returns:
            One row for each point, with `pc1`, `pc2`, `label` and `prompt`.
        """
        names = context.terms.resolve_or_main(terms)
        locations = context.resolve_locations(layers, at, components, replicate=self._validate_replicate(replicate))
        return context.finalize_table(
            "projection", compute_projection(context, names, locations, context.get_cell_mask(coincident))
        )

    @experiment
    def norms(
        self,
        context: Context,
        terms: TermNames | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
    ) -> pd.DataFrame:
        """Measure the mean norm of each term's vectors in each class of its relation (table 5).

        Args:
            terms: The terms, by default the interactions.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.

        Returns:
            One row for each replicate, location, term and class, with `relation`, `label` and `norm`.
        """
        return context.finalize_table(
            "norms", geometry.measure_norms(context, terms, context.resolve_locations(layers, at, components))
        )

    @experiment
    def lens(
        self,
        context: Context,
        terms: TermNames | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        relation: Relation | None = None,
        coincident: bool | None = None,
    ) -> pd.DataFrame:
        """Apply the logit lens to the centroid of each class of a term's relation.

        Args:
            terms: The terms. By default, that of the first two factors and that of all, such as AB and ABC.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            relation: The labels that define the classes, instead of each term's default relation.
            coincident: Whether to include prompts that repeat a value.

        Returns:
            One row for each replicate, location, term and class, with the top `tokens`. If all prompts of a class have
            one answer, `rank` is that of its first token in the whole vocabulary.
        """
        frame = compute_lens(
            context,
            context.terms.resolve_or_main(terms),
            relation,
            context.resolve_locations(layers, at),
            context.get_cell_mask(coincident),
        )
        return context.finalize_table("lens", frame)

    @experiment
    def ablate(
        self,
        context: Context,
        terms: TermNames | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        together: bool = False,
        control: bool = False,
        seed: int = 0,
        by: GroupBy | None = None,
        coincident: bool | None = None,
        per_prompt: bool = False,
    ) -> pd.DataFrame:
        """Subtract a term or a sum of terms from the activations, and score the model (equation 7).

        Args:
            terms: The terms, by default the interactions.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            together: Whether to edit all locations at once.
            control: Whether to add rows for random directions of the same norms.
            seed: The seed of the random directions.
            by: The factors or labels that group the scores.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores for each replicate, location and term.
        """
        locations = context.resolve_locations(layers, at, components, together)
        targets = Targets.from_design(context, coincident)
        names = context.terms.resolve_or_interactions(terms)
        specs = ablation.build_term_specs(context, equations.ablate_term, names, locations, targets)
        if control:
            cell_classes = {name: context.terms.get_cell_classes(name) for name in names}
            specs = add_controls(specs, lambda spec: cell_classes[spec.labels["term"]], seed)
        frame_builder = FrameBuilder(context, by, per_prompt)
        return frame_builder.finalize_table("ablate", run_edit_specs(context, "ablate", specs, frame_builder))

    @experiment
    def replace(
        self,
        context: Context,
        terms: TermNames | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        together: bool = False,
        by: GroupBy | None = None,
        coincident: bool | None = None,
        per_prompt: bool = False,
    ) -> pd.DataFrame:
        """Keep only the mean and a term or a sum of terms, and score the model (equation 8).

        Args:
            terms: The terms to keep. "mean" keeps the mean alone. By default, "mean" and the interactions.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            together: Whether to edit all locations at once.
            by: The factors or labels that group the scores.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores for each replicate, location and term.
        """
        locations = context.resolve_locations(layers, at, components, together)
        if terms is None:
            terms = ["mean", *context.terms.resolve_or_interactions(None)]
        names = context.terms.resolve_or_all(terms)
        targets = Targets.from_design(context, coincident)
        specs = ablation.build_term_specs(context, equations.replace_with_term, names, locations, targets)
        frame_builder = FrameBuilder(context, by, per_prompt)
        return frame_builder.finalize_table("replace", run_edit_specs(context, "replace", specs, frame_builder))

    @experiment
    def edit(
        self,
        context: Context,
        function: EditFunction | Mapping[str, EditFunction],
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        together: bool = False,
        by: GroupBy | None = None,
        coincident: bool | None = None,
        per_prompt: bool = False,
    ) -> pd.DataFrame:
        """Apply a custom edit, and score the model. The results are not stored.

        Args:
            function: `function(activations, terms)`, which returns the new activations, or a dict of such functions by
                name.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            together: Whether to edit all locations at once.
            by: The factors or labels that group the scores.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores for each replicate, location and function, whose name is in the column `edit`.
        """
        locations = context.resolve_locations(layers, at, components, together)
        specs = ablation.build_user_specs(context, function, locations, Targets.from_design(context, coincident))
        frame = run_edit_specs(context, "edit", specs, FrameBuilder(context, by, per_prompt))
        return context.call.finalize_table("edit", frame, should_store=False)

    @experiment
    def steer(
        self,
        context: Context,
        terms: TermNames | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        together: bool = False,
        deltas: OneOrMany[int] | None = None,
        alphas: OneOrMany[float] = (1.0,),
        method: str = "centroid",
        donor: "Study | None" = None,
        control: bool = False,
        seed: int = 0,
        by: GroupBy | None = None,
        coincident: bool | None = None,
        per_prompt: bool = False,
    ) -> pd.DataFrame:
        """Shift a term's relation by δ, and score the model against the answer + δ.

        Args:
            terms: The terms. By default, that of the first two factors and that of all, such as AB and ABC.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            together: Whether to edit all locations at once.
            deltas: The shifts δ. By default every nonzero shift, and with `donor` also 0.
            alphas: The steering strengths α.
            method: "centroid" (equation 10) or "pointwise" (equation 45).
            donor: A study that supplies the new vector (equation 16).
            control: Whether to add rows for random directions of the same norms.
            seed: The seed of the random directions, and of the pairing with the replicates of `donor`.
            by: The factors or labels that group the scores.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores for each replicate, location, term, δ and α, with `relation` and, unless `per_prompt`,
            `normalized_delta_m3`.
        """
        locations = context.resolve_locations(layers, at, components, together)
        frame_builder = FrameBuilder(context, by, per_prompt)
        term_relations = {
            term: steering.get_steering_relation(context, term, method) for term in context.terms.resolve_or_main(terms)
        }
        with nullcontext() if donor is None else self._open_donor(context, donor, seed) as source:
            specs = steering.build_delta_specs(
                context, term_relations, deltas, alphas, method, source, locations, coincident
            )
            if control:
                cell_classes = {
                    term: steering.get_direction_ids(context, term, term_relations[term], method)
                    for term in term_relations
                }
                specs = add_controls(specs, lambda spec: cell_classes[spec.labels["term"]], seed)
            frame = run_edit_specs(context, "steer", specs, frame_builder)
        frame["relation"] = frame.term.map({term: relation.name for term, relation in term_relations.items()})
        if not per_prompt:
            frame = frame.assign(**normalize_shifts(frame, get_score_tolerance(context.call.adapter)))
        return frame_builder.finalize_table("steer", frame)

    @experiment
    def steer_to(
        self,
        context: Context,
        relation: Relation,
        labels: OneOrMany[Value] | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        together: bool = False,
        alphas: OneOrMany[float] = (1.0,),
        answer: Callable[..., object] | None = None,
        control: bool = False,
        seed: int = 0,
        by: GroupBy | None = None,
        coincident: bool | None = None,
        per_prompt: bool = False,
    ) -> pd.DataFrame:
        """Steer prompts to each of `labels` by the difference of conditional means, and score the model.

        Prompts with another label are scored against the answer that they would have with the target label. If
        `relation` is a factor, the foil is likewise the one that they would have. Otherwise their original answer
        becomes the foil.

        Args:
            relation: The factor or labelling to steer along.
            labels: The target labels, by default all.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            together: Whether to edit all locations at once.
            alphas: The steering strengths α.
            answer: `answer(label, **values)`, which returns a prompt's answer under a target label. It is required
                unless `relation` is a factor or determines the answer.
            control: Whether to add rows for random directions of the same norms.
            seed: The seed of the random directions.
            by: The factors or labels that group the scores.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores for each replicate, location, label and α.
        """
        classes = geometry.resolve_relation(context, relation, context.get_cell_mask(coincident))
        locations = context.resolve_locations(layers, at, components, together)
        specs = steering.build_label_specs(context, classes, labels, alphas, answer, locations, coincident)
        if control:
            specs = add_controls(specs, lambda _: classes.codes, seed)
        frame_builder = FrameBuilder(context, by, per_prompt, has_label_column=True)
        return frame_builder.finalize_table("steer_to", run_edit_specs(context, "steer_to", specs, frame_builder))

    @experiment
    def transplant(
        self,
        context: Context,
        terms: TermNames | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        together: bool = False,
        donor: "Study",
        mode: str = "ablate",
        align: bool = False,
        seed: int = 0,
        by: GroupBy | None = None,
        coincident: bool | None = None,
        per_prompt: bool = False,
    ) -> pd.DataFrame:
        """Insert a donor study's term into this study's activations, and score the model.

        Args:
            terms: The terms. By default, that of the first two factors and that of all, such as AB and ABC.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            together: Whether to edit all locations at once.
            donor: The study that supplies the terms.
            mode: "ablate" substitutes the donor's term for this study's (equation 14). "replace" adds it to the mean
                alone (equation 15).
            align: Whether to first rotate the term into this study's subspace (appendix J.1). The rotation is fitted on
                70% of the replicate pairs, and only the others are scored.
            seed: The seed that pairs the replicates.
            by: The factors or labels that group the scores.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores for each replicate, location and term, with `donor_replicate`, `mode` and `aligned`.
        """
        locations = context.resolve_locations(layers, at, components, together)
        names = context.terms.resolve_or_main(terms)
        targets = Targets.from_design(context, coincident)
        with self._open_donor(context, donor, seed) as source:
            specs = build_transplant_specs(context, source, names, locations, mode, align, targets)
            frame_builder = FrameBuilder(context, by, per_prompt)
            return frame_builder.finalize_table(
                "transplant", run_edit_specs(context, "transplant", specs, frame_builder)
            )

    @experiment
    def patch(
        self,
        context: Context,
        factor: str,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        together: bool = False,
        score: str | None = None,
        by: GroupBy | None = None,
        coincident: bool | None = None,
        per_prompt: bool = False,
    ) -> pd.DataFrame:
        """Patch each prompt with its partner's activation, and score the model against the partner's answer.

        The partner has the next value of `factor` (after the last, the first), and is otherwise the same. A prompt
        whose partner is missing or excluded is not scored. In a design of pairs, each corrupted prompt gets the clean
        one's activation.

        Args:
            factor: The factor in which a prompt and its partner differ.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            together: Whether to edit all locations at once.
            score: The score. By default `logit_diff` if the design has a foil, and otherwise `log_prob`.
            by: The factors or labels that group the scores.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores for each replicate and location. `recovered` is how far `score` moves from the prompt's unedited
            run (0) to the partner's (1). It is NaN unless the partners' mean score exceeds the prompts' by two standard
            errors.
        """
        locations = context.resolve_locations(layers, at, components, together)
        return run_patching(context, factor, locations, score, by, coincident, per_prompt)

    @experiment
    def attention(
        self,
        context: Context,
        components: Components,
        terms: TermNames | None = None,
        *,
        at: Positions = -1,
        to: Positions = "all",
        coincident: bool | None = None,
    ) -> pd.DataFrame:
        """Decompose the attention patterns of heads into terms.

        Args:
            components: The heads, such as "L8.H6" or "heads".
            terms: The terms, by default all.
            at: The query positions, by default the last.
            to: The attended positions, by default all.
            coincident: Whether to include prompts that repeat a value.

        Returns:
            One row for each replicate, head, query position, term and attended position, with the mean `attention`. A
            term's `size` is its root mean square. On a full grid, a pattern's `energy_fraction` sums to 1.
        """
        locations = attention.get_pattern_locations(context.resolve_locations(None, at, components))
        frame = attention.measure_attention(
            context, context.terms.resolve_or_all(terms), locations, to, context.get_cell_mask(coincident)
        )
        return context.call.finalize_table("attention", frame)

    @experiment
    def trace(
        self,
        context: Context,
        terms: TermNames | None = None,
        *,
        at: Positions = "all",
        score: str | None = None,
        verify: int = 20,
        edges: bool | int = False,
        by: GroupBy | None = None,
        coincident: bool | None = None,
    ) -> pd.DataFrame:
        """Estimate, to first order, how removing each term from each component and position changes a score.

        An estimate is too small where the score is saturated. `patch` with `components` is exact.

        Args:
            terms: The terms, by default all.
            at: The token positions, by default all.
            score: The score. By default `logit_diff` if the design has a foil, and otherwise `log_prob`.
            verify: How many of the largest estimates in each replicate also get their exact `effect`.
            edges: How many of the largest estimates to split over the components that read the term, in further rows.
                True means 40.
            by: The factors or labels that group the prompts. Each group gets its own backward pass and rows.
            coincident: Whether to include prompts that repeat a value.

        Returns:
            One row for each replicate, component, position and term, with `estimate` and `effect`, largest first.

        Raises:
            UnsupportedError: If the gradient of `score` is only rounding noise, as that of a KL divergence is.
        """
        edge_row_count = (
            DEFAULT_EDGE_ROW_COUNT
            if unwrap_scalar(edges) is True
            else validate_minimum("edges", validate_int("edges", unwrap_scalar(edges) or 0), 0)
        )
        names = context.terms.resolve_or_all(terms)
        targets = Targets.from_design(context, coincident)
        frame_builder = FrameBuilder(context, by, per_prompt=False)
        frame = run_trace(
            context,
            names,
            at,
            context.resolve_score(score),
            validate_minimum("verify", verify, 0),
            edge_row_count,
            targets,
            frame_builder,
        )
        return context.call.finalize_table(frame_builder.get_table_name("trace"), frame)

    @experiment
    def circuit(
        self,
        context: Context,
        k: OneOrMany[int] | None = None,
        *,
        score: str | None = None,
        seed: int = 0,
        by: GroupBy | None = None,
        coincident: bool | None = None,
        per_prompt: bool = False,
    ) -> pd.DataFrame:
        """Keep the trace's top `k` heads at their positions, set all other heads to their mean, and score the model.

        MLPs are not edited. The control keeps `k` other heads, drawn at random, at the same positions.

        Args:
            k: The numbers of heads to keep. By default 5, 10, 20 and 40.
            score: The score to trace, with the same default as in `trace`.
            seed: The seed of the control.
            by: The factors or labels that group the scores.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores for each replicate and `k`, and for its control, with the kept `heads`.
        """
        head_counts = resolve_circuit_sizes(context, k)
        targets = Targets.from_design(context, coincident)
        traced = run_trace(
            context,
            context.terms.resolve_or_all(None),
            ALL_POSITIONS,
            context.resolve_score(score),
            verify_count=0,
            edge_row_count=0,
            targets=targets,
            frame_builder=FrameBuilder(context, by=None, per_prompt=False),
        )
        specs = build_circuit_specs(context, traced, head_counts, seed, targets)
        frame_builder = FrameBuilder(context, by, per_prompt)
        return frame_builder.finalize_table("circuit", run_edit_specs(context, "circuit", specs, frame_builder))

    @experiment
    def handoff(
        self,
        context: Context,
        term: TermName,
        layer: int,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        ablated_at: str | int | None = None,
        coincident: bool | None = None,
    ) -> pd.DataFrame:
        """Ablate a term at one layer, and measure the geometry of the later layers (appendix F).

        Args:
            term: The term or sum of terms to ablate.
            layer: The layer of the ablation.
            layers: The layers to measure, by default all.
            at: The token positions to measure, by default the last.
            ablated_at: The position of the ablation, by default the one that is measured.
            coincident: Whether to include prompts that repeat a value.

        Returns:
            One row for each replicate, location and term, with the fractions after the ablation, and the unedited
            model's as `baseline_…`.
        """
        name = context.terms.resolve_sum(term)
        (layer,) = resolve_layers(layer, context.call.adapter.n_layers)
        frame = measure_handoff(
            context, name, layer, ablated_at, context.resolve_locations(layers, at), context.get_cell_mask(coincident)
        )
        return context.finalize_table("handoff", frame)

    @experiment
    def attribute(
        self,
        context: Context,
        term: TermName,
        layer: int,
        *,
        at: Positions | None = None,
        by: str | FeatureDictionary = "head",
        coincident: bool | None = True,
    ) -> pd.DataFrame:
        """Compute each component's share of a term. The shares sum to 1.

        Args:
            term: A single term.
            layer: The layer after which the term is read.
            at: The token positions, by default the last.
            by: "head", or "neuron" to also split the MLPs. It may also be a dictionary for this layer's output, such as
                a sparse autoencoder. The components are then its active features, and its error.
            coincident: Whether to include prompts that repeat a value.

        Returns:
            One row for each replicate, position and component, with its `share`, largest first.
        """
        name = context.terms.resolve_single(term)
        locations = context.resolve_locations(layer, at)
        if not isinstance(by, str):
            frame = attribute_to_features(context, name, locations, by, context.get_cell_mask(coincident))
            return context.call.finalize_table("attribute", frame, should_store=False)
        frame = attribution.attribute_to_components(context, name, locations, by, context.get_cell_mask(coincident))
        return context.finalize_table("attribute" if by == "head" else "attribute_by_neuron", frame)

    @experiment
    def knockout(
        self,
        context: Context,
        term: TermName,
        layer: int,
        k: OneOrMany[int] = (1, 2, 4, 8),
        *,
        at: Positions | None = None,
        by: GroupBy = "head",
        seed: int = 0,
        coincident: bool | None = None,
        per_prompt: bool = False,
    ) -> pd.DataFrame:
        """Remove a term from only the `k` components with the largest shares, and score the model.

        Each component's output is set to that of the unedited run minus the term, so that none loses the term twice.
        The control removes the term from `k` random components.

        Args:
            term: A single term.
            layer: The layer after which the shares are measured.
            k: The numbers of components.
            at: The token positions, by default the last.
            by: The type of component, "head" or "neuron", and any factors or labels that group the scores.
            seed: The seed of the control.
            coincident: Whether to include prompts that repeat a value.
            per_prompt: Whether to return one row for each prompt.

        Returns:
            The scores for each replicate, position and `k`, and for its control.
        """
        targets = Targets.from_design(context, coincident)
        component_type, grouping = attribution.parse_knockout_by(by)
        name = context.terms.resolve_single(term)
        locations = context.resolve_locations(layer, at)
        specs = attribution.build_knockout_specs(context, name, locations, k, component_type, seed, targets)
        frame_builder = FrameBuilder(context, grouping, per_prompt)
        return frame_builder.finalize_table("knockout", run_edit_specs(context, "knockout", specs, frame_builder))

    @experiment
    def relations(
        self,
        context: Context,
        term: str,
        layer: int | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        coincident: bool | None = None,
    ) -> pd.DataFrame:
        """Rank every cyclic relation of a term's factors by its mean cluster fraction.

        Args:
            term: A single term.
            layer: The layer. Omit it if `components` is given.
            at: The token positions, by default the last.
            components: The components to use instead of `layer`.
            coincident: Whether to include prompts that repeat a value.

        Returns:
            One row for each location and relation, best first, with `cluster_fraction` and its frequencies.
        """
        locations = context.resolve_locations(_require_layer_or_components(layer, components), at, components)
        frame = relations.search_relations(
            context, context.terms.resolve_single(term), locations, context.get_cell_mask(coincident)
        )
        return context.finalize_table("relations", frame)

    @experiment
    def repeatability(
        self,
        context: Context,
        terms: TermNames | None = None,
        layers: Layers | None = None,
        *,
        at: Positions | None = None,
        components: Components | None = None,
        coincident: bool | None = None,
    ) -> pd.DataFrame:
        """Measure the fraction of each term's energy that is the same in different replicates.

        Args:
            terms: The terms, by default all.
            layers: The layers, by default all.
            at: The token positions, by default the last.
            components: The components to use instead of `layers`.
            coincident: Whether to include prompts that repeat a value.

        Returns:
            One row for each location and term, with `repeatable_fraction`.
        """
        locations = context.resolve_locations(layers, at, components)
        names = context.terms.resolve_or_all(terms)
        frame = significance.measure_repeatability(context, names, locations, context.get_cell_mask(coincident))
        return context.finalize_table("repeatability", frame)

    def _open_call(self, arguments: Mapping[str, Any]) -> AbstractContextManager[Context]:
        return self._context_factory.open_context(self._runner, self._replicates, arguments)

    @contextmanager
    def _open_donor(self, host: Context, donor: Any, seed: int) -> Iterator[Donor]:
        if not isinstance(donor, Study):
            raise TypeError(f"The donor must be a Study, not a {type(donor).__name__}. Pass Study(model, its_design).")
        with nullcontext(host) if donor is self else donor._open_call({}) as source:
            yield Donor(host, source, seed)

    def _select_replicate(self, replicate: int) -> "Study":
        study = copy.copy(self)
        study._replicates = [replicate]
        return study

    def _validate_replicate(self, replicate: int) -> int:
        replicate_count = len(self.design.replicates)
        if not 0 <= replicate < replicate_count:
            raise ValueError(f"There is no replicate {replicate}. The design has 0 to {replicate_count - 1}.")
        return replicate


def _require_layer_or_components(layer: int | None, components: Any) -> int | None:
    if layer is None and components is None:
        raise ValueError('Name a layer, or a component as in components="L8.H6".')
    return layer
