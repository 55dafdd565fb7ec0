"""The manifest of a directory's outputs, which tells unchanged files from those that were edited.

It has the format of `sha256sum`, and is not hidden, so that a copy of the directory includes it.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from saljax_common import hashing
from saljax_common.runtime import files

MANIFEST_FILE = "saljax-outputs.sha256"


def is_unchanged(path: Path) -> bool:
    """Returns whether `path` is a file whose content `write_files` wrote under that name."""
    with contextlib.suppress(OSError):
        if path.is_file():
            return (hashing.hash_file(path), path.name) in _read_entries(path.parent)
    return False


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Writes files atomically, and records their digests in the manifest.

    The manifest lists both the old and the new digests until the last file is written, so that
    every file stays replaceable if the process is killed.

    Args:
        directory: The output directory.
        contents: The content of each file, by file name.

    Raises:
        OSError: If a file cannot be written.
    """
    old_entries = _read_entries(directory)
    new_entries = {(hashing.hash_bytes(content), name) for name, content in contents.items()}
    _write_entries(directory, old_entries | new_entries)
    for name, content in contents.items():
        files.write_bytes(directory / name, content)
    other_entries = {(digest, name) for digest, name in old_entries if name not in contents}
    _write_entries(directory, other_entries | new_entries)


def _read_entries(directory: Path) -> set[tuple[str, str]]:
    """Returns the manifest's pairs of a digest and a file name."""
    with contextlib.suppress(OSError):
        lines = (directory / MANIFEST_FILE).read_text("utf-8", "replace").splitlines()
        return {line.partition("  ")[::2] for line in lines}
    return set()


def _write_entries(directory: Path, entries: set[tuple[str, str]]) -> None:
    lines = (f"{digest}  {name}\n" for digest, name in sorted(entries, key=lambda pair: pair[::-1]))
    files.write_bytes(directory / MANIFEST_FILE, "".join(lines).encode())
