"""The options that the command and the scripts share. The command line is derived from their fields."""

import argparse
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import interact
from interact.validation import resolve_layers, validate_float, validate_minimum, validate_path
lazy from interact.models.devices import is_accelerator
lazy from interact.models.loading.checkpoints import Checkpoint, load_config


def option(default: Any, help: str, *, kw_only: bool = False, **argument: Any) -> Any:
    return field(default=default, kw_only=kw_only, metadata={"help": help, **argument})


def parse_layers(text: str) -> list[int]:
    """Parse a comma-separated list of layers and ranges.

    >>> parse_layers("3,12-14")
    [3, 12, 13, 14]
    """
    layers: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        span_layers = range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0)
        if not span_layers:
            raise argparse.ArgumentTypeError(f"cannot read {text!r}. Write layers as 12-23 or 3,7,11.")
        layers += span_layers
    return layers


@dataclass(frozen=True)
class ModelOptions:
    """Command-line options that select the model, its device and dtype, and the output directory."""

    model: str = option("HuggingFaceTB/SmolLM2-1.7B", "a hub name or a directory", metavar="NAME")
    revision: str | None = option(
        None, "a branch, tag or commit of --model on the hub, such as step1000", metavar="REVISION", kw_only=True
    )
    out: str = option("results", "the output directory. A repeated run resumes from its stored results", metavar="DIR")
    layers: list[int] | None = option(None, "such as 12-23 or 3,7 (default: every second one)", type=parse_layers)
    seed: int = option(0, "for every random choice", type=int)
    backend: str | None = option(
        None, "the model class (default: hooked where it is faithful)", choices=["hooked", "bridge"]
    )
    device: str | None = option(None, "such as cpu, mps or cuda:1 (default: a GPU if there is one)")
    device_map: str | None = option(None, "auto spreads the model over several GPUs")
    dtype: str | None = option(
        None,
        "(default: bfloat16 on a GPU that has it, else float32 if it fits)",
        choices=["float32", "bfloat16", "float16"],
    )
    memory_gb: float | None = option(
        None, "the memory limit beyond the weights (default: most of what is free)", type=float, metavar="GB"
    )

    field = staticmethod(option)
    """Declares an option in a subclass: its default, its help, and any further arguments for argparse."""

    @classmethod
    @contextmanager
    def from_command_line(cls, arguments: list[str] | None = None, description: str | None = None) -> Iterator[Any]:
        """Parse the command line. Inside the block, bad input ends the program with its message and no traceback."""
        parser = argparse.ArgumentParser(description=description or inspect.getdoc(cls))
        for option_field in fields(cls):
            default_help = (
                ""
                if option_field.default is None or option_field.default is False
                else f" (default: {option_field.default})"
            )
            settings = {
                **option_field.metadata,
                "help": option_field.metadata["help"] + default_help,
                "default": option_field.default,
            }
            parser.add_argument(
                settings.pop("flag", f"--{option_field.name.replace('_', '-')}"), dest=option_field.name, **settings
            )
        try:
            options = cls(**vars(parser.parse_args(arguments)))
            options.check()
            yield options
        except (ValueError, OSError, MemoryError, FloatingPointError) as error:
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            print("\nStopped. The same command resumes from here.", file=sys.stderr)
            sys.exit(130)

    def check(self) -> None:
        """Validate the options before any work is done."""
        if self.memory_gb is not None and validate_float("--memory-gb", self.memory_gb) <= 0:
            raise ValueError(f"--memory-gb must be a positive number of gigabytes, not {self.memory_gb}.")
        validate_minimum("--seed", self.seed, 0)

    @property
    def model_label(self) -> str:
        """The model's name in results: `model`, followed by "@" and `revision` if that is set."""
        return str(Checkpoint(self.model, self.revision))

    @property
    def folder(self) -> Path:
        return validate_path("--out", self.out)

    @property
    def store(self) -> Any:
        return interact.Store(self.folder / "store")

    def chosen_layers(self) -> list[int]:
        """Return the layers to run, validated against the model's configuration without loading its weights."""
        count = load_config(self.model, self.revision).num_hidden_layers
        return resolve_layers(self.layers or self._get_default_layers(count), count)

    def load(self) -> Any:
        return interact.load_model(
            self.model,
            revision=self.revision,
            backend=self.backend,
            device=self.device,
            dtype=self.dtype,
            device_map=self.device_map,
        )

    def _get_default_layers(self, count: int) -> range:
        return range(1, count, 2)


@dataclass(frozen=True)
class Options(ModelOptions):
    """Command-line options for a model on one of the paper's domains."""

    domain: str = option("weekdays", "the cycle", choices=["months", "hours", "weekdays", "music"])
    replicates: int | None = option(
        None, "variants of the prompt (default: 2 on a CPU, 10 on a GPU)", type=int, metavar="N"
    )
    layers: list[int] | None = option(
        None, "such as 12-23 or 3,7 (default: the upper half on a CPU, all on a GPU)", type=parse_layers
    )

    def design(self, control: str | None = None) -> Any:
        """Build the domain's design for the model's tokenizer, without loading its weights."""
        replicates = self.replicates
        if replicates is None:
            replicates = 10 if is_accelerator(self.device) else 2
        return interact.domain(self.domain, self.model, replicates, self.seed, control, revision=self.revision)

    def study(self, model: Any, design: Any) -> Any:
        return interact.Study(model, design, store=self.store, memory_gb=self.memory_gb)

    def _get_default_layers(self, count: int) -> range:
        return range(0 if is_accelerator(self.device) else count // 2, count)
