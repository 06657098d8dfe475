"""Attribution of a term to the heads, MLPs and neurons that write it, and knockouts of those components."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interact.anova import Clusters
from interact.errors import UnsupportedError
from interact.kernels.matmul import linear
from interact.models.adapters.base import Hook
from interact.models.components import EMBEDDING, INDEX_PREFIXES, Component
from interact.models.output_projection import compute_output_projection
from interact.runtime.results import stack_results
from interact.runtime.spec import Spec
from interact.storage.digests import derive_seed
from interact.storage.store import Columns
from interact.study.circuits.contributions import ComponentGroup
from interact.study.core.context import Context, run_measurements
from interact.study.core.locations import ActivationAddress, Location
from interact.study.core.noise import REASON_COLUMN, format_noise_reasons, get_noise_hint
from interact.study.core.targets import Targets
from interact.study.interventions.changes import Changes
from interact.study.interventions.edit_specs import build_edit_spec
from interact.validation import ensure_list, validate_choice, validate_each, validate_int

MLP_HOOKS = {"head": Hook.MLP_OUT, "neuron": Hook.NEURONS}
"""For each value of `by`, the hook at which the MLPs are read."""
KNOCKOUT_KINDS = {"head": ["head", "mlp"], "neuron": ["neuron"]}
"""For each value of `by`, the kinds of component that a knockout ranks."""
MAX_UNEXPLAINED_SHARE = 1e-3
"""The tolerance for the sum of a term's shares."""


def _list_writers(context: Context, layer: int, by: str) -> list[ComponentGroup]:
    """Return the groups that write to the residual stream up to `layer`."""
    adapter = context.call.adapter
    hooks = [Hook.HEADS, MLP_HOOKS[validate_choice("by", by, list(MLP_HOOKS))]]
    writers = [EMBEDDING, *itertools.starmap(Component, itertools.product(range(layer + 1), hooks))]
    for component in writers:
        adapter.get_hook_point(component.layer, component.hook)  # raises if the model lacks this hook
    return [ComponentGroup(adapter, component) for component in writers]


def _register_writers(context: Context, locations: list[Location], by: str) -> list[ComponentGroup]:
    """Return the writers of `locations`, which are at one layer. Register them and each layer's stream for capture."""
    layer = locations[0].address.component.layer
    writers = _list_writers(context, layer, by)
    components = [*(group.component for group in writers), *map(Component, range(layer + 1))]
    context.activations.register_reads(
        replace(location.address, component=component) for location in locations for component in components
    )
    return writers


def compute_share_direction(
    context: Context, address: ActivationAddress, term: str, keep: Bool[Tensor, "*cells"]
) -> Float[Tensor, "... d_model"]:
    """Return the tensor whose inner product with a component's `term` is its share of that term at `address`."""
    term_energy, is_noise = (array.item() for array in context.noise.measure_address(address, [term], keep))
    if is_noise or term_energy == 0:
        raise UnsupportedError(
            f"The term {term} is {'under the rounding noise' if is_noise else 'zero'} at layer "
            f"{address.component.layer} and position {address.token.name}, so nothing writes it. "
            f"{get_noise_hint(context.call.adapter)}"
        )
    term_vectors = context.activations.read_terms(address)[term]
    weights = keep.to(term_vectors).sum_to_size(term_vectors.shape[:-1]) / keep.sum().item()
    return term_vectors * weights[..., None] / term_energy


class Attribution:
    """The split of one term, at one address in the residual stream, over the upstream components."""

    def __init__(
        self,
        context: Context,
        address: ActivationAddress,
        term: str,
        by: str,
        codes: Int[np.ndarray, "*cells"] | None = None,
        is_cyclic: bool = False,
    ) -> None:
        """With the classes `codes`, neurons also get a cluster fraction, and if `is_cyclic` a main frequency."""
        self._context = context
        self._address = address
        self._term = term
        self._writers = _list_writers(context, address.component.layer, by)
        self._codes = codes
        self._is_cyclic = is_cyclic

    def compute_shares(self, keep: Bool[Tensor, "*cells"]) -> pd.DataFrame:
        """Return a row for each component, with its share of the term over the cells in `keep`, largest first."""
        direction = compute_share_direction(self._context, self._address, self._term, keep)
        frames = []
        explained_share = 0.0
        for group in self._writers:
            frames.append(self._compute_group_shares(group, direction, keep))
            explained_share += frames[-1].share.sum()
            if group.component.hook in MLP_HOOKS.values():
                self._validate_share_sum(group.component.layer, explained_share, direction)
        return pd.concat(frames).fillna({REASON_COLUMN: ""}).sort_values("share", ascending=False, kind="stable")

    def compute_removal(self, selected: pd.DataFrame) -> Changes:
        """Return the changes that subtract the term from the outputs of the components in the rows of `selected`."""
        changes = {}
        for group in self._writers:
            component = group.component
            group_rows = selected[(selected.kind == group.kind) & (selected.component_layer == component.layer)]
            if len(group_rows):
                address = self._get_address(
                    replace(component, indices=tuple(group_rows["index"].tolist()))
                    if component.hook in INDEX_PREFIXES
                    else component
                )
                changes[address] = -self._context.activations.read_terms(address)[self._term]
        return changes

    def _compute_group_shares(
        self, group: ComponentGroup, direction: Tensor, keep: Bool[Tensor, "*cells"]
    ) -> pd.DataFrame:
        """Return the share of each component of `group`, and for neurons the cluster fraction and main frequency."""
        outputs = self._context.activations.read_values(self._get_address(group.component))
        activations, matrix = compute_output_projection(
            group.adapter, group.component.layer, group.component.hook, outputs.flatten(0, -2)
        )
        term_vectors = self._extract_term(activations.view(outputs.shape))
        input_direction = direction if matrix is None else linear(direction, matrix.to(direction))
        names = group.get_names()
        by_coordinate = (term_vectors * input_direction).flatten(0, -2).sum(0)
        columns: dict[str, Any] = {
            "component": names,
            "share": by_coordinate.reshape(len(names), -1).sum(1).cpu().double().numpy(),
            "kind": group.kind,
            "component_layer": group.component.layer,
            "index": np.arange(len(names)),
        }
        if group.kind == "neuron" and self._codes is not None:
            clusters = Clusters(torch.tensor(self._codes)[None], keep, term_vectors.shape)
            is_noise = self._flag_noise_neurons(self._get_address(group.component), keep)
            fractions = clusters.fractions(term_vectors[..., None]).cluster[0].numpy()
            columns["cluster_fraction"] = np.where(is_noise, np.nan, fractions)
            if self._is_cyclic:
                frequencies = clusters.spectrum(term_vectors[..., None])[0].argmax(0).numpy() + 1.0
                columns["frequency"] = np.where(is_noise, np.nan, frequencies)
            columns[REASON_COLUMN] = format_noise_reasons(is_noise)
        return pd.DataFrame(columns)

    def _flag_noise_neurons(
        self, address: ActivationAddress, keep: Bool[Tensor, "*cells"]
    ) -> Bool[np.ndarray, " neuron"]:
        """Flag the neurons at `address` in which the term is under the noise."""
        activations = self._context.activations
        noise = self._context.noise
        terms = activations.decompose(activations.read_values(address)[..., None], address.token.seen_axes)

        def estimate_variances(is_selected: np.ndarray) -> Tensor:
            return noise.read_noise(address, summed_width=1)[1].var(0).cpu()[is_selected]

        return noise.measure_terms(terms, [self._term], keep, address.token.seen_axes, estimate_variances).is_noise[0]

    def _validate_share_sum(self, layer: int, explained_share: float, direction: Tensor) -> None:
        """Raise `UnsupportedError` unless `explained_share` equals the share of the residual stream after `layer`."""
        residual_term = self._extract_term(self._context.activations.read_values(self._get_address(Component(layer))))
        unexplained_share = (residual_term * direction).sum().item() - explained_share
        if abs(unexplained_share) <= MAX_UNEXPLAINED_SHARE:
            return
        call = self._context.call
        cause = (
            "The term may be too small for float32 sums, or this architecture's blocks do more than add to the stream."
        )
        if call.adapter.is_quantised:
            cause = "Its quantised weights round too coarsely for that. Load it without quantisation."
        if call.engine.fingerprint.has_user_hooks:
            cause = "A hook or a sparse autoencoder of yours changes the stream. Remove it for attribution."
        raise UnsupportedError(
            f"The heads and MLPs of this model do not add up to its residual stream: by layer {layer}, a share of "
            f"{unexplained_share:.2g} of {self._term} is unexplained. {cause}"
        )

    def _get_address(self, component: Component) -> ActivationAddress:
        return replace(self._address, component=component)

    def _extract_term(self, values: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        return self._context.activations.decompose(values, self._address.token.seen_axes)[self._term]


def attribute_to_components(
    context: Context, term: str, locations: list[Location], by: str, keep: Bool[Tensor, "*cells"]
) -> pd.DataFrame:
    """Return each component's share of `term` at `locations`. `by` selects whole MLPs ("head") or their neurons."""
    locations = context.filter_nonzero_locations(locations, term)
    _register_writers(context, locations, by)
    relation = context.terms.get_default_relation(term)
    codes = None if relation is None else relation.codes
    function = partial(_measure_shares, term=term, by=by, keep=keep, codes=codes, is_cyclic=context.design.cyclic)
    specs = [context.build_spec(function, location, {"term": term}) for location in locations]
    frame = stack_results(run_measurements(context, "attribute", specs))
    # Make (component_layer, index) unique for each component, so that the frame pivots to layers × heads.
    has_index = frame.kind.isin(["head", "neuron"])
    layers = frame.component_layer.mask(frame.kind == "embedding", -1)
    return frame.assign(component_layer=layers, index=frame["index"].astype("Int64").where(has_index))


def _measure_shares(context: Context, location: Location, keep: Bool[Tensor, "*cells"], **options: Any) -> Columns:
    shares = Attribution(context, location.address, **options).compute_shares(keep)
    return {column: shares[column].to_numpy() for column in shares}


def parse_knockout_by(by: Any) -> tuple[str, Any]:
    """Split a knockout's `by` into the component type ("head" or "neuron") and the grouping of the scores."""
    if isinstance(by, Mapping):
        return "head", by
    component_types = [item for item in ensure_list(by) if isinstance(item, str) and item in MLP_HOOKS]
    if len(component_types) > 1:
        raise ValueError('A knockout ranks one kind of component. Give "head" or "neuron", not both.')
    grouping = [item for item in ensure_list(by) if item is not None and item not in component_types]
    return component_types[0] if component_types else "head", grouping or None


def build_knockout_specs(
    context: Context, term: str, locations: list[Location], counts: Any, by: str, seed: int, targets: Targets
) -> list[Spec]:
    """Return specs that remove `term` from the k components with the largest shares, and from k random ones."""
    locations = context.filter_nonzero_locations(locations, term)
    writers = _register_writers(context, locations, by)
    component_count = sum(len(group.get_names()) for group in writers if group.kind in KNOCKOUT_KINDS[by])
    counts = validate_each("k", counts, validate_int)
    if not all(1 <= k <= component_count for k in counts):
        raise ValueError(f"Each k must be from 1 to {component_count}, the number of components, but k is {counts}.")

    specs = []
    for location, k, is_control in itertools.product(locations, counts, [False, True]):
        control_seed = derive_seed(seed, location.replicate) if is_control else None
        labels = {"term": term, "k": k, "control": is_control}
        arguments = {"term": term, "by": by, "k": k, "control_seed": control_seed}
        specs.append(build_edit_spec(context, _compute_knockout, location, labels, targets, **arguments))
    return specs


def _compute_knockout(
    context: Context, location: Location, term: str, by: str, k: int, control_seed: int | None
) -> Changes:
    """Remove `term` from the `k` components with the largest shares, or with `control_seed` from random ones."""
    attribution, ranking = context.call.reuse_latest(_rank_components, context, location.address, term, by)
    if control_seed is not None:
        ranking = ranking.sort_values("component").iloc[np.random.default_rng(control_seed).permutation(len(ranking))]
    return attribution.compute_removal(ranking.head(k))


def _rank_components(
    context: Context, address: ActivationAddress, term: str, by: str
) -> tuple[Attribution, pd.DataFrame]:
    attribution = Attribution(context, address, term, by)
    shares = attribution.compute_shares(context.get_cell_mask(coincident=True))
    return attribution, shares[shares.kind.isin(KNOCKOUT_KINDS[by])]
