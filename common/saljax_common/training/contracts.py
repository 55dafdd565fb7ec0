"""Error messages for a custom function that violates its contract."""

import contextlib
import functools
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from saljax_common.errors import SaljaxError, UsageError

_LIBRARY_PREFIXES = ("jax", "flax", "optax", "numpy", "contextlib", "saljax", "deepshallow_jax")


def get_function_name(function: Any) -> str:
    """Returns the name of a user's `function`, or the `repr` of a value that is not callable."""
    while isinstance(function, functools.partial):
        function = function.func
    if not callable(function):
        return repr(function)
    return getattr(function, "__name__", type(function).__name__)


def format_shapes(value: Any) -> str:
    """Returns the dtype and shape of each array in `value`, and the type of anything else."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict of {format_shapes(list(value.values()))}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(format_shapes, value))})"
    return "None" if value is None else type(value).__name__


@contextlib.contextmanager
def report_errors(contract: str, *ignored_types: type[Exception]) -> Iterator[None]:
    """Converts an exception in a user's function to a `UsageError`.

    Args:
        contract: The start of the message, which names the function and the expected shapes.
        *ignored_types: Exception types that the caller reports itself.

    Yields:
        None.

    Raises:
        UsageError: If the block raises. The original exception is its cause.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (SaljaxError, MemoryError, *ignored_types)):
            raise
        summary = str(error).strip().partition("\n")[0]
        location = ""
        for frame, line_number in traceback.walk_tb(error.__traceback__):
            if not frame.f_globals.get("__name__", "").startswith(_LIBRARY_PREFIXES):
                location = f" at {frame.f_code.co_filename}:{line_number}"
        raise UsageError(
            f"{contract}; it raised {type(error).__name__}{location}: {summary}"
        ) from error
