"""Matches the files in a directory of precomputed maps to the masks of a dataset."""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from saljax_common.datasets import Dataset
from saljax_common.datasets.listing import get_stem, list_image_files, list_subdirectories
from saljax_common.errors import UsageError, format_sample_list

_SUFFIX_SEPARATOR = re.compile(r"[-_. ](?=[^/]*$)")
# Suffixes of `saljax predict`'s other outputs, and of other tools' edge and fixation maps.
_NON_MAP_SUFFIX = re.compile(
    r"[-_. ](cutout|overlay|explain|edges?|contours?|boundary|fix\w*)$", re.IGNORECASE
)

Candidates = list[tuple[str, str]]
"""One image's candidate maps, as (suffix, path). The suffix follows the image's stem, or is ""."""


def find_maps_directory(directory: Path, dataset: Dataset) -> Path:
    """Finds the directory that contains a dataset's maps.

    Args:
        directory: A directory of maps, or of one subdirectory of maps per dataset.
        dataset: The dataset. Its name is matched ignoring case, but an exact match is preferred.

    Returns:
        The subdirectory with the dataset's name, or `directory` if there is none.

    Raises:
        UsageError: If `directory` is not a directory.
    """
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory of maps.")
    matches = [path for path in list_subdirectories(directory) if has_dataset_name(path, dataset)]
    return min(matches, key=lambda path: path.name != dataset.name, default=directory)


def has_dataset_name(directory: Path, dataset: Dataset) -> bool:
    """Returns whether `directory` has the name of `dataset`, ignoring case."""
    return directory.absolute().name.lower() == dataset.name.lower()


def describe_missing_maps(directory: Path, dataset: Dataset, map_names: Mapping[int, str]) -> str:
    """Returns the error message for the images that `map_names`, from `pair_maps`, lacks."""
    ids = [image_id for index, image_id in enumerate(dataset.ids) if index not in map_names]
    remedy = ", or pass --missing=skip to score the others" if map_names else ""
    return (
        f"{directory} for {dataset.name}: no map for {len(ids)} of {len(dataset)} masks: "
        f"{format_sample_list(ids)}. "
        f"Name each map after its image, as in 0001.png or 0001_RC.png{remedy}."
    )


def pair_maps(directory: Path, dataset: Dataset) -> dict[int, str]:
    """Finds at most one map for each mask of a dataset.

    Args:
        directory: The directory to search, recursively. Files that match no mask are ignored.
        dataset: The dataset.

    Returns:
        The path of each map relative to `directory`, by the index of its image.

    Raises:
        UsageError: If a mask has several maps, or the maps have different suffixes.
    """
    candidate_lists = _filter_candidates(_find_candidates(directory, dataset), dataset)
    prefix = f"{directory} for {dataset.name}"
    conflicts = [
        " or ".join(name for _, name in candidates)
        for candidates in candidate_lists
        if len(candidates) > 1
    ]
    if conflicts:
        raise UsageError(
            f"{prefix}: ambiguous maps: {format_sample_list(conflicts)}. Keep one map per image."
        )
    matches = {index: found[0] for index, found in enumerate(candidate_lists) if found}
    name_by_suffix = {suffix: name for suffix, name in matches.values() if suffix}
    if len(name_by_suffix) > 1:
        raise UsageError(
            f"{prefix}: the maps' suffixes differ, as in "
            f"{format_sample_list(list(name_by_suffix.values()))}. Keep one method per directory."
        )
    return {index: name for index, (_, name) in matches.items()}


def _find_candidates(directory: Path, dataset: Dataset) -> list[Candidates]:
    """Returns each image's candidates, under the first naming scheme that matches most images."""
    file_names = sorted(list_image_files(directory))
    best_lists: list[Candidates] = [[] for _ in dataset.ids]
    for stems in _list_naming_schemes(dataset):
        if len(set(stems)) == len(stems):
            candidate_lists = _assign_files(file_names, stems, dataset)
            if sum(map(bool, candidate_lists)) > sum(map(bool, best_lists)):
                best_lists = candidate_lists
        if all(best_lists):
            break
    return best_lists


def _list_naming_schemes(dataset: Dataset) -> list[Sequence[str]]:
    """Returns the lists of stems that the maps may have, with one stem per image.

    They are the ids, the image paths without any number of leading directories, and the ids with
    "_" instead of "/".
    """
    paths = [get_stem(dataset.get_image_name(index)).split("/") for index in range(len(dataset))]
    max_depth = max(map(len, paths))
    path_schemes = [["/".join(parts[start:]) for parts in paths] for start in range(max_depth)]
    return [dataset.ids, *path_schemes, [image_id.replace("/", "_") for image_id in dataset.ids]]


def _assign_files(
    file_names: Sequence[str], stems: Sequence[str], dataset: Dataset
) -> list[Candidates]:
    """Assigns each file to the longest stem that is a prefix of its name, up to a separator."""
    candidates_by_stem: dict[str, Candidates] = {stem: [] for stem in (*dataset.unmasked, *stems)}
    for name in file_names:
        file_stem = get_stem(name)
        separator_offsets = [match.start() for match in _SUFFIX_SEPARATOR.finditer(file_stem)]
        for end in (len(file_stem), *reversed(separator_offsets)):
            if end and file_stem[:end] in candidates_by_stem:
                candidates_by_stem[file_stem[:end]].append((file_stem[end:], name))
                break
    return [candidates_by_stem[stem] for stem in stems]


def _filter_candidates(candidate_lists: list[Candidates], dataset: Dataset) -> list[Candidates]:
    """Removes the candidates whose suffixes show that they are not the image's map."""
    suffix_counts = collections.Counter(
        suffix for candidates in candidate_lists for suffix, _ in candidates
    )

    def is_map_suffix(suffix: str) -> bool:
        if suffix[1:].isdigit():  # It is part of another image's name, unless most maps have it.
            return 2 * suffix_counts[suffix] > len(candidate_lists)
        return not _NON_MAP_SUFFIX.search(suffix)

    filtered_lists = []
    for index, candidates in enumerate(candidate_lists):
        candidates = [(suffix, name) for suffix, name in candidates if is_map_suffix(suffix)]
        filtered_lists.append(_prefer_image_extension(candidates, dataset.get_image_name(index)))
    # If any map has no suffix, a file with a suffix is not a map.
    unsuffixed_lists: list[Candidates] = [
        [(suffix, name) for suffix, name in candidates if not suffix]
        for candidates in filtered_lists
    ]
    return unsuffixed_lists if any(unsuffixed_lists) else filtered_lists


def _prefer_image_extension(candidates: Candidates, image_name: str) -> Candidates:
    """Keeps only the candidates whose suffix starts with the image's extension, if there are any.

    `saljax predict` may name the map of `a.jpg` as `a.jpg.png`. That extension is not a suffix.
    """
    extension = f".{image_name.rpartition('.')[2]}"
    matches = [
        (suffix.removeprefix(extension), name)
        for suffix, name in candidates
        if suffix.startswith(extension)
    ]
    return matches or candidates
