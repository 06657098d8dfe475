"""Timing, peak memory, and the matmul floor."""

import threading
import time
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch.nn import functional

from interact.kernels.matmul import linear
from interact.models.adapters.registry import get_adapter


def measure_seconds(function):
    """Call `function`, and return the elapsed seconds and its result."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    result = function()
    synchronize()
    return time.perf_counter() - start, result


class PeakMemory:
    """Context manager that measures added peak memory: on the GPU if there is one, else resident non-shared pages."""

    def __enter__(self):
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        self.gigabytes = 0.0
        self._start = self._get_used_bytes()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll_usage)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _poll_usage(self):
        while not self._stop.wait(0.02):
            self.gigabytes = max(self.gigabytes, (self._get_used_bytes() - self._start) / 1e9)

    @staticmethod
    def _get_used_bytes():
        if torch.cuda.is_available():
            return torch.cuda.max_memory_allocated()
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)


@dataclass
class MatmulFloor:
    """The FLOPs per token of a model's weight matmuls, and this machine's matmul rate. Estimates are in seconds."""

    layer_count: int
    block_flops: int
    kv_flops: int
    readout_flops: int
    n_heads: int
    attention_flops: int
    """FLOPs for each key that a token attends to."""
    rate: float
    """FLOP/s of the fastest kernel, at the best batch size."""
    default_rate: float
    """FLOP/s of PyTorch's default kernel, which the peers use."""
    sustained_rate: float = 0.0
    """FLOP/s of the engine's kernel over several seconds."""

    @classmethod
    def from_model(cls, model):
        adapter = get_adapter(model)
        d_model = adapter.d_model
        d_heads = adapter.n_heads * adapter.d_head
        attention = [(d_heads, d_model), (adapter.d_kv, d_model), (adapter.d_kv, d_model), (d_model, d_heads)]
        mlp = [(adapter.d_mlp, d_model)] * (2 if model.cfg.gated_mlp else 1) + [(d_model, adapter.d_mlp)]
        shapes = attention + mlp
        block = sum(2 * rows * columns for rows, columns in shapes)
        tensor_options = {"dtype": adapter.dtype, "device": adapter.device}
        # As in a real pass, there are more weights than the cache holds.
        copies = max(2, 10**8 // block)
        weights = [torch.randn(shape, **tensor_options) for shape in shapes * copies]

        def measure_rate(matmul, rows, repeats=1, trial_count=3):
            inputs = {columns: torch.randn(rows, columns, **tensor_options) for _, columns in shapes}
            repeated_weights = weights * repeats
            seconds = min(
                measure_seconds(lambda: [matmul(inputs[w.shape[1]], w).shape for w in repeated_weights])[0]
                for _ in range(trial_count)
            )
            return rows * block * copies * repeats / seconds

        sizes = (256, 512, 1024, 2048) if adapter.device.type == "cpu" else (4096, 16384)
        engine_rate, default_rate = (
            max(measure_rate(matmul, rows) for rows in sizes) for matmul in (linear, functional.linear)
        )
        repeats = max(1, round(3 * engine_rate / (sizes[-2] * block * copies)))
        return cls(
            layer_count=adapter.n_layers,
            block_flops=block,
            kv_flops=4 * d_model * adapter.d_kv,
            readout_flops=2 * d_model * adapter.d_vocab,
            n_heads=adapter.n_heads,
            attention_flops=4 * d_heads,
            rate=max(engine_rate, default_rate),
            default_rate=default_rate,
            sustained_rate=measure_rate(linear, sizes[-2], repeats, trial_count=1),
        )

    def estimate_sweep(self, row_count, layers):
        return (
            row_count
            * sum((self.layer_count - 1 - layer) * self.block_flops + self.readout_flops for layer in layers)
            / self.rate
        )

    def estimate_position_map(self, token_ids, partner_ids, layers):
        """Estimate patching at each token. Prompts share a token if their prefixes and their patches are equal."""
        length = token_ids.shape[1]
        total = 0
        for start in range(length):
            changed = (token_ids != partner_ids)[:, : start + 1].any(1)
            for position in range(start, length) if changed.any() else ():
                token_count = len(
                    np.unique(np.hstack([token_ids[:, : position + 1], partner_ids[:, : start + 1]])[changed], axis=0)
                )
                block = self.block_flops + self.attention_flops * (position + 1)
                for remaining_layers in (self.layer_count - 1 - layer for layer in layers):
                    if position < length - 1:
                        total += (
                            token_count * ((remaining_layers - 1) * block + self.kv_flops) if remaining_layers else 0
                        )
                    elif remaining_layers or start == position:
                        total += token_count * (remaining_layers * block + self.readout_flops)
        return total / self.rate

    def estimate_head_scan(self, length, row_count, layers):
        """Estimate patching each head of `layers` at the last token, which then runs from that head's layer on."""
        block = self.block_flops + self.attention_flops * length
        return (
            row_count
            * self.n_heads
            * sum((self.layer_count - layer) * block + self.readout_flops for layer in layers)
            / self.rate
        )

    def estimate_capture(self, token_ids):
        """Estimate a capture. Each distinct prefix runs once, and in the last layer only for its keys and values."""
        prefixes = len({tuple(tokens[:end]) for tokens in token_ids for end in range(1, len(tokens))})
        prefix_flops = prefixes * ((self.layer_count - 1) * self.block_flops + self.kv_flops)
        return (prefix_flops + len(token_ids) * self.layer_count * self.block_flops) / self.rate
