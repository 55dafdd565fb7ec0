"""Decodes images for models and for outputs, applying their EXIF orientation and color profile."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image, ImageStat

from saljax_common.imaging import bit_depth, color_profiles, decoding, memory
from saljax_common.imaging.decoding import ImageSource
from saljax_common.imaging.resizing import downscale_image, resize_image, to_array

Resolution = tuple[float, float] | None

MAX_WORKING_SIZE = 1024
MIN_VISIBLE_ALPHA = 32  # A pixel with at least this alpha, out of 255, counts as fully visible.
MAX_BLANK_RANGE = 3  # An image is blank if no channel varies by more than this, out of 255.
_MAX_CUTOUT_FRACTION = 0.9  # Above this visible fraction, transparency is corners or artifacts.
# Area / sqrt(det(covariance)) is 12 for every rectangle and 4π for every ellipse.
_MIN_CONVEX_CROP_COMPACTNESS = 11.8
_MIN_CUTOUT_SALIENT_FRACTION = 0.75


@dataclass(frozen=True)
class DownscaledImage:
    """A decoded image at the working size, which is the input of a model.

    Attributes:
        rgb: Upright sRGB, uint8 [h, w, 3], with transparency flattened onto a solid background.
            A large image is downscaled, so that many fit in memory. A very dark image with more
            than 8 bits per sample is amplified.
        shape: The (height, width) of the upright image at full resolution.
        source: The source that it was decoded from.
        alpha: uint8 [h, w], where 255 is opaque. None if the whole image is opaque.
        dpi: The horizontal and vertical resolution, if the file declares one.
        has_more_frames: Whether the file has further frames, which were not read.
        full_resolution: `read_full_resolution(source, keep_profile=True)`, if it is preloaded.
    """

    rgb: UInt8[np.ndarray, "h w 3"]
    shape: tuple[int, int]
    source: ImageSource
    alpha: UInt8[np.ndarray, "h w"] | None = None
    dpi: Resolution = None
    has_more_frames: bool = False
    full_resolution: "FullResolutionImage | None" = None

    def read_input_pixels(self, input_size: int) -> UInt8[np.ndarray, "input_h input_w 3"]:
        """Returns `rgb`, or decodes `source` again if a network's `input_size` needs more pixels.

        Raises:
            PictureError: If `source` can no longer be decoded.
        """
        if input_size <= MAX_WORKING_SIZE or self.rgb.shape[:2] == self.shape:
            return self.rgb
        aspect_ratio = min(max(self.shape) / min(self.shape), 2)
        with memory.reserve_pixels(math.prod(self.shape)):
            return downscale_image(read_rgb(self.source), round(aspect_ratio * input_size))

    def needs_map_correction(self) -> bool:
        """Returns whether `correct_map` can change a map: the image is transparent or blank."""
        return self.alpha is not None or _is_blank(self.rgb)

    def correct_map(
        self, saliency: Float[np.ndarray, "map_height map_width"]
    ) -> Float[np.ndarray, "output_height output_width"]:
        """Corrects a saliency map for a blank or transparent image. The operation is idempotent.

        Args:
            saliency: A float32 map of any size, in [0, 1]. 1 is salient.

        Returns:
            A float32 map that is 0 on a blank image and at transparent pixels. If the image is
            already a cutout, its whole object is salient. The shape is that of `alpha` if the
            image has one and is not blank, and otherwise that of `saliency`.
        """
        if _is_blank(self.rgb):
            return np.zeros_like(saliency)
        if self.alpha is None:
            return saliency
        visibility = np.minimum(self.alpha / np.float32(MIN_VISIBLE_ALPHA), 1)
        saliency = np.minimum(resize_image(saliency, visibility.shape), visibility)
        return visibility if _is_cutout(self.alpha >= MIN_VISIBLE_ALPHA, saliency) else saliency


@dataclass(frozen=True)
class FullResolutionImage:
    """An upright image at full resolution, from which outputs are rendered.

    Attributes:
        image: The RGB colors, including those of transparent pixels.
        alpha: The alpha channel in mode L, where 255 is opaque. None if the whole image is opaque.
        profile: The ICC profile of `image`, or None for sRGB.
        dpi: The horizontal and vertical resolution, if the file declares one.
    """

    image: Image.Image
    alpha: Image.Image | None
    profile: bytes | None
    dpi: Resolution = None

    def flatten_alpha(self) -> Image.Image:
        """Returns the RGB image composited over white, or over black if it is nearly white."""
        if self.alpha is None:
            return self.image
        visible_statistics = ImageStat.Stat(self.image, self.alpha)
        is_light = visible_statistics.count[0] and min(visible_statistics.mean) > 200
        composite = Image.new("RGB", self.image.size, "black" if is_light else "white")
        composite.paste(self.image, mask=self.alpha)
        return composite


def read_full_resolution(source: ImageSource, keep_profile: bool = False) -> FullResolutionImage:
    """Decodes an image at full resolution.

    Args:
        source: A path, a file's bytes, a binary file, a PIL image or an array.
        keep_profile: Whether an image with an RGB ICC profile keeps it, instead of being
            converted to sRGB.

    Returns:
        The upright image, with its alpha channel separate.

    Raises:
        PictureError: If `source` cannot be decoded, or exceeds the size limits.
    """
    with decoding.open_image(source) as original:
        return _apply_metadata(decoding.convert_to_8_bit(original), original, keep_profile)


def read_rgb(source: ImageSource) -> UInt8[np.ndarray, "height width 3"]:
    """Decodes an image at full resolution as a model's input, with `normalize_image_samples`.

    Args:
        source: A path, a file's bytes, a binary file, a PIL image or an array.

    Returns:
        Upright sRGB, uint8 [H, W, 3], with transparency flattened onto white or black.

    Raises:
        PictureError: If `source` cannot be decoded, or exceeds the size limits.
    """
    with decoding.open_image(source, bit_depth.normalize_image_samples) as original:
        decoded = _apply_metadata(decoding.convert_to_8_bit(original), original)
    return to_array(decoded.flatten_alpha())


def read_downscaled(source: ImageSource) -> DownscaledImage:
    """Decodes an image as the input of a model.

    Args:
        source: A path, a file's bytes, a binary file, a PIL image or an array.

    Returns:
        The upright image, downscaled if a dimension exceeds `MAX_WORKING_SIZE`.

    Raises:
        PictureError: If `source` cannot be decoded, or exceeds the size limits.
    """
    if (
        type(source) is np.ndarray
        and source.dtype == np.uint8
        and source.shape[2:] == (3,)
        and 0 < min(source.shape) <= max(source.shape) <= MAX_WORKING_SIZE
    ):
        return DownscaledImage(
            np.ascontiguousarray(source), (source.shape[0], source.shape[1]), source
        )
    with decoding.open_image(source, bit_depth.normalize_image_samples) as original:
        stored_size, is_owned = original.size, original is not source
        has_more_frames = is_owned and decoding.has_more_frames(original)
        if max(stored_size) <= MAX_WORKING_SIZE:
            decoded = _apply_metadata(decoding.convert_to_8_bit(original), original)
            shape = decoded.image.size[::-1]
        else:
            decoded = _apply_metadata(_decode_at_working_size(original, is_owned), original)
            transpose = decoding.get_exif_transpose(original)
            shape = decoding.get_transposed_shape(stored_size, transpose)
        alpha = None if decoded.alpha is None else np.asarray(decoded.alpha)
        rgb = np.asarray(decoded.flatten_alpha())
        return DownscaledImage(rgb, shape, source, alpha, decoded.dpi, has_more_frames)


def _is_blank(rgb: UInt8[np.ndarray, "h w 3"]) -> bool:
    row_samples = rgb[len(rgb) // 2, ::16, 1].tobytes()  # A fast rejection of nearly every image.
    return max(row_samples) - min(row_samples) <= MAX_BLANK_RANGE and all(
        np.ptp(rgb[..., channel]) <= MAX_BLANK_RANGE for channel in range(3)
    )


def _is_cutout(visible: Bool[np.ndarray, "h w"], saliency: Float[np.ndarray, "h w"]) -> bool:
    """Returns whether the `visible` pixels are an object, rather than a crop of a larger scene.

    A crop is a rectangle or an ellipse, possibly rotated or with rounded corners. A box or a ball
    has the same outline, but `saliency` covers either most of it or none of it.
    """
    if not 0 < visible.mean() < _MAX_CUTOUT_FRACTION:
        return False
    determinant = np.linalg.det(np.cov(np.nonzero(visible), bias=True) + np.eye(2) / 12)
    if visible.sum() < _MIN_CONVEX_CROP_COMPACTNESS * math.sqrt(determinant):
        return True
    return not 0 < np.mean(saliency[visible] >= 0.5) < _MIN_CUTOUT_SALIENT_FRACTION


def _decode_at_working_size(image: Image.Image, is_owned: bool) -> Image.Image:
    """Downscales `image`, whose decoder is reconfigured only if `is_owned`.

    A panorama may stay longer than `MAX_WORKING_SIZE`, within an area of `MAX_WORKING_SIZE ** 2`.
    """
    min_size, max_size = sorted(image.size)
    panorama_factor = min(1 / (2 * min_size), 1 / math.sqrt(min_size * max_size), 4 / max_size)
    scale = min(1.0, MAX_WORKING_SIZE * max(1 / max_size, panorama_factor))
    width, height = (max(1, round(size * scale)) for size in image.size)
    # JPEG decodes fastest at 1/2, 1/4 or 1/8 scale, which may be up to 10% below the target size.
    draft_size = (math.ceil(0.9 * width), math.ceil(0.9 * height))
    draft = image.draft(None, draft_size) if is_owned and image.format in ("JPEG", "MPO") else None
    image = decoding.convert_to_8_bit(image)
    mode = image.mode
    if mode.endswith("A"):  # Premultiply, so that transparent colors do not bleed into others.
        image = image.convert(mode[:-1] + "a")
    output_size = (min(width, image.width), min(height, image.height))
    box = draft[1] if draft else None
    return image.resize(output_size, Image.Resampling.BILINEAR, box, reducing_gap=1).convert(mode)


def _apply_metadata(
    image: Image.Image, original: Image.Image, keep_profile: bool = False
) -> FullResolutionImage:
    """Applies the orientation and color profile of `original` to its 8-bit pixels, `image`."""
    if (transpose := decoding.get_exif_transpose(original)) is not None:
        image = image.transpose(transpose)
    alpha = None
    if image.mode.endswith("A"):
        image, alpha = image.convert(image.mode[:-1]), image.getchannel("A")
    profile = original.info.get("icc_profile")
    profile = profile if isinstance(profile, bytes) else None
    if image.mode == "L" and color_profiles.is_rgb_profile(profile):
        image = image.convert("RGB")
    dpi = tuple(map(float, original.info.get("dpi", (0, 0))))
    if transpose in decoding.AXIS_SWAPPING_TRANSPOSES:
        dpi = dpi[::-1]
    resolution = (dpi[0], dpi[1]) if all(1 < value < 65_536 for value in dpi) else None
    if keep_profile and image.mode == "RGB" and color_profiles.is_rgb_profile(profile):
        return FullResolutionImage(image, alpha, profile, resolution)
    profile = profile or color_profiles.infer_profile(original.info, image.mode)
    srgb_image = color_profiles.convert_to_srgb(image, profile)
    return FullResolutionImage(srgb_image, alpha, None, resolution)
