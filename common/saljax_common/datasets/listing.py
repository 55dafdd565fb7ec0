"""Lists, groups and hashes the image files under a directory."""

import collections
import itertools
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from saljax_common import hashing
from saljax_common.imaging import directories
from saljax_common.runtime.parallel import map_on_threads


def list_subdirectories(directory: Path) -> list[Path]:
    """Returns the immediate subdirectories of `directory`, sorted, without hidden ones.

    Raises:
        UsageError: If `directory` cannot be listed.
    """
    entries = directories.list_entries(directory)
    return [Path(entry.path) for entry in entries if os.path.isdir(entry)]


def list_image_files(directory: Path, recursive: bool = True) -> Iterator[str]:
    """Lists the files that have an image extension.

    Args:
        directory: The directory to search.
        recursive: Whether to search its subdirectories.

    Returns:
        An iterator over the paths, relative to `directory`.

    Raises:
        UsageError: During iteration, if a directory cannot be listed.
    """
    return filter(directories.has_image_suffix, directories.walk_files(directory, recursive))


def get_stem(name: str) -> str:
    """Returns the path `name` without its extension, in NFC form so that accents compare equal."""
    return unicodedata.normalize("NFC", name.rpartition(".")[0] or name)


def group_by_stem(names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Returns `names` grouped by `get_stem`, without any .bmp that duplicates a JPEG."""
    groups: dict[str, tuple[str, ...]] = collections.defaultdict(tuple)
    for name in names:
        groups[get_stem(name)] += (name,)
    for stem, group in groups.items():
        if len(group) > 1 and any(map(is_jpeg, group)):
            groups[stem] = tuple(name for name in group if not name.lower().endswith(".bmp"))
    return dict(groups)


def is_jpeg(name: str) -> bool:
    """Returns whether the file name `name` has a JPEG extension."""
    return name.lower().endswith((".jpg", ".jpeg"))


def hash_files(directory: Path, names: Iterable[str]) -> str:
    """Hashes the names and contents of files. An unreadable file counts as empty.

    Args:
        directory: The base directory, which does not affect the digest.
        names: Paths relative to `directory`. Their order affects the digest.

    Returns:
        The hexadecimal digest.
    """

    def read_files(batch: Iterable[str]) -> Iterator[bytes]:
        for name in batch:
            try:
                with open(os.path.join(directory, name), "rb", buffering=0) as file:
                    content = file.readall()
            except OSError:
                content = b""
            yield os.fsencode(f"{name}\0{len(content)}\0")
            yield content

    def hash_batch(batch: Iterable[str]) -> bytes:
        return bytes.fromhex(hashing.hash_chunks(read_files(batch)))

    # More threads would only contend for the GIL between system calls.
    return hashing.hash_chunks(map_on_threads(hash_batch, itertools.batched(names, 256), workers=4))
