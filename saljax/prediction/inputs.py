"""Finds the images in the files and directories that the user specifies."""

import contextlib
import dataclasses
import glob
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from saljax_common.errors import PictureError, UsageError
from saljax_common.imaging import decoding, directories, provenance
from saljax_common.runtime import files
from saljax_common.runtime.parallel import map_on_threads

# Camera raw files have a TIFF or JPEG signature, but would decode only to a thumbnail.
_RAW_SUFFIXES = {".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".sr2", ".srw", ".3fr", ".thm"}


@dataclasses.dataclass(frozen=True)
class InputFiles:
    """The result of `find_inputs`.

    Attributes:
        images: Maps each image's path to its path relative to the input directory, or to its name
            if the file itself was specified. The order is deterministic.
        failures: An error message for each path that could not be searched.
        ignored_count: The number of saljax's earlier outputs that were left out of `images`.
    """

    images: dict[Path, str]
    failures: list[str]
    ignored_count: int


def find_inputs(
    paths: Sequence[Path], output_directory: Path, excluded_file: Path | None = None
) -> InputFiles:
    """Finds the images to predict, skipping hidden files, other file types and earlier outputs.

    An earlier output is an input only if the user selected it: it is in `paths` without the image
    that it was made from, or it is in a directory of `paths` that contains only outputs.

    Args:
        paths: Image files, and directories to search recursively. They may contain `*`.
        output_directory: Excluded from the search, unless it is itself in `paths`.
        excluded_file: An image that is not an input, such as the hints.

    Returns:
        The images without duplicates, and the search errors.

    Raises:
        UsageError: If there is no image.
    """
    real_output_directory = os.path.realpath(output_directory)
    failures: list[str] = []
    found_images: dict[str, tuple[Path, str]] = {}  # By absolute path.
    source_digests: dict[Path, str] = {}  # Of the outputs in `paths`.
    ignored_count = 0
    for path in itertools.chain.from_iterable(map(_expand_wildcards, paths)):
        if os.path.isdir(path):
            names, output_count = _search_directory(path, real_output_directory, failures.append)
            ignored_count += output_count
            images = [(path / name, name) for name in names]
        elif not os.path.lexists(path):
            failures.append(f"{path}: no such file or directory.")
            continue
        elif files.is_stream(path) and len(paths) == 1:
            raise UsageError(f"{path} is a pipe or a device, not a file: use --output_file.")
        else:
            images = [(path, path.name)] if _is_image(path) else []
            if images and (metadata := provenance.read_provenance(path)):
                source_digests[path] = metadata.source_digest
        for image in images:
            found_images.setdefault(os.path.abspath(image[0]), image)
    if excluded_file:
        found_images.pop(os.path.abspath(excluded_file), None)
    relative_paths = dict(found_images.values())
    if source_digests:  # As when a shell expands `photos/*` for the second time.
        input_digests = set(map_on_threads(_hash_if_readable, relative_paths))
        for path, source_digest in source_digests.items():
            if source_digest in input_digests and path in relative_paths:
                del relative_paths[path]
                ignored_count += 1
    if not relative_paths:
        location = paths[0] if len(paths) == 1 else f"these {len(paths)} paths"
        message = f"found no JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image in {location}"
        message += ", except for earlier outputs." if ignored_count else "."
        raise UsageError(" ".join(failures) or message)
    return InputFiles(relative_paths, failures, ignored_count)


def _expand_wildcards(path: Path) -> list[Path]:
    """Expands a `*` that no shell has expanded, as on Windows or in a flag file."""
    if "*" not in str(path) or os.path.lexists(path):
        return [path]
    pattern = "*".join(map(glob.escape, str(path).split("*")))
    return sorted(map(Path, glob.glob(pattern))) or [path]


def _search_directory(
    directory: Path, real_output_directory: str, on_error: Callable[[str], None]
) -> tuple[list[str], int]:
    """Returns the relative paths of the input images, and the number of outputs left out."""
    all_names = directories.walk_files(
        directory, excluded_directories=[real_output_directory], on_error=on_error
    )
    names = [name for name in sorted(all_names) if _is_image(f"{directory}/{name}")]
    originals = [name for name in names if not provenance.read_provenance(f"{directory}/{name}")]
    if originals or os.path.realpath(directory) == real_output_directory:
        return originals, len(names) - len(originals)
    return names, 0


def _hash_if_readable(path: Path) -> str | None:
    with contextlib.suppress(PictureError):
        return provenance.hash_source(path)
    return None


def _is_image(path: str | Path) -> bool:
    """Checks the suffix, so that a corrupt image is reported, and otherwise the file signature."""
    suffix = os.path.splitext(path)[1].lower()
    if not os.path.isfile(path):  # A dangling symlink is reported. Reading a FIFO would block.
        return suffix in directories.IMAGE_SUFFIXES and not os.path.exists(path)
    return suffix in directories.IMAGE_SUFFIXES or (
        suffix not in _RAW_SUFFIXES and decoding.has_image_signature(Path(path))
    )
