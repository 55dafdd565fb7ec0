"""Selects the cache directories of JAX, Numba, Matplotlib and Hugging Face for the commands."""

import contextlib
import logging
import os
import platform
import stat
import tempfile
import traceback
from pathlib import Path

import platformdirs

from saljax.fingerprints import hash_source_code
from saljax_common import hashing
from saljax_common.runtime.machine import get_cpu_features


def configure_caches() -> None:
    """Sets the cache variables that the libraries read on import, unless the user has set them."""
    if not (root := find_cache_directory()):
        return
    variables: dict[str, object] = {"NUMBA_CACHE_DIR": root / "numba"}
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Code compiled for another CPU may crash on this one. Numba separates CPUs by itself.
        cpu_digest = hashing.hash_values(platform.machine(), sorted(get_cpu_features()))
        variables["JAX_COMPILATION_CACHE_DIR"] = root / "jax" / cpu_digest
        variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = 0
        variables["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] = "none"  # A corrupt one is fatal.
        if "JAX_ENABLE_COMPILATION_CACHE" not in os.environ:
            # Setting this variable enables the cache of exported functions.
            os.environ["SALJAX_CODE_DIGEST"] = hash_source_code()
    if not os.access(user_cache := platformdirs.user_cache_path(), os.W_OK):
        variables["MPLCONFIGDIR"] = root / "matplotlib"
        if not os.path.isdir(user_cache / "huggingface"):
            variables["HF_HOME"] = root / "huggingface"
    for name, value in variables.items():
        os.environ.setdefault(name, str(value))


def find_cache_directory() -> Path | None:
    """Returns the root of the caches, which it creates if necessary.

    Returns:
        The first of `SALJAX_CACHE_DIR`, the user's cache directory and a temporary directory that
        only this user can write, or None if there is none.
    """
    user_id = os.getuid() if os.name == "posix" else "user"
    default = platformdirs.user_cache_path("saljax", appauthor=False)
    fallback = Path(tempfile.gettempdir(), f"saljax-{user_id}")
    for candidate in filter(None, [os.environ.get("SALJAX_CACHE_DIR"), default, fallback]):
        with contextlib.suppress(OSError):
            root = Path(os.path.realpath(candidate))
            root.parent.mkdir(0o700, parents=True, exist_ok=True)
            if all(map(_create_private_directory, (root, root / "jax", root / "numba"))):
                return root
    return None


def _create_private_directory(directory: Path) -> bool:
    """Creates `directory`, and returns whether this user, and no other, can write or replace it."""
    directory.mkdir(0o700, exist_ok=True)
    for path in (directory, *directory.parents) if os.name == "posix" else ():
        status = path.stat()
        is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        is_sticky_parent = path != directory and status.st_mode & stat.S_ISVTX  # Such as /tmp.
        if status.st_uid not in (0, os.getuid()) or (is_shared and not is_sticky_parent):
            return False
    return os.access(directory, os.W_OK | os.X_OK)


def describe_cache_error(error: BaseException) -> str | None:
    """Returns a one-line message if `error` comes from a corrupt Numba cache entry, else None.

    Numba reports compilation errors with its own exception types, and lets those from loading an
    entry propagate.
    """
    frames = traceback.walk_tb(error.__traceback__)
    module_names = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    is_from_numba = any(name.startswith("numba.") for name in module_names)
    is_other_error = isinstance(error, ImportError) or type(error).__module__.startswith("numba.")
    return _format_advice("NUMBA_CACHE_DIR") if is_from_numba and not is_other_error else None


class CacheWarningFilter(logging.Filter):
    """Reduces JAX's warnings about unusable cache entries to one line per process.

    Attributes:
        has_warned: Whether such a warning has been logged.
    """

    has_warned = False

    def filter(self, record: logging.LogRecord) -> bool:
        """Returns whether to log `record`, whose message is replaced if it is such a warning."""
        if "persistent compilation cache entry" not in record.getMessage():
            return True
        record.msg, record.args = _format_advice("JAX_COMPILATION_CACHE_DIR"), ()
        is_first, self.has_warned = not self.has_warned, True
        return is_first


def _format_advice(variable: str) -> str:
    return f"a cache entry cannot be used: delete the directory {os.environ.get(variable)}"
