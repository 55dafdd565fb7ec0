"""Detects how a directory arranges its images and masks."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from saljax_common.datasets.listing import (
    get_stem,
    group_by_stem,
    is_jpeg,
    list_image_files,
    list_subdirectories,
)
from saljax_common.errors import UsageError, format_sample_list
from saljax_common.imaging.provenance import read_provenance

# Words in a directory's name that identify its content.
_IMAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "im", "src", "jpegimages", "photos", "pictures"}
)
_MASK_WORDS = frozenset(
    {"mask", "masks", "gt", "gts", "groundtruth", "truth", "pixelwisegt"}
    | {"annotation", "annotations", "label", "labels"}
)
_EXCLUDED_WORDS = frozenset(
    {"edge", "edges", "contour", "boundary", "fixation", "fixations", "eye", "box"}
)
_MASK_SUFFIX = re.compile(r"[-_.](mask|gt|seg|segmentation|label|jpe?g|png)$", re.IGNORECASE)
_MASK_DIRECTORY_SUFFIX = re.compile(r"[-_ ](masks?|gt)$", re.IGNORECASE)
_MAX_SEARCH_DEPTH = 3

FilesById = dict[str, tuple[str, ...]]


class Layout(NamedTuple):
    """The candidate files for each id, as paths relative to the dataset's directory.

    Attributes:
        images: The image files of each id. Empty for a dataset of masks only.
        masks: The mask files of each id.
        has_annotator_overlays: Whether each mask file is a copy of the image on which one
            annotator painted the objects.
    """

    images: FilesById
    masks: FilesById
    has_annotator_overlays: bool = False


def find_layout(root: Path, require_images: bool) -> Layout:
    """Finds the single dataset in a directory.

    Args:
        root: The directory. The dataset may be up to three levels below it, as after extracting
            an archive.
        require_images: If False, a directory of masks without images is accepted.

    Returns:
        The candidate files. An id may still have no image, or several files.

    Raises:
        UsageError: If `root` contains no dataset or several, or cannot be listed.
    """
    if layout := _detect_mirrored_layout(root):
        return layout
    directories = [root]
    for _ in range(_MAX_SEARCH_DEPTH + 1):
        layouts = {path: layout for path in directories if (layout := _detect_layout(root, path))}
        if layouts:
            return _get_single_layout(root, layouts)
        directories = [child for path in directories for child in list_subdirectories(path)]
    if layouts := _detect_sibling_layouts(root):
        return _get_single_layout(root, layouts)
    if not require_images and (layout := _detect_mask_only_layout(root)):
        return layout
    raise UsageError(
        f"{root} contains no images with masks: expected directories such as images/ and masks/ "
        "with files of the same stem, or x.jpg next to an x.png that saljax did not predict. "
        "For another layout, pass --image_dir and --mask_dir."
    )


def build_stated_layout(root: Path, image_directory: Path | None, mask_directory: Path) -> Layout:
    """Pairs the files of two directories by stem.

    Args:
        root: The directory to which the layout's paths are relative.
        image_directory: The images, or None for a dataset of masks only.
        mask_directory: The masks. If it is `image_directory`, a mask is `x_mask.png` beside an
            image `x`, or else `x.png` beside `x.jpg`.

    Raises:
        UsageError: If a directory cannot be listed.
    """
    masks = _list_files_by_id(root, mask_directory)
    if image_directory is None:
        return Layout({}, masks)
    images = _list_files_by_id(root, image_directory)
    if image_directory == mask_directory:
        masks = {key: names for key, names in masks.items() if _MASK_SUFFIX.search(key)}
        if not masks:
            return _detect_mixed_layout(root, {"": mask_directory}, True) or Layout(images, {})
    if mask_directory.is_relative_to(image_directory):
        images = _exclude_files(images, masks)
    elif image_directory.is_relative_to(mask_directory):
        masks = _exclude_files(masks, images)
    return _pair_files(images, masks)


def _exclude_files(files: FilesById, excluded_files: FilesById) -> FilesById:
    excluded_names = set(excluded_files.values())
    return {key: names for key, names in files.items() if names not in excluded_names}


def _get_single_layout(root: Path, layouts: dict[Path, Layout]) -> Layout:
    if len(layouts) > 1:
        raise UsageError(
            f"{root} contains several datasets; pass one of {format_sample_list(sorted(layouts))}."
        )
    return next(iter(layouts.values()))


def _detect_sibling_layouts(root: Path) -> dict[Path, Layout]:
    """Returns the layouts of `NAME/` beside `NAME_mask/`, as in HRSOD, at or below `root`."""

    def find_pairs(parent: Path) -> dict[Path, Path]:
        children = list_subdirectories(parent)
        pairs = {parent / _MASK_DIRECTORY_SUFFIX.sub("", path.name): path for path in children}
        return {key: path for key, path in pairs.items() if key != path and key in children}

    pairs = {}
    for parent in (root, *list_subdirectories(root)):
        pairs.update(find_pairs(parent))
    if not pairs and os.access(root.parent, os.R_OK):
        pairs = {key: path for key, path in find_pairs(root.parent).items() if key == root}
    return {key: _build_separate_layout(root, key, path) for key, path in pairs.items()}


def _detect_layout(root: Path, directory: Path) -> Layout | None:
    """Returns the layout of the dataset directly in `directory`, if there is one."""
    children = sorted(list_subdirectories(directory))
    if example_directories := [child for child in children if (child / "src_color").is_dir()]:
        return _build_overlay_layout(root, example_directories)
    image_directories = _select_directories(children, "images")
    mask_directories = _select_directories(children, "masks")
    if image_directories and mask_directories:
        for candidates in (image_directories, mask_directories):
            if len(candidates) > 1:
                raise UsageError(
                    f"{directory}: ambiguous directories: {format_sample_list(candidates)}. "
                    "Keep one of them there, or pass --image_dir and --mask_dir."
                )
        return _build_separate_layout(root, image_directories[0], mask_directories[0])
    if layout := _detect_mixed_layout(root, {"": directory}):
        return layout
    if len(image_directories) == 1:
        return _detect_mixed_layout(root, {"": image_directories[0]}, recursive=True)
    # THUR15K has one directory per category, and the categories reuse the same stems.
    names = ("Src", "Imgs") if directory.name.lower().startswith("thur") else ("Src",)
    categories = [child / name for child in children for name in names if (child / name).is_dir()]
    return _detect_mixed_layout(root, {f"{path.parent.name}/": path for path in categories})


def _detect_mirrored_layout(root: Path) -> Layout | None:
    """Returns the layout if `root` is `images/NAME` and its masks are in `masks/NAME`."""
    image_directory = Path(os.path.abspath(root))
    if image_directory.parent.name.lower() not in _IMAGE_WORDS:
        return None
    parents = _select_directories(list_subdirectories(image_directory.parents[1]), "masks")
    candidates = [path for parent in parents if (path := parent / image_directory.name).is_dir()]
    if len(candidates) != 1:
        return None
    return _build_separate_layout(root, image_directory, candidates[0])


def _detect_mixed_layout(
    root: Path, directories_by_prefix: dict[str, Path], recursive: bool = False
) -> Layout | None:
    """Returns the layout if each directory has `x.jpg` next to `x.png`. Prefixes start the ids."""
    images: FilesById = {}
    masks: FilesById = {}
    for prefix, directory in directories_by_prefix.items():
        for stem, names in _list_files_by_id(root, directory, recursive).items():
            if jpeg_names := tuple(filter(is_jpeg, names)):
                images[prefix + stem] = jpeg_names
            png_names = (name for name in names if name.lower().endswith(".png"))
            if mask_names := tuple(name for name in png_names if not read_provenance(root / name)):
                masks[prefix + stem] = mask_names
    layout = _pair_files(images, masks)
    # Most masks must have an image: teaser.jpg and teaser.png among other PNGs are not a dataset.
    return layout if 2 * len(images.keys() & masks.keys()) > len(masks) else None


def _detect_mask_only_layout(root: Path) -> Layout | None:
    """Returns the layout if `root` has one mask subdirectory, or is itself a flat one."""
    children = list_subdirectories(root)
    if len(mask_directories := _select_directories(children, "masks")) == 1:
        return Layout({}, _list_files_by_id(root, mask_directories[0]))
    names = [] if children else list(list_image_files(root))
    has_predictions = any(map(is_jpeg, names)) and any(
        read_provenance(root / name) for name in names
    )
    if all(map(is_jpeg, names)) or has_predictions:
        return None
    return Layout({}, _list_files_by_id(root, root))


def _build_separate_layout(root: Path, image_directory: Path, mask_directory: Path) -> Layout:
    # The PASCAL-S archive also contains other datasets.
    if (mask_directory / "pascal").is_dir() and (mask_directory / "bruce").is_dir():
        image_directory, mask_directory = image_directory / "pascal", mask_directory / "pascal"
    return _pair_files(
        _list_files_by_id(root, _skip_wrapper_directories(image_directory)),
        _list_files_by_id(root, _skip_wrapper_directories(mask_directory)),
    )


def _build_overlay_layout(root: Path, example_directories: list[Path]) -> Layout:
    """Returns the layout of SED1 and SED2: `NAME/src_color/` and `NAME/human_seg/`."""
    layout = Layout({}, {}, has_annotator_overlays=True)
    for directory in example_directories:
        key = get_stem(f"{directory.name}.")
        if image_names := sum(_list_files_by_id(root, directory / "src_color").values(), ()):
            layout.images[key] = image_names
        overlay_directory = directory / "human_seg"
        if overlay_directory.is_dir() and (overlays := _list_files_by_id(root, overlay_directory)):
            layout.masks[key] = tuple(sorted(sum(overlays.values(), ())))
    return layout


def _select_directories(directories: Iterable[Path], content_type: str) -> list[Path]:
    """Returns the `directories` of `content_type`, preferring object masks to instance masks."""
    paths = [path for path in directories if _classify_directory(path) == content_type]
    return [path for path in paths if "instance" not in path.name.lower()] or paths


def _classify_directory(directory: Path) -> str | None:
    """Returns "images", "masks" or None, according to the words in the directory's name."""
    words = re.findall("[a-z]+", directory.name.lower())
    if _EXCLUDED_WORDS.intersection(words):
        return None
    if _MASK_WORDS.intersection(words):
        return "masks"
    return "images" if _IMAGE_WORDS.intersection(words) else None


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descends while `directory` has exactly one subdirectory and no images."""
    for _ in range(_MAX_SEARCH_DEPTH):
        if any(list_image_files(directory, recursive=False)):
            break
        if len(children := list_subdirectories(directory)) != 1:
            break
        directory = children[0]
    return directory


def _list_files_by_id(root: Path, directory: Path, recursive: bool = True) -> FilesById:
    """Groups the image files in `directory` by stem, as paths relative to `root`."""
    path = os.path.relpath(directory, root) if directory.drive == root.drive else directory
    prefix = f"{path}/".removeprefix("./")
    groups = group_by_stem(list_image_files(directory, recursive))
    for stem, names in groups.items():
        groups[stem] = tuple(prefix + name for name in names)
    return groups


def _pair_files(images: FilesById, masks: FilesById) -> Layout:
    """Moves `x_mask.png` to the id `x` in `masks`, unless an image is itself named `x_mask`."""
    for mask_id in [key for key in masks if key not in images]:
        if (image_id := _MASK_SUFFIX.sub("", mask_id)) in images:
            masks[image_id] = masks.get(image_id, ()) + masks.pop(mask_id)
    return Layout(images, masks)
