"""The eager backend (the "plain path"), which runs whole prompts through the model's forward pass under hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interact.engine.backend import Decoder, ExecutionBackend, Precision
from interact.engine.batch import Batch
from interact.engine.eager.backward import compute_eager_gradients
from interact.engine.hook_dispatcher import HookDispatcher, SiteBuffers
from interact.engine.indexing import scatter_rows
from interact.engine.interventions import Position, Site
from interact.engine.memory.budget import MemoryBudget
from interact.engine.objective import Gradient, Objective
from interact.engine.prompts import Prompts
from interact.engine.reader_inputs import dispatch_reader_inputs
from interact.engine.readout.continuations import ContinuationBatch
from interact.engine.readout.logits import LogitChunks, select_greedy_tokens
from interact.models.adapters.base import Adapter, Hook
from interact.models.hooks import attach_input_hooks, attach_output_hooks


class EagerBackend(ExecutionBackend):
    """Runs batches of equal-length prompts, so that user hooks see ordinary activations without padding."""

    def __init__(
        self, adapter: Adapter, budget: MemoryBudget, prompts: Prompts, precision: Precision, step_count: int
    ) -> None:
        super().__init__(adapter, budget, prompts, precision)
        length = prompts.max_length + step_count - 1
        attention_bytes = 24 * adapter.n_heads * length**2
        logit_bytes = 12 * adapter.d_vocab
        self.row_bytes = length * budget.estimate_token_bytes(self.dtype) + attention_bytes + logit_bytes
        self.batch_size = budget.compute_batch_size(self.row_bytes)

    def get_partitions(self) -> list[Int[np.ndarray, " _prompt"]]:
        return [np.argsort(self.prompts.lengths, kind="stable")]

    def _record_batch(self, batch: Batch, buffers: SiteBuffers) -> None:
        self._forward_batch(batch, buffers)

    def compute_logits(self, batch: Batch, continuations: ContinuationBatch) -> LogitChunks:
        logits = self._allocate_logits(len(continuations))
        for depth in np.unique(continuations.depths).tolist():
            token_indices = np.flatnonzero(continuations.depths == depth)
            answer_prefixes = continuations.answers.prefixes[continuations.nodes[token_indices], :depth]
            rows = continuations.rows[token_indices]
            scatter_rows(logits, token_indices, self._forward_batch(batch[rows], {}, answer_prefixes))
        return [logits]

    def create_decoder(self, batch: Batch) -> Decoder:
        def decode_step(active_rows: np.ndarray, generated_tokens: np.ndarray) -> np.ndarray:
            return select_greedy_tokens(
                [self._forward_batch(batch[active_rows], {}, generated_tokens, is_generating=True)]
            )

        return decode_step

    def compute_gradients(self, objective: Objective) -> Iterator[dict[Site, Gradient]]:
        return compute_eager_gradients(self, objective)

    def _capture_residuals(self, buffers: SiteBuffers) -> None:
        batch = Batch(self.get_partitions()[0])

        def run_batch(rows: slice) -> None:
            self._forward_batch(batch[rows], buffers)
            self.on_capture((rows.stop - rows.start) / len(batch))

        self.budget.run_in_batches(len(batch), self.batch_size, run_batch)

    def _allocate_logits(self, row_count: int) -> Float[Tensor, "row vocab"]:
        return torch.empty(row_count, self.adapter.d_vocab, dtype=torch.float32, device=self.adapter.device)

    def _forward_batch(
        self,
        batch: Batch,
        buffers: SiteBuffers,
        extra_tokens: Int[np.ndarray, "row step"] | None = None,
        is_generating: bool = False,
    ) -> Float[Tensor, "row vocab"]:
        """Return the logits after each prompt and its `extra_tokens`, which are edited only if `is_generating`."""
        if extra_tokens is None:
            extra_tokens = np.empty((len(batch), 0), dtype=np.int64)
        lengths = self.prompts.lengths[batch.prompt_indices]
        logits = self._allocate_logits(len(batch))
        for length in np.unique(lengths).tolist():
            rows = np.flatnonzero(lengths == length)
            tokens = np.column_stack(
                [self.prompts.get_padded_tokens(batch.prompt_indices[rows])[:, :length], extra_tokens[rows]]
            )
            prefix_length = self._get_cached_prefix_length(batch[rows], buffers, length)
            prompt_end = length - prefix_length
            width = tokens.shape[1] - prefix_length
            dispatchers = [
                HookDispatcher(
                    batch[rows], buffers, partial(_locate_tokens, batch.prompt_indices[rows], prompt_end, width)
                )
            ]
            if is_generating:
                locators = (partial(_locate_tokens, rows, index + 1, width) for index in range(prompt_end, width))
                dispatchers += [
                    HookDispatcher(batch[rows].select_additive_edits(), {}, locator) for locator in locators
                ]
            scatter_rows(logits, rows, self._compute_last_logits(torch.from_numpy(tokens), prefix_length, dispatchers))
            for dispatcher in dispatchers:
                dispatcher.check_all_fired()
        return logits

    def _get_cached_prefix_length(self, batch: Batch, buffers: SiteBuffers, length: int) -> int:
        """Return how many leading tokens of the prompts of `batch`, which all have `length` tokens, need not run."""
        return 0

    def _prepare_forward(self, tokens: Int[Tensor, "row position"], prefix_length: int) -> Callable[[], Tensor]:
        """Return the function that computes the logits of `tokens`. It is called after the hooks are attached."""
        return partial(self.adapter.run_forward, tokens)

    def _compute_last_logits(
        self, tokens: Int[Tensor, "row position"], prefix_length: int, dispatchers: list[HookDispatcher]
    ) -> Float[Tensor, "row vocab"]:
        """Run `tokens` after the first `prefix_length` with the hooks of `dispatchers`. Return last-token logits."""
        run_forward = self._prepare_forward(tokens, prefix_length)
        adapter = self.adapter
        token_count = tokens[:, prefix_length:].numel()
        with (
            self.use_precision(),
            _attach_dispatchers(adapter, dispatchers, token_count),
            adapter.restrict_logits_to_last_token(),
            _upcast_logits(adapter) if self.dtype.itemsize < 4 else nullcontext(),
        ):
            return run_forward()[:, -1]


@contextmanager
def _attach_dispatchers(adapter: Adapter, dispatchers: list[HookDispatcher], token_count: int) -> Iterator[None]:
    """Call `dispatchers` at their sites during a forward pass of `token_count` tokens."""
    hook_keys = {key for dispatcher in dispatchers for key in dispatcher.sites_by_hook}
    reader_keys = {key for key in hook_keys if adapter.shares_attention_norm(*key)}
    layer_inputs: dict[int, Tensor] = {}

    def save_layer_input(layer: int, resid_pre: Tensor) -> None:
        layer_inputs[layer] = resid_pre.reshape(token_count, -1)

    def dispatch_reader(layer: int, hook: Hook, output: Tensor) -> Tensor:
        return dispatch_reader_inputs(
            adapter, dispatchers[0], layer, hook, layer_inputs[layer], output, should_verify=True
        )

    # Hooks on one module run in the order of attachment: a reader precedes its projection's site, and its input is
    # saved after the edits at `RESID_PRE`.
    with ExitStack() as stack:
        stack.enter_context(
            attach_output_hooks({adapter.get_hook_point(*key): partial(dispatch_reader, *key) for key in reader_keys})
        )
        for layer, hook in hook_keys - reader_keys:
            attach_hooks = attach_input_hooks if hook is Hook.MLP_IN else attach_output_hooks
            callback = partial(_run_dispatchers, dispatchers, layer, hook, token_count)
            stack.enter_context(attach_hooks({adapter.get_hook_point(layer, hook): callback}))
        input_hooks = {
            adapter.get_hook_point(layer, Hook.RESID_PRE): partial(save_layer_input, layer) for layer, _ in reader_keys
        }
        stack.enter_context(attach_output_hooks(input_hooks))
        yield


@contextmanager
def _upcast_logits(adapter: Adapter) -> Iterator[None]:
    """Upcast the output layer of `adapter` to float32 for the duration of each of its calls."""
    with ExitStack() as call_stack:

        def enter_context(*_: object) -> None:
            call_stack.enter_context(adapter.upcast_output_layer())

        with (
            adapter.output_layer.register_forward_pre_hook(enter_context),
            adapter.output_layer.register_forward_hook(lambda *_: call_stack.close()),
        ):
            yield


def _locate_tokens(
    prompt_indices: Int[np.ndarray, " row"], end: int, width: int, position: Position
) -> Int[np.ndarray, " row"]:
    """Return the flat indices of `position` in a [row, `width`] batch, counting back from the column `end`."""
    return np.arange(len(prompt_indices)) * width + end + position.get_offsets(prompt_indices)


def _run_dispatchers(
    dispatchers: list[HookDispatcher], layer: int, hook: Hook, token_count: int, activation: Tensor
) -> Tensor:
    """Flatten `activation` to [`token_count`, width], pass it through `dispatchers`, and restore its shape.

    The input shape varies: heads have a separate axis, and OPT's neurons have one axis for both rows and positions.
    """
    if hook is Hook.PATTERN:
        dispatchers[0].dispatch_hook(
            layer, hook, einops.rearrange(activation, "row head query key -> (row query) (key head)")
        )
        return activation
    flat_activation = activation.reshape(token_count, -1)
    for dispatcher in dispatchers:
        flat_activation = dispatcher.dispatch_hook(layer, hook, flat_activation)
    return flat_activation.reshape(activation.shape)
