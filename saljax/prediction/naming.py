"""Assigns output paths that collide neither with each other nor with the user's images."""

import collections
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePath

from saljax.prediction.inputs import InputFiles
from saljax_common import hashing
from saljax_common.imaging import decoding, provenance


def assign_output_paths(
    inputs: InputFiles, output_directory: Path, suffixes: Sequence[str], ignore_case: bool = False
) -> dict[Path, list[Path]]:
    """Assigns each input image one output path for each suffix.

    An image gets the first base name without a collision among these candidates: its stem (`a`);
    its file name (`a.jpg`); the same two under its path relative to the inputs' common ancestor;
    a name with a digest. If two images collide, both advance to their next candidate.

    Args:
        inputs: The inputs of all shards, so that every shard assigns the same paths.
        output_directory: The directory in which the inputs' subdirectories are mirrored.
        suffixes: The strings to append to the base name, such as `_mask.png`.
        ignore_case: Whether the file system is case-insensitive.

    Returns:
        Each input path's output paths, in the order of `suffixes`.
    """
    # Paths are strings until the end, because `Path` objects would take most of the time.
    resolve_directory = functools.cache(os.path.realpath)

    def normalize_path(path: str | Path) -> str:
        directory, name = os.path.split(path)
        real_path = os.path.join(resolve_directory(directory), name)
        return unicodedata.normalize("NFC", real_path).casefold() if ignore_case else real_path

    link_targets = [os.path.realpath(path) for path in inputs.images if os.path.islink(path)]
    input_paths = {*map(normalize_path, inputs.images), *map(normalize_path, link_targets)}
    input_directories = {resolve_directory(os.path.dirname(path)) for path in inputs.images}

    @functools.cache
    def get_distinct_paths() -> dict[Path, PurePath]:
        absolute_paths = [Path(os.path.abspath(path)) for path in inputs.images]
        return dict(zip(inputs.images, strip_common_ancestor(absolute_paths), strict=True))

    def make_candidate_paths(path: Path, attempt: int) -> dict[str, str]:
        """Returns each output path, with its normalized form."""
        relative_path = inputs.images[path] if attempt < 2 else str(get_distinct_paths()[path])
        subdirectory, name = os.path.split(relative_path)
        if attempt in (0, 2):
            name = os.path.splitext(name)[0]
        elif attempt > 3:
            name += "-" + hashing.hash_values(relative_path, attempt)[:8]
        directory = os.path.join(output_directory, subdirectory)
        targets = (os.path.join(directory, _make_file_name(name, suffix)) for suffix in suffixes)
        return {target: normalize_path(target) for target in targets}

    @functools.cache
    def is_user_image(target: str) -> bool:
        """Returns whether `target` is an image in an input directory, and is not an output."""
        return (
            resolve_directory(os.path.dirname(target)) in input_directories
            and os.path.isfile(target)
            and decoding.has_image_signature(Path(target))
            and not provenance.read_provenance(target)
        )

    attempts = dict.fromkeys(inputs.images, 0)
    candidates = {path: make_candidate_paths(path, 0) for path in attempts}
    while True:
        use_counts = collections.Counter(
            itertools.chain(input_paths, *(targets.values() for targets in candidates.values()))
        )
        colliding_inputs = [
            path
            for path, targets in candidates.items()
            if any(use_counts[key] > 1 or is_user_image(target) for target, key in targets.items())
        ]
        if not colliding_inputs:
            return {path: list(map(Path, targets)) for path, targets in candidates.items()}
        for path in colliding_inputs:
            attempts[path] += 1
            candidates[path] = make_candidate_paths(path, attempts[path])


def strip_common_ancestor(paths: Sequence[PurePath]) -> list[PurePath]:
    """Makes absolute file paths relative to their deepest common directory.

    Paths on different Windows drives or shares have none, and start with their drive's name.
    """
    components = zip(*(path.parent.parts for path in paths), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, components)))
    return [
        PurePath(*path.parts[depth:])
        if depth
        else PurePath(re.sub(r"\W+", "_", path.anchor).strip("_"), *path.parts[1:])
        for path in paths
    ]


def _make_file_name(name: str, suffix: str) -> str:
    """Returns `name + suffix`. Above 255 bytes, `name` is truncated and its digest appended."""
    if len(os.fsencode(name + suffix)) > 255:
        name = f"{os.fsencode(name)[:230].decode(errors='ignore')}-{hashing.hash_values(name)[:8]}"
    return name + suffix
