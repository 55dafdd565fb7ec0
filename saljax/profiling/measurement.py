"""Measures one model's params, FLOPs, memory, latency and throughput."""

import dataclasses
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable

import jax
import numpy as np

from saljax.profiling.flops import count_flops
from saljax_common import imaging
from saljax_common.inference.model import Model
from saljax_common.inference.network_stage import NetworkStage

IMAGE_SHAPE = (300, 400)
"""The height and width of the timed image, which is the usual size in DUTS and ECSSD."""
_MIN_REPEAT_COUNT = 3


@dataclasses.dataclass(frozen=True)
class Profile:
    """Holds one model's measurements. One that does not apply to the model is NaN.

    Attributes:
        model: The model's name.
        size: The height and width of the network's input, in pixels.
        params: The number of the network's params, without pruned units.
        flops: The operations of the network's matmuls and convolutions for one image. A
            multiply-add counts as two.
        latency_ms: The median time from one decoded image to its map, through all stages.
        images_per_second: The throughput of `Model.map` on decoded images.
        batch_size: The batch size of that throughput.
        peak_memory_mb: The memory that XLA allocates for the network's params, inputs, activations
            and outputs for one image, in units of 10⁶ bytes.
    """

    model: str
    size: float
    params: float
    flops: float
    latency_ms: float
    images_per_second: float
    batch_size: int
    peak_memory_mb: float


def measure_model(
    name: str, model: Model, batch_size: int | None, workers: int | None, seconds: float
) -> Profile:
    """Measures a model. Compilation is not timed.

    Args:
        name: The model's name in the profile.
        model: The model.
        batch_size: The batch size for the throughput, or None for the model's default.
        workers: The number of threads for host work, or None for the usable cores.
        seconds: The approximate duration of each of the two timings.

    Returns:
        The measurements.
    """
    rgb = _make_image()
    state = model.compute_state(rgb)
    size = param_count = flop_count = byte_count = math.nan
    if network := next((stage for stage in model.stages if isinstance(stage, NetworkStage)), None):
        params, batch = (
            network.get_pruned_params(),
            {key: state[key][None] for key in network.inputs},
        )
        size, param_count = network.input_size, sum(leaf.size for leaf in jax.tree.leaves(params))
        flop_count = count_flops(network.float32_function, params, batch)
        byte_count = _count_allocated_bytes(network, batch)
    batch_size = model.choose_batch_size(sys.maxsize, batch_size)
    latency = _time_median(lambda: model(rgb), seconds)
    throughput = _measure_throughput(model, rgb, batch_size, workers, seconds)
    return Profile(
        name, size, param_count, flop_count, 1e3 * latency, throughput, batch_size, byte_count / 1e6
    )


def _make_image() -> np.ndarray:
    """Returns a textured object on a textured background, since host stages depend on content."""
    rng = np.random.default_rng(0)
    textures = rng.integers(0, 128, (2, 24, 32, 3), np.uint8)
    background, foreground = (imaging.resize_image(texture, IMAGE_SHAPE) for texture in textures)
    y, x = np.indices(IMAGE_SHAPE) / np.reshape(IMAGE_SHAPE, (2, 1, 1)) - 0.5
    return np.where(np.hypot(y, x)[..., None] < 0.25, foreground + 127, background)


def _count_allocated_bytes(network: NetworkStage, batch: dict[str, np.ndarray]) -> float:
    lowered = jax.jit(network.function).lower(network.get_runtime_params(), batch)
    if (memory := lowered.compile().memory_analysis()) is None:
        return math.nan
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes


def _time_median(function: Callable[[], object], seconds: float) -> float:
    durations: list[float] = []
    while len(durations) < _MIN_REPEAT_COUNT or sum(durations) < seconds:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def _measure_throughput(
    model: Model, rgb: np.ndarray, batch_size: int, workers: int | None, seconds: float
) -> float:
    """Times whole jobs of doubling length, until one takes at least half of `seconds`."""

    def time_job(image_count: int) -> float:
        start_time = time.perf_counter()
        for _ in model.map(itertools.repeat(rgb, image_count), batch_size, workers):
            pass
        return time.perf_counter() - start_time

    time_job(batch_size)  # Compiles for this batch size.
    image_count = 2 * batch_size
    while (duration := time_job(image_count)) < seconds / 2:
        image_count *= 2
    return image_count / duration
