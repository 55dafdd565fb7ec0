"""Datasets held by a Python sequence or a Grain source."""

import functools
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from saljax_common import hashing
from saljax_common.datasets import mask_files
from saljax_common.datasets.dataset import EncodedMaskDataset
from saljax_common.datasets.encodings import RawMask
from saljax_common.errors import UsageError, format_sample_list
from saljax_common.runtime.parallel import map_on_threads


class SequenceDataset(EncodedMaskDataset):
    """A dataset that reads the items of a random-access source, from several threads.

    It does not pickle, so a source in memory is never copied to worker processes.
    """

    def __init__(self, source: Any, mask_encoding: str) -> None:
        """Reads every item once, for its id and its digest.

        Args:
            source: Has `__len__` and `__getitem__`. An item is (image, mask), or a mapping with
                "image", "mask" and optionally "id". Each is an array, a PIL image, a path or bytes.
            mask_encoding: One of `MASK_ENCODINGS`.

        Raises:
            UsageError: If `source` is not such a sequence, or repeats an id.
        """
        # An image and its mask are requested one after the other.
        self._read_pair = functools.lru_cache(16)(functools.partial(_read_item, source))
        has_random_access = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if not has_random_access or isinstance(source, Mapping) or len(source) in (0, sys.maxsize):
            raise UsageError(
                "A dataset must be a directory, tfds:NAME, or a finite, non-empty sequence or "
                f"Grain source of image and mask pairs, got a {type(source).__name__}."
            )
        name = getattr(source, "name", None)
        self.name = name if isinstance(name, str) else "dataset"
        self.ids, digests = zip(*map_on_threads(self._hash_item, range(len(source))), strict=True)
        self.ids = list(self.ids)
        if repeated_ids := [key for key, count in Counter(self.ids).items() if count > 1]:
            raise UsageError(f"The dataset repeats the ids {format_sample_list(repeated_ids)}.")
        self._fingerprint = hashing.hash_values(*digests)
        self.set_mask_encoding(mask_encoding)

    @property
    def fingerprint(self) -> str:
        """See `Dataset.fingerprint`."""
        return self._fingerprint

    def image(self, index: int) -> Any:
        """Returns image `index` as the source holds it. See `Dataset.image`."""
        return self._read_pair(index)[1]

    def read_raw_mask(self, index: int) -> RawMask:
        """See `EncodedMaskDataset.read_raw_mask`."""
        return mask_files.read_raw_mask(self._read_pair(index)[2])

    def _hash_item(self, index: int) -> tuple[str, str]:
        image_id, *sources = self._read_pair(index)
        return image_id, hashing.hash_values(image_id, *map(_hash_image, sources))


def _read_item(source: Any, index: int) -> tuple[str, Any, Any]:
    """Returns the id, the image and the mask of item `index`. The default id is the index."""
    item = source[index]
    if isinstance(item, tuple | list) and len(item) == 2:
        item = {"image": item[0], "mask": item[1]}
    if not isinstance(item, Mapping) or any(item.get(key) is None for key in ("image", "mask")):
        description = f"the keys {list(item)}" if isinstance(item, Mapping) else type(item).__name__
        raise UsageError(
            f'Item {index} of the dataset must be (image, mask), or a dict with "image" and '
            f'"mask", got {description}.'
        )
    image_id = item.get("id", f"{index:06}")
    image_id = os.fsdecode(image_id) if isinstance(image_id, bytes) else str(image_id)
    return image_id, _to_image_source(item["image"]), _to_image_source(item["mask"])


def _to_image_source(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | bytes | Image.Image):
        return value
    array = np.asarray(value)
    fits_8_bits = array.dtype.kind == "i" and array.size and 0 <= array.min() <= array.max() < 256
    return array.astype(np.uint8) if fits_8_bits else array


def _hash_image(source: Any) -> str:
    if isinstance(source, str):  # A missing file is reported when it is decoded.
        return hashing.hash_file(Path(source)) if os.path.isfile(source) else ""
    if isinstance(source, bytes):
        return hashing.hash_bytes(source)
    array = np.asarray(source)
    return hashing.hash_chunks([f"{array.dtype} {array.shape}".encode(), array.tobytes()])
