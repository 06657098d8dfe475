"""Attribution of a term to the features of a dictionary, such as a sparse autoencoder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interact.errors import UnsupportedError
from interact.models.precision import require_finite
from interact.runtime.results import stack_results
from interact.storage.store import Columns
from interact.study.circuits.attribution import MAX_UNEXPLAINED_SHARE, compute_share_direction
from interact.study.core.context import Context
from interact.study.core.locations import Location

ENCODE_BATCH_SIZE = 256
"""The number of prompts encoded in one batch. It is small, since a dictionary may have a million features."""


class Dictionary:
    """Wraps any object with `encode` and `decode`, or with `encoder` and `decoder`."""

    def __init__(self, autoencoder: Any) -> None:
        method_pairs: list[list[Any]] = [
            [getattr(autoencoder, name, None) for name in names]
            for names in (("encode", "decode"), ("encoder", "decoder"))
        ]
        if not (callable_pairs := [pair for pair in method_pairs if all(map(callable, pair))]):
            raise ValueError(
                'by must be "head", "neuron", or a dictionary with encode and decode, '
                f"not a {type(autoencoder).__name__}."
            )
        self._encode: Callable[[Tensor], Any] = callable_pairs[0][0]
        self._decode: Callable[[Tensor], Tensor] = callable_pairs[0][1]
        metadata = getattr(getattr(autoencoder, "cfg", None), "metadata", None)
        self._hook_name: str | None = getattr(metadata, "hook_name", None)
        self._reference_parameter = next(autoencoder.parameters(), None) if isinstance(autoencoder, nn.Module) else None

    def validate_layer(self, layer: int) -> None:
        """Raise `ValueError` if the SAELens metadata names a hook other than the residual stream after `layer`."""
        outputs = [f"blocks.{layer}.hook_{name}" for name in ("resid_post", "out")]
        inputs = [f"blocks.{layer + 1}.hook_{name}" for name in ("resid_pre", "in")]
        if self._hook_name and self._hook_name not in (*outputs, *inputs):
            raise ValueError(
                f"The dictionary was trained on {self._hook_name}. "
                f"Layer {layer} needs one for {outputs[0]} or {inputs[0]}."
            )

    def attribute_batch(
        self, residual: Float[Tensor, "prompt d_model"], direction: Float[Tensor, "prompt d_model"]
    ) -> tuple[Float[Tensor, " feature"], Int[Tensor, " feature"], Float[Tensor, "prompt d_model"]]:
        """Encode `residual` and return three tensors.

        They are each feature's Σ ⟨output, `direction`⟩ over the prompts, the number of prompts in which each feature is
        active, and the reconstruction error.
        """
        try:
            features = self._encode(
                residual if self._reference_parameter is None else residual.to(self._reference_parameter)
            )
        except RuntimeError as error:
            raise ValueError(f"The dictionary cannot encode vectors of width {residual.shape[1]}: {error}") from error
        if not isinstance(features, Tensor) or features.shape[:-1] != residual.shape[:-1]:
            raise ValueError("The dictionary's encoder must return one tensor, with a row of features for each vector.")
        with torch.enable_grad():
            features = features.detach().requires_grad_()
            decoded = self._decode(features)
            if not decoded.requires_grad:
                raise ValueError("The dictionary's decoder must have a gradient. Remove torch.no_grad from it.")
            (feature_gradient,) = torch.autograd.grad(decoded, features, direction.to(decoded))
        contributions = (features.detach().float() * feature_gradient).sum(0).to(residual)
        return contributions, (features != 0).sum(0).to(residual.device), residual - decoded.detach().to(residual)


def attribute_to_features(
    context: Context, term: str, locations: list[Location], autoencoder: Any, keep: Bool[Tensor, "*cells"]
) -> pd.DataFrame:
    """Return each feature's share of `term` at `locations`.

    The results are not cached, since a change in `autoencoder` cannot be detected.
    """
    dictionary = Dictionary(autoencoder)
    dictionary.validate_layer(locations[0].address.component.layer)
    locations = context.filter_nonzero_locations(locations, term)
    context.register_reads(locations)
    return stack_results(
        (location.labels | {"term": term}, _compute_feature_shares(context, term, location, dictionary, keep))
        for location in locations
    )


def _compute_feature_shares(
    context: Context, term: str, location: Location, dictionary: Dictionary, keep: Bool[Tensor, "*cells"]
) -> Columns:
    """Return the share of `term` of each active feature and of the reconstruction error, largest first.

    Extracting a term is linear, so there is one direction for each prompt whose inner products with any output sum to
    that output's share.
    """
    terms = context.activations.read_terms(location.address)
    direction = compute_share_direction(context, location.address, term, keep)
    with torch.enable_grad():
        probe = torch.zeros_like(terms.activations, memory_format=torch.contiguous_format, requires_grad=True)
        probe_term = context.activations.decompose(probe, location.address.token.seen_axes)[term]
        (prompt_directions,) = torch.autograd.grad(probe_term, probe, direction)
    batches = zip(
        terms.activations.flatten(0, -2).split(ENCODE_BATCH_SIZE),
        prompt_directions.flatten(0, -2).split(ENCODE_BATCH_SIZE),
        strict=True,
    )
    contributions, active_counts, errors = zip(*(dictionary.attribute_batch(*batch) for batch in batches), strict=True)
    features = torch.stack(active_counts).sum(0).nonzero()[:, 0]
    error = (torch.cat(errors).view(prompt_directions.shape) * prompt_directions).sum()
    shares = torch.cat([torch.stack(contributions).sum(0)[features], error[None]])
    require_finite(shares, "The dictionary's features")
    if abs(unexplained_share := 1 - shares.sum().item()) > MAX_UNEXPLAINED_SHARE:
        raise UnsupportedError(
            f"The features and the error leave a share of {unexplained_share:.2g} of {term} unexplained. "
            "The dictionary's decoder must be linear, with the same bias for all prompts. "
            "A very low precision can do this too."
        )
    indices = features.tolist()
    columns = {
        "component": np.array([*(f"F{index}" for index in indices), "error"], dtype=object),
        "share": shares.cpu().double().numpy(),
        "kind": np.array(["feature"] * len(indices) + ["error"], dtype=object),
        "index": np.array([*indices, -1]),
    }
    order = np.argsort(-columns["share"], kind="stable")
    return {name: column[order] for name, column in columns.items()}
