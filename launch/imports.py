"""Implements --import, which runs a user's code before a command, to register custom parts."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

from saljax_common import hashing
from saljax_common.errors import UsageError


def import_user_code(source: str) -> None:
    """Imports a module or a Python file, unless it is already imported.

    The current directory, or the file's, is searched after the installed packages, so that a file
    such as `random.py` cannot shadow a library.

    Args:
        source: A module's name, or the path of a file that ends in `.py`.

    Raises:
        UsageError: If there is no such module or file. An error in the code itself propagates.
    """
    # Exported functions are keyed by saljax's source alone, which no longer identifies all code.
    os.environ.pop("SALJAX_CODE_DIGEST", None)
    if source.endswith(".py"):
        return _import_file(source)
    message = f"--import={source} is not an importable module or a file that ends in .py."
    if not all(map(str.isidentifier, source.split("."))):
        raise UsageError(message)
    _extend_search_path(Path.cwd())
    try:
        importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            raise UsageError(message) from error
        raise


def _import_file(source: str) -> None:
    path = Path(source).resolve()
    if not path.is_file():
        raise UsageError(f"--import={source}: no such file.")
    _extend_search_path(path.parent)
    name = path.stem
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if not spec or Path(spec.origin or "").resolve() != path:  # The stem is not the file's name.
        name = f"imported_{hashing.hash_values(str(path))[:8]}"
        spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _extend_search_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
