"""Datasets of image-mask pairs, read in the same way for training and evaluation."""

import os
from types import ModuleType
from typing import Any

from saljax_common.datasets.dataset import Dataset
from saljax_common.datasets.directories import open_directory_dataset, open_stated_dataset
from saljax_common.datasets.encodings import MASK_ENCODINGS
from saljax_common.datasets.id_lists import IdList
from saljax_common.datasets.sequences import SequenceDataset
from saljax_common.errors import UsageError


def open_dataset(
    source: Any = None,
    need_pictures: bool = True,
    *,
    mask_encoding: str = "auto",
    image_dir: str | os.PathLike[str] | None = None,
    mask_dir: str | os.PathLike[str] | None = None,
    ids: IdList | None = None,
) -> Dataset:
    """Opens a dataset. Its files are paired, and only a sample of its masks is decoded.

    Args:
        source: A directory in a supported layout; `tfds:NAME`; a Grain source or a sequence of
            (image, mask) pairs or of dicts with those keys; or a `Dataset`, which is returned
            unchanged.
        need_pictures: If False, a directory of masks without images is accepted, which is enough
            for scoring precomputed maps.
        mask_encoding: Which mask values are salient: "binary" (above 128), "labels" (all but 0 and
            the void label 255), "soft" (as they are) or "inverted" (dark ones). "auto" decides
            between the first two.
        image_dir: With `mask_dir`, and instead of `source`, the images of a dataset in any layout.
        mask_dir: Their masks, which are paired with them by stem.
        ids: For directories, the ids to use, or the path of a text file with one on each line.

    Returns:
        The dataset, sorted by id unless `source` is a sequence.

    Raises:
        UsageError: If there are no pairs, a mask has no image, a pairing is ambiguous, or "auto"
            cannot decide the encoding.

    >>> import saljax
    >>> dataset = saljax.open_dataset("my_masks")
    >>> len(dataset), sorted(dataset[0])
    (4, ['id', 'image', 'mask'])
    """
    if mask_encoding not in MASK_ENCODINGS:
        raise UsageError(
            f"mask_encoding must be one of {', '.join(MASK_ENCODINGS)}, got {mask_encoding!r}."
        )
    if image_dir is not None or mask_dir is not None:
        if source is not None:
            raise UsageError("Pass either a dataset, or image_dir and mask_dir, not both.")
        return open_stated_dataset(image_dir, mask_dir, need_pictures, mask_encoding, ids)
    is_path = isinstance(source, str | os.PathLike)
    if is_path and not os.fspath(source).startswith("tfds:"):
        return open_directory_dataset(source, need_pictures, mask_encoding, ids)
    if ids is not None:
        raise UsageError("ids applies only to a dataset directory, or to image_dir and mask_dir.")
    if is_path:
        address = os.fspath(source).removeprefix("tfds:")
        return import_tfds_module().open_tfds(address, mask_encoding)
    if not isinstance(source, Dataset):
        return SequenceDataset(source, mask_encoding)
    if mask_encoding not in ("auto", source.mask_encoding):
        raise UsageError(
            f"{source.name} is open with mask_encoding={source.mask_encoding!r}, not "
            f"{mask_encoding!r}; pass mask_encoding to open_dataset."
        )
    return source


def import_tfds_module() -> ModuleType:
    """Imports and returns `saljax_common.datasets.tfds`, which is slow to import.

    Raises:
        UsageError: If array_record or tensorflow-datasets is missing, as on some platforms.
    """
    try:
        from array_record.python import array_record_module

        from saljax_common.datasets import tfds
    except ImportError as error:
        raise UsageError(
            f"TFDS needs array_record and tensorflow-datasets ({error}): install them, or pass the "
            "dataset as a directory."
        ) from error
    return tfds
