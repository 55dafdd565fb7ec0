"""Hair, fur and whiskers, rendered as a layer with exact alpha."""

import numpy as np
from jaxtyping import Complex, Float
from scipy import sparse

StrandLayer = tuple[Float[np.ndarray, "h w 3"], Float[np.ndarray, "h w"]]
"""float32 colors in [0, 255], and alpha in [0, 1]."""

_MAX_POINT_COUNT = 250_000


def draw_strands(
    rng: np.random.Generator,
    shape: tuple[int, int],
    roots: Complex[np.ndarray, " clumps"],
    root_angles: Float[np.ndarray, " clumps"],
    colors: Float[np.ndarray, "clumps 3"],
    length: float,
    is_stiff: bool = False,
) -> StrandLayer:
    """Draws clumps of curved strands.

    Args:
        rng: The random number generator.
        shape: The height and width of the layer.
        roots: The start of each clump, as x + iy in pixels.
        root_angles: The initial direction of each clump, in radians.
        colors: The mean RGB color of each clump, in [0, 255].
        length: The typical length of a strand, in pixels.
        is_stiff: Whether a clump's strands stay together, like a whisker, wire or stalk.

    Returns:
        float32 colors [*shape, 3] in [0, 255], and alpha [*shape] in [0, 1], where 1 is opaque.
    """
    clump_count, point_count = len(roots), int(2.2 * length) + 2
    max_strand_count = 8 if is_stiff else 60
    strand_count = int(np.clip(_MAX_POINT_COUNT / (clump_count * point_count), 1, max_strand_count))
    positions = np.linspace(0, 1, point_count, dtype=np.float32)
    angle_spread = 0.0 if is_stiff else rng.uniform(0.05, 0.45)
    curl = rng.uniform(0, 1) * rng.choice([0.5, 1.5, 3])

    def sample_jitter(clump_scale: float, strand_scale: float) -> np.ndarray:
        """Returns the sum of per-clump and per-strand noise, as [clumps, strands, 1]."""
        strand_noise = rng.standard_t(5, (clump_count, strand_count, 1))
        clump_noise = rng.normal(size=(clump_count, 1, 1))
        return (clump_scale * clump_noise + strand_scale * strand_noise).astype(np.float32)

    angles = root_angles.astype(np.float32)[:, None, None] + sample_jitter(0.2, angle_spread)
    angles = angles + curl * positions * sample_jitter(1, angle_spread)
    wave_amplitudes = sample_jitter(0.15 * curl, 0.3 * angle_spread)
    angles += wave_amplitudes * np.sin(rng.uniform(4, 18) * positions + sample_jitter(3, 0))
    root_spread = rng.uniform(0.1, 0.9) if is_stiff else rng.uniform(1, 2 + 0.1 * length)
    x = roots.real[:, None, None] + sample_jitter(0, root_spread) + np.cos(angles).cumsum(axis=-1)
    y = roots.imag[:, None, None] + sample_jitter(0, root_spread) + np.sin(angles).cumsum(axis=-1)
    tip_positions = 0.4 * np.exp(sample_jitter(0.25, 0 if is_stiff else 0.35))
    thickness = (1 if is_stiff else rng.uniform(0.2, 0.9)) * np.exp(sample_jitter(0.1, 0.3))
    density = thickness * np.clip((1 - positions / tip_positions) * (8 if is_stiff else 2), 0, 1)

    gain_spread = rng.uniform(0.03, 0.25)
    gains = np.exp(sample_jitter(0.7 * gain_spread, 0 if is_stiff else gain_spread))
    highlights = rng.choice([0, 12, 30]) * np.abs(sample_jitter(0.5, 0 if is_stiff else 1))
    strand_colors = colors[:, None] * gains + highlights
    is_visible = (density > 0) & (x > 0) & (y > 0) & (x < shape[1] - 1) & (y < shape[0] - 1)
    clump_indices, strand_indices, _ = np.nonzero(is_visible)
    # Skewed weights approximate occlusion: the nearest strand dominates a pixel's color.
    weights = rng.random((clump_count, strand_count)) ** 6 + 1e-3
    strand_values = np.dstack([strand_colors * weights[..., None], weights, np.ones_like(weights)])
    point_values = strand_values[clump_indices, strand_indices]
    sums = _splat_points(shape, y[is_visible], x[is_visible], density[is_visible], point_values)
    return (sums[..., :3] / (sums[..., 3:4] + 1e-12)).clip(0, 255), 1 - np.exp(-sums[..., 4])


def _splat_points(
    shape: tuple[int, int], y: np.ndarray, x: np.ndarray, weights: np.ndarray, values: np.ndarray
) -> Float[np.ndarray, "h w channels"]:
    """Adds each point's weighted `values` to its four nearest pixels, bilinearly."""
    (dy, top), (dx, left) = np.modf(y), np.modf(x)
    pixel_indices = (top * shape[1] + left).astype(int)[:, None] + [0, 1, shape[1], shape[1] + 1]
    corner_weights = np.stack([(1 - dy) * (1 - dx), (1 - dy) * dx, dy * (1 - dx), dy * dx], 1)
    entries, column_starts = corner_weights * weights[:, None], 4 * np.arange(len(y) + 1)
    matrix = sparse.csc_array(
        (entries.ravel(), pixel_indices.ravel(), column_starts), (shape[0] * shape[1], len(y))
    )
    return (matrix @ values).reshape(*shape, -1).astype(np.float32)
