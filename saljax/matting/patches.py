"""The matting network's training examples: edge patches with a real model's coarse map."""

import io
import zlib

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageFilter
from scipy import ndimage

from saljax.matting import crop_refinement
from saljax_common import imaging, synthetic
from saljax_common.inference.model import Model

PATCHES_PER_IMAGE = 16
PATCH_SIZE = 102
"""Larger than the training crop, so that augmentation can shift the coarse map."""
ALPHA_CHANNEL, COARSE_CHANNEL = 3, 4
"""The indices of a patch's channels after red, green and blue."""
COMPOSITE_PROBABILITY, PRODUCT_PROBABILITY = 0.53, 0.33
EXACT_MAP_PROBABILITY = 0.08
REFINEMENT_PROBABILITY = 0.7
"""The probability that a model's map is from crop refinement, if the model has it."""
_MAX_IMAGE_SIZE = 860


def draw_matting_sample(
    rng: np.random.Generator, image_sampler: synthetic.ImageSampler
) -> synthetic.SyntheticSample:
    """Draws a composite of training images, a product or, less often, a procedural sample.

    Args:
        rng: The source of every random choice.
        image_sampler: Supplies the training images.

    Returns:
        A synthetic image with its ground-truth alpha.
    """
    kind_variate = rng.random()
    if kind_variate < COMPOSITE_PROBABILITY:
        return synthetic.draw_composite(rng, image_sampler)
    if kind_variate < COMPOSITE_PROBABILITY + PRODUCT_PROBABILITY:
        return synthetic.draw_product(rng, image_sampler)
    return synthetic.draw_sample(rng, image_sampler)


def extract_patches(
    coarse_model: Model,
    rgb: UInt8[np.ndarray, "h w 3"],
    alpha: UInt8[np.ndarray, "h w"],
) -> UInt8[np.ndarray, "patches size size 5"]:
    """Degrades an image as a camera would, and samples patches, mostly on the object's edge.

    The random choices are seeded by the content of `rgb`.

    Args:
        coarse_model: Predicts the coarse map.
        rgb: The image, uint8 [h, w, 3].
        alpha: Its ground-truth alpha, uint8 [h, w]; 255 is foreground.

    Returns:
        uint8 [`PATCHES_PER_IMAGE`, `PATCH_SIZE`, `PATCH_SIZE`, 5]. The channels are red, green,
        blue, alpha and the coarse map.
    """
    rng = np.random.default_rng(zlib.crc32(rgb.tobytes()))
    rgb, alpha = _simulate_camera(rng, rgb, alpha)
    if rng.random() < EXACT_MAP_PROBABILITY:  # Simulates a better model, or a manual mask.
        mask = Image.fromarray(alpha).point(lambda value: 255 * (value > 127))
        coarse = np.asarray(mask.filter(ImageFilter.GaussianBlur(int(rng.choice([0, 1, 3])))))
    else:
        if coarse_model.make_refinement_stages and rng.random() < REFINEMENT_PROBABILITY:
            coarse_model = crop_refinement.make_refinement_model(coarse_model)
        coarse = imaging.quantize_map(coarse_model(rgb), alpha.shape)
    # Matting cannot correct a large misclassified region, so blurred ground truth replaces it.
    is_misclassified = np.abs(coarse.astype(int) - alpha) > 127
    is_near_large_error = ndimage.maximum_filter(ndimage.minimum_filter(is_misclassified, 25), 61)
    coarse = np.where(is_near_large_error, ndimage.uniform_filter(alpha, 5), coarse)

    is_edge = ndimage.maximum_filter(alpha, 3) - ndimage.minimum_filter(alpha, 3) > 40
    weights = is_edge + 0.15 * (np.abs(coarse - 127.5) < 110) + 2e-3
    indices = rng.choice(weights.size, PATCHES_PER_IMAGE, p=weights.ravel() / weights.sum())
    centers = np.transpose(np.unravel_index(indices, weights.shape))
    padding = [(0, max(0, PATCH_SIZE - size)) for size in weights.shape]
    channels = np.pad(np.dstack([rgb, alpha, coarse]), [*padding, (0, 0)], "symmetric")
    corners = centers - PATCH_SIZE // 2 + rng.integers(-24, 25, centers.shape)
    corners = corners.clip(0, np.array(channels.shape[:2]) - PATCH_SIZE)
    return np.stack(
        [channels[top : top + PATCH_SIZE, left : left + PATCH_SIZE] for top, left in corners]
    )


def _simulate_camera(
    rng: np.random.Generator, rgb: np.ndarray, alpha: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Randomly rescales and blurs `rgb` and `alpha`, and adds noise and JPEG artifacts to `rgb`."""
    is_video_frame = rng.random() < 0.18
    scale = rng.uniform(0.4, 1) if is_video_frame else rng.choice([1, 1, rng.uniform(0.9, 1.6)])
    scale *= min(1, _MAX_IMAGE_SIZE / max(alpha.shape))
    sigma = rng.choice([0, 0.3, 0.5, 0.7, rng.uniform(0.7, 2.5)])
    motion_length, motion_angle = rng.uniform([2, 0], [14, np.pi])
    size = max(1, round(scale * rgb.shape[1])), max(1, round(scale * rgb.shape[0]))

    def resize_and_blur(pixels: np.ndarray) -> np.ndarray:
        resized = Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)
        blurred = ndimage.gaussian_filter(np.asarray(resized, np.float32), sigma, axes=(0, 1))
        if is_video_frame:
            return synthetic.apply_motion_blur(blurred, motion_length, motion_angle)
        return blurred

    rgb, alpha = resize_and_blur(rgb), resize_and_blur(alpha)
    noise = rng.standard_normal((*alpha.shape, rng.choice([1, 3])), np.float32)
    rgb += rng.choice([0, 0, 1.5, 3, rng.uniform(3, 12)]) * noise
    rgb = np.rint(rgb).clip(0, 255).astype(np.uint8)
    if is_video_frame or rng.random() < 0.45:
        buffer = io.BytesIO()
        Image.fromarray(rgb).save(buffer, "JPEG", quality=int(rng.integers(40, 96)))
        rgb = imaging.read_rgb(buffer.getvalue())
    return rgb, np.rint(alpha).astype(np.uint8)
