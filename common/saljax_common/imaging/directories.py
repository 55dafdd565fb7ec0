"""Directory traversal, shared by datasets and prediction inputs."""

import collections
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from saljax_common.errors import UsageError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"}
    | {".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm"}
)
MAX_DEPTH = 100
_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def _raise_usage_error(message: str) -> None:
    raise UsageError(message)


def list_entries(
    directory: str | Path, on_error: Callable[[str], None] = _raise_usage_error
) -> list[os.DirEntry[str]]:
    """Lists a directory, without hidden files and operating system or archiver metadata.

    Args:
        directory: The directory to list.
        on_error: Called with a one-line message if `directory` cannot be listed.

    Returns:
        The entries, sorted by name. Empty after an error.

    Raises:
        UsageError: From the default `on_error`.
    """
    try:
        with os.scandir(directory) as listing:
            entries = [entry for entry in listing if not entry.name.startswith(_IGNORED_PREFIXES)]
    except OSError as error:
        on_error(f"{directory}: {str(error.strerror).lower()}.")
        return []
    return sorted(entries, key=lambda entry: entry.name)


def walk_files(
    root: Path,
    recursive: bool = True,
    excluded_directories: Collection[str] = (),
    on_error: Callable[[str], None] = _raise_usage_error,
) -> Iterator[str]:
    """Yields the regular files and broken symlinks under a directory, but no pipes or devices.

    Symlinks are followed. Each directory is visited once, by its real path if that is under `root`.

    Args:
        root: The directory to search.
        recursive: Whether to search subdirectories.
        excluded_directories: The real paths of subdirectories to skip.
        on_error: Called with a one-line message for each directory that cannot be listed or is
            nested deeper than `MAX_DEPTH`.

    Yields:
        Paths relative to `root`.

    Raises:
        UsageError: From the default `on_error`.
    """
    pending_prefixes = collections.deque([""])
    visited_paths = set(excluded_directories) - {os.path.realpath(root)}
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        if (real_path := os.path.realpath(root / prefix)) in visited_paths:
            continue
        visited_paths.add(real_path)
        if prefix.count("/") > MAX_DEPTH:
            top_directory = root / prefix.partition("/")[0]
            on_error(f"{top_directory}: directories are nested more than {MAX_DEPTH} deep.")
            continue
        for entry in list_entries(root / prefix, on_error):
            if (entry.is_symlink() and not os.path.exists(entry)) or entry.is_file():
                yield prefix + entry.name
            elif recursive and entry.is_dir():
                if entry.is_symlink():  # Visited last, so that real paths take precedence.
                    pending_prefixes.appendleft(f"{prefix}{entry.name}/")
                else:
                    pending_prefixes.append(f"{prefix}{entry.name}/")


def has_image_suffix(name: str | Path) -> bool:
    """Returns whether the file name `name` has an image extension, in upper or lower case."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
