"""The abstract model interface, which hides all differences between HookedTransformer and TransformerBridge."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interact.errors import UnsupportedError
from interact.kernels.base import TensorFunction
from interact.models.adapters.rotary import LengthScaling
from interact.models.hooks import attach_input_hooks, attach_output_hooks
from interact.models.precision import upcast_to_float32

Model = Any
"""A HookedTransformer or a TransformerBridge. It cannot be a union, since TransformerLens 4 has only the second."""

RotaryEmbedding = Callable[[Int[Tensor, " row"]], tuple[Float[Tensor, "row pair"], Float[Tensor, "row pair"]]]
MLP = Callable[[Tensor, TensorFunction], Tensor]
"""Maps an MLP's input to its output. The second argument is a hook on the neuron activations."""


class Hook(StrEnum):
    """The hook points of a block in execution order, with TransformerLens's names as values.

    `PATTERN` is read-only. `QUERIES`, `KEYS` and `VALUES` are used only for gradients. The hooks that end in `_IN` are
    the residual stream as one reader receives it, before the norm: an edit there changes no other reader's input.
    The values are part of cache keys, so changing one invalidates stored results.
    """

    RESID_PRE = "hook_resid_pre"
    QUERY_IN = "hook_q_input"
    KEY_IN = "hook_k_input"
    VALUE_IN = "hook_v_input"
    QUERIES = "attn.hook_q"
    KEYS = "attn.hook_k"
    VALUES = "attn.hook_v"
    PATTERN = "attn.hook_pattern"
    HEADS = "attn.hook_z"
    MLP_IN = "ln2"
    """The input of that module, not its output."""
    NEURONS = "mlp.hook_post"
    MLP_OUT = "hook_mlp_out"
    RESID_POST = "hook_resid_post"


QKV_HOOKS = (Hook.QUERIES, Hook.KEYS, Hook.VALUES)
PROJECTION_BY_INPUT_HOOK = {Hook.QUERY_IN: Hook.QUERIES, Hook.KEY_IN: Hook.KEYS, Hook.VALUE_IN: Hook.VALUES}
"""The hooks that exist once per head, each with the hook at the output of its projection."""
NO_HEADS_REASON = "Linear attention and recurrent layers have no heads to read or edit."
MISSING_HOOK_REASONS = {
    Hook.NEURONS: "Mixtures of experts have no single set of neurons.",
    Hook.MLP_IN: "It has no MLP, or the input of its MLP is not a module boundary.",
}


@dataclass(frozen=True)
class Block:
    """A transformer block's operations, except attention itself. Each is a model's module or a `fused` kernel."""

    device: torch.device
    attn_norm: TensorFunction
    project_qkv: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
    """Returns queries, keys and values, each [1, row, head, d_head], before the rotary embedding."""
    rotary_embedding: RotaryEmbedding | None
    """Maps positions to RoPE's cosines and sines, in rotate-half layout. Blocks with equal tables share the object."""
    scale: float
    """The factor of the attention scores."""
    soft_cap: float | None
    sliding_window: int | None
    sinks: Float[Tensor, " head"] | None
    """Each head's attention sink: an extra score in the softmax, without a token or a value."""
    attn_out: TensorFunction
    """The output projection, from the concatenated heads to `d_model`."""
    attn_post_norm: TensorFunction
    mlp_norm: TensorFunction
    mlp: MLP
    mlp_post_norm: TensorFunction
    is_parallel: bool
    """Whether the MLP reads the block's input instead of the residual stream after attention."""
    residual_scale: float = 1.0


class Adapter(ABC):
    """A uniform view of the current state of a HookedTransformer or a TransformerBridge."""

    FINGERPRINT_LABEL: ClassVar[str]
    """Identifies the model class in the fingerprint's digest. Changing it invalidates all stored results."""

    def __init__(self, model: Model) -> None:
        cfg = model.cfg
        self.model = model
        self.n_layers: int = cfg.n_layers
        self.n_heads: int = cfg.n_heads
        self.n_ctx: int = cfg.n_ctx
        self.d_model: int = cfg.d_model
        self.d_head: int = cfg.d_head
        self.d_mlp: int = cfg.d_mlp or 4 * cfg.d_model
        self.d_kv: int = (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        """The width of one token's keys, or of its values, over all KV heads."""
        self.logit_soft_cap = parse_soft_cap(cfg.output_logits_soft_cap)
        self.logit_scale = 1.0
        self.residual_scale = 1.0
        """The factor of the attention and MLP outputs, before they are added to the residual stream."""
        self.length_scaling: LengthScaling | None = None
        self.output_layer = self.get_output_layer()
        self.unembedding = self.get_unembedding()
        """The output layer's weight and bias, or None if it computes anything else than their affine map."""
        if self.unembedding:
            weight, _ = self.unembedding
            self.d_vocab: int = len(weight)
            self.dtype = weight.dtype
        else:
            weight = next(self.output_layer.parameters())
            self.d_vocab = getattr(self.output_layer, "out_features", None) or cfg.d_vocab
            dtypes = (parameter.dtype for parameter in model.parameters())
            self.dtype = next(dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
        self.device = weight.device

    @cached_property
    def blocks(self) -> list[Block]:
        """Build the blocks lazily, since the eager backend also runs models that `Block` cannot describe."""
        return [self.build_block(layer) for layer in range(self.n_layers)]

    @cached_property
    def is_quantised(self) -> bool:
        """Return whether any weights have fewer than 16 bits. Their kernels' precision is independent of `dtype`."""
        return self._is_output_layer_quantised or has_quantised_weights(self.model.blocks)

    @cached_property
    def _is_output_layer_quantised(self) -> bool:
        return has_quantised_weights(self.output_layer)

    @property
    def can_upcast(self) -> bool:
        """Return whether the model is in half precision, and `upcast_to_float32` gives it float32's accuracy."""
        return self.dtype.itemsize < 4 and not self.is_quantised

    def upcast_to_float32(self) -> AbstractContextManager[Any]:
        """Return a context in which the model computes in float32, if `can_upcast` is true."""
        return upcast_to_float32(self.can_upcast)

    def upcast_output_layer(self) -> AbstractContextManager[Any]:
        """Return a context in which a half-precision output layer writes float32, so that rounding makes no ties.

        It is inactive under autograd, whose backward pass would run outside it.
        """
        can_upcast_output = self.dtype.itemsize < 4 and not self._is_output_layer_quantised
        return upcast_to_float32(can_upcast_output and not torch.is_grad_enabled())

    def apply_output_layer(self, normed: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocab"]:
        """Run the model's output module on `normed`. The logits are at least float32, and may be overwritten."""
        with self.upcast_output_layer():
            logits = self.output_layer(normed[None].to(self.device))[0]
        return logits.to(torch.promote_types(logits.dtype, torch.float32), copy=logits.requires_grad)

    def restrict_logits_to_last_token(self) -> AbstractContextManager[None]:
        """Return a context in which the forward pass computes logits for the last position only."""

        def select_last_position(normed: Tensor) -> Tensor:
            return normed[:, -1:].contiguous()

        unembed = self.model.unembed
        if getattr(unembed, "original_component", unembed) is self.output_layer and hasattr(unembed, "hook_in"):
            return attach_output_hooks(
                {unembed.hook_in: select_last_position}
            )  # the user's hooks there see every position
        return attach_input_hooks({self.output_layer: select_last_position})

    def pin_rotary_length(self, length: int) -> "Adapter":
        """Return an adapter whose blocks rotate every position as the model does in a sequence of `length` tokens."""
        return self

    def truncate_layers(self, layer_count: int) -> "Adapter":
        """Return an adapter of the same model that has only its first `layer_count` blocks."""
        if layer_count == self.n_layers:
            return self
        adapter = type(self)(self.model)
        adapter.n_layers = layer_count
        return adapter

    def get_hook_point(self, layer: int, hook: Hook) -> nn.Module:
        """Return the current module at `hook` in `layer`. It may be a user's, such as a sparse autoencoder.

        If `shares_attention_norm`, the hook has no module, and this is the one that outputs `recompute_reader`.
        """
        try:
            path = self.get_hook_path(layer, PROJECTION_BY_INPUT_HOOK.get(hook, hook))
            return attrgetter(path)(self.model.blocks[layer])
        except AttributeError:
            reason = MISSING_HOOK_REASONS.get(hook, NO_HEADS_REASON)
            raise UnsupportedError(f"Layer {layer} of this model has no {hook.value}. {reason}") from None

    def get_width(self, layer: int, hook: Hook) -> int:
        """Return the activation's width per token at `hook` in `layer`. For `PATTERN`, it is per key position."""
        self.get_hook_point(layer, hook)
        if hook is Hook.PATTERN:
            return self.n_heads
        if hook is Hook.NEURONS:
            return self.count_neurons(layer)
        if hook in (Hook.KEYS, Hook.VALUES):
            return self.d_kv
        return self.n_heads * self.d_head if hook in (Hook.HEADS, Hook.QUERIES) else self.d_model

    def shares_attention_norm(self, layer: int, hook: Hook) -> bool:
        """Return whether `hook` is the input of a reader for which the model runs no separate norm."""
        return hook in PROJECTION_BY_INPUT_HOOK

    def recompute_reader(
        self, layer: int, hook: Hook, head: int, resid: Float[Tensor, "1 token d_model"]
    ) -> Float[Tensor, "1 token width"]:
        """Apply attention's norm to `resid`, and then the projection of `head` unless `hook` is `MLP_IN`."""
        normed = self.build_attention_norm(layer)(resid)
        return normed if hook is Hook.MLP_IN else self.project_head(layer, PROJECTION_BY_INPUT_HOOK[hook], head, normed)

    def run_forward(self, tokens: Int[Tensor, "prompt position"]) -> Float[Tensor, "prompt _position vocab"]:
        """Return the logits of the model's native forward pass on `tokens`."""
        tokens = tokens.to(self.model.cfg.device)
        # Without an explicit mask, TransformerLens infers one, and treats a BOS token as padding.
        return self.model(tokens, attention_mask=torch.ones_like(tokens))

    def run_with_kv_cache(
        self, tokens: Int[Tensor, "prompt position"], cached_length: int, kv_cache: Any
    ) -> tuple[Tensor, Any]:
        """Run `tokens` after the `cached_length` tokens in transformers' `kv_cache`. Return logits and the cache."""
        raise UnsupportedError("Only a TransformerBridge has the KV cache of transformers.")

    def wrap_mlp_module(self, layer: int) -> MLP:
        """Wrap the MLP module of `layer` as an `MLP` function, for a class that has no fused kernel."""
        module = self.model.blocks[layer].mlp

        def run_mlp(normed: Tensor, neuron_hook: TensorFunction) -> Tensor:
            hooks = {} if neuron_hook is identity else {self.get_hook_point(layer, Hook.NEURONS): neuron_hook}
            with attach_output_hooks(hooks):
                output = module(normed)
            return output[0] if isinstance(output, tuple) else output  # a router's scores may follow

        return run_mlp

    @property
    def unsupported_reason(self) -> str | None:
        """Return why the tree backend cannot run this model, if that is known without running it."""
        if not all(hasattr(block, "attn") for block in self.model.blocks):
            return "some of its layers keep a recurrent state instead of attention"
        if (embedding_type := self.model.cfg.positional_embedding_type) in ("alibi", "shortformer"):
            return f"the fast path does not support {embedding_type} positional embeddings"
        return None

    @property
    @abstractmethod
    def name(self) -> str:
        """Return the value of the `model` column in results."""

    @property
    @abstractmethod
    def is_processed(self) -> bool:
        """Return whether the weights were folded or centred."""

    @abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Return the settings that, with the weights, determine the model's output."""

    @abstractmethod
    def build_block(self, layer: int) -> Block: ...

    @abstractmethod
    def build_attention_norm(self, layer: int) -> TensorFunction:
        """Return the norm before the attention of `layer`, or `identity` if the norms follow the sublayers."""

    @abstractmethod
    def project_head(
        self, layer: int, hook: Hook, head: int, normed: Float[Tensor, "1 token d_model"]
    ) -> Float[Tensor, "1 token d_head"]:
        """Return the activation of `head` at `hook`, which is one of `QKV_HOOKS`, without running the hook point."""

    @abstractmethod
    def embed_tokens(
        self, tokens: Int[Tensor, " row"], positions: Int[Tensor, " row"]
    ) -> Float[Tensor, "row d_model"]: ...

    @abstractmethod
    def get_output_layer(self) -> nn.Module:
        """Return the module that maps the final norm's output to logits."""

    @abstractmethod
    def get_unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None] | None:
        """Return the weight and bias of `output_layer`, or None if it is adapted, quantised, replaced or hooked."""

    @abstractmethod
    def get_hook_path(self, layer: int, hook: Hook) -> str:
        """Return the dotted attribute path from the block of `layer` to the hook point of `hook`."""

    @abstractmethod
    def count_neurons(self, layer: int) -> int: ...

    @abstractmethod
    def get_output_matrix(self, layer: int, hook: Hook) -> Float[Tensor, "width d_model"]:
        """Return `W_O` of `layer` if `hook` is `HEADS`, and `W_out` if it is `NEURONS`."""

    @abstractmethod
    def get_post_norm(self, layer: int, hook: Hook) -> TensorFunction:
        """Return the norm after the output projection of `hook`, as in Gemma and OLMo, or else `identity`."""


def has_quantised_weights(module: nn.Module) -> bool:
    """Return whether any matrix of `module` has a packed dtype or is a tensor subclass."""
    packed_dtypes = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)
    has_subclass = any(type(weight.data) is not Tensor for weight in module.parameters())
    tensors = (*module.parameters(), *module.buffers())
    return has_subclass or any(tensor.dtype in packed_dtypes and tensor.ndim >= 2 for tensor in tensors)


def make_full_width_norm(norm: TensorFunction) -> TensorFunction:
    """Wrap `norm` so that it normalises the concatenation of all heads as one vector."""
    return lambda heads: norm(heads.flatten(-2)).view_as(heads)


def identity(activation: Tensor) -> Tensor:
    return activation


def parse_soft_cap(cap: float | None) -> float | None:
    """Return `cap` if it is positive, and otherwise None. TransformerLens encodes "no soft cap" as −1."""
    return float(cap) if cap and cap > 0 else None
