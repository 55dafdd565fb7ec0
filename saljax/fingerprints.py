"""Digests of saljax's code and matting params, which identify what produced a stored result."""

import functools
import os
from pathlib import Path

import bsfe_jax
import deepshallow_jax
import saljax_common
from saljax import registry
from saljax_common import hashing


@functools.cache
def hash_source_code() -> str:
    """Returns 16 hexadecimal digits that identify saljax's code, wherever it is installed.

    Comments and docstrings do not affect the digest.
    """
    directories: list[Path] = []
    for package in (__file__, saljax_common.__file__, bsfe_jax.__file__, deepshallow_jax.__file__):
        walk = os.walk(os.path.dirname(package))
        directories += sorted(Path(path) for path, _, names in walk if "__init__.py" in names)
    return hashing.hash_values(*map(hashing.hash_source_directory, directories))[:16]


@functools.cache
def hash_matting_params() -> str:
    """Returns 16 hexadecimal digits that identify the bundled matting network's params."""
    from saljax_common import serialization  # Deferred, because it imports NumPy.

    return hashing.hash_file(registry.MATTING_DIRECTORY / serialization.WEIGHTS_FILE)[:16]
