"""Counts BSFE's compilations, and compares its vmapped FE-SAEs with a loop over regions."""

import itertools
import time
from collections.abc import Callable

import jax
import numpy as np

import bsfe_jax
import saljax
from benchmarks import inputs
from bsfe_jax import hierarchy, regions
from saljax_common import imaging
from saljax_common.inference.devices import round_up
from saljax_common.inference.model import State

_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"
_CONFIG = bsfe_jax.ForegroundConfig()
_REPEATS = 3


@jax.jit
def _compute_region_residuals(
    random_seed: jax.Array, samples: jax.Array, is_sample: jax.Array, histograms: jax.Array
) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        stack = bsfe_jax.train_fe_sae(jax.random.key(random_seed), samples, is_sample)
        return bsfe_jax.reconstruction_residual(stack, histograms)


def _run_region_loop(states: list[State]) -> None:
    """Makes one jitted call per region. Padding to a multiple of 32 limits recompilation."""
    for state in states:
        is_seed, histograms = state["is_seed"], state["segments"].histograms
        padded_shape = hierarchy.get_max_superpixel_count(_CONFIG), histograms.shape[1]
        histograms = np.resize(histograms, padded_shape)
        for region in state["regions"]:
            if hierarchy.should_train_region(region, is_seed, _CONFIG):
                seed_indices = region.members[is_seed[region.members]]
                row_count = round_up(len(seed_indices), 32)
                samples = histograms[np.resize(seed_indices, row_count)]
                is_sample = np.arange(row_count) < len(seed_indices)
                _compute_region_residuals(
                    np.uint32(region.seed), samples, is_sample, histograms
                ).block_until_ready()


def _run_vmapped_stage(states: list[State]) -> None:
    """Runs the model's FE-SAE stage, with the batch size that the pipeline uses."""
    stage = regions.get_fe_sae_stage(_CONFIG)
    for batch in itertools.batched(states, stage.batch_size):
        stage(batch, stage.batch_size)


def _measure_milliseconds(
    workload: Callable[[list[State]], None], states: list[State]
) -> np.ndarray:
    """Returns the wall time and the CPU time of `workload(states)`, per image."""
    start_times = time.perf_counter(), time.process_time()
    workload(states)
    return np.subtract((time.perf_counter(), time.process_time()), start_times) * 1e3 / len(states)


def main() -> None:
    """Runs the benchmark, and prints the rows of a Markdown table."""
    parser = inputs.make_parser(__doc__)
    parser.add_argument("--photos", type=int, default=200, help="images to count compilations on")
    parser.add_argument("--timed", type=int, default=32, help="the number of images to time")
    args = parser.parse_args()
    dataset = saljax.open_dataset(args.data / "ECSSD")
    paths = [dataset.image(index) for index in range(len(dataset))]

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: events.append(event)
    )
    model = saljax.load("bsfe")
    image_count = sum(1 for _ in model.map(itertools.islice(paths, args.photos)))
    print(f"| BSFE's compilations, {image_count} images | {events.count(_COMPILATION_EVENT)} | | |")

    states = [model.compute_state(imaging.read_rgb(path)) for path in paths[: args.timed]]
    workloads = _run_vmapped_stage, _run_region_loop
    timings = [
        [_measure_milliseconds(workload, states) for workload in workloads] for _ in range(_REPEATS)
    ]
    for clock, (vmap_ms, loop_ms) in zip(("wall", "CPU"), np.min(timings, axis=0).T, strict=True):
        print(
            f"| FE-SAEs in vmap, {clock} time per image | {vmap_ms:.1f} ms "
            f"| one jitted call per region, {loop_ms:.1f} ms | {loop_ms / vmap_ms:.2f}× |"
        )


if __name__ == "__main__":
    main()
