"""The `Dataset` interface, which is independent of the storage format."""

import abc
import logging
from collections.abc import Iterator, Sequence
from typing import SupportsIndex, TypedDict

import numpy as np

from saljax_common import imaging
from saljax_common.datasets import encodings, mask_files
from saljax_common.datasets.encodings import SALIENT_THRESHOLD, Mask, MaskDecoder, RawMask
from saljax_common.errors import PictureError
from saljax_common.runtime.parallel import map_on_threads

MIN_SAMPLED_MASKS, MAX_SAMPLED_MASKS = 16, 64
MAX_SAMPLED_PIXELS = 50_000_000
"""The limits on the sample of non-empty masks from which a dataset's encoding is inferred."""


class ImageMaskPair(TypedDict):
    """One decoded example.

    Attributes:
        id: Its entry in `Dataset.ids`.
        image: Upright sRGB, uint8 [H, W, 3].
        mask: Bool [H, W], where True is salient; or float32 in [0, 1] if the masks are soft.
    """

    id: str
    image: np.ndarray
    mask: Mask


class Dataset(abc.ABC):
    """A thread-safe sequence of images and their masks.

    It is picklable, and `dataset[index]` is a decoded `ImageMaskPair`, so it is a Grain source.

    Attributes:
        name: The name shown in tables and messages.
        ids: The sorted ids of the pairs: each image's stem, prefixed by its subdirectory if any.
        unmasked: The ids of the images that were skipped because they have no mask.
        has_images: False for a directory that contains only masks.
        mask_encoding: How its masks are read: "binary", "labels", "soft" or "inverted".
    """

    name: str
    ids: Sequence[str]
    unmasked: Sequence[str] = ()
    has_images: bool = True
    mask_encoding: str = "binary"

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: SupportsIndex) -> ImageMaskPair:
        index = range(len(self))[index]
        return ImageMaskPair(
            id=self.ids[index], image=imaging.read_rgb(self.image(index)), mask=self.mask(index)
        )

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, {len(self)} pairs)"

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A digest of the files' names and contents, independent of location and timestamps."""

    @abc.abstractmethod
    def image(self, index: int) -> mask_files.EncodedImage:
        """Returns image `index` without decoding it: a file path, or the file's bytes.

        Raises:
            PictureError: If the dataset has no images, or the image's record is unreadable.
        """

    @abc.abstractmethod
    def read_stored_mask(self, index: int) -> Mask:
        """Reads mask `index` at its stored size, ignoring its image's EXIF orientation.

        Returns:
            Bool [H, W], where True is salient; or float32 in [0, 1] if the masks are soft.

        Raises:
            PictureError: If the mask cannot be decoded or binarized.
        """

    def log_mask_encoding(self) -> None:
        """Logs how the masks are read. A job calls it once, after checking its arguments."""
        description = encodings.DESCRIPTIONS[self.mask_encoding]
        message = "%s: mask_encoding=%s (%s)"
        logging.getLogger("saljax").info(message, self.name, self.mask_encoding, description)

    def get_image_name(self, index: int) -> str:
        """Returns the path of image `index` relative to the dataset, or its id if it has none."""
        return self.ids[index]

    def mask(self, index: int) -> Mask:
        """Reads a mask at the size of its upright image.

        Args:
            index: The index of the pair.

        Returns:
            Bool [H, W], where True is salient; or float32 in [0, 1] if the masks are soft.

        Raises:
            PictureError: If a file cannot be read, or the image and mask differ in aspect ratio.
        """
        mask, image_shape = self._orient_mask(index, self.read_stored_mask(index))
        if mask.shape == image_shape:
            return mask
        if mask.dtype != bool:
            return imaging.resize_image(mask, image_shape).clip(0, 1)
        return imaging.resize_image(mask.astype(np.uint8) * 255, image_shape) > SALIENT_THRESHOLD

    def read_ground_truth(self, index: int, expected_shape: tuple[int, ...] | None = None) -> Mask:
        """Reads an upright mask at its stored size, which is the size at which maps are scored.

        Args:
            index: The index of the pair.
            expected_shape: A height and width. A mask with this aspect ratio is returned without
                opening the image.

        Returns:
            Bool [H, W], where True is salient; or float32 in [0, 1] if the masks are soft.

        Raises:
            PictureError: If a file cannot be read, or the image and mask differ in aspect ratio.
        """
        mask = self.read_stored_mask(index)
        if expected_shape and mask_files.has_same_aspect_ratio(mask.shape, expected_shape):
            return mask
        return self._orient_mask(index, mask)[0]

    def _orient_mask(self, index: int, mask: Mask) -> tuple[Mask, tuple[int, int]]:
        """Returns `mask` in the orientation of upright image `index`, and that image's shape."""
        if not self.has_images:
            return mask, (mask.shape[0], mask.shape[1])
        shape, transpose = mask_files.read_geometry(self.image(index))
        if mask_files.has_same_aspect_ratio(mask.shape, shape):
            return mask, shape
        # The annotation tool may have ignored the image's EXIF orientation.
        transposed_mask = mask_files.apply_orientation(mask, transpose)
        if mask_files.has_same_aspect_ratio(transposed_mask.shape, shape):
            return transposed_mask, shape
        raise PictureError(
            f"{self.name}/{self.get_image_name(index)}: the image is {shape[1]} × {shape[0]} "
            f"but its mask is {mask.shape[1]} × {mask.shape[0]}; the aspect ratios must match."
        )


class EncodedMaskDataset(Dataset):
    """A dataset whose masks are all decoded with one encoding."""

    _decoder: MaskDecoder

    @abc.abstractmethod
    def read_raw_mask(self, index: int) -> RawMask:
        """Returns the stored pixel values of mask `index`.

        Raises:
            PictureError: If the mask cannot be decoded.
        """

    def get_mask_name(self, index: int) -> str:
        """Returns the text that identifies mask `index` in a message."""
        return f"mask {self.ids[index]} of {self.name}"

    def set_mask_encoding(self, mask_encoding: str) -> None:
        """Sets the encoding. A subclass calls it at the end of its constructor.

        Args:
            mask_encoding: One of `MASK_ENCODINGS`. "auto" is decided from a seeded sample of the
                masks, so every process agrees. Each other mask is checked when it is read.

        Raises:
            UsageError: If the sample's evidence is mixed or unclear.
        """
        if mask_encoding == "auto":
            self._decoder = encodings.infer_decoder(self._sample_masks())
        else:
            self._decoder = encodings.make_decoder(mask_encoding, self._sample_masks())
        self.mask_encoding = self._decoder.encoding

    def read_stored_mask(self, index: int) -> Mask:
        """See `Dataset.read_stored_mask`. A mask of another encoding raises `UsageError`."""
        return self._decoder.decode_mask(self.read_raw_mask(index), self.get_mask_name(index))

    def _sample_masks(self) -> Iterator[tuple[str, RawMask]]:
        def read_mask(index: int) -> RawMask | None:
            try:
                return self.read_raw_mask(index)
            except PictureError:  # It is reported when that mask itself is requested.
                return None

        indices = np.random.default_rng(0).permutation(len(self)).tolist()
        mask_count = pixel_count = 0
        for index, raw_mask in zip(indices, map_on_threads(read_mask, indices, 4), strict=True):
            if raw_mask and raw_mask.pixels.any():
                yield self.get_mask_name(index), raw_mask
                mask_count, pixel_count = mask_count + 1, pixel_count + raw_mask.pixels.size
            is_large = pixel_count > MAX_SAMPLED_PIXELS
            if mask_count >= (MIN_SAMPLED_MASKS if is_large else MAX_SAMPLED_MASKS):
                return
