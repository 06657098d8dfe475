"""Import this before the package, and jaxtyping checks its annotations at run time, unless JAXTYPING_DISABLE=1.

Public functions that validate their arguments are exempt, so that invalid input reaches their error messages.
"""

import ast
import functools
import inspect
from collections import Counter

import jaxtyping
from jaxtyping import _import_hook as hook

VALIDATING_DECORATORS = {"validate_arguments", "experiment"}
MAX_CHECKED_CALLS = 8
"""Per function and test function. Further calls mostly repeat these for other layers, and would double the time."""

call_counts = Counter()
"""The number of calls of each function. `conftest.py` clears it before each test function."""
jaxtyped = jaxtyping.jaxtyped


class ExemptingTransformer(hook.JaxtypingTransformer):
    """Adds jaxtyping's decorator to each function that has none of `VALIDATING_DECORATORS`."""

    def visit_FunctionDef(self, node):
        if VALIDATING_DECORATORS.isdisjoint(map(ast.unparse, node.decorator_list)):
            return super().visit_FunctionDef(node)
        return self.generic_visit(node)


def check_first_calls(function=None, *, typechecker):
    """Replace `jaxtyped` by a decorator that checks only the first `MAX_CHECKED_CALLS` calls of `function`."""
    if function is None:
        return functools.partial(check_first_calls, typechecker=typechecker)
    if not inspect.isfunction(function):
        return jaxtyped(function, typechecker=typechecker)
    # Compiling a check is slow, and a nested function is decorated at every call of its parent.
    get_checked_function = functools.cache(lambda: jaxtyped(function, typechecker=typechecker))

    @functools.wraps(function)
    def call_function(*args, **kwargs):
        if jaxtyping.config.jaxtyping_disable or call_counts[function.__code__] >= MAX_CHECKED_CALLS:
            return function(*args, **kwargs)
        call_counts[function.__code__] += 1
        return get_checked_function()(*args, **kwargs)

    return call_function


if not jaxtyping.config.jaxtyping_disable:
    hook.JaxtypingTransformer = ExemptingTransformer
    jaxtyping.jaxtyped = check_first_calls
    jaxtyping.install_import_hook("interact", "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))")
