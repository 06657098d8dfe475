"""Verification that a TransformerLens model has the logits of the transformers model that it was converted from."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interact.models.adapters.base import Model
from interact.models.adapters.registry import get_adapter
from interact.models.fingerprint import make_probe_tokens
from interact.models.hooks import attach_output_hooks
from interact.models.precision import compute_relative_error, compute_tolerance, perturb_by_ulp, upcast_to_float32

REFERENCE_TOKEN_COUNT = 24


class ModelConversionError(Exception):
    """Raised when a TransformerLens class cannot represent a checkpoint."""


class ReferenceLogits:
    """A transformers model's logits for a fixed prompt. Create it before the conversion: a bridge mutates the model."""

    def __init__(self, hf_model: Any) -> None:
        config = hf_model.config
        length = min(REFERENCE_TOKEN_COUNT, getattr(config, "max_position_embeddings", REFERENCE_TOKEN_COUNT))
        self._tokens = make_probe_tokens(length, config.vocab_size).to(hf_model.device)
        self._dtype = hf_model.dtype
        can_upcast = hf_model.dtype.itemsize < 4 and not getattr(hf_model, "is_quantized", False)
        # In half precision, a conversion rounds what it derives from the weights, such as Gemma's scaled embedding.
        perturbation_hooks = {
            hf_model.get_input_embeddings(): lambda embedded: perturb_by_ulp(embedded, hf_model.dtype)
        }
        with upcast_to_float32(can_upcast):
            self._logits = _center_logits(hf_model(self._tokens).logits)
            with attach_output_hooks(perturbation_hooks):
                self._rounding_error = compute_relative_error(
                    _center_logits(hf_model(self._tokens).logits), self._logits
                )

    def verify_model(self, model: Model) -> Model:
        """Return `model`. Raise `ModelConversionError` if it fails to run, or if its logits exceed the tolerance."""
        adapter = get_adapter(model)
        try:
            with adapter.upcast_to_float32():
                logit_error = compute_relative_error(_center_logits(adapter.run_forward(self._tokens)), self._logits)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AttributeError) as error:
            raise ModelConversionError(f"its forward pass fails ({error})") from error
        if logit_error > compute_tolerance(self._rounding_error, self._dtype):
            raise ModelConversionError(f"its logits differ from those of transformers by {logit_error:.1e}")
        return model


def _center_logits(logits: Float[Tensor, "1 position vocab"]) -> Float[Tensor, " logit"]:
    """Subtract each position's mean logit: no score depends on it, and GPT-2's is large enough to mask an error."""
    logits = logits.to(torch.float32)
    return (logits - logits.mean(-1, keepdim=True)).flatten()
