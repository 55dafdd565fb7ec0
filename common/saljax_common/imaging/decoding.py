"""Opens files, bytes, PIL images and arrays as 8-bit Pillow images."""

import contextlib
import io
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from saljax_common.errors import PictureError
from saljax_common.imaging import formats, memory
from saljax_common.imaging.bit_depth import QuantizeFunction, quantize_image_samples

ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray
"""A path, a file's bytes, a binary file, a PIL image, or a channels-last array."""

MAX_PIXELS = 160_000_000
MAX_DIMENSION = 500_000
AXIS_SWAPPING_TRANSPOSES = (
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
)

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LIMITS_MESSAGE = (
    f"the limits are {MAX_PIXELS // 10**6} megapixels and {MAX_DIMENSION:,} pixels per dimension"
)


def has_image_signature(path: Path) -> bool:
    """Returns whether the file at `path` starts with an image format's magic bytes."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return bool(formats.SIGNATURES.match(file.read(16)))
    return False


@contextlib.contextmanager
def open_image(
    source: ImageSource, quantize: QuantizeFunction = quantize_image_samples
) -> Iterator[Image.Image]:
    """Opens an image, and reserves its pixels in the memory budget until the block exits.

    Args:
        source: The image.
        quantize: Converts the samples to uint8 if they have more than 8 bits.

    Yields:
        An image with at most 8 bits per sample, which may not be decoded yet.

    Raises:
        PictureError: If the image cannot be opened or exceeds the size limits, or if the block
            raises, as when decoding fails. The message starts with the file's name.
    """
    is_path = isinstance(source, str | os.PathLike)
    name = source if is_path else getattr(source, "filename", "") or "Cannot use the image"
    try:
        source = buffer_source(source)
        with contextlib.ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                header = formats.read_header(stack.enter_context(open(source, "rb")))
            elif isinstance(source, bytes):
                header = formats.read_header(io.BytesIO(source))
            else:
                image = (
                    source if isinstance(source, Image.Image) else _convert_array(source, quantize)
                )
                header = formats.ImageHeader(image.size, image)
            width, height = header.size
            if not width * height:
                raise PictureError(f"the image has no pixels ({width} x {height})")
            if width * height > MAX_PIXELS or max(width, height) > MAX_DIMENSION:
                raise PictureError(f"{width} x {height} is too large: {_LIMITS_MESSAGE}")
            with memory.reserve_pixels(width * height):
                yield _reduce_bit_depth(header, quantize)
    except Exception as error:  # Decoders raise arbitrary exception types on a corrupt file.
        raise PictureError(f"{name!s}: {_describe_error(error)}.") from error


def buffer_source(source: Any) -> Any:
    """Makes an image source readable more than once.

    Args:
        source: An `ImageSource`.

    Returns:
        The whole content if `source` is an open file or the path of a pipe, and otherwise
        `source` itself.

    Raises:
        PictureError: If `source` is a file in text mode.
    """
    if isinstance(source, io.TextIOBase):
        raise PictureError("open the file in binary mode, with 'rb'")
    if isinstance(source, str | os.PathLike) and _is_pipe(source):
        return Path(source).read_bytes()
    if not hasattr(source, "read"):
        return source
    with contextlib.suppress(OSError, AttributeError):  # Pipes and HTTP responses cannot seek.
        source.seek(0)
    return source.read()


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Returns `image` decoded in mode L, RGB or CMYK, or LA or RGBA if any pixel is transparent."""
    image.load()
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        image = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
        if image.getchannel("A").getextrema()[0] != 255:
            return image
    return image if image.mode in (mode, "CMYK") else image.convert(mode)


def get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Returns the transpose that makes `image` upright; None if it is, or its EXIF is corrupt."""
    with contextlib.suppress(Exception):
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def get_transposed_shape(
    size: tuple[int, int], transpose: Image.Transpose | None
) -> tuple[int, int]:
    """Returns the (height, width) after `transpose` of an image whose (width, height) is `size`."""
    width, height = size
    return (width, height) if transpose in AXIS_SWAPPING_TRANSPOSES else (height, width)


def has_more_frames(image: Image.Image) -> bool:
    """Returns whether the file of `image` has more than one frame, not counting JPEG previews."""
    if image.format != "MPO":
        return image.info.get("has_more_frames") or getattr(image, "is_animated", False)
    with contextlib.suppress(Exception):  # Editors often keep the MPO index but drop its frames.
        first_frame_size = image.size
        try:
            image.seek(1)
            return image.size == first_frame_size
        finally:
            image.seek(0)
    return False


def _is_pipe(path: str | os.PathLike[str]) -> bool:
    with contextlib.suppress(OSError, ValueError):  # Opening the file reports the error.
        return stat.S_ISFIFO(os.stat(path).st_mode)
    return False


def _reduce_bit_depth(header: formats.ImageHeader, quantize: QuantizeFunction) -> Image.Image:
    """Returns the image with at most 8 bits per sample, decoding it only if it has more."""
    original = header.image
    if header.decode_samples:
        samples, mode = header.decode_samples()
    elif original.mode.startswith(("I", "F")):  # Pillow's conversion would clip at 255.
        samples, mode = np.asarray(original)[..., None], "L"
        if "transparency" in original.info:
            is_opaque = samples != original.info["transparency"]
            alpha = is_opaque * np.uint16(65_535)
            samples, mode = np.dstack([samples, alpha]), "LA"
    else:
        return original
    color_channel_count = len(mode.rstrip("Aa"))
    is_negative = original.info.get("negative")  # Any gain would have to follow the inversion.
    pixels = _quantize_channels(
        samples, color_channel_count, quantize_image_samples if is_negative else quantize
    )
    if is_negative:
        pixels[..., :color_channel_count] ^= 255
    size = pixels.shape[1], pixels.shape[0]
    image = Image.frombytes(mode, size, pixels.tobytes()).convert(mode.upper())
    image.info = {name: value for name, value in original.info.items() if name != "transparency"}
    image.info["has_more_frames"] = has_more_frames(original)
    return image


def _quantize_channels(
    samples: np.ndarray, color_channel_count: int, quantize: QuantizeFunction
) -> np.ndarray:
    """Applies `quantize` to the colors of `samples` [H, W, C]. Alpha is never normalized."""
    pixels = quantize(samples[..., :color_channel_count])
    if samples.shape[2] == color_channel_count:
        return pixels
    return np.dstack([pixels, quantize_image_samples(samples[..., color_channel_count:])])


def _describe_error(error: Exception) -> str:
    if isinstance(error, PictureError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return f"the image is too large: {_LIMITS_MESSAGE}"
    if isinstance(error, MemoryError):
        return "not enough memory for an image of this size"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    detail = " ".join(str(error).split())
    if re.search("unsupported|not supported|not available|not implemented", detail, re.IGNORECASE):
        return f"this image encoding is not supported ({detail})"
    return f"the image is truncated or corrupt ({detail})"


def _convert_array(source: Any, quantize: QuantizeFunction) -> Image.Image:
    """Validates an array of uint8, uint16, bool or floats in [0, 1], and returns it as an image."""
    if not hasattr(source, "__array__"):
        raise PictureError(
            "pass a path, a file, its bytes, a PIL image or a uint8 [H, W, 3] array, "
            f"not {type(source).__name__}"
        )
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise PictureError(
            "pass one image, channels last, of shape [H, W], [H, W, 3] or [H, W, 4], "
            f"not {list(array.shape)}"
        )
    dtype = array.dtype
    is_unit_range = dtype.kind in "fb" and array.min() > -1e-3 and array.max() < 1.001
    if is_unit_range or (dtype.kind == "u" and dtype.itemsize == 2):
        samples = np.atleast_3d(array)
        color_channel_count = 1 if samples.shape[2] < 3 else 3
        array = _quantize_channels(samples, color_channel_count, quantize).reshape(array.shape)
    elif dtype != np.uint8:
        value_range = f" from {array.min():g} to {array.max():g}" if dtype.kind in "fiu" else ""
        raise PictureError(
            f"pass uint8 from 0 to 255, or floats from 0 to 1, not {dtype}{value_range}"
        )
    return Image.fromarray(array)
