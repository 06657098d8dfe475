"""Temporary forward hooks, and detection of the hooks that a user has registered."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

LIBRARY_MODULE_PREFIXES = ("transformer_lens.model_bridge.", "transformers.")
"""Hooks that are defined in these modules belong to the model, and are not user hooks."""


@contextmanager
def attach_output_hooks(hooks: Mapping[nn.Module, Callable[[Tensor], Tensor | None]]) -> Iterator[None]:
    """Apply each function in `hooks` to its module's output. On exit, even by an error, remove only these hooks."""
    with ExitStack() as stack:
        for module, function in hooks.items():
            stack.enter_context(module.register_forward_hook(lambda _module, _inputs, output, f=function: f(output)))
        yield


@contextmanager
def attach_input_hooks(hooks: Mapping[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Apply each function in `hooks` to its module's single input. On exit, remove only these hooks."""
    with ExitStack() as stack:
        for module, function in hooks.items():
            stack.enter_context(module.register_forward_pre_hook(lambda _module, inputs, f=function: f(*inputs)))
        yield


def list_modules(model: nn.Module) -> list[nn.Module]:
    """List the modules of `model`, including those of a bridge's `original_model`, which is not a submodule."""
    hf_model: Any = getattr(model, "original_model", model)
    return list(dict.fromkeys([*model.modules(), *hf_model.modules()]))


def has_user_hooks(modules: list[nn.Module]) -> bool:
    """Return whether `modules` have a user's forward hook, replaced forward method or replaced hook point.

    Such code can depend on arbitrary state, so its results are never cached or stored.
    """
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(_has_user_function(module) or _has_replaced_hook_point(module) for module in modules)


def _has_user_function(module: nn.Module) -> bool:
    functions = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # Accelerate, which sets _hf_hook, replaces forward only to move tensors between devices.
    if "forward" in vars(module) and "_hf_hook" not in vars(module):
        functions.append(module.forward)
    return not all(
        str(getattr(_unwrap_hook(function), "__module__", None)).startswith(LIBRARY_MODULE_PREFIXES)
        for function in functions
    )


def _unwrap_hook(function: Any) -> Any:
    """Return the function inside a partial, or inside the `add_hook` wrapper by which the bridge links OPT's hooks."""
    if getattr(function, "__module__", None) == "transformer_lens.hook_points":
        inner_hook = inspect.getclosurevars(function).nonlocals.get("hook")
        return inner_hook if str(getattr(inner_hook, "__module__", None)).endswith(".component_setup") else function
    return getattr(function, "func", function)


def _has_replaced_hook_point(module: nn.Module) -> bool:
    """Return whether a hook point of `module` was replaced, as SAELens does to attach a sparse autoencoder."""
    hook_points = (child for name, child in module._modules.items() if name.startswith("hook_") and child is not None)
    return any(not type(child).__module__.startswith("transformer_lens.") for child in hook_points)
