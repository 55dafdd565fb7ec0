"""SHA-256 digests of bytes, files, values and source code.

Model directories, workdirs and outputs store these digests, so their values must not change.
"""

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

_TRIPLE_QUOTED = rb'"""(?:[^"\\]++|\\.|"(?!""))*+"""'
_DOCSTRING = rb"(?<![^\n ])(?<![^\n ] )" + _TRIPLE_QUOTED + rb"(?= *(?:[\r\n#]|\Z))(?!\s*[)\]}])"
_STRING = _TRIPLE_QUOTED + rb"""|'''.*?'''|"(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'"""
_CODE_THEN_COMMENT = re.compile(
    rb"""((?:[^"'#]++|(?!%b)(?:%b|["']))*+)(?:#[^\n]*|%b)?""" % (_DOCSTRING, _STRING, _DOCSTRING),
    re.DOTALL,
)


def hash_bytes(content: bytes) -> str:
    """Returns the digest of `content`, as 64 hexadecimal digits."""
    return hash_chunks([content])


def hash_chunks(chunks: Iterable[bytes | memoryview]) -> str:
    """Returns `hash_bytes` of the concatenation of `chunks`, reading one chunk at a time."""
    state = hashlib.sha256()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()


def hash_file(path: Path) -> str:
    """Returns `hash_bytes` of the content of the file at `path`.

    Raises:
        OSError: If the file cannot be read.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_values(*values: object) -> str:
    """Returns 32 hexadecimal digits for `values`, whose `repr` must be equal in every process."""
    return hash_bytes(ascii(values).encode())[:32]


@functools.cache
def hash_source_directory(directory: Path) -> str:
    """Returns a digest of the Python code in a directory, computed once per process.

    Args:
        directory: The directory of the `.py` files. Its subdirectories are not included.

    Returns:
        64 hexadecimal digits, which depend only on what `strip_comments` keeps of each file.
    """
    paths = sorted(directory.glob("*.py"), key=str)
    return hash_bytes(strip_comments(b"\n".join(path.read_bytes() for path in paths)))


def strip_comments(source: bytes) -> bytes:
    """Removes comments, docstrings, blank lines and trailing whitespace from Python code.

    Every command runs this on the whole project, for which `ast` and `tokenize` are too slow.

    Args:
        source: Code in the project's format: a docstring is a string in triple double quotes on
            lines of its own, and an f-string does not nest its delimiter.

    Returns:
        The remaining lines, joined by line feeds.
    """
    lines = b"".join(_CODE_THEN_COMMENT.findall(source)).splitlines()
    return b"\n".join(filter(None, map(bytes.rstrip, lines)))
