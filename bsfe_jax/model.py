"""BSFE as a sequence of pipeline stages, and the panels of the paper's figure 1."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from bsfe_jax import hierarchy, regions
from bsfe_jax.background_search import Params, SquareBatch, cast_kernels, predict
from bsfe_jax.config import BsfeConfig, SearchConfig
from saljax_common import imaging
from saljax_common.inference.devices import get_compute_dtype
from saljax_common.inference.model import HostStage, Panel, Stage, State
from saljax_common.inference.network_stage import NetworkStage

MAX_DRAWN_LEVELS = 5


class _BackgroundSearchStage(NetworkStage):
    """Runs BS-SAE on chunks of a batch.

    The FE-SAEs are fastest on batches of several images, and on a CPU BS-SAE is fastest on one.
    """

    def __call__(self, states: Sequence[State], batch_size: int) -> list[State]:
        chunk_size = min(batch_size, self.batch_size)
        results: list[State] = []
        for chunk in itertools.batched(states, chunk_size):
            results += super().__call__(chunk, chunk_size)
        return results


def build_stages(config: BsfeConfig, params: Params, precision: str = "auto") -> tuple[Stage, ...]:
    """Builds the stages of a BSFE model.

    Args:
        config: The settings of BS-SAE and of algorithm 1.
        params: The params of BS-SAE.
        precision: The dtype of BS-SAE's matmuls, or "auto". The FE-SAEs always train in float32.

    Returns:
        Five stages: resizing and SLIC; BS-SAE; seeds and region tree; FE-SAEs; blending.

    Raises:
        UsageError: If `precision` is unknown.
    """
    search = functools.partial(_search_background, config)
    params = cast_kernels(params, get_compute_dtype(precision))
    return (
        HostStage(functools.partial(hierarchy.prepare_inputs, config)),
        _BackgroundSearchStage(search, params, ["square"], config.side, cpu_batch_size=1),
        HostStage(functools.partial(hierarchy.plan_regions_from_state, config)),
        regions.get_fe_sae_stage(config.foreground),
        HostStage(hierarchy.blend_estimates),
    )


def _search_background(config: SearchConfig, params: Params, batch: SquareBatch) -> State:
    """Returns the background masks, and their complements as the saliency before the FE-SAEs."""
    mask = predict(params, batch, config)["mask"]
    return {"mask": mask, "saliency": 1 - mask}


def panels(state: State) -> list[list[Panel]]:
    """Builds the panels of the paper's figure 1.

    Args:
        state: An image's state after all stages of a BSFE model.

    Returns:
        Rows of (title, array) pairs; an array is uint8 RGB or a map in [0, 1]. The first row shows
        the image, mask, seeds and result. If any region has an estimate, two more rows show each
        tree level's regions and saliency. A tree with more than `MAX_DRAWN_LEVELS` levels is
        represented by its first levels and its last.
    """
    labels = state["segments"].labels
    rgb = imaging.resize_image(state["rgb"], labels.shape)
    is_seed = state["is_seed"]
    seed_image = np.where(is_seed[labels][..., None], rgb, np.uint8(0))
    seed_title = f"Seeds: {is_seed.sum()} of {len(is_seed)}"
    overview_row = [
        ("Image", rgb),
        ("Background mask", imaging.resize_image(state["mask"], labels.shape)),
        (seed_title, _draw_boundaries(seed_image, labels, (90, 90, 90))),
        ("1 − mask, by superpixel", state["levels"][0][labels]),
        ("Result", state["saliency"]),
    ]
    depths = list(range(1, len(state["levels"])))
    region_row, saliency_row = [], []
    for depth in depths[:-1][: MAX_DRAWN_LEVELS - 1] + depths[-1:]:
        level_regions = [region for region in state["regions"] if len(region.path) == depth]
        title = f"Level {depth}: {len(level_regions)} regions"
        region_row.append((title, _draw_regions(rgb, labels, level_regions)))
        saliency_row.append((f"Saliency after level {depth}", state["levels"][depth][labels]))
    return [row for row in (overview_row, region_row, saliency_row) if row]


def _draw_regions(
    rgb: np.ndarray, labels: np.ndarray, level_regions: Sequence[hierarchy.Region]
) -> np.ndarray:
    """Returns `rgb` with each region tinted and outlined, and all other pixels darkened."""
    region_by_superpixel = np.zeros(labels.max() + 1, int)
    for region_label, region in enumerate(level_regions, 1):
        region_by_superpixel[region.members] = region_label
    region_labels = region_by_superpixel[labels]
    tints = np.random.default_rng(1).integers(60, 256, (len(level_regions) + 1, 3), np.uint8)
    tinted = np.where(region_labels[..., None], rgb // 2 + tints[region_labels] // 2, rgb // 5)
    return _draw_boundaries(tinted, region_labels, (255, 255, 255))


def _draw_boundaries(
    rgb: np.ndarray, labels: np.ndarray, color: tuple[int, int, int]
) -> np.ndarray:
    is_boundary = np.zeros(labels.shape, bool)
    is_boundary[1:] = labels[1:] != labels[:-1]
    is_boundary[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    return np.where(is_boundary[..., None], np.array(color, np.uint8), rgb)
