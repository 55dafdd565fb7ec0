"""The decorator that compiles and caches this project's Numba kernels."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba

from saljax_common import hashing


def compile_kernel[Function: Callable](function: Function) -> Function:
    """Compiles a serial kernel that releases the GIL, and stores it in Numba's cache.

    Numba invalidates an entry only when the kernel's own file changes. It names the entry after
    `function.__qualname__`, so a digest of the code that the kernel can inline is appended to that.

    Args:
        function: A function that Numba can compile in nopython mode.

    Returns:
        The Numba dispatcher, which compiles or loads the kernel on its first call.
    """
    if module := inspect.getmodule(function):
        function.__qualname__ += f"_{_hash_dependencies(module)}"
    jit: Any = functools.partial(numba.njit, function, nogil=True, error_model="numpy")
    try:
        return jit(cache=True)
    except RuntimeError:  # Numba found no writable cache directory.
        return jit()


@functools.cache
def _hash_dependencies(root: ModuleType) -> str:
    """Hashes the directories of `root` and of the project modules that it uses, transitively."""
    packages, modules = {root.__name__.partition(".")[0], "saljax_common"}, [root]
    for importer in modules:
        # A package's attributes depend on which of its submodules the process has imported.
        values = [] if hasattr(importer, "__path__") else list(vars(importer).values())
        for imported in filter(None, map(inspect.getmodule, values)):
            if imported.__name__.partition(".")[0] in packages and imported not in modules:
                modules.append(imported)
    directories = {Path(module.__file__).parent for module in modules if module.__file__}
    return hashing.hash_values(*sorted(map(hashing.hash_source_directory, directories)))[:16]
