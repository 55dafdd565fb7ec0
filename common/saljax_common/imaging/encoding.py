"""Encodes output images as PNG, JPEG or WebP, with their metadata."""

import io
import math
import struct
import zlib
from typing import Any

import imagecodecs
from PIL import ExifTags, Image

from saljax_common.errors import PictureError
from saljax_common.imaging.images import Resolution
from saljax_common.imaging.provenance import Provenance
from saljax_common.imaging.resizing import to_array

_MAX_DIMENSIONS = {"jpg": 65_500, "webp": 16_383}
_DEFAULT_DPI, _EXIF_UNIT_INCHES = (72, 72), 2
_INCHES_PER_METER = 1 / 0.0254
_PNG_HEADER_BYTES = 33  # The signature and the IHDR chunk.
_RESOLUTION_TAGS = (
    ExifTags.Base.XResolution,
    ExifTags.Base.YResolution,
    ExifTags.Base.ResolutionUnit,
)


def encode_image(
    image: Image.Image,
    image_format: str,
    metadata: Provenance,
    profile: bytes | None = None,
    dpi: Resolution = None,
) -> bytes:
    """Encodes an image, with no metadata other than the arguments.

    Args:
        image: An image in mode L, RGB or RGBA. Its `info` is cleared.
        image_format: `png`, `jpg` or `webp`.
        metadata: The provenance metadata.
        profile: The ICC profile, if any.
        dpi: The horizontal and vertical resolution, if any.

    Returns:
        The file's content, for `provenance.sign_content`.

    Raises:
        PictureError: If a dimension of `image` exceeds the format's limit.
    """
    max_dimension = _MAX_DIMENSIONS.get(image_format, math.inf)
    if max(image.size) > max_dimension:
        raise PictureError(
            f"{image_format} supports at most {max_dimension:,} pixels per dimension, "
            f"got {image.width} x {image.height}: use png."
        )
    if image_format == "png":
        return _encode_png(image, metadata, profile, dpi)
    options: dict[str, Any]
    if image_format == "jpg":
        options = {"format": "JPEG", "quality": 95, "subsampling": 0}
    else:
        is_lossless = image.mode == "L"
        quality = 0 if is_lossless else 95  # In lossless WebP, it sets the compression effort.
        options = {"format": "WEBP", "method": 0, "lossless": is_lossless, "quality": quality}
    if dpi and image_format == "jpg":
        options["dpi"] = dpi
    elif dpi and dpi != _DEFAULT_DPI:  # WebP can store the resolution only in EXIF.
        options["exif"] = exif = Image.Exif()
        exif.update(zip(_RESOLUTION_TAGS, (*dpi, _EXIF_UNIT_INCHES), strict=True))
    image.info.clear()
    buffer = io.BytesIO()
    image.save(buffer, icc_profile=profile, xmp=metadata.xmp, **options)
    return buffer.getvalue()


def _encode_png(
    image: Image.Image, metadata: Provenance, profile: bytes | None, dpi: Resolution
) -> bytes:
    """Encodes with libpng and one filter, several times faster than Pillow's search for filters."""
    content = imagecodecs.png_encode(
        to_array(image), level=1, strategy=zlib.Z_RLE, filter=imagecodecs.PNG.FILTER.PAETH
    )
    chunks = [b"tEXtSoftware\0" + metadata.text.encode()]
    if profile:
        chunks.append(b"iCCPICC Profile\0\0" + zlib.compress(profile))
    if dpi:
        densities = (round(value * _INCHES_PER_METER) for value in dpi)
        chunks.append(b"pHYs" + struct.pack(">IIB", *densities, 1))
    framed_chunks = (
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    view = memoryview(content)
    return b"".join([view[:_PNG_HEADER_BYTES], *framed_chunks, view[_PNG_HEADER_BYTES:]])
