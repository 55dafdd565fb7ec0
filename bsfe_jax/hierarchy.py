"""The host-side steps of hierarchical foreground estimation (Yan et al., algorithm 1).

The region tree depends on the background mask but on no FE-SAE, so it is built first. Then the
FE-SAEs train on the device (`bsfe_jax.regions`), and their saliency is blended from the root down.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from jaxtyping import Bool, Float, Int, Real, UInt8

from bsfe_jax import ncut
from bsfe_jax.config import DEFAULT_FOREGROUND, BsfeConfig, ForegroundConfig
from saljax_common import imaging, superpixels
from saljax_common.inference.model import DecodedState, PredictedState

MAX_IMAGE_SIZE = 400
COMPACTNESS = 20

SuperpixelValues = Float[np.ndarray, " superpixels"]


class Segments(NamedTuple):
    """The superpixels of an image.

    Attributes:
        labels: Each pixel's superpixel index, int32 [h, w], at the size of the downscaled image.
        histograms: The R, G and B histograms, float32 [superpixels, 3 * bins]. Each sums to 1.
        affinities: The Ncut edge weights, float64 [superpixels, superpixels] in [0, 1].
    """

    labels: Int[np.ndarray, "h w"]
    histograms: Float[np.ndarray, "superpixels bins"]
    affinities: Float[np.ndarray, "superpixels superpixels"]


class PreparedState(TypedDict):
    """The state after `prepare_inputs`.

    Attributes:
        square: The input of BS-SAE, uint8 RGB [config.side, config.side, 3].
        segments: The superpixels of the image.
    """

    square: UInt8[np.ndarray, "size size 3"]
    segments: Segments


class SearchedState(PreparedState):
    """The state after BS-SAE.

    Attributes:
        mask: The background mask, float32 [grid, grid] in [0, 1], where 1 is background.
    """

    mask: Float[np.ndarray, "grid grid"]


class Region(NamedTuple):
    """A node of the region tree.

    Attributes:
        path: The child index at each cut from the root, such as "01".
        members: The indices of the region's superpixels.
    """

    path: str
    members: Int[np.ndarray, " members"]

    @property
    def seed(self) -> int:
        """The random seed of the region's FE-SAE, which depends only on `path`."""
        return zlib.crc32(self.path.encode())


class RegionPlan(TypedDict):
    """The result of `plan_regions`.

    Attributes:
        background: Each superpixel's mean of the background mask, float32 in [0, 1].
        is_seed: bool [superpixels], True for background seeds.
        regions: The regions that are candidates for an FE-SAE.
    """

    background: SuperpixelValues
    is_seed: Bool[np.ndarray, " superpixels"]
    regions: list[Region]


class EstimatedState(RegionPlan):
    """The state after the FE-SAEs.

    Attributes:
        segments: The superpixels of the image.
        estimates: By region path, the saliency (equation 3) of each trained region's members.
    """

    segments: Segments
    estimates: dict[str, SuperpixelValues]


class BlendedState(PredictedState):
    """The state after `blend_estimates`.

    Attributes:
        levels: The superpixels' initial saliency, then their saliency after each tree level.
    """

    levels: list[SuperpixelValues]


def border_mask(
    rgb: UInt8[np.ndarray, "h w 3"], config: ForegroundConfig = DEFAULT_FOREGROUND
) -> Bool[np.ndarray, "y x"]:
    """Returns the boundary prior as a background mask.

    Args:
        rgb: The image, uint8 [H, W, 3].
        config: The segmentation settings, as for `segment`.

    Returns:
        A bool array with the shape of `segment`'s labels, True (background) in the superpixels
        that touch the image border.

    Raises:
        UsageError: If `rgb` is not uint8 [H, W, 3].
    """
    labels = segment(rgb, config).labels
    return superpixels.on_border(labels, 1)[labels]


def segment(
    rgb: UInt8[np.ndarray, "h w 3"], config: ForegroundConfig = DEFAULT_FOREGROUND
) -> Segments:
    """Downscales an image to at most 400 pixels long, and segments it into superpixels.

    Args:
        rgb: The image, uint8 [H, W, 3].
        config: Provides `superpixels`, `bins` and `bin_blur`.

    Returns:
        The superpixels' `labels`, `histograms` and `affinities`.

    Raises:
        UsageError: If `rgb` is not uint8 [H, W, 3].
    """
    rgb = imaging.downscale_image(superpixels.check_rgb(rgb), MAX_IMAGE_SIZE)
    labels = superpixels.slic(rgb, config.superpixels, COMPACTNESS)
    if labels.max() >= get_max_superpixel_count(config):  # Texture fragments the clusters.
        labels = superpixels.slic(rgb, config.superpixels, COMPACTNESS, min_size=0.75)
    colors = superpixels.to_lab(superpixels.region_means(labels, rgb))
    histograms = superpixels.region_histograms(labels, rgb, config.bins)
    if config.bin_blur:
        histograms = _smooth_histograms(histograms, config.bin_blur)
    return Segments(labels, histograms, ncut.affinities(colors, superpixels.adjacency(labels)))


def get_max_superpixel_count(config: ForegroundConfig) -> int:
    """Returns the superpixel count above which `segment` with `config` merges larger fragments."""
    return int(1.41 * config.superpixels)


def superpixel_mask(segments: Segments, background: Real[np.ndarray, "y x"]) -> SuperpixelValues:
    """Averages a background mask over each superpixel.

    Args:
        segments: The superpixels, as from `segment`.
        background: A 2-D mask of any size: floats in [0, 1], bool or uint8. High is background.

    Returns:
        float32 [superpixels] in [0, 1], where 1 is background.

    Raises:
        UsageError: If `background` has an invalid shape, dtype or range.
    """
    mask = imaging.to_float_map(background, "background mask")
    mask = imaging.resize_image(mask, segments.labels.shape)
    return superpixels.region_means(segments.labels, mask).clip(0, 1)


def region_tree(
    affinities: Float[np.ndarray, "superpixels superpixels"],
    is_seed: Bool[np.ndarray, " superpixels"],
    config: ForegroundConfig = DEFAULT_FOREGROUND,
) -> list[Region]:
    """Builds the region tree of algorithm 1 by recursive normalized cuts.

    Args:
        affinities: Symmetric, non-negative edge weights [superpixels, superpixels].
        is_seed: bool [superpixels], True for background seeds.
        config: A region is split if its fraction of seeds is within `config.split_bounds`.

    Returns:
        The regions in breadth-first order. The root, which is the whole image, is always split and
        is not included.
    """

    def split_region(region: Region) -> list[Region]:
        if len(region.members) < 2:
            return []
        is_in_first_child = ncut.normalized_cut(affinities[np.ix_(region.members, region.members)])
        return [
            Region(region.path + "0", region.members[is_in_first_child]),
            Region(region.path + "1", region.members[~is_in_first_child]),
        ]

    regions = split_region(Region("", np.arange(len(is_seed))))
    min_fraction, max_fraction = config.split_bounds
    for region in regions:  # The list is also the queue: the loop visits the appended children.
        if min_fraction <= is_seed[region.members].mean() <= max_fraction:
            regions += split_region(region)
    return regions


def plan_regions(
    segments: Segments,
    mask: Real[np.ndarray, "y x"],
    hierarchical: bool = True,
    config: ForegroundConfig = DEFAULT_FOREGROUND,
) -> RegionPlan:
    """Selects the background seeds and builds the regions.

    Args:
        segments: The superpixels, as from `segment`.
        mask: A background mask, as for `superpixel_mask`.
        hierarchical: If False, the whole image is the only region.
        config: Provides `seed_threshold` and `split_bounds`.

    Returns:
        The mask's mean per superpixel, the seeds and the regions.

    Raises:
        UsageError: If `mask` has an invalid shape, dtype or range.
    """
    background = superpixel_mask(segments, mask)
    is_seed = background > config.seed_threshold
    if hierarchical:
        regions = region_tree(segments.affinities, is_seed, config)
    else:
        regions = [Region("0", np.arange(len(is_seed)))]
    return {"background": background, "is_seed": is_seed, "regions": regions}


def should_train_region(
    region: Region, is_seed: Bool[np.ndarray, " superpixels"], config: ForegroundConfig
) -> bool:
    """Decides whether a region gets an FE-SAE.

    Args:
        region: The candidate.
        is_seed: bool [superpixels] over the whole image, True for background seeds.
        config: Provides `min_seeds` and `skip_uniform`.

    Returns:
        False if the region has fewer than `min_seeds` seeds, or if it has only seeds and
        `skip_uniform` is set. True otherwise.
    """
    is_member_seed = is_seed[region.members]
    if config.skip_uniform and is_member_seed.all():
        return False
    return bool(is_member_seed.sum() >= config.min_seeds)


def levels(
    background: SuperpixelValues,
    regions: Sequence[Region],
    estimates: Mapping[str, SuperpixelValues],
) -> list[SuperpixelValues]:
    """Averages each region's estimate into the saliency, one tree level at a time.

    Args:
        background: Floats [superpixels] in [0, 1], where 1 is background.
        regions: The regions, as from `region_tree`.
        estimates: By region path, the saliency of the region's members. A region without an entry
            keeps its saliency.

    Returns:
        `1 - background`, then the saliency after each level, down to the deepest level that has
        an estimate. Each is floats [superpixels] in [0, 1], where 1 is salient.
    """
    saliency_by_level = [1 - background]
    for depth in range(1, max(map(len, estimates), default=0) + 1):
        saliency = saliency_by_level[-1].copy()
        for path, members in regions:
            if len(path) == depth and path in estimates:
                saliency[members] = (saliency[members] + estimates[path]) / 2
        saliency_by_level.append(saliency)
    return saliency_by_level


def prepare_inputs(config: BsfeConfig, state: DecodedState) -> PreparedState:
    """Returns BS-SAE's input and the superpixels of `state["rgb"]`, as `config` specifies them."""
    rgb = imaging.downscale_image(state["rgb"], MAX_IMAGE_SIZE)
    square = imaging.resize_image(rgb, (config.side, config.side))
    return {"square": square, "segments": segment(rgb, config)}


def plan_regions_from_state(config: ForegroundConfig, state: SearchedState) -> RegionPlan:
    """Returns `plan_regions` of the superpixels and the mask in `state`, with `config`."""
    return plan_regions(state["segments"], state["mask"], config=config)


def blend_estimates(state: EstimatedState) -> BlendedState:
    """Blends the regions' estimates, and assigns each pixel the saliency of its superpixel.

    Args:
        state: The state after the FE-SAEs.

    Returns:
        "levels", as from `levels`, and "saliency": float32 in [0, 1] with the shape of the labels,
        where 1 is salient.
    """
    saliency_by_level = levels(state["background"], state["regions"], state["estimates"])
    saliency = saliency_by_level[-1][state["segments"].labels]
    return {"levels": saliency_by_level, "saliency": saliency}


def _smooth_histograms(
    histograms: Float[np.ndarray, "superpixels bins"], sigma: float
) -> np.ndarray:
    """Applies a Gaussian of `sigma` bins to each channel's histogram, and preserves its sum."""
    bins = np.arange(histograms.shape[1] // 3, dtype=np.float32)
    kernel = np.exp(-(((bins[:, None] - bins) / sigma) ** 2) / 2)
    kernel = np.where(kernel > 1e-6, kernel / kernel.sum(axis=1, keepdims=True), 0)
    return (histograms.reshape(-1, 3, len(bins)) @ kernel).reshape(histograms.shape)
