"""Random image degradations on the device: blur, low resolution, low contrast, noise and JPEG.

They apply to every augmented example, with or without an object. A network that saw blurred or
noisy images only among the empty examples would learn to predict an empty map for them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import fft

Rgb = Float[Array, "size size 3"]

PROBABILITIES = {"downscale": 0.14, "blur": 0.28, "contrast": 0.05, "noise": 0.06, "jpeg": 0.06}
DOWNSCALED_SIZE_RANGE = (28, 128)
"""The range of a downscaled image's height and width, in pixels."""
BLUR_SIGMA_RANGE = (0.003, 0.022)
"""The range of the blur's standard deviation, as a fraction of the image size."""

_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32
)
_DCT = fft.dct(np.eye(8, dtype=np.float32), norm="ortho", axis=0)
_FREQUENCY = np.add.outer(np.arange(8), np.arange(8)).astype(np.float32)
# Approximates JPEG's luma and chroma quantization tables at quality 50.
_QUANTIZATION_TABLE = (
    np.stack([11 + 7 * _FREQUENCY, *[np.minimum(17 + 16 * _FREQUENCY, 99)] * 2], -1) / 255
)


def degrade_image(key: PRNGKeyArray, rgb: Rgb) -> Rgb:
    """Randomly applies blur, downscaling, contrast reduction, noise and JPEG, in that order.

    About half of the images are unchanged. The geometry is preserved, so the mask stays valid.

    Args:
        key: The random key.
        rgb: A float32 image [size, size, 3] in [0, 1].

    Returns:
        An image of the same shape, dtype and range.
    """
    selection_key, strength_key, noise_key = jax.random.split(key, 3)
    uniforms = jax.random.uniform(selection_key, (len(PROBABILITIES),))
    variates = dict(zip(PROBABILITIES, uniforms, strict=True))
    is_applied = {name: variates[name] < probability for name, probability in PROBABILITIES.items()}
    resolution, blur, (gain, haze), (noise_strength, gray_noise_variate), (compression, _) = (
        jax.random.uniform(strength_key, (5, 2))
    )
    size = len(rgb)

    low, high = np.log(DOWNSCALED_SIZE_RANGE)
    shape = jnp.round(jnp.exp(low + (high - low) * (0.8 * resolution[0] + 0.2 * resolution)))
    shape = jnp.where(is_applied["downscale"], jnp.minimum(shape, size), size)
    min_sigma, max_sigma = BLUR_SIGMA_RANGE
    sigmas = min_sigma + (max_sigma - min_sigma) * (0.7 * blur[0] + 0.3 * blur)
    sigmas = jnp.where(is_applied["blur"], sigmas * size, 0.0)
    # The downscaled image occupies the top left corner, so that array shapes stay static.
    y_matrix, x_matrix = (_make_downscale_matrix(size, shape[i], sigmas[i]) for i in range(2))
    rgb = jnp.einsum("yi,ijc,xj->yxc", y_matrix, rgb, x_matrix)

    gain = 0.1 + 0.4 * gain
    low_contrast_rgb = gain * rgb + (1 - gain) * jnp.maximum(2.5 * haze - 1.5, 0)
    rgb = jnp.where(is_applied["contrast"], low_contrast_rgb, rgb)
    noise = jax.random.normal(noise_key, rgb.shape)
    noise = jnp.where(gray_noise_variate < 0.5, noise, noise[..., :1])
    noise_sigma = jnp.where(is_applied["noise"], 0.01 + 0.13 * noise_strength**2, 0)
    rgb = jnp.clip(rgb + noise_sigma * noise, 0, 1)
    # A quarter of the downscaled images get mild compression, as thumbnails do.
    is_thumbnail = is_applied["downscale"] & (variates["jpeg"] > 0.75)
    table_scale = jnp.where(is_applied["jpeg"], 0.5 + 3.5 * compression, 0.2 + 0.6 * compression)
    rgb = jnp.where(is_applied["jpeg"] | is_thumbnail, _simulate_jpeg(rgb, table_scale), rgb)

    y_matrix, x_matrix = (_make_upscale_matrix(size, shape[i]) for i in range(2))
    return jnp.clip(jnp.einsum("yi,ijc,xj->yxc", y_matrix, rgb, x_matrix), 0, 1)


def _make_downscale_matrix(size: int, output_size: Array, sigma: Array) -> Float[Array, "out in"]:
    """Returns a matrix that blurs an axis, resamples it to `output_size` and edge-pads it."""
    indices, stride = jnp.arange(size, dtype=jnp.float32), size / output_size
    centers = (jnp.minimum(indices, output_size - 1) + 0.5) * stride - 0.5
    variance = sigma**2 + (stride**2 - 1) / 6 + 1e-3  # A bilinear filter's variance is stride² / 6.
    distances = (indices[None] - centers[:, None]) ** 2 / (2 * variance)
    # Negligible weights would be subnormal, which slows matmuls on a CPU.
    return jax.nn.softmax(-distances, where=distances < distances.min(1, keepdims=True) + 12)


def _make_upscale_matrix(size: int, input_size: Array) -> Float[Array, "out in"]:
    """Returns a matrix that bilinearly resamples an axis's first `input_size` pixels to `size`."""
    indices = jnp.arange(size, dtype=jnp.float32)
    centers = jnp.clip((indices + 0.5) * (input_size / size) - 0.5, 0, input_size - 1)
    return jnp.maximum(1 - jnp.abs(indices[None] - centers[:, None]), 0)


def _simulate_jpeg(rgb: Rgb, table_scale: Array) -> Rgb:
    """Quantizes the DCT of each 8 × 8 block with `table_scale` times the quantization table."""
    size, block_count = len(rgb), -(-len(rgb) // 8)
    padded = jnp.pad(rgb - 0.5, [(0, 8 * block_count - size)] * 2 + [(0, 0)], "edge")
    blocks = (padded @ _RGB_TO_YCBCR.T).reshape(block_count, 8, block_count, 8, 3)
    table = table_scale * _QUANTIZATION_TABLE[None, None]
    spectra = jnp.round(jnp.einsum("ui,yixjc,vj->yxuvc", _DCT, blocks, _DCT) / table) * table
    blocks = jnp.einsum("ui,yxuvc,vj->yixjc", _DCT, spectra, _DCT)
    return (blocks.reshape(padded.shape) @ np.linalg.inv(_RGB_TO_YCBCR).T)[:size, :size] + 0.5
