"""Datasets stored as a directory of image files."""

import functools
import itertools
import os
from pathlib import Path

import numpy as np

from saljax_common.datasets import mask_files
from saljax_common.datasets.dataset import EncodedMaskDataset
from saljax_common.datasets.encodings import RawMask
from saljax_common.datasets.id_lists import IdList, select_ids
from saljax_common.datasets.layouts import Layout, build_stated_layout, find_layout
from saljax_common.datasets.listing import hash_files
from saljax_common.errors import PictureError, UsageError, format_sample_list
from saljax_common.runtime import files

_SEPARATOR = "\0"  # Joins several annotators' file names: a string uses less memory than a tuple.


class DirectoryDataset(EncodedMaskDataset):
    """A dataset that reads its files on demand, and holds only their names in memory.

    Attributes:
        root: The dataset's directory.
    """

    def __init__(self, root: Path, layout: Layout, mask_encoding: str) -> None:
        """Creates the dataset of a validated `layout` under `root`, in `mask_encoding`."""
        self.root = root
        self.name = root.name or "dataset"
        self.ids = sorted(layout.masks)
        self.unmasked = sorted(layout.images.keys() - layout.masks.keys())
        self.has_images = bool(layout.images)
        self._image_names = [layout.images[key][0] for key in self.ids if self.has_images]
        self._mask_names = [_SEPARATOR.join(layout.masks[key]) for key in self.ids]
        self._has_annotator_overlays = layout.has_annotator_overlays
        self.set_mask_encoding("binary" if layout.has_annotator_overlays else mask_encoding)

    @functools.cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        """See `Dataset.fingerprint`."""
        mask_names = (name for names in self._mask_names for name in names.split(_SEPARATOR))
        return hash_files(self.root, itertools.chain(self._image_names, mask_names))

    def image(self, index: int) -> str:
        """Returns the path of image `index`. See `Dataset.image`."""
        if not self.has_images:
            raise PictureError(f"{self.root} contains masks but no images.")
        return self._get_path(self._image_names[index])

    def get_image_name(self, index: int) -> str:
        """See `Dataset.get_image_name`."""
        return self._image_names[index] if self.has_images else self.ids[index]

    def get_mask_name(self, index: int) -> str:
        """Returns the path of mask `index`, or that of its first annotation."""
        return self._get_path(self._mask_names[index].partition(_SEPARATOR)[0])

    def read_raw_mask(self, index: int) -> RawMask:
        """See `EncodedMaskDataset.read_raw_mask`."""
        paths = [self._get_path(name) for name in self._mask_names[index].split(_SEPARATOR)]
        if self._has_annotator_overlays:
            return RawMask(mask_files.read_majority_mask(paths, self.image(index)) * np.uint8(255))
        return mask_files.read_raw_mask(paths[0])

    def _get_path(self, name: str) -> str:
        return os.path.join(self.root, name)


def open_directory_dataset(
    directory: str | os.PathLike[str],
    require_images: bool = True,
    mask_encoding: str = "auto",
    ids: IdList | None = None,
) -> DirectoryDataset:
    """Pairs the images and masks under a directory.

    Args:
        directory: A directory in a supported layout.
        require_images: If False, a directory of masks without images is accepted.
        mask_encoding: One of `MASK_ENCODINGS`.
        ids: The subset to open, if any.

    Returns:
        The dataset.

    Raises:
        UsageError: If there are no pairs, a mask has no image, or a pairing or the encoding is
            ambiguous.
    """
    root = Path(os.path.abspath(files.to_local_path(directory)))
    if not str(directory) or not root.is_dir():
        raise UsageError(f"The dataset {str(directory)!r} is not a directory or tfds:NAME.")
    layout = find_layout(root, require_images)
    return DirectoryDataset(
        root, _select_pairs(directory, layout, require_images, ids), mask_encoding
    )


def open_stated_dataset(
    image_dir: str | os.PathLike[str] | None,
    mask_dir: str | os.PathLike[str] | None,
    require_images: bool,
    mask_encoding: str,
    ids: IdList | None,
) -> DirectoryDataset:
    """Pairs the images and masks of two directories, whatever their names and locations.

    Args:
        image_dir: The directory of the images.
        mask_dir: The directory of the masks. It may be `image_dir`, or lie inside it.
        require_images: If False, `image_dir` may be None.
        mask_encoding: One of `MASK_ENCODINGS`.
        ids: The subset to open, if any.

    Returns:
        The dataset, which is named after the directory that contains both.

    Raises:
        UsageError: If a directory is missing, or as for `open_directory_dataset`.
    """
    if mask_dir is None or (image_dir is None and require_images):
        raise UsageError("--image_dir and --mask_dir must be given together.")
    paths = {}
    for name, directory in {"image_dir": image_dir, "mask_dir": mask_dir}.items():
        if directory is not None:
            paths[name] = Path(os.path.abspath(files.to_local_path(directory)))
            if not str(directory) or not paths[name].is_dir():
                raise UsageError(f"{name}={directory} is not a directory.")
    root = paths["mask_dir"].parent
    if image_dir is not None:
        has_one_drive = paths["image_dir"].drive == paths["mask_dir"].drive
        root = Path(os.path.commonpath(paths.values())) if has_one_drive else root
    layout = build_stated_layout(root, paths.get("image_dir"), paths["mask_dir"])
    return DirectoryDataset(
        root, _select_pairs(mask_dir, layout, require_images, ids), mask_encoding
    )


def _select_pairs(
    directory: str | os.PathLike[str], layout: Layout, require_images: bool, ids: IdList | None
) -> Layout:
    """Restricts `layout` to `ids`, and checks that each mask has exactly one image."""
    if not layout.masks:
        raise UsageError(f"{directory} contains no masks.")
    require_images = require_images or bool(layout.images)
    if ids is not None:
        selected_ids = select_ids(ids, layout.masks)
        layout = layout._replace(
            images={key: layout.images[key] for key in selected_ids & layout.images.keys()},
            masks={key: layout.masks[key] for key in selected_ids},
        )
    unpaired_masks = sorted(
        names[0] for key, names in layout.masks.items() if key not in layout.images
    )
    if unpaired_masks and require_images:
        raise UsageError(
            f"{directory}: no image has the stem of the mask {format_sample_list(unpaired_masks)}. "
            "Add or rename the images, or remove those masks."
        )
    candidates = [layout.images.get(key, ()) for key in layout.masks]
    if not layout.has_annotator_overlays:
        candidates += layout.masks.values()
    if conflicts := sorted(" or ".join(sorted(names)) for names in candidates if len(names) > 1):
        raise UsageError(
            f"{directory}: ambiguous files: {format_sample_list(conflicts)}. Keep one of each."
        )
    return layout
