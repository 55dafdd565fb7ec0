"""Winograd 3×3 convolutions, with a third of the multiplications (Lavin and Gray, CVPR 2016).

XLA selects this algorithm automatically on a GPU, but not on a CPU.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from saljax_common.inference.devices import has_accelerator

TILE_SIZES = (3, 4)
"""The candidate sizes of a square output tile. Larger tiles lose precision."""
_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2)
_MIN_CHANNEL_COUNT = 128
_MIN_PIXEL_COUNT = 1500


def is_faster_than_direct(shape: tuple[int, ...]) -> bool:
    """Returns whether `convolve_3x3` is faster than XLA's convolution.

    Args:
        shape: The input's (batch, height, width, channels).

    Returns:
        True on a CPU, if the batch size is static and the input amortizes the transforms.
    """
    batch_size, height, width, channel_count = shape
    if has_accelerator() or jax.export.is_symbolic_dim(batch_size):
        return False
    return channel_count >= _MIN_CHANNEL_COUNT and batch_size * height * width >= _MIN_PIXEL_COUNT


@functools.partial(jax.jit, static_argnames="dilation")
def convolve_3x3(
    x: Float[Array, "batch h w channels"],
    kernel: Float[Array, "3 3 channels features"],
    dilation: int,
) -> Float[Array, "batch h w features"]:
    """Computes a dilated convolution with stride 1 and "SAME" zero padding.

    Args:
        x: The float32 input [batch, h, w, channels].
        kernel: The kernel [3, 3, channels, features].
        dilation: The spacing of the kernel's taps, in pixels.

    Returns:
        The float32 output [batch, h, w, features].
    """
    batch_size, height, width, channel_count = x.shape

    def count_tiles(tile_size: int) -> tuple[int, int]:
        return -(-height // (tile_size * dilation)), -(-width // (tile_size * dilation))

    tile_size = min(TILE_SIZES, key=lambda size: (size + 2) ** 2 * np.prod(count_tiles(size)))
    row_count, column_count = count_tiles(tile_size)
    point_count = (tile_size + 2) ** 2
    input_transform, kernel_transform, output_transform = _compute_transforms(tile_size)
    tiled_height = row_count * tile_size * dilation
    tiled_width = column_count * tile_size * dilation
    bottom, right = tiled_height - height + dilation, tiled_width - width + dilation
    padding = (dilation, bottom), (dilation, right), (0, 0), (0, 0)
    pixels = jnp.pad(x.transpose(1, 2, 0, 3), padding).reshape(-1, batch_size, channel_count)

    rows = _compute_patch_indices(row_count, tile_size, dilation)
    columns = _compute_patch_indices(column_count, tile_size, dilation)
    indices = rows[:, None, :, None] * (tiled_width + 2 * dilation) + columns[None, :, None, :]
    patches = pixels.at[indices.ravel()].get(mode="promise_in_bounds").reshape(point_count, -1)
    transformed_patches = (input_transform @ patches).reshape(point_count, -1, channel_count)
    # This changes no value, but makes the filters depend on `x`. XLA would otherwise compute every
    # layer's filters first, even across an optimization barrier, in new memory that page-faults.
    lower_bound = jnp.where(transformed_patches[0, 0, 0] > 0, -1e9, -2e9)
    dependent_transform = jnp.maximum(kernel_transform, lower_bound)
    filters = (dependent_transform @ kernel.reshape(9, -1)).reshape(point_count, channel_count, -1)
    y = output_transform @ (transformed_patches @ filters).reshape(point_count, -1)
    y = y.reshape(tile_size, tile_size, row_count, dilation, column_count, dilation, batch_size, -1)
    y = y.transpose(6, 2, 0, 3, 4, 1, 5, 7).reshape(batch_size, tiled_height, tiled_width, -1)
    return y[:, :height, :width]


def _compute_patch_indices(tile_count: int, tile_size: int, dilation: int) -> np.ndarray:
    """Returns the patches' pixel indices along one axis, as [tile_size + 2, tile_count * dilation].

    A dilated convolution equals dilation² undilated convolutions on interleaved grids.
    """
    offsets = np.add.outer(tile_size * dilation * np.arange(tile_count), np.arange(dilation))
    return np.add.outer(dilation * np.arange(tile_size + 2), offsets.ravel())


@functools.cache
def _compute_transforms(tile_size: int) -> list[np.ndarray]:
    """Returns the two-dimensional Toom-Cook transforms of the input, the kernel and the output."""
    points = _INTERPOLATION_POINTS[: tile_size + 1]

    def make_vandermonde(term_count: int) -> np.ndarray:
        infinity_row = np.eye(term_count)[-1]
        return np.vstack([np.vander(points, term_count, increasing=True), infinity_row])

    input_transform = np.linalg.inv(make_vandermonde(tile_size + 2)).T
    transforms = input_transform, make_vandermonde(3), make_vandermonde(tile_size).T
    return [np.kron(transform, transform).astype(np.float32) for transform in transforms]
