"""Exported functions, which a later process runs without tracing them or importing Flax.

JAX's compilation cache is keyed by the lowered module, so it saves the compilation but
not the tracing. An entry here stores that module, as `jax.export` serializes it.
"""

import contextlib
import functools
import importlib
import os
import pickle
import threading
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from saljax_common import hashing
from saljax_common.runtime import files
from saljax_common.runtime.machine import count_usable_cores

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")
_CPU_COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # XLA's default leaves AVX-512 unused.


def jit_with_export_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `jax.jit(function)`, with its exports stored in JAX's compilation cache directory.

    Exports are stored only on a CPU, and only if the environment variable `SALJAX_CODE_DIGEST`
    identifies all code that `function` calls. The commands set it.

    Args:
        function: A picklable pure function. The cache key covers only its name and bound arguments.

    Returns:
        A thread-safe function of pytrees of arrays that are already on their devices.
    """
    code_digest, lock = os.environ.get("SALJAX_CODE_DIGEST"), threading.Lock()
    if jax.default_backend() != "cpu":
        return jax.jit(function)
    if not (code_digest and jax.config.jax_enable_compilation_cache):
        return jax.jit(function, compiler_options=_CPU_COMPILER_OPTIONS)
    # JAX imports this when it lowers an export, which may be on any thread. Python raises an error
    # if another thread then imports a SciPy package too.
    importlib.import_module("scipy.linalg")
    executables: dict[Any, Callable[..., Any]] = {}

    def run_executable(*arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        signature = tree, tuple((leaf.shape, leaf.dtype, leaf.sharding) for leaf in leaves)
        with lock:
            if signature not in executables:
                key = _compute_key(code_digest, function, signature)
                executables[signature] = _load_executable(key, function, arguments)
        return executables[signature](*arguments)

    return run_executable


@functools.cache
def _get_versions() -> list[str]:
    return [metadata.version(name) for name in _LIBRARIES]


def _compute_key(code_digest: str, function: Callable[..., Any], signature: Any) -> str:
    settings = sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS"), jax.local_devices()
    pickled = pickle.dumps(function)
    # XLA partitions an executable's loops for the cores that the process may run on.
    core_count = count_usable_cores()
    return hashing.hash_values(
        code_digest, pickled, signature, settings, core_count, _get_versions()
    )


def _load_executable(key: str, function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
    """Compiles the export stored under `key`. A missing or corrupt entry is created again."""
    path = Path(jax.config.jax_compilation_cache_dir, f"{key}.export")
    if serialized := _read_entry(path):
        return _compile_export(key, serialized, arguments)
    serialized = bytes(jax.export.export(jax.jit(function))(*arguments).serialize())
    executable = _compile_export(key, serialized, arguments)
    with contextlib.suppress(OSError):  # A full or read-only directory only disables the cache.
        files.write_bytes(path, _compute_checksum(path, serialized) + b"\n" + serialized)
    return executable


def _compile_export(key: str, serialized: bytes, arguments: Any) -> Callable[..., Any]:
    call: Any = functools.partial(jax.export.deserialize(bytearray(serialized)).call)
    call.__name__ = key  # JAX puts the name of the function in that of its cache file.
    return jax.jit(call).lower(*arguments).compile(_CPU_COMPILER_OPTIONS)


def _read_entry(path: Path) -> bytes | None:
    """Returns the export at `path` if its checksum matches; otherwise deletes its executables."""
    with contextlib.suppress(OSError):
        checksum, _, serialized = path.read_bytes().partition(b"\n")
        if checksum == _compute_checksum(path, serialized):
            return serialized
    with contextlib.suppress(OSError):
        for executable_path in _find_executables(path):
            executable_path.unlink()
    return None


def _compute_checksum(path: Path, serialized: bytes) -> bytes:
    """Hashes an export together with its executables, which JAX neither verifies nor replaces."""
    contents = map(Path.read_bytes, _find_executables(path))
    return hashing.hash_chunks([serialized, *contents]).encode()


def _find_executables(path: Path) -> list[Path]:
    return sorted(set(path.parent.glob(f"*{path.stem}*")) - {path})
