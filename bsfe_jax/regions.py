"""Batched training of the regions' FE-SAEs under `vmap`, and algorithm 1 from end to end."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real, UInt8

from bsfe_jax import hierarchy
from bsfe_jax.config import DEFAULT_FOREGROUND, ForegroundConfig
from bsfe_jax.foreground_estimation import reconstruction_residual, residual_saliency, train_fe_sae
from saljax_common import imaging, superpixels
from saljax_common.errors import UsageError
from saljax_common.inference.devices import DeviceStage
from saljax_common.inference.model import State
from saljax_common.runtime.parallel import map_on_threads

PADDED_SEED_COUNTS = (16, 48, 64, 96, 128, 192, 256, 384, 768, 1536, 3072)
"""A region's seeds are padded to one of these counts, each of which is compiled once."""
MIN_IMAGE_BATCH_SIZE = 16
"""This many images have enough regions to form batches with similar seed counts."""


def estimate_foreground(
    rgb: UInt8[np.ndarray, "h w 3"],
    background: Real[np.ndarray, "y x"],
    hierarchical: bool = True,
    config: ForegroundConfig = DEFAULT_FOREGROUND,
) -> Float[np.ndarray, "h w"]:
    """Computes a saliency map from an image and any background mask (algorithm 1).

    Args:
        rgb: The image, uint8 [H, W, 3].
        background: A 2-D mask of any size: floats in [0, 1], bool or uint8. High is background,
            so `1 - saliency` is a valid mask.
        hierarchical: If False, trains one FE-SAE for the whole image instead of one per region.
        config: The settings. `PRESETS["paper"]` has those of the paper's listing.

    Returns:
        float32 [H, W] in [0, 1], where 1 is salient.

    Raises:
        UsageError: If `rgb` or `background` is invalid, or if an FE-SAE diverges.

    >>> import bsfe_jax, numpy as np
    >>> rgb = np.full((60, 80, 3), 90, np.uint8)
    >>> rgb[20:40, 30:50] = 200, 40, 40
    >>> saliency = bsfe_jax.estimate_foreground(rgb, rgb[..., 0] < 100)
    >>> saliency.shape, round(saliency[30, 40]), round(saliency[5, 5])
    ((60, 80), 1, 0)
    """
    rgb = superpixels.check_rgb(rgb)
    segments = hierarchy.segment(rgb, config)
    plan = hierarchy.plan_regions(segments, background, hierarchical, config)
    state: Any = {"segments": segments} | plan
    state |= get_fe_sae_stage(config.foreground)([state], 1)[0]
    return imaging.resize_image(hierarchy.blend_estimates(state)["saliency"], rgb.shape).clip(0, 1)


class _RegionJob(NamedTuple):
    """The inputs of one region's FE-SAE. `seed_indices` indexes the rows of `histograms`."""

    image_index: int
    region: hierarchy.Region
    seed_indices: Int[np.ndarray, " seeds"]
    histograms: Float[np.ndarray, "members bins"]


@dataclasses.dataclass(frozen=True)
class FeSaeStage:
    """The pipeline stage that trains the FE-SAEs of a batch of images.

    A region has from a few seeds to hundreds, and a padding row costs as much as a seed. The
    regions of all images are therefore sorted by seed count before they are batched.

    Attributes:
        config: The settings of algorithm 1.
        device_stage: Trains one batch of padded regions.
    """

    config: ForegroundConfig
    device_stage: DeviceStage

    @property
    def batch_size(self) -> int:
        """The preferred number of images per call."""
        return max(MIN_IMAGE_BATCH_SIZE, self.device_stage.batch_size)

    def __call__(self, states: Sequence[State], batch_size: int) -> list[State]:
        """Trains an FE-SAE for each region that `hierarchy.should_train_region` accepts.

        Args:
            states: For each image, "segments" and the entries of `hierarchy.RegionPlan`.
            batch_size: The pipeline's number of images per call. 1 halves the region batch size.

        Returns:
            For each image, the entry "estimates" of `hierarchy.EstimatedState`.

        Raises:
            UsageError: If an FE-SAE diverges.
        """
        jobs = [
            _RegionJob(
                image_index,
                region,
                np.flatnonzero(state["is_seed"][region.members]),
                state["segments"].histograms[region.members],
            )
            for image_index, state in enumerate(states)
            for region in state["regions"]
            if hierarchy.should_train_region(region, state["is_seed"], self.config)
        ]
        jobs.sort(key=lambda job: -len(job.seed_indices))
        # A single image has only about four regions, and their seed counts vary widely.
        region_batch_size = self.device_stage.batch_size // (2 if batch_size == 1 else 1)
        batches = list(itertools.batched(jobs, region_batch_size))
        # XLA runs a batch's small matmuls on one CPU core, so the batches run concurrently.
        outputs = map_on_threads(functools.partial(self._train_batch, region_batch_size), batches)
        results: list[State] = [{"estimates": {}} for _ in states]
        for job, output in zip(jobs, itertools.chain.from_iterable(outputs), strict=True):
            path, members = job.region
            spread = np.ptp(output["residual"][: len(members)])
            if not np.isfinite(spread):
                raise UsageError(
                    f"FE-SAE diverged; lower fe_pretrain_rate ({self.config.fe_pretrain_rate:g}) "
                    f"or fe_fine_tune_rate ({self.config.fe_fine_tune_rate:g})."
                )
            if spread > self.config.min_spread or not self.config.skip_uniform:
                results[job.image_index]["estimates"][path] = output["saliency"][: len(members)]
        return results

    def _train_batch(self, region_batch_size: int, jobs: tuple[_RegionJob, ...]) -> list[State]:
        """Pads `jobs`, of which the first has the most seeds, to one shape and trains them."""
        seed_count = next(n for n in PADDED_SEED_COUNTS if n >= len(jobs[0].seed_indices))
        member_count = max(
            hierarchy.get_max_superpixel_count(self.config), *(len(job.histograms) for job in jobs)
        )
        padded_inputs = [
            {
                "random_seed": np.uint32(job.region.seed),
                "histograms": np.resize(job.histograms, (member_count, job.histograms.shape[1])),
                "seed_indices": np.pad(
                    job.seed_indices, (0, seed_count - len(job.seed_indices)), constant_values=-1
                ),
            }
            for job in jobs
        ]
        return self.device_stage(padded_inputs, region_batch_size)


@functools.lru_cache(maxsize=8)
def get_fe_sae_stage(config: ForegroundConfig = DEFAULT_FOREGROUND) -> FeSaeStage:
    """Returns the cached stage for `config`, so that equal configs share their compilations."""
    estimate = functools.partial(_estimate_regions, config)
    input_names = "random_seed", "histograms", "seed_indices"
    return FeSaeStage(config, DeviceStage(estimate, None, input_names))


def _estimate_regions(config: ForegroundConfig, _: None, batch: State) -> State:
    """Runs lines 7 to 9 of algorithm 1 on each region of `batch`. A seed index of -1 is padding."""

    def estimate_region(random_seed: Array, histograms: Array, seed_indices: Array) -> State:
        key = jax.random.key(random_seed)
        stack = train_fe_sae(key, histograms[seed_indices], seed_indices >= 0, config)
        residual = reconstruction_residual(stack, histograms, config)
        is_seed = jnp.isin(jnp.arange(len(residual)), seed_indices)
        saliency = residual_saliency(residual, is_seed, config.smoothness, config.min_spread)
        return {"residual": residual, "saliency": saliency}

    return jax.vmap(estimate_region)(**batch)
