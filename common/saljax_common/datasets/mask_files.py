"""Decodes masks and precomputed saliency maps from grayscale, color, palette and alpha files."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageFilter

from saljax_common import imaging
from saljax_common.datasets.encodings import (
    SALIENT_THRESHOLD,
    Mask,
    RawMask,
    binarize_mask,
    get_border,
)
from saljax_common.errors import PictureError
from saljax_common.imaging import bit_depth, decoding

EncodedImage = str | bytes
"""The path of an image file, or its content."""
GrayImage = UInt8[np.ndarray, "height width"]

_JPEG_NOISE = 32  # The difference that JPEG can introduce between two channels or two copies.
_MAX_COLOR_COUNT = 8192  # A file with more colors is a photograph, not a mask.
_MAX_FLAT_COLOR_COUNT = 24  # A mask with more colors has antialiased edges.
_VOC_VOID_COLOR = (224, 224, 192)


def read_raw_mask(source: imaging.ImageSource) -> RawMask:
    """Decodes a mask that is stored as grayscale, as colors or in the alpha channel.

    Args:
        source: The mask's file, or its pixels.

    Returns:
        Its 8-bit grayscale values, with its own EXIF orientation applied.

    Raises:
        PictureError: If the file cannot be decoded, or its background cannot be identified.
    """
    with decoding.open_image(source, bit_depth.quantize_mask_samples) as image:
        gray, is_color = _decode_gray(image, is_mask=True)
        return RawMask(gray, image.format in ("JPEG", "MPO"), is_color)


def read_map(source: EncodedImage, normalize: bool = False) -> GrayImage:
    """Decodes a saliency map.

    Args:
        source: The map file.
        normalize: Whether the caller applies min-max normalization. A faint map of more than 8
            bits is then amplified before it is rounded, which preserves its precision.

    Returns:
        uint8 [H, W], with its own EXIF orientation applied. 255 is salient.

    Raises:
        PictureError: If the file cannot be decoded, or is in color.
    """
    quantize = bit_depth.normalize_map_samples if normalize else bit_depth.quantize_map_samples
    with decoding.open_image(source, quantize) as image:
        return _decode_gray(image, is_mask=False)[0]


def read_majority_mask(annotation_paths: Sequence[str], image_path: str) -> Mask:
    """Combines several annotations of an image by majority vote.

    Args:
        annotation_paths: One file per annotator: a binary mask, or the image (in color or in
            grayscale) with the objects painted over.
        image_path: The original image.

    Returns:
        Bool [H, W], True where more than half of the annotators marked an object.

    Raises:
        PictureError: If a file cannot be decoded, or an annotation and the image differ in size.
    """
    rgb = imaging.read_rgb(image_path).astype(np.int16)
    votes = np.zeros(rgb.shape[:2], np.int32)
    for path in annotation_paths:
        overlay = imaging.read_rgb(path).astype(np.int16)
        if overlay.shape != rgb.shape:
            raise PictureError(f"{path}: the annotation differs in size from {image_path}.")
        chroma, difference = np.ptp(overlay, axis=2), np.abs(overlay - rgb).max(axis=2)
        is_unsaturated = chroma < 255
        if not chroma.any() and len(np.unique(overlay)) <= 2:  # A binary mask.
            votes += (
                overlay[..., 0] > 0 if overlay.min() == 0 else binarize_mask(read_raw_mask(path))
            )
        elif difference[is_unsaturated].sum() < chroma[is_unsaturated].sum():  # Painted on color.
            votes += difference > np.where(is_unsaturated, _JPEG_NOISE, 0)
        else:  # Painted on grayscale.
            votes += chroma > _JPEG_NOISE
    return 2 * votes > len(annotation_paths)


def read_geometry(source: EncodedImage) -> tuple[tuple[int, int], Image.Transpose | None]:
    """Reads an image's size and EXIF orientation.

    Args:
        source: The image file.

    Returns:
        The upright (height, width), and the transpose that makes the decoded pixels upright, or
        None if they already are.

    Raises:
        PictureError: If the file cannot be opened.
    """
    with decoding.open_image(source) as image:
        if image.format == "TIFF":  # Pillow applies a TIFF's orientation while it decodes.
            image.load()
        transpose = decoding.get_exif_transpose(image)
        return decoding.get_transposed_shape(image.size, transpose), transpose


def apply_orientation(array: np.ndarray, transpose: Image.Transpose | None) -> np.ndarray:
    """Returns `array` [H, W], of bool, uint8 or float32, after `transpose`, which may be None."""
    if transpose is None:
        return array
    pixels = array.view(np.uint8) if array.dtype == bool else array
    return np.asarray(Image.fromarray(pixels).transpose(transpose)).view(array.dtype)


def has_same_aspect_ratio(shape: tuple[int, ...], other_shape: tuple[int, ...]) -> bool:
    """Returns whether `shape` and `other_shape` have one aspect ratio, within 2% plus rounding."""
    product, other_product = shape[0] * other_shape[1], shape[1] * other_shape[0]
    return abs(product - other_product) <= 0.02 * product + max(*shape, *other_shape)


def _decode_gray(image: Image.Image, is_mask: bool) -> tuple[GrayImage, bool]:
    """Returns the upright values of `image`, and whether it is a color mask."""
    if image.mode in ("1", "L"):
        gray, is_color = np.asarray(image.convert("L")), False
    else:
        gray, is_color = _convert_rgba_to_gray(image.convert("RGBA"), is_mask)
        if image.mode == "P" and not gray.any() and not any(image.getpalette() or ()):
            gray = np.asarray(image)  # The palette is all black, so its indices are the labels.
    return apply_orientation(gray, decoding.get_exif_transpose(image)), is_color


def _convert_rgba_to_gray(rgba: Image.Image, is_mask: bool) -> tuple[GrayImage, bool]:
    red, green, blue, alpha = map(np.asarray, rgba.split())
    channel_max = np.maximum(np.maximum(red, green), blue)
    is_colored = channel_max - np.minimum(np.minimum(red, green), blue) > _JPEG_NOISE
    gray = np.asarray(rgba.convert("L"))
    has_varying_alpha = alpha.min() != alpha.max()
    if has_varying_alpha:
        is_cutout = is_colored.any() and np.median(channel_max[alpha == alpha.max()]) > 0
        if is_cutout or gray.min() == gray.max():
            return alpha, False
        if gray.max() > SALIENT_THRESHOLD and not gray[alpha > 0].any():
            raise PictureError("all white pixels are transparent: save the file without alpha")
    is_color_mask = is_mask and bool(
        is_colored.any() or _find_void_pixels(red, green, blue, tolerance=0).any()
    )
    if is_color_mask:
        gray = _binarize_color_mask(rgba, channel_max) * np.uint8(255)
    elif is_mask:  # The luma of a label in one channel, such as (1, 0, 0), rounds to 0.
        gray = np.where(channel_max <= _JPEG_NOISE, channel_max, gray)
    elif is_colored.mean() > 0.01:
        raise PictureError("the map is in color, but must be grayscale")
    return np.minimum(gray, alpha) if has_varying_alpha else gray, is_color_mask


def _binarize_color_mask(rgba: Image.Image, channel_max: GrayImage) -> Mask:
    """Returns the non-void objects, even dark ones, of a color mask on black or on white."""
    red, green, blue, alpha = map(np.asarray, rgba.split())
    channel_min = np.minimum(np.minimum(red, green), blue)
    colors = rgba.getcolors(_MAX_COLOR_COUNT)
    is_flat = colors is not None and len(colors) <= _MAX_FLAT_COLOR_COUNT
    is_black = (channel_max <= _JPEG_NOISE) | (alpha == 0)
    is_white = channel_min >= 255 - _JPEG_NOISE
    is_void = _find_void_pixels(red, green, blue, tolerance=0 if is_flat else _JPEG_NOISE // 2)
    has_background = (is_black | is_white | is_void).mean() > (0 if is_flat else 0.02)
    # The objects of a PASCAL VOC mask may fill the whole image.
    has_voc_palette = is_flat and not ((red | green | blue) % 64).any()
    if colors is None or not (has_background or has_voc_palette):
        raise PictureError("the mask has no black or white background: save it as white on black")
    has_white_border = get_border(is_white).mean() > max(0.25, get_border(is_black).mean())
    if has_white_border and is_black.mean() > 0.01:
        raise PictureError("the mask mixes colors with black and white: save it as white on black")
    has_white_background = has_white_border or (is_white.any() and not is_black.any())
    contrast = 255 - channel_min if has_white_background else channel_max
    if not is_flat:  # Threshold antialiased edges at half of the local maximum.
        local_max = np.asarray(Image.fromarray(contrast).filter(ImageFilter.MaxFilter(3)))
        contrast = contrast * (contrast > local_max // 2)
    is_dark_label = is_flat & (channel_min == 0) & (contrast > 0)
    return ((contrast > _JPEG_NOISE) | is_dark_label) & ~is_void


def _find_void_pixels(red: GrayImage, green: GrayImage, blue: GrayImage, tolerance: int) -> Mask:
    """Returns True where every channel is within `tolerance` of PASCAL VOC's void color."""
    matches = [
        (channel >= value - tolerance) & (channel <= value + tolerance)
        for channel, value in zip((red, green, blue), _VOC_VOID_COLOR, strict=True)
    ]
    return matches[0] & matches[1] & matches[2]
